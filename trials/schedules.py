"""When to step a learning-rate scheduler: after each update, each epoch, or each validation.

A scheduler does not say in which unit it is sized. So a copy of it is stepped, and the shape of
its curve is compared with the run's numbers of epochs, updates and batches.
"""

from __future__ import annotations

import io
import math
import pickle
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from .early_stopping import Direction
from .result import Refusal

Unit = Literal["step", "epoch"]

# A short trial may well end before a schedule that is sized in epochs does. These are the most
# epochs that people plan for a warm-up, for such a smooth decay, and before the first drop.
_LONGEST_WARM_UP, _LONGEST_DECAY, _LATEST_DROP = 10, 20, 100
_VANISHED = 1e-30
_SIZES = ("gamma", "step_size", "T_max", "T_0", "T_i")
_SIZE_NAME = re.compile(r"step|t_?max|t_?0|period|cycle|sched|decay", re.IGNORECASE)


@dataclass(frozen=True)
class RunLength:
    epochs: int
    updates: int
    """0 if it is not known."""
    batches: Sequence[int] = ()
    """Where an update takes several batches: each way in which a script may have counted them."""
    by_updates: bool = False
    """Whether the user gave the length in updates."""


class Schedule:
    """Steps a scheduler, or ``None``, in its own unit."""

    def __init__(
        self,
        scheduler: Any,
        unit: Unit | None,
        length: RunLength,
        monitor: str,
        direction: Direction,
        trial: Any = None,
    ) -> None:
        """``unit`` is the user's own word."""
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        if unit not in ("step", "epoch", None):
            raise ValueError(f"scheduler_step must be 'step' or 'epoch', not {unit!r}.")
        self._scheduler, self._watched, self._updates = scheduler, monitor, length.updates
        self._when: str | None = None
        self._batches = 0  # The schedule's length, if that is in batches.
        if isinstance(scheduler, ReduceLROnPlateau):
            self._when = "result"
            if scheduler.mode == "min" and direction == "maximize":
                self._watched = "val_loss"
            elif scheduler.mode == "max" and direction == "minimize":
                raise Refusal(
                    f"The scheduler has mode='max', but {monitor} is minimized. Use mode='min'."
                )
        elif hasattr(scheduler, "step_update"):  # timm's are told both counts, and use their own.
            self._when = "both"
        elif scheduler is not None:
            self._when = "epoch" if unit == "epoch" else self._find_unit(unit, length, trial)

    def _find_unit(self, unit: Unit | None, length: RunLength, trial: Any) -> Unit:
        scheduler = self._scheduler
        usual: Unit = "step" if unit or length.by_updates or _counts_steps(scheduler) else "epoch"
        # If the shortest schedule that the study can try is in epochs, then all of them are.
        shortest = usual == "epoch" and _low_ends(scheduler, trial)
        if shortest and _RateCurve(scheduler, length, usual, shortest).unit() == "epoch":
            return "epoch"
        curve = _RateCurve(scheduler, length, usual, {})
        is_clear = not curve.is_ambiguous()
        if is_clear and hasattr(scheduler, "last_epoch") and not curve.ends_at(length.updates):
            self._batches = next((curve.end for n in length.batches if curve.ends_at(n)), 0)
        if found := "step" if self._batches else unit or curve.unit():
            return found
        raise Refusal(
            f"The scheduler, a {type(scheduler).__name__}, {curve}. It is not clearly sized for "
            f"this run's {length.epochs} epochs or its {length.updates or 'unknown number of'} "
            "updates. Say when to step it, with scheduler_step='epoch' or scheduler_step='step', "
            "or size it anew."
        )

    def after_update(self) -> None:
        scheduler = self._scheduler
        if self._batches:  # It moves on by as many batches as an update takes.
            done = round(scheduler.last_epoch * self._updates / self._batches) + 1
            target = min(round(done * self._batches / self._updates), self._batches)
            for _ in range(target - scheduler.last_epoch):
                scheduler.step()
        elif self._when == "step":
            scheduler.step()
        elif self._when == "both":  # As its attribute, the count goes into the checkpoints.
            scheduler.updates_done = getattr(scheduler, "updates_done", 0) + 1
            scheduler.step_update(scheduler.updates_done)

    def after_epoch(self, epoch: int, results: Mapping[str, float]) -> None:
        if self._when == "epoch":
            with warnings.catch_warnings():
                # Resumed after an epoch's last step, this process has made no update yet.
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._scheduler.step()
        elif self._when == "both":
            self._scheduler.step(epoch, results.get(self._watched))
        elif self._when == "result" and self._watched in results:
            self._scheduler.step(results[self._watched])


def _low_ends(scheduler: Any, trial: Any) -> dict[str, float]:
    """Its settings that are the trial's parameters, each with the lowest value of its range."""
    found: dict[str, float] = {}
    for name, value in getattr(trial, "params", {}).items():
        # A whole number may equal a schedule's length by chance, as a layer's width may.
        if isinstance(value, float) or (isinstance(value, int) and _SIZE_NAME.search(name)):
            tried = trial.distributions[name]
            values = [tried.low] if hasattr(tried, "low") else tried.choices
            low = min(each for each in values if isinstance(each, int | float))
            found |= {key: low for key in _SIZES if getattr(scheduler, key, None) == value}
    return found


def check_stepped_by_epochs(scheduler: Any, epochs: int, updates: int) -> None:
    """For a user's own loop, which has stepped the scheduler once, in its first epoch."""
    curve = _RateCurve(scheduler, RunLength(epochs - 1, updates - 1), "epoch", {})
    if epochs > 1 and curve.ends_at(updates - 1) and curve.unit() == "step":
        raise Refusal(
            f"The scheduler is sized for the run's {updates} updates, but is stepped once in each "
            f"of its {epochs} epochs. Step it after each update, or size it in epochs."
        )


class _RateCurve:
    """The learning rates that a scheduler would give, for as long as they tell its unit."""

    def __init__(
        self, scheduler: Any, length: RunLength, usual: Unit, settings: Mapping[str, float]
    ) -> None:
        """``settings`` take the place of the scheduler's attributes."""
        from torch.optim.lr_scheduler import OneCycleLR

        self._length, self._usual = length, usual
        self._limit = scheduler.total_steps if isinstance(scheduler, OneCycleLR) else math.inf
        # One that goes on without end still changes in the second half of so many steps.
        horizon = 2 * max(length.updates, *length.batches, 5 * length.epochs, 5 * _LATEST_DROP) + 9
        rates = self._rates = _rates(scheduler, horizon, settings)
        changes = [step for step in range(1, len(rates)) if rates[step] != rates[step - 1]]
        self._first_change = changes[0] if changes else 0
        self._is_smooth = len(changes) > _LONGEST_DECAY
        # A few drops say nothing of the run's length: their last may lie near it by chance.
        self._is_stepwise = bool(changes) and changes[-1] - 1 not in changes
        self._peak = rates.index(max(rates))
        has_ended = bool(changes) and (len(rates) <= horizon or changes[-1] <= horizon / 2)
        self.end = changes[-1] if has_ended and not 0 < rates[-1] <= _VANISHED else 0
        """The step at which it stops changing or starts again, or 0 if there is none."""

    def __str__(self) -> str:
        if self.end:
            return f"ends after {self.end} steps"
        return f"halves the rate after {self._halved()} steps"

    def ends_at(self, steps: int) -> bool:
        """Give or take a short last batch. OneCycleLR is at its lowest one step early."""
        early = max(steps / 10, self._usual == "step")
        return self.end > self._peak and -early <= self.end - steps <= steps / 10

    def is_ambiguous(self) -> bool:
        """Whether it drops in steps that may be epochs of a longer run, or this run's updates."""
        length = self._length
        fits_steps = any(map(self.ends_at, [length.updates, *length.batches]))
        warms_up = self._peak > max(length.epochs, _LONGEST_WARM_UP)
        is_unsure = self._is_stepwise and self._usual == "epoch" and not warms_up
        return is_unsure and fits_steps and not self.ends_at(length.epochs)

    def unit(self) -> Unit | None:
        """``None`` if the usual one would spoil it, and the other is not clearly meant."""
        epochs, updates, rates = self._length.epochs, self._length.updates, self._rates
        if self.ends_at(epochs) and not self.ends_at(updates):
            return "epoch"
        if self._limit < updates or self.is_ambiguous():  # Past its limit it would raise.
            return None
        if self.ends_at(updates) and not self.ends_at(epochs):
            return "step"
        if self.ends_at(epochs) or not self._first_change:
            return self._usual
        if self._usual == "step":
            return None if self._falls_below(1e-4, updates // 4) else "step"
        if self._peak > max(epochs, _LONGEST_WARM_UP):
            return "step" if self._peak <= updates else None
        if self._first_change <= _LATEST_DROP and self._falls_below(1e-6, updates):
            return "epoch"
        if self._is_smooth and self.end > epochs > 1 and self.end * epochs == updates:
            return None  # It may be sized for the batches of one epoch.
        if self.end > max(2 * epochs, _LONGEST_DECAY) and updates / 2 <= self.end <= updates:
            return None
        if self.end and self._first_change <= epochs and self._is_smooth:
            hardly_begins = self.end >= 5 * epochs
        else:
            hardly_begins = (
                max(5 * epochs, _LATEST_DROP) < self._halved() <= (updates or len(rates))
            )
        return None if hardly_begins else "epoch"

    def _falls_below(self, share: float, steps: int) -> bool:
        """Whether it decays without end, and is below this share of its peak after these steps."""
        return not self.end and self._rates[: steps + 1][-1] < share * self._rates[self._peak]

    def _halved(self) -> int:
        half, rates = self._rates[self._peak] / 2, self._rates
        return next((step for step in range(self._peak, len(rates)) if rates[step] <= half), 0)


def _rates(scheduler: Any, steps: int, settings: Mapping[str, float]) -> list[float]:
    """Up to where they reach zero or rise again, or the scheduler fails, as past a table's end."""
    from torch.optim.lr_scheduler import CyclicLR

    rates: list[float] = []
    if not isinstance(scheduler, CyclicLR):  # A cycle's length says nothing about the run's.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            twin, has_fallen = _copy(scheduler), False
            vars(twin).update(settings)
            while len(rates) <= steps:
                rate = float(sum(group["lr"] for group in twin.optimizer.param_groups))
                if has_fallen and rate > rates[-1]:
                    break
                has_fallen = has_fallen or (bool(rates) and rate < rates[-1])
                rates.append(rate)
                if has_fallen and rate <= _VANISHED:
                    break
                twin.step()
    return rates or [0.0]


def _copy(scheduler: Any) -> Any:
    """With its optimizer and its functions' variables, which it may change, but not the weights."""
    import cloudpickle  # type: ignore[import-untyped, unused-ignore]
    import torch

    shared: list[Any] = []

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, thing: Any) -> int | None:
            is_tensor = isinstance(thing, torch.Tensor) and thing.numel() > 1
            if is_tensor or isinstance(thing, torch.nn.Module | torch.utils.data.Dataset):
                shared.append(thing)
                return len(shared) - 1
            return None

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    Writer(buffer := io.BytesIO()).dump(scheduler)
    return Reader(io.BytesIO(buffer.getvalue())).load()


def _counts_steps(scheduler: Any) -> bool:
    from torch.optim import lr_scheduler

    # Hugging Face's warm-up schedules are a LambdaLR around one of their functions.
    rules = (getattr(rule, "func", rule) for rule in getattr(scheduler, "lr_lambdas", ()))
    return (
        isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        or any(str(getattr(rule, "__module__", "")).startswith("transformers.") for rule in rules)
        or any(map(_counts_steps, getattr(scheduler, "_schedulers", ())))
    )
