"""The source as it was at ``submit``, so that an edit neither changes nor kills waiting jobs.

::

    DIR/slurm/source-TOKEN/        only its owner can read this folder
        copies.json                each original's path, and that of its copy
        files/home/me/project/     the Python files, and links to what lies beside them

Python loads the copies under the originals' names. A sweep's command runs the originals until one
of them is edited, and from then on the copies. ``confirm`` and ``replay`` run a sweep's stored
source in the same way.
"""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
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
    entries = list(islice(_entries(roots, apart_from=folder.parent.parent), MAX_ENTRIES))
    paths = [*files, *(each for each in entries if each.suffix == ".py")]
    _lay_out(folder, {path: path for path in paths})


def run_stored_copies(stored: Mapping[str, str], parent: Path) -> None:
    """From now on, a sweep runs these copies of its files, if the originals have been edited."""
    if edited_files(stored):
        folder = parent / f"source-{secrets.token_hex(4)}"
        _lay_out(folder, {Path(path): Path(copy) for path, copy in stored.items()})
        os.environ[VARIABLE] = str(folder)


def _lay_out(folder: Path, contents: Mapping[Path, Path]) -> None:
    """``contents`` has each original, and the file that its copy is made from."""
    folder.mkdir(mode=0o700)
    copies, room = {}, MAX_BYTES

    def place_of(path: Path) -> Path:
        return Path(folder, "files", *path.parent.resolve().parts[1:], path.name)

    for path, content in contents.items():
        if not (os.access(content, os.R_OK) and content.is_file()) or content.stat().st_size > room:
            continue
        (copy := place_of(path)).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(copy, "wb", private=True, sync=False) as file:
            room -= file.write(content.read_bytes())
        copies[str(path)] = str(copy)
        if os.access(path, os.X_OK):
            with suppress(OSError):
                copy.chmod(0o700)
    for parent in {Path(path).parent for path in copies}:
        with suppress(OSError):  # Only a command that looks beside its own file needs the links.
            for path in islice(parent.iterdir(), _MAX_LINKS_IN_A_FOLDER):
                if not (os.path.lexists(link := place_of(path)) or folder.is_relative_to(path)):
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
    if not edited_files(copies := submitted_copies()):
        return tuple(words)
    parts = (word.rpartition("=") for word in words)
    return tuple(
        f"{flag}{equals}{copies.get(str(folder / name), name)}" for flag, equals, name in parts
    )


def edited_files(copies: Mapping[str, str]) -> list[Path]:
    """The originals that differ from their copies, or are gone."""
    pairs = ((Path(path), Path(copy)) for path, copy in copies.items())
    return [a for a, b in pairs if not a.is_file() or a.read_bytes() != b.read_bytes()]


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
