"""What each worker did, and when.

A trial stores its first start, its end, its last worker and its training time. For one that was
paused or interrupted, that does not tell when or where it trained, so it is drawn apart.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from optuna.trial import FrozenTrial, TrialState

from ....storage import attrs
from .figures import Figure, Trace, axis, colour_of, label, short, time_unit
from .study_data import StudyData

_MOST_BARS = 2000
_SLACK_SECONDS = 5.0  # Claiming a trial and storing its end are not part of its training time.
_APART = (
    "For a trial that was paused or interrupted, only the first start, the end and the training "
    "time are stored. Its line runs from start to end, and its bar shows how long it trained in "
    "all, not when. That training took place in the gaps of the workers' rows."
)


@dataclass(frozen=True, kw_only=True)
class _Stretch:
    number: int
    outcome: str
    start: float
    end: float
    """Both in seconds since the first trial began."""
    worker: int | None
    trained: float | None = None
    """Only for a trial that did not train all the time between its start and its end."""


def timeline_figures(study: StudyData) -> list[Figure]:
    stretches = _stretches(study)
    span = max((stretch.end for stretch in stretches), default=0.0)
    if span <= 0:
        return []
    unit, size = time_unit(span)
    x = axis(f"{unit.title()} since the first trial began", range=[0, 1.005 * span / size])
    whole = [stretch for stretch in stretches if stretch.trained is None]
    apart = [stretch for stretch in stretches if stretch.trained is not None]
    figures = [_worker_figure(whole, x, span, size, bool(apart))] if whole else []
    return figures + ([_paused_figure(apart, x, size)] if apart else [])


def _stretches(study: StudyData) -> list[_Stretch]:
    dates = [d for t in study.trials for d in (t.datetime_start, t.datetime_complete) if d]
    origin, latest = min(dates, default=None), max(dates, default=None)
    found = []
    for trial in study.trials:
        outcome = study.outcomes[trial.number]
        if not (origin and latest and trial.datetime_start) or outcome == "waiting":
            continue
        start = (trial.datetime_start - origin).total_seconds()
        end = max(((trial.datetime_complete or latest) - origin).total_seconds(), start)
        found.append(
            _Stretch(
                number=trial.number,
                outcome=outcome,
                start=start,
                end=end,
                worker=study.statuses[trial.number].worker,
                trained=_trained_if_interrupted(trial, end - start),
            )
        )
    return sorted(found, key=lambda stretch: stretch.start)


def _trained_if_interrupted(trial: FrozenTrial, span: float) -> float | None:
    seconds = trial.user_attrs.get(attrs.SECONDS)
    was_paused = attrs.PAUSED_AT in trial.system_attrs or trial.state is TrialState.WAITING
    if was_paused or (seconds is not None and span > 1.05 * seconds + _SLACK_SECONDS):
        return min(float(seconds or 0.0), span)
    return None


def _worker_figure(
    stretches: Sequence[_Stretch], x: Trace, span: float, size: float, has_gaps: bool
) -> Figure:
    by_worker = defaultdict(list)
    for stretch in stretches:
        by_worker[stretch.worker].append(stretch)
    unnamed = _packed(by_worker.pop(None, []))
    rows = [by_worker[worker] for worker in sorted(by_worker, key=lambda worker: worker or 0)]
    names = [f"worker {row[0].worker}" for row in rows] + [""] * len(unnamed)
    rows += unnamed
    notes = []
    if unnamed:
        notes.append(
            "Rows without a name hold trials that stored no worker, as under stock Optuna. Those "
            "that ran at the same time are put in different rows."
        )
    if any(stretch.outcome == "running" for stretch in stretches):
        notes.append("A running trial is drawn up to the latest start or end of any trial.")
    if is_merged := len(stretches) > _MOST_BARS:
        rows = [_merged(row, span * len(rows) / _MOST_BARS) for row in rows]
        notes.append(
            f"To stay quick, neighbours among these {len(stretches):,} trials share a bar, which "
            "has the colour of the outcome that took most of its time."
        )
    ticks = range(0, len(rows), (len(rows) - 1) // 24 + 1)
    y = _rows_axis(len(rows), tickvals=list(ticks), ticktext=[names[row] for row in ticks])
    traces = _bars(rows, size, named=not is_merged)
    return Figure(
        title="Trials that ran without a break" if has_gaps else "",
        traces=traces,
        layout={"xaxis": x, "yaxis": y, "barmode": "overlay", "margin": {"l": 76}},
        notes=notes,
        height=min(110 + 30 * len(rows), 560),
    )


def _paused_figure(stretches: Sequence[_Stretch], x: Trace, size: float) -> Figure:
    shown, notes = stretches[:: (len(stretches) - 1) // (_MOST_BARS // 4) + 1], [_APART]
    if len(shown) < len(stretches):
        notes.append(f"To stay quick, this shows {len(shown):,} of {len(stretches):,} such trials.")
    rows = _packed(shown)
    ends = [(s, place) for place, row in enumerate(rows) for s in row]
    lines = {
        "type": "scatter",
        "mode": "lines",
        "x": [at for s, _ in ends for at in (short(s.start / size), short(s.end / size), None)],
        "y": [at for _, place in ends for at in (place, place, None)],
        "line": {"color": "rgba(100,116,139,0.45)", "width": 1},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    trained = [[replace(s, end=s.start + (s.trained or 0.0)) for s in row] for row in rows]
    y = _rows_axis(len(rows), showticklabels=False)
    return Figure(
        title="Trials that were paused or interrupted",
        traces=[lines, *_bars(trained, size, named=True)],
        layout={"xaxis": x, "yaxis": y, "barmode": "overlay", "margin": {"l": 76}},
        notes=notes,
        height=min(120 + 10 * len(rows), 420),
    )


def _rows_axis(count: int, **options: object) -> Trace:
    return axis("", range=[count - 0.4, -0.6], showgrid=False, **options)


def _packed(stretches: Sequence[_Stretch]) -> list[list[_Stretch]]:
    """As few rows as hold them without overlap. They come in the order of their starts."""
    rows: list[list[_Stretch]] = []
    ends: list[tuple[float, int]] = []
    for stretch in stretches:
        place = heapq.heappop(ends)[1] if ends and ends[0][0] <= stretch.start else len(rows)
        if place == len(rows):
            rows.append([])
        rows[place].append(stretch)
        heapq.heappush(ends, (stretch.end, place))
    return rows


def _merged(row: Sequence[_Stretch], width: float) -> list[_Stretch]:
    groups: list[list[_Stretch]] = []
    for stretch in row:
        if not groups or stretch.end - groups[-1][0].start > width:
            groups.append([])
        groups[-1].append(stretch)
    merged = []
    for group in groups:
        seconds: dict[str, float] = defaultdict(float)
        for stretch in group:
            seconds[stretch.outcome] += stretch.end - stretch.start
        outcome = max(seconds, key=seconds.__getitem__)
        merged.append(replace(group[0], end=max(s.end for s in group), outcome=outcome))
    return merged


def _bars(rows: Sequence[Sequence[_Stretch]], size: float, *, named: bool) -> list[Trace]:
    groups = defaultdict(list)
    for place, row in enumerate(rows):
        for stretch in row:
            groups[stretch.outcome].append((place, stretch))
    edge = {"color": "white", "width": 1 if max(map(len, rows)) <= 60 else 0}
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": label(outcome),
            "y": [place for place, _ in bars],
            "base": [short(s.start / size) for _, s in bars],
            "x": [short((s.end - s.start) / size, 4) for _, s in bars],
            "width": 0.75,
            "marker": {"color": colour_of(outcome), "line": edge},
            **({"customdata": [s.number for _, s in bars]} if named else {"hoverinfo": "skip"}),
        }
        for outcome, bars in groups.items()
    ]
