"""Keeping a set-up that runs again from adding its lines and its handlers to a log a second time.

Other workers may append to the same file, so lines can't be taken out of it afterwards. They are
held in memory instead, until it is known whether the trial resumes.
"""

from __future__ import annotations

import builtins
import io
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_Handlers = set[tuple[logging.Logger, logging.Handler]]
# By a trial's folder, those that its earlier attempts have added in this process.
_added: defaultdict[Path, _Handlers] = defaultdict(set)


class Logs:
    """Make it before the objective is called."""

    def __init__(self, trial_folder: Path) -> None:
        self._folder, self._handlers = trial_folder, _handlers()
        self._thread, self._patches = (os.getpid(), threading.get_ident()), ExitStack()
        self._held: list[tuple[Any, Path, bytearray]] = []
        self._is_holding = False

    def hold(self, is_continued: Callable[[Any], bool]) -> None:
        """What goes to the loggers' files, and to the text files that ``is_continued`` picks."""

        def open_file(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            file = stock(*args, **kwargs)
            # A handler keeps this function, to open its next file with.
            if self._is_holding and _is_text(file) and "a" in file.mode and is_continued(file.name):
                self._hold(file)
            return file

        self._is_holding = True
        for module in (builtins, io):
            self._patch(module, "open", wraps(module.open)(partial(open_file, module.open)))
        for _, handler in self._handlers:
            if isinstance(handler, logging.FileHandler) and _is_text(handler.stream):
                self._hold(handler.stream)

    def release(self, *, is_repeated: bool) -> None:
        """Drop what is held if an earlier attempt has written it, and otherwise write it."""
        held, self._held, self._is_holding = self._held, [], False
        for file, _, _ in held:
            with suppress(ValueError):  # It is closed.
                file.flush()
        self._patches.close()
        for file, path, data in () if is_repeated else held:
            with suppress(OSError), ExitStack() as opened:
                target = opened.enter_context(path.open("ab")) if file.closed else file.buffer
                target.write(data)
                target.flush()

    def replace_handlers(self) -> None:
        """After a set-up, remove each handler of an earlier attempt that it has added again."""
        before, self._handlers = self._handlers, _handlers()
        if new := self._handlers - before:
            again = {_destination(*each) for each in new}
            old = {each for each in _added[self._folder] if _destination(*each) in again}
            for logger, handler in old:
                logger.removeHandler(handler)
                handler.close()
            _added[self._folder] ^= old | new

    def _hold(self, file: Any) -> None:
        raw, data = file.buffer.raw, bytearray()
        stock = raw.write

        def write(part: bytes) -> Any:
            if (os.getpid(), threading.get_ident()) != self._thread:
                return stock(part)
            data.extend(part)
            return len(part)

        self._patch(raw, "write", write)
        self._held.append((file, Path(os.fsdecode(file.name)).absolute(), data))

    def _patch(self, owner: object, name: str, value: object) -> None:
        from unittest.mock import patch  # It imports asyncio, which a first attempt has no need of.

        self._patches.enter_context(patch.object(owner, name, value))


def _is_text(file: Any) -> bool:
    """An open text file that has a path."""
    is_open = type(file) is io.TextIOWrapper and not file.closed
    return is_open and type(file.buffer) in _BUFFERS and type(file.name) is not int


def _handlers() -> _Handlers:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        (each, h) for each in loggers if isinstance(each, logging.Logger) for h in each.handlers
    }


def _destination(logger: logging.Logger, handler: logging.Handler) -> object:
    return logger, type(handler), getattr(handler, "baseFilename", None)
