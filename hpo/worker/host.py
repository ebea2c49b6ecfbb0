"""What a worker does for the runs of its trial, and for a plain objective's reports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...storage import attrs
from ...storage.rows.trial_rows import Changes
from ...storage.snapshots import LiveProgress
from ...storage.sql.encoding import store_json
from ...storage.write_buffer import WriteBuffer
from ...trials.context import Decision, EpochResult, TrialContext, TrialInfo
from ..pausing import Pausing
from ..ranks.leader import Leader
from .messages import Progressed
from .observed_trial import ObservedTrial
from .plain_reports import PlainReports
from .supervisor_connection import SupervisorConnection


class WorkerHost(TrialContext):
    draws_progress = True
    info: TrialInfo

    def __init__(
        self,
        info: TrialInfo,
        supervisor: SupervisorConnection,
        buffer: WriteBuffer,
        reports: PlainReports,
        after_progress: Callable[[], None],
        pausing: Pausing,
        may_pause: bool,
        leader: Leader | None,
    ) -> None:
        super().__init__(info, leader)
        self._leader = leader
        self.reports = reports
        self.pause_reason: str | None = None
        self.is_paused = False
        self._pausing, self._may_pause = pausing, may_pause
        self._epochs_heard: int | None = None
        # A failed trial whose checkpoint this one took over has paid for these.
        self._inherited_epochs = buffer.trial.system_attrs.get(attrs.RESUMES, {}).get("epochs", 0)
        self._supervisor, self._buffer, self._after_progress = supervisor, buffer, after_progress

    @property
    def epochs_done(self) -> int:
        return super().epochs_done if self.runs else self.reports.state.done

    def should_interrupt(self) -> bool:
        if self._supervisor.should_interrupt(self._buffer):
            self._buffer.abandoned = True
            if self._leader:
                self._leader.tell_to_leave()
        return self._buffer.abandoned

    def stock(self, trial: Any) -> Any:
        return trial.stock if isinstance(trial, ObservedTrial) else trial

    def judge(self, result: EpochResult) -> Decision:
        trial, run = self._buffer.trial, result.run
        if not ((self._may_pause and run.can_pause) or trial.user_attrs.get(attrs.NO_PRUNE)):
            return super().judge(result)
        was_just_resumed = trial.system_attrs.get(attrs.PAUSED_AT) == run.done
        if was_just_resumed or trial.user_attrs.get(attrs.NO_PRUNE):
            return Decision.CONTINUE
        decision = self._pausing.on_result(trial)
        if decision.decision is Decision.PRUNE and decision.reason:
            self._buffer.add(Changes(user_attrs={attrs.REASON: store_json(decision.reason)}))
        self.pause_reason = decision.reason
        return decision.decision

    def on_paused(self) -> None:
        self.is_paused = self._buffer.abandoned = True

    def publish(self, progress: LiveProgress) -> None:
        self._supervisor.send(progress, droppable=True)

    def on_progress(self) -> None:
        epochs = max(self.epochs_done - self._inherited_epochs, 0)
        self._buffer.progress = epochs, sum(run.saved_step for run in self.runs)
        self._supervisor.send(Progressed(*self._buffer.progress), droppable=True)
        if self._epochs_heard is None:
            self._pausing.lap("resume" if self.epochs_done else "start")
        elif self.epochs_done > self._epochs_heard:
            self._pausing.lap("epoch")
        self._epochs_heard = self.epochs_done
        self._after_progress()
