"""Watching the files that trials write outside the study's folder.

The writes of Python, and of the libraries in ``trials.context``, are seen as they happen.
Those of other C code, or of another program, are seen afterwards, at the paths that the code spells
out and in the folders it makes.
"""

from __future__ import annotations

import builtins
import fcntl
import functools
import gc
import io
import os
import re
import sys
import sysconfig
import tempfile
import time
import traceback
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

from ...storage.files import DRAFT_SUFFIX
from ...storage.sql.sqlite_files import has_our_tables
from ...trials.checkpoint.logs import first_line, is_header, read_bytes
from ...trials.context import on_audit
from ...trials.introspection import is_users
from .undo import UNDO, Append, Journal, appends_journal, keep_original

_NOT_RESULTS = (
    "/dev/",
    "/proc/",
    f"{Path('~/.cache').expanduser()}/",
    f"{Path('~/.triton').expanduser()}/",
    f"{tempfile.gettempdir()}/torchinductor_",
    sysconfig.get_path("purelib"),
)
# Code that calls one of these may write a header only if its log is new.
TESTS_OF_FILES = {"exists", "isfile", "is_file", "getsize", "st_size", "tell"}
# A trial may get these only because another holds its folder or its port, or has yet to end.
_ERRORS_OF_OVERLAP = re.compile(
    r"^FileExistsError: .*|[Aa]ddress already in use|No trials are completed yet"
)
# A file that is younger may still be being written.
_FRESH_NANOSECONDS = 30e9
_FIRST_READS, _FIRST_LISTINGS = 16, 32
_EVENTS = ("open", "os.listdir", "os.scandir", "os.rename", "os.remove", "shutil.rmtree")
Access = Literal["read", "list", "overwrite", "append", "remove"]
_listeners: list[Callable[[str, Access], None]] = []


def open_writers() -> list[Any]:
    """The files that this process holds open for writing, in the order in which to flush them."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
    # By type, since `isinstance` would wake every lazy proxy in the process.
    found = [thing for thing in gc.get_objects() if type(thing) in kinds]
    writers = []
    for file in sorted(found, key=lambda file: kinds.index(type(file))):
        with suppress(ValueError, OSError):
            writers += [file] if file.writable() and file.fileno() > 2 else []
    return writers


def flush_all(writers: Iterable[Any]) -> None:
    for file in writers:
        with suppress(ValueError, OSError):
            file.flush()


def written_files(study_folder: Path) -> set[Path]:
    """Those that still exist."""
    return set(filter(os.path.isfile, Journal(study_folder).paths()))


def writes_of_trials(folder: Path) -> list[tuple[Path, int]]:
    """In their order, outside the study's or the replay's folder. Each has its trial's number."""
    return [(path, entry["trial"]) for path, entry in Journal(folder).news() if "trial" in entry]


def last_written_by(folder: Path, number: int) -> list[Path]:
    """The files that no trial wrote after this one."""
    writers = dict(writes_of_trials(folder))
    return sorted(path for path, last in writers.items() if last == number and path.is_file())


def is_result(path: str) -> bool:
    """As opposed to a cache, a lock or a device."""
    return not (path.startswith(_NOT_RESULTS) or path.endswith(".lock") or ".pyc" in path)


def is_our_database(path: Path) -> bool:
    """Or one of the files that SQLite keeps beside it."""
    return has_our_tables(Path(re.sub(r"-(wal|shm|journal)$", "", str(path))).absolute())


class FileWatcher:
    """A process's record of what each of its trials writes."""

    def __init__(
        self, study_folder: Path, worker: int, names: Collection[str], writers: list[Any]
    ) -> None:
        """``names`` are the strings in the objective's code, some of which are paths."""
        self.keeps_originals = True
        """Whether the writes can be undone. Trials that run alone have no need of that."""
        self.protected: set[Path] = set()
        """Another study's files. One that C code could overwrite is copied before each trial."""
        self._journal, self._own = Journal(study_folder), f"{study_folder.resolve()}/"
        self._appends_journal = appends_journal(study_folder, worker)
        self._worker, self._writers = worker, writers
        self._inner_names = {n for name in names if (n := name.removeprefix("/")).strip("./") == n}
        self._named = {str(path) for path in map(self._path, names) if path and path != Path.cwd()}
        self._file_names = {name.rpartition("/")[2] for name in names}
        self._overwriters: dict[Path, set[tuple[int, int | None]]] = defaultdict(set)
        self._makers: dict[Path, int] = {}
        """For each folder, the trial that has last made it."""
        self._appenders: dict[Path, set[int | None]] = defaultdict(set)
        """For each log, the first few trials that have added to it."""
        self._names_read: set[str] = set()  # Of those in `_read`, as the trial has given them.
        self._first_reads: set[str] = set()
        """Of all its trials, whatever their names, as those of a data set's files."""
        self._listed: set[Path] = set()
        """The first folders that its trials have listed, nearby or where the code points."""
        self._undo: Path | None = None
        self._begin(None)

    def _begin(self, number: int | None) -> None:
        self._number = number
        self._written: dict[Path, Access] = {}
        self._read: dict[Path, _FileState | None] = {}
        """The files that its code names, as they were when it first read them."""
        self._modules = len(sys.modules)
        self._folders: set[Path] = set()
        self._own_folders: set[str] = set()
        self._appends: dict[Path, list[Append]] = defaultdict(list)
        self._overwritten: set[Path] = set()
        """By any rank of this trial."""
        self._unexplained: set[Path] = set()
        self._begun: set[Path] = set()
        """The logs that another worker has found empty, since this trial began."""

    @contextmanager
    def watching(self, number: int | None, folder: Path) -> Iterator[None]:
        """Without a ``number``, as for a callback, the files are only noted as the study's."""
        self._read_journal()
        self._begin(number)
        self._undo = folder.absolute() / UNDO
        folders = filter(os.path.isdir, self._named)
        named = [*self._named, *(f"{each}/{n}" for each in folders for n in self._inner_names)]
        before, began = _states(named), time.time_ns() - 10**7  # Files have a coarser clock.
        for path in before.keys() & self.protected:
            keep_original(path, self._undo)
        held = [file for file in self._writers if type(file) is io.FileIO]
        try:
            with hooked(self._on_access, self._open), _wrapped(os, "mkdir", self._mkdir):
                for file in held:
                    self._follow_appends(file)
                yield
        finally:
            flush_all(self._writers)
            self._undo = None
            for file in held:
                vars(file).pop("write", None)
            for path, state in sorted(_states([*named, *self._folders]).items(), reverse=True):
                if path not in self._written and state != before.get(path) and state.time > began:
                    self._note_unseen_writes(path, before.get(path), began)
        for path, parts in self._appends.items():
            self._appends_journal.add(path, parts=parts)

    def shared(self, *, by_workers: bool, error: str = "") -> str | None:
        """Why this trial and another depend on each other, if they do. ``error`` is this one's.

        With ``by_workers``, earlier trials of this worker don't count: they cannot have overlapped.
        """

        def is_another_trials(path: Path) -> bool:
            others = {w for number, w in self._overwriters[path] if number != self._number}
            return bool(others - ({self._worker} if by_workers else set()))

        self._read_journal()
        for path in sorted(self._overwritten | self._unexplained):
            if path in self._unexplained or is_another_trials(path):
                return f"they write the same file, {_shown(path)}"
        for path, state in self._read.items():
            is_fresh = state and time.time_ns() - state.time < _FRESH_NANOSECONDS
            if is_another_trials(path) and ((error and is_fresh) or state != _state(path)):
                return f"one has read {_shown(path)} while another wrote it"
            if self._written.get(path) == "append" and self._appenders[path] - {self._number}:
                return f"they read {_shown(path)}, and add to it"
        for path in filter(self._repeats_header, self._begun):
            return f"each found {_shown(path)} new, and gave it a header"
        found = _ERRORS_OF_OVERLAP.search(error)
        return f"one has failed beside another ({found[0]})" if found else None

    def may_be_shared(self) -> bool:
        """Until another trial has ended with files of its own, any of this one's may be."""
        if self.shared(by_workers=False):
            return True
        numbers = {number for each in self._overwriters.values() for number, _ in each}
        return numbers == {self._number}

    def read_and_written(self) -> tuple[set[Path], set[Path]]:
        """What this trial has read, listed or imported, and the files that any has written.

        A file that it has opened by a relative path is given by that path too.
        """
        by_any = (p for by in (self._overwriters, self._appenders) for p in by if by[p])
        new = (getattr(m, "__dict__", {}) for m in list(sys.modules.values())[self._modules :])
        names = [*self._first_reads, *(each.get("__file__") for each in new if is_users(each))]
        nearby = {path for path in map(self._path, names) if path and _is_nearby(path)}
        nearby |= {path for path in self._read if path.suffix != ".py"}
        nearby |= {
            p for p in map(Path, self._first_reads | self._names_read) if not p.is_absolute()
        }
        return nearby | self._listed, {*self._written, *by_any}

    def read_as_of(self, nanoseconds: int) -> set[Path]:
        """The files that it has read before it wrote them, as far as is known. It began then."""
        named = {path for path, state in self._read.items() if state and state.time < nanoseconds}
        return named | set(filter(None, map(self._path, self._first_reads))) - self._read.keys()

    def overwritten_by_another(self) -> str | None:
        """A file that both this trial, in an earlier attempt, and another trial have written."""
        for path, writers in self._overwriters.items():
            if len(numbers := {number for number, _ in writers}) > 1 and self._number in numbers:
                return _shown(path)
        return None

    def _repeats_header(self, path: Path) -> bool:
        if not (self._inner_names & TESTS_OF_FILES and (parts := self._appends.get(path))):
            return False
        line = first_line(read_bytes(path, parts[0].start, parts[0].end))
        return parts[0].start > 0 and is_header(line) and read_bytes(path, 0, len(line)) == line

    def _read_journal(self) -> None:
        for path, entry in self._journal.news():
            if "trial" in entry:
                self._overwriters[path].add(writer := (entry["trial"], entry.get("worker")))
                if writer == (self._number, self._worker):
                    self._overwritten.add(path)
            elif "made_by" in entry:
                self._makers[path] = entry["made_by"]
            elif entry.get("begun_by", self._worker) != self._worker:
                self._begun.add(path)
            elif not entry.keys() & {"begun_by", "is_unseen"}:
                self._appenders[path].add(entry.get("added_by"))

    def _note_unseen_writes(self, path: Path, before: _FileState | None, began: int) -> None:
        """Another worker's trial may have made one. If no entry says so, all trials may make it."""
        self._read_journal()
        with suppress(OSError):
            files = list(path.iterdir()) if path.is_dir() else [path]
            for file in files if len(files) < 10_000 else ():
                is_explained = self._overwriters.get(file) or self._appenders.get(file)
                if is_explained or not (now := _state(file)) or now.time < began:
                    continue
                if file.is_file():
                    self._journal.add(file, is_unseen=True)
                is_append = before and 0 < before.size < now.size and before.is_start_of(file)
                if file == path and now.tail and not is_append:
                    self._unexplained.add(file)

    def _path(self, name: Any) -> Path | None:
        with suppress(OSError, TypeError, ValueError):
            text = os.path.realpath(os.fsdecode(name))
            is_ours = f"{text}/".startswith(self._own) or self._own.startswith(f"{text}/")
            return Path(text) if is_result(text) and not is_ours else None
        return None

    def _on_access(self, name: str, how: Access) -> None:
        if how == "list":
            self._note_listing(name)
            return
        if how == "read":
            is_named = name.rpartition("/")[2] in self._file_names  # Not each file of a data set.
            if is_named and (path := self._path(name)) and path not in self._read:
                self._read[path] = _state(path)
                self._names_read.add(name)
            elif len(self._first_reads) < _FIRST_READS and not name.endswith((".py", ".pyc")):
                self._first_reads |= set() if self._path(name) in self._written else {name}
            return
        is_draft = name.endswith(DRAFT_SUFFIX) and name.startswith(self._own)  # There are many.
        if is_draft or not (self._undo and (path := self._path(name))):
            return
        is_append = how == "append" or self._number is None
        if path in self._written and (is_append or self._written[path] != "append"):
            return
        if how == "overwrite" and path.is_dir():  # `tempfile` names the folder in its file's place.
            return
        self._written[path] = how
        if not is_append:
            self._journal.add(path, trial=self._number, worker=self._worker)
            if self.keeps_originals:
                read = dict(self._read)  # Our copy is no reading of the trial's.
                keep_original(path, self._undo, by_link=how == "remove")
                self._read = read
            return
        if how == "overwrite":  # By a callback.
            self._journal.add(path, is_unseen=True)
        if not path.exists():
            self._note_for_undo(path, part=Append(0, 0))
        if not self._appenders[path]:
            self._journal.add(path, added_by=self._number)

    def _note_listing(self, name: str) -> None:
        """An import lists its folder too, but there only the modules that it loads count."""
        is_full = len(self._listed) >= _FIRST_LISTINGS
        if is_full or (name in sys.path_importer_cache and _is_importing()):
            return
        if Path(name).absolute() == Path.cwd():
            self._listed.add(Path.cwd())
        folder = self._path(name)
        if folder and (_is_nearby(folder) or self._named & {*map(str, (folder, *folder.parents))}):
            self._listed.add(folder)

    def _note_for_undo(self, path: Path, **facts: Any) -> None:
        if self._undo and self.keeps_originals:
            Journal(self._undo).add(path, at=time.time(), **facts)

    def _mkdir(self, stock: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        """A trial may make a folder again that an earlier attempt, or the study, has left."""
        if not (self._undo and kwargs.get("dir_fd") is None):
            return stock(path, *args, **kwargs)
        if not (folder := self._path(path)):
            given = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
            is_own = given.startswith(f"{self._undo.parent}/") and given not in self._own_folders
            self._own_folders.add(given)
            return None if is_own and Path(given).is_dir() else stock(path, *args, **kwargs)
        is_left = self._makers.get(folder, -1) == self._number and folder not in self._folders
        if folder.is_dir():
            is_left |= any(file.parent == folder for file in self.protected)
            self._folders.add(folder)
            return None if is_left else stock(path, *args, **kwargs)
        stock(path, *args, **kwargs)
        self._folders.add(folder)
        self._note_for_undo(folder, is_folder=True)
        if self._number is not None:
            self._journal.add(folder, made_by=self._number)

    def _open(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        file = stock(*args, **kwargs)
        raw = getattr(getattr(file, "buffer", file), "raw", file)
        if type(raw) is io.FileIO and "a" in raw.mode:
            self._follow_appends(raw)
        return file

    def _follow_appends(self, file: io.FileIO) -> None:
        """Other workers append to the same file, so undoing needs the place of each write."""
        if file.closed or not (path := self._path(file.name)) or not path.is_file():
            return
        # Not the file itself, which would then stay open after its last use.
        descriptor, is_inherited = file.fileno(), file in self._writers

        def write(data: Any) -> int:
            self._on_access(str(path), "append")
            if not os.fstat(descriptor).st_size:
                self._journal.add(path, begun_by=self._worker)
            with ExitStack() as locks:
                with suppress(OSError):
                    if is_inherited:  # All forks share its position.
                        fcntl.lockf(descriptor, fcntl.LOCK_EX)
                        locks.callback(fcntl.lockf, descriptor, fcntl.LOCK_UN)
                size = os.write(descriptor, data)
                end = os.lseek(descriptor, 0, os.SEEK_CUR)
            if self._undo and self.keeps_originals and size:
                self._note_append(path, end - size, bytes(data)[:size])
            return size

        vars(file)["write"] = write

    def _note_append(self, path: Path, start: int, data: bytes) -> None:
        parts, end = self._appends[path], start + len(data)
        part = Append(start, end, zlib.crc32(data), self._number or 0)
        self._note_for_undo(path, part=part)
        if parts and (last := parts[-1]).end == start:
            parts[-1] = last._replace(end=end, checksum=zlib.crc32(data, last.checksum))
        else:
            parts.append(part)


def _is_importing() -> bool:
    return any("importlib" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))


def _is_nearby(path: Path) -> bool:
    """Within the working folder, and not hidden as git's files are."""
    return path.is_relative_to(Path.cwd()) and "/." not in f"/{_shown(path)}"


def _shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


class _FileState(NamedTuple):
    size: int
    time: int
    tail: bytes

    def is_start_of(self, file: Path) -> bool:
        return read_bytes(file, self.size - len(self.tail), self.size) == self.tail


def _states(names: Iterable[str | Path]) -> dict[Path, _FileState]:
    """Of those that exist, which are few."""
    paths = (Path(name) for name in names if "\0" not in str(name) and os.access(name, os.F_OK))
    return {path: state for path in paths if (state := _state(path))}


def _state(path: Path) -> _FileState | None:
    """``None`` for the study's database, which is no trial's file."""
    if path.suffix.startswith((".db", ".sqlite")) and is_our_database(path):
        return None
    with suppress(OSError, ValueError):
        status = path.stat()
        size = status.st_size
        tail = read_bytes(path, max(size - 256, 0), size) if path.is_file() else b""
        return _FileState(size, status.st_mtime_ns, tail)
    return None


@contextmanager
def hooked(listener: Callable[[str, Access], None], opener: Callable[..., Any]) -> Iterator[None]:
    """``listener`` hears of each access before it is made, and ``opener`` wraps ``open``."""
    on_audit(_EVENTS, _audit)

    def open_file(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args = args or (kwargs.pop("file"),)
        return opener(stock, *args, **kwargs) if listener in _listeners else stock(*args, **kwargs)

    with ExitStack() as stack:
        for module in (builtins, io):
            stack.enter_context(_wrapped(module, "open", open_file))
        _listeners.append(listener)
        stack.callback(_listeners.remove, listener)
        yield


def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Any:
    """Within this context, ``wrapper`` is called in place of that function, and is given it."""
    stock = getattr(owner, name)
    return patch.object(owner, name, functools.wraps(stock)(functools.partial(wrapper, stock)))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    how: Access
    if event == "open":
        name, mode, flags = args
        if flags & os.O_APPEND:
            how = "append"
        elif flags & os.O_TRUNC or mode == "r+" or (mode == "x" and not os.access(name, os.F_OK)):
            how = "overwrite"
        elif mode == "r":
            how = "read"
        else:
            return
    elif event in ("os.listdir", "os.scandir"):
        name, how = args[0] or ".", "list"
    elif event == "os.rename":
        name, how = args[1], "overwrite"
    elif _listeners and args[1] in (None, -1):
        name, how = args[0], "remove"
        for folder, _, files in os.walk(name) if event == "shutil.rmtree" else ():
            for file in files:
                _audit("os.remove", (Path(os.fsdecode(folder), os.fsdecode(file)), None))
    else:
        return
    if isinstance(name, str | bytes | os.PathLike):
        for listener in _listeners:
            listener(os.fsdecode(name), how)
