"""A study's list of the files that its trials have written outside their own folders."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...storage.trial_folders import study_folder_name

FILE = "written-files.jsonl"
FORMAT_VERSION = 1


class WrittenFiles:
    """Every worker appends whole lines to it, so it needs no lock."""

    def __init__(self, study_folder: Path) -> None:
        self._file = study_folder / FILE
        self._offset = 0

    def add(self, path: Path, **facts: Any) -> None:
        line = json.dumps({"version": FORMAT_VERSION, "path": str(path), **facts})
        with suppress(OSError):  # On a full disk, the trial's own write says so.
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab", buffering=0) as file:
                file.write(f"{line}\n".encode())

    def news(self) -> list[dict[str, Any]]:
        """The entries that were added since the last call."""
        entries = []
        with suppress(OSError), self._file.open("rb") as file:
            file.seek(self._offset)
            whole = file.read().rpartition(b"\n")[0]
            self._offset += len(whole)
            for line in whole.splitlines():
                with suppress(ValueError):
                    entries.append(json.loads(line))
        return entries


def written_paths(study_folders: Iterable[Path]) -> set[Path]:
    """Those files, and every folder that holds one."""
    names = {entry["path"] for folder in study_folders for entry in WrittenFiles(folder).news()}
    files = set(map(Path, names))
    folders = {file.parent for file in files}
    return files | folders | {outer for folder in folders for outer in folder.parents}


def possible_study_folders(root: Path, study: str | None) -> list[Path]:
    """Until the script has said which study is its own, any of these may be."""
    folders = [file.parent for file in root.glob(f"*/{FILE}")]
    return [f for f in folders if study is None or f.name == study_folder_name(study, f.name[-8:])]


def shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
