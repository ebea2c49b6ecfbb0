"""One study's trials in memory, brought up to date by reading only what may have changed.

Stock Optuna writes to the same tables and leaves no change log. But a trial that has ended never
changes, so it is read once; the others are read only for a caller who asks for their state.
A worker also reads a paused trial only once for each pause, and a queued one once in all.
"""

import json
import threading
from bisect import bisect_left, insort
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.trial import FrozenTrial, TrialState

from .. import attrs
from ..attrs import Outcome
from ..optuna_private import trial_id_of
from ..sql.connection import Row, Session
from ..sql.tables import HAS_ENDED, IS_WAITING
from . import study_rows
from .trial_rows import HEADS, build_trials, first_distribution, read_trials

States = frozenset[TrialState]
OPEN = frozenset({TrialState.RUNNING, TrialState.WAITING})
EVERY = frozenset(TrialState)
ENDED = EVERY - OPEN

_OPEN_NAMES = {state.name for state in OPEN}
_BATCH = 500

_HEADS = f"{HEADS} WHERE study_id = :study_id"
_POLL = f"""{_HEADS} AND state = 'RUNNING'
    UNION ALL {_HEADS} AND {HAS_ENDED} AND trial_id >= :anchor
    UNION ALL {_HEADS} AND state = 'WAITING'"""
_POLL_UP_TO_QUEUE = f"""{_POLL} AND trial_id <= COALESCE((
    SELECT q.trial_id FROM trials q WHERE study_id = :study_id AND number >= :number
    AND {IS_WAITING} AND datetime_start IS NULL ORDER BY number LIMIT 1), 2147483647)"""
_QUEUED_AFTER = f"{_HEADS} AND state = 'WAITING' AND trial_id > :last ORDER BY trial_id"
_CURVE_MARKS = """SELECT trial_id, count(*), max(trial_intermediate_value_id)
    FROM trial_intermediate_values WHERE trial_id IN IDS GROUP BY trial_id"""
_PAUSE_MARKS = f"""SELECT s.trial_id, s.value_json
    FROM trial_system_attributes s JOIN trial_user_attributes o ON o.trial_id = s.trial_id
    WHERE s.trial_id IN IDS AND s.key = '{attrs.PAUSED_AT}' AND o.key = '{attrs.OUTCOME}'"""


def as_states(states: Container[TrialState] | None) -> States:
    return frozenset(state for state in TrialState if states is None or state in states)


class StudyCache:
    """``refresh`` runs under the database's lock; ``trials`` never waits for the database."""

    def __init__(self, study_id: int, *, keeps_waiting: bool = False) -> None:
        """With ``keeps_waiting``, attributes that others give a waiting trial are seen late."""
        self._study_id, self._keeps_waiting = study_id, keeps_waiting
        self._lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        with self._lock:
            self._ended: dict[int, FrozenTrial] = {}
            self._views: dict[States, list[FrozenTrial]] = {}
            self._open: dict[int, FrozenTrial] = {}
            self._queue: list[FrozenTrial] = []
        self._queue_start: int | None = None  # The id of the first trial that never started.
        self._open_ids: set[int] = set()
        self._curve_marks: dict[int, Row] = {}
        self._distributions: dict[str, BaseDistribution] = {}
        self._anchor: Row | None = None  # The row of the ended trial with the highest id before it.

    def trials(
        self, states: States, own: FrozenTrial | None = None, *, queue: bool = True
    ) -> list[FrozenTrial]:
        """In order of number. ``own`` replaces the stored copy of a running trial.

        Without ``queue``, the list may leave out the last trials, if they never started.
        """
        with self._lock:
            ended = states & ENDED
            if ended not in self._views:
                chosen = (trial for trial in self._ended.values() if trial.state in ended)
                self._views[ended] = sorted(chosen, key=trial_id_of)
            found = self._views[ended].copy()
            unfinished, queued, start = self._open, self._queue, self._queue_start
            if own is not None and trial_id_of(own) not in self._ended:
                unfinished = unfinished | {trial_id_of(own): own}
        _merge(found, (trial for trial in unfinished.values() if trial.state in states))
        if start is None or TrialState.WAITING not in states:
            return found
        cut = bisect_left(found, start, key=trial_id_of)
        if cut == len(found):
            return found + queued if queue else found
        # Trials were added or ended behind the head of the queue, which is rare.
        by_id = {trial_id_of(trial): trial for trial in (*queued, *found[cut:])}
        return found[:cut] + [by_id[id_] for id_ in sorted(by_id)]

    def refresh(self, session: Session, states: States, *, queue: bool = True) -> None:
        anchor = self._anchor
        poll = _POLL_UP_TO_QUEUE if self._keeps_waiting else _POLL
        anchor_id, number = anchor[:2] if anchor else (0, 0)
        heads = session.all(poll, study_id=self._study_id, anchor=anchor_id, number=number)
        if anchor and anchor not in heads:
            # The study was deleted; SQLite may since have given its ids to another.
            self._forget()
            self.refresh(session, states, queue=queue)
            return
        if not heads:
            study_rows.name_of(session, self._study_id)
        unstarted = (head[0] for head in heads if head[2:4] == (TrialState.WAITING.name, None))
        start = max(unstarted, default=None) if self._keeps_waiting else None
        unfinished = [head for head in heads if head[2] in _OPEN_NAMES and head[0] != start]
        open_ids = {head[0] for head in unfinished}
        ended = [head for head in heads if head[2] not in _OPEN_NAMES]
        news = ({head[0] for head in ended} | self._open_ids) - open_ids
        self._add_ended(session, sorted(i for i in news if i not in self._ended))
        self._open_ids = open_ids
        before_queue = (head for head in ended if start is None or head[0] < start)
        self._anchor = max(before_queue, default=None, key=lambda head: head[0])
        wanted = [head for head in unfinished if TrialState[head[2]] in states]
        if wanted or self._open:
            self._reload_open(session, wanted, states)
        queued = self._queue[bisect_left(self._queue, start, key=trial_id_of) :] if start else []
        has_later = start is not None and any(head[0] > start for head in heads)
        if start and (has_later or (queue and TrialState.WAITING in states)):
            last = trial_id_of(queued[-1]) if queued else start - 1
            more = session.all(_QUEUED_AFTER, study_id=self._study_id, last=last)
            queued += build_trials(session, more, curves_of=())
        with self._lock:
            self._queue, self._queue_start = queued, start

    def forget_curve(self, trial_id: int) -> None:
        """A report that replaces another leaves the curve's mark as it was."""
        self._curve_marks.pop(trial_id, None)

    def check_distribution(
        self, read: Callable[[Callable[[Session], Any]], Any], name: str, wanted: BaseDistribution
    ) -> None:
        """Optuna's rule: within a study, a parameter keeps its kind and its choices."""
        stored = partial(first_distribution, study_id=self._study_id, name=name)
        if known := self._distributions.get(name) or read(stored):
            self._distributions[name] = known
            check_distribution_compatibility(known, wanted)

    def _add_ended(self, session: Session, trial_ids: list[int]) -> None:
        for start in range(0, len(trial_ids), _BATCH):
            found = read_trials(session, trial_ids[start : start + _BATCH])
            batch = [trial for trial in found if trial.state in ENDED]
            with self._lock:
                self._ended |= {trial_id_of(trial): trial for trial in batch}
                self._open = {i: t for i, t in self._open.items() if i not in self._ended}
                for states, view in self._views.items():
                    _merge(view, (trial for trial in batch if trial.state in states))

    def _reload_open(self, session: Session, heads: list[Row], states: States) -> None:
        unchanged = self._still_paused(session, heads) if self._keeps_waiting else set()
        heads = [head for head in heads if head[0] not in unchanged]
        ids = [head[0] for head in heads]
        marks = {row[0]: row for row in session.among(_CURVE_MARKS, ids)}
        same = {i for i in marks if i in self._open and marks[i] == self._curve_marks.get(i)}
        fresh = build_trials(session, heads, curves_of=marks.keys() - same)
        for trial in fresh:
            if trial_id_of(trial) in same:
                trial.intermediate_values = self._open[trial_id_of(trial)].intermediate_values
        kept = {
            i: trial
            for i, trial in self._open.items()
            if i in unchanged or (i in self._open_ids and trial.state not in states)
        }
        with self._lock:
            self._open = kept | {trial_id_of(trial): trial for trial in fresh}
        old_marks = {i: mark for i, mark in self._curve_marks.items() if i in kept}
        self._curve_marks = old_marks | marks

    def _still_paused(self, session: Session, heads: list[Row]) -> set[int]:
        """Those that have not run since they were read. Each pause is at a later epoch."""
        waiting = [head[0] for head in heads if head[2] == TrialState.WAITING.name]
        known = {
            i: self._open[i].system_attrs.get(attrs.PAUSED_AT)
            for i in waiting
            if i in self._open and self._open[i].user_attrs.get(attrs.OUTCOME) == Outcome.PAUSED
        }
        return {i for i, text in session.among(_PAUSE_MARKS, known) if json.loads(text) == known[i]}


def _merge(ordered: list[FrozenTrial], more: Iterable[FrozenTrial]) -> None:
    for trial in more:
        insort(ordered, trial, key=trial_id_of)
