"""Advice to widen a range whose best trials lie at one of its ends.

Crowding alone is no evidence: an adaptive sampler gathers its trials wherever an early one was
lucky. So the parameter must also matter, and the results must improve all the way to that end.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import escape_controls
from .importance import (
    FEWEST_TRIALS,
    best_first,
    effects,
    how_many_best,
    matter_together,
    ranks_due_to,
)
from .significance import chance_of_rise
from .styled_text import param_text

_NEAR = 0.15  # Of the range, on its own scale.
_CHANCE = 0.025
_CHANCE_OF_TURN = 0.1
_MOST_BOUNDS = 3
# Names of quantities that cannot pass 1.
_FRACTION = re.compile(
    r"drop|prob|frac|ratio|sampl|momentum|beta|gamma|decay|smooth|keep|share|(^|[\W_])p($|[\W_])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Bound:
    name: str
    space: FloatDistribution | IntDistribution
    is_upper: bool

    @property
    def value(self) -> float:
        return self.space.high if self.is_upper else self.space.low

    def distance(self, value: float) -> float:
        """From 0 at this end to 1 at the other, and negative beyond this end."""
        low, high = self.space.low, self.space.high
        if self.space.log:
            low, high, value = math.log(low), math.log(high), math.log(max(value, 1e-300))
        return (high - value if self.is_upper else value - low) / (high - low)

    @property
    def is_natural(self) -> bool:
        """Such as no dropout, one layer, or all of the samples."""
        if not self.is_upper:
            return self.value == 0 or (self.value == 1 and isinstance(self.space, IntDistribution))
        is_fraction = self.value == 1 and self.space.low >= 0
        return is_fraction and _FRACTION.search(self.name) is not None


def crowded_bounds(trials: Sequence[FrozenTrial], *, maximize: bool) -> list[str]:
    ordered = best_first(trials, maximize=maximize)
    if len(ordered) < FEWEST_TRIALS or ordered[0].state is not TrialState.COMPLETE:
        return []
    crowded = {
        bound.name: (bound, best)
        for name in ordered[0].params
        for bound in _open_bounds(name, trials)
        if (best := _best_if_near(bound, ordered))
    }
    if not crowded:
        return []
    names = [effect.name for effect in effects(trials, objective=0, maximize=maximize)]
    in_step = not names and matter_together(trials, objective=0, maximize=maximize)
    caveat = " The trials varied it in step with other parameters, so it may not be the cause."
    return [
        _text(*crowded[name]) + caveat * in_step
        for name in (crowded if in_step else names)
        if name in crowded and _improves_towards(crowded[name][0], trials, maximize, in_step)
    ][:_MOST_BOUNDS]


def _open_bounds(name: str, trials: Sequence[FrozenTrial]) -> list[_Bound]:
    """The ends of the latest range that could be moved, and that no trial has looked beyond."""
    having = [trial for trial in trials if name in trial.params]
    spaces = [trial.distributions[name] for trial in having]
    numeric = [s for s in spaces if isinstance(s, FloatDistribution | IntDistribution)]
    if len(numeric) < len(spaces):
        return []
    space = numeric[-1]
    if space.high - space.low <= (space.step or 0):  # One value, or a switch.
        return []
    values = [trial.params[name] for trial in having]
    extremes, bounds = (min(values), max(values)), []
    for bound in (_Bound(name, space, False), _Bound(name, space, True)):
        # A bound that changes from trial to trial is worked out from another parameter.
        is_fixed = len({s.high if bound.is_upper else s.low for s in numeric}) <= 3
        is_outermost = min(map(bound.distance, extremes)) > -1e-9
        if is_fixed and is_outermost and not bound.is_natural:
            bounds.append(bound)
    return bounds


def _best_if_near(bound: _Bound, ordered: Sequence[FrozenTrial]) -> list[float]:
    values = [trial.params[bound.name] for trial in ordered if bound.name in trial.params]
    best = values[: how_many_best(len(values))]
    distances = list(map(bound.distance, best))
    return best if max(distances[0], median(distances)) <= _NEAR else []


def _improves_towards(
    bound: _Bound, trials: Sequence[FrozenTrial], maximize: bool, alone: bool
) -> bool:
    """Over the nearer half of the range, and with no turn for the worse just before its end."""
    pairs = ranks_due_to(bound.name, trials, maximize=maximize, alone=alone)
    distances, ranks = np.array([(bound.distance(value), rank) for value, rank in pairs]).T
    # With few trials, or few values, half of the range holds too little to show a trend.
    reach = max(0.5, np.sort(distances)[:8][-1], np.unique(distances)[:2][-1])
    half, end = distances <= reach, distances <= _NEAR
    return (
        chance_of_rise(distances[half], ranks[half]) < _CHANCE
        and chance_of_rise(distances[end], -ranks[end]) > _CHANCE_OF_TURN
    )


def _text(bound: _Bound, best: Sequence[float]) -> str:
    span = " to ".join(dict.fromkeys(map(param_text, (min(best), max(best)))))
    end, side = ("upper", "above") if bound.is_upper else ("lower", "below")
    return (
        f"The best trials crowd the {end} bound of {escape_controls(bound.name)}: the best "
        f"{len(best)} had {span}, and results improve towards the bound. Widen the range {side} "
        f"{bound.value:.6g}, if such values make sense."
    )
