"""What rank 0 and the other ranks say to each other."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ...trials.context import Decision, StepPosition, TrialInfo
from ...trials.result import RunResult


@dataclass(frozen=True, kw_only=True)
class Begin:
    info: TrialInfo
    port: int | None
    """For the trial's process group; ``None`` if the script's set-up has made one."""
    study: str
    directions: list[Any]
    params: dict[str, Any]
    user_attrs: dict[str, Any]
    study_attrs: dict[str, Any]


@dataclass(frozen=True)
class Sent:
    """A value under a key: a parameter, a pruner's answer, or one shared or gathered."""

    key: tuple[Any, ...]
    value: Any


@dataclass(frozen=True)
class ActAt:
    position: StepPosition
    action: Decision


class Order(Enum):
    """From rank 0."""

    ASK_POSITION = auto()  # Say which step you have last passed, and pass no other until ActAt.
    TOLD_TO_LEAVE = auto()  # Only for cutting a validation short.
    OBJECTIVE_OVER = auto()  # Rank 0's is, so nothing more will be sent.
    CLEAN_UP = auto()  # Every rank's objective is over.


@dataclass(frozen=True, kw_only=True)
class RankEnded:
    """A rank's objective is over, or its process has died."""

    rank: int
    ending: RunResult | None = None
    """Only if that rank has ended the trial by itself, with an error or by pruning it."""
    traceback: str = ""
    exit_code: int | None = None
    is_echo: bool = False
    """Its error seems to say only that another rank has gone, or what rank 0 will say too."""
