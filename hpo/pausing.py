"""Pausing: going on with a trial, resuming a paused one or starting a new one.

A trial runs while its priority is above that of a new trial, and is paused when it is not. A free
worker resumes the most promising paused trial on the same terms. ``PauseScheduler`` decides,
``Pausing`` carries that out for a worker, ``TrialTimes`` measures what it costs, and
``prune_at_end`` ends the trials that are still paused when time is up.
"""

from __future__ import annotations

import logging
import math
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from optuna import Study
from optuna.samplers import BruteForceSampler
from optuna.trial import FrozenTrial

from ..observers.tensorboard import has_row, record_trial
from ..storage import attrs
from ..storage.files import remove, retried
from ..storage.optuna_private import storage_of, study_id_of
from ..storage.queue import claims, runners
from ..storage.queue.claims import Choice
from ..storage.rows.study_rows import StudyKey, read_budget
from ..storage.rows.trial_rows import read_trials
from ..storage.sql.connection import Session
from ..storage.trial_folders import has_checkpoint, trial_folder
from ..storage.worker_queue import WorkerQueue
from ..trials.context import Decision
from .effects.undo import UNDO
from .errors import UsageError
from .policy import rules
from .policy.curves import TrialCurve
from .policy.history import History, read_history
from .policy.model import Model, model_of
from .policy.priority import Comparison, set_up_epochs
from .policy.pruner import (
    CONTINUE,
    CurvePruner,
    Ruling,
    counts_trials,
    judge,
    max_epochs_of,
    prune_or_continue,
)
from .study.locator import StudyLocator
from .worker.messages import Assignment, Notice
from .worker.samplers import exhaustion_test

_logger = logging.getLogger("trialyard")

DEFAULT_MAX_PAUSED = 50
MAX_PAUSED_BYTES = 20 * 10**9  # A quota does not show in a disk's free space.
DISK_SHARE = 0.25  # Of what would be free without the paused trials.

# Pausing ends for good once a pause and its resume have taken longer than both of these.
COSTLY_SECONDS = 5.0
COSTLY_EPOCHS = 3

# Added to a trial's priority:
STAY = 0.55  # while it runs, so that a close call does not cost a resume,
CLOSING = 0.5  # and when the budget leaves no room for a new trial to complete.
FRONT = 2.0  # The weight of its share of the Pareto front. A pause can be undone, so it is high.
SHORT_SCHEDULE = 0.7  # Under a schedule of few epochs, a new trial is dear and shows little.

# When trials are counted, all will be started in any case. So their later epochs can wait until it
# is known which deserve them.
DEFERRAL = 5.0  # Taken from a priority, times the share of the trials that are yet to start.
LAST_LOOK = 1.75  # Added to it once all of them have started.

UNREACHABLE = "no worker could reach its checkpoint"
FIRST_RESULT = 18  # After this many trials, the leader is completed if none has been.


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
    """Its answers depend only on the stored trials, and on the budget and room that it is given.

    ``room`` turns the bytes that the paused trials hold into the bytes that they may hold.
    """

    def __init__(
        self,
        max_paused: int = DEFAULT_MAX_PAUSED,
        room: Callable[[int], float] = lambda _: math.inf,
    ) -> None:
        if max_paused < 0:
            raise ValueError(f"max_paused must be 0 or more, not {max_paused}.")
        self._max_paused, self._room = max_paused, room

    def on_result(self, study: Study, trial: FrozenTrial, budget: BudgetLeft) -> Ruling:
        """What to do with a running trial after its latest report."""
        return judge(study, trial, study.pruner, partial(self.at_rung, study, lambda: budget))

    def at_rung(
        self,
        study: Study,
        budget_left: Callable[[], BudgetLeft],
        record: TrialCurve,
        history: History,
    ) -> Ruling:
        """The same, where no rule has decided. Only then is the budget read."""
        if _seeks_feasible(history):
            return CONTINUE
        budget = budget_left()
        if _is_spent(budget) or history.pauses_no_more or self._most_paused(history) == 0:
            return prune_or_continue(study, record.trial, study.pruner)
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
        return Ruling(Decision.PAUSE, rules.why_paused(record, history), surplus)

    def next_work(self, study: Study, budget: BudgetLeft, reachable: Callable[[int], bool]) -> Plan:
        """What a free worker is to do. ``reachable`` says whose checkpoint it can load."""
        history = read_history(study)
        if not history.paused or (
            _seeks_feasible(history) and _has_room(budget) and not _is_spent(budget)
        ):
            return Plan()
        if _is_spent(budget):
            return Plan(prune={r.number: _left_paused(r.trial) for r in history.paused})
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

    def _most_paused(self, history: History) -> int:
        """A further trial is taken to be as large as the largest that has been paused."""
        if not (largest := max((record.paused_bytes for record in history.records), default=0)):
            return self._max_paused
        held = sum(record.paused_bytes for record in history.paused)
        more = min((self._room(held) - held) / largest, self._max_paused)
        return min(max(len(history.paused) + math.floor(more), 0), self._max_paused)

    def _surplus(
        self, priority: dict[TrialCurve, float], history: History, model: Model
    ) -> dict[int, str]:
        """Past the bound, those with the least chance of being the best are given up."""
        if len(priority) <= (most := self._most_paused(history)):
            return {}
        records = _best_first(priority)
        hope = dict(zip(records, Comparison(records, history, model).hopes(), strict=True))
        records.sort(key=lambda record: (max(priority[record], 0), hope[record]), reverse=True)
        why = f"the least hopeful with {most} others paused"
        return {
            record.number: f"{rules.ranking(record, history)}, {why}"
            for record in records[most:]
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

    values = Comparison(records, history, model).priorities(trials, counted, FRONT)
    values += CLOSING * closing
    left = budget.trials
    if counted and left is not None and left < turns_left * budget.workers:  # Time allows for all.
        values += -DEFERRAL * left / (left + trials) if left else LAST_LOOK
    short = 0 if counted else SHORT_SCHEDULE * max(-model.rungs.log_length, 0)
    values += [short * record.is_scheduled for record in records]
    priority = dict(zip(records, values.tolist(), strict=True))
    for record in records:
        if closing and (
            rules.leads(record, history) or rules.is_too_close_to_call(record, history)
        ):
            priority[record] = max(priority[record], 0)
        if record.is_protected or history.curves_mislead or rules.has_beaten(record, history):
            priority[record] = math.inf

    is_late = turns_left <= 3 or (budget.trials is not None and budget.trials <= 1.7 * trials)
    if not history.best and (is_late or trials * (1 + start) >= FIRST_RESULT):
        leader = min(records + history.running, key=lambda record: (record.best, record.number))
        if leader in priority:
            priority[leader] = math.inf
    return priority


def _best_first(priority: dict[TrialCurve, float]) -> list[TrialCurve]:
    return sorted(priority, key=lambda record: (-priority[record], record.best, record.number))


def _seeks_feasible(history: History) -> bool:
    """All that completed broke a constraint at their end, so a good curve is no reason to resume.

    New trials then run to their end, which is how the sampler learns where the limit lies.
    """
    return not history.best and sum(record.value is not None for record in history.records) >= 2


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
        self, study: Study, queue: WorkerQueue, assignment: Assignment, send: Callable[[Any], None]
    ) -> None:
        settings, options = assignment.study.settings, assignment.options
        self._study, self._queue, self._send = study, queue, send
        self._root, self._runner = options.root, assignment.runner
        self._folder = options.root / settings.folder
        self._exhausted = exhaustion_test(study.sampler)
        # That sampler would take a paused trial's setting for untried.
        self.is_on = settings.pause and not isinstance(study.sampler, BruteForceSampler)
        self.is_on &= isinstance(study.pruner, CurvePruner)
        most = DEFAULT_MAX_PAUSED if settings.max_paused is None else settings.max_paused
        self._max_bytes = MAX_PAUSED_BYTES if settings.max_paused is None else math.inf
        self._scheduler = PauseScheduler(most, self._room)
        self._mark = time.monotonic()
        # A process's first trial also pays for imports, which says nothing of later pauses.
        self.is_warm = self.isolates = options.isolate

    def lap(self) -> float:
        """The seconds since the last call. So a set-up includes ending the trial before it."""
        before, self._mark = self._mark, time.monotonic()
        return self._mark - before

    def stop(self, reason: str) -> None:
        """Store that the study pauses no more, and say so if that is news."""
        storage, study_id = storage_of(self._study), study_id_of(self._study)
        if self.is_on and not storage.get_study_system_attrs(study_id).get(attrs.NO_PAUSING):
            storage.set_study_system_attr(study_id, attrs.NO_PAUSING, reason)
            self._send(Notice(f"This study pauses no more trials: {reason}. --pause tries again."))

    def on_result(self, trial: FrozenTrial) -> Ruling:
        at_rung = partial(self._scheduler.at_rung, self._study, self.budget)
        ruling = judge(self._study, trial, self._study.pruner, at_rung)
        self._prune(ruling.prune)
        return ruling

    def choose(self) -> Choice:
        """Between a new trial and a paused one."""
        plan = self._scheduler.next_work(self._study, self.budget(), self._can_reach)
        self._prune(plan.prune)
        return Choice(plan.resume)

    def budget(self) -> BudgetLeft:
        left = self._queue.study_left()
        is_full = self._exhausted and self._exhausted(self._study.get_trials(deepcopy=False))
        return BudgetLeft(
            trials=0 if is_full else left.trials,
            epochs=left.epochs,
            seconds=left.seconds,
            workers=max(len(left.workers), 1),
        )

    def _room(self, held: int) -> float:
        try:
            return min(DISK_SHARE * (shutil.disk_usage(self._root).free + held), self._max_bytes)
        except OSError:
            return self._max_bytes

    def _can_reach(self, number: int) -> bool:
        try:
            return retried(lambda: has_checkpoint(trial_folder(self._folder, number)))
        except OSError:
            return False

    def _prune(self, reasons: Mapping[int, str]) -> None:
        """A trial whose files only another live runner has is left for that one to judge."""
        if not reasons:
            return
        ours = {
            number: reason
            for number, reason in reasons.items()
            if self._can_reach(number) or self._runner_of(number) in (None, self._runner)
        }
        for number, reason in ours.items():
            folder = trial_folder(self._folder, number)
            if reason == UNREACHABLE and not folder.is_dir():
                raise UsageError(
                    f"Trial {number} is paused and hopeful, but its folder {str(folder)!r} is not "
                    "here, so it stays paused. Run this where the folder is, or correct --dir. If "
                    "its files are gone for good, make that folder, and the trial is pruned."
                )
        record_pruned(self._root, self._queue.prune_paused(ours))

    def _runner_of(self, number: int) -> str | None:
        """The live one that has paused this trial."""
        paused = {record.number: record.trial for record in read_history(self._study).paused}
        worker = paused[number].user_attrs.get(attrs.WORKER, -1) if number in paused else -1
        return self._queue.study_left().workers.get(worker)


class TrialTimes:
    """What one attempt's set-up, epochs and pause take. A costly pause ends all pausing."""

    def __init__(self, pausing: Pausing, trial: FrozenTrial) -> None:
        self._pausing, self._trial, self._lap = pausing, trial, pausing.lap
        self._is_timed = pausing.budget().seconds is not None
        self._is_warm, pausing.is_warm = pausing.is_warm, True
        self._began, self._modules = time.monotonic(), len(sys.modules)
        self._done: int | None = None
        self._epochs = deque[float](maxlen=21)
        self._with_first_epoch = 0.0  # A plain objective's set-up does not show apart from that.

    def on_progress(self, done: int, *, has_run: bool) -> dict[str, float]:
        """Returns attributes to store. Only a limit of time lets a clock sway the policy."""
        seconds = {}
        if self._done is None and not has_run:
            self._with_first_epoch = self._lap()
        elif self._done is None:
            seconds[attrs.RESUME_SECONDS if done else attrs.START_SECONDS] = self._lap()
            paused = self._trial.system_attrs
            # A first resume may import torch. Unless each trial has a new process, no other will.
            self._is_warm &= self._pausing.isolates or len(sys.modules) < self._modules + 100
            if self._is_warm and paused.get(attrs.PAUSED_AT) == done and attrs.PAUSE_COST in paused:
                self._check(paused[attrs.PAUSE_COST], time.monotonic() - self._began)
        elif done > self._done:
            self._epochs.append(self._lap())
            seconds[attrs.EPOCH_SECONDS] = median(self._epochs)
            if self._with_first_epoch and len(self._epochs) == 1:
                seconds[attrs.START_SECONDS] = max(self._with_first_epoch - self._epochs[0], 0.0)
        self._done = done
        return seconds if self._is_timed else {}

    def on_paused(self, folder: Path) -> dict[str, float]:
        """Returns ``attrs.PAUSE_COST``."""
        cost = {
            "bytes": _bytes_in(folder),
            "seconds": self._lap(),
            "epoch_seconds": median(self._epochs or [0.0]),
        }
        self._check(cost, 0.0)
        return cost

    def _check(self, cost: Mapping[str, float], resume_seconds: float) -> None:
        seconds, epoch = cost["seconds"] + resume_seconds, cost["epoch_seconds"]
        if seconds > max(COSTLY_SECONDS, COSTLY_EPOCHS * epoch):
            self._pausing.stop(f"a pause took {seconds:.1f} s, and an epoch takes {epoch:.2g} s")


def _bytes_in(folder: Path) -> int:
    """Without what its links point to, such as a command's data."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total


def prune_at_end(
    session: Session, key: StudyKey, own_runner: str | None = None
) -> list[FrozenTrial]:
    """For a runner whose time is up. It leaves them to any other runner that still has time."""
    read_budget(session, key, lock=True)
    for seen in runners.heartbeats(session, key):
        has_time = seen.runner.seconds_left is None or seen.runner.seconds_left > 1
        if seen.live and seen.runner.id != own_runner and has_time and not seen.stop:
            return []
    ids = [each.trial_id for each in claims.paused_trials(session, key).values()]
    paused = read_trials(session, ids, curves=False)
    return claims.prune(session, key, {trial.number: _left_paused(trial) for trial in paused})


def _left_paused(trial: FrozenTrial) -> str:
    why = trial.user_attrs.get(attrs.REASON)
    return "paused when the study ended" + (f": {why}" if why else "")


def record_pruned(root: Path, trials: Iterable[FrozenTrial]) -> None:
    """Where this host sees their folders: drop their undo journals, and end their rows."""
    for trial in trials:
        folder = StudyLocator(root=root).within_root(trial.user_attrs.get(attrs.DIR))
        try:
            if folder:
                remove(folder / UNDO)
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
