"""A process's connection to its supervisor: the messages, the signals, and how the process ends."""

from __future__ import annotations

import atexit
import ctypes
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn, TypeVar

from ...storage.errors import Interrupted, WaitState
from ...storage.queue.leases import Lease
from ...storage.snapshots import LiveProgress
from ...storage.write_buffer import WriteBuffer
from ..effects.files import flush_all, open_writers
from ..errors import StudyFailed
from .messages import (
    Channel,
    DatabaseWait,
    Done,
    Drain,
    Interrupt,
    LeaseRevoked,
    Lingering,
    Rejected,
    Show,
    Signalled,
)
from .output import flush

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# How long a process has to exit, or to drop a trial that is no longer its own.
GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1

_open_connections: list[SupervisorConnection] = []


class SupervisorConnection:
    """This class is a worker's, which the supervisor kills if it does not stop in time."""

    def __init__(self, channel: Channel) -> None:
        self.waits = WaitState()
        self.draining = False
        self.revoked: Lease | None = None
        self._message_arrived = threading.Event()
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._channel, self.send = channel, channel.send
        self._is_leaving = False
        self._progress: LiveProgress | None = None  # What is yet to be sent.
        self._progress_lock, self._progress_due = threading.Lock(), 0.0
        self._handlers: dict[int, Any] = {n: signal.getsignal(n) for n in STOP_SIGNALS}
        self.catch_signals()
        _open_connections.append(self)
        threading.Thread(target=self._listen, name="trialyard-supervisor", daemon=True).start()

    @property
    def interrupted(self) -> bool:
        return self.waits.interrupted

    def should_interrupt(self, buffer: WriteBuffer) -> bool:
        revoked = self.revoked is not None and self.revoked == buffer.lease
        return self.waits.interrupted or buffer.lost or revoked

    @contextmanager
    def in_objective(self, buffer: WriteBuffer) -> Iterator[None]:
        buffer.in_objective = True
        try:
            yield
        finally:
            buffer.in_objective = False
            with self._progress_lock:
                self._progress = None

    def show_progress(self, progress: LiveProgress | None = None) -> None:
        """Each message wakes the supervisor. So of several in a moment, only the last is sent."""
        with self._progress_lock:
            self._progress = progress or self._progress
            if self._progress and (now := time.monotonic()) >= self._progress_due:
                self.send(self._progress, droppable=True)
                self._progress, self._progress_due = None, now + _POLL_SECONDS

    def catch_signals(self) -> None:
        """Again before each trial: a library may have put its own handler in place of ours."""
        with suppress(ValueError):  # `optimize` was called in a thread.
            for number, handler in self._handlers.items():
                if not (number == signal.SIGHUP and handler == signal.SIG_IGN):
                    signal.signal(number, self._on_signal)

    def restore_signals(self) -> None:
        with suppress(ValueError):
            for number, handler in self._handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        with suppress(ValueError):
            _open_connections.remove(self)

    def forget_threads(self) -> None:
        """In a fork: a thread that held a lock does not exist here."""
        self._channel.forget_sender()
        self._progress_lock = threading.Lock()

    def exit_if_interrupted(self) -> None:
        if self.interrupted:
            self.exit()

    def expect(self, kind: type[T], *, patiently: bool = False) -> T:
        """With ``patiently``, a signal does not end the wait."""
        while True:
            if not patiently:
                self.exit_if_interrupted()
            with suppress(queue.Empty):
                if isinstance(message := self._inbox.get(timeout=_POLL_SECONDS), kind):
                    return message
                if isinstance(message, Done):
                    self._inbox.put(message)
                if isinstance(message, Done | Rejected):
                    raise Interrupted

    def next_order(self, seconds: float | None = None) -> object:
        """``None`` if none comes in time."""
        with suppress(queue.Empty):
            return self._inbox.get(timeout=seconds)
        return None

    def sleep(self, seconds: float) -> None:
        """Sleep, until the supervisor says something."""
        self._message_arrived.wait(seconds)
        self._message_arrived.clear()

    def exit(self, last_message: object = None) -> NoReturn:
        flush()
        if last_message is not None:
            self.send(last_message)
        if not self.interrupted and other_threads():
            self._is_leaving = True
            self.send(Lingering())
            threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
        exit_process(0)

    def await_kill(self) -> NoReturn:
        """The supervisor has heard of a rank's end. It kills all ranks, and sees to their trial."""
        time.sleep(2 * GRACE_SECONDS)
        os._exit(1)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.waits.interrupted = True

    def _listen(self) -> None:
        told_seconds = 0.0
        while not self._channel.closed:
            if (waited := self.waits.seconds) > told_seconds:
                self.send(DatabaseWait(waited - told_seconds), droppable=True)
                told_seconds = waited
            self.show_progress()
            for message in self._channel.receive(seconds=_POLL_SECONDS):
                self._handle(message)
                self._message_arrived.set()
                if isinstance(message, Done):
                    return
        self._on_close()

    def _handle(self, message: object) -> None:
        match message:
            case Interrupt():
                self.waits.interrupted = True
            case Drain():
                self.draining = True
            case LeaseRevoked(lease):
                self.revoked = lease
            case _:
                self._inbox.put(message)

    def _on_close(self) -> None:
        if not self._is_leaving:
            os.killpg(0, signal.SIGKILL)  # The supervisor is gone. This group is the worker's own.


class CallerConnection(SupervisorConnection):
    """The calling process's, for one call. It must live on, so a late trial gets an exception."""

    def __init__(self, channel: Channel, show: Callable[[Show], None]) -> None:
        self._show = show
        self._running: WriteBuffer | None = None
        self._is_overdue = False
        super().__init__(channel)

    @contextmanager
    def in_objective(self, buffer: WriteBuffer) -> Iterator[None]:
        self._running = buffer
        with super().in_objective(buffer):
            yield

    def exit_if_interrupted(self) -> None:
        """It becomes idle instead."""

    def exit(self, last_message: object = None) -> NoReturn:
        self.waits.interrupted = True  # Its replacement must not wait for its threads.
        super().exit(last_message)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_overdue, self._is_overdue = self._is_overdue, False
        if not is_overdue:
            is_overdue, self.waits.interrupted = self.interrupted and number == signal.SIGINT, True
            # On a thread, since this one may be in the middle of sending.
            threading.Thread(target=self.send, args=[Signalled(number)], daemon=True).start()
        if is_overdue and self._running and self._running.in_objective:
            self._running.abandoned = True
            raise Interrupted

    def _handle(self, message: object) -> None:
        if isinstance(message, Show):
            self._show(message)
            return
        if isinstance(message, Interrupt | LeaseRevoked):
            seconds = message.seconds if isinstance(message, Interrupt) else GRACE_SECONDS / 2
            timer = threading.Timer(seconds, self._cut_short, [self._running])
            timer.name, timer.daemon = "trialyard-grace", True
            timer.start()
        super()._handle(message)

    def _cut_short(self, buffer: WriteBuffer | None) -> None:
        if buffer and buffer.in_objective and signal.getsignal(signal.SIGINT) == self._on_signal:
            self._is_overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_close(self) -> None:
        self.waits.interrupted = True
        self._inbox.put(Done(error=StudyFailed("The supervisor's process has died.")))


def die_with_parent(parent: int) -> None:
    if sys.platform == "linux":  # It works even while the objective holds the interpreter lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def other_threads() -> list[threading.Thread]:
    """Those that Python would wait for at its exit."""
    return [t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()]


def exit_process(code: int) -> NoReturn:
    """End from within the user's script, without running its ``finally`` and ``except`` blocks."""
    flush_all(open_writers())
    flush()
    # An exit handler may wait for a child or a thread that will never end.
    deadline = threading.Timer(GRACE_SECONDS - 1, os._exit, [code])
    deadline.daemon = True
    with suppress(RuntimeError):  # Python 3.12 starts no thread once it has waited for the others.
        deadline.start()
    # These tell executors' and joblib's workers to leave; multiprocessing's handler joins them.
    for hook in reversed(getattr(threading, "_threading_atexits", [])):
        with suppress(Exception):
            hook()
    atexit._run_exitfuncs()  # noqa: SLF001
    flush()
    os._exit(code)


def _after_fork() -> None:
    """A pool's workers are ended with SIGTERM, and would inherit a handler that ignores it."""
    for connection in list(_open_connections):
        connection.restore_signals()
        connection.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
