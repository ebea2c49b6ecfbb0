"""Where a trial keeps its own files, and one ``observe`` call its records and checkpoints."""

from __future__ import annotations

import logging
import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..storage import attrs, trial_folders
from ..storage.files import remove, retried
from .context import Interrupted, TrialInfo, context_of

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
        return _relative(path, self.root)

    def check_held(self) -> None:
        if retried(self.checkpoints.is_dir):
            return
        if self.in_runner:
            raise Interrupted("A later attempt has taken this trial over.")
        raise RuntimeError(
            f"{self.checkpoints} is gone: it was deleted, or another run was given the same dir=."
        )


@lru_cache(maxsize=8)  # Each epoch asks for the same one.
def _relative(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


def trial_dir(trial: Any) -> Path:
    """The folder for the trial's own files, such as a fitted model. Any objective can use it.

    ::

        joblib.dump(model, trialyard.trial_dir(trial) / "model.joblib")

    It exists, and is the same in each attempt of the trial. ``confirm`` and ``replay`` give each
    of their runs a new one, so they never overwrite the study's files. Outside trialyard's runner
    it lies under ``runs``. Given a trial that has ended, such as ``study.best_trial``, it is the
    folder that this trial had; ``load_best().dir`` finds that from another program too.
    """
    context, noted = context_of(trial), getattr(trial, "user_attrs", {})
    has_ended = hasattr(trial, "state")  # Only a FrozenTrial has one.
    root = context.info.root if context.info else Path(STANDALONE_ROOT).absolute()
    if context.info and not has_ended:
        folder = context.info.folder
    elif (own := noted.get(attrs.OWN_DIR)) and (found := _found_again(Path(own))):
        folder = found
    else:
        folder = root / (noted.get(attrs.DIR) or _new_folder(trial))
    folder.mkdir(parents=True, exist_ok=True)
    context.set_attrs(trial, {attrs.OWN_DIR: str(folder)})
    return folder


def _found_again(folder: Path) -> Path | None:
    """A project that was renamed or copied has the trial's folder below the working folder."""
    nearby = (Path(*folder.parts[at:]).absolute() for at in range(1, len(folder.parts) - 2))
    return next(filter(Path.is_dir, (*nearby, folder)), None)


def _new_folder(trial: Any) -> Path:
    """Within ``runs``, for a trial or a run that no runner has given one."""
    study = getattr(getattr(trial, "study", None), "study_name", None)
    number = getattr(trial, "number", None)
    stem = "run" if number is None else f"trial-{number:04d}"
    parent = "local" if study is None else trial_folders.study_folder_name(study, "local")
    return Path(parent, f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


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
    if inner:
        with suppress(FileNotFoundError):  # The attempt's folder is gone, as the next line finds.
            paths.checkpoints.mkdir(exist_ok=True)
            paths.records.mkdir(exist_ok=True)
    paths.check_held()
    return paths


def standalone_paths(dir: str | Path | None, trial: Any, earlier: list[Path]) -> RunPaths:
    """``earlier`` has the folders of the trial's calls so far."""
    root = Path(STANDALONE_ROOT).absolute()
    call = f"call-{len(earlier) + 1}"
    if dir is not None:
        records = Path(dir).expanduser().absolute()
        if records in earlier:
            records /= call
    elif earlier:
        records = earlier[0] / call
    else:
        records = root / _new_folder(trial)
    checkpoints = trial_folders.begin_attempt(records)
    if dir is None and earlier:
        # Within the first call's dir=, and yet not chosen: it must not resume another trial's.
        for path in list(checkpoints.iterdir()):
            remove(path)
    return RunPaths(
        root=root, trial=records, records=records, checkpoints=checkpoints, user_dir=dir is not None
    )
