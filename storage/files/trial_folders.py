"""Where a study's files live, and which attempt at a trial may write there.

::

    DIR/train-3f9a1c2e/trial-0021/     output.log, epochs.csv, TensorBoard's events
        attempt-2/                     checkpoints; a second `observe` call uses call-2/ within
            best.pt  resume-7.pt

A frozen worker cannot know that it lost its lease. So its successor takes the checkpoints over
into a folder of its own and removes the old one, and whatever the old attempt saves from then on
fails for want of a folder.
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from .checkpoint_names import PREFIX

LOG = "output.log"
EPOCH_CSV = "epochs.csv"
BEST_WEIGHTS = "best.pt"
DRAFT_SUFFIX = ".draft"

_ATTEMPT = re.compile(r"attempt-(\d+)")


class Superseded(Exception):
    """A later attempt has taken this trial's folder over."""


def study_folder_name(study_name: str, uuid: str) -> str:
    """One harmless path component, whatever the name; the UUID keeps namesakes apart."""
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", study_name).strip("._-")[:60]
    return f"{stem or 'study'}-{uuid[:8]}"


def trial_folder(study_folder: Path, number: int) -> Path:
    return study_folder / f"trial-{number:04d}"


def begin_attempt(folder: Path, attempt: int | None = None) -> Path:
    """Make this attempt's folder, holding its predecessor's checkpoints, and return it.

    Without a number, the attempt follows the last one found.
    """
    folder.mkdir(parents=True, exist_ok=True)
    earlier = _attempts(folder)
    last = max(earlier, default=0)
    attempt = last + 1 if attempt is None else attempt
    if last >= attempt:
        raise Superseded(f"{earlier[last]} belongs to a later attempt")
    target = folder / f"attempt-{attempt}"
    if not earlier:
        target.mkdir()
        return target
    draft = target.with_name(target.name + DRAFT_SUFFIX)
    shutil.rmtree(draft, ignore_errors=True)
    drafts = shutil.ignore_patterns(f"*{DRAFT_SUFFIX}")
    shutil.copytree(earlier[last], draft, ignore=drafts, copy_function=_link_or_copy)
    draft.rename(target)
    for old in earlier.values():
        shutil.rmtree(old, ignore_errors=True)
    return target


def drop_resume_files(folder: Path) -> None:
    """Leave only the best weights of a trial that has ended."""
    for pattern in (f"{PREFIX}*", f"*{DRAFT_SUFFIX}"):
        for path in list(folder.glob(f"attempt-*/**/{pattern}")):
            remove(path)


def drop_checkpoints(folder: Path) -> None:
    for path in list(folder.glob("attempt-*")):
        shutil.rmtree(path, ignore_errors=True)


def _attempts(folder: Path) -> dict[int, Path]:
    matches = ((_ATTEMPT.fullmatch(path.name), path) for path in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match}


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    # The old attempt may still be alive, and retiring a checkpoint just now.
    with suppress(FileNotFoundError):
        link_or_copy(source, target)
