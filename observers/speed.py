"""How fast a run goes, how much it has seen, and how long it has taken."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from .base import Observer, Progress
from .batch_size import batch_size

WARM_STEPS = 5


@dataclass
class _Moments:
    """Welford's streaming mean and variance."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, sample: float) -> None:
        self.count += 1
        distance = sample - self.mean
        self.mean += distance / self.count
        self.squares += distance * (sample - self.mean)

    def named(self, name: str) -> dict[str, float]:
        values = {name: self.mean} if self.count else {}
        if self.count >= 3:
            values[f"{name}_sd"] = math.sqrt(self.squares / (self.count - 1))
        return values


class Speed(Observer):
    """Mean and standard deviation of step and epoch time, in seconds.

    Each attempt starts cold, so its first 5 steps and its first epoch are left out. A step's time
    includes loading its batch. ``value()`` returns ``step_time``, ``step_time_sd``, ``epoch_time``,
    ``epoch_time_sd`` and ``batch_speed``, as far as they are known.
    """

    _state_key = "Speed"

    def __init__(self) -> None:
        self._step = _Moments()
        self._epoch = _Moments()
        self._samples = 0
        self._sample_seconds = 0.0
        self._begin_attempt()

    def value(self) -> dict[str, float]:
        values = self._step.named("step_time") | self._epoch.named("epoch_time")
        if self._sample_seconds > 0:
            values["batch_speed"] = self._samples / self._sample_seconds
        return values

    def on_start(self, progress: Progress) -> None:
        self._begin_attempt()

    def on_epoch_start(self, progress: Progress) -> None:
        self._step_began = self._epoch_began = time.monotonic()

    def on_step(self, progress: Progress) -> None:
        now = time.monotonic()
        seconds, self._step_began = now - self._step_began, now
        self._steps_seen += 1
        if self._steps_seen > WARM_STEPS:
            self._step.add(seconds)
            if progress.batch_size is not None:
                self._samples += progress.batch_size
                self._sample_seconds += seconds

    def on_epoch(self, progress: Progress) -> None:
        now = time.monotonic()
        self._epochs_seen += 1
        if self._epochs_seen > 1:
            self._epoch.add(now - self._epoch_began)
        self._step_began = self._epoch_began = now

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": astuple(self._step),
            "epoch": astuple(self._epoch),
            "samples": (self._samples, self._sample_seconds),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step, self._epoch = _Moments(*state["step"]), _Moments(*state["epoch"])
        self._samples, self._sample_seconds = state["samples"]

    def _begin_attempt(self) -> None:
        self._steps_seen = self._epochs_seen = 0
        self._step_began = self._epoch_began = time.monotonic()


class SampleCount(Observer):
    """The samples seen, and the current epoch. Outside a run, give ``update`` each batch."""

    _state_key = "SampleCount"

    def __init__(self) -> None:
        self._samples = 0
        self._epoch = 0

    def value(self) -> dict[str, int]:
        """Return ``sample_count`` and ``epoch``."""
        return {"sample_count": self._samples, "epoch": self._epoch}

    def update(self, batch: Any) -> None:
        size = batch_size(batch)
        if size is None:
            raise ValueError(
                f"Can't tell how many samples a batch of type {type(batch).__name__} holds. "
                "Give a tensor, or a tuple, list or dict with one in it."
            )
        self._samples += size

    def on_epoch_start(self, progress: Progress) -> None:
        self._epoch = progress.epoch or self._epoch + 1

    def on_step(self, progress: Progress) -> None:
        self._samples += progress.batch_size or 0

    def state_dict(self) -> dict[str, int]:
        return self.value()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._samples, self._epoch = state["sample_count"], state["epoch"]


class ElapsedRealTime(Observer):
    """Seconds spent, summed over attempts, without the time between them.

    ``value()`` returns them as ``elapsed_time``.
    """

    _state_key = "ElapsedRealTime"

    def __init__(self) -> None:
        self._before = 0.0
        self._began: float | None = None

    def value(self) -> dict[str, float]:
        running = 0.0 if self._began is None else time.monotonic() - self._began
        return {"elapsed_time": self._before + running}

    def on_start(self, progress: Progress) -> None:
        self._began = time.monotonic()

    def on_end(self, progress: Progress) -> None:
        self._before, self._began = self.value()["elapsed_time"], None

    def state_dict(self) -> dict[str, float]:
        return self.value()

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._before = state["elapsed_time"]
        if self._began is not None:
            self._began = time.monotonic()
