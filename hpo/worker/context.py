"""What a worker does while the objective runs: it follows its progress, and judges each epoch."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any, cast

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import latest
from ...storage.overview import trial_status
from ...storage.rows.trial_rows import Changes
from ...storage.snapshots import LiveProgress
from ...storage.sql.encoding import store_attrs
from ...storage.trial_folders import has_checkpoint
from ...storage.write_buffer import WriteBuffer
from ...trials.context import Decision, EpochResult, Interrupted, TrialContext, TrialInfo
from ...trials.early_stopping import Direction, EarlyStopping
from ...trials.observer_list import live_progress
from ...trials.state import RunState
from ..pausing import TrialTimes
from ..study.param_values import changed_space_refusal
from . import output
from .messages import Progressed
from .observed_trial import WorkerTrial
from .samplers import SamplingLock

if TYPE_CHECKING:
    from .worker import Worker


class WorkerContext(TrialContext):
    draws_progress = True
    info: TrialInfo

    def __init__(self, info: TrialInfo, worker: Worker, buffer: WriteBuffer) -> None:
        super().__init__(info, worker.leader)
        self._worker, self._buffer = worker, buffer
        self.caches = worker.variables.caches
        self.pause_reason: str | None = None
        self.pause_cost: dict[str, float] | None = None
        """Set once the trial is saved for a pause."""
        self.refusal: str | None = None
        complete = worker.storage.known_trials(TrialState.COMPLETE)[-20:]
        self.reports = PlainReports(buffer, worker.joined.directions, complete)
        self._times = TrialTimes(worker.pausing, buffer.trial)
        self._may_pause = worker.pausing.is_on and not worker.spec.has_callbacks
        # One that was queued whole may never draw its parameters. One with a checkpoint of its own
        # may skip some.
        is_whole = buffer.lease.attempt == 1 and buffer.trial.params
        if is_whole or (buffer.earlier_reports and not has_checkpoint(info.folder)):
            self.drawn = dict.fromkeys(buffer.trial.params)
        self._may_pause &= not is_whole
        is_checked = attrs.PAUSED_AT in buffer.trial.system_attrs and not worker.options.independent
        if is_checked and (file := worker.files.overwritten_by_another()):
            self.why_start_again = f"another trial has written {file} during its pause"
        self._sampling_lock: SamplingLock | None = None
        if buffer.sampling:
            others = [t for t in worker.storage.known_trials() if t.number != info.number]
            release = partial(worker.queue.release_sampling_lock, buffer)
            self._sampling_lock = SamplingLock(worker.study.sampler, others, release)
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
        return trial.stock if isinstance(trial, WorkerTrial) else trial

    def store_attrs(self, trial: Any, values: Mapping[str, Any]) -> None:
        """All at once: through Optuna, an epoch's ten would cost as much as the rest of it."""
        if isinstance(trial, WorkerTrial) and not self._worker.queue.thread.is_absent:
            latest(trial).user_attrs.update(values)
            self._buffer.add(as_changes(values))
        else:
            super().store_attrs(trial, values)

    def judge(self, result: EpochResult) -> Decision:
        stored, run = self._buffer.trial, result.run
        was_just_resumed = stored.system_attrs.get(attrs.PAUSED_AT) == run.done
        if was_just_resumed or stored.user_attrs.get(attrs.NO_PRUNE):
            return Decision.CONTINUE
        if not (self._may_pause and run.can_pause):
            return super().judge(result)
        ruling = self._worker.pausing.on_result(stored)
        if ruling.decision is Decision.PAUSE and self._worker.may_be_dependent():
            self._may_pause = False
            return super().judge(result)
        if ruling.decision is Decision.PAUSE and self._needs_first_result():
            return Decision.CONTINUE
        if ruling.decision is Decision.PRUNE:
            self._buffer.add(as_changes({attrs.REASON: ruling.reason}))
        self.pause_reason = ruling.reason
        return ruling.decision

    def _needs_first_result(self) -> bool:
        """Asking for the study's best trial raises until there is one."""
        is_asked = self._worker.variables.code.asks_for_the_best
        return is_asked and not self._worker.study.get_trials(False, (TrialState.COMPLETE,))

    def on_paused(self) -> None:
        self._buffer.abandoned = True
        self.pause_cost = self._times.on_paused(self.info.folder)

    def stop_pausing(self, reason: str) -> None:
        self._worker.pausing.stop(reason)

    def publish(self, progress: LiveProgress) -> None:
        shown = self.amend_progress(progress) if self.amend_progress else progress
        self._worker.supervisor.show_progress(shown)

    def on_progress(self) -> None:
        worker, buffer, has_run = self._worker, self._buffer, bool(self.runs)
        # A failed trial whose checkpoint this one took over has paid for these.
        inherited = buffer.trial.system_attrs.get(attrs.RESUMES, {}).get("epochs", 0)
        buffer.progress = max(self.epochs_done - inherited, 0), sum(r.saved_step for r in self.runs)
        if any(buffer.progress) and not (has_run and self.runs[-1].is_held):
            # In case of a crash, which counts against the trial unless it has made progress.
            worker.supervisor.send(Progressed(*buffer.progress), droppable=True)
        if seconds := self._times.on_progress(self.epochs_done, has_run=has_run):
            buffer.add(as_changes(seconds))
        worker.gpu_check.look(has_run=has_run)
        if self._sampling_lock:
            self._sampling_lock.end()

    # The objective's own calls of its trial.

    def check(self) -> None:
        """Raises ``Interrupted`` if the objective must not go on."""
        # Within a run the tracker asks for itself, at moments when it can save first.
        is_in_run = any(run.is_open for run in self.runs)
        if is_in_run or isinstance(sys.exception(), Interrupted):  # A `finally` is left to finish.
            return
        if self._buffer.in_objective and self.should_interrupt():
            raise Interrupted

    def on_suggest(self, name: str, value: Any) -> None:
        output.note(output.parameter_line(name, value))
        if self._sampling_lock:
            self._sampling_lock.suggested(self._buffer.trial)

    def refuse_changed_space(self, name: str, distribution: BaseDistribution) -> None:
        """Drawing this has failed. If that is since an earlier run had other choices, stop."""
        key, older = self._worker.joined.key, self._worker.joined.counts.total
        trials = self._worker.storage.get_all_trials(key.study_id, deepcopy=False)
        earlier = (trial for trial in trials if trial.number < older)
        if refusal := changed_space_refusal(key.name, name, distribution, earlier):
            self.refusal, self._buffer.abandoned = refusal, True
            raise Interrupted

    def on_report(self, value: float) -> None:
        progress = self.reports.add(value)
        self.on_progress()
        if progress:
            self.publish(progress)
            eta = None if progress.eta_seconds is None else round(progress.eta_seconds, 1)
            self._buffer.add(as_changes({attrs.EPOCH: self.epochs_done, attrs.ETA_SECONDS: eta}))


class PlainReports:
    """Counts the ``trial.report`` calls of a plain objective as epochs, for the live view."""

    def __init__(
        self, buffer: WriteBuffer, directions: tuple[str, ...], complete: list[FrozenTrial]
    ) -> None:
        """It expects to take as many epochs and seconds as the ``complete`` trials did."""
        self._buffer, self._directions, self._shown_at = buffer, directions, 0.0
        seconds = [status.seconds for status in map(trial_status, complete) if status.seconds]
        self._usual_seconds = median(seconds) if seconds else None
        self.state = RunState(0, EarlyStopping(), "value")
        usual_epochs = max((len(trial.intermediate_values) for trial in complete), default=0)
        self.state.set_open_ended(None, usual_epochs)
        self._epoch = self.state.begin_epoch()

    def resume(self, step: float) -> dict[int, float]:
        """Before a report: those of an earlier attempt that are to come before it.

        An objective that first reports at this step has resumed from a checkpoint of its own.
        """
        state, trial = self.state, self._buffer.trial
        if state.done:
            return {}
        known = attrs.known_objectives(trial, len(self._directions))  # By now all but the curve's.
        objective = known.index(None) if None in known else 0
        state.stopping.direction = cast(Direction, self._directions[objective])
        earlier = {} if attrs.FOLDS in trial.user_attrs else self._buffer.earlier_reports
        kept = {at: value for at, value in earlier.items() if at < step}
        for epoch, value in enumerate(kept.values(), start=1):
            state.add_report(epoch, value)
        state.done = state.eta.done = len(kept)
        self._epoch.number = state.done + 1
        return kept

    def add(self, value: float) -> LiveProgress | None:
        """Returns the progress to show, unless reports come too quickly for that."""
        self._epoch.value = value
        self.state.add(self._epoch)
        self._epoch = self.state.begin_epoch()
        if self.state.done >= 100 and time.monotonic() - self._shown_at < 0.25:
            return None
        self._shown_at = time.monotonic()
        return self.progress()

    def progress(self) -> LiveProgress:
        progress, done = self.state.progress(self._epoch), self.state.done
        eta, usual = progress.eta_seconds if done else self._usual_seconds, self._usual_seconds
        if done == 1 and progress.epochs and eta and usual:  # That epoch holds the trial's set-up.
            eta = min(eta, usual * (1 - 1 / progress.epochs))
        number = self._buffer.lease.number
        return live_progress(
            progress, trial=number, epochs_no_improve=None, eta_seconds=eta or None
        )


def as_changes(user: Mapping[str, Any], system: Mapping[str, Any] | None = None) -> Changes:
    """Attributes to store. One whose value is ``None`` is left out."""
    own, others = ({k: v for k, v in (d or {}).items() if v is not None} for d in (user, system))
    return Changes(user_attrs=store_attrs(own), system_attrs=store_attrs(others))
