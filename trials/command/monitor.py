"""Following a running program: its reports go to the tracker, and the verdicts act on it."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...storage.attrs import Outcome
from ..context import Decision, TrialContext
from ..tracker import Tracker
from .curve import CommandCurve
from .program import Program
from .record import RecordedReport
from .sources.base import Source
from .state import CommandState

STOP_SECONDS = 5.0
"""How long a program has after SIGTERM, when its trial has ended."""

_POLL_SECONDS = 0.1
_QUIET_SECONDS, _QUIET_AFTER_BEST_SECONDS, _SAVE_SECONDS = 0.25, 2.0, 60.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class ProgramMonitor:
    def __init__(
        self,
        program: Program,
        source: Source,
        curve: CommandCurve,
        tracker: Tracker,
        state: CommandState,
        context: TrialContext | None,
        weights: Path | None,
    ) -> None:
        self._program, self._source, self._curve = program, source, curve
        self._tracker, self._state, self._context, self._weights = tracker, state, context, weights
        self._decision = Decision.CONTINUE
        self._late: list[RecordedReport] = []  # Those after the decision.
        self._read_at = 0.0

    def run(self) -> Decision:
        """Returns once the program is gone: ``CONTINUE`` if it ended by itself."""
        program = self._program
        self._tracker.begin_epoch()
        try:
            while not program.has_ended and self._decision is Decision.CONTINUE:
                self._read()
        except KeyboardInterrupt:
            self._decision = Decision.INTERRUPT
            self._stop(STOP_SECONDS)
            raise
        if self._decision is Decision.CONTINUE:
            self._after_own_end()
        elif self._decision is Decision.INTERRUPT:
            self._stop(math.inf)  # The supervisor ends the wait, when the grace is over.
        elif self._decision is Decision.PRUNE or self._weights is None:
            self._stop(STOP_SECONDS)
        else:
            self._let_it_save(self._weights)
            self._stop(STOP_SECONDS)
            self._count_late_best()
        self._curve.warn_if_mixed(self._state.stopping.best)
        return self._decision

    def _read(self) -> None:
        program = self._program
        output = program.read(_POLL_SECONDS)
        is_due = time.monotonic() - self._read_at >= _POLL_SECONDS
        if self._source.reads_output or is_due or program.has_ended:
            is_last = program.has_ended and program.status == 0
            is_last &= self._decision is Decision.CONTINUE
            # Record them all first: the tracker may have to wait for the database.
            for joining in list(map(self._curve.add, self._source.read(output, is_last=is_last))):
                self._count(joining[:-1], are_earlier=True)
                self._count(joining[-1:])
            self._read_at = time.monotonic()
        if (
            self._decision is Decision.CONTINUE
            and self._context
            and self._context.should_interrupt()
        ):
            self._decision = Decision.INTERRUPT

    def _count(self, reports: Sequence[RecordedReport], *, are_earlier: bool = False) -> None:
        for report in reports:
            if self._decision is not Decision.CONTINUE:
                self._late.append(report)
                continue
            decision = self._end_epoch(report, is_earlier=are_earlier)
            # After its last epoch a program may still have to save, and it ends by itself.
            if decision is Decision.CONTINUE or self._state.outcome is Outcome.FINISHED:
                self._tracker.begin_epoch()
            else:
                self._decision = decision

    def _end_epoch(self, report: RecordedReport, *, is_earlier: bool) -> Decision:
        state, epoch = self._state, self._tracker.epoch
        assert epoch is not None
        epoch.number, epoch.began = state.place(report), time.monotonic() - report.seconds
        state.asks_pruner = not is_earlier and self._decision is Decision.CONTINUE
        state.seconds_before += report.seconds if is_earlier else 0.0
        return self._tracker.end_epoch(report.value)

    def _after_own_end(self) -> None:
        status = self._program.status or 0
        if self._context and any(status in (-number, 128 + number) for number in _STOP_SIGNALS):
            # A signal to all of a job's processes may reach the program first.
            deadline = time.monotonic() + 1.0
            while not self._context.should_interrupt() and time.monotonic() < deadline:
                time.sleep(0.02)
            if self._context.should_interrupt():
                self._decision = Decision.INTERRUPT
                return
        self._count(self._curve.finish(), are_earlier=True)

    def _stop(self, seconds: float) -> None:
        """What it reports meanwhile is still recorded, for the attempt that resumes it."""
        self._program.terminate()
        deadline = time.monotonic() + seconds
        while not self._program.has_ended and time.monotonic() < deadline:
            self._read()

    def _let_it_save(self, weights: Path) -> None:
        """Many programs save just after a report, and SIGTERM would leave half a file."""
        began = changed_at = time.monotonic()
        is_best = self._state.stopping.best_epoch == self._state.done
        seen = _stamp(weights)
        while not (self._program.has_ended or self._late):
            now = time.monotonic()
            if (stamp := _stamp(weights)) != seen:
                seen, changed_at, is_best = stamp, now, False
            quiet = _QUIET_AFTER_BEST_SECONDS if is_best else _QUIET_SECONDS
            if now - changed_at > quiet or now - began > _SAVE_SECONDS:
                return
            self._read()

    def _count_late_best(self) -> None:
        """If the program got further and did better, its weights are those of that epoch."""
        stopping, ending = self._state.stopping, self._tracker.result
        for report in self._late:
            if math.isfinite(report.value) and stopping.beats(report.value, stopping.best):
                self._tracker.begin_epoch()
                self._end_epoch(report, is_earlier=False)
        self._tracker.result = ending


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None
