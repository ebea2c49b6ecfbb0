"""The trade-off between each pair of objectives."""

from __future__ import annotations

from itertools import combinations

from optuna.trial import TrialState

from .figures import COLOURS, MUTED, Figure, highlights, marker_size, markers, thinned, value_axis
from .study_data import INFEASIBLE, StudyData

_MOST_PAIRS = 6
_MOST_TRIALS = 1000


def pareto_figures(study: StudyData) -> list[Figure]:
    pairs = list(combinations(range(len(study.metrics)), 2))
    on_front = {trial.number for trial in study.best}
    rest = [t for t in study.trials if t.state is TrialState.COMPLETE and t.number not in on_front]
    if not pairs or not (rest or on_front):
        return []
    others, notes = thinned(study, rest, _MOST_TRIALS, "trials off the front")
    front, front_notes = thinned(study, study.best, _MOST_TRIALS, "trials of the front")
    if len(pairs) > _MOST_PAIRS:
        notes.append(f"This shows {_MOST_PAIRS} of the {len(pairs)} pairs of objectives.")
    infeasible = [t for t in others if study.outcomes[t.number] == INFEASIBLE]
    dominated = [t for t in others if study.outcomes[t.number] != INFEASIBLE]
    groups = (
        (INFEASIBLE, infeasible, COLOURS[INFEASIBLE]),
        ("dominated", dominated, MUTED),
        ("Pareto front", front, COLOURS["finished"]),
    )
    figures = []
    for pair in pairs[:_MOST_PAIRS]:
        scores = {t.number: [study.score(t, i) for i in pair] for t in [*others, *front]}
        points = {n: (x, y) for n, (x, y) in scores.items() if x is not None and y is not None}
        traces = [
            markers(name, drawn, color=colour, size=marker_size(len(points)))
            for name, trials, colour in groups
            if (drawn := [(t.number, *points[t.number]) for t in trials if t.number in points])
        ]
        layout, beyond = {}, []
        for side, (key, objective) in enumerate(zip(("xaxis", "yaxis"), pair, strict=True)):
            values = [point[side] for point in points.values()]
            keep = [point[side] for number, point in points.items() if number in on_front]
            metric, maximize = study.metrics[objective], study.maximize[objective]
            layout[key], hidden = value_axis(metric, values, maximize, keep)
            beyond += hidden
        figures.append(
            Figure(
                title=" against ".join(_goal(study, index) for index in reversed(pair)),
                traces=traces + highlights(study, points),
                layout=layout,
                notes=front_notes + notes + beyond,
                height=380,
            )
        )
    return figures


def _goal(study: StudyData, objective: int) -> str:
    better = "higher" if study.maximize[objective] else "lower"
    return f"{study.metrics[objective]} ({better} is better)"
