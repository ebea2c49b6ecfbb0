"""What a worker's death means for the trial that it held."""

from __future__ import annotations

import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...storage.attrs import Outcome
from ...storage.errors import LeaseLost
from ...storage.queue import leases
from ...storage.queue.leases import Failure, Lease
from ...storage.rows.study_identity import StudyKey
from ...storage.sql.connection import Session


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


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"with exit status {code}"
    try:
        return f"by {signal.Signals(-code).name}"
    except ValueError:
        return f"by signal {-code}"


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
