"""The files that trials write outside the study's folder: noting them, undoing, and keeping them.

Python's own writes and ``torch.save`` are seen as they happen. Those of other C code, or of another
program, are seen afterwards, at the paths that the objective's code spells out.
"""

from __future__ import annotations

import builtins
import functools
import gc
import io
import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

from ...storage.files import DRAFT_SUFFIX, link_or_copy, remove
from ...trials.context import on_audit

JOURNAL = "written-files.jsonl"
VERSION = 1
UNDO = "undo"
# Files that are kept from a set-up are also held in memory, up to this size in all.
SMALL_BYTES = 16 << 20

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
# A header has several columns, and no number.
_SEPARATOR, _NUMBER = re.compile(rb"[,;|\t]"), re.compile(rb"\b\d")
Write = Literal["overwrite", "append", "remove"]
_listeners: list[Callable[[Path, Write], None]] = []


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
    paths = {Path(entry["path"]) for entry in _Journal(study_folder / JOURNAL).news()}
    return set(filter(os.path.isfile, paths))


def shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


class _Journal:
    """A file to which any process appends whole lines of JSON, so that it needs no lock."""

    def __init__(self, file: Path) -> None:
        self._file, self._offset = file, 0

    def add(self, **facts: Any) -> None:
        with suppress(OSError):  # On a full disk, the trial's own write says so.
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab", buffering=0) as file:
                file.write(f"{json.dumps({'version': VERSION, **facts})}\n".encode())

    def news(self) -> Iterator[dict[str, Any]]:
        """The entries that were added since the last call."""
        with suppress(OSError), self._file.open("rb") as file:
            file.seek(self._offset)
            whole = file.read().rpartition(b"\n")[0]
            self._offset += len(whole)
            for line in whole.splitlines():
                with suppress(ValueError):
                    yield json.loads(line)


class FileWatcher:
    """A worker's record of what each of its trials writes."""

    def __init__(
        self, study_folder: Path, worker: int, names: Collection[str], writers: list[Any]
    ) -> None:
        """``names`` are the strings in the objective's code, some of which are paths."""
        self.keeps_originals = True
        """Whether the writes can be undone. Trials that run alone have no need of that."""
        self.protected: set[Path] = set()
        """Another study's files. One that C code could overwrite is copied before each trial."""
        self._journal, self._own = _Journal(study_folder / JOURNAL), f"{study_folder.resolve()}/"
        self._worker, self._writers = worker, writers
        self._inner_names = {name for name in names if name.strip("./") == name}
        self._named = {str(path) for path in map(self._path, names) if path and path != Path.cwd()}
        self._overwriters: dict[str, set[tuple[int, int | None]]] = defaultdict(set)
        self._appended: set[str] = set()
        self._noticed: set[str] = set()
        self._begun: set[str] = set()
        """The logs that another worker has found empty, since this trial began."""
        self._undo: Path | None = None

    @contextmanager
    def watching(self, number: int, folder: Path) -> Iterator[None]:
        self._number, self._undo = number, folder / UNDO
        self._written: dict[Path, bool] = {}
        self._unexplained: list[Path] = []
        self._repeats_header: dict[Path, bool] = {}
        """For each log: whether this trial began with the header that it already had."""
        self._read_journal()
        self._begun.clear()
        folders = filter(os.path.isdir, self._named)
        named = [
            *self._named,
            *(f"{f.rstrip('/')}/{n}" for f in folders for n in self._inner_names),
        ]
        before, began = _states(named), time.time_ns()
        for path in before.keys() & self.protected:
            keep_original(path, self._undo)
        held = [file for file in self._writers if type(file) is io.FileIO]
        try:
            with _watching(self._before_write, self._open):
                for file in held:
                    self._follow_appends(file)
                yield
        finally:
            flush_all(self._writers)
            self._undo = None
            for file in held:
                vars(file).pop("write", None)
            for path, state in sorted(_states(named).items(), reverse=True):
                if path not in self._written and state != before.get(path):
                    self._note_unseen_write(path, before.get(path), began)

    def shared(self, *, by_workers: bool) -> str | None:
        """A file that this trial and another have both overwritten, as a reason for the user.

        With ``by_workers``, earlier trials of this worker don't count: they cannot have overlapped.
        """
        self._read_journal()
        for path, appends in self._written.items():
            others = {w for number, w in self._overwriters[str(path)] if number != self._number}
            is_unexplained = path in self._unexplained
            if not appends and (
                is_unexplained or others - ({self._worker} if by_workers else set())
            ):
                return f"they write the same file, {shown(path)}"
            if self._repeats_header.get(path) and str(path) in self._begun:
                return f"each found {shown(path)} new, and gave it a header"
        return None

    def may_be_shared(self) -> bool:
        """Until another trial has ended with files of its own, any of this one's may be."""
        if self.shared(by_workers=False):
            return True
        numbers = {number for each in self._overwriters.values() for number, _ in each}
        return numbers == {self._number}

    def _read_journal(self) -> None:
        for entry in self._journal.news():
            if "trial" in entry:
                self._overwriters[entry["path"]].add((entry["trial"], entry.get("worker")))
            elif entry.get("begun_by", self._worker) != self._worker:
                self._begun.add(entry["path"])
            else:
                (self._noticed if "is_unseen" in entry else self._appended).add(entry["path"])

    def _note_unseen_write(self, path: Path, before: _FileState | None, began: int) -> None:
        """Another worker's trial may have made it. If no entry says so, all trials may make it."""
        self._read_journal()
        with suppress(OSError):
            changed = list(path.iterdir()) if path.is_dir() else [path]
            for file in changed if len(changed) < 10_000 else ():
                is_explained = self._overwriters[str(file)] or str(file) in self._appended
                if is_explained or not (now := _state(file)) or now.time < began - 1e7:
                    continue
                if str(file) not in self._noticed and file.is_file():
                    self._noticed.add(str(file))
                    self._journal.add(path=str(file), is_unseen=True)
                has_grown = file == path and before and 0 < before.size < now.size
                is_append = has_grown and before and before.is_start_of(file)
                if now.tail and not is_append and file == path:
                    self._written[file] = False
                    self._unexplained.append(file)

    def _path(self, name: Any) -> Path | None:
        with suppress(OSError, TypeError, ValueError):
            text = os.path.realpath(os.fsdecode(name))
            is_ours = f"{text}/".startswith(self._own) or self._own.startswith(f"{text}/")
            is_other = text.startswith(_NOT_RESULTS) or text.endswith(".lock") or ".pyc" in text
            return None if is_ours or is_other else Path(text)
        return None

    def _before_write(self, name: Path, how: Write) -> None:
        if name.suffix == DRAFT_SUFFIX and str(name).startswith(self._own):
            return  # One of our own, which are many.
        path, appends = self._path(name), how == "append"
        if not (path and self._undo) or self._written.get(path) in (False, appends):
            return
        self._written[path] = appends
        if not appends:
            self._journal.add(path=str(path), trial=self._number, worker=self._worker)
            if self.keeps_originals:
                keep_original(path, self._undo, by_link=how == "remove")
            return
        if self.keeps_originals and not path.exists():
            _Journal(self._undo / JOURNAL).add(path=str(path), at=time.time(), part=[0, 0])
        if str(path) not in self._appended:
            self._appended.add(str(path))
            self._journal.add(path=str(path))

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
        descriptor = file.fileno()  # Not the file, which would then stay open after its last use.

        def write(data: Any) -> int:
            self._before_write(path, "append")
            if not os.fstat(descriptor).st_size:
                self._journal.add(path=str(path), begun_by=self._worker)
            size = os.write(descriptor, data)
            if self._undo and self.keeps_originals and size:
                start = os.lseek(descriptor, 0, os.SEEK_CUR) - size
                part = [start, start + size]
                _Journal(self._undo / JOURNAL).add(path=str(path), at=time.time(), part=part)
                if path not in self._repeats_header and self._inner_names & TESTS_OF_FILES:
                    line = bytes(data).partition(b"\n")[0] + b"\n"
                    is_header = bool(_SEPARATOR.search(line)) and not _NUMBER.search(line)
                    is_repeated = start > 0 and _read(path, 0, len(line)) == line
                    self._repeats_header[path] = is_header and is_repeated
            return size

        vars(file)["write"] = write


def keep_original(path: Path, folder: Path, *, by_link: bool = False) -> None:
    """Note how ``undo`` puts the file back as it is now."""
    with suppress(OSError):
        copy = None
        if path.is_file():
            folder.mkdir(parents=True, exist_ok=True)
            (link_or_copy if by_link else shutil.copyfile)(
                path, folder / (copy := str(time.time_ns()))
            )
        if copy or not path.exists():
            _Journal(folder / JOURNAL).add(path=str(path), at=time.time(), copy=copy)


def undo(folders: Iterable[Path], only: set[Path] | None = None) -> None:
    """Take back the writes of the trials in these folders, latest first."""
    folders = [folder / UNDO for folder in folders]
    entries = [(entry, each) for each in folders for entry in _Journal(each / JOURNAL).news()]
    parts: dict[Path, list[list[int]]] = defaultdict(list)
    for entry, folder in sorted(entries, key=lambda pair: -pair[0]["at"]):
        path = Path(entry["path"])
        with suppress(OSError):
            if only is not None and path not in only:
                continue
            if "part" in entry:
                parts[path].append(entry["part"])
                continue
            parts.pop(path, None)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / entry["copy"], path) if entry["copy"] else path.unlink()
    for path, ranges in parts.items():
        with suppress(OSError), path.open("r+b") as file:
            file.seek(first := min(ranges)[0])
            rest = bytearray(file.read())
            for start, end in sorted(ranges, reverse=True):
                del rest[start - first : end - first]
            file.seek(first)
            file.write(rest)
            if not file.truncate() and [0, 0] in ranges:  # These trials have made it.
                path.unlink()
    for folder in folders:
        remove(folder)


class KeptFiles:
    """Keeps the files that trials wrote from a set-up that runs again.

    Other runners may be writing to them, so Python's ``open`` is sent to a scratch file. Against
    all else, such as ``rm -r``, each file has a hard link aside until the set-up has ended.
    """

    def __init__(self, study_folders: Iterable[Path]) -> None:
        folders = [folder for folder in study_folders if (folder / JOURNAL).exists()]
        self.paths = {path for f in folders for path in written_files(f)}
        self._aside: dict[Path, Path] = {}
        self._texts: dict[Path, bytes] = {}
        self._scratch: dict[Path, tuple[Path, str]] = {}
        self._cleanup = ExitStack()
        if not self.paths:
            return
        scratch = tempfile.TemporaryDirectory(prefix="kept-", dir=folders[0])
        self._folder = Path(self._cleanup.enter_context(scratch))
        for index, path in enumerate(sorted(self.paths)):
            with suppress(OSError):
                link_or_copy(path, aside := self._folder / str(index))
                self._aside[path] = aside
                if path.stat().st_size * len(self.paths) < SMALL_BYTES:
                    self._texts[path] = path.read_bytes()  # A shell's `>` empties the link too.
        self._hooks = self._cleanup.enter_context(ExitStack())
        self._hooks.enter_context(_watching(self._before_write, self._open))

    def end(self, *, put_back: bool) -> None:
        """Without ``put_back`` a new study begins, and the set-up's own writes count."""
        if not self.paths:
            return
        self._hooks.close()
        flush_all(writers := open_writers())
        for path, aside in self._aside.items() if put_back else ():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not (path.exists() and path.samefile(aside)):
                link_or_copy(aside, path)
            if path in self._texts and path.stat().st_size < len(self._texts[path]):
                path.write_bytes(self._texts[path])
        for path, (scratch, mode) in self._scratch.items():
            if not put_back:
                with path.open("ab" if "a" in mode else "wb") as file:
                    file.write(scratch.read_bytes())
            for held in writers:
                if type(held) is io.FileIO and str(held.name) == str(scratch):
                    with path.open("ab") as real:
                        os.dup2(real.fileno(), held.fileno(), inheritable=False)
                    held.name = str(path)
        self.paths = set()
        self._cleanup.close()

    def _before_write(self, name: Path, how: Write) -> None:
        aside = self._aside.get(path := Path(os.path.realpath(name)))
        if aside and how != "remove" and path.exists() and path.samefile(aside):
            aside.unlink()
            shutil.copyfile(path, aside)

    def _open(
        self, stock: Callable[..., Any], file: Any, mode: str = "r", *a: Any, **k: Any
    ) -> Any:
        path = Path(os.path.realpath(file)) if isinstance(file, str | os.PathLike) else None
        if path and path in self._aside and set(mode) & set("wa"):
            self._scratch.setdefault(path, (self._aside[path].with_suffix(".scratch"), mode))
        return stock(self._scratch[path][0] if path in self._scratch else file, mode, *a, **k)


class _FileState(NamedTuple):
    size: int
    time: int
    tail: bytes

    def is_start_of(self, file: Path) -> bool:
        return _read(file, self.size - len(self.tail), self.size) == self.tail


def _states(names: Iterable[str]) -> dict[Path, _FileState]:
    """Of those that exist, which are few."""
    paths = (Path(name) for name in names if "\0" not in name and os.access(name, os.F_OK))
    return {path: state for path in paths if (state := _state(path))}


def _state(path: Path) -> _FileState | None:
    with suppress(OSError, ValueError):
        status = path.stat()
        tail = _read(path, max(status.st_size - 256, 0), status.st_size) if path.is_file() else b""
        return _FileState(status.st_size, status.st_mtime_ns, tail)
    return None


def _read(path: Path, start: int, end: int) -> bytes:
    with suppress(OSError), io.FileIO(path) as file:
        return os.pread(file.fileno(), end - start, start)
    return b""


@contextmanager
def _watching(
    listener: Callable[[Path, Write], None], opener: Callable[..., Any]
) -> Iterator[None]:
    """``listener`` hears of each write before it is made, and ``opener`` wraps ``open``."""
    on_audit(("open", "os.rename", "os.remove", "shutil.rmtree"), _audit)
    stock = io.open

    @functools.wraps(stock)
    def open_file(*args: Any, **kwargs: Any) -> Any:
        args = args or (kwargs.pop("file"),)
        return opener(stock, *args, **kwargs) if listener in _listeners else stock(*args, **kwargs)

    with ExitStack() as stack:
        for module in (builtins, io):
            stack.enter_context(patch.object(module, "open", open_file))
        if torch := sys.modules.get("torch.serialization"):
            writer = torch._open_zipfile_writer  # noqa: SLF001

            def open_writer(name: Any) -> Any:
                _audit("open", (name, "w", os.O_TRUNC))
                return writer(name)

            stack.enter_context(patch.object(torch, "_open_zipfile_writer", open_writer))
        _listeners.append(listener)
        stack.callback(_listeners.remove, listener)
        yield


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        name, mode, flags = args
        if not (flags & (os.O_TRUNC | os.O_APPEND) or (mode and "+" in mode and "x" not in mode)):
            return
        how: Write = "append" if flags & os.O_APPEND else "overwrite"
    elif event == "os.rename":
        name, how = args[1], "overwrite"
    elif event in ("os.remove", "shutil.rmtree") and _listeners and args[1] in (None, -1):
        name, how = args[0], "remove"
        for folder, _, files in os.walk(name) if event == "shutil.rmtree" else ():
            for file in files:
                _audit("os.remove", (Path(os.fsdecode(folder), os.fsdecode(file)), None))
    else:
        return
    if isinstance(name, str | bytes | os.PathLike):
        for listener in _listeners:
            listener(Path(os.fsdecode(name)), how)
