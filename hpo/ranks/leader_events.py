"""What rank 0's trial passes on to the other ranks."""

from __future__ import annotations

import itertools
from typing import Any

from ..worker.observed_trial import TrialEvents
from .leader import Leader


class LeaderEvents(TrialEvents):
    def __init__(self, leader: Leader | None) -> None:
        self._leader, self._questions = leader, itertools.count()

    def on_suggest(self, name: str, value: Any) -> None:
        if self._leader:
            self._leader.send(("param", name), value)

    def on_should_prune(self, answer: bool) -> None:
        if self._leader:
            self._leader.send(("prune", next(self._questions)), answer)
