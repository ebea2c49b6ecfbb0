"""What a Slurm job array must remember across requeues, and how ``stop`` finds it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from sqlalchemy import bindparam, select

from ..sql.connection import Row, Session, Statement, upsert
from ..sql.tables import submissions

_c = submissions.c
_is_it = (_c.token == bindparam("its_token")) & (_c.job == bindparam("its_job"))
_ADD = upsert(submissions, ["token", "job"], ["job_name", "study_name"])
_ONE = Statement(select(submissions).where(_is_it))
_OPEN = Statement(select(submissions).where(_c.state == 0))
_RENAME = Statement(submissions.update().where(_is_it).values(study_name=bindparam("name")))
_LIMIT = Statement(
    submissions.update().where(_is_it, _c.deadline.is_(None)).values(deadline=bindparam("at"))
)
_CLOSE = Statement(
    submissions.update()
    .where(_is_it, _c.state < bindparam("level"))
    .values(state=bindparam("level"))
)
_STALL = Statement(submissions.update().where(_is_it).values(stalls=_c.stalls + 1))
_MOVE = Statement(submissions.update().where(_is_it).values(stalls=0))


class State(IntEnum):
    OPEN = 0
    FINISHED = 1
    STOPPED = 2


@dataclass(frozen=True, kw_only=True)
class Submission:
    token: str
    """Of the batch script. Job ids repeat between clusters, and a script may be submitted twice."""
    job: str
    job_name: str
    study_name: str
    deadline: float | None = None
    """When ``--timeout`` runs out, by the database's clock."""
    state: State = State.OPEN
    stalls: int = 0
    """Jobs in a row that came to an end in a study that had not moved."""

    @property
    def where(self) -> dict[str, str]:
        return {"its_token": self.token, "its_job": self.job}


def add(session: Session, new: Submission) -> None:
    """Unless it is there: ``submit`` and each of its jobs all try."""
    if session.first(_ONE, **new.where) is None:
        session.run(
            _ADD, token=new.token, job=new.job, job_name=new.job_name, study_name=new.study_name
        )


def read(session: Session, known: Submission) -> Submission:
    row = session.first(_ONE, **known.where)
    return _from_row(row) if row else known


def still_open(session: Session) -> list[Submission]:
    """One whose jobs were all cancelled stays open; only Slurm knows that."""
    return [_from_row(row) for row in session.all(_OPEN)]


def rename(session: Session, known: Submission, study_name: str) -> None:
    session.run(_RENAME, **known.where, name=study_name)


def start_clock(session: Session, known: Submission, seconds: float) -> None:
    """Only the first call counts."""
    session.run(_LIMIT, **known.where, at=session.now() + seconds)


def close(session: Session, known: Submission, state: State) -> None:
    session.run(_CLOSE, **known.where, level=int(state))


def count_stall(session: Session, known: Submission, *, stalled: bool) -> int:
    session.run(_STALL if stalled else _MOVE, **known.where)
    return read(session, known).stalls


def _from_row(values: Row) -> Submission:
    row: dict[str, Any] = dict(zip(_c.keys(), values, strict=True))
    return Submission(state=State(row.pop("state")), **row)
