"""Counting failed trials, and showing each traceback once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..worker.messages import TrialError

# Errors that the script catches do not count, but a study of nothing else would never end.
MAX_EXPECTED_IN_A_ROW = 1000


def expected_limit(limit: int) -> int:
    """How many expected errors in a row count as much as ``limit`` other failures."""
    return max(limit, MAX_EXPECTED_IN_A_ROW)


class FailureLimit:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._in_a_row = self._expected_in_a_row = 0
        self._seen: set[tuple[str, ...]] = set()

    @property
    def stop_message(self) -> str | None:
        """Why the study must stop, if it must."""
        if self._limit and self._in_a_row >= self._limit:
            return f"{self._in_a_row} trials failed in a row (--max-failures)."
        if self._limit and self._expected_in_a_row >= expected_limit(self._limit):
            return f"{self._expected_in_a_row} trials in a row raised an error named in `catch`."
        return None

    def succeeded(self) -> None:
        self._in_a_row = self._expected_in_a_row = 0

    def failed(self, error: TrialError) -> bool:
        """Returns whether its traceback is a new one."""
        if error.expected:
            self._expected_in_a_row += 1
        else:
            self._in_a_row += 1
        frames = (line for line in error.traceback.splitlines() if line.startswith('  File "'))
        place = (*frames, error.reason.partition(":")[0])
        new = bool(error.traceback) and place not in self._seen
        self._seen.add(place)
        return new


# Telling a GPU on which every trial fails from a script or a search space that fails anywhere.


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
