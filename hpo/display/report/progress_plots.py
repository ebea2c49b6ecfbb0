"""The best value so far, against what the study had spent by then."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from optuna.trial import TrialState

from ...analysis.advice import in_order_of_work
from .figures import (
    BASELINE,
    COLOURS,
    Figure,
    Trace,
    axis,
    label,
    markers,
    short,
    time_unit,
    value_axis,
)
from .study_data import INFEASIBLE, StudyData

_STUDY_COLOURS = ("#2563eb", "#ea7a1c", "#0d9488", "#c026a3", "#d9a514", "#64748b", "#dc2626")
_MOST_RECORDS = 400
_WHEN = "A trial's epochs and time count once it has stopped training, whatever its outcome."


@dataclass(frozen=True)
class _Records:
    points: list[tuple[int, float, float]]
    """Each trial that beat all before it: its number, the amount spent by then, and its value."""
    spent: float


def study_colour(index: int) -> str:
    return _STUDY_COLOURS[index % len(_STUDY_COLOURS)]


def progress_figures(study: StudyData) -> list[Figure]:
    return [
        figure
        for objective in range(len(study.metrics))
        for figure in _figures([(study, objective, COLOURS["finished"])], is_comparison=False)
    ]


def comparison_figures(studies: Sequence[StudyData]) -> list[Figure]:
    """Studies share a plot only for a metric of the same name and direction."""
    groups: dict[tuple[str, bool], list[tuple[StudyData, int, str]]] = {}
    for index, study in enumerate(studies):
        for objective, goal in enumerate(zip(study.metrics, study.maximize, strict=True)):
            groups.setdefault(goal, []).append((study, objective, study_colour(index)))
    shared = (group for group in groups.values() if len(group) > 1)
    return [figure for group in shared for figure in _figures(group, is_comparison=True)]


def _figures(group: Sequence[tuple[StudyData, int, str]], *, is_comparison: bool) -> list[Figure]:
    first, objective, _ = group[0]
    metric, maximize = first.metrics[objective], first.maximize[objective]
    have_epochs = all(any(map(study.epochs, study.trials)) for study, _, _ in group)
    figures = []
    for cost in ("epochs" if have_epochs else "trials", "time"):
        found = [(study, colour, _records(study, index, cost)) for study, index, colour in group]
        found = [each for each in found if each[2].points and each[2].spent]
        if not found:
            continue
        unit, size = time_unit(max(r.spent for _, _, r in found)) if cost == "time" else (cost, 1)
        traces = [
            trace
            for study, colour, records in found
            for trace in _traces(
                study.name if is_comparison else "best so far", colour, records, size
            )
        ]
        baseline = first.baseline and not is_comparison and first.score(first.baseline, objective)
        levels = [baseline] if isinstance(baseline, float) else []
        traces += [_baseline_line(level, found[0][2].spent / size) for level in levels]
        values = [value for _, _, records in found for _, _, value in records.points]
        keep = [*levels, *(records.points[-1][2] for _, _, records in found)]
        y, notes = value_axis(metric, values + levels, maximize, keep)
        x = axis(f"Worker time, in {unit}" if cost == "time" else unit.title(), rangemode="tozero")
        x |= {"exponentformat": "none", "separatethousands": True}
        if max(len(records.points) for _, _, records in found) > _MOST_RECORDS:
            notes.append(f"To stay quick, this shows at most {_MOST_RECORDS} of a study's gains.")
        if any(study.best and study.score(study.best[0], i) is None for study, i, _ in group):
            notes.append("Infinite values are left out.")
        title = f"{'Highest' if maximize else 'Lowest'} {metric} against {cost} spent"
        layout = {"xaxis": x, "yaxis": y, "showlegend": is_comparison or bool(levels)}
        figures.append(Figure(title=title, traces=traces, layout=layout, notes=[*notes, _WHEN]))
    return figures


def _records(study: StudyData, objective: int, cost: str) -> _Records:
    sign, spent = (-1 if study.maximize[objective] else 1), 0.0
    points: list[tuple[int, float, float]] = []
    for trial in in_order_of_work(study.trials):
        if cost == "trials":
            spent += trial.state.is_finished()
        else:
            spent += (study.epochs(trial) if cost == "epochs" else study.seconds(trial)) or 0
        if trial.state is TrialState.COMPLETE and study.outcomes[trial.number] != INFEASIBLE:
            value = study.score(trial, objective)
            if value is not None and (not points or sign * value < sign * points[-1][2]):
                points.append((trial.number, spent, value))
    return _Records(points, spent)


def _traces(name: str, colour: str, records: _Records, size: float) -> list[Trace]:
    kept = records.points[:: -((len(records.points) - 1) // _MOST_RECORDS + 1)][::-1]
    points = [(number, spent / size, value) for number, spent, value in kept]
    dots = markers(name, points, color=colour, opacity=1)
    line = {
        "type": "scatter",
        "mode": "lines",
        "name": label(name, 30),
        "x": [*dots["x"], short(records.spent / size)],
        "y": [*dots["y"], dots["y"][-1]],
        "line": {"shape": "hv", "color": colour, "width": 2},
        "hoverinfo": "skip",
    }
    group = {"legendgroup": label(name, 500)}
    return [line | group, dots | group | {"showlegend": False}]


def _baseline_line(level: float, end: float) -> Trace:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": "baseline",
        "x": [0, short(end)],
        "y": [level, level],
        "line": {"dash": "dot", "color": BASELINE, "width": 1.5},
        "hoverinfo": "skip",
    }
