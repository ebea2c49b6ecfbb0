"""One study as the report sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from optuna.trial import FrozenTrial, TrialState

from ....storage import attrs
from ....storage.optuna_private import is_feasible
from ....storage.overview import trial_status
from ....storage.snapshots import TrialStatus
from ...analysis.confirmation import Confirmation

INFEASIBLE = "infeasible"
_LARGEST = 1e300  # Beyond it, the width of an axis overflows.


@dataclass(frozen=True, kw_only=True)
class StudyData:
    """Its text holds no password and no control code, but is not escaped for HTML."""

    name: str
    metrics: Sequence[str]
    maximize: Sequence[bool]
    trials: Sequence[FrozenTrial]
    best: Sequence[FrozenTrial]
    """The best trial or the Pareto front. It is empty until a feasible trial is complete."""
    confirmation: Confirmation | None
    is_ours: bool
    """Whether a runner has joined it, or only stock Optuna."""

    @cached_property
    def statuses(self) -> dict[int, TrialStatus]:
        return {trial.number: trial_status(trial) for trial in self.trials}

    @cached_property
    def outcomes(self) -> dict[int, str]:
        """One word for each trial, also for one that runs, waits, or breaks a constraint."""
        return {
            trial.number: INFEASIBLE
            if trial.state is TrialState.COMPLETE and not is_feasible(trial)
            else self.statuses[trial.number].outcome or self.statuses[trial.number].state
            for trial in self.trials
        }

    @cached_property
    def parameters(self) -> list[str]:
        return list(dict.fromkeys(name for trial in self.trials for name in trial.params))

    @cached_property
    def baseline(self) -> FrozenTrial | None:
        ended = (trial for trial in reversed(self.trials) if trial.state.is_finished())
        found = next((trial for trial in ended if trial.user_attrs.get(attrs.BASELINE)), None)
        return found if found and found.state is TrialState.COMPLETE else None

    @property
    def has_one_objective(self) -> bool:
        return len(self.maximize) == 1

    def score(self, trial: FrozenTrial, objective: int = 0) -> float | None:
        """A complete trial's value, or another's best report. ``None`` if it cannot be drawn."""
        if trial.state is TrialState.COMPLETE:
            value: float = trial.values[objective]
            return value if can_be_drawn(value) else None
        if trial.state is TrialState.FAIL or not self.has_one_objective:
            return None
        reports = filter(can_be_drawn, trial.intermediate_values.values())
        return max(reports, default=None) if self.maximize[0] else min(reports, default=None)

    def epochs(self, trial: FrozenTrial) -> int | None:
        trained = self.statuses[trial.number].epochs_trained
        epochs: int | None = trial.user_attrs.get(attrs.TOTAL_EPOCH, trained)
        return epochs

    def seconds(self, trial: FrozenTrial) -> float | None:
        return self.statuses[trial.number].seconds


def can_be_drawn(value: float) -> bool:
    return abs(value) < _LARGEST
