"""A folder of its own for what a framework writes in each trial: its logs and its checkpoints."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from ..paths import RunPaths

# Settings made outside the objective come back with the last trial's folder in them.
_chosen_for: dict[str, str | None] = {}


class OutputFolders:
    def __init__(self, paths: RunPaths, framework: str, *, is_trial: bool) -> None:
        self._records, self._framework, self._is_trial = paths.records, framework, is_trial
        self._name = paths.relative(paths.records)
        if self._name.startswith("."):  # It lies outside of the root.
            digest = hashlib.sha256(os.fsencode(paths.records)).hexdigest()
            self._name = f"{paths.records.name}-{digest[:8]}"

    def own(self, chosen: str | os.PathLike[str] | None, part: str = "") -> str:
        """The folder to use in place of ``chosen``. It is the same in every attempt.

        A folder that the user chose gets a subfolder for the trial. ``None`` stands for the
        framework's default, which becomes ``part`` of a folder beside the trial's records.
        """
        chosen = None if chosen is None else _chosen_for.get(os.fspath(chosen), os.fspath(chosen))
        if chosen is None:
            folder = str(self._records / self._framework / part)
        elif not self._is_trial or Path(chosen).resolve().is_relative_to(self._records.resolve()):
            return chosen
        else:
            folder = f"{chosen.rstrip('/')}/{self._name}"  # It may be a URL.
        _chosen_for[folder] = chosen
        return folder
