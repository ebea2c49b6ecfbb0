"""A worker's own copy of its trial, and the changes that the database has yet to take."""

from __future__ import annotations

import copy
import json
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from typing import Any, TypeVar

from optuna.trial import FrozenTrial

from .errors import LeaseLost, StorageError, Unavailable
from .queue import leases
from .queue.leases import Lease
from .rows.trial_rows import Changes
from .sql.connection import Database


class WriteBuffer:
    def __init__(
        self, database: Database, lease: Lease, trial: FrozenTrial, *, sampling: bool
    ) -> None:
        self.lease = lease
        self.trial = trial
        """Its curve holds this attempt's reports only."""
        self.sampling = sampling
        """Whether other trials wait for this one to draw its parameters."""
        self.progress = (0, 0)
        """Its epochs, and its steps as of the last checkpoint within an epoch."""
        self.earlier_reports: dict[int, float] = {}
        """What its earlier attempts reported."""
        self.in_objective = False
        self.abandoned = False
        """Whether the objective has been told to leave."""
        self.pause: Changes | None = None
        """If the trial is to be left paused: what to write with that."""
        self.lost = False
        self.ended = False
        """Whether the database has taken the result."""
        self._database = database
        self._lock = threading.Lock()
        self._pending = Changes()
        self._in_flight: Changes | None = None
        self._progress_sent = self.progress
        self._rejected_write: StorageError | None = None

    @property
    def has_pending(self) -> bool:
        return self._pending != _NOTHING or self.progress != self._progress_sent

    def snapshot(self) -> FrozenTrial:
        trial = copy.copy(self.trial)
        with self._lock:
            trial.params, trial.distributions = dict(trial.params), dict(trial.distributions)
            trial.user_attrs, trial.system_attrs = dict(trial.user_attrs), dict(trial.system_attrs)
            trial.intermediate_values = dict(trial.intermediate_values)
        return trial

    def add(self, changes: Changes) -> None:
        with self._lock:
            trial, pending = self.trial, self._pending
            if changes.reports and not trial.intermediate_values and self.lease.attempt > 1:
                # This attempt goes on from here: what earlier ones reported later is void.
                pending.drop_reports_from = min(changes.reports)
            for name, (value, distribution) in changes.params.items():
                trial.params[name] = distribution.to_external_repr(value)
                trial.distributions[name] = distribution
            trial.user_attrs.update({k: json.loads(v) for k, v in changes.user_attrs.items()})
            trial.system_attrs.update({k: json.loads(v) for k, v in changes.system_attrs.items()})
            trial.intermediate_values.update(changes.reports)
            pending.params |= changes.params
            pending.user_attrs |= changes.user_attrs
            pending.system_attrs |= changes.system_attrs
            pending.reports |= changes.reports
            if changes.state is not None:
                pending.state, pending.values = changes.state, changes.values

    def flush(self) -> None:
        """Write what is pending. After ``Unavailable``, the next call sends the same again."""
        while not (self.lost or self.ended):
            if self._in_flight is None:
                if not self.has_pending:
                    return
                with self._lock:
                    self._in_flight, self._pending = self._pending, Changes()
            self._send(self._in_flight)
            self._in_flight = None

    def raise_rejected_write(self) -> None:
        """Tell the objective, once, that the database would not take one of its writes."""
        rejected, self._rejected_write = self._rejected_write, None
        if rejected is not None:
            raise rejected

    def _send(self, changes: Changes) -> None:
        progress = self.progress
        try:
            self._database.write(
                lambda session: leases.write(session, self.lease, changes, *progress)
            )
        except LeaseLost:
            self.lost = True
        except Unavailable:
            raise
        except Exception as error:  # An attribute too long for its column, say.
            self._rejected_write = StorageError(f"One of the trial's writes was refused: {error}")
        else:
            if changes.state is not None:
                self.trial.state, self.trial.values = changes.state, changes.values
                self.trial.datetime_complete = datetime.now()
                self.ended = True
        self._progress_sent = progress


_NOTHING = Changes()


# A thread that does a worker's database work in order, and retries it through any outage.


T = TypeVar("T")

RETRY_SECONDS = 0.5


class RetryExecutor:
    """Each job is tried until the database takes it, so it must be safe to do twice."""

    def __init__(self) -> None:
        self.outage: Unavailable | None = None
        """The error that the job in hand last met."""
        self._overdue: Future[Any] | None = None
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pid = os.getpid()
        threading.Thread(target=self._serve, name="trialyard-writes", daemon=True).start()

    @property
    def forked(self) -> bool:
        """A fork has no thread: it does its jobs itself."""
        return os.getpid() != self._pid

    @property
    def lagging(self) -> bool:
        """Whether the database is failing, or a job that somebody gave up on is still not done."""
        return self.outage is not None or not (self._overdue is None or self._overdue.done())

    def give_up_on(self, future: Future[Any]) -> None:
        self._overdue = future

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self.forked:
            self._run_job(job, future)
        else:
            self._jobs.put((job, future))
        return future

    def shut_down(self) -> None:
        """Any later job is done on the thread that submits it, as in a fork."""
        self._pid = 0
        self._jobs.put(None)

    def _serve(self) -> None:
        for job, future in iter(self._jobs.get, None):
            self._run_job(job, future)

    def _run_job(self, job: Callable[[], T], future: Future[T]) -> None:
        while True:
            try:
                result = job()
            except Unavailable as error:
                self.outage = error
                time.sleep(RETRY_SECONDS)
                continue
            except BaseException as error:
                self.outage = None
                future.set_exception(error)
            else:
                self.outage = None
                future.set_result(result)
            return
