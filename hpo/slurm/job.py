"""One job of an array: it runs ``trialyard run``, and decides whether the job comes back.

Batch scripts name this module and its options, so they are part of the stored format.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType

from ...observers.formatting import escape_controls
from ...storage.errors import StorageError, Unavailable
from ...storage.queue import slurm_arrays
from ...storage.queue.slurm_arrays import State, Submission
from ...storage.sql.connection import Database
from ...storage.sql.schema import open_database
from ...storage.sql.url import parse_url
from ..errors import UsageError
from ..pausing import record_pruned
from . import commands
from .batch_script import IDLE_SECONDS, STORAGE_VARIABLE
from .study_state import StudyState, follow_runner, prune_paused, read_study_state, unfinished

POLL_SECONDS = 2.0
OUTAGE_SECONDS = 600.0
# With room in the budget, a runner without trials may only be loading its script again.
UNEXPLAINED_IDLE_SECONDS = 600.0
RECHECK_MINUTES = 10
MAX_STALLS = 3
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


class ArrayJob:
    def __init__(self, submission: Submission, job: str, words: list[str], idle: float) -> None:
        self._submission, self._job, self._words, self._idle = submission, job, words, idle
        self._runner: subprocess.Popen[bytes] | None = None
        self._signal: int | None = None
        for number in (*WARNINGS, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._database = self._connect()
        self._database.write(partial(slurm_arrays.add, new=submission), timeout=OUTAGE_SECONDS)
        self._state = self._refresh(timeout=OUTAGE_SECONDS)
        self._first_progress = self._state.progress

    def run(self) -> int:
        """Returns the job's exit status. Every way in which it can end is here."""
        last_overtime = None
        while not self._signal:
            state = self._state
            if state.submission.state is not State.OPEN:
                _say(f"The study was {state.submission.state.name.lower()}: nothing is left to do.")
                return 0
            options = [] if state.seconds_left is None else [f"--timeout={state.seconds_left:.3f}"]
            if _out_of_time(state):
                if not self._database.write(
                    partial(unfinished, state=state), timeout=OUTAGE_SECONDS
                ):
                    return self._stand_by() if state.holders else self._finish()
                if state.progress == last_overtime:
                    return self._finish()
                # The queue gives out its oldest trial first, and this runner takes only one.
                options, last_overtime = ["--timeout=0.001", "--workers=1"], state.progress
            idle, code = self._run(options)
            if self._signal:
                break
            self._refresh(timeout=OUTAGE_SECONDS)
            if self._state.submission.state is State.STOPPED:
                return 0
            if idle and code:
                if self._state.holders:
                    return self._stand_by()
                continue
            if code < 0:
                return self._requeue_job(f"The runner died by signal {-code}.", 128 - code, True)
            if code == 128 + signal.SIGKILL:
                return self._requeue_job("The script's process was killed.", code, True)
            if code == 128 + signal.SIGTERM:  # Slurm signals a job's processes one by one.
                time.sleep(1)
            elif code == 0 and _out_of_time(self._state):
                continue
            if not self._signal:
                return code or self._finish()
        try:
            return self._after_signal()
        finally:
            self._wait_for_runner()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # Passed on from here, since the main loop may be waiting for the database.
        self._signal = self._signal or number
        if self._runner:
            with suppress(ProcessLookupError):
                self._runner.terminate()

    def _connect(self) -> Database:
        """A job that comes back during an outage must not be lost to it."""
        url = parse_url(os.environ.get(STORAGE_VARIABLE, ""))
        again = "SLURM_RESTART_COUNT" in os.environ
        deadline = time.monotonic() + (OUTAGE_SECONDS if again else 30)
        while True:
            try:
                return open_database(url)
            except Unavailable:
                if self._signal or time.monotonic() > deadline:
                    raise
                time.sleep(POLL_SECONDS)

    def _refresh(self, *, timeout: float = 0.0) -> StudyState:
        seeing = partial(read_study_state, known=self._submission, job=self._job)
        self._state = self._database.read(seeing, timeout=timeout)
        return self._state

    def _run(self, options: list[str]) -> tuple[bool, int]:
        """Returns whether we ended the runner for being idle, and its exit status."""
        end = self._words.index("--") if "--" in self._words else len(self._words)
        words = [*self._words[:end], *options, *self._words[end:]]
        runner = self._runner = subprocess.Popen([sys.executable, "-P", "-m", "trialyard", *words])
        busy_at, idle = time.monotonic(), False
        while not self._signal:
            with suppress(subprocess.TimeoutExpired):
                return idle, runner.wait(POLL_SECONDS)
            try:
                if not self._state.joined:
                    self._database.write(
                        partial(follow_runner, known=self._submission, job=self._job)
                    )
                state = self._refresh()
            except StorageError:  # The runner sits an outage out, and reports anything worse.
                busy_at = time.monotonic()
                continue
            if state.working or not (state.joined and state.holders):
                busy_at = time.monotonic()
            timeout = self._idle if state.full else max(self._idle, UNEXPLAINED_IDLE_SECONDS)
            idle = idle or time.monotonic() - busy_at >= timeout
            # `stop` reaches only the runners that had joined by then.
            if idle or (state.submission.state is State.STOPPED and not state.told_to_stop):
                runner.terminate()
        runner.terminate()
        return False, 0

    def _wait_for_runner(self) -> None:
        if self._runner:
            self._runner.wait()

    def _after_signal(self) -> int:
        """SIGTERM is the same for scancel, requeue, preemption and the limit. Slurm knows which."""
        warned = self._signal in WARNINGS
        if warned:
            self._wait_for_runner()
        # After SIGTERM we ask first: SIGKILL may come before the runner has gone.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        standing, code = commands.JobStatus(), 128 + signal.SIGTERM
        try:
            standing = commands.job_status(self._job)
        except commands.SlurmError as error:
            _say(f"Slurm did not say why this job got a signal: {error}")
        if standing.preempted:
            code = self._requeue_job("The job was preempted.", code, False)
        elif standing.out_of_time:
            code = self._requeue_job("The time limit is reached.", code, True)
        elif warned and standing.running:  # It may have been cancelled since the warning.
            code = self._requeue_job("The time limit is near.", code, standing.share_used > 0.1)
        return code

    def _requeue_job(self, reason: str, code: int, had_its_chance: bool) -> int:
        # Without the database we cannot tell, and a job too many ends as soon as it starts.
        with suppress(StorageError):
            state = self._refresh()
            if state.submission.state is not State.OPEN:
                _say(f"{reason} Not requeued: the study was {state.submission.state.name.lower()}.")
                return 0
            stalled = state.progress == self._first_progress
            count = partial(slurm_arrays.count_stall, known=self._submission, stalled=stalled)
            if (had_its_chance or not stalled) and self._database.write(count) >= MAX_STALLS:
                _say(
                    f"{reason} Not requeued: {MAX_STALLS} jobs in a row have ended without one new "
                    "epoch or checkpoint. Submit again with more --time or --mem, or with "
                    "shorter epochs."
                )
                return 1
        _say(f"{reason} Requeuing job {self._job}.")
        self._requeue()
        return code

    def _stand_by(self) -> int:
        """Wait in the queue, where it costs nothing, in case the last trials lose their jobs."""
        array = f"{self._submission.job}_"
        peers = sorted(job for job in self._state.holders if job and job.startswith(array))
        _say("Other runners hold the last trials. This job stands by in the queue.")
        self._requeue()
        with suppress(commands.SlurmError):  # Then it only comes back sooner.
            commands.postpone(self._job, after=peers, minutes=RECHECK_MINUTES)
        return 0

    def _requeue(self) -> None:
        # Slurm answers with SIGTERM, for scontrol too, which inherits this.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            commands.requeue(self._job)
        except commands.SlurmError as error:
            raise UsageError(
                f"Slurm would not requeue this job: {error}. "
                "If no other job is left, the same `trialyard submit` goes on with the study."
            ) from None

    def _finish(self) -> int:
        known = self._submission
        pruning = partial(prune_paused, known=known)
        folders = [word.removeprefix("--dir=") for word in self._words if word.startswith("--dir=")]
        record_pruned(
            Path([*folders, "runs"][0]), self._database.write(pruning, timeout=OUTAGE_SECONDS)
        )
        closing = partial(slurm_arrays.close, known=known, state=State.FINISHED)
        self._database.write(closing, timeout=OUTAGE_SECONDS)
        with suppress(commands.SlurmError):  # Then they end as soon as they start.
            if cancelled := commands.cancel_pending(known.job, known.job_name):
                _say(f"The study is finished, so its {cancelled} pending job(s) are cancelled.")
        return 0


def _out_of_time(state: StudyState) -> bool:
    """A little early: a runner's own clock may be that far ahead of the array's."""
    return state.seconds_left is not None and state.seconds_left < 1.0


def _say(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description="Batch scripts of `trialyard submit` run this.")
    parser.add_argument("--token", required=True)
    parser.add_argument("--name", required=True, help="the study's, as far as is known")
    parser.add_argument("--idle", type=float, default=IDLE_SECONDS)
    own = sys.argv.index("run") if "run" in sys.argv else len(sys.argv)
    given = parser.parse_args(sys.argv[1:own])
    if "SLURM_JOB_ID" not in os.environ:
        parser.error("This is no Slurm job. Give the script to sbatch.")
    array = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ["SLURM_JOB_ID"]
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    name = os.environ.get("SLURM_JOB_NAME", "")
    submission = Submission(token=given.token, job=array, job_name=name, study_name=given.name)
    try:
        job = ArrayJob(submission, f"{array}_{task}" if task else array, sys.argv[own:], given.idle)
        return job.run()
    except (UsageError, StorageError) as error:
        _say(f"Error: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(main())
