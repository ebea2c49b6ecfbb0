"""Notices a range that the user has just widened, so that its new part gets a fair look."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optuna.distributions import FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial

from .curves import TrialCurve

RECENT = 12  # The look lasts for this many trials.
STEADY = 5  # A range that changed within this many trials before is one that varies by trial.


@dataclass(frozen=True)
class Widening:
    name: str
    low: float  # The range before.
    high: float

    def is_new(self, params: Mapping[str, Any]) -> bool:
        value = params.get(self.name)
        return isinstance(value, int | float) and not self.low <= value <= self.high


def widenings(records: Sequence[TrialCurve]) -> list[Widening]:
    """Of the last trial's parameters. The records are in order of number."""
    if len({record.ranges for record in records[-RECENT - 1 :]}) < 2:
        return []
    trials = [record.trial for record in records if record.trial.params]
    found = []
    for name, newest in sorted(trials[-1].distributions.items()):
        if not isinstance(newest, FloatDistribution | IntDistribution):
            continue
        recent = _ranges(trials[-RECENT - STEADY :], name)
        since = recent.index((newest.low, newest.high))
        before, after = recent[:since], recent[since:]
        if len(before) < STEADY or len({*before[-STEADY:]}) > 1 or len({*after}) > 1:
            continue
        lows, highs = zip(*_ranges(trials, name)[: -len(after)], strict=True)
        if newest.low < min(lows) or newest.high > max(highs):
            found.append(Widening(name, min(lows), max(highs)))
    return found


def _ranges(trials: Sequence[FrozenTrial], name: str) -> list[tuple[float, float]]:
    kinds = (trial.distributions.get(name) for trial in trials)
    return [(k.low, k.high) for k in kinds if isinstance(k, FloatDistribution | IntDistribution)]
