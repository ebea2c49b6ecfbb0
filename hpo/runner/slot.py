"""A worker's slot in the pool: it keeps its id and its device while processes come and go."""

from __future__ import annotations

import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path

from ...storage.attrs import Outcome
from ...storage.errors import LeaseLost
from ...storage.queue import leases
from ...storage.queue.leases import Failure, Lease
from ...storage.secrets import mask
from ...storage.snapshots import LiveProgress, WorkerStatus
from ...storage.sql.connection import Session
from ..display.live import Display
from ..errors import describe_exit
from ..ranks.rendezvous import RankEnded
from ..worker import messages
from ..worker.output import PARAMETER_PREFIX
from ..worker.supervisor_connection import GRACE_SECONDS
from .heartbeat import HeartbeatThread
from .process import LogTail, OomKillCounter, Process
from .signals import Signals

MAX_FAILED_STARTS = 3
# How a trial is to end. It counts only for that lease: the worker may have taken another since.
Verdict = tuple[Lease | None, Failure]


class Phase(Enum):
    STARTING = auto()
    WORKING = auto()
    IDLE = auto()  # Also without a process.


@dataclass(eq=False)
class HeldTrial:
    """What is known of the trial in hand. Between trials, it has no lease."""

    lease: Lease | None = None
    leased_at: float = 0.0
    began: float | None = None
    """While the objective runs. Time in which it could not run is left out."""
    tail: LogTail | None = None
    progress: tuple[int, int] = (0, 0)
    activity: LiveProgress | None = None
    heard_at: float = 0.0
    request: messages.AskToCommit | None = None
    is_accepted: bool = False
    """Whether its result may count, whatever is found out about the others."""
    is_revoked: bool = False

    def activity_now(self) -> LiveProgress | None:
        """The last one heard, moved on by the time since."""
        if self.activity is None:
            return None
        age = time.monotonic() - self.heard_at
        elapsed, eta = self.activity.elapsed_seconds, self.activity.eta_seconds
        return replace(
            self.activity,
            elapsed_seconds=None if elapsed is None else elapsed + age,
            eta_seconds=eta if not eta or age < 1 else eta - age if eta > age else None,
        )


@dataclass(eq=False)
class Slot:
    assignment: messages.Assignment
    """For its next process."""
    device: str
    start: Callable[[], Process]
    heartbeat: HeartbeatThread
    display: Display
    signals: Signals
    oom_kills: OomKillCounter

    def __post_init__(self) -> None:
        self.id = self.assignment.worker
        self.is_retired = self._is_draining = False
        self.requeuing: Future[Failure | None] | None = None
        """Its last process's trial is being seen to. No new process may work before that."""
        self.last_number = self._failed_starts = 0
        self.last_log: Path | None = None
        """Of the last trial that it began."""
        self._device_in_use: str | None = None
        self._traceback = ""
        """Of the rank whose error has ended its last process."""
        self._forget_process()

    def _forget_process(self) -> None:
        self.process: Process | None = None
        self.phase, self.trial = Phase.IDLE, HeldTrial()
        self.unconnected_since: float | None = None
        """While the database has no connection left for it."""
        self._verdict: Verdict | None = None
        self._rank_ended: RankEnded | None = None

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            id=self.id,
            host=socket.gethostname(),
            pid=self.process.pid if self.process else None,
            device=self._device_in_use or self.device,
            job=self.heartbeat.runner.job,
            activity=self.trial.activity_now(),
        )

    def drain(self) -> None:
        """Finish the trial in hand, and take no other."""
        if self.process and not self._is_draining:
            if self.phase is Phase.WORKING:
                self.process.channel.send(messages.Drain())
            elif self.phase is Phase.STARTING and not self.process.is_caller:
                self.process.kill_in(0)
        self._is_draining = True

    def retire(self) -> None:
        self.is_retired = True
        self.drain()

    def add_to_log(self, line: str) -> None:
        if self.last_log:
            with suppress(OSError), self.last_log.open("a") as log:
                print(line, file=log)

    def poll(self, *, reseeds: bool) -> Iterator[object]:
        """Do what is due. Yields its process's messages, and a ``TrialError`` for a fatal death."""
        if self.requeuing and self.requeuing.done():
            failure, self.requeuing = self.requeuing.result(), None
            if failure and failure.outcome is not Outcome.PRUNED:
                yield messages.TrialError(reason=failure.reason, traceback=self._traceback)
        if not (self.process or self._is_draining):
            try:
                self.process, self.phase = self.start(), Phase.STARTING
            except OSError as error:
                self.display.say(f"Worker {self.id} could not start: {error}. Use fewer --workers.")
                self.retire()
        if (process := self.process) is None:
            return
        code = process.poll()
        if self.trial.tail:
            self.trial.tail.measure()
        for message in process.receive():
            self._handle(process, message)
            yield message
        if self.trial.tail:
            self._show(self.trial.tail.lines())
        if code is not None:
            self._on_exit(process, code)
        elif self.phase is not Phase.STARTING:
            self._watch(process)
        elif process.is_loaded and not (self.requeuing or process.stop_requested):
            self._assign(process, reseeds)

    def _assign(self, process: Process, reseeds: bool) -> None:
        if not self.heartbeat.snapshot:  # After it, a dead runner's trials are first in the queue.
            return
        given, self.phase = self.assignment, Phase.WORKING
        if self._is_draining:
            process.channel.send(messages.Drain())
        process.channel.send(replace(given, reseeds=given.reseeds or reseeds))
        self.assignment = replace(given, keeps_seed=False, predecessors=given.predecessors + 1)

    def _handle(self, process: Process, message: object) -> None:
        trial, now = self.trial, time.monotonic()
        match message:
            case messages.Started(lease=lease, log=log):
                self.last_number, self.last_log, self._failed_starts = lease.number, log, 0
                trial.lease, trial.began = lease, self.signals.clock()
                trial.activity = LiveProgress(trial=lease.number, elapsed_seconds=0.0)
                trial.leased_at = trial.heard_at = now
                with suppress(OSError):
                    trial.tail = LogTail(log.open("rb"), message.log_offset) if log else None
            case LiveProgress():
                trial.activity, trial.heard_at = message, now
            case messages.Progressed(epochs, steps):
                trial.progress = epochs, steps
            case messages.DeviceInUse(name):
                self._device_in_use = name
            case messages.NoConnection(text):
                self.unconnected_since = now if text else None
            case messages.DatabaseWait(seconds) if trial.began is not None:
                trial.began += seconds
            case messages.Returned(log_offset=end):
                trial.began = None
                self._close_tail(lambda tail: tail.lines(end=end))
            case messages.AskToCommit():
                trial.request = message
            case messages.Ended():
                self._close_tail(lambda tail: [])
                self.trial = HeldTrial()
                if trial.is_revoked:
                    process.cancel_kill()
            case RankEnded() if not (self._rank_ended or process.stop_requested):
                self._on_rank_end(process, message)
            case messages.FatalError(text) if not process.is_loaded:
                process.kill_in(GRACE_SECONDS)
                self.display.say(f"Worker {self.id} could not start: {text}")
                self._count_failed_start()
            case messages.Idle() | messages.FatalError():
                self.phase = Phase.IDLE
                self.heartbeat.wake(is_awaited=True)
                if process.is_caller and not self.signals.forced:
                    process.cancel_kill()
                elif self.is_retired:
                    process.channel.send(messages.Shutdown())
                    process.kill_in(GRACE_SECONDS)

    def _on_rank_end(self, process: Process, ended: RankEnded) -> None:
        self._rank_ended, lease = ended, self.trial.lease
        if (ending := ended.ending) and lease:
            self._verdict = lease, Failure(outcome=ending.outcome, reason=str(ending.reason))
            # Rank 0 may be about to end the trial by itself. If not, it is in a collective.
            process.kill_in(1.0 if ending.failed else GRACE_SECONDS)
            return
        if ending:
            self.display.say(str(ending.reason))
        process.kill_in(0, is_crash=True)

    def _watch(self, process: Process) -> None:
        """End a trial that has run for too long, or that is no longer this worker's."""
        trial, snapshot = self.trial, self.heartbeat.snapshot
        limit = self.assignment.options.trial_timeout
        if trial.lease and trial.began is not None and not self._verdict:
            if limit is not None and (seconds := self.signals.clock() - trial.began) > limit:
                reason = f"It ran for more than {limit:g} s (--trial-timeout)."
                failure = Failure(outcome=Outcome.TIMEOUT, reason=reason, seconds=seconds)
                self._verdict, trial.began = (trial.lease, failure), None
                self._close_tail(LogTail.rest)
                process.send_signal(signal.SIGUSR2, to_group=False)
                process.kill_in(1.0)
            elif snapshot and snapshot.lacks(trial.lease, trial.leased_at) and not trial.is_revoked:
                trial.is_revoked = True
                self.display.say(f"Trial {trial.lease.number} is no longer worker {self.id}'s.")
                process.channel.send(messages.LeaseRevoked(trial.lease))
                process.kill_in(GRACE_SECONDS)
        if self._verdict and (lease := self._verdict[0]) and not process.can_be_killed:
            revoked = messages.LeaseRevoked(lease)
            self._requeue(crash=None).add_done_callback(lambda _: process.channel.send(revoked))

    def _on_exit(self, process: Process, code: int) -> None:
        trial, rank = self.trial, self._rank_ended
        own_code, crash, where = code, None, ""
        if rank and rank.exit_code is not None:
            code, where = rank.exit_code or 1, f" (rank {rank.rank})"
        if not (self._verdict or process.stop_requested):
            # The counter also counts other processes, so a trial's first kill is only a crash.
            is_oom = self.oom_kills.explains(code)
            if is_oom and (not trial.lease or trial.lease.crashes):
                reason = f"The kernel killed its process{where} for want of memory."
                seconds = None if trial.began is None else self.signals.clock() - trial.began
                self._verdict = None, Failure(outcome=Outcome.OOM, reason=reason, seconds=seconds)
            elif code or trial.lease:
                crash = describe_exit(code) + where + " as memory ran out" * is_oom
        failure = self._verdict[1] if self._verdict else None
        self._close_tail(lambda tail: tail.rest()[:40])
        if trial.lease and (failure or crash):
            self.add_to_log(failure.reason if failure else f"The process died {crash}.")
        if crash and self.phase is Phase.WORKING:
            where = f" in trial {trial.lease.number}" if trial.lease else ""
            self.display.say(f"Worker {self.id} died {crash}{where}.")
        if self.phase is not Phase.STARTING:
            self._requeue(crash)
        # Somebody's kill says nothing about the script, which has loaded before.
        is_killed = own_code == -signal.SIGKILL and not (failure or rank)
        is_explained = process.stop_requested or trial.lease or is_killed
        if not is_explained and (own_code or not process.is_loaded):
            self._show(process.output.rest() if process.output else [])
            if self._count_failed_start():
                self.display.say(f"Worker {self.id} keeps dying {describe_exit(own_code)}.")
        self._traceback = rank.traceback if rank else ""
        process.close()
        self._forget_process()
        self.signals.wake()

    def _count_failed_start(self) -> bool:
        """Returns whether it is retired for that."""
        self._failed_starts += 1
        if self._failed_starts >= MAX_FAILED_STARTS:
            self.is_retired = self._is_draining = True
        return self.is_retired

    def _requeue(self, crash: str | None) -> Future[Failure | None]:
        job = partial(_requeue_or_fail, self.assignment, self._verdict, crash, self.trial.progress)
        self._verdict, self.requeuing = None, self.heartbeat.submit(job)
        return self.requeuing

    def _show(self, lines: list[str]) -> None:
        if self.process and self.process.stop_requested:
            return  # The complaints of a loader that is cut short, say. They are in the log.
        for line in lines:
            if not line.startswith(PARAMETER_PREFIX):
                self.display.output(self.id, mask(line))

    def _close_tail(self, last_lines: Callable[[LogTail], list[str]]) -> None:
        if tail := self.trial.tail:
            with tail.file:
                self._show(last_lines(tail))
            self.trial.tail = None


def _requeue_or_fail(
    worker: messages.Assignment,
    verdict: Verdict | None,
    crash: str | None,
    progress: tuple[int, int],
    session: Session,
) -> Failure | None:
    """See to a dead worker's trial. Returns its failure, if it has ended.

    ``crash`` says how the process died, if that is to count against the trial.
    """
    for lease, running in leases.held_leases(session, worker.study.key).items():
        if (lease.runner, lease.worker) != (worker.runner, worker.worker):
            continue
        failure = verdict[1] if verdict and verdict[0] in (None, lease) else None
        with suppress(LeaseLost):
            crashes = leases.count_crash(session, lease, *progress) if running and crash else 0
            if crashes >= leases.MAX_CRASHES:
                times = f"{leases.MAX_CRASHES} times with no new epoch or checkpoint between"
                reason = f"Its process died {times}, last {crash}."
                failure = Failure(outcome=Outcome.CRASHED, reason=reason)
            if running and failure:
                leases.fail(session, lease, failure)
                return failure
        leases.release(session, lease)
    return None
