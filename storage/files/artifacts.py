"""A trial's files as optuna-dashboard's artifacts: links in ``DIR/artifacts``, never stale."""

from __future__ import annotations

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path

FOLDER = "artifacts"
_TYPES = {".log": "text/plain", ".csv": "text/csv"}


def link_artifact(root: Path, file: Path) -> dict[str, str]:
    """Returns the system attribute that makes it a trial's artifact."""
    artifact = str(uuid.uuid5(uuid.NAMESPACE_URL, file.relative_to(root).as_posix()))
    link = root / FOLDER / artifact
    try:
        link.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(os.path.relpath(file, link.parent))
    except OSError:  # A file system without links.
        return {}
    described = {"filename": file.name, "mimetype": _TYPES[file.suffix], "encoding": None}
    return {f"artifacts:{artifact}": json.dumps({"artifact_id": artifact, **described})}


def unlink_artifacts(root: Path, study_folder: Path) -> None:
    for link in list((root / FOLDER).glob("*")):
        if link.is_symlink() and link.readlink().parts[:2] == ("..", study_folder.name):
            link.unlink(missing_ok=True)
