"""Who may write to a trial. Locks are taken in one order: study, trial, lease."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from optuna.trial import TrialState

from .. import attrs
from ..errors import LeaseLost
from ..rows.study_rows import StudyKey
from ..rows.trial_rows import Changes, write_trial
from ..sql.connection import Session
from ..sql.encoding import store_attrs, store_json

MAX_CRASHES = 3
# A range, where IS NOT NULL would do, so that every planner reads it from the index.
IS_HELD_IN_STUDY = "study = :uuid AND runner > ''"

_FREE = "runner = NULL, worker = NULL, sampling = 0"


@dataclass(frozen=True, kw_only=True)
class Lease:
    study: StudyKey
    trial_id: int
    number: int
    attempt: int
    runner: str
    worker: int
    crashes: int = field(default=0, compare=False)
    """As ``count_crash`` last returned it."""


@dataclass(frozen=True, kw_only=True)
class Failure:
    outcome: attrs.Outcome
    reason: str
    seconds: float | None = None


def held_leases(session: Session, key: StudyKey) -> dict[Lease, bool]:
    """Each lease, and whether its trial still runs: a user can end one from optuna-dashboard."""
    sql = f"""SELECT trial_id, number, attempt, runner, worker, crashes, state
        FROM yard_leases JOIN trials USING (number)
        WHERE study_id = :study_id AND {IS_HELD_IN_STUDY}"""
    rows = session.records(sql, **key.where)
    running = [row.pop("state") == "RUNNING" for row in rows]
    return dict(zip((Lease(study=key, **row) for row in rows), running, strict=True))


def grant(
    session: Session, key: StudyKey, trial_id: int, number: int, *, sampling: bool, **holder: Any
) -> Lease:
    """``holder`` is the runner and the worker."""
    holder |= {"number": number, "attempt": _read(session, key, number, "attempt") + 1}
    session.upsert(
        "yard_leases", study=key.uuid, sampling=int(sampling), ended=0, paused=0, **holder
    )
    crashes = _read(session, key, number, "crashes") if holder["attempt"] > 1 else 0
    return Lease(study=key, trial_id=trial_id, crashes=crashes, **holder)


def hold(session: Session, lease: Lease, epochs: int = 0, steps: int = 0) -> None:
    """Keep the lease to the end of this transaction, or raise ``LeaseLost``."""
    progress = """epochs = CASE WHEN epochs < :epochs THEN :epochs ELSE epochs END,
        steps = CASE WHEN steps < :steps THEN :steps ELSE steps END"""
    if not (
        _lock_trial(session, lease)
        and _update(session, lease, progress, epochs=epochs, steps=min(steps, 2**31 - 1))
    ):
        raise LeaseLost(f"This worker no longer holds trial {lease.number}.")


def write(session: Session, lease: Lease, changes: Changes, epochs: int, steps: int = 0) -> None:
    """Write under the lease; a result ends it. After a lost answer, this can be called again."""
    is_result = changes.state is not None
    try:
        # A trial that ends without a report still costs one epoch of the study's budget.
        hold(session, lease, max(epochs, int(is_result)), steps)
    except LeaseLost:
        ended_by = _read(session, lease.study, lease.number, "attempt * ended")
        if is_result and ended_by == lease.attempt:
            return
        raise
    write_trial(session, lease.trial_id, changes)
    if is_result:
        _update(session, lease, f"{_FREE}, ended = 1")


def epochs_of(session: Session, lease: Lease) -> int:
    """The epochs for which the trial has been charged so far."""
    return _read(session, lease.study, lease.number, "epochs")


def release_sampling_lock(session: Session, lease: Lease) -> None:
    """The trial has all its parameters, so the next may draw its own."""
    _update(session, lease, "sampling = 0")


def release(session: Session, lease: Lease, pause: Changes | None = None) -> bool:
    """Take the lease away. Returns whether that put a running trial back in the queue.

    With ``pause``, which is written along, the trial is left paused.
    """
    running = _lock_trial(session, lease)
    paused = int(running and pause is not None)
    if is_queued := _update(session, lease, f"{_FREE}, paused = {paused}") and running:
        write_trial(session, lease.trial_id, replace(pause or Changes(), state=TrialState.WAITING))
    return is_queued


def fail(session: Session, lease: Lease, failure: Failure) -> None:
    """End the trial on behalf of a worker that cannot."""
    is_pruned = failure.outcome is attrs.Outcome.PRUNED  # By a rank other than 0.
    noted = {
        attrs.OUTCOME: failure.outcome,
        attrs.REASON if is_pruned else attrs.ERROR: failure.reason,
        **({} if failure.seconds is None else {attrs.SECONDS: failure.seconds}),
    }
    state = TrialState.PRUNED if is_pruned else TrialState.FAIL
    write(session, lease, Changes(user_attrs=store_attrs(noted), state=state), 0)


def count_crash(session: Session, lease: Lease, epochs: int, steps: int = 0) -> int:
    """Returns how often the trial's process has now died with no progress between."""
    hold(session, lease, epochs, steps)
    read = partial(_read, session, lease.study, lease.number)
    # The lease also counts epochs whose checkpoints were lost with the first process. So its count
    # serves only for a later process that died in its set-up, and could not tell its own.
    if not epochs and read("crashes"):
        epochs = read("epochs")
    # The count comes first, since MySQL's later assignments see the earlier ones.
    count = """crashes = CASE WHEN :reached > epochs_at_crash OR steps > steps_at_crash
        THEN 1 ELSE crashes + 1 END, epochs_at_crash = :most, steps_at_crash = steps"""
    _update(session, lease, count, reached=epochs, most=max(epochs, read("epochs_at_crash")))
    return read("crashes")


def _read(session: Session, key: StudyKey, number: int, counter: str) -> int:
    """0 for a trial that was never leased."""
    sql = f"SELECT {counter} FROM yard_leases WHERE study = :uuid AND number = :number"
    return int(session.value(sql, uuid=key.uuid, number=number) or 0)


def _update(session: Session, lease: Lease, assignments: str, **values: int) -> bool:
    """It changes nothing, and returns ``False``, unless this attempt holds the lease."""
    sql = f"""UPDATE yard_leases SET {assignments}
        WHERE study = :uuid AND number = :number AND attempt = :attempt AND runner IS NOT NULL"""
    uuid = lease.study.uuid
    return bool(session.run(sql, uuid=uuid, number=lease.number, attempt=lease.attempt, **values))


def _lock_trial(session: Session, lease: Lease) -> bool:
    """Returns whether it runs. After a deletion, SQLite gives the same ids to another study."""
    sql = f"""SELECT state FROM trials
        WHERE trial_id = :trial_id AND number = :number AND study_id = :study_id AND EXISTS (
            SELECT 1 FROM study_system_attributes a
            WHERE a.study_id = :study_id AND a.key = '{attrs.UUID}' AND a.value_json = :uuid
        ) FOR UPDATE"""
    study = {"study_id": lease.study.study_id, "uuid": store_json(lease.study.uuid)}
    return bool(
        session.value(sql, trial_id=lease.trial_id, number=lease.number, **study) == "RUNNING"
    )
