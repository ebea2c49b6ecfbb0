"""A study's rows in Optuna's tables and in ours, and the UUID that ties them together.

Ids and names do not last: SQLite reuses the id of a deleted study, and a study can be renamed or
copied. So a study carries a UUID among its system attributes, which ``optuna.copy_study`` takes
along. Stock optuna-dashboard renames a study by copying only its trials and user attributes, so
one user attribute holds a backup of our system attributes.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from optuna.study import StudyDirection
from sqlalchemy import Integer, TableClause, bindparam, select

from .. import attrs
from ..errors import StudyGone
from ..snapshots import Budget
from ..sql import tables
from ..sql.connection import Session, Statement, upsert
from ..sql.encoding import load_json, store_json
from ..sql.tables import directions, leases, runners, studies, trials, yard_studies

MAX_NAME_LENGTH = 512

_STUDY_ID = bindparam("study_id", type_=Integer)
_ALL = Statement(select(studies.c.study_id, studies.c.study_name).order_by(studies.c.study_id))
_ID = Statement(select(studies.c.study_id).where(studies.c.study_name == bindparam("name")))
_name = select(studies.c.study_name).where(studies.c.study_id == _STUDY_ID)
_NAME, _LOCK = Statement(_name), Statement(_name.with_for_update())
_INSERT = upsert(studies, ["study_name"], ["study_name"])
_ADD_DIRECTION = upsert(directions, ["study_id", "objective"], ["direction"])
_DIRECTIONS = Statement(
    select(directions.c.direction)
    .where(directions.c.study_id == _STUDY_ID)
    .order_by(directions.c.objective)
)
_attr = tables.study_system_attrs.c
_CONFIRMATIONS = Statement(
    select(_attr.study_id, _attr.value_json).where(_attr.key == tables.literal(attrs.CONFIRMATION))
)
_HOLDER = Statement(
    select(_attr.study_id).where(
        _attr.key == tables.literal(attrs.UUID), _attr.value_json == bindparam("uuid_json")
    )
)
_RENAME = Statement(
    studies.update().where(studies.c.study_id == _STUDY_ID).values(study_name=bindparam("name"))
)
_its_trials = select(trials.c.trial_id).where(trials.c.study_id == _STUDY_ID)
_DELETE = [
    *(Statement(t.delete().where(t.c.trial_id.in_(_its_trials))) for t in tables.TRIAL_PARTS),
    *(
        Statement(t.delete().where(t.c.study_id == _STUDY_ID))
        for t in (trials, *tables.STUDY_PARTS, studies)
    ),
]


class Attributes:
    """A study's user attributes, or its system attributes."""

    def __init__(self, table: TableClause) -> None:
        self._set = upsert(table, ["study_id", "key"], ["value_json"])
        self._get = Statement(
            select(table.c.key, table.c.value_json)
            .select_from(studies.outerjoin(table, table.c.study_id == studies.c.study_id))
            .where(studies.c.study_id == _STUDY_ID)
        )

    def get(self, session: Session, study_id: int) -> dict[str, Any]:
        rows = session.all(self._get, study_id=study_id)
        if not rows:
            raise _missing(study_id)
        return {key: load_json(text) for key, text in rows if key is not None}

    def set(self, session: Session, study_id: int, key: str, value: Any) -> None:
        name_of(session, study_id)
        session.run(self._set, study_id=study_id, key=key, value_json=store_json(value))


class _UserAttributes(Attributes):
    def get(self, session: Session, study_id: int) -> dict[str, Any]:
        return {k: v for k, v in super().get(session, study_id).items() if k != attrs.BACKUP}


class _SystemAttributes(Attributes):
    _backups = Attributes(tables.study_user_attrs)

    def get(self, session: Session, study_id: int) -> dict[str, Any]:
        """For a study that was renamed in stock optuna-dashboard, with those of its backup."""
        stored = super().get(session, study_id)
        if attrs.UUID not in stored:
            backup = self._backups.get(session, study_id).get(attrs.BACKUP, {})
            own = backup.get(attrs.UUID, "")
            is_known = own and session.first(_OWNER, uuid=own)
            if is_known and not session.first(_HOLDER, uuid_json=store_json(own)):
                return dict(backup) | stored
        return stored

    def set(self, session: Session, study_id: int, key: str, value: Any) -> None:
        if not _is_backed_up(key):
            super().set(session, study_id, key, value)
            return
        name_of(session, study_id, lock=True)
        ours = {k: v for k, v in self.get(session, study_id).items() if _is_backed_up(k)}
        ours[key] = value
        for name in ours if key == attrs.UUID else [key]:  # With its UUID, a study gets all back.
            super().set(session, study_id, name, ours[name])
        self._backups.set(session, study_id, attrs.BACKUP, ours)


def _is_backed_up(key: str) -> bool:
    return key.startswith("yard:") or key == attrs.METRIC_NAMES


user_attrs = _UserAttributes(tables.study_user_attrs)
system_attrs = _SystemAttributes(tables.study_system_attrs)


def all_names(session: Session) -> dict[int, str]:
    return {study_id: name for study_id, name in session.all(_ALL)}  # noqa: C416


def listed_names(session: Session) -> list[str]:
    """Of all studies but those that hold the runs of ``confirm``."""
    hidden = {study_id for study_id, _ in session.all(_CONFIRMATIONS)}
    return [name for study_id, name in all_names(session).items() if study_id not in hidden]


def confirmations(session: Session, uuid: str) -> dict[int, dict[str, Any]]:
    """The studies that hold the ``confirm`` runs of the one with this UUID, with their plans."""
    plans = ((study_id, json.loads(text)) for study_id, text in session.all(_CONFIRMATIONS))
    return {study_id: plan for study_id, plan in plans if plan.get("study") == uuid}


def find(session: Session, name: str) -> int | None:
    row = session.first(_ID, name=name)
    return None if row is None else int(row[0])


def name_of(session: Session, study_id: int, *, lock: bool = False) -> str:
    """With ``lock``, the transaction takes the row that stock Optuna locks to number a trial."""
    row = session.first(_LOCK if lock else _NAME, study_id=study_id)
    if row is None:
        raise _missing(study_id)
    return str(row[0])


def directions_of(session: Session, study_id: int) -> list[StudyDirection]:
    rows = session.all(_DIRECTIONS, study_id=study_id)
    if not rows:
        name_of(session, study_id)
    return [StudyDirection[name] for (name,) in rows]


def create(session: Session, name: str, wanted: Sequence[StudyDirection]) -> tuple[int, bool]:
    """The study's id, and whether this call made it. Either way its row is locked."""
    session.run(_INSERT, study_name=name)
    study_id = int(session.all(_ID, name=name)[0][0])
    if session.all(_DIRECTIONS, study_id=study_id):
        return study_id, False
    rows = (
        {"study_id": study_id, "objective": objective, "direction": direction.name}
        for objective, direction in enumerate(wanted)
    )
    session.run_each(_ADD_DIRECTION, rows)
    return study_id, True


def rename(session: Session, study_id: int, name: str) -> bool:
    """False if a study has that name already."""
    name_of(session, study_id, lock=True)
    return find(session, name) is None and bool(session.run(_RENAME, study_id=study_id, name=name))


def _missing(study_id: int) -> KeyError:
    return KeyError(f"No study has the id {study_id}.")


_is_study = yard_studies.c.study == bindparam("uuid")
_OWNER = Statement(select(yard_studies.c.study_id).where(_is_study))
_REGISTER = upsert(yard_studies, ["study"], ["study_id"])
_NEXT_WORKER = Statement(select(yard_studies.c.next_worker).where(_is_study))
_ADD_WORKERS = Statement(
    yard_studies.update()
    .where(_is_study)
    .values(next_worker=yard_studies.c.next_worker + bindparam("count"))
)
_TAKE_EPILOGUE = Statement(
    yard_studies.update()
    .where(
        _is_study,
        yard_studies.c.epilogue_at.is_(None) | (yard_studies.c.epilogue_at < bindparam("since")),
    )
    .values(epilogue_at=bindparam("now"))
)
_EPILOGUE = Statement(select(yard_studies.c.epilogue_at).where(_is_study))
_DELETE_OURS = [
    Statement(table.delete().where(table.c.study == bindparam("uuid")))
    for table in (leases, runners, yard_studies)
]


@dataclass(frozen=True, kw_only=True)
class StudyKey:
    name: str
    study_id: int
    uuid: str
    """Empty for a study that no runner has joined. It matches none of our rows."""


def find_study(session: Session, name: str) -> StudyKey | None:
    study_id = find(session, name)
    return None if study_id is None else _key(session, study_id)


def with_confirmations(session: Session, key: StudyKey) -> list[StudyKey]:
    """The study, and those that hold its ``confirm`` runs."""
    return [key, *(_key(session, id_) for id_ in confirmations(session, key.uuid))]


def register(session: Session, study_id: int) -> StudyKey:
    """Give the study its rows in our tables, if it lacks them. Its row must be locked."""
    key = _key(session, study_id)
    own = key.uuid or uuid.uuid4().hex
    system_attrs.set(session, study_id, attrs.UUID, own)
    session.run(_REGISTER, study=own, study_id=study_id)
    return StudyKey(name=key.name, study_id=study_id, uuid=own)


def read_budget(session: Session, key: StudyKey, *, lock: bool = False) -> Budget:
    """Raises ``StudyGone`` if the id no longer names this study."""
    try:
        if lock:
            name_of(session, key.study_id, lock=True)
        stored = system_attrs.get(session, key.study_id)
    except KeyError:
        raise StudyGone(key.name) from None
    if key.uuid and stored.get(attrs.UUID) != key.uuid:
        raise StudyGone(key.name)
    return Budget(**stored.get(attrs.BUDGET, {}))


def reserve_worker_ids(session: Session, key: StudyKey, count: int) -> range:
    session.run(_ADD_WORKERS, uuid=key.uuid, count=count)
    end = session.all(_NEXT_WORKER, uuid=key.uuid)[0][0]
    return range(end - count, end)


def epilogue_taker(key: StudyKey, joined_at: float) -> Callable[[Session], bool]:
    """Of the runners that finish a study together, one runs the code after ``optimize``."""
    own_times: list[float] = []  # By these it knows its own write, if the answer was lost.

    def take(session: Session) -> bool:
        own_times.append(session.now())
        session.run(_TAKE_EPILOGUE, uuid=key.uuid, since=joined_at, now=own_times[-1])
        return any(taken_at in own_times for (taken_at,) in session.all(_EPILOGUE, uuid=key.uuid))

    return take


def delete_study(session: Session, study_id: int) -> None:
    name_of(session, study_id, lock=True)
    key = _key(session, study_id)
    for statement in _DELETE:
        session.run(statement, study_id=study_id)
    for statement in _DELETE_OURS:
        session.run(statement, uuid=key.uuid)


def _key(session: Session, study_id: int) -> StudyKey:
    own = str(system_attrs.get(session, study_id).get(attrs.UUID, ""))
    owner = session.first(_OWNER, uuid=own)
    if owner and owner[0] != study_id and owner in session.all(_HOLDER, uuid_json=store_json(own)):
        own = ""  # A copy whose original lives on; it is a study of its own.
    return StudyKey(name=name_of(session, study_id), study_id=study_id, uuid=own)
