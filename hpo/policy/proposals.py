"""Chooses a new trial's parameters: the most hopeful of a few candidates."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial

from .curves import Floats, TrialCurve
from .history import History
from .model import Model, age_of
from .search_space import Number, SearchSpace


@dataclass(frozen=True, kw_only=True)
class Search:
    """Few candidates, most of them from anywhere: a thorough search of the model gets stuck."""

    anywhere: int
    nearby: int
    optimism: float  # In deviations.
    refining: float  # The greatest share of trials whose candidates all lie close to the best.


WIDE = Search(anywhere=11, nearby=2, optimism=1.5, refining=0.2)  # When a poor trial costs little,
NARROW = Search(anywhere=22, nearby=4, optimism=1.1, refining=0.33)  # and when trials are counted.

CENTRES = 3  # The best trials, which the nearby candidates are drawn around.
WIDTH = 0.36
REDRAW = 0.25  # The chance that a nearby candidate has another category.
EDGE = 0.55  # People put a range around the values they believe in.
EDGE_TRIALS = 33  # After this many trials that counts half as much.
EARLY = 0.15  # A trial that starts well is found out sooner.

REFINING_AGES = (30, 70)  # The share of refining trials grows between these ages,
REFINING_PATIENCE = 30  # and is halved after this many trials without a new best.
CLOSE = 24
CLOSE_WIDTH = 0.14  # At 50 trials. It shrinks with the square root of their number.
CLOSE_OPTIMISM = 0.5


def propose(
    history: History,
    model: Model,
    number: int,
    fixed: dict[str, Any],
    counted: bool,
    rng: np.random.Generator,
) -> dict[str, Any]:
    space, search = model.space, NARROW if counted else WIDE
    best = space.points[model.forecasts.argsort(kind="stable")[:CENTRES]]
    widened = widenings(history.records) if number % 2 else []
    age = age_of(history, history.trials + 1, counted=counted)
    refine = not widened and _is_refinement(number, history, age, search)
    if refine:
        width = CLOSE_WIDTH * math.sqrt(50 / (history.trials + 1))
        candidates = space.near(rng, rng.choice(best, CLOSE), width, redraw=0)
    else:
        # Candidates in poor categories are wasted, so a space with categories gets more.
        more = math.sqrt(min(math.prod(space.choices.clip(min=1).tolist()), 9))
        nearby = space.near(rng, rng.choice(best, round(search.nearby * more)), WIDTH, REDRAW)
        candidates = np.vstack([space.uniform(rng, round(search.anywhere * more)), nearby])
    if widened:
        _move_to_new_part(candidates, space, widened[number // 2 % len(widened)], rng)
    if fixed:
        given = space.place([fixed])
        candidates = np.where(np.isnan(given), candidates, given)
    points = space.as_run(candidates)

    final, deviation, early = model.predict(points)
    score = final + EARLY * early - (CLOSE_OPTIMISM if refine else search.optimism) * deviation
    if not refine:
        off_centre = np.nansum(12 * (points[:, space.choices == 0] - 0.5) ** 2 - 1, axis=1)
        score += (
            EDGE
            / (1 + history.trials / EDGE_TRIALS)
            * off_centre
            / math.sqrt(model.features.dimensions)
        )
    if history.discrete:
        score += 1000 * _were_tried(points, space)
    return space.params(candidates[score.argmin()])


def _is_refinement(number: int, history: History, age: int, search: Search) -> bool:
    if not history.best:
        return False
    since_best = max(number - history.best[0].number, 0)
    share = np.interp(age, REFINING_AGES, (0, search.refining))
    share /= 1 + since_best / REFINING_PATIENCE
    return bool((number + 1) * 0.7548776662 % 1 < share)  # More even than chance would be.


def _move_to_new_part(
    candidates: Floats, space: SearchSpace, widening: Widening, rng: np.random.Generator
) -> None:
    if isinstance(axis := space.axes.get(widening.name), Number):
        units = rng.random(256)
        new = [unit for unit in units if widening.is_new({widening.name: axis.value(unit)})]
        if new:
            candidates[:, list(space.axes).index(widening.name)] = rng.choice(new, len(candidates))


def _were_tried(points: Floats, space: SearchSpace) -> Floats:
    ours, known = (np.nan_to_num(some, nan=-1) for some in (points, space.points))
    distances = np.abs(ours[:, None] - known).sum(axis=2).min(axis=1)
    return np.asarray(distances < 1e-9, dtype=float)


# Notices a range that the user has just widened, so that its new part gets a fair look.


RECENT = 12  # The look lasts for this many trials.
STEADY = 5  # A range that changed within this many trials before is one that varies by trial.


@dataclass(frozen=True)
class Widening:
    name: str
    low: float  # The range before.
    high: float

    def is_new(self, params: Mapping[str, Any]) -> bool:
        value = params.get(self.name)
        return isinstance(value, int | float) and not self.low <= value <= self.high


def widenings(records: Sequence[TrialCurve]) -> list[Widening]:
    """Of the last trial's parameters. The records are in order of number."""
    if len({record.ranges for record in records[-RECENT - 1 :]}) < 2:
        return []
    trials = [record.trial for record in records if record.trial.params]
    found = []
    for name, newest in sorted(trials[-1].distributions.items()):
        if not isinstance(newest, FloatDistribution | IntDistribution):
            continue
        recent = _ranges(trials[-RECENT - STEADY :], name)
        since = recent.index((newest.low, newest.high))
        before, after = recent[:since], recent[since:]
        if len(before) < STEADY or len({*before[-STEADY:]}) > 1 or len({*after}) > 1:
            continue
        lows, highs = zip(*_ranges(trials, name)[: -len(after)], strict=True)
        if newest.low < min(lows) or newest.high > max(highs):
            found.append(Widening(name, min(lows), max(highs)))
    return found


def _ranges(trials: Sequence[FrozenTrial], name: str) -> list[tuple[float, float]]:
    kinds = (trial.distributions.get(name) for trial in trials)
    return [(k.low, k.high) for k in kinds if isinstance(k, FloatDistribution | IntDistribution)]


# Keeps a space of integers, steps and categories from repeating a setting.
#
# The objective asks for one parameter at a time, and may choose the next by the last. So each value
# is checked as it is asked for: it must leave some setting that has not been tried.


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
