"""Showing each of the workers' notices once, and some only when they come to matter."""

from __future__ import annotations

from ..display.live import Display
from ..worker.messages import Condition, Notice


class Notices:
    def __init__(self, display: Display) -> None:
        self._display = display
        self._met: set[Condition | None] = {None}
        self._is_said: dict[Notice, bool] = {}

    def add(self, notice: Notice) -> None:
        self._is_said.setdefault(notice, False)
        self._say_those_due()

    def meet(self, condition: Condition) -> None:
        if condition not in self._met:
            self._met.add(condition)
            self._say_those_due()

    def _say_those_due(self) -> None:
        for notice, is_said in self._is_said.items():
            if not is_said and notice.only_if in self._met:
                self._is_said[notice] = True
                self._display.say(notice.text)
