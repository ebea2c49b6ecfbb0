"""A trial's time to its last epoch. Arithmetic only: the caller reads the clock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ..observers.speed import WARM_STEPS

# Enough epochs to average noise out, and few enough to follow a move to a slower host.
_WINDOW = 12


class _EpochTiming(NamedTuple):
    """An epoch's training."""

    lead: float  # To the end of the first step, which also starts the loader.
    pace: float | None  # Each later step.
    steps: int


class TrialEta:
    """Estimates from this epoch's steps at first, and from whole epochs once there are some.

    An attempt's first epoch is cold, and serves only until there is a warm one.
    """

    def __init__(self, epochs: int) -> None:
        self.epochs, self.done = epochs, 0
        self.steps_short = 0
        """How many steps fewer the last epoch has than the others."""
        self._warm: list[_EpochTiming] = []
        self._cold: _EpochTiming | None = None
        # From the last step to the epoch's end, by whether it reported: that is validation.
        self._tails: dict[bool, list[float]] = {False: [], True: []}
        self._cold_tails: dict[bool, float] = {}
        self._gaps: list[float] = []  # Between epochs: checkpoints and the pruner.
        self._last_report = 0
        self._report_every = 1
        self._is_cold = True
        self._began: float | None = None
        self._ended: float | None = None
        self._steps = 0
        self._first_step_end = self._warm_step_end = self._last_step_end = 0.0

    def begin_epoch(self, now: float) -> None:
        if self._ended is not None:
            self._gaps = [*self._gaps, now - self._ended][-_WINDOW:]
        self._began = self._first_step_end = self._last_step_end = now
        self._steps = 0

    def resume_epoch(self, step: int, began: float, now: float) -> None:
        """An earlier attempt took this many steps, as if from ``began`` until ``now``."""
        self._began, pace = began, (now - began) / max(step, 1)
        self._first_step_end, self._warm_step_end = began + pace, began + pace * WARM_STEPS
        self._steps, self._last_step_end = step, now

    def end_step(self, step: int, now: float) -> None:
        """Needs the first ``WARM_STEPS`` steps of an epoch, and after them only the latest."""
        self._steps = step
        self._last_step_end = now
        if self._steps == 1:
            self._first_step_end = now
        elif self._steps == WARM_STEPS:
            self._warm_step_end = now

    def end_epoch(self, now: float, reported: bool, *, epochs: int = 1) -> None:
        """Several ``epochs`` end at once when a command reports only every so many."""
        assert self._began is not None
        lead, pace = self._first_step_end - self._began, self._own_pace()[0]
        tail = now - self._last_step_end
        if self._is_cold:
            self._cold = _EpochTiming(lead if pace is None else pace, pace, self._steps)
            self._cold_tails[reported] = tail
        else:
            self._warm = [*self._warm, _EpochTiming(lead, pace, self._steps)][-_WINDOW:]
            self._tails[reported] = [*self._tails[reported], tail][-_WINDOW:]
        self.done += epochs
        if reported:
            self._report_every, self._last_report = self.done - self._last_report, self.done
        self._is_cold, self._began, self._ended = False, None, now

    def seconds(self, now: float, steps: int | None = None) -> float | None:
        """``steps`` is this epoch's total, if the loader knows it."""
        if self.done >= self.epochs:
            return 0.0
        past = self._warm or ([self._cold] if self._cold else [])
        if past:
            steps = past[-1].steps
        pace = self._pace(past)
        if steps is None or (pace is None and (steps > 1 or not past)):
            return None
        pace = pace or 0.0
        lead = self._lead(past) if past else pace
        training = lead + pace * (steps - 1) if steps else 0.0

        left = self.epochs - self.done
        tails = [self._tail(reported=False), self._tail(reported=True)]
        reports = self._reports_left()
        total = left * (training + _mean(self._gaps)) + reports * tails[1]
        total += (left - reports) * tails[0] - (pace * self.steps_short if past or left > 1 else 0)
        if self._began is not None:
            if self._steps >= steps:
                spent = training + min(now - self._last_step_end, tails[self._reports_now()])
            elif self._steps:
                spent = lead + pace * (self._steps - 1) + min(now - self._last_step_end, pace)
            else:
                spent = min(now - self._began, lead)
            total -= spent
        return total if total > 1e-9 else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "warm": [tuple(epoch) for epoch in self._warm],
            "cold": self._cold and tuple(self._cold),
            "tails": dict(self._tails),
            "cold_tails": dict(self._cold_tails),
            "gaps": self._gaps,
            "reports": (self._last_report, self._report_every),
            "done": self.done,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._warm = [_EpochTiming(*epoch) for epoch in state["warm"]]
        self._cold = state["cold"] and _EpochTiming(*state["cold"])
        self._tails, self._cold_tails = dict(state["tails"]), dict(state["cold_tails"])
        self._gaps = list(state["gaps"])
        self._last_report, self._report_every = state["reports"]
        self.done = state["done"]

    def _own_pace(self) -> tuple[float | None, int]:
        """This epoch's seconds a step, and how many steps that rests on."""
        if self._is_cold and self._steps > WARM_STEPS:
            count, since = self._steps - WARM_STEPS, self._warm_step_end
        else:
            count, since = self._steps - 1, self._first_step_end
        return ((self._last_step_end - since) / count, count) if count > 0 else (None, 0)

    def _pace(self, past: Sequence[_EpochTiming]) -> float | None:
        samples = [(epoch.pace, epoch.steps - 1) for epoch in past if epoch.pace is not None]
        pace, count = self._own_pace() if self._began is not None else (None, 0)
        if pace is not None and not (self._is_cold and samples and self._steps <= WARM_STEPS):
            if not self._warm and count >= WARM_STEPS and not self._is_cold:
                return pace
            samples.append((pace, count))
        return fmean(*zip(*samples, strict=True)) if samples else None

    def _lead(self, past: Sequence[_EpochTiming]) -> float:
        if not self._warm and not self._is_cold and self._began is not None and self._steps:
            return self._first_step_end - self._began
        return fmean(epoch.lead for epoch in past)

    def _tail(self, *, reported: bool) -> float:
        return _mean(self._tails[reported]) or self._cold_tails.get(reported, 0.0)

    def _reports_now(self) -> bool:
        epoch = self.done + 1
        is_due = epoch == self.epochs or (epoch - self._last_report) % self._report_every == 0
        return self._last_report > 0 and is_due

    def _reports_left(self) -> int:
        """Every so many epochs, as lately, and at the last."""
        if not self._last_report:
            return 0
        due = range(self._last_report, self.epochs, self._report_every)
        return 1 + len(due) - len(range(self._last_report, self.done + 1, self._report_every))


def _mean(samples: Sequence[float]) -> float:
    return fmean(samples) if samples else 0.0
