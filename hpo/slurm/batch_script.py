"""From what ``submit`` was given to sbatch's options and the batch script."""

import math
import os
import re
import secrets
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path

from ...observers.formatting import parse_duration
from ..errors import UsageError
from ..study import copies
from ..study.config import Parsed, RunnerConfig, count, duration, flag, flag_names
from .commands import parse_time

STORAGE_VARIABLE = "TRIALYARD_STORAGE"
IDLE_SECONDS = 30.0
_WARNING_SECONDS = 60
_REQUEUE_SECONDS = 10  # Of the warning's time, what a job keeps for requeuing itself.
# Part of the stored format: a script that somebody has kept must go on working.
_JOB_MODULE = "trialyard.hpo.slurm.job"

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
_COUNT = count(most=1_000_000)


def _time(text: str) -> float:
    """Slurm's forms come first, so a bare number is minutes here."""
    seconds = parse_time(text)
    if seconds == 0:
        raise ValueError("a job needs some time. Leave the option out for the partition's limit.")
    try:
        return seconds or parse_duration(text)
    except ValueError:
        raise ValueError(f"{text!r} is no time limit. Write 90m, 4h, 4:00:00 or 1-12.") from None


def _signal(text: str) -> tuple[str | None, float | None]:
    """Its name, and how many seconds before the time limit it comes."""
    if text.lower() == "none":
        return None, None
    match = re.fullmatch(r"(?:B:)?(?:(?:SIG)?(USR[12])(?:@|$))?([\d.].*)?", text, re.IGNORECASE)
    if not (match and text):
        raise ValueError(f"{text!r} is no warning. Write 2m, USR1@120, USR2@2m or none.")
    return (match[1] or "USR1").upper(), parse_duration(match[2]) if match[2] else None


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    """Those that ``submit`` has and ``run`` lacks."""

    jobs: int = flag("Runners.  [default: 1]", _COUNT, default=1)
    at_once: int | None = flag("The most jobs that run together.", _COUNT)
    partition: str | None = flag("Slurm's partition.", None, "--partition", "-p", metavar="NAME")
    account: str | None = flag("The account to charge.", None, "--account", "-A", metavar="NAME")
    qos: str | None = flag("Slurm's quality of service.", metavar="NAME")
    time: float | None = flag(
        "For each job: 4h, or as for sbatch. A job that reaches it is requeued.",
        Parsed("limit", _time),
        "--time",
        "-t",
    )
    cpus_per_task: int | None = flag(
        "CPUs for each job.  [default: --workers]", _COUNT, "--cpus-per-task", "--cpus", "-c"
    )
    mem: str | None = flag("Memory for each job, such as 16G.", metavar="SIZE")
    gpus_per_job: str | None = flag("GPUs for each job, such as 2 or a100:2.", metavar="[TYPE:]N")
    gres: str | None = flag("Slurm's generic resources.", metavar="LIST")
    job_name: str | None = flag(
        "[default: trialyard-STUDY]", None, "--job-name", "-J", metavar="NAME"
    )
    signal: tuple[str | None, float | None] = flag(
        "How long before its time limit a job is warned, and leaves.  [default: USR1@60s]",
        Parsed("signal", _signal),
        default=("USR1", None),
        metavar="[USR1|USR2@]DURATION|none",
    )
    idle_timeout: float = flag(
        "A job that has had no trial for this long gives its node up.  [default: 30s]",
        duration(),
        default=IDLE_SECONDS,
    )
    sbatch: tuple[str, ...] = flag(
        "Any other option of sbatch, as in --sbatch=--constraint=a100. Repeat it.",
        default=(),
        metavar="OPTION",
    )
    setup: tuple[str, ...] = flag(
        "A line of bash that each job runs first, such as 'module load cuda'. Repeat it.",
        default=(),
        metavar="LINE",
    )


class BatchScript:
    """Making one refuses the options that Slurm or a job would."""

    def __init__(
        self, slurm: SlurmOptions, run: RunnerConfig, study: str, has_secret: bool
    ) -> None:
        self.slurm, self.run, self.study, self.token = slurm, run, study, secrets.token_hex(6)
        plain = re.sub(r"[^\w.-]+", "_", study, flags=re.ASCII)[:60]
        self.job_name = slurm.job_name or f"trialyard-{plain}"
        self.has_secret = has_secret
        """Whether the database's URL holds a password."""
        extra = [option for text in slurm.sbatch for option in _split(text)]
        times, self._grace = _time_options(slurm, run.grace)
        self.options = [
            f"--job-name={self.job_name}",
            f"--array=0-{slurm.jobs - 1}" + (f"%{slurm.at_once}" if slurm.at_once else ""),
            "--nodes=1",
            "--ntasks=1",
            *_resource_options(slurm, run, extra),
            *times,
            "--requeue",
            "--open-mode=append",
            *extra,
        ]
        """For sbatch. Each is ``--name`` or ``--name=value``."""
        # A user or a site that exports no variables would leave the jobs without their database.
        exported = self.value_of("--export") or os.environ.get("SBATCH_EXPORT", "ALL")
        if self.has_secret and "ALL" not in exported.upper().split(","):
            kept = [] if exported.upper() in ("", "NONE", "NIL") else [exported]
            self.options = [each for each in self.options if not each.startswith("--export=")]
            self.options.append(f"--export={','.join([*kept, STORAGE_VARIABLE])}")

    def value_of(self, name: str) -> str | None:
        """Of one of sbatch's options. The last one wins, as in sbatch."""
        given = (each for each in reversed(self.options) if each.startswith(f"{name}="))
        return next((option.partition("=")[2] for option in given), None)

    def keep_logs_in(self, folder: Path) -> None:
        if "\\" in str(folder):  # To Slurm it means "expand nothing", and cannot itself be escaped.
            raise UsageError(
                f"Slurm cannot keep logs in {str(folder)!r}, for its backslash. "
                "Choose another --dir, or add --sbatch=--output=FILE."
            )
        self.options.append(f"--output={str(folder).replace('%', '%%')}/%A_%a.log")

    def text(self, source: Path | None = None) -> str:
        """``source`` is the copy of the source that the jobs run."""
        storage = [f"export {STORAGE_VARIABLE}={_word(str(self.run.storage))}"]
        if self.has_secret:
            storage = [
                "# The database's URL holds a password, so it comes from sbatch's environment.",
                f': "${{{STORAGE_VARIABLE}:?set it before sbatch}}"',
            ]
        idle = 0.0 if self.run.no_wait else self.slurm.idle_timeout
        command = [
            [sys.executable, "-P", "-m", _JOB_MODULE],
            [f"--token={self.token}", f"--name={self.study}", f"--idle={idle:g}"],
            *_run_words(replace(self.run, grace=self._grace, no_wait=False)),
        ]
        lines = [
            "#!/bin/bash",
            "# Written by `trialyard submit`. Each job of the array is a runner of one study.",
            *map(_directive, self.options),
            "",
            "set -e",
            "trap '' USR1 USR2  # A warning that comes during the set-up must not kill the job.",
            f"cd {_word(str(Path.cwd()))}",
            *(["", *self.slurm.setup] if self.slurm.setup else []),
            "",
            *storage,
            *([f"export {copies.VARIABLE}={_word(str(source))}"] if source else []),
            "",
            "# This is `trialyard run`, within a process that requeues the job when it should "
            "go on.",
            "exec " + " \\\n    ".join(" ".join(map(_word, words)) for words in command),
        ]
        return "\n".join(lines) + "\n"


def _resource_options(slurm: SlurmOptions, run: RunnerConfig, extra: list[str]) -> list[str]:
    """Unless it is told otherwise, a job asks for a CPU for each process that trains."""
    gres, ranks, cpus = slurm.gres, run.nproc_per_trial, slurm.cpus_per_task
    if slurm.gpus_per_job is not None:
        if not re.fullmatch(r"([\w.-]+:)?[1-9]\d*", slurm.gpus_per_job, re.ASCII):
            raise UsageError(
                f"--gpus-per-job {slurm.gpus_per_job!r} is no count. Write 2, or a100:2."
            )
        gres = ",".join(filter(None, [f"gpu:{slurm.gpus_per_job}", gres]))
    found = re.search(r"\bgpu:(?:[\w.-]+:)?(\d+)(?:,|$)", gres or "")
    gpus = int(found[1]) if found else 0
    each = ranks if run.gpus_per_trial is None else run.gpus_per_trial
    if 0 < gpus < each or 0 < each < ranks:
        raise UsageError(
            f"A trial of {ranks} process(es) and {each} GPU(s) does not fit a job. Each process "
            "needs a GPU of its own, and --gpus-per-job must be at least --gpus-per-trial."
        )
    ways = ("--gres", "--gpus", "--tres", "--exclusive", "SBATCH_GRES", "SBATCH_GPUS")
    if gres is None and not any(word.startswith(ways) for word in (*extra, *os.environ)):
        remedy = "Ask Slurm for them with --gpus-per-job N."
        if run.gpus and run.gpus.lower() != "none":
            raise UsageError(
                f"--gpus {run.gpus} chooses among the GPUs that a job has, and these jobs ask for "
                f"none. {remedy}"
            )
        if run.gpus_per_trial:
            raise UsageError(f"--gpus-per-trial needs GPUs. {remedy}")
    workers = run.workers or gpus // max(each, 1)
    if (workers or ranks > 1) and not any(
        option.startswith(("--cpus-per-", "--exclusive")) for option in extra
    ):
        cpus = cpus or max(workers, 1) * ranks
    named = {"partition": slurm.partition, "account": slurm.account, "qos": slurm.qos}
    asked = {**named, "cpus-per-task": cpus, "mem": slurm.mem, "gres": gres}
    return [f"--{name}={value}" for name, value in asked.items() if value is not None]


def _time_options(slurm: SlurmOptions, grace: float | None) -> tuple[list[str], float | None]:
    """With the jobs' ``--grace``. It and the warning fit each other, whichever was given."""
    (signal, warning), options, limit = slurm.signal, [], math.inf
    if slurm.time:
        minutes = math.ceil(slurm.time / 60)
        days, limit = f"{minutes // 1440}-" if minutes >= 1440 else "", 60 * minutes
        options.append(f"--time={days}{minutes // 60 % 24:02d}:{minutes % 60:02d}:00")
    if not signal:
        return options, grace
    if warning and grace and warning < grace:
        raise UsageError(
            f"--grace is {grace:g} s, but --signal warns a job only {warning:g} s before its time "
            "limit. Leave one of them out."
        )
    needed = grace + min(_REQUEUE_SECONDS, grace / 5) if grace else 0.0
    warning = math.ceil(warning or max(min(_WARNING_SECONDS, limit / 6), needed))
    if warning >= min(limit, 2**16):
        raise UsageError(
            f"A warning {warning} s before the time limit leaves a job no time, or is more "
            "than Slurm's 18 hours. Give a shorter --signal or --grace, or a longer --time."
        )
    grace = grace or math.floor(warning - min(_REQUEUE_SECONDS, warning / 6)) or 1
    return [*options, f"--signal=B:{signal}@{warning}"], grace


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


def _run_words(run: RunnerConfig) -> Iterator[list[str]]:
    """The command line that gives these options, with a flag on each line."""
    yield ["run", *run.target.words]
    yield [f"--dir={run.root}"]
    yield from [[f"--study={run.study}"]] * bool(run.study)
    for field in fields(run):
        if field.metadata and (value := getattr(run, field.name)) != field.default:
            name, _, opposite = flag_names(field)[0].partition("/")
            for each in value if isinstance(value, tuple) else [value]:
                text = str(each).removesuffix(".0") if isinstance(each, float) else each
                yield [name if each is True else opposite if each is False else f"{name}={text}"]
    if run.arguments:
        yield ["--", *run.arguments]


def _directive(option: str) -> str:
    """sbatch reads quotes and backslashes much as a shell does, but knows no newline."""
    name, equals, value = option.partition("=")
    if not value.isprintable():
        remedy = "Choose another --dir" if name == "--output" else "Take it out"
        raise UsageError(
            f"Slurm's {name} cannot hold a control character, as in {value!r}. {remedy}."
        )
    if equals and not re.fullmatch(r"[\w%+,./:=@-]+", value, re.ASCII):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def _word(text: str) -> str:
    """On one line, and in printable characters: sbatch refuses a script with a DOS line break."""
    if text.isprintable():
        return shlex.quote(text)
    safe = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in safe else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"
