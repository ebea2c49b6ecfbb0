"""``Storage``: Optuna's storage interface, over Optuna's own tables."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Callable, Container, Sequence
from datetime import datetime
from typing import Any, TypeVar

from optuna.distributions import BaseDistribution
from optuna.exceptions import DuplicatedStudyError, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.engine import URL

from .optuna_private import FrozenStudy
from .rows import study_rows
from .rows.study_rows import StudyKey
from .rows.trial_cache import EVERY, States, StudyCache, as_states
from .rows.trial_rows import Changes, find_trial, insert_trial, lock_trial, read_trials, write_trial
from .sql.connection import Database, Session
from .sql.encoding import store_json
from .sql.schema import open_database
from .sql.url import parse_url, shown

T = TypeVar("T")

TIMEOUT_SECONDS = 60.0


class Storage(BaseStorage):
    """An Optuna storage on SQLite, PostgreSQL or MariaDB/MySQL.

    Stock Optuna and optuna-dashboard can use the same database at the same time. Any number of
    processes may open an empty one together. It holds one connection, and waits up to a minute
    for a database that is locked or restarting::

        study = optuna.create_study(storage=Storage("sqlite:///studies.db"))
    """

    # A study that it can bind an ``optuna.Study`` to without the database. See ``reopen``.
    _joined: tuple[StudyKey, Sequence[str]] | None = None

    def __init__(self, url: str | URL) -> None:
        self._database = open_database(parse_url(url))
        self._caches: dict[int, StudyCache] = {}

    def __repr__(self) -> str:
        return f"Storage({shown(self._database.url)!r})"

    def __reduce__(self) -> tuple[type[Storage], tuple[URL]]:
        return Storage, (self._database.url,)

    def close(self) -> None:
        """Give the connection back. A later call opens another."""
        self._database.close()

    def create_new_study(
        self, directions: Sequence[StudyDirection], study_name: str | None = None
    ) -> int:
        name = f"no-name-{uuid.uuid4()}" if study_name is None else study_name
        study_id, created = self._write(lambda s: study_rows.create(s, name, directions))
        if not created:
            raise DuplicatedStudyError(f"A study named {name!r} exists already.")
        self._caches.pop(study_id, None)
        return study_id

    def delete_study(self, study_id: int) -> None:
        self._write(lambda session: study_rows.delete_study(session, study_id))
        self._caches.pop(study_id, None)
        self._joined = None

    def set_study_user_attr(self, study_id: int, key: str, value: Any) -> None:
        self._set_study_attr(study_rows.user_attrs, study_id, key, value)

    def set_study_system_attr(self, study_id: int, key: str, value: Any) -> None:
        self._set_study_attr(study_rows.system_attrs, study_id, key, value)

    def get_study_user_attrs(self, study_id: int) -> dict[str, Any]:
        return self._get_study_attrs(study_rows.user_attrs, study_id)

    def get_study_system_attrs(self, study_id: int) -> dict[str, Any]:
        return self._get_study_attrs(study_rows.system_attrs, study_id)

    def get_study_id_from_name(self, study_name: str) -> int:
        if self._joined and self._joined[0].name == study_name:
            return self._joined[0].study_id
        study_id = self._read(lambda session: study_rows.find(session, study_name))
        if study_id is None:
            raise KeyError(f"No study is named {study_name!r}.")
        return study_id

    def get_study_name_from_id(self, study_id: int) -> str:
        return self._read(lambda session: study_rows.name_of(session, study_id))

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        if self._joined and self._joined[0].study_id == study_id:
            return [StudyDirection[word.upper()] for word in self._joined[1]]
        return self._read(lambda session: study_rows.directions_of(session, study_id))

    def get_all_studies(self) -> list[FrozenStudy]:
        return self._read(
            lambda session: [
                FrozenStudy(
                    study_name=name,
                    direction=None,
                    directions=study_rows.directions_of(session, study_id),
                    user_attrs=study_rows.user_attrs.get(session, study_id),
                    system_attrs=study_rows.system_attrs.get(session, study_id),
                    study_id=study_id,
                )
                for study_id, name in study_rows.all_names(session).items()
            ]
        )

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        tried: list[int] = []

        def create(session: Session) -> int:
            study_rows.name_of(session, study_id, lock=True)
            # A server's answer to a commit can be lost, and it never gives an id out twice.
            is_server = self._database.backend.name != "sqlite"
            if not (tried and is_server and read_trials(session, tried[-1:], curves=False)):
                tried.append(insert_trial(session, study_id, template_trial, datetime.now())[0])
            return tried[-1]

        return self._write(create)

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        self._change(trial_id, Changes(params={param_name: (param_value_internal, distribution)}))

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        return self._change(trial_id, Changes(state=state, values=values))

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        self._change(trial_id, Changes(reports={step: intermediate_value}))

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._change(trial_id, Changes(user_attrs={key: store_json(value)}))

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._change(trial_id, Changes(system_attrs={key: store_json(value)}))

    def get_trial_id_from_study_id_trial_number(self, study_id: int, trial_number: int) -> int:
        return self._read(lambda session: find_trial(session, study_id, trial_number))

    def get_trial(self, trial_id: int) -> FrozenTrial:
        found = self._read(lambda session: read_trials(session, [trial_id]))
        if not found:
            raise KeyError(f"No trial has the id {trial_id}.")
        return found[0]

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        trials = self._trials(study_id, as_states(states))
        return copy.deepcopy(trials) if deepcopy else trials

    def _trials(self, study_id: int, states: States, *, queue: bool = True) -> list[FrozenTrial]:
        cache = self._cache(study_id)
        self._read(lambda session: cache.refresh(session, states, queue=queue))
        return cache.trials(states, queue=queue)

    def _read(self, work: Callable[[Session], T]) -> T:
        return self._database.read(work, timeout=TIMEOUT_SECONDS)

    def _write(self, work: Callable[[Session], T]) -> T:
        return self._database.write(work, timeout=TIMEOUT_SECONDS)

    def _cache(self, study_id: int) -> StudyCache:
        return self._caches.get(study_id) or self._caches.setdefault(study_id, StudyCache(study_id))

    def _get_study_attrs(self, kind: study_rows.Attributes, study_id: int) -> dict[str, Any]:
        return self._read(lambda session: kind.get(session, study_id))

    def _set_study_attr(
        self, kind: study_rows.Attributes, study_id: int, key: str, value: Any
    ) -> None:
        self._write(lambda session: kind.set(session, study_id, key, value))

    def _change(self, trial_id: int, changes: Changes) -> bool:
        """False if the trial was to be started, and somebody else had started it."""

        def change(session: Session) -> bool:
            state, study_id, number = lock_trial(session, trial_id)
            if state.is_finished():
                raise UpdateFinishedTrialError(f"Trial {number} has ended and cannot be changed.")
            if changes.state is TrialState.RUNNING and state is not TrialState.WAITING:
                return False
            cache = self._cache(study_id)
            for name, (_, distribution) in changes.params.items():
                cache.check_distribution(lambda read: read(session), name, distribution)
            if changes.reports:
                cache.forget_curve(trial_id)
            write_trial(session, trial_id, changes, datetime.now())
            return True

        return self._write(change)


def trials_before_queue(storage: BaseStorage, study_id: int) -> list[FrozenTrial]:
    """For the policy: the first trials by number, with all that have started, and not copied.

    A worker leaves out the queue that follows them, and may answer with what it has just read.
    """
    if isinstance(storage, Storage):
        return storage._trials(study_id, EVERY, queue=False)  # noqa: SLF001
    return storage.get_all_trials(study_id, deepcopy=False)


def reopen(url: URL, key: StudyKey | None = None, directions: Sequence[str] = ()) -> Storage:
    """For a database that was opened before. It connects when used, so it outlasts an outage.

    Given a study's key and directions, it can also load that study without a connection.
    """
    storage = storage_on(Database(url))
    vars(storage).update(_joined=key and (key, directions))
    return storage


def storage_on(database: Database) -> Storage:
    storage = Storage.__new__(Storage)
    vars(storage).update(_database=database, _caches={})
    return storage


def database_of(storage: Storage) -> Database:
    return storage._database  # noqa: SLF001
