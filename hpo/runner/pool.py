"""The worker pool of one runner: starting, replacing and stopping its workers."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial

from ...storage.attrs import Outcome
from ...storage.queue.claims import NoTrial
from ...storage.queue.runners import Stop
from ..display.live import Display
from ..gpus import GpuHealth
from ..script.loader import SETUP_RUNS_AGAIN
from ..study.config import RunnerConfig, fingerprint
from ..worker.messages import (
    Assignment,
    CallbackRaised,
    Condition,
    Drain,
    Ended,
    FatalError,
    Idle,
    Interrupt,
    Loaded,
    NoConnection,
    Notice,
    Proceed,
    Refused,
    Shutdown,
    Started,
    TrialError,
)
from .failures import FailureLimit
from .heartbeat import HeartbeatThread
from .notices import Notices
from .process import OomKillCounter, Phase, WorkerProcess, describe_exit, requeue_or_fail
from .signals import Signals
from .slot import GRACE_SECONDS, Slot

TICK_SECONDS = 0.25
MAX_FAILED_STARTS = 3
# A runner gives up if none of its workers gets a first connection for this long.
CONNECTION_SECONDS = 10.0


class StopReason(IntEnum):
    """Why the pool stops. A later reason in this list outranks an earlier one."""

    NONE = 0
    ELSEWHERE = 1
    FINISHED = 2
    STOPPED = 3
    BROKEN = 4


class WorkerPool:
    def __init__(
        self,
        slots: list[Slot],
        *,
        start: Callable[[Slot], WorkerProcess],
        assignment: Assignment,
        options: RunnerConfig,
        heartbeat: HeartbeatThread,
        signals: Signals,
        display: Display,
        notices: Notices | None = None,
        is_unbounded: bool = False,
    ) -> None:
        """With ``is_unbounded``, Ctrl-C and ``stop`` leave the workers to go on with the script."""
        self.stop_reason = StopReason.NONE
        self.error_text: str | None = None
        """Why it is ``BROKEN``."""
        self.is_refused = False
        """Whether that is because the script does not fit the study."""
        self.has_started_a_trial = False
        self.with_callback_error: WorkerProcess | None = None
        self._notices, self._is_unbounded = notices or Notices(display), is_unbounded
        self._slots, self._start, self._assignment = slots, start, assignment
        self._options, self._heartbeat, self._signals, self._display = (
            options,
            heartbeat,
            signals,
            display,
        )
        self._failures = FailureLimit(options.max_failures)
        limit = options.max_failures or RunnerConfig.max_failures
        self._gpu_health = GpuHealth((slot.device for slot in slots), limit)
        self._memory = OomKillCounter()
        self._deadline: float | None = None
        self._fingerprint = assignment.study.settings.fingerprint
        self._interrupting = self._keeps_idle_workers = False
        self._is_search = assignment.study.confirmed_folder is None
        self._drawn_at = 0.0
        self._crowding: str | None = None

    def run(self) -> None:
        """Returns when every worker is idle or gone."""
        while True:
            self._check_stop_requests()
            self._check_connections()
            for slot in self._slots:
                self._poll(slot)
            self._publish()
            busy = [s for s in self._slots if s.process and s.process.phase is not Phase.IDLE]
            if not busy and not (self._has_pending_requeue() and not self._interrupting):
                if self.stop_reason:
                    return
                if all(slot.retired for slot in self._slots):
                    self._abort("No worker is left.")
                    return
            left = TICK_SECONDS if self._deadline is None else self._deadline - time.monotonic()
            self._signals.wait(left if 0 < left < TICK_SECONDS else TICK_SECONDS, self._processes())

    def assign(self, slot: Slot, process: WorkerProcess) -> None:
        is_first = slot.id == 0 and not slot.assignments
        assignment = replace(
            self._assignment,
            worker=slot.id,
            is_first=is_first,
            predecessors=slot.assignments,
            has_gpu=not slot.device.endswith("cpu"),
        )
        if slot.assignments:
            self._notices.meet(Condition.SEVERAL_PROCESSES)
        slot.assignments += 1
        process.phase = Phase.WORKING
        if self.stop_reason or slot.retired:
            process.channel.send(Drain())
        process.channel.send(assignment)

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
        if self._crowding and not self.has_started_a_trial:
            since = [process.unconnected_since or math.inf for process in self._processes()]
            if since and time.monotonic() - max(since) > CONNECTION_SECONDS:
                self._abort(f"No worker could connect. {self._crowding}")

    def _drain(self, stop_reason: StopReason) -> None:
        first, self.stop_reason = not self.stop_reason, max(self.stop_reason, stop_reason)
        for process in self._processes() if first else ():
            if process.phase is Phase.WORKING:
                process.channel.send(Drain())
            elif process.phase is not Phase.IDLE:
                process.kill_in(0)

    def _interrupt(self) -> None:
        self._drain(StopReason.STOPPED)
        if not self._interrupting:
            self._interrupting = True
            self._display.say("Stopping: running trials go back to the queue.")
            stay = self._is_unbounded and self._signals.received in (None, signal.SIGINT)
            self._keeps_idle_workers = stay
            for process in self._processes():
                if not (stay and process.phase is Phase.IDLE):
                    process.channel.send(Interrupt(stay=stay))
                    process.kill_in(self._options.seconds_to_save)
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
                self.assign(slot, process)
        else:
            slot.watch(process, self._heartbeat.snapshot, self._options.trial_timeout)

    def _handle(self, slot: Slot, process: WorkerProcess, message: object) -> None:
        match message:
            case Loaded():
                process.phase = Phase.LOADED
                self._check_script()
            case Started():
                slot.failed_starts, self.has_started_a_trial = 0, True
                timeout = self._heartbeat.runner.timeout_seconds
                if self._deadline is None and timeout is not None:
                    self._deadline = time.monotonic() + (self._heartbeat.runner.seconds_left or 0.0)
            case Ended(stored=stored, error=error):
                self._heartbeat.wake()
                if error:
                    self._count(slot, error)
                    process.channel.send(Proceed())
                elif stored:
                    self._failures.succeeded()
                    self._gpu_health.succeeded(slot.device)
                if self._interrupting:
                    process.kill_in(GRACE_SECONDS)
            case Notice():
                self._notices.add(message)
            case NoConnection(text):
                process.unconnected_since = time.monotonic() if text else None
                if text and not self._crowding:
                    self._crowding = text
                    self._display.say(
                        f"Warning: worker {slot.id} is waiting for a connection, and the workers "
                        f"that have one go on. {text}"
                    )
            case Refused(text):
                self.is_refused |= self.error_text is None
                self._abort(text)
            case CallbackRaised():
                self._set_idle(process)
                self.with_callback_error = self.with_callback_error or process
                self._drain(StopReason.FINISHED)
            case Idle(reason):
                self._set_idle(process)
                if slot.retired:
                    process.channel.send(Shutdown())
                    process.kill_in(GRACE_SECONDS)
                elif reason is not NoTrial.STOPPED:  # The next snapshot tells who stopped it.
                    self._drain(StopReason[reason.name])
            case FatalError(text):
                process.kill_in(GRACE_SECONDS)
                if process.phase is Phase.LOADING:
                    self._display.say(f"Worker {slot.id} could not start: {text}")
                    self._explain_failed_start()
                    slot.failed_starts += 1
                    slot.retired = slot.failed_starts >= MAX_FAILED_STARTS
                else:
                    self._abort(text)

    def _set_idle(self, process: WorkerProcess) -> None:
        process.phase = Phase.IDLE
        self._heartbeat.wake()
        if self._keeps_idle_workers and not self._signals.forced:
            process.cancel_kill()

    def _explain_failed_start(self) -> None:
        with suppress(OSError):
            if fingerprint(self._options) == self._fingerprint:
                what = f"{self._options.target.file.name} loaded in the first worker"
                self._notices.add(
                    Notice(f"Warning: {what}, and not in another. {SETUP_RUNS_AGAIN}")
                )

    def _check_script(self) -> None:
        with suppress(OSError):
            if (found := fingerprint(self._options)) != self._fingerprint:
                self._fingerprint, name = found, self._options.target.file.name
                self._display.say(f"Warning: {name} has changed, and new workers run the new code.")

    def _count(self, slot: Slot, error: TrialError) -> None:
        if slot.retired:  # Its GPU is known to fail.
            return
        if self._failures.failed(error):
            self._display.say(error.traceback)
        if self._is_search:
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
        self._display.say(
            f"Warning: {len(failed)} trials in a row failed on {device}, so it is taken out of "
            "use. The other GPUs go on, unless trials fail there too. `trialyard doctor` checks "
            f"the GPU, and {retry if self._is_search else 'the same command'} trains those again."
        )
        for slot in self._slots:
            if slot.device == device:
                slot.retired = True
                if slot.process and slot.process.phase is Phase.WORKING:
                    slot.process.channel.send(Drain())

    def _on_exit(self, slot: Slot, process: WorkerProcess, code: int) -> None:
        worker_exit = slot.worker_exit(process, code, self._memory)
        if process.phase is not Phase.LOADING and process.phase is not Phase.LOADED:
            key, runner = self._assignment.study.key, self._assignment.runner
            job = partial(requeue_or_fail, key=key, runner=runner, worker_exit=worker_exit)
            slot.pending_requeue = self._heartbeat.submit(job)
        # Somebody's kill says nothing about the script, which has loaded before.
        killed = code == -signal.SIGKILL and not (worker_exit.failure or process.rank_ended)
        if not (process.stop_requested or process.lease or killed) and (
            code or process.phase is Phase.LOADING
        ):
            slot.show(process.output.rest())
            slot.failed_starts += 1
            if slot.failed_starts >= MAX_FAILED_STARTS:
                self._display.say(f"Worker {slot.id} keeps dying {describe_exit(code)}.")
                slot.retired = True
        process.close()
        slot.process = None
        self._signals.wake()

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
            if len(workers) > 1:
                self._notices.meet(Condition.SEVERAL_PROCESSES)
            workers.sort(key=lambda worker: worker.id)
            self._display.update(replace(overview, workers=tuple(workers)), outage=heartbeat.outage)
