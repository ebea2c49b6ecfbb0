"""What a worker does for the runs of its trial, and for a plain objective's reports."""

from __future__ import annotations

from collections.abc import Callable

from ...storage import attrs
from ...storage.snapshots import LiveProgress
from ...storage.worker.write_buffer import WriteBuffer
from ...trials.context import Host, TrialInfo
from ...trials.report_driver import ReportDriver
from ..ipc.messages import Progressed
from .supervisor_connection import SupervisorConnection


class WorkerHost(Host):
    draws_progress = True

    def __init__(
        self,
        info: TrialInfo,
        supervisor: SupervisorConnection,
        buffer: WriteBuffer,
        reports: ReportDriver,
        after_progress: Callable[[], None],
    ) -> None:
        super().__init__(info)
        self.reports = reports
        # A failed trial whose checkpoint this one took over has paid for these.
        self._inherited_epochs = buffer.trial.system_attrs.get(attrs.RESUMES, {}).get("epochs", 0)
        self._supervisor, self._buffer, self._after_progress = supervisor, buffer, after_progress

    @property
    def epochs_done(self) -> int:
        return super().epochs_done if self.runs else self.reports.state.done

    def must_leave(self) -> bool:
        if self._supervisor.must_leave(self._buffer):
            self._buffer.abandoned = True
        return self._buffer.abandoned

    def publish(self, progress: LiveProgress) -> None:
        self._supervisor.send(progress, droppable=True)

    def on_progress(self) -> None:
        epochs = max(self.epochs_done - self._inherited_epochs, 0)
        self._buffer.progress = epochs, sum(run.saved_step for run in self.runs)
        self._supervisor.send(Progressed(*self._buffer.progress), droppable=True)
        self._after_progress()
