"""Calling observers: each at its own interval, and none at the trial's expense."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..observers.base import Observer, Progress
from .portable import to_plain

_HOOKS = ("on_start", "on_epoch_start", "on_step_start", "on_step", "on_epoch", "on_end")
_logger = logging.getLogger("trialyard")


@dataclass(eq=False)
class Seat:
    observer: Any
    name: str
    hooks: frozenset[str]
    due_at: float = 0.0


class Audience:
    def __init__(self, observers: Iterable[Observer]) -> None:
        self._seats: list[Seat] = []
        namesakes: Counter[str] = Counter()
        for observer in observers:
            kind = type(observer).__qualname__
            namesakes[kind] += 1
            self._seats.append(Seat(observer, f"{kind}#{namesakes[kind]}", _hooks(observer)))
        self.next_step: float = 0
        self.next_time = 0.0
        """Before both this time and that step, nobody is due."""

    def start(self, progress: Progress) -> None:
        self.tell("on_start", progress)
        now = time.monotonic()
        for seat in self._seats:
            seat.due_at = now + (getattr(seat.observer, "every_n_secs", None) or 0.0)

    def hears(self, hook: str, seats: Sequence[Seat] | None = None) -> bool:
        return any(hook in seat.hooks for seat in (self._seats if seats is None else seats))

    def tell(self, hook: str, progress: Progress, seats: Sequence[Seat] | None = None) -> None:
        for seat in self._seats if seats is None else seats:
            if hook in seat.hooks:
                try:
                    getattr(seat.observer, hook)(progress)
                except Exception:
                    self._switch_off(seat, hook)

    def due(self, step: int, now: float) -> Sequence[Seat]:
        """Who hears this step, both its start and its end."""
        due = []
        self.next_step = self.next_time = math.inf
        for seat in self._seats:
            if "on_step" not in seat.hooks and "on_step_start" not in seat.hooks:
                continue
            seconds = getattr(seat.observer, "every_n_secs", None)
            steps = getattr(seat.observer, "every_n_steps", None) or (None if seconds else 1)
            if (steps and step % steps == 0) or (seconds and now >= seat.due_at):
                due.append(seat)
                seat.due_at = now + (seconds or 0.0)
            if steps:
                self.next_step = min(self.next_step, step - step % steps + steps)
            if seconds:
                self.next_time = min(self.next_time, seat.due_at)
        return due

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for seat in self._stateful():
            try:
                state = seat.observer.state_dict()
                to_plain(state)  # An observer's odd state must not fail the whole checkpoint.
                states[seat.name] = state
            except Exception:
                self._switch_off(seat, "state_dict")
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for seat in self._stateful():
            try:
                if seat.name in states:
                    seat.observer.load_state_dict(states[seat.name])
            except Exception:
                self._switch_off(seat, "load_state_dict")

    def _stateful(self) -> list[Seat]:
        methods = ("state_dict", "load_state_dict")
        return [seat for seat in self._seats if all(hasattr(seat.observer, m) for m in methods)]

    def _switch_off(self, seat: Seat, hook: str) -> None:
        kind = type(seat.observer).__name__
        _logger.warning(
            "%s.%s failed, so it is switched off. Training goes on.", kind, hook, exc_info=True
        )
        seat.hooks = frozenset()
        self._seats = [other for other in self._seats if other is not seat]


def _hooks(observer: Any) -> frozenset[str]:
    if isinstance(observer, type):
        name = observer.__name__
        raise TypeError(f"observers= takes instances: write {name}() in place of {name}.")
    methods = {hook: getattr(observer, hook) for hook in _HOOKS if hasattr(observer, hook)}
    if not methods:
        raise TypeError(f"{observer!r} has no hook, such as on_epoch. Subclass trialyard.Observer.")
    for name in ("every_n_steps", "every_n_secs"):
        interval = getattr(observer, name, None)
        if interval is not None and not interval > 0:
            raise ValueError(f"{type(observer).__name__}.{name} must be above 0, not {interval}.")
    return frozenset(
        hook
        for hook, method in methods.items()
        if getattr(method, "__func__", None) is not getattr(Observer, hook)
    )
