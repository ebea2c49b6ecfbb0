"""The plots of the trials' values: by epoch, by fold, by parameter, and against each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from ...analysis.importance import curve_of
from ...analysis.study_results import StudyResults, is_moderate
from .figures import (
    Figure,
    Trace,
    axis,
    by_outcome,
    colour_of,
    highlights,
    label,
    line,
    log_ticks,
    marker_size,
    markers,
    short,
    thinned,
    value_axis,
)

_MOST_TRIALS = 1000  # In a plot of curves, or of two objectives.
_MOST_POINTS = 40_000  # Over all curves.
_MOST_MARKERS = 8000  # Over all the parameters' plots.
_MOST_PLOTS = 60
_MOST_PAIRS = 6
_MOST_TICKS = 20
_GOLDEN = 0.6180339887  # Its multiples spread evenly, which keeps the points of one choice apart.

_Curve = list[tuple[int, float | None]]
_Place = Callable[[FrozenTrial], float]


def score_meaning(study: StudyResults) -> str:
    """What ``study.score`` is for a trial that was not completed."""
    return "the mean that its folds suggest" if study.has_folds else "its best report"


def curve_figures(study: StudyResults) -> list[Figure]:
    """The learning curves. Folds without epochs report only an estimate of their mean."""
    learners = (t for t in study.trials if study.epochs(t) or not study.fold_values(t))
    curves = {trial.number: curve_of(trial) for trial in learners}
    return _curve_figures(study, curves, "Epoch" if study.is_ours else "Step")


def fold_figures(study: StudyResults) -> list[Figure]:
    folds = {t.number: dict(enumerate(study.fold_values(t), 1)) for t in study.trials}
    return _curve_figures(study, folds, "Fold")


def _curve_figures(
    study: StudyResults, reports: Mapping[int, Mapping[int, float]], unit: str
) -> list[Figure]:
    """A line for each trial, coloured by how it ended. ``reports`` is by trial and step."""
    having = [t for t in study.trials if any(map(is_moderate, reports.get(t.number, {}).values()))]
    if not having:
        return []
    trials, notes = thinned(study, having, _MOST_TRIALS, "curves")
    points = {trial.number: sorted(reports[trial.number].items()) for trial in trials}
    lengths = list(map(len, points.values()))
    longest = max(lengths) if sum(lengths) <= _MOST_POINTS else _MOST_POINTS // len(trials)
    if max(lengths) > longest:
        notes.append(f"Long curves are drawn through {longest:,} evenly spaced points.")
    curves = {number: _curve(each, longest) for number, each in points.items()}
    ends = {n: next(p for p in reversed(each) if is_moderate(p[1])) for n, each in points.items()}
    opacity = 0.75 if len(trials) <= 60 else 0.5 if len(trials) <= 300 else 0.25
    traces = []
    for outcome, group in by_outcome(study, trials).items():
        colour, name = colour_of(outcome), f"{outcome} ({len(group):,})"
        faint = "rgba({},{},{},{})".format(*bytes.fromhex(colour[1:]), opacity)
        # A curve of one report has no line, so each ends in a dot.
        last = [(trial.number, *ends[trial.number]) for trial in group]
        dots = markers(name, last, color=colour, size=5 if len(trials) <= 300 else 3)
        lines = _lines(name, group, curves, color=faint, width=1.3) | {"showlegend": False}
        traces += [trace | {"legendgroup": label(outcome)} for trace in (lines, dots)]
    for role, trial in (("baseline", study.baseline), ("best", study.winner)):
        if trial is not None and trial.number in curves:
            name = f"{role} (trial {trial.number})"
            traces.append(_lines(name, [trial], curves, color=colour_of(role), width=2.5))
    values = [value for curve in curves.values() for _, value in curve if value is not None]
    title, maximize = study.metrics[study.curve_objective], study.maximize[study.curve_objective]
    # Long curves hold most of the values, so the short ones could fall off the axis.
    typical = float(np.median([value for _, value in ends.values()]))
    y, beyond = value_axis(title, values, maximize, [typical])
    if not all(is_moderate(value) for each in points.values() for _, value in each):
        notes.append("Reports that were NaN or infinite leave a gap.")
    steps = {"dtick": 1} if max(curve[-1][0] for curve in curves.values()) < 12 else {}
    layout = {"xaxis": axis(unit, **steps), "yaxis": y}
    return [Figure(title="", traces=traces, layout=layout, notes=notes + beyond, height=420)]


def _curve(points: Sequence[tuple[int, float]], longest: int) -> _Curve:
    if len(points) > longest:
        points = [points[round(at)] for at in np.linspace(0, len(points) - 1, longest)]
    return [(step, short(value) if is_moderate(value) else None) for step, value in points]


def _lines(
    name: str, trials: Sequence[FrozenTrial], curves: Mapping[int, _Curve], **style: Any
) -> Trace:
    """One trace for many curves, with a gap after each. A trace for each would be slow."""
    points = [(t.number, x, y) for t in trials for x, y in [*curves[t.number], (None, None)]]
    numbers, x, y = zip(*points, strict=True)
    return line(name, x, y, **style) | {"customdata": numbers}


def pareto_figures(study: StudyResults) -> list[Figure]:
    """The trade-off between each pair of objectives."""
    pairs = list(combinations(range(len(study.metrics)), 2))
    on_front = {trial.number for trial in study.best}
    rest = [t for t in study.trials if t.number not in on_front and study.score(t) is not None]
    if not pairs or not (rest or on_front):
        return []
    others, notes = thinned(study, rest, _MOST_TRIALS, "trials off the front")
    front, front_notes = thinned(study, study.best, _MOST_TRIALS, "trials of the front")
    if len(pairs) > _MOST_PAIRS:
        notes.append(f"This shows {_MOST_PAIRS} of the {len(pairs)} pairs of objectives.")
    if any(trial.state is not TrialState.COMPLETE for trial in others):
        notes.append(f"A trial that was not completed is drawn at {score_meaning(study)}.")
    ranked = {trial.number for trial in study.ranked}
    groups = by_outcome(study, (trial for trial in others if trial.number not in ranked))
    groups |= {"dominated": [t for t in others if t.number in ranked], "Pareto front": front}
    figures = []
    for pair in pairs[:_MOST_PAIRS]:
        scores = {t.number: [study.score(t, i) for i in pair] for t in [*others, *front]}
        points = {n: (x, y) for n, (x, y) in scores.items() if x is not None and y is not None}
        traces = [
            markers(name, drawn, size=marker_size(len(points)) + 3 * (trials is front))
            for name, trials in groups.items()
            if (drawn := [(t.number, *points[t.number]) for t in trials if t.number in points])
        ]
        if len(pairs) == 1 and (edge := [points[t.number] for t in front if t.number in points]):
            x, y = ([short(value) for value in side] for side in zip(*edge, strict=True))
            steps = line("", x, y, shape="hv", color=colour_of("Pareto front"), width=1)
            traces.insert(0, steps | {"showlegend": False})
        layout, beyond, goals = {}, [], []
        for side, (key, objective) in enumerate(zip(("xaxis", "yaxis"), pair, strict=True)):
            values = [point[side] for point in points.values()]
            keep = [point[side] for number, point in points.items() if number in on_front]
            metric, maximize = study.metrics[objective], study.maximize[objective]
            layout[key], hidden = value_axis(metric, values, maximize, keep)
            beyond += hidden
            goals.append(f"{metric} ({'higher' if maximize else 'lower'} is better)")
        figures.append(
            Figure(
                title=" against ".join(reversed(goals)),
                traces=traces + highlights(study, points),
                layout=layout,
                notes=front_notes + notes + beyond,
                height=380,
            )
        )
    return figures


def parameter_figures(study: StudyResults, objective: int) -> list[Figure]:
    """The value against each parameter, on its own scale. Those that mattered come first."""
    first = (effect.name for effect in study.importance[objective].effects)
    names = list(dict.fromkeys([*first, *study.parameters]))
    most_plots = max(_MOST_PLOTS // len(study.metrics), 4)
    tried = [t for t in study.trials if t.params and (t.state.is_finished() or study.epochs(t))]
    if not tried:
        return []
    plots = min(len(names), most_plots) * len(study.metrics)
    trials, notes = thinned(study, tried, max(_MOST_MARKERS // plots, 200), "trials")
    scores = {trial.number: study.score(trial, objective) for trial in trials}
    values = [score for score in scores.values() if score is not None]
    baseline = study.baseline and study.score(study.baseline, objective)
    keep = [baseline] if isinstance(baseline, float) else []
    y, beyond = value_axis(study.metrics[objective], values, study.maximize[objective], keep)
    if any(t.state is not TrialState.COMPLETE and scores[t.number] is not None for t in trials):
        notes.append(f"A trial that was not completed is drawn at {score_meaning(study)}.")
    if None in scores.values():
        notes.append("Crosses along the edge are trials with no finite value, such as failures.")
    if len(names) > most_plots:
        notes.append(f"This shows {most_plots} of the {len(names):,} parameters.")
    figures = []
    for name in names[:most_plots]:
        having = [trial for trial in tried if name in trial.params]
        if not having:
            continue
        x, place = _scale(name, having)
        drawn = [t for t in trials if name in t.params and is_moderate(place(t))]
        edge = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
        in_some = f" (in {len(having):,} of {len(tried):,} trials)"
        figures.append(
            Figure(
                title=name + (in_some if len(having) < len(tried) else ""),
                traces=_parameter_traces(study, drawn, scores, place, study.maximize[objective]),
                layout={"xaxis": x, "yaxis": y, "yaxis2": edge, "showlegend": False},
                notes=notes + beyond,
                height=250,
            )
        )
    return figures


def _parameter_traces(
    study: StudyResults,
    trials: Sequence[FrozenTrial],
    scores: dict[int, float | None],
    place: _Place,
    maximize: bool,
) -> list[Trace]:
    points = {t.number: (place(t), y) for t in trials if (y := scores[t.number]) is not None}
    size, worst_edge = marker_size(len(trials)), 0.02 if maximize else 0.98
    traces = []
    for outcome, group in by_outcome(study, trials).items():
        if valued := [(t.number, *points[t.number]) for t in group if t.number in points]:
            traces.append(markers(outcome, valued, size=size))
        if others := [(t.number, place(t), worst_edge) for t in group if t.number not in points]:
            traces.append(markers(outcome, others, size=size, symbol="x") | {"yaxis": "y2"})
    return traces + highlights(study, points)


def _scale(name: str, trials: Sequence[FrozenTrial]) -> tuple[dict[str, Any], _Place]:
    spaces = list({id(t.distributions[name]): t.distributions[name] for t in trials}.values())
    numeric = [s for s in spaces if isinstance(s, FloatDistribution | IntDistribution)]
    if len(numeric) < len(spaces):
        offered = [c for s in spaces if isinstance(s, CategoricalDistribution) for c in s.choices]
        return _choice_scale(name, [*offered, *(trial.params[name] for trial in trials)])
    # A queued value may lie outside of the range.
    ends = [*(t.params[name] for t in trials), *(e for s in numeric for e in (s.low, s.high))]
    ends = list(filter(is_moderate, ends)) or [0]
    low, high = min(ends), max(ends)
    options: dict[str, Any] = {}
    if numeric[-1].log and low > 0:
        options = log_ticks(low, high)
    elif isinstance(numeric[-1], IntDistribution) and high - low <= 10 * numeric[-1].step:
        options = {"tick0": numeric[-1].low, "dtick": numeric[-1].step}
    # The whole range stays in view, also where no trial has been.
    title = "log scale" if options.get("type") == "log" else ""
    low, high = (math.log10(low), math.log10(high)) if title else (low, high)
    if margin := 0.04 * (high - low):
        options["range"] = [low - margin, high + margin]
    return axis(title, **options), lambda trial: float(trial.params[name])


def _choice_scale(name: str, choices: Sequence[Any]) -> tuple[dict[str, Any], _Place]:
    texts = list({repr(choice): str(choice) for choice in choices}.items())
    places = {key: place for place, (key, _) in enumerate(texts)}
    ticks = range(0, len(texts), (len(texts) - 1) // _MOST_TICKS + 1)
    x = axis(
        "",
        tickvals=list(ticks),
        ticktext=[label(texts[place][1], 18) for place in ticks],
        range=[-0.5, len(texts) - 0.5],
        showgrid=False,
    )
    return x, lambda t: places[repr(t.params[name])] + 0.4 * (t.number * _GOLDEN % 1 - 0.5)
