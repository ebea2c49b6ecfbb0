"""The steps in which ``run`` and ``confirm`` differ: the set-up, joining, and the last words."""

from __future__ import annotations

import json
import os
import shlex
import sys
from contextlib import closing
from dataclasses import asdict, replace

import optuna
from optuna.trial import TrialState

from ...observers.formatting import escape_controls
from ...storage.errors import StudyGone
from ...storage.optuna_storage import TIMEOUT_SECONDS, Storage, database_of, reopen
from ...storage.rows.study_rows import listed_names
from ...storage.sql.connection import Database
from ...storage.sql.url import has_secret, shown, sqlite_file
from ..analysis.confirmation import gather
from ..analysis.results import finite, ranking_of
from ..analysis.study_results import StudyResults
from ..display.summary import conclusions, describe, summarize
from ..effects.files import written_files
from ..effects.undo import undo
from ..errors import UsageError
from ..study.config import RunnerConfig, ScriptSettings, hash_of_arguments
from ..study.confirm import queue_runs
from ..study.join import JoinedStudy, OtherSetUp, join
from ..study.locator import DATABASE_FILE, study_of_script
from ..study.run_record import RunRecord, SetUp
from ..study.source import changed_read_files, stored_code
from ..worker.messages import Joined, OptimizeCall
from .pool import StopReason

_GOES_ON = {
    StopReason.ELSEWHERE: "Other runners hold the remaining trials.",
    StopReason.STOPPED: "Stopped. The same command goes on with the study.",
}


class RunnerJob:
    """This class is ``run``'s."""

    can_retry = True
    """Whether ``retry`` knows its trials."""
    error_text: str | None = None
    """Set by ``final_report``, if the command is to fail after all."""

    def __init__(self, options: RunnerConfig) -> None:
        self.options = options

    def set_up(self) -> SetUp:
        record = RunRecord.to_resume(self.options)
        return SetUp(seed=record.seed, calls=tuple(record.calls))

    def join(self, call: OptimizeCall, seed: int | None) -> tuple[Database, JoinedStudy]:
        return join(call.options, call.script, call.index, seed)

    def followed(self, script: ScriptSettings) -> ScriptSettings:
        """Those of the script's settings that govern the runner once it has joined."""
        return script

    def after_runs(self, study: JoinedStudy) -> None:
        """The workers have ended, for whatever reason."""

    def final_report(self, stop_reason: StopReason, joined: Joined) -> str:
        if (file := sqlite_file(joined.url)) and not file.exists():
            raise StudyGone(joined.study.key.name)
        with closing(reopen(joined.url)) as storage:
            try:
                study = optuna.Study(joined.study.key.name, storage)
            except KeyError:
                raise StudyGone(joined.study.key.name) from None
            return self._report(stop_reason, joined, study, storage)

    def _report(
        self, why: StopReason, joined: Joined, study: optuna.Study, storage: Storage
    ) -> str:
        options, url, flags = joined.options, joined.url, []
        if (root := os.path.relpath(options.root)) != "runs":
            flags += ["--dir", root if not root.startswith("..") else str(options.root)]
        by_variable = options.storage and options.storage == os.environ.get("TRIALYARD_STORAGE")
        if not by_variable and sqlite_file(url) != options.root / DATABASE_FILE:
            flags += ["--storage", "URL" if has_secret(url) else shown(url)]
        if len(database_of(storage).read(listed_names, timeout=TIMEOUT_SECONDS)) > 1:
            flags += ["--study", study.study_name]
        can_confirm = len(study.directions) == 1 and options.target.file.is_file()
        has_best = bool(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]))
        names = [*["best"] * has_best, "dashboard", *["confirm"] * (can_confirm and has_best)]
        names.append("report")
        commands = (escape_controls(shlex.join(["trialyard", name, *flags])) for name in names)
        parts = [summarize(study).rstrip(), _GOES_ON.get(why), "\n  ".join(["Next:", *commands])]
        return "\n\n".join(filter(None, parts))


class ConfirmJob(RunnerJob):
    can_retry = False

    def __init__(
        self, options: RunnerConfig, set_up: SetUp, *, top: int, seeds: int, as_json: bool
    ) -> None:
        super().__init__(options)
        self._set_up, self._top, self._seeds, self._as_json = set_up, top, seeds, as_json

    def set_up(self) -> SetUp:
        return self._set_up

    def join(self, call: OptimizeCall, seed: int | None) -> tuple[Database, JoinedStudy]:
        options, script = call.options, call.script
        locator = study_of_script(options, script)
        key, stored = locator.key, locator.settings
        if stored and stored.set_up_seed != seed and not call.index:
            raise OtherSetUp(key.name, stored)
        code = stored_code(locator.opened.get_study_system_attrs(key.study_id))
        is_as_stored = stored and stored.arguments == hash_of_arguments(options)
        changes = script.code.differences(code) if code and script.code else []
        changes += changed_read_files(options.root / stored.folder) if stored else []
        if self._set_up.copies and is_as_stored and changes:
            raise UsageError(
                f"Changed since study {key.name!r} ran: {', '.join(changes[:5])}. Put that back, "
                "or name the FILE to confirm the settings on what is there now."
            )
        results = StudyResults.of(optuna.Study(key.name, locator.opened))
        if not results.has_one_objective:
            raise UsageError(
                f"Study {key.name!r} has several objectives, and confirm ranks by one. "
                "`trialyard replay TRIAL --seed N` trains any trial with another seed."
            )
        ranking_of(locator)  # It says why, if no trial is the best.
        chosen = results.best_settings(self._top)
        study, self._plan = locator.write(
            lambda session: queue_runs(session, key, options, script, chosen, self._seeds)
        )
        if len(chosen) < self._top:
            study = replace(
                study, notes=(*study.notes, "The study has no other setting to confirm.")
            )
        self._protected = written_files(options.root / str(study.confirmed_folder))
        return database_of(locator.opened), study

    def followed(self, script: ScriptSettings) -> ScriptSettings:
        """The script's limits are its study's, and the code after its ``optimize`` is not run."""
        return ScriptSettings()

    def after_runs(self, study: JoinedStudy) -> None:
        """Put back those of the study's files that its runs have overwritten."""
        undo((self.options.root / study.settings.folder).glob("trial-*"), only=self._protected)

    def _report(
        self, why: StopReason, joined: Joined, study: optuna.Study, storage: Storage
    ) -> str:
        found = database_of(storage).read(
            lambda session: gather(session, joined.study.key.study_id, self._plan),
            timeout=TIMEOUT_SECONDS,
        )
        if why is StopReason.FINISHED and not any(each.known for each in found.candidates):
            self.error_text = "No run gave a value. Mend the failures above, and confirm again."
        if not self._as_json:
            return describe(found)
        print(*conclusions(found), sep="\n", file=sys.stderr)
        return json.dumps([finite(asdict(each)) for each in found.candidates], indent=2)
