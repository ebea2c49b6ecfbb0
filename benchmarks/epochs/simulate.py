"""replay.py's study with three additions: several workers, a trial budget, and a real space.

With one worker on a table of plain floats, the costs are exactly those of ``replay.run_study``.
Workers take turns, an epoch each, and every worker's epochs are paid for.
"""

from __future__ import annotations

import json
import math
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import task
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState
from replay import CAP, MAX_TRIALS, PATIENCE, TARGETS, Floats, Policy, Table

from trialyard.storage.attrs import BUDGET


@dataclass(frozen=True)
class Setting:
    workers: int = 1
    rows: str = "fresh"
    trials: int | None = None  # Run exactly this many, and tell the policy so.
    least_trials: int = 0  # Go on this far, untold, even when every target is reached.
    least_work: float = 0  # The same, in full trials.


class Rows:
    """Suggests a trial's parameters and rounds them to a row of the table."""

    def __init__(self, table: Table, path: Path, seed: int, fresh: bool) -> None:
        with np.load(path) as data:
            settings = json.loads(data["settings"].item()) if "settings" in data else None
        self._mixed = settings is not None
        if settings is None:
            self._points = table.layout(seed)
        else:
            self._space: dict[str, BaseDistribution] = {}
            for params in {tuple(params): params for params in settings}.values():
                probe = optuna.trial.FixedTrial(params)
                task.suggest(probe)
                self._space |= probe.distributions
            self._points = np.array([self._place(params) for params in settings])
        self._fresh = fresh
        self._used = np.zeros(len(self._points), dtype=bool)
        self._row_of: dict[tuple[float, ...], int] = {}

    def _place(self, params: dict[str, Any]) -> list[float]:
        """Numbers on their own scale in [0, 1]; categories far enough apart never to be mixed."""
        point = []
        for name, space in self._space.items():
            if name not in params:
                point.append(0.5)
            elif isinstance(space, CategoricalDistribution):
                point.append(10.0 * space.choices.index(params[name]))
            else:
                low, high, x = map(math.log if space.log else float, _span(space, params[name]))
                point.append((x - low) / (high - low))
        return point

    def pick(self, trial: optuna.Trial) -> int:
        if self._mixed:
            x = tuple(self._place(task.suggest(trial)))
        else:
            x = tuple(trial.suggest_float(f"x{i}", 0, 1) for i in range(self._points.shape[1]))
        if x not in self._row_of:
            distance = ((self._points - x) ** 2).sum(axis=1)
            if self._fresh and not self._used.all():
                distance[self._used] = np.inf
            self._row_of[x] = int(distance.argmin())
        self._used[self._row_of[x]] = True
        return self._row_of[x]


def _span(space: Any, value: float) -> tuple[float, float, float]:
    return space.low, space.high, value


def targets(table: Table) -> list[float]:
    minima = table.minima()
    return [minima[math.ceil(len(minima) * (1 - 0.5 ** (1 / n))) - 1] for n in TARGETS]


def _train(trial: optuna.Trial, curve: Floats) -> Generator[None, None, float | None]:
    """Pause between epochs. Return the best value, or None if pruned."""
    best, best_step = math.inf, 0
    for step, value in enumerate(curve.tolist(), start=1):
        trial.report(value, step)
        if math.isnan(value):
            return best if best_step else None
        if value < best:
            best, best_step = value, step
        if step == len(curve) or step - best_step >= PATIENCE * len(curve):
            break
        if trial.should_prune():
            return None
        yield
    return best


def simulate(path: Path, policy: Policy, seed: int, setting: Setting) -> dict[str, Any]:
    """Run one study. Work is in full trials, and regret is replay.py's."""
    table = Table.load(path)
    max_epochs = table.curves.shape[1]
    minima, goals = table.minima(), targets(table)
    rows = Rows(table, path, seed, setting.rows == "fresh")
    sampler, pruner = policy.build(seed, max_epochs)
    storage = optuna.storages.InMemoryStorage()
    name = f"replay-{seed}"
    study = optuna.create_study(storage=storage, study_name=name, sampler=sampler, pruner=pruner)
    if setting.trials:
        budget = {"trials": setting.trials, "epochs": None}
        storage.set_study_system_attr(storage.get_study_id_from_name(name), BUDGET, budget)

    workers: list[tuple[optuna.Trial, Generator[None, None, float | None]]] = []
    ends: list[tuple[float, float]] = []  # Work so far and best value so far, as each trial ends.
    epochs, started, best = 0, 0, math.inf

    def wanted() -> bool:
        if setting.trials:
            return len(ends) < setting.trials
        unmet = len(ends) < setting.least_trials or epochs < setting.least_work * max_epochs
        return epochs < CAP * max_epochs and (unmet or best > min(goals))

    while wanted():
        if len(workers) < setting.workers and started < (setting.trials or MAX_TRIALS):
            trial, started = study.ask(), started + 1
            workers.insert(0, (trial, _train(trial, table.curves[rows.pick(trial)])))
        if not workers:
            break
        trial, training = workers.pop(0)
        epochs += 1
        try:
            next(training)
            workers.append((trial, training))
        except StopIteration as end:
            if end.value is None:
                study.tell(trial, state=TrialState.PRUNED)
            else:
                study.tell(trial, end.value)
                best = min(best, end.value)
            ends.append((epochs / max_epochs, best))

    def regret(value: float) -> float:
        return float(min(1.0, (value - minima[0]) / (minima[len(minima) // 2] - minima[0])))

    return {
        "costs": [min([CAP, *(w for w, value in ends if value <= goal)]) for goal in goals],
        "work": [round(work, 4) for work, _ in ends],
        "regret": [round(regret(value), 5) for _, value in ends],
    }
