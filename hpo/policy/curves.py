"""What the policy keeps of a trial. Values are signed so that lower is always better."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, takewhile

import numpy as np
from numpy.typing import NDArray
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...trials.early_stopping import EarlyStopping

Floats = NDArray[np.float64]

RUNGS = 63  # Rung k is epoch 2**k. There are enough for objectives that count in samples.


@dataclass(frozen=True, kw_only=True, eq=False)
class TrialCurve:
    trial: FrozenTrial
    epochs: list[int]  # Of its reports, counted from 1.
    bests: list[float]  # The best value so far at each report; infinity before a finite one.
    rungs: Floats  # The best value so far at each rung; NaN at those it did not reach.
    planned: int | None  # The epochs it meant to run, if it said.
    stalled: int  # Reports since it last improved.
    latest: float  # Its last report.
    flat: int  # Reports in a row that equal the one before.
    value: float | None  # Its result, if it is COMPLETE.
    diverged: bool
    failed: bool

    @property
    def best(self) -> float:
        return self.bests[-1] if self.bests else math.inf

    def best_at(self, epoch: float) -> float:
        reports = bisect_right(self.epochs, epoch)
        return self.bests[reports - 1] if reports else math.inf

    def has_stalled(self, planned: int) -> bool:
        """Whether it has gone without improving for a good part of its ``planned`` epochs."""
        if len(self.epochs) < 2:
            return False
        # With sparse reports, each one stands for several epochs.
        stride = (self.epochs[-1] - self.epochs[0]) / (len(self.epochs) - 1)
        # The smoothed value creeps towards a flat curve for ever, and that counts as improving.
        is_flat = self.flat >= 2 and self.flat * stride > 0.2 * planned
        return is_flat or (self.stalled >= 2 and self.stalled * stride >= 0.15 * planned)


def curve_of(trial: FrozenTrial, sign: int) -> TrialCurve:
    reports = sorted(trial.intermediate_values.items())
    shift = 1 if reports and reports[0][0] == 0 else 0
    epochs = [step + shift for step, _ in reports]
    values = [sign * value if math.isfinite(value) else math.inf for _, value in reports]
    bests = list(accumulate(values, min))
    rungs = np.full(RUNGS, np.nan)
    reached = 0
    for epoch, best in zip(epochs, bests, strict=True):
        if epoch.bit_length() > reached:
            rungs[reached : epoch.bit_length()] = best
            reached = epoch.bit_length()

    value = sign * trial.values[0] if trial.state == TrialState.COMPLETE else None
    diverged = values[-1:] == [math.inf]
    diverged |= trial.user_attrs.get(attrs.OUTCOME) == attrs.Outcome.DIVERGED
    stalled = _count(trial, attrs.EPOCHS_NO_IMPROVE)
    return TrialCurve(
        trial=trial,
        epochs=epochs,
        bests=bests,
        rungs=rungs,
        planned=_count(trial, attrs.EPOCHS) or None,
        stalled=_reports_without_gain(values) if stalled is None else stalled,
        latest=values[-1] if values else math.inf,
        flat=sum(1 for _ in takewhile(lambda one: one == values[-1], reversed(values[:-1]))),
        value=value,
        diverged=diverged,
        failed=trial.state == TrialState.FAIL or (diverged and min(bests, default=0) == math.inf),
    )


def _count(trial: FrozenTrial, key: str) -> int | None:
    """Anyone can write a trial's attributes, so what is not a count is ignored."""
    count = trial.user_attrs.get(key)
    return count if isinstance(count, int) and count >= 0 else None


def _reports_without_gain(values: list[float]) -> int:
    stopping = EarlyStopping()
    for report, value in enumerate(values, start=1):
        stopping.update(value, report)
    return stopping.epochs_no_improve
