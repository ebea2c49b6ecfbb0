"""A runner's workers at work: starting, replacing and stopping them."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial

from ...storage.claims import NoTrial
from ...storage.runners import Stop
from ..messages import (
    Assignment,
    Drain,
    Ended,
    GaveUp,
    Idle,
    Interrupt,
    Loaded,
    Problem,
    Proceed,
    Started,
)
from ..options import RunOptions
from ..screen.display import Display
from ..settings import fingerprint
from .deaths import MemoryKills, describe_exit, settle
from .failures import Failures
from .keeper import Keeper
from .process import Phase, WorkerProcess
from .signals import Signals
from .slot import GRACE_SECONDS, Slot

TICK_SECONDS = 0.25
MAX_FALSE_STARTS = 3


class Ending(IntEnum):
    """Why the crew stops. A later reason in this list outranks an earlier one."""

    NONE = 0
    ELSEWHERE = 1
    FINISHED = 2
    STOPPED = 3
    BROKEN = 4


class Crew:
    def __init__(
        self,
        slots: list[Slot],
        *,
        start: Callable[[Slot], WorkerProcess],
        assignment: Assignment,
        options: RunOptions,
        keeper: Keeper,
        signals: Signals,
        display: Display,
    ) -> None:
        self.ending = Ending.NONE
        self.complaint: str | None = None
        """Why it is ``BROKEN``."""
        self._slots, self._start, self._assignment = slots, start, assignment
        self._options, self._keeper, self._signals, self._display = (
            options,
            keeper,
            signals,
            display,
        )
        self._failures = Failures(options.max_failures)
        self._memory = MemoryKills()
        self._deadline: float | None = None
        self._fingerprint = assignment.study.settings.fingerprint
        self._interrupting = False
        self._drawn_at = 0.0

    def run(self) -> None:
        """Returns when every worker is idle or gone."""
        while True:
            self._follow_orders()
            for slot in self._slots:
                self._tend(slot)
            self._publish()
            busy = [s for s in self._slots if s.process and s.process.phase is not Phase.IDLE]
            if not busy and not (self._settling() and not self._interrupting):
                if self.ending:
                    return
                if all(slot.retired for slot in self._slots):
                    self._break("No worker is left.")
                    return
            left = TICK_SECONDS if self._deadline is None else self._deadline - time.monotonic()
            self._signals.wait(left if 0 < left < TICK_SECONDS else TICK_SECONDS, self._processes())

    def assign(self, slot: Slot, process: WorkerProcess) -> None:
        is_first = slot.id == 0 and not slot.assignments
        slot.assignments += 1
        process.phase = Phase.WORKING
        if self.ending:
            process.channel.send(Drain())
        process.channel.send(replace(self._assignment, worker=slot.id, is_first=is_first))

    def _settling(self) -> bool:
        return any(slot.settling for slot in self._slots)

    def _follow_orders(self) -> None:
        report, signals = self._keeper.report, self._signals
        stop = report.stop if report else Stop.NO
        if self._keeper.error:
            self._break(str(self._keeper.error))
        if signals.received or stop is Stop.NOW or self._keeper.error:
            self._interrupt()
        elif stop is Stop.SOON and self.ending < Ending.STOPPED:
            self._display.say("Stopping once the running trials have ended.")
            self._drain(Ending.STOPPED)
        elif stop is Stop.STUDY or (self._deadline and time.monotonic() >= self._deadline):
            self._drain(Ending.FINISHED)

    def _drain(self, ending: Ending) -> None:
        first, self.ending = not self.ending, max(self.ending, ending)
        for process in self._processes() if first else ():
            if process.phase is Phase.WORKING:
                process.channel.send(Drain())
            elif process.phase is not Phase.IDLE:
                process.kill_in(0)

    def _interrupt(self) -> None:
        self._drain(Ending.STOPPED)
        if not self._interrupting:
            self._interrupting = True
            self._display.say("Stopping: running trials go back to the queue.")
            for process in self._processes():
                process.channel.send(Interrupt())
                process.kill_in(GRACE_SECONDS)
        for process in self._processes() if self._signals.impatient else ():
            process.kill_in(0)

    def _break(self, complaint: str) -> None:
        self.complaint = self.complaint or complaint
        self._drain(Ending.BROKEN)

    def _processes(self) -> list[WorkerProcess]:
        return [slot.process for slot in self._slots if slot.process]

    def _tend(self, slot: Slot) -> None:
        if slot.settling and slot.settling.done():
            failure, slot.settling = slot.settling.result(), None
            if failure:
                self._count(Problem(reason=failure.reason))
        if slot.process is None and not (self.ending or slot.retired):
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
            self._hear(slot, process, message)
        if code is not None:
            self._bury(slot, process, code)
        elif process.phase is Phase.LOADED:
            # After the keeper's first round, a dead runner's trials are first in the queue.
            if self._keeper.report and not (slot.settling or process.ordered_out):
                self.assign(slot, process)
        else:
            slot.watch(process, self._keeper.report, self._options.trial_timeout)

    def _hear(self, slot: Slot, process: WorkerProcess, message: object) -> None:
        match message:
            case Loaded():
                process.phase = Phase.LOADED
                self._check_script()
            case Started():
                slot.false_starts = 0
                timeout = self._keeper.runner.timeout_seconds
                if self._deadline is None and timeout is not None:
                    self._deadline = time.monotonic() + (self._keeper.runner.seconds_left or 0.0)
            case Ended(stored=stored, problem=problem):
                self._keeper.poke()
                if problem:
                    self._count(problem)
                    process.channel.send(Proceed())
                elif stored:
                    self._failures.succeeded()
                if self._interrupting:
                    process.kill_in(GRACE_SECONDS)
            case Idle(reason):
                process.phase = Phase.IDLE
                self._keeper.poke()
                if reason is not NoTrial.STOPPED:  # The keeper will tell who stopped it.
                    self._drain(Ending[reason.name])
            case GaveUp(text):
                process.kill_in(GRACE_SECONDS)
                if process.phase is Phase.LOADING:
                    self._display.say(f"Worker {slot.id} could not start: {text}")
                    slot.false_starts += 1
                    slot.retired = slot.false_starts >= MAX_FALSE_STARTS
                else:
                    self._break(text)

    def _check_script(self) -> None:
        with suppress(OSError):
            if (found := fingerprint(self._options)) != self._fingerprint:
                self._fingerprint, name = found, self._options.target.file.name
                self._display.say(f"Warning: {name} has changed, and new workers run the new code.")

    def _count(self, problem: Problem) -> None:
        if self._failures.failed(problem):
            self._display.say(problem.traceback)
        if verdict := self._failures.verdict:
            self._break(f"{verdict} The last: {problem.reason}")

    def _bury(self, slot: Slot, process: WorkerProcess, code: int) -> None:
        death = slot.death(process, code, self._memory)
        if process.phase is not Phase.LOADING and process.phase is not Phase.LOADED:
            key, runner = self._assignment.study.key, self._assignment.runner
            job = partial(settle, key=key, runner=runner, death=death)
            slot.settling = self._keeper.submit(job)
        # Somebody's kill says nothing about the script, which has loaded before.
        killed = code == -signal.SIGKILL and death.failure is None
        if not (process.ordered_out or process.lease or killed) and (
            code or process.phase is Phase.LOADING
        ):
            slot.show(process.output.rest())
            slot.false_starts += 1
            if slot.false_starts >= MAX_FALSE_STARTS:
                self._display.say(f"Worker {slot.id} keeps dying {describe_exit(code)}.")
                slot.retired = True
        process.close()
        slot.process = None
        self._signals.wake()

    def _publish(self) -> None:
        keeper, now = self._keeper, time.monotonic()
        while keeper.requeued:
            number = keeper.requeued.popleft().number
            self._display.say(f"Trial {number} is back in the queue: its runner is gone.")
        if now - self._drawn_at < TICK_SECONDS / 2:
            return
        self._drawn_at = now
        self._memory.update()
        own = tuple(slot.facts(keeper.runner.job) for slot in self._slots if not slot.retired)
        left = keeper.runner.seconds_left if self._deadline is None else self._deadline - now
        keeper.runner = replace(keeper.runner, workers=own, seconds_left=left and max(0.0, left))
        if keeper.report:
            overview, ids = keeper.report.overview, {slot.id for slot in self._slots}
            workers = [*own, *(worker for worker in overview.workers if worker.id not in ids)]
            workers.sort(key=lambda worker: worker.id)
            self._display.update(replace(overview, workers=tuple(workers)), outage=keeper.outage)
