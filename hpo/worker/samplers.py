"""A worker's sampler and pruner: building them, and having some samplers' trials draw in turn."""

from __future__ import annotations

import hashlib
import inspect
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, TypeVar

from optuna import Study, pruners, samplers
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, QMCSampler
from optuna.trial import FrozenTrial

from ...storage import optuna_private
from ...storage.optuna_private import generators_of, seeds_of
from ...storage.sql.encoding import store_json
from .. import CurvePruner, CurveSampler
from ..errors import ScriptError, UsageError, user_traceback
from ..study.config import FROM_FACTORY, FROM_SCRIPT, RunnerConfig, StudyConfig, Target
from .messages import Assignment
from .spec import ObjectiveSpec

T = TypeVar("T")

_SAMPLERS: dict[str, Callable[..., BaseSampler]] = {
    "curve": CurveSampler,
    "tpe": samplers.TPESampler,
    "random": samplers.RandomSampler,
    "qmc": samplers.QMCSampler,
    "cmaes": samplers.CmaEsSampler,
    "gp": samplers.GPSampler,
    "brute-force": samplers.BruteForceSampler,
}
_PRUNERS: dict[str, Callable[[], BasePruner]] = {
    "curve": CurvePruner,
    "median": pruners.MedianPruner,
    "hyperband": pruners.HyperbandPruner,
    "halving": pruners.SuccessiveHalvingPruner,
    "none": pruners.NopPruner,
}
_factories: dict[Target, Callable[..., Any]] = {}
_NEEDS = {"cmaes": "cmaes", "gp": "scipy", "qmc": "scipy"}


def check_choices(options: RunnerConfig, load: Callable[[Target], Any]) -> None:
    """Before the study exists, so that a bad choice leaves no study behind."""
    for choice, kind in ((options.sampler, BaseSampler), (options.pruner, BasePruner)):
        if isinstance(choice, Target):
            _factories[choice] = load(choice)
            _call(choice, kind, options.seed or 0)
        elif choice and kind is BaseSampler:
            _check_installed(choice)


def choose(
    spec: ObjectiveSpec, options: RunnerConfig, settings: StudyConfig
) -> tuple[BaseSampler, BasePruner]:
    """Built once for all workers, because a grid's order depends on its seed."""
    if settings.sampler == FROM_FACTORY and isinstance(options.sampler, Target):
        sampler = _call(options.sampler, BaseSampler, settings.seed)
    elif settings.sampler.startswith(FROM_SCRIPT) and spec.sampler:
        sampler = spec.sampler
    else:
        _check_installed(settings.sampler)
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            sampler = _named(_SAMPLERS, settings.sampler)(seed=settings.seed)
    if settings.pruner == FROM_FACTORY and isinstance(options.pruner, Target):
        return sampler, _call(options.pruner, BasePruner, settings.seed)
    if settings.pruner.startswith(FROM_SCRIPT) and spec.pruner:
        return sampler, spec.pruner
    return sampler, _named(_PRUNERS, settings.pruner)()


def set_sampler_and_pruner(study: Study, spec: ObjectiveSpec, assignment: Assignment) -> None:
    """Each worker but the study's first gets other random numbers."""
    assert spec.sampler and spec.pruner
    study.sampler, study.pruner, settings = spec.sampler, spec.pruner, assignment.study.settings
    if assignment.keeps_seed or isinstance(study.sampler, CurveSampler):
        return
    study.sampler.reseed_rng()
    source = [settings.seed, assignment.worker, assignment.predecessors]
    for index, generator in enumerate(generators_of(study.sampler)):
        generator.seed(_number([*source, index]))


def seed_from(sampler: BaseSampler) -> int | None:
    """A seed for the study, and so for its trials, that follows from the sampler's own."""
    states = [generator.get_state(legacy=False)["state"] for generator in generators_of(sampler)]
    found = [*seeds_of(sampler), *((state["key"].tobytes(), state["pos"]) for state in states)]
    return _number(found) if found else None


def _number(source: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:4], "big") >> 1


def _named(known: dict[str, T], name: str) -> T:
    if name not in known:
        raise UsageError(f"The study uses {name!r}, which this release lacks. Upgrade trialyard.")
    return known[name]


def _check_installed(sampler: str) -> None:
    if sampler in _NEEDS and not find_spec(_NEEDS[sampler]):
        package = _NEEDS[sampler]
        raise UsageError(f"The sampler {sampler!r} needs a package: pip install {package}")


def _call(factory: Target, kind: Callable[..., T], seed: int) -> T:
    """A factory takes no argument, or one named ``seed``."""
    function = _factories[factory]
    try:
        takes_seed = "seed" in inspect.signature(function).parameters
        made: Any = function(seed=seed) if takes_seed else function()
    except Exception as error:
        raise ScriptError(f"{factory.name}() failed.\n{user_traceback(error)}") from None
    if kind not in type(made).__mro__:
        raise UsageError(
            f"{factory.name}() returned a {type(made).__name__}. "
            f"Make it return an instance of Optuna's {kind.__name__}."
        )
    return made  # type: ignore[no-any-return]


# Some samplers walk through a list: a grid, brute force, a quasi-random sequence. They give two
# workers the same point if both ask at once, and a trial made after the last point repeats one. So
# their trials draw in turn, and none is made once every point is taken.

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
