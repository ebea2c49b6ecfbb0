"""What ``run`` says before its first trial and after its last."""

from __future__ import annotations

import os
import shlex
from contextlib import closing

import optuna
from sqlalchemy.engine import URL

from ...observers.text import duration, plain
from ...storage.errors import StudyGone
from ...storage.optuna_storage import reopen
from ...storage.runners import Runner
from ...storage.url import has_secret, shown, sqlite_file
from ..joining import Joined
from ..options import RunOptions
from ..place import DATABASE_FILE
from ..screen.ink import counted
from ..screen.summary import summarize
from .crew import Ending

_GOES_ON = {
    Ending.ELSEWHERE: "Other runners hold the remaining trials.",
    Ending.STOPPED: "Stopped. The same command goes on with the study.",
}


def opening_words(study: Joined, runner: Runner, workers: int) -> list[str]:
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


def closing_words(ending: Ending, joined: Joined, url: URL, options: RunOptions) -> str:
    if (file := sqlite_file(url)) and not file.exists():
        raise StudyGone(joined.key.name)
    with closing(reopen(url)) as storage:
        try:
            study = optuna.Study(joined.key.name, storage)
        except KeyError:
            raise StudyGone(joined.key.name) from None
        summary = summarize(study).rstrip()
        several = len(storage.get_all_studies()) > 1
    flags = []
    root = os.path.relpath(options.root)
    if root != "runs":
        flags += ["--dir", root if not root.startswith("..") else str(options.root)]
    by_variable = options.storage and options.storage == os.environ.get("TRIALYARD_STORAGE")
    if not by_variable and sqlite_file(url) != options.root / DATABASE_FILE:
        flags += ["--storage", "URL" if has_secret(url) else shown(url)]
    if several:
        flags += ["--study", joined.key.name]
    commands = [plain(shlex.join(["trialyard", name, *flags])) for name in ("best", "dashboard")]
    parts = [summary, _GOES_ON.get(ending), "Next:\n  " + "\n  ".join(commands)]
    return "\n\n".join(filter(None, parts))
