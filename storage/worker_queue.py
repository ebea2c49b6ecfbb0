"""A worker's hold on its study: taking a trial, working under its lease, and giving it back.

What the policy reads is read at the claim, after this worker's own writes, and otherwise twice a
second. So with one worker it is always current, and no clock sways the study. During a trial a read
waits a moment at most, and the trial then goes on with what was last read.
"""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from optuna.trial import FrozenTrial
from sqlalchemy.engine import URL

from .database_thread import DatabaseThread
from .errors import Interrupted, WaitState
from .queue import claims, leases, runners
from .rows import study_rows
from .rows.study_rows import StudyKey
from .rows.trial_cache import EVERY, StudyCache
from .rows.trial_rows import read_trials
from .sql.connection import Database, Session
from .write_buffer import WriteBuffer

T = TypeVar("T")

FRESH_SECONDS = 0.5


class WorkerQueue:
    def __init__(self, url: URL, key: StudyKey, waits: WaitState) -> None:
        self.key, self._waits = key, waits
        self.database = Database(url)  # The supervisor has checked the schema.
        self.buffer: WriteBuffer | None = None
        """The running trial."""
        self.cache = StudyCache(key.study_id, keeps_waiting=True)
        self.study_attrs: dict[study_rows.Attributes, dict[str, Any]] = {}
        self._runner: str | None = None
        self._read_at: dict[object, float] = {}
        # What was left, when that was read, and the running trial's epochs that it includes.
        self._left: tuple[claims.StudyLeft, float, int]
        self.thread = DatabaseThread(self._flush, self._on_wait)

    @property
    def connection_limit_error(self) -> str | None:
        """The server's words, for as long as it has no connection left for this worker."""
        outage = self.thread.outage
        return str(outage) if outage and outage.crowded else None

    def connect(self) -> Future[float]:
        return self.thread.submit(partial(self.database.read, Session.now))

    def free_connection(self) -> None:
        """It never waits for the database."""
        self.database.close_if_idle()

    def close(self) -> None:
        self.thread.shut_down()
        self.free_connection()

    def claim(
        self,
        runner: str,
        worker: int,
        exhausted: Callable[[list[FrozenTrial]], bool] | None,
        choice: claims.Choice | None = None,
        only_queued: bool = False,
    ) -> Future[WriteBuffer | claims.NoTrial]:
        """See ``claims.claim``."""
        self._runner = runner

        def is_exhausted(session: Session) -> bool:
            self.cache.refresh(session, EVERY)
            return exhausted is not None and exhausted(self.cache.trials(EVERY))

        take = partial(claims.claim, key=self.key, runner=runner, worker=worker, choice=choice)
        take = partial(take, exhausted=is_exhausted if exhausted else None, only_queued=only_queued)

        def job() -> WriteBuffer | claims.NoTrial:
            answer = self.database.write(take)
            if answer is claims.NoTrial.NEEDS_CHOICE or choice is None:
                self.forget_reads()  # Otherwise the study was read for the choice, just now.
            if answer is claims.NoTrial.NEEDS_CHOICE:
                self.database.read(self._read_study)
            if isinstance(answer, claims.NoTrial):
                return answer
            trial = self.database.read(partial(self._read_claimed, lease=answer))
            return WriteBuffer(self.database, answer, trial, sampling=exhausted is not None)

        return self.thread.submit(job)

    def begin(self, buffer: WriteBuffer) -> None:
        self.buffer = buffer

    def end(self) -> None:
        """Put the trial back in the queue, or leave it paused, unless it has ended."""
        buffer, self.buffer = self.buffer, None
        self.forget_reads()
        if buffer is not None and not buffer.ended:
            self.thread.submit(buffer.flush)
            give_back = partial(leases.release, lease=buffer.lease, pause=buffer.pause)
            self.thread.wait(self.fenced(give_back))

    def release_sampling_lock(self, buffer: WriteBuffer) -> None:
        """Let the next trial draw its parameters. Any thread may call this."""
        if buffer.sampling:
            buffer.sampling = False
            release = partial(leases.release_sampling_lock, lease=buffer.lease)
            self.thread.submit(buffer.flush)
            self.thread.submit(partial(self.database.write, release))

    def study_left(self) -> claims.StudyLeft:
        """During a trial, as last read, less the seconds and its own epochs since."""
        buffer = self.buffer
        self.refresh(partial(self._read_left, lease=buffer.lease if buffer else None), self)
        left, read_at, own = self._left
        if left.epochs is not None and buffer:
            left = replace(left, epochs=left.epochs - max(buffer.progress[0] - own, 0))
        if left.seconds is not None:
            left = replace(left, seconds=max(left.seconds - (time.monotonic() - read_at), 0.0))
        return left

    def prune_paused(self, reasons: Mapping[int, str]) -> list[FrozenTrial]:
        """Returns those that it has ended. During a trial it leaves them, in an outage."""
        ended: list[FrozenTrial] = []

        def job() -> None:
            ended.extend(self.database.write(partial(claims.prune, key=self.key, reasons=reasons)))

        self.forget_reads()
        if self.buffer is None:
            self.thread.wait(job)
        elif not self.thread.is_lagging:
            self.thread.wait_briefly(job)
        return ended

    def stop_study(self) -> None:
        stop = partial(runners.request_stop, key=self.key, level=runners.Stop.STUDY)
        self.thread.wait(self.fenced(stop))

    def refresh(self, read: Callable[[Session], None], what: object = None) -> None:
        """Read, unless ``what`` was just read. In a trial, only if the database answers soon."""
        job, is_sampling = partial(self.database.read, read), self.buffer and self.buffer.sampling
        if self._is_fresh(what) and not is_sampling:
            return
        if self.buffer is None or is_sampling:
            self.thread.wait(job)
        elif not self.thread.is_lagging:
            self.thread.wait_briefly(job)
            if what is not None:
                self._read_at[what] = time.monotonic()

    def forget_reads(self) -> None:
        """For when this worker changes the study."""
        self._read_at = {}

    def fenced(self, work: Callable[[Session], T]) -> Callable[[], T]:
        """A job that writes, but only while this worker holds its trial, if it has one."""
        self.forget_reads()
        writer = self.buffer if self.buffer and not self.buffer.ended else self.database
        return partial(writer.write, work)

    def _is_fresh(self, what: object) -> bool:
        return time.monotonic() - self._read_at.get(what, -math.inf) < FRESH_SECONDS

    def _read_study(self, session: Session, lease: leases.Lease | None = None) -> None:
        """All that the policy needs for a choice, and a trial to get through an outage."""
        if not self._is_fresh(self.cache):
            self.cache.refresh(session, EVERY, queue=False)
            for kind in (study_rows.user_attrs, study_rows.system_attrs):
                self.study_attrs[kind] = kind.get(session, self.key.study_id)
            self._read_at = dict.fromkeys([self.cache, study_rows.system_attrs], time.monotonic())
        self._read_left(session, lease)
        self._read_at[self] = time.monotonic()

    def _read_claimed(self, session: Session, lease: leases.Lease) -> FrozenTrial:
        self._read_study(session, lease)
        return read_trials(session, [lease.trial_id], curves=lease.attempt > 1)[0]

    def _read_left(self, session: Session, lease: leases.Lease | None) -> None:
        left = claims.read_study_left(session, self.key, self._runner)
        own = leases.epochs_of(session, lease) if lease and left.epochs is not None else 0
        self._left = left, time.monotonic(), own

    def _flush(self) -> None:
        if buffer := self.buffer:
            buffer.flush()

    def _on_wait(self, seconds: float) -> None:
        self._waits.seconds += seconds
        if self._waits.interrupted and (buffer := self.buffer) and buffer.in_objective:
            buffer.abandoned = True
            raise Interrupted
