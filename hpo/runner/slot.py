"""A worker's slot in the pool: it keeps its id and its device while processes come and go."""

from __future__ import annotations

import signal
import socket
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from ...storage.attrs import Outcome
from ...storage.queue.leases import Failure
from ...storage.secrets import mask
from ...storage.snapshots import LiveProgress, WorkerStatus
from ...storage.trial_folders import has_checkpoint
from ..display.live import Display
from ..errors import describe_exit
from ..ranks.messages import RankEnded
from ..worker.messages import (
    DatabaseWait,
    DeviceInUse,
    Ended,
    LeaseRevoked,
    Progressed,
    Returned,
    Started,
)
from ..worker.output import PARAMETER_PREFIX
from ..worker.supervisor_connection import GRACE_SECONDS
from .heartbeat import StudySnapshot
from .process import LogTail, OomKillCounter, Phase, WorkerExit, WorkerProcess


class Slot:
    def __init__(
        self, id_: int, device: str, environment: dict[str, str], display: Display
    ) -> None:
        self.id, self.device, self.environment = id_, device, environment
        self._device_in_use: str | None = None
        self.process: WorkerProcess | None = None
        self.pending_requeue: Future[Failure | None] | None = None
        """Its last process's trial is being seen to. No new process may work before that."""
        self.assignments = 0
        self.failed_starts = 0
        self.retired = False
        self._display = display
        self._log_path: Path | None = None
        self.traceback = ""
        """Of the rank whose error has ended its last process."""
        self.trial = 0
        """The number of the last one that it began."""
        self._leased_at = 0.0
        self._dropping = False

    @property
    def is_at_work(self) -> bool:
        """Whether it counts among the study's workers."""
        return not (self.retired or (self.process and self.process.unconnected_since))

    def status(self, job: str | None) -> WorkerStatus:
        process = self.process
        return WorkerStatus(
            id=self.id,
            host=socket.gethostname(),
            pid=process.pid if process else None,
            device=self._device_in_use or self.device,
            job=job,
            activity=process.activity if process else None,
        )

    def listen(self, process: WorkerProcess) -> list[object]:
        """Follow the trial's progress and output. Returns the messages that concern the pool."""
        if process.log:
            process.log.measure()
        others = [message for message in process.receive() if self._handle(process, message)]
        if process.log:
            self.show(process.log.lines())
        return others

    def show(self, lines: list[str]) -> None:
        if self.process and self.process.stop_requested:
            return  # The complaints of a loader that is cut short, say. They are in the log.
        for line in lines:
            if not line.startswith(PARAMETER_PREFIX):
                self._display.output(self.id, mask(line))

    def mention_checkpoint(self) -> None:
        """After its trial has failed."""
        with suppress(OSError):
            if self._log_path and has_checkpoint(self._log_path.parent):
                hint = (
                    f"Trial {self.trial} keeps its checkpoint: "
                    f"`trialyard retry {self.trial} --resume` goes on from it."
                )
                self._display.say(hint)
                with self._log_path.open("a") as log:
                    print(hint, file=log)

    def watch(
        self, process: WorkerProcess, snapshot: StudySnapshot | None, limit: float | None
    ) -> None:
        """End a trial that has run for too long, or that is no longer this worker's."""
        began, lease = process.trial_began, process.lease
        if began is None or lease is None or process.verdict:
            return
        if limit is not None and (seconds := time.monotonic() - began) > limit:
            reason = f"It ran for more than {limit:g} s (--trial-timeout)."
            failure = Failure(outcome=Outcome.TIMEOUT, reason=reason, seconds=seconds)
            process.verdict = lease, failure
            if process.log:
                self.show(process.log.rest())
                self._close_log(process)
            process.send_signal(signal.SIGUSR2)
            process.kill_in(1.0)
            if not process.can_be_killed:
                process.trial_began = None
        elif snapshot and not self._dropping and snapshot.lacks(lease, self._leased_at):
            self._dropping = True
            self._display.say(f"Trial {lease.number} is no longer worker {self.id}'s.")
            process.channel.send(LeaseRevoked(lease))
            process.kill_in(GRACE_SECONDS)

    def worker_exit(self, process: WorkerProcess, code: int, memory: OomKillCounter) -> WorkerExit:
        failure, only_if, crash, self._dropping = None, None, None, False
        where = ""
        if process.rank_ended and process.rank_ended.exit_code is not None:
            code, where = process.rank_ended.exit_code or 1, f" (rank {process.rank_ended.rank})"
        seconds = None if process.trial_began is None else time.monotonic() - process.trial_began
        self.traceback = process.rank_ended.traceback if process.rank_ended else ""
        if process.verdict:
            only_if, failure = process.verdict
        elif not process.stop_requested and memory.explains(code):
            reason = f"The kernel killed its process{where} for want of memory."
            failure = Failure(outcome=Outcome.OOM, reason=reason, seconds=seconds)
        elif not process.stop_requested and (code or process.lease):
            crash = describe_exit(code) + where
        if process.log:
            self.show(process.log.rest()[:40])
        if process.lease and self._log_path and (failure or crash):
            with suppress(OSError), self._log_path.open("a") as log:
                print(failure.reason if failure else f"The process died {crash}.", file=log)
        if crash and process.phase is Phase.WORKING:
            where = f" in trial {process.lease.number}" if process.lease else ""
            self._display.say(f"Worker {self.id} died {crash}{where}.")
        return WorkerExit(
            worker=self.id, failure=failure, only_if=only_if, crash=crash, progress=process.progress
        )

    def _handle(self, process: WorkerProcess, message: object) -> bool:
        match message:
            case LiveProgress():
                process.activity = message
                return False
            case Progressed(epochs, steps):
                process.progress = epochs, steps
                return False
            case DeviceInUse(name):
                self._device_in_use = name
                return False
            case DatabaseWait(seconds):
                process.extend_timeout(seconds)
                return False
            case Started(lease=lease, log=log):
                process.lease, process.progress, self._log_path = lease, (0, 0), log
                self.trial = lease.number
                process.trial_began = self._leased_at = time.monotonic()
                process.activity = LiveProgress(trial=lease.number, elapsed_seconds=0.0)
                with suppress(OSError):
                    process.log = LogTail(log.open("rb"), message.log_offset) if log else None
            case Returned(log_offset=end):
                process.trial_began = None
                if process.log:
                    self.show(process.log.lines(end=end))
                self._close_log(process)
                return False
            case RankEnded(ending=ending) if not (process.rank_ended or process.stop_requested):
                process.rank_ended = message
                if ending is not None and process.lease is not None:
                    process.verdict = (
                        process.lease,
                        Failure(outcome=ending.outcome, reason=str(ending.reason)),
                    )
                    # Rank 0 may be about to end the trial by itself. If not, it is in a collective.
                    process.kill_in(1.0 if ending.failed else GRACE_SECONDS)
                elif ending is not None:
                    self._display.say(str(ending.reason))
                if process.verdict is None:
                    process.kill_in(0, is_crash=True)
                return False
            case Ended():
                self._close_log(process)
                if self._dropping:
                    process.cancel_kill()
                process.lease = process.trial_began = process.activity = None
                self._dropping = process.is_accepted = False
        return True

    def _close_log(self, process: WorkerProcess) -> None:
        if process.log:
            process.log.close()
            process.log = None
