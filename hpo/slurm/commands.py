"""Slurm's own commands: sbatch, squeue, sinfo, scontrol and scancel."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import UsageError

_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.ASCII)
_NO_ANSWER = re.compile(
    r"timed out|Unable to contact slurm controller|Zero Bytes were|in standby mode"
    r"|temporarily unavailable|Connection (reset|refused)|Communication connection failure"
)
RETRY_PAUSES_SECONDS = (1.0, 3.0, 10.0)


class SlurmError(UsageError):
    """A command is missing, or said no."""


class ControllerSilent(SlurmError):
    """It is busy or down. What was asked of it may or may not have been done."""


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


def sbatch(
    script: str, options: Sequence[str], environment: Mapping[str, str], *, name: str, token: str
) -> tuple[str, str]:
    """Returns the job's id, and whatever else sbatch had to say.

    A controller that does not answer in time may take the job all the same. So before another
    try, we look for a job of this name whose script holds the token.
    """
    for tries, pause in enumerate((*RETRY_PAUSES_SECONDS, None)):
        try:
            words = ("sbatch", *options, "--parsable")
            done = _call(*words, script=script, environment=environment, pauses=())
        except ControllerSilent:
            if pause is None:
                raise
            _pause("sbatch", pause)
            if taken := _arrays_with(name, token):
                return _only(taken[0], taken), ""
            continue
        if ids := re.findall(r"^(\d+)(?:;.*)?$", done.stdout, re.MULTILINE):
            return _only(ids[-1], _arrays_with(name, token) if tries else []), done.stderr.strip()
        break
    raise SlurmError(f"sbatch gave no job id.\n{done.stdout}{done.stderr}".strip())


def _arrays_with(name: str, token: str) -> list[str]:
    listed = _call("squeue", "--noheader", "--all", "--me", "-o", "%F %j").stdout.splitlines()
    rows = (line.partition(" ") for line in listed)
    arrays = sorted({array for array, _, its_name in rows if its_name == name})
    return [a for a in arrays if token in _call("scontrol", "write", "batch_script", a, "-").stdout]


def _only(kept: str, arrays: Sequence[str]) -> str:
    for array in set(arrays) - {kept}:
        cancel(array)
    return kept


def partitions(seconds: float) -> list[str]:
    """Those that take jobs. It asks once, and waits no longer than this."""
    lines = _call("sinfo", "--noheader", "-o", "%a %R", pauses=(), seconds=seconds).stdout
    return sorted({line[3:] for line in lines.splitlines() if line.startswith("up ")})


def kill_wait_seconds(seconds: float) -> int | None:
    """The time between Slurm's SIGTERM and its SIGKILL."""
    config = _call("scontrol", "show", "config", pauses=(), seconds=seconds).stdout
    found = re.search(r"^KillWait\s*=\s*(\d+)", config, re.MULTILINE)
    return int(found[1]) if found else None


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
    *words: str,
    script: str = "",
    environment: Mapping[str, str] | None = None,
    pauses: Sequence[float] = RETRY_PAUSES_SECONDS,
    seconds: float | None = None,
) -> subprocess.CompletedProcess[str]:
    """A busy controller times out now and then. So the command must be safe to repeat."""
    require(words[0])
    if environment is None:  # A user's defaults, such as SQUEUE_STATES, would filter the answer.
        own = f"{words[0].upper()}_"
        environment = {name: text for name, text in os.environ.items() if not name.startswith(own)}
    try:
        done = subprocess.run(
            words,
            input=script,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise ControllerSilent(f"{words[0]} got no answer within {seconds:g} s") from None
    if not done.returncode:
        return done
    said = (done.stderr or done.stdout).strip() or f"{words[0]} failed."
    if not _NO_ANSWER.search(said):
        raise SlurmError(said)
    if not pauses:
        raise ControllerSilent(said)
    _pause(words[0], pauses[0])
    return _call(*words, script=script, environment=environment, pauses=pauses[1:])


def _pause(program: str, seconds: float) -> None:
    print(
        f"Slurm's controller did not answer {program}. Trying again.", file=sys.stderr, flush=True
    )
    time.sleep(seconds)
