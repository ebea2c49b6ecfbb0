"""Calling Slurm's own commands, whose controller may be busy."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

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


def call(*words: str) -> str:
    """Its output. A busy controller times out now and then, so it must be safe to repeat."""
    for pause in RETRY_PAUSES_SECONDS:
        try:
            return call_once(*words).stdout
        except ControllerSilent:
            _pause(words[0], pause)
    return call_once(*words).stdout


def call_once(
    *words: str, script: str = "", env: Mapping[str, str] | None = None, wait: float | None = None
) -> subprocess.CompletedProcess[str]:
    """``wait`` is the longest that it may take, in seconds."""
    require(words[0])
    if env is None:  # A user's defaults, such as SQUEUE_STATES, would filter the answer.
        own = f"{words[0].upper()}_"
        env = {name: text for name, text in os.environ.items() if not name.startswith(own)}
    try:
        done = subprocess.run(
            words, input=script, env=env, capture_output=True, errors="replace", timeout=wait
        )
    except subprocess.TimeoutExpired:
        raise ControllerSilent(f"{words[0]} got no answer within {wait:g} s") from None
    if done.returncode:
        said = (done.stderr or done.stdout).strip() or f"{words[0]} failed."
        raise ControllerSilent(said) if _NO_ANSWER.search(said) else SlurmError(said)
    return done


def sbatch(
    script: str, options: Sequence[str], env: Mapping[str, str], *, name: str, token: str
) -> tuple[str, str]:
    """Returns the job's id, and whatever else sbatch had to say.

    A controller that does not answer in time may take the job all the same. So before another
    try, we look for a job of this name whose script holds the token, and keep only one.
    """

    def taken() -> list[str]:
        arrays = sorted(set(_jobs_named(name, "%F", "--me")))
        return [a for a in arrays if token in call("scontrol", "write", "batch_script", a, "-")]

    def only(kept: str, arrays: Sequence[str]) -> str:
        for array in set(arrays) - {kept}:
            call("scancel", array)
        return kept

    for tries, pause in enumerate((*RETRY_PAUSES_SECONDS, None)):
        try:
            done = call_once("sbatch", *options, "--parsable", script=script, env=env)
        except ControllerSilent:
            if pause is None:
                raise
            _pause("sbatch", pause)
            if arrays := taken():
                return only(arrays[0], arrays), ""
            continue
        if ids := re.findall(r"^(\d+)(?:;.*)?$", done.stdout, re.MULTILINE):
            return only(ids[-1], taken() if tries else []), done.stderr.strip()
        break
    raise SlurmError(f"sbatch gave no job id.\n{done.stdout}{done.stderr}".strip())


def states(array: str, name: str) -> list[str]:
    """Of the array's jobs that have not ended. The name tells it from a later job with its id."""
    try:
        return _jobs_named(name, "%T", "--array", f"--jobs={array}")
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise


def cancel_pending(array: str, name: str) -> int:
    """Returns how many there were."""
    if pending := states(array, name).count("PENDING"):
        call("scancel", "--state=PENDING", array)
    return pending


def _jobs_named(name: str, field: str, *filters: str) -> list[str]:
    """That field of squeue's, for each job."""
    lines = call("squeue", "--noheader", "--all", *filters, "-o", f"{field} %j").splitlines()
    return [value for value, _, its in (line.partition(" ") for line in lines) if its == name]


def _pause(program: str, seconds: float) -> None:
    print(f"Slurm's controller did not answer {program}. Trying again.", file=sys.stderr)
    time.sleep(seconds)
