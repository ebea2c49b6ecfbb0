"""A worker's loop: claim a trial, let stock ``optimize`` run it, and go round again."""

from __future__ import annotations

import logging
from concurrent.futures import wait
from contextlib import closing

import optuna
import psutil
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from ...storage.optuna_private import is_stopped, rebind, set_stopped, storage_of
from ...storage.optuna_storage import reopen
from ...storage.queue.claims import NoTrial
from ...storage.worker.worker_storage import WorkerStorage
from ...storage.worker.write_buffer import WriteBuffer
from ...trials.context import Interrupted
from ..ipc.messages import Assignment, Ended, Idle, Proceed
from ..ranks.leader import Leader
from ..script.loader import ScriptError, user_traceback
from ..script.spec import ObjectiveSpec
from ..study.run_options import RunOptions
from .attempt import Attempt, TrialFailed
from .pausing import Pausing
from .sampler_factory import SamplerFactory
from .sampling_lock import exhaustion_test
from .supervisor_connection import SupervisorConnection

MAX_GROWTH_BYTES = 1 << 30

# The supervisor tells of each trial's end, and of each traceback once.
_OPTUNAS_LOGGERS = [logging.getLogger(f"optuna.study.{name}") for name in ("_optimize", "study")]


class Worker:
    def __init__(
        self,
        supervisor: SupervisorConnection,
        options: RunOptions,
        assignment: Assignment,
        spec: ObjectiveSpec,
        factory: SamplerFactory,
        leader: Leader | None,
    ) -> None:
        self._leader = leader
        self._supervisor, self._options = supervisor, options
        self._assignment, self._spec = assignment, spec
        joined = assignment.study
        directions = [StudyDirection[word.upper()] for word in joined.directions]
        self._storage = WorkerStorage(assignment.url, joined.key, directions, supervisor.waits)
        self._study = spec.study or optuna.Study(joined.key.name, self._storage)
        self._staged_at = storage_of(self._study), self._study.study_name
        self._study.sampler = factory.sampler(joined.settings, reseed=not assignment.is_first)
        self._study.pruner = factory.pruner(joined.settings)
        rebind(self._study, joined.key.name, self._storage)
        self._exhausted = exhaustion_test(self._study.sampler)
        self._pausing = Pausing(
            self._study, self._storage, joined.settings, options.root, assignment.runner
        )
        self._first_size: int | None = None

    def run(self) -> None:
        """Returns when no trial is left for it. If it should be replaced, it exits instead."""
        for logger in _OPTUNAS_LOGGERS:
            logger.disabled = True
        while isinstance(claimed := self._claim(), WriteBuffer):
            self._supervisor.catch_signals()
            attempt = self._run_trial(claimed)
            error = attempt.error if claimed.ended else None
            self._supervisor.send(Ended(stored=claimed.ended or bool(claimed.pause), error=error))
            if error:
                self._supervisor.expect(Proceed)
            is_spoiled = attempt.needs_new_process or (self._leader and not self._leader.is_usable)
            if self._options.isolate or is_spoiled or self._has_grown():
                self._supervisor.exit()
        self._supervisor.send(Idle(claimed))

    def return_study_to_script(self) -> None:
        """Leave the script a real study, on which further ``optimize`` calls work as usual."""
        for logger in _OPTUNAS_LOGGERS:
            logger.disabled = False
        self._storage.close()
        name, storage = self._assignment.study.key.name, reopen(self._assignment.url)
        self._spec.staged_studies.make_real(self._staged_at, name, storage)
        rebind(self._study, name, storage)

    def _claim(self) -> WriteBuffer | NoTrial:
        supervisor, pause, choice = self._supervisor, 0.02, None
        self._pausing.lap(None)
        while not (supervisor.draining or supervisor.interrupted):
            assignment = self._assignment
            future = self._storage.claim(
                assignment.runner, assignment.worker, self._exhausted, choice
            )
            while not wait([future], 0.1).done:
                if supervisor.interrupted:
                    supervisor.exit()
            answer, choice = future.result(), None
            if answer is NoTrial.NEEDS_CHOICE:
                choice = self._pausing.choose()
                continue
            if not (
                answer is NoTrial.LATER or (answer is NoTrial.ELSEWHERE and self._options.wait)
            ):
                return answer
            supervisor.sleep(pause)
            self._pausing.lap(None)
            pause = min(1.0, pause * 1.5)
        if supervisor.interrupted:
            supervisor.exit()
        return NoTrial.STOPPED

    def _run_trial(self, buffer: WriteBuffer) -> Attempt:
        spec, study = self._spec, self._study
        joined = self._assignment.study
        attempt = Attempt(
            self._supervisor,
            self._storage,
            buffer,
            spec,
            self._options,
            joined,
            self._pausing,
            self._leader,
        )

        def call_back(study: optuna.Study, trial: FrozenTrial) -> None:
            if self._exhausted:  # Such a sampler may stop too early; our own test is exact.
                set_stopped(study, attempt.asked_to_stop)
            for callback in spec.callbacks if buffer.ended else ():
                callback(study, trial)

        self._storage.begin(buffer)
        with closing(attempt):
            try:
                study.optimize(
                    attempt,
                    n_trials=1,
                    catch=TrialFailed,
                    callbacks=[call_back],
                    gc_after_trial=spec.gc_after_trial,
                )
            except Interrupted:
                pass
            except Exception as error:
                if buffer.ended:
                    what = "A callback, or the sampler, failed after a trial"
                    raise ScriptError(f"{what}.\n{user_traceback(error)}") from None
                attempt.fail_outside_objective(error)
            finally:
                self._storage.end()
        if is_stopped(study) and buffer.ended:
            self._storage.stop_study()
        return attempt

    def _has_grown(self) -> bool:
        size = psutil.Process().memory_info().rss
        self._first_size = self._first_size or size
        return bool(size - self._first_size > MAX_GROWTH_BYTES)
