"""The runner's heartbeat, and the supervisor's other database work.

It has a thread of its own, so that a database that hangs stops neither the display nor a signal.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...storage.errors import Unavailable
from ...storage.overview import OverviewReader
from ...storage.queue import leases, runners
from ...storage.queue.leases import Lease
from ...storage.queue.runners import Heartbeat, Runner, Stop
from ...storage.rows.study_rows import StudyKey
from ...storage.snapshots import Counts, Overview, WorkerStatus
from ...storage.sql.connection import Database, Session
from .retention import CheckpointRetention

T = TypeVar("T")

# Without an answer for this long, the display speaks of an outage.
SILENCE_SECONDS = 5.0
# Long enough for a runner to find that its connection is dead, and to open another.
RECONNECT_SECONDS = 25.0
FORGET_SECONDS = 24 * 3600.0


@dataclass(frozen=True, kw_only=True)
class StudySnapshot:
    overview: Overview
    stop: Stop
    held: frozenset[Lease]
    """Those of running trials."""
    began_at: float

    def lacks(self, lease: Lease, granted_before: float) -> bool:
        return granted_before < self.began_at and lease not in self.held


class HeartbeatThread:
    def __init__(
        self,
        database: Database,
        key: StudyKey,
        runner: Runner,
        folder: Path,
        wake: Callable[[], None],
    ) -> None:
        self.runner = runner
        self.workers: tuple[WorkerStatus, ...] = ()
        """What the next heartbeat will say of them."""
        self.snapshot: StudySnapshot | None = None
        self.error: Exception | None = None
        """Why it has given up."""
        self.requeued: deque[Lease] = deque()
        self._database, self._key, self._wake_main = database, key, wake
        self._interval = min(1.0, runner.lease_seconds / 5)
        self._reader = OverviewReader(key)
        self._retention = CheckpointRetention(key.study_id, folder)
        self._retention_counts: Counts | None = None
        self._jobs: deque[tuple[Callable[[Session], Any], Future[Any]]] = deque()
        self._wakeup, self._awaited = threading.Event(), threading.Event()
        self._closing = False
        self._deadline: float | None = None
        self._outage: str | None = None
        now = time.monotonic()
        self._answered_at = self._heartbeat_at = self._in_contact_since = self._looked_at = now
        self._thread = threading.Thread(target=self._run, name="trialyard-heartbeat", daemon=True)
        self._thread.start()

    @property
    def seconds_left(self) -> float | None:
        """Of ``--timeout``, which counts from ``start_clock``."""
        if self._deadline is None:
            return self.runner.seconds_left
        return max(0.0, self._deadline - time.monotonic())

    @property
    def is_out_of_time(self) -> bool:
        return self._deadline is not None and not self.seconds_left

    def start_clock(self) -> None:
        if self._deadline is None and self.runner.timeout_seconds is not None:
            self._deadline = time.monotonic() + (self.runner.seconds_left or 0.0)

    @property
    def outage(self) -> str | None:
        if self._outage is None and time.monotonic() - self._answered_at > SILENCE_SECONDS:
            return "The database is not answering."
        return self._outage

    def submit(self, job: Callable[[Session], T]) -> Future[T]:
        """One transaction, tried until the database takes it."""
        future: Future[T] = Future()
        self._jobs.append((job, future))
        self.wake(is_awaited=True)
        return future

    def wake(self, *, is_awaited: bool = False) -> None:
        if is_awaited:
            self._awaited.set()
        self._wakeup.set()

    def close(self) -> None:
        """Give back what the runner still holds, and leave the study. See ``closed``."""
        self._closing = True
        self.wake(is_awaited=True)

    def closed(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        self._retention.close(wait=False)

    def _run(self) -> None:
        while True:
            self._wakeup.clear()
            self._awaited.clear()
            closing, began = self._closing, time.monotonic()
            try:
                self._cycle(closing)
                self._outage, self._answered_at = None, time.monotonic()
            except Unavailable as error:
                self._outage, closing = str(error), False
            except Exception as error:
                self.error, closing = error, True
            if closing:
                self._retention.close(wait=True)
                self._wake_main()
                return
            # However fast trials end, this thread is busy for a part of the time only.
            self._awaited.wait(min(0.25 + 2 * (time.monotonic() - began), self._interval / 2))
            self._wakeup.wait(max(0.0, began + self._interval - time.monotonic()))

    def _cycle(self, closing: bool) -> None:
        database, key = self._database, self._key
        runner = replace(self.runner, workers=self.workers, seconds_left=self.seconds_left)
        if closing:
            self._do_jobs()
            self._write(self._leave)
        elif time.monotonic() - self._heartbeat_at >= self._interval / 2:
            self._heartbeat_at = time.monotonic()
            self._write(lambda session: runners.write_heartbeat(session, key, runner))
        self._do_jobs()
        began_at = time.monotonic()
        held = database.read(lambda session: leases.held_leases(session, key))
        seen = database.read(lambda session: runners.heartbeats(session, key))
        self._requeue_expired(held, seen)
        overview = database.read(self._reader.read)
        ended = replace(overview.counts, running=0, waiting=0)
        if ended != self._retention_counts:
            ranking, workers = self._reader.ranking, max(len(overview.workers), len(runner.workers))
            database.read(lambda session: self._retention.apply(session, ranking, workers))
            self._retention_counts = ended
        self.snapshot = StudySnapshot(
            overview=overview,
            stop=next((s.stop for s in seen if s.runner.id == runner.id), Stop.NO),
            held=frozenset(lease for lease, running in held.items() if running),
            began_at=began_at,
        )
        self._wake_main()

    def _do_jobs(self) -> None:
        while self._jobs:
            job, future = self._jobs[0]
            future.set_result(self._write(job))
            self._jobs.popleft()

    def _write(self, job: Callable[[Session], T]) -> T:
        """After a lost answer it is repeated at once. If the whole cycle began again instead, a
        connection that loses every second answer would always lose the same write's.
        """
        try:
            return self._database.write(job)
        except Unavailable as error:
            if not error.unconfirmed:
                raise
        return self._database.write(job)

    def _leave(self, session: Session) -> None:
        for lease in leases.held_leases(session, self._key):
            if lease.runner == self.runner.id:
                leases.release(session, lease)
        runners.remove(session, self.runner.id)

    def _requeue_expired(self, held: Mapping[Lease, bool], seen: Sequence[Heartbeat]) -> None:
        """``held`` must be read first: a runner is listed before it holds anything.

        A lease that ran out during an outage says nothing about its holder. So we take none until
        we have been in unbroken contact with the database for long enough that it could be renewed.
        """
        now, write = time.monotonic(), self._database.write
        if self._outage or now - self._looked_at > self._interval + 2.0:
            self._in_contact_since = now
        self._looked_at, contact = now, now - self._in_contact_since
        gone = [
            each
            for each in seen
            if each.runner.id != self.runner.id
            if each.dead
            or (each.expired and contact >= min(each.runner.lease_seconds, RECONNECT_SECONDS))
        ]
        alive = {each.runner.id for each in seen if each not in gone}
        for lease, running in held.items():
            is_orphan = not (running and lease.runner in alive)
            if is_orphan and write(partial(leases.release, lease=lease)):
                self.requeued.append(lease)
        for each in gone:
            if each.dead or each.silent_seconds > FORGET_SECONDS:
                write(partial(runners.remove, runner_id=each.runner.id))
