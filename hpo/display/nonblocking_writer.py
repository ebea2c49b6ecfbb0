"""A stream that never keeps its writer waiting.

Ctrl-S, a pager or a stalled SSH connection stops a terminal for as long as it likes. The supervisor
has workers to serve and signals to obey in the meantime.
"""

from __future__ import annotations

import errno
import os
import select
import threading
import time
from collections.abc import Callable
from typing import Self, TextIO

MAX_BYTES = 2**20
_HURRIED_SECONDS = 0.5


class NonBlockingWriter:
    """Writes to ``stream`` on a thread. Leaving it waits for that, but briefly once ``hurried``."""

    def __init__(self, stream: TextIO, *, hurried: Callable[[], bool]) -> None:
        self.encoding = stream.encoding
        self._descriptor = stream.fileno()
        self._hurried = hurried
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
