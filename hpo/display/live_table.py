"""The live view as lines: the study, its workers, and the latest trials to end."""

from __future__ import annotations

from collections.abc import Sequence

from ...observers.formatting import counted, duration, params_text, values_text
from ...storage.snapshots import LiveProgress, Overview, TrialStatus, WorkerStatus
from ..analysis.eta import eta_text, is_uncertain, study_percent
from .styled_text import (
    BOLD,
    CYAN,
    DIM,
    GREEN,
    RED,
    YELLOW,
    Line,
    Span,
    TextStyle,
    line_width,
    width_of,
)

_MOST_ENDED = 5
_LONGEST_BAR = 40
_STATE_STYLES = {"complete": GREEN, "pruned": YELLOW, "failed": RED}


class StudyTable:
    def __init__(self, text_style: TextStyle) -> None:
        self._style = text_style
        self._workers = WorkerTable(text_style)

    def lines(
        self, overview: Overview, *, width: int, height: int, outage: str | None = None
    ) -> list[Line]:
        """At most ``height`` lines, none wider than ``width``."""
        lines = [self._title(overview, width), self._counts(overview), *self._best(overview)]
        if outage is not None:
            warning = f"Database unreachable; trying again: {self._style.safe(outage)}"
            lines.insert(1, [Span(warning, f"{BOLD};{RED}")])
        # Where there is room, the workers leave a blank line, a heading and a row for the rest.
        room = height - len(lines) - 1
        reserved = 3 if overview.recent and room >= 9 else 0
        if workers := self._workers.lines(overview.workers, width, room - reserved):
            lines += [[], *workers]
        if ended := self._ended(overview, min(height - len(lines) - 2, _MOST_ENDED)):
            lines += [[], *ended]
        return [self._style.fit(line, width) for line in lines[:height]]

    def _title(self, overview: Overview, width: int) -> Line:
        percent, eta = study_percent(overview), eta_text(overview)
        figures = []
        if percent is not None:
            figures.append(Span(f" {int(percent):3d}%", BOLD))
        if width >= 50:
            figures.append(Span(f"  {_spent(overview)}"))
        if eta:
            figures.append(Span(f"  ETA {eta}", BOLD))
        # The ETA's room is kept even without one, so that the bar keeps its length.
        room = (
            width
            - line_width(figures[:-1] if eta else figures)
            - len("  ETA 59m59s" + "-59m59s" * is_uncertain(overview))
        )
        name = self._style.cut(self._style.safe(overview.study), max(room - 12, 8))
        bar_width = min(room - width_of(name) - 2, _LONGEST_BAR)
        if percent is None or bar_width < 5:
            return [Span(name, BOLD), *figures]
        return [Span(name, BOLD), Span("  "), *self._style.bar(percent, bar_width), *figures]

    def _counts(self, overview: Overview) -> Line:
        counts = overview.counts
        line = [Span(f"{counts.complete:,} complete")]
        shown = {name: getattr(counts, name) for name in ("pruned", "failed", "running")}
        shown |= {"paused": len(overview.paused), "waiting": counts.waiting - len(overview.paused)}
        for name, count in shown.items():
            if count > 0:
                line += [Span(", "), Span(f"{count:,} {name}", RED if name == "failed" else "")]
        if overview.workers:
            hosts = len({worker.host for worker in overview.workers})
            where = f" on {hosts} hosts" if hosts > 1 else ""
            line.append(Span(f"; {counted(len(overview.workers), 'worker')}{where}", DIM))
        elif study_percent(overview) != 100:
            line.append(Span("; no workers", DIM))
        return line

    def _best(self, overview: Overview) -> list[Line]:
        names = self._style.safe(", ".join(overview.metric_names))
        label = "Best" if len(overview.directions) < 2 else "Pareto"
        return [
            [
                Span(f"{label} {names} " if names else f"{label} "),
                Span(values_text(trial.values, 5), f"{BOLD};{GREEN}"),
                Span(f" in trial {trial.number}  "),
                Span(self._style.safe(params_text(trial.params)), DIM),
            ]
            for trial in overview.best[:3]
        ]

    def _ended(self, overview: Overview, count: int) -> list[Line]:
        if count < 1 or not overview.recent:
            return []
        best = {trial.number for trial in overview.best}
        header = [Span(name, DIM) for name in ("Trial", "Outcome", "Value", "Epochs", "Time", "")]
        rows = [
            header,
            *(self._ended_cells(each, best) for each in _latest(overview.recent, count)),
        ]
        lines: list[Line] = [[] for _ in rows]
        for name, column in zip(header, zip(*rows, strict=True), strict=True):
            if any(cell.text for cell in column[1:]):
                width = max(width_of(cell.text) for cell in column)
                for line, (text, style) in zip(lines, column, strict=True):
                    padded = text.ljust(width) if name.text == "Outcome" else text.rjust(width)
                    line.append(Span(f"{padded}  " if name.text else text, style))
        return lines

    def _ended_cells(self, trial: TrialStatus, best: set[int]) -> Line:
        epochs = "" if trial.epochs_trained is None else str(trial.epochs_trained)
        if epochs and trial.epochs_planned:
            epochs += f"/{trial.epochs_planned}"
        failed = trial.state == "failed" and trial.reason
        return [
            Span(str(trial.number)),
            Span(self._style.safe(trial.outcome), _STATE_STYLES.get(trial.state, "")),
            Span(values_text(trial.values), f"{BOLD};{GREEN}" if trial.number in best else ""),
            Span(epochs),
            Span("" if trial.seconds is None else duration(trial.seconds)),
            Span(self._style.safe(failed or params_text(trial.params)), RED if failed else DIM),
        ]


def _spent(overview: Overview) -> str:
    budget, done = overview.budget, overview.counts.done
    parts = [f"{done:{len(str(budget.trials))}d}/{budget.trials} trials"] if budget.trials else []
    if budget.epochs:
        parts.append(f"{overview.epochs_spent}/{budget.epochs} epochs")
    return ", ".join(parts) or counted(done, "trial")


def _latest(recent: Sequence[TrialStatus], count: int) -> list[TrialStatus]:
    """Newest first. The latest failure keeps the last row, so that it is not missed."""
    newest_first = list(reversed(recent))
    shown = newest_first[:count]
    failure = next((trial for trial in newest_first if trial.state == "failed"), None)
    if failure is not None and count > 1 and all(trial is not failure for trial in shown):
        shown[-1] = failure
    return shown


# The workers' part of the live view: a row each, or a grid when they are too many.


_COLUMNS = (
    *("W", "Host", "Job", "Device", "GPU", "Trial", "Epoch", "Step", "ETA"),
    *("Rate", "Curve", "Value", "Stall"),
)
_LEFT_ALIGNED = {"Host", "Job", "Device", "Curve"}
_DROPPED_FIRST = ("Value", "Rate", "Device", "Step", "Host", "GPU", "Curve", "Stall", "Job", "ETA")
# From the roomiest to the tightest: a cell's columns, and the margin around a divider.
_GRIDS = (
    (("W", "Trial", "Epoch", "Step", "ETA"), " "),
    (("W", "Trial", "Epoch", "ETA"), " "),
    (("W", "Epoch", "ETA"), " "),
    (("W", "Epoch", "ETA"), ""),
)
_SHORTEST = {"Curve": 8, "Host": 8, "Device": 8}
_LONGEST_CURVE = 20

_Row = dict[str, Span]


class WorkerTable:
    """Columns only ever widen, so that the table stands still from one trial to the next."""

    def __init__(self, text_style: TextStyle) -> None:
        self._style = text_style
        self._widths: dict[str, int] = {}
        self._has_details = False

    def lines(self, workers: Sequence[WorkerStatus], width: int, height: int) -> list[Line]:
        if not workers or height < 2:
            return []
        rows = [self._cells(worker) for worker in workers]
        for row in rows:
            for name, cell in row.items():
                self._widths[name] = max(self._widths.get(name, len(name)), width_of(cell.text))
        if len(rows) >= height:
            return self._grid(rows, width, height)

        widths, gap = self._layout(width)
        for worker, row in zip(workers, rows, strict=True):
            if "Curve" in widths and worker.activity:
                latest = worker.activity.curve[-widths["Curve"] :]
                row["Curve"] = Span(self._style.sparkline(latest), CYAN)
        header = self._join({name: Span(name, DIM) for name in widths}, widths, gap)
        details = [self._details(worker.activity) for worker in workers]
        self._has_details |= any(details)
        beside = width - line_width(header) >= 40 or 2 * len(rows) >= height
        lines = [header]
        for row, detail in zip(rows, details, strict=True):
            lines.append(self._join(row, widths, gap))
            if self._has_details and not beside:
                lines.append([Span(" " * (widths["W"] + gap) + detail, DIM)])
            elif width - line_width(header) >= 12:
                lines[-1].append(Span("  " + detail, DIM))
        return lines

    def _cells(self, worker: WorkerStatus) -> _Row:
        safe = self._style.safe
        is_address = worker.host.replace(".", "").isdecimal()
        row = {
            "W": Span(str(worker.id), BOLD),
            "Host": Span(safe(worker.host if is_address else worker.host.partition(".")[0])),
            "Device": Span(safe(worker.device)),
            "Trial": Span("-", DIM),
        }
        if worker.job:
            row["Job"] = Span(safe(worker.job))
        return row | (_activity_cells(worker.activity) if worker.activity else {})

    def _details(self, activity: LiveProgress | None) -> str:
        if activity is None:
            return ""
        parts = [f"{name}={value:.4g}" for name, value in activity.metrics.items()]
        if "reserved_mb" in activity.gpu:
            parts.insert(0, f"gpu_memory={activity.gpu['reserved_mb'] / 1024:.1f}GiB")
        return self._style.safe(" ".join(parts))

    def _layout(self, width: int) -> tuple[dict[str, int], int]:
        """The columns that fit, with their widths, and the gap between two."""
        wanted = {name: self._widths[name] for name in _COLUMNS if name in self._widths}
        if "Curve" in wanted:
            wanted["Curve"] = _LONGEST_CURVE
        widths = {name: min(size, _SHORTEST.get(name, size)) for name, size in wanted.items()}
        for name in _DROPPED_FIRST:
            if _span(widths, 1) > width:
                widths.pop(name, None)
        gap = 2 if _span(widths, 2) <= width else 1
        for name in ("Host", "Device", "Curve"):
            if name in widths:
                spare = max(width - _span(widths, gap), 0)
                widths[name] = min(wanted[name], widths[name] + spare)
        return widths, gap

    def _join(self, row: _Row, widths: dict[str, int], gap: int) -> Line:
        line = []
        for index, (name, width) in enumerate(widths.items()):
            text, style = row.get(name, Span(""))
            if name == "Host" and width_of(text) > width and text.isascii():
                # A cluster's hosts differ at the end of their names.
                text = self._style.glyphs.cut + text[1 - width :]
            text = self._style.cut(text, width)
            padding = " " * (width - width_of(text))
            text = text + padding if name in _LEFT_ALIGNED else padding + text
            line.append(Span(" " * (gap if index else 0) + text, style))
        return line

    def _grid(self, rows: list[_Row], width: int, height: int) -> list[Line]:
        depth = height - 1
        for names, margin in _GRIDS:
            divider = Span(margin + self._style.glyphs.divider + margin, DIM)
            shown = [name for name in names if name in self._widths]
            widths = {name: self._widths[name] for name in (shown if shown[1:] else ("W", "Trial"))}
            across = max(1, (width + len(divider.text)) // (_span(widths, 1) + len(divider.text)))
            if across * depth >= len(rows):
                depth = -(-len(rows) // across)
                break
        else:
            depth -= 1
        hidden = len(rows) - across * depth
        rows = rows[: across * depth]
        header = {name: Span(name, DIM) for name in widths}
        bands = [rows[index::depth] for index in range(depth)]
        lines = [
            [span for row in band for span in (divider, *self._join(row, widths, 1))][1:]
            for band in ([[header] * len(bands[0]), *bands] if bands else [])
        ]
        if hidden > 0:
            more = f"and {counted(hidden, 'more worker')}: `trialyard status` lists all"
            lines.append([Span(more, DIM)])
        return lines


def _activity_cells(activity: LiveProgress) -> _Row:
    row = {"Trial": Span(str(activity.trial))}
    if "sm_utilization_pct" in activity.gpu:
        row["GPU"] = Span(f"{activity.gpu['sm_utilization_pct']:3.0f}%")
    if activity.epoch is not None:
        row["Epoch"] = Span(_out_of(activity.epoch, activity.epochs))
    if activity.step is not None:
        row["Step"] = Span(_out_of(activity.step, activity.steps))
    if activity.eta_seconds is not None:
        row["ETA"] = Span(duration(activity.eta_seconds))
    if activity.samples_per_second is not None:
        row["Rate"] = Span(_rate(activity.samples_per_second))
    if activity.curve:
        row["Curve"] = Span("")  # Drawn once the column's width is settled.
        row["Value"] = Span(f"{activity.curve[-1]:.4g}")
    if (stalled := activity.epochs_no_improve) is not None:
        last_chance = activity.patience is not None and stalled + 1 >= activity.patience
        style = (RED if last_chance else YELLOW) if stalled else ""
        row["Stall"] = Span(_out_of(stalled, activity.patience), style)
    return row


def _out_of(count: int, total: int | None) -> str:
    return str(count) if total is None else f"{count:{len(str(total))}d}/{total}"


def _rate(per_second: float) -> str:
    for size, prefix in ((1e6, "M"), (1e3, "k")):
        if per_second >= size * 0.9995:
            return f"{per_second / size:.3g}{prefix}/s"
    return f"{per_second:.3g}/s"


def _span(widths: dict[str, int], gap: int) -> int:
    return sum(widths.values()) + gap * (len(widths) - 1)
