"""What a Slurm job array must remember across requeues, and how ``stop`` finds it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ..sql.connection import Session

_IS_IT = "token = :token AND job = :job"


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


def add(session: Session, new: Submission) -> None:
    """Unless it is there: ``submit`` and each of its jobs all try."""
    if read(session, new) is new:
        names = {"job_name": new.job_name, "study_name": new.study_name}
        session.upsert("yard_submissions", token=new.token, job=new.job, **names)


def read(session: Session, known: Submission) -> Submission:
    """``known`` itself, if it is not stored."""
    return next(iter(_select(session, _IS_IT, token=known.token, job=known.job)), known)


def still_open(session: Session) -> list[Submission]:
    """One whose jobs were all cancelled stays open; only Slurm knows that."""
    return _select(session, "state = 0")


def rename(session: Session, known: Submission, study_name: str) -> None:
    _update(session, known, "study_name = :new", study_name)


def start_clock(session: Session, known: Submission, seconds: float) -> None:
    """Only the first call counts."""
    _update(session, known, "deadline = COALESCE(deadline, CLOCK + :new)", seconds)


def close(session: Session, known: Submission, state: State) -> None:
    _update(session, known, "state = CASE WHEN state < :new THEN :new ELSE state END", int(state))


def count_stall(session: Session, known: Submission, *, stalled: bool) -> int:
    _update(session, known, "stalls = stalls + 1" if stalled else "stalls = 0")
    return read(session, known).stalls


def _select(session: Session, where: str, **values: str) -> list[Submission]:
    sql = f"""SELECT token, job, job_name, study_name, deadline, state, stalls
        FROM yard_submissions WHERE {where}"""
    rows = session.records(sql, **values)
    return [Submission(state=State(row.pop("state")), **row) for row in rows]


def _update(session: Session, known: Submission, assignment: str, new: Any = None) -> None:
    sql = f"UPDATE yard_submissions SET {assignment} WHERE {_IS_IT}"
    session.run(sql, token=known.token, job=known.job, new=new)
