"""Optuna's storage inside a worker: fenced by its lease, and outside of the epoch's time.

The running trial lives in memory, and a thread writes its changes four times a second. Drawing a
parameter and ending the trial wait for the database. Everything else waits a moment at most, and
then goes on with what was last read. What the policy reads at every epoch is read at the claim,
after this worker's own writes, and otherwise twice a second. So with one worker it is always
current, and no clock sways the study.
"""

from __future__ import annotations

import copy
import json
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.engine import URL

from .database_thread import DatabaseThread
from .errors import Interrupted, LeaseLost, WaitState
from .optuna_storage import Storage
from .queue import leases
from .rows import study_rows
from .rows.study_rows import StudyKey
from .rows.trial_cache import EVERY, States, StudyCache, as_states
from .rows.trial_rows import Changes
from .sql.connection import Database, Session, check_size
from .sql.encoding import store_distribution, store_json
from .write_buffer import WriteBuffer

T = TypeVar("T")

FRESH_SECONDS = 0.5
# A report after this long is stored before training goes on, which then costs next to nothing.
SLOW_EPOCH_SECONDS = 1.0


class WorkerStorage(Storage):
    def __init__(
        self, url: URL, key: StudyKey, directions: list[StudyDirection], waits: WaitState
    ) -> None:
        self.key = key
        self.buffer: WriteBuffer | None = None
        """The running trial. ``WorkerQueue`` hands it over."""
        self.cache = StudyCache(key.study_id, keeps_waiting=True)
        self._database = Database(url)  # The supervisor has checked the schema.
        self._caches = {key.study_id: self.cache}
        self._joined, self._waits = (key, [each.name for each in directions]), waits
        self._study_attrs: dict[study_rows.Attributes, dict[str, Any]] = {}
        self._read_at: dict[object, float] = {}
        self._reported_at = time.monotonic()
        self.thread = DatabaseThread(self._flush, self._on_wait)

    def read_study(self, session: Session) -> None:
        """Read all that a trial needs to get through an outage."""
        self.cache.refresh(session, EVERY, queue=False)
        for kind in (study_rows.user_attrs, study_rows.system_attrs):
            self._study_attrs[kind] = kind.get(session, self.key.study_id)
        self._read_at = dict.fromkeys([self.cache, study_rows.system_attrs], time.monotonic())

    def refresh(self, read: Callable[[Session], None], what: object = None) -> None:
        """During a trial, read if the database answers soon, unless ``what`` was just read."""
        job = partial(self._database.read, read)
        age = time.monotonic() - self._read_at.get(what, -math.inf)
        if self.buffer is None or self.buffer.sampling:
            self.thread.wait(job)
        elif age >= FRESH_SECONDS and not self.thread.is_lagging:
            self.thread.wait_briefly(job)
            if what is not None:
                self._read_at[what] = time.monotonic()

    def forget_reads(self) -> None:
        """For when this worker changes the study."""
        self._read_at = {}

    def fenced(self, work: Callable[[Session], T]) -> Callable[[], T]:
        """A job that writes, but only while this worker holds its trial, if it has one."""
        buffer = self.buffer if self.buffer and not self.buffer.ended else None
        self.forget_reads()

        def write(session: Session) -> T:
            if buffer is not None:
                study_rows.name_of(session, self.key.study_id, lock=True)
                try:
                    leases.hold(session, buffer.lease)
                except LeaseLost:
                    buffer.lost = True
                    raise
            return work(session)

        return partial(self._database.write, write)

    def known_trials(self, *states: TrialState) -> list[FrozenTrial]:
        """As last read, and without the queue. Without states, all of them."""
        return self.cache.trials(as_states(states or None), queue=False)

    def get_trial(self, trial_id: int) -> FrozenTrial:
        if self.buffer and trial_id == self.buffer.lease.trial_id:
            return self.buffer.snapshot()
        return super().get_trial(trial_id)

    def _trials(self, study_id: int, states: States, *, queue: bool = True) -> list[FrozenTrial]:
        buffer = self.buffer
        if buffer is None or study_id != self.key.study_id:
            return super()._trials(study_id, states, queue=queue)
        # Only the policy goes without the queue. The user's own reads are always current.
        read = partial(self.cache.refresh, states=states, queue=queue)
        self.refresh(read, None if queue else self.cache)
        return self.cache.trials(states, own=buffer.snapshot(), queue=queue)

    def _get_study_attrs(self, kind: study_rows.Attributes, study_id: int) -> dict[str, Any]:
        if self.buffer is None or study_id != self.key.study_id:
            return super()._get_study_attrs(kind, study_id)

        def read(session: Session) -> None:
            self._study_attrs[kind] = kind.get(session, study_id)

        self.refresh(read, kind if kind is study_rows.system_attrs else None)
        return copy.deepcopy(self._study_attrs[kind])

    def _set_study_attr(
        self, kind: study_rows.Attributes, study_id: int, key: str, value: Any
    ) -> None:
        if self.buffer is None or study_id != self.key.study_id:
            super()._set_study_attr(kind, study_id, key, value)
            return
        stored = json.loads(store_json(value))
        self._study_attrs[kind] = self._study_attrs[kind] | {key: stored}
        self.thread.wait_briefly(self.fenced(lambda s: kind.set(s, study_id, key, stored)))

    def _change(self, trial_id: int, changes: Changes) -> bool:
        buffer = self.buffer
        if not buffer or trial_id != buffer.lease.trial_id or buffer.ended:
            return super()._change(trial_id, changes)
        if changes.state is TrialState.RUNNING:
            return False
        buffer.raise_rejected_write()
        # These checks come first, so that bad values fail here, in the objective.
        for texts in (changes.user_attrs, changes.system_attrs):
            check_size(texts.values(), self._database.max_statement_bytes)
        for name, (_, distribution) in changes.params.items():
            store_distribution(distribution)
            self.cache.check_distribution(self._read, name, distribution)
        buffer.add(changes)
        is_slow = False
        if changes.reports:
            before, self._reported_at = self._reported_at, time.monotonic()
            is_slow = self._reported_at - before >= SLOW_EPOCH_SECONDS
        if changes.params or changes.state is not None:
            # A trial that crashes at the next line must keep its parameters.
            self.thread.wait(buffer.flush)
            if buffer.ended:
                self.forget_reads()
        elif is_slow or self.thread.is_absent:
            self.thread.wait_briefly(buffer.flush)
        buffer.raise_rejected_write()
        return True

    def _read(self, work: Callable[[Session], T]) -> T:
        return self.thread.wait(partial(self._database.read, work))

    def _write(self, work: Callable[[Session], T]) -> T:
        return self.thread.wait(self.fenced(work))

    def _flush(self) -> None:
        if buffer := self.buffer:
            buffer.flush()

    def _on_wait(self, seconds: float) -> None:
        self._waits.seconds += seconds
        if self._waits.interrupted and (buffer := self.buffer) and buffer.in_objective:
            buffer.abandoned = True
            raise Interrupted
