"""Pausing: going on with a trial, resuming a paused one or starting a new one.

A trial runs while its priority is above that of a new trial, and is paused when it is not. A free
worker resumes the most promising paused trial on the same terms. ``PauseScheduler`` decides,
``Pausing`` carries that out for a worker, and ``prune_at_end`` ends the trials that are still
paused when time is up.
"""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from ..observers.tensorboard import has_row, record_trial
from ..storage import attrs
from ..storage.optuna_private import trial_id_of
from ..storage.queue import claims, runners
from ..storage.queue.claims import Choice, StudyLeft
from ..storage.rows.study_rows import StudyKey, read_budget
from ..storage.sql.connection import Session
from ..storage.trial_folders import has_checkpoint, retried, trial_folder
from ..storage.worker_storage import WorkerStorage
from ..trials.context import Decision
from .errors import UsageError
from .policy import rules
from .policy.curves import TrialCurve
from .policy.history import History, read_history
from .policy.model import Model, model_of
from .policy.priority import hopes, log_front_shares, priorities, set_up_epochs
from .policy.pruner import CONTINUE, Ruling, counts_trials, judge, max_epochs_of, prune_or_continue
from .study.config import StudyConfig
from .study.locator import StudyLocator
from .worker.sampling_lock import exhaustion_test

_logger = logging.getLogger("trialyard")

DEFAULT_MAX_PAUSED = 50

# Added to a trial's priority:
STAY = 0.1  # while it runs, so that a close call does not cost a resume,
CLOSING = 0.5  # and when the budget leaves no room for a new trial to complete.
FRONT = 1.2  # The weight of its share of the Pareto front. A pause can be undone, so it is high.

UNREACHABLE = "no worker could reach its checkpoint"
FIRST_RESULT = 18  # After this many trials, the leader is completed if none has been.

_LAPS = {"epoch": attrs.EPOCH_SECONDS, "start": attrs.START_SECONDS, "resume": attrs.RESUME_SECONDS}


@dataclass(frozen=True, kw_only=True)
class BudgetLeft:
    trials: int | None = None  # The new trials that may still start.
    epochs: int | None = None  # It may be zero or less.
    seconds: float | None = None
    workers: int = 1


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
            return prune_or_continue(study, trial, study.pruner)

        def at_rung(record: TrialCurve, history: History) -> Ruling:
            model = model_of(history, max_epochs_of(study.pruner), record)
            if model.rungs.is_past_last_rung(record.epoch):
                return CONTINUE
            priority = _priorities(study, history, model, budget, record)
            if priority[record] + STAY >= 0:
                return CONTINUE
            if not _has_room(budget):
                if history.best:
                    return Ruling(Decision.PRUNE, rules.unlikely(record, history))
                if max(priority.values()) < 0:
                    return CONTINUE  # There is nothing better to do.
            surplus = self._surplus(priority, history, model)
            if record.number in surplus:
                return Ruling(Decision.PRUNE, surplus[record.number])
            return Ruling(Decision.PAUSE, rules.ranking(record, history), surplus)

        return judge(study, trial, study.pruner, at_rung)

    def next_work(self, study: Study, budget: BudgetLeft, reachable: Callable[[int], bool]) -> Plan:
        """What a free worker is to do. ``reachable`` says whose checkpoint it can load."""
        history = read_history(study)
        if not history.paused:
            return Plan()
        if _is_spent(budget):
            return Plan(prune={r.number: "paused when the budget ran out" for r in history.paused})
        if infeasible := [record for record in history.paused if not record.is_feasible]:
            return Plan(prune={record.number: "infeasible" for record in infeasible})
        for blank in (record.number for record in history.paused if not record.reports):
            # Its curve is gone, so there is nothing to judge it by.
            return Plan(resume=blank) if reachable(blank) else Plan(prune={blank: UNREACHABLE})
        model = model_of(history, max_epochs_of(study.pruner))
        priority = _priorities(study, history, model, budget)

        must_finish_one = not (_has_room(budget) or history.best)
        hopeful = [r for r in _best_first(priority) if priority[r] >= 0 or must_finish_one]
        chosen = next((record for record in hopeful if reachable(record.number)), None)
        if chosen is not None:
            del priority[chosen]
        if chosen is not None or _has_room(budget):
            resume = None if chosen is None else chosen.number
            return Plan(resume=resume, prune=self._surplus(priority, history, model))

        # The study is ending. A worker that is still busy may be able to reach the hopeful ones.
        prune = {r.number: rules.unlikely(r, history) for r in priority if r not in hopeful}
        if not history.running:
            prune |= {r.number: UNREACHABLE for r in hopeful}
        return Plan(prune=prune)

    def _surplus(
        self, priority: dict[TrialCurve, float], history: History, model: Model
    ) -> dict[int, str]:
        """Past the bound, those with the least chance of being the best are given up."""
        if len(priority) <= self._max_paused:
            return {}
        records = _best_first(priority)
        hope = dict(zip(records, hopes(records, history, model), strict=True))
        records.sort(key=lambda record: (max(priority[record], 0), hope[record]), reverse=True)
        why = f"the least hopeful with {self._max_paused} others paused"
        return {
            record.number: f"{rules.ranking(record, history)}, {why}"
            for record in records[self._max_paused :]
            if priority[record] < math.inf
        }


def _priorities(
    study: Study,
    history: History,
    model: Model,
    budget: BudgetLeft,
    asking: TrialCurve | None = None,
) -> dict[TrialCurve, float]:
    """For the paused trials and the asking one: their priority, with what the budget adds to it."""
    records = [record for record in (*history.paused, asking) if record and record.reports]
    trials, counted = history.trials + bool(asking), counts_trials(history, study.pruner)
    start, resume = set_up_epochs(history)
    turns_left = _epochs_left(budget, history) / (model.horizon + resume) / max(budget.workers, 1)
    closing = not _has_room(budget) or turns_left <= 1

    values = priorities(records, history, model, trials=trials, counted=counted)
    values += CLOSING * closing + FRONT * log_front_shares(records, history, model)
    priority = dict(zip(records, values.tolist(), strict=True))
    for record in records:
        if closing and (
            rules.leads(record, history) or rules.is_too_close_to_call(record, history)
        ):
            priority[record] = max(priority[record], 0)
        if record.is_protected or rules.has_beaten(record, history):
            priority[record] = math.inf

    is_late = turns_left <= 3 or (budget.trials is not None and budget.trials <= 1.7 * trials)
    if not history.best and (is_late or trials * (1 + start) >= FIRST_RESULT):
        leader = min(records + history.running, key=lambda record: (record.best, record.number))
        if leader in priority:
            priority[leader] = math.inf
    return priority


def _best_first(priority: dict[TrialCurve, float]) -> list[TrialCurve]:
    return sorted(priority, key=lambda record: (-priority[record], record.best, record.number))


def _has_room(budget: BudgetLeft) -> bool:
    return budget.trials is None or budget.trials > 0


def _is_spent(budget: BudgetLeft) -> bool:
    return any(left is not None and left <= 0 for left in (budget.epochs, budget.seconds))


def _epochs_left(budget: BudgetLeft, history: History) -> float:
    left = math.inf if budget.epochs is None else budget.epochs
    if budget.seconds is not None and (epoch := history.usual_seconds.epoch):
        left = min(left, budget.workers * budget.seconds / epoch)
    return left


class Pausing:
    """A worker's side of pausing: it asks the scheduler, and carries out what that says."""

    def __init__(
        self,
        study: Study,
        storage: WorkerStorage,
        settings: StudyConfig,
        root: Path,
        runner: str,
    ) -> None:
        self._study, self._storage, self._root, self._runner = study, storage, root, runner
        self._folder = root / settings.folder
        self._exhausted = exhaustion_test(study.sampler)
        most = DEFAULT_MAX_PAUSED if settings.max_paused is None else settings.max_paused
        self._scheduler = PauseScheduler(most)
        self._seconds = {name: deque[float](maxlen=21) for name in _LAPS}
        self._mark = time.monotonic()

    def lap(self, what: str | None) -> None:
        """The time since the last call went on an ``epoch``, a ``start``, a ``resume``, or none.

        A start or a resume includes winding up the trial before it.
        """
        before, self._mark = self._mark, time.monotonic()
        if what in ("start", "resume"):
            for laps in self._seconds.values():
                laps.clear()
        if what is not None:
            self._seconds[what].append(self._mark - before)

    def on_result(self, trial: FrozenTrial) -> Ruling:
        left = self._storage.study_left()
        # Without a limit of time no clock has a say, so that a seed repeats its study.
        for name, laps in self._seconds.items() if left.seconds is not None else ():
            if laps:
                self._storage.set_trial_user_attr(trial_id_of(trial), _LAPS[name], median(laps))
        decision = self._scheduler.on_result(self._study, trial, self._budget(left))
        self._prune(decision.prune, left)
        return decision

    def choose(self) -> Choice:
        """Between a new trial and a paused one."""
        left = self._storage.study_left()
        plan = self._scheduler.next_work(self._study, self._budget(left), self._can_reach)
        self._prune(plan.prune, left)
        return Choice(plan.resume)

    def _can_reach(self, number: int) -> bool:
        try:
            return retried(lambda: has_checkpoint(trial_folder(self._folder, number)))
        except OSError:
            return False

    def _prune(self, reasons: Mapping[int, str], left: StudyLeft) -> None:
        """A trial whose files only another live runner has is left for that one to judge."""
        if not reasons:
            return
        waiting = self._storage.known_trials(TrialState.WAITING)
        runner_of = {
            t.number: left.workers.get(t.user_attrs.get(attrs.WORKER, -1)) for t in waiting
        }
        ours = {
            number: reason
            for number, reason in reasons.items()
            if runner_of.get(number) in (None, self._runner) or self._can_reach(number)
        }
        for number, reason in ours.items():
            folder = trial_folder(self._folder, number)
            if reason == UNREACHABLE and not folder.is_dir():
                raise UsageError(
                    f"Trial {number} is paused and hopeful, but its folder {str(folder)!r} is not "
                    "here, so it stays paused. Run this where the folder is, or correct --dir. If "
                    "its files are gone for good, make that folder, and the trial is pruned."
                )
        record_pruned(self._root, self._storage.prune_paused(ours))

    def _budget(self, left: StudyLeft) -> BudgetLeft:
        is_full = self._exhausted and self._exhausted(self._study.get_trials(deepcopy=False))
        return BudgetLeft(
            trials=0 if is_full else left.trials,
            epochs=left.epochs,
            seconds=left.seconds,
            workers=max(len(left.workers), 1),
        )


def prune_at_end(
    session: Session, key: StudyKey, own_runner: str | None = None
) -> list[FrozenTrial]:
    """For a runner whose time is up. It leaves them to any other runner that still has time."""
    read_budget(session, key, lock=True)
    for seen in runners.heartbeats(session, key):
        has_time = seen.runner.seconds_left is None or seen.runner.seconds_left > 1
        if seen.live and seen.runner.id != own_runner and has_time and not seen.stop:
            return []
    reasons = dict.fromkeys(claims.paused_trials(session, key), "paused when the study ended")
    return claims.prune(session, key, reasons)


def record_pruned(root: Path, trials: Iterable[FrozenTrial]) -> None:
    """Complete their rows in TensorBoard, where this host sees their folders."""
    for trial in trials:
        folder = StudyLocator(root=root).within_root(trial.user_attrs.get(attrs.DIR))
        try:
            if folder and has_row(folder):
                record_trial(
                    folder,
                    params=trial.params,
                    distributions=trial.distributions,
                    value=None,
                    failed=False,
                )
        except Exception as error:
            _logger.warning("Trial %d has no row in TensorBoard: %r", trial.number, error)
