"""Freeing the disk of checkpoints that are no longer needed."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from optuna.trial import TrialState
from sqlalchemy import bindparam, select

from ...storage import attrs, folders, study_rows
from ...storage.database import Session, Statement
from ...storage.ranking import Ranking
from ...storage.tables import state_is, trials
from ..settings import Settings

_ENDED = Statement(
    select(trials.c.trial_id, trials.c.number, state_is(TrialState.COMPLETE)).where(
        trials.c.study_id == bindparam("study_id"),
        state_is(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL),
    )
)


class Sweeper:
    """A finished trial's rank can only get worse, so even an old ranking never dooms the best."""

    def __init__(self, study_id: int, folder: Path) -> None:
        self._study_id, self._folder = study_id, folder
        self._trimmed: set[int] = set()
        self._cleared: set[int] = set()
        # A slow file system must not delay the heartbeat.
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="trialyard-sweeper")

    def sweep(self, session: Session, ranking: Ranking) -> None:
        # Read each time: a runner that joins later may ask to keep more.
        stored = study_rows.system_attrs.get(session, self._study_id)
        keep = stored.get(attrs.SETTINGS, {}).get("keep_best", Settings.keep_best)
        ordered = [*ranking.best, *ranking.others, *ranking.infeasible]
        outranked = set() if keep == "all" else set(ordered[max(keep, len(ranking.best)) :])
        for trial_id, number, complete in session.all(_ENDED, study_id=self._study_id):
            if number in self._cleared:
                continue
            if keep != "all" and (trial_id in outranked or not complete):
                self._cleared.add(number)
                self._pool.submit(folders.drop_checkpoints, self._trial(number))
            elif number not in self._trimmed:
                self._trimmed.add(number)
                self._pool.submit(folders.drop_resume_files, self._trial(number))

    def close(self, *, wait: bool) -> None:
        with suppress(RuntimeError):
            self._pool.shutdown(wait=wait, cancel_futures=not wait)

    def _trial(self, number: int) -> Path:
        return folders.trial_folder(self._folder, number)
