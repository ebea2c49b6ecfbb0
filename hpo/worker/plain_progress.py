"""Epochs and an ETA for an objective that only calls ``trial.report``, or not even that."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from statistics import median

from optuna.trial import FrozenTrial

from ...storage.snapshots import LiveProgress
from ...storage.status.overview import trial_status


class PlainProgress:
    def __init__(self, complete: Sequence[FrozenTrial]) -> None:
        """``complete``: the latest trials that ran to their end."""
        lengths = [len(trial.intermediate_values) for trial in complete]
        seconds = [facts.seconds for facts in map(trial_status, complete) if facts.seconds]
        self._epochs = max(lengths, default=0) or None
        self._trial_seconds = median(seconds) if seconds else None
        self._first_report_at: float | None = None

    def activity(self, trial: FrozenTrial, elapsed: float) -> LiveProgress:
        """As of the trial's start, or of a report just made."""
        done = len(trial.intermediate_values)
        if done == 1:
            self._first_report_at = elapsed
        # Before a report, the objective may yet turn out to be resuming a checkpoint.
        epochs = self._epochs if self._epochs and 0 < done <= self._epochs else None
        eta = None
        if not done:
            eta = self._trial_seconds
        elif epochs and done > 1 and self._first_report_at is not None:
            # The time to the first report holds the trial's set-up, so it is left out.
            eta = (epochs - done) * (elapsed - self._first_report_at) / (done - 1)
        elif epochs:
            eta = (epochs - done) * min(elapsed, (self._trial_seconds or elapsed) / epochs)
        return LiveProgress(
            trial=trial.number,
            # Without a total, nothing says that another epoch follows.
            epoch=min(done + 1, epochs) if epochs else done or None,
            epochs=epochs,
            elapsed_seconds=elapsed,
            eta_seconds=eta or None,
            curve=tuple(islice(reversed(trial.intermediate_values.values()), 32))[::-1],
        )
