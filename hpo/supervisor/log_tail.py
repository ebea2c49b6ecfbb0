"""Following what a worker prints, to show its whole lines above the display."""

from __future__ import annotations

import os
import re
from typing import IO

# Of a flood, the screen gets the end. The trial's log has it all.
MAX_BYTES = 8192
_TQDM = re.compile(rb".*?\[[\d:]+[<,][^\]]*\] *")


class LogTail:
    def __init__(self, file: IO[bytes], offset: int = 0) -> None:
        self.file = file
        self._offset = offset
        self._size = offset
        self._unfinished = b""

    def measure(self) -> None:
        """Call this before reading the worker's messages: one may say where its output ends."""
        self._size = os.fstat(self.file.fileno()).st_size

    def lines(self, *, end: int | None = None) -> list[str]:
        """The new whole lines; with ``end``, all that is left before that offset."""
        size = self._size if end is None else end
        start = max(self._offset, size - MAX_BYTES)
        data = os.pread(self.file.fileno(), size - start, start) if size > start else b""
        skipped = start > self._offset
        self._offset = max(self._offset, size)
        *whole, self._unfinished = ((b"" if skipped else self._unfinished) + data).split(b"\n")
        if end is not None:
            whole.append(self._unfinished)
        self._unfinished = self._unfinished[-MAX_BYTES:] if end is None else b""
        if skipped:
            whole[:1] = [b"[...]"]
        lines = (_without_bar(line.removesuffix(b"\r")) for line in whole)
        return [line.decode(errors="replace") for line in lines if line]

    def rest(self) -> list[str]:
        self.measure()
        return self.lines(end=self._size)

    def close(self) -> None:
        self.file.close()


def _without_bar(line: bytes) -> bytes:
    """A line that was drawn over is a progress bar, but a print may have landed behind it."""
    _, redrawn, last = line.rpartition(b"\r")
    bar = _TQDM.match(last) if redrawn else None
    return last[bar.end() :].replace(b"\x1b[A", b"") if bar else last
