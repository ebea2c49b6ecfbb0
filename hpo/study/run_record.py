"""Running a program's set-up again as it ran before: for a resume, ``confirm`` and ``replay``.

By the record of a program's last run, the same command knows whether to resume it. It lies in
``DIR/.runs``, because it is needed before the script has said where its studies are.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from ...storage import attrs
from ...storage.files import atomic_write
from ..errors import UsageError
from .config import (
    NO_FILE,
    RunnerConfig,
    StudyConfig,
    Target,
    fingerprint,
    is_sweep_file,
    short_hash,
)
from .copies import FOLDER, run_stored_copies, source_or_empty, stored_command
from .locator import StudyLocator
from .source import digest

VERSION = 1
TrialOf = Callable[[StudyLocator], FrozenTrial | None]
"""Chooses a trial, whose code and call are wanted. ``None`` stands for the latest of both."""


@dataclass(kw_only=True)
class RecordedCall:
    """One call of ``optimize``."""

    study: str
    folder: str
    place: str = ""
    ranges: str = ""
    """A hash of its ``suggest_`` calls."""
    repeats: int = 0
    """How many earlier calls of the run were on the same study."""
    trials_before: int = 0
    first_trial: int | None = None
    """The number from which it has run the study's trials, if another call came before."""
    budget: list[int | None] = field(default_factory=list)
    """The trials and epochs that it asked for."""
    is_done: bool = False

    def variables_file(self, root: Path) -> Path:
        return root / self.folder / f"variables-{self.repeats}.pickle"


@dataclass(frozen=True, kw_only=True)
class SetUp:
    """How the user's program is run up to a call of ``optimize``."""

    seed: int = 0
    calls: tuple[RecordedCall, ...] = ()
    """Those of the run that may be resumed. Their trials' files are kept."""
    passed: int = 0
    """So many calls only get their stored study back."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Stored source files, to load in place of the originals."""
    code_version: int | None = None
    """That of those copies."""
    is_quiet: bool = False
    """What it prints goes to stderr."""
    is_for_objective: bool = False
    """It is run only for its objective, and ends at that call."""


@dataclass(kw_only=True)
class RunRecord:
    seed: int = 0
    """Of the set-up."""
    is_named: bool = False
    """Whether the script or the command names its first study, which is then always resumed."""
    is_finished: bool = False
    code: str = ""
    text: str = ""
    """A hash of the script with its comments and budgets, and of the flags that set a budget."""
    calls: list[RecordedCall] = field(default_factory=list)

    @classmethod
    def load(cls, options: RunnerConfig) -> RunRecord | None:
        with suppress(OSError, ValueError, TypeError, KeyError):
            latest = max(filter(Path.exists, _files(options)), key=os.path.getmtime)
            stored = json.loads(latest.read_bytes())
            if stored.pop("version") == VERSION:
                return cls(**stored | {"calls": [RecordedCall(**c) for c in stored["calls"]]})
        return None

    @classmethod
    def to_resume(cls, options: RunnerConfig) -> RunRecord:
        """The last one, if the command may go on with it. Otherwise a new one, with a new seed."""
        last, new = cls.load(options), cls.new(options)
        is_over = last and (last.code != new.code or (last.is_finished and last.text == new.text))
        if last and last.is_finished and _is_named_by_the_time(last.calls[0].study, options):
            last.seed = new.seed
        return last if last and (last.is_named or not is_over) else new

    @classmethod
    def new(cls, options: RunnerConfig) -> RunRecord:
        target = options.target
        if options.seed is not None or not looks_like_a_script(options):
            seed = 0
        elif options.study or options.storage:  # Every host then draws the same from the start.
            seed = int(short_hash([options.study, options.arguments]), 16) >> 33
        else:
            seed = secrets.randbelow(2**31)
        asked = [fingerprint(options), options.trials, options.total_epochs]
        return cls(seed=seed, code=digest(target.file, target)[0], text=short_hash(asked))

    @classmethod
    def add_call(
        cls, options: RunnerConfig, index: int, call: RecordedCall, study: StudyConfig
    ) -> RunRecord:
        """To the last record if the call belongs to that run, or else to a new one."""
        record = replace(cls.new(options), seed=study.set_up_seed, is_named=not study.is_unnamed)
        last = cls.load(options)
        if last and (index or last.calls[0].study == call.study):
            record.calls = last.calls
            if index:
                record.seed, record.is_named = last.seed, last.is_named
            for each in record.calls if last.is_finished else ():
                each.is_done = False
        record.calls[index : index + 1] = [call]
        record.save(options)
        return record

    def command(self, options: RunnerConfig, index: int) -> dict[str, Any]:
        """What ``as_it_ran`` needs in order to reach that call again."""
        return {
            **asdict(options.target),
            "file": str(options.target.file),
            "arguments": options.arguments,
            "seed": self.seed,
            "ranks": options.nproc_per_trial,
            "cwd": str(Path.cwd()),
            "calls": list(map(asdict, self.calls[: index + 1])),
        }

    def save(self, options: RunnerConfig) -> None:
        with suppress(OSError):  # Then the next command starts a new run.
            for path in _files(options):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with atomic_write(path, sync=False) as file:
                    json.dump({"version": VERSION, **asdict(self)}, file)


def _is_named_by_the_time(study: str, options: RunnerConfig) -> bool:
    """Then the next run makes another study, though this one has a name."""
    found = re.search(r"\d{6,}|\d\d[-_:]\d\d[-_:]\d\d", study)
    given = f"{source_or_empty(options.target.file)!r} {options.study} {options.arguments}"
    return bool(found and found[0] not in given)


def looks_like_a_script(options: RunnerConfig) -> bool:
    """As opposed to a file that only has an objective, and to a sweep file."""
    text, is_sweep = source_or_empty(options.target.file), is_sweep_file(options.target.file)
    return not (options.target.name or is_sweep) and (
        b"optimize" in text or b"objective" not in text
    )


def finish_call(options: RunnerConfig, index: int) -> None:
    if (record := RunRecord.load(options)) and index < len(record.calls):
        record.calls[index].is_done = True
        record.save(options)


def finish_run(options: RunnerConfig) -> None:
    """The program has ended well."""
    if record := RunRecord.load(options):
        record.is_finished = True
        record.save(options)


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """So that two commands which start together agree on their run."""
    root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(root, os.O_RDONLY)
    try:
        with suppress(OSError):  # A network file system may have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _files(options: RunnerConfig) -> list[Path]:
    keys = (options.run_key or run_key(options)).split()
    return [options.root / ".runs" / f"{key}.json" for key in keys]


def run_key(options: RunnerConfig) -> str:
    """Two names: one lasts when ``--dir`` is moved alone, and one when the whole project is."""
    target = options.target
    nearby = replace(target, file=Path(os.path.relpath(target.file, options.root)))
    rest = [options.arguments, options.study, bool(options.storage)]
    return " ".join(short_hash([str(each), *rest]) for each in (target, nearby))


def as_it_ran(
    options: RunnerConfig, ranks: int | None, trial_of: TrialOf = lambda _: None
) -> tuple[RunnerConfig, SetUp]:
    """How to reach a study's objective again. FILE, ARGS and ranks default to the stored ones."""
    is_stored = options.target == NO_FILE
    command = _command_of_study(options, trial_of) if is_stored else _command_of_file(options)
    set_up = SetUp(is_quiet=True, is_for_objective=True)
    if command is None:
        return options, set_up
    calls = tuple(RecordedCall(**call) for call in command["calls"])
    arguments = options.arguments or tuple(command["arguments"])
    ranks = ranks or command["ranks"]
    options = replace(options, study=calls[-1].study, arguments=arguments, nproc_per_trial=ranks)
    if is_stored:
        with suppress(OSError):
            os.chdir(options.root.parent / command["cwd"])  # From `best --out`, both are relative.
        file = Path(command["file"]).absolute()
        target = Target(file=file, name=command["name"], module=command["module"])
        options = replace(options, target=target)
        set_up = replace(set_up, copies=command["copies"], code_version=command["number"])
        if is_sweep_file(file):
            run_stored_copies(set_up.copies, options.root / calls[-1].folder / FOLDER)
    elif options.target.name:
        calls = calls[-1:]
    return options, replace(set_up, seed=command["seed"], calls=calls, passed=len(calls) - 1)


def _command_of_study(options: RunnerConfig, trial_of: TrialOf) -> dict[str, Any]:
    locator = StudyLocator(root=options.root, storage=options.storage, study=options.study)
    with closing(locator.opened):
        name, settings, trial = locator.key.name, locator.settings, trial_of(locator)
    version = trial.system_attrs.get(attrs.CODE_VERSION) if trial else None
    command = stored_command(options.root / settings.folder, version) if settings else None
    if command and command["file"] == str(NO_FILE.file):
        raise UsageError(
            f"Study {name!r} was run from a notebook or a shell, so it has no script. Save the "
            "objective and its set-up in a .py file, and name that file."
        )
    if command is None:
        raise UsageError(
            f"Study {name!r} has no stored script here that you can read. Name a file that has its "
            "objective, and give its arguments after `--`."
        )
    calls, folder = command["calls"], command["calls"][-1]["folder"]
    while trial and trial.number < (calls[-1].get("first_trial") or 0):
        del calls[max(at for at, call in enumerate(calls[:-1]) if call["folder"] == folder) + 1 :]
    calls[-1]["study"] = name  # It may have been renamed.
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
