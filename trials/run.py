"""``Run``: the observed loop, and every way in which it ends."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ..observers import Observer, Progress
from ..observers.batch_size import batch_size
from ..observers.formatting import escape_controls
from ..observers.gpu import GpuMonitor
from ..observers.speed import WARM_STEPS
from ..storage import attrs
from ..storage.attrs import Outcome
from ..storage.files import trial_folders
from .batches import default_device, length_of
from .checkpoint.manager import CheckpointManager
from .checkpoint.objects import UserObjects, learning_rates
from .checkpoint.rng import set_global_state
from .default_observers import with_defaults
from .error_kinds import is_pruning, outcome_after
from .metrics import StepMetrics, to_scalar
from .observer_list import ObserverEntry, ObserverList
from .paths import RunPaths
from .reporter import TrialReporter
from .state import EpochState, RunState

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

_logger = logging.getLogger("trialyard")
_active: ContextVar[Run | None] = ContextVar("run", default=None)


class Run:
    """One observed training run. ``observe`` makes it; use it in a ``with`` block."""

    def __init__(
        self,
        *,
        reporter: TrialReporter,
        place: RunPaths,
        run_state: RunState,
        checkpoint: Mapping[str, Any] | None,
        checkpoint_every: int,
        observers: Sequence[Observer],
        wanted: Mapping[str, bool],
    ) -> None:
        self.dir: Path = place.records
        """This trial's folder."""
        self._reporter = reporter
        self._paths = place
        self._context = place.context
        self._run_state = run_state
        self._objects = dict(checkpoint or {})
        self._checkpoint_every = checkpoint_every
        self._has_row = reporter.has_row and (place.context is None or place.context.calls == 1)
        self._gpu = GpuMonitor(self.device if "torch" in sys.modules else "cpu")
        everyone = with_defaults(observers, wanted, place.context, self._gpu.latest)
        self._observers = ObserverList(everyone)
        self._keeper = None
        if checkpoint is not None:
            objects = UserObjects(checkpoint)
            self._keeper = CheckpointManager(
                objects=objects,
                place=place,
                reporter=reporter,
                run_state=run_state,
                observers=self._observers,
            )
        self._is_open = self._has_begun = False
        self._outcome: Outcome | None = None
        self._epoch: EpochState | None = None
        self._step_metrics: dict[str, Any] | None = None  # None outside of a step.
        self._announced_metrics = StepMetrics({})
        self._step_seats: Sequence[ObserverEntry] | None = None  # None once the step is counted.

    @cached_property
    def device(self) -> torch.device:
        """This worker's device."""
        return default_device()

    @property
    def best(self) -> float:
        """The best value reported, unsmoothed. Until there is one, the worst possible."""
        stopping = self._run_state.stopping
        pending = self._epoch.value if self._epoch else None
        if (
            pending is not None
            and math.isfinite(pending)
            and stopping.beats(pending, stopping.best)
        ):
            return pending
        if stopping.best is not None:
            return stopping.best
        if stopping.diverged:
            return math.nan
        if self._is_open and self._outcome is None:
            return math.inf if stopping.direction == "minimize" else -math.inf
        raise RuntimeError("There is no best value: call run.report(value) in at least one epoch.")

    @property
    def checkpoint(self) -> Path | None:
        """The file with the best epoch's state dicts, once there is one."""
        return self._keeper.best_weights if self._keeper else None

    def epochs(self) -> Iterator[int]:
        """The epochs left to train, from 1. Between two of them it saves, stops or prunes."""
        self._begin()
        while self._run_state.outcome is None:
            if self._run_state.has_just_reported and self._reporter.should_prune():
                self._prune(Outcome.PRUNED, f"Pruned at epoch {self._run_state.done}.")
            if self._context is not None:
                self._context.check()
            yield self._begin_epoch()
            self._end_epoch()
        self._conclude()

    def steps(self, batches: Iterable[T], *, total: int | None = None) -> Iterator[T]:
        """The batches, counted and timed. ``total`` tells their number where ``len`` can't."""
        epoch = self._current("steps")
        self._end_step()
        total = length_of(batches) if total is None else total
        epoch.steps = None if total is None else epoch.step + total
        if not epoch.step:
            epoch.rates = learning_rates(self._objects)
        if self._keeper is not None:
            self._keeper.loaders.see(batches)
        observers, run_state, context = self._observers, self._run_state, self._context
        idle_seconds = time.monotonic() - epoch.last_step_end
        for batch in batches:
            if context is not None:
                context.check()
            if self._step_seats is not None or self._epoch is not epoch:
                # Another `steps` iterator has had a turn, or this one has outlived its epoch.
                self._end_step()
                epoch = self._current("steps")
            if idle_seconds:
                epoch.idle_seconds, idle_seconds = epoch.idle_seconds + idle_seconds, 0.0
            epoch.step += 1
            epoch.batch_size = batch_size(batch)
            logged: dict[str, Any] = {}
            self._step_metrics, self._step_seats = logged, ()
            number = run_state.global_step + epoch.step
            if number >= observers.next_step or epoch.last_step_end >= observers.next_time:
                self._announce_step(number, epoch.last_step_end, logged)
            try:
                yield batch
            finally:
                # After a `break` this runs in a finalizer, where no hook may raise: so the step
                # is only closed here, and is counted by whatever comes next.
                if self._step_metrics is logged:
                    self._step_metrics = None
            self._end_step()

    def log(self, **metrics: Any) -> None:
        """Within ``steps``, averaged over the epoch by sample; elsewhere, the epoch's value."""
        epoch, step = self._epoch, self._step_metrics
        for name, value in metrics.items():
            value = to_scalar(name, value)
            if epoch is None:
                _logger.warning("%s was logged outside of any epoch, so no file records it.", name)
            elif step is None:
                epoch.logged[name] = value
            else:
                step[name] = value
                epoch.means.add(name, value, 1 if epoch.batch_size is None else epoch.batch_size)

    def report(self, value: Any) -> None:
        """Record the epoch's validation value. ``epochs`` acts on it when the epoch ends."""
        epoch = self._current("report")
        if epoch.value is not None:
            raise RuntimeError(
                f"run.report() was called twice in epoch {epoch.number}. "
                "Use run.log() for values other than the one that is tuned."
            )
        self._end_step()
        epoch.value = float(to_scalar("The reported value", value))

    def __enter__(self) -> Self:
        if self._is_open or self._has_begun:
            raise RuntimeError("A run is entered once. Call observe() again for another.")
        self._is_open = True
        self._outer = _active.get()
        _active.set(self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._epoch is not None and (error is None or is_pruning(error)):
                self._run_state.was_left = True
                # Resumed from this epoch, a trial that pruned itself would count as finished.
                self._end_epoch(resumable=error is None)
                if error is None:
                    self._conclude()
        except BaseException as later:
            error = later
            raise
        finally:
            self._close(error)

    def _begin(self) -> None:
        if not self._is_open:
            raise RuntimeError("Use the run in a block: `with observe(...) as run:`.")
        if self._has_begun:
            raise RuntimeError("run.epochs() is looped over once. Call observe() again for more.")
        self._has_begun = True
        self._paths.check_held()
        # Not in __enter__: the block may first move the model to its device.
        random_state = self._keeper.restore() if self._keeper else None
        if self._context is not None:
            self._context.seconds_before += self._run_state.seconds_before
        elif random_state and self._run_state.outcome is not None:
            _logger.warning("The run in %s has ended already; it is not trained again.", self.dir)
        self._gpu.start()
        self._paths.check_held()
        self._observers.start(self._progress(metrics=dict(self._run_state.metrics)))
        self._tell_study(self._run_state.curve)
        if random_state:
            set_global_state(random_state)

    def _begin_epoch(self) -> int:
        now = time.monotonic()
        rates = learning_rates(self._objects)
        self._epoch = EpochState(
            number=self._run_state.done + 1, began=now, last_step_end=now, rates=rates
        )
        self._run_state.eta.begin_epoch(now)
        self._observers.tell("on_epoch_start", self._progress())
        return self._epoch.number

    def _announce_step(self, number: int, now: float, logged: Mapping[str, Any]) -> None:
        entries = self._step_seats = self._observers.due(number, now)
        self._announced_metrics = StepMetrics(logged)
        if self._observers.has_hook("on_step_start", entries):
            self._observers.tell("on_step_start", self._progress(), entries)

    def _end_step(self) -> None:
        epoch, entries = self._epoch, self._step_seats
        if epoch is None or entries is None:
            return
        self._step_seats = self._step_metrics = None
        epoch.steps_done = epoch.step
        epoch.last_step_end = time.monotonic()
        epoch.samples += epoch.batch_size or 0
        if epoch.step <= WARM_STEPS:
            self._run_state.eta.end_step(epoch.step, epoch.last_step_end)
        if entries and self._observers.has_hook("on_step", entries):
            self._observers.tell(
                "on_step", self._progress(metrics=self._announced_metrics), entries
            )

    def _end_epoch(self, *, resumable: bool = True) -> None:
        self._end_step()
        self._paths.check_held()
        epoch, run_state = self._current("epochs"), self._run_state
        # A `break` at the top of the loop leaves an epoch in which nothing happened.
        happened = not run_state.was_left or epoch.step or epoch.logged or epoch.value is not None
        if happened:
            readings = run_state.add(epoch)
            readings |= {f"gpu/{name}": v for name, v in self._gpu.epoch_readings().items()}
            progress = self._progress(metrics=dict(run_state.metrics), readings=readings)
            self._observers.tell("on_epoch", progress)
        self._epoch = None
        # Save first: a report can be sent again from the checkpoint,
        # but an unsaved epoch has to be trained again.
        if self._keeper is not None:
            is_due = run_state.outcome is not None or epoch.number % self._checkpoint_every == 0
            self._keeper.save(epoch.number, resumable=resumable and is_due)
        self._tell_study([] if epoch.value is None else run_state.curve[-1:])

    def _tell_study(self, reports: Sequence[tuple[int, float]]) -> None:
        place, weights = self._paths, self.checkpoint
        paths = {
            attrs.CHECKPOINT: weights and place.relative(weights),
            attrs.DIR: place.relative(place.records) if self._context is None else None,
        }
        self._reporter.tell(self._run_state.trial_attrs() | paths)
        if self._context is not None:
            self._context.count_epochs(self._context.epochs_before + self._run_state.done)
        self._reporter.report(reports)

    def _conclude(self) -> None:
        self._outcome = self._run_state.outcome
        if self._outcome is Outcome.DIVERGED and self._run_state.stopping.best is None:
            epoch, value = self._run_state.curve[-1]
            reason = f"reported {value} at epoch {epoch}, and no finite value before"
            if self._reporter.is_live:
                self._reporter.tell({attrs.REASON: reason})
                self._prune(Outcome.DIVERGED, f"The trial {reason}.")
            _logger.warning("The run %s, so its best value is NaN.", reason)

    def _prune(self, outcome: Outcome, message: str) -> None:
        import optuna

        self._outcome = outcome
        raise optuna.TrialPruned(message)

    def _close(self, error: BaseException | None) -> None:
        self._is_open = False
        _active.set(self._outer)
        self._gpu.stop()
        self._epoch = None
        outcome = self._outcome = outcome_after(error, self._outcome)
        if self._has_begun:
            ended = {"outcome": outcome.value, "eta_seconds": 0.0} if outcome else {}
            self._observers.tell("on_end", self._progress(metrics=self._run_state.metrics, **ended))
        if self._context is not None:
            self._context.epochs_before += self._run_state.done
        elif outcome is not None and not self._paths.user_dir:
            trial_folders.drop_resume_files(self.dir)
        if outcome in (Outcome.ERROR, Outcome.OOM):
            self._tell_failure(outcome, error)
        elif outcome is not None:
            self._reporter.tell({attrs.OUTCOME: outcome.value, attrs.ETA_SECONDS: 0.0})

    def _tell_failure(self, outcome: Outcome, error: BaseException | None) -> None:
        if not self._run_state.curve:
            self._reporter.release_primary()
        if self._context is None:  # Otherwise the worker does, if the error gets that far.
            reason = escape_controls(f"{type(error).__name__}: {error}".partition("\n")[0])[:500]
            with suppress(Exception):  # The user's own error is the one to show.
                self._reporter.tell({attrs.OUTCOME: outcome.value, attrs.ERROR: reason})

    def _current(self, method: str) -> EpochState:
        if self._epoch is None:
            raise RuntimeError(f"Call run.{method}() inside `for epoch in run.epochs():`.")
        return self._epoch

    def _progress(self, **fields: Any) -> Progress:
        return Progress(
            trial=self._context.number if self._context else self._reporter.number,
            worker=self._context.worker if self._context else None,
            dir=self.dir,
            params=self._reporter.params if self._has_row and self._epoch is None else None,
            averaged=self._run_state.averaged,
            **self._run_state.progress_fields(self._epoch) | fields,
        )


def active_progress() -> Progress | None:
    """Where the run stands whose block this thread is in."""
    run = _active.get()
    return run._progress() if run else None  # noqa: SLF001
