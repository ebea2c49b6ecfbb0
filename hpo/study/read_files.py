"""The data files that a study's trials read by name. A change in one counts as changed code."""

import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

from ...storage.files import atomic_write

FILE = "read-files.json"
VERSION = 1
_COMPARED_BYTES = 16 << 20
_BEGAN = psutil.Process().create_time()


def note(study_folder: Path, read: Iterable[Path]) -> None:
    """Not those that the set-up has written, since it writes them again in each run."""
    with suppress(OSError):
        older = [path for path in read if path.is_file() and path.stat().st_mtime < _BEGAN]
        marks = {str(path): _mark(path, path.stat().st_mtime_ns) for path in older}
        if marks and not marks.items() <= (known := _stored(study_folder)).items():
            with atomic_write(study_folder / FILE, sync=False) as file:
                json.dump({"version": VERSION, "files": known | marks}, file)


def changed(study_folder: Path) -> list[str]:
    """One that is missing may lie elsewhere on this host."""
    found = []
    for name, mark in _stored(study_folder).items():
        with suppress(OSError):
            if _mark(Path(name), Path(name).stat().st_mtime_ns) != mark:
                found.append(os.path.relpath(name))
    return found


def forget(study_folder: Path) -> None:
    (study_folder / FILE).unlink(missing_ok=True)


def _stored(study_folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads((study_folder / FILE).read_bytes())["files"])
    return {}


@lru_cache(maxsize=100)
def _mark(path: Path, written_at: int) -> str:
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{zlib.crc32(file.read(_COMPARED_BYTES))}"
