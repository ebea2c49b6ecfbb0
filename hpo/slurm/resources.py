"""From what ``submit`` was given to sbatch's options."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import UsageError
from ..study.config import RunnerConfig
from .batch_script import STORAGE_VARIABLE

WARNING_SECONDS = 60
_REQUEUE_SECONDS = 10  # Of the warning's time, what a job keeps for requeuing itself.

# Options that would undo the script, or hide something from us, and what to do instead.
_RESERVED = {
    "--array": "Use --jobs and --at-once",
    "--nodes": "A job is one runner on one node; use --jobs",
    "--ntasks": "A job is one runner; use --workers",
    "--job-name": "Use submit's own --job-name",
    "--signal": "Use submit's own --signal",
    "--time": "Use submit's own --time",
    "--no-requeue": "To end at the time limit, give a shorter --timeout",
    "--wrap": "Use --setup for commands of your own",
    "--export-file": "Use --setup, or --sbatch=--export=LIST",
    "--clusters": "Submit from that cluster's login node",
    "--test-only": "Pipe --dry-run into `sbatch --test-only`",
    "--wait": "Follow the study with `trialyard status --watch`",
}


@dataclass(frozen=True, kw_only=True)
class Resources:
    jobs: int
    at_once: int | None = None
    job_name: str | None = None
    time_seconds: float | None = None
    signal: str | None = "USR1"
    warning_seconds: float | None = None
    named: Mapping[str, str | int | None]
    """Options that go to sbatch as they are, by its names."""
    extra: tuple[str, ...] = ()


def job_name(resources: Resources, study: str) -> str:
    return resources.job_name or "trialyard-" + re.sub(r"[^\w.-]+", "_", study, flags=re.ASCII)[:60]


def directives(resources: Resources, run: RunnerConfig, study: str, *, secret: bool) -> list[str]:
    named = dict(resources.named)
    extra = [option for text in resources.extra for option in _split(text)]
    ranks, gpus = run.nproc_per_trial, _gpus(named)
    each = ranks if run.gpus_per_trial is None else run.gpus_per_trial
    if (gpus and each > gpus) or 0 < each < ranks:
        raise UsageError(
            f"A trial of {ranks} process(es) and {each} GPU(s) does not fit a job. Each process "
            "needs a GPU of its own, and --gpus-per-job must be at least --gpus-per-trial."
        )
    if not any(option.startswith(("--cpus-per-", "--exclusive")) for option in extra):
        workers = run.workers or (gpus and gpus // max(each, 1))
        processes = (workers or 1) * ranks if workers or ranks > 1 else None
        named["cpus-per-task"] = named.get("cpus-per-task") or processes
    throttle = f"%{resources.at_once}" if resources.at_once else ""
    options = [
        f"--job-name={job_name(resources, study)}",
        f"--array=0-{resources.jobs - 1}{throttle}",
        "--nodes=1",
        "--ntasks=1",
        *(f"--{name}={value}" for name, value in named.items() if value is not None),
        *_time_options(resources),
        "--requeue",
        "--open-mode=append",
        *extra,
    ]
    if run.gpus and run.gpus.lower() != "none" and not _asks_for_gpus(options):
        raise UsageError(
            f"--gpus {run.gpus} chooses among the GPUs that a job has, and these jobs ask for "
            "none. Ask Slurm for them with --gpus-per-job N."
        )
    if run.gpus_per_trial and not _asks_for_gpus(options):
        raise UsageError("--gpus-per-trial needs GPUs. Ask Slurm for them with --gpus-per-job N.")
    return _exporting_storage(options) if secret else options


def value_of(options: Sequence[str], name: str) -> str | None:
    """The last one wins, as in sbatch."""
    values = [option.partition("=")[2] for option in options if option.startswith(f"{name}=")]
    return values[-1] if values else None


def _gpus(named: Mapping[str, str | int | None]) -> int | None:
    """By default there is a worker for each."""
    found = re.search(r"\bgpu:(?:[\w.-]+:)?(\d+)(?:,|$)", str(named.get("gres") or ""))
    return int(found[1]) if found else None


def fit_grace(resources: Resources, run: RunnerConfig) -> tuple[Resources, RunnerConfig]:
    """Make the warning signal and ``--grace`` fit each other, whichever of them was given."""
    if not resources.signal:
        return resources, run
    needed = run.grace + min(_REQUEUE_SECONDS, run.grace / 5) if run.grace else 0.0
    if resources.warning_seconds and resources.warning_seconds < (run.grace or 0.0):
        raise UsageError(
            f"--grace is {run.grace:g} s, but --signal warns a job only "
            f"{resources.warning_seconds:g} s before its time limit. Leave one of them out."
        )
    usual = min(WARNING_SECONDS, _limit_seconds(resources) / 6)
    warning = math.ceil(resources.warning_seconds or max(usual, needed))
    grace = run.grace or float(math.floor(warning - min(_REQUEUE_SECONDS, warning / 6)) or 1)
    return replace(resources, warning_seconds=warning), replace(run, grace=grace)


def _limit_seconds(resources: Resources) -> float:
    return math.ceil(resources.time_seconds / 60) * 60 if resources.time_seconds else math.inf


def _time_options(resources: Resources) -> Iterator[str]:
    limit = _limit_seconds(resources)
    if resources.time_seconds:
        minutes = int(limit) // 60
        days = f"{minutes // 1440}-" if minutes >= 1440 else ""
        yield f"--time={days}{minutes // 60 % 24:02d}:{minutes % 60:02d}:00"
    if resources.signal and (warning := resources.warning_seconds):
        if warning >= min(limit, 2**16):
            raise UsageError(
                f"A warning {warning} s before the time limit leaves a job no time, or is more "
                "than Slurm's 18 hours. Give a shorter --signal or --grace, or a longer --time."
            )
        yield f"--signal=B:{resources.signal}@{warning}"


def _split(text: str) -> Iterator[str]:
    """``--comment=two words`` is one option. So is ``--qos high``, and ``--a=1 --b`` is two."""
    try:
        one = re.match(r"--[\w-]+=", text) and not re.search(r"\s--?[A-Za-z]", text)
        words = [text] if one else shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--sbatch {text!r}: {error}. Give one option as --NAME=VALUE.") from None
    while words:
        option = words.pop(0)
        if "=" not in option and words and not words[0].startswith("-"):
            option += f"={words.pop(0)}"
        name = option.partition("=")[0]
        if not re.fullmatch(r"--[a-z][a-z0-9-]*", name):
            raise UsageError(
                f"--sbatch {text!r} is not a long option of sbatch. "
                "Write it as in --sbatch=--constraint=a100."
            )
        for reserved, remedy in _RESERVED.items():
            # sbatch takes abbreviations. --export is an option in its own right.
            if reserved.startswith(name) and name != "--export":
                raise UsageError(f"sbatch's {reserved} cannot be passed on. {remedy}.")
        yield option


def _asks_for_gpus(options: Sequence[str]) -> bool:
    ways = ("--gres", "--gpus", "--tres", "--exclusive")
    by_site = any(name.startswith(("SBATCH_GRES", "SBATCH_GPUS")) for name in os.environ)
    return by_site or any(option.startswith(ways) for option in options)


def _exporting_storage(options: list[str]) -> list[str]:
    """A user or a site that exports no variables would leave the jobs without their database."""
    exported = value_of(options, "--export") or os.environ.get("SBATCH_EXPORT", "ALL")
    if "ALL" in exported.upper().split(","):
        return options
    kept = [] if exported.upper() in ("", "NONE", "NIL") else [exported]
    others = [option for option in options if not option.startswith("--export=")]
    return [*others, f"--export={','.join([*kept, STORAGE_VARIABLE])}"]
