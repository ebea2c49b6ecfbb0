"""Choosing the settings that ``confirm`` trains again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import chain

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import is_feasible
from ...storage.rows import study_rows
from ...storage.rows.study_identity import StudyKey
from ...storage.rows.trial_reads import list_trials, read_in_order
from ...storage.sql.connection import Session
from ...storage.status.ranking import rank
from ..errors import UsageError

_BATCH = 200


def best_settings(session: Session, key: StudyKey, top: int) -> list[tuple[FrozenTrial, float]]:
    """With their values, best first. Of trials with the same parameters, only the best is taken.

    A pruner may leave very few trials complete. The best pruned ones then fill the places.
    """
    directions = study_rows.directions_of(session, key.study_id)
    if len(directions) > 1:
        raise UsageError(
            f"Study {key.name!r} has several objectives, and confirm ranks by one. "
            "`trialyard replay FILE TRIAL --seed N` trains any trial with another seed."
        )
    ranking = rank(session, key.study_id)
    if not ranking.best:
        why = "meets its constraints" if ranking.infeasible else "is complete"
        raise UsageError(f"No trial of study {key.name!r} {why} yet. Run the study first.")
    complete = _each(session, [*ranking.best, *ranking.others])
    pruned = _pruned(session, key, -1 if directions[0] is StudyDirection.MAXIMIZE else 1)
    chosen: list[tuple[FrozenTrial, float]] = []
    for trial, value in chain(((trial, trial.values[0]) for trial in complete), pruned):
        if all(trial.params != other.params for other, _ in chosen):
            chosen.append((trial, value))
        if len(chosen) == top:
            break
    return chosen


def _pruned(session: Session, key: StudyKey, sign: int) -> Iterator[tuple[FrozenTrial, float]]:
    """By their best report."""
    ids = [
        id_ for id_, _, state in list_trials(session, key.study_id) if state is TrialState.PRUNED
    ]
    found = []
    for trial in _each(session, ids):
        reports = [sign * value for value in trial.intermediate_values.values()]
        is_sound = is_feasible(trial) and trial.user_attrs.get(attrs.OUTCOME) != "diverged"
        if reports and is_sound and all(map(math.isfinite, reports)):
            found.append((trial, sign * min(reports)))
    yield from sorted(found, key=lambda pair: sign * pair[1])


def _each(session: Session, ids: Sequence[int]) -> Iterator[FrozenTrial]:
    for start in range(0, len(ids), _BATCH):
        yield from read_in_order(session, ids[start : start + _BATCH])
