"""Keeping a set-up that runs again from emptying or removing what trials have written.

An audit hook can only forbid a call, so these few are replaced while the set-up runs. What it
writes to a guarded file goes to a temporary one, from which it can read it back.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from .file_events import real_path


class SetUpGuard:
    def __init__(self, is_guarded: Callable[[Path], bool], tables: frozenset[Path]) -> None:
        """``tables`` have their header already: what the set-up appends to them is dropped."""
        self.rewritten: dict[Path, IO[bytes]] = {}
        """The temporary file that stands in for each."""
        self.extended: dict[Path, IO[bytes]] = {}
        self.removed: set[Path] = set()
        """What the set-up believes that it has removed."""
        self._is_guarded, self._tables = is_guarded, tables
        self._made_again: set[Path] = set()
        self._os_open = os.open
        self._patches: list[_Patch] = []

    def start(self) -> None:
        for owner, names, replacement in (
            (builtins, ["open"], self._open),
            (io, ["open"], self._open),
            (os, ["open"], self._open_descriptor),
            (os, ["remove", "unlink", "truncate", "rmdir"], self._remove),
            (shutil, ["rmtree"], self._remove),
            (os, ["rename", "replace"], self._rename),
            (os, ["mkdir"], self._make_folder),
        ):
            self._patches += [_Patch(owner, name, replacement) for name in names]

    def stop(self) -> None:
        while self._patches:
            self._patches.pop().undo()

    def _open(self, stock: Any, /, file: Any, mode: str = "r", *args: Any, **more: Any) -> Any:
        if not isinstance(file, int) and len(args) < 6 and more.get("opener") is None:
            more["opener"] = lambda name, flags: self._open_descriptor(
                self._os_open, name, flags, 0o666
            )
        return stock(file, mode, *args, **more)

    def _open_descriptor(
        self, stock: Any, /, path: Any, flags: int, *args: Any, **more: Any
    ) -> Any:
        may_matter = self.rewritten or flags & (os.O_TRUNC | os.O_EXCL | os.O_APPEND)
        if may_matter and more.get("dir_fd") is None and (file := self._stand_in(path, flags)):
            return stock(f"/dev/fd/{file.fileno()}", flags & ~(os.O_EXCL | os.O_NOFOLLOW))
        return stock(path, flags, *args, **more)

    def _stand_in(self, name: Any, flags: int) -> IO[bytes] | None:
        path = real_path(name)
        if path in self.rewritten:
            return self.rewritten[path]
        is_new = flags & os.O_TRUNC or (flags & os.O_CREAT and self._seems_removed(path))
        if is_new and path.is_file() and self._is_guarded(path):
            return self.rewritten.setdefault(path, self._temporary_file())
        if is_new and self._seems_removed(path) and path not in self._made_again:
            self._made_again.add(path)  # It has stayed only because its folder was spared.
            path.unlink(missing_ok=True)
        if flags & os.O_APPEND and not flags & os.O_RDWR and path in self._tables and path.exists():
            return self.extended.setdefault(path, self._temporary_file())
        return None

    def _temporary_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(buffering=0)

    def _seems_removed(self, path: Path) -> bool:
        return not self.removed.isdisjoint((path, *path.parents))

    def _spares(self, name: Any) -> bool:
        if isinstance(name, int) or Path(os.fsdecode(name)).is_symlink():
            return False
        path = real_path(name)
        if spared := path.exists() and self._is_guarded(path):
            self.removed.add(path)
        return spared

    def _remove(self, stock: Any, /, path: Any, *args: Any, **more: Any) -> None:
        if more.get("dir_fd") is not None or not self._spares(path):
            stock(path, *args, **more)

    def _rename(self, stock: Any, /, src: Any, dst: Any, **more: Any) -> None:
        if any(value is not None for value in more.values()):
            stock(src, dst, **more)
        elif self._spares(src):
            return  # As when old results are moved aside.
        elif real_path(src).is_file() and (file := self._stand_in(dst, os.O_TRUNC)):
            file.seek(0)
            file.truncate()
            with real_path(src).open("rb") as source:
                shutil.copyfileobj(source, file)
            real_path(src).unlink()
        elif real_path(src).is_dir() and real_path(dst) in self.removed:
            shutil.rmtree(src)  # The folder that was spared holds the same, or more.
        else:
            stock(src, dst)

    def _make_folder(self, stock: Any, /, path: Any, *args: Any, **more: Any) -> None:
        try:
            stock(path, *args, **more)
        except FileExistsError:
            if not self._seems_removed(real_path(path)):
                raise


class _Patch:
    """Like the built-in that it replaces, and unlike a function, it never becomes a method.

    A module that is imported meanwhile may keep it, so it goes on working after ``undo``.
    """

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._stock = owner, name, getattr(owner, name)
        functools.update_wrapper(self, self._stock)
        self._call: Callable[..., Any] = functools.partial(replacement, self._stock)
        setattr(owner, name, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._stock,)

    def undo(self) -> None:
        self._call = self._stock
        if getattr(self._owner, self._name) is self:
            setattr(self._owner, self._name, self._stock)
