"""The runners of a study. One heartbeat renews the leases of all of a runner's workers."""

from __future__ import annotations

import json
import os
import socket
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import bindparam, select

from ..rows.study_rows import StudyKey
from ..snapshots import LiveProgress, WorkerStatus
from ..sql.connection import Session, Statement, upsert
from ..sql.dialects import Now
from ..sql.tables import runners, studies, yard_studies

_is_runner = runners.c.runner == bindparam("runner")
_in_study = runners.c.study == bindparam("uuid")
_BEAT = upsert(runners, ["runner"], [c.name for c in runners.c if c.name not in ("runner", "stop")])
_ALL = Statement(select(runners, Now()).where(_in_study))
_STATUS = Statement(
    select(runners.c.stop, runners.c.seen_at + runners.c.lease_seconds - Now()).where(_is_runner)
)
_STOP = Statement(
    runners.update()
    .where(_in_study, runners.c.stop < bindparam("level"))
    .values(stop=bindparam("level"))
)
_REMOVE = Statement(runners.delete().where(_is_runner))
_STUDY_OF_JOB = Statement(
    select(studies.c.study_name)
    .where(studies.c.study_id == yard_studies.c.study_id, yard_studies.c.study == runners.c.study)
    .where(runners.c.job == bindparam("job"), runners.c.host == bindparam("host"))
    .where(runners.c.seen_at > Now() - runners.c.lease_seconds)
)


class Stop(IntEnum):
    NO = 0
    STUDY = 1  # The script called `study.stop()`: the study is finished.
    SOON = 2
    NOW = 3


def this_process() -> str:
    me = psutil.Process()
    return json.dumps({"machine": _machine(), "pid": me.pid, "started": _since_boot(me)})


@dataclass(frozen=True, kw_only=True)
class Runner:
    """What a runner says of itself."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    host: str = field(default_factory=socket.gethostname)
    process: str = field(default_factory=this_process)
    job: str | None = None
    lease_seconds: float
    timeout_seconds: float | None = None
    seconds_left: float | None = None
    workers: tuple[WorkerStatus, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """A runner as the database knows it."""

    runner: Runner
    silent_seconds: float
    stop: Stop

    @property
    def expired(self) -> bool:
        return self.silent_seconds > self.runner.lease_seconds

    @property
    def dead(self) -> bool:
        """Known for sure only on the runner's own host."""
        process = json.loads(self.runner.process)
        if process["machine"] != _machine():
            return False
        try:
            found = psutil.Process(process["pid"])
            reused = abs(_since_boot(found) - process["started"]) > 2
            return bool(reused or found.status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return _is_free(process["pid"])
        except psutil.Error:
            return False

    @property
    def live(self) -> bool:
        return not (self.expired or self.dead)


def write_heartbeat(session: Session, key: StudyKey, runner: Runner) -> None:
    now = session.now()
    session.run(
        _BEAT,
        runner=runner.id,
        study=key.uuid,
        host=runner.host,
        process=runner.process,
        job=runner.job,
        lease_seconds=runner.lease_seconds,
        seen_at=now,
        timeout_seconds=runner.timeout_seconds,
        deadline=None if runner.seconds_left is None else now + runner.seconds_left,
        workers_json=_workers_json(runner.workers),
    )


def heartbeats(session: Session, key: StudyKey) -> list[Heartbeat]:
    found = []
    for *values, now in session.all(_ALL, uuid=key.uuid):
        row = dict(zip(runners.c.keys(), values, strict=True))
        runner = Runner(
            id=row["runner"],
            host=row["host"],
            process=row["process"],
            job=row["job"],
            lease_seconds=row["lease_seconds"],
            timeout_seconds=row["timeout_seconds"],
            seconds_left=None if row["deadline"] is None else max(0.0, row["deadline"] - now),
            workers=tuple(map(_worker, json.loads(row["workers_json"]))),
        )
        silent = now - row["seen_at"]
        found.append(Heartbeat(runner=runner, silent_seconds=silent, stop=Stop(row["stop"])))
    return found


def runner_status(session: Session, runner_id: str) -> tuple[Stop, bool]:
    """Whether the runner was asked to stop, and whether its lease holds."""
    row = session.first(_STATUS, runner=runner_id)
    return (Stop.NO, False) if row is None else (Stop(row[0]), row[1] > 0)


def study_of_job(session: Session, job: str) -> str | None:
    """The name of the study that this host's live runner in that Slurm job has joined."""
    row = session.first(_STUDY_OF_JOB, job=job, host=socket.gethostname())
    return None if row is None else str(row[0])


def request_stop(session: Session, key: StudyKey, level: Stop) -> None:
    """It reaches the runners that there are now. One that starts later goes on with the study."""
    session.run(_STOP, uuid=key.uuid, level=int(level))


def remove(session: Session, runner_id: str) -> None:
    session.run(_REMOVE, runner=runner_id)


def _workers_json(workers: Sequence[WorkerStatus]) -> str:
    rows = [asdict(worker) for worker in workers]
    text = json.dumps(rows, default=dict)
    if len(text) > 60_000:  # MySQL's TEXT holds 64 KiB.
        for row in rows:
            if row["activity"]:
                row["activity"] = {k: row["activity"][k] for k in ("trial", "epoch", "epochs")}
        text = json.dumps(rows)
    return text


def _worker(row: dict[str, Any]) -> WorkerStatus:
    if activity := row["activity"]:
        activity["curve"] = tuple(activity.get("curve", ()))
        row["activity"] = LiveProgress(**_known(LiveProgress, activity))
    return WorkerStatus(**_known(WorkerStatus, row))


def _known(kind: type[LiveProgress | WorkerStatus], row: dict[str, Any]) -> dict[str, Any]:
    """A later release on another host may say more."""
    return {f.name: row[f.name] for f in fields(kind) if f.name in row}


@cache
def _machine() -> str:
    """Equal only where process ids mean the same: one boot of one host, in one container."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)


def _is_free(pid: int) -> bool:
    """Some hosts hide other users' processes from /proc."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _since_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()
