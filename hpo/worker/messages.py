"""What a supervisor and its workers say to each other.

A worker's life: ``Launch``, ``Loaded``, ``Assignment``; for each trial ``Started``,
``LiveProgress`` and ``Progressed`` messages, ``Returned`` and ``Ended``; then ``Idle`` and
``Shutdown``. A worker that exits with status 0 before that is asking to be replaced.
"""

from __future__ import annotations

import pickle
import select
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from sqlalchemy.engine import URL

from ...storage.queue.claims import NoTrial
from ...storage.queue.leases import Lease
from ..script.setup_record import SetUpRecord
from ..study.config import RunnerConfig, ScriptSettings
from ..study.join import JoinedStudy

# To a worker.


@dataclass(frozen=True, kw_only=True)
class Launch:
    options: RunnerConfig
    console: tuple[int, int]
    """Descriptors of the command's own stdout and stderr, for the code after ``optimize``."""
    study_folder: Path | None = None
    first_setup: SetUpRecord | None = None
    """Both are known once the runner's first worker has loaded the script."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    url: URL
    study: JoinedStudy
    runner: str
    worker: int
    is_first: bool
    """The study's very first process, whose sampler keeps the seed that it was built with."""
    predecessors: int = 0
    """The processes that were this worker before."""
    has_gpu: bool = False


class Proceed:
    """The answer to a failure. Waiting for it keeps ``--max-failures`` exact."""


class Drain:
    """Finish the trial in hand, and take no other."""


@dataclass(frozen=True, kw_only=True)
class Interrupt:
    """Put the trial in hand back in the queue, and exit."""

    stay: bool = False
    """Become idle instead, since the script is to go on."""


@dataclass(frozen=True)
class LeaseRevoked:
    """This lease is lost."""

    lease: Lease


@dataclass(frozen=True, kw_only=True)
class Shutdown:
    epilogue: bool = False
    """Go on with the script, after its ``optimize``."""
    ctrl_c: bool = False


# To the supervisor.


@dataclass(frozen=True)
class Loaded:
    script: ScriptSettings
    setup: SetUpRecord


@dataclass(frozen=True)
class FatalError:
    """The worker cannot go on, and neither could its replacement."""

    text: str


@dataclass(frozen=True)
class Refused:
    """The script does not fit its study. The trial that showed it is back in the queue."""

    text: str


class CallbackRaised:
    """The worker takes no more trials, and keeps the exception for the script."""


@dataclass(frozen=True, kw_only=True)
class Started:
    lease: Lease
    log: Path | None
    log_offset: int


@dataclass(frozen=True)
class Progressed:
    epochs: int
    steps: int
    """As of the last checkpoint within an epoch."""


@dataclass(frozen=True)
class DatabaseWait:
    """For the database. That time does not count toward ``--trial-timeout``."""

    seconds: float


@dataclass(frozen=True, kw_only=True)
class Returned:
    """The objective is over. What the log holds from here on is not the user's output."""

    log_offset: int


@dataclass(frozen=True, kw_only=True)
class TrialError:
    reason: str
    traceback: str = ""
    expected: bool = False
    """The script names it in ``catch``."""


@dataclass(frozen=True, kw_only=True)
class Ended:
    stored: bool
    """False if the trial was interrupted, or was taken away."""
    error: TrialError | None = None


class Condition(Enum):
    SEVERAL_WORKERS = auto()  # Of this runner.
    SEVERAL_PROCESSES = auto()  # Run the study's trials, at once or one after another.


@dataclass(frozen=True)
class Notice:
    """A line for the user, which the supervisor shows once however many workers send it."""

    text: str
    only_if: Condition | None = None


@dataclass(frozen=True)
class DeviceInUse:
    """What torch really trains on. ``None`` is the device that the worker was given."""

    name: str | None


@dataclass(frozen=True)
class NoConnection:
    """The database has none left for this worker, which keeps asking. ``None``: now it has one."""

    text: str | None


@dataclass(frozen=True)
class Idle:
    reason: NoTrial


# Messages over a socket pair, between a supervisor and a worker that it started.


_LENGTH = struct.Struct("!I")


class Channel:
    """A process that dies halfway through a message cannot block the reader."""

    def __init__(self, end: socket.socket) -> None:
        self.closed = False
        self._socket = end
        self._buffer = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, *, droppable: bool = False) -> None:
        """A droppable message is left out when the reader has fallen behind, or is frozen."""
        data = pickle.dumps(message)
        with self._sending, suppress(OSError):
            if not droppable or self._ready(select.POLLOUT, 0):
                self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, *, seconds: float = 0.0) -> list[object]:
        """The whole messages that have come, or that come within that time."""
        timeout = round(seconds * 1000)
        while not self.closed and self._ready(select.POLLIN, timeout):
            try:
                data = self._socket.recv(1 << 16)
            except OSError:
                data = b""
            self._buffer += data
            self.closed, timeout = not data, 0
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages

    def forget_sender(self) -> None:
        """In a fork: the thread that was sending does not exist here."""
        self._sending = threading.Lock()

    def close(self) -> None:
        self.closed = True
        self._socket.close()

    def _ready(self, event: int, timeout: int) -> bool:
        poll = select.poll()
        poll.register(self._socket, event)
        return bool(poll.poll(timeout))
