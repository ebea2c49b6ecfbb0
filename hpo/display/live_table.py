"""The live view as lines: the study, its workers, and the latest trials to end."""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len

from ...observers.formatting import (
    counted,
    duration,
    escape_controls,
    params_text,
    sparkline,
    values_text,
)
from ...storage.snapshots import LiveProgress, Overview, TrialStatus, WorkerStatus
from ..analysis.eta import eta_text, study_percent
from .tables import Line, Row, cut, draw_row, widen

_MOST_ENDED = 5
_LONGEST_BAR = 40
_LONGEST_CURVE = 20
_STATE_STYLES = {"complete": "green", "pruned": "yellow", "failed": "red"}
_WORKER_COLUMNS = (
    *("W", "Host", "Job", "Device", "GPU", "Trial", "Fold", "Epoch", "Step", "ETA"),
    *("Rate", "Curve", "Value", "Stall"),
)
_NUMBERS = {*_WORKER_COLUMNS, "Folds", "Epochs", "Time"} - {"Host", "Job", "Device", "Curve"}
_DROPPED_FIRST = ("Value", "Rate", "Device", "Step", "Host", "GPU", "Curve", "Stall", "Job", "ETA")
_SHORTEST = {"Host": 8, "Device": 8, "Curve": 8}
# From the roomiest to the tightest: the columns of a worker's cell, and the divider between two.
_GRIDS = (
    (("W", "Trial", "Epoch", "Step", "ETA"), " │ "),
    (("W", "Trial", "Epoch", "ETA"), " │ "),
    (("W", "Epoch", "ETA"), " │ "),
    (("W", "Epoch", "ETA"), "│"),
)


class StudyTable:
    """The workers' columns only ever widen, so that they stand still from one trial to the next."""

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}
        self._has_details = False

    def lines(
        self, overview: Overview, *, width: int, height: int, outage: str | None = None
    ) -> list[Line]:
        """At most ``height`` of them."""
        lines = [_title(overview, width), _counts(overview), *_best(overview)]
        if outage is not None:
            lines.insert(1, [(f"Database unreachable; trying again: {outage}", "bold red")])
        # Where there is room, the workers leave a blank line, a heading and a row for the rest.
        room = height - len(lines) - 1
        room -= 3 if overview.recent and room >= 9 else 0
        if overview.workers and room >= 2:
            lines += [[], *self._workers(overview.workers, width, room)]
        if overview.recent and (count := min(height - len(lines) - 2, _MOST_ENDED)) > 0:
            lines += [[], *_ended(overview, count)]
        return lines[:height]

    def _workers(self, workers: Sequence[WorkerStatus], width: int, height: int) -> list[Line]:
        """A row each, or a grid when they are too many."""
        rows = list(map(_worker_row, workers))
        widen(self._widths, rows)
        if len(rows) >= height:
            return self._grid(rows, width, height)

        widths, gap = self._layout(width)
        for worker, row in zip(workers, rows, strict=True):
            if "Curve" in widths and worker.activity:
                row["Curve"] = sparkline(worker.activity.curve[-widths["Curve"] :]), "cyan"
            # A cluster's hosts differ at the end of their names.
            host, _ = row.get("Host", ("", ""))
            if len(host) > widths.get("Host", len(host)) and host.isascii():
                row["Host"] = f"…{host[1 - widths['Host'] :]}", ""
        details = [_details(worker.activity) for worker in workers]
        self._has_details |= any(details)
        spare = width - _span(widths, gap)
        headings, *drawn = _draw(rows, widths, gap)
        lines = [headings]
        for line, detail in zip(drawn, details, strict=True):
            if self._has_details and spare < 40 and 2 * len(rows) < height:
                lines += [line, [(" " * (widths["W"] + gap) + detail, "dim")]]
            else:
                lines.append([*line, (f"  {detail}" if spare >= 12 else "", "dim")])
        return lines

    def _layout(self, width: int) -> tuple[dict[str, int], int]:
        """The columns that fit, with their widths, and the gap between two."""
        wanted = {name: self._widths[name] for name in _WORKER_COLUMNS if name in self._widths}
        if "Curve" in wanted:
            wanted["Curve"] = _LONGEST_CURVE
        widths = {name: min(size, _SHORTEST.get(name, size)) for name, size in wanted.items()}
        for name in _DROPPED_FIRST:
            if _span(widths, 1) > width:
                widths.pop(name, None)
        gap = 2 if _span(widths, 2) <= width else 1
        for name in filter(widths.__contains__, _SHORTEST):
            widths[name] = min(wanted[name], widths[name] + max(width - _span(widths, gap), 0))
        return widths, gap

    def _grid(self, rows: list[Row], width: int, height: int) -> list[Line]:
        depth = height - 1
        for names, divider in _GRIDS:
            shown = [name for name in names if name in self._widths]
            widths = {name: self._widths[name] for name in (shown if shown[1:] else ("W", "Trial"))}
            across = max(1, (width + len(divider)) // (_span(widths, 1) + len(divider)))
            if across * depth >= len(rows):
                depth = -(-len(rows) // across)
                break
        else:
            depth -= 1
        headings, *cells = _draw(rows[: across * depth], widths, 1)
        bands = [cells[index::depth] for index in range(depth)]
        lines = [
            [span for cell in band for span in ((divider, "dim"), *cell)][1:]
            for band in ([[headings] * len(bands[0]), *bands] if bands else [])
        ]
        if hidden := len(rows) - len(cells):
            more = f"and {counted(hidden, 'more worker')}: `trialyard status` lists all"
            lines.append([(more, "dim")])
        return lines


def _title(overview: Overview, width: int) -> Line:
    percent, eta = study_percent(overview), eta_text(overview)
    budget, done = overview.budget, overview.counts.done
    spent = [f"{done:{len(str(budget.trials))}d}/{budget.trials} trials"] if budget.trials else []
    spent += [f"{overview.epochs_spent}/{budget.epochs} epochs"] if budget.epochs else []
    figures = [
        ("" if percent is None else f" {int(percent):3d}%", "bold"),
        (f"  {', '.join(spent) or counted(done, 'trial')}" if width >= 50 else "", ""),
    ]
    # The ETA's room is kept even without one, so that the bar keeps its length.
    room = width - sum(len(text) for text, _ in figures)
    room -= len("  ETA 59m59s" + "-59m59s" * bool(budget.trials))
    name = cut(escape_controls(overview.study), max(room - 12, 8))
    length, bar = min(room - cell_len(name) - 2, _LONGEST_BAR), []
    if percent is not None and length >= 5:
        filled = int(length * percent / 100)
        bar = [("  " + "━" * filled, "green"), ("─" * (length - filled), "dim")]
    return [(name, "bold"), *bar, *figures, (f"  ETA {eta}" if eta else "", "bold")]


def _counts(overview: Overview) -> Line:
    counts, paused = overview.counts, len(overview.paused)
    shown = {"pruned": counts.pruned, "failed": counts.failed, "running": counts.running}
    line = [(f"{counts.complete:,} complete", "")]
    for name, count in (shown | {"paused": paused, "waiting": counts.waiting - paused}).items():
        if count > 0:
            line += [(", ", ""), (f"{count:,} {name}", "red" if name == "failed" else "")]
    if overview.workers:
        hosts = len({worker.host for worker in overview.workers})
        where = f" on {hosts} hosts" if hosts > 1 else ""
        line.append((f"; {counted(len(overview.workers), 'worker')}{where}", "dim"))
    elif study_percent(overview) != 100:
        line.append(("; no workers", "dim"))
    return line


def _best(overview: Overview) -> list[Line]:
    label = "Best" if len(overview.directions) < 2 else "Pareto"
    return [
        [
            (f"{label} {', '.join(overview.metric_names)}".rstrip() + " ", ""),
            (values_text(trial.values, 5), "bold green"),
            (f" in trial {trial.number}  ", ""),
            (params_text(trial.params), "dim"),
        ]
        for trial in overview.best[:3]
    ]


def _ended(overview: Overview, count: int) -> list[Line]:
    """Newest first. The latest failure keeps the last row, so that it is not missed."""
    newest_first = overview.recent[::-1]
    trials = list(newest_first[:count])
    failure = next((trial for trial in newest_first if trial.state == "failed"), None)
    if failure is not None and count > 1 and all(trial is not failure for trial in trials):
        trials[-1] = failure
    best = {trial.number for trial in overview.best}
    rows = [_ended_row(trial, trial.number in best) for trial in trials]
    filled = (name for name in rows[0] if any(row[name][0] for row in rows))
    widths = widen({}, rows)
    lines = _draw(rows, {name: widths[name] for name in filled}, 2)
    for trial, line in zip(trials, lines[1:], strict=True):
        error = trial.state == "failed" and trial.reason
        line.append((f"  {error}", "red") if error else (f"  {params_text(trial.params)}", "dim"))
    return lines


def _ended_row(trial: TrialStatus, is_best: bool) -> Row:
    # The value of a few folds can't be read beside the means of all.
    values = () if trial.folds_planned and trial.state != "complete" else trial.values
    return {
        "Trial": (str(trial.number), ""),
        "Outcome": (escape_controls(trial.outcome), _STATE_STYLES.get(trial.state, "")),
        "Value": (values_text(values), "bold green" if is_best else ""),
        "Folds": (_out_of(trial.folds_trained, trial.folds_planned).lstrip(), ""),
        "Epochs": (_out_of(trial.epochs_trained, trial.epochs_planned).lstrip(), ""),
        "Time": ("" if trial.seconds is None else duration(trial.seconds), ""),
    }


def _worker_row(worker: WorkerStatus) -> Row:
    """What is unknown has no cell."""
    is_address = worker.host.replace(".", "").isdecimal()
    host = worker.host if is_address else worker.host.partition(".")[0]
    names = {"Host": host, "Device": worker.device, "Job": worker.job or ""}
    texts = {column: escape_controls(name) for column, name in names.items()}
    row = {"W": (str(worker.id), "bold"), "Trial": ("-", "dim")}
    if now := worker.activity:
        utilization = now.gpu.get("sm_utilization_pct")
        texts |= {
            "Trial": str(now.trial),
            "GPU": "" if utilization is None else f"{utilization:3.0f}%",
            "Fold": _out_of(now.fold, now.folds),
            "Epoch": _out_of(now.epoch, now.epochs),
            "Step": _out_of(now.step, now.steps),
            "ETA": "" if now.eta_seconds is None else duration(now.eta_seconds),
            "Rate": "" if now.samples_per_second is None else _rate(now.samples_per_second),
            "Curve": " " if now.curve else "",  # Drawn once the column's width is settled.
            "Value": values_text(now.curve[-1:]),
        }
        if (stalled := now.epochs_no_improve) is not None:
            style = "red" if now.patience is not None and stalled + 1 >= now.patience else "yellow"
            row["Stall"] = _out_of(stalled, now.patience), style if stalled else ""
    return row | {column: (text, "") for column, text in texts.items() if text}


def _details(activity: LiveProgress | None) -> str:
    metrics, gpu = (activity.metrics, activity.gpu) if activity else ({}, {})
    memory = [f"gpu_memory={gpu['reserved_mb'] / 1024:.1f}GiB"] if "reserved_mb" in gpu else []
    return " ".join([*memory, *(f"{name}={value:.4g}" for name, value in metrics.items())])


def _out_of(count: int | None, total: int | None) -> str:
    if count is None:
        return ""
    return str(count) if total is None else f"{count:{len(str(total))}d}/{total}"


def _rate(per_second: float) -> str:
    for size, prefix in ((1e6, "M"), (1e3, "k")):
        if per_second >= size * 0.9995:
            return f"{per_second / size:.3g}{prefix}/s"
    return f"{per_second:.3g}/s"


def _draw(rows: Sequence[Row], widths: Mapping[str, int], gap: int) -> list[Line]:
    """With the headings first."""
    headings = {name: (name, "dim") for name in widths}
    return [draw_row(row, widths, gap, right=_NUMBERS) for row in (headings, *rows)]


def _span(widths: Mapping[str, int], gap: int) -> int:
    return sum(widths.values()) + gap * (len(widths) - 1)
