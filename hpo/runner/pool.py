"""The worker pool of one runner: starting, replacing and stopping its workers."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from enum import IntEnum
from functools import partial

from ...storage.attrs import Outcome
from ...storage.queue.claims import NoTrial
from ...storage.queue.leases import Failure
from ...storage.queue.runners import Stop
from ..display.live import Display
from ..errors import describe_exit
from ..gpus import GpuHealth
from ..study.config import RunnerConfig
from ..worker.messages import (
    AskToCommit,
    Assignment,
    Drain,
    Ended,
    FatalError,
    Idle,
    Interrupt,
    LeaseRevoked,
    Loaded,
    NoConnection,
    Notice,
    Proceed,
    Refused,
    Rejected,
    Served,
    Shutdown,
    Signalled,
    Started,
    TrialError,
)
from ..worker.supervisor_connection import GRACE_SECONDS
from .commits import Commits
from .failures import FailureLimit
from .heartbeat import HeartbeatThread
from .process import (
    OomKillCounter,
    Phase,
    WorkerExit,
    WorkerProcess,
    requeue_or_fail,
)
from .program import UserProgram
from .signals import TICK_SECONDS
from .slot import Slot

MAX_FAILED_STARTS = 3
# A runner gives up if none of its workers gets a first connection for this long.
CONNECTION_SECONDS = 10.0


class StopReason(IntEnum):
    """Why the pool stops. A later reason in this list outranks an earlier one."""

    NONE = 0
    ELSEWHERE = 1
    DEPENDENT = 2  # The trials must go on in the calling process.
    FINISHED = 3
    STOPPED = 4
    BROKEN = 5


class WorkerPool:
    def __init__(
        self,
        slots: list[Slot],
        program: UserProgram,
        *,
        start: Callable[[Slot], WorkerProcess],
        assignment: Assignment,
        commits: Commits,
        heartbeat: HeartbeatThread,
        display: Display,
    ) -> None:
        self.stop_reason = StopReason.NONE
        self.error_text: str | None = None
        """Why it is ``BROKEN``."""
        self.is_refused = False
        """Whether that is because the script does not fit the study."""
        self.is_over = False
        """Whether an exception is to come out of ``optimize``."""
        self.spoiled: set[int] = set()
        """The trials that were running when they turned out to depend on each other."""
        self._slots, self._program, self._start = slots, program, start
        self._assignment, self._options, self._commits = assignment, assignment.options, commits
        self._heartbeat, self._signals, self._display = heartbeat, program.signals, display
        self._failures = FailureLimit(self._options.max_failures)
        limit = self._options.max_failures or RunnerConfig.max_failures
        self._gpu_health = GpuHealth((slot.device for slot in slots), limit)
        self._memory = OomKillCounter()
        self._deadline: float | None = None
        self._interrupting = self._has_started_a_trial = False
        self._said: set[str] = set()
        self._drawn_at = 0.0
        self._crowding: str | None = None

    @property
    def dependence(self) -> str | None:
        return self._commits.dependence

    @property
    def yields_to_peer(self) -> bool:
        """Whether a runner that joined before this one is at work."""
        workers = self._heartbeat.snapshot.overview.workers if self._heartbeat.snapshot else ()
        return any(worker.id < self._slots[0].id for worker in workers)

    def run(self) -> None:
        """Returns when every worker is idle or gone."""
        while True:
            self._check_stop_requests()
            self._check_connections()
            for slot in self._slots:
                self._poll(slot)
            self._poll_caller()
            self._commit()
            self._publish()
            busy = [s for s in self._slots if s.process and s.process.phase is not Phase.IDLE]
            if not busy and not (self._has_pending_requeue() and not self._interrupting):
                if self.stop_reason:
                    return
                if all(slot.retired for slot in self._slots):
                    self._abort("No worker is left.")
                    return
            left = TICK_SECONDS if self._deadline is None else self._deadline - time.monotonic()
            processes = list({*self._processes(), self._program.caller})
            self._signals.wait(left if 0 < left < TICK_SECONDS else TICK_SECONDS, processes)

    def refuse(self, text: str) -> None:
        self.is_refused |= self.error_text is None
        self._abort(text)

    def _assign(self, slot: Slot, process: WorkerProcess) -> None:
        is_first = slot is self._slots[0] and not slot.assignments
        assignment = replace(
            self._assignment,
            worker=slot.id,
            environment=slot.environment,
            keeps_seed=self._assignment.keeps_seed and is_first,
            reseeds=self._assignment.reseeds or self.yields_to_peer,
            predecessors=slot.assignments + self._assignment.is_dependent,
            has_gpu=not slot.device.endswith("cpu"),
        )
        slot.assignments += 1
        process.phase = Phase.WORKING
        if self.stop_reason or slot.retired:
            process.channel.send(Drain())
        process.channel.send(assignment)

    def _poll_caller(self) -> None:
        """While it is no worker, it still runs the callbacks and passes signals on."""
        caller = self._program.caller
        if caller in self._processes() or caller.phase is not Phase.LOADING:
            return
        if (code := caller.poll()) is not None:
            self._abort(f"The script's process died {describe_exit(code)}.")
            self._interrupt()
        for message in caller.receive():
            if isinstance(message, FatalError):
                self._abort(message.text)
            else:
                self._handle(self._slots[0], caller, message)

    def _commit(self) -> None:
        processes = self._processes()
        self._commits.decide(self._program.caller, processes, yields_to_peer=self.yields_to_peer)
        if self.dependence:
            self._drain(StopReason.DEPENDENT)
            for process in processes:
                if process.lease and not (process.is_accepted or process.stop_requested):
                    self.spoiled.add(process.lease.number)
                    process.channel.send(Rejected())
                    process.kill_in(0)

    def _has_pending_requeue(self) -> bool:
        return any(slot.pending_requeue for slot in self._slots)

    def _check_stop_requests(self) -> None:
        snapshot, signals = self._heartbeat.snapshot, self._signals
        stop = snapshot.stop if snapshot else Stop.NO
        if self._heartbeat.error:
            self._abort(str(self._heartbeat.error))
        if signals.received or stop is Stop.NOW or self._heartbeat.error:
            self._interrupt()
        elif stop is Stop.SOON and self.stop_reason < StopReason.STOPPED:
            self._display.say("Stopping once the running trials have ended.")
            self._drain(StopReason.STOPPED)
        elif stop is Stop.STUDY or (self._deadline and time.monotonic() >= self._deadline):
            self._drain(StopReason.FINISHED)

    def _check_connections(self) -> None:
        if self._crowding and not self._has_started_a_trial:
            since = [process.unconnected_since or math.inf for process in self._processes()]
            if since and time.monotonic() - max(since) > CONNECTION_SECONDS:
                self._abort(f"No worker could connect. {self._crowding}")

    def _drain(self, stop_reason: StopReason) -> None:
        first, self.stop_reason = not self.stop_reason, max(self.stop_reason, stop_reason)
        for process in self._processes() if first else ():
            if process.phase is Phase.WORKING:
                process.channel.send(Drain())
            elif process.phase is not Phase.IDLE and not process.is_caller:
                process.kill_in(0)

    def _interrupt(self) -> None:
        self._drain(StopReason.STOPPED)
        if not self._interrupting:
            self._interrupting, seconds = True, self._options.seconds_to_save
            self._display.say("Stopping: running trials go back to the queue.")
            for process in self._processes():
                if not (process.is_caller and process.phase is Phase.IDLE):
                    process.channel.send(Interrupt(seconds))
                    process.kill_in(seconds + process.is_caller)  # It first gets an exception.
        for process in self._processes() if self._signals.forced else ():
            process.kill_in(0)

    def _abort(self, error_text: str) -> None:
        self.error_text = self.error_text or error_text
        self._drain(StopReason.BROKEN)

    def _processes(self) -> list[WorkerProcess]:
        return [slot.process for slot in self._slots if slot.process]

    def _poll(self, slot: Slot) -> None:
        if slot.pending_requeue and slot.pending_requeue.done():
            failure, slot.pending_requeue = slot.pending_requeue.result(), None
            if failure and failure.outcome is not Outcome.PRUNED:
                self._count(slot, TrialError(reason=failure.reason, traceback=slot.traceback))
        if slot.process is None and not (self.stop_reason or slot.retired):
            try:
                slot.process = self._start(slot)
            except OSError as error:
                self._display.say(
                    f"Worker {slot.id} could not start: {error}. Use fewer --workers."
                )
                slot.retired = True
        if (process := slot.process) is None:
            return
        code = process.poll()
        for message in slot.listen(process):
            self._handle(slot, process, message)
        if code is not None:
            self._on_exit(slot, process, code)
        elif process.phase is Phase.LOADED:
            # After the first heartbeat, a dead runner's trials are first in the queue.
            if self._heartbeat.snapshot and not (slot.pending_requeue or process.stop_requested):
                self._assign(slot, process)
        else:
            slot.watch(process, self._heartbeat.snapshot, self._options.trial_timeout)
            if process.verdict and not process.can_be_killed:
                (lease, failure), process.verdict = process.verdict, None
                ending = self._requeue(
                    slot, WorkerExit(worker=slot.id, failure=failure, only_if=lease)
                )
                ending.add_done_callback(lambda _: process.channel.send(LeaseRevoked(lease)))

    def _handle(self, slot: Slot, process: WorkerProcess, message: object) -> None:
        match message:
            case Loaded():
                process.phase = Phase.LOADED
            case AskToCommit():
                self._commits.add(process, message)
            case Signalled(number):
                self._signals.note(number)
            case Served():
                waiting = self._commits.served(message)
                self.is_over |= message.raises
                if message.is_over or self.dependence:  # Before the worker can claim again.
                    self._drain(StopReason.FINISHED if message.is_over else StopReason.DEPENDENT)
                if waiting:
                    waiting.channel.send(Proceed())
            case Started():
                slot.failed_starts, self._has_started_a_trial = 0, True
                timeout = self._heartbeat.runner.timeout_seconds
                if self._deadline is None and timeout is not None:
                    self._deadline = time.monotonic() + (self._heartbeat.runner.seconds_left or 0.0)
            case Ended(stored=stored, error=error):
                self._heartbeat.wake()
                if error:
                    self._count(slot, error)
                elif stored:
                    self._failures.succeeded()
                    self._gpu_health.succeeded(slot.device)
                self._commits.ended(process, message, self._program.caller)
            case Notice(text, is_once) if not (is_once and text in self._said):
                self._said.add(text)
                self._display.say(text)
            case NoConnection(text):
                process.unconnected_since = time.monotonic() if text else None
                if text and not self._crowding:
                    self._crowding = text
                    self._display.say(
                        f"Warning: worker {slot.id} is waiting for a connection, and the workers "
                        f"that have one go on. {text}"
                    )
            case Refused(text):
                self.refuse(text)
            case Idle(reason):
                self._set_idle(process)
                if slot.retired and not process.is_caller:
                    process.channel.send(Shutdown())
                    process.kill_in(GRACE_SECONDS)
                elif reason is not NoTrial.STOPPED:  # The next snapshot tells who stopped it.
                    self._drain(StopReason[reason.name])
            case FatalError(text) if process.phase is Phase.LOADING:
                process.kill_in(GRACE_SECONDS)
                self._display.say(f"Worker {slot.id} could not start: {text}")
                slot.failed_starts += 1
                slot.retired = slot.failed_starts >= MAX_FAILED_STARTS
                if not (process.is_caller or self._has_started_a_trial):
                    self._commits.dependence = "the objective can't be loaded in another process"
            case FatalError(text):
                self._set_idle(process)
                self._abort(text)

    def _set_idle(self, process: WorkerProcess) -> None:
        process.phase = Phase.IDLE
        self._heartbeat.wake()
        if process.is_caller and not self._signals.forced:
            process.cancel_kill()

    def _count(self, slot: Slot, error: TrialError) -> None:
        if slot.retired:  # Its GPU is known to fail.
            return
        if self._failures.failed(error):
            self._display.say(error.traceback)
        if self._assignment.study.confirmed_folder is None:
            slot.mention_checkpoint()
        stop_message = self._failures.stop_message
        if failed := self._gpu_health.failed(
            slot.device, slot.trial, expected=error.expected, would_stop=bool(stop_message)
        ):
            self._retire_gpu(slot.device, failed)
        elif stop_message:
            self._abort(f"{stop_message} The last: {error.reason}")

    def _retire_gpu(self, device: str, failed: list[int]) -> None:
        retry = f"`trialyard retry {' '.join(map(str, failed))}`"
        retry = retry if self._assignment.study.confirmed_folder is None else "the same command"
        self._display.say(
            f"Warning: {len(failed)} trials in a row failed on {device}, so it is taken out of "
            "use. The other GPUs go on, unless trials fail there too. `trialyard doctor` checks "
            f"the GPU, and {retry} trains those again."
        )
        for slot in self._slots:
            if slot.device == device:
                slot.retired = True
                if slot.process and slot.process.phase is Phase.WORKING:
                    slot.process.channel.send(Drain())

    def _on_exit(self, slot: Slot, process: WorkerProcess, code: int) -> None:
        worker_exit = slot.worker_exit(process, code, self._memory)
        if process.phase is not Phase.LOADING and process.phase is not Phase.LOADED:
            self._requeue(slot, worker_exit)
        # Somebody's kill says nothing about the script, which has loaded before.
        killed = code == -signal.SIGKILL and not (worker_exit.failure or process.rank_ended)
        if not (process.stop_requested or process.lease or killed) and (
            code or process.phase is Phase.LOADING
        ):
            slot.show(process.output.rest() if process.output else [])
            slot.failed_starts += 1
            if slot.failed_starts >= MAX_FAILED_STARTS:
                self._display.say(f"Worker {slot.id} keeps dying {describe_exit(code)}.")
                slot.retired = True
        process.close()
        slot.process, process.phase = None, Phase.IDLE
        self._signals.wake()

    def _requeue(self, slot: Slot, worker_exit: WorkerExit) -> Future[Failure | None]:
        key, runner = self._assignment.study.key, self._assignment.runner
        job = partial(requeue_or_fail, key=key, runner=runner, worker_exit=worker_exit)
        slot.pending_requeue = self._heartbeat.submit(job)
        return slot.pending_requeue

    def _publish(self) -> None:
        heartbeat, now = self._heartbeat, time.monotonic()
        while heartbeat.requeued:
            number = heartbeat.requeued.popleft().number
            self._display.say(f"Trial {number} is back in the queue: its runner is gone.")
        if now - self._drawn_at < TICK_SECONDS / 2:
            return
        self._drawn_at = now
        self._memory.update()
        own = tuple(slot.status(heartbeat.runner.job) for slot in self._slots if slot.is_at_work)
        left = heartbeat.runner.seconds_left if self._deadline is None else self._deadline - now
        heartbeat.runner = replace(
            heartbeat.runner, workers=own, seconds_left=left and max(0.0, left)
        )
        if heartbeat.snapshot:
            overview, ids = heartbeat.snapshot.overview, {slot.id for slot in self._slots}
            workers = [*own, *(worker for worker in overview.workers if worker.id not in ids)]
            workers.sort(key=lambda worker: worker.id)
            self._display.update(replace(overview, workers=tuple(workers)), outage=heartbeat.outage)
