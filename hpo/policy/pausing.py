"""Chooses between going on with a trial, resuming a paused one and starting a new one.

A trial runs while its promise is above that of a new trial, and is paused when it is not. A free
worker resumes the most promising paused trial on the same terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from optuna import Study
from optuna.trial import FrozenTrial

from ...trials.context import Decision
from . import rules
from .curves import TrialCurve
from .history import History, read_curve, read_history
from .model import Model, model_of, promises
from .pruner import counts_trials, max_epochs_of, planned_epochs, reason_to_prune
from .rules import is_too_close_to_call

DEFAULT_MAX_PAUSED = 50
EARLIER_SETTINGS = 3  # How many of an earlier study's best settings are worth queueing.

# Added to a trial's promise:
STAY = 0.1  # while it runs, so that a close call does not cost a resume,
CLOSING = 0.5  # and when the budget leaves no room for a new trial to complete.
SET_UP = 1.2  # The weight of what a start or a resume takes, under a limit of time.

UNREACHABLE = "no worker could reach its checkpoint"
FIRST_RESULT = 18  # After this many trials, the leader is completed if none has been.


@dataclass(frozen=True, kw_only=True)
class BudgetLeft:
    trials: int | None = None  # The new trials that may still start.
    epochs: int | None = None  # It may be zero or less.
    seconds: float | None = None
    workers: int = 1
    # Only under a limit of time: what this worker has measured so far.
    epoch_seconds: float | None = None
    start_seconds: float | None = None  # From one trial's last epoch to a new trial's first.
    resume_seconds: float | None = None


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    reason: str | None = None
    # With PAUSE: paused trials to end first, so that the bound holds at every moment.
    prune: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Plan:
    resume: int | None = None  # None: start a new trial if the budget has room.
    prune: Mapping[int, str] = field(default_factory=dict)  # Paused trials to end, with reasons.


class PauseScheduler:
    """Its answers depend only on the stored trials and on the budget that it is given."""

    def __init__(self, max_paused: int = DEFAULT_MAX_PAUSED) -> None:
        if max_paused < 0:
            raise ValueError(f"max_paused must be 0 or more, not {max_paused}.")
        self._max_paused = max_paused

    def on_result(self, study: Study, trial: FrozenTrial, budget: BudgetLeft) -> Ruling:
        """What to do with a running trial after its latest report."""
        if self._max_paused == 0 or _is_spent(budget):
            reason = reason_to_prune(study, trial, study.pruner)
            return Ruling(Decision.PRUNE if reason else Decision.CONTINUE, reason)
        record, max_epochs = read_curve(study, trial), max_epochs_of(study.pruner)
        if not rules.needs_verdict(record, record.planned or max_epochs):
            return Ruling(Decision.CONTINUE)
        history = read_history(study, trial)
        planned = planned_epochs(record, history, max_epochs)
        if reason := rules.dead_end(record, history, planned):
            return Ruling(Decision.PRUNE, reason)
        if not record.is_at_rung or record.diverged or rules.is_spared(record, history, planned):
            return Ruling(Decision.CONTINUE)

        model = model_of(history, max_epochs, record)
        if model.rungs.is_past_last_rung(record.epoch):
            return Ruling(Decision.CONTINUE)
        worth = _worth(study, history, model, budget, record)
        if worth[record] + STAY >= 0:
            return Ruling(Decision.CONTINUE)
        if not _has_room(budget):
            if history.best:
                return Ruling(Decision.PRUNE, rules.unlikely(record, history))
            if max(worth.values()) < 0:
                return Ruling(Decision.CONTINUE)  # There is nothing better to do.
        surplus = self._surplus(worth, history, model)
        if record.number in surplus:
            return Ruling(Decision.PRUNE, surplus[record.number])
        return Ruling(Decision.PAUSE, rules.ranking(record, history), surplus)

    def next_work(self, study: Study, budget: BudgetLeft, reachable: Callable[[int], bool]) -> Plan:
        """What a free worker is to do. ``reachable`` says whose checkpoint it can load."""
        history = read_history(study)
        if not history.paused:
            return Plan()
        if _is_spent(budget):
            return Plan(prune={r.number: "paused when the budget ran out" for r in history.paused})
        for blank in (record.number for record in history.paused if not record.reports):
            # Its curve is gone, so there is nothing to judge it by.
            return Plan(resume=blank) if reachable(blank) else Plan(prune={blank: UNREACHABLE})
        model = model_of(history, max_epochs_of(study.pruner))
        worth = _worth(study, history, model, budget)

        must_finish_one = not (_has_room(budget) or history.best)
        hopeful = [r for r in _best_first(worth) if worth[r] >= 0 or must_finish_one]
        chosen = next((record for record in hopeful if reachable(record.number)), None)
        if chosen is not None:
            del worth[chosen]
        if chosen is not None or _has_room(budget):
            resume = None if chosen is None else chosen.number
            return Plan(resume=resume, prune=self._surplus(worth, history, model))

        # The study is ending. A worker that is still busy may be able to reach the hopeful ones.
        prune = {r.number: rules.unlikely(r, history) for r in worth if r not in hopeful}
        if not history.running:
            prune |= {r.number: UNREACHABLE for r in hopeful}
        return Plan(prune=prune)

    def _surplus(
        self, worth: dict[TrialCurve, float], history: History, model: Model
    ) -> dict[int, str]:
        """Past the bound, those with the least chance of being the best are given up."""

        def hope(record: TrialCurve) -> tuple[float, bool, float]:
            row = model.rows[record.number]
            leads = model.rungs.ranks[model.rungs.depths[row], row] == 0 and record.stalled == 0
            return max(worth[record], 0), leads, model.chances[row]

        if len(worth) <= self._max_paused:
            return {}
        surplus = sorted(_best_first(worth), key=hope, reverse=True)[self._max_paused :]
        why = f"the least hopeful with {self._max_paused} others paused"
        return {
            record.number: f"{rules.ranking(record, history)}, {why}"
            for record in surplus
            if worth[record] < math.inf
        }


def _worth(
    study: Study,
    history: History,
    model: Model,
    budget: BudgetLeft,
    asking: TrialCurve | None = None,
) -> dict[TrialCurve, float]:
    """For the paused trials and the asking one: their promise, with what the budget adds to it."""
    records = [record for record in (*history.paused, asking) if record and record.reports]
    trials, counted = history.trials + bool(asking), counts_trials(history, study.pruner)
    start, resume = _set_up_epochs(budget)
    turns_left = _epochs_left(budget) / (model.horizon + resume) / max(budget.workers, 1)
    closing = not _has_room(budget) or turns_left <= 1

    values = promises(records, history, model, trials=trials, counted=counted)
    values += CLOSING * closing + SET_UP * math.log1p(start)
    worth = dict(zip(records, values.tolist(), strict=True))
    for record in records:
        if record is not asking:  # The next rung is about 0.6 times its epochs further on.
            worth[record] -= SET_UP * math.log1p(resume / max(0.6 * record.epoch, 1))
        if closing and (rules.leads(record, history) or is_too_close_to_call(record, history)):
            worth[record] = max(worth[record], 0)
        if record.is_protected or rules.has_beaten(record, history):
            worth[record] = math.inf

    is_late = turns_left <= 3 or (budget.trials is not None and budget.trials <= 1.7 * trials)
    if not history.best and (is_late or trials * (1 + start) >= FIRST_RESULT):
        leader = min(records + history.running, key=lambda record: (record.best, record.number))
        if leader in worth:
            worth[leader] = math.inf
    return worth


def _best_first(worth: dict[TrialCurve, float]) -> list[TrialCurve]:
    return sorted(worth, key=lambda record: (-worth[record], record.best, record.number))


def _has_room(budget: BudgetLeft) -> bool:
    return budget.trials is None or budget.trials > 0


def _is_spent(budget: BudgetLeft) -> bool:
    return any(left is not None and left <= 0 for left in (budget.epochs, budget.seconds))


def _set_up_epochs(budget: BudgetLeft) -> tuple[float, float]:
    """What a start and a resume cost. Until one is measured, a resume costs what a start does."""
    if not budget.epoch_seconds:
        return 0.0, 0.0
    start = budget.start_seconds or 0.0
    resume = start if budget.resume_seconds is None else budget.resume_seconds
    return start / budget.epoch_seconds, resume / budget.epoch_seconds


def _epochs_left(budget: BudgetLeft) -> float:
    left = math.inf if budget.epochs is None else budget.epochs
    if budget.seconds is not None and budget.epoch_seconds:
        left = min(left, budget.workers * budget.seconds / budget.epoch_seconds)
    return left
