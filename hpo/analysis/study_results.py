"""One reading of a study's trials, which the summary, advice, report and export all go by."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.attrs import Outcome
from ...storage.optuna_private import constraints_of, is_feasible, storage_of, study_id_of
from ...storage.overview import best_places, trial_status
from ...storage.snapshots import TrialStatus
from ...trials.context import SCALES
from ..policy.curves import TrialCurve
from ..policy.history import BEST
from .confirmation import Confirmation
from .importance import Importance, curve_of, is_opposed, was_left_paused

INFEASIBLE = "infeasible"
JUDGED = (TrialState.COMPLETE, TrialState.PRUNED)
_LARGEST = 1e300  # Beyond it, the difference of two values overflows.
_COMPARABLE = 0.25  # A value within this share of its trial's reports is on their scale.
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?")


class FailureCause(NamedTuple):
    """The trials that failed or diverged for one cause."""

    outcome: str
    message: str
    """The latest trial's. The others may differ from it in their numbers."""
    numbers: list[int]


@dataclass(frozen=True, kw_only=True)
class StudyResults:
    """It serves the studies of stock Optuna too, which have none of our attributes."""

    name: str = ""
    trials: Sequence[FrozenTrial]
    maximize: Sequence[bool]
    """For each objective."""
    system_attrs: Mapping[str, Any] = field(default_factory=dict)
    confirmation: Confirmation | None = None

    @classmethod
    def of(cls, study: optuna.Study, trials: Sequence[FrozenTrial] | None = None) -> Self:
        return cls(
            name=study.study_name,
            trials=study.get_trials(deepcopy=False) if trials is None else trials,
            maximize=[direction is StudyDirection.MAXIMIZE for direction in study.directions],
            system_attrs=storage_of(study).get_study_system_attrs(study_id_of(study)),
        )

    @property
    def has_one_objective(self) -> bool:
        return len(self.maximize) == 1

    @cached_property
    def signs(self) -> list[int]:
        """For each objective, the factor that makes lower better."""
        return [-1 if maximize else 1 for maximize in self.maximize]

    @property
    def is_ours(self) -> bool:
        """Whether a runner has joined it, or only stock Optuna."""
        return attrs.SETTINGS in self.system_attrs

    @cached_property
    def has_folds(self) -> bool:
        return any(attrs.FOLDS in trial.user_attrs for trial in self.trials)

    @cached_property
    def has_constraints(self) -> bool:
        return any(map(constraints_of, self.trials))

    @cached_property
    def curve_objective(self) -> int:
        """The objective that the trials report: of several, the one not given in advance."""
        given = (attrs.known_objectives(trial, len(self.maximize)) for trial in self.trials)
        return next((each.index(None) for each in given if each.count(None) == 1), 0)

    @cached_property
    def curves_are_opposed(self) -> bool:
        """Whether they improve the other way than their objective, and so are not of it."""
        maximize = self.maximize[self.curve_objective]
        return self.curves_mislead or any(is_opposed(trial, maximize) for trial in self.trials)

    @cached_property
    def as_value(self) -> Callable[[float], float] | None:
        """What the objective makes of a report, such as its root. ``None`` for another metric."""
        if self.curves_are_opposed:
            return None
        index, found = self.curve_objective, []
        for trial in self.leaders if not self.has_folds else ():
            if reports := [v for _, v in sorted(curve_of(trial).items()) if is_moderate(v)]:
                best = (max if self.maximize[index] else min)(reports)
                found.append((trial.values[index], (best, reports[-1])))

        def fits(scale: Callable[[float], float], share: float) -> list[bool]:
            is_close = partial(math.isclose, rel_tol=share, abs_tol=1e-9)
            return [any(is_close(value, scale(each)) for each in ends) for value, ends in found]

        exact = (scale for scale in SCALES if all(fits(scale, 1e-3)))
        # A score on a test set, or with a small penalty, can still be compared with the reports.
        return next(exact, float if any(fits(float, _COMPARABLE)) else None)

    @property
    def reports_other_metric(self) -> bool:
        return self.as_value is not float

    @cached_property
    def curves_mislead(self) -> bool:
        """Whether the policy has found that out by itself, and so has gone by results alone."""
        curves = [TrialCurve(trial, tuple(self.signs)) for trial in self.ranked[:BEST]]
        return bool(curves) and all(curve.runs_backwards for curve in curves)

    @property
    def curve_sign(self) -> int:
        return self.signs[self.curve_objective] * (-1 if self.curves_are_opposed else 1)

    @property
    def has_names(self) -> bool:
        """Whether the user has named the objectives, or the name of what is reported fits."""
        is_monitored = attrs.MONITOR in self.system_attrs and not self.reports_other_metric
        return is_monitored or bool(self.system_attrs.get(attrs.METRIC_NAMES))

    @cached_property
    def metrics(self) -> list[str]:
        """Each objective's name."""
        names, count = attrs.metric_names(self.system_attrs), len(self.maximize)
        if len(names) == count and self.has_names:
            return list(map(str, names))
        return ["value"] if count == 1 else [f"objective {index}" for index in range(count)]

    def parameters(self, *objectives: int) -> list[str]:
        """All of their names. Those that mattered for these objectives come first."""
        first = (effect.name for index in objectives for effect in self.importance[index].effects)
        return list(dict.fromkeys([*first, *(name for t in self.trials for name in t.params)]))

    @cached_property
    def by_number(self) -> dict[int, FrozenTrial]:
        return {trial.number: trial for trial in self.trials}

    @cached_property
    def statuses(self) -> dict[int, TrialStatus]:
        return {trial.number: trial_status(trial) for trial in self.trials}

    @cached_property
    def outcomes(self) -> dict[int, str]:
        """One word for each trial, also for one that runs, waits, or breaks a constraint."""
        outcomes = {}
        for trial, status in zip(self.trials, self.statuses.values(), strict=True):
            broken = INFEASIBLE if trial.state in JUDGED and not is_feasible(trial) else ""
            failure = self.failure_kind(trial)
            outcomes[trial.number] = broken or failure or status.outcome or status.state
        return outcomes

    @cached_property
    def ranked(self) -> list[FrozenTrial]:
        """The complete trials that meet their constraints, by each objective in turn."""
        complete = (trial for trial in self.trials if trial.state is TrialState.COMPLETE)
        return sorted(filter(is_feasible, complete), key=self.losses)

    @property
    def leaders(self) -> list[FrozenTrial]:
        """The few whose reports show how the objective gets its value."""
        return self.ranked[:3]

    @cached_property
    def best(self) -> list[FrozenTrial]:
        """The best trial or the Pareto front. It is empty until a feasible trial is complete."""
        return [self.ranked[place] for place in best_places(list(map(self.losses, self.ranked)))]

    @property
    def winner(self) -> FrozenTrial | None:
        """The best trial, where there is one objective."""
        return self.best[0] if self.best and self.has_one_objective else None

    @cached_property
    def baseline(self) -> FrozenTrial | None:
        """The latest trial of ``--baseline`` to have ended, with or without a value."""
        ended = (trial for trial in reversed(self.trials) if trial.state.is_finished())
        return next((trial for trial in ended if trial.user_attrs.get(attrs.BASELINE)), None)

    @cached_property
    def importance(self) -> list[Importance]:
        """For each objective."""
        return [Importance(self.trials, *objective) for objective in enumerate(self.maximize)]

    @cached_property
    def in_order_of_work(self) -> list[FrozenTrial]:
        """By when each stopped training, which is not the order of their numbers."""

        def stopped(trial: FrozenTrial) -> datetime:
            if trial.datetime_start and was_left_paused(trial):
                seconds = trial.user_attrs.get(attrs.SECONDS, 0)
                return trial.datetime_start + timedelta(seconds=seconds)
            return trial.datetime_complete or datetime.max

        return sorted(self.trials, key=lambda trial: (stopped(trial), trial.number))

    @cached_property
    def failures(self) -> list[FailureCause]:
        """The commonest cause first. Messages that differ only in their numbers are one cause."""
        groups = defaultdict(list)
        for trial in self.trials:
            if kind := self.failure_kind(trial):
                message = self.statuses[trial.number].reason or "No reason was stored."
                if trial.state is TrialState.COMPLETE and not all(map(math.isfinite, trial.values)):
                    message = f"The objective returned {', '.join(map(str, trial.values))}."
                groups[kind, _NUMBER.sub("0", message)].append((trial.number, message))
        return [
            FailureCause(kind, group[-1][1], [number for number, _ in group])
            for (kind, _), group in sorted(groups.items(), key=lambda pair: -len(pair[1]))
        ]

    @property
    def code_versions(self) -> list[tuple[TrialState, int]]:
        """For each trial that notes which version of the study's code ran it."""
        noted = ((trial.state, trial.system_attrs.get(attrs.CODE_VERSION)) for trial in self.trials)
        return [(state, version) for state, version in noted if version is not None]

    @property
    def worker_seconds(self) -> float:
        return sum(status.seconds or 0.0 for status in self.statuses.values())

    def failure_kind(self, trial: FrozenTrial) -> str:
        """The outcome of a trial that failed or diverged, and otherwise empty."""
        outcome = self.statuses[trial.number].outcome
        return outcome if trial.state is TrialState.FAIL or outcome == Outcome.DIVERGED else ""

    def losses(self, trial: FrozenTrial) -> list[float]:
        """A complete trial's values, with the signs that make lower better."""
        return [sign * value for sign, value in zip(self.signs, trial.values, strict=True)]

    def score(self, trial: FrozenTrial, objective: int = 0) -> float | None:
        """A complete trial's value, or the best that another had shown; ``None`` unless finite.

        That is its best report. With folds, it is their mean, corrected by how much easier the
        best trial found them than the others. Of several objectives, it is the value that
        ``set_objective`` gave, and the one that was not given has the reports.
        """
        given = attrs.known_objectives(trial, len(self.maximize))
        if trial.state is TrialState.COMPLETE:
            values = [trial.values[objective]]
        elif given[objective] is not None and trial.state is not TrialState.FAIL:
            values = [given[objective]]
        elif given.count(None) > 1 or trial.state is TrialState.FAIL:
            values = []
        elif folds := self.fold_values(trial):
            values = [sum(folds) / len(folds) + self._fold_offset(len(folds))]
        else:
            offset = self._fold_offset(1)
            reports = filter(is_moderate, curve_of(trial).values())
            values = [self.as_value(each) + offset for each in reports] if self.as_value else []
        return (max if self.maximize[objective] else min)(filter(is_moderate, values), default=None)

    def best_settings(self, top: int) -> list[tuple[FrozenTrial, float]]:
        """With their scores, best first. Of trials with the same parameters, only the best counts.

        A pruner may leave very few trials complete. The best pruned ones then fill the places.
        """
        pruned = (trial for trial in self.trials if trial.state is TrialState.PRUNED)
        sound = (trial for trial in pruned if is_feasible(trial) and not self.failure_kind(trial))
        scored = [(trial, score) for trial in sound if (score := self.score(trial)) is not None]
        scored.sort(key=lambda pair: self.signs[0] * pair[1])
        chosen: list[tuple[FrozenTrial, float]] = []
        for trial, score in [*((trial, trial.values[0]) for trial in self.ranked), *scored]:
            if len(chosen) < top and all(trial.params != other.params for other, _ in chosen):
                chosen.append((trial, score))
        return chosen

    def baseline_level(self, objective: int) -> list[float]:
        """The baseline's score, if there is one."""
        score = self.score(self.baseline, objective) if self.baseline else None
        return [] if score is None else [score]

    def fold_values(self, trial: FrozenTrial) -> list[float]:
        """Of the folds that it has finished, under ``cross_validate``."""
        return list(map(float, trial.user_attrs.get(attrs.FOLD_VALUES, ())))

    def _fold_offset(self, count: int) -> float:
        """From the best trial's mean over its first folds to that over all of them."""
        folds = self.fold_values(self.winner) if self.winner else []
        return sum(folds) / len(folds) - sum(folds[:count]) / len(folds[:count]) if folds else 0.0


def is_moderate(value: float) -> bool:
    """Finite, and small enough to be subtracted and drawn."""
    return abs(value) < _LARGEST
