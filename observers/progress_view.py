"""A trial's progress, drawn by the process that trains it."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, Literal, TextIO

from .base import Observer, Progress
from .formatting import escape_controls, progress_line, shown_steps, sparkline

_LIVE_SECONDS = 0.25
_LOG_SECONDS = 10.0

# Trials in threads share one screen: the first draws on it, and the others print lines.
_screen = threading.Lock()


class ProgressView(Observer):
    """Shows ``Trial 21 Epoch [  3/ 30] Step [ 12/100] ETA 1m30s`` on stderr.

    A terminal or a notebook gets a live display, 4 times a second; a pipe gets a whole line every
    10 seconds. ``every_n_steps`` or ``every_n_secs`` sets another interval. ``metrics`` adds those
    of the last ``"epoch"`` or ``"batch"``. Under ``trialyard run`` the supervisor draws instead,
    and only ``metrics`` applies.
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
        self._shown: Mapping[str, float] = {}
        self._surface: _Lines | None = None
        self._drawn_at = -math.inf

    def on_start(self, progress: Progress) -> None:
        self._close()
        self._surface = _open_surface(self._file or sys.stderr)
        self._shown, self._drawn_at = {}, -math.inf
        if self.every_n_steps is None and self._chosen_seconds is None:
            self.every_n_secs = self._surface.interval_seconds

    def on_epoch_start(self, progress: Progress) -> None:
        if self._surface is not None and self._surface.is_live and self._is_due():
            self._draw(progress)

    def on_step(self, progress: Progress) -> None:
        if self.metrics == "batch":
            self._shown = dict(progress.metrics)
        self._draw(progress)

    def on_epoch(self, progress: Progress) -> None:
        if self.metrics == "epoch":
            self._shown = progress.metrics
        if self._is_due():
            self._draw(progress)

    def on_end(self, progress: Progress) -> None:
        self._close()
        parts = [self._line(progress, eta=False), progress.outcome or "interrupted"]
        if progress.outcome is None and progress.phase != "train":
            parts[1] = escape_controls(progress.phase)
        if progress.best is not None:
            parts.append(
                f"(best {escape_controls(progress.monitor or 'value')} {progress.best:.6g})"
            )
        print(*filter(None, parts), file=self._file or sys.stderr, flush=True)

    def _is_due(self) -> bool:
        return time.monotonic() - self._drawn_at >= (self.every_n_secs or 0.0)

    def _draw(self, progress: Progress) -> None:
        self._drawn_at = time.monotonic()
        surface = self._surface or _Lines(self._file or sys.stderr)
        try:
            surface.show(self._line(progress), progress)
        except Exception:
            self._close()  # This observer is about to be switched off, and hears no on_end.
            raise

    def _line(self, progress: Progress, *, eta: bool = True) -> str:
        return progress_line(
            worker=progress.worker,
            trial=progress.trial,
            epoch=progress.epoch,
            epochs=progress.epochs,
            **shown_steps(progress),
            eta_seconds=progress.eta_seconds if eta else None,
            metrics=self._shown,
        )

    def _close(self) -> None:
        surface, self._surface = self._surface, None
        if surface is not None and surface.is_live:
            try:
                surface.erase()
            finally:
                _screen.release()


class _Lines:
    is_live = False
    interval_seconds = _LOG_SECONDS

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def show(self, line: str, progress: Progress) -> None:
        print(line, file=self._file, flush=True)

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

    def erase(self) -> None:
        self._live.stop()


def _open_surface(file: TextIO) -> _Lines:
    surface: _Lines | None = None
    if type(file).__module__.startswith("ipykernel"):
        surface = _Cell(file)
    elif file.isatty():
        from rich.console import Console

        console = Console(file=file)
        surface = None if console.is_dumb_terminal else _LiveTerminal(console)
    return surface if surface is not None and _screen.acquire(blocking=False) else _Lines(file)


def _standing(progress: Progress, *, unicode: bool) -> str:
    parts = [sparkline(progress.curve[-16:])] if unicode else []
    if progress.best is not None:
        parts.append(f"best {progress.best:.6g}")
    if progress.patience is not None and progress.epochs_no_improve is not None:
        parts.append(f"patience {progress.epochs_no_improve}/{progress.patience}")
    if progress.samples_per_second is not None:
        parts.append(f"{progress.samples_per_second:,.0f} samples/s")
    return "  ".join(filter(None, parts))
