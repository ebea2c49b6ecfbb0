"""Keeping the files that trials wrote for a resumed run.

The script may remove them twice: in its clean-up when it is cut short, and in its set-up when it
runs again. And another study's trials may overwrite them.
"""

from __future__ import annotations

import atexit
import filecmp
import glob
import io
import json
import math
import operator
import os
import re
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...observers.formatting import escape_controls
from ...storage.files import (
    atomic_write,
    draft_of,
    file_stamp,
    link_or_copy,
    project_of,
    relocated,
    remove,
)
from ...trials.context import on_audit
from .files import Access, flush_all, hooked, is_result, open_writers, written_files
from .undo import JOURNAL, Journal

# The files are also held in memory, up to this size in all.
SMALL_BYTES = 16 << 20
MAX_WEIGHTS_BYTES = 1 << 30
MAX_OUTPUT_BYTES = 4 << 30
MODEL = re.compile(
    r"\.(pth?|ckpt|bin|safetensors|h5|keras)$|(?i:model|best|clf)[^.]*\.(pkl|joblib)$"
)
_REMOVED = "removed"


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
        if how in ("read", "list", "remove"):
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


class KeptOutputs:
    """For ``replay`` and ``confirm``, which repeat a script's set-up and not its end.

    That set-up may empty a report or a folder of results, which nothing would then write again.
    The copies lie in a folder ``kept-*`` within ``root``, under their whole paths.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._room = root.resolve(), MAX_OUTPUT_BYTES
        self._folder = self._root / f"kept-{secrets.token_hex(4)}"
        self._began = time.time() - 0.01  # The clock that stamps files is coarser.
        self._copies: dict[Path, Path] = {}
        self._sizes: dict[Path, int] = {}  # Of the files that it has added to.
        self._left: dict[Path, object] | None = None  # How the set-up has left each file.
        self._hooks = ExitStack()
        self._hooks.enter_context(hooked(self._before, operator.call))
        on_audit(("os.rename", "os.system", "subprocess.Popen"), self._before_removal)
        atexit.register(self._put_back)

    def end_set_up(self) -> None:
        """Only its logs go back now. The trials are to find the other files as it leaves them."""
        self._hooks.close()
        flush_all(writers := open_writers())
        named = (each for each in writers if type(each) is io.FileIO and type(each.name) is not int)
        held = {Path(os.path.realpath(each.name)): each for each in named}
        for path, copy in list(self._copies.items()):
            if path in held and not held[path].readable():
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), held[path].fileno(), inheritable=False)
                shutil.copy2(copy, path)
            if _is_copy(path, copy):
                self._copies.pop(path).unlink()
        for path in self._sizes.keys() - held.keys() - self._copies.keys():
            with suppress(OSError):
                os.truncate(path, self._sizes[path])
        self._left = {path: file_stamp(path) for path in self._copies if path not in held}
        atexit.unregister(self._put_back)
        atexit.register(self._put_back)  # Before the script's own, for which time may run out.

    def _put_back(self) -> None:
        if self._left is None:
            self.end_set_up()
        for path, copy in list(self._copies.items()):
            if (self._left or {}).get(path, file_stamp(path)) == file_stamp(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with draft_of(path) as draft:
                    shutil.move(self._copies.pop(path), draft)
            elif _is_copy(path, copy):
                del self._copies[path]
            else:
                said = f"{path} was written meanwhile. What it held before is in {copy}."
                print(escape_controls(said), file=sys.stderr)
        if not self._copies:
            remove(self._folder)

    def _before(self, name: str, how: Access) -> None:
        path = Path(os.path.realpath(name)) if how not in ("read", "list") else None
        if not path or path in self._copies or path.is_relative_to(self._root):
            return
        with suppress(OSError):
            is_old = path.is_file() and path.stat().st_mtime < self._began and is_result(str(path))
            if is_old and how == "append":
                self._sizes.setdefault(path, path.stat().st_size)
            elif is_old and (size := max(path.stat().st_size, 1 << 16)) <= self._room:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                copy = Path(self._folder, *path.parts[1:])
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy)
                self._copies[path], self._room = copy, self._room - size

    def _before_removal(self, event: str, arguments: tuple[Any, ...]) -> None:
        """By renaming, or by a command such as ``rm -r output``."""
        if self._left is not None:
            return
        text = " ".join(map(str, arguments[1])) if "Popen" in event else os.fsdecode(arguments[0])
        lines = re.findall(r"\b(?:rm|mv)\s([^;&|]*)", re.split(r"\bcd\s", text)[0])
        words = (word.strip("'\"") for line in lines for word in line.split())
        named = [text] if event == "os.rename" else [p for w in words for p in glob.glob(w)]  # noqa: PTH207
        for found in named:
            for file in (found, *map(str, Path(found).rglob("*"))):
                self._before(file, "remove")


class LastWeights:
    """A copy of each model that a study's trials have saved outside its folder, as they left it.

    The script may move that file, or another study write over it. A resumed call gets it back,
    but never in place of a file of which there is no such copy.
    """

    def __init__(self, study_folder: Path) -> None:
        self._study_folder, self._folder = study_folder, study_folder / "last-weights"
        self._note = self._folder / "files.json"

    def keep(self, *, of_each_trial: bool, since: float = math.inf) -> None:
        """Without ``of_each_trial``, files that have their trial's number are left out.

        ``since`` is when the trials began. One may have written again what it had written before.
        """
        copies = self._copies()
        changed = (path for path in copies if path.exists() and not _is_copy(path, copies[path]))
        if copies and not any(path.stat().st_mtime > since for path in changed):
            return
        with suppress(OSError):
            remove(self._folder)
            found: dict[Path, None] = {}
            for path, entry in Journal(self._study_folder).news():
                is_own = re.search(rf"(?<!\d)0*{entry.get('trial')}(?!\d)", os.path.relpath(path))
                is_whole = entry.keys() & {"trial", "is_unseen"} and MODEL.search(path.name)
                if is_whole and (of_each_trial or not is_own) and path.is_file():
                    found[path] = None
            if not found or sum(path.stat().st_size for path in found) > MAX_WEIGHTS_BYTES:
                return
            self._folder.mkdir()
            for index, path in enumerate(found):
                shutil.copy2(path, self._folder / str(index))
            note = {"version": 1, "after": self._writes(), "project": project_of(self._folder)}
            with atomic_write(self._note, sync=False) as file:
                json.dump(note | {"files": [*map(str, found)]}, file)

    def put_back(self) -> None:
        for path, copy in self._copies().items():
            everyones = self._study_folder.parent.glob(f"*/{self._folder.name}/[0-9]*")
            others = (each for each in everyones if each.parent != self._folder)
            with suppress(OSError):
                if not os.path.lexists(path) or any(_is_copy(path, each) for each in others):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with draft_of(path) as draft:
                        shutil.copy2(copy, draft)

    def _copies(self) -> dict[Path, Path]:
        """None count if the study has written since."""
        with suppress(OSError, ValueError):
            if (stored := json.loads(self._note.read_bytes()))["after"] == self._writes():
                then, now = stored.get("project"), project_of(self._folder)
                paths = (Path(relocated(name, then, now)) for name in stored["files"])
                return {path: self._folder / str(n) for n, path in enumerate(paths)}
        return {}

    def _writes(self) -> int:
        return (self._study_folder / JOURNAL).stat().st_size


def _is_copy(path: Path, copy: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(path, copy)
    return False


class RemovedFiles:
    """A copy of the trials' files in a folder that a script removes as it fails or is stopped.

    A ``TemporaryDirectory`` is such a folder. The copies lie in the study's folder, under their
    whole paths.
    """

    def __init__(self) -> None:
        self._study_folders: set[Path] = set()
        self._is_in_call = self._is_cut_short = self._has_raised = False

    @contextmanager
    def after_call(self, study_folder: Path) -> Iterator[None]:
        """Around a call of ``optimize``. What trials remove themselves is not kept."""
        on_audit(("shutil.rmtree",), self._before_removal)
        self._study_folders.add(study_folder)
        if self._has_raised:  # The script has caught that, and goes on without what it removed.
            remove(study_folder / _REMOVED)
        self._is_in_call = self._is_cut_short = True
        try:
            yield
            self._is_cut_short = self._has_raised = False
        except Exception:
            self._has_raised = not _is_interactive()
            raise
        finally:
            self._is_in_call = False

    def put_back(self, study_folder: Path, renamed: Iterable[tuple[Path, Path]] = ()) -> None:
        """``renamed`` has the paths that the set-up names differently this time, old and new.

        An old folder becomes a link to the new one, since trials may have noted their files' paths.
        """
        if not (store := study_folder / _REMOVED).is_dir():
            return
        for old, new in renamed:
            while old.name == new.name != "":
                old, new = old.parent, new.parent
            if new.is_dir() and Path(store, *old.resolve().parts[1:]).is_dir():
                with suppress(OSError):
                    (link := old.resolve()).symlink_to(new.resolve())
                    atexit.register(self._unlink_at_last, link)
        for copy in list(filter(Path.is_file, store.rglob("*"))):
            if not (path := Path("/", copy.relative_to(store)).resolve()).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(copy, path)
                Journal(study_folder).add(path, is_unseen=True)
        remove(store)

    def _is_failing(self) -> bool:
        error = sys.exception() or (not _is_interactive() and getattr(sys, "last_value", None))
        return self._is_cut_short or bool(error.code if isinstance(error, SystemExit) else error)

    def _before_removal(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_in_call or not self._is_failing():
            return
        folder = Path(os.fsdecode(arguments[0])).resolve()
        for study_folder in self._study_folders:
            for path in (f for f in written_files(study_folder) if f.is_relative_to(folder)):
                with suppress(OSError):
                    copy = Path(study_folder, _REMOVED, *path.parts[1:])
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    with draft_of(copy) as draft:
                        link_or_copy(path, draft)

    def _unlink_at_last(self, link: Path) -> None:
        if not self._is_failing():
            link.unlink(missing_ok=True)


def _is_interactive() -> bool:
    """A shell or a notebook goes on after an error."""
    return hasattr(sys, "ps1")


removed_files = RemovedFiles()
