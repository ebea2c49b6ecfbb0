"""A worker's side of pausing: it asks the scheduler, and carries out what that says."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from statistics import median

import optuna
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.queue.claims import Choice, StudyLeft
from ...storage.trial_folders import has_checkpoint, retried, trial_folder
from ...storage.worker_storage import WorkerStorage
from ..errors import UsageError
from ..policy.pausing import DEFAULT_MAX_PAUSED, UNREACHABLE, BudgetLeft, PauseScheduler, Ruling
from ..study.config import StudyConfig
from ..study.paused import record_pruned
from .sampling_lock import exhaustion_test


class Pausing:
    def __init__(
        self,
        study: optuna.Study,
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
        self._seconds: dict[str, deque[float]] = {
            name: deque(maxlen=21) for name in ("epoch", "start", "resume")
        }
        self._mark = time.monotonic()

    def lap(self, what: str | None) -> None:
        """The time since the last call went on an ``epoch``, a ``start``, a ``resume``, or none.

        A start or a resume includes winding up the trial before it.
        """
        before, self._mark = self._mark, time.monotonic()
        if what is not None:
            self._seconds[what].append(self._mark - before)

    def on_result(self, trial: FrozenTrial) -> Ruling:
        left = self._storage.study_left()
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
        # Without a limit of time no clock has a say, so that a seed repeats its study.
        timed = {} if left.seconds is None else self._seconds
        is_full = self._exhausted and self._exhausted(self._study.get_trials(deepcopy=False))
        return BudgetLeft(
            trials=0 if is_full else left.trials,
            epochs=left.epochs,
            seconds=left.seconds,
            workers=max(len(left.workers), 1),
            **{f"{name}_seconds": median(laps) for name, laps in timed.items() if laps},
        )
