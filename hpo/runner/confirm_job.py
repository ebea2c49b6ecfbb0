"""``trialyard confirm`` as a runner's job."""

from __future__ import annotations

import json
import sys
from collections import Counter
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from sqlalchemy.engine import URL

from ...observers.formatting import escape_controls
from ...storage.errors import StudyGone
from ...storage.optuna_storage import PATIENCE_SECONDS, database_of
from ...storage.sql.connection import Database
from ..analysis.confirmation import gather
from ..analysis.results import finite
from ..display.confirmation import conclusions, describe
from ..script.written_files import WrittenFiles, shown
from ..study.config import RunnerConfig, ScriptSettings, is_sweep_file
from ..study.confirm import queue_runs
from ..study.join import JoinedStudy
from ..study.locator import study_of_script
from .job import RunnerJob
from .pool import StopReason


class ConfirmJob(RunnerJob):
    def __init__(self, options: RunnerConfig, *, top: int, seeds: int, as_json: bool) -> None:
        super().__init__(options)
        self._top, self._seeds, self._as_json = top, seeds, as_json

    def followed(self, script: ScriptSettings) -> ScriptSettings:
        """The script's limits are its study's, and the code after its ``optimize`` is not run."""
        return ScriptSettings()

    def join(self, script: ScriptSettings) -> tuple[Database, JoinedStudy]:
        locator = study_of_script(self.options, script)
        key = locator.key
        study, self._plan = locator.write(
            lambda session: queue_runs(session, key, self.options, script, self._top, self._seeds)
        )
        notes = (*study.notes, *self._files_at_risk(study), *self._unseeded_sweep())
        return database_of(locator.opened), replace(study, notes=notes)

    def final_report(self, stop_reason: StopReason, study: JoinedStudy, url: URL) -> str:
        with closing(Database(url)) as database:
            try:
                found = database.read(
                    lambda session: gather(session, study.key.study_id, self._plan),
                    patience=PATIENCE_SECONDS,
                )
            except KeyError:
                raise StudyGone(study.key.name) from None
        if stop_reason is StopReason.FINISHED and not any(c.known for c in found.candidates):
            self.error_text = "No run gave a value. Mend the failures above, and confirm again."
        if not self._as_json:
            return describe(found)
        print(*conclusions(found), sep="\n", file=sys.stderr)
        return json.dumps([finite(asdict(each)) for each in found.candidates], indent=2)

    def _unseeded_sweep(self) -> list[str]:
        file = self.options.target.file
        if not is_sweep_file(file) or b"{seed}" in file.read_bytes().replace(b"\0", b""):
            return []
        return [
            "The sweep's command has no {seed}. If the program always uses the same seed, these "
            "runs will only repeat the study's."
        ]

    def _files_at_risk(self, study: JoinedStudy) -> list[str]:
        written = WrittenFiles(self.options.root / str(study.confirmed_folder)).news()
        paths = Counter(entry["path"] for entry in written if "trial" in entry)
        appended = {entry["path"] for entry in written} - paths.keys()
        shared = sorted({*appended, *(path for path, count in paths.items() if count > 1)})
        if not (shared and study.counts.waiting):
            return []
        names = ", ".join(shown(Path(path)) for path in shared[:3])
        return [
            escape_controls(
                f"Warning: the study's trials wrote to {names}, and so will these runs. To keep "
                "such files apart, put trial.number in their names."
            )
        ]
