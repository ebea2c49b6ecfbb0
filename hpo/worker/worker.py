"""A worker's loop: claim a trial, run it, have its changes accepted, and store its result."""

from __future__ import annotations

import gc
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Any, Protocol, TypeVar

import psutil

from ...storage.errors import StorageError
from ...storage.files import remove
from ...storage.optuna_private import is_stopped
from ...storage.queue.claims import NoTrial
from ...storage.secrets import mask_standard_streams, remember_environment
from ...storage.trial_folders import DEPENDENT
from ...storage.worker_queue import WorkerQueue
from ...storage.worker_storage import WorkerStorage
from ...storage.write_buffer import WriteBuffer
from ...trials.context import Interrupted
from ..effects.files import FileWatcher, written_files
from ..effects.saved_variables import save_generators
from ..effects.undo import UNDO
from ..effects.variables import TrialVariables, VariableChanges
from ..errors import ScriptError, UsageError, user_traceback
from ..gpus import GpuCheck
from ..pausing import Pausing
from ..ranks.leader import Leader, RankFailure
from ..study.copies import edit_since_submit
from ..study.source import note_read_files
from . import output
from .attempt import Attempt
from .memory_study import unsaved
from .messages import (
    AskToCommit,
    Assignment,
    Ended,
    FatalError,
    Idle,
    NoConnection,
    Proceed,
    Refused,
)
from .samplers import exhaustion_test, set_sampler_and_pruner
from .spec import ObjectiveSpec
from .supervisor_connection import SupervisorConnection

T = TypeVar("T")

MAX_GROWTH_BYTES = 1 << 30


class CallingProcess(Protocol):
    """What is left to do for a trial in the process that has called ``optimize``."""

    def save_variables(self, number: int) -> None: ...

    def are_variables_saved(self) -> bool: ...

    def after_trial(self, trial_id: int, error: BaseException | None) -> bool:
        """Run the callbacks. Returns whether ``optimize`` is now to raise."""


class Worker:
    def __init__(
        self,
        supervisor: SupervisorConnection,
        assignment: Assignment,
        spec: ObjectiveSpec,
        variables: TrialVariables,
        writers: list[Any],
        leader: Leader | None,
        caller: CallingProcess | None = None,
    ) -> None:
        """``caller`` is given if this is that process. ``writers`` are the files open in it."""
        self.supervisor, self.spec, self.leader = supervisor, spec, leader
        self.joined, self.options = joined, options = assignment.study, assignment.options
        self.folder = options.root / joined.settings.folder
        self._assignment, self._caller = assignment, caller
        self.variables, self._is_dependent = variables, assignment.is_dependent
        self._is_confirming = joined.confirmed_folder is not None
        remember_environment()  # The set-up may have loaded further secrets.
        mask_standard_streams()
        unsaved.clear()
        self.queue = WorkerQueue(assignment.url, joined.key, supervisor.waits)
        self.storage = WorkerStorage(self.queue, joined.directions)
        self.files = FileWatcher(self.folder, assignment.worker, variables.strings(), writers)
        if joined.confirmed_folder is not None:
            self.files.protected = written_files(options.root / joined.confirmed_folder)
        self._answer_to(self.queue.connect())
        self.study = spec.bind(joined.key.name, self.storage, self.folder)
        set_sampler_and_pruner(self.study, spec, assignment)
        self._exhausted = exhaustion_test(self.study.sampler)
        self.pausing = Pausing(self.study, self.queue, assignment, supervisor.send)
        self.gpu_check = GpuCheck(assignment.has_gpu, supervisor.send)
        self._first_size: int | None = None

    def run(self) -> None:
        """Returns when no trial is left for it. If it should be replaced, it exits instead."""
        supervisor = self.supervisor
        while isinstance(claimed := self._claim(), WriteBuffer):
            supervisor.catch_signals()
            self.gpu_check.look(has_run=False)
            attempt = self._run_trial(claimed)
            self.gpu_check.look(has_run=False)
            if self._report_end(attempt, claimed):
                claimed = NoTrial.FINISHED
                break
            is_spoiled = attempt.needs_new_process or (self.leader and not self.leader.is_usable)
            del attempt
            if self.spec.gc_after_trial:
                gc.collect()
            is_optional = self.options.isolate or self._has_grown()
            is_optional &= self._caller is None or self._caller.are_variables_saved()
            if self._assignment.is_replaceable and (is_spoiled or is_optional):
                supervisor.exit()
        self.queue.free_connection()
        supervisor.send(Idle(claimed))

    def _claim(self) -> WriteBuffer | NoTrial:
        supervisor, assignment, pause, choice = self.supervisor, self._assignment, 0.02, None
        while not (supervisor.draining or supervisor.interrupted):
            if edit := edit_since_submit(in_trial=True):
                raise UsageError(edit)
            future = self.queue.claim(
                assignment.runner, assignment.worker, self._exhausted, choice, self._is_confirming
            )
            answer, choice = self._answer_to(future), None
            if answer is NoTrial.NEEDS_CHOICE:
                choice = self.pausing.choose()
                continue
            waits_for_peers = answer is NoTrial.ELSEWHERE and not self.options.no_wait
            if not (answer is NoTrial.LATER or waits_for_peers):
                return answer
            if pause >= 1:
                self.queue.free_connection()  # A worker that holds a trial may need it.
            supervisor.sleep(pause)
            self.pausing.lap()
            pause = min(1.0, pause * 1.5)
        supervisor.exit_if_interrupted()
        return NoTrial.STOPPED

    def _answer_to(self, request: Future[T]) -> T:
        """Between trials. A worker that gets no connection says so, and is free to leave."""
        supervisor, told = self.supervisor, False
        while not wait([request], 0.1).done:
            if (refusal := self.queue.connection_limit_error) and not told:
                supervisor.send(NoConnection(refusal))
                told = True
            if supervisor.interrupted or (refusal and supervisor.draining):
                raise Interrupted
        if told:
            supervisor.send(NoConnection(None))
        return request.result()

    def _run_trial(self, buffer: WriteBuffer) -> Attempt:
        attempt, number = Attempt(self, buffer), buffer.lease.number
        self.files.keeps_originals = self._is_confirming or not self._is_dependent
        self.queue.begin(buffer)
        with ExitStack() as cleanup, suppress(Interrupted):
            cleanup.callback(output.reopen_closed_streams)
            cleanup.callback(self.queue.end)
            if self._assignment.reseeds:
                self.variables.reseed(attempt.seed)
            else:
                save_generators(self.variables.generators, attempt.folder)
            try:
                with self.files.watching(number, attempt.folder):
                    result = attempt.run(cleanup)
            except Interrupted:
                # What it has changed is in this process alone, and must not reach a later trial.
                changes = VariableChanges() if self._caller else self.variables.changes()
                attempt.needs_new_process |= bool(changes.dependence or changes.has_appends)
                raise
            attempt.store_attributes()
            self._have_changes_accepted(number, attempt.error.reason if attempt.error else "")
            # A rerun compares the files at a study's first call, and they may change after that.
            spec = self.spec
            called = spec.began if spec.script.repeats else spec.called
            note_read_files(self.folder, *self.files.read_and_written(), spec.began, called)
            attempt.finish(result)
            if not self._exhausted:  # Such a sampler may stop too early; our own test is exact.
                attempt.asked_to_stop = is_stopped(self.study)
        if buffer.ended and not self._is_confirming:  # A paused one may yet have to start again.
            remove(attempt.folder / UNDO)
        if (buffer.ended or buffer.pause) and attempt.asked_to_stop and not self._is_confirming:
            self.queue.stop_study()
        return attempt

    def _have_changes_accepted(self, number: int, error: str) -> None:
        """If the trial may have been spoiled by another, the supervisor ends this process here."""
        assignment, changes, file = self._assignment, VariableChanges(), None
        if not (self._is_dependent and self._caller):
            # After a mere objective, no script goes on that could read a harmless change.
            is_read = self.spec.script.has_study or self.variables.changes().dependence
            changes = self.variables.changes(with_data=bool(is_read and not self._caller))
            file = self.files.shared(by_workers=True, error=error)
            self.variables.forget_changes()
        if unsaved and not (self._caller or self._is_confirming):
            why = f"they set the attribute `{min(unsaved)}`, which can't be sent between processes"
            changes = VariableChanges(dependence=why, data=None)
        if self.options.independent:
            changes, file = VariableChanges(data=changes.data or b""), None
        is_news = changes.dependence or file or changes.data or changes.fills_lru_cache
        if is_news or (assignment.checks_every_trial and not self._caller):
            self.supervisor.send(AskToCommit(number=number, changes=changes, shared_file=file))
            self.supervisor.expect(Proceed, patiently=True)
        self._is_dependent |= bool(changes.dependence or file)
        if self._is_dependent:
            with suppress(OSError):
                (self.folder / DEPENDENT).touch()
        if self._caller:
            self._caller.save_variables(number)

    def may_be_dependent(self) -> bool:
        """Whether another trial could see what the running one has changed so far."""
        if self.options.independent:
            return False
        if self.variables.code.records_in_finally:  # Each pause would add a record.
            return True
        changes = self.variables.changes()
        is_changed = self._is_dependent or changes.dependence or changes.has_appends
        draws_on = changes.has_draws and not self._assignment.reseeds
        return bool(is_changed or draws_on or self.files.may_be_shared())

    def _report_end(self, attempt: Attempt, buffer: WriteBuffer) -> bool:
        """Returns whether this worker is to take no further trial."""
        supervisor, ended = self.supervisor, buffer.ended
        error, escaping = (attempt.error, attempt.escaping) if ended else (None, None)
        trial_id = buffer.lease.trial_id
        if attempt.refusal:
            supervisor.send(Refused(attempt.refusal))
        # As in Optuna, callbacks hear of a failure only if `catch` names its error.
        is_told = ended and not (error and not error.expected)
        is_over = bool(self._caller and is_told and self._caller.after_trial(trial_id, escaping))
        is_for_caller = is_told and not self._caller and (escaping or self.spec.has_callbacks)
        supervisor.send(
            Ended(
                stored=ended or bool(buffer.pause),
                error=error,
                call_back=trial_id if is_for_caller else None,
                escaping=self.spec.pack(escaping) if escaping and is_for_caller else None,
            )
        )
        if error or is_for_caller:
            supervisor.expect(Proceed, patiently=True)
        return is_over or bool(attempt.refusal)

    def _has_grown(self) -> bool:
        size = psutil.Process().memory_info().rss
        self._first_size = self._first_size or size
        # The variables of dependent trials may grow by design, and a new process gets them back.
        return size - self._first_size > MAX_GROWTH_BYTES and not self._is_dependent


def work(supervisor: SupervisorConnection, make: Callable[[], Worker]) -> None:
    """Run a worker until it is idle, and tell the supervisor of anything that ends it sooner."""
    worker = None
    try:
        (worker := make()).run()
    except Interrupted:
        supervisor.send(Idle(NoTrial.STOPPED))
    except (UsageError, ScriptError, StorageError) as error:
        supervisor.send(FatalError(str(error)))
    except RankFailure:
        supervisor.await_kill()
    except Exception as error:
        # After a signal, torch may tell of its loader workers' deaths at any line.
        is_stopped = supervisor.interrupted
        supervisor.send(Idle(NoTrial.STOPPED) if is_stopped else FatalError(user_traceback(error)))
    finally:
        if worker:
            worker.queue.close()
