"""The value against each parameter, on that parameter's own scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from .figures import (
    Figure,
    Trace,
    axis,
    by_outcome,
    highlights,
    label,
    log_ticks,
    marker_size,
    markers,
    thinned,
    value_axis,
)
from .study_data import StudyData, can_be_drawn

_MOST_POINTS = 8000  # Over all of these plots.
_MOST_PLOTS = 60
_MOST_TICKS = 20
_GOLDEN = 0.6180339887  # Its multiples spread evenly, which keeps the points of one choice apart.
_Place = Callable[[FrozenTrial], float]


def parameter_figures(study: StudyData, objective: int, first: Sequence[str]) -> list[Figure]:
    """``first`` names the parameters that mattered most."""
    names = list(dict.fromkeys([*first, *study.parameters]))
    most_plots = max(_MOST_PLOTS // len(study.metrics), 4)
    tried = [
        trial
        for trial in study.trials
        if trial.params and (trial.state.is_finished() or trial.intermediate_values)
    ]
    if not tried:
        return []
    plots = min(len(names), most_plots) * len(study.metrics)
    trials, notes = thinned(study, tried, max(_MOST_POINTS // plots, 200), "trials")
    scores = {trial.number: study.score(trial, objective) for trial in trials}
    values = [score for score in scores.values() if score is not None]
    baseline = study.baseline and study.score(study.baseline, objective)
    keep = [baseline] if isinstance(baseline, float) else []
    y, beyond = value_axis(study.metrics[objective], values, study.maximize[objective], keep)
    if any(t.state is not TrialState.COMPLETE and scores[t.number] is not None for t in trials):
        notes.append("A trial that was not completed is drawn at its best report.")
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
        drawn = [t for t in trials if name in t.params and can_be_drawn(place(t))]
        edge = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
        in_some = f" (in {len(having):,} of {len(tried):,} trials)"
        figures.append(
            Figure(
                title=name + (in_some if len(having) < len(tried) else ""),
                traces=_traces(study, drawn, scores, place, study.maximize[objective]),
                layout={"xaxis": x, "yaxis": y, "yaxis2": edge, "showlegend": False},
                notes=notes + beyond,
                height=250,
            )
        )
    return figures


def _traces(
    study: StudyData,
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
    ends = list(filter(can_be_drawn, ends)) or [0]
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
