"""Telling a GPU on which every trial fails from a script or a search space that fails anywhere."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

_FEWEST_FAILURES = 3
_BY_CHANCE = 0.001


@dataclass
class _Tally:
    successes: int = 0
    failures: int = 0
    in_a_row: list[int] = field(default_factory=list)
    """The trials that have failed since its last success."""


class GpuHealth:
    def __init__(self, devices: Iterable[str], limit: int) -> None:
        self._tallies = {device: _Tally() for device in devices}
        self._limit = limit

    def succeeded(self, device: str) -> None:
        if tally := self._tallies.get(device):
            tally.successes, tally.in_a_row = tally.successes + 1, []

    def failed(self, device: str, trial: int, *, would_stop: bool = False) -> list[int]:
        """If that device is now to be taken out of use, returns the trials that it has failed.

        ``would_stop`` says that the study otherwise ends here, for ``--max-failures``.
        """
        own = self._tallies[device]
        own.failures += 1
        own.in_a_row.append(trial)
        others = [tally for tally in self._tallies.values() if tally is not own]
        if len(own.in_a_row) < _FEWEST_FAILURES or all(other.in_a_row for other in others):
            return []
        failures, successes = sum(t.failures for t in others), sum(t.successes for t in others)
        rate, count = (failures + 1) / (failures + successes + 2), len(own.in_a_row)
        is_unlike_others = not own.successes and rate**count < _BY_CHANCE
        if would_stop or is_unlike_others or count >= self._limit:
            return self._tallies.pop(device).in_a_row
        return []
