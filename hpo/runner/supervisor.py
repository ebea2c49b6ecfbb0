"""One call of ``optimize`` from start to end: join the study, run its workers, and wind up."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar
from unittest.mock import patch

from optuna.trial import TrialState

from ...observers.formatting import counted, duration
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
from ..effects.undo import order_appends, undo
from ..errors import StudyFailed, UsageError
from ..gpus import choose_gpus, device_name, gpu_sets, worker_environment
from ..pausing import prune_at_end, record_pruned
from ..study.join import undo_joining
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
from .failures import Failures
from .heartbeat import HeartbeatThread
from .jobs import RunnerJob
from .pool import StopReason, WorkerPool
from .process import OomKillCounter, Process
from .program import Stopped, UserProgram
from .signals import TICK_SECONDS
from .slot import Slot

T = TypeVar("T")


def supervise(program: UserProgram, job: RunnerJob, call: OptimizeCall) -> Done:
    """Raises ``UsageError`` or ``StorageError`` for bad input."""
    with suppress(Stopped):
        return _Supervisor(program, job, call).run()
    return Done(is_cut_short=True, signal=program.signals.received)


class _Supervisor:
    def __init__(self, program: UserProgram, job: RunnerJob, call: OptimizeCall) -> None:
        self._program, self._job, self._call = program, job, call
        self._options, self._signals = call.options, program.signals
        self._script = job.followed(call.script)
        self._notes: list[str] = []
        self._gpus, self._count = self._choose_workers()
        self._oom_kills = OomKillCounter()
        self._heartbeat: HeartbeatThread
        self._drawn_at = 0.0

    def run(self) -> Done:
        program, options = self._program, self._options
        seed = program.launch.set_up.seed if program.launch else None
        self._database, study = self._in_thread(lambda: self._job.join(self._call, seed))
        self._study, self._folder = study, options.root / study.settings.folder
        url = self._database.url
        self._joined = Joined(url=url, study=study, options=options, workers=self._count)
        program.caller.channel.send(self._joined)
        try:
            ready = program.expect(Ready)
        except UsageError:
            self._database.write(partial(undo_joining, study=study), timeout=TIMEOUT_SECONDS)
            raise
        if study.is_over:
            return Done()
        why_alone = ready.why_alone if ready.in_caller and self._count > 1 else None
        alone = [_alone(why_alone)] if why_alone else []
        self._count = 1 if ready.in_caller else self._count
        runner, self._ids = self._in_thread(self._enter)
        with program.open_display(progress="progress" not in options.switched_off) as self._display:
            start = [] if self._script.repeats else [self._start_message(runner), *study.notes]
            for line in (*start, *self._notes, *alone):
                self._display.say(line)
            self._heartbeat = HeartbeatThread(
                self._database, study.key, runner, self._folder, self._signals.wake
            )
            try:
                pool = self._run_pool(ready, is_first=True)
                if pool.commits.dependence:
                    pool = self._run_again_alone(pool)
                order_appends(self._folder, self._ids)
                done = self._conclude(pool)
            finally:
                self._leave()
                self._job.after_runs(study)
        self._database.close_if_idle()  # The summary may need its connection.
        return self._summarize(pool, done)

    def _choose_workers(self) -> tuple[list[str], int]:
        options, visible = self._options, self._call.visible
        gpus = gpu_sets(choose_gpus(options.gpus), options)
        asked = options.workers or self._script.workers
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
            asked, idle = 1, counted(len(gpus) - 1, "GPU")
            if len(gpus) > 1:
                self._notes += [f"One worker leaves {idle} idle. --workers {len(gpus)} uses all."]
        return gpus, asked or len(gpus) or 1

    def _enter(self) -> tuple[Runner, range]:
        """Become one of the study's runners. Returns the ids of its workers too."""
        key, timeout = self._study.key, self._options.timeout or self._script.timeout
        self._notes += starting_warnings(self._database, self._options.root, self._count)

        def register(session: Session) -> tuple[Runner, range]:
            own = Runner(job=_slurm_job(), lease_seconds=self._options.lease_timeout)
            runner = replace(own, timeout_seconds=timeout, seconds_left=timeout)
            if timeout is None and self._study.budget == Budget():  # It ends when its peers do.
                peers = runners.live_runners(session, key)
                last = max(peers, key=lambda peer: peer.seconds_left or 0.0, default=own)
                runner = replace(
                    own, timeout_seconds=last.timeout_seconds, seconds_left=last.seconds_left
                )
            ids = study_rows.reserve_worker_ids(session, key, self._count)
            runners.write_heartbeat(session, key, runner)
            return runner, ids

        return self._database.write(register, timeout=TIMEOUT_SECONDS)

    def _start_message(self, runner: Runner) -> str:
        study = self._study
        budget = {"trial": study.budget.trials, "epoch": study.budget.epochs}
        limits = [counted(number, unit) for unit, number in budget.items() if number is not None]
        limits += [] if runner.timeout_seconds is None else [duration(runner.timeout_seconds)]
        limit = " or ".join(limits) or "no limit (Ctrl-C or `trialyard stop` ends it)"
        return (
            f"Study {study.key.name!r}: {', '.join(study.directions)}, {limit}, "
            f"{counted(self._count, 'worker')}, seed {study.settings.seed}."
        )

    def _run_pool(self, ready: Ready, *, is_first: bool) -> WorkerPool:
        program, options, display = self._program, self._options, self._display
        has_callbacks = self._script.has_callbacks and not ready.in_caller
        keeps_order = ready.may_change_variables and not options.independent
        slots = [
            self._slot(index, ready, is_first and not index, has_callbacks or keeps_order)
            for index in range(self._count)
        ]
        commits = Commits(slots, program, has_callbacks=has_callbacks, keeps_order=keeps_order)
        failures = Failures(
            slots, options.max_failures, self._script.trials, display, can_retry=self._job.can_retry
        )
        pool = WorkerPool(
            slots, ready.in_caller, program, commits, failures, self._heartbeat, display
        )
        pool.fallback = None if ready.in_caller else ready.why_alone
        try:
            while pool.step():
                self._publish(slots)
                seconds = min(self._heartbeat.seconds_left or TICK_SECONDS, TICK_SECONDS)
                self._signals.wait([*pool.processes, program.caller], seconds)
            self._shut_down([] if ready.in_caller else pool.processes)
        finally:
            for process in [] if ready.in_caller else pool.processes:
                process.close()
        return pool

    def _slot(self, index: int, ready: Ready, is_first: bool, checks_every_trial: bool) -> Slot:
        program, options, script = self._program, self._options, self._script
        device = device_name(index, self._gpus, options.nproc_per_trial)
        environment = worker_environment(index, self._count, self._gpus, options.nproc_per_trial)
        assignment = Assignment(
            url=self._database.url,
            study=self._study,
            options=options,
            runner=self._heartbeat.runner.id,
            worker=self._ids[index],
            environment=environment,
            has_gpu=not device.endswith("cpu"),
            # Only a script that runs its trials itself draws on from one to the next, as in python.
            reseeds=not (ready.in_caller and script.has_study and not script.default_name),
            keeps_seed=is_first and (self._ids[0] == 0 or bool(script.repeats and ready.in_caller)),
            predecessors=int(ready.is_dependent),
            is_replaceable=program.can_restart or not ready.in_caller,
            is_dependent=ready.is_dependent,
            checks_every_trial=checks_every_trial,
        )

        def start() -> Process:
            if ready.in_caller:
                is_alive = program.caller.poll() is None
                return program.caller if is_alive else program.restart(self._call, self._joined)
            joined = self._joined if ready.repeats_set_up else None
            launch = Launch(options=options, environment=environment, joined=joined)
            return program.start_worker(launch)

        shared = self._heartbeat, self._display, self._signals, self._oom_kills
        return Slot(assignment, device, start, *shared)

    def _publish(self, slots: list[Slot]) -> None:
        """Tell the screen, and the next heartbeat, what the workers are doing."""
        heartbeat = self._heartbeat
        while heartbeat.requeued:
            number = heartbeat.requeued.popleft().number
            self._display.say(f"Trial {number} is back in the queue: its runner is gone.")
        if time.monotonic() - self._drawn_at < TICK_SECONDS / 2:
            return
        self._oom_kills.update()
        at_work = (slot for slot in slots if not (slot.is_retired or slot.unconnected_since))
        heartbeat.workers = tuple(slot.status() for slot in at_work)
        if heartbeat.snapshot:  # The first is shown at once: what ends after it is this run's news.
            self._drawn_at, overview = time.monotonic(), heartbeat.snapshot.overview
            others = (worker for worker in overview.workers if worker.id not in self._ids)
            workers = sorted([*heartbeat.workers, *others], key=lambda worker: worker.id)
            self._display.update(replace(overview, workers=tuple(workers)), outage=heartbeat.outage)

    def _shut_down(self, workers: list[Process]) -> None:
        for process in workers:
            process.channel.send(Shutdown())
            process.kill_in(GRACE_SECONDS)
        while (workers := [p for p in workers if p.poll() is None]) and not self._signals.forced:
            self._signals.wait(workers)
            for process in workers:
                process.receive()

    def _run_again_alone(self, pool: WorkerPool) -> WorkerPool:
        """Take back what the overlapping trials have written, and go on in the calling process."""
        reason, rejected = str(pool.commits.dependence), pool.commits.rejected
        trials = self._write(partial(list_trials, study_id=self._study.key.study_id))
        again = [n for _, n, state in trials if state is TrialState.WAITING and n in rejected]
        undo(folders := [trial_folder(self._folder, number) for number in again])
        for folder in folders:
            drop_checkpoints(folder)
        if pool.has_older_peer:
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
            self._write(partial(undo_joining, study=study))
            raise UsageError(pool.error_text)
        if pool.error_text:
            return Done(error=StudyFailed(pool.error_text))
        if pool.stop_reason is StopReason.STOPPED or self._signals.received:
            is_endless = study.budget == Budget() and heartbeat.runner.timeout_seconds is None
            return Done(is_cut_short=not is_endless, signal=self._signals.received)
        if pool.raises or pool.stop_reason is not StopReason.FINISHED:
            return Done(goes_on=pool.raises)
        if study.settings.pause or (heartbeat.snapshot and heartbeat.snapshot.overview.paused):
            ending = partial(prune_at_end, key=study.key, own_runner=heartbeat.runner.id)
            record_pruned(self._options.root, self._write(ending))
        take = study_rows.epilogue_taker(study.key, study.joined_at)
        if not (self._script.has_study and self._write(take)):
            return Done(goes_on=False)
        finish_call(self._options, self._call.index)
        if program.caller.poll() is not None and program.can_restart:
            program.restart(self._call, self._joined)
            program.expect(Loaded)
        return Done()

    def _leave(self) -> None:
        """If the database stays away, the leases run out by themselves."""
        heartbeat = self._heartbeat
        heartbeat.close()
        began, brief = time.monotonic(), min(3.0, 0.6 * self._options.seconds_to_save)
        while not heartbeat.closed(0.05):
            self._program.listen()
            hurry = self._signals.received or heartbeat.outage
            if time.monotonic() - began > (1 if self._signals.forced else brief if hurry else 600):
                return heartbeat.abandon()
        if heartbeat.snapshot:
            self._display.update(heartbeat.snapshot.overview)

    def _summarize(self, pool: WorkerPool, done: Done) -> Done:
        is_one_more_trial = self._script.repeats and self._script.trials == 1
        is_cut_off = self._heartbeat.error or self._signals.received
        if is_one_more_trial or is_cut_off or not self._heartbeat.closed(0):
            return done
        try:
            words = self._in_thread(lambda: self._job.final_report(pool.stop_reason, self._joined))
        except StudyGone as error:
            return Done(error=done.error or StudyFailed(str(error)))
        # A script's own last words are its result, and have stdout to themselves.
        self._program.print(words, sys.stderr if self._script.has_study else sys.stdout)
        return Done(error=StudyFailed(self._job.error_text)) if self._job.error_text else done

    def _write(self, job: Callable[[Session], T]) -> T:
        """One transaction, on the heartbeat's thread."""
        return self._wait_for(self._heartbeat.submit(job), self._heartbeat)

    def _in_thread(self, work: Callable[[], T]) -> T:
        """On a thread that does not hold up the exit, as an executor's would."""
        future: Future[T] = Future()

        def call() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return self._wait_for(future)

    def _wait_for(self, future: Future[T], heartbeat: HeartbeatThread | None = None) -> T:
        future.add_done_callback(lambda _: self._signals.wake())
        while not future.done():
            self._program.listen()
            if self._signals.received or (heartbeat and heartbeat.error):
                raise Stopped
            self._signals.wait()
        return future.result()


def _alone(reason: str) -> str:
    return (
        f"Trials run one at a time, since {reason}. For more workers, give each trial its own, "
        "or add --independent if that is harmless."
    )


def _slurm_job() -> str | None:
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")
