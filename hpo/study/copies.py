"""Private copies of the user's source, and running them in place of the originals.

::

    DIR/train-3f9a1c2e/source/     a study's, for a restart, ``confirm`` and ``replay``
        command.json               the file, the working folder and the arguments
        1/  2/                     the user's own files, for each version of the code
    DIR/slurm/source-TOKEN/        as it was at ``submit``, so that no edit reaches waiting jobs
        copies.json                each original's path, and that of its copy; and `InPlace`
        files/home/me/project/     the Python files, and links to what lies beside them

Python loads the copies under the originals' names. A sweep's command runs the originals until one
of them is edited, and from then on the copies. A job stops if a file has been edited for which no
copy can stand in.
"""

from __future__ import annotations

import hashlib
import json
import linecache
import os
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...storage.files import atomic_write, project_of, relocated

VARIABLE = "TRIALYARD_SOURCE"
VERSION = 1
FOLDER = "source"
# Files past these limits are not copied.
MAX_BYTES, MAX_ENTRIES = 20 << 20, 20_000
_MAX_LINKS_IN_A_FOLDER = 200

_copies: dict[str, str] = {}


def keep_source(
    study_folder: Path, number: int, files: Mapping[str, Path], command: Mapping[str, Any]
) -> None:
    """A version's files are replaced by any later ones that differ only in comments or ranges."""
    study_folder.mkdir(parents=True, exist_ok=True)
    (folder := study_folder / FOLDER).mkdir(mode=0o700, exist_ok=True)
    room = MAX_BYTES
    for name, path in files.items():
        if (size := path.stat().st_size if path.exists() else 0) > room:
            continue
        room -= size
        (copy := folder / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
        if source_or_empty(copy) != (text := source_or_empty(path)) or not copy.exists():
            with atomic_write(copy, "wb", private=True, sync=False) as file:
                file.write(text)
    paths = {name: str(path) for name, path in files.items()}
    stored = {"version": VERSION, "number": number, "paths": paths, **command}
    stored["project"] = project_of(study_folder)
    with suppress(OSError, ValueError):
        last = json.loads((folder / "command.json").read_bytes())
        stored["earlier"] = last.pop("earlier", []) + [last] * (last["number"] < number)
    with atomic_write(folder / "command.json", private=True, sync=False) as file:
        json.dump(stored, file)


def stored_command(study_folder: Path, number: int | None = None) -> dict[str, Any] | None:
    """That version's, or else the latest. ``None`` if it is not here.

    Its ``copies`` has each original's path, and that of its copy.
    """
    with suppress(OSError, ValueError):
        command: dict[str, Any] = json.loads((study_folder / FOLDER / "command.json").read_bytes())
        command = next((c for c in command.pop("earlier", []) if c["number"] == number), command)
        _follow_project(command, study_folder)
        folder = study_folder / FOLDER / str(command["number"])
        copies = {path: str(folder / name) for name, path in command["paths"].items()}
        return command | {"copies": {p: copy for p, copy in copies.items() if Path(copy).exists()}}
    return None


def _follow_project(command: dict[str, Any], study_folder: Path) -> None:
    """If the study was moved or copied together with its script, it runs in the new place."""
    then = command.pop("project", None)
    now = then and (str(study_folder).removesuffix(f"/{then[1]}"), then[1])
    if now and Path(relocated(command["file"], then, now)).exists():
        command |= {key: relocated(command[key], then, now) for key in ("file", "cwd")}
        command["paths"] = {name: relocated(p, then, now) for name, p in command["paths"].items()}


def use_copies(copies: Mapping[str, str]) -> None:
    """Load these copies under the originals' names, so that paths from ``__file__`` work."""
    if not copies:
        return
    _copies.update(copies)
    stock = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, name: str) -> Any:
        if self.path not in _copies:
            return stock(self, name)
        return compile(read_source(Path(self.path)), self.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    for original, copy in copies.items():
        linecache.cache[original] = (0, None, linecache.getlines(copy), original)
    sys.path.append(str(Path(next(iter(copies.values()))).parent))  # For a file that is gone.


def read_source(path: Path) -> bytes:
    return Path(_copies.get(str(path), path)).read_bytes()


def source_or_empty(path: Path) -> bytes:
    with suppress(OSError):
        return read_source(path)
    return b""


class InPlace(NamedTuple):
    """The files that a job's own code opens or runs by their paths, by when it does so."""

    set_up: Sequence[Path] = ()
    trials: Sequence[Path] = ()


def edit_since_submit(*, in_trial: bool) -> str | None:
    """The error, if one of the ``InPlace`` files that are about to be used has changed."""
    stored = _submitted().get("in_place", {})
    marks = stored.get("trials", {}) | ({} if in_trial else stored.get("set_up", {}))
    edited = [os.path.relpath(path) for path, mark in marks.items() if _mark(Path(path)) != mark]
    if not edited:
        return None
    return (
        f"Changed since `submit`: {', '.join(edited[:5])}. The job can't use a copy of that. Put "
        "it back, or submit again. For another variant, use a file of another name."
    )


def _mark(path: Path) -> str:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return ""


def copy_source(
    folder: Path, files: Sequence[Path], roots: Sequence[Path], in_place: InPlace
) -> None:
    """Copies these files, and the Python files under those roots."""
    entries = list(islice(_entries(roots, apart_from=folder.parent.parent), MAX_ENTRIES))
    paths = [*files, *(each for each in entries if each.suffix == ".py")]
    marks = {when: {str(p): _mark(p) for p in own} for when, own in in_place._asdict().items()}
    _lay_out(folder, {path: path for path in paths}, in_place=marks)


def run_stored_copies(stored: Mapping[str, str], parent: Path) -> None:
    """From now on, a sweep runs these copies of its files, if the originals have been edited."""
    if edited_files(stored):
        folder = parent / f"source-{secrets.token_hex(4)}"
        _lay_out(folder, {Path(path): Path(copy) for path, copy in stored.items()})
        os.environ[VARIABLE] = str(folder)


def _lay_out(folder: Path, contents: Mapping[Path, Path], **facts: object) -> None:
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
        json.dump({"version": VERSION, "copies": copies, **facts}, file)


def submitted_copies() -> dict[str, str]:
    return dict(_submitted().get("copies", {}))


def _submitted() -> dict[str, Any]:
    """Empty outside a submitted job, and on a node that does not share ``--dir``."""
    with suppress(KeyError, OSError):
        return dict(json.loads(Path(os.environ[VARIABLE], "copies.json").read_bytes()))
    return {}


def with_copy(word: str, folder: Path, copies: Mapping[str, str]) -> str:
    """A command's word, with the copy in place of any file that it names from that folder."""
    flag, equals, name = word.rpartition("=")
    return f"{flag}{equals}{copies.get(str(folder / name), name)}"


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
