"""``--dir``: its file system, its free space, and what it refuses."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ...storage.sql.sqlite_files import file_system
from ..errors import UsageError
from ..study.join import check_writable, nearest_existing
from .finding import Finding, Level

LITTLE_BYTES = 250 * 10**6
TOO_LITTLE_BYTES = 5 * 10**6
_ANOTHER = "Choose another folder with --dir."


def check_folder(root: Path) -> Iterator[Finding]:
    """It tries things in a temporary folder, which it removes. ``--dir`` itself is not made."""
    try:
        check_writable(root)
    except UsageError as error:
        yield Finding("folder", Level.FAILURE, str(error))
        return
    nearest = nearest_existing(root)
    usage = shutil.disk_usage(nearest)
    kind = file_system(nearest) or "an unknown file system"
    # Some mounts report no size at all.
    facts = f"{root} is on {kind}" + (f", with {_size(usage.free)} free." if usage.total else ".")
    if usage.total and usage.free < LITTLE_BYTES:
        level = Level.FAILURE if usage.free < TOO_LITTLE_BYTES else Level.WARNING
        yield Finding(
            "folder", level, f"{facts} Checkpoints need more. Free some, or change --dir."
        )
    else:
        yield Finding("folder", Level.OK, facts)
    try:
        with tempfile.TemporaryDirectory(prefix=".trialyard-", dir=nearest) as scratch:
            yield from _refusals(Path(scratch), root)
    except OSError as error:
        yield Finding(
            "folder", Level.FAILURE, f"{root} takes no files: {error.strerror}. {_ANOTHER}"
        )


def _refusals(scratch: Path, root: Path) -> Iterator[Finding]:
    file, other = scratch / "a", scratch / "b"
    for path in (file, other):
        path.write_bytes(b"trialyard")
    if _is_refused(lambda: other.replace(file)):
        why = "renaming a file over another, which every checkpoint needs"
        yield Finding("folder", Level.FAILURE, f"{root} refuses {why}. {_ANOTHER}")
    if _is_refused(lambda: os.link(file, scratch / "hard")):
        why = "hard links, so the best weights are copied, which doubles the time to save them"
        yield Finding("folder", Level.WARNING, f"{root} refuses {why}. A local disk avoids that.")
    if _is_refused(lambda: (scratch / "soft").symlink_to(file.name)):
        why = "symbolic links, so optuna-dashboard can't show the trials' logs"
        yield Finding("folder", Level.WARNING, f"{root} refuses {why}. Use `trialyard logs`.")
    if _is_refused(lambda: file.chmod(0o600)):
        yield Finding("folder", Level.OK, f"{root} refuses chmod, which trialyard does not need.")


def _is_refused(operation: Callable[[], object]) -> bool:
    try:
        operation()
    except OSError:
        return True
    return False


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
