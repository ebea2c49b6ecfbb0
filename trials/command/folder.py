"""``{dir}``, the folder for a program's own files: what an attempt finds there, and leaves."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...storage.files import trial_folders
from ..paths import RunPaths
from . import record, template

NAME = "files"

_logger = logging.getLogger("trialyard")


class ProgramFolder:
    def __init__(self, paths: RunPaths) -> None:
        self.path = paths.records / NAME
        self._paths = paths

    def take_over(self, failed_trial: Path) -> None:
        """Copies, not links: a program may write into its checkpoint, and spoil the original."""
        paths = self._paths
        call = paths.records.relative_to(paths.trial)
        source, marker = failed_trial / call / NAME, self.path.with_name(f"{NAME}.incomplete")
        if not source.is_dir() or (self.path.exists() and not marker.exists()):
            return
        marker.touch()
        trial_folders.remove(self.path)
        shutil.copytree(source, self.path, symlinks=True, copy_function=_copy_with_time)
        for reports in failed_trial.glob(f"attempt-*/{call / record.FILE_NAME}"):
            trial_folders.link_or_copy(reports, paths.checkpoints / record.FILE_NAME)
        marker.unlink()

    def checkpoints(self, resume: Sequence[str], values: Mapping[str, str]) -> list[Path]:
        """The paths that ``resume`` names here. If it names none, the folder stands for them."""
        found = []
        for word in resume:
            parts = list(template.pieces(word, values))
            here = template.Piece("dir", is_placeholder=True)
            if here in parts and values["dir"] == str(self.path):
                found.append(Path(template.join(parts[parts.index(here) :], values).rstrip("'\"")))
        return found or [self.path]

    def make_empty(self) -> None:
        trial_folders.remove(self.path)
        self.path.mkdir(exist_ok=True)

    def hand_over(self, weights: Path) -> Path | None:
        """Put the weights where ``--keep-best`` governs them, and leave a link in their place."""
        if not weights.is_file():
            _logger.warning(
                "The program has left no file %s, so the trial has no weights.", weights
            )
            return None
        if self._paths.in_runner and not weights.is_symlink():
            kept = self._kept(weights)
            link = weights.with_name(weights.name + trial_folders.DRAFT_SUFFIX)
            with suppress(OSError):  # Without links, the file just stays.
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(kept.resolve(), weights.parent.resolve()))
                try:
                    trial_folders.link_or_copy(weights, kept)
                    link.replace(weights)
                finally:
                    link.unlink(missing_ok=True)
        return weights

    def take_back(self, weights: Path) -> None:
        """The last attempt may have died between ``hand_over`` and the storing of its result."""
        if weights.is_symlink() and self._kept(weights).is_file():
            self._kept(weights).replace(weights)

    def _kept(self, weights: Path) -> Path:
        return self._paths.checkpoints / f"best{weights.suffix}"


def saved_at(path: Path) -> float | None:
    """When a checkpoint was written. ``None`` if there is none, as in an empty folder."""
    files = filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])
    return max((file.stat().st_mtime for file in files), default=None)


def _copy_with_time(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    with suppress(OSError):  # Some mounts refuse it.
        shutil.copystat(source, target)
