"""A worker's side of the queue: taking a trial, giving it back, and what is left of the budget."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from optuna.trial import FrozenTrial

from .optuna_storage import database_of
from .queue import claims, leases, runners
from .rows import study_rows
from .rows.trial_cache import EVERY
from .rows.trial_rows import read_trials
from .sql.connection import Session
from .worker_storage import WorkerStorage
from .write_buffer import WriteBuffer


class WorkerQueue:
    def __init__(self, storage: WorkerStorage) -> None:
        self.storage, self._key, self._thread = storage, storage.key, storage.thread
        self._database = database_of(storage)
        # What was left, when that was read, and the running trial's epochs that it includes.
        self._left: tuple[claims.StudyLeft, float, int] | None = None

    @property
    def connection_limit_error(self) -> str | None:
        """The server's words, for as long as it has no connection left for this worker."""
        outage = self._thread.outage
        return str(outage) if outage and outage.crowded else None

    def connect(self) -> Future[float]:
        return self._thread.submit(partial(self._database.read, Session.now))

    def free_connection(self) -> None:
        """It never waits for the database."""
        self._database.close_if_idle()

    def claim(
        self,
        runner: str,
        worker: int,
        exhausted: Callable[[list[FrozenTrial]], bool] | None,
        choice: claims.Choice | None = None,
        only_queued: bool = False,
    ) -> Future[WriteBuffer | claims.NoTrial]:
        """See ``claims.claim``."""
        cache = self.storage.cache

        def is_exhausted(session: Session) -> bool:
            cache.refresh(session, EVERY)
            return exhausted is not None and exhausted(cache.trials(EVERY))

        take = partial(
            claims.claim,
            key=self._key,
            runner=runner,
            worker=worker,
            exhausted=is_exhausted if exhausted else None,
            choice=choice,
            only_queued=only_queued,
        )

        def job() -> WriteBuffer | claims.NoTrial:
            lease = self._database.write(take)
            if isinstance(lease, claims.NoTrial):
                return lease
            self._database.read(self.storage.read_study)
            read = partial(read_trials, trial_ids=[lease.trial_id], curves=lease.attempt > 1)
            (trial,) = self._database.read(read)
            return WriteBuffer(self._database, lease, trial, sampling=exhausted is not None)

        return self._thread.submit(job)

    def begin(self, buffer: WriteBuffer) -> None:
        self.storage.buffer = buffer

    def end(self) -> None:
        """Put the trial back in the queue, or leave it paused, unless it has ended."""
        buffer, self.storage.buffer = self.storage.buffer, None
        if buffer is not None and not buffer.ended:
            self._thread.submit(buffer.flush)
            give_back = (
                partial(claims.pause, changes=buffer.pause) if buffer.pause else leases.release
            )
            self._thread.wait(self.storage.fenced(partial(give_back, lease=buffer.lease)))

    def release_sampling_lock(self, buffer: WriteBuffer) -> None:
        """Let the next trial draw its parameters. Any thread may call this."""
        if buffer.sampling:
            buffer.sampling = False
            release = partial(leases.release_sampling_lock, lease=buffer.lease)
            self._thread.submit(buffer.flush)
            self._thread.submit(partial(self._database.write, release))

    def study_left(self) -> claims.StudyLeft:
        """During a trial, as last read, less the seconds and its own epochs since."""
        buffer = self.storage.buffer

        def read(session: Session) -> None:
            own = leases.epochs_of(session, buffer.lease) if buffer else 0
            self._left = claims.read_study_left(session, self._key), time.monotonic(), own

        self.storage.refresh(read, self)
        if self._left is None:
            self._thread.wait(partial(self._database.read, read))
        assert self._left is not None
        left, read_at, own = self._left
        if left.epochs is not None and buffer:
            left = replace(left, epochs=left.epochs - max(buffer.progress[0] - own, 0))
        if left.seconds is not None:
            left = replace(left, seconds=max(left.seconds - (time.monotonic() - read_at), 0.0))
        return left

    def prune_paused(self, reasons: Mapping[int, str]) -> list[FrozenTrial]:
        """Returns those that it has ended. During a trial it leaves them, in an outage."""
        ended: list[FrozenTrial] = []

        def prune(session: Session) -> list[FrozenTrial]:
            study_rows.name_of(session, self._key.study_id, lock=True)
            return claims.prune(session, self._key, reasons)

        def job() -> None:
            ended.extend(self._database.write(prune))

        self.storage.forget_reads()
        if self.storage.buffer is None:
            self._thread.wait(job)
        elif not self._thread.is_lagging:
            self._thread.wait_briefly(job)
        return ended

    def stop_study(self) -> None:
        stop = partial(runners.request_stop, key=self._key, level=runners.Stop.STUDY)
        self._thread.wait(self.storage.fenced(stop))
