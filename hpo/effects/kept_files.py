"""Keeping the files that trials wrote from a set-up that runs again."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ...storage.files import link_or_copy
from .files import Access, flush_all, hooked, open_writers, written_files
from .undo import JOURNAL

# The files are also held in memory, up to this size in all.
SMALL_BYTES = 16 << 20


class KeptFiles:
    """Other runners may be writing to them, so Python's ``open`` is sent to a scratch file.

    Against all else, such as ``rm -r``, each file has a hard link aside until the set-up has ended.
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
        self._hooks.enter_context(hooked(self._before_write, self._open))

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

    def _before_write(self, name: str, how: Access) -> None:
        if how in ("read", "remove"):
            return
        aside = self._aside.get(path := Path(os.path.realpath(name)))
        if aside and path.exists() and path.samefile(aside):
            aside.unlink()
            shutil.copyfile(path, aside)

    def _open(
        self, stock: Callable[..., Any], file: Any, mode: str = "r", *a: Any, **k: Any
    ) -> Any:
        path = Path(os.path.realpath(file)) if isinstance(file, str | os.PathLike) else None
        if path and path in self._aside and set(mode) & set("wa"):
            self._scratch.setdefault(path, (self._aside[path].with_suffix(".scratch"), mode))
        return stock(self._scratch[path][0] if path in self._scratch else file, mode, *a, **k)
