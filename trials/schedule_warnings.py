"""Warnings of a learning-rate schedule that is sized in one unit and stepped in another."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .pure_functions import is_pure

_logger = logging.getLogger("trialyard")

# Where schedulers keep the number of their steps that the schedule spans.
_LENGTHS = ("T_max", "total_iters", "total_steps", "num_training_steps")
_DROPS = ("step_size", "milestones")
_SPANS = (*_LENGTHS, *_DROPS, "T_0", "_milestones")


class _ScheduleSpan(NamedTuple):
    scheduler: str
    name: str
    steps: float

    def __str__(self) -> str:
        return f"{self.scheduler} has {self.name.lstrip('_')}={self.steps:g}"


def warn_if_sized_for_steps(scheduler: Any, epochs: int, updates: int, remedy: str) -> None:
    """For a scheduler that is stepped once an epoch. ``updates`` are the whole run's, or 0."""

    def is_too_long(steps: float, *, is_decay: bool) -> bool:
        # A short trial may well end before a decay at epoch 30 or 100.
        return steps >= 5 * epochs and steps > (100 if is_decay else 20)

    found = [
        f"{span}, which"
        for span in _spans(scheduler)
        if is_too_long(span.steps, is_decay=span.name.endswith(_DROPS))
        or epochs < span.steps == updates
    ]
    found += [
        f"LambdaLR's function needs about {steps} steps to get halfway, which"
        for steps, is_decay in _halfway_points(scheduler, updates or 100 * epochs)
        if is_too_long(steps if is_decay else 2 * steps, is_decay=is_decay)
        # A slow decay may be meant, unless it fits the number of updates.
        and (not is_decay or 0.4 * updates <= steps <= 0.8 * updates)
    ]
    if found:
        _logger.warning(
            "Warning: %s looks like a number of updates. It is stepped once an epoch, so only %d "
            "times, and its schedule hardly begins. %s",
            *(found[0], epochs, remedy),
        )


def warn_if_sized_for_batches(scheduler: Any, updates: int, accumulate: int, ranks: int) -> None:
    """For a scheduler that is stepped with each update, when an update takes several batches."""
    batches = accumulate * ranks
    causes = [f"accumulate={accumulate}"] * (accumulate > 1) + [f"{ranks} ranks"] * (ranks > 1)
    for span in _spans(scheduler):
        if span.name in _LENGTHS and 1.5 * updates <= span.steps <= batches * updates:
            _logger.warning(
                "Warning: %s, which looks like a number of batches. An update takes %d batches "
                "(%s), so the run has only %d updates and ends before its schedule does. "
                "Size the schedule in updates.",
                *(span, batches, " on ".join(causes), updates),
            )
            return


def warn_if_sized_for_epochs(scheduler: Any, epochs: int, updates: int) -> None:
    """For a scheduler that is stepped with each update only because the run has ``max_steps``."""
    if getattr(scheduler, "gamma", 0) >= 0.99:  # So slight a decay is meant for updates.
        return
    for span in _spans(scheduler):
        if span.name in ("T_max", *_DROPS) and span.steps <= min(epochs, updates / 20):
            _logger.warning(
                "Warning: %s, which looks like a number of epochs. With max_steps it is stepped "
                "after each update, so %d times. Size it in updates, or pass "
                "scheduler_step='epoch'; or, if that is meant, scheduler_step='step'.",
                *(span, updates),
            )
            return


def _parts(scheduler: Any) -> list[Any]:
    return [scheduler, *getattr(scheduler, "_schedulers", ())]


def _spans(scheduler: Any) -> Iterator[_ScheduleSpan]:
    for part in _parts(scheduler):
        # Hugging Face's schedules are a LambdaLR around a partial of one of their functions.
        keywords = getattr(next(iter(getattr(part, "lr_lambdas", ())), None), "keywords", {})
        for name in _SPANS:
            value = getattr(part, name, keywords.get(name))
            steps = min(value, default=0) if isinstance(value, Iterable) else value
            if isinstance(steps, int | float) and steps > 0:
                yield _ScheduleSpan(type(part).__name__, name, steps)


def _halfway_points(scheduler: Any, updates: int) -> list[tuple[int, bool]]:
    """For each function of a LambdaLR: when it has made half its change, and whether downwards."""
    steps = sorted({round(updates ** (share / 100)) - 1 for share in range(101)})
    rules = [r for p in _parts(scheduler) if type(p).__name__ == "LambdaLR" for r in p.lr_lambdas]
    points = []
    for rule in filter(is_pure, rules):  # Any other must not be called out of turn.
        with suppress(Exception):  # It may be a table with one entry for each epoch.
            # Past its end, a function such as `1 - epoch / 10` goes on without bound.
            first = float(rule(0))
            changes = {step: min(max(rule(step), 0), max(first, 1)) - first for step in steps}
            half = max(map(abs, changes.values())) / 2
            if half >= first / 4:  # A smaller change says nothing about the function's unit.
                points.append(next((s, c < 0) for s, c in changes.items() if abs(c) >= half))
    return points
