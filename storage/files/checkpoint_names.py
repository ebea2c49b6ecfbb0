"""The names of a checkpoint's files. ``trials/checkpoint/store.py`` says what is in them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

PREFIX = "resume-"
MANIFEST, WEIGHTS = ".pt", ".weights"

_NAME = re.compile(rf"{PREFIX}(\d+)(?:\+(\d+))?\.(?:pt|weights|files)")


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
