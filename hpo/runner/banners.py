"""What ``run`` says before its first trial and after its last."""

from __future__ import annotations

import os
import shlex
from contextlib import closing
from pathlib import Path

import optuna
from sqlalchemy.engine import URL

from ...observers.formatting import counted, duration, escape_controls
from ...storage.errors import StudyGone
from ...storage.optuna_storage import PATIENCE_SECONDS, database_of, reopen
from ...storage.queue.runners import Runner
from ...storage.rows.study_rows import listed_names
from ...storage.sql.url import has_secret, shown, sqlite_file
from ..display.summary import summarize
from ..study.config import RunnerConfig
from ..study.join import JoinedStudy
from ..study.locator import DATABASE_FILE
from .pool import StopReason

_GOES_ON = {
    StopReason.ELSEWHERE: "Other runners hold the remaining trials.",
    StopReason.STOPPED: "Stopped. The same command goes on with the study.",
}


def start_message(study: JoinedStudy, runner: Runner, workers: int) -> list[str]:
    budget, settings = study.budget, study.settings
    limits = [
        *([counted(budget.trials, "trial")] if budget.trials is not None else []),
        *([counted(budget.epochs, "epoch")] if budget.epochs is not None else []),
        *([duration(runner.timeout_seconds)] if runner.timeout_seconds is not None else []),
    ]
    limit = " or ".join(limits) or "no limit (Ctrl-C or `trialyard stop` ends it)"
    return [
        f"Study {study.key.name!r}: {', '.join(study.directions)}, {limit}, "
        f"{counted(workers, 'worker')}, seed {settings.seed}.",
        *study.notes,
    ]


def final_report(
    stop_reason: StopReason, joined: JoinedStudy, url: URL, options: RunnerConfig
) -> str:
    if (file := sqlite_file(url)) and not file.exists():
        raise StudyGone(joined.key.name)
    with closing(reopen(url)) as storage:
        try:
            study = optuna.Study(joined.key.name, storage)
        except KeyError:
            raise StudyGone(joined.key.name) from None
        summary = summarize(study).rstrip()
        several = len(database_of(storage).read(listed_names, patience=PATIENCE_SECONDS)) > 1
    flags = []
    root = os.path.relpath(options.root)
    if root != "runs":
        flags += ["--dir", root if not root.startswith("..") else str(options.root)]
    by_variable = options.storage and options.storage == os.environ.get("TRIALYARD_STORAGE")
    if not by_variable and sqlite_file(url) != options.root / DATABASE_FILE:
        flags += ["--storage", "URL" if has_secret(url) else shown(url)]
    if several:
        flags += ["--study", joined.key.name]
    words = [["best", *flags], ["dashboard", *flags], ["report", *flags]]
    if len(joined.directions) == 1:
        arguments = ["--", "ARGS"] if options.arguments else []  # They may hold a secret.
        target = [word.removeprefix(f"{Path.cwd()}/") for word in options.target.words]
        words.insert(2, ["confirm", *target, *flags, *arguments])
    commands = [escape_controls(shlex.join(["trialyard", *each])) for each in words]
    parts = [summary, _GOES_ON.get(stop_reason), "Next:\n  " + "\n  ".join(commands)]
    return "\n\n".join(filter(None, parts))
