"""The one display of a run: a live table on a terminal or in a notebook, and else whole lines."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from typing import Self, TextIO

from ...observers.formatting import counted, duration, is_notebook, progress_line, values_text
from ...storage.snapshots import Overview, TrialStatus
from ..analysis.eta import eta_text, study_percent
from .live_table import StudyTable
from .terminal import NonBlockingWriter, Notebook, Terminal

ACTIVITY = ("trial", "fold", "folds", "epoch", "epochs", "step", "steps", "eta_seconds")
"""What a log's line and ``status --json`` tell of a worker."""

_REDRAW_SECONDS = 0.5
_UNLIMITED = 10**6
# A log gets lines often at first, to show that all is well, and seldom once it has run for long.
_SHORTEST_PAUSE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 60.0
_PAUSE_SHARE_OF_AGE = 0.05
# The colours and cursor movements with which progress bars and loggers dress their lines.
_DRESSING = re.compile(r"\x1b\[[0-9;?]*[A-HJKhlm]")

_Clock = Callable[[], float]


def open_display(
    stream: TextIO | NonBlockingWriter, *, progress: bool = True, clock: _Clock = time.monotonic
) -> Display:
    """The display that suits the stream. Without ``progress`` it prints only our own notes."""
    terminal = Notebook(stream) if progress and is_notebook(stream) else Terminal(stream)
    kind = Display if not progress else _LiveView if terminal.can_redraw else _LogView
    return kind(terminal, clock)


def print_status(overview: Overview, stream: TextIO) -> None:
    """Print the live view once, with a row for every worker."""
    terminal = Terminal(stream)
    width = terminal.size()[0] if terminal.is_terminal else _UNLIMITED
    lines = StudyTable().lines(overview, width=width, height=_UNLIMITED)
    terminal.write_lines([terminal.paint(terminal.fit(line, width)) for line in lines])


class Display:
    """Shows our own notes. Its subclasses show progress and the workers' output too."""

    def __init__(self, terminal: Terminal, clock: _Clock) -> None:
        self._terminal, self._clock = terminal, clock
        self._outage: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def update(self, overview: Overview, *, outage: str | None = None) -> None:
        """Show the study as it is now. ``outage`` is why the database can't be reached."""
        if outage is not None and self._outage is None:
            self.say(f"The database is unreachable; training goes on. {outage}")
        elif outage is None and self._outage is not None:
            self.say("The database is back.")
        self._outage = outage

    def say(self, text: str) -> None:
        """Print a note of our own, at once."""
        self._print(text.rstrip("\n").expandtabs().split("\n"))

    def output(self, worker_id: int, line: str) -> None:
        """Print a line of a user's code. Of a progress bar's many states, the last is kept."""
        if states := list(filter(str.strip, _DRESSING.sub("", line).rstrip("\n").split("\r"))):
            self._echo(f"{progress_line(worker=worker_id)} {states[-1].expandtabs().rstrip()}")

    def _print(self, lines: list[str]) -> None:
        self._terminal.write_lines(list(map(self._terminal.safe, lines)))

    def _echo(self, line: str) -> None:
        """Without progress, the line is only in its trial's log."""


class _LiveView(Display):
    """A table at the terminal's end, with all that is printed above it."""

    def __init__(self, terminal: Terminal, clock: _Clock) -> None:
        super().__init__(terminal, clock)
        self._table = StudyTable()
        self._overview: Overview | None = None
        self._updated_at = self._printed_at = -math.inf
        self._waiting: list[str] = []
        self._drawn: object = None

    def __exit__(self, *exception: object) -> None:
        self._print([])
        if self._overview:
            self._terminal.write_lines([""])
        self._overview = None  # The table now belongs to the terminal's history.

    def update(self, overview: Overview, *, outage: str | None = None) -> None:
        super().update(overview, outage=outage)
        self._overview = overview
        if self._clock() - self._updated_at >= _REDRAW_SECONDS:
            self._updated_at = self._clock()
            self._print([])

    def _echo(self, line: str) -> None:
        self._waiting.append(line)
        # Printing moves the table, so a flood of lines goes out in batches.
        if not self._overview or self._clock() - self._printed_at >= _REDRAW_SECONDS:
            self._print([])

    def _print(self, lines: list[str]) -> None:
        lines, self._waiting = [*self._waiting, *lines], []
        if lines:
            self._printed_at = self._clock()
        (width, height), study, outage = self._terminal.size(), self._overview, self._outage
        if study is None:
            super()._print(lines)
        elif lines or self._drawn != (study, outage, width, height):
            self._drawn = study, outage, width, height
            table = self._table.lines(study, width=width, height=height, outage=outage)
            region = [self._terminal.fit(line, width) for line in table]
            self._terminal.redraw(region, above=list(map(self._terminal.safe, lines)))


class _LogView(Display):
    """For a pipe or a file: a line for each trial that ends, and for each worker now and then."""

    def __init__(self, terminal: Terminal, clock: _Clock) -> None:
        super().__init__(terminal, clock)
        self._began: float | None = None
        self._announced: set[int] = set()
        self._ended_count = 0
        self._paused: set[tuple[int, int | None]] = set()
        self._last_of_worker: dict[int, tuple[float, str]] = {}

    def update(self, overview: Overview, *, outage: str | None = None) -> None:
        super().update(overview, outage=outage)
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

        pause = max((now - self._began) * _PAUSE_SHARE_OF_AGE, _SHORTEST_PAUSE_SECONDS)
        for worker in overview.workers:
            printed_at, printed = self._last_of_worker.get(worker.id, (-math.inf, ""))
            is_due = now - printed_at >= min(pause, _LONGEST_PAUSE_SECONDS)
            if is_due and worker.activity and worker.activity.trial not in self._announced:
                shown = {name: getattr(worker.activity, name) for name in (*ACTIVITY, "metrics")}
                line = progress_line(worker=worker.id, percent=study_percent(overview), **shown)
                if line != printed:
                    self._last_of_worker[worker.id] = (now, line)
                    lines.append(line)
        self._print(lines)

    def _echo(self, line: str) -> None:
        self._print([line])


def _ending(trial: TrialStatus, overview: Overview) -> str:
    line = progress_line(
        worker=trial.worker,
        percent=study_percent(overview),
        trial=trial.number,
        fold=trial.folds_planned and (trial.folds_trained or 1),  # It may end within the first.
        folds=trial.folds_planned,
        epoch=trial.epochs_trained,
        epochs=trial.epochs_planned,
    )
    line += f" {trial.outcome}"
    if trial.values and not (trial.folds_planned and trial.reason):  # That has the folds' mean.
        line += f" with {values_text(trial.values, 5)}"
    line += "" if trial.seconds is None else f" after {duration(trial.seconds)}"
    line += f": {trial.reason}" if trial.reason else ""
    best = overview.best[:1] if len(overview.directions) == 1 else ()
    study = [f"best {values_text(each.values, 5)} (#{each.number})" for each in best]
    study += [f"study ETA {eta}"] if (eta := eta_text(overview)) else []
    return f"{line} | {', '.join(study)}" if study else line
