"""The plots against time: the best value so far, and what each worker did."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optuna.trial import TrialState

from ....storage import attrs
from ...analysis.study_results import StudyResults
from .figures import Figure, Trace, axis, colour_of, label, line, markers, short, value_axis

_STUDY_COLOURS = ("#2563eb", "#ea7a1c", "#0d9488", "#c026a3", "#d9a514", "#64748b", "#dc2626")
_MOST_RECORDS = 400
_MOST_BARS = 2000
_SLACK_SECONDS = 5.0  # Claiming a trial and storing its end are not part of its training time.
_THINNED = f"To stay quick, this shows at most {_MOST_RECORDS} of a study's gains."
_WHEN = "A trial's epochs and time count once it has stopped training, whatever its outcome."


def study_colour(index: int) -> str:
    return _STUDY_COLOURS[index % len(_STUDY_COLOURS)]


class _Series(NamedTuple):
    study: StudyResults
    objective: int
    name: str = "best so far"
    colour: str = study_colour(0)

    def records(self, cost: str) -> tuple[list[tuple[int, float, float]], float]:
        """Each trial that beat all before it, with its cost by then and value; and the total."""
        study, sign, spent = self.study, self.study.signs[self.objective], 0.0
        ranked, records = {trial.number for trial in study.ranked}, list[tuple[int, float, float]]()
        for trial in study.in_order_of_work:
            status = study.statuses[trial.number]
            costs = {"epochs": status.epochs_trained, "time": status.seconds}
            spent += costs.get(cost, trial.state.is_finished()) or 0
            value = study.score(trial, self.objective) if trial.number in ranked else None
            if value is not None and (not records or sign * value < sign * records[-1][2]):
                records.append((trial.number, spent, value))
        return records, spent


def progress_figures(study: StudyResults) -> list[Figure]:
    """The best value so far, against what the study had spent by then."""
    return [f for index in range(len(study.metrics)) for f in _progress([_Series(study, index)])]


def comparison_figures(studies: Sequence[StudyResults]) -> list[Figure]:
    """Studies share a plot only for a metric of the same name and direction."""
    groups = defaultdict(list)
    for index, study in enumerate(studies):
        for objective, goal in enumerate(zip(study.metrics, study.maximize, strict=True)):
            groups[goal].append(_Series(study, objective, study.name, study_colour(index)))
    return [figure for group in groups.values() if group[1:] for figure in _progress(group)]


def _progress(group: Sequence[_Series]) -> Iterator[Figure]:
    study, objective, *_ = group[0]
    levels = [] if group[1:] else study.baseline_level(objective)
    has_epochs = all(any(s.epochs_trained for s in each.study.statuses.values()) for each in group)
    for cost in ("epochs" if has_epochs else "trials", "time"):
        series = ((each, *each.records(cost)) for each in group)
        found = [(each, records, spent) for each, records, spent in series if records and spent]
        if not found:
            continue
        most = max(spent for _, _, spent in found)
        unit, size = _time_unit(most) if cost == "time" else (cost, 1)
        traces, values, keep, notes = [], [*levels], [*levels], []
        for (_, _, name, colour), records, spent in found:
            values += [value for _, _, value in records]
            keep.append(values[-1])
            if every := (len(records) - 1) // _MOST_RECORDS:
                notes.append(_THINNED)
            points = {n: (x / size, y) for n, x, y in records[:: -every - 1][::-1]}
            dots = markers(name, list(points), points, color=colour, opacity=1)
            x, y = [*dots["x"], spent / size], [*dots["y"], values[-1]]
            steps = line(name, x, y, shape="hv", color=colour, width=2) | {"name": label(name, 30)}
            together = {"legendgroup": label(name, 500)}
            traces += [steps | together, dots | together | {"showlegend": False}]
        for level in levels:
            style = {"color": colour_of("baseline"), "dash": "dot", "width": 1.5}
            traces.append(line("baseline", [0, most / size], [level] * 2, **style))
        if any(s.best and s.score(s.best[0], index) is None for s, index, *_ in group):
            notes.append("Infinite values are left out.")
        title = f"Worker time, in {unit}" if cost == "time" else unit.title()
        across = axis(title, rangemode="tozero", exponentformat="none", separatethousands=True)
        up, beyond = value_axis(study.metrics[objective], study.signs[objective], values, keep)
        goal = f"{'Highest' if study.maximize[objective] else 'Lowest'} {study.metrics[objective]}"
        layout = {"xaxis": across, "yaxis": up, "showlegend": bool(group[1:] or levels)}
        yield Figure(f"{goal} against {cost} spent", traces, layout, [*beyond, *notes, _WHEN])


class _Bar(NamedTuple):
    """One attempt at a trial, in seconds since the first trial began."""

    start: float
    end: float
    worker: int | None
    number: int
    outcome: str


def timeline_figures(study: StudyResults) -> list[Figure]:
    """A row for each worker. A trial that was paused or interrupted has a bar for each attempt."""
    bars, notes = sorted(_bars(study), key=lambda bar: bar.start), []
    if (span := max((bar.end for bar in bars), default=0.0)) <= 0:
        return []
    workers = sorted({bar.worker for bar in bars if bar.worker is not None})
    unnamed = _packed([bar for bar in bars if bar.worker is None])
    rows = [[bar for bar in bars if bar.worker == worker] for worker in workers] + unnamed
    names = [f"worker {worker}" for worker in workers] + [""] * len(unnamed)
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
        rows = [list(_merged(row, span * len(rows) / _MOST_BARS)) for row in rows]
        notes.append(
            f"To stay quick, neighbours among these {len(bars):,} trials share a bar, which "
            "has the colour of the outcome that took most of its time."
        )
    (unit, size), every = _time_unit(span), (len(rows) - 1) // 24 + 1
    x = axis(f"{unit.title()} since the first trial began", range=[0, 1.005 * span / size])
    y = axis("", range=[len(rows) - 0.4, -0.6], showgrid=False, ticktext=names[::every])
    y["tickvals"] = list(range(0, len(rows), every))
    layout = {"xaxis": x, "yaxis": y, "barmode": "overlay", "margin": {"l": 76}}
    traces = _bar_traces(rows, size, named=not is_merged)
    return [Figure("", traces, layout, notes, height=min(110 + 30 * len(rows), 560))]


def _bars(study: StudyResults) -> Iterator[_Bar]:
    dates = sorted(d for t in study.trials for d in (t.datetime_start, t.datetime_complete) if d)
    for trial in study.trials:
        outcome, status = study.outcomes[trial.number], study.statuses[trial.number]
        if not trial.datetime_start or outcome == "waiting":
            continue
        start = (trial.datetime_start - dates[0]).total_seconds()
        length = ((trial.datetime_complete or dates[-1]) - trial.datetime_start).total_seconds()
        if not (attempts := trial.system_attrs.get(attrs.ATTEMPTS)):
            was_paused = attrs.PAUSED_AT in trial.system_attrs or trial.state is TrialState.WAITING
            trained = trial.user_attrs.get(attrs.SECONDS, 0.0 if was_paused else length)
            has_gaps = was_paused or length > 1.05 * trained + _SLACK_SECONDS
            attempts = [(None, 0, min(trained, length)) if has_gaps else (status.worker, 0, length)]
        for worker, began, ended in attempts:
            yield _Bar(start + began, start + max(began, ended), worker, trial.number, outcome)


def _packed(bars: Sequence[_Bar]) -> list[list[_Bar]]:
    """As few rows as hold them without overlap. They come in the order of their starts."""
    rows, ends = defaultdict[int, list[_Bar]](list), list[tuple[float, int]]()
    for bar in bars:
        place = heapq.heappop(ends)[1] if ends and ends[0][0] <= bar.start else len(rows)
        rows[place].append(bar)
        heapq.heappush(ends, (bar.end, place))
    return list(rows.values())


def _merged(row: Sequence[_Bar], width: float) -> Iterator[_Bar]:
    groups: list[list[_Bar]] = []
    for bar in row:
        if not groups or bar.end - groups[-1][0].start > width:
            groups.append([])
        groups[-1].append(bar)
    for group in groups:
        seconds = defaultdict[str, float](float)
        for bar in group:
            seconds[bar.outcome] += bar.end - bar.start
        outcome = max(seconds, key=seconds.__getitem__)
        yield group[0]._replace(end=max(bar.end for bar in group), outcome=outcome)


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
