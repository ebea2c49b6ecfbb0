"""Intervals and paired comparisons, by Student's t. SciPy is no dependency."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev

LEVEL = 0.95


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Of the mean. One value gives none."""
    if len(values) < 2:
        return None
    half = t_quantile(LEVEL, len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def differs_from_zero(differences: Sequence[float], candidates: int) -> bool:
    """For the differences between two of the candidates, seed by seed.

    The data itself chooses which candidate comes first, so any pair might have been the one
    compared. The chance of a false alarm is therefore divided among all pairs (Bonferroni).
    """
    if len(differences) < 2:
        return False
    level = 1 - (1 - LEVEL) / math.comb(candidates, 2)
    error = stdev(differences) / math.sqrt(len(differences))
    return abs(fmean(differences)) > t_quantile(level, len(differences) - 1) * error


def t_quantile(level: float, degrees: int) -> float:
    """The t whose interval around zero holds this share of the distribution."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _share_within(middle, degrees) < level else (low, middle)
    return math.sqrt(degrees) * math.tan(low)


def _share_within(angle: float, degrees: int) -> float:
    """For t = sqrt(degrees) * tan(angle). With whole degrees of freedom it is a finite sum."""
    is_odd, cosine = degrees % 2, math.cos(angle)
    term, total = cosine if is_odd else 1.0, 0.0
    for power in range(is_odd, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return 2 / math.pi * (angle + total) if is_odd else total
