"""Samplers that walk through a list: a grid, brute force, a quasi-random sequence.

They give two workers the same point if both ask at once, and a trial made after the last point
repeats one. So their trials draw in turn, and none is made once every point is taken.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, QMCSampler
from optuna.trial import FrozenTrial

from ...storage import optuna_private
from ...storage.sql.encoding import store_json

Exhausted = Callable[[list[FrozenTrial]], bool]
_Path = Sequence[tuple[BaseDistribution, float]]

# Nothing says that an objective has drawn its last parameter. Silence for this long stands for it.
QUIET_SECONDS = 2.0


def exhaustion_test(sampler: BaseSampler) -> Exhausted | None:
    """``None`` for a sampler whose trials need not take turns."""
    if isinstance(sampler, GridSampler):
        return lambda trials: _grid_is_taken(sampler, trials)
    if isinstance(sampler, BruteForceSampler):
        return lambda trials: _tree_is_taken([_path(trial) for trial in trials])
    if isinstance(sampler, QMCSampler):
        return lambda trials: False
    return None


class SamplingLock:
    """Ends when the trial has the parameters that an earlier one had, reports, or falls silent."""

    def __init__(
        self, sampler: BaseSampler, earlier: Sequence[FrozenTrial], end: Callable[[], None]
    ) -> None:
        self._shapes = {frozenset(trial.params) for trial in earlier if trial.params}
        self._end = end
        self._timer: threading.Timer | None = None
        self._is_grid = isinstance(sampler, GridSampler)

    def suggested(self, trial: FrozenTrial) -> None:
        self._cancel()
        names = frozenset(trial.params)
        has_cell = self._is_grid and "grid_id" in trial.system_attrs
        if has_cell or (names in self._shapes and not any(names < s for s in self._shapes)):
            self._end()
        elif names:
            self._timer = threading.Timer(QUIET_SECONDS, self._end)
            self._timer.daemon = True
            self._timer.start()

    def end(self) -> None:
        self._cancel()
        self._end()

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()


def _grid_is_taken(sampler: GridSampler, trials: list[FrozenTrial]) -> bool:
    space = store_json(optuna_private.grid_of(sampler)[0])
    cells = {
        trial.system_attrs["grid_id"]
        for trial in trials
        if "grid_id" in trial.system_attrs
        and store_json(trial.system_attrs["search_space"]) == space
    }
    return len(cells) >= optuna_private.grid_of(sampler)[1]


def _path(trial: FrozenTrial) -> _Path:
    return [(d, d.to_internal_repr(trial.params[name])) for name, d in trial.distributions.items()]


def _tree_is_taken(paths: Sequence[_Path], depth: int = 0) -> bool:
    branches: dict[float, list[_Path]] = defaultdict(list)
    size = 0.0
    for path in paths:
        if len(path) > depth and optuna_private.contains(*path[depth]):
            size = _size(path[depth][0])
            branches[round(path[depth][1], 12)].append(path)
    if not branches:
        return depth > 0
    return len(branches) >= size and all(_tree_is_taken(b, depth + 1) for b in branches.values())


def _size(distribution: Any) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return len({distribution.to_internal_repr(choice) for choice in distribution.choices})
    if distribution.single():
        return 1
    if distribution.step is None:
        return float("inf")
    return float(round((distribution.high - distribution.low) / distribution.step) + 1)
