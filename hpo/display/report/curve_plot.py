"""The learning curves, coloured by how each trial ended."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from optuna.trial import FrozenTrial

from .figures import (
    BASELINE,
    BEST,
    Figure,
    Trace,
    axis,
    by_outcome,
    colour_of,
    label,
    markers,
    short,
    thinned,
    value_axis,
)
from .study_data import StudyData, can_be_drawn

_MOST_CURVES = 1000
_MOST_POINTS = 40_000
_Curve = list[tuple[int, float | None]]


def curve_figures(study: StudyData) -> list[Figure]:
    having = [t for t in study.trials if any(map(can_be_drawn, t.intermediate_values.values()))]
    if not having:
        return []
    trials, notes = thinned(study, having, _MOST_CURVES, "curves")
    longest = _MOST_POINTS // len(trials)
    lengths = [len(trial.intermediate_values) for trial in trials]
    if sum(lengths) <= _MOST_POINTS:
        longest = max(lengths)
    elif max(lengths) > longest:
        notes.append(f"Long curves are drawn through {longest:,} evenly spaced points.")
    curves = {trial.number: _curve(trial, longest) for trial in trials}
    opacity = 0.75 if len(trials) <= 60 else 0.5 if len(trials) <= 300 else 0.25
    traces = []
    for outcome, group in by_outcome(study, trials).items():
        colour, name = colour_of(outcome), f"{outcome} ({len(group):,})"
        faint = "rgba({},{},{},{})".format(*bytes.fromhex(colour[1:]), opacity)
        # A curve of one report has no line, so each ends in a dot.
        ends = [(trial.number, *_last_point(trial)) for trial in group]
        dots = markers(name, ends, color=colour, size=5 if len(trials) <= 300 else 3)
        lines = _lines(name, group, curves, {"color": faint, "width": 1.3}) | {"showlegend": False}
        traces += [trace | {"legendgroup": label(outcome)} for trace in (lines, dots)]
    best = study.best[0] if study.best and study.has_one_objective else None
    for name, trial, style in (
        ("baseline", study.baseline, {"color": BASELINE, "width": 2}),
        ("best", best, {"color": BEST, "width": 2.5}),
    ):
        if trial is not None and trial.number in curves:
            traces.append(_lines(f"{name} (trial {trial.number})", [trial], curves, style))
    values = [value for curve in curves.values() for _, value in curve if value is not None]
    title = study.metrics[0] if study.has_one_objective else "reported value"
    # Long curves hold most of the values, so the short ones could fall off the axis.
    typical = float(np.median([_last_point(trial)[1] for trial in trials]))
    y, beyond = value_axis(title, values, study.maximize[0], [typical])
    if not all(all(map(can_be_drawn, trial.intermediate_values.values())) for trial in trials):
        notes.append("Reports that were NaN or infinite leave a gap.")
    steps = {"dtick": 1} if max(curve[-1][0] for curve in curves.values()) < 8 else {}
    layout = {"xaxis": axis("Epoch" if study.is_ours else "Step", **steps), "yaxis": y}
    return [Figure(title="", traces=traces, layout=layout, notes=notes + beyond, height=420)]


def _curve(trial: FrozenTrial, longest: int) -> _Curve:
    reports = sorted(trial.intermediate_values.items())
    if len(reports) > longest:
        reports = [reports[round(at)] for at in np.linspace(0, len(reports) - 1, longest)]
    return [(step, short(value) if can_be_drawn(value) else None) for step, value in reports]


def _last_point(trial: FrozenTrial) -> tuple[int, float]:
    return max(report for report in trial.intermediate_values.items() if can_be_drawn(report[1]))


def _lines(
    name: str, trials: Sequence[FrozenTrial], curves: dict[int, _Curve], line: Trace
) -> Trace:
    """One trace for many curves, with a gap after each. A trace for each would be slow."""
    points = [(t.number, x, y) for t in trials for x, y in [*curves[t.number], (None, None)]]
    numbers, x, y = zip(*points, strict=True)
    trace = {"type": "scatter", "mode": "lines", "name": label(name), "line": line}
    return trace | {"customdata": numbers, "x": x, "y": y}
