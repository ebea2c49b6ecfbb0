"""What a worker does while the objective runs: it follows its progress, and judges each epoch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, cast

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import TrialState

from ...storage import attrs
from ...storage.overview import trial_status
from ...storage.rows.trial_rows import Changes
from ...storage.snapshots import LiveProgress
from ...storage.sql.encoding import store_json
from ...storage.worker_queue import WorkerQueue
from ...storage.worker_storage import WorkerStorage
from ...storage.write_buffer import WriteBuffer
from ...trials.context import Decision, EpochResult, Interrupted, TrialContext, TrialInfo
from ...trials.early_stopping import Direction
from ..gpus import GpuCheck
from ..pausing import Pausing
from ..ranks.leader import Leader
from ..study.compatibility import changed_space_refusal
from ..study.config import RunnerConfig
from ..study.join import JoinedStudy
from . import output
from .messages import Notice, Progressed
from .observed_trial import ObservedTrial, TrialEvents
from .plain_reports import PlainReports
from .sampling_lock import SamplingLock
from .spec import ObjectiveSpec
from .supervisor_connection import SupervisorConnection


@dataclass(frozen=True, kw_only=True)
class WorkerState:
    """What a worker keeps from one trial to the next."""

    supervisor: SupervisorConnection
    storage: WorkerStorage
    queue: WorkerQueue
    study: optuna.Study
    joined: JoinedStudy
    spec: ObjectiveSpec
    options: RunnerConfig
    pausing: Pausing
    gpu_check: GpuCheck
    leader: Leader | None
    may_be_dependent: Callable[[], bool]
    """Whether another trial could see what the running one has changed so far."""


class WorkerContext(TrialContext, TrialEvents):
    draws_progress = True
    info: TrialInfo

    def __init__(self, info: TrialInfo, worker: WorkerState, buffer: WriteBuffer) -> None:
        TrialContext.__init__(self, info, worker.leader)
        TrialEvents.__init__(self, worker.leader)
        self._worker, self._buffer = worker, buffer
        self.pause_reason: str | None = None
        self.pause_cost: dict[str, float] | None = None
        """Set once the trial is saved for a pause."""
        self.refusal: str | None = None
        self.reports = self._plain_reports()
        self._times = worker.pausing.times_of(buffer.trial)
        # A failed trial whose checkpoint this one took over has paid for these.
        self._inherited_epochs = buffer.trial.system_attrs.get(attrs.RESUMES, {}).get("epochs", 0)
        study = worker.study
        self._may_pause = worker.pausing.is_on and not worker.spec.has_callbacks
        self._sampling_lock: SamplingLock | None = None
        if buffer.sampling:
            others = [t for t in worker.storage.known_trials() if t.number != info.number]
            release = partial(worker.queue.release_sampling_lock, buffer)
            self._sampling_lock = SamplingLock(study.sampler, others, release)
            self._sampling_lock.suggested(buffer.trial)
        self.publish(self.reports.progress())

    @property
    def epochs_done(self) -> int:
        return super().epochs_done if self.runs else self.reports.state.done

    def should_interrupt(self) -> bool:
        if self._worker.supervisor.should_interrupt(self._buffer):
            self._buffer.abandoned = True
            if self._worker.leader:
                self._worker.leader.tell_to_leave()
        return self._buffer.abandoned

    def stock(self, trial: Any) -> Any:
        return trial.stock if isinstance(trial, ObservedTrial) else trial

    def judge(self, result: EpochResult) -> Decision:
        trial, run = self._buffer.trial, result.run
        was_just_resumed = trial.system_attrs.get(attrs.PAUSED_AT) == run.done
        if was_just_resumed or trial.user_attrs.get(attrs.NO_PRUNE):
            return Decision.CONTINUE
        if not (self._may_pause and run.can_pause):
            return super().judge(result)
        ruling = self._worker.pausing.on_result(trial)
        if ruling.decision is Decision.PAUSE and self._worker.may_be_dependent():
            self._may_pause = False
            return super().judge(result)
        if ruling.decision is Decision.PRUNE:
            note(self._buffer, {attrs.REASON: ruling.reason})
        self.pause_reason = ruling.reason
        return ruling.decision

    def on_paused(self) -> None:
        self.pause_cost = self._times.on_paused(self.info.folder)
        self._buffer.abandoned = True
        self.stop_pausing(self._times.complaint)

    def stop_pausing(self, reason: str | None) -> None:
        if reason and self._worker.pausing.stop(reason):
            line = f"This study pauses no more trials: {reason}. --pause tries again."
            self._worker.supervisor.send(Notice(line))

    def publish(self, progress: LiveProgress) -> None:
        shown = self.amend_progress(progress) if self.amend_progress else progress
        self._worker.supervisor.send(shown, droppable=True)

    def on_progress(self) -> None:
        worker = self._worker
        epochs = max(self.epochs_done - self._inherited_epochs, 0)
        self._buffer.progress = epochs, sum(run.saved_step for run in self.runs)
        worker.supervisor.send(Progressed(*self._buffer.progress), droppable=True)
        if seconds := self._times.on_progress(self.epochs_done, has_run=bool(self.runs)):
            note(self._buffer, seconds)
        self.stop_pausing(self._times.complaint)
        worker.gpu_check.look(has_run=bool(self.runs))
        if self._sampling_lock:
            self._sampling_lock.end()

    # The objective's own calls of its trial.

    def check(self) -> None:
        # Within a run the tracker asks for itself, at moments when it can save first.
        is_in_run = any(run.is_open for run in self.runs)
        if self._buffer.in_objective and not is_in_run and self.should_interrupt():
            raise Interrupted

    def on_suggest(self, name: str, value: Any) -> None:
        super().on_suggest(name, value)
        output.note(output.parameter_line(name, value))
        if self._sampling_lock:
            self._sampling_lock.suggested(self._buffer.trial)

    def on_suggest_error(self, name: str, distribution: BaseDistribution) -> None:
        key, older = self._worker.joined.key, self._worker.joined.counts.total
        trials = self._worker.storage.get_all_trials(key.study_id, deepcopy=False)
        earlier = (trial for trial in trials if trial.number < older)
        if refusal := changed_space_refusal(key.name, name, distribution, earlier):
            self.refusal, self._buffer.abandoned = refusal, True
            raise Interrupted

    def resume_reports(self, step: float) -> dict[int, float]:
        """An objective that first reports at this step has resumed from a checkpoint of its own."""
        if self.runs or self.reports.state.done or attrs.FOLDS in self._buffer.trial.user_attrs:
            return {}
        kept = {at: value for at, value in self._buffer.earlier_reports.items() if at < step}
        self.reports.restore(kept.values())
        return kept

    def on_report(self, value: float) -> None:
        if self.runs:
            return
        if not self.reports.state.done:  # By now set_objective has said whose curve this is.
            directions = self._worker.joined.directions
            objective = attrs.known_objectives(self._buffer.trial, len(directions)).index(None)
            self.reports.state.stopping.direction = cast(Direction, directions[objective])
        progress = self.reports.report(value)
        self.on_progress()
        if progress:
            self.publish(progress)
            eta = None if progress.eta_seconds is None else round(progress.eta_seconds, 1)
            note(self._buffer, {attrs.EPOCH: self.epochs_done, attrs.ETA_SECONDS: eta})

    def _plain_reports(self) -> PlainReports:
        complete = self._worker.storage.known_trials(TrialState.COMPLETE)[-20:]
        seconds = [status.seconds for status in map(trial_status, complete) if status.seconds]
        return PlainReports(
            self.info.number,
            cast(Direction, self._worker.joined.directions[0]),
            epochs=max((len(trial.intermediate_values) for trial in complete), default=0),
            seconds=median(seconds) if seconds else None,
        )


def as_changes(user: Mapping[str, Any], system: Mapping[str, Any] | None = None) -> Changes:
    """Attributes to store. One whose value is ``None`` is left out."""
    own, others = (
        {key: store_json(value) for key, value in given.items() if value is not None}
        for given in (user, system or {})
    )
    return Changes(user_attrs=own, system_attrs=others)


def note(
    buffer: WriteBuffer, user: Mapping[str, Any], system: Mapping[str, Any] | None = None
) -> None:
    buffer.add(as_changes(user, system))
