"""The policy's view of a study, and its only way into the storage.

Everything remembered here is a function of the stored trials, whatever order they were seen in.
"""

from __future__ import annotations

import threading
from bisect import insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from optuna import Study
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import (
    constraints_of,
    is_feasible,
    storage_of,
    study_id_of,
    trial_id_of,
)
from .curves import TrialCurve, curve_of

T = TypeVar("T")

# Only the newest and the best trials are looked at, so that a trial's cost stays level.
NEWEST = 300
BEST = 20


@dataclass(frozen=True, kw_only=True)
class History:
    """A study's trials, less the one that is asking."""

    records: list[TrialCurve]  # The newest, the best and the running ones, by number.
    running: list[TrialCurve]
    best: list[TrialCurve]  # The best feasible COMPLETE trials, best first.
    trials: int
    constrained: bool
    _memo: dict[Hashable, Any]

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """``compute()``, which must depend on nothing but this history and ``key``."""
        if key not in self._memo:
            self._memo[key] = compute()
        return cast(T, self._memo[key])


class _HistoryCache:
    """Reads each finished trial once."""

    def __init__(self) -> None:
        self._seen = 0  # Trials are listed by number, and only ever added.
        self._open: list[int] = []
        self._anchor: tuple[int, FrozenTrial] | None = None
        self._newest: list[TrialCurve] = []
        self._best: list[TrialCurve] = []
        self._running: dict[int, TrialCurve] = {}
        self._trials = 0
        self._constrained = False
        self._last: History | None = None

    def describes(self, trials: list[FrozenTrial]) -> bool:
        """False once the study was deleted and its id given to another."""
        if len(trials) < self._seen:
            return False
        if self._anchor is None:
            return True
        index, anchor = self._anchor
        return trials[index].datetime_complete == anchor.datetime_complete

    def history(self, trials: list[FrozenTrial], sign: int, asking: int) -> History:
        news, self._open = [*self._open, *range(self._seen, len(trials))], []
        self._seen = len(trials)
        running = {}
        for index in news:
            trial = trials[index]
            if trial.state.is_finished():
                self._add(curve_of(trial, sign))
                self._anchor, self._last = (index, trial), None
                continue
            self._open.append(index)
            if trial.state == TrialState.RUNNING and trial.number != asking and trial.params:
                known = self._running.get(index)
                same = known is not None and _is_unchanged(known.trial, trial)
                running[index] = known if known and same else curve_of(trial, sign)
        if self._last is None or running != self._running:
            self._running = running
            self._last = self._snapshot(list(running.values()))
        return self._last

    def _add(self, record: TrialCurve) -> None:
        self._trials += 1
        self._constrained |= bool(constraints_of(record.trial))
        insort(self._newest, record, key=lambda other: other.trial.number)
        del self._newest[:-NEWEST]
        if record.value is not None and is_feasible(record.trial):
            insort(self._best, record, key=lambda other: (other.value, other.trial.number))
            del self._best[BEST:]

    def _snapshot(self, running: list[TrialCurve]) -> History:
        records = {*self._newest, *self._best, *running}
        return History(
            records=sorted(records, key=lambda record: record.trial.number),
            running=running,
            best=self._best.copy(),
            trials=self._trials + len(running),
            constrained=self._constrained,
            _memo={},
        )


def _is_unchanged(old: FrozenTrial, new: FrozenTrial) -> bool:
    return (
        old.intermediate_values == new.intermediate_values
        and old.params == new.params
        and old.user_attrs == new.user_attrs
    )


# Kept beside the storage, not in the sampler or pruner: they share it, and stay picklable.
_caches: WeakKeyDictionary[BaseStorage, dict[int, _HistoryCache]] = WeakKeyDictionary()
_lock = threading.Lock()


def sign_of(study: Study) -> int:
    return -1 if study.direction == StudyDirection.MAXIMIZE else 1


def read_history(study: Study, trial: FrozenTrial) -> History:
    storage, study_id = storage_of(study), study_id_of(study)
    with _lock:
        # Not study.get_trials: under Hyperband that hides the other brackets.
        trials = storage.get_all_trials(study_id, deepcopy=False)
        caches = _caches.setdefault(storage, {})
        if study_id not in caches or not caches[study_id].describes(trials):
            caches[study_id] = _HistoryCache()
        return caches[study_id].history(trials, sign_of(study), trial.number)


def counts_trials(study: Study) -> bool:
    """Whether the runner has given the study a budget of trials and none of epochs."""
    budget = storage_of(study).get_study_system_attrs(study_id_of(study)).get(attrs.BUDGET) or {}
    return bool(budget.get("trials")) and not budget.get("epochs")


def write_reason(study: Study, trial: FrozenTrial, reason: str) -> None:
    storage_of(study).set_trial_user_attr(trial_id_of(trial), attrs.REASON, reason)
