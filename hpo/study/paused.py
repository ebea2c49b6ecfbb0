"""RunResult trials that are paused, which no worker holds."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path

from optuna.trial import FrozenTrial

from ...observers.tensorboard import has_row, record_trial
from ...storage import attrs
from ...storage.queue import claims, runners
from ...storage.rows.study_rows import StudyKey, read_budget
from ...storage.sql.connection import Session
from .locator import StudyLocator

_logger = logging.getLogger("trialyard")


def prune_at_end(
    session: Session, key: StudyKey, own_runner: str | None = None
) -> list[FrozenTrial]:
    """For a runner whose time is up. It leaves them to any other runner that still has time."""
    read_budget(session, key, lock=True)
    for seen in runners.heartbeats(session, key):
        has_time = seen.runner.seconds_left is None or seen.runner.seconds_left > 1
        if seen.live and seen.runner.id != own_runner and has_time and not seen.stop:
            return []
    reasons = dict.fromkeys(claims.paused_trials(session, key), "paused when the study ended")
    return claims.prune(session, key, reasons)


def record_pruned(root: Path, trials: Iterable[FrozenTrial]) -> None:
    """Complete their rows in TensorBoard, where this host sees their folders."""
    for trial in trials:
        folder = StudyLocator(root=root).within_root(trial.user_attrs.get(attrs.DIR))
        try:
            if folder and has_row(folder):
                record_trial(folder, params=trial.params, value=None, failed=False)
        except Exception as error:
            _logger.warning("Trial %d has no row in TensorBoard: %r", trial.number, error)
