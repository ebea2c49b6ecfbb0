"""Journals of what trials write, by which it is undone, or put in order after several workers."""

from __future__ import annotations

import json
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...storage.files import link_or_copy, project_of, relocated, remove
from ...trials.checkpoint.logs import SEPARATOR, first_line, is_header, read_bytes

JOURNAL = "written-files.jsonl"
VERSION = 1
UNDO = "undo"


class Journal:
    """A file to which any process appends whole lines of JSON, so that it needs no lock."""

    def __init__(self, folder: Path, name: str = JOURNAL) -> None:
        self.file, self._offset = folder / name, 0

    def add(self, path: Path, **facts: Any) -> None:
        with suppress(OSError):  # On a full disk, the trial's own write says so.
            if not self.file.parent.is_dir():
                self.file.parent.mkdir(parents=True, exist_ok=True)
            entry = {"version": VERSION, "path": str(path), **facts}
            entry["project"] = project_of(self.file.parent)
            with self.file.open("ab", buffering=0) as file:
                file.write(f"{json.dumps(entry)}\n".encode())

    def news(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """The entries that were added since the last call."""
        with suppress(OSError), self.file.open("rb") as file:
            file.seek(self._offset)
            whole = file.read().rpartition(b"\n")[0]
            self._offset += len(whole)
            now = project_of(self.file.parent) if whole else ()
            for line in whole.splitlines():
                with suppress(ValueError):
                    entry = json.loads(line)
                    yield Path(relocated(entry["path"], entry.get("project"), now)), entry

    def paths(self) -> set[Path]:
        """Those of the new entries."""
        return {path for path, _ in self.news()}


class Append(NamedTuple):
    """Bytes that a trial has added to a file, to which other workers may add as well."""

    start: int
    end: int
    checksum: int = 0
    trial: int = 0


def appends_journal(study_folder: Path, worker: int) -> Journal:
    return Journal(study_folder, f"appends-{worker}.jsonl")


def keep_original(path: Path, folder: Path, *, by_link: bool = False) -> None:
    """Note how ``undo`` puts the file back as it is now."""
    with suppress(OSError):
        if path.is_file():
            folder.mkdir(parents=True, exist_ok=True)
            copy = str(time.time_ns())
            (link_or_copy if by_link else shutil.copyfile)(path, folder / copy)
            Journal(folder).add(path, at=time.time(), copy=copy)
        elif not path.exists():
            Journal(folder).add(path, at=time.time(), copy=None)


def undo(trial_folders: Iterable[Path], only: set[Path] | None = None) -> None:
    """Take back the writes of these trials, latest first, and the folders that they have made."""
    folders = [folder / UNDO for folder in trial_folders]
    entries = [(each, *entry) for each in folders for entry in Journal(each).news()]
    appends: dict[Path, list[Append]] = defaultdict(list)
    made = []
    for folder, path, entry in sorted(entries, key=lambda each: -each[2]["at"]):
        if only is not None and path not in only:
            continue
        if "part" in entry:
            appends[path].append(Append(*entry["part"]))
        elif entry.get("is_folder"):
            made.append(path)
        else:
            appends.pop(path, None)
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / entry["copy"], path) if entry["copy"] else path.unlink()
    for path, parts in appends.items():
        with suppress(OSError), path.open("r+b") as file:
            file.seek(first := min(parts).start)
            rest = bytearray(file.read())
            for part, _ in reversed(list(_intact(path, parts))):
                del rest[part.start - first : part.end - first]
            file.seek(first)
            file.write(rest)
            if not file.truncate() and Append(0, 0) in parts:  # These trials have made it.
                path.unlink()
    for path in made:
        with suppress(OSError):  # Another trial has files in it.
            path.rmdir()
    for folder in folders:
        remove(folder)


def order_appends(study_folder: Path, workers: Iterable[int]) -> None:
    """Mend the logs that these workers have shared. Only their own bytes change places."""
    appends: dict[Path, list[Append]] = defaultdict(list)
    for journal in (appends_journal(study_folder, worker) for worker in workers):
        for path, entry in journal.news():
            appends[path] += [Append(*part) for part in entry["parts"]]
        with suppress(OSError):
            journal.file.unlink()
    for path, parts in appends.items():
        runs: list[list[tuple[Append, bytes]]] = []
        for part, data in _intact(path, parts) if len({p.trial for p in parts}) > 1 else ():
            if not runs or runs[-1][-1][0].end != part.start:
                runs.append([])
            runs[-1].append((part, data))
        for run in runs:
            ordered = _in_order([(part.trial, data) for part, data in run])
            if ordered != b"".join(data for _, data in run):
                with suppress(OSError), path.open("r+b") as file:
                    file.seek(run[0][0].start)
                    file.write(ordered)


def _in_order(pieces: list[tuple[int, bytes]]) -> bytes:
    """Trial by trial, if one has written into another's line. A late header goes to the top."""
    if not all(data.endswith(b"\n") for _, data in pieces):
        pieces = sorted(pieces, key=lambda piece: piece[0])
    texts, top = [data for _, data in pieces], first_line(pieces[0][1])
    firsts = {trial: at for at, (trial, _) in reversed(list(enumerate(pieces)))}
    is_text = not any(b"\0" in text for text in texts) and texts[-1].endswith(b"\n")
    for at in sorted(firsts.values()) if is_text else ():
        line = first_line(texts[at])
        if is_header(line) and len(SEPARATOR.findall(line)) == len(SEPARATOR.findall(top)):
            texts[at] = texts[at].removeprefix(line)
            return line + b"".join(texts)
    return b"".join(texts)


def _intact(path: Path, parts: list[Append]) -> Iterator[tuple[Append, bytes]]:
    """In the file's order, those that are still where they were written."""
    end = 0
    for part in sorted(parts):
        data = read_bytes(path, part.start, part.end)
        if data and part.start >= end and zlib.crc32(data) == part.checksum:
            end = part.end
            yield part, data
