"""What the supervisor says to the calling process and to the workers, and what they say to it.

A call of ``optimize``: ``OptimizeCall``, ``Joined``, ``Ready``; for a worker's trial perhaps
``Merge`` and ``CallBack``; then ``Done``.

A worker's life: ``Launch``, ``Loaded``, ``Assignment``; for each trial ``Started``, progress,
``Returned``, perhaps ``AskToCommit``, and ``Ended``; then ``Idle`` and ``Shutdown``. One that exits
with status 0 before that is asking to be replaced. The calling process can be a worker too.
"""

from __future__ import annotations

import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlalchemy.engine import URL

from ...storage.queue.claims import NoTrial
from ...storage.queue.leases import Lease
from ..effects.variables import VariableChanges
from ..study.config import RunnerConfig, ScriptSettings
from ..study.join import JoinedStudy
from ..study.run_record import SetUp

# Between the calling process and the supervisor.


@dataclass(frozen=True, kw_only=True)
class OptimizeCall:
    options: RunnerConfig
    script: ScriptSettings
    index: int
    """How many calls the program has made before."""
    visible: Mapping[str, str] = field(default_factory=dict)
    """The variables that choose GPUs, if the set-up has changed them."""


@dataclass(frozen=True, kw_only=True)
class Joined:
    url: URL
    study: JoinedStudy
    options: RunnerConfig
    workers: int


@dataclass(frozen=True, kw_only=True)
class Ready:
    """How the trials can be run."""

    in_caller: bool = False
    why_alone: str | None = None
    """Without ``in_caller``, it is the reason to give if trials only fail in fresh workers."""
    is_dependent: bool = False
    repeats_set_up: bool = False
    """Each worker must run the script itself, since its ranks meet during the set-up."""
    may_change_variables: bool = False
    """The code rebinds some, or there are callbacks. The first trials then end in order."""


@dataclass(frozen=True)
class Merge:
    number: int
    data: bytes


@dataclass(frozen=True)
class CallBack:
    trial_id: int
    escaping: tuple[int, bytes, str] | None


@dataclass(frozen=True, kw_only=True)
class Served:
    """The answer to ``Merge`` and to ``CallBack``."""

    dependence: str | None = None
    is_over: bool = False
    """No further trial is to start."""
    raises: bool = False
    """An exception is to come out of ``optimize``."""


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Show:
    """A call of the display, for a calling process in a notebook to make."""

    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Done:
    goes_on: bool = True
    """Whether this runner is the one that goes on with the script."""
    is_cut_short: bool = False
    """By ``stop``, or by a signal."""
    signal: int | None = None
    error: Exception | None = None


# To a worker.


@dataclass(frozen=True, kw_only=True)
class Launch:
    options: RunnerConfig
    environment: Mapping[str, str] = field(default_factory=dict)
    set_up: SetUp = field(default_factory=SetUp)
    joined: Joined | None = None
    """For a process that runs the set-up again, within a call."""
    workers: int | None = None
    """For a calling process: the descriptor on which its fork server is to take requests."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    url: URL
    study: JoinedStudy
    options: RunnerConfig
    runner: str
    worker: int = 0
    reseeds: bool = True
    """Whether each trial seeds the script's own generators anew."""
    environment: Mapping[str, str] = field(default_factory=dict)
    keeps_seed: bool = False
    """Its sampler draws on from the state in which the script has left it."""
    predecessors: int = 0
    """The processes that were this worker before."""
    has_gpu: bool = False
    is_replaceable: bool = True
    is_dependent: bool = False
    checks_every_trial: bool = False


class Proceed:
    """The answer to ``AskToCommit``, and to a failure: waiting keeps ``--max-failures`` exact."""


class Rejected:
    """The other answer to ``AskToCommit``: the trial is to start again."""


class Drain:
    """Finish the trial in hand, and take no other."""


@dataclass(frozen=True)
class Interrupt:
    """Put the trial in hand back in the queue, within this time."""

    seconds: float


@dataclass(frozen=True)
class LeaseRevoked:
    """This lease is lost."""

    lease: Lease


class Shutdown:
    """Exit."""


# To the supervisor.


class Loaded:
    """It has the objective."""


class Lingering:
    """It has done its work, and only waits for threads that its trials have started."""


@dataclass(frozen=True)
class FatalError:
    """The worker cannot go on, and neither could its replacement."""

    text: str


@dataclass(frozen=True)
class Refused:
    """The script does not fit its study. The trial that showed it is back in the queue."""

    text: str


@dataclass(frozen=True, kw_only=True)
class AskToCommit:
    """May this trial's result count? If it may have been spoiled, the worker is killed."""

    number: int
    changes: VariableChanges
    shared_file: str | None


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


# Errors that the script catches do not count, but a study of nothing else would never end.
MAX_EXPECTED_IN_A_ROW = 1000


def expected_limit(limit: int) -> int:
    """How many expected errors in a row count as much as ``limit`` other failures."""
    return max(limit, MAX_EXPECTED_IN_A_ROW)


@dataclass(frozen=True, kw_only=True)
class Ended:
    stored: bool
    """False if the trial was interrupted, or was taken away."""
    error: TrialError | None = None
    call_back: int | None = None
    """The trial's id, if the calling process has something to do for it."""
    escaping: tuple[int, bytes, str] | None = None


@dataclass(frozen=True)
class Notice:
    """A line for the user, which the supervisor shows once however many workers send it."""

    text: str
    is_once: bool = True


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


_LENGTH = struct.Struct("!Q")


class Channel:
    """A process that dies halfway through a message cannot block the reader."""

    def __init__(self, end: socket.socket) -> None:
        self.closed = False
        self._socket = end
        self._buffer = bytearray()
        self._sending = threading.Lock()
        self._unread: deque[object] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, *, droppable: bool = False) -> None:
        """A droppable message is left out when the reader has fallen behind, or is frozen."""
        data = pickle.dumps(message)
        with self._sending, suppress(OSError):
            if not droppable or (not self.closed and self._ready(select.POLLOUT, 0)):
                self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, *, seconds: float = 0.0) -> list[object]:
        """The whole messages that have come, or that come within that time."""
        timeout = 0 if self._unread else round(seconds * 1000)
        while not self.closed and self._ready(select.POLLIN, timeout):
            try:
                data = self._socket.recv(1 << 20)
            except OSError:
                data = b""
            self._buffer += data
            self.closed, timeout = not data, 0
        messages = list(self._unread)
        self._unread.clear()
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages

    def next(self) -> object:
        """Wait for one message. ``None`` if the other side is gone."""
        while not (self._unread or self.closed):
            self._unread.extend(self.receive(seconds=60))
        return self._unread.popleft() if self._unread else None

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
