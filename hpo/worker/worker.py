"""A worker's loop: claim a trial, let stock ``optimize`` run it, and go round again."""

from __future__ import annotations

from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

import optuna
import psutil
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from ...storage.optuna_private import is_stopped, rebind, set_stopped, storage_of
from ...storage.optuna_storage import reopen
from ...storage.queue.claims import NoTrial
from ...storage.worker_storage import WorkerStorage
from ...storage.write_buffer import WriteBuffer
from ...trials.context import Interrupted
from ..gpus import GpuCheck
from ..pausing import Pausing
from ..ranks.leader import Leader
from ..script.habits import ScriptHabits
from ..script.loader import ScriptError, user_traceback
from ..script.memory_pickle import pickle_with_trials
from ..script.spec import ObjectiveSpec
from ..script.trial_log import only_to_own_handlers
from ..study.config import RunnerConfig
from . import output
from .attempt import Attempt, TrialFailed
from .messages import Assignment, CallbackRaised, Ended, Idle, NoConnection, Proceed, Refused
from .sampler_factory import SamplerFactory
from .sampling_lock import exhaustion_test
from .supervisor_connection import SupervisorConnection

T = TypeVar("T")

MAX_GROWTH_BYTES = 1 << 30


class Worker:
    def __init__(
        self,
        supervisor: SupervisorConnection,
        options: RunnerConfig,
        assignment: Assignment,
        spec: ObjectiveSpec,
        factory: SamplerFactory,
        leader: Leader | None,
        habits: ScriptHabits | None,
    ) -> None:
        self.callback_error: BaseException | None = None
        """It is to come out of the script's ``optimize``."""
        self._leader, self._habits = leader, habits
        self._is_confirming = assignment.study.confirmed_folder is not None
        self._supervisor, self._options = supervisor, options
        self._assignment, self._spec = assignment, spec
        self._watched_spec = replace(spec, objective=habits.call_objective) if habits else spec
        joined = assignment.study
        directions = [StudyDirection[word.upper()] for word in joined.directions]
        self._storage = WorkerStorage(assignment.url, joined.key, directions, supervisor.waits)
        self._answer_to(self._storage.connect())
        self._study = spec.study or optuna.Study(joined.key.name, self._storage)
        self._staged_at = storage_of(self._study), self._study.study_name
        self._study.sampler = factory.sampler(assignment)
        self._study.pruner = factory.pruner(joined.settings)
        rebind(self._study, joined.key.name, self._storage)
        if spec.is_in_memory:
            pickle_with_trials(self._study)
        if habits:
            self._storage.on_user_attr = habits.check_attribute
        self._exhausted = exhaustion_test(self._study.sampler)
        self._pausing = Pausing(
            self._study, self._storage, joined.settings, options.root, assignment.runner
        )
        self._gpu_check = GpuCheck(assignment.has_gpu, supervisor.send)
        self._first_size: int | None = None

    def run(self) -> None:
        """Returns when no trial is left for it. If it should be replaced, it exits instead."""
        while isinstance(claimed := self._claim(), WriteBuffer):
            self._supervisor.catch_signals()
            self._gpu_check.look(has_run=False)
            attempt = self._run_trial(claimed)
            self._gpu_check.look(has_run=False)
            error = attempt.error if claimed.ended else None
            if attempt.refusal:
                self._supervisor.send(Refused(attempt.refusal))
            self._supervisor.send(Ended(stored=claimed.ended or bool(claimed.pause), error=error))
            if error:
                self._supervisor.expect(Proceed)
            if attempt.refusal:
                self._supervisor.exit()
            if self.callback_error:
                self._supervisor.send(CallbackRaised())
                return
            is_spoiled = attempt.needs_new_process or (self._leader and not self._leader.is_usable)
            if self._options.isolate or is_spoiled or self._has_grown():
                self._supervisor.exit()
        self._storage.free_connection()
        self._supervisor.send(Idle(claimed))

    def return_study_to_script(self) -> None:
        """Leave the script a real study, on which further ``optimize`` calls work as usual."""
        self._storage.close()
        name, storage = self._assignment.study.key.name, reopen(self._assignment.url)
        self._spec.staged_studies.make_real(self._staged_at, name, storage)
        rebind(self._study, name, storage)

    def _claim(self) -> WriteBuffer | NoTrial:
        supervisor, pause, choice = self._supervisor, 0.02, None
        while not (supervisor.draining or supervisor.interrupted):
            assignment = self._assignment
            future = self._storage.claim(
                assignment.runner, assignment.worker, self._exhausted, choice, self._is_confirming
            )
            answer, choice = self._answer_to(future), None
            if answer is NoTrial.NEEDS_CHOICE:
                choice = self._pausing.choose()
                continue
            if not (
                answer is NoTrial.LATER or (answer is NoTrial.ELSEWHERE and self._options.wait)
            ):
                return answer
            if pause >= 1:
                self._storage.free_connection()  # A worker that holds a trial may need it.
            supervisor.sleep(pause)
            self._pausing.lap(None)
            pause = min(1.0, pause * 1.5)
        supervisor.exit_if_interrupted()
        return NoTrial.STOPPED

    def _answer_to(self, request: Future[T]) -> T:
        """Between trials. A worker that gets no connection says so, and is free to leave."""
        supervisor, told = self._supervisor, False
        while not wait([request], 0.1).done:
            supervisor.exit_if_interrupted()
            if (crowding := self._storage.crowding) and not told:
                supervisor.send(NoConnection(crowding))
                told = True
            if crowding and (supervisor.draining or supervisor.interrupted):
                supervisor.exit()
        if told:
            supervisor.send(NoConnection(None))
        return request.result()

    def _run_trial(self, buffer: WriteBuffer) -> Attempt:
        spec, study = self._spec, self._study
        joined = self._assignment.study
        attempt = Attempt(
            self._supervisor,
            self._storage,
            buffer,
            self._watched_spec,
            self._options,
            joined,
            self._pausing,
            self._leader,
            self._gpu_check,
        )

        def call_back(study: optuna.Study, trial: FrozenTrial) -> None:
            if self._exhausted:  # Such a sampler may stop too early; our own test is exact.
                set_stopped(study, attempt.asked_to_stop)
            if buffer.ended:
                self._call_back(trial)

        self._storage.begin(buffer)
        with closing(attempt), only_to_own_handlers():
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
            except Exception as raised:
                error = _real_cause(raised)
                if buffer.ended:
                    what = "The sampler, or the database, failed after a trial"
                    raise ScriptError(f"{what}.\n{user_traceback(error)}") from None
                attempt.fail_outside_objective(error)
            finally:
                self._storage.end()
                output.reopen_closed_streams()
                if self._habits:
                    self._habits.end_trial()
        if is_stopped(study) and buffer.ended and not self._is_confirming:
            self._storage.stop_study()
        return attempt

    def _call_back(self, trial: FrozenTrial) -> None:
        if self._habits:
            self._habits.before_callbacks()
        try:
            for callback in self._spec.callbacks:
                callback(self._study, trial)
        except Interrupted:
            raise
        except BaseException as error:
            self.callback_error = error
        if self._habits:
            self._habits.after_callbacks(trial)

    def _has_grown(self) -> bool:
        size = psutil.Process().memory_info().rss
        self._first_size = self._first_size or size
        return bool(size - self._first_size > MAX_GROWTH_BYTES)


def _real_cause(error: Exception) -> Exception:
    """When a trial's result cannot be stored, Optuna trips over an assertion of its own."""
    cause = error.__context__
    is_optunas = isinstance(error, AssertionError) and str(error).startswith("Should not reach")
    return cause if is_optunas and isinstance(cause, Exception) else error
