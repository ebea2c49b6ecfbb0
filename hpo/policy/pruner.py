"""The default pruner."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from optuna import Study
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

from ...trials.context import Decision
from . import rules
from .curves import TrialCurve
from .history import History, read_curve, read_history, write_reason
from .model import horizon_of, model_of
from .priority import Comparison, age_of

# A prune cannot be undone, so it takes a priority below zero by a margin. That is widest early on,
# when the model knows least.
MARGIN = 1.0  # At 50 trials.
COUNTED_MARGIN = 0.1  # In its place when trials are counted, which adds much to the priority.
NARROWING = 0.7
FRONT = 0.8  # The weight of a trial's share of the Pareto front.


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    reason: str | None = None
    # With PAUSE: paused trials to end first, so that the bound holds at every moment.
    prune: Mapping[int, str] = field(default_factory=dict)


CONTINUE = Ruling(Decision.CONTINUE)


class CurvePruner(BasePruner):
    """Stops trials that are infeasible, have stalled, or are unlikely to beat the study's best.

    A trial that has beaten the study's best, or leads at its epoch and is still improving, is
    never pruned. A pruned trial's user attribute ``yard:reason`` says why it was. With several
    objectives, see ``trialyard.set_objective``.

    Args:
        max_epochs: How long a trial runs when nothing stops it, in the steps that it reports.
            Without it, the pruner goes by what ``observe`` was told, or by the longest curve.
        count_trials: True to get the most from a given number of trials, False from a given
            number of epochs. By default it is true under ``trialyard run --trials N`` without
            ``--total-epochs``, and false elsewhere.
    """

    knows_objectives = True  # It finds out itself what a curve belongs to, and how it improves.

    def __init__(self, max_epochs: int | None = None, *, count_trials: bool | None = None) -> None:
        if max_epochs is not None:
            if isinstance(max_epochs, bool) or not isinstance(max_epochs, int | np.integer):
                raise TypeError(f"max_epochs must be an integer or None, not {max_epochs!r}.")
            if max_epochs < 1:
                raise ValueError(f"max_epochs must be 1 or more, or None, not {max_epochs}.")
        self._max_epochs = None if max_epochs is None else int(max_epochs)
        self._count_trials = count_trials

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        reason = prune_or_continue(study, trial, self).reason
        if reason is not None:
            write_reason(study, trial, reason)
        return reason is not None


def max_epochs_of(pruner: BasePruner) -> int | None:
    return pruner._max_epochs if isinstance(pruner, CurvePruner) else None  # noqa: SLF001


def counts_trials(history: History, pruner: BasePruner) -> bool:
    told = pruner._count_trials if isinstance(pruner, CurvePruner) else None  # noqa: SLF001
    return history.counts_trials if told is None else told


def judge(
    study: Study,
    trial: FrozenTrial,
    pruner: BasePruner,
    at_rung: Callable[[TrialCurve, History], Ruling],
) -> Ruling:
    """Apply the rules to a trial's latest report, and leave it to ``at_rung`` if none decides."""
    record = read_curve(study, trial)
    if planned := record.planned or max_epochs_of(pruner):
        planned = record.epoch_at(planned)
    if not rules.needs_verdict(record, planned):
        return CONTINUE
    history = read_history(study, trial)
    if history.curves_mislead and record.is_feasible and not record.diverged:
        return CONTINUE
    if not planned:
        usual = horizon_of(history.records, None)
        if record.epoch == usual and history.best and record.best < math.inf and record.is_feasible:
            return CONTINUE  # Its epochs seem to be paid for.
        planned = max(usual, record.epoch)
    if reason := rules.dead_end(record, history, planned):
        return Ruling(Decision.PRUNE, reason)
    if not record.is_at_rung or record.diverged or rules.is_spared(record, history, planned):
        return CONTINUE
    return CONTINUE if rules.has_beaten(record, history) else at_rung(record, history)


def prune_or_continue(study: Study, trial: FrozenTrial, pruner: BasePruner) -> Ruling:
    """The ruling on a trial that cannot be paused."""

    def at_rung(record: TrialCurve, history: History) -> Ruling:
        if rules.leads(record, history):
            return CONTINUE
        counted = counts_trials(history, pruner)
        if not history.best:
            if counted or not _trails_running(record, history):
                return CONTINUE
            why = "is not in the best third, and a running trial is ahead"
            return Ruling(Decision.PRUNE, f"{rules.standing(record)} {why}")
        if not any(best.reports for best in history.best):
            return CONTINUE
        if counted and rules.is_too_close_to_call(record, history):
            return CONTINUE
        model = model_of(history, max_epochs_of(pruner), record)
        if model.rungs.is_past_last_rung(record.epoch):
            return CONTINUE
        trials = history.trials + 1
        (priority,) = Comparison([record], history, model).priorities(trials, counted, FRONT)
        margin = COUNTED_MARGIN if counted else MARGIN
        margin -= NARROWING * math.log(age_of(history, trials, counted=False) / 50)
        if priority + margin >= 0:
            return CONTINUE
        return Ruling(Decision.PRUNE, rules.unlikely(record, history))

    return judge(study, trial, pruner, at_rung)


def _trails_running(record: TrialCurve, history: History) -> bool:
    """Before any trial is complete, the best running one is left to complete."""
    # That one may yet fail, or be what a killed process left behind.
    if record.number % 100 == 4:
        return False
    place, places = rules.rank(record, history)
    is_led = any(other.best < record.best for other in history.rivals_of(record, history.running))
    return is_led and place > 1 and place - 0.5 > places / 3
