"""One line of ``doctor``'s answer."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILURE = "failure"


@dataclass(frozen=True)
class Finding:
    """These are the keys of ``doctor --json``."""

    check: str
    status: Level
    message: str
    """For a warning or a failure, it ends with the remedy."""
