"""The stream that a display writes to: what it can show, and the region that is redrawn.

No mode of the terminal is ever changed, not even the cursor's, so none needs restoring after a
``kill -9``.
"""

from __future__ import annotations

import errno
import os
import select
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Self, TextIO

from rich.cells import cell_len
from rich.style import Style

from ...observers.formatting import BARS, escape_controls
from .tables import Line, cut

MAX_BYTES = 2**20
_HURRIED_SECONDS = 0.5
_IN_ASCII = str.maketrans(f"━─…│{BARS}", "#-~|_..--=*#")
_GAP = "[...]"
_ERASE_TO_LINE_END = "\x1b[K"
_ERASE_BELOW = "\x1b[J"
# Erasing from the very first cell makes tmux copy the screen into its history.
_ERASE_FROM_HERE = f"\x1b[2K {_ERASE_BELOW}\r"


class Terminal:
    """A terminal, a pipe or a file. Writing never raises."""

    def __init__(self, stream: TextIO | NonBlockingWriter) -> None:
        self._stream = stream
        self._region: Sequence[Line] = []
        self._gap: list[str] = []  # Stands for lines that the stream would not take.
        self.is_terminal = False
        with suppress(OSError, ValueError):
            self.is_terminal = stream.isatty()
        self.can_redraw = self.is_terminal and os.environ.get("TERM") not in ("dumb", "unknown")
        self._encoding = getattr(stream, "encoding", None) or "utf-8"
        self._glyphs = {} if self._encoding.lower().startswith("utf") else _IN_ASCII

    def safe(self, text: str) -> str:
        """Somebody else's text, as it will be shown."""
        if (text := escape_controls(text)).isascii():
            return text
        text = text.translate(self._glyphs)
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def fit(self, line: Line, width: int) -> Line:
        """The line made safe, cut to the width, and without its trailing blanks."""
        fitted = []
        for text, style in line:
            if width > 0:
                fitted.append((self.safe(cut(self.safe(text), width)), style))
                width -= cell_len(fitted[-1][0])
        while fitted and not fitted[-1][0].strip():
            fitted.pop()
        return [*fitted[:-1], *((text.rstrip(), style) for text, style in fitted[-1:])]

    def paint(self, line: Line) -> str:
        """With colour codes, where the stream takes them."""
        if not self.can_redraw or os.environ.get("NO_COLOR"):
            return "".join(text for text, _ in line)
        return "".join(Style.parse(style).render(text) for text, style in line)

    def size(self) -> tuple[int, int]:
        """The columns and rows to draw in. The last of each stays free, so that nothing wraps."""
        columns = rows = 0
        with suppress(OSError, ValueError):
            columns, rows = os.get_terminal_size(self._stream.fileno())
        return max((columns or 80) - 1, 1), max((rows or 24) - 1, 1)

    def write_lines(self, lines: Sequence[str]) -> None:
        """They must be safe, or painted."""
        if lines:
            written = self._write("".join(f"{line}\n" for line in (*self._gap, *lines)))
            self._gap = [] if written else [_GAP]

    def redraw(self, region: Sequence[Line], *, above: Sequence[str] = ()) -> None:
        """Replace the region, in one write; the lines ``above`` it stay for good."""
        if region == self._region and not above:
            return
        # A terminal that was made narrower has folded the old lines.
        widths = (sum(cell_len(text) for text, _ in line) for line in self._region)
        columns = self.size()[0] + 1
        rows = sum(max(1, -(-width // columns)) for width in widths)
        parts = [f"\r\x1b[{rows}A"] if rows else []
        if above := [*self._gap, *above]:
            parts += [_ERASE_FROM_HERE, *(f"{line}\n" for line in above)]
        parts += [f"{self.paint(line)}{_ERASE_TO_LINE_END}\n" for line in region]
        if self._write("".join(parts) + _ERASE_BELOW):
            self._region, self._gap = region, []
        elif above:
            self._gap = [_GAP]

    def _write(self, text: str) -> bool:
        try:
            self._stream.write(text)
            self._stream.flush()
            return True
        except ValueError:
            pass  # The stream was closed.
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):
                # Python flushes its streams at its exit, and would turn a failure into status 120.
                with suppress(OSError, ValueError), Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
        return False


class Notebook(Terminal):
    """The region is one output of the cell, which is updated in place. Printed lines follow it."""

    def __init__(self, stream: TextIO | NonBlockingWriter) -> None:
        super().__init__(stream)
        self.can_redraw, display = True, import_module("IPython.display").display
        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def size(self) -> tuple[int, int]:
        return 100, 40

    def redraw(self, region: Sequence[Line], *, above: Sequence[str] = ()) -> None:
        self.write_lines(above)
        if region != self._region:
            self._output.update({"text/plain": "\n".join(map(self.paint, region))}, raw=True)
        self._region = region


class NonBlockingWriter:
    """Writes to ``stream`` on a thread. Leaving it waits for that, but briefly once ``hurried``.

    Ctrl-S, a pager or a stalled SSH connection stops a terminal for as long as it likes. The
    supervisor has workers to serve and signals to obey in the meantime.
    """

    def __init__(self, stream: TextIO, *, hurried: Callable[[], bool]) -> None:
        self.encoding, self._descriptor, self._hurried = stream.encoding, stream.fileno(), hurried
        self._backlog = bytearray()
        self._error: OSError | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, name="trialyard-writer", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        began = time.monotonic()
        with self._changed:
            while not self._changed.wait_for(lambda: not self._backlog, 0.1):
                if self._hurried() and time.monotonic() - began > _HURRIED_SECONDS:
                    return

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> None:
        """Takes all of the text or none. Raises the error that an earlier write has met."""
        with self._changed:
            error, self._error = self._error, None
            if error is not None:
                raise error
            if len(self._backlog) > MAX_BYTES:
                raise BlockingIOError(errno.EAGAIN, "Nobody is reading")
            self._backlog += text.encode(self.encoding, "backslashreplace")

    def flush(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _drain(self) -> None:
        # Not through the stream: Python aborts at its exit if a thread holds a stream's lock.
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                data = bytes(self._backlog)
            try:
                done = os.write(self._descriptor, data)
            except BlockingIOError:
                select.select([], [self._descriptor], [])
                continue
            except OSError as error:
                self._error, done = error, len(data)
            with self._changed:
                del self._backlog[:done]
                self._changed.notify_all()
