"""A run's numbers where a program, and not the tracker, decides how many epochs there are."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from ...storage import attrs
from ..early_stopping import EarlyStopping
from ..state import EpochState, RunState
from .record import RecordedReport

_WINDOW = 12


class CommandState(RunState):
    """``planned`` is the user's figure for the epochs. ``usual``, from other trials, stands in."""

    def __init__(
        self, planned: int | None, usual: int, stopping: EarlyStopping, monitor: str
    ) -> None:
        super().__init__(planned or usual, stopping, monitor)
        self.asks_pruner = True
        """Not about an earlier attempt's reports, which it has seen, nor after the decision."""
        self.is_resuming = False
        """Then the epoch is unknown until the program's first report."""
        self._planned = planned
        self._first_epoch = 1
        self._reported_at = time.monotonic()
        self._stretches: deque[tuple[int, RecordedReport]] = deque(maxlen=_WINDOW)

    @property
    def outcome(self) -> attrs.Outcome | None:
        if self.stopping.diverged:
            return attrs.Outcome.DIVERGED
        if self.done == self._planned:
            return attrs.Outcome.FINISHED
        return attrs.Outcome.PLATEAU if self.stopping.plateaued else None

    @property
    def has_just_reported(self) -> bool:
        return self.asks_pruner and super().has_just_reported

    def place(self, report: RecordedReport) -> int:
        """The number of the epoch that this report ends, counted from 1."""
        if not self.done and report.epoch == 0:
            self._first_epoch = 0
        named = 0 if report.epoch is None else int(report.epoch) + 1 - self._first_epoch
        number = named if self.done < named < 2**31 else self.done + 1
        self._stretches.append((number - self.done, report))
        self._reported_at = time.monotonic()
        return number

    def progress_fields(self, epoch: EpochState | None) -> dict[str, Any]:
        fields = super().progress_fields(epoch) | {"eta_seconds": self._seconds_left()}
        if self.is_resuming and not self.done:
            return fields | {"epochs": None, "epoch": None}
        if not self.epochs or self.done > self.epochs:
            return fields | {"epochs": None, "epoch": self.done or None}
        return fields | {"epoch": fields["epoch"] and min(fields["epoch"], self.epochs)}

    def trial_attrs(self) -> dict[str, Any]:
        own = {attrs.EPOCHS: self._planned, attrs.ETA_SECONDS: self._seconds_left()}
        return super().trial_attrs() | own

    def _seconds_left(self) -> float | None:
        """A stretch between two reports may hold several epochs, or the program's start."""
        warm = [each for each in self._stretches if not each[1].is_first] or self._stretches
        if not warm or self.done >= self.epochs:
            return None
        pace = sum(report.seconds for _, report in warm) / sum(epochs for epochs, _ in warm)
        spent = min(time.monotonic() - self._reported_at, pace * warm[-1][0])
        return max(pace * (self.epochs - self.done) - spent, 0.0) or None
