"""The files that a trial writes, which its set-up would destroy or miss when it runs again.

The checkpoint keeps a file that the set-up starts afresh and the loop goes on with, such as a log
that is opened with ``"w"``, and what the loop writes into a temporary folder. Where the set-up
makes another name each time, as from the clock, the loop's files are copied to the new name. What
an interrupted trial deletes on its way out, or in its next set-up, is kept aside until the
checkpoint has been loaded.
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
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.errors import Interrupted
from ...storage.files import link_or_copy, remove
from ...storage.trial_folders import PREFIX
from ..snapshot import Unsavable

MAX_BYTES = 256 << 20
MAX_FILES = 1000
_SHORTEST_NAME = 6  # A shorter text could be part of a path by chance.
_WEIGHTS = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors")
_BLOCK_BYTES = 1 << 20  # The store writes each full block only once.
FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class FileRecord:
    """What one attempt at a trial does to files, as audit events tell."""

    EVENTS = frozenset(
        {"open", "os.rename", "os.remove", "shutil.rmtree", "tempfile.mkdtemp", "tempfile.mkstemp"}
    )

    def __init__(self, attempt_folder: Path) -> None:
        self.emptied: set[str] = set()
        """The files that it has started afresh outside of its loops."""
        self.continued: set[str] = set()
        """The existing ones that it has opened for appending, outside of its loops."""
        self.written: set[str] = set()
        """Those that it has written within its loops."""
        self.temporary: set[str] = set()
        """The temporary files and folders that its set-up has made."""
        self.is_in_loop = False
        self.began = time.time() - 0.01  # The clock that stamps files is coarser.
        self._folder, self._thread = attempt_folder, threading.get_ident()
        self._aside = attempt_folder / f"{PREFIX}deleted"

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._thread != threading.get_ident() or isinstance(arguments[0], int):
            return
        if event == "open":
            name, _, flags = arguments
            is_append = flags & os.O_APPEND and (self.is_in_loop or not os.access(name, os.F_OK))
            if is_append or flags & os.O_TRUNC:
                self._note_write(_full_path(name))
            elif flags & os.O_APPEND:
                self._note(_full_path(name), self.continued)
        elif event == "os.rename":
            source, target = (Path(_full_path(name)) for name in arguments[:2])
            for file in filter(Path.is_file, source.rglob("*")) if source.is_dir() else [source]:
                self._note_write(str(target / file.relative_to(source)))
        elif event.startswith("tempfile."):
            self.temporary.update([] if self.is_in_loop else [_full_path(arguments[0])])
        elif arguments[1] in (None, -1):
            is_leaving = isinstance(sys.exception(), Interrupted)
            if is_leaving or not self.is_in_loop:
                with suppress(OSError):
                    self._keep_aside(Path(_full_path(arguments[0])), is_leaving)

    def new_folders(self, texts: Iterable[str]) -> set[str]:
        """The folders that these name, if the set-up may have made them for this trial alone."""
        found = set()
        for text in (text for text in texts if re.search(r"\d{4}", text)):
            with suppress(OSError, ValueError):
                path = Path(_full_path(text))
                is_ours = path.is_relative_to(
                    self._folder.parents[1]
                ) or self._folder.is_relative_to(path)
                if not is_ours and path.is_dir() and path.stat().st_mtime >= self.began:
                    found.add(str(path))
        return found

    def _note_write(self, path: str) -> None:
        self._note(path, self.written if self.is_in_loop else self.emptied)

    def _note(self, path: str, paths: set[str]) -> None:
        # Each attempt gets a new file for TensorBoard.
        is_left_out = "tfevents" in path or path.startswith(f"{self._folder}/")
        if not (is_left_out or len(paths) >= MAX_FILES):
            paths.add(path)

    def _keep_aside(self, path: Path, is_leaving: bool) -> None:
        if path.is_relative_to(self._folder) or not any(self._folder.glob(f"{PREFIX}*.pt")):
            return
        if str(path).startswith(tuple(self.temporary)):
            return  # The checkpoint holds these.
        for file in filter(Path.is_file, list(path.rglob("*")) if path.is_dir() else [path]):
            kept = self._aside / hashlib.sha256(os.fsencode(file)).hexdigest()
            is_earlier = file.stat().st_mtime < self.began
            if (str(file) in self.written if is_leaving else is_earlier) and not kept.exists():
                self._aside.mkdir(exist_ok=True)
                kept.with_suffix(".path").write_bytes(os.fsencode(file))
                link_or_copy(file, kept)

    def finish(self, *, has_resumed: bool) -> None:
        """Put back what was deleted. A file that the set-up has made anew stays open."""
        for name in self._aside.glob("*.path") if has_resumed else ():
            file = Path(os.fsdecode(name.read_bytes()))
            with suppress(FileNotFoundError, shutil.SameFileError):
                file.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(name.with_suffix(""), file)
        remove(self._aside)


class OwnFiles:
    """Make it as the loop starts."""

    def __init__(
        self, record: FileRecord | None, variables: list[Any], texts: Mapping[str, str]
    ) -> None:
        """``texts`` has the strings, paths and integers among the variables, by their places."""
        if record:
            paths = set(filter(os.path.isfile, record.emptied))
            # Only the heap knows a file that a `with` block or a logger holds.
            is_held = _is_any_open(paths | record.continued)
            handles = _open_files(gc.get_objects()) if is_held else {}
        else:  # Outside the runner, nobody has watched the set-up.
            files = filter(is_file, variables)
            handles = _open_files(each for each in files if "w" in getattr(each, "mode", ""))
            paths = set(filter(os.path.isfile, handles))
        began = record.began if record else math.inf
        paths |= {_full_path(text) for text in texts.values() if _starts_afresh(text, began)}
        # A mapped file is saved as the array that it is.
        paths -= {str(each.filename) for each in variables if type(each) is np.memmap}
        parts = {key: text.removeprefix("./").rstrip("/") for key, text in texts.items()}
        self._texts = {key: text for key, text in parts.items() if len(text) >= _SHORTEST_NAME}
        self._names: tuple[str, dict[str, str]] = "", {}  # Paths, and the texts that are in them.
        self._handles = handles
        self._written = record.written if record else set()
        self._written |= {_full_path(text) for text in texts.values() if text.endswith(_WEIGHTS)}
        self._temporary = tuple(record.temporary) if record else ()
        self._began = time.time_ns() - 10**7
        self._folders = [
            *self._temporary,
            *(record.new_folders(self._texts.values()) if record else ()),
        ]
        # The files whose contents are saved, once they differ from this.
        self._stamps = {path: self._stamp(path) for path in paths}
        self._contents: dict[str, list[str]] = {}

    def state_dict(self) -> dict[str, Any]:
        for folder in self._folders:  # No audit event tells of what C code writes.
            with suppress(OSError):
                files = filter(Path.is_file, islice(Path(folder).rglob("*"), MAX_FILES))
                new = (str(file) for file in files if file.stat().st_mtime_ns > self._began)
                self._written.update(path for path in new if "tfevents" not in path)
        for path in self._written - self._stamps.keys():
            if path.startswith(self._temporary):
                self._stamps[path] = None
        for path, before in self._stamps.items():
            if (stamp := self._stamp(path)) is None:
                self._contents.pop(path, None)
            elif stamp != before:
                self._stamps[path], self._contents[path] = stamp, _blocks_of(path, stamp[0])
        paths = "\0".join(sorted({*self._written, *self._contents}))
        if paths != self._names[0]:
            self._names = paths, {key: text for key, text in self._texts.items() if text in paths}
        return {"contents": dict(self._contents), "paths": paths, "names": self._names[1]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        names, contents = state.get("names", {}), state.get("contents", {})
        renamed = {names[key]: self._texts[key] for key in names.keys() & self._texts}
        pattern = "|".join(map(re.escape, sorted(renamed, key=len, reverse=True)))
        for old, new in renamed.items():
            if new in self._temporary:  # A restored variable may name a file in the old folder.
                with suppress(OSError):
                    Path(old).symlink_to(new)
        for old in filter(None, state.get("paths", "").split("\0")):
            new = re.sub(pattern, lambda name: renamed[name[0]], old) if renamed else old
            self._written.add(new)
            self._stamp(new)  # It empties the buffers, which would otherwise come after this.
            is_own = new in self._stamps or new.startswith(self._temporary)
            if old in contents and (is_own or _is_safe_to_restore(new, contents[old])):
                Path(new).parent.mkdir(parents=True, exist_ok=True)
                Path(new).write_bytes("".join(contents[old]).encode("latin-1"))
                self._stamps[new] = None
                for handle in self._handles.get(new, ()):
                    with suppress(ValueError):  # It is closed.
                        handle.seek(0, os.SEEK_END)
            elif Path(old).is_file() and not Path(new).exists():
                Path(new).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(old, new)

    def _stamp(self, path: str) -> tuple[int, int] | None:
        for handle in self._handles.get(path, ()):
            with suppress(ValueError):
                handle.flush()
        with suppress(FileNotFoundError):
            status = Path(path).stat()
            return status.st_size, status.st_mtime_ns
        return None


def _blocks_of(path: str, size: int) -> list[str]:
    if size > MAX_BYTES:
        raise Unsavable(
            f"A resume would not find {path} as it is, and at over {MAX_BYTES >> 20} MB it is too "
            "large to be saved. Write it only within the loop, into run.dir."
        )
    text = Path(path).read_bytes().decode("latin-1")
    return [text[at : at + _BLOCK_BYTES] for at in range(0, len(text), _BLOCK_BYTES)]


def _is_safe_to_restore(path: str, blocks: list[str]) -> bool:
    """It is gone, or its start is all that has been added, as by a set-up that appends a header."""
    if not Path(path).exists():
        return True
    saved = "".join(blocks).encode("latin-1")
    if not len(saved) < Path(path).stat().st_size <= 2 * len(saved):
        return False
    return (2 * saved).startswith(Path(path).read_bytes())


def _starts_afresh(text: str, began: float) -> bool:
    """Whether it names weights that the set-up has written, or that lie in a temporary folder.

    No audit event tells of what C code writes, as that of safetensors does.
    """
    with suppress(OSError, ValueError):
        if text.endswith(_WEIGHTS):
            folder = (path := Path(text).absolute()).parent
            is_temporary = folder.parent == Path(tempfile.gettempdir()) and folder != Path.cwd()
            return is_temporary or path.stat().st_mtime >= began
    return False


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


def _is_any_open(paths: set[str]) -> bool:
    import psutil

    real = set(map(os.path.realpath, paths))
    return bool(real) and any(each.path in real for each in psutil.Process().open_files())
