"""Optuna's storage interface inside a worker, kept outside of the epoch's time.

The running trial lives in its write buffer, whose changes a thread writes four times a second.
Drawing a parameter and ending the trial wait for the database.
"""

import json
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.engine import URL

from .attrs import CONFIRMS
from .optuna_storage import Storage
from .rows import study_rows
from .rows.trial_cache import States, as_states
from .rows.trial_rows import Changes
from .sql.connection import Database, Session, check_size
from .sql.encoding import store_distribution, store_json
from .sql.schema import open_database
from .sql.url import seal, unseal
from .worker_queue import WorkerQueue

T = TypeVar("T")

# A report after this long is stored before training goes on, which then costs next to nothing.
SLOW_EPOCH_SECONDS = 1.0


class WorkerStorage(Storage):
    def __init__(self, queue: WorkerQueue, directions: Sequence[str]) -> None:
        self._queue, self._thread, self._database = queue, queue.thread, queue.database
        self._caches, self._joined = {queue.key.study_id: queue.cache}, (queue.key, directions)
        self._reported_at = time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        """A trial may land in a file that others can read, as among a model's hyperparameters."""
        return _CopiedStorage, seal(self._database.url)

    def known_trials(self, *states: TrialState) -> list[FrozenTrial]:
        """As last read, and without the queue. Without states, all of them."""
        return self._queue.cache.trials(as_states(states or None), queue=False)

    def get_trial(self, trial_id: int) -> FrozenTrial:
        if (buffer := self._queue.buffer) and trial_id == buffer.lease.trial_id:
            return buffer.snapshot()
        return super().get_trial(trial_id)

    def _trials(self, study_id: int, states: States, *, queue: bool = True) -> list[FrozenTrial]:
        if study_id != self._queue.key.study_id:
            return super()._trials(study_id, states, queue=queue)
        # Only the policy goes without the queue. The user's own reads are always current.
        read = partial(self._queue.cache.refresh, states=states, queue=queue)
        self._queue.refresh(read, None if queue else self._queue.cache)
        own = self._queue.buffer.snapshot() if self._queue.buffer else None
        trials = self._queue.cache.trials(states, own=own, queue=queue)
        if own and (setting := own.user_attrs.get(CONFIRMS)) is not None:
            # An objective that skips repeated settings would return another seed's value.
            alike = (t for t in trials if t.user_attrs.get(CONFIRMS) == setting)
            hidden = {t.number for t in alike} - {own.number}
            return [t for t in trials if t.number not in hidden]
        return trials

    def _get_study_attrs(self, kind: study_rows.Attributes, study_id: int) -> dict[str, Any]:
        if study_id != self._queue.key.study_id:
            return super()._get_study_attrs(kind, study_id)

        def read(session: Session) -> None:
            self._queue.study_attrs[kind] = kind.get(session, study_id)

        self._queue.refresh(read, kind if kind is study_rows.system_attrs else None)
        return dict(self._queue.study_attrs[kind])  # A study makes a deep copy for the user.

    def _set_study_attr(
        self, kind: study_rows.Attributes, study_id: int, key: str, value: Any
    ) -> None:
        if self._queue.buffer is None or study_id != self._queue.key.study_id:
            super()._set_study_attr(kind, study_id, key, value)
            return
        stored = json.loads(store_json(value))
        self._queue.study_attrs[kind] = self._queue.study_attrs[kind] | {key: stored}
        self._thread.wait_briefly(self._queue.fenced(lambda s: kind.set(s, study_id, key, stored)))

    def _change(self, trial_id: int, changes: Changes) -> bool:
        buffer = self._queue.buffer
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
            self._queue.cache.check_distribution(self._read, name, distribution)
        buffer.add(changes)
        is_slow = False
        if changes.reports:
            before, self._reported_at = self._reported_at, time.monotonic()
            is_slow = self._reported_at - before >= SLOW_EPOCH_SECONDS
        if changes.params or changes.state is not None:
            # A trial that crashes at the next line must keep its parameters.
            self._thread.wait(buffer.flush)
            if buffer.ended:
                self._queue.forget_reads()
        elif is_slow or self._thread.is_absent:
            self._thread.wait_briefly(buffer.flush)
        buffer.raise_rejected_write()
        return True

    def _read(self, work: Callable[[Session], T]) -> T:
        return self._thread.wait(partial(self._database.read, work))

    def _write(self, work: Callable[[Session], T]) -> T:
        return self._thread.wait(self._queue.fenced(work))


class _CopiedStorage(Storage):
    """It connects only when it is used, so a file that holds a trial loads without the database."""

    def __init__(self, url: URL, sealed: bytes) -> None:
        self._sealed, self._caches = (url, sealed), {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _CopiedStorage, self._sealed

    @cached_property
    def _database(self) -> Database:  # type: ignore[override]
        return open_database(unseal(*self._sealed))
