"""One call of ``optimize`` from start to end: join the study, run its workers, and wind up."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar
from unittest.mock import patch

from optuna.trial import TrialState

from ...observers.formatting import counted
from ...storage.errors import StudyGone
from ...storage.optuna_storage import TIMEOUT_SECONDS
from ...storage.queue import runners
from ...storage.queue.runners import Runner
from ...storage.rows import study_rows
from ...storage.rows.trial_rows import list_trials
from ...storage.snapshots import Budget
from ...storage.sql.connection import Session
from ...storage.trial_folders import drop_checkpoints, trial_folder
from ..doctor import starting_warnings
from ..effects.files import undo
from ..errors import StudyFailed, UsageError
from ..gpus import choose_gpus, device_name, gpu_sets, worker_environment
from ..pausing import prune_at_end, record_pruned
from ..study.join import JoinedStudy, undo_joining
from ..study.run_record import finish_call
from ..worker.messages import (
    Assignment,
    Done,
    Joined,
    Launch,
    Loaded,
    OptimizeCall,
    Ready,
    Shutdown,
)
from ..worker.supervisor_connection import GRACE_SECONDS
from .commits import Commits
from .heartbeat import HeartbeatThread
from .job import RunnerJob, start_message
from .pool import StopReason, WorkerPool
from .process import Phase, WorkerProcess
from .program import Stopped, UserProgram
from .signals import TICK_SECONDS
from .slot import Slot

T = TypeVar("T")


def supervise(program: UserProgram, job: RunnerJob, call: OptimizeCall) -> Done:
    """Raises ``UsageError`` or ``StorageError`` for bad input."""
    with ExitStack() as cleanup:
        try:
            return _Supervisor(program, job, call, cleanup).run()
        except Stopped:
            return Done(is_cut_short=True, signal=program.signals.received)


class _Supervisor:
    def __init__(
        self, program: UserProgram, job: RunnerJob, call: OptimizeCall, cleanup: ExitStack
    ) -> None:
        self._program, self._job, self._call = program, job, call
        self._options, self._signals = call.options, program.signals
        self._script = job.followed(call.script)
        self._slots: list[Slot] = []
        self._notes: list[str] = []
        program.caller.phase = Phase.LOADING  # Until it is made a worker.
        self._gpus, self._count = self._choose_workers()
        self._screen = cleanup.enter_context(ExitStack())
        cleanup.callback(self._end_workers)

    def run(self) -> Done:
        program, options = self._program, self._options
        joining = partial(self._job.join, self._call, program.set_up_seed)
        self._database, study = self._wait_for(_in_thread(joining))
        self._study, url = study, self._database.url
        self._joined = Joined(url=url, study=study, options=options, workers=self._count)
        program.caller.channel.send(self._joined)
        try:
            ready = program.expect(Ready)
        except UsageError:
            self._database.write(partial(undo_joining, study=study), timeout=TIMEOUT_SECONDS)
            raise
        if study.is_over:
            return Done()
        has_had_more, self._count = self._count > 1, 1 if ready.in_caller else self._count
        runner, self._ids = self._wait_for(_in_thread(self._enter))
        self._display = self._screen.enter_context(program.open_display(options))
        for line in [] if self._script.repeats else start_message(study, runner, self._count):
            self._display.say(line)
        if ready.why_alone and has_had_more:
            self._notes.append(_alone(ready.why_alone))
        for line in self._notes:
            self._display.say(line)
        folder = options.root / study.settings.folder
        self._heartbeat = HeartbeatThread(
            self._database, study.key, runner, folder, self._signals.wake
        )
        try:
            pool = self._run_pool(ready)
            if pool.dependence:
                pool = self._run_again_alone(pool)
            done = self._conclude(pool)
        finally:
            self._leave()
            self._job.after_runs(study)
        self._database.close_if_idle()  # The summary may need its connection.
        self._screen.close()
        return self._summarize(pool, done)

    def _choose_workers(self) -> tuple[list[str], int]:
        options, script, visible = self._options, self._script, self._call.visible
        gpus = gpu_sets(choose_gpus(options.gpus), options)
        asked = options.workers or script.workers
        if visible and options.gpus is None:
            had_several = len(gpus) > 1
            with patch.dict(os.environ, visible):
                gpus = gpu_sets(choose_gpus(None), options)
            if had_several and asked and asked > max(len(gpus), 1) and any(gpus):
                asked = len(gpus)
                self._notes.append(
                    f"The script sets {next(iter(visible))}, which leaves room for "
                    f"{counted(asked, 'worker')}. For more, choose the GPUs with --gpus."
                )
        is_allotted = options.gpus is not None or "SLURM_JOB_ID" in os.environ
        if not asked and self._call.script.prefers_one_worker and not is_allotted:
            asked = 1
            if len(gpus) > 1:
                idle = counted(len(gpus) - 1, "GPU")
                self._notes.append(
                    f"One worker leaves {idle} idle. --workers {len(gpus)} uses all."
                )
        return gpus, asked or len(gpus) or 1

    def _enter(self) -> tuple[Runner, range]:
        study, timeout = self._study, self._options.timeout or self._script.timeout
        self._notes += starting_warnings(self._database, self._options.root, self._count)

        def register(session: Session) -> tuple[Runner, range]:
            runner = Runner(
                job=_slurm_job(),
                lease_seconds=self._options.lease_timeout,
                timeout_seconds=timeout,
                seconds_left=timeout,
            )
            if timeout is None and study.budget == Budget():
                runner = _with_peers_timeout(session, study, runner)
            ids = study_rows.reserve_worker_ids(session, study.key, self._count)
            runners.write_heartbeat(session, study.key, runner)
            return runner, ids

        return self._database.write(register, timeout=TIMEOUT_SECONDS)

    def _run_pool(self, ready: Ready, *, is_first: bool = True) -> WorkerPool:
        options, ranks, script = self._options, self._options.nproc_per_trial, self._script
        self._slots = [
            Slot(
                self._ids[index],
                device_name(index, self._gpus, ranks),
                worker_environment(index, self._count, self._gpus, ranks),
                self._display,
            )
            for index in range(self._count)
        ]
        has_callbacks = script.has_callbacks and not ready.in_caller
        keeps_order = ready.may_change_variables and not options.independent
        assignment = Assignment(
            url=self._database.url,
            study=self._study,
            options=options,
            runner=self._heartbeat.runner.id,
            # Only a script that runs its trials itself draws on from one to the next, as in python.
            reseeds=not (ready.in_caller and script.has_study and not script.default_name),
            keeps_seed=is_first and (self._ids[0] == 0 or bool(script.repeats and ready.in_caller)),
            is_replaceable=self._program.can_restart or not ready.in_caller,
            is_dependent=ready.is_dependent,
            checks_every_trial=has_callbacks or keeps_order,
        )
        pool = WorkerPool(
            self._slots,
            self._program,
            start=partial(self._start, ready),
            assignment=assignment,
            commits=Commits(self._count, has_callbacks=has_callbacks, keeps_order=keeps_order),
            heartbeat=self._heartbeat,
            display=self._display,
        )
        pool.run()
        self._shut_down_workers()
        return pool

    def _start(self, ready: Ready, slot: Slot) -> WorkerProcess:
        program = self._program
        if not ready.in_caller:
            launch = Launch(options=self._options, environment=slot.environment)
            return program.start_worker(launch, self._joined if ready.repeats_set_up else None)
        if program.caller.poll() is not None:
            return program.restart(self._call.index, self._joined)
        program.caller.phase = Phase.LOADED
        return program.caller

    def _run_again_alone(self, pool: WorkerPool) -> WorkerPool:
        """Take back what the overlapping trials have written, and go on in the calling process."""
        study, reason = self._study, str(pool.dependence)
        listing = partial(list_trials, study_id=study.key.study_id)
        trials = self._wait_for(self._heartbeat.submit(listing), self._heartbeat)
        again = [n for _, n, state in trials if state is TrialState.WAITING and n in pool.spoiled]
        folders = [trial_folder(self._options.root / study.settings.folder, n) for n in again]
        undo(folders)
        for folder in folders:
            drop_checkpoints(folder)
        if pool.yields_to_peer:
            pool.refuse(
                f"Trials must run one at a time, since {reason}, and another runner is at work on "
                "this study. Let that one finish it, or make the trials independent."
            )
        if pool.stop_reason is not StopReason.DEPENDENT:
            return pool
        if self._count > 1:
            repeated = f" Trials that overlapped start again: {', '.join(map(str, again))}."
            self._display.say(_alone(reason) + repeated * bool(again))
        self._count = 1
        return self._run_pool(Ready(in_caller=True, is_dependent=True), is_first=False)

    def _conclude(self, pool: WorkerPool) -> Done:
        program, study, heartbeat = self._program, self._study, self._heartbeat
        if pool.is_refused:
            self._wait_for(heartbeat.submit(partial(undo_joining, study=study)), heartbeat)
            raise UsageError(pool.error_text)
        if pool.error_text:
            return Done(error=StudyFailed(pool.error_text))
        if pool.stop_reason is StopReason.STOPPED or self._signals.received:
            is_endless = study.budget == Budget() and heartbeat.runner.timeout_seconds is None
            return Done(is_cut_short=not is_endless, signal=self._signals.received)
        if pool.is_over:
            return Done()
        if pool.stop_reason is not StopReason.FINISHED:
            return Done(goes_on=False)
        if study.settings.pause or heartbeat.sees_paused:
            ending = partial(prune_at_end, key=study.key, own_runner=heartbeat.runner.id)
            record_pruned(self._options.root, self._wait_for(heartbeat.submit(ending), heartbeat))
        take = study_rows.epilogue_taker(study.key, study.joined_at)
        if not (self._script.has_study and self._wait_for(heartbeat.submit(take), heartbeat)):
            return Done(goes_on=False)
        finish_call(self._options, self._call.index)
        if program.caller.poll() is not None and program.can_restart:
            program.restart(self._call.index, self._joined)
            program.expect(Loaded)
        return Done()

    def _summarize(self, pool: WorkerPool, done: Done) -> Done:
        is_one_more_trial = self._script.repeats and self._script.trials == 1
        is_cut_off = self._heartbeat.error or self._signals.received
        if is_one_more_trial or is_cut_off or not self._heartbeat.closed(0):
            return done
        report = partial(self._job.final_report, pool.stop_reason, self._joined)
        try:
            words = self._wait_for(_in_thread(report))
        except StudyGone as error:
            return Done(error=done.error or StudyFailed(str(error)))
        # A script's own last words are its result, and have stdout to themselves.
        self._program.print(words, sys.stderr if self._script.has_study else sys.stdout)
        return Done(error=StudyFailed(self._job.error_text)) if self._job.error_text else done

    def _wait_for(self, future: Future[T], heartbeat: HeartbeatThread | None = None) -> T:
        future.add_done_callback(lambda _: self._signals.wake())
        while not future.done():
            self._program.listen()
            if self._signals.received or (heartbeat and heartbeat.error):
                raise Stopped
            self._signals.wait(TICK_SECONDS)
        return future.result()

    def _workers(self) -> list[WorkerProcess]:
        return [s.process for s in self._slots if s.process and not s.process.is_caller]

    def _shut_down_workers(self) -> None:
        for process in (leaving := self._workers()):
            process.channel.send(Shutdown())
            process.kill_in(GRACE_SECONDS)
        while (leaving := [p for p in leaving if p.poll() is None]) and not self._signals.forced:
            self._signals.wait(TICK_SECONDS, leaving)
            for process in leaving:
                process.receive()
        self._end_workers()

    def _end_workers(self) -> None:
        for process in self._workers():
            process.close()
        self._slots = []

    def _leave(self) -> None:
        """If the database stays away, the leases run out by themselves."""
        heartbeat = self._heartbeat
        heartbeat.close()
        began, brief = time.monotonic(), min(3.0, 0.6 * self._options.seconds_to_save)
        while not heartbeat.closed(0.05):
            self._program.listen()
            hurry = self._signals.received or heartbeat.outage
            if time.monotonic() - began > (1 if self._signals.forced else brief if hurry else 600):
                heartbeat.abandon()
                return
        if heartbeat.snapshot:
            self._display.update(heartbeat.snapshot.overview)


def _alone(reason: str) -> str:
    return (
        f"Trials run one at a time, since {reason}. For more workers, give each trial its own, "
        "or add --independent if that is harmless."
    )


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """On a thread that does not hold up the exit, as an executor's would."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def _with_peers_timeout(session: Session, study: JoinedStudy, runner: Runner) -> Runner:
    """Joining a study that only time limits, a runner ends when its peers do."""
    peers = [seen.runner for seen in runners.heartbeats(session, study.key) if seen.live]
    last = max(peers, key=lambda peer: peer.seconds_left or 0.0, default=runner)
    return replace(runner, timeout_seconds=last.timeout_seconds, seconds_left=last.seconds_left)


def _slurm_job() -> str | None:
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")
