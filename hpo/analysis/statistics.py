"""How likely chance alone is to give what was seen. SciPy is no dependency."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.95  # Of intervals and paired comparisons.


def f_tail(ratio: float, above: int, below: int) -> float:
    """The chance of an F ratio this large, by Paulson's approximation."""
    a, b, root = 2 / (9 * above), 2 / (9 * below), max(ratio, 0.0) ** (1 / 3)
    z = ((1 - b) * root - (1 - a)) / math.sqrt(b * root**2 + a)
    return math.erfc(z / math.sqrt(2)) / 2


def chance_of_rise(x: ArrayLike, y: ArrayLike) -> float:
    """The chance that ``y`` would rise with ``x`` as clearly as this, if the two were unrelated."""
    xs, ys = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    if len(xs) < 4 or xs.min() == xs.max() or ys.min() == ys.max():
        return 1.0
    xs, ys = xs / np.abs(xs).max(), ys / np.abs(ys).max()  # Their squares must not overflow.
    r, spare = float(np.corrcoef(xs, ys)[0, 1]), len(xs) - 2
    tail = f_tail(r * r * spare / max(1 - r * r, 1e-12), 1, spare) / 2
    return tail if r > 0 else 1 - tail


def chance_of_overlap(hits: int, drawn: int, marked: int, total: int) -> float:
    """The chance that ``drawn`` of ``total`` things include ``hits`` or more of the ``marked``."""
    whole = _log_choose(total, drawn)
    counts = range(max(hits, drawn + marked - total), min(drawn, marked) + 1)
    return sum(
        math.exp(_log_choose(marked, k) + _log_choose(total - marked, drawn - k) - whole)
        for k in counts
    )


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's t interval for the mean. One value gives none."""
    if len(values) < 2:
        return None
    half = t_quantile(LEVEL, len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def differs_from_zero(differences: Sequence[float], candidates: int) -> bool:
    """A paired t test, for the differences between two of the candidates, seed by seed.

    The data itself chooses which candidate comes first, so any pair might have been the one
    compared. The chance of a false alarm is therefore divided among all pairs (Bonferroni).
    """
    if len(differences) < 2:
        return False
    level = 1 - (1 - LEVEL) / math.comb(candidates, 2)
    error = stdev(differences) / math.sqrt(len(differences))
    return abs(fmean(differences)) > t_quantile(level, len(differences) - 1) * error


@cache
def t_quantile(level: float, degrees: int) -> float:
    """The t whose interval around zero holds this share of the distribution."""
    # With t = sqrt(degrees) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, math.pi / 2, 100_001)
    within = np.append(0, np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(level * within[-1], within, angles))
