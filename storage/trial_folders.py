"""Where a study's files live, and which attempt at a trial may write there.

::

    DIR/train-3f9a1c2e/trial-0021/     output.log, epochs.csv, TensorBoard's events
        attempt-2/                     checkpoints; a second `observe` call uses call-2/ within
            best.pt  resume-7.pt

A frozen worker cannot know that it lost its lease. So its successor takes the checkpoints over
into a folder of its own and removes the old one, and whatever the old attempt saves from then on
fails for want of a folder.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .files import DRAFT_SUFFIX, link_or_copy, remove, retried

DEPENDENT = "trials-depend-on-each-other"
"""An empty file in a study's folder, once that is known."""
LOG = "output.log"
EPOCH_CSV = "epochs.csv"
BEST_WEIGHTS = "best.pt"
SET_ASIDE = "set-aside-"
# The names of a checkpoint's files. ``trials/checkpoint/store.py`` says what is in them.
PREFIX = "resume-"
MANIFEST, WEIGHTS = ".pt", ".weights"

_NAME = re.compile(rf"{PREFIX}(\d+)(?:\+(\d+))?\.(?:pt|weights|files)")
_ATTEMPT = re.compile(r"attempt-(\d+)")


class Superseded(Exception):
    """A later attempt has taken this trial's folder over."""


def study_folder_name(study_name: str, uuid: str) -> str:
    """One harmless path component, whatever the name; the UUID keeps namesakes apart."""
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", study_name).strip("._-")[:60]
    return f"{stem or 'study'}-{uuid[:8]}"


def replays_folder(root: Path, name: str, uuid: str) -> Path:
    return root / "replays" / study_folder_name(name, uuid)


def trial_folder(study_folder: Path, number: int) -> Path:
    return study_folder / f"trial-{number:04d}"


def begin_attempt(folder: Path, attempt: int | None = None, *, source: Path | None = None) -> Path:
    """Make this attempt's folder, holding its predecessor's checkpoints, and return it.

    Without a number, the attempt follows the last one found. A trial that has no checkpoints of
    its own takes those of the trial in ``source``.
    """
    folder.mkdir(parents=True, exist_ok=True)
    earlier = retried(lambda: _attempts(folder))
    last = max(earlier, default=0)
    attempt = last + 1 if attempt is None else attempt
    if last >= attempt:
        raise Superseded(f"{earlier[last]} belongs to a later attempt")
    target = folder / f"attempt-{attempt}"
    previous = retried(lambda: _last_attempt(folder) or (source and _last_attempt(source)))
    if not previous:
        retried(lambda: target.mkdir(exist_ok=True))
    else:
        # A marker in place of a draft folder, since some mounts cannot rename a folder.
        retried(_marker(target).touch)
        retried(lambda: _copy_folder(previous, target))
        retried(lambda: remove(_marker(target)))
    for old in earlier.values():
        with suppress(OSError):  # The next attempt tries again.
            remove(old)
            if not old.exists():
                remove(_marker(old))
    return target


def has_checkpoint(folder: Path) -> bool:
    """Whether the trial in this folder has one to resume from."""
    attempt = _last_attempt(folder)
    return attempt is not None and _has_manifest(attempt)


def has_set_aside(folder: Path) -> bool:
    return folder.is_dir() and any(path.name.startswith(SET_ASIDE) for path in folder.iterdir())


def drop_resume_files(folder: Path) -> None:
    """Leave only the best weights of a trial that has ended."""
    for pattern in (f"{PREFIX}*", f"*{DRAFT_SUFFIX}"):
        for path in list(folder.glob(f"attempt-*/**/{pattern}")):
            remove(path)


def drop_checkpoints(folder: Path) -> None:
    for path in [*folder.glob("attempt-*"), *folder.glob(f"{SET_ASIDE}*")]:
        remove(path)


def _attempts(folder: Path) -> dict[int, Path]:
    matches = ((_ATTEMPT.fullmatch(path.name), path) for path in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match}


def _last_attempt(folder: Path) -> Path | None:
    """The latest one that has all of its predecessor's files."""
    attempts = _attempts(folder) if folder.is_dir() else {}
    whole = [number for number, path in attempts.items() if not _marker(path).exists()]
    return attempts[max(whole)] if whole else None


def _has_manifest(folder: Path) -> bool:
    """Not with ``glob``, which takes a folder that it can't list for an empty one."""
    paths = list(folder.iterdir())
    return any(path.match(f"{PREFIX}*{MANIFEST}") for path in paths) or any(
        _has_manifest(path) for path in paths if path.is_dir() and not path.name.startswith(PREFIX)
    )


def _marker(attempt: Path) -> Path:
    return attempt.with_name(f"{attempt.name}.incomplete")


def _copy_folder(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in list(source.iterdir()):
        # The old attempt may still be alive, and retiring a checkpoint just now.
        with suppress(FileNotFoundError):
            if path.suffix != DRAFT_SUFFIX:
                (_copy_folder if path.is_dir() else link_or_copy)(path, target / path.name)


class Position(NamedTuple):
    epoch: int
    """The epochs finished."""
    step: int = 0
    """The steps finished in the next one."""

    def name(self, suffix: str) -> str:
        return f"{PREFIX}{self.epoch}{f'+{self.step}' if self.step else ''}{suffix}"

    def __str__(self) -> str:
        return f"epoch {self.epoch + 1}, step {self.step}" if self.step else f"epoch {self.epoch}"


def checkpoint_files(folder: Path) -> list[tuple[Position, Path]]:
    """Oldest first. A manifest comes before its other files, so that it is removed first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    found = [(Position(int(m[1]), int(m[2] or 0)), path) for m, path in matches if m]
    return sorted(found, key=lambda pair: (pair[0], pair[1].suffix != MANIFEST))
