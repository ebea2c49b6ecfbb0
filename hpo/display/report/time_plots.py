"""The plots against time: the best value so far, and what each worker did."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optuna.trial import TrialState

from ....storage import attrs
from ...analysis.study_results import INFEASIBLE, StudyResults
from .figures import (
    COLOURS,
    Figure,
    Trace,
    axis,
    colour_of,
    label,
    line,
    markers,
    short,
    value_axis,
)

_STUDY_COLOURS = ("#2563eb", "#ea7a1c", "#0d9488", "#c026a3", "#d9a514", "#64748b", "#dc2626")
_MOST_RECORDS = 400
_MOST_BARS = 2000
_SLACK_SECONDS = 5.0  # Claiming a trial and storing its end are not part of its training time.
_WHEN = "A trial's epochs and time count once it has stopped training, whatever its outcome."


class _Records(NamedTuple):
    points: list[tuple[int, float, float]]
    """Each trial that beat all before it: its number, the amount spent by then, and its value."""
    spent: float


def study_colour(index: int) -> str:
    return _STUDY_COLOURS[index % len(_STUDY_COLOURS)]


def progress_figures(study: StudyResults) -> list[Figure]:
    """The best value so far, against what the study had spent by then."""
    return [
        figure
        for objective in range(len(study.metrics))
        for figure in _figures([(study, objective, COLOURS["finished"])], is_comparison=False)
    ]


def comparison_figures(studies: Sequence[StudyResults]) -> list[Figure]:
    """Studies share a plot only for a metric of the same name and direction."""
    groups: dict[tuple[str, bool], list[tuple[StudyResults, int, str]]] = {}
    for index, study in enumerate(studies):
        for objective, goal in enumerate(zip(study.metrics, study.maximize, strict=True)):
            groups.setdefault(goal, []).append((study, objective, study_colour(index)))
    shared = (group for group in groups.values() if len(group) > 1)
    return [figure for group in shared for figure in _figures(group, is_comparison=True)]


def _figures(
    group: Sequence[tuple[StudyResults, int, str]], *, is_comparison: bool
) -> list[Figure]:
    first, objective, _ = group[0]
    metric, maximize = first.metrics[objective], first.maximize[objective]
    have_epochs = all(any(map(study.epochs, study.trials)) for study, _, _ in group)
    figures = []
    for cost in ("epochs" if have_epochs else "trials", "time"):
        found = [(study, colour, _records(study, index, cost)) for study, index, colour in group]
        found = [each for each in found if each[2].points and each[2].spent]
        if not found:
            continue
        unit, size = _time_unit(max(r.spent for _, _, r in found)) if cost == "time" else (cost, 1)
        traces = [
            trace
            for study, colour, records in found
            for trace in _traces(
                study.name if is_comparison else "best so far", colour, records, size
            )
        ]
        baseline = first.baseline and not is_comparison and first.score(first.baseline, objective)
        levels = [baseline] if isinstance(baseline, float) else []
        for level in levels:
            ends, style = [0, short(found[0][2].spent / size)], {"dash": "dot", "width": 1.5}
            traces.append(line("baseline", ends, [level] * 2, color=COLOURS["baseline"], **style))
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


def _records(study: StudyResults, objective: int, cost: str) -> _Records:
    sign, spent = (-1 if study.maximize[objective] else 1), 0.0
    points: list[tuple[int, float, float]] = []
    for trial in study.in_order_of_work:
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
    x, y = [*dots["x"], short(records.spent / size)], [*dots["y"], dots["y"][-1]]
    steps = line(name, x, y, shape="hv", color=colour, width=2) | {"name": label(name, 30)}
    group = {"legendgroup": label(name, 500)}
    return [steps | group, dots | group | {"showlegend": False}]


class _Bar(NamedTuple):
    """One attempt at a trial, in seconds since the first trial began."""

    start: float
    end: float
    worker: int | None
    number: int
    outcome: str


def timeline_figures(study: StudyResults) -> list[Figure]:
    """A row for each worker. A trial that was paused or interrupted has a bar for each attempt."""
    bars = sorted(_bars(study), key=lambda bar: bar.start)
    if (span := max((bar.end for bar in bars), default=0.0)) <= 0:
        return []
    by_worker = defaultdict(list)
    for bar in bars:
        by_worker[bar.worker].append(bar)
    unnamed = _packed(by_worker.pop(None, []))
    rows = [by_worker[worker] for worker in sorted(by_worker, key=lambda worker: worker or 0)]
    names = [f"worker {row[0].worker}" for row in rows] + [""] * len(unnamed)
    rows += unnamed
    notes = []
    if unnamed:
        notes.append(
            "Rows without a name hold trials that did not store where they ran, as under stock "
            "Optuna. Each bar begins at its trial's first start, and is as long as it trained."
        )
    if len({bar.number for bar in bars}) < len(bars):
        notes.append("A trial that was paused or interrupted has a bar for each time it trained.")
    if any(bar.outcome == "running" for bar in bars):
        notes.append("A running trial is drawn up to the latest start or end of any trial.")
    if is_merged := len(bars) > _MOST_BARS:
        rows = [_merged(row, span * len(rows) / _MOST_BARS) for row in rows]
        notes.append(
            f"To stay quick, neighbours among these {len(bars):,} trials share a bar, which "
            "has the colour of the outcome that took most of its time."
        )
    unit, size = _time_unit(span)
    x = axis(f"{unit.title()} since the first trial began", range=[0, 1.005 * span / size])
    ticks = range(0, len(rows), (len(rows) - 1) // 24 + 1)
    y = axis("", range=[len(rows) - 0.4, -0.6], showgrid=False, tickvals=list(ticks))
    y["ticktext"] = [names[row] for row in ticks]
    layout = {"xaxis": x, "yaxis": y, "barmode": "overlay", "margin": {"l": 76}}
    traces, height = _bar_traces(rows, size, named=not is_merged), min(110 + 30 * len(rows), 560)
    return [Figure(title="", traces=traces, layout=layout, notes=notes, height=height)]


def _bars(study: StudyResults) -> Iterator[_Bar]:
    dates = [d for t in study.trials for d in (t.datetime_start, t.datetime_complete) if d]
    origin, latest = min(dates, default=None), max(dates, default=None)
    for trial in study.trials:
        outcome, status = study.outcomes[trial.number], study.statuses[trial.number]
        if not (origin and latest and trial.datetime_start) or outcome == "waiting":
            continue
        start = (trial.datetime_start - origin).total_seconds()
        length = max(
            ((trial.datetime_complete or latest) - trial.datetime_start).total_seconds(), 0
        )
        attempts = trial.system_attrs.get(attrs.ATTEMPTS)
        if not attempts:
            was_paused = attrs.PAUSED_AT in trial.system_attrs or trial.state is TrialState.WAITING
            trained = trial.user_attrs.get(attrs.SECONDS, 0.0 if was_paused else length)
            has_gaps = was_paused or length > 1.05 * trained + _SLACK_SECONDS
            attempts = [(None, 0, min(trained, length)) if has_gaps else (status.worker, 0, length)]
        for worker, began, ended in attempts:
            yield _Bar(start + began, start + ended, worker, trial.number, outcome)


def _packed(bars: Sequence[_Bar]) -> list[list[_Bar]]:
    """As few rows as hold them without overlap. They come in the order of their starts."""
    rows: list[list[_Bar]] = []
    ends: list[tuple[float, int]] = []
    for bar in bars:
        place = heapq.heappop(ends)[1] if ends and ends[0][0] <= bar.start else len(rows)
        if place == len(rows):
            rows.append([])
        rows[place].append(bar)
        heapq.heappush(ends, (bar.end, place))
    return rows


def _merged(row: Sequence[_Bar], width: float) -> list[_Bar]:
    groups: list[list[_Bar]] = []
    for bar in row:
        if not groups or bar.end - groups[-1][0].start > width:
            groups.append([])
        groups[-1].append(bar)
    merged = []
    for group in groups:
        seconds: dict[str, float] = defaultdict(float)
        for bar in group:
            seconds[bar.outcome] += bar.end - bar.start
        outcome = max(seconds, key=seconds.__getitem__)
        merged.append(group[0]._replace(end=max(s.end for s in group), outcome=outcome))
    return merged


def _bar_traces(rows: Sequence[Sequence[_Bar]], size: float, *, named: bool) -> list[Trace]:
    groups = defaultdict(list)
    for place, row in enumerate(rows):
        for bar in row:
            groups[bar.outcome].append((place, bar))
    edge = {"color": "white", "width": 1 if max(map(len, rows)) <= 60 else 0}
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": label(outcome),
            "y": [place for place, _ in bars],
            "base": [short(bar.start / size) for _, bar in bars],
            "x": [short((bar.end - bar.start) / size, 4) for _, bar in bars],
            "width": 0.75,
            "marker": {"color": colour_of(outcome), "line": edge},
            **({"customdata": [bar.number for _, bar in bars]} if named else {}),
        }
        for outcome, bars in groups.items()
    ]


def _time_unit(longest_seconds: float) -> tuple[str, float]:
    """Its name, and its length in seconds."""
    if longest_seconds < 180:
        return "seconds", 1
    return ("minutes", 60) if longest_seconds < 3 * 3600 else ("hours", 3600)
