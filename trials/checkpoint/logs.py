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
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_Handler = tuple[logging.Logger, logging.Handler]
# The handlers that set-ups have added in this process, each with its attempt's folder.
_added: dict[_Handler, Path] = {}


class Logs:
    """Make it before the objective is called."""

    def __init__(self, attempt_folder: Path) -> None:
        self._folder, self._handlers = attempt_folder, _handlers()
        self._thread, self._patches = (os.getpid(), threading.get_ident()), ExitStack()
        self._held: list[tuple[Any, Path, bytearray]] = []
        self._is_holding = False

    def files(self) -> dict[str, str]:
        """Those of the handlers that this attempt has added, by their loggers' names."""
        own = (each for each in _handlers() if each not in self._handlers)
        return {log.name: h.baseFilename for log, h in own if isinstance(h, logging.FileHandler)}

    def hold(self, is_continued: Callable[[Any], bool]) -> None:
        """What goes to the loggers' files, and to the text files that ``is_continued`` picks."""

        def open_file(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            file = stock(*args, **kwargs)
            # A handler keeps this function, to open its next file with.
            is_append = self._is_holding and _is_text(file) and file.mode in ("a", "at")
            if is_append and is_continued(file.name):
                self._hold(file)
            return file

        self._is_holding = True
        for module in (builtins, io):
            holding = wraps(module.open)(partial(open_file, module.open))
            self._patches.enter_context(patch.object(module, "open", holding))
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

    def _hold(self, file: Any) -> None:
        raw, data = file.buffer.raw, bytearray()
        stock = raw.write

        def write(part: bytes) -> Any:
            if (os.getpid(), threading.get_ident()) != self._thread:
                return stock(part)
            data.extend(part)
            return len(part)

        self._patches.enter_context(patch.object(raw, "write", write))
        self._held.append((file, Path(os.fsdecode(file.name)).absolute(), data))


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
