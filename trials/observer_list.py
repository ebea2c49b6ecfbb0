"""A run's observers: the default ones, and calling each at its own interval and its own risk."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..observers import EpochCSV, Observer, Progress, ProgressView, TensorBoard
from ..observers.formatting import shown_steps
from ..storage.snapshots import LiveProgress
from .batches import devices_in, on_devices
from .context import TrialContext
from .introspection import is_a, is_stateful, is_users_class
from .snapshot import Snapshot
from .weights_only import to_plain

_DEFAULTS = {"progress": ProgressView, "tensorboard": TensorBoard, "csv": EpochCSV}
_HOOKS = ("on_start", "on_epoch_start", "on_step_start", "on_step", "on_epoch", "on_end")
_LIVE_FIELDS = {field.name for field in fields(LiveProgress)}
_logger = logging.getLogger("trialyard")


@dataclass(eq=False)
class ObserverEntry:
    observer: Any
    name: str
    hooks: frozenset[str]
    due_at: float = 0.0


class ObserverList:
    def __init__(self, observers: Iterable[Observer]) -> None:
        self._entries: list[ObserverEntry] = []
        namesakes: Counter[str] = Counter()
        for observer in observers:
            kind = type(observer).__qualname__  # In checkpoints too, so ours keep their names.
            namesakes[kind] += 1
            self._entries.append(
                ObserverEntry(observer, f"{kind}#{namesakes[kind]}", _hooks(observer))
            )
        self.has_users_own = any(is_users_class(type(each.observer)) for each in self._entries)
        self._started: list[ObserverEntry] = []
        self._started_at: int | None = None
        self.next_step: float = 0
        self.next_time = 0.0
        """Before both this time and that step, nobody is due."""

    def start(self, progress: Progress) -> None:
        """One that has heard of a checkpoint which then did not fit is started again."""
        started = self._started if self._started_at == progress.epoch else []
        self.emit("on_start", progress, [e for e in self._entries if e not in started])
        now = time.monotonic()
        for entry in self._entries:
            entry.due_at = now + (getattr(entry.observer, "every_n_secs", None) or 0.0)

    def has_hook(self, hook: str, entries: Sequence[ObserverEntry] | None = None) -> bool:
        return any(hook in entry.hooks for entry in (self._entries if entries is None else entries))

    def emit(
        self, hook: str, progress: Progress, entries: Sequence[ObserverEntry] | None = None
    ) -> None:
        for entry in self._entries if entries is None else entries:
            if hook in entry.hooks:
                try:
                    getattr(entry.observer, hook)(progress)
                except Exception:
                    self._switch_off(entry, hook)

    def due(self, step: int, now: float) -> Sequence[ObserverEntry]:
        """The observers to call for this step, at both its start and its end."""
        due = []
        self.next_step = self.next_time = math.inf
        for entry in self._entries:
            if "on_step" not in entry.hooks and "on_step_start" not in entry.hooks:
                continue
            seconds = getattr(entry.observer, "every_n_secs", None)
            steps = getattr(entry.observer, "every_n_steps", None) or (None if seconds else 1)
            if (steps and step % steps == 0) or (seconds and now >= entry.due_at):
                due.append(entry)
                entry.due_at = now + (seconds or 0.0)
            if steps:
                self.next_step = min(self.next_step, step - step % steps + steps)
            if seconds:
                self.next_time = min(self.next_time, entry.due_at)
        return due

    def start_unsaved(self, progress: Callable[[], Progress], in_runner: bool) -> dict[str, Any]:
        """Start the user's own that have no ``state_dict``, as the last part of the set-up.

        Returns them by name, to be saved like the loop's variables. Outside the runner, one that
        only records is left out: it is the caller's, and shows what this call does.
        """
        self._started = [
            entry
            for entry in self._entries
            if _is_users_own(entry.observer) and (in_runner or _can_steer(entry.observer))
        ]
        if self._started:
            self.emit("on_start", first := progress(), self._started)
            self._started_at = first.epoch
        return {entry.name: entry.observer for entry in self._started}

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for entry in self._stateful():
            try:
                state = entry.observer.state_dict()
                to_plain(state)  # An observer's odd state must not fail the whole checkpoint.
                states[entry.name] = state
                if devices := devices_in(state):
                    states[f"{entry.name} devices"] = devices
            except Exception:
                self._switch_off(entry, "state_dict")
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for entry in self._stateful():
            try:
                if entry.name in states:
                    devices = states.get(f"{entry.name} devices")
                    entry.observer.load_state_dict(on_devices(states[entry.name], devices))
            except Exception:
                self._switch_off(entry, "load_state_dict")

    def _stateful(self) -> list[ObserverEntry]:
        return [entry for entry in self._entries if is_stateful(entry.observer)]

    def _switch_off(self, entry: ObserverEntry, hook: str) -> None:
        kind = type(entry.observer).__name__
        _logger.warning(
            "%s.%s failed, so it is switched off. Training goes on.", kind, hook, exc_info=True
        )
        entry.hooks = frozenset()
        self._entries = [other for other in self._entries if other is not entry]


def _is_users_own(observer: object) -> bool:
    ours = {kind for kind in type(observer).__mro__ if kind.__module__.startswith("trialyard.")}
    return ours <= {Observer} and not is_stateful(observer)


def _can_steer(observer: object) -> bool:
    reached = Snapshot({"": observer}, follow_globals=False, limit=200).watched.values()
    kinds = (("torch.nn", "Module"), ("torch.optim", "Optimizer"), ("torch.utils.data", "Dataset"))
    return any(is_a(each.value, *kind) for each in reached for kind in kinds)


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


def with_defaults(
    observers: Sequence[Observer],
    options: Mapping[str, object],
    context: TrialContext,
    gpu: Callable[[], Mapping[str, float]],
) -> list[Observer]:
    chosen = list(observers)
    for name, kind in _DEFAULTS.items():
        if context.info and name in context.info.switched_off:
            chosen = [observer for observer in chosen if not isinstance(observer, kind)]
        elif options.get(name, True) and not any(isinstance(observer, kind) for observer in chosen):
            chosen.append(kind())
    if not context.draws_progress:
        return chosen
    views = [observer for observer in chosen if isinstance(observer, ProgressView)]
    publisher = _Publisher(context, gpu, views[0].metrics if views else None)
    return [*(observer for observer in chosen if not isinstance(observer, ProgressView)), publisher]


class _Publisher(Observer):
    """Stands in for ProgressView where the supervisor draws."""

    every_n_secs = 0.25

    def __init__(
        self, context: TrialContext, gpu: Callable[[], Mapping[str, float]], metrics_per: str | None
    ) -> None:
        self._context, self._gpu, self._metrics_per = context, gpu, metrics_per
        self._shown: Mapping[str, float] = {}

    def on_step(self, progress: Progress) -> None:
        if self._metrics_per == "batch":
            self._shown = dict(progress.metrics)
        self._send(progress)

    def on_epoch(self, progress: Progress) -> None:
        if self._metrics_per == "epoch":
            self._shown = dict(progress.metrics)
        self._send(progress)

    def _send(self, progress: Progress) -> None:
        self._context.publish(live_progress(progress, metrics=self._shown, gpu=self._gpu()))

    on_start = on_epoch_start = _send


def live_progress(progress: Progress, **changes: Any) -> LiveProgress:
    """What the supervisor's display needs of it."""
    shared = {name: value for name, value in vars(progress).items() if name in _LIVE_FIELDS}
    return LiveProgress(**shared | shown_steps(progress) | changes)
