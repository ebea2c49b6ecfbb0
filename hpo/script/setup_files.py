"""The files of a script's set-up, which runs in every worker and again at every restart."""

from __future__ import annotations

import fcntl
import gc
import io
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ..study.config import RunnerConfig, is_sweep_file
from . import file_events
from .file_events import FileEvent
from .setup_guard import SetUpGuard
from .setup_record import SetUpRecord
from .written_files import possible_study_folders, shown, written_paths

_TABLES = (".csv", ".tsv")
_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_BLOCK_BYTES = 1 << 20


class SetUpFiles:
    """Watches and guards them from the moment it is made until ``finish``."""

    def __init__(
        self,
        options: RunnerConfig,
        study_folder: Path | None = None,
        first: SetUpRecord | None = None,
    ) -> None:
        """A runner's first worker knows neither its study's folder nor the ``first`` set-up."""
        self.first, self.record = first, SetUpRecord()
        self.warnings: list[str] = []
        self.handles: dict[Any, Path] = {}
        """The files that the set-up has left open for writing."""
        self._options, self._study_folder = options, study_folder
        self._of_trials = self._read_list()
        # Beside a later worker, a trial may write its first file at any moment of the set-up.
        # A rank other than 0 cannot tell whether its worker is one.
        self._trials_may_run = first is not None or options.nproc_per_trial > 1
        self._events: dict[Path, FileEvent] = {}
        self._made: set[Path] = set()
        self._guard = SetUpGuard(self._is_guarded, first.tables if first else frozenset())
        self._of_first = {*first.sizes, *first.made} if first else set()
        if is_sweep_file(options.target.file):
            return
        if self._of_trials or self._trials_may_run:
            self._guard.start()
        file_events.listen(self._note)

    def finish(self) -> SetUpRecord:
        file_events.listen(None)
        guard = self._guard
        guard.stop()
        self._adopt_handles()
        for path, stand_in in guard.rewritten.items():
            with suppress(OSError):
                if self.first is None and not _begins_with(path, stand_in):
                    self._warn(path, "overwrite")
        for path in sorted(guard.removed - guard.rewritten.keys())[:3]:
            self._warn(path, "remove")
        for stand_in in (*guard.rewritten.values(), *guard.extended.values()):
            stand_in.close()
        held, events = set(self.handles.values()), self._events
        sizes = {path: size for path in events if (size := _file_size(path)) is not None}
        self.record = SetUpRecord(
            sizes={p: size for p, size in sizes.items() if events[p] is FileEvent.OVERWRITE},
            tables=frozenset(p for p in sizes if sizes[p] or p.suffix in _TABLES),
            touched=frozenset(events),
            # Each writer of TensorBoard events has a file of its own, by design.
            made=frozenset(
                path
                for path in self._made
                if (path.is_dir() or sizes.get(path) or path in held)
                and "tfevents" not in path.name
            ),
            spared=frozenset({*guard.rewritten, *guard.removed}),
            texts=_texts(),
        )
        return self.record

    def _note(self, event: FileEvent, path: Path) -> None:
        if not path.exists():
            self._made.add(path)
        if self._events.get(path) is not FileEvent.OVERWRITE:
            self._events[path] = event

    def _is_guarded(self, path: Path) -> bool:
        if path in self._made:
            return False
        if path in self._of_first:
            return True
        if self._trials_may_run and path not in self._of_trials:
            self._of_trials = self._read_list()
        # At a restart, an empty file holds no row, and may be a stale lock.
        return path in self._of_trials and (self._trials_may_run or _file_size(path) != 0)

    def _read_list(self) -> set[Path]:
        if self._study_folder:
            return written_paths([self._study_folder])
        return written_paths(possible_study_folders(self._options.root, self._options.study))

    def _adopt_handles(self) -> None:
        """Make each open file write at the real file's end, where other workers write too."""
        stand_ins = self._guard.extended | self._guard.rewritten
        paths = {_identity(os.fstat(file.fileno())): path for path, file in stand_ins.items()}
        for path, event in self._events.items():
            with suppress(OSError):
                if event is not FileEvent.MAKE_FOLDER:
                    paths[_identity(path.stat())] = path
        # By type, since `isinstance` would wake every lazy proxy in the process.
        found = [x for x in gc.get_objects() if issubclass(type(x), _WRITERS)] if paths else []
        descriptors = {}
        for file in found:
            with suppress(OSError, ValueError, AttributeError, KeyError):
                if file.writable() and file not in stand_ins.values():
                    path = paths[_identity(os.fstat(file.fileno()))]
                    file.flush()
                    self.handles[file] = descriptors[file.fileno()] = path
        for descriptor, path in descriptors.items():
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if path in stand_ins:
                real = os.open(path, flags & os.O_ACCMODE | os.O_CREAT | os.O_APPEND, 0o666)
                os.dup2(real, descriptor, inheritable=False)
                os.close(real)
            elif not flags & os.O_RDWR:  # The writer of an archive, say, goes back to its headers.
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_APPEND)

    def _warn(self, path: Path, verb: str) -> None:
        """Only at a restart. Under python, too, the set-up of one run takes effect once."""
        if self.first is None:
            self.warnings.append(
                f"Warning: the script's set-up would {verb} {shown(path)}, which holds what this "
                "study's trials wrote, so it was left as it is. To start afresh, remove it "
                "yourself, or choose another --study."
            )


def _texts() -> dict[str, str]:
    variables = vars(sys.modules["__main__"]).items()
    return {
        name: str(value)
        for name, value in variables
        if issubclass(type(value), str | Path) and len(str(value)) < 500 and name[:2] != "__"
    }


def _file_size(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size if path.is_file() else None
    return None


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _begins_with(path: Path, start: IO[bytes]) -> bool:
    start.seek(0)
    with path.open("rb") as file:
        while block := start.read(_BLOCK_BYTES):
            if file.read(len(block)) != block:
                return False
    return True
