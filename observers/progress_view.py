"""A trial's progress, drawn by the process that trains it."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TextIO

from .base import Observer, Progress
from .formatting import escape_controls, is_notebook, progress_line, shown_steps, sparkline

_LIVE_SECONDS = 0.25
_LOG_SECONDS = 10.0

# Trials in threads share one screen: the first draws on it, and the others print lines above.
_on_screen: list[_Lines] = []
_writing = threading.RLock()


class ProgressView(Observer):
    """Shows ``Trial 21 Epoch [  3/ 30] Step [ 12/100] ETA 1m30s`` on stderr.

    A terminal or a notebook gets a live display, 4 times a second; a pipe gets a whole line every
    10 seconds. ``every_n_steps`` or ``every_n_secs`` sets another interval. ``metrics`` adds those
    of the last ``"epoch"`` or ``"batch"``. Under ``trialyard run`` the supervisor draws instead,
    and only ``metrics`` applies. The ETA is the time to the last epoch: it foresees neither a
    plateau nor pruning, and until the first validation it does not allow for those.
    """

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        metrics: Literal["epoch", "batch"] | None = None,
        file: TextIO | None = None,
    ) -> None:
        if metrics not in ("epoch", "batch", None):
            raise ValueError(f"metrics must be 'epoch', 'batch' or None, not {metrics!r}.")
        self.metrics = metrics
        self.every_n_steps = every_n_steps
        self.every_n_secs = self._chosen_seconds = every_n_secs
        self._file = file
        self._by_trial: dict[int | None, _Drawing] = {}  # Trials in threads may share one view.

    def on_start(self, progress: Progress) -> None:
        self._close(progress)
        surface = _open_surface(self._file or sys.stderr)
        self._by_trial[progress.trial] = _Drawing(surface)
        if self.every_n_steps is None and self._chosen_seconds is None:
            self.every_n_secs = surface.interval_seconds

    def on_epoch_start(self, progress: Progress) -> None:
        if self._drawing(progress).surface.is_live and self._is_due(progress):
            self._draw(progress)

    def on_step(self, progress: Progress) -> None:
        if self.metrics == "batch":
            self._drawing(progress).metrics = dict(progress.metrics)
        self._draw(progress)

    def on_epoch(self, progress: Progress) -> None:
        drawing = self._drawing(progress)
        if self.metrics == "epoch":
            drawing.metrics = progress.metrics
        # The epoch's last step may have printed this very line.
        is_new = drawing.surface.is_live or drawing.line != self._line(progress, eta=False)
        if is_new and self._is_due(progress):
            self._draw(progress)

    def on_end(self, progress: Progress) -> None:
        parts = [self._line(progress, eta=False), progress.outcome or "interrupted"]
        self._close(progress)
        if progress.outcome is None and progress.phase != "train":
            parts[1] = escape_controls(progress.phase)
        if progress.best is not None:
            parts.append(
                f"(best {escape_controls(progress.monitor or 'value')} {progress.best:.6g})"
            )
        _Lines(self._file or sys.stderr).show(" ".join(filter(None, parts)), progress)

    def _drawing(self, progress: Progress) -> _Drawing:
        if progress.trial not in self._by_trial:
            self._by_trial[progress.trial] = _Drawing(_Lines(self._file or sys.stderr))
        return self._by_trial[progress.trial]

    def _is_due(self, progress: Progress) -> bool:
        return time.monotonic() - self._drawing(progress).drawn_at >= (self.every_n_secs or 0.0)

    def _draw(self, progress: Progress) -> None:
        drawing = self._drawing(progress)
        drawing.drawn_at, drawing.line = time.monotonic(), self._line(progress, eta=False)
        try:
            with _writing:
                drawing.surface.show(self._line(progress), progress)
        except Exception:
            self._close(progress)  # This observer is about to be switched off, and hears no on_end.
            raise

    def _line(self, progress: Progress, *, eta: bool = True) -> str:
        return progress_line(
            worker=progress.worker,
            trial=progress.trial,
            epoch=progress.epoch,
            epochs=progress.epochs,
            **shown_steps(progress),
            eta_seconds=progress.eta_seconds if eta else None,
            metrics=self._drawing(progress).metrics,
        )

    def _close(self, progress: Progress) -> None:
        drawing = self._by_trial.pop(progress.trial, None)
        if drawing is not None and drawing.surface.is_live:
            with _writing:
                _on_screen.clear()
                drawing.surface.erase()


@dataclass
class _Drawing:
    surface: _Lines
    metrics: Mapping[str, float] = field(default_factory=dict)
    drawn_at: float = -math.inf
    line: str = ""
    """The last one, without its ETA."""


class _Lines:
    is_live = False
    interval_seconds = _LOG_SECONDS

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def show(self, line: str, progress: Progress) -> None:
        with _writing:
            is_shared = _on_screen and (is_notebook(self._file) or self._file.isatty())
            (_on_screen[0] if is_shared else self).print_line(line)

    def print_line(self, line: str) -> None:
        self._file.write(f"{line}\n")  # In one piece, which `print` does not do.
        self._file.flush()

    def erase(self) -> None:
        pass


class _Cell(_Lines):
    """A notebook's output, which knows the carriage return and no cursor movement."""

    is_live = True
    interval_seconds = _LIVE_SECONDS
    _width = 0

    def show(self, line: str, progress: Progress) -> None:
        line = f"{line}  {_standing(progress, unicode=True)}"
        print("\r" + line.ljust(self._width), end="", file=self._file, flush=True)
        self._width = len(line)

    def print_line(self, line: str) -> None:
        super().print_line("\r" + line.ljust(self._width))

    def erase(self) -> None:
        print("\r" + " " * self._width, end="\r", file=self._file, flush=True)


class _LiveTerminal(_Lines):
    is_live = True
    interval_seconds = _LIVE_SECONDS

    def __init__(self, console: Any) -> None:
        from rich.live import Live

        self._unicode = console.encoding.startswith("utf")
        # Prints go above the display; but results in a pipe must stay in that pipe.
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
        )

    def show(self, line: str, progress: Progress) -> None:
        from rich.text import Text

        text = Text(line, no_wrap=True, overflow="crop")
        if standing := _standing(progress, unicode=self._unicode):
            text.append(f"\n{standing}", style="dim")
        self._live.start()
        self._live.update(text, refresh=True)

    def print_line(self, line: str) -> None:
        self._live.console.print(line, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def erase(self) -> None:
        self._live.stop()


def _open_surface(file: TextIO) -> _Lines:
    surface: _Lines | None = None
    if is_notebook(file):
        surface = _Cell(file)
    elif file.isatty():
        from rich.console import Console

        console = Console(file=file)
        surface = None if console.is_dumb_terminal else _LiveTerminal(console)
    with _writing:
        if surface is None or _on_screen:
            return _Lines(file)
        _on_screen.append(surface)
    return surface


def _standing(progress: Progress, *, unicode: bool) -> str:
    parts = [sparkline(progress.curve[-16:])] if unicode else []
    if progress.best is not None:
        parts.append(f"best {progress.best:.6g}")
    if progress.patience is not None and progress.epochs_no_improve is not None:
        parts.append(f"patience {progress.epochs_no_improve}/{progress.patience}")
    if progress.samples_per_second is not None:
        parts.append(f"{progress.samples_per_second:,.0f} samples/s")
    return "  ".join(filter(None, parts))
