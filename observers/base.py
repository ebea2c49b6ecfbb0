"""The observer interface, the snapshot that its hooks receive, and the size of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a run stands. Unknown is ``None``; epochs and steps count from 1."""

    trial: int | None = None
    """The trial's number."""
    worker: int | None = None
    """The worker's id."""
    epoch: int | None = None
    """The current epoch."""
    epochs: int | None = None
    """The number of epochs planned."""
    step: int | None = None
    """The step within the epoch, or within the evaluation that ``phase`` names."""
    steps: int | None = None
    """The number of steps in that epoch or evaluation."""
    global_step: int = 0
    """Training steps finished, over all epochs and attempts."""
    samples: int = 0
    """Training samples seen, over all epochs and attempts."""
    batch_size: int | None = None
    """The number of samples in this batch."""
    elapsed_seconds: float = 0.0
    """The time spent, over all attempts."""
    eta_seconds: float | None = None
    """The time left until the last epoch ends."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """In ``on_step`` what the step logged; in ``on_epoch`` and ``on_end`` the epoch's values."""
    best: float | None = None
    """The best value reported so far."""
    epochs_no_improve: int | None = None
    """The number of reports in a row that have not improved."""
    phase: str = "train"
    """``train``, or an evaluation's tag."""
    dir: Path | None = None
    """The trial's folder."""
    outcome: str | None = None
    """In ``on_end``, how the run ended; ``None`` if the attempt was interrupted."""
    params: Mapping[str, Any] | None = None
    """The trial's parameters so far, in ``on_start`` and ``on_end`` of its first run only."""
    distributions: Mapping[str, Any] | None = None
    """Their Optuna distributions, whenever ``params`` is given."""
    monitor: str | None = None
    """The name under which ``metrics`` holds the reported value."""
    averaged: frozenset[str] = frozenset()
    """The names in ``metrics`` that are means over the epoch's steps."""
    curve: tuple[float, ...] = ()
    """The latest reported values, at most 32, oldest first."""
    patience: int | None = None
    """The number of reports without improvement at which the run stops."""
    samples_per_second: float | None = None
    """The speed of this epoch's training."""
    readings: Mapping[str, float] = field(default_factory=dict)
    """In ``on_epoch``, what the loop measured itself, named as in TensorBoard."""
    update: int | None = None
    """In a run with ``max_steps``, the update of the weights that it is at."""
    max_steps: int | None = None
    """In such a run, the number of updates planned."""


class Observer:
    """A callback for a run's steps and epochs. Override the hooks that you need.

    ::

        class Announcer(trialyard.Observer):
            every_n_steps = 50

            def on_step(self, progress):
                print(progress.epoch, progress.step, progress.metrics["loss"])

    Pass it in ``observers=``. ``ProgressView``, ``TensorBoard`` and ``EpochCSV`` are there by
    default, and your own instance of one takes its place. An observer that raises is switched off
    with a warning, and the trial goes on.

    ``on_step_start`` and ``on_step`` run at every training step, unless ``every_n_steps`` or
    ``every_n_secs`` is set. Reading a step's metric waits for the GPU. An observer with
    ``state_dict`` and ``load_state_dict`` is saved with the trial, and restored before
    ``on_start``; after a resume within an epoch, once more at that step. Under the runner, any
    other is saved like a loop's variable: its ``on_start`` runs before anything is restored.
    """

    every_n_steps: int | None = None
    every_n_secs: float | None = None

    def on_start(self, progress: Progress) -> None:
        """An attempt begins. After a resume, ``progress.epoch`` is the last epoch kept."""

    def on_epoch_start(self, progress: Progress) -> None:
        """An epoch begins."""

    def on_step_start(self, progress: Progress) -> None:
        """A batch is loaded, and its step begins."""

    def on_step(self, progress: Progress) -> None:
        """A step has ended."""

    def on_epoch(self, progress: Progress) -> None:
        """An epoch has ended, validation included."""

    def on_end(self, progress: Progress) -> None:
        """The attempt has ended. ``progress.outcome`` is ``None`` if it was interrupted."""


class FileObserver(Observer):
    """One that keeps a file open for the length of an attempt."""

    _file: IO[Any] | None = None

    def on_end(self, progress: Progress) -> None:
        self._use(None)

    def _use(self, file: IO[Any] | None) -> None:
        if self._file is not None:
            self._file.close()
        self._file = file

    def _write(self, data: str | bytes) -> None:
        if self._file is not None:
            self._file.write(data)
            self._file.flush()


_SEQUENCES = (list, tuple)


def batch_size(batch: Any) -> int | None:
    """The first dimension of the outermost tensor, or the length of a list of texts or numbers."""
    # The commonest batch first, since this runs at every step.
    if type(batch) in _SEQUENCES and batch and (shape := getattr(batch[0], "shape", None)):
        return int(shape[0])
    level, length = [batch], None
    while level:
        deeper: list[Any] = []
        for item in level:
            if shape := getattr(item, "shape", None):
                return int(shape[0])
            if isinstance(item, Mapping):
                deeper.extend(item.values())
            elif isinstance(item, list | tuple):
                if item and all(isinstance(each, str | bytes | int | float) for each in item):
                    length = length or len(item)
                elif item and item is not batch and all(isinstance(e, Mapping) for e in item):
                    return len(item)  # As in detection, where each image has a dict of targets.
                else:
                    deeper.extend(item)
        level = deeper
    return length
