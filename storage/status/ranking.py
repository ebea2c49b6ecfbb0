"""A study's completed trials from best to worst, read without loading the trials themselves."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import TrialState
from sqlalchemy import bindparam, select

from ..rows import study_rows
from ..sql.connection import Session, Statement
from ..sql.encoding import load_float
from ..sql.tables import state_is, system_attrs, trials, values

_complete = (trials.c.study_id == bindparam("study_id")) & state_is(TrialState.COMPLETE)
_VALUES = Statement(
    select(trials.c.trial_id, values.c.objective, values.c.value, values.c.value_type)
    .join_from(trials, values, values.c.trial_id == trials.c.trial_id)
    .where(_complete)
)
_CONSTRAINTS = Statement(
    select(trials.c.trial_id, system_attrs.c.key, system_attrs.c.value_json)
    .join_from(trials, system_attrs, system_attrs.c.trial_id == trials.c.trial_id)
    .where(_complete, system_attrs.c.key.like("constraints%"))
)


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """Trial ids. Several objectives are ordered by the first, then the second, and so on."""

    best: Sequence[int]
    """The best trial, or the Pareto front."""
    others: Sequence[int]
    infeasible: Sequence[int]
    """Those that break a constraint. Optuna never calls one of them the best."""


def rank(session: Session, study_id: int) -> Ranking:
    directions = study_rows.directions_of(session, study_id)
    signs = [-1.0 if direction is StudyDirection.MAXIMIZE else 1.0 for direction in directions]
    losses: dict[int, list[float]] = {}
    for trial_id, objective, value, kind in session.all(_VALUES, study_id=study_id):
        row = losses.setdefault(trial_id, [0.0] * len(signs))
        row[objective] = signs[objective] * load_float(value, kind)
    broken = {
        trial_id
        for trial_id, key, text in session.all(_CONSTRAINTS, study_id=study_id)
        if key.partition(":")[0] == "constraints" and _is_broken(json.loads(text))
    }
    ordered = sorted(losses, key=lambda trial_id: (losses[trial_id], trial_id))
    feasible = [trial_id for trial_id in ordered if trial_id not in broken]
    best = feasible[:1] if len(signs) == 1 else _pareto_front(feasible, losses)
    chosen = set(best)
    return Ranking(
        best=best,
        others=[trial_id for trial_id in feasible if trial_id not in chosen],
        infeasible=[trial_id for trial_id in ordered if trial_id in broken],
    )


def _is_broken(constraint: float | list[float] | None) -> bool:
    parts = constraint if isinstance(constraint, list) else [constraint or 0.0]
    return any(part > 0 for part in parts)


def _pareto_front(ordered: list[int], losses: dict[int, list[float]]) -> list[int]:
    """In this order, the first that remains is never dominated."""
    ids, points = np.array(ordered), np.array([losses[trial_id] for trial_id in ordered])
    front = []
    while len(ids):
        front.append(int(ids[0]))
        keep = (points[1:] < points[0]).any(axis=1) | (points[1:] == points[0]).all(axis=1)
        ids, points = ids[1:][keep], points[1:][keep]
    return front
