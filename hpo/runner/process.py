"""One process as its supervisor sees it: its state, its output, and what its death means."""

from __future__ import annotations

import os
import re
import signal
import socket
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import IO

from ...storage.attrs import Outcome
from ...storage.errors import LeaseLost
from ...storage.queue import leases
from ...storage.queue.leases import Failure, Lease
from ...storage.rows.study_rows import StudyKey
from ...storage.snapshots import LiveProgress
from ...storage.sql.connection import Session
from ..ranks.messages import RankEnded
from ..worker.messages import Channel, Launch, Lingering
from .fork_server import Child

# Of a flood, the screen gets the end. The trial's log has it all.
MAX_BYTES = 8192
_TQDM = re.compile(rb".*?\[[\d:]+[<,][^\]]*\] *")


class LogTail:
    def __init__(self, file: IO[bytes], offset: int = 0) -> None:
        self.file = file
        self._offset = offset
        self._size = offset
        self._unfinished = b""

    def measure(self) -> None:
        """Call this before reading the worker's messages: one may say where its output ends."""
        self._size = os.fstat(self.file.fileno()).st_size

    def lines(self, *, end: int | None = None) -> list[str]:
        """The new whole lines; with ``end``, all that is left before that offset."""
        size = self._size if end is None else end
        start = max(self._offset, size - MAX_BYTES)
        data = os.pread(self.file.fileno(), size - start, start) if size > start else b""
        skipped = start > self._offset
        self._offset = max(self._offset, size)
        *whole, self._unfinished = ((b"" if skipped else self._unfinished) + data).split(b"\n")
        if end is not None:
            whole.append(self._unfinished)
        self._unfinished = self._unfinished[-MAX_BYTES:] if end is None else b""
        if skipped:
            whole[:1] = [b"[...]"]
        lines = (_without_bar(line.removesuffix(b"\r")) for line in whole)
        return [line.decode(errors="replace") for line in lines if line]

    def rest(self) -> list[str]:
        self.measure()
        return self.lines(end=self._size)

    def close(self) -> None:
        self.file.close()


def _without_bar(line: bytes) -> bytes:
    """A line that was drawn over is a progress bar, but a print may have landed behind it."""
    _, redrawn, last = line.rpartition(b"\r")
    bar = _TQDM.match(last) if redrawn else None
    return last[bar.end() :].replace(b"\x1b[A", b"") if bar else last


class Phase(Enum):
    LOADING = auto()
    LOADED = auto()
    WORKING = auto()
    IDLE = auto()


class WorkerProcess:
    def __init__(
        self, channel: Channel, child: Child | None, output: LogTail | None = None
    ) -> None:
        """``child`` is ``None`` for a calling process that we have not started, and never kill."""
        self.channel, self._child = channel, child
        self.output = output
        """What a worker prints outside a trial. A calling process prints where python would."""
        self.is_accepted = False
        """Whether its trial's result may count, whatever is found out about the others."""
        self._is_lingering = False
        self.phase = Phase.LOADING
        self.lease: Lease | None = None
        self.progress = (0, 0)
        self.trial_began: float | None = None
        """While the objective runs."""
        self.verdict: tuple[Lease, Failure] | None = None
        """How its trial is to end once it is killed: after a timeout, or another rank's error."""
        self.rank_ended: RankEnded | None = None
        self.stop_requested = False
        """Whether its death would be our doing, and no fault of its trial."""
        self.unconnected_since: float | None = None
        """While the database has no connection left for it."""
        self.log: LogTail | None = None
        self._kill_at: float | None = None
        self._activity: tuple[LiveProgress, float] | None = None

    @classmethod
    def start(cls, requests: socket.socket, launch: Launch) -> WorkerProcess:
        """Ask a fork server for one. The options may hold a password, so they go over a socket."""
        is_worker = launch.workers is None
        output = LogTail(tempfile.TemporaryFile("a+b")) if is_worker else None  # noqa: SIM115
        child = Child(requests, output.file.fileno() if output else None)
        child.channel.send(launch)
        return cls(child.channel, child, output)

    @property
    def is_caller(self) -> bool:
        return self.output is None

    @property
    def can_be_killed(self) -> bool:
        return self._child is not None

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else os.getppid()

    @property
    def channels(self) -> list[Channel]:
        return [self.channel, *([self._child.status] if self._child else [])]

    @property
    def activity(self) -> LiveProgress | None:
        """The last one heard, moved on by the time since."""
        if self._activity is None:
            return None
        activity, heard_at = self._activity
        age = time.monotonic() - heard_at
        elapsed, eta = activity.elapsed_seconds, activity.eta_seconds
        return replace(
            activity,
            elapsed_seconds=None if elapsed is None else elapsed + age,
            eta_seconds=eta if not eta or age < 1 else eta - age if eta > age else None,
        )

    @activity.setter
    def activity(self, activity: LiveProgress | None) -> None:
        self._activity = None if activity is None else (activity, time.monotonic())

    def poll(self) -> int | None:
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self.signal_group(signal.SIGKILL)
            if self._child and self._child.poll() is None and self._child.pid is None:
                return -signal.SIGKILL  # It was never forked, as when the fork server has died.
        if self._child is None:
            return -signal.SIGKILL if self.channel.closed else None
        code = self._child.poll()
        return 0 if self._is_lingering else code

    def receive(self) -> list[object]:
        messages = self.channel.receive()
        self._is_lingering |= any(isinstance(message, Lingering) for message in messages)
        return messages

    def kill_in(self, seconds: float, *, is_crash: bool = False) -> None:
        self.stop_requested |= not is_crash
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + seconds)

    def extend_timeout(self, seconds: float) -> None:
        """Time in which its trial could not run."""
        if self.trial_began is not None:
            self.trial_began += seconds

    def cancel_kill(self) -> None:
        self.stop_requested, self._kill_at = False, None

    def send_signal(self, number: int) -> None:
        self._signal(os.kill, number)

    def signal_group(self, number: int) -> None:
        self._signal(os.killpg, number)

    def _signal(self, send: Callable[[int, int], None], number: int) -> None:
        child = self._child
        if child and not self._is_lingering and child.poll() is None and child.pid:
            with suppress(ProcessLookupError, PermissionError):
                send(child.pid, number)

    def close(self) -> None:
        """End it, and whatever it started."""
        if child := self._child:
            self.signal_group(signal.SIGKILL)
            deadline = time.monotonic() + 1  # It may be stuck on a dead file system.
            while child.pid and self.poll() is None and time.monotonic() < deadline:
                time.sleep(0.005)
            if self._is_lingering:
                child.detach()
            child.status.close()
        self.channel.close()
        if self.output:
            self.output.close()
        if self.log:
            self.log.close()


# What a worker's death means for the trial that it held.


@dataclass(frozen=True, kw_only=True)
class WorkerExit:
    worker: int
    failure: Failure | None = None
    """Ends the trial for good: a timeout, or the kernel's kill for memory."""
    only_if: Lease | None = None
    """The trial that timed out. It may have ended after all, and the worker have taken another."""
    crash: str | None = None
    """How the process died, if that is to count against the trial."""
    progress: tuple[int, int] = (0, 0)


def requeue_or_fail(
    session: Session, key: StudyKey, runner: str, worker_exit: WorkerExit
) -> Failure | None:
    """Requeue or fail the dead worker's trial. Returns its failure, if it has ended."""
    for lease, running in leases.held_leases(session, key).items():
        if (lease.runner, lease.worker) != (runner, worker_exit.worker):
            continue
        failure = worker_exit.failure if running and worker_exit.only_if in (None, lease) else None
        with suppress(LeaseLost):
            counts = running and worker_exit.crash and not failure
            if (
                counts
                and leases.count_crash(session, lease, *worker_exit.progress) >= leases.MAX_CRASHES
            ):
                times = f"{leases.MAX_CRASHES} times with no new epoch or checkpoint between"
                reason = f"Its process died {times}, last {worker_exit.crash}."
                failure = Failure(outcome=Outcome.CRASHED, reason=reason)
            if failure:
                leases.fail(session, lease, failure)
                return failure
        leases.release(session, lease)
    return None


class OomKillCounter:
    """Linux kills for memory with a plain SIGKILL. Only a counter tells it from anybody else's."""

    def __init__(self, counter: Path | None = None) -> None:
        self._counter = counter or _find_counter()
        self._count = self._read()
        self._kills: deque[float] = deque(maxlen=256)

    def update(self) -> None:
        count = self._read()
        self._kills.extend([time.monotonic()] * min(max(count - self._count, 0), 256))
        self._count = count

    def explains(self, code: int) -> bool:
        """Each recent kill explains one death."""
        self.update()
        recent = bool(self._kills) and time.monotonic() - self._kills[-1] < 10
        if code == -signal.SIGKILL and recent:
            self._kills.pop()
            return True
        return False

    def _read(self) -> int:
        with suppress(OSError):
            for line in self._counter.read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return 0


def _find_counter() -> Path:
    """Our control group's, so that a kill in somebody else's job is not taken for ours."""
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            folder = Path("/sys/fs/cgroup", controllers, group.lstrip("/"))
            for name in ("memory.events", "memory.oom_control"):
                if group != "/" and (folder / name).exists():
                    return folder / name
    own = Path("/sys/fs/cgroup/memory.events")  # A container sees its own group at the root.
    return own if own.exists() else Path("/proc/vmstat")
