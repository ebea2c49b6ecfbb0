"""Hearing which files and folders this process is about to write, through an audit hook."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any


class FileEvent(Enum):
    OVERWRITE = auto()
    EXTEND = auto()  # Any write that keeps what the file holds.
    READ = auto()  # Only for a listener that asks for it, and only until a lock is taken.
    MAKE_FOLDER = auto()
    CONNECT = auto()  # To a SQLite file, which C code may then write.


Listener = Callable[[FileEvent, Path], None]

_LOCKS = frozenset({"fcntl.flock", "fcntl.lockf"})
_EVENTS = _LOCKS.union(
    {"open", "os.mkdir", "os.rename", "sqlite3.connect", "tempfile.mkdtemp", "tempfile.mkstemp"}
)
_LIBRARY_FOLDERS = frozenset({"__pycache__", "site-packages", "dist-packages"})
_listener: Listener | None = None
_hears_reads = False
_temporary: set[Path] = set()
_temporary_folders: set[str] = set()
_within = threading.local()


def listen(listener: Listener | None, *, to_reads: bool = False) -> None:
    """It replaces the listener before it. Files that libraries keep for themselves are left out."""
    global _listener, _hears_reads
    _listener, _hears_reads = listener, to_reads
    _add_hook()
    if listener and hasattr(torch := sys.modules.get("torch"), "save"):
        _report_saves(torch)


def is_temporary_folder(name: str) -> bool:
    """Whether ``tempfile`` has made it in this process, under that very name."""
    return name in _temporary_folders


def real_path(path: Any) -> Path:
    return Path(os.fsdecode(path)).resolve()


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _listener and not getattr(_within, "hook", False):
        _within.hook = True
        try:
            with suppress(Exception):  # It would come out of the script's own call.
                _report(event, arguments, _listener)
        finally:
            _within.hook = False


def _report(event: str, arguments: tuple[Any, ...], listener: Listener) -> None:
    global _hears_reads
    if event in _LOCKS:
        _hears_reads = False
        return
    if event == "open":
        writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if isinstance(arguments[0], int) or not (writes or _hears_reads):
            return
        kind = FileEvent.OVERWRITE if arguments[2] & os.O_TRUNC else FileEvent.EXTEND
        kind = kind if writes else FileEvent.READ
    elif event == "sqlite3.connect":
        caller = sys._getframe(2).f_globals["__name__"]  # noqa: SLF001
        if caller.startswith("sqlalchemy") or arguments[0] in ("", ":memory:"):
            return  # The former may be the study's own.
        kind = FileEvent.CONNECT
    elif event.startswith("tempfile."):
        _temporary.add(real_path(arguments[0]))
        if event == "tempfile.mkdtemp":
            folder = Path(os.fsdecode(arguments[0]))
            _temporary_folders.update([os.fsdecode(arguments[0]), str(folder.absolute())])
        return
    else:
        kind = FileEvent.MAKE_FOLDER if event == "os.mkdir" else FileEvent.OVERWRITE
    name = os.fsdecode(arguments[event == "os.rename"])
    if not name.startswith(("/dev/", "/proc/")) and not _is_a_librarys(path := real_path(name)):
        listener(kind, path)


def _is_a_librarys(path: Path) -> bool:
    if path.suffix == ".lock" or _LIBRARY_FOLDERS.intersection(path.parts):
        return True
    if path in _temporary or (_temporary and _temporary.intersection(path.parents)):
        return True
    shared = os.path.commonpath([path, Path.cwd()])
    if path.is_relative_to(Path.cwd()) and Path.cwd() != Path.home():
        return False
    return any(part.startswith((".", "torchinductor_")) for part in path.relative_to(shared).parts)


@functools.cache
def _report_saves(torch: Any) -> None:
    """``torch.save`` opens its file in C++, where no audit hook hears of it."""
    stock = torch.save

    @functools.wraps(stock)
    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            _hook("open", (f, "wb", os.O_WRONLY | os.O_TRUNC))
        return stock(obj, f, *args, **kwargs)

    torch.save = torch.serialization.save = save
