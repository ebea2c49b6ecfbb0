"""A study's ``Overview`` and the ``Ranking`` of its trials, read without loading them all."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from . import attrs
from .optuna_private import trial_id_of
from .queue import runners
from .queue.claims import epochs_spent, paused_trials
from .rows import study_rows
from .rows.study_rows import StudyKey, read_budget
from .rows.trial_rows import read_trials
from .snapshots import Counts, Overview, TrialStatus
from .sql.connection import Session
from .sql.encoding import load_float
from .sql.tables import HAS_ENDED

RECENT = 50

_STATES = {
    TrialState.COMPLETE: ("complete", attrs.Outcome.FINISHED),
    TrialState.PRUNED: ("pruned", attrs.Outcome.PRUNED),
    TrialState.FAIL: ("failed", attrs.Outcome.ERROR),
    TrialState.RUNNING: ("running", ""),
    TrialState.WAITING: ("waiting", ""),
}
_RECENT = f"""SELECT trial_id FROM trials WHERE study_id = :id AND {HAS_ENDED}
    ORDER BY datetime_complete DESC, trial_id DESC LIMIT {RECENT}"""
_Mark = tuple[int, int | None]  # A trial's id and, if it is paused, the attempt that paused it.


def count_trials(session: Session, study_id: int) -> Counts:
    sql = "SELECT state, count(*) FROM trials WHERE study_id = :id GROUP BY state"
    rows = session.all(sql, id=study_id)
    return Counts(**{_STATES[TrialState[state]][0]: count for state, count in rows})


def trial_status(trial: FrozenTrial) -> TrialStatus:
    """It works for the trials of stock Optuna workers too, which have none of our attributes."""
    noted = trial.user_attrs
    state, outcome = _STATES[trial.state]
    if trial.state is TrialState.FAIL and attrs.ERROR not in noted:
        noted = {key: value for key, value in noted.items() if key != attrs.OUTCOME}
    outcome = noted.get(attrs.OUTCOME, outcome)
    if not (trial.state.is_finished() or (state, outcome) == ("waiting", "paused")):
        outcome = ""
    elif outcome == attrs.Outcome.FINISHED and any(map(math.isinf, trial.values or ())):
        outcome = attrs.Outcome.DIVERGED  # Many objectives return infinity to say so.
    seconds = trial.duration.total_seconds() if trial.duration else None
    folds, folds_trained = noted.get(attrs.FOLDS), len(noted.get(attrs.FOLD_VALUES, ()))
    # Folds that have no epochs each report their running mean.
    reports = len(trial.intermediate_values)
    epochs = noted.get(attrs.EPOCH, None if reports == folds_trained else reports or None)
    planned = max(noted.get(attrs.TOTAL_EPOCHS, 0), noted.get(attrs.EPOCHS, 0) * (folds or 1))
    return TrialStatus(
        number=trial.number,
        state=state,
        outcome=str(outcome),
        values=tuple(trial.values or ()),
        params=trial.params,
        worker=noted.get(attrs.WORKER),
        seconds=noted.get(attrs.SECONDS, seconds),
        epochs_trained=noted.get(attrs.TOTAL_EPOCH, epochs),
        epochs_planned=planned or None,
        folds_trained=folds_trained if folds else None,
        folds_planned=folds,
        reason=noted.get(attrs.ERROR) or noted.get(attrs.REASON),
    )


class OverviewReader:
    """It reads a trial once when it has ended, and once for each time that it is paused."""

    def __init__(self, key: StudyKey) -> None:
        self._key = key
        self._statuses: dict[_Mark, TrialStatus] = {}
        self._recent: list[int] = []
        self._ended: Counts | None = None
        self.ranking = Ranking(best=(), others=(), infeasible=())

    def read(self, session: Session) -> Overview:
        key = self._key
        budget = read_budget(session, key)
        counts = count_trials(session, key.study_id)
        if (ended := replace(counts, running=0, waiting=0)) != self._ended:
            if self._ended is None or ended.complete != self._ended.complete:
                self.ranking = rank(session, key.study_id)
            self._recent = [row[0] for row in reversed(session.all(_RECENT, id=key.study_id))]
            self._ended = ended
        paused = [(each.trial_id, each.attempts) for each in paused_trials(session, key).values()]
        best, recent = ([(id_, None) for id_ in ids] for ids in (self.ranking.best, self._recent))
        known = self._read_statuses(session, {*paused, *best, *recent})
        live = runners.live_runners(session, key)
        workers = (worker for runner in live for worker in runner.workers)
        last = runners.last_to_time_out(live)
        names = attrs.metric_names(study_rows.system_attrs.get(session, key.study_id))
        directions = study_rows.directions_of(session, key.study_id)
        return Overview(
            paused=tuple(known[mark] for mark in paused if mark in known),
            study=key.name,
            directions=tuple(direction.name.lower() for direction in directions),
            metric_names=names,
            budget=budget,
            epochs_spent=epochs_spent(session, key),
            timeout_seconds=last.timeout_seconds if last else None,
            seconds_left=last.seconds_left if last else None,
            counts=counts,
            best=tuple(known[mark] for mark in best if mark in known),
            workers=tuple(sorted(workers, key=lambda worker: worker.id)),
            recent=tuple(known[mark] for mark in recent if mark in known),
        )

    def _read_statuses(self, session: Session, wanted: set[_Mark]) -> dict[_Mark, TrialStatus]:
        news = dict(wanted - self._statuses.keys())
        self._statuses = {mark: each for mark, each in self._statuses.items() if mark in wanted}
        for trial in read_trials(session, news):
            status, trial_id = trial_status(trial), trial_id_of(trial)
            if news[trial_id] is None or status.outcome == "paused":  # It may just have resumed.
                self._statuses[trial_id, news[trial_id]] = status
        return self._statuses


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
    complete = "JOIN trials USING (trial_id) WHERE study_id = :id AND state = 'COMPLETE'"
    values = f"SELECT trial_id, objective, value, value_type FROM trial_values {complete}"
    constraints = f"""SELECT trial_id, "key", value_json FROM trial_system_attributes {complete}
        AND "key" LIKE :keys"""
    losses: dict[int, list[float]] = {}
    for trial_id, objective, value, kind in session.all(values, id=study_id):
        row = losses.setdefault(trial_id, [0.0] * len(signs))
        row[objective] = signs[objective] * load_float(value, kind)
    broken = {
        trial_id
        for trial_id, key, text in session.all(constraints, id=study_id, keys="constraints%")
        if key.partition(":")[0] == "constraints" and _is_broken(json.loads(text))
    }
    ordered = sorted(losses, key=lambda trial_id: (losses[trial_id], trial_id))
    feasible = [trial_id for trial_id in ordered if trial_id not in broken]
    best = [feasible[place] for place in best_places([losses[id_] for id_ in feasible])]
    chosen = set(best)
    return Ranking(
        best=best,
        others=[trial_id for trial_id in feasible if trial_id not in chosen],
        infeasible=[trial_id for trial_id in ordered if trial_id in broken],
    )


def _is_broken(constraint: float | list[float] | None) -> bool:
    parts = constraint if isinstance(constraint, list) else [constraint or 0.0]
    return any(part > 0 for part in parts)


def best_places(losses: Sequence[list[float]]) -> list[int]:
    """Among sorted rows of losses: the first, or for several objectives the Pareto front."""
    if losses and len(losses[0]) == 1:
        return [0]
    places, points, front = np.arange(len(losses)), np.array(losses), []
    while len(places):  # The first that remains is never dominated.
        front.append(int(places[0]))
        keep = (points[1:] < points[0]).any(axis=1) | (points[1:] == points[0]).all(axis=1)
        places, points = places[1:][keep], points[1:][keep]
    return front
