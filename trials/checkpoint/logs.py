"""Keeping code that a resume runs again from adding its header, lines and handlers to a log twice.

Other workers may append to the same file, so nothing can be taken out of it afterwards. A repeat is
left out as it is written. Of the set-up's own lines only a header counts as one, since the others
may well record that it has run again.
"""

from __future__ import annotations

import builtins
import io
import logging
import os
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

SEPARATOR, _NUMBER = re.compile(rb"[,;|\t]"), re.compile(rb"(?<![\w@-])-?\d")
_SEARCHED_BYTES = 1 << 20
_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_Handler = tuple[logging.Logger, logging.Handler]
# The handlers that set-ups have added in this process, each with its attempt's folder.
_added: dict[_Handler, Path] = {}


class Logs:
    """Make it before the objective is called."""

    def __init__(self, attempt_folder: Path) -> None:
        self._folder, self._handlers = attempt_folder, _handlers()
        self._thread, self._patches = (os.getpid(), threading.get_ident()), ExitStack()
        self._filtered: list[Any] = []
        self._is_filtering = self._is_between_loops = False

    def files(self) -> dict[str, str]:
        """Those of the handlers that this attempt has added, by their loggers' names."""
        own = (each for each in _handlers() if each not in self._handlers)
        return {log.name: h.baseFilename for log, h in own if isinstance(h, logging.FileHandler)}

    def skip_repeats(self, is_continued: Callable[[Any], bool]) -> None:
        """In the loggers' files, and in the text files that ``is_continued`` picks."""

        def open_file(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            file = stock(*args, **kwargs)
            # A handler keeps this function, to open its next file with.
            is_append = self._is_filtering and _is_text(file) and file.mode in ("a", "at")
            if is_append and is_continued(file.name):
                self._filter(file)
            return file

        self._is_filtering = True
        for module in (builtins, io):
            filtering = wraps(module.open)(partial(open_file, module.open))
            self._patches.enter_context(patch.object(module, "open", filtering))
        for _, handler in self._handlers:
            if isinstance(handler, logging.FileHandler) and _is_text(handler.stream):
                self._filter(handler.stream)

    def end_set_up(self, *, is_followed_by_repeat: bool) -> None:
        """Between a finished loop and one with a checkpoint, every line has been written before."""
        for file in self._filtered:
            with suppress(ValueError):  # It is closed.
                file.flush()
        self._is_between_loops = is_followed_by_repeat
        if not is_followed_by_repeat:
            self._filtered, self._is_filtering = [], False
            self._patches.close()

    def replace_handlers(self) -> None:
        """After a set-up, remove each handler of an earlier attempt that it has added again."""
        before, self._handlers = self._handlers, _handlers()
        new = self._handlers - before
        again = {_destination(*each) for each in new}
        for (logger, handler), attempt in list(_added.items()):
            is_earlier = attempt != self._folder and attempt.parent == self._folder.parent
            if is_earlier and _destination(logger, handler) in again:
                logger.removeHandler(handler)
                handler.close()
            if handler not in logger.handlers:
                del _added[logger, handler]
        _added.update(dict.fromkeys(new, self._folder))

    def _filter(self, file: Any) -> None:
        raw, path = file.buffer.raw, Path(os.fsdecode(file.name)).absolute()
        stock = raw.write

        def write(part: bytes) -> Any:
            if (os.getpid(), threading.get_ident()) != self._thread:
                return stock(part)
            if self._is_between_loops:
                return len(part)
            if _has_header(path, line := first_line(bytes(part))):
                return len(line)  # The buffer then comes back with the rest.
            return stock(part)

        self._patches.enter_context(patch.object(raw, "write", write))
        self._filtered.append(file)


def _has_header(path: Path, line: bytes) -> bool:
    """Without separators, a header is known by standing at the top, above a row of numbers."""
    if not line or _NUMBER.search(line):
        return False
    rows = read_bytes(path, 0, _SEARCHED_BYTES).splitlines(keepends=True)
    if is_header(line):
        return line in rows
    return rows[:1] == [line] and any(map(_NUMBER.search, rows[1:2]))


def first_line(data: bytes) -> bytes:
    """With its end. Empty if it has none."""
    return data[: data.find(b"\n") + 1]


def is_header(line: bytes) -> bool:
    """It has several columns, and no number."""
    return bool(SEPARATOR.search(line)) and not _NUMBER.search(line)


def read_bytes(path: Path, start: int, end: int) -> bytes:
    """Not through ``open``, so that it is not taken for a trial's own read."""
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
        file.seek(start)
        return file.read(end - start)
    return b""


def _is_text(file: Any) -> bool:
    """An open text file that has a path."""
    is_open = type(file) is io.TextIOWrapper and not file.closed
    return is_open and type(file.buffer) in _BUFFERS and type(file.name) is not int


def _handlers() -> set[_Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        (each, h) for each in loggers if isinstance(each, logging.Logger) for h in each.handlers
    }


def _destination(logger: logging.Logger, handler: logging.Handler) -> object:
    stream = getattr(getattr(handler, "stream", None), "name", None)
    return logger, type(handler), getattr(handler, "baseFilename", stream)
