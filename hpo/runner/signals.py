"""The supervisor's signals. Its handlers only take note, and wake the main loop."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from types import FrameType

from ..worker.supervisor_connection import STOP_SIGNALS
from .process import Process

TICK_SECONDS = 0.25


class Signals:
    def __init__(self, stopping: Sequence[int] = STOP_SIGNALS) -> None:
        self._stopping = stopping
        self.received: int | None = None
        """The first signal that asked us to stop."""
        self.forced = False
        """Whether Ctrl-C came after that."""
        self._suspended = False
        self._seconds_suspended = 0.0

    def __enter__(self) -> Signals:
        self._read, self._write = os.pipe()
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

    def clock(self) -> float:
        """It stands still from Ctrl-Z until we go on."""
        return time.monotonic() - self._seconds_suspended

    def wait(self, processes: Sequence[Process] = (), seconds: float = TICK_SECONDS) -> None:
        """Until a signal, a message or a ``wake``."""
        ends = {each.fileno() for p in processes for each in p.channels if not each.closed}
        if self._read in wait([self._read, *ends], seconds):
            os.read(self._read, 4096)
        if self._suspended:  # Ctrl-Z reaches us alone.
            self._suspended, began = False, time.monotonic()
            for process in processes:
                process.send_signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            for process in processes:
                process.send_signal(signal.SIGCONT)
            self._seconds_suspended += time.monotonic() - began

    def note(self, number: int, frame: FrameType | None = None) -> None:
        if number == signal.SIGTSTP:
            self._suspended = True
        else:
            self.forced |= self.received is not None and number == signal.SIGINT
            self.received = self.received or number
