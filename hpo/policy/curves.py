"""What the policy keeps of a trial. Values are signed so that lower is always better."""

from __future__ import annotations

import math
from bisect import bisect_right
from functools import cached_property
from itertools import islice
from operator import le
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import constraints_of
from ...trials.early_stopping import EarlyStopping
from ...trials.objectives import reports_of

Floats = NDArray[np.float64]

# The epochs at which trials are compared: 1, 2, 3, 5, 8, 13 and so on. There are enough for
# objectives that count in samples.
RUNGS = [1, 2]
while RUNGS[-1] < 2**62:
    RUNGS.append(RUNGS[-1] + RUNGS[-2])

STALL = 0.15  # The share of its epochs without a gain after which a trial has stalled.
HUGE = 1e150  # At a rung, it stands for infinity, so that differences stay finite.

_SIGNS = {"minimize": 1, "maximize": -1}
_NO_RUNGS: Floats = np.full(len(RUNGS), np.nan)


class Seconds(NamedTuple):
    """What these take, or 0 if that is not known. Only a limit of time has them stored."""

    epoch: float
    start: float
    resume: float


SECONDS_KEYS = attrs.EPOCH_SECONDS, attrs.START_SECONDS, attrs.RESUME_SECONDS


# Each report's epoch and the best value by then, and the count towards a stall. A trial's readings
# share them and only append, so a reading's own items are the first ``reports``.
_Shared = tuple[list[int], list[float], EarlyStopping]


class TrialCurve:
    """One reading of a trial, in a study whose objectives have these ``signs``.

    Given the trial's latest reading as ``before``, it takes in only the reports that are new.
    """

    def __init__(
        self, trial: FrozenTrial, signs: tuple[int, ...], before: TrialCurve | None = None
    ) -> None:
        self.trial, self.number = trial, trial.number
        known = attrs.known_objectives(trial, len(signs))
        # The objective that its curve belongs to.
        self.objective = known.index(None) if known.count(None) == 1 else 0
        # -1 if its curve improves upwards. A run may watch its loss in a study of the accuracy.
        self.sign = _SIGNS.get(str(trial.user_attrs.get(attrs.DIRECTION)), signs[self.objective])
        self._by_step = trial.intermediate_values if len(signs) == 1 else reports_of(trial)
        self._read(self._by_step, before)

        self.reports = len(self._epochs)
        # Epochs are counted from 1. These three are 0 without such a report.
        self.previous_epoch, self.epoch = [0, 0, *self._epochs[-2:]][-2:]
        self.first_epoch = self._epochs[0] if self.reports else 0
        self.planned = _count(trial, attrs.EPOCHS) or None  # The last step that it meant to reach.
        stalled = _count(trial, attrs.EPOCHS_NO_IMPROVE)  # Reports since it last improved.
        self.stalled = self._stopping.epochs_no_improve if stalled is None else stalled
        self.diverged = trial.user_attrs.get(attrs.OUTCOME) == attrs.Outcome.DIVERGED
        self.diverged |= self.reports > 0 and self.latest == math.inf
        # Whether it raised, or diverged without a finite report.
        self.failed = trial.state == TrialState.FAIL or (self.reports > 0 and self.best == math.inf)

        is_complete = trial.state == TrialState.COMPLETE
        signed = zip(signs, trial.values if is_complete else known, strict=True)
        results = [math.nan if result is None else sign * result for sign, result in signed]
        value = results.pop(self.objective)
        self.value = value if is_complete else None  # The result of its curve's objective,
        self.others = tuple(results)  # and of the study's others. NaN for one that is not known.

        kinds, self.asked = trial.distributions, len(trial.distributions)  # Its parameters so far.
        # Equal for trials that have the same parameters with the same ranges.
        self.ranges: str = (
            before.ranges if before and before.asked == self.asked else repr(sorted(kinds.items()))
        )

    def _read(self, reports: dict[int, float], before: TrialCurve | None) -> None:
        self.step = -1  # Its last report's, as the objective counted it.
        self.stride = 1  # The steps in an epoch. See ``epoch_at``.
        self.best = self.latest = math.inf  # Infinity before a finite report.
        self.flat = 0  # Reports in a row that equal the one before.
        self.rungs = _NO_RUNGS  # The best value so far at each rung; NaN at those it did not reach.
        if before and (news := self._news(reports, before)) is not None:
            self.step, self.best, self.latest = before.step, before.best, before.latest
            self.flat, self.rungs, self.stride = before.flat, before.rungs, before.stride
            self.shared: _Shared = before.shared
        else:
            self.shared, news = ([], [], EarlyStopping()), sorted(reports.items())
        self._epochs, self._bests, self._stopping = self.shared
        for step, value in news:
            self.stride = step if self.step == 0 else self.stride
            epoch = self.epoch_at(step) + (0 in reports and self.stride == 1)
            self._take(step, epoch, self._signed(value))

    def epoch_at(self, step: int) -> int:
        """Reports at the steps 0, 100 and 200 count as the epochs 1, 2 and 3.

        Otherwise the second would seem a hundred times as far into the training as the first.
        """
        return step if self.stride == 1 else math.ceil(step / self.stride) + 1

    def _news(
        self, reports: dict[int, float], before: TrialCurve
    ) -> list[tuple[int, float]] | None:
        """None unless the same attempt has only added later reports."""
        if (before.sign, before.trial.datetime_start) != (self.sign, self.trial.datetime_start):
            return None
        count = len(reports) - before.reports
        if count < 0 or before.step not in reports:
            return None
        news = sorted(islice(reversed(reports.items()), count))
        is_later = not news or news[0][0] > before.step
        return news if is_later and self._signed(reports[before.step]) == before.latest else None

    def _signed(self, value: float) -> float:
        return self.sign * value if math.isfinite(value) else math.inf

    def _take(self, step: int, epoch: int, value: float) -> None:
        self.flat = self.flat + 1 if self._epochs and value == self.latest else 0
        self.step, self.latest, self.best = step, value, min(value, self.best)
        reached = bisect_right(RUNGS, self._epochs[-1]) if self._epochs else 0
        if reached < len(RUNGS) and RUNGS[reached] <= epoch:
            self.rungs = self.rungs.copy()  # Earlier readings hold the old one.
            self.rungs[reached : bisect_right(RUNGS, epoch)] = min(max(self.best, -HUGE), HUGE)
        self._stopping.update(value, epoch)
        self._epochs.append(epoch)
        self._bests.append(self.best)

    @cached_property
    def is_discrete(self) -> bool:
        """Whether it has parameters, and none of them is continuous."""
        return self.asked > 0 and all(map(is_discrete, self.trial.distributions.values()))

    @cached_property
    def is_scored(self) -> bool:
        """Failures and broken constraints say nothing of the value: ``Feasibility`` learns them."""
        return self.reports > 0 and self.is_feasible and self.trial.state != TrialState.FAIL

    @property
    def is_protected(self) -> bool:
        return self.trial.user_attrs.get(attrs.NO_PRUNE) is True

    @property
    def is_scheduled(self) -> bool:
        """Whether its loop has seen a learning-rate schedule."""
        return self.trial.user_attrs.get(attrs.LR_SCHEDULED) is True

    @cached_property
    def constraints(self) -> tuple[float, ...]:
        """For the trial that asks, this reads the storage."""
        return tuple(constraints_of(self.trial))

    @cached_property
    def is_feasible(self) -> bool:
        return all(value <= 0 for value in self.constraints)

    def could_dominate(self, other: TrialCurve) -> bool:
        """Whether it is no worse than ``other`` in every objective but the curve's."""
        if not self.others:
            return True
        return self.objective == other.objective and all(map(le, self.others, other.others))

    @cached_property
    def seconds(self) -> Seconds:
        return seconds_of(self.trial)

    @cached_property
    def paused_bytes(self) -> int:
        """What its folder held when it was last paused."""
        return int(self.trial.system_attrs.get(attrs.PAUSE_COST, {}).get("bytes", 0))

    @cached_property
    def evidence(self) -> object:
        """Equal for two readings of a trial that tell the model the same."""
        end = (self.value, self.best, self.stalled, self.flat) if self.has_ended else None
        return self.number, self.ranges, self.first_epoch, self.rungs.tobytes(), self.failed, end

    @cached_property
    def has_ended(self) -> bool:
        """Whether it may have had no more to give, as opposed to being cut short."""
        stuck = self.stalled >= 2 or self.diverged
        return self.value is not None or (stuck and self.trial.state.is_finished())

    @property
    def is_at_rung(self) -> bool:
        """Whether its last report is the first at or after a rung."""
        return bisect_right(RUNGS, self.epoch) > bisect_right(RUNGS, self.previous_epoch)

    def best_at(self, epoch: float) -> float:
        reports = bisect_right(self._epochs, epoch, hi=self.reports)
        return self._bests[reports - 1] if reports else math.inf

    @cached_property
    def runs_backwards(self) -> bool:
        """Whether it only got worse from its start, and its result is some other number."""
        reports = sorted(self._by_step.items())
        start = [self._signed(value) for _, value in reports[:4]]
        worsens = len(start) == 4 and self.best == start[0] < start[1] < start[2] < start[3]
        return worsens and self.value not in (self.best, self.latest)

    def mean_to(self, step: int) -> float:
        """The mean of its reports up to that step. Infinity without any."""
        values = [self._signed(value) for at, value in self._by_step.items() if at <= step]
        return sum(values) / len(values) if values else math.inf

    def has_stalled(self, planned: int) -> bool:
        """Whether it has gone without improving for a good part of its ``planned`` epochs."""
        if self.reports < 2:
            return False
        # With sparse reports, each one stands for several epochs.
        spacing = (self.epoch - self.first_epoch) / (self.reports - 1)
        # The smoothed value creeps towards a flat curve for ever, and that counts as improving.
        is_flat = self.flat >= 2 and self.flat * spacing > 0.2 * planned
        return is_flat or (self.stalled >= 2 and self.stalled * spacing >= STALL * planned)


def seconds_of(trial: FrozenTrial) -> Seconds:
    noted = map(trial.user_attrs.get, SECONDS_KEYS)
    return Seconds(*(s if isinstance(s, float) and 0 < s < math.inf else 0.0 for s in noted))


def is_paused(trial: FrozenTrial) -> bool:
    return (
        trial.state == TrialState.WAITING
        and trial.user_attrs.get(attrs.OUTCOME) == attrs.Outcome.PAUSED
    )


def _count(trial: FrozenTrial, key: str) -> int | None:
    """Anyone can write a trial's attributes, so what is not a count is ignored."""
    count = trial.user_attrs.get(key)
    return count if isinstance(count, int) and count >= 0 else None


def is_discrete(distribution: BaseDistribution) -> bool:
    if isinstance(distribution, FloatDistribution):
        return distribution.step is not None or distribution.single()
    return isinstance(distribution, IntDistribution | CategoricalDistribution)
