"""The runners of a study. One heartbeat renews the leases of all of a runner's workers."""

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

from ..rows.study_rows import StudyKey
from ..snapshots import LiveProgress, WorkerStatus
from ..sql.connection import Session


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
    session.upsert(
        "yard_runners",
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
    sql = """SELECT runner AS id, host, process, job, lease_seconds, timeout_seconds, workers_json,
        stop, deadline - CLOCK AS remaining, CLOCK - seen_at AS silent
        FROM yard_runners WHERE study = :uuid"""
    found = []
    for row in session.records(sql, uuid=key.uuid):
        left, silent, stop = row.pop("remaining"), row.pop("silent"), Stop(row.pop("stop"))
        workers = tuple(map(_worker, json.loads(row.pop("workers_json"))))
        runner = Runner(**row, seconds_left=left and max(0.0, left), workers=workers)
        found.append(Heartbeat(runner=runner, silent_seconds=silent, stop=stop))
    return found


def live_runners(session: Session, key: StudyKey, own: str | None = None) -> list[Runner]:
    """The caller's ``own`` runner is known not to be dead, which is slow to find out."""
    seen = (each for each in heartbeats(session, key) if not each.expired)
    return [each.runner for each in seen if each.runner.id == own or not each.dead]


def last_to_time_out(live: Sequence[Runner]) -> Runner | None:
    """The study goes on for as long as any of its runners does. ``None`` if one has no limit."""
    if any(runner.seconds_left is None for runner in live):
        return None
    return max(live, key=lambda runner: runner.seconds_left or 0.0, default=None)


def runner_status(session: Session, runner_id: str) -> tuple[Stop, bool]:
    """Whether the runner was asked to stop, and whether its lease holds."""
    sql = "SELECT stop, seen_at + lease_seconds > CLOCK FROM yard_runners WHERE runner = :id"
    stop, holds = session.first(sql, id=runner_id) or (Stop.NO, False)
    return Stop(stop), bool(holds)


def study_of_job(session: Session, job: str) -> str | None:
    """The name of the study that this host's live runner in that Slurm job has joined."""
    sql = """SELECT study_name FROM studies s, yard_studies y, yard_runners r
        WHERE s.study_id = y.study_id AND y.study = r.study
        AND job = :job AND host = :host AND seen_at + lease_seconds > CLOCK"""
    name: str | None = session.value(sql, job=job, host=socket.gethostname())
    return name


def request_stop(session: Session, key: StudyKey, level: Stop) -> None:
    """It reaches the runners that there are now. One that starts later goes on with the study."""
    sql = "UPDATE yard_runners SET stop = :level WHERE study = :uuid AND stop < :level"
    session.run(sql, uuid=key.uuid, level=int(level))


def remove(session: Session, runner_id: str) -> None:
    session.run("DELETE FROM yard_runners WHERE runner = :id", id=runner_id)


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
