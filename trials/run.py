"""``Run``: the iterators that drive the tracker from a user's own loop."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ..observers.batch_size import batch_size
from .batches import default_device, length_of
from .checkpoint.objects import learning_rates
from .context import Interrupted
from .ending import Verdict
from .error_kinds import is_pruning
from .metrics import to_scalar
from .state import EpochState
from .tracker import Tracker, goes_on

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

active_tracker: ContextVar[Tracker | None] = ContextVar("tracker", default=None)
"""That of the run whose block this thread is in."""


class Run:
    """One observed training run. ``observe`` makes it; use it in a ``with`` block."""

    def __init__(self, tracker: Tracker, objects: Mapping[str, Any]) -> None:
        assert tracker.paths is not None
        self.dir: Path = tracker.paths.records
        """This trial's folder."""
        self._tracker, self._objects = tracker, dict(objects)
        self._is_open = False

    @cached_property
    def device(self) -> torch.device:
        """This worker's device."""
        return default_device()

    @property
    def best(self) -> float:
        """The best value reported, unsmoothed. Until there is one, the worst possible."""
        stopping, epoch = self._tracker.state.stopping, self._tracker.epoch
        pending = math.nan if epoch is None or epoch.value is None else epoch.value
        if math.isfinite(pending) and stopping.beats(pending, stopping.best):
            return pending
        if stopping.best is not None:
            return stopping.best
        if stopping.diverged:
            return math.nan
        if self._is_open and self._tracker.ending is None:
            return math.inf if stopping.direction == "minimize" else -math.inf
        raise RuntimeError("There is no best value: call run.report(value) in at least one epoch.")

    @property
    def checkpoint(self) -> Path | None:
        """The file with the best epoch's state dicts, once there is one."""
        return self._tracker.checkpoints.best_weights if self._tracker.checkpoints else None

    def epochs(self) -> Iterator[int]:
        """The epochs left to train, from 1. Between two of them it saves, stops or prunes."""
        tracker = self._tracker
        if not self._is_open:
            raise RuntimeError("Use the run in a block: `with observe(...) as run:`.")
        if tracker.has_started:
            raise RuntimeError("run.epochs() is looped over once. Call observe() again for more.")
        verdict = tracker.start()  # Not in __enter__: the block may first move the model.
        while goes_on(verdict, tracker):
            yield tracker.begin_epoch(learning_rates(self._objects))
            self._current("epochs")
            verdict = tracker.end_epoch()

    def steps(self, batches: Iterable[T], *, total: int | None = None) -> Iterator[T]:
        """The batches, counted and timed. ``total`` tells their number where ``len`` can't."""
        tracker, epoch = self._tracker, self._current("steps")
        tracker.count_step()
        total = length_of(batches) if total is None else total
        epoch.steps = None if total is None else epoch.step + total
        if not epoch.step:
            epoch.rates = learning_rates(self._objects)
        if tracker.checkpoints:
            tracker.checkpoints.loaders.see(batches)
        idle_seconds = time.monotonic() - epoch.last_step_end
        for batch in batches:
            if tracker.epoch is not epoch:  # This iterator has outlived its epoch.
                epoch = self._current("steps")
            if idle_seconds:
                epoch.idle_seconds, idle_seconds = epoch.idle_seconds + idle_seconds, 0.0
            tracker.begin_step(batch_size(batch))
            logged = tracker.step_metrics
            try:
                yield batch
            finally:
                # After a `break` this runs in a finalizer, where no hook may raise: so the step
                # is only closed here, and is counted by whatever comes next.
                if tracker.step_metrics is logged:
                    tracker.step_metrics = None
            if tracker.end_step() is Verdict.LEAVE:
                raise Interrupted

    def log(self, **metrics: Any) -> None:
        """Within ``steps``, averaged over the epoch by sample; elsewhere, the epoch's value."""
        self._tracker.log(metrics)

    def report(self, value: Any) -> None:
        """Record the epoch's validation value. ``epochs`` acts on it when the epoch ends."""
        epoch = self._current("report")
        if epoch.value is not None:
            raise RuntimeError(
                f"run.report() was called twice in epoch {epoch.number}. "
                "Use run.log() for values other than the one that is tuned."
            )
        self._tracker.count_step()
        epoch.value = float(to_scalar("The reported value", value))

    def __enter__(self) -> Self:
        if self._is_open or self._tracker.has_started:
            raise RuntimeError("A run is entered once. Call observe() again for another.")
        self._is_open, self._outer = True, active_tracker.get()
        active_tracker.set(self._tracker)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        tracker = self._tracker
        try:
            if tracker.epoch is not None and (error is None or is_pruning(error)):
                tracker.state.exited_early = True
                # Resumed from this epoch, a trial that pruned itself would count as finished.
                verdict = tracker.end_epoch(resumable=error is None)
                if error is None or verdict is Verdict.LEAVE:
                    goes_on(verdict, tracker)
        except BaseException as later:
            error = later
            raise
        finally:
            self._is_open = False
            active_tracker.set(self._outer)
            tracker.close(error)

    def _current(self, method: str) -> EpochState:
        if self._tracker.epoch is None:
            raise RuntimeError(f"Call run.{method}() inside `for epoch in run.epochs():`.")
        return self._tracker.epoch
