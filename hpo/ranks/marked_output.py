"""Marking each line of output with the rank that wrote it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_LONGEST_LINE = 1 << 16


class MarkedLines:
    """Writes whole lines to descriptor 2, which is the trial's log, so that ranks never mix."""

    def __init__(self, rank: int) -> None:
        self._mark, self._unfinished = f"[rank {rank}] ".encode(), b""

    def add(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > _LONGEST_LINE:
            lines, self._unfinished = [*lines, self._unfinished], b""
        # Of a progress bar, only its last drawing is kept.
        last = (re.sub(rb".*\r(?=.)", b"", line) for line in lines)
        with suppress(OSError):
            os.write(2, b"".join(self._mark + line + b"\n" for line in last))

    def finish(self) -> None:
        if self._unfinished:
            self.add(b"\n")


class _MarkedStream:
    def __init__(self, stream: TextIO, lines: MarkedLines) -> None:
        self._stream, self._lines = stream, lines

    def write(self, text: str) -> int:
        self._lines.add(text.encode(errors="backslashreplace"))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def marked_as_rank_0() -> Iterator[None]:
    lines = MarkedLines(0)
    out: Any = _MarkedStream(sys.stdout, lines)
    err: Any = _MarkedStream(sys.stderr, lines)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        lines.finish()
