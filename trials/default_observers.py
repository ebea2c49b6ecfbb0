"""The observers that a run has unless it is told otherwise."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..observers import EpochCSV, Observer, Progress, ProgressView, TensorBoard
from ..storage.snapshots import LiveProgress
from .context import TrialContext

_DEFAULTS = {"progress": ProgressView, "tensorboard": TensorBoard, "csv": EpochCSV}


def with_defaults(
    observers: Sequence[Observer],
    wanted: Mapping[str, bool],
    context: TrialContext | None,
    gpu: Callable[[], Mapping[str, float]],
) -> list[Observer]:
    chosen = list(observers)
    for name, kind in _DEFAULTS.items():
        if context is not None and name in context.switched_off:
            chosen = [observer for observer in chosen if not isinstance(observer, kind)]
        elif wanted[name] and not any(isinstance(observer, kind) for observer in chosen):
            chosen.append(kind())
    if context is None or context.publish is None:
        return chosen
    views = [observer for observer in chosen if isinstance(observer, ProgressView)]
    publisher = _Publisher(
        context.publish, context.number, gpu, views[0].metrics if views else None
    )
    return [*(observer for observer in chosen if not isinstance(observer, ProgressView)), publisher]


class _Publisher(Observer):
    """Stands in for ProgressView where the supervisor draws."""

    every_n_secs = 0.25

    def __init__(
        self,
        publish: Callable[[LiveProgress], None],
        trial: int,
        gpu: Callable[[], Mapping[str, float]],
        metrics_per: str | None,
    ) -> None:
        self._publish = publish
        self._trial = trial
        self._gpu = gpu
        self._metrics_per = metrics_per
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
        activity = LiveProgress(
            trial=self._trial,
            epoch=progress.epoch,
            epochs=progress.epochs,
            step=progress.step,
            steps=progress.steps,
            elapsed_seconds=progress.elapsed_seconds,
            eta_seconds=progress.eta_seconds,
            samples_per_second=progress.samples_per_second,
            curve=progress.curve,
            epochs_no_improve=progress.epochs_no_improve,
            patience=progress.patience,
            metrics=self._shown,
            gpu=self._gpu(),
        )
        self._publish(activity)
