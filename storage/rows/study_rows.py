"""A study's rows in Optuna's tables and in ours, and the UUID that ties them together.

Ids and names do not last: SQLite reuses the id of a deleted study, and a study can be renamed or
copied. So a study carries a UUID among its system attributes, which ``optuna.copy_study`` takes
along. Stock optuna-dashboard renames a study by copying only its trials and user attributes, so
one user attribute holds a backup of our system attributes.
"""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optuna.study import StudyDirection

from .. import attrs
from ..errors import StudyGone
from ..snapshots import Budget
from ..sql.connection import Session
from ..sql.encoding import load_json, store_json
from ..sql.tables import OPTUNA_TABLES

MAX_NAME_LENGTH = 512

_USER, _SYSTEM = "study_user_attributes", "study_system_attributes"


@dataclass(frozen=True, kw_only=True)
class StudyKey:
    name: str
    study_id: int
    uuid: str
    """Empty for a study that no runner has joined. It matches none of our rows."""

    @property
    def where(self) -> dict[str, Any]:
        return {"study_id": self.study_id, "uuid": self.uuid}


class UserAttributes:
    def get(self, session: Session, study_id: int) -> dict[str, Any]:
        return {k: v for k, v in _read_attrs(session, _USER, study_id).items() if k != attrs.BACKUP}

    def set(self, session: Session, study_id: int, key: str, value: Any) -> None:
        name_of(session, study_id)
        _write_attrs(session, _USER, study_id, {key: value})


class SystemAttributes:
    def get(self, session: Session, study_id: int) -> dict[str, Any]:
        """For a study that was renamed in stock optuna-dashboard, with those of its backup."""
        stored = _read_attrs(session, _SYSTEM, study_id)
        if attrs.UUID not in stored:
            backup = _read_attrs(session, _USER, study_id).get(attrs.BACKUP, {})
            own = backup.get(attrs.UUID, "")
            if own and _owner(session, own) is not None and not _holders(session, own):
                return dict(backup) | stored
        return stored

    def set(self, session: Session, study_id: int, key: str, value: Any) -> None:
        name_of(session, study_id, lock=_is_backed_up(key))
        changed = {key: value}
        if _is_backed_up(key):
            ours = {k: v for k, v in self.get(session, study_id).items() if _is_backed_up(k)}
            _write_attrs(session, _USER, study_id, {attrs.BACKUP: ours | changed})
            if key == attrs.UUID:  # With its UUID, a study gets all back.
                changed = ours | changed
        _write_attrs(session, _SYSTEM, study_id, changed)


Attributes = UserAttributes | SystemAttributes
user_attrs, system_attrs = UserAttributes(), SystemAttributes()


def all_names(session: Session) -> dict[int, str]:
    return dict(session.all("SELECT study_id, study_name FROM studies ORDER BY study_id"))


def listed_names(session: Session) -> list[str]:
    """Of all studies but those that hold the runs of ``confirm``."""
    hidden = _with_attr(session, attrs.CONFIRMATION)
    return [name for study_id, name in all_names(session).items() if study_id not in hidden]


def confirmations(session: Session, uuid: str) -> dict[int, dict[str, Any]]:
    """The studies that hold the ``confirm`` runs of the one with this UUID, with their plans."""
    plans = _with_attr(session, attrs.CONFIRMATION)
    return {study_id: plan for study_id, plan in plans.items() if plan.get("study") == uuid}


def find(session: Session, name: str) -> int | None:
    sql = "SELECT study_id FROM studies WHERE study_name = :name"
    study_id: int | None = session.value(sql, name=name)
    return study_id


def find_study(session: Session, name: str) -> StudyKey | None:
    study_id = find(session, name)
    return None if study_id is None else _key(session, study_id)


def with_confirmations(session: Session, key: StudyKey) -> list[StudyKey]:
    """The study, and those that hold its ``confirm`` runs."""
    return [key, *(_key(session, id_) for id_ in confirmations(session, key.uuid))]


def name_of(session: Session, study_id: int, *, lock: bool = False) -> str:
    """With ``lock``, the transaction takes the row that stock Optuna locks to number a trial."""
    sql = f"SELECT study_name FROM studies WHERE study_id = :id {'FOR UPDATE' if lock else ''}"
    if (name := session.value(sql, id=study_id)) is None:
        raise KeyError(f"No study has the id {study_id}.")
    return str(name)


def directions_of(session: Session, study_id: int) -> list[StudyDirection]:
    sql = "SELECT direction FROM study_directions WHERE study_id = :id ORDER BY objective"
    if not (rows := session.all(sql, id=study_id)):
        name_of(session, study_id)
    return [StudyDirection[name] for (name,) in rows]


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


def create(session: Session, name: str, wanted: Sequence[StudyDirection]) -> tuple[int, bool]:
    """The study's id, and whether this call made it. Either way its row is locked."""
    session.upsert("studies", study_name=name)
    study_id = find(session, name)
    assert study_id is not None
    if is_new := not directions_of(session, study_id):
        rows = ({"objective": index, "direction": each.name} for index, each in enumerate(wanted))
        session.upsert("study_directions", rows, study_id=study_id)
    return study_id, is_new


def register(session: Session, study_id: int) -> StudyKey:
    """Give the study its rows in our tables, if it lacks them. Its row must be locked."""
    key = _key(session, study_id)
    key = replace(key, uuid=key.uuid or uuid.uuid4().hex)
    system_attrs.set(session, study_id, attrs.UUID, key.uuid)
    session.upsert("yard_studies", study=key.uuid, study_id=study_id)
    return key


def rename(session: Session, study_id: int, name: str) -> bool:
    """False if a study has that name already."""
    name_of(session, study_id, lock=True)
    sql = "UPDATE studies SET study_name = :name WHERE study_id = :id"
    return find(session, name) is None and bool(session.run(sql, id=study_id, name=name))


def delete_study(session: Session, study_id: int) -> None:
    name_of(session, study_id, lock=True)
    key = _key(session, study_id)
    its_trials = "trial_id IN (SELECT trial_id FROM trials WHERE study_id = :study_id)"
    for table in reversed(OPTUNA_TABLES):
        where = its_trials if table.startswith("trial_") else "study_id = :study_id"
        session.run(f"DELETE FROM {table} WHERE {where}", study_id=study_id)
    for table in ("yard_leases", "yard_runners", "yard_studies"):
        session.run(f"DELETE FROM {table} WHERE study = :uuid", uuid=key.uuid)


def reserve_worker_ids(session: Session, key: StudyKey, count: int) -> range:
    sql = "UPDATE yard_studies SET next_worker = next_worker + :count WHERE study = :uuid"
    session.run(sql, uuid=key.uuid, count=count)
    end = session.value("SELECT next_worker FROM yard_studies WHERE study = :uuid", uuid=key.uuid)
    return range(end - count, end)


def epilogue_taker(key: StudyKey, joined_at: float) -> Callable[[Session], bool]:
    """Of the runners that finish a study together, one runs the code after ``optimize``."""
    own_times: list[float] = []  # By these it knows its own write, if the answer was lost.

    def take(session: Session) -> bool:
        sql = """UPDATE yard_studies SET epilogue_at = :now
            WHERE study = :uuid AND (epilogue_at IS NULL OR epilogue_at < :joined_at)"""
        if session.run(sql, uuid=key.uuid, joined_at=joined_at, now=(now := session.now())):
            own_times.append(now)
        sql = "SELECT epilogue_at FROM yard_studies WHERE study = :uuid"
        return session.value(sql, uuid=key.uuid) in own_times

    return take


def _key(session: Session, study_id: int) -> StudyKey:
    own = str(system_attrs.get(session, study_id).get(attrs.UUID, ""))
    if (owner := _owner(session, own)) not in (None, study_id) and owner in _holders(session, own):
        own = ""  # A copy whose original lives on; it is a study of its own.
    return StudyKey(name=name_of(session, study_id), study_id=study_id, uuid=own)


def _owner(session: Session, uuid: str) -> Any:
    """The id of the study that was last registered with it."""
    return session.value("SELECT study_id FROM yard_studies WHERE study = :uuid", uuid=uuid)


def _holders(session: Session, uuid: str) -> list[int]:
    return [study_id for study_id, own in _with_attr(session, attrs.UUID).items() if own == uuid]


def _with_attr(session: Session, key: str) -> dict[int, Any]:
    """The value of this system attribute in each study that has it."""
    rows = session.all(f'SELECT study_id, value_json FROM {_SYSTEM} WHERE "key" = :key', key=key)
    return {study_id: json.loads(text) for study_id, text in rows}


def _read_attrs(session: Session, table: str, study_id: int) -> dict[str, Any]:
    sql = f'SELECT "key", value_json FROM {table} WHERE study_id = :id'
    if not (rows := session.all(sql, id=study_id)):
        name_of(session, study_id)
    return {key: load_json(text) for key, text in rows}


def _write_attrs(session: Session, table: str, study_id: int, values: Mapping[str, Any]) -> None:
    rows = ({"key": key, "value_json": store_json(value)} for key, value in values.items())
    session.upsert(table, rows, study_id=study_id)


def _is_backed_up(key: str) -> bool:
    return key.startswith("yard:") or key in (attrs.METRIC_NAMES, attrs.MONITOR)
