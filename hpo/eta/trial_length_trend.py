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
_USUAL_POWER_PAUSING = 0.5  # A paused trial may go on later, so the early ones are shorter too.
_GREATEST_POWER = 1.3
_TRUST = 10  # In the usual power. The first twenty trials or so weigh as much.


def pruner_share(overview: Overview) -> float:
    """From 0 to 1: how far pruning and pausing set the length of trials."""
    # A trial that pruned itself before any epoch met no pruner.
    pruned = sum(t.state == "pruned" and bool(t.epochs_trained) for t in overview.recent)
    paused = len(overview.paused)
    # Where under a tenth are cut short, the pruner can't be what sets their length.
    return min(10 * (pruned + paused) / max(len(overview.recent) + paused, 1), 1.0)


def length_trend(overview: Overview, trials: Sequence[tuple[int, float | None]]) -> list[float]:
    """For each (number, epochs): how long the trials to come should be, relative to that one."""
    counts, usual = overview.counts, _USUAL_POWER_PAUSING if overview.paused else _USUAL_POWER
    aged = [(_age(number), epochs) for number, epochs in trials if epochs]
    power = pruner_share(overview) * _fitted_power(aged, usual)
    started = counts.done + counts.running + len(overview.paused)
    to_start = _SETTLED_TRIALS
    if overview.budget.trials:
        to_start = max(min(overview.budget.trials - started, to_start), 1)
    following = started + counts.failed
    coming = fmean(math.exp(-power * _age(following + ahead)) for ahead in range(to_start))
    return [coming * math.exp(power * _age(number)) for number, _ in trials]


def _age(number: int) -> float:
    return math.log(min(max(number, 0), _SETTLED_TRIALS) + 2)


def _fitted_power(trials: Sequence[tuple[float, float]], usual: float) -> float:
    """One step of a gamma regression of epochs on age, from the usual power."""
    if not trials:
        return usual
    middle = fmean(age for age, _ in trials)
    levelled = [(age - middle, epochs * math.exp(usual * age)) for age, epochs in trials]
    level = fmean(epochs for _, epochs in levelled)
    slope = sum(age * (epochs / level - 1) for age, epochs in levelled)
    slope /= _TRUST + sum(age * age for age, _ in levelled)
    return min(max(usual - slope, 0.0), _GREATEST_POWER)
