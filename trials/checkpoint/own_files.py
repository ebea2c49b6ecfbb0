"""The files that a trial writes, which its set-up would destroy when it runs again for a resume.

The checkpoint keeps a file that the set-up starts afresh and the loop goes on with: a log that is
opened with ``"w"``, or a variable's ``best.pt`` in a temporary folder. What the set-up of a resumed
trial deletes is kept aside until the checkpoint has been loaded.
"""

from __future__ import annotations

import gc
import hashlib
import io
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...storage.files import link_or_copy, remove
from ...storage.trial_folders import PREFIX
from ..snapshot import Unsavable

MAX_BYTES = 256 << 20
_WEIGHTS = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors")
_BLOCK_BYTES = 1 << 20  # The store writes each full block only once.
FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class SetUpRecord:
    """What one attempt at a trial does to files outside of its loops, as audit events tell."""

    EVENTS = frozenset({"open", "os.remove", "shutil.rmtree"})

    def __init__(self, attempt_folder: Path) -> None:
        self.emptied: set[str] = set()
        self.is_paused = False
        self.began = time.time() - 0.01  # The clock that stamps files is coarser.
        self._folder, self._thread = attempt_folder, threading.get_ident()
        self._aside = attempt_folder / f"{PREFIX}deleted"

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_relevant = arguments[2] & os.O_TRUNC if event == "open" else arguments[1] in (None, -1)
        is_ours = self.is_paused or self._thread != threading.get_ident()
        if is_ours or not is_relevant or isinstance(arguments[0], int):
            return
        path = _full_path(arguments[0])
        if event != "open":
            self.is_paused = True
            with suppress(OSError):
                self._keep_aside(Path(path))
            self.is_paused = False
        elif "tfevents" not in path:  # Each attempt gets a new one.
            self.emptied.add(path)

    def _keep_aside(self, path: Path) -> None:
        if path.is_relative_to(self._folder) or not any(self._folder.glob(f"{PREFIX}*.pt")):
            return
        for file in list(path.rglob("*")) if path.is_dir() else [path]:
            kept = self._aside / hashlib.sha256(os.fsencode(file)).hexdigest()
            if file.is_file() and file.stat().st_mtime < self.began and not kept.exists():
                self._aside.mkdir(exist_ok=True)
                kept.with_suffix(".path").write_bytes(os.fsencode(file))
                link_or_copy(file, kept)

    def finish(self, *, has_resumed: bool) -> None:
        """Put back what the set-up has deleted. A file that it has made anew stays open."""
        for name in self._aside.glob("*.path") if has_resumed else ():
            file = Path(os.fsdecode(name.read_bytes()))
            with suppress(FileNotFoundError, shutil.SameFileError):
                file.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(name.with_suffix(""), file)
        remove(self._aside)


class OwnFiles:
    """Make it as the loop starts."""

    def __init__(
        self, set_up: SetUpRecord | None, variables: Iterable[Any], texts: Mapping[str, str]
    ) -> None:
        """``texts`` has the strings and paths among the variables, by where they were found."""
        if set_up:
            paths = set(filter(os.path.isfile, set_up.emptied))
            # Only the heap knows a file that a `with` block or a logger holds.
            handles = _open_files(gc.get_objects()) if _is_any_open(paths) else {}
        else:  # Outside the runner, nobody has watched the set-up.
            files = filter(is_file, variables)
            handles = _open_files(each for each in files if "w" in getattr(each, "mode", ""))
            paths = set(filter(os.path.isfile, handles))
        # No audit event tells of `torch.save`. These go by their variable, as their path may vary.
        began = set_up.began if set_up else math.inf
        self._paths = {path: path for path in paths} | {
            name: _full_path(text) for name, text in texts.items() if _starts_afresh(text, began)
        }
        self._handles = handles
        self._at_start = {key: self._stamp(path) for key, path in self._paths.items()}
        self._read: dict[str, tuple[tuple[int, int], list[str]]] = {}

    def state_dict(self) -> dict[str, list[str]]:
        for key, path in self._paths.items():
            stamp = self._stamp(path)
            if not stamp or stamp == self._read.get(key, (self._at_start[key],))[0]:
                continue
            if stamp[0] > MAX_BYTES:
                raise Unsavable(
                    f"The set-up starts {path} afresh, and at over {MAX_BYTES >> 20} MB it is too "
                    "large to be saved. Write it only within the loop, into run.dir."
                )
            text = Path(path).read_bytes().decode("latin-1")
            blocks = [text[i : i + _BLOCK_BYTES] for i in range(0, len(text), _BLOCK_BYTES)]
            self._read[key] = stamp, blocks
        return {key: blocks for key, (_, blocks) in self._read.items()}

    def load_state_dict(self, state: Mapping[str, list[str]]) -> None:
        for key in state.keys() & self._paths.keys():
            self._stamp(path := self._paths[key])
            Path(path).write_bytes("".join(state[key]).encode("latin-1"))
            self._at_start[key] = None
            for handle in self._handles.get(path, ()):
                with suppress(ValueError):  # It is closed.
                    handle.seek(0, os.SEEK_END)

    def _stamp(self, path: str) -> tuple[int, int] | None:
        for handle in self._handles.get(path, ()):
            with suppress(ValueError):
                handle.flush()
        with suppress(FileNotFoundError):
            status = Path(path).stat()
            return status.st_size, status.st_mtime_ns
        return None


def _starts_afresh(text: str, began: float) -> bool:
    """Whether it names weights that the set-up has written, or that lie in a temporary folder."""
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
