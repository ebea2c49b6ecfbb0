"""The steps in which ``run`` differs from ``confirm``, and what it says before and after."""

from __future__ import annotations

import os
import shlex
from contextlib import closing

import optuna
from sqlalchemy.engine import URL

from ...observers.formatting import counted, duration, escape_controls
from ...storage.errors import StudyGone
from ...storage.optuna_storage import TIMEOUT_SECONDS, database_of, reopen
from ...storage.queue.runners import Runner
from ...storage.rows.study_rows import listed_names
from ...storage.sql.connection import Database
from ...storage.sql.url import has_secret, shown, sqlite_file
from ..display.summary import summarize
from ..study.config import RunnerConfig, ScriptSettings
from ..study.join import JoinedStudy, join
from ..study.locator import DATABASE_FILE
from ..study.run_record import RunRecord, SetUp
from ..worker.messages import Joined, OptimizeCall
from .pool import StopReason

_GOES_ON = {
    StopReason.ELSEWHERE: "Other runners hold the remaining trials.",
    StopReason.STOPPED: "Stopped. The same command goes on with the study.",
}


class RunnerJob:
    """This class is ``run``'s."""

    def __init__(self, options: RunnerConfig) -> None:
        self.options = options
        self.error_text: str | None = None
        """Set by ``final_report``, if the command is to fail after all."""

    def set_up(self) -> SetUp:
        record = RunRecord.to_resume(self.options)
        return SetUp(seed=record.seed, calls=tuple(record.calls))

    def join(self, call: OptimizeCall, seed: int | None) -> tuple[Database, JoinedStudy]:
        return join(call.options, call.script, call.index, seed)

    def followed(self, script: ScriptSettings) -> ScriptSettings:
        """Those of the script's settings that govern the runner once it has joined."""
        return script

    def after_runs(self, study: JoinedStudy) -> None:
        """The workers have ended, for whatever reason."""

    def final_report(self, stop_reason: StopReason, joined: Joined) -> str:
        return _final_report(stop_reason, joined.study, joined.url, joined.options)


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


def _final_report(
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
        several = len(database_of(storage).read(listed_names, timeout=TIMEOUT_SECONDS)) > 1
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
    if len(joined.directions) == 1 and options.target.file.is_file():
        words.insert(2, ["confirm", *flags])
    commands = [escape_controls(shlex.join(["trialyard", *each])) for each in words]
    parts = [summary, _GOES_ON.get(stop_reason), "Next:\n  " + "\n  ".join(commands)]
    return "\n\n".join(filter(None, parts))
