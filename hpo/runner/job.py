"""The three steps in which ``run`` and ``confirm`` differ. Everything else is the supervisor's."""

from __future__ import annotations

from sqlalchemy.engine import URL

from ...storage.sql.connection import Database
from ..study.config import RunnerConfig, ScriptSettings
from ..study.join import JoinedStudy, join
from .banners import final_report
from .pool import StopReason


class RunnerJob:
    """This class is ``run``'s."""

    def __init__(self, options: RunnerConfig) -> None:
        self.options = options
        self.error_text: str | None = None
        """Set by ``final_report``, if the command is to fail after all."""

    def join(self, script: ScriptSettings) -> tuple[Database, JoinedStudy]:
        return join(self.options, script)

    def followed(self, script: ScriptSettings) -> ScriptSettings:
        """Those of the script's settings that govern the runner once it has joined."""
        return script

    def final_report(self, stop_reason: StopReason, study: JoinedStudy, url: URL) -> str:
        return final_report(stop_reason, study, url, self.options)
