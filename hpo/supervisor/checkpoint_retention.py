"""Freeing the disk of checkpoints that are no longer needed."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from optuna.trial import TrialState

from ...storage import attrs
from ...storage.files import trial_folders
from ...storage.rows import study_rows
from ...storage.rows.trial_reads import list_trials
from ...storage.sql.connection import Session
from ...storage.status.ranking import Ranking
from ..study.settings import Settings


class CheckpointRetention:
    """A finished trial's rank can only get worse, so even an old ranking never dooms the best."""

    def __init__(self, study_id: int, folder: Path) -> None:
        self._study_id, self._folder = study_id, folder
        self._trimmed: set[int] = set()
        self._cleared: set[int] = set()
        # A slow file system must not delay the heartbeat.
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="trialyard-retention")

    def apply(self, session: Session, ranking: Ranking) -> None:
        # Read each time: a runner that joins later may ask to keep more.
        stored = study_rows.system_attrs.get(session, self._study_id)
        keep = stored.get(attrs.SETTINGS, {}).get("keep_best", Settings.keep_best)
        ordered = [*ranking.best, *ranking.others, *ranking.infeasible]
        outranked = set() if keep == "all" else set(ordered[max(keep, len(ranking.best)) :])
        for trial_id, number, state in list_trials(session, self._study_id):
            if number in self._cleared or not state.is_finished():
                continue
            if keep != "all" and (trial_id in outranked or state is not TrialState.COMPLETE):
                self._cleared.add(number)
                self._pool.submit(trial_folders.drop_checkpoints, self._trial(number))
            elif number not in self._trimmed:
                self._trimmed.add(number)
                self._pool.submit(trial_folders.drop_resume_files, self._trial(number))

    def close(self, *, wait: bool) -> None:
        with suppress(RuntimeError):
            self._pool.shutdown(wait=wait, cancel_futures=not wait)

    def _trial(self, number: int) -> Path:
        return trial_folders.trial_folder(self._folder, number)
