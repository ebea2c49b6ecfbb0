"""A study's identity in our own tables.

Ids and names do not last: SQLite reuses the id of a deleted study, and optuna-dashboard renames a
study by copying it. So a study carries a UUID among its system attributes, which copies inherit.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import bindparam, select

from .. import attrs
from ..errors import StudyGone
from ..snapshots import Budget
from ..sql.connection import Session, Statement, upsert
from ..sql.tables import leases, runners, yard_studies
from . import study_rows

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
_DELETE = [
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
    study_id = study_rows.find(session, name)
    return None if study_id is None else _key(session, study_id)


def with_confirmations(session: Session, key: StudyKey) -> list[StudyKey]:
    """The study, and those that hold its ``confirm`` runs."""
    return [key, *(_key(session, id_) for id_ in study_rows.confirmations(session, key.uuid))]


def register(session: Session, study_id: int) -> StudyKey:
    """Give the study its rows in our tables, if it lacks them. Its row must be locked."""
    key = _key(session, study_id)
    own = key.uuid or uuid.uuid4().hex
    study_rows.system_attrs.set(session, study_id, attrs.UUID, own)
    session.run(_REGISTER, study=own, study_id=study_id)
    return StudyKey(name=key.name, study_id=study_id, uuid=own)


def read_budget(session: Session, key: StudyKey, *, lock: bool = False) -> Budget:
    """Raises ``StudyGone`` if the id no longer names this study."""
    try:
        if lock:
            study_rows.name_of(session, key.study_id, lock=True)
        stored = study_rows.system_attrs.get(session, key.study_id)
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
    key = _key(session, study_id)
    study_rows.delete(session, study_id)
    for statement in _DELETE:
        session.run(statement, uuid=key.uuid)


def _key(session: Session, study_id: int) -> StudyKey:
    own = _stored_uuid(session, study_id)
    owner = session.first(_OWNER, uuid=own)
    if owner and owner[0] != study_id and _holds(session, owner[0], own):
        own = ""  # A copy whose original lives on; it is a study of its own.
    return StudyKey(name=study_rows.name_of(session, study_id), study_id=study_id, uuid=own)


def _stored_uuid(session: Session, study_id: int) -> str:
    return str(study_rows.system_attrs.get(session, study_id).get(attrs.UUID, ""))


def _holds(session: Session, study_id: int, own: str) -> bool:
    try:
        return _stored_uuid(session, study_id) == own
    except KeyError:
        return False
