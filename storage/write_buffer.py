"""A worker's own copy of its trial, and the changes that the database has yet to take."""

import copy
import json
import threading
from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from optuna.trial import FrozenTrial

from .errors import LeaseLost, StorageError, Unavailable
from .queue import leases
from .queue.leases import Lease
from .rows.study_rows import name_of
from .rows.trial_rows import Changes
from .sql.connection import Database, Session

T = TypeVar("T")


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
        self.earlier_reports, trial.intermediate_values = trial.intermediate_values, {}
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

    def write(self, work: Callable[[Session], T]) -> T:
        """A transaction for anything else that the trial changes. It may raise ``LeaseLost``."""

        def under_lease(session: Session) -> T:
            name_of(session, self.lease.study.study_id, lock=True)
            try:
                leases.hold(session, self.lease)
            except LeaseLost:
                self.lost = True
                raise
            return work(session)

        return self._database.write(under_lease)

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
