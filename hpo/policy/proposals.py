"""Chooses a new trial's parameters: the most hopeful of some candidates.

``propose_by_curves`` asks the model of the learning curves. ``propose_by_results`` is for a study
that has none, and asks a Gaussian process.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from .curves import HUGE, Floats, TrialCurve
from .feasibility import Feasibility, TradeOff
from .gaussian_process import MAX_POINTS, GaussianProcess
from .history import History
from .model import Model, scored
from .priority import age_of, log_seconds, slow_start, speed_weight
from .search_space import Number, SearchSpace

# Few candidates, most of them from anywhere: a thorough search of the model gets stuck.
ANYWHERE = 26
NEARBY = 8
OPTIMISM = 1.05  # In deviations.
CENTRES = 3  # The best trials, which the nearby candidates are drawn around.
WIDTH = 0.36
REDRAW = 0.25  # The chance that a nearby candidate has another category.
EDGE = 0.85  # People put a range around the values they believe in.
EDGE_TRIALS = 33  # After this many trials that counts half as much.
EARLY = 0.41  # A trial that starts well is found out sooner,
SLOW_START = 0.84  # but that counts for less, or against it, if the best ones started slowly.
NEAR = 0.08  # Within this share of the ranges, a candidate is much like a trial before.

REFINING = 0.2  # The greatest share of trials whose candidates all lie close to the best.
REFINING_AGES = (30, 70)  # It grows between these ages,
REFINING_PATIENCE = 30  # and is halved after this many trials without a new best.
CLOSE = 24
CLOSE_WIDTH = 0.14  # At 50 trials. It shrinks with the square root of their number.
CLOSE_OPTIMISM = 0.5

# A few bad draws of the other parameters would condemn a choice for good. So each is due this many
# trials, times the square root of an even share.
DUE = 2.0
DUE_EVERY = 4  # One trial in so many may go to a choice that has had fewer.
SPREAD = 4.0  # It favours numbers that lie apart from those tried with that choice,
APART = 0.25  # up to this share of their range.
FAILED_TRIES = 4  # A trial that failed or broke a constraint counts as this many.

COST = 0.5  # Under a limit of time, the weight of the logarithm of a setting's seconds.
SURPLUS = 16  # This many times the candidates are drawn when some may not be feasible.
TRADE_OFF_CANDIDATES = 3  # And this many times with several objectives.
MAX_SLACK = 2.0
SOFTNESS = 0.7

# Without curves, each of a few rounds draws candidates ever closer around the best so far.
ROUND_WIDTHS = (0.3, 0.1, 0.03)
ROUND_SIZE = 128
PIVOT = 0.75  # Values above this quantile are squeezed.

RECENT = 12  # The look at a widened range lasts for this many trials.
STEADY = 5  # A range that changed within this many trials before is one that varies by trial.


def propose_by_curves(
    history: History,
    model: Model,
    number: int,
    fixed: dict[str, Any],
    counted: bool,
    rng: np.random.Generator,
) -> dict[str, Any]:
    space = model.space
    feasibility, trade_off = Feasibility(history, space, rng), TradeOff(history, space)
    leaders = model.forecasts.argsort(kind="stable")[:CENTRES]
    if trade_off:
        leaders = trade_off.leaders(scored(history.records), model.forecasts)
    best = space.points[leaders]
    widened = widenings(history.records) if number % 2 else []
    age = age_of(history, history.trials + 1, counted=counted)
    neglected = None if widened or number % DUE_EVERY else _neglected_choice(history, space)
    refine = not (widened or neglected) and _is_refinement(number, history, age)

    surplus = SURPLUS if feasibility else 1
    times = surplus * (TRADE_OFF_CANDIDATES if trade_off else 1)
    if refine:
        width = CLOSE_WIDTH * math.sqrt(50 / (history.trials + 1))
        candidates = space.near(rng, rng.choice(best, CLOSE * times), width, redraw=0)
    else:
        # Candidates in poor categories are wasted, so a space with categories gets more.
        more = math.sqrt(min(math.prod(space.choices.clip(min=1).tolist()), 9))
        centres = rng.choice(best, round(NEARBY * more) * times)
        nearby = space.near(rng, centres, WIDTH, REDRAW)
        candidates = np.vstack([space.uniform(rng, round(ANYWHERE * more) * times), nearby])
    if widened:
        _move_to_new_part(candidates, space, widened[number // 2 % len(widened)], rng)
    if neglected:
        with_choice = space.uniform(rng, len(candidates))
        with_choice[:, neglected[0]] = neglected[1]
        candidates = np.vstack([candidates, with_choice])
    candidates = _with_fixed(candidates, space, fixed)
    if feasibility:
        passed = rng.permutation(candidates[feasibility.passes(candidates)])
        candidates = passed[: len(candidates) // surplus]
    points = space.as_run(candidates)

    final, deviation, early = model.predict(points)
    score = final + (EARLY - SLOW_START * slow_start(history, model)) * early
    score -= (CLOSE_OPTIMISM if refine else OPTIMISM) * deviation
    if not (refine or trade_off):  # A Pareto front runs from edge to edge.
        off_centre = np.nansum(12 * (points[:, space.choices == 0] - 0.5) ** 2 - 1, axis=1)
        edge = EDGE / (1 + history.trials / EDGE_TRIALS)
        score += edge * off_centre / math.sqrt(model.features.dimensions)
    if trade_off:  # The weaker the front is where it would land, the easier it is to improve on.
        slack = (model.forecasts[leaders] - model.forecasts.min()).clip(max=MAX_SLACK)
        score -= SOFTNESS * np.log(trade_off.chances(candidates) @ np.exp(slack / SOFTNESS))
    if not counted and (weight := speed_weight(history, model)):
        score += COST * weight * _predict_seconds(points, history, model)
    if not refine:
        score += _nearness(points, history, model)
    if neglected:
        score -= _gain_from_choice(points, model, *neglected)
    if fixed:  # A queued value is of no use where the objective would not ask for it.
        score += 500 * np.isnan(points[:, ~np.isnan(space.place([fixed])[0])]).any(axis=1)
    if history.discrete:
        score += 1000 * _were_tried(points, space)
    return space.params(candidates[score.argmin()])


def propose_by_results(
    history: History, space: SearchSpace, fixed: dict[str, Any], rng: np.random.Generator
) -> dict[str, Any]:
    """The feasible setting with the greatest expected improvement, or at first any feasible one."""
    feasibility = Feasibility(history, space, rng)
    anywhere = _with_fixed(space.uniform(rng, ROUND_SIZE), space, fixed)
    ended = [r for r in history.records if r.value is not None or _was_given_up(r)]
    if sum(record.value is not None for record in ended) < startup_trials(space):
        return space.params(anywhere[feasibility.passes(anywhere).argmax()])

    values = _scalarize(ended, rng)
    order = np.lexsort((values, np.array([not record.is_feasible for record in ended])))
    newest = np.sort(order[MAX_POINTS // 2 :])[-MAX_POINTS // 2 :]
    order = np.concatenate([order[: MAX_POINTS // 2], newest])
    tried = space.place([ended[row].trial.params for row in order])
    process = GaussianProcess(space, tried, _warp(values[order]))
    to_beat = process.predict(tried[:1])[0][0]
    if history.running:
        running = space.place([record.trial.params for record in history.running])
        to_beat = min(to_beat, process.assume_mean_at(running).min())

    def best_first(candidates: Floats) -> Floats:
        points = space.as_run(candidates)
        mean, deviation = process.predict(points)
        # The logarithm of the expected improvement, with a logistic curve for the normal one.
        gain = (1.7 * (to_beat - mean) / deviation).clip(min=-500)
        score = np.log(deviation * np.logaddexp(0, gain))
        if history.discrete:
            score -= 1000 * _were_tried(points, space)
        return candidates[np.lexsort((-score, ~feasibility.passes(candidates)))]

    def search() -> Floats:
        candidates, centres = anywhere, tried[:CENTRES]
        for width in ROUND_WIDTHS:
            widths = width * np.exp(rng.uniform(-3, 0, (ROUND_SIZE, 1)))
            around = rng.choice(centres, ROUND_SIZE)
            nearby = space.near(rng, around, widths, REDRAW * width / WIDTH)
            candidates = best_first(np.vstack([candidates, _with_fixed(nearby, space, fixed)]))
            centres = candidates = candidates[:CENTRES]
        return candidates[:1]

    # Workers that ask at the same moment would all choose alike, so each leaves those before it
    # the settings that they are about to take.
    for _ in range(history.drawing):
        to_beat = min(to_beat, process.assume_mean_at(space.as_run(search())).min())
    return space.params(search()[0])


def startup_trials(space: SearchSpace) -> int:
    """Without curves, this many results come from random settings."""
    return min(max(len(space.axes) + 3, 5), 10)


def _was_given_up(record: TrialCurve) -> bool:
    return record.trial.state == TrialState.PRUNED and record.is_feasible


def _scalarize(records: list[TrialCurve], rng: np.random.Generator) -> Floats:
    """One number for each trial, and ``HUGE`` for one without a result.

    Of several objectives it is the worst under random weights, as in ParEGO.
    """
    results = np.array([(math.inf if r.value is None else r.value, *r.others) for r in records])
    results = np.nan_to_num(results, nan=HUGE).clip(-HUGE, HUGE)
    if results.shape[1] == 1:
        return np.asarray(results[:, 0])
    weighted = np.column_stack([_warp(column) for column in results.T])
    weighted = (weighted - weighted.min(axis=0)) * rng.dirichlet(np.ones(results.shape[1]))
    return np.where(results[:, 0] < HUGE, weighted.max(axis=1) + 0.05 * weighted.sum(axis=1), HUGE)


def _warp(values: Floats) -> Floats:
    """To unit size, with the poor values squeezed, so that they don't hide how the good differ."""
    finite = values[np.abs(values) < HUGE]
    if not len(finite):
        return np.sign(values)
    pivot = np.quantile(finite, PIVOT)
    scaled = (values.clip(finite.min(), None) - pivot) / (
        pivot - finite.min() or np.ptp(finite) or 1
    )
    scaled[values == HUGE] = max(scaled[values < HUGE].max(), 0.5)
    return np.asarray(2 * np.where(scaled > 0, np.log1p(scaled.clip(0, 20)), scaled))


def _nearness(points: Floats, history: History, model: Model) -> Floats:
    """1 at a setting that is tried or running, and 0 at some distance.

    With few parameters, the proposals would otherwise creep along beside the best trial.
    """
    space = model.space
    tried = np.vstack([space.points, space.place([r.trial.params for r in history.running])])
    new, old = space.embed(points), space.embed(tried)
    squares = (new**2).sum(axis=1) + ((old**2).sum(axis=1) - 2 * new @ old.T).min(axis=1)
    gaps = np.sqrt(squares.clip(min=0))
    reach = min(NEAR, len(tried) ** (-1 / model.features.dimensions))
    return np.asarray((1 - gaps / reach).clip(min=0))


def _neglected_choice(history: History, space: SearchSpace) -> tuple[int, int] | None:
    """The column and the index of the one that is furthest below the trials that it is due."""
    tries = np.array(
        [1 if r.is_feasible and not r.failed else FAILED_TRIES for r in history.records]
    )
    shares = {}
    for column, (name, axis) in enumerate(space.axes.items()):
        if count := space.choices[column]:
            chosen = axis.place([r.trial.params.get(name, math.nan) for r in history.records])
            has = ~np.isnan(chosen)
            counts = np.bincount(chosen[has].astype(int), tries[has], minlength=count)
            # A choice that equals nothing, as NaN, can't be counted.
            counts[counts == 0] = sum(name in r.trial.params for r in history.records) - has.sum()
            due = DUE * math.sqrt(max(has.sum(), 1) / count)
            shares[column, int(counts.argmin())] = counts.min() / due
    return min((each for each in shares if shares[each] < 1), key=shares.__getitem__, default=None)


def _gain_from_choice(points: Floats, model: Model, column: int, index: int) -> Floats:
    """Large for the points that have this choice, and more so if their numbers are new to it."""
    space = model.space
    tried = space.points[space.points[:, column] == index]
    gaps = np.abs(points[:, None] - tried)[:, :, space.choices == 0].min(axis=1, initial=APART)
    spread = np.nansum(gaps, axis=1) / math.sqrt(model.features.dimensions)
    return np.asarray((points[:, column] == index) * (100 + SPREAD * spread))


def _with_fixed(candidates: Floats, space: SearchSpace, fixed: dict[str, Any]) -> Floats:
    """A queued trial brings some of its values."""
    given = space.place([fixed]) if fixed else np.nan
    return np.where(np.isnan(given), candidates, given)


def _predict_seconds(points: Floats, history: History, model: Model) -> Floats:
    """The logarithm of what an epoch would take, by ridge regression, less a constant."""
    space, (rows, logs) = model.space, log_seconds(history, model)
    inputs = space.embed(space.points[rows])
    inputs -= inputs.mean(axis=0)
    ridge = inputs.T @ inputs + 0.2 * np.eye(inputs.shape[1])
    return np.asarray(space.embed(points) @ np.linalg.solve(ridge, inputs.T @ logs))


def _is_refinement(number: int, history: History, age: int) -> bool:
    if not history.best:
        return False
    since_best = max(number - history.best[0].number, 0)
    share = np.interp(age, REFINING_AGES, (0, REFINING))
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


@dataclass(frozen=True)
class Widening:
    """A range that the user has just widened. Its new part gets a fair look."""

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
