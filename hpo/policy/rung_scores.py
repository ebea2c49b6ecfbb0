"""Puts trials that stopped at different epochs on one scale.

A score is like a standard normal variable over all trials: 0 is middling and -2 is excellent.
Those that reach a rung are a selected few, so their scores there are spread around what their
scores at the rung before predict, not around 0.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right

import numpy as np

from .curves import HUGE, RUNGS, Floats, TrialCurve

MEMORY = 0.77  # Scores this far apart in time correlate by 1/e.
MAGNITUDE = 0.47  # The share of a score that comes from the value's size, not from its rank.
WORST = 0.36  # However bad a value is, its size counts as this much of the best value's.


class RungScores:
    """The rungs that lie well before ``horizon``, then one for the final results.

    Time runs from 0 at the first report to 1 at the horizon, on a log scale. Each table has a row
    for each rung and a column for each record. The records must have a report, or have failed.
    """

    def __init__(self, records: list[TrialCurve], horizon: int) -> None:
        first = min((record.first_epoch for record in records if record.reports), default=1)
        self.lowest = bisect_right(RUNGS, first) - 1
        top = max(bisect_left(RUNGS, horizon / 1.2), self.lowest + 1)
        self.epochs = np.array([first, *RUNGS[self.lowest + 1 : top], horizon], dtype=float)
        self.times = np.log(self.epochs / first) / math.log(max(horizon / first, 2))
        self.times[-1] = 1

        values = np.full((len(records), len(self.times)), np.nan)
        values[:, :-1] = np.array([record.rungs for record in records])[:, self.lowest : top]
        for row, record in enumerate(records):
            if record.failed:
                values[row] = np.nan
                values[row, 0] = HUGE
            elif record.has_ended and _has_settled(record, horizon):
                # It had nothing more to give, so its best stands for the rungs it did not reach.
                values[row, np.isnan(values[row])] = record.best
                values[row, -1] = np.nan if record.value is None else record.value
        self.values = values = values.T.clip(-HUGE, HUGE)

        reached = ~np.isnan(values)
        self.counts = reached.sum(axis=1)  # The trials at each rung.
        self.depths = reached.sum(axis=0) - 1  # Each trial's highest rung.
        self.ranks = np.zeros(values.shape)  # The others that are as good or better.
        self.scores = np.zeros(values.shape)
        for k in np.flatnonzero(self.counts).tolist():
            rows = reached[k]
            self.ranks[k, rows], scores = _score(values[k, rows])
            if k:
                before = self.scores[k - 1, rows]
                kept = math.exp((self.times[k - 1] - self.times[k]) / MEMORY)
                mean = before.sum() / len(before)
                variance = max(before @ before / len(before) - mean**2, 0)
                scores = kept * mean + math.sqrt(kept**2 * (variance - 1) + 1) * scores
            self.scores[k, rows] = scores

    def is_past_last_rung(self, epoch: int) -> bool:
        """Whether it has reached a rung too near the horizon to be among these."""
        return bisect_right(RUNGS, epoch) - self.lowest >= len(self.times)


def _score(values: Floats) -> tuple[Floats, Floats]:
    """Ranks, and scores around 0. The logit over 1.7 is close to the normal quantile."""
    ordered, count = np.sort(values), len(values)
    up_to = ordered.searchsorted(values, "right")
    twice = ordered.searchsorted(values) + up_to
    scores = np.log(twice / (2 * count - twice)) / 1.7
    median = ordered[count // 2]
    if count > 2 and ordered[0] < median < HUGE:
        span = median - ordered[0]
        size = np.minimum(values - median, WORST * span) / span
        scores += MAGNITUDE * (size * (math.log(2 * count - 1) / 1.7) - scores)
    return np.asarray(up_to - 1, dtype=float), scores


def _has_settled(record: TrialCurve, horizon: int) -> bool:
    if record.value is not None or record.diverged:
        return True
    return record.has_stalled(record.planned or horizon) and not record.is_scheduled
