"""What the policy keeps of a trial. Values are signed so that lower is always better."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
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


class Seconds(NamedTuple):
    """What these take, or 0 if that is not known. Only a limit of time has them stored."""

    epoch: float
    start: float
    resume: float


SECONDS_KEYS = attrs.EPOCH_SECONDS, attrs.START_SECONDS, attrs.RESUME_SECONDS


@dataclass(frozen=True, kw_only=True, eq=False)
class TrialCurve:
    trial: FrozenTrial
    number: int
    sign: int  # -1 if its curve improves upwards.
    ranges: str  # Equal for trials that have the same parameters with the same ranges.
    is_discrete: bool  # Whether it has parameters, and none of them is continuous.
    reports: int
    first_epoch: int  # Epochs are counted from 1. These three are 0 without such a report.
    previous_epoch: int
    epoch: int
    step: int  # Its last report's, as the objective counted it.
    best: float  # Infinity before a finite report.
    latest: float
    rungs: Floats  # The best value so far at each rung; NaN at those it did not reach.
    planned: int | None  # The epochs it meant to run, if it said.
    stalled: int  # Reports since it last improved.
    flat: int  # Reports in a row that equal the one before.
    objective: int  # The one that its curve belongs to.
    value: float | None  # That one's result, if it is COMPLETE.
    others: tuple[float, ...]  # The study's other objectives. NaN for one that is not known.
    diverged: bool
    failed: bool  # Whether it raised, or diverged without a finite report.
    # Shared with the reader, which only appends: the first ``reports`` items are this curve's.
    _epochs: list[int]
    _bests: list[float]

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
        noted = map(self.trial.user_attrs.get, SECONDS_KEYS)
        return Seconds(*(s if isinstance(s, float) and 0 < s < math.inf else 0.0 for s in noted))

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

    def has_stalled(self, planned: int) -> bool:
        """Whether it has gone without improving for a good part of its ``planned`` epochs."""
        if self.reports < 2:
            return False
        # With sparse reports, each one stands for several epochs.
        stride = (self.epoch - self.first_epoch) / (self.reports - 1)
        # The smoothed value creeps towards a flat curve for ever, and that counts as improving.
        is_flat = self.flat >= 2 and self.flat * stride > 0.2 * planned
        return is_flat or (self.stalled >= 2 and self.stalled * stride >= STALL * planned)


class CurveReader:
    """Follows one trial, and takes in only the reports that are new since it last looked."""

    def __init__(self, signs: tuple[int, ...]) -> None:
        self._signs, self._sign = signs, signs[0]  # The study's objectives', and the curve's.
        self._last: TrialCurve | None = None
        self._ranges = 0, "[]", False  # With the number of parameters.
        self._clear()

    def _clear(self) -> None:
        self._step = -1  # Of the last report taken in.
        self._shift = 0
        self._epochs: list[int] = []
        self._bests: list[float] = []
        self._rungs = np.full(len(RUNGS), np.nan)
        self._stopping = EarlyStopping()
        self._latest = math.inf
        self._flat = 0

    def read(self, trial: FrozenTrial) -> TrialCurve:
        if self._last and trial is self._last.trial and trial.state == TrialState.WAITING:
            return self._last
        reports = trial.intermediate_values if len(self._signs) == 1 else reports_of(trial)
        known = attrs.known_objectives(trial, len(self._signs))
        objective = known.index(None) if known.count(None) == 1 else 0
        # A run may stop early on its loss in a study that maximizes the accuracy.
        sign = _SIGNS.get(str(trial.user_attrs.get(attrs.DIRECTION)), self._signs[objective])
        if sign != self._sign or (news := self._news(trial, reports)) is None:
            self._clear()
            self._sign, news = sign, sorted(reports.items())
        elif not news and self._last and _is_idle(self._last.trial, trial):
            return self._last
        for step, value in news:
            self._take(step, self._signed(value))
        self._last = self._curve(trial, objective, known)
        return self._last

    def _signed(self, value: float) -> float:
        return self._sign * value if math.isfinite(value) else math.inf

    def _news(
        self, trial: FrozenTrial, reports: dict[int, float]
    ) -> list[tuple[int, float]] | None:
        """None unless the same attempt has only added later reports."""
        count = len(reports) - len(self._epochs)
        if not (self._last and self._epochs) or count < 0:
            return None
        if trial.datetime_start != self._last.trial.datetime_start:
            return None
        if self._step not in reports or self._signed(reports[self._step]) != self._latest:
            return None
        news = sorted(islice(reversed(reports.items()), count))
        return None if news and news[0][0] <= self._step else news

    def _take(self, step: int, value: float) -> None:
        if step == 0:
            self._shift = 1
        epoch = step + self._shift
        best = min(value, self._bests[-1]) if self._bests else value
        reached = bisect_right(RUNGS, self._epochs[-1]) if self._epochs else 0
        if reached < len(RUNGS) and RUNGS[reached] <= epoch:
            self._rungs = self._rungs.copy()  # Earlier curves hold the old one.
            self._rungs[reached : bisect_right(RUNGS, epoch)] = min(max(best, -HUGE), HUGE)
        self._flat = self._flat + 1 if self._epochs and value == self._latest else 0
        self._step, self._latest = step, value
        self._stopping.update(value, epoch)
        self._epochs.append(epoch)
        self._bests.append(best)

    def _curve(self, trial: FrozenTrial, objective: int, known: list[float | None]) -> TrialCurve:
        if len(kinds := trial.distributions) != self._ranges[0]:
            discrete = bool(kinds) and all(map(is_discrete, kinds.values()))
            self._ranges = len(kinds), repr(sorted(kinds.items())), discrete
        reports = len(self._epochs)
        best = self._bests[-1] if reports else math.inf
        diverged = reports > 0 and self._latest == math.inf
        diverged |= trial.user_attrs.get(attrs.OUTCOME) == attrs.Outcome.DIVERGED
        stalled = _count(trial, attrs.EPOCHS_NO_IMPROVE)
        is_complete = trial.state == TrialState.COMPLETE
        results = zip(self._signs, trial.values if is_complete else known, strict=True)
        others = [math.nan if result is None else sign * result for sign, result in results]
        value = others.pop(objective)
        return TrialCurve(
            trial=trial,
            number=trial.number,
            sign=self._sign,
            ranges=self._ranges[1],
            is_discrete=self._ranges[2],
            reports=reports,
            first_epoch=self._epochs[0] if reports else 0,
            previous_epoch=self._epochs[-2] if reports > 1 else 0,
            epoch=self._epochs[-1] if reports else 0,
            step=self._step,
            best=best,
            latest=self._latest,
            rungs=self._rungs,
            planned=_count(trial, attrs.EPOCHS) or None,
            stalled=self._stopping.epochs_no_improve if stalled is None else stalled,
            flat=self._flat,
            objective=objective,
            value=value if is_complete else None,
            others=tuple(others),
            diverged=diverged,
            failed=trial.state == TrialState.FAIL
            or (diverged and reports > 0 and best == math.inf),
            _epochs=self._epochs,
            _bests=self._bests,
        )


def is_paused(trial: FrozenTrial) -> bool:
    return (
        trial.state == TrialState.WAITING
        and trial.user_attrs.get(attrs.OUTCOME) == attrs.Outcome.PAUSED
    )


def _is_idle(old: FrozenTrial, new: FrozenTrial) -> bool:
    """A running trial is always read again: its object may be changed in place."""
    return old.state == new.state == TrialState.WAITING and old.user_attrs == new.user_attrs


def _count(trial: FrozenTrial, key: str) -> int | None:
    """Anyone can write a trial's attributes, so what is not a count is ignored."""
    count = trial.user_attrs.get(key)
    return count if isinstance(count, int) and count >= 0 else None


def is_discrete(distribution: BaseDistribution) -> bool:
    if isinstance(distribution, FloatDistribution):
        return distribution.step is not None or distribution.single()
    return isinstance(distribution, IntDistribution | CategoricalDistribution)
