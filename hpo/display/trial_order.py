"""The order in which a study's work was done, which is not that of the trials' numbers."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timedelta

from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs


def in_order_of_work(trials: Iterable[FrozenTrial]) -> list[FrozenTrial]:
    """By when each stopped training. One that still runs comes last."""
    return sorted(trials, key=lambda trial: (_stopped_training(trial), trial.number))


def was_left_paused(trial: FrozenTrial) -> bool:
    """It has not trained since its last pause, though it may have been pruned long after."""
    paused_at = trial.system_attrs.get(attrs.PAUSED_AT)
    is_idle = trial.state in (TrialState.WAITING, TrialState.PRUNED)
    return is_idle and paused_at is not None and paused_at == trial.user_attrs.get(attrs.EPOCH)


def _stopped_training(trial: FrozenTrial) -> datetime:
    if trial.datetime_start and was_left_paused(trial):
        return trial.datetime_start + timedelta(seconds=trial.user_attrs.get(attrs.SECONDS, 0))
    return trial.datetime_complete or datetime.max
