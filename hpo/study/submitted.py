"""The source as it was at ``submit``, so that an edit neither changes nor kills waiting jobs.

::

    DIR/slurm/source-TOKEN/        only its owner can read this folder
        copies.json                each original's path, and that of its copy
        files/home/me/project/     the Python files, and links to what lies beside them

Python loads the copies under the originals' names. A sweep's command runs the originals until one
of them is edited, and from then on the copies.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ...storage.files import atomic_write

VARIABLE = "TRIALYARD_SOURCE"
VERSION = 1
# Files past these limits are not copied. The nearest come first.
MAX_BYTES, MAX_ENTRIES = 20 << 20, 20_000
_MAX_LINKS_IN_A_FOLDER = 200


def copy_source(folder: Path, files: Sequence[Path], roots: Sequence[Path]) -> None:
    """Copies these files, and the Python files under those roots."""
    folder.mkdir(mode=0o700)
    entries = list(islice(_entries(roots, apart_from=folder.parent.parent), MAX_ENTRIES))
    copies, room = {}, MAX_BYTES

    def place_of(path: Path) -> Path:
        return Path(folder, "files", *path.parent.resolve().parts[1:], path.name)

    for path in dict.fromkeys([*files, *(each for each in entries if each.suffix == ".py")]):
        if not (os.access(path, os.R_OK) and path.is_file() and path.stat().st_size <= room):
            continue
        (copy := place_of(path)).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(copy, "wb", private=True, sync=False) as file:
            room -= file.write(path.read_bytes())
        copies[str(path)] = str(copy)
        if os.access(path, os.X_OK):
            with suppress(OSError):
                copy.chmod(0o700)
    for parent in {Path(path).parent for path in copies}:
        with suppress(OSError):  # Only a command that looks beside its own file needs the links.
            for path in islice(parent.iterdir(), _MAX_LINKS_IN_A_FOLDER):
                if not os.path.lexists(link := place_of(path)):
                    link.symlink_to(path)
    with atomic_write(folder / "copies.json", private=True) as file:
        json.dump({"version": VERSION, "copies": copies}, file)


def submitted_copies() -> dict[str, str]:
    """Empty outside a submitted job, and on a node that does not share ``--dir``."""
    with suppress(KeyError, OSError):
        return dict(json.loads(Path(os.environ[VARIABLE], "copies.json").read_bytes())["copies"])
    return {}


def as_submitted(words: Sequence[str], folder: Path) -> tuple[str, ...]:
    """A command's words, which name files from that folder."""
    copies = submitted_copies()
    if all(_is_unchanged(Path(path), Path(copy)) for path, copy in copies.items()):
        return tuple(words)
    parts = (word.rpartition("=") for word in words)
    return tuple(
        f"{flag}{equals}{copies.get(str(folder / name), name)}" for flag, equals, name in parts
    )


def _is_unchanged(path: Path, copy: Path) -> bool:
    return path.is_file() and path.read_bytes() == copy.read_bytes()


def _entries(roots: Sequence[Path], apart_from: Path) -> Iterator[Path]:
    """Level by level, without environments, and without what no import could name."""
    folders = list(dict.fromkeys(root.resolve() for root in roots))
    for folder in folders:
        with suppress(OSError):
            for entry in islice(os.scandir(folder), MAX_ENTRIES // 10):
                yield (path := Path(entry.path))
                is_package = entry.name.isidentifier() and entry.is_dir(follow_symlinks=False)
                is_tool = is_package and any(
                    (path / n).exists() for n in ("pyvenv.cfg", "conda-meta")
                )
                if is_package and not is_tool and path != apart_from and path not in roots:
                    folders.append(path)
