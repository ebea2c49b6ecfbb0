"""Counting the ``trial.report`` calls of a plain objective as epochs, for the live view."""

from __future__ import annotations

import time
from collections.abc import Iterable

from ...observers import Progress
from ...storage.snapshots import LiveProgress
from ...trials.early_stopping import Direction, EarlyStopping
from ...trials.observer_list import live_progress
from ...trials.state import EpochState, RunState


class PlainReports:
    def __init__(
        self, number: int, direction: Direction, epochs: int, seconds: float | None
    ) -> None:
        """``epochs`` and ``seconds`` are what complete trials have taken; 0 epochs is unknown."""
        self.state = RunState(epochs, EarlyStopping(direction), "value")
        self._number, self._usual_seconds = number, seconds
        self._published_at = 0.0
        self._epoch = self._next_epoch()

    def restore(self, values: Iterable[float]) -> None:
        """Count in what an earlier attempt reported."""
        state = self.state
        for value in values:
            state.done += 1
            state.add_report(state.done, value)
        state.eta.load_state_dict(state.eta.state_dict() | {"done": state.done})
        self._epoch.number = state.done + 1

    def report(self, value: float) -> LiveProgress | None:
        """Returns the progress to show, unless reports come too quickly for that."""
        self._epoch.value = value
        self.state.add(self._epoch)
        self._epoch = self._next_epoch()
        if self.state.done >= 100 and time.monotonic() - self._published_at < 0.25:
            return None
        self._published_at = time.monotonic()
        return self.progress()

    def progress(self) -> LiveProgress:
        progress, done = Progress(**self.state.progress_fields(self._epoch)), self.state.done
        # Before a report, the objective may yet turn out to be resuming a checkpoint.
        epochs = self.state.epochs if 0 < done <= self.state.epochs else None
        eta = progress.eta_seconds if done else self._usual_seconds
        if done == 1 and epochs and eta and self._usual_seconds:  # It holds the trial's set-up.
            eta = min(eta, self._usual_seconds * (1 - 1 / epochs))
        # Without a total, nothing says that another epoch follows.
        epoch = min(done + 1, epochs) if epochs else done or None
        shown = {"epoch": epoch, "epochs": epochs, "eta_seconds": eta or None}
        return live_progress(progress, trial=self._number, epochs_no_improve=None, **shown)

    def _next_epoch(self) -> EpochState:
        now = time.monotonic()
        self.state.eta.begin_epoch(now)
        return EpochState(number=self.state.done + 1, began=now, last_step_end=now, rates={})
