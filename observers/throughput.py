"""Examples a second, sent to a metric log."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .base import Observer, Progress
from .metric_log import MetricLogger


@dataclass(kw_only=True)
class _Window:
    steps: int = 0
    examples: int = 0
    seconds: float = 0.0

    def add_step(self, examples: int, seconds: float) -> None:
        self.steps += 1
        self.examples += examples
        self.seconds += seconds


class ExamplesPerSecond(Observer):
    """Logs ``current_examples_per_sec`` and ``average_examples_per_sec`` at an interval.

    Both count training steps, with the loading of their batches, and not validation. The average
    leaves out the first ``warm_steps`` steps of each attempt.
    """

    _state_key = "ExamplesPerSecond"

    def __init__(
        self,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        warm_steps: int = 0,
        metric_logger: MetricLogger | None = None,
    ) -> None:
        intervals = [each for each in (every_n_steps, every_n_secs) if each is not None]
        if len(intervals) != 1 or not intervals[0] > 0:
            raise ValueError(
                "Give exactly one of every_n_steps and every_n_secs, above zero; "
                f"got every_n_steps={every_n_steps} and every_n_secs={every_n_secs}."
            )
        if warm_steps < 0:
            raise ValueError(f"warm_steps must be 0 or more, but is {warm_steps}.")
        # Not Observer's own intervals: the warm-up and each epoch can end between two of those.
        self._interval_steps = every_n_steps
        self._interval_seconds = every_n_secs
        self._warm_steps = warm_steps
        self._metric_logger = metric_logger or MetricLogger()
        self._current = _Window()
        self._average = _Window()
        self._attempt_steps = 0
        self._mark = time.monotonic()

    def on_start(self, progress: Progress) -> None:
        if not progress.global_step:
            self._current, self._average = _Window(), _Window()
        self._attempt_steps = 0
        self._mark = time.monotonic()

    def on_epoch_start(self, progress: Progress) -> None:
        self._mark = time.monotonic()

    def on_step(self, progress: Progress) -> None:
        now = time.monotonic()
        seconds, self._mark = now - self._mark, now
        if progress.phase != "train" or progress.batch_size is None:
            return
        self._attempt_steps += 1
        self._current.add_step(progress.batch_size, seconds)
        if self._attempt_steps > self._warm_steps:
            self._average.add_step(progress.batch_size, seconds)
        if self._is_due():
            self._log("average_examples_per_sec", self._average, progress)
            self._log("current_examples_per_sec", self._current, progress)
            self._current = _Window()

    def state_dict(self) -> dict[str, Any]:
        return {"current": asdict(self._current), "average": asdict(self._average)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._current, self._average = _Window(**state["current"]), _Window(**state["average"])

    def _is_due(self) -> bool:
        if self._interval_seconds is not None:
            return self._current.seconds >= self._interval_seconds
        return self._interval_steps is not None and self._current.steps >= self._interval_steps

    def _log(self, name: str, window: _Window, progress: Progress) -> None:
        if window.seconds > 0:
            rate = window.examples / window.seconds
            self._metric_logger.log_metric(name, rate, global_step=progress.global_step)
