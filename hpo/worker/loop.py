"""A worker's loop: claim a trial, let stock ``optimize`` run it, and go round again."""

from __future__ import annotations

import logging
from concurrent.futures import wait

import optuna
import psutil
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from ...storage.claims import NoTrial
from ...storage.optuna_storage import reopen
from ...storage.outbox import Outbox
from ...storage.worker_storage import WorkerStorage
from ...trials.context import Interrupted
from ..messages import Assignment, Ended, Idle, Proceed
from ..options import RunOptions
from .attempt import Attempt, TrialFailed
from .choices import Choices
from .link import Link
from .script import ScriptError, user_traceback
from .staging import rebind
from .takeover import Job
from .turns import exhaustion_test

MAX_GROWTH_BYTES = 1 << 30

# The supervisor tells of each trial's end, and of each traceback once.
_OPTUNAS_LOGGERS = [logging.getLogger(f"optuna.study.{name}") for name in ("_optimize", "study")]


class Worker:
    def __init__(
        self, link: Link, options: RunOptions, assignment: Assignment, job: Job, choices: Choices
    ) -> None:
        self._link, self._options, self._assignment, self._job = link, options, assignment, job
        joined = assignment.study
        directions = [StudyDirection[word.upper()] for word in joined.directions]
        self._storage = WorkerStorage(assignment.url, joined.key, directions)
        self._study = job.study or optuna.Study(joined.key.name, self._storage)
        self._staged_at = self._study._storage, self._study.study_name
        self._study.sampler = choices.sampler(joined.settings, reseed=not assignment.is_first)
        self._study.pruner = choices.pruner(joined.settings)
        rebind(self._study, joined.key.name, self._storage)
        self._exhausted = exhaustion_test(self._study.sampler)
        self._first_size: int | None = None

    def run(self) -> None:
        """Returns when no trial is left for it. If it should be replaced, it exits instead."""
        for logger in _OPTUNAS_LOGGERS:
            logger.disabled = True
        while isinstance(claimed := self._claim(), Outbox):
            self._link.catch_signals()
            attempt = self._run_trial(claimed)
            problem = attempt.problem if claimed.ended else None
            self._link.send(Ended(stored=claimed.ended, problem=problem))
            if problem:
                self._link.expect(Proceed)
            if self._options.isolate or attempt.spoiled or self._has_grown():
                self._link.exit()
        self._link.send(Idle(claimed))

    def hand_back(self) -> None:
        """Leave the script a real study, on which further ``optimize`` calls work as usual."""
        for logger in _OPTUNAS_LOGGERS:
            logger.disabled = False
        self._storage.close()
        name, storage = self._assignment.study.key.name, reopen(self._assignment.url)
        self._job.stage.make_real(self._staged_at, name, storage)
        rebind(self._study, name, storage)

    def _claim(self) -> Outbox | NoTrial:
        link, pause = self._link, 0.02
        while not (link.draining or link.interrupted):
            assignment = self._assignment
            future = self._storage.claim(assignment.runner, assignment.worker, self._exhausted)
            while not wait([future], 0.1).done:
                if link.interrupted:
                    link.exit()
            answer = future.result()
            if not (
                answer is NoTrial.LATER or (answer is NoTrial.ELSEWHERE and self._options.wait)
            ):
                return answer
            link.pause(pause)
            pause = min(1.0, pause * 1.5)
        if link.interrupted:
            link.exit()
        return NoTrial.STOPPED

    def _run_trial(self, outbox: Outbox) -> Attempt:
        job, study = self._job, self._study
        attempt = Attempt(
            self._link,
            self._storage,
            outbox,
            job=job,
            options=self._options,
            study=self._assignment.study,
        )

        def call_back(study: optuna.Study, trial: FrozenTrial) -> None:
            if self._exhausted:  # Such a sampler may stop too early; our own test is exact.
                study._stop_flag = attempt.asked_to_stop
            for callback in job.callbacks if outbox.ended else ():
                callback(study, trial)

        self._storage.begin(outbox, attempt)
        with attempt:
            try:
                study.optimize(
                    attempt,
                    n_trials=1,
                    catch=TrialFailed,
                    callbacks=[call_back],
                    gc_after_trial=job.gc_after_trial,
                )
            except Interrupted:
                pass
            except Exception as error:
                if outbox.ended:
                    what = "A callback, or the sampler, failed after a trial"
                    raise ScriptError(f"{what}.\n{user_traceback(error)}") from None
                attempt.fail_outside_objective(error)
            finally:
                self._storage.end()
        if study._stop_flag and outbox.ended:
            self._storage.stop_study()
        return attempt

    def _has_grown(self) -> bool:
        size = psutil.Process().memory_info().rss
        self._first_size = self._first_size or size
        return bool(size - self._first_size > MAX_GROWTH_BYTES)
