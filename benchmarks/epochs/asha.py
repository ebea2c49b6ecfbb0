"""ASHA with promotion (Li and others), behind the scheduler's interface, as a baseline."""

from __future__ import annotations

import math
from bisect import insort
from collections.abc import Callable

from optuna import Study
from optuna.trial import FrozenTrial

from trialyard.hpo.pausing import BudgetLeft, Plan
from trialyard.hpo.policy.pruner import Ruling
from trialyard.trials.context import Decision

ETA = 3


class Asha:
    """Pauses at epochs 1, 3, 9 and so on, and resumes the best third, highest rung first."""

    def __init__(self) -> None:
        self._rungs: dict[int, list[tuple[float, int]]] = {ETA**k: [] for k in range(20)}
        self._paused: dict[int, int] = {}  # Each paused trial's epoch.

    def on_result(self, study: Study, trial: FrozenTrial, budget: BudgetLeft) -> Ruling:
        epoch = len(trial.intermediate_values)
        if epoch not in self._rungs:
            return Ruling(Decision.CONTINUE)
        best = min(value for value in trial.intermediate_values.values() if not math.isnan(value))
        insort(self._rungs[epoch], (best, trial.number))
        self._paused[trial.number] = epoch
        return Ruling(Decision.PAUSE)

    def next_work(self, study: Study, budget: BudgetLeft, reachable: Callable[[int], bool]) -> Plan:
        for epoch, results in reversed(self._rungs.items()):
            for _, number in results[: len(results) // ETA]:
                if self._paused.get(number) == epoch:
                    del self._paused[number]
                    return Plan(resume=number)
        return Plan()
