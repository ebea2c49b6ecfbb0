"""The policy's view of a study, and its only way into the storage.

Everything remembered here is a function of the stored trials, whatever order they were seen in.
"""

from __future__ import annotations

import threading
from bisect import insort
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from statistics import median
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from optuna import Study
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import storage_of, study_id_of, trial_id_of
from ...storage.optuna_storage import trials_before_queue
from .curves import Seconds, TrialCurve, is_paused, seconds_of

T = TypeVar("T")

# Only the newest and the best trials are looked at, so that a trial's cost stays level.
NEWEST = 400
BEST = 20
TIMED = 40
DRAWING = 8  # An older trial without parameters is taken to be what a killed process left behind.

EARLIER_SETTINGS = 3  # How many of an earlier study's best settings are worth queueing.

_number = attrgetter("number")


@dataclass(frozen=True, kw_only=True)
class History:
    """A study's trials, less the one that is asking."""

    records: list[TrialCurve]  # The newest, the best, the running and the paused ones, by number.
    running: list[TrialCurve]
    paused: list[TrialCurve]
    best: list[TrialCurve]  # The best feasible COMPLETE trials and the Pareto front, best first.
    discrete: list[FrozenTrial]  # All that have no continuous parameter, however old, by number.
    earlier: list[TrialCurve]  # The records of the study that this one starts from.
    trials: int  # Without the finished ones that are infeasible.
    drawing: int  # Trials that began just before the asking one, and have no parameters yet.
    asking_seconds: Seconds
    constrained: bool
    counts_trials: bool  # Whether the runner has set a budget of trials and none of epochs.
    pauses_no_more: bool
    _memo: dict[str, tuple[object, Any]]

    def can_compete(self, record: TrialCurve) -> bool:
        """Whether others may lose to it. A running trial may yet turn out infeasible."""
        is_unchecked = self.constrained and record in self.running and not record.constraints
        return record.is_feasible and not is_unchecked

    def rivals_of(self, record: TrialCurve, among: list[TrialCurve]) -> Iterator[TrialCurve]:
        """Those that keep it from winning, or off the Pareto front, if their curve is better."""
        for other in among:
            if other.could_dominate(record) and self.can_compete(other) and other is not record:
                yield other

    def leader_for(self, record: TrialCurve) -> TrialCurve | None:
        """The completed trial that it has to beat."""
        return next((best for best in self.best if best.could_dominate(record)), None)

    @cached_property
    def curves_mislead(self) -> bool:
        """As when trials report their loss and return their accuracy. Only results count then."""
        return bool(self.best) and all(best.runs_backwards for best in self.best)

    @cached_property
    def usual_seconds(self) -> Seconds:
        """The medians over the latest trials, the asking one included."""
        timed = [record.seconds for record in self.records[-TIMED:]]
        columns = zip(self.asking_seconds, *timed, strict=True)
        return Seconds(*(median([*filter(None, column)] or [0.0]) for column in columns))

    def memo(self, name: str, key: object, compute: Callable[[], T]) -> T:
        """``compute()``, which must depend on ``key`` alone. The study keeps the latest result."""
        known = self._memo.get(name)
        if known is None or known[0] != key:
            known = self._memo[name] = key, compute()
        return cast(T, known[1])


class _HistoryCache:
    """Reads each finished trial once, and each report of the others once."""

    def __init__(self, signs: tuple[int, ...]) -> None:
        self.signs = signs
        self.earlier: tuple[object, list[TrialCurve]] = None, []  # With the study's name.
        self._seen = 0  # Trials are listed by number, and only ever added.
        self._open: list[int] = []
        self._anchor: tuple[int, FrozenTrial] | None = None
        self._unfinished: dict[int, TrialCurve] = {}  # Each one's latest reading.
        self._newest: list[TrialCurve] = []
        self._best: list[TrialCurve] = []
        self._discrete: list[TrialCurve] = []
        self._trials = 0
        self._constrained = False
        self._memo: dict[str, tuple[object, Any]] = {}

    def describes(self, trials: list[FrozenTrial]) -> bool:
        """False once the study was deleted and its id given to another."""
        if len(trials) < self._seen:
            return False
        if self._anchor is None:
            return True
        index, anchor = self._anchor
        return trials[index].datetime_complete == anchor.datetime_complete

    def curve(self, trial: FrozenTrial) -> TrialCurve:
        last = self._unfinished.get(trial.number)
        # A running trial is always read again: its object may be changed in place.
        if last is None or last.trial is not trial or trial.state != TrialState.WAITING:
            last = self._unfinished[trial.number] = TrialCurve(trial, self.signs, last)
        return last

    def history(
        self, trials: list[FrozenTrial], asking: FrozenTrial | None, stored: Mapping[str, Any]
    ) -> History:
        """``stored`` has the study's system attributes."""
        budget = stored.get(attrs.BUDGET) or {}
        news, self._open = [*self._open, *range(self._seen, len(trials))], []
        self._seen = len(trials)
        running, paused, drawing = [], [], 0
        for index in news:
            trial = trials[index]
            if trial.state.is_finished():
                # From its start, since another worker may have run it again in the meantime.
                self._unfinished.pop(trial.number, None)
                self._add(TrialCurve(trial, self.signs))
                self._anchor = index, trial
                continue
            self._open.append(index)
            if asking and trial.number == asking.number:
                continue
            if is_paused(trial):
                paused.append(self.curve(trial))
            elif trial.state == TrialState.RUNNING and (trial.params or trial.intermediate_values):
                running.append(self.curve(trial))
            elif trial.state == TrialState.RUNNING and asking:
                drawing += 0 < asking.number - trial.number < DRAWING
        unfinished = running + paused
        discrete = self._discrete + [record for record in unfinished if record.is_discrete]
        return History(
            records=sorted({*self._newest, *self._best, *unfinished}, key=_number),
            running=running,
            paused=paused,
            best=self._best.copy(),
            discrete=_whole_settings(discrete),
            earlier=self.earlier[1],
            trials=self._trials + len(unfinished),
            drawing=drawing,
            asking_seconds=seconds_of(asking) if asking else Seconds(0, 0, 0),
            constrained=self._constrained or any(record.constraints for record in unfinished),
            counts_trials=bool(budget.get("trials")) and not budget.get("epochs"),
            pauses_no_more=bool(stored.get(attrs.NO_PAUSING)),
            _memo=self._memo,
        )

    def _add(self, record: TrialCurve) -> None:
        self._trials += record.is_feasible
        self._constrained |= bool(record.constraints)
        insort(self._newest, record, key=_number)
        del self._newest[:-NEWEST]
        if record.is_discrete:
            self._discrete.append(record)
        if record.value is not None and record.is_feasible:
            insort(self._best, record, key=lambda other: (other.value, other.number))
            self._best[BEST:] = [
                late
                for place, late in enumerate(self._best[BEST:], BEST)
                if not any(better.could_dominate(late) for better in self._best[place - 1 :: -1])
            ]


def _whole_settings(records: list[TrialCurve]) -> list[FrozenTrial]:
    """A trial may have failed before it had asked for all its parameters."""
    whole = {record.ranges for record in records if record.reports or not record.failed}
    return sorted((record.trial for record in records if record.ranges in whole), key=_number)


# Kept beside the storage, not in the sampler or pruner: they share it, and stay picklable.
_caches: WeakKeyDictionary[BaseStorage, dict[int, _HistoryCache]] = WeakKeyDictionary()
_lock = threading.Lock()


def _signs(directions: list[StudyDirection]) -> tuple[int, ...]:
    return tuple(-1 if direction == StudyDirection.MAXIMIZE else 1 for direction in directions)


def _cache_of(study: Study, trials: list[FrozenTrial] | None = None) -> _HistoryCache:
    caches, study_id = _caches.setdefault(storage_of(study), {}), study_id_of(study)
    cache, signs = caches.get(study_id), _signs(study.directions)
    if cache is None or cache.signs != signs or not (trials is None or cache.describes(trials)):
        cache = caches[study_id] = _HistoryCache(signs)
    return cache


def read_curve(study: Study, trial: FrozenTrial) -> TrialCurve:
    """It does not look at the database, and its cost does not grow with the curve."""
    with _lock:
        return _cache_of(study).curve(trial)


def read_history(study: Study, asking: FrozenTrial | None = None) -> History:
    storage, study_id = storage_of(study), study_id_of(study)
    with _lock:
        # Not study.get_trials: under Hyperband that hides the other brackets.
        trials = trials_before_queue(storage, study_id)
        stored = storage.get_study_system_attrs(study_id)
        cache = _cache_of(study, trials)
        if (name := stored.get(attrs.FROM)) != cache.earlier[0]:
            cache.earlier = name, _read_earlier(storage, name)
        return cache.history(trials, asking, stored)


def _read_earlier(storage: BaseStorage, name: object) -> list[TrialCurve]:
    try:
        study_id = storage.get_study_id_from_name(str(name))
        directions = storage.get_study_directions(study_id)
        trials = storage.get_all_trials(study_id, deepcopy=False)
    except KeyError:  # It has been deleted.
        return []
    return _HistoryCache(_signs(directions)).history(trials, None, {}).records


def write_reason(study: Study, trial: FrozenTrial, reason: str) -> None:
    storage_of(study).set_trial_user_attr(trial_id_of(trial), attrs.REASON, reason)
