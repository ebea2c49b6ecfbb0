"""How pruning shortens a study's trials as it goes on.

A pruner lets a trial go on if it stands out from those before, which grows ever rarer. On recorded
learning curves, lengths fall about as a power of the trial's number, for a hundred trials or so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

from ...storage.snapshots import Overview

_SETTLED_TRIALS = 100
_USUAL_POWER = 0.9
_GREATEST_POWER = 1.3
_TRUST = 10  # In the usual power. The first twenty trials or so weigh as much.


def length_trend(overview: Overview, trials: Sequence[tuple[int, float | None]]) -> list[float]:
    """For each (number, epochs): how long the trials to come should be, relative to that one."""
    counts, recent = overview.counts, overview.recent
    # A trial that pruned itself before any epoch met no pruner.
    pruned = sum(trial.state == "pruned" and bool(trial.epochs_trained) for trial in recent)
    # Where under a tenth are pruned, the pruner can't be what sets their length.
    share = min(10 * pruned / max(len(recent), 1), 1.0)
    power = share * _fitted_power([(_age(number), epochs) for number, epochs in trials if epochs])
    to_start = _SETTLED_TRIALS
    if overview.budget.trials:
        to_start = max(min(overview.budget.trials - counts.done - counts.running, to_start), 1)
    following = counts.done + counts.failed + counts.running
    coming = fmean(math.exp(-power * _age(following + ahead)) for ahead in range(to_start))
    return [coming * math.exp(power * _age(number)) for number, _ in trials]


def _age(number: int) -> float:
    return math.log(min(max(number, 0), _SETTLED_TRIALS) + 2)


def _fitted_power(trials: Sequence[tuple[float, float]]) -> float:
    """One step of a gamma regression of epochs on age, from the usual power."""
    if not trials:
        return _USUAL_POWER
    middle = fmean(age for age, _ in trials)
    levelled = [(age - middle, epochs * math.exp(_USUAL_POWER * age)) for age, epochs in trials]
    level = fmean(epochs for _, epochs in levelled)
    slope = sum(age * (epochs / level - 1) for age, epochs in levelled)
    slope /= _TRUST + sum(age * age for age, _ in levelled)
    return min(max(_USUAL_POWER - slope, 0.0), _GREATEST_POWER)
