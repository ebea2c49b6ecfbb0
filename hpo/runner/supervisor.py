"""``trialyard run`` from start to end: load the script, join the study, work, and wind up."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TextIO, TypeVar

from ...storage.errors import StudyGone
from ...storage.optuna_storage import PATIENCE_SECONDS
from ...storage.queue import runners
from ...storage.queue.runners import Runner
from ...storage.rows import study_rows
from ...storage.snapshots import Budget
from ...storage.sql.connection import Database, Session
from ...storage.sql.schema import open_database
from ...storage.sql.url import parse_url, sqlite_file
from ..display.live import open_display
from ..display.terminal import NonBlockingWriter
from ..doctor.checks import starting_warnings
from ..errors import UsageError
from ..gpus import choose_gpus, device_name, gpu_sets, worker_environment
from ..pausing import prune_at_end, record_pruned
from ..ranks.messages import RankEnded
from ..ranks.rendezvous import refuse_under_torchrun
from ..script.written_files import written_paths
from ..study.config import ScriptSettings
from ..study.join import JoinedStudy, check_writable, undo_joining
from ..worker.messages import (
    Assignment,
    Condition,
    FatalError,
    Idle,
    Launch,
    Loaded,
    Notice,
    Shutdown,
)
from .banners import start_message
from .heartbeat import HeartbeatThread
from .job import RunnerJob
from .notices import Notices
from .pool import TICK_SECONDS, StopReason, WorkerPool
from .process import Phase, WorkerProcess, describe_exit
from .signals import Signals
from .slot import GRACE_SECONDS, Slot

T = TypeVar("T")


class _Signalled(Exception):
    """A signal came while nothing was running that needs to be put back."""


@dataclass(frozen=True, kw_only=True)
class _Membership:
    database: Database
    study: JoinedStudy
    runner: Runner
    ids: range


def run(job: RunnerJob) -> int:
    """Returns the exit status. Raises ``UsageError`` or ``StorageError`` for bad input."""
    options = job.options
    check_writable(options.root)
    refuse_under_torchrun()
    gpus = gpu_sets(choose_gpus(options.gpus), options)
    if options.storage:  # A bad URL is refused before the script takes its time to load.
        url = parse_url(options.storage)
        if not (file := sqlite_file(url)) or file.exists():
            open_database(url).check_writable()
    with Signals() as signals, ExitStack() as cleanup:
        try:
            code = Supervisor(job, gpus, signals, cleanup).run()
        except _Signalled:
            code = 0
        return 128 + signals.received if signals.received else code


class Supervisor:
    def __init__(
        self, job: RunnerJob, gpus: list[str], signals: Signals, cleanup: ExitStack
    ) -> None:
        options = self._options = job.options
        self._job, self._gpus, self._signals = job, gpus, signals
        self._count = options.workers or len(gpus) or 1
        self._launch = Launch(options=options, console=(os.dup(1), os.dup(2)))
        self._screen = cleanup.enter_context(ExitStack())
        progress = "progress" not in options.switched_off
        stream = self._screen.enter_context(self._writer(sys.stderr))
        self._display = self._screen.enter_context(open_display(stream, progress=progress))
        self._notices = Notices(self._display)
        self._slots = [self._slot(0)]
        cleanup.callback(self._end_processes)

    def run(self) -> int:
        loaded = self._load_first()
        member = self._wait_for(_in_thread(partial(self._enter, loaded.script)))
        script = self._job.followed(loaded.script)
        study, options = member.study, self._options
        folder = options.root / study.settings.folder
        self._prepare_later_loads(loaded, options.root / (study.confirmed_folder or folder))
        if self._count > 1:
            self._notices.meet(Condition.SEVERAL_WORKERS)
        if self._count > 1 or (study.before and study.counts.done):
            self._notices.meet(Condition.SEVERAL_PROCESSES)
        is_endless = study.budget == Budget() and member.runner.timeout_seconds is None
        is_unbounded = script.has_study and is_endless
        self._slots += map(self._slot, range(1, self._count))
        for slot, id_ in zip(self._slots, member.ids, strict=True):
            slot.id = id_
        for line in start_message(study, member.runner, self._count):
            self._display.say(line)
        heartbeat = HeartbeatThread(
            member.database, study.key, member.runner, folder, self._signals.wake
        )
        url = member.database.url
        pool = WorkerPool(
            self._slots,
            start=self._start,
            assignment=Assignment(
                url=url, study=study, runner=member.runner.id, worker=0, is_first=False
            ),
            options=options,
            heartbeat=heartbeat,
            signals=self._signals,
            display=self._display,
            notices=self._notices,
            is_unbounded=is_unbounded,
        )
        try:
            pool.run()
            self._refuse_late(pool, heartbeat, study)
            ctrl_c = is_unbounded and not pool.error_text and self._signals.take_ctrl_c()
            if pool.stop_reason is StopReason.FINISHED and (
                study.settings.pause or heartbeat.sees_paused
            ):
                ending = partial(prune_at_end, key=study.key, own_runner=member.runner.id)
                record_pruned(options.root, self._wait_for(heartbeat.submit(ending), heartbeat))
            epilogue_worker = None
            is_stopped = pool.stop_reason is StopReason.STOPPED and not self._signals.received
            if script.has_study and (
                pool.stop_reason is StopReason.FINISHED
                or (is_stopped and (is_unbounded or pool.with_callback_error))
            ):
                epilogue_worker = self._epilogue_worker(pool, heartbeat, study, ctrl_c=ctrl_c)
            self._shut_down_workers(but=epilogue_worker)
        finally:
            self._leave(heartbeat)
        member.database.close_if_idle()  # The summary may need its connection.
        self._screen.close()
        error_text = pool.error_text
        if heartbeat.closed(0) and not (heartbeat.error or self._signals.received):
            try:
                words = self._wait_for(
                    _in_thread(partial(self._job.final_report, pool.stop_reason, study, url))
                )
            except StudyGone as error:
                error_text = error_text or str(error)
            else:
                # A script's own last words are its result, and have stdout to themselves.
                self._print(words, sys.stderr if script.has_study else sys.stdout)
                error_text = error_text or self._job.error_text
        if error_text:
            self._print(f"Error: {error_text}", sys.stderr)
            return 1
        return self._run_epilogue(epilogue_worker, ctrl_c=ctrl_c) if epilogue_worker else 0

    def _writer(self, stream: TextIO) -> NonBlockingWriter:
        return NonBlockingWriter(stream, hurried=lambda: self._signals.received is not None)

    def _print(self, text: str, stream: TextIO) -> None:
        with self._writer(stream) as writer:
            writer.write(f"{text}\n")
            writer.flush()
        try:
            writer.write("")  # It raises the error that the text has met.
        except OSError as error:
            if stream is not sys.stderr and not isinstance(error, BrokenPipeError):
                why = (
                    f"Warning: stdout cannot be written ({error.strerror}), so the summary is here."
                )
                self._print(f"{why}\n{text}", sys.stderr)

    def _slot(self, index: int) -> Slot:
        return Slot(
            index, device_name(index, self._gpus, self._options.nproc_per_trial), self._display
        )

    def _environment(self, slot: Slot) -> dict[str, str]:
        return worker_environment(
            slot.index, self._count, self._gpus, self._options.nproc_per_trial
        )

    def _start(self, slot: Slot) -> WorkerProcess:
        return WorkerProcess(self._launch, self._environment(slot))

    def _load_first(self) -> Loaded:
        """Alone, so that downloads don't collide, and because the script may name the storage."""
        slot = self._slots[0]
        environment = self._environment(slot)
        loaded = self._load(slot, show=True)
        self._count = self._options.workers or loaded.script.workers or self._count
        if self._environment(slot) != environment:  # `n_jobs` has changed its share of the CPUs.
            self._end_processes()
            loaded = self._load(slot, show=False)
        return loaded

    def _prepare_later_loads(self, loaded: Loaded, folder: Path) -> None:
        self._launch = replace(self._launch, study_folder=folder)
        if loaded.setup.spared and not loaded.setup.spared <= written_paths([folder]):
            self._end_processes()  # Files were spared for a study that turns out to be another.
            loaded = self._load(self._slots[0], show=False)
        self._launch = replace(self._launch, first_setup=loaded.setup)

    def _load(self, slot: Slot, *, show: bool) -> Loaded:
        process = slot.process = self._start(slot)
        loaded = self._await_message(slot, process, Loaded, show=show)
        process.phase = Phase.LOADED
        return loaded

    def _await_message(self, slot: Slot, process: WorkerProcess, kind: type[T], *, show: bool) -> T:
        while not self._signals.received:
            code = process.poll()
            messages = process.channel.receive()
            process.output.measure()
            if show:
                slot.show(process.output.rest() if messages or code else process.output.lines())
            for message in messages:
                if isinstance(message, FatalError):
                    raise UsageError(message.text)
                if isinstance(message, Notice):
                    self._notices.add(message)
                if isinstance(message, RankEnded):
                    died = f"Rank {message.rank} died {describe_exit(message.exit_code or 0)}."
                    raise UsageError(message.ending.reason if message.ending else died)
                if isinstance(message, kind):
                    return message
            if code is not None:
                name = self._options.target.file.name
                raise UsageError(f"The process died {describe_exit(code)} while it loaded {name}.")
            self._signals.wait(TICK_SECONDS, [process])
        raise _Signalled

    def _enter(self, script: ScriptSettings) -> _Membership:
        database, study = self._job.join(script)
        warnings = starting_warnings(database, self._options.root, self._count)
        study = replace(study, notes=(*study.notes, *warnings))
        timeout = self._options.timeout or self._job.followed(script).timeout

        def register(session: Session) -> _Membership:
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
            return _Membership(database=database, study=study, runner=runner, ids=ids)

        return database.write(register, patience=PATIENCE_SECONDS)

    def _wait_for(self, future: Future[T], heartbeat: HeartbeatThread | None = None) -> T:
        future.add_done_callback(lambda _: self._signals.wake())
        while not future.done():
            if self._signals.received or (heartbeat and heartbeat.error):
                raise _Signalled
            self._signals.wait(TICK_SECONDS)
        return future.result()

    def _refuse_late(
        self, pool: WorkerPool, heartbeat: HeartbeatThread, study: JoinedStudy
    ) -> None:
        """Raise what only the workers could find out about the script and its study."""
        was_idle = pool.stop_reason is StopReason.FINISHED and not pool.has_started_a_trial
        text = pool.error_text if pool.is_refused else study.refusal_if_idle if was_idle else None
        if text:
            is_undone = self._wait_for(
                heartbeat.submit(partial(undo_joining, study=study)), heartbeat
            )
            if is_undone or pool.is_refused:
                self._shut_down_workers(but=None)
                raise UsageError(text)

    def _epilogue_worker(
        self, pool: WorkerPool, heartbeat: HeartbeatThread, study: JoinedStudy, *, ctrl_c: bool
    ) -> WorkerProcess | None:
        """The worker that is to run the code after ``optimize``, if that falls to this runner."""
        if pool.with_callback_error:
            return pool.with_callback_error
        take = study_rows.epilogue_taker(study.key, study.joined_at)
        # Ctrl-C ends this runner's part alone, and the last of its peers is still to run that code.
        if not (ctrl_c or self._wait_for(heartbeat.submit(take), heartbeat)):
            return None
        for slot in self._slots:
            if slot.process and slot.process.poll() is None and not slot.process.stop_requested:
                return slot.process
        slot = self._slots[0]
        self._end_processes()
        self._load(slot, show=False)
        if slot.process:
            pool.assign(slot, slot.process)
            self._await_message(slot, slot.process, Idle, show=False)
        return slot.process

    def _shut_down_workers(self, *, but: WorkerProcess | None) -> None:
        leaving = [s.process for s in self._slots if s.process and s.process is not but]
        for process in leaving:
            process.channel.send(Shutdown())
            process.kill_in(GRACE_SECONDS)
        while [p for p in leaving if p.poll() is None] and not self._signals.forced:
            self._signals.wait(TICK_SECONDS)
        self._end_processes(but=but)

    def _leave(self, heartbeat: HeartbeatThread) -> None:
        """If the database stays away, the leases run out by themselves."""
        heartbeat.close()
        began, brief = time.monotonic(), min(3.0, 0.6 * self._options.seconds_to_save)
        while not heartbeat.closed(0.05):
            hurry = self._signals.received or heartbeat.outage
            if time.monotonic() - began > (1 if self._signals.forced else brief if hurry else 600):
                heartbeat.abandon()
                return
        if heartbeat.snapshot:
            self._display.update(heartbeat.snapshot.overview)

    def _run_epilogue(self, epilogue_worker: WorkerProcess, *, ctrl_c: bool) -> int:
        epilogue_worker.channel.send(Shutdown(epilogue=True, ctrl_c=ctrl_c))
        said: list[object] = []
        while (code := epilogue_worker.poll()) is None:
            if self._signals.received and not epilogue_worker.stop_requested:
                epilogue_worker.signal_group(self._signals.received)
                epilogue_worker.kill_in(GRACE_SECONDS)
            if self._signals.forced:
                epilogue_worker.signal_group(signal.SIGKILL)
            said += epilogue_worker.channel.receive()
            self._signals.wait(TICK_SECONDS, [epilogue_worker])
        for message in said + epilogue_worker.channel.receive():
            if isinstance(message, FatalError):
                self._print(f"Error: {message.text}", sys.stderr)
                return 1
        return code if code >= 0 else 128 - code

    def _end_processes(self, *, but: WorkerProcess | None = None) -> None:
        for slot in self._slots:
            if slot.process and slot.process is not but:
                slot.process.close()
                slot.process = None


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
