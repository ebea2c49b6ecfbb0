"""The tracker: one core behind every way of training.

A driver pushes events to it, and gets a ``Verdict`` back. The tracker keeps the numbers, tells the
observers, saves checkpoints and reports to Optuna. It never raises in order to steer the loop::

    verdict = tracker.start()
    while verdict is Verdict.CONTINUE:
        tracker.begin_epoch()
        for batch in batches:
            tracker.begin_step(len(batch))
            tracker.log({"loss": train(batch)})
            verdict = tracker.end_step()    # On LEAVE, stop here.
        verdict = tracker.end_epoch(validate())
    tracker.close()
"""

from __future__ import annotations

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
from .checkpoint.manager import CheckpointManager
from .context import Host, Interrupted
from .ending import Ending, Verdict, ending_after
from .loader_workers import tolerate_deaths_when_leaving
from .metrics import Means, StepMetrics, to_scalar
from .observer_list import ObserverEntry, ObserverList
from .paths import RunPaths
from .ranks import Ranks, StepAction
from .reporter import TrialReporter
from .state import EpochState, RunState

_logger = logging.getLogger("trialyard")


class Tracker:
    def __init__(
        self,
        state: RunState,
        reporter: TrialReporter,
        observers: ObserverList,
        *,
        gpu: GpuMonitor | None = None,
        paths: RunPaths | None = None,
        checkpoints: CheckpointManager | None = None,
        host: Host | None = None,
        resumes_steps: bool = False,
    ) -> None:
        self.resumes_steps = resumes_steps and checkpoints is not None
        self.state, self.paths, self.checkpoints = state, paths, checkpoints
        self.epoch: EpochState | None = None
        """The one under way."""
        self.ending: Ending | None = None
        self.has_started = False
        self.finishes_evaluation = False
        """Whether ``evaluate`` goes on when told to leave, so that the run can save afterwards."""
        self.step_metrics: dict[str, Any] | None = None
        """What the step under way has logged; ``None`` outside of a step."""
        self._reporter, self._observers, self._host = reporter, observers, host
        self.ranks = host.ranks if host else Ranks()
        self._gpu = gpu or GpuMonitor("cpu")
        self._has_row = reporter.has_row and (host is None or len(host.runs) == 1)
        self._step_observers: Sequence[ObserverEntry] | None = None  # None once it is counted.
        self._announced_metrics = StepMetrics({})
        self._first_step = 0  # Within the epoch; later than 0 only just after a resume.

    @property
    def resumed_step(self) -> int:
        """The steps that the restored checkpoint holds of the next epoch, or of this one."""
        resumed = self.checkpoints.resumed if self.checkpoints else None
        return resumed.position.step if resumed and resumed.position.epoch == self.state.done else 0

    def start(self) -> Verdict:
        """Restore the newest checkpoint, if there is one. That run may have ended already."""
        self.has_started = self.state.is_open = True
        return self._verdict_after(self._start)

    def begin_epoch(self, learning_rates: Mapping[str, float] | None = None) -> int:
        now, number = time.monotonic(), self.state.done + 1
        rates = dict(learning_rates or {})
        self.epoch = EpochState(number=number, began=now, last_step_end=now, rates=rates)
        self._first_step = self.resumed_step
        self.state.eta.begin_epoch(now)
        self._emit("on_epoch_start")
        return number

    def begin_step(self, batch_size: int | None = None) -> None:
        if self._step_observers is not None:
            self.count_step()
        epoch, observers = self.epoch, self._observers
        assert epoch is not None
        if epoch.step == self._first_step and self._host:
            tolerate_deaths_when_leaving()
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

    def end_step(self, can_save: bool = False) -> Verdict:
        """``CONTINUE`` or ``LEAVE``. ``can_save`` says that the step ended with an update.

        Told to leave, a run that ``resumes_steps`` goes on to such a step, and saves there.
        """
        self.count_step()
        epoch, host = self.epoch, self._host
        saves = self.resumes_steps and self.checkpoints is not None
        wanted = StepAction.LEAVE if host is not None and host.must_leave() else None
        if epoch is None or (saves and not can_save):
            return Verdict.CONTINUE
        if (
            saves
            and not wanted
            and self.checkpoints
            and epoch.last_step_end >= self.checkpoints.due_at
        ):
            wanted = StepAction.SAVE
        if host is not None and self.ranks.size > 1:
            wanted = self.ranks.action_at((len(host.runs), epoch.number, epoch.step), wanted)
        if wanted is None:
            return Verdict.CONTINUE
        is_held = not saves or self.save_step()
        return Verdict.CONTINUE if is_held and wanted is StepAction.SAVE else Verdict.LEAVE

    def save_step(self) -> bool:
        """Save within the epoch. Returns ``False`` if the trial is no longer this attempt's."""
        assert self.checkpoints and self.epoch
        try:
            self.checkpoints.save(self.epoch)
        except Interrupted:
            return False
        self.state.saved_step = self.state.global_step + self.epoch.steps_done
        if self._host:
            self._host.on_progress()
        return True

    def resume_epoch(self) -> None:
        """After ``begin_epoch``, once the batches before the checkpoint's step are skipped."""
        assert self.checkpoints and self.epoch
        self.checkpoints.restore_epoch(self.epoch)
        self.state.eta.resume_epoch(self.epoch.step, self.epoch.began, self.epoch.last_step_end)

    def count_step(self) -> None:
        """Finish the step under way, if there is one, and ask for no verdict."""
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

    def end_epoch(self, value: float | None = None, *, resumable: bool = True) -> Verdict:
        """Update early stopping, tell the observers, save, report and ask the pruner."""
        assert self.epoch is not None
        self.epoch.value = self.epoch.value if value is None else value
        return self._verdict_after(lambda: self._end_epoch(resumable))

    def close(self, error: BaseException | None = None) -> Ending | None:
        """``error`` is what ended the loop. Returns ``None`` if the trial has not ended."""
        self._gpu.stop()
        self.epoch, self.state.is_open = None, False
        interrupted = error is not None and not isinstance(error, Exception)
        ending = self.ending = None if interrupted else ending_after(self.ending, error)
        if self.has_started:
            ended = {"outcome": ending.outcome.value, "eta_seconds": 0.0} if ending else {}
            self._emit("on_end", None, metrics=self.state.metrics, **ended)
        if self.checkpoints:
            self.checkpoints.close(ending)
        if ending is not None:
            self._hand_over(ending)
        return ending

    def progress(self, **fields: Any) -> Progress:
        return Progress(
            trial=self._host.info.number if self._host else self._reporter.number,
            worker=self._host.info.worker if self._host else None,
            dir=self.paths.records if self.paths else None,
            params=self._reporter.params if self._has_row and self.epoch is None else None,
            averaged=self.state.averaged,
            **self.state.progress_fields(self.epoch) | fields,
        )

    def _start(self) -> None:
        self._check_held()
        resumed = self.checkpoints is not None and self.checkpoints.restore()
        if resumed and self.state.outcome and self.paths and not self._host:
            _logger.warning(
                "The run in %s has ended already; it is not trained again.", self.paths.records
            )
        self._gpu.start()
        self._check_held()
        self._observers.start(self.progress(metrics=dict(self.state.metrics)))
        self._report(self.state.curve)
        if self.checkpoints:
            self.checkpoints.restore_random_state()

    def _end_epoch(self, resumable: bool) -> None:
        self.count_step()
        self._check_held()
        epoch, state = self.epoch, self.state
        assert epoch is not None
        if self.ranks.size > 1:
            epoch.value = self.ranks.share(lambda: epoch.value)
            epoch.means = Means.merged(self.ranks.gather(epoch.means.state_dict()))
        # A `break` at the top of the loop leaves an epoch in which nothing happened.
        if not state.exited_early or epoch.step or epoch.logged or epoch.value is not None:
            readings = state.add(epoch)
            readings |= {f"gpu/{name}": v for name, v in self._gpu.epoch_readings().items()}
            self._emit("on_epoch", metrics=dict(state.metrics), readings=readings)
        self.epoch = None
        # Save first: a report can be sent again from the checkpoint,
        # but an unsaved epoch has to be trained again.
        if self.checkpoints:
            self.checkpoints.end_epoch(epoch.number, resumable=resumable)
        self._report([] if epoch.value is None else state.curve[-1:])

    def _verdict_after(self, event: Callable[[], None]) -> Verdict:
        try:
            event()
            verdict = self._verdict()
            if verdict in (Verdict.LEAVE, Verdict.PAUSE) and self.checkpoints:
                self.checkpoints.save(None)  # Unless this epoch is saved already.
            if verdict is Verdict.PAUSE and self._host:
                self._host.on_paused()
            return verdict
        except Interrupted:  # The folder was taken over, or a wait for the database cut short.
            return Verdict.LEAVE

    def _verdict(self) -> Verdict:
        state = self.state
        if state.outcome is Outcome.DIVERGED and state.stopping.best is None:
            epoch, value = state.curve[-1]
            reason = f"reported {value} at epoch {epoch}, and no finite value before"
            self.ending = Ending(Outcome.DIVERGED, reason)
            return Verdict.PRUNE if self._reporter.is_live else Verdict.DIVERGED
        if state.outcome is not None:
            self.ending = Ending(state.outcome)
            return Verdict[state.outcome.name]
        verdict = self.ranks.share(self._ask)
        self.ending = Ending(Outcome.PRUNED) if verdict is Verdict.PRUNE else None
        return verdict

    def _ask(self) -> Verdict:
        """The scheduler or the pruner, and then whether to leave."""
        if self.state.has_just_reported and not self.resumed_step and self._reporter.has_curve:
            verdict = self._host.scheduler_verdict(self.state) if self._host else None
            if verdict is None and self._reporter.should_prune():
                return Verdict.PRUNE
            if verdict in (Verdict.PRUNE, Verdict.PAUSE):
                return verdict
        return Verdict.LEAVE if self._host and self._host.must_leave() else Verdict.CONTINUE

    def _report(self, reports: Sequence[tuple[int, float]]) -> None:
        if self._reporter.is_primary and (paths := self.paths):
            weights = self.checkpoints.best_weights if self.checkpoints else None
            files = {
                attrs.CHECKPOINT: weights and paths.relative(weights),
                attrs.DIR: None if self._host else paths.relative(paths.records),
            }
            self._reporter.set_attrs(self.state.trial_attrs() | files)
        if self._host:
            self._host.on_progress()
        self._reporter.report(reports)

    def _hand_over(self, ending: Ending) -> None:
        reporter, noted = self._reporter, {attrs.OUTCOME: ending.outcome.value}
        if not ending.failed:
            reason = ending.reason if ending.outcome is Outcome.DIVERGED else None
            reporter.set_attrs({**noted, attrs.ETA_SECONDS: 0.0, attrs.REASON: reason})
            if self._host and reporter.is_primary:
                self._host.ending = ending
            return
        if not self.state.curve:
            reporter.release_primary()
        if self._host is None:  # Otherwise the worker does, if the error gets that far.
            with suppress(Exception):  # The user's own error is the one to show.
                reporter.set_attrs({**noted, attrs.ERROR: ending.reason})

    def _emit(self, hook: str, due: Sequence[ObserverEntry] | None = None, **fields: Any) -> None:
        if self._observers.has_hook(hook, due):
            self._observers.emit(hook, self.progress(**fields), due)

    def _check_held(self) -> None:
        if self.paths:
            self.paths.check_held()


def goes_on(verdict: Verdict, tracker: Tracker) -> bool:
    """For a driver that steers by exceptions: raises what an objective must for this verdict."""
    reason = tracker.ending.reason if tracker.ending else None
    if verdict in (Verdict.LEAVE, Verdict.PAUSE):
        raise Interrupted
    if verdict is Verdict.PRUNE:
        import optuna

        pruned = f"Pruned at epoch {tracker.state.done}."
        raise optuna.TrialPruned(f"The trial {reason}." if reason else pruned)
    if verdict is Verdict.DIVERGED and reason:
        _logger.warning("The run %s, so its best value is NaN.", reason)
    return verdict is Verdict.CONTINUE
