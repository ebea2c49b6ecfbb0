"""When a trainer is expected to validate. This serves the display, and never ends a training."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ValidationPlan:
    """All in the tracker's steps. A stretch is the steps from one validation to the next."""

    total: int | None
    """``None`` if the length of the training is unknown."""
    every: int | None
    """``None`` if it goes by the clock, or by passes of unknown length."""
    period: int | None = None
    """After so many steps, the count for ``every`` starts again."""
    offset: int = 0
    """The steps at the start of each period that are not counted."""
    delay: int = 0
    """There is no validation before this step."""

    @property
    def never_validates(self) -> bool:
        return bool(self.total and self.every and not self._count(self.total))

    def stretch_after(self, step: int) -> int | None:
        """The length of the stretch that begins after this step."""
        if not self.every:
            return None
        period = self.period or self.every
        periods, index = divmod(self._count(max(step, self.delay - 1)), self._per_period())
        end = periods * period + self.offset + (index + 1) * self.every
        return max(min(end, self.total or end) - step, 1)

    def stretches_after(self, step: int, last_stretch: int | None = None) -> int | None:
        """How many follow this step. The last one may end without a validation."""
        if self.total is None:
            return None
        if step >= self.total:
            return 0
        if not self.every:
            return math.ceil((self.total - step) / last_stretch) if last_stretch else None
        return max(self._count(self.total - 1) - self._count(max(step, self.delay - 1)), 0) + 1

    def _per_period(self) -> int:
        assert self.every
        return max(((self.period or self.every) - self.offset) // self.every, 1)

    def _count(self, step: int) -> int:
        assert self.every
        periods, rest = divmod(step, self.period or self.every)
        return periods * self._per_period() + max(rest - self.offset, 0) // self.every
