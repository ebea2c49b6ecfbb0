"""Turning a program's bytes into lines, as a terminal would show them."""

from __future__ import annotations

import re

MAX_LINE_BYTES = 1 << 20

_ESCAPE_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x08")


class LineBuffer:
    """Holds a line back until it is finished. Of an endless one, it keeps the end."""

    def __init__(self) -> None:
        self._unfinished = b""

    def add(self, data: bytes) -> str:
        """The lines that this finishes, each with its newline."""
        finished, newline, unfinished = (self._unfinished + data).rpartition(b"\n")
        drawn_from = max(unfinished.rstrip(b"\r").rfind(b"\r"), 0)
        self._unfinished = unfinished[drawn_from:][-MAX_LINE_BYTES:]
        return (finished + newline).decode(errors="replace")

    def rest(self) -> str:
        return self.add(b"\n") if self._unfinished else ""


def visible(line: str) -> str:
    """What follows the last carriage return, without colours."""
    return _ESCAPE_CODES.sub("", line.rstrip("\r").rpartition("\r")[2])
