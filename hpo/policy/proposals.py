"""Chooses a new trial's parameters: the most hopeful of a few candidates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .curves import Floats
from .history import History
from .model import Model
from .promise import age_of
from .search_space import Number, SearchSpace
from .widening import Widening, widenings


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
