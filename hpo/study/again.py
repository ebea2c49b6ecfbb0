"""What ``confirm`` and ``replay`` need in order to run what a study ran."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .config import NO_FILE, RunnerConfig, Target
from .locator import StudyLocator
from .run_record import RecordedCall
from .source import FOLDER, stored_command


@dataclass(frozen=True, kw_only=True)
class Again:
    options: RunnerConfig
    seed: int = 0
    """Of the set-up."""
    calls: tuple[RecordedCall, ...] = ()
    """The script's calls of ``optimize``, up to the one that ran this study."""
    copies: Mapping[str, str] = field(default_factory=dict)


def again(options: RunnerConfig) -> Again:
    """Without a FILE, that is the stored source. Without ARGS, they are the stored ones."""
    is_stored = options.target == NO_FILE
    command = _command_of_study(options) if is_stored else _command_of_file(options)
    if command is None:
        return Again(options=options)
    calls = tuple(RecordedCall(**call) for call in command["calls"])
    arguments = options.arguments or tuple(command["arguments"])
    options = replace(options, study=calls[-1].study, arguments=arguments)
    if not is_stored:
        calls = calls[-1:] if options.target.name else calls
        return Again(options=options, seed=command["seed"], calls=calls)
    with suppress(OSError):
        os.chdir(command["cwd"])
    file = Path(command["file"]).absolute()  # In a folder from `best --out`, it is relative.
    target = Target(file=file, name=command["name"], module=command["module"])
    ranks = max(options.nproc_per_trial, command["ranks"])
    options = replace(options, target=target, nproc_per_trial=ranks)
    return Again(options=options, seed=command["seed"], calls=calls, copies=command["copies"])


def _command_of_study(options: RunnerConfig) -> dict[str, Any]:
    locator = StudyLocator(root=options.root, storage=options.storage, study=options.study)
    with closing(locator.opened):
        name, settings = locator.key.name, locator.settings
    command = stored_command(options.root / settings.folder) if settings else None
    if command is None or command["file"] == str(NO_FILE.file):
        raise UsageError(
            f"Study {name!r} has no stored script here that you can read. Name a file that has its "
            "objective, and give its arguments after `--`."
        )
    command["calls"][-1]["study"] = name  # It may have been renamed.
    return command


def _command_of_file(options: RunnerConfig) -> dict[str, Any] | None:
    """The latest with that file. No database is asked: the script may be the one to name it."""
    folders = sorted(options.root.glob(f"*/{FOLDER}"), key=lambda folder: folder.stat().st_mtime)
    found = [
        command
        for command in map(stored_command, (folder.parent for folder in folders))
        if command
        and command["file"] == str(options.target.file)
        and options.study in (None, command["calls"][-1]["study"])
    ]
    found = [each for each in found if tuple(each["arguments"]) == options.arguments] or found
    names = dict.fromkeys(call["study"] for command in found[-1:] for call in command["calls"])
    if len(names) > 1 and not options.study:
        raise UsageError(f"The script ran the studies {', '.join(names)}. Choose one with --study.")
    return found[-1] if found else None
