"""How the processes of one trial act as one. This class is for a trial of a single process."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

T = TypeVar("T")

StepPosition = tuple[int, int, int]
"""The call of ``observe`` or its kin, the epoch, and the step within that."""


class StepAction(Enum):
    SAVE = auto()
    LEAVE = auto()  # After saving, if the run can.


class Ranks:
    """Every rank makes the same calls in the same order. None of them waits for a device."""

    rank = 0
    size = 1

    def share(self, value: Callable[[], T]) -> T:
        """Rank 0 calls the function, and every rank gets the result."""
        return value()

    def gather(self, value: T) -> list[T]:
        """Rank 0 gets every rank's value, in order; the others get their own alone."""
        return [value]

    def all_gather(self, value: T) -> list[T]:
        values = self.gather(value)
        return self.share(lambda: values)

    def action_at(self, position: StepPosition, wanted: StepAction | None) -> StepAction | None:
        """What rank 0 wants, on all ranks at one and the same step, as soon as can be."""
        return wanted
