"""The live view as lines: the study, its workers, and the latest trials to end."""

from __future__ import annotations

from collections.abc import Sequence

from ...observers.formatting import duration
from ...storage.snapshots import Overview, TrialStatus
from ..eta.study_eta import eta_text, is_uncertain, study_percent
from .styled_text import (
    BOLD,
    DIM,
    GREEN,
    RED,
    YELLOW,
    Line,
    Span,
    TextStyle,
    counted,
    line_width,
    params_text,
    values_text,
    width_of,
)
from .worker_table import WorkerTable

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
