"""The tracker: one core behind every way of training.

A driver pushes events to it, and gets a ``Decision`` back. The tracker keeps the numbers, tells the
observers, saves checkpoints and reports to Optuna. It never raises in order to steer the loop::

    decision = tracker.start()
    while decision is Decision.CONTINUE:
        tracker.begin_epoch()
        for batch in batches:
            tracker.begin_step(len(batch))
            tracker.log({"loss": train(batch)})
            decision = tracker.end_step()    # On INTERRUPT, stop here.
        decision = tracker.end_epoch(validate())
    tracker.close()
"""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..observers import Progress
from ..observers.gpu import GpuMonitor
from ..observers.speed import WARM_STEPS
from ..storage import attrs
from ..storage.attrs import Outcome
from .checkpoint import rng
from .checkpoint.best_weights import Validations
from .checkpoint.manager import CheckpointManager
from .checkpoint.store import Checkpoint, CheckpointMismatch
from .context import (
    Decision,
    EpochResult,
    Interrupted,
    RunWeights,
    TrialContext,
    tolerate_deaths_when_interrupted,
)
from .metrics import Means, StepMetrics, to_scalar
from .observer_list import ObserverEntry, ObserverList
from .paths import RunPaths
from .result import RunResult, result_after
from .state import EpochState, RunState

_logger = logging.getLogger("trialyard")


class Tracker:
    def __init__(
        self,
        state: RunState,
        context: TrialContext,
        trial: Any,
        observers: ObserverList,
        gpu: GpuMonitor,
        paths: RunPaths,
        checkpoints: CheckpointManager | None,
        resumes_steps: bool,
    ) -> None:
        self.resumes_steps = resumes_steps and checkpoints is not None
        self.state, self.paths, self.checkpoints = state, paths, checkpoints
        self.epoch: EpochState | None = None
        """The one under way."""
        self.result: RunResult | None = None
        self.has_started = False
        self.validations = Validations({})
        self.last_numbers: Sequence[float] = ()
        """What the last epoch of a user's own loop has put into its variables."""
        self.has_own_observer = observers.has_users_own
        self.finishes_evaluation = False
        """Whether ``evaluate`` goes on when told to leave, so that the run can save afterwards."""
        self.step_metrics: dict[str, Any] | None = None
        """What the step under way has logged; ``None`` outside of a step."""
        self.context, self.ranks = context, context.ranks
        self._given_trial, self._observers = trial, observers
        study = getattr(trial, "study", None)
        self._is_live = study is not None
        self.trial = trial if self._is_live and trial not in context.reported_to else None
        """The trial that it reports to. Only a live one is told anything, and by its first run."""
        self._has_curve = self.trial is not None and attrs.curve_objective(trial) is not None
        if self.trial is not None:
            context.reported_to.add(trial)
        directions = [each.name.lower() for each in trial.study.directions] if self.trial else []
        if directions == [state.stopping.direction]:
            from ..storage.optuna_private import set_study_attr_if_new  # It imports Optuna.

            set_study_attr_if_new(trial.study, attrs.MONITOR, [state.monitor])
        self._gpu = gpu
        self._has_row = trial is not None and len(context.runs) == 1
        self._step_observers: Sequence[ObserverEntry] | None = None  # None once it is counted.
        self._announced_metrics = StepMetrics({})
        self._first_step = 0  # Within the epoch; later than 0 only just after a resume.

    @property
    def resumed_step(self) -> int:
        """The steps that the restored checkpoint holds of the next epoch, or of this one."""
        resumed = self.checkpoints.resumed if self.checkpoints else None
        return resumed.position.step if resumed and resumed.position.epoch == self.state.done else 0

    def start(self, take_snapshot: Callable[[], None] = lambda: None) -> Decision:
        """Restore the newest checkpoint, if there is one. That run may have ended already.

        ``take_snapshot`` is called between the end of the set-up and the restoring.
        """
        self.has_started = True
        self.context.take_present = None  # That of an earlier run.
        self._set_open(True)
        return self._decision_after(lambda: self._start(take_snapshot))

    def begin_epoch(self, learning_rates: Mapping[str, float] | None = None) -> int:
        self.epoch = epoch = self.state.begin_epoch(learning_rates)
        self._first_step = self.resumed_step
        rng.reseed_cudnn()
        self._emit("on_epoch_start")
        return epoch.number

    def begin_step(self, batch_size: int | None = None) -> None:
        if self._step_observers is not None:
            self.count_step()
        epoch, observers = self.epoch, self._observers
        assert epoch is not None
        if epoch.step == self._first_step and self.context.info:
            tolerate_deaths_when_interrupted()
        epoch.step += 1
        epoch.batch_size = batch_size
        self.step_metrics, self._step_observers = {}, ()
        number = self.state.global_step + epoch.step
        if number >= observers.next_step or epoch.last_step_end >= observers.next_time:
            due = self._step_observers = observers.due(number, epoch.last_step_end)
            self._announced_metrics = StepMetrics(self.step_metrics)
            self._emit("on_step_start", due)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Within a step, averaged over the epoch by sample; elsewhere, the epoch's value."""
        epoch, step = self.epoch, self.step_metrics
        for name, value in metrics.items():
            value = to_scalar(name, value)
            if epoch is None:
                _logger.warning("%s was logged outside of any epoch, so no file records it.", name)
            elif step is None:
                epoch.logged[name] = value
            else:
                step[name] = value
                epoch.means.add(name, value, 1 if epoch.batch_size is None else epoch.batch_size)

    def end_step(self, can_save: bool = False) -> Decision:
        """``CONTINUE`` or ``INTERRUPT``. ``can_save`` says that the step ended with an update.

        When interrupted, a run that ``resumes_steps`` goes on to such a step, and saves there.
        """
        self.count_step()
        epoch, context = self.epoch, self.context
        checkpoints = self.checkpoints if self.resumes_steps else None
        wanted = Decision.INTERRUPT if context.should_interrupt() else Decision.CONTINUE
        if epoch is None or (checkpoints and not can_save):
            return Decision.CONTINUE
        if checkpoints and epoch.last_step_end >= checkpoints.due_at:
            wanted = Decision.SAVE if wanted is Decision.CONTINUE else wanted
        if self.ranks.size > 1:
            wanted = self.ranks.decision_at((len(context.runs), epoch.number, epoch.step), wanted)
        if wanted is Decision.CONTINUE:
            return wanted
        is_held = not checkpoints or self.save_step()
        return Decision.CONTINUE if is_held and wanted is Decision.SAVE else Decision.INTERRUPT

    def save_step(self) -> bool:
        """Save within the epoch. Returns ``False`` if the trial is no longer this attempt's."""
        assert self.checkpoints and self.epoch
        try:
            self.checkpoints.save(self.epoch)
        except Interrupted:
            return False
        self.state.saved_step = self.state.global_step + self.epoch.steps_done
        self.context.on_progress()
        return True

    def resume_epoch(self) -> None:
        """After ``begin_epoch``, once the batches before the checkpoint's step are skipped."""
        assert self.checkpoints and self.epoch
        self.checkpoints.restore_epoch(self.epoch)
        self.state.eta.resume_epoch(self.epoch.step, self.epoch.began, self.epoch.last_step_end)

    def count_step(self) -> None:
        """Finish the step under way, if there is one, and ask for no decision."""
        epoch, due = self.epoch, self._step_observers
        if epoch is None or due is None:
            return
        self._step_observers = self.step_metrics = None
        epoch.steps_done = epoch.step
        epoch.last_step_end = time.monotonic()
        epoch.samples += (epoch.batch_size or 0) * self.ranks.size
        if epoch.step <= WARM_STEPS:
            self.state.eta.end_step(epoch.step, epoch.last_step_end)
        if due:
            self._emit("on_step", due, metrics=self._announced_metrics)

    def end_epoch(self, value: float | None = None, *, resumable: bool = True) -> Decision:
        """Update early stopping, tell the observers, save, report and ask the pruner."""
        assert self.epoch is not None
        self.epoch.value = self.epoch.value if value is None else value
        return self._decision_after(lambda: self._end_epoch(resumable))

    def close(self, error: BaseException | None = None) -> RunResult | None:
        """``error`` is what ended the loop. Returns ``None`` if the trial has not ended."""
        self._gpu.stop()
        if self.checkpoints and isinstance(error, CheckpointMismatch):
            self.close(Interrupted())
            self.checkpoints.start_again(error)
        self.epoch = None
        interrupted = error is not None and not isinstance(error, Exception)
        result = self.result = None if interrupted else result_after(self.result, error)
        if self.has_started:
            ended = {"outcome": result.outcome.value, "eta_seconds": 0.0} if result else {}
            self._emit("on_end", None, metrics=self.state.metrics, **ended)
        if self.checkpoints:
            self.checkpoints.close(result)
        self._set_open(False)
        if result is not None:
            self._hand_over(result)
        return result

    def progress(self, state: RunState | None = None, **fields: Any) -> Progress:
        info, trial = self.context.info, self._given_trial
        if self._has_row and self.epoch is None:
            fields |= {"params": dict(trial.params), "distributions": trial.distributions}
        return (state or self.state).progress(
            self.epoch,
            trial=info.number if info else getattr(trial, "number", None),
            worker=info.worker if info else None,
            dir=self.paths.records,
            **fields,
        )

    def _start(self, take_snapshot: Callable[[], None]) -> Decision:
        def end_set_up(checkpoint: Checkpoint | None) -> None:
            assert self.checkpoints
            self._set_open(False)  # The files that they start afresh are the set-up's.
            self.checkpoints.variables.observers = self._observers.start_unsaved(
                lambda: self._progress_at(checkpoint), in_runner=self.context.info is not None
            )
            self._set_open(True)
            take_snapshot()

        self.paths.check_held()
        resumed = self.checkpoints is not None and self.checkpoints.restore(end_set_up)
        if resumed and self.state.outcome and not self.context.info:
            _logger.warning(
                "The run in %s has ended already; it is not trained again.", self.paths.records
            )
        self._gpu.start()
        self.paths.check_held()
        self._observers.start(self.progress(metrics=dict(self.state.metrics)))
        decision = self._report(self.state.curve)
        if self.checkpoints:
            self.checkpoints.restore_random_state()
        return decision

    def _progress_at(self, checkpoint: Checkpoint | None) -> Progress:
        """Of one that is not loaded yet."""
        state = copy.deepcopy(self.state)
        if checkpoint and checkpoint.state:
            state.load_state_dict(checkpoint.state["tally"])
        return self.progress(state, metrics=dict(state.metrics))

    def _end_epoch(self, resumable: bool) -> Decision:
        self.count_step()
        self.paths.check_held()
        epoch, state = self.epoch, self.state
        assert epoch is not None
        if self.ranks.size > 1:
            shared = self.ranks.share(lambda: (epoch.value, state.returned_best))
            epoch.value, state.returned_best = shared
            epoch.means = Means.merged(self.ranks.gather(epoch.means.state_dict()))
        # A `break` at the top of the loop leaves an epoch in which nothing happened.
        if not state.exited_early or epoch.step or epoch.logged or epoch.value is not None:
            state.add(epoch)
            readings = state.readings(epoch)
            readings |= {f"gpu/{name}": v for name, v in self._gpu.epoch_readings().items()}
            self._emit("on_epoch", metrics=dict(state.metrics), readings=readings)
        self.epoch = None
        # Save first: a report can be sent again from the checkpoint,
        # but an unsaved epoch has to be trained again.
        if self.checkpoints:
            self.checkpoints.end_epoch(epoch.number, resumable=resumable)
        return self._report([] if epoch.value is None else state.curve[-1:])

    def _decision_after(self, event: Callable[[], Decision]) -> Decision:
        try:
            decision = event()
            if decision in (Decision.INTERRUPT, Decision.PAUSE) and self.checkpoints:
                self.checkpoints.save(None)  # Unless this epoch is saved already.
            if decision is Decision.PAUSE and not self.state.can_pause:
                return Decision.CONTINUE  # That save has found something that it can't hold.
            if decision is Decision.PAUSE:
                self.context.on_paused()
            return decision
        except Interrupted:  # The folder was taken over, or a wait for the database cut short.
            return Decision.INTERRUPT

    def _report(self, reports: Sequence[tuple[int, float]]) -> Decision:
        state, paths = self.state, self.paths
        noted = state.trial_attrs() if self.trial is not None else {}
        if noted:
            weights = self.checkpoints.best_weights if self.checkpoints else None
            noted[attrs.CHECKPOINT] = weights and paths.relative(weights)
            noted[attrs.DIR] = None if self.context.info else paths.relative(paths.records)
        result = EpochResult(
            run=state,
            trial=self.trial,
            attrs=noted,
            reports=reports if self._has_curve else (),
            needs_decision=self._has_curve and state.has_just_reported and not self.resumed_step,
        )
        decision = self.context.report(result)
        if state.outcome is Outcome.DIVERGED and state.stopping.best is None:
            epoch, value = state.curve[-1]
            reason = f"reported {value} at epoch {epoch}, and no finite value before"
            self.result = RunResult(Outcome.DIVERGED, reason)
            return Decision.PRUNE if self._is_live else Decision.STOP
        outcome = Outcome.PRUNED if decision is Decision.PRUNE else state.outcome
        self.result = RunResult(outcome) if outcome else None
        return decision

    def _hand_over(self, result: RunResult) -> None:
        context, noted = self.context, {attrs.OUTCOME: result.outcome.value}
        if self.checkpoints and (weights := self.checkpoints.best_weights):
            path, take = self.paths.relative(weights), self.checkpoints.epoch_as_best()
            context.weights.append(RunWeights(self.state, path, take, self.last_numbers))
            if self._is_live and len(context.runs) > 1:
                context.set_attrs(self._given_trial, {attrs.CHECKPOINT: path})
        if self.trial is None:
            return
        if not result.failed:
            reason = result.reason if result.outcome is Outcome.DIVERGED else None
            context.set_attrs(self.trial, {**noted, attrs.ETA_SECONDS: 0.0, attrs.REASON: reason})
            context.result = result
            return
        if not self.state.curve:  # The next run reports, as after a retry with a smaller batch.
            context.reported_to.discard(self.trial)
        if context.info is None:  # Otherwise the worker does, if the error gets that far.
            with suppress(Exception):  # The user's own error is the one to show.
                context.set_attrs(self.trial, {**noted, attrs.ERROR: result.reason})

    def _emit(self, hook: str, due: Sequence[ObserverEntry] | None = None, **fields: Any) -> None:
        if self._observers.has_hook(hook, due):
            self._observers.emit(hook, self.progress(**fields), due)

    def _set_open(self, is_open: bool) -> None:
        self.state.is_open = is_open
        if self.context.files:
            self.context.files.is_in_loop = any(run.is_open for run in self.context.runs)


def raise_for_decision(decision: Decision, tracker: Tracker) -> bool:
    """For a driver that steers by exceptions: raises what an objective must for this decision."""
    reason = tracker.result.reason if tracker.result else None
    if decision in (Decision.INTERRUPT, Decision.PAUSE):
        raise Interrupted
    if decision is Decision.PRUNE:
        import optuna

        pruned = f"Pruned at epoch {tracker.state.done}."
        raise optuna.TrialPruned(f"The trial {reason}." if reason else pruned)
    if decision is Decision.STOP and reason:
        _logger.warning("The run %s, so its best value is NaN.", reason)
    return decision is Decision.CONTINUE
