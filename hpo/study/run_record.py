"""The record of a program's last run, by which the same command knows whether to resume it.

It lies in ``DIR/.runs``, because it is needed before the script has said where its studies are.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ...storage.files import atomic_write
from .config import RunnerConfig, fingerprint
from .source import hash_of_file, read_source

VERSION = 1


@dataclass(kw_only=True)
class RecordedCall:
    """One call of ``optimize``."""

    study: str
    folder: str
    repeats: int = 0
    """How many earlier calls of the run were on the same study."""
    trials_before: int = 0
    budget: list[int | None] = field(default_factory=list)
    """The trials and epochs that it asked for."""
    is_done: bool = False

    def variables_file(self, root: Path) -> Path:
        return root / self.folder / f"variables-{self.repeats}.pickle"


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
            stored = json.loads(_file(options).read_bytes())
            if stored.pop("version") == VERSION:
                return cls(**stored | {"calls": [RecordedCall(**c) for c in stored["calls"]]})
        return None

    @classmethod
    def to_resume(cls, options: RunnerConfig) -> RunRecord:
        """The last one, if the command may go on with it. Otherwise a new one, with a new seed."""
        last, new = cls.load(options), cls.new(options)
        is_over = last and (last.code != new.code or (last.is_finished and last.text == new.text))
        return last if last and (last.is_named or not is_over) else new

    @classmethod
    def new(cls, options: RunnerConfig) -> RunRecord:
        target, text = options.target, b""
        with suppress(OSError):
            text = read_source(target.file)
        if options.seed is not None or target.name or b"optimize" not in text:
            seed = 0
        elif options.study or options.storage:  # Every host then draws the same from the start.
            seed = int(_hash([options.study, options.arguments]), 16) >> 33
        else:
            seed = secrets.randbelow(2**31)
        code = hash_of_file(target.file, target.name, is_main=True)
        asked = [fingerprint(options), options.trials, options.total_epochs]
        return cls(seed=seed, code=code, text=_hash(asked))

    def save(self, options: RunnerConfig) -> None:
        with suppress(OSError):  # Then the next command starts a new run.
            _file(options).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(_file(options), sync=False) as file:
                json.dump({"version": VERSION, **asdict(self)}, file)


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


def _file(options: RunnerConfig) -> Path:
    return options.root / ".runs" / f"{options.run_key or run_key(options)}.json"


def run_key(options: RunnerConfig) -> str:
    return _hash([str(options.target), options.arguments, options.study, bool(options.storage)])


def _hash(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]
