"""The files that trials write outside their own folders: listing them, and finding collisions."""

from __future__ import annotations

import os
import secrets
import sys
import time
import traceback
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import file_events
from .file_events import FileEvent
from .setup_files import SetUpFiles
from .setup_record import different_paths
from .user_code import is_users_file
from .written_files import WrittenFiles, shown

_MOST_COMPARED = 32
_MOST_WATCHED = 200
_SAMPLE_BYTES = 1 << 15
_EXISTENCE_TESTS = frozenset({"exists", "is_file", "isfile", "FileNotFoundError"})
_DIFFERENT_PATHS = (
    "Warning: the script's set-up runs in every worker, and makes a different path in each: {} "
    "in one and {} in another. Give it a fixed name, or pass the name in after `--`."
)


class TrialFiles:
    def __init__(self, study_folder: Path, setup: SetUpFiles, warn: Callable[[str], None]) -> None:
        self._ours = (study_folder.resolve(),)
        self._setup, self._warn = setup, warn
        self._list = WrittenFiles(study_folder)
        self._listed = {Path(entry["path"]) for entry in self._list.news()}
        self._process = secrets.token_hex(4)
        self._began = 0.0
        self._overwritten: dict[Path, int | None] = {}
        """By this trial, with a checksum of what each held before."""
        self._read_by_callbacks: set[Path] = set()
        self._in_objective = False
        self._writers: dict[str, dict[str, int]] = defaultdict(dict)
        self._contents: dict[str, set[int]] = defaultdict(set)
        record, first = setup.record, setup.first
        held = setup.handles.values()
        watched = [*held, *record.sizes, *record.tables, *filter(Path.is_dir, record.made)]
        self._extents = {path: _extent(path) for path in watched[:_MOST_WATCHED]}
        self._own_names: dict[str, str] = {}
        """Texts that differ from the first worker's, with the first worker's."""
        if first and (pair := different_paths(first, record)):
            warn(_DIFFERENT_PATHS.format(*map(shown, pair)))
        elif first:
            pairs = ((text, first.texts.get(name, text)) for name, text in record.texts.items())
            self._own_names = {ours: its for ours, its in pairs if ours != its and len(ours) > 5}

    def begin_objective(self) -> None:
        self._began, self._overwritten, self._in_objective = time.time(), {}, True
        file_events.listen(self._note)

    def end_objective(self, trial: int) -> None:
        self._in_objective, self._read_by_callbacks = False, set()
        self._record_overwritten(trial)

    def begin_callbacks(self) -> None:
        """A callback may well write the whole study afresh. One that edits a file loses rows."""
        file_events.listen(self._note, to_reads=True)

    def end_callbacks(self, trial: int) -> None:
        file_events.listen(self._note)
        self._record_overwritten(trial)

    def _record_overwritten(self, trial: int) -> None:
        for path, before in self._overwritten.items():
            if (after := _checksum(path)) is not None:
                contents = [after] if before is None else [before, after]
                self._list.add(path, process=self._process, trial=trial, contents=contents)
        if self._overwritten or self._writers:
            self._find_collisions()
        self._overwritten = {}

    def end_trial(self) -> None:
        file_events.listen(None)
        for file in self._setup.handles:  # So that rows arrive whole, and outlive the worker.
            with suppress(OSError, ValueError):
                file.flush()
        for path, extent in self._extents.items():  # Other programs, and C code, write unheard.
            if path not in self._listed and _extent(path) > extent:
                self._add(path)

    def _note(self, event: FileEvent, path: Path) -> None:
        may_not_write = event in (FileEvent.MAKE_FOLDER, FileEvent.CONNECT)
        if may_not_write or any(map(path.is_relative_to, self._ours)):
            return
        if event is FileEvent.READ:
            self._read_by_callbacks.add(path)
            return
        self._add(path)
        if (
            event is FileEvent.OVERWRITE
            and (self._in_objective or path in self._read_by_callbacks)
            and path not in self._overwritten
            and len(self._overwritten) < _MOST_COMPARED
            and not (self._in_objective and self._fills_a_cache(path))
        ):
            self._overwritten[path] = _checksum(path)

    def _add(self, path: Path) -> None:
        if path in self._listed:
            return
        self._listed.add(path)
        self._list.add(path)
        for ours, theirs in self._own_names.items():
            if ours.removeprefix("./") in str(path):
                self._own_names = {}
                self._warn(_DIFFERENT_PATHS.format(theirs, ours))
                break

    def _fills_a_cache(self, path: Path) -> bool:
        """Trials that start together may each find a cached file missing, and each write it."""
        inner = path.relative_to(os.path.commonpath([path, Path.cwd()]))
        if "joblib" in inner.parts[:-1]:
            return True
        with suppress(OSError):
            if path.stat().st_mtime < self._began:
                return False
        codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))  # noqa: SLF001
        return "cache" in str(inner).lower() or any(
            is_users_file(code.co_filename) and _EXISTENCE_TESTS.intersection(code.co_names)
            for code in codes
        )

    def _find_collisions(self) -> None:
        """Among the entries since this worker began: those of workers that ran beside it."""
        for entry in self._list.news():
            if "process" not in entry:
                continue
            name = entry["path"]
            writers, contents = self._writers[name], self._contents[name]
            writers[entry["process"]] = entry["trial"]
            contents.update(entry["contents"] if len(contents) < 2 else ())
            if self._process in writers and len({*writers.values()}) > 1 and len(contents) > 1:
                self._warn(
                    f"Warning: trials that run at once overwrite {shown(Path(name))}, so a trial "
                    "may read another's, and the last to write it need not be the best. Put "
                    "trial.number in the file's name, or append to the file."
                )


def _checksum(path: Path) -> int | None:
    """Of the file's start, middle and end. ``None`` if it is empty or missing."""
    with suppress(OSError):
        if path.is_file() and (size := path.stat().st_size):
            with path.open("rb") as file:
                starts = sorted({0, size // 2, max(size - _SAMPLE_BYTES, 0)})
                parts = [os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts]
            return zlib.crc32(b"".join(parts), size & 0xFFFFFFFF)
    return None


def _extent(path: Path) -> int:
    """It grows when a file is appended to, a folder gains an entry, or a database a row."""
    with suppress(OSError):
        is_in_place = path.is_dir() or path.suffix in (".db", ".sqlite", ".sqlite3")
        return path.stat().st_mtime_ns if is_in_place else path.stat().st_size
    return 0
