"""The plots of the trials' values: by epoch, by fold, by parameter, and against each other."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial

from ...analysis.importance import curve_of, is_choice
from ...analysis.study_results import StudyResults, is_moderate
from .figures import Figure, Trace, axis, by_outcome, colour_of, label, line, markers, value_axis

_MOST_TRIALS = 1000  # In a plot of curves, or of two objectives.
_MOST_POINTS = 40_000  # Over all curves.
_MOST_MARKERS = 8000  # Over all the parameters' plots.
_MOST_PLOTS = 60
_MOST_PAIRS = 6
_MOST_TICKS = 20
_GOLDEN = 0.6180339887  # Its multiples spread evenly, which keeps the points of one choice apart.

_Points = Mapping[int, tuple[float, float]]
"""By trial."""
_Reports = Mapping[int, Mapping[int, float]]
"""By trial and step."""


def score_meaning(study: StudyResults) -> str:
    """What ``study.score`` is for a trial that was not completed."""
    reported = "its best report" if study.as_value else "no value"
    return "the mean that its folds suggest" if study.has_folds else reported


def curve_figures(study: StudyResults) -> list[Figure]:
    """The learning curves. Folds without epochs report only an estimate of their mean."""
    curves = {
        trial.number: curve_of(trial)
        for trial in study.trials
        if study.statuses[trial.number].epochs_trained or not study.fold_values(trial)
    }
    metric = "reported" if study.reports_other_metric else study.metrics[study.curve_objective]
    unit = "Epoch" if study.is_ours else "Step"
    return _curve_figures(study, curves, unit, metric, study.curve_sign)


def fold_figures(study: StudyResults) -> list[Figure]:
    folds = {t.number: dict(enumerate(study.fold_values(t), 1)) for t in study.trials}
    objective = study.curve_objective
    return _curve_figures(study, folds, "Fold", study.metrics[objective], study.signs[objective])


def _curve_figures(
    study: StudyResults, reports: _Reports, unit: str, metric: str, sign: int
) -> list[Figure]:
    """A line for each trial, coloured by how it ended."""
    having = [n for n, each in reports.items() if any(map(is_moderate, each.values()))]
    if not having:
        return []
    numbers, notes = _thinned(study, having, _MOST_TRIALS, "curves")
    curves = {number: sorted(reports[number].items()) for number in numbers}
    ends = {n: next(p for p in reversed(each) if is_moderate(p[1])) for n, each in curves.items()}
    has_gaps = not all(is_moderate(value) for each in curves.values() for _, value in each)
    if sum(map(len, curves.values())) > _MOST_POINTS:
        longest = _MOST_POINTS // len(curves)
        notes.append(f"Long curves are drawn through {longest:,} evenly spaced points.")
        for number, each in curves.items():
            kept = np.linspace(0, len(each) - 1, min(longest, len(each)))
            curves[number] = [each[round(index)] for index in kept]

    def lines(name: str, numbers: Sequence[int], **style: Any) -> Trace:
        """One trace for many curves, with a gap after each. A trace for each would be slow."""
        points = [(n, x, y) for n in numbers for x, y in [*curves[n], (None, None)]]
        each, x, y = zip(*points, strict=True)
        return line(name, x, y, **style) | {"customdata": each}

    traces, opacity = [], 0.75 if len(curves) <= 60 else 0.5 if len(curves) <= 300 else 0.25
    for outcome, group in by_outcome(study, numbers).items():
        colour, name = colour_of(outcome), f"{outcome} ({len(group):,})"
        faint = "rgba({},{},{},{})".format(*bytes.fromhex(colour[1:]), opacity)
        # A curve of one report has no line, so each ends in a dot.
        dots = markers(name, group, ends, color=colour, size=5 if len(curves) <= 300 else 3)
        both = (lines(name, group, color=faint, width=1.3) | {"showlegend": False}, dots)
        traces += [trace | {"legendgroup": label(outcome)} for trace in both]
    for role, number in _highlighted(study, ends):
        traces.append(lines(f"{role} (trial {number})", [number], color=colour_of(role), width=2.5))
    values = [value for curve in curves.values() for _, value in curve if is_moderate(value)]
    # Long curves hold most of the values, so the short ones could fall off the axis.
    typical = float(np.median([value for _, value in ends.values()]))
    y, beyond = value_axis(metric, sign, values, [typical])
    if has_gaps:
        notes.append("Reports that were NaN or infinite leave a gap.")
    steps: dict[str, Any] = (
        {"dtick": 1} if max(curve[-1][0] for curve in curves.values()) < 12 else {}
    )
    return [Figure("", traces, {"xaxis": axis(unit, **steps), "yaxis": y}, notes + beyond, 420)]


def pareto_figures(study: StudyResults) -> Iterator[Figure]:
    """The trade-off between each pair of objectives."""
    pairs = list(combinations(range(len(study.metrics)), 2))
    best, ranked = {t.number: t for t in study.best}, {t.number for t in study.ranked}
    rest = [n for n, t in study.by_number.items() if n not in best and study.score(t) is not None]
    others, notes = _thinned(study, rest, _MOST_TRIALS, "trials off the front")
    front, front_notes = _thinned(study, list(best), _MOST_TRIALS, "trials of the front")
    if len(pairs) > _MOST_PAIRS:
        notes.append(f"This shows {_MOST_PAIRS} of the {len(pairs)} pairs of objectives.")
    notes += _unfinished_note(study, others)
    groups = by_outcome(study, (number for number in others if number not in ranked))
    groups["dominated"] = [number for number in others if number in ranked]
    for pair in pairs[:_MOST_PAIRS] if others or front else ():
        scores = {n: [study.score(study.by_number[n], i) for i in pair] for n in [*others, *front]}
        points = {n: (x, y) for n, (x, y) in scores.items() if x is not None and y is not None}
        size, edge = _marker_size(len(points)), [points[n] for n in front if n in points]
        traces = _scatter(groups, points, size=size)
        traces += _scatter({"Pareto front": front}, points, size=size + 3)
        if len(pairs) == 1 and edge:
            x, y = zip(*edge, strict=True)
            steps = line("", x, y, shape="hv", color=colour_of("Pareto front"), width=1)
            traces.insert(0, steps | {"showlegend": False})
        layout, said, goals = {}, front_notes + notes, list[str]()
        for side, objective in enumerate(pair):
            values, keep = ([point[side] for point in each] for each in (points.values(), edge))
            metric, sign = study.metrics[objective], study.signs[objective]
            layout[f"{'xy'[side]}axis"], beyond = value_axis(metric, sign, values, keep)
            said += beyond
            goals.insert(0, f"{metric} ({'lower' if sign > 0 else 'higher'} is better)")
        yield Figure(" against ".join(goals), traces + _stars(study, points), layout, said, 380)


def parameter_figures(study: StudyResults, objective: int) -> Iterator[Figure]:
    """The value against each parameter, on its own scale. Those that mattered come first."""
    names, most_plots = study.parameters(objective), max(_MOST_PLOTS // len(study.metrics), 4)
    trained = {number for number, status in study.statuses.items() if status.epochs_trained}
    ran = (trial for trial in study.trials if trial.state.is_finished() or trial.number in trained)
    tried = {trial.number: trial for trial in ran if trial.params}
    plots = min(len(names), most_plots) * len(study.metrics)
    numbers, notes = _thinned(study, list(tried), max(_MOST_MARKERS // (plots or 1), 200), "trials")
    scores = {n: v for n in numbers if (v := study.score(tried[n], objective)) is not None}
    keep = [scores[trial.number] for trial in study.best if trial.number in scores]
    keep += study.baseline_level(objective)
    metric, sign = study.metrics[objective], study.signs[objective]
    y, beyond = value_axis(metric, sign, list(scores.values()), keep)
    notes += _unfinished_note(study, scores)
    if len(scores) < len(numbers):
        notes.append("Crosses along the edge are trials with no finite value, such as failures.")
    if len(names) > most_plots:
        notes.append(f"This shows {most_plots} of the {len(names):,} parameters.")
    edge = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    worst = 0.02 if study.maximize[objective] else 0.98
    for name in names[:most_plots]:
        if not (having := [trial for trial in tried.values() if name in trial.params]):
            continue
        x, places = (_choice_scale if is_choice(name, having) else _number_scale)(name, having)
        drawn = [number for number in numbers if is_moderate(places.get(number, math.inf))]
        points = {n: (places[n], scores[n]) for n in drawn if n in scores}
        crosses = {n: (places[n], worst) for n in drawn if n not in scores}
        groups, size = by_outcome(study, drawn), _marker_size(len(drawn))
        traces = _scatter(groups, points, size=size)
        traces += [t | {"yaxis": "y2"} for t in _scatter(groups, crosses, size=size, symbol="x")]
        some = f" (in {len(having):,} of {len(tried):,} trials)" if len(having) < len(tried) else ""
        layout = {"xaxis": x, "yaxis": y, "yaxis2": edge, "showlegend": False}
        yield Figure(name + some, traces + _stars(study, points), layout, notes + beyond, 250)


def _number_scale(name: str, trials: list[FrozenTrial]) -> tuple[dict[str, Any], dict[int, float]]:
    """The axis, and each trial's place on it."""
    given = (trial.distributions[name] for trial in trials)
    spaces = [each for each in given if isinstance(each, FloatDistribution | IntDistribution)]
    places, last = {trial.number: float(trial.params[name]) for trial in trials}, spaces[-1]
    # A queued value may lie outside of the range, which stays in view also where no trial has been.
    ends = [*places.values(), *(end for each in spaces for end in (each.low, each.high))]
    ends = list(filter(is_moderate, ends)) or [0]
    low, high, options = min(ends), max(ends), dict[str, Any]()
    if is_log := last.log and low > 0:
        low, high = math.log10(low), math.log10(high)
        options["exponents"] = low, high
    elif isinstance(last, IntDistribution) and high - low <= 10 * last.step:
        options = {"tick0": last.low, "dtick": last.step}
    if margin := 0.04 * (high - low):
        options["range"] = [low - margin, high + margin]
    return axis("log scale" if is_log else "", **options), places


def _choice_scale(name: str, trials: list[FrozenTrial]) -> tuple[dict[str, Any], dict[int, float]]:
    spaces = {id(t.distributions[name]): t.distributions[name] for t in trials}.values()
    offered = (choice for space in spaces for choice in getattr(space, "choices", ()))
    choices = {repr(each): str(each) for each in (*offered, *(t.params[name] for t in trials))}
    order = {key: place for place, key in enumerate(choices)}
    every = (len(choices) - 1) // _MOST_TICKS + 1
    texts = [label(text, 18) for text in list(choices.values())[::every]]
    ticks, ends = list(order.values())[::every], [-0.5, len(choices) - 0.5]
    return axis("", tickvals=ticks, ticktext=texts, range=ends, showgrid=False), {
        t.number: order[repr(t.params[name])] + 0.4 * (t.number * _GOLDEN % 1 - 0.5) for t in trials
    }


def _thinned(
    study: StudyResults, numbers: list[int], most: int, what: str
) -> tuple[list[int], list[str]]:
    """At most about so many of these trials, with a note if some were left out."""
    if len(numbers) <= most:
        return numbers, []
    # A seeded draw, since every tenth trial, say, could be the work of one worker.
    chosen = set(np.random.default_rng(0).permutation(numbers)[: most - most // 20])
    chosen |= {trial.number for trial in (study.baseline, *study.ranked[: most // 20]) if trial}
    kept = [number for number in numbers if number in chosen]
    note = f"To stay quick, this shows {len(kept):,} of {len(numbers):,} {what}"
    return kept, [f"{note}: the best ones, and a random sample of the others."]


def _unfinished_note(study: StudyResults, numbers: Iterable[int]) -> list[str]:
    if all(study.statuses[number].state == "complete" for number in numbers):
        return []
    return [f"A trial that was not completed is drawn at {score_meaning(study)}."]


def _scatter(groups: Mapping[str, list[int]], points: _Points, **marker: Any) -> list[Trace]:
    drawn = ((name, [n for n in numbers if n in points]) for name, numbers in groups.items())
    return [markers(name, numbers, points, **marker) for name, numbers in drawn if numbers]


def _marker_size(count: int) -> int:
    return 8 if count <= 100 else 6 if count <= 500 else 4


def _highlighted(study: StudyResults, points: _Points) -> list[tuple[str, int]]:
    """The baseline and the best trial, if they are among the points."""
    roles = {"baseline": study.baseline, "best": study.winner}
    return [(role, t.number) for role, t in roles.items() if t and t.number in points]


def _stars(study: StudyResults, points: _Points) -> list[Trace]:
    large = {"size": 13, "opacity": 1, "line": {"color": "white", "width": 1}}
    return [
        markers(role, [number], points, symbol="star" if role == "best" else "diamond", **large)
        for role, number in _highlighted(study, points)
    ]
