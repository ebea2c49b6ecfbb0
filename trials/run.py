"""``Run``: the iterators that drive the tracker from a user's own loop."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ..observers.base import batch_size
from .batches import default_device, length_of
from .checkpoint import frames
from .checkpoint.objects import UserObjects, learning_rates
from .checkpoint.returned_score import returned_best
from .context import Decision, Interrupted, forms_of, is_interrupted_soon
from .metrics import to_scalar
from .place_in_data import StepResume
from .result import is_pruning
from .schedules import check_stepped_by_epochs
from .state import EpochState
from .tracker import Tracker, raise_for_decision

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

active_tracker: ContextVar[Tracker | None] = ContextVar("tracker", default=None)
"""That of the run whose block this thread is in."""


class Run:
    """One observed training run. ``observe`` makes it; use it in a ``with`` block."""

    # So `__dict__` has only what the user sets on a run, which a checkpoint saves.
    __slots__ = (
        *("__dict__", "__weakref__"),
        *("dir", "_tracker", "_objects", "_step_resume", "_has_updated", "_content"),
        *("_roots", "_is_own_loop", "_on_arrival", "_loop", "_is_open", "_can_save", "_outer"),
        "_loop_frame",
    )

    def __init__(
        self,
        tracker: Tracker,
        objects: Mapping[str, Any],
        *,
        content: UserObjects | None = None,
        step_resume: StepResume | None = None,
        has_updated: Callable[[], bool] | None = None,
        roots: Mapping[str, Any] | None = None,
        on_arrival: Callable[[], None] | None = None,
    ) -> None:
        """``has_updated`` says whether a step may be saved.

        ``fit`` gives that, and the ``roots`` that its loop works on. For a user's own loop, they
        are found among its variables. ``on_arrival`` is called at the end of a replay.
        """
        assert tracker.paths is not None
        self.dir: Path = tracker.paths.records
        """This trial's folder."""
        self._tracker, self._objects = tracker, dict(objects)
        self._step_resume, self._has_updated, self._content = step_resume, has_updated, content
        self._roots, self._is_own_loop = roots or {}, roots is None
        self._on_arrival = on_arrival
        self._loop: tuple[CodeType, int] | None = None
        self._loop_frame: FrameType | None = None
        self._is_open = self._can_save = False

    @property
    def device(self) -> torch.device:
        """This process's device."""
        return default_device()

    @property
    def rank(self) -> int:
        """This process's number among those of its trial, from 0."""
        return self._tracker.ranks.rank

    @property
    def world_size(self) -> int:
        """The number of processes that train this trial together."""
        return self._tracker.ranks.size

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
        if self._is_open and self._tracker.result is None:
            return math.inf if stopping.direction == "minimize" else -math.inf
        raise RuntimeError("There is no best value: call run.report(value) in at least one epoch.")

    @property
    def checkpoint(self) -> Path | None:
        """The file with the best epoch's state dicts, once there is one."""
        if checkpoints := self._tracker.checkpoints:
            checkpoints.flush()
        return checkpoints.best_weights if checkpoints else None

    def epochs(self) -> Iterator[int]:
        """Yield the numbers of the epochs left to train, counted from 1.

        It restores the checkpoint as it starts, so move the model to its device first. Between
        two epochs it saves, and it may stop early or raise ``TrialPruned``.
        """
        tracker = self._tracker
        if not self._is_open:
            raise RuntimeError("Use the run in a block: `with observe(...) as run:`.")
        if tracker.has_started:
            raise RuntimeError("run.epochs() is looped over once. Call observe() again for more.")
        frame = sys._getframe(1) if self._is_own_loop else None  # noqa: SLF001
        # Not in __enter__, since the block may first move the model.
        decision = tracker.start(partial(self._watch, frame))
        del frame
        if tracker.checkpoints:  # Those that the set-up or a checkpoint has left are not new.
            tracker.checkpoints.variables.new_numbers()
        if self._loop and self._loop_frame and not tracker.state.returned_best:
            tracker.state.returned_best = 0, returned_best(self._loop_frame, self._loop[1])
        if decision is Decision.CONTINUE and self._content and self._content.check:
            self._content.check.verify_now()
        while raise_for_decision(decision, tracker):
            if self._is_own_loop and self._step_resume and not tracker.resumed_step:
                assert tracker.checkpoints
                tracker.checkpoints.variables.mark_start()
            number = tracker.begin_epoch(learning_rates(self._objects))
            self._can_save = False
            if self._step_resume:
                self._step_resume.begin_epoch()
            yield number
            self._check_epoch(self._current("epochs"))
            decision = self._end_epoch()

    def steps(self, batches: Iterable[T], *, total: int | None = None) -> Iterator[T]:
        """Yield the batches, while counting and timing them.

        ``total`` gives their number where ``len`` can't. It does not cut them off.
        """
        tracker, epoch = self._tracker, self._current("steps")
        tracker.count_step()
        total = length_of(batches) if total is None else total
        epoch.steps = None if total is None else epoch.step + total
        if not epoch.step:
            epoch.rates = learning_rates(self._objects)
        if tracker.checkpoints and (snapshot := tracker.checkpoints.variables.snapshot):
            tracker.checkpoints.loaders.see(batches, snapshot.is_watched)
        if self._step_resume:
            batches = self._step_resume.batches(batches, self._resume_epoch)
        has_updated = self._has_updated if self._step_resume else None
        idle_seconds = time.monotonic() - epoch.last_step_end
        for batch in self._saving_if_cut_off(batches) if self._step_resume else batches:
            if tracker.epoch is not epoch:  # This iterator has outlived its epoch.
                if self._step_resume:
                    raise RuntimeError("With resume_steps=True, call run.steps() in each epoch.")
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
            self._can_save = has_updated is not None and has_updated()
            if tracker.end_step(self._can_save) is Decision.INTERRUPT:
                raise Interrupted

    def log(self, **metrics: Any) -> None:
        """Record numbers or one-element tensors by name.

        Within ``steps`` they are averaged over the epoch by sample. Elsewhere in the epoch, each
        is recorded as the epoch's value.
        """
        self._tracker.log(metrics)

    def report(self, value: Any) -> None:
        """Record the value that is tuned, at most once in an epoch.

        ``epochs`` acts on it when the epoch ends. An epoch may have no report.
        """
        epoch = self._current("report")
        if epoch.value is not None:
            raise RuntimeError(
                f"run.report() was called twice in epoch {epoch.number}. "
                "Use run.log() for values other than the one that is tuned."
            )
        self._tracker.count_step()
        epoch.value = float(to_scalar("The reported value", value))
        self._tracker.validations.report(epoch.value)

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
                if self._step_resume:
                    self._step_resume.skip_replay(self._resume_epoch)
                # Resumed from this epoch, a trial that pruned itself would count as finished.
                # Nor can a resume run a `return` inside the loop, so it repeats this epoch.
                is_break = error is None and (not self._loop or frames.ends_alike(*self._loop))
                decision = self._end_epoch(resumable=is_break)
                if error is None or decision is Decision.INTERRUPT:
                    raise_for_decision(decision, tracker)
        except BaseException as later:
            error = later
            raise
        finally:
            self._is_open, self._loop_frame = False, None
            active_tracker.set(self._outer)
            tracker.close(error)
        # An observer of the user's may have scored any epoch.
        if error is None and self._content and tracker.checkpoints and not tracker.has_own_observer:
            caller = sys._getframe(1)  # noqa: SLF001
            line = self._loop[1] if self._loop and self._loop[0] is caller.f_code else None
            tracker.checkpoints.follow_weights(self._content.models(), caller, line)

    def _watch(self, frame: FrameType | None) -> None:
        if not (self._content and (checkpoints := self._tracker.checkpoints)):
            return
        self._content.watch(checkpoints.variables, self._roots, frame)
        self._tracker.validations = self._content.validations
        if frame and (snapshot := checkpoints.variables.snapshot):
            *_, loop = frames.loop_frames(frame)
            self._loop = loop.f_code, loop.f_lineno
            if self._content.has_weights and self._tracker.context.info:
                self._loop_frame = loop
            snapshot.watch_gradients()
            self._has_updated = snapshot.gradients.has_updated

    def _end_epoch(self, *, resumable: bool = True) -> Decision:
        if checkpoints := self._tracker.checkpoints:
            self._tracker.last_numbers = checkpoints.variables.new_numbers()
        self._note_returned_best()
        if self._step_resume and checkpoints:
            self._step_resume.end_epoch()
            checkpoints.variables.forget_start()
        return self._tracker.end_epoch(resumable=resumable)

    def _note_returned_best(self) -> None:
        """The epoch that changes it has earned it. So has a new best epoch that equals it."""
        if not (self._loop and self._loop_frame):
            return
        value, state = returned_best(self._loop_frame, self._loop[1]), self._tracker.state
        is_new = not state.returned_best or state.returned_best[1] != value
        is_best = self._current("epochs").value == self.best != state.stopping.best
        is_equalled = is_best and any(value in forms_of(n) for n in self._tracker.last_numbers)
        if math.isfinite(value) and (is_new or is_equalled):
            state.returned_best = state.done + 1, value

    def _saving_if_cut_off(self, batches: Iterable[T]) -> Iterator[T]:
        """The signal that tells this process to leave may have ended the loader's workers."""
        try:
            for batch in batches:  # noqa: UP028, since `yield from` would close the user's iterator
                yield batch
        except Exception:
            if self._can_save and self.world_size == 1 and is_interrupted_soon():
                self._tracker.save_step()
                raise Interrupted from None
            raise

    def _resume_epoch(self, moved: Collection[str]) -> None:
        checkpoints = self._tracker.checkpoints
        assert checkpoints and checkpoints.resumed and self._content
        checkpoints.variables.load_now()
        if self._is_own_loop:
            self._content.load_again(checkpoints.resumed, but=moved)
        if self._on_arrival:
            self._on_arrival()
        self._tracker.resume_epoch()

    def _check_epoch(self, epoch: EpochState) -> None:
        if self._is_own_loop and epoch.number == 1 and epoch.step > 1:
            epochs = self._tracker.state.epochs
            for thing in self._objects.values():
                if getattr(thing, "last_epoch", None) == 1:
                    check_stepped_by_epochs(thing, epochs, epochs * epoch.step)

    def _current(self, method: str) -> EpochState:
        if self._tracker.epoch is None:
            raise RuntimeError(f"Call run.{method}() inside `for epoch in run.epochs():`.")
        return self._tracker.epoch
