"""The supervisor's signals. Its handlers only take note, and wake the main loop."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from ..worker.supervisor_connection import STOP_SIGNALS
from .process import WorkerProcess

TICK_SECONDS = 0.25


class Signals:
    def __init__(self, stopping: Sequence[int] = STOP_SIGNALS) -> None:
        self._stopping = stopping
        self.received: int | None = None
        """The first signal that asked us to stop."""
        self.forced = False
        """Whether Ctrl-C came after that."""
        self._suspended = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        numbers = {*self._stopping, signal.SIGTSTP}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup, we carry on.
            numbers.discard(signal.SIGHUP)
        self._before = {number: signal.signal(number, self.note) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        # The pipe stays open: the heartbeat thread may yet write to it.
        signal.set_wakeup_fd(-1)
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._write, b"\0")

    def wait(self, seconds: float, workers: Sequence[WorkerProcess] = ()) -> None:
        """Until a signal, a message or a ``wake``."""
        channels = (channel for worker in workers for channel in worker.channels)
        poll = select.poll()
        for descriptor in (self._read, *(c.fileno() for c in channels if not c.closed)):
            poll.register(descriptor, select.POLLIN)
        poll.poll(max(0.0, seconds) * 1000)
        with suppress(BlockingIOError):
            os.read(self._read, 4096)
        if self._suspended:
            self._suspended = False
            _suspend(workers)

    def note(self, number: int, frame: FrameType | None = None) -> None:
        if number == signal.SIGTSTP:
            self._suspended = True
        else:
            self.forced |= self.received is not None and number == signal.SIGINT
            self.received = self.received or number


def _suspend(workers: Sequence[WorkerProcess]) -> None:
    """Ctrl-Z reaches us alone."""
    began = time.monotonic()
    for worker in workers:
        worker.signal_group(signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)
    for worker in workers:
        worker.signal_group(signal.SIGCONT)
        worker.extend_timeout(time.monotonic() - began)
