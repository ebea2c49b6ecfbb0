"""``{dir}``, the folder for a program's own files: what an attempt finds there, and leaves."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...storage import trial_folders
from ..paths import RunPaths
from . import record, template
from .options import CommandOptions, path_in_dir

NAME = "files"

_logger = logging.getLogger("trialyard")


class ProgramFolder:
    def __init__(self, paths: RunPaths, options: CommandOptions, values: Mapping[str, str]) -> None:
        self.path = paths.records / NAME
        self.values = {"dir": str(self.path), **values}
        """For the placeholders."""
        self.weights: Path | None = None
        if options.weights:
            name = "".join(template.fill([options.weights], self.values))
            self.weights = self.path / path_in_dir("weights", name)
        self._paths, self._resume = paths, options.resume
        self._checkpoints: list[Path] = []  # The paths that `resume` names here.
        here = template.Piece("dir", is_placeholder=True)
        for word in options.resume_words if "dir" not in values else ():
            if here in (parts := list(template.pieces(word, self.values))):
                named = template.join(parts[parts.index(here) :], self.values)
                self._checkpoints.append(Path(named.rstrip("'\"")))

    def prepare(self, failed_trial: Path | None) -> bool:
        """Returns whether the program can resume. If not, the folder is now empty."""
        if self._resume and failed_trial:
            self._take_over(failed_trial)
        # The last attempt may have died after handing them over, with its result not yet stored.
        if self.weights and self.weights.is_symlink() and self._kept(self.weights).is_file():
            self._kept(self.weights).replace(self.weights)
        if self.can_resume():
            return True
        self._paths.check_held()
        trial_folders.remove(self.path)
        self.path.mkdir(exist_ok=True)
        return False

    def can_resume(self) -> bool:
        if isinstance(self._resume, bool):
            return self._resume and self.path.is_dir()
        return all(_written_at(path) is not None for path in self._checkpoints or [self.path])

    def saved_at(self) -> float | None:
        """When the program's checkpoint was written. If none is named, it is the newest file."""
        return _written_at(self._checkpoints[0] if self._checkpoints else self.path)

    def hand_over_weights(self, *, are_expected: bool) -> Path | None:
        """Put the weights where ``--keep-best`` governs them, and leave a link in their place."""
        if (weights := self.weights) is None:
            return None
        if not weights.is_file():
            if are_expected:
                _logger.warning(
                    "The program left no file %s, so the trial has no weights.", weights
                )
            return None
        if self._paths.in_runner and not weights.is_symlink():
            kept = self._kept(weights)
            link = weights.with_name(weights.name + trial_folders.DRAFT_SUFFIX)
            with suppress(OSError):  # On a mount without links, the file just stays.
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(kept.resolve(), weights.parent.resolve()))
                try:
                    trial_folders.link_or_copy(weights, kept)
                    link.replace(weights)
                finally:
                    link.unlink(missing_ok=True)
        return weights

    def _take_over(self, failed_trial: Path) -> None:
        """Copies, not links: a program may write into its checkpoint, and spoil the original."""
        records = self._paths.records
        source = failed_trial / records.relative_to(self._paths.trial)
        marker = records / f"{NAME}.incomplete"
        if not (source / NAME).is_dir() or (self.path.exists() and not marker.exists()):
            return
        marker.touch()
        trial_folders.remove(self.path)
        shutil.copytree(source / NAME, self.path, symlinks=True, copy_function=_copy_with_time)
        with suppress(FileNotFoundError):
            shutil.copyfile(source / record.FILE_NAME, records / record.FILE_NAME)
        marker.unlink()

    def _kept(self, weights: Path) -> Path:
        return self._paths.checkpoints / f"best{weights.suffix}"


def _written_at(path: Path) -> float | None:
    """``None`` if it does not exist, or is a folder without files."""
    files = filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])
    return max((file.stat().st_mtime for file in files), default=None)


def _copy_with_time(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    with suppress(OSError):  # Some mounts refuse it.
        shutil.copystat(source, target)
