"""The data files that a study's trials read by name. A change in one counts as changed code."""

import json
import os
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ...storage.files import atomic_write

FILE = "read-files.json"
VERSION = 1
_COMPARED_BYTES = 16 << 20


def note(study_folder: Path, read: set[Path], written: set[Path], began: float) -> None:
    """Not those that trials write, nor those that the set-up has written since it ``began``."""
    with suppress(OSError):
        older = [p for p in read - written if p.is_file() and p.stat().st_mtime < began]
        known = _stored(study_folder) if older or written else {}
        marks = {name: mark for name, mark in known.items() if Path(name) not in written}
        marks |= {str(path): _mark(path, path.stat().st_mtime_ns) for path in older}
        if marks != known:
            with atomic_write(study_folder / FILE, sync=False) as file:
                json.dump({"version": VERSION, "files": marks}, file)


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
        stored = json.loads((study_folder / FILE).read_bytes())
        return dict(stored["files"]) if stored["version"] == VERSION else {}
    return {}


@lru_cache(maxsize=100)
def _mark(path: Path, written_at: int) -> str:
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{zlib.crc32(file.read(_COMPARED_BYTES))}"
