"""How fast a run goes, how much it has seen, how long it has taken, and where its time goes."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from .base import Observer, Progress, batch_size
from .metric_log import MetricLogger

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

    def __init__(self) -> None:
        self._step, self._epoch = _Moments(), _Moments()
        self._samples, self._sample_seconds = 0, 0.0
        self._steps_seen = self._epochs_seen = 0
        self._step_began = self._epoch_began = time.monotonic()

    def value(self) -> dict[str, float]:
        values = self._step.named("step_time") | self._epoch.named("epoch_time")
        if self._sample_seconds > 0:
            values["batch_speed"] = self._samples / self._sample_seconds
        return values

    def on_start(self, progress: Progress) -> None:
        self._steps_seen = self._epochs_seen = 0
        self._step_began = self._epoch_began = time.monotonic()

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


class SampleCount(Observer):
    """The samples seen, and the current epoch. Outside a run, give ``update`` each batch."""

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


class ExamplesPerSecond(Observer):
    """Logs ``current_examples_per_sec`` and ``average_examples_per_sec`` at an interval.

    Give exactly one of ``every_n_steps`` and ``every_n_secs``. Both rates count training steps,
    with the loading of their batches, and not validation. The average leaves out the first
    ``warm_steps`` steps of each attempt.
    """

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
        self._unit, self._interval = "steps" if every_n_steps else "seconds", intervals[0]
        self._warm_steps = warm_steps
        self._metric_logger = metric_logger or MetricLogger()
        self._attempt_steps, self._mark = 0, time.monotonic()
        self.load_state_dict({"current": {}, "average": {}})

    def on_start(self, progress: Progress) -> None:
        self._attempt_steps, self._mark = 0, time.monotonic()
        if not progress.global_step:
            self.load_state_dict({"current": {}, "average": {}})

    def on_epoch_start(self, progress: Progress) -> None:
        self._mark = time.monotonic()

    def on_step(self, progress: Progress) -> None:
        now = time.monotonic()
        seconds, self._mark = now - self._mark, now
        if progress.phase != "train" or progress.batch_size is None:
            return
        self._attempt_steps += 1
        step: Any = {"steps": 1, "examples": progress.batch_size, "seconds": seconds}
        self._sums["current"].update(step)
        if self._attempt_steps > self._warm_steps:
            self._sums["average"].update(step)
        if self._sums["current"][self._unit] >= self._interval:
            for name, sums in sorted(self._sums.items()):
                if sums["seconds"] > 0:
                    rate, at = sums["examples"] / sums["seconds"], progress.global_step
                    self._metric_logger.log_metric(f"{name}_examples_per_sec", rate, global_step=at)
            self._sums["current"].clear()

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(sums) for name, sums in self._sums.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = {name: Counter[str](sums) for name, sums in state.items()}


class Profiler(Observer):
    """Traces ``steps`` steps, after the first ``skip``, into ``trace-PHASE.json``.

    The phase is ``train``, or the tag of the ``evaluate`` that was given the profiler. The file is
    in the trial's folder, or in ``dir``; Perfetto and ``chrome://tracing`` open it.
    Other options go to ``torch.profiler.profile``, such as ``profile_memory=True``.
    """

    def __init__(
        self, *, steps: int = 3, skip: int = 2, dir: str | Path | None = None, **options: Any
    ) -> None:
        if steps < 1 or skip < 0:
            raise ValueError(f"steps must be 1 or more and skip 0 or more, not {steps}, {skip}.")
        self._steps = steps
        self._skip = skip
        self._dir = None if dir is None else Path(dir).absolute()
        self._options = options
        self._seen = 0
        self._profile: Any = None
        self.path: Path | None = None
        """The trace, once it is written."""

    def on_step_start(self, progress: Progress) -> None:
        if self._seen == self._skip and self.path is None and self._profile is None:
            import torch

            self._profile = torch.profiler.profile(**{"record_shapes": True, **self._options})
            self._profile.start()

    def on_step(self, progress: Progress) -> None:
        self._seen += 1
        if self._seen >= self._skip + self._steps:
            self._finish(progress)

    def on_end(self, progress: Progress) -> None:
        self._finish(progress)

    def state_dict(self) -> dict[str, Any]:
        return {"trace": self.path and self.path.name}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.path = self.path or (state["trace"] and Path(state["trace"]))

    def on_start(self, progress: Progress) -> None:
        self._seen = 0
        # One trace for a run, however many attempts and evaluations it has.
        known = self.path and self._folder(progress) / self.path.name
        self.path = known if known and known.exists() else None

    def _folder(self, progress: Progress) -> Path:
        return self._dir or progress.dir or Path("runs").absolute()

    def _finish(self, progress: Progress) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        phase = "".join(char if char.isalnum() else "_" for char in progress.phase)
        self.path = self._folder(progress) / f"trace-{phase}.json"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(self.path))
