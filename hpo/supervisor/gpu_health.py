"""Telling a GPU on which every trial fails from a script or a search space that fails anywhere."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from .failure_limit import expected_limit

_FEWEST_FAILURES = 3
_BY_CHANCE = 0.001


@dataclass
class _Tally:
    successes: int = 0
    failures: int = 0
    in_a_row: list[int] = field(default_factory=list)
    """The trials that have failed since its last success."""


class GpuHealth:
    """Errors that the script expects, by naming them in ``catch``, are tallied apart."""

    def __init__(self, devices: Iterable[str], limit: int) -> None:
        self._tallies = {device: {False: _Tally(), True: _Tally()} for device in devices}
        self._limit = limit

    def succeeded(self, device: str) -> None:
        for tally in self._tallies.get(device, {}).values():
            tally.successes, tally.in_a_row = tally.successes + 1, []

    def failed(
        self, device: str, trial: int, *, expected: bool = False, would_stop: bool = False
    ) -> list[int]:
        """If that device is now to be taken out of use, returns the trials that it has failed.

        ``would_stop`` says that the study otherwise ends here, for ``--max-failures``.
        """
        own = self._tallies[device][expected]
        own.failures += 1
        own.in_a_row.append(trial)
        others = [each[expected] for name, each in self._tallies.items() if name != device]
        count = len(own.in_a_row)
        if count < _FEWEST_FAILURES or all(other.in_a_row for other in others):
            return []
        failures, successes = sum(t.failures for t in others), sum(t.successes for t in others)
        if expected:
            # Such an error may be very common, which a few trials elsewhere cannot rule out. So
            # each failure in a row makes the next one less of a surprise.
            rates = ((failures + n + 1) / (failures + successes + n + 2) for n in range(count))
            chance, limit = math.prod(rates), expected_limit(self._limit)
        else:
            chance, limit = ((failures + 1) / (failures + successes + 2)) ** count, self._limit
        is_unlike_others = not own.successes and chance < _BY_CHANCE
        if would_stop or is_unlike_others or count >= limit:
            del self._tallies[device]
            return own.in_a_row
        return []
