"""Logs of text: one that a checkpoint saves cheaply, and one that copies the console."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TextIO

BLOCK_LENGTH = 1 << 16


class TextLog:
    """Text that only grows, kept so that saving it costs the same at any length.

    A full block never changes, and the checkpoint store writes each such block only once.
    """

    def __init__(self, blocks: str | Sequence[str] = "") -> None:
        self._full: list[str] = []
        self._last = ""
        for block in [blocks] if isinstance(blocks, str) else blocks:
            self.append(block)

    def append(self, text: str) -> None:
        self._last += text
        if len(self._last) >= BLOCK_LENGTH:
            self._full.append(self._last)
            self._last = ""

    def blocks(self) -> list[str]:
        return [*self._full, self._last]

    def text(self) -> str:
        return "".join(self.blocks())


class Tee:
    """Copies text to the console (``sys.stdout`` by default) and appends it to a file.

    Without a path it writes to the console only. ``flush`` reaches the disk.
    Closing it closes the file and never the console, to which later writes still go. It sees only
    what Python writes. Under ``trialyard run`` each trial has a log already, with C's output too.

    ::

        with Tee("train.log") as tee, contextlib.redirect_stdout(tee):
            print("seen in both")
    """

    def __init__(
        self, path: str | Path | None, console: TextIO | None = None, *, mode: str = "a"
    ) -> None:
        if mode not in ("a", "w"):
            raise ValueError(f'mode is "a" to append or "w" to replace, not {mode!r}.')
        self._console = sys.stdout if console is None else console
        self._file = None
        if path is not None:
            path = Path(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open(mode, buffering=1, encoding="utf-8", errors="backslashreplace")

    def write(self, text: str) -> int:
        if self._file and not self._file.closed:
            self._file.write(text)
        # The file outlives a closed terminal or a `| head`.
        with suppress(OSError):
            self._console.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        if self._file and not self._file.closed:
            self._file.flush()
            with suppress(OSError):  # A pipe or a device has no disk.
                os.fsync(self._file.fileno())
        with suppress(OSError):
            self._console.flush()

    def close(self) -> None:
        self.flush()
        if self._file:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        # isatty, fileno, encoding and the rest: libraries ask them of whatever sys.stdout is.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._console, name)
