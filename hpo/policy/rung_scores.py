"""Puts trials that stopped at different epochs on one scale.

A score is like a standard normal variable over all trials: 0 is middling and -2 is excellent.
Those that reach a rung are a selected few, so their scores there are spread around what their
scores at the rung before predict, not around 0.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .curves import RUNGS, Floats, TrialCurve

MEMORY = 0.65  # Scores this far apart in time correlate by 1/e.
MAGNITUDE = 0.75  # The share of a score that comes from the value's size, not from its rank.
WORST = 0.2  # However bad a value is, its size counts as this much of the best value's.


def _normal(share: Floats) -> Floats:
    """Tukey's approximation to the normal quantile."""
    return np.asarray(4.91 * (share**0.14 - (1 - share) ** 0.14))


@dataclass(frozen=True)
class Rung:
    values: Floats  # Of the trials that reached it, sorted.
    mean: float
    spread: float

    def score(self, values: Floats, *, newcomer: bool = False) -> Floats:
        """Score the rung's own values, or a newcomer's as if it were among them."""
        count = len(self.values) + newcomer
        ranks = self.values.searchsorted(values) + self.values.searchsorted(values, "right")
        scores = _normal((ranks + newcomer) / (2 * count))
        if count >= 3:
            best, median = float(self.values[0]), float(self.values[len(self.values) // 2])
            if 0 < median - best < math.inf:
                size = np.clip(values, median - 1.3 * (median - best), median + (median - best))
                size = np.minimum((size - median) / (median - best), WORST)
                scores += MAGNITUDE * (size * _normal(np.asarray(1 - 0.5 / count)) - scores)
        return self.mean + self.spread * scores


class RungScores:
    """Rungs at epochs 1, 2, 4 and so on below ``horizon``, then one for the final results.

    Time runs from 0 at the first report to 1 at the horizon, on a log scale.
    """

    def __init__(self, records: list[TrialCurve], horizon: int) -> None:
        first = min(record.epochs[0] for record in records if record.epochs)
        self._lowest = min(first.bit_length(), RUNGS) - 1
        top = min(max((horizon - 1).bit_length(), self._lowest + 1), RUNGS)
        epochs = np.maximum(2.0 ** np.arange(self._lowest, top), first)
        self.times = np.append(np.log(epochs / first) / math.log(max(horizon / first, 2)), 1.0)

        values = np.full((len(records), len(self.times)), np.nan)
        values[:, :-1] = np.array([record.rungs for record in records])[:, self._lowest : top]
        for row, record in enumerate(records):
            if record.failed:
                values[row] = np.nan
                values[row, 0] = np.inf
            elif record.epochs and _has_settled(record, horizon):
                # It had nothing more to give, so its best stands for the rungs it did not reach.
                values[row, np.isnan(values[row])] = record.best
                values[row, -1] = np.nan if record.value is None else record.value

        reached = ~np.isnan(values)
        self.depths = reached.sum(axis=1)
        self.scores = np.full(values.shape, np.nan)
        self.rungs: list[Rung] = []
        for k, rows in enumerate(reached.T):
            mean, spread = 0.0, 1.0
            if k and rows.any():
                before = self.scores[rows, k - 1]
                kept = math.exp((self.times[k - 1] - self.times[k]) / MEMORY)
                mean = kept * float(before.sum()) / len(before)
                square = kept**2 * float(before @ before) / len(before)
                spread = math.sqrt(max(square - mean**2 + 1 - kept**2, 0))
            here = values[rows, k]
            self.rungs.append(Rung(np.sort(here), mean, spread))
            if len(here):
                self.scores[rows, k] = self.rungs[k].score(here)

    def rung_at(self, epoch: int) -> int | None:
        """The highest rung at or below ``epoch``; None outside the rungs."""
        k = epoch.bit_length() - 1 - self._lowest
        return k if 0 <= k < len(self.times) - 1 else None

    def best_first(self) -> list[int]:
        """The rows that have a score, by the final score it leads one to expect."""
        rows = np.flatnonzero(self.depths)
        last = self.depths[rows] - 1
        expected = self.scores[rows, last] * np.exp((self.times[last] - 1) / MEMORY)
        return [int(row) for row in rows[expected.argsort(kind="stable")]]


def _has_settled(record: TrialCurve, horizon: int) -> bool:
    if record.value is not None:
        return True
    if record.stalled < 2 and not record.diverged:
        return False
    stopped = record.diverged or record.has_stalled(record.planned or horizon)
    return stopped and record.trial.state.is_finished()
