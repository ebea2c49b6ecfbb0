"""The batch script that ``submit`` writes. Three readers, three ways to quote."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..study import submitted
from ..study.config import RunnerConfig

STORAGE_VARIABLE = "TRIALYARD_STORAGE"
IDLE_SECONDS = 30.0
# Part of the stored format: a script that somebody has kept must go on working.
JOB_MODULE = "trialyard.hpo.slurm.job"

_VALUES = (
    *("trials", "total_epochs", "timeout", "workers", "gpus", "sampler", "pruner", "seed"),
    *("keep_best", "max_paused", "nproc_per_trial", "gpus_per_trial", "max_failures"),
    *("trial_timeout", "lease_timeout", "grace", "study"),
)
_SWITCHES = ("isolate", "pause", "independent", "accept_changes")


@dataclass(frozen=True, kw_only=True)
class Batch:
    directives: tuple[str, ...]
    """Each is ``--name`` or ``--name=value``."""
    folder: Path
    setup: tuple[str, ...]
    token: str
    study: str
    idle_seconds: float
    storage: str | None
    """``None`` if it holds a secret, and must come from the environment."""
    source: Path | None
    """The copy of the source that the jobs run."""
    run: RunnerConfig


def render(batch: Batch) -> str:
    if batch.storage:
        storage = [f"export {STORAGE_VARIABLE}={_word(batch.storage)}"]
    else:
        storage = [
            "# The database's URL holds a password, so it comes from sbatch's environment.",
            f': "${{{STORAGE_VARIABLE}:?set it before sbatch}}"',
        ]
    job = [
        [sys.executable, "-P", "-m", JOB_MODULE],
        [f"--token={batch.token}", f"--name={batch.study}", f"--idle={batch.idle_seconds:g}"],
    ]
    lines = [
        "#!/bin/bash",
        "# Written by `trialyard submit`. Each job of the array is a runner of one study.",
        *map(_directive, batch.directives),
        "",
        "set -e",
        "trap '' USR1 USR2  # A warning that comes during the set-up must not kill the job.",
        f"cd {_word(str(batch.folder))}",
        *(["", *batch.setup] if batch.setup else []),
        "",
        *storage,
        *([f"export {submitted.VARIABLE}={_word(str(batch.source))}"] if batch.source else []),
        "",
        "# This is `trialyard run`, within a process that requeues the job when it should go on.",
        "exec " + " \\\n    ".join(map(_line, [*job, *_run_words(batch.run)])),
    ]
    return "\n".join(lines) + "\n"


def log_pattern(folder: Path) -> str:
    if "\\" in str(folder):  # To Slurm it means "expand nothing", and cannot itself be escaped.
        raise UsageError(
            f"Slurm cannot keep logs in {str(folder)!r}, for its backslash. "
            "Choose another --dir, or add --sbatch=--output=FILE."
        )
    return str(folder).replace("%", "%%") + "/%A_%a.log"


def _run_words(options: RunnerConfig) -> Iterator[list[str]]:
    yield ["run", *options.target.words]
    yield [f"--dir={options.root}"]
    for direction in options.directions:
        yield [f"--direction={direction}"]
    for name in _VALUES:
        if (value := getattr(options, name)) != getattr(RunnerConfig, name):
            text = str(value).removesuffix(".0") if isinstance(value, float) else value
            yield [f"--{name.replace('_', '-')}={text}"]
    for name in _SWITCHES:
        if (value := getattr(options, name)) != getattr(RunnerConfig, name):
            yield [f"--{'' if value else 'no-'}{name.replace('_', '-')}"]
    if options.from_study:
        yield [f"--from={options.from_study}"]
    for word in options.baseline:
        yield [f"--baseline={word}"]
    for name in sorted(options.switched_off):
        yield [f"--no-{name}"]
    if options.arguments:
        yield ["--", *options.arguments]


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


def _line(words: Sequence[str]) -> str:
    return " ".join(map(_word, words))


def _word(text: str) -> str:
    """On one line, and in printable characters: sbatch refuses a script with a DOS line break."""
    if text.isprintable():
        return shlex.quote(text)
    safe = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in safe else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"
