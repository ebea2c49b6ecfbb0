"""Where one ``observe`` call keeps its records and its checkpoints."""

from __future__ import annotations

import logging
import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..storage import trial_folders
from ..storage.trial_folders import retried
from .context import Interrupted, TrialInfo

STANDALONE_ROOT = "runs"

_logger = logging.getLogger("trialyard")


@dataclass(frozen=True, kw_only=True)
class RunPaths:
    root: Path
    trial: Path
    """The trial's folder, which for its first call is ``records`` too."""
    records: Path
    checkpoints: Path
    in_runner: bool = False
    user_dir: bool = False
    """By the user, with ``dir=``: it is how a standalone run resumes."""

    def relative(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()

    def check_held(self) -> None:
        if retried(self.checkpoints.is_dir):
            return
        if self.in_runner:
            raise Interrupted("A later attempt has taken this trial over.")
        raise RuntimeError(
            f"{self.checkpoints} is gone: it was deleted, or another run was given the same dir=."
        )


def paths_in_runner(info: TrialInfo, call: int, dir: str | Path | None) -> RunPaths:
    if dir is not None:
        _logger.warning("Ignoring dir=%s: `trialyard run` gives each trial its own folder.", dir)
    inner = "" if call == 1 else f"call-{call}"
    paths = RunPaths(
        root=info.root,
        trial=info.folder,
        records=info.folder / inner,
        checkpoints=info.attempt_folder / inner,
        in_runner=True,
    )
    if inner and info.attempt_folder.is_dir():
        try:
            paths.checkpoints.mkdir(exist_ok=True)
            paths.records.mkdir(exist_ok=True)
        except FileNotFoundError:
            paths.check_held()
            raise
    paths.check_held()
    return paths


def standalone_paths(dir: str | Path | None, trial: Any, earlier: list[Path]) -> RunPaths:
    """``earlier`` has the folders of the trial's calls so far."""
    study = getattr(getattr(trial, "study", None), "study_name", None)
    number = getattr(trial, "number", None)
    root = Path(STANDALONE_ROOT).absolute()
    call = f"call-{len(earlier) + 1}"
    if dir is not None:
        records = Path(dir).expanduser().absolute()
        if records in earlier:
            records /= call
    elif earlier:
        records = earlier[0] / call
    else:
        stem = "run" if number is None else f"trial-{number:04d}"
        name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        records = root / (
            "local" if study is None else trial_folders.study_folder_name(study, "local")
        )
        records /= name
    checkpoints = trial_folders.begin_attempt(records)
    if dir is None and earlier:
        # Within the first call's dir=, and yet not chosen: it must not resume another trial's.
        for path in list(checkpoints.iterdir()):
            trial_folders.remove(path)
    return RunPaths(
        root=root, trial=records, records=records, checkpoints=checkpoints, user_dir=dir is not None
    )
