"""A trial's progress, drawn by the process that trains it."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Mapping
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
        self._by_trial: dict[int | None, _Lines] = {}  # Trials in threads may share one view.

    def on_start(self, progress: Progress) -> None:
        self._close(progress)
        output = self._by_trial[progress.trial] = _open_output(self._file or sys.stderr)
        if self.every_n_steps is None and self._chosen_seconds is None:
            self.every_n_secs = _LIVE_SECONDS if output.is_live else _LOG_SECONDS

    def on_epoch_start(self, progress: Progress) -> None:
        if self._output(progress).is_live:
            self._draw(progress, unless_within=self.every_n_secs)

    def on_step(self, progress: Progress) -> None:
        if self.metrics == "batch":
            self._output(progress).metrics = dict(progress.metrics)
        self._draw(progress)

    def on_epoch(self, progress: Progress) -> None:
        output = self._output(progress)
        if self.metrics == "epoch":
            output.metrics = progress.metrics
        # The epoch's last step may have printed this very line.
        if output.is_live or output.last_line != output.line(progress, eta=False):
            self._draw(progress, unless_within=self.every_n_secs)

    def on_end(self, progress: Progress) -> None:
        ending = progress.outcome or (
            "interrupted" if progress.phase == "train" else progress.phase
        )
        if progress.best is not None:
            ending += f" (best {progress.monitor or 'value'} {progress.best:.6g})"
        line = f"{self._output(progress).line(progress, eta=False)} {escape_controls(ending)}"
        self._close(progress)
        with _writing:
            _Lines(self._file or sys.stderr).show(line.strip(), progress)

    def _output(self, progress: Progress) -> _Lines:
        return self._by_trial.setdefault(progress.trial, _Lines(self._file or sys.stderr))

    def _draw(self, progress: Progress, unless_within: float | None = None) -> None:
        output, now = self._output(progress), time.monotonic()
        if now - output.drawn_at < (unless_within or 0.0):
            return
        output.drawn_at, output.last_line = now, output.line(progress, eta=False)
        try:
            with _writing:
                output.show(output.line(progress), progress)
        except Exception:
            self._close(progress)  # This observer is about to be switched off, and hears no on_end.
            raise

    def _close(self, progress: Progress) -> None:
        with _writing:
            if self._by_trial.pop(progress.trial, None) in _on_screen:
                _on_screen.pop().erase()


class _Lines:
    """One trial's output. This class prints whole lines, as a pipe or a log needs."""

    is_live = False

    def __init__(self, file: TextIO) -> None:
        self._file, self.drawn_at = file, -math.inf
        self.metrics: Mapping[str, float] = {}
        self.last_line = ""
        """Without its ETA."""

    def line(self, progress: Progress, *, eta: bool = True) -> str:
        shown = {name: getattr(progress, name) for name in ("worker", "trial", "epoch", "epochs")}
        shown |= shown_steps(progress) | {"eta_seconds": progress.eta_seconds if eta else None}
        return progress_line(**shown, metrics=self.metrics)

    def show(self, line: str, progress: Progress) -> None:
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

    def __init__(self, console: Any) -> None:
        from rich.live import Live

        super().__init__(console.file)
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


def _open_output(file: TextIO) -> _Lines:
    with _writing:
        if _on_screen or not (is_notebook(file) or file.isatty()):
            return _Lines(file)
        from rich.console import Console

        if not is_notebook(file) and (console := Console(file=file)).is_dumb_terminal:
            return _Lines(file)
        _on_screen.append(_Cell(file) if is_notebook(file) else _LiveTerminal(console))
        return _on_screen[0]


def _standing(progress: Progress, *, unicode: bool) -> str:
    parts = [sparkline(progress.curve[-16:])] if unicode else []
    if progress.best is not None:
        parts.append(f"best {progress.best:.6g}")
    if progress.patience is not None and progress.epochs_no_improve is not None:
        parts.append(f"patience {progress.epochs_no_improve}/{progress.patience}")
    if progress.samples_per_second is not None:
        parts.append(f"{progress.samples_per_second:,.0f} samples/s")
    return "  ".join(filter(None, parts))
