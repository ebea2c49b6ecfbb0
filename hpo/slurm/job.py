"""One job of an array: it runs ``trialyard run``, and decides whether the job comes back.

Batch scripts name this module and its options, so they are part of the stored format.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from socket import gethostname
from typing import Any, TypeVar

from ...observers.formatting import escape_controls
from ...storage.errors import StorageError, Unavailable
from ...storage.overview import count_trials
from ...storage.queue import claims, leases, runners, slurm_arrays
from ...storage.queue.slurm_arrays import State, Submission
from ...storage.rows import study_rows
from ...storage.secrets import hide_secrets
from ...storage.sql.connection import Database, Session
from ...storage.sql.schema import open_database
from ...storage.sql.url import parse_url
from ..errors import UsageError
from ..pausing import prune_at_end, record_pruned
from .batch_script import IDLE_SECONDS, STORAGE_VARIABLE
from .commands import SlurmError, call, cancel_pending, parse_time

T = TypeVar("T")

POLL_SECONDS = 2.0
OUTAGE_SECONDS = 600.0
# With room in the budget, a runner without trials may only be loading its script again.
UNEXPLAINED_IDLE_SECONDS = 600.0
RECHECK_MINUTES = 10
MAX_STALLS = 3
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_TERMINATED = 128 + signal.SIGTERM


@dataclass(frozen=True, kw_only=True)
class _StudyState:
    """What a job sees of its study."""

    array: State
    key: study_rows.StudyKey | None = None
    """``None`` until the study exists."""
    seconds_left: float = math.inf
    """Of the array's ``--timeout``; negative once it has run out."""
    own: runners.Heartbeat | None = None
    """That of this job's runner, once it is in the study."""
    working: bool = False
    holders: frozenset[str | None] = frozenset()
    """The jobs of the other live runners that hold trials. ``None`` is one outside Slurm."""
    full: bool = False
    """Whether the budget surely allows no further trial."""
    progress: int = 0
    """It grows with every epoch, every checkpoint within one, and every trial that ends."""

    @property
    def is_late(self) -> bool:
        """A little early: a runner's own clock may be that far ahead of the array's."""
        return self.seconds_left < 1.0


def _read_state(session: Session, known: Submission, job: str) -> _StudyState:
    array = slurm_arrays.read(session, known)
    if (key := study_rows.find_study(session, array.study_name)) is None:
        return _StudyState(array=array.state)
    held = [lease for lease, running in leases.held_leases(session, key).items() if running]
    live = [seen for seen in runners.heartbeats(session, key) if seen.live]
    busy = [seen for seen in live if any(lease.runner == seen.runner.id for lease in held)]
    # The job's runner from before a requeue may still look alive, on another node.
    own = next((s for s in live if (s.runner.job, s.runner.host) == (job, gethostname())), None)
    if own and own in busy and array.deadline is None and own.runner.seconds_left is not None:
        slurm_arrays.start_clock(session, array, own.runner.seconds_left)
        array = slurm_arrays.read(session, known)
    budget, counts = study_rows.read_budget(session, key), count_trials(session, key.study_id)
    epochs = claims.epochs_spent(session, key)
    return _StudyState(
        array=array.state,
        key=key,
        seconds_left=math.inf if array.deadline is None else array.deadline - session.now(),
        own=own,
        working=own in busy,
        holders=frozenset(seen.runner.job for seen in busy) - {job},
        full=counts.done + len(held) >= (budget.trials or math.inf)
        or epochs >= (budget.epochs or math.inf),
        progress=epochs + claims.steps_saved(session, key) + counts.done + counts.failed,
    )


def _queue_unfinished(session: Session, key: study_rows.StudyKey) -> int:
    """How many trials were begun and have no live runner. All of them are queued afterwards."""
    held = leases.held_leases(session, key)
    live = {runner.id for runner in runners.live_runners(session, key)}
    for lease in held:
        if lease.runner not in live:
            leases.release(session, lease)
    return claims.count_interrupted(session, key)


class ArrayJob:
    def __init__(self, submission: Submission, job: str, words: list[str], idle: float) -> None:
        self._submission, self._job, self._words, self._idle = submission, job, words, idle
        self._runner: subprocess.Popen[bytes] | None = None
        self._signal: int | None = None
        for number in (*WARNINGS, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._database = self._connect()
        self._write(slurm_arrays.add, submission)
        self._first_progress = self._state(OUTAGE_SECONDS).progress

    def run(self) -> int:
        """Returns the job's exit status. Every way in which it can end is here."""
        last_overtime, state = None, self._state(OUTAGE_SECONDS)
        while not self._signal:
            if state.array is not State.OPEN:
                _say(f"The study was {state.array.name.lower()}: nothing is left to do.")
                return 0
            flags = [f"--timeout={state.seconds_left:.3f}"] if state.seconds_left < math.inf else []
            if state.is_late:
                if not self._write(_queue_unfinished, state.key):
                    return self._stand_by(state) if state.holders else self._finish(state)
                if state.progress == last_overtime:
                    return self._finish(state)
                # The queue gives out its oldest trial first, and this runner takes only one.
                flags, last_overtime = ["--timeout=0.001", "--workers=1"], state.progress
            was_idle, code = self._run(flags)
            if self._signal:
                break
            state = self._state(OUTAGE_SECONDS)
            if state.array is State.STOPPED:
                return 0
            if was_idle and code and state.holders:
                return self._stand_by(state)
            if (was_idle and code) or (code == 0 and state.is_late):
                continue
            if code < 0:
                return self._requeue_if_useful(f"The runner died by signal {-code}.", 128 - code)
            if code == 128 + signal.SIGKILL:
                return self._requeue_if_useful("The script's process was killed.", code)
            if code == _TERMINATED:  # Slurm signals a job's processes one by one.
                time.sleep(1)
            if not self._signal:
                return code or self._finish(state)
        try:
            return self._after_signal()
        finally:
            if self._runner:
                self._runner.wait()

    def _on_signal(self, number: int, frame: object) -> None:
        # Passed on from here, since the main loop may be waiting for the database.
        self._signal = self._signal or number
        if self._runner:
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

    def _state(self, timeout: float = 0.0) -> _StudyState:
        known, job = self._submission, self._job
        return self._database.read(lambda s: _read_state(s, known, job), timeout=timeout)

    def _write(self, work: Callable[..., T], *arguments: Any) -> T:
        return self._database.write(lambda s: work(s, *arguments), timeout=OUTAGE_SECONDS)

    def _follow_runner(self, session: Session) -> None:
        """A script may make its study's name up as it runs. Its runner's row then gives it away."""
        if (name := runners.study_of_job(session, self._job)) is not None:
            slurm_arrays.rename(session, self._submission, name)

    def _run(self, flags: list[str]) -> tuple[bool, int]:
        """Returns whether we ended the runner for being idle, and its exit status."""
        end = [*self._words, "--"].index("--")
        words = [*self._words[:end], *flags, *self._words[end:]]
        runner = self._runner = subprocess.Popen([sys.executable, "-P", "-m", "trialyard", *words])
        busy_at, idle, own = time.monotonic(), False, None
        while not self._signal:
            with suppress(subprocess.TimeoutExpired):
                return idle, runner.wait(POLL_SECONDS)
            try:
                if own is None:
                    self._database.write(self._follow_runner)
                own = (state := self._state()).own
            except StorageError:  # The runner sits an outage out, and reports anything worse.
                busy_at = time.monotonic()
                continue
            if state.working or not (own and state.holders):
                busy_at = time.monotonic()
            patience = self._idle if state.full else max(self._idle, UNEXPLAINED_IDLE_SECONDS)
            idle = idle or time.monotonic() - busy_at >= patience
            # `stop` reaches only the runners that had joined by then.
            if idle or (state.array is State.STOPPED and (not own or own.stop is runners.Stop.NO)):
                runner.terminate()
        runner.terminate()
        return False, 0

    def _after_signal(self) -> int:
        """SIGTERM is the same for scancel, requeue, preemption and the limit. Slurm knows which."""
        warned = self._signal in WARNINGS
        if warned and self._runner:
            self._runner.wait()
        # After SIGTERM we ask first: SIGKILL may come before the runner has gone.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        wanted, said = "--Format=State:|,Reason:|,PreemptTime:|,TimeUsed:|,TimeLimit:|", ""
        try:
            said = call("squeue", "--noheader", "--states=all", f"--jobs={self._job}", wanted)
        except SlurmError as error:
            _say(f"Slurm did not say why this job got a signal: {error}")
        said = said if said.count("|") == 5 else "RUNNING|||||"
        state, reason, preempted_at, used, limit, _ = map(str.strip, said.split("|"))
        if any(map(str.isdigit, preempted_at)):
            return self._requeue_if_useful("The job was preempted.", had_its_chance=False)
        if reason == "TimeLimit":
            return self._requeue_if_useful("The time limit is reached.")
        if warned and state == "RUNNING":  # It may have been cancelled since the warning.
            ran_long = (parse_time(used) or 0) > 0.1 * (parse_time(limit) or math.inf)
            return self._requeue_if_useful("The time limit is near.", had_its_chance=ran_long)
        return _TERMINATED

    def _requeue_if_useful(
        self, reason: str, code: int = _TERMINATED, *, had_its_chance: bool = True
    ) -> int:
        # Without the database we cannot tell, and a job too many ends as soon as it starts.
        with suppress(StorageError):
            state = self._state()
            if state.array is not State.OPEN:
                _say(f"{reason} Not requeued: the study was {state.array.name.lower()}.")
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

    def _stand_by(self, state: _StudyState) -> int:
        """Wait in the queue, where it costs nothing, in case the last trials lose their jobs."""
        _say("Other runners hold the last trials. This job stands by in the queue.")
        self._requeue()
        array, until = f"{self._submission.job}_", f"StartTime=now+{RECHECK_MINUTES}minutes"
        if peers := sorted(job for job in state.holders if job and job.startswith(array)):
            until = f"Dependency=afterany:{':'.join(peers)}"
        with suppress(SlurmError):  # Then it only comes back sooner.
            call("scontrol", "update", f"JobId={self._job}", until)
        return 0

    def _requeue(self) -> None:
        # Slurm answers with SIGTERM, for scontrol too, which inherits this.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            call("scontrol", "requeue", self._job)
        except SlurmError as error:
            if "pending" not in str(error):  # Else Slurm has got there first.
                raise UsageError(
                    f"Slurm would not requeue this job: {error}. "
                    "If no other job is left, the same `trialyard submit` goes on with the study."
                ) from None

    def _finish(self, state: _StudyState) -> int:
        if state.key:  # The array's time may run out while none of its jobs has a runner.
            roots = (w.removeprefix("--dir=") for w in self._words if w.startswith("--dir="))
            record_pruned(Path(next(roots, "runs")), self._write(prune_at_end, state.key))
        self._write(slurm_arrays.close, self._submission, State.FINISHED)
        with suppress(SlurmError):  # Then they end as soon as they start.
            if cancelled := cancel_pending(self._submission.job, self._submission.job_name):
                _say(f"The study is finished, so its {cancelled} pending job(s) are cancelled.")
        return 0


def _say(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description="Batch scripts of `trialyard submit` run this.")
    parser.add_argument("--token", required=True)
    parser.add_argument("--name", required=True, help="the study's, as far as is known")
    parser.add_argument("--idle", type=float, default=IDLE_SECONDS)
    own = [*sys.argv, "run"].index("run")
    given = parser.parse_args(sys.argv[1:own])
    hide_secrets(sys.argv[[*sys.argv, "--"].index("--") + 1 :])
    if "SLURM_JOB_ID" not in os.environ:
        parser.error("This is no Slurm job. Give the script to sbatch.")
    array = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ["SLURM_JOB_ID"]
    task, name = os.environ.get("SLURM_ARRAY_TASK_ID"), os.environ.get("SLURM_JOB_NAME", "")
    submission = Submission(token=given.token, job=array, job_name=name, study_name=given.name)
    try:
        job = ArrayJob(submission, f"{array}_{task}" if task else array, sys.argv[own:], given.idle)
        return job.run()
    except (UsageError, StorageError) as error:
        _say(f"Error: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(main())
