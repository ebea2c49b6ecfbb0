"""The storage inside a worker: fenced by its lease, and in no hurry when the database is away.

The running trial lives in memory, and its changes travel to the database on the courier's thread.
Drawing a parameter and ending the trial wait for the database. Everything else waits a moment at
most, and then goes on with what was last read.
"""

from __future__ import annotations

import copy
import json
import math
import threading
import time
from collections.abc import Callable, Container
from concurrent.futures import Future, wait
from typing import Any, Protocol, TypeVar

from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.engine import URL

from . import claims, leases, runners, study_rows
from .cache import ENDED, as_states
from .courier import Courier
from .database import Database, Session
from .encoding import store_distribution, store_json
from .errors import LeaseLost
from .homes import StudyKey
from .leases import Lease
from .optuna_storage import Storage
from .outbox import Outbox
from .trial_reads import read_trials
from .trial_writes import Changes

T = TypeVar("T")

# The longest that training waits for the database, once for each outage.
MOMENT_SECONDS = 1.0
# Attributes travel with the next report, or after this long.
LINGER_SECONDS = 1.0


class Listener(Protocol):
    def check(self) -> None:
        """Raises if the objective must not go on."""

    def waited(self, seconds: float) -> None: ...

    def suggested(self, trial: FrozenTrial) -> None: ...

    def reported(self, trial: FrozenTrial) -> None: ...


class WorkerStorage(Storage):
    def __init__(self, url: URL, key: StudyKey, directions: list[StudyDirection]) -> None:
        self._database = Database(url)  # The supervisor has checked the schema.
        self._caches = {}
        self._key = key
        self._directions = directions
        self._courier = Courier()
        self._study_attrs: dict[study_rows.Attributes, dict[str, Any]] = {}
        self._outbox: Outbox | None = None
        self._listener: Listener | None = None
        self._unasked = False
        threading.Thread(target=self._send_lingering, name="trialyard-linger", daemon=True).start()

    def claim(
        self, runner: str, worker: int, exhausted: Callable[[list[FrozenTrial]], bool] | None
    ) -> Future[Outbox | claims.NoTrial]:
        """Take a trial, and read all that it needs to get through an outage."""
        key, cache, every = self._key, self._cache(self._key.study_id), as_states(None)

        def is_exhausted(session: Session) -> bool:
            cache.refresh(session, every)
            return exhausted is not None and exhausted(cache.trials(every))

        def take(session: Session) -> Lease | claims.NoTrial:
            check = is_exhausted if exhausted else None
            return claims.claim(session, key, runner=runner, worker=worker, exhausted=check)

        def prepare(session: Session, lease: Lease) -> Outbox:
            cache.refresh(session, ENDED)
            for kind in (study_rows.user_attrs, study_rows.system_attrs):
                self._study_attrs[kind] = kind.get(session, key.study_id)
            trial = read_trials(session, [lease.trial_id], curves=False)[0]
            return Outbox(self._database, lease, trial, sampling=exhausted is not None)

        def job() -> Outbox | claims.NoTrial:
            answer = self._database.write(take)
            if isinstance(answer, claims.NoTrial):
                return answer
            return self._database.read(lambda session: prepare(session, answer))

        return self._courier.send(job)

    def begin(self, outbox: Outbox, listener: Listener) -> None:
        """The study's next ``ask`` gets this trial."""
        self._outbox, self._listener, self._unasked = outbox, listener, True

    def end(self) -> None:
        """Put the trial back in the queue, unless it has ended."""
        outbox, self._outbox, self._listener = self._outbox, None, None
        if outbox is not None and not outbox.ended:
            self._courier.send(outbox.deliver)
            self._write(lambda session: leases.release(session, outbox.lease))

    def end_turn(self, outbox: Outbox) -> None:
        """Let the next trial draw its parameters. Any thread may call this."""
        if outbox.sampling:
            outbox.sampling = False
            self._courier.send(outbox.deliver)
            self._courier.send(
                lambda: self._database.write(lambda s: leases.end_turn(s, outbox.lease))
            )

    def known_trials(self, *states: TrialState) -> list[FrozenTrial]:
        """As last read. Without states, all of them."""
        return self._cache(self._key.study_id).trials(as_states(states or None))

    def stop_study(self) -> None:
        self._write(lambda session: runners.request_stop(session, self._key, runners.Stop.STUDY))

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        if self._unasked and self._outbox and template_trial is None:
            self._unasked = False
            return self._outbox.lease.trial_id
        return super().create_new_trial(study_id, template_trial)

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        if study_id == self._key.study_id:
            return list(self._directions)
        return super().get_study_directions(study_id)

    def get_trial(self, trial_id: int) -> FrozenTrial:
        if self._outbox and trial_id == self._outbox.lease.trial_id:
            return self._outbox.snapshot()
        return super().get_trial(trial_id)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        outbox = self._outbox
        if outbox is None or study_id != self._key.study_id:
            return super().get_all_trials(study_id, deepcopy, states)
        if self._unasked:
            return []  # `ask` is looking for a queued trial, and the claim has seen to the queue.
        cache, wanted = self._cache(study_id), as_states(states)
        self._try(lambda: self._database.read(lambda session: cache.refresh(session, wanted)))
        trials = cache.trials(wanted, own=outbox.snapshot())
        return copy.deepcopy(trials) if deepcopy else trials

    def _get_study_attrs(self, kind: study_rows.Attributes, study_id: int) -> dict[str, Any]:
        if self._outbox is None or study_id != self._key.study_id:
            return super()._get_study_attrs(kind, study_id)

        def refresh(session: Session) -> None:
            self._study_attrs[kind] = kind.get(session, study_id)

        self._try(lambda: self._database.read(refresh))
        return copy.deepcopy(self._study_attrs[kind])

    def _set_study_attr(
        self, kind: study_rows.Attributes, study_id: int, key: str, value: Any
    ) -> None:
        if self._outbox is None or study_id != self._key.study_id:
            super()._set_study_attr(kind, study_id, key, value)
            return
        stored = json.loads(store_json(value))
        self._study_attrs[kind] = self._study_attrs[kind] | {key: stored}
        job = self._fenced(lambda session: kind.set(session, study_id, key, stored))
        self._wait_a_moment(self._courier.send(job))

    def _change(self, trial_id: int, changes: Changes) -> bool:
        outbox, listener = self._outbox, self._listener
        if not (outbox and listener) or trial_id != outbox.lease.trial_id or outbox.ended:
            return super()._change(trial_id, changes)
        if changes.state is TrialState.RUNNING:
            return False
        listener.check()
        outbox.raise_refusal()
        for name, (_, distribution) in changes.params.items():
            self._check_distribution(name, distribution)
        outbox.add(changes)
        if changes.params or changes.state is not None:
            # No checkpoint may be written for parameters that the database does not have.
            self._wait(self._courier.send(outbox.deliver))
            if changes.params:
                listener.suggested(outbox.trial)
        elif changes.reports or self._courier.forked:
            if changes.reports:
                listener.reported(outbox.trial)
            self._wait_a_moment(self._courier.send(outbox.deliver))
        listener.check()
        outbox.raise_refusal()
        return True

    def _check_distribution(self, name: str, distribution: BaseDistribution) -> None:
        store_distribution(
            distribution
        )  # Choices that cannot be stored fail here, in the objective.
        cache = self._cache(self._key.study_id)
        self._read(lambda session: cache.check_distribution(session, name, distribution))

    def _read(self, work: Callable[[Session], T]) -> T:
        return self._wait(self._courier.send(lambda: self._database.read(work)))

    def _write(self, work: Callable[[Session], T]) -> T:
        return self._wait(self._courier.send(self._fenced(work)))

    def _fenced(self, work: Callable[[Session], T]) -> Callable[[], T]:
        outbox = self._outbox if self._outbox and not self._outbox.ended else None

        def fenced(session: Session) -> T:
            if outbox is not None:
                study_rows.name_of(session, self._key.study_id, lock=True)
                try:
                    leases.hold(session, outbox.lease)
                except LeaseLost:
                    outbox.lost = True
                    raise
            return work(session)

        return lambda: self._database.write(fenced)

    def _try(self, job: Callable[[], None]) -> None:
        """Read, if the database answers soon. A trial that holds the turn needs the truth."""
        if self._outbox and self._outbox.sampling:
            self._wait(self._courier.send(job))
        elif not self._courier.behind:
            self._wait_a_moment(self._courier.send(job))

    def _wait(self, future: Future[T]) -> T:
        self._is_done_within(future, math.inf)
        return future.result()

    def _wait_a_moment(self, future: Future[None]) -> None:
        if not self._courier.behind and self._is_done_within(future, MOMENT_SECONDS):
            future.result()
        else:
            self._courier.give_up_on(future)

    def _is_done_within(self, future: Future[Any], seconds: float) -> bool:
        began = last = time.monotonic()
        while not wait([future], 0.1).done:
            before, last = last, time.monotonic()
            if self._listener:
                self._listener.waited(last - before)
                self._listener.check()
            if last - began >= seconds:
                return False
        return True

    def _send_lingering(self) -> None:
        while True:
            time.sleep(LINGER_SECONDS)
            outbox = self._outbox
            if outbox is not None and outbox.has_mail and not self._courier.behind:
                self._courier.send(outbox.deliver)
