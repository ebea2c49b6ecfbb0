"""Counting failed trials, and showing each traceback once."""

from __future__ import annotations

from ..worker.messages import TrialError, expected_limit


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
