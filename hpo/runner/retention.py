"""Checkpoint retention: the one rule for which trials' checkpoints are deleted."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from optuna.trial import TrialState

from ...storage import attrs, trial_folders
from ...storage.overview import Ranking
from ...storage.rows import study_rows
from ...storage.rows.trial_rows import list_trials, system_attr_values
from ...storage.sql.connection import Session
from ..study.config import StudyConfig

# This many failed trials keep their checkpoints, for `retry --resume`; or one for each worker,
# since a typo fails all the trials that were interrupted together.
KEEP_FAILED = 10


class CheckpointRetention:
    """A finished trial's rank can only get worse, so even an old ranking never dooms the best."""

    def __init__(self, study_id: int, folder: Path) -> None:
        self._study_id, self._folder = study_id, folder
        self._trimmed: set[int] = set()
        self._cleared: set[int] = set()
        # A slow file system must not delay the heartbeat.
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="trialyard-retention")

    def apply(self, session: Session, ranking: Ranking, workers: int) -> None:
        # Read each time: a runner that joins later may ask to keep more.
        stored = study_rows.system_attrs.get(session, self._study_id)
        keep = stored.get(attrs.SETTINGS, {}).get("keep_best", StudyConfig.keep_best)
        ordered = [*ranking.best, *ranking.others, *ranking.infeasible]
        outranked = set() if keep == "all" else set(ordered[max(keep, len(ranking.best)) :])
        failed = []
        for trial_id, number, state in list_trials(session, self._study_id):
            if number in self._cleared or not state.is_finished():
                continue
            if state is TrialState.FAIL:
                failed.append(number)
            elif keep != "all" and (trial_id in outranked or state is not TrialState.COMPLETE):
                self._cleared.add(number)
                self._pool.submit(trial_folders.drop_checkpoints, self._trial(number))
            elif number not in self._trimmed:
                self._trimmed.add(number)
                self._pool.submit(trial_folders.drop_resume_files, self._trial(number))
        if failed and keep != "all":
            retries = system_attr_values(session, self._study_id, attrs.RESUMES)
            needed = {of["number"] for state, of in retries if not state.is_finished()}
            done = (TrialState.COMPLETE, TrialState.PRUNED)
            taken_over = {of["number"] for state, of in retries if state in done}
            failed = [number for number in reversed(failed) if number not in needed]
            self._pool.submit(
                self._limit_failed, failed, taken_over, max(KEEP_FAILED, keep, workers)
            )

    def _limit_failed(self, newest_first: list[int], taken_over: set[int], room: int) -> None:
        for number in newest_first:
            folder = self._trial(number)
            is_of_use = trial_folders.has_checkpoint(folder) or trial_folders.has_set_aside(folder)
            if room and is_of_use and number not in taken_over:
                room -= 1
            else:
                self._cleared.add(number)
                trial_folders.drop_checkpoints(folder)

    def close(self, *, wait: bool) -> None:
        with suppress(RuntimeError):
            self._pool.shutdown(wait=wait, cancel_futures=not wait)

    def _trial(self, number: int) -> Path:
        return trial_folders.trial_folder(self._folder, number)
