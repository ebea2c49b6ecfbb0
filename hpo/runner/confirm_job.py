"""``trialyard confirm`` as a runner's job."""

from __future__ import annotations

import json
import sys
from contextlib import closing
from dataclasses import asdict, replace

from ...storage.errors import StudyGone
from ...storage.optuna_storage import TIMEOUT_SECONDS, database_of
from ...storage.sql.connection import Database
from ..analysis.confirmation import gather
from ..analysis.results import finite
from ..display.confirmation import conclusions, describe
from ..effects.files import undo, written_files
from ..errors import UsageError
from ..study.config import RunnerConfig, ScriptSettings, hash_of_arguments, is_sweep_file
from ..study.confirm import queue_runs
from ..study.join import JoinedStudy, OtherSetUp
from ..study.locator import study_of_script
from ..study.run_record import RecordedCall, SetUp
from ..study.source import read_source, stored_code
from ..worker.messages import Joined, OptimizeCall
from .job import RunnerJob
from .pool import StopReason


class ConfirmJob(RunnerJob):
    def __init__(
        self, options: RunnerConfig, set_up: SetUp, *, top: int, seeds: int, as_json: bool
    ) -> None:
        super().__init__(options)
        self._again, self._top, self._seeds, self._as_json = set_up, top, seeds, as_json

    def set_up(self) -> SetUp:
        return self._again

    def followed(self, script: ScriptSettings) -> ScriptSettings:
        """The script's limits are its study's, and the code after its ``optimize`` is not run."""
        return ScriptSettings()

    def join(self, call: OptimizeCall, seed: int | None) -> tuple[Database, JoinedStudy]:
        options, script = call.options, call.script
        locator = study_of_script(options, script)
        key, stored = locator.key, locator.settings
        if stored and stored.set_up_seed != seed and not call.index:
            raise OtherSetUp(stored.set_up_seed, RecordedCall(study=key.name, folder=stored.folder))
        code = stored_code(locator.opened.get_study_system_attrs(key.study_id))
        is_as_stored = (
            self._again.copies and stored and stored.arguments == hash_of_arguments(options)
        )
        if is_as_stored and code and script.code and (changes := script.code.differences(code)):
            raise UsageError(
                f"Changed since study {key.name!r} ran: {', '.join(changes[:5])}. Put that back, "
                "or name the FILE to confirm the settings on what is there now."
            )
        study, self._plan = locator.write(
            lambda session: queue_runs(session, key, options, script, self._top, self._seeds)
        )
        self._protected = written_files(options.root / str(study.confirmed_folder))
        notes = (*study.notes, *self._unseeded_sweep())
        return database_of(locator.opened), replace(study, notes=notes)

    def after_runs(self, study: JoinedStudy) -> None:
        """Put back those of the study's files that its runs have overwritten."""
        undo((self.options.root / study.settings.folder).glob("trial-*"), only=self._protected)

    def final_report(self, stop_reason: StopReason, joined: Joined) -> str:
        study = joined.study
        with closing(Database(joined.url)) as database:
            try:
                found = database.read(
                    lambda session: gather(session, study.key.study_id, self._plan),
                    timeout=TIMEOUT_SECONDS,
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
        if not is_sweep_file(file) or b"{seed}" in read_source(file).replace(b"\0", b""):
            return []
        return [
            "The sweep's command has no {seed}. If the program always uses the same seed, these "
            "runs will only repeat the study's."
        ]
