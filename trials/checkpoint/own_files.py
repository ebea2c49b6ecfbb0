"""The files that a trial writes, which its set-up would destroy or miss when it runs again.

The checkpoint keeps a file that the set-up starts afresh and the loop goes on with, such as a log
that is opened with ``"w"``, and what the loop writes into a temporary folder. Where the set-up
makes another name each time, as from the clock, the loop's files are copied to the new name.

Two kinds of file are kept aside, in the attempt's folder. One is what an interrupted trial deletes
on its way out, or in its next set-up. The other is a loop's file that was read afterwards, such as
a phase's best weights. A later loop may overwrite it, and a resumed trial has to read it again.
"""

from __future__ import annotations

import gc
import hashlib
import io
import math
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.errors import Interrupted
from ...storage.files import draft_of, file_stamp, link_or_copy, project_of, relocated, remove
from ...storage.trial_folders import MANIFEST, PREFIX
from ..snapshot import Unsavable
from .logs import Logs

MAX_BYTES = 256 << 20
MAX_FILES = 1000
_SHORTEST_NAME = 6  # A shorter text could be part of a path by chance.
_WEIGHTS = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors")
_BLOCK_BYTES = 1 << 20  # The store writes each full block only once.
_RUNNING_A_PROGRAM = ("subprocess.Popen", "os.system")
FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class FileRecord:
    """What one attempt at a trial does to files, as audit events tell.

    An attempt that finds checkpoints repeats the objective until it has loaded the last of them.
    """

    EVENTS = frozenset(
        {"open", "os.rename", "os.remove", "shutil.rmtree", "tempfile.mkdtemp", "tempfile.mkstemp"}
    ).union(_RUNNING_A_PROGRAM, ["os.truncate"])

    def __init__(self, attempt_folder: Path) -> None:
        self.emptied: set[str] = set()
        """The files that it has started afresh outside of its loops."""
        self.continued: dict[str, int] = {}
        """Those that it has opened to append or update outside its loops, with their old sizes."""
        self.written: set[str] = set()
        """Those that it has written within its loops."""
        self.temporary: set[str] = set()
        """The temporary files and folders that its set-up has made."""
        self.call = 0
        """The number of its latest call of ``observe`` or its kin."""
        self.began = time.time() - 0.01  # The clock that stamps files is coarser.
        self._folder, self._thread = attempt_folder, threading.get_ident()
        self._study = str(attempt_folder.parents[1])
        self.project = project_of(attempt_folder.parents[1])
        self._ours = f"{attempt_folder}/", f"{attempt_folder.parent}/undo/"
        self._aside = attempt_folder / f"{PREFIX}deleted"
        self._read: dict[str, int] = {}  # The files yet to be kept aside, with their loop's call.
        self._last_call, self._resumed_call = _last_saved_call(attempt_folder), 0
        self._is_in_loop, self._is_repeating = False, True
        self._has_run_a_program = False
        self.logs = Logs(attempt_folder)
        if self._last_call >= 0:
            self.logs.skip_repeats(self._has_earlier_lines)

    @property
    def is_in_loop(self) -> bool:
        return self._is_in_loop

    @is_in_loop.setter
    def is_in_loop(self, is_in_loop: bool) -> None:
        if is_in_loop and not self._is_in_loop:
            self._keep_read("")
            self.call += 1  # A loop that has checkpoints will tell its exact number.
        self._is_in_loop = is_in_loop

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._thread != threading.get_ident() or isinstance(arguments[0], int):
            return
        if event == "open":
            self._hear_open(arguments[0], arguments[2])
        elif event == "os.truncate":
            self._hear_open(arguments[0], os.O_TRUNC if arguments[1] == 0 else os.O_APPEND)
        elif event in _RUNNING_A_PROGRAM:
            self._has_run_a_program = True
        elif os.path.islink(arguments[0]):  # noqa: PTH114
            return  # What it leads to stays as it is.
        elif event.startswith("tempfile."):
            self.temporary.update([] if self.is_in_loop else [_full_path(arguments[0])])
        elif event == "os.rename":
            source, target = map(_full_path, arguments[:2])
            for file in _files_in(source) if self.is_users(target) else ():
                if not self.is_in_loop and file in self.written:
                    self._read[file] = self.call
                self._keep_read(file)
                moved = target + file.removeprefix(source)
                if _time_of(file) < self.began or self._kept(file, None).exists():
                    self._keep_deleted(file)  # Both may be an earlier attempt's.
                    self._keep_deleted(moved)
                self._note_write(moved)
        elif arguments[1] in (None, -1) and self.is_users(path := _full_path(arguments[0])):
            self._keep_read(path)
            self._keep_deleted(path)

    def is_users(self, path: str) -> bool:
        """Neither the study's own file, nor TensorBoard's, which each attempt makes anew."""
        is_ours = path.startswith(self._ours) or path.rpartition("/")[0] == self._study
        return not (is_ours or "tfevents" in path)

    def is_new_folder(self, text: str) -> bool:
        """Whether it names one that the set-up may have made for this trial alone."""
        with suppress(OSError, ValueError):
            if re.search(r"\d{4}", text) and (path := Path(text).absolute()).is_dir():
                is_ours = path.is_relative_to(self._study) or self._folder.is_relative_to(path)
                return not is_ours and path.stat().st_mtime >= self.began
        return False

    def note_read(self, path: str) -> None:
        is_in_checkpoint = path in self.emptied or path.startswith(tuple(self.temporary))
        if path in self.written and not is_in_checkpoint:
            self._read[path] = self.call

    def finish(self, *, has_resumed: bool) -> None:
        """End a set-up. After a resume, the files that were kept aside go back to their places."""
        goes_on = has_resumed and self.call < self._last_call
        self.logs.end_set_up(is_followed_by_repeat=self._is_repeating and goes_on)
        if self._is_repeating and has_resumed:
            self._resumed_call = self.call
            with self._unheard():
                for note in self._aside.glob("*.path"):
                    self._put_back(os.fsdecode(note.read_bytes()), goes_on)
        if self._is_repeating and not goes_on:
            self._is_repeating = False
            for kept in list(self._aside.glob("*")):
                call = kept.suffix[1:]
                if not call or (call.isdigit() and int(call) > self._resumed_call):
                    remove(kept)
        self.logs.replace_handlers()

    def close(self) -> None:
        """The objective has ended, perhaps before it came to its checkpoint."""
        self.logs.end_set_up(is_followed_by_repeat=False)

    def _has_earlier_lines(self, name: Any) -> bool:
        """Not if this set-up has made the file anew, or a program that it ran may have."""
        path = _full_path(name)
        is_doubtful = self._has_run_a_program and Path(path).stat().st_ctime >= self.began
        return not (is_doubtful or path in self.emptied or path.startswith(tuple(self.temporary)))

    def _hear_open(self, name: Any, flags: int) -> None:
        if flags & os.O_RDWR and not self.is_in_loop:  # It may be truncated next.
            self._note_continued(name)
        if not flags & (os.O_APPEND | os.O_TRUNC | (0 if self.is_in_loop else os.O_EXCL)):
            if self.written:
                self.note_read(_full_path(name))
        elif flags & os.O_TRUNC or self.is_in_loop or not _size_of(name):
            self._note_write(_full_path(name))
        else:
            self._note_continued(name)

    def _note_continued(self, name: Any) -> None:
        if self.is_users(path := _full_path(name)) and len(self.continued) < MAX_FILES:
            self.continued.setdefault(path, _size_of(path))

    def _note_write(self, path: str) -> None:
        if self.is_in_loop and path in self.written:
            # What was read so far is not how this loop leaves the file.
            self._read.pop(path, None)
            self._kept(path, self.call).unlink(missing_ok=True)
        self._keep_read(path)
        paths = self.written if self.is_in_loop else self.emptied
        if self.is_users(path) and len(paths) < MAX_FILES:
            paths.add(path)

    def _keep_read(self, within: str) -> None:
        """It waits until the file could change, so a trial of one loop seldom copies any."""
        for file in [each for each in self._read if each.startswith(within)]:
            self._keep(file, self._read.pop(file))

    def _keep_deleted(self, path: str) -> None:
        is_leaving = isinstance(sys.exception(), Interrupted)
        is_repeated = self._is_repeating and self._last_call >= 0 and not self.is_in_loop
        if (is_leaving or is_repeated) and not path.startswith(tuple(self.temporary)):
            for file in _files_in(path):
                if file in self.written if is_leaving else _time_of(file) < self.began:
                    self._keep(file, None, link_or_copy)

    def _kept(self, file: str, call: int | None) -> Path:
        """Where the file lies as that call left it; or, without one, as the last attempt did."""
        name = hashlib.sha256(os.fsencode(file)).hexdigest()
        return self._aside / (name if call is None else f"{name}.{call}")

    def _keep(self, file: str, call: int | None, copy: Any = shutil.copyfile) -> None:
        with suppress(OSError), self._unheard():
            if not (kept := self._kept(file, call)).exists():
                self._aside.mkdir(exist_ok=True)
                kept.with_suffix(".path").write_bytes(os.fsencode(file))
                with draft_of(kept) as draft:
                    copy(Path(file), draft)

    def _put_back(self, file: str, goes_on: bool) -> None:
        """By a copy, so that a file that the set-up has made anew stays open."""
        if not (kept := self._kept(file, self.call)).exists():
            if goes_on and Path(file).exists():
                return
            kept = self._kept(file, None)
        elif goes_on:
            self._keep(file, None)
        if kept.exists():
            (path := Path(file)).parent.mkdir(parents=True, exist_ok=True)
            # It may be mapped into memory, or have been renamed from another file that is kept.
            is_shared = path.exists() and (file.endswith(_WEIGHTS) or path.stat().st_nlink > 1)
            if is_shared and not (path.is_symlink() or path.samefile(kept)):
                path.unlink()
            with suppress(shutil.SameFileError):
                shutil.copyfile(kept, file)

    @contextmanager
    def _unheard(self) -> Iterator[None]:
        thread, self._thread = self._thread, 0
        try:
            yield
        finally:
            self._thread = thread


class OwnFiles:
    """Make it as the loop starts."""

    def __init__(
        self, record: FileRecord | None, variables: list[Any], texts: Mapping[str, str]
    ) -> None:
        """``texts`` has the strings, paths and integers among the variables, by their places."""
        if record:
            truncated = (
                path for path, size in record.continued.items() if not 0 < size <= _size_of(path)
            )
            paths = set(filter(os.path.isfile, {*record.emptied, *truncated}))
            self._handles = _handles_on({*paths, *record.continued})
        else:  # Outside the runner, nobody has watched the set-up.
            files = filter(is_file, variables)
            self._handles = _open_files(each for each in files if "w" in getattr(each, "mode", ""))
            paths = set(filter(os.path.isfile, self._handles))
        self._record, self._began = record, time.time() - 0.01
        self._project = record.project if record else ("", "")
        self._weights = {_full_path(text) for text in texts.values() if text.endswith(_WEIGHTS)}
        began = record.began if record else math.inf
        paths |= {path for path in self._weights if _starts_afresh(path, began)}
        # A mapped file is saved as the array that it is.
        paths -= {str(each.filename) for each in variables if type(each) is np.memmap}
        texts = {**texts, **(record.logs.files() if record else {})}
        parts = {key: text.removeprefix("./").rstrip("/") for key, text in texts.items()}
        self._texts = {key: text for key, text in parts.items() if len(text) >= _SHORTEST_NAME}
        self._names: tuple[str, dict[str, str]] = "", {}  # Paths, and the texts that are in them.
        self._written = record.written if record else set()
        self._temporary = tuple(record.temporary) if record else ()
        folders = filter(record.is_new_folder, self._texts.values()) if record else ()
        self._folders = {*self._temporary, *map(_full_path, folders)}
        self._flush()
        # The files whose contents are saved, once they differ from this.
        self._stamps = {path: file_stamp(path) for path in paths}
        self._contents: dict[str, list[str]] = {}

    def state_dict(self) -> dict[str, Any]:
        self._flush()
        self._note_unheard_writes()
        for path in self._written - self._stamps.keys():
            if path.startswith(self._temporary):
                self._stamps[path] = None
        for path in self._stamps:
            if (stamp := file_stamp(path)) is None:
                self._contents.pop(path, None)
            elif stamp != self._stamps[path]:
                self._stamps[path], self._contents[path] = stamp, _blocks_of(path, stamp[0])
        paths = "\0".join(sorted({*self._written, *self._contents}))
        if paths != self._names[0]:
            self._names = paths, {key: text for key, text in self._texts.items() if text in paths}
        saved = {"contents": dict(self._contents), "paths": paths, "names": self._names[1]}
        return saved | {"project": self._project}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        names, contents = state.get("names", {}), state.get("contents", {})
        renamed = {names[key]: self._texts[key] for key in names.keys() & self._texts}
        pattern = "|".join(map(re.escape, sorted(renamed, key=len, reverse=True)))
        for old, new in renamed.items():
            if new in self._temporary:  # A restored variable may name a file in the old folder.
                with suppress(OSError):
                    Path(old).symlink_to(new)
        self._flush()
        for saved in filter(None, state.get("paths", "").split("\0")):
            new = re.sub(pattern, lambda name: renamed[name[0]], saved) if renamed else saved
            old, new = (relocated(p, state.get("project"), self._project) for p in (saved, new))
            is_missing = not Path(new).exists()
            is_stale = new != old and new in self._written and _time_of(new) <= _time_of(old)
            self._written.add(new)
            is_own = new in self._stamps or new.startswith(self._temporary)
            if saved in contents and (is_own or is_missing):
                Path(new).parent.mkdir(parents=True, exist_ok=True)
                Path(new).write_bytes("".join(contents[saved]).encode("latin-1"))
                self._stamps[new] = None
                for handle in self._handles.get(new, ()):
                    with suppress(ValueError):  # It is closed.
                        handle.seek(0, os.SEEK_END)
            elif Path(old).is_file() and (is_missing or is_stale):
                Path(new).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(old, new)

    def _note_unheard_writes(self) -> None:
        """No audit event tells of what most C code writes, nor of a direct ``safe_open``."""
        listed = (file for folder in self._folders for file in islice(_files_in(folder), MAX_FILES))
        record = self._record
        for file in {*self._weights, *listed} - self._written:
            if _time_of(file) > self._began and (record is None or record.is_users(file)):
                self._written.add(file)
        for file in self._weights & self._written:
            if record and file.endswith(".safetensors"):
                record.note_read(file)

    def _flush(self) -> None:
        for handle in (each for handles in self._handles.values() for each in handles):
            with suppress(ValueError):  # It is closed.
                handle.flush()


def _last_saved_call(attempt_folder: Path) -> int:
    """0 if only finished folds are saved, and -1 if nothing is."""
    later = {int(each.name.partition("-")[2]): each for each in attempt_folder.glob("call-*")}
    saved = [
        call if manifest.stem[-1].isdigit() else 0
        for call, folder in ({1: attempt_folder} | later).items()
        for manifest in folder.glob(f"{PREFIX}*{MANIFEST}")
    ]
    return max(saved, default=-1)


def _files_in(path: str) -> Iterator[str]:
    """The file itself, or all within the folder."""
    if os.path.isfile(path):  # noqa: PTH113, since a Path would take three times as long
        yield path
    for folder, _, names in os.walk(path):
        yield from (f"{folder}/{name}" for name in names)


def _size_of(path: str) -> int:
    return stamp[0] if (stamp := file_stamp(path)) else 0


def _time_of(path: str) -> float:
    return stamp[1] / 1e9 if (stamp := file_stamp(path)) else -math.inf


def _blocks_of(path: str, size: int) -> list[str]:
    if size > MAX_BYTES:
        raise Unsavable(
            f"A resume would not find {path} as it is, and at over {MAX_BYTES >> 20} MB it is too "
            "large to be saved. Write it only within the loop, into run.dir."
        )
    # Not by its name, or the runner would take it that the trial reads what other trials add.
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
        text = file.read().decode("latin-1")
    return [text[at : at + _BLOCK_BYTES] for at in range(0, len(text), _BLOCK_BYTES)]


def _starts_afresh(weights: str, began: float) -> bool:
    """Whether the set-up has written that file, or it lies in a temporary folder."""
    folder = Path(weights).parent
    is_temporary = folder.parent == Path(tempfile.gettempdir()) and folder != Path.cwd()
    return is_temporary or _time_of(weights) >= began


def is_file(thing: object) -> bool:
    return issubclass(type(thing), FILES)


def position_in(file: Any) -> int | None:
    """``None`` for a text file that is being iterated over."""
    with suppress(OSError, ValueError):
        return int(file.tell())
    return None


def reduce_file(file: Any) -> Any:
    """For one that the loop has opened, and keeps open for its next epochs."""
    if file.closed:
        return _closed_file, ()
    if not (file.writable() and isinstance(file.name, str)):
        return NotImplemented
    file.flush()
    path = _full_path(file.name)
    length = None if "a" in file.mode else Path(path).stat().st_size  # Others may append too.
    return _reopened, (path, length, getattr(file, "encoding", None))


def _reopened(path: str, length: int | None, encoding: str | None) -> Any:
    file = Path(path).open("a" if encoding else "ab", encoding=encoding)  # noqa: SIM115
    if length is not None and length < file.tell():
        file.truncate(length)
    return file


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def _full_path(path: Any) -> str:
    return str(Path(os.fsdecode(path)).absolute())


def _open_files(things: Iterable[Any]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for file in filter(is_file, things):
        with suppress(ValueError, TypeError):  # It is closed, or has no path.
            if file.writable():
                found.setdefault(_full_path(file.name), []).append(file)
    return found


def _handles_on(paths: set[str]) -> dict[str, list[Any]]:
    """Only the heap knows a file that a ``with`` block or a logger holds."""
    import psutil

    real = set(map(os.path.realpath, paths))
    if not (real and any(each.path in real for each in psutil.Process().open_files())):
        return {}
    return {path: each for path, each in _open_files(gc.get_objects()).items() if path in paths}
