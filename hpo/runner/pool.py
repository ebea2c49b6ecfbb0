"""The worker pool of one runner: it keeps its slots at work, and decides when they stop."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from enum import IntEnum

from ...storage.queue.claims import NoTrial
from ...storage.queue.runners import Stop
from ..display.live import Display
from ..worker import messages
from .commits import Commits
from .failures import Failures
from .heartbeat import HeartbeatThread
from .process import Process
from .program import UserProgram
from .slot import Phase, Slot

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


@dataclass
class WorkerPool:
    slots: list[Slot]
    in_caller: bool
    """Whether the calling process is the one worker."""
    program: UserProgram
    commits: Commits
    failures: Failures
    heartbeat: HeartbeatThread
    display: Display

    def __post_init__(self) -> None:
        self.stop_reason = StopReason.NONE
        self.error_text: str | None = None
        """Why it is ``BROKEN``."""
        self.is_refused = False
        """Whether that is because the script does not fit the study."""
        self.raises = False
        """Whether an exception is to come out of ``optimize``."""
        self.fallback: str | None = None
        """If its workers may lack a part of the set-up: the reason to give up on them."""
        self._is_interrupting = self._has_started_a_trial = False
        self._said: set[str] = set()
        self._connection_error: str | None = None

    @property
    def processes(self) -> list[Process]:
        return [slot.process for slot in self.slots if slot.process]

    @property
    def has_older_peer(self) -> bool:
        """Whether a runner that joined before this one is at work."""
        workers = self.heartbeat.snapshot.overview.workers if self.heartbeat.snapshot else ()
        return any(worker.id < self.slots[0].id for worker in workers)

    def step(self) -> bool:
        """Do what is due. Returns ``False`` once every worker is idle or gone for good."""
        self._check_stop_requests()
        has_older_peer = self.has_older_peer
        for slot in self.slots:
            for message in slot.poll(reseeds=has_older_peer):
                self._on_worker_message(slot, message)
        if not self.in_caller:  # It still runs the callbacks, and passes signals on.
            if (code := self.program.caller.poll()) is not None:
                self._abort(str(self.program.died(code)))
                self._interrupt()
            for message in self.program.caller.receive():
                self._on_message(message)
        self.commits.decide(has_older_peer=has_older_peer)
        if self.commits.dependence:
            self._drain(StopReason.DEPENDENT)
        is_requeuing = any(slot.requeuing for slot in self.slots) and not self._is_interrupting
        if is_requeuing or any(slot.phase is not Phase.IDLE for slot in self.slots):
            return True
        if not self.stop_reason and all(slot.is_retired for slot in self.slots):
            self._abort("No worker is left.")
        return not self.stop_reason

    def refuse(self, text: str) -> None:
        self.is_refused |= self.error_text is None
        self._abort(text)

    def _on_worker_message(self, slot: Slot, message: object) -> None:
        match message:
            case messages.Started():
                self._has_started_a_trial = True
                self.heartbeat.start_clock()
            case messages.TrialError():
                if (why := self.failures.failed(slot, message)) and self.fallback:
                    self.commits.dependence = self.fallback
                    self._drain(StopReason.DEPENDENT)
                elif why:
                    self._abort(why)
            case messages.Ended() if slot.process:
                self.heartbeat.wake()
                if message.error:
                    self._on_worker_message(slot, message.error)
                elif message.stored:
                    self.failures.succeeded(slot)
                    self.fallback = None
                self.commits.ended(message, slot.process.channel)
            case messages.NoConnection(text) if text and not self._connection_error:
                self._connection_error = text
                self.display.say(
                    f"Warning: worker {slot.id} is waiting for a connection, and the workers "
                    f"that have one go on. {text}"
                )
            # After STOPPED, the next snapshot tells who stopped it.
            case messages.Idle(reason) if reason is not NoTrial.STOPPED and not slot.is_retired:
                is_over = reason is NoTrial.FINISHED
                self._drain(StopReason.FINISHED if is_over else StopReason.ELSEWHERE)
            case messages.FatalError() if slot.phase is Phase.STARTING:
                if not (self.in_caller or self._has_started_a_trial):
                    self.commits.dependence = "the objective can't be loaded in another process"
            case _:
                self._on_message(message)

    def _on_message(self, message: object) -> None:
        """Those that the calling process sends too."""
        match message:
            case messages.Signalled(number):
                self.program.signals.note(number)
            case messages.Served():
                self.raises |= message.raises
                self.commits.dependence = self.commits.dependence or message.dependence
                if message.is_over or self.commits.dependence:  # Before the worker claims again.
                    self._drain(StopReason.FINISHED if message.is_over else StopReason.DEPENDENT)
                self.commits.served()
            case messages.Notice(text, is_once) if not (is_once and text in self._said):
                self._said.add(text)
                self.display.say(text)
            case messages.Refused(text):
                self.refuse(text)
            case messages.FatalError(text):
                self._abort(text)

    def _check_stop_requests(self) -> None:
        heartbeat = self.heartbeat
        stop = heartbeat.snapshot.stop if heartbeat.snapshot else Stop.NO
        if heartbeat.error:
            self._abort(str(heartbeat.error))
        if self.program.signals.received or stop is Stop.NOW or heartbeat.error:
            self._interrupt()
        elif stop is Stop.SOON and self.stop_reason < StopReason.STOPPED:
            self.display.say("Stopping once the running trials have ended.")
            self._drain(StopReason.STOPPED)
        elif stop is Stop.STUDY or heartbeat.is_out_of_time:
            self._drain(StopReason.FINISHED)
        if self._connection_error and not self._has_started_a_trial:
            since = [slot.unconnected_since or math.inf for slot in self.slots if slot.process]
            if since and time.monotonic() - max(since) > CONNECTION_SECONDS:
                self._abort(f"No worker could connect. {self._connection_error}")

    def _drain(self, stop_reason: StopReason) -> None:
        self.stop_reason = max(self.stop_reason, stop_reason)
        for slot in self.slots:
            slot.drain()

    def _interrupt(self) -> None:
        self._drain(StopReason.STOPPED)
        if not self._is_interrupting:
            self._is_interrupting = True
            self.display.say("Stopping: running trials go back to the queue.")
            for slot in self.slots:
                if slot.process and not (self.in_caller and slot.phase is Phase.IDLE):
                    seconds = slot.assignment.options.seconds_to_save
                    slot.process.channel.send(messages.Interrupt(seconds))
                    slot.process.kill_in(seconds + self.in_caller)  # It first gets an exception.
        for process in self.processes if self.program.signals.forced else ():
            process.kill_in(0)

    def _abort(self, error_text: str) -> None:
        self.error_text = self.error_text or error_text
        self._drain(StopReason.BROKEN)
