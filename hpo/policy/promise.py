"""A trial's promise: above zero, its next rung is worth more than a new trial.

It is a weighted sum, and docs/pruning.md explains the terms.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from .curves import HUGE, Floats, TrialCurve
from .history import History
from .model import Model

BASE = -2.0
FIRST = -1.0
FORECAST = 1.1
CHANCE = 0.9
SHARE = 1.05
LEAD = 0.4
PEER = 0.6
PACE = 0.85
ROOM = 0.4
MATURITY = 2.2
LENGTH = 0.85

# When trials are what is counted, a new one costs more than its epochs. So the policy acts from the
# start like a study of this size, and gives each trial more of its early epochs.
COUNTED_AGE = 75
COUNTED = 3.25
COUNTED_LATE = 5.0

OLDEST = 500
HEAD_START = 10  # An earlier study counts as this many trials.


def age_of(history: History, trials: int, *, counted: bool) -> int:
    """The number of trials that the policy acts as if a study of ``trials`` had."""
    age = max(COUNTED_AGE, trials // 2) if counted else trials + HEAD_START * bool(history.earlier)
    return min(age, OLDEST)


def promises(
    records: list[TrialCurve], history: History, model: Model, *, trials: int, counted: bool
) -> Floats:
    """For unfinished trials that are in the model, in a study of ``trials``."""
    rungs, rows = model.rungs, np.array([model.rows[record.number] for record in records])
    k = rungs.depths[rows]
    time, forecast, rank = rungs.times[k], model.forecasts[rows], rungs.ranks[k, rows]
    leader = next((model.rows[best.number] for best in history.best if best.reports), None)
    peer = 0 if leader is None else (rungs.scores[k, leader] - rungs.scores[k, rows]).clip(-2, 2)
    length = min(max(rungs.epochs[-1] / rungs.epochs[0], 10), 300)  # In first reports.
    return np.asarray(
        BASE
        + FIRST * (k == 0)
        - FORECAST * forecast
        + CHANCE * model.chances[rows].clip(min=-5)
        - SHARE * np.log((rank + 0.5) / (rungs.counts[k] + 1))
        + LEAD * (rank == 0)
        + PEER * peer
        + PACE * time * _pace(records, history, model, rows)
        + ROOM * np.log((rungs.counts[k] + 1) / (rungs.counts[k + 1] + 1))
        + MATURITY * math.log(age_of(history, trials, counted=counted) / 50)
        - LENGTH * time * math.log(length / 30)
        + counted * (COUNTED - COUNTED_LATE * time)
    )


def _pace(
    records: list[TrialCurve], history: History, model: Model, rows: NDArray[np.int_]
) -> Floats:
    """From -1 to 1: above 0 if gaining as over its last two rungs reaches the best value seen."""
    times, values, k = model.rungs.times, model.rungs.values, model.rungs.depths[rows]
    back = np.maximum(k - 2, 0)
    stretch = (1 - times[k]).clip(min=0) / (times[k] - times[back]).clip(min=0.01)
    gain = (values[back, rows] - values[k, rows]) * stretch
    best = min((r.best for r in (*history.records, *records) if not r.failed), default=HUGE)
    gap = (values[k, rows] - best).clip(0, HUGE)
    return np.asarray(np.divide(gain - gap, gain + gap, out=-np.ones(len(k)), where=gain + gap > 0))
