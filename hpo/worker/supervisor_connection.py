"""A worker's connection to its supervisor: its messages, and dying when the supervisor dies."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import queue
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn, TypeVar

from ...storage.errors import WaitState
from ...storage.queue.leases import Lease
from ...storage.write_buffer import WriteBuffer
from .hard_exit import exit_process
from .messages import Channel, DatabaseWait, Drain, Interrupt, LeaseRevoked
from .output import flush

T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1


class SupervisorConnection:
    def __init__(self, descriptor: int, *, supervisor: int) -> None:
        self.waits = WaitState()
        self.draining = False
        self.stays = False
        """Whether an interruption ends only the trial, and leaves the process to the script."""
        self._scripts_handlers: dict[int, Any] = {}
        self.revoked: Lease | None = None
        self._message_arrived = threading.Event()
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        os.set_inheritable(descriptor, False)
        self._channel = Channel(socket.socket(fileno=descriptor))
        self.send = self._channel.send
        if sys.platform == "linux":  # It works even while the objective holds the interpreter lock.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != supervisor:
            os._exit(1)
        self.catch_signals()
        # Outside the terminal's foreground group, touching the terminal would stop the process.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        # A pool's workers are ended with SIGTERM, and would inherit a handler that ignores it.
        os.register_at_fork(after_in_child=self._restore_in_fork)
        # The supervisor's way to end a trial that hangs: where it stood goes to its log.
        faulthandler.register(signal.SIGUSR2, 2, chain=True)
        threading.Thread(target=self._listen, name="trialyard-supervisor", daemon=True).start()

    @property
    def interrupted(self) -> bool:
        return self.waits.interrupted

    def should_interrupt(self, buffer: WriteBuffer) -> bool:
        revoked = self.revoked is not None and self.revoked == buffer.lease
        return self.waits.interrupted or buffer.lost or revoked

    def catch_signals(self) -> None:
        """Again before each trial: a library may have put its own handler in place of ours."""
        with suppress(ValueError):  # `optimize` was called in a thread.
            for number in _STOP_SIGNALS:
                signal.signal(number, self._on_signal)

    def remember_scripts_handlers(self) -> None:
        """As the script calls ``optimize``, so that ``restore_signals`` can put them back."""
        handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        self._scripts_handlers = {
            number: handler
            for number, handler in handlers.items()
            if handler not in (None, self._on_signal)
        }

    def restore_signals(self) -> None:
        with suppress(ValueError):
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) == self._on_signal:
                    usual = (
                        signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                    )
                    signal.signal(number, self._scripts_handlers.get(number, usual))

    def exit_if_interrupted(self) -> None:
        if self.interrupted and not self.stays:
            self.exit()

    def expect(self, kind: type[T]) -> T:
        while True:
            self.exit_if_interrupted()
            with suppress(queue.Empty):
                if isinstance(message := self._inbox.get(timeout=0.2), kind):
                    return message

    def sleep(self, seconds: float) -> None:
        """Sleep, until the supervisor says something."""
        self._message_arrived.wait(seconds)
        self._message_arrived.clear()

    def exit(self, last_message: object = None) -> NoReturn:
        flush()
        if last_message is not None:
            self.send(last_message)
        exit_process(0)

    def _restore_in_fork(self) -> None:
        self.restore_signals()
        self._channel.forget_sender()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.waits.interrupted = True

    def _listen(self) -> None:
        told_seconds = 0.0
        while not self._channel.closed:
            if (waited := self.waits.seconds) > told_seconds:
                self.send(DatabaseWait(waited - told_seconds), droppable=True)
                told_seconds = waited
            for message in self._channel.receive(seconds=0.2):
                self._handle(message)
                self._message_arrived.set()
        self._on_close()

    def _handle(self, message: object) -> None:
        match message:
            case Interrupt(stay=stay):
                self.stays, self.waits.interrupted = stay, True
            case Drain():
                self.draining = True
            case LeaseRevoked(lease):
                self.revoked = lease
            case _:
                self._inbox.put(message)

    def _on_close(self) -> None:
        os.killpg(0, signal.SIGKILL)  # The supervisor is gone. This group is the worker's own.
