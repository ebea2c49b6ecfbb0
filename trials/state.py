"""A run's numbers: what it has counted, timed and been told. Nothing here acts on them."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..observers.base import Progress
from ..observers.tensorboard import tag
from ..observers.text_log import TextLog
from ..storage import attrs
from .early_stopping import EarlyStopping
from .metrics import Means
from .trial_eta import TrialEta

_CURVE_SHOWN = 32
# These attributes are saved as they are. Their names are part of a checkpoint's format.
_SAVED = ("done", "global_step", "samples", "metrics", "samples_per_second", "rates")


@dataclass(kw_only=True, slots=True)
class EpochState:
    """The epoch under way. A step touches only this, and the rest is worked out when asked for."""

    number: int
    began: float
    rates: dict[str, float]
    step: int = 0
    steps: int | None = None
    batch_size: int | None = None
    samples: int = 0
    steps_done: int = 0
    last_step_end: float
    idle_seconds: float = 0.0
    """Before the last step, but outside of ``steps``."""
    means: Means = field(default_factory=Means)
    logged: dict[str, Any] = field(default_factory=dict)
    """Outside of steps."""
    value: float | None = None
    is_judged: bool = True
    """Whether the pruner is asked about its value."""

    @property
    def samples_per_second(self) -> float | None:
        seconds = self.last_step_end - self.began - self.idle_seconds
        return self.samples / seconds if self.samples and seconds > 0 else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.steps_done,
            "steps": self.steps,
            "samples": self.samples,
            "seconds": self.last_step_end - self.began - self.idle_seconds,
            "rates": self.rates,
            "means": self.means.state_dict(),
            "logged": {name: float(value) for name, value in self.logged.items()},
            "value": self.value,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = self.steps_done = state["step"]
        self.steps, self.samples, self.value = state["steps"], state["samples"], state["value"]
        self.last_step_end, self.idle_seconds = time.monotonic(), 0.0
        self.began = self.last_step_end - state["seconds"]
        self.rates, self.logged = dict(state["rates"]), dict(state["logged"])
        self.means.load_state_dict(state["means"])


@dataclass(frozen=True)
class StepPlan:
    """For a run whose length is given in updates. Its epochs lie between two validations."""

    max_steps: int
    eval_every_steps: int
    accumulate: int = 1
    """The tracker's steps in one update."""


class RunState:
    def __init__(self, epochs: int, stopping: EarlyStopping, monitor: str) -> None:
        self.epochs = epochs
        self.stopping = stopping
        self.monitor = monitor
        self.eta = TrialEta(epochs)
        self.plan: StepPlan | None = None
        self.is_open_ended = False
        self._is_judged = True
        self.can_pause = False
        self.has_scheduler = False
        self.rates: list[float] = []
        """The lowest, the highest and the latest learning rate of its epochs."""
        self.saved_step = 0
        """The global step of the last checkpoint within an epoch."""
        self.is_held = False
        """Whether its last checkpoint waits in memory, so that a crash would lose it."""
        self.done = 0
        self.global_step = 0
        self.samples = 0
        self.curve: list[tuple[int, float]] = []
        # Saving text is quicker than saving a list's items. It holds so many of the reports.
        self._curve_text, self._reports_in_text = TextLog(), 0
        self.metrics: dict[str, float] = {}
        self.returned_best: tuple[int, float] | None = None
        """The epoch and the value of a best score that the loop keeps itself, to return it.

        The epoch is 0 while it is as the loop found it.
        """
        self.averaged: frozenset[str] = frozenset()
        self.samples_per_second: float | None = None
        self.exited_early = False
        """By ``break`` or ``return``."""
        self.is_open = False
        """From the tracker's ``start`` to its ``close``."""
        self.seconds_before = 0.0
        self._began = time.monotonic()

    @property
    def outcome(self) -> attrs.Outcome | None:
        """How the loop ends by its own rules, or ``None`` while it goes on."""
        if self.stopping.diverged:
            return attrs.Outcome.DIVERGED
        if self.exited_early or (self.done >= self.epochs and not self.is_open_ended):
            return attrs.Outcome.FINISHED
        return attrs.Outcome.PLATEAU if self.stopping.plateaued else None

    @property
    def has_just_reported(self) -> bool:
        return self._is_judged and bool(self.curve) and self.curve[-1][0] == self.done

    @property
    def elapsed_seconds(self) -> float:
        return self.seconds_before + time.monotonic() - self._began

    def set_epochs(self, epochs: int) -> None:
        self.epochs = self.eta.epochs = epochs

    def set_open_ended(self, planned: int | None, usual: int) -> None:
        """For a loop that ends when it chooses, as a command's does. No count is then a limit.

        Where no number of epochs is planned, the ETA goes by ``usual``; 0 is unknown.
        """
        self.is_open_ended, self.epochs, self.eta.epochs = True, planned or 0, planned or usual

    def set_plan(self, plan: StepPlan) -> None:
        """The epochs follow from it, and from the steps taken so far."""
        self.plan = plan
        left = max(plan.max_steps - self.global_step // plan.accumulate, 0)
        self.set_epochs(self.done + math.ceil(left / plan.eval_every_steps))
        self.eta.steps_short = -left % plan.eval_every_steps * plan.accumulate

    def begin_epoch(self, rates: Mapping[str, float] | None = None) -> EpochState:
        now = time.monotonic()
        self.eta.begin_epoch(now)
        return EpochState(
            number=self.done + 1, began=now, last_step_end=now, rates={**(rates or {})}
        )

    def add_report(self, epoch: int, value: float) -> None:
        self.stopping.update(value, epoch)
        self.curve.append((epoch, value))

    def add(self, epoch: EpochState) -> None:
        """Count a finished epoch in."""
        means = epoch.means.read()
        self.averaged = frozenset(means)
        self.metrics = means | {name: float(value) for name, value in epoch.logged.items()}
        self.eta.end_step(epoch.steps_done, epoch.last_step_end)
        self.eta.end_epoch(
            time.monotonic(), epoch.value is not None, epochs=epoch.number - self.done
        )
        self.done, self._is_judged = epoch.number, epoch.is_judged
        self.global_step += epoch.steps_done
        self.samples += epoch.samples
        self.samples_per_second = epoch.samples_per_second
        if (rate := max(epoch.rates.values(), default=0.0)) or self.rates:
            self.rates = [min([*self.rates, rate]), max([*self.rates, rate]), rate]
        if epoch.value is not None:
            self.add_report(epoch.number, epoch.value)
            self.metrics[self.monitor] = epoch.value

    def readings(self, epoch: EpochState) -> dict[str, float]:
        """Of the epoch that was just added, named as in TensorBoard."""
        readings: dict[str, float | None] = {
            **epoch.rates,
            "throughput/samples_per_sec": epoch.samples_per_second,
            "throughput/epoch_seconds": time.monotonic() - epoch.began,
        }
        if epoch.value is not None:
            group, _, name = tag(self.monitor).rpartition("/")
            readings[f"{group}/{name}_ema"] = None if self.stopping.diverged else self.stopping.ema
            readings[f"{group}/best_{name}_ema"] = self.stopping.best_ema
            readings["early_stopping/epochs_no_improve"] = self.stopping.epochs_no_improve
        train_loss = self.metrics.get("loss", self.metrics.get("train_loss"))
        if train_loss is not None and "val_loss" in self.metrics:
            readings["loss/train_val_gap"] = train_loss - self.metrics["val_loss"]
        return {name: value for name, value in readings.items() if value is not None}

    def progress(self, epoch: EpochState | None, **given: Any) -> Progress:
        global_step, samples = self.global_step, self.samples
        if epoch is not None and epoch.number > self.done:
            self.eta.end_step(epoch.steps_done, epoch.last_step_end)
            global_step, samples = global_step + epoch.steps_done, samples + epoch.samples
        fields: dict[str, Any] = {
            "epoch": epoch.number if epoch else self.done or None,
            "epochs": self.epochs,
            "global_step": global_step,
            "samples": samples,
            "elapsed_seconds": self.elapsed_seconds,
            "eta_seconds": self._eta_seconds(epoch.steps if epoch else None),
            "best": self.stopping.best,
            "epochs_no_improve": self.stopping.epochs_no_improve if self.curve else None,
            "patience": self.stopping.patience,
            "monitor": self.monitor,
            "averaged": self.averaged,
            "curve": tuple([value for _, value in self.curve[-_CURVE_SHOWN:]]),
            "samples_per_second": (epoch and epoch.samples_per_second) or self.samples_per_second,
        }
        if epoch is not None:
            fields.update(step=epoch.step or None, steps=epoch.steps, batch_size=epoch.batch_size)
        if self.is_open_ended:  # Until the first report, it may yet turn out to be resuming.
            total = self.eta.epochs if 0 < self.done <= self.eta.epochs else None
            shown = min(self.done + bool(epoch and epoch.number > self.done), total or self.done)
            fields.update(epoch=shown or None, epochs=total)
        if self.plan is not None:
            begun = self.global_step + (epoch.step if epoch and epoch.number > self.done else 0)
            update = math.ceil(begun / self.plan.accumulate)
            fields.update(update=update or None, max_steps=self.plan.max_steps)
        return Progress(**fields | given)

    def trial_attrs(self) -> dict[str, Any]:
        stopping = self.stopping
        lowest, highest, latest = self.rates or (0.0, 0.0, 0.0)
        return {
            attrs.LR_RATIO: latest / highest if highest else None,
            attrs.LR_SCHEDULED: (self.has_scheduler or lowest < highest) if highest else None,
            attrs.DIRECTION: stopping.direction,
            attrs.EPOCHS: self.epochs or None,
            attrs.PATIENCE: stopping.patience,
            attrs.EPOCH: self.done or None,
            attrs.ETA_SECONDS: self._eta_seconds(None),
            attrs.BEST: stopping.best,
            attrs.BEST_EPOCH: stopping.best_epoch,
            attrs.EMA: stopping.ema,
            attrs.BEST_EMA: stopping.best_ema,
            attrs.EPOCHS_NO_IMPROVE: stopping.epochs_no_improve if self.curve else None,
        }

    def state_dict(self) -> dict[str, Any]:
        for report in self.curve[self._reports_in_text :]:
            self._curve_text.append(f",{json.dumps(report)}")
        self._reports_in_text = len(self.curve)
        return {name: getattr(self, name) for name in _SAVED} | {
            "was_left": self.exited_early,
            "returned_best": self.returned_best,
            "curve": self._curve_text.blocks(),
            "seconds": self.elapsed_seconds,
            "stopping": self.stopping.state_dict(),
            "eta": self.eta.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _SAVED})
        self._curve_text, self.exited_early = TextLog(state["curve"]), state["was_left"]
        self.curve = list(map(tuple, json.loads(f"[{self._curve_text.text()[1:]}]")))
        self._reports_in_text, self.seconds_before = len(self.curve), state["seconds"]
        self.returned_best = state.get("returned_best")
        self.stopping.load_state_dict(state["stopping"])
        self.eta.load_state_dict(state["eta"])
        if self.plan is not None:
            self.set_plan(self.plan)

    def _eta_seconds(self, steps: int | None) -> float | None:
        if self.outcome:
            return 0.0
        return self.eta.seconds(time.monotonic(), steps) or None
