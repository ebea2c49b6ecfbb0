"""The storage inside a worker: fenced by its lease, and in no hurry when the database is away.

The running trial lives in memory, and a background thread writes its changes to the database.
Drawing a parameter and ending the trial wait for the database. Everything else waits a moment at
most, and then goes on with what was last read.
"""

from __future__ import annotations

import copy
import json
import math
import threading
import time
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.engine import URL

from .errors import Interrupted, LeaseLost, WaitState
from .optuna_storage import Storage
from .queue import claims, leases, runners
from .queue.leases import Lease
from .rows import study_rows
from .rows.study_rows import StudyKey
from .rows.trial_cache import ENDED, StudyCache, as_states
from .rows.trial_rows import Changes, read_trials
from .sql.connection import Database, Session
from .sql.encoding import store_distribution, store_json
from .write_buffer import RetryExecutor, WriteBuffer

T = TypeVar("T")

# The longest that training waits for the database, once for each outage.
BRIEF_WAIT_SECONDS = 1.0
# Attributes travel with the next report, or after this long.
FLUSH_INTERVAL_SECONDS = 1.0


class WorkerStorage(Storage):
    def __init__(
        self, url: URL, key: StudyKey, directions: list[StudyDirection], waits: WaitState
    ) -> None:
        self._database = Database(url)  # The supervisor has checked the schema.
        self._caches = {key.study_id: StudyCache(key.study_id, keeps_paused=True)}
        self._key = key
        self._directions = directions
        self._executor = RetryExecutor()
        self._study_attrs: dict[study_rows.Attributes, dict[str, Any]] = {}
        self._buffer: WriteBuffer | None = None
        self._waits = waits
        self._is_shut_down = False
        self._study_left: claims.StudyLeft | None = None
        threading.Thread(
            target=self._flush_periodically, name="trialyard-flush", daemon=True
        ).start()

    def connect(self) -> Future[float]:
        return self._executor.submit(lambda: self._database.read(Session.now))

    def shut_down(self) -> None:
        """End its threads, for a process that goes on without it."""
        self._is_shut_down = True
        self._executor.shut_down()
        self.free_connection()

    def free_connection(self) -> None:
        """Unlike ``close``, it never waits for the database."""
        self._database.close_if_idle()

    def claim(
        self,
        runner: str,
        worker: int,
        exhausted: Callable[[list[FrozenTrial]], bool] | None,
        choice: claims.Choice | None = None,
        only_queued: bool = False,
    ) -> Future[WriteBuffer | claims.NoTrial]:
        """Take a trial, and read all that it needs to get through an outage."""
        key, cache, every = self._key, self._cache(self._key.study_id), as_states(None)

        def is_exhausted(session: Session) -> bool:
            cache.refresh(session, every)
            return exhausted is not None and exhausted(cache.trials(every))

        def take(session: Session) -> Lease | claims.NoTrial:
            check = is_exhausted if exhausted else None
            return claims.claim(
                session,
                key,
                runner=runner,
                worker=worker,
                exhausted=check,
                choice=choice,
                only_queued=only_queued,
            )

        def prepare(session: Session, lease: Lease) -> WriteBuffer:
            cache.refresh(session, ENDED)
            for kind in (study_rows.user_attrs, study_rows.system_attrs):
                self._study_attrs[kind] = kind.get(session, key.study_id)
            trial = read_trials(session, [lease.trial_id], curves=lease.attempt > 1)[0]
            buffer = WriteBuffer(self._database, lease, trial, sampling=exhausted is not None)
            buffer.earlier_reports, trial.intermediate_values = trial.intermediate_values, {}
            return buffer

        def job() -> WriteBuffer | claims.NoTrial:
            answer = self._database.write(take)
            if isinstance(answer, claims.NoTrial):
                return answer
            return self._database.read(lambda session: prepare(session, answer))

        return self._executor.submit(job)

    @property
    def crowding(self) -> str | None:
        """The server's words, for as long as it has no connection left for this worker."""
        outage = self._executor.outage
        return str(outage) if outage and outage.crowded else None

    def begin(self, buffer: WriteBuffer) -> None:
        self._buffer = buffer

    def end(self) -> None:
        """Put the trial back in the queue, or leave it paused, unless it has ended."""
        buffer, self._buffer = self._buffer, None
        if buffer is not None and not buffer.ended:
            self._executor.submit(buffer.flush)
            if buffer.pause is None:
                self._write(lambda session: leases.release(session, buffer.lease))
            else:
                self._write(partial(claims.pause, lease=buffer.lease, changes=buffer.pause))

    def study_left(self) -> claims.StudyLeft:
        """During a trial, as last read if the database does not answer soon."""

        def refresh(session: Session) -> None:
            self._study_left = claims.read_study_left(session, self._key)

        if self._buffer is None or self._study_left is None:
            self._read(refresh)
        else:
            self._try(lambda: self._database.read(refresh))
        assert self._study_left is not None
        return self._study_left

    def prune_paused(self, reasons: Mapping[int, str]) -> list[FrozenTrial]:
        """Returns those that it has ended. During a trial it leaves them, in an outage."""
        ended: list[FrozenTrial] = []

        def prune(session: Session) -> list[FrozenTrial]:
            study_rows.name_of(session, self._key.study_id, lock=True)
            return claims.prune(session, self._key, reasons)

        def job() -> None:
            ended.extend(self._database.write(prune))

        if self._buffer is None:
            self._wait(self._executor.submit(job))
        else:
            self._try(job)
        return ended

    def release_sampling_lock(self, buffer: WriteBuffer) -> None:
        """Let the next trial draw its parameters. Any thread may call this."""
        if buffer.sampling:
            buffer.sampling = False
            self._executor.submit(buffer.flush)
            self._executor.submit(
                lambda: self._database.write(
                    lambda s: leases.release_sampling_lock(s, buffer.lease)
                )
            )

    def known_trials(self, *states: TrialState) -> list[FrozenTrial]:
        """As last read. Without states, all of them."""
        return self._cache(self._key.study_id).trials(as_states(states or None))

    def stop_study(self) -> None:
        self._write(lambda session: runners.request_stop(session, self._key, runners.Stop.STUDY))

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        if study_id == self._key.study_id:
            return list(self._directions)
        return super().get_study_directions(study_id)

    def get_trial(self, trial_id: int) -> FrozenTrial:
        if self._buffer and trial_id == self._buffer.lease.trial_id:
            return self._buffer.snapshot()
        return super().get_trial(trial_id)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        buffer = self._buffer
        if buffer is None or study_id != self._key.study_id:
            return super().get_all_trials(study_id, deepcopy, states)
        cache, wanted = self._cache(study_id), as_states(states)
        self._try(lambda: self._database.read(lambda session: cache.refresh(session, wanted)))
        trials = cache.trials(wanted, own=buffer.snapshot())
        return copy.deepcopy(trials) if deepcopy else trials

    def _get_study_attrs(self, kind: study_rows.Attributes, study_id: int) -> dict[str, Any]:
        if self._buffer is None or study_id != self._key.study_id:
            return super()._get_study_attrs(kind, study_id)

        def refresh(session: Session) -> None:
            self._study_attrs[kind] = kind.get(session, study_id)

        self._try(lambda: self._database.read(refresh))
        return copy.deepcopy(self._study_attrs[kind])

    def _set_study_attr(
        self, kind: study_rows.Attributes, study_id: int, key: str, value: Any
    ) -> None:
        if self._buffer is None or study_id != self._key.study_id:
            super()._set_study_attr(kind, study_id, key, value)
            return
        stored = json.loads(store_json(value))
        self._study_attrs[kind] = self._study_attrs[kind] | {key: stored}
        job = self._fenced(lambda session: kind.set(session, study_id, key, stored))
        self._wait_briefly(self._executor.submit(job))

    def _change(self, trial_id: int, changes: Changes) -> bool:
        buffer = self._buffer
        if not buffer or trial_id != buffer.lease.trial_id or buffer.ended:
            return super()._change(trial_id, changes)
        if changes.state is TrialState.RUNNING:
            return False
        buffer.raise_rejected_write()
        for name, (_, distribution) in changes.params.items():
            self._check_distribution(name, distribution)
        buffer.add(changes)
        if changes.params or changes.state is not None:
            # No checkpoint may be written for parameters that the database does not have.
            self._wait(self._executor.submit(buffer.flush))
        elif changes.reports or self._executor.forked:
            self._wait_briefly(self._executor.submit(buffer.flush))
        buffer.raise_rejected_write()
        return True

    def _check_distribution(self, name: str, distribution: BaseDistribution) -> None:
        store_distribution(distribution)  # So that bad choices fail here, in the objective.
        cache = self._cache(self._key.study_id)
        self._read(lambda session: cache.check_distribution(session, name, distribution))

    def _read(self, work: Callable[[Session], T]) -> T:
        return self._wait(self._executor.submit(lambda: self._database.read(work)))

    def _write(self, work: Callable[[Session], T]) -> T:
        return self._wait(self._executor.submit(self._fenced(work)))

    def _fenced(self, work: Callable[[Session], T]) -> Callable[[], T]:
        buffer = self._buffer if self._buffer and not self._buffer.ended else None

        def fenced(session: Session) -> T:
            if buffer is not None:
                study_rows.name_of(session, self._key.study_id, lock=True)
                try:
                    leases.hold(session, buffer.lease)
                except LeaseLost:
                    buffer.lost = True
                    raise
            return work(session)

        return lambda: self._database.write(fenced)

    def _try(self, job: Callable[[], None]) -> None:
        """Read, if the database answers soon. Under the sampling lock, always wait for it."""
        if self._buffer and self._buffer.sampling:
            self._wait(self._executor.submit(job))
        elif not self._executor.lagging:
            self._wait_briefly(self._executor.submit(job))

    def _wait(self, future: Future[T]) -> T:
        self._is_done_within(future, math.inf)
        return future.result()

    def _wait_briefly(self, future: Future[None]) -> None:
        if not self._executor.lagging and self._is_done_within(future, BRIEF_WAIT_SECONDS):
            future.result()
        else:
            self._executor.give_up_on(future)

    def _is_done_within(self, future: Future[Any], seconds: float) -> bool:
        began = last = time.monotonic()
        while not wait([future], 0.1).done:
            before, last = last, time.monotonic()
            self._waits.seconds += last - before
            if self._waits.interrupted and (buffer := self._buffer) and buffer.in_objective:
                buffer.abandoned = True
                raise Interrupted
            if last - began >= seconds:
                return False
        return True

    def _flush_periodically(self) -> None:
        while not self._is_shut_down:
            time.sleep(FLUSH_INTERVAL_SECONDS)
            buffer = self._buffer
            if buffer is not None and buffer.has_pending and not self._executor.lagging:
                self._executor.submit(buffer.flush)
