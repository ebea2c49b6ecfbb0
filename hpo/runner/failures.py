"""Failed trials: what is said of them, and when they take a GPU out of use or stop the study."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import suppress

from ...storage.trial_folders import has_checkpoint
from ..display.live import Display
from ..gpus import GpuHealth
from ..study.config import RunnerConfig
from ..worker.messages import TrialError, expected_limit
from .slot import Slot


class Failures:
    def __init__(
        self,
        slots: list[Slot],
        limit: int,
        trials: int | None,
        display: Display,
        *,
        can_retry: bool,
    ) -> None:
        """``can_retry``: a failed trial is trained again by ``retry``, and not by a rerun."""
        self._slots, self._limit, self._display, self._can_retry = slots, limit, display, can_retry
        self._gpus = GpuHealth((slot.device for slot in slots), limit or RunnerConfig.max_failures)
        self._in_a_row: Counter[bool] = Counter()
        """By whether the script expects the error."""
        # If no trial succeeds at all, the run ends about where it would under python. A small
        # budget still allows twice as many expected errors as others.
        self._most_expected = min(max(trials or math.inf, 2 * limit), expected_limit(limit))
        self._seen: set[tuple[str, ...]] = set()

    def succeeded(self, slot: Slot) -> None:
        self._most_expected = expected_limit(self._limit)
        self._in_a_row.clear()
        self._gpus.succeeded(slot.device)

    def failed(self, slot: Slot, error: TrialError) -> str | None:
        """Returns why the study must stop, if it must."""
        if slot.is_retired:  # Its GPU is known to fail.
            return None
        self._show(slot, error)
        self._in_a_row[error.expected] += 1
        stop = None
        if 0 < self._limit <= self._in_a_row[False]:
            stop = f"{self._in_a_row[False]} trials failed in a row (--max-failures)."
        elif self._limit and self._in_a_row[True] >= self._most_expected:
            stop = f"{self._in_a_row[True]} trials in a row raised an error named in `catch`."
        failed = self._gpus.failed(
            slot.device, slot.last_number, expected=error.expected, would_stop=bool(stop)
        )
        if not failed:
            return stop and f"{stop} The last: {error.reason}"
        retry = f"`trialyard retry {' '.join(map(str, failed))}`"
        self._display.say(
            f"Warning: {len(failed)} trials in a row failed on {slot.device}, so it is taken out "
            "of use. The other GPUs go on, unless trials fail there too. `trialyard doctor` checks "
            f"the GPU, and {retry if self._can_retry else 'the same command'} trains those again."
        )
        for each in self._slots:
            if each.device == slot.device:
                each.retire()
        return None

    def _show(self, slot: Slot, error: TrialError) -> None:
        """Each traceback is shown once."""
        frames = (line for line in error.traceback.splitlines() if line.startswith('  File "'))
        place = (*frames, error.reason.partition(":")[0])
        if error.traceback and place not in self._seen:
            self._display.say(error.traceback)
        self._seen.add(place)
        with suppress(OSError):
            if self._can_retry and slot.last_log and has_checkpoint(slot.last_log.parent):
                hint = (
                    f"Trial {slot.last_number} keeps its checkpoint: "
                    f"`trialyard retry {slot.last_number} --resume` goes on from it."
                )
                self._display.say(hint)
                slot.add_to_log(hint)
