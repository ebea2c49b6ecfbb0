"""The one display of a run: a live table on a terminal or in a notebook, and else whole lines."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Self, TextIO

from ...observers.formatting import counted, duration, is_notebook, progress_line, values_text
from ...storage.snapshots import Overview, TrialStatus
from ..analysis.eta import eta_text, study_percent
from .live_table import StudyTable
from .terminal import Line, NonBlockingWriter, Terminal

ACTIVITY = ("trial", "fold", "folds", "epoch", "epochs", "step", "steps", "eta_seconds")
"""What a log's line and ``status --json`` tell of a worker."""

_REDRAW_SECONDS = 0.5
_UNLIMITED = 10**6
_NOTEBOOK_SIZE = (100, 40)
# A log gets lines often at first, to show that all is well, and seldom once it has run for long.
_SHORTEST_PAUSE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 60.0
_PAUSE_SHARE_OF_AGE = 0.05
# The colours and cursor movements with which progress bars and loggers dress their lines.
_DRESSING = re.compile(r"\x1b\[[0-9;?]*[A-HJKhlm]")


def open_display(
    stream: TextIO | NonBlockingWriter,
    *,
    progress: bool = True,
    clock: Callable[[], float] = time.monotonic,
) -> Display:
    """The display that suits the stream. Without ``progress`` it prints only our own notes."""
    terminal = Terminal(stream)
    kind = _NotebookView if is_notebook(stream) else _LiveView if terminal.can_redraw else _LogView
    return (kind if progress else _QuietView)(terminal, clock)


def print_status(overview: Overview, stream: TextIO) -> None:
    """Print the live view once, with a row for every worker."""
    terminal = Terminal(stream)
    width = terminal.size()[0] if terminal.is_terminal else _UNLIMITED
    lines = StudyTable().lines(overview, width=width, height=_UNLIMITED)
    terminal.write_lines([terminal.paint(terminal.fit(line, width)) for line in lines])


class Display:
    """Shows notes and the workers' output. Its subclasses show progress too."""

    def __init__(self, terminal: Terminal, clock: Callable[[], float]) -> None:
        self._terminal = terminal
        self._clock = clock
        self._lock = threading.RLock()
        self._outage: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._finish()

    def update(self, overview: Overview, *, outage: str | None = None) -> None:
        """Show the study as it is now. ``outage`` is why the database can't be reached."""
        with self._lock:
            if outage is not None and self._outage is None:
                self.say(f"The database is unreachable; training goes on. {outage}")
            elif outage is None and self._outage is not None:
                self.say("The database is back.")
            self._outage = outage
            self._show(overview)

    def say(self, text: str) -> None:
        """Print a note of our own, at once."""
        lines = text.rstrip("\n").expandtabs().split("\n")
        with self._lock:
            self._print(list(map(self._terminal.safe, lines)), urgent=True)

    def output(self, worker_id: int, line: str) -> None:
        """Print a line of a user's code. Of a progress bar's many states, the last is kept."""
        states = list(filter(str.strip, _DRESSING.sub("", line).rstrip("\n").split("\r")))
        if states:
            text = self._terminal.safe(states[-1].expandtabs().rstrip())
            with self._lock:
                self._print([f"{progress_line(worker=worker_id)} {text}"], urgent=False)

    def _print(self, lines: list[str], *, urgent: bool) -> None:
        self._terminal.write_lines(lines)

    def _show(self, overview: Overview) -> None:
        pass

    def _finish(self) -> None:
        pass


class _QuietView(Display):
    def output(self, worker_id: int, line: str) -> None:
        """The line is in its trial's log."""


class _LiveView(Display):
    """A table at the terminal's end, with all that is printed above it."""

    def __init__(self, terminal: Terminal, clock: Callable[[], float]) -> None:
        super().__init__(terminal, clock)
        self._table = StudyTable()
        self._overview: Overview | None = None
        self._region: list[Line] = []
        self._region_source: object = None
        self._laid_out_at = self._printed_at = -_REDRAW_SECONDS + clock()
        self._waiting: list[str] = []

    def _print(self, lines: list[str], *, urgent: bool) -> None:
        self._waiting += lines
        # Printing moves the table, so a flood of lines goes out in batches.
        if urgent or not self._region or self._clock() - self._printed_at >= _REDRAW_SECONDS:
            self._draw()

    def _show(self, overview: Overview) -> None:
        self._overview = overview
        if self._clock() - self._laid_out_at >= _REDRAW_SECONDS:
            self._laid_out_at = self._clock()
            self._draw()

    def _finish(self) -> None:
        self._draw()
        if self._region:
            self._terminal.write_lines([""])
        # The table now belongs to the terminal's history, and later notes go below it.
        self._overview, self._region = None, []

    def _draw(self) -> None:
        region = self._lay_out(*self._terminal.size())
        if not region:
            self._terminal.write_lines(self._waiting)
        elif self._waiting or region != self._region:
            self._terminal.redraw(region, above=self._waiting)
        if self._waiting:
            self._printed_at = self._clock()
        self._region, self._waiting = region, []

    def _lay_out(self, width: int, height: int) -> list[Line]:
        source = (self._overview, self._outage, width, height)
        if self._overview is None or source == self._region_source:
            return self._region
        self._region_source = source
        lines = self._table.lines(self._overview, width=width, height=height, outage=self._outage)
        return [self._terminal.fit(line, width) for line in lines]


class _NotebookView(_LiveView):
    """The table is one output of the cell, which is updated in place. Printed lines follow it."""

    def __enter__(self) -> Self:
        display = import_module("IPython.display").display
        self._output = display({"text/plain": ""}, raw=True, display_id=True)
        return self

    def _draw(self) -> None:
        self._terminal.write_lines(self._waiting)
        if (region := self._lay_out(*_NOTEBOOK_SIZE)) != self._region:
            text = "\n".join(map(self._terminal.paint, region))
            self._output.update({"text/plain": text}, raw=True)
        self._region, self._waiting, self._printed_at = region, [], self._clock()


class _LogView(Display):
    """For a pipe or a file: a line for each trial that ends, and for each worker now and then."""

    def __init__(self, terminal: Terminal, clock: Callable[[], float]) -> None:
        super().__init__(terminal, clock)
        self._began: float | None = None
        self._announced: set[int] = set()
        self._ended_count = 0
        self._paused: set[tuple[int, int | None]] = set()
        self._last_of_worker: dict[int, tuple[float, str]] = {}

    def _show(self, overview: Overview) -> None:
        now, ended_count = self._clock(), overview.counts.done + overview.counts.failed
        paused = [t for t in overview.paused if (t.number, t.epochs_trained) not in self._paused]
        self._paused.update((trial.number, trial.epochs_trained) for trial in paused)
        ended = [trial for trial in overview.recent if trial.number not in self._announced]
        self._announced.update(trial.number for trial in ended)
        missed, self._ended_count = ended_count - self._ended_count - len(ended), ended_count
        if self._began is None:  # What happened before this run is no news.
            self._began, paused, ended = now, [], []

        lines = [_ending(trial, overview) for trial in [*paused, *ended]]
        if missed > 0 and ended and len(ended) == len(overview.recent):
            lines.insert(0, f"{counted(missed, 'more trial')} ended; `trialyard export` lists all.")
        lines += self._running(overview, now, age=now - self._began)
        self._terminal.write_lines(list(map(self._terminal.safe, lines)))

    def _running(self, overview: Overview, now: float, age: float) -> list[str]:
        pause = min(max(age * _PAUSE_SHARE_OF_AGE, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        lines = []
        for worker in overview.workers:
            activity = worker.activity
            if activity is None or activity.trial in self._announced:
                continue
            printed_at, printed = self._last_of_worker.get(worker.id, (now - pause, ""))
            if printed and now - printed_at < pause:
                continue
            shown = {name: getattr(activity, name) for name in (*ACTIVITY, "metrics")}
            line = progress_line(worker=worker.id, percent=study_percent(overview), **shown)
            if line != printed:
                self._last_of_worker[worker.id] = (now, line)
                lines.append(line)
        return lines


def _ending(trial: TrialStatus, overview: Overview) -> str:
    line = progress_line(
        worker=trial.worker,
        percent=study_percent(overview),
        trial=trial.number,
        fold=trial.folds_trained,
        folds=trial.folds_planned,
        epoch=trial.epochs_trained,
        epochs=trial.epochs_planned,
    )
    line += f" {trial.outcome}"
    if trial.values and not (trial.folds_planned and trial.reason):  # That has the folds' mean.
        line += f" with {values_text(trial.values, 5)}"
    if trial.seconds is not None:
        line += f" after {duration(trial.seconds)}"
    if trial.reason:
        line += f": {trial.reason}"
    study = []
    if len(overview.directions) == 1 and overview.best:
        study.append(f"best {values_text(overview.best[0].values, 5)} (#{overview.best[0].number})")
    if eta := eta_text(overview):
        study.append(f"study ETA {eta}")
    return f"{line} | {', '.join(study)}" if study else line
