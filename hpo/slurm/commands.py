"""Slurm's own commands: sbatch, squeue, scontrol and scancel."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import UsageError

_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.ASCII)


class SlurmError(UsageError):
    """A command is missing, or said no."""


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """What Slurm says of a job that has had a signal."""

    running: bool = True
    out_of_time: bool = False
    preempted: bool = False
    share_used: float = 0.0
    """Of its time limit; zero without one."""


def parse_time(text: str) -> int | None:
    """Seconds, from M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not (match := _TIME.fullmatch(text)):
        return None
    days, *rest = match.groups()
    parts = [int(part) for part in rest if part is not None]
    units = (60, 1) if days is None and len(parts) < 3 else (3600, 60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))


def require(program: str) -> None:
    if not shutil.which(program):
        raise SlurmError(
            f"Slurm's {program} is not on the PATH. "
            "Run this on a login node of the cluster, or load its Slurm module."
        )


def sbatch(script: str, options: Sequence[str], environment: Mapping[str, str]) -> tuple[str, str]:
    """Returns the job's id, and whatever else sbatch had to say."""
    done = _call("sbatch", *options, "--parsable", script=script, environment=environment)
    if not (ids := re.findall(r"^(\d+)(?:;.*)?$", done.stdout, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id.\n{done.stdout}{done.stderr}".strip())
    return ids[-1], done.stderr.strip()


def states(array: str, name: str) -> list[str]:
    """Of the array's jobs that have not ended. The name tells it from a later job with its id."""
    try:
        done = _call("squeue", "--noheader", "--all", "--array", f"--jobs={array}", "-o", "%T %j")
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    rows = (line.partition(" ") for line in done.stdout.splitlines())
    return [state for state, _, its_name in rows if its_name == name]


def cancel(array: str) -> None:
    _call("scancel", array)


def cancel_pending(array: str, name: str) -> int:
    """Returns how many there were."""
    if pending := states(array, name).count("PENDING"):
        _call("scancel", "--state=PENDING", array)
    return pending


def job_status(job: str) -> JobStatus:
    fields = "State:|,Reason:|,PreemptTime:|,TimeUsed:|,TimeLimit:|"
    done = _call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={fields}")
    if done.stdout.count("|") != 5:
        return JobStatus()
    state, reason, preempted_at, used, limit, _ = map(str.strip, done.stdout.split("|"))
    return JobStatus(
        running=state == "RUNNING",
        out_of_time=reason == "TimeLimit",
        preempted=any(map(str.isdigit, preempted_at)),
        share_used=(parse_time(used) or 0) / (parse_time(limit) or float("inf")),
    )


def requeue(job: str) -> None:
    try:
        _call("scontrol", "requeue", job)
    except SlurmError as error:
        if "pending" not in str(error):  # Slurm has got there first.
            raise


def postpone(job: str, *, after: Sequence[str], minutes: int) -> None:
    """Keep a pending job in the queue until those jobs have ended; with none, for that long."""
    condition = f"Dependency=afterany:{':'.join(after)}"
    _call(
        "scontrol",
        "update",
        f"JobId={job}",
        condition if after else f"StartTime=now+{minutes}minutes",
    )


def _call(
    *words: str, script: str = "", environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    require(words[0])
    done = subprocess.run(
        words, input=script, env=environment, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise SlurmError((done.stderr or done.stdout).strip() or f"{words[0]} failed.")
    return done
