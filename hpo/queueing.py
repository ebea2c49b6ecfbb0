"""Putting trials in a study's queue, all of them or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from optuna.trial import FrozenTrial, TrialState, create_trial

from ..storage.database import Session
from ..storage.homes import read_budget
from ..storage.overview import count_trials
from ..storage.trial_writes import insert_trial
from .place import Place


def waiting_trial(
    params: Mapping[str, Any], user_attrs: dict[str, Any] | None = None
) -> FrozenTrial:
    """What ``study.enqueue_trial`` makes."""
    fixed = {"fixed_params": dict(params)}
    return create_trial(state=TrialState.WAITING, system_attrs=fixed, user_attrs=user_attrs)


def enqueue(place: Place, trials: Sequence[FrozenTrial]) -> tuple[list[int], str | None]:
    """Returns their numbers, and a note if the budget has no room for them."""
    key = place.key

    def add(session: Session) -> tuple[list[int], str | None]:
        budget = read_budget(session, key, lock=True).trials
        numbers = [insert_trial(session, key.study_id, t, datetime.now())[1] for t in trials]
        counts = count_trials(session, key.study_id)
        needed = counts.done + counts.running + counts.waiting
        if budget is None or needed <= budget:
            return numbers, None
        return numbers, f"The budget is {budget} trials. To run them all, use --trials {needed}."

    return place.write(add)
