"""Keeps a space of integers, steps and categories from repeating a setting.

The objective asks for one parameter at a time, and may choose the next by the last. So each value
is checked as it is asked for: it must leave some setting that has not been tried.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial


def untried_value(
    tried: Sequence[FrozenTrial],
    continuous: Sequence[FrozenTrial],
    trial: FrozenTrial,
    name: str,
    distribution: BaseDistribution,
    preferred: Any,
    rng: np.random.Generator,
) -> Any:
    """The value nearest to ``preferred`` that, with the trial's others, can make a new setting.

    ``tried`` have discrete parameters only. A value that led one of ``continuous`` to a continuous
    parameter always can.
    """
    groups, endless = (_by_value(_alike(some, trial), name) for some in (tried, continuous))
    spent = []
    for value in _nearest_first(distribution, preferred, rng):
        key = _key(value, distribution)
        if endless[key] or not _is_exhausted(groups[key], {*trial.params, name}):
            return value
        spent.append(value)
    # If a later parameter's range has grown, the least tried value is where there may be room.
    return min(spent, key=lambda value: len(groups[_key(value, distribution)]))


def _alike(trials: Sequence[FrozenTrial], trial: FrozenTrial) -> Sequence[FrozenTrial]:
    for name, value in trial.params.items():
        trials = _by_value(trials, name)[_key(value, trial.distributions[name])]
    return trials


def _is_exhausted(trials: list[FrozenTrial], fixed: set[str]) -> bool:
    """Whether ``trials``, which agree on the ``fixed`` parameters, cover all the rest."""
    longer = [trial for trial in trials if len(trial.params) > len(fixed)]
    if not longer:
        return bool(trials)
    # The parameter that the objective asks for next is in all of them, and with one range.
    newest = longer[-1].distributions
    names = sorted(newest.keys() - fixed)
    name = max(names, key=lambda n: sum(t.distributions.get(n) == newest[n] for t in longer))
    groups = _by_value(longer, name)
    if len(groups) < _size(newest[name]):
        return False
    keys = (_key(_value(newest[name], i), newest[name]) for i in range(_size(newest[name])))
    return all(_is_exhausted(groups[key], fixed | {name}) for key in keys)


def _by_value(trials: Iterable[FrozenTrial], name: str) -> defaultdict[float, list[FrozenTrial]]:
    groups: defaultdict[float, list[FrozenTrial]] = defaultdict(list)
    for trial in trials:
        if name in trial.params:
            groups[_key(trial.params[name], trial.distributions[name])].append(trial)
    return groups


def _key(value: Any, distribution: BaseDistribution) -> float:
    """Steps of a float differ in their last digits, and a category need not be hashable."""
    try:
        number = distribution.to_internal_repr(value)
    except (TypeError, ValueError):  # A queued trial can bring anything.
        return math.inf
    if isinstance(distribution, FloatDistribution) and distribution.step:
        return round(number / distribution.step, 6)
    return number


def _size(distribution: Any) -> int:
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    steps: int = round((distribution.high - distribution.low) / (distribution.step or 1))
    return steps + 1


def _value(distribution: Any, index: int) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[index]
    return min(distribution.low + index * (distribution.step or 0), distribution.high)


def _nearest_first(distribution: Any, preferred: Any, rng: np.random.Generator) -> Iterator[Any]:
    yield preferred
    size = _size(distribution)
    if isinstance(distribution, CategoricalDistribution):
        yield from (distribution.choices[index] for index in rng.permutation(size))
        return
    centre = round((preferred - distribution.low) / (distribution.step or 1))
    side = int(rng.choice((-1, 1)))
    for distance in range(1, size):
        for index in (centre + side * distance, centre - side * distance):
            if 0 <= index < size:
                yield _value(distribution, index)
