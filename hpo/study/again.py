"""What ``confirm`` and ``replay`` need in order to run what a study ran."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import UsageError
from .config import NO_FILE, RunnerConfig, ScriptSettings, Target
from .locator import StudyLocator, study_of_script
from .run_record import RecordedCall, RunRecord
from .source import stored_command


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
    if options.target == NO_FILE:
        return _as_stored(
            options, StudyLocator(root=options.root, storage=options.storage, study=options.study)
        )
    with suppress(UsageError):  # The script may be the one to say where its study is.
        if options.study or not RunRecord.load(options):
            return _as_stored(options, study_of_script(options, ScriptSettings()))
    record = RunRecord.load(options) or RunRecord()
    names = [call.study for call in record.calls]
    end = len(names) - names[::-1].index(options.study) if options.study in names else len(names)
    if len(set(names)) > 1 and options.study not in names:
        raise UsageError(f"The script ran the studies {', '.join(names)}. Choose one with --study.")
    options = replace(options, study=options.study or next(iter(names), None))
    return Again(options=options, seed=record.seed, calls=tuple(record.calls[:end]))


def _as_stored(options: RunnerConfig, locator: StudyLocator) -> Again:
    with closing(locator.opened):
        name, settings = locator.key.name, locator.settings
    command = stored_command(options.root / settings.folder) if settings else None
    if options.target != NO_FILE and not (command and command["file"] == str(options.target.file)):
        calls = (RecordedCall(study=name, folder=settings.folder),) if settings else ()
        return Again(options=options, seed=settings.set_up_seed if settings else 0, calls=calls)
    if not (settings and command) or command["file"] == str(NO_FILE.file):
        raise UsageError(
            f"Study {name!r} has no stored script here that you can read. Name a file that has its "
            "objective, and give its arguments after `--`."
        )
    options = replace(
        options, study=name, arguments=options.arguments or tuple(command["arguments"])
    )
    found = Again(
        options=options,
        seed=settings.set_up_seed,
        calls=tuple(RecordedCall(**call) for call in command["calls"]),
    )
    if options.target != NO_FILE:
        return replace(found, calls=found.calls[-1:]) if options.target.name else found
    with suppress(OSError):
        os.chdir(command["cwd"])
    target = Target(file=Path(command["file"]), name=command["name"], module=command["module"])
    ranks = max(options.nproc_per_trial, settings.ranks or 1)
    options = replace(options, target=target, nproc_per_trial=ranks)
    return replace(found, options=options, copies=command["copies"])
