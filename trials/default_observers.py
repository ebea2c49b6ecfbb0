"""The observers that a run has unless it is told otherwise."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from ..observers import EpochCSV, Observer, Progress, ProgressView, TensorBoard
from ..observers.formatting import shown_steps
from ..storage.snapshots import LiveProgress
from .context import TrialContext

_DEFAULTS = {"progress": ProgressView, "tensorboard": TensorBoard, "csv": EpochCSV}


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

    def on_start(self, progress: Progress) -> None:
        self._send(progress)

    def on_epoch_start(self, progress: Progress) -> None:
        self._send(progress)

    def on_step(self, progress: Progress) -> None:
        if self._metrics_per == "batch":
            self._shown = dict(progress.metrics)
        self._send(progress)

    def on_epoch(self, progress: Progress) -> None:
        if self._metrics_per == "epoch":
            self._shown = dict(progress.metrics)
        self._send(progress)

    def _send(self, progress: Progress) -> None:
        live = live_progress(progress, metrics=self._shown, gpu=self._gpu())
        amend = self._context.amend_progress
        self._context.publish(amend(live) if amend else live)


def live_progress(progress: Progress, **changes: Any) -> LiveProgress:
    """What the supervisor's display needs of it."""
    shared = (field.name for field in fields(LiveProgress) if hasattr(progress, field.name))
    return LiveProgress(
        **{name: getattr(progress, name) for name in shared} | shown_steps(progress) | changes
    )
