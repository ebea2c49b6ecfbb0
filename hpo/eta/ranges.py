"""Times with a range that should hold the truth about four times in five."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

_DEVIATIONS = 1.4  # From an estimate to each end of its range.
_PACE_DOUBT = 0.05  # The host's pace is never known better than this.
_GREATEST_DOUBT = 3.0
# An overrun's range reaches further down, since trials tend to be shorter than those before them.
_OVERRUN_QUANTILES = (0.03, 0.5, 0.9)


class Estimate(NamedTuple):
    low: float
    seconds: float
    high: float


def around(seconds: float, spread: float = 0.0) -> Estimate:
    """A time with this standard deviation. It is taken as log-normal, so it stays above zero."""
    if seconds <= 0:
        return Estimate(0.0, 0.0, 0.0)
    doubt = math.hypot(min(spread / seconds, _GREATEST_DOUBT), _PACE_DOUBT)
    factor = math.exp(_DEVIATIONS * math.sqrt(math.log1p(doubt**2)))
    return Estimate(seconds / factor, seconds, seconds * factor)


def earliest(estimates: Iterable[Estimate]) -> Estimate:
    return Estimate(*map(min, zip(*estimates, strict=True)))


def latest(estimates: Iterable[Estimate]) -> Estimate:
    return Estimate(*map(max, zip(*estimates, strict=True)))


def variation(values: Sequence[float]) -> float:
    """The standard deviation over the mean."""
    mean = fmean(values or [0.0])
    return math.sqrt(fmean([(value / mean - 1) ** 2 for value in values])) if mean > 0 else 0.0


def overrun(lengths: Sequence[float], workers: int) -> Estimate:
    """How long the slowest of these workers goes on after a limit, in trials of these lengths.

    Each is at some unknown point of a trial, and more likely of a long one than of a short one.
    """
    if not workers:
        return Estimate(0.0, 0.0, 0.0)
    return Estimate(*(_time_holding(q ** (1 / workers), lengths) for q in _OVERRUN_QUANTILES))


def _time_holding(share: float, lengths: Sequence[float]) -> float:
    """The time that keeps this share of the trials' total, if each is cut off at it."""
    wanted = share * sum(lengths)
    for index, length in enumerate(sorted(lengths)):
        if (longer := len(lengths) - index) * length >= wanted:
            return wanted / longer
        wanted -= length
    return max(lengths, default=0.0)
