"""One worker process, as its supervisor sees it."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from ...storage.queue.leases import Failure, Lease
from ...storage.snapshots import LiveProgress
from ..ipc.channel import Channel
from ..ipc.messages import Launch
from ..ranks.messages import RankEnded
from .log_tail import LogTail


class Phase(Enum):
    LOADING = auto()
    LOADED = auto()
    WORKING = auto()
    IDLE = auto()


class WorkerProcess:
    def __init__(self, launch: Launch, environment: Mapping[str, str]) -> None:
        self.phase = Phase.LOADING
        self.lease: Lease | None = None
        self.progress = (0, 0)
        self.trial_began: float | None = None
        """While the objective runs."""
        self.verdict: tuple[Lease, Failure] | None = None
        """How its trial is to end once it is killed: after a timeout, or another rank's error."""
        self.rank_ended: RankEnded | None = None
        self.stop_requested = False
        """Whether its death would be our doing, and no fault of its trial."""
        self.unconnected_since: float | None = None
        """While the database has no connection left for it."""
        self.log: LogTail | None = None
        self._kill_at: float | None = None
        self._activity: tuple[LiveProgress, float] | None = None
        ours, theirs = socket.socketpair()
        # What it prints outside a trial.
        self.output = LogTail(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        with theirs:
            # -P keeps the working folder off the path; the options travel over the socket, since
            # they may hold a password. In a process group of its own, it gets the terminal's
            # signals from us alone, and all that it starts can be ended with it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "trialyard.hpo.worker"]
                + [str(number) for number in (theirs.fileno(), os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self.output.file,
                stderr=self.output.file,
                pass_fds=(theirs.fileno(), *launch.console),
                env=os.environ | dict(environment),
                process_group=0,
            )
        self.pid = self._process.pid
        self.channel = Channel(ours)
        self.channel.send(launch)

    @property
    def activity(self) -> LiveProgress | None:
        """The last one heard, moved on by the time since."""
        if self._activity is None:
            return None
        activity, heard_at = self._activity
        age = time.monotonic() - heard_at
        elapsed, eta = activity.elapsed_seconds, activity.eta_seconds
        return replace(
            activity,
            elapsed_seconds=None if elapsed is None else elapsed + age,
            eta_seconds=eta if not eta or age < 1 else eta - age if eta > age else None,
        )

    @activity.setter
    def activity(self, activity: LiveProgress | None) -> None:
        self._activity = None if activity is None else (activity, time.monotonic())

    def poll(self) -> int | None:
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self.signal_group(signal.SIGKILL)
        return self._process.poll()

    def kill_in(self, seconds: float, *, is_crash: bool = False) -> None:
        self.stop_requested |= not is_crash
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + seconds)

    def extend_timeout(self, seconds: float) -> None:
        """Time in which its trial could not run."""
        if self.trial_began is not None:
            self.trial_began += seconds

    def cancel_kill(self) -> None:
        self.stop_requested, self._kill_at = False, None

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def close(self) -> None:
        """End it, and whatever it started."""
        self.signal_group(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # It may be stuck on a dead file system.
            self._process.wait(1)
        self.channel.close()
        self.output.close()
        if self.log:
            self.log.close()
