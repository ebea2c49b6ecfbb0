"""What a ``confirm`` was asked to train. It is stored with the study that holds its runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ...storage import attrs
from ...storage.rows import study_rows
from ...storage.rows.study_identity import StudyKey
from ...storage.sql.connection import Session
from ..errors import UsageError

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ConfirmPlan:
    study: str
    """The UUID of the study that is confirmed."""
    script: str
    """The name of the file that is run, without its ending."""
    candidates: Sequence[Mapping[str, Any]]
    """Each one's ``number``, ``params`` and ``value``, best first."""
    seeds: Sequence[int]
    asked_at: float

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


def plans_of(session: Session, key: StudyKey) -> dict[int, ConfirmPlan]:
    """By the id of the study that holds the runs: one for each FILE, FUNCTION and ARGS."""
    plans = {}
    for study_id, stored in study_rows.confirmations(session, key.uuid).items():
        if (version := stored.pop("version")) != VERSION:
            raise UsageError(
                f"This study's {attrs.CONFIRMATION} has version {version}, and this release knows "
                f"version {VERSION}. Upgrade trialyard."
            )
        plans[study_id] = ConfirmPlan(**stored)
    return plans
