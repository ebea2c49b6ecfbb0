"""``--baseline`` and ``--from``: the trials that a study starts with."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from optuna.trial import TrialState

from ...storage import attrs
from ...storage.optuna_private import FIXED_PARAMS
from ...storage.rows import study_rows
from ...storage.rows.trial_reads import read_in_order, read_study
from ...storage.rows.trial_writes import insert_trial
from ...storage.sql.connection import Session
from ...storage.status.ranking import rank
from ..errors import UsageError
from ..import_export.enqueue import parse_words, waiting_trial
from ..import_export.param_coercion import KnownParams
from ..policy.scheduler import EARLIER_SETTINGS
from .run_options import RunOptions


def baseline_of(options: RunOptions) -> dict[str, Any]:
    """The values get their types when the objective asks for them."""
    try:
        return parse_words(options.baseline, KnownParams(()))
    except UsageError as error:
        cause = str(error).replace(" A file needs --from.", "").partition(" For several trials")[0]
        raise UsageError(f"--baseline {cause}") from None


def find_earlier(session: Session, name: str, own_name: str) -> int:
    found = study_rows.find(session, name)
    if name == own_name:
        raise UsageError(f"--from {name!r} names this very study. Name the new one with --study.")
    if found is None:
        raise no_earlier_study(name)
    return found


def no_earlier_study(name: str) -> UsageError:
    return UsageError(
        f"--from {name!r} names no study in this database. `trialyard list` shows those there are."
    )


def queue_baseline(session: Session, study_id: int, params: dict[str, Any]) -> None:
    trials = read_study(session, study_id, curves=False)
    for trial in trials:
        is_same = trial.system_attrs.get(FIXED_PARAMS) == params
        if is_same and trial.user_attrs.get(attrs.BASELINE) and trial.state is not TrialState.FAIL:
            return
    trial = waiting_trial(params, {attrs.BASELINE: True, attrs.NO_PRUNE: True})
    insert_trial(session, study_id, trial, datetime.now())


def start_from(session: Session, study_id: int, own_name: str, name: str) -> list[str]:
    """Queue the earlier study's best settings. Returns notes for the user."""
    if study_rows.system_attrs.get(session, study_id).get(attrs.FROM) == name:
        return []
    ranking = rank(session, find_earlier(session, name, own_name))
    own = read_study(session, study_id, curves=False)
    known = [trial.system_attrs.get(FIXED_PARAMS) for trial in own]
    ids = [*ranking.best, *ranking.others][: 10 * EARLIER_SETTINGS]
    queued: list[dict[str, Any]] = []
    for earlier in read_in_order(session, ids, curves=False):
        if earlier.params not in queued and len(queued) < EARLIER_SETTINGS:
            queued.append(earlier.params)
            trial = waiting_trial(earlier.params, {attrs.FROM_TRIAL: earlier.number})
            if earlier.params not in known:
                insert_trial(session, study_id, trial, datetime.now())
    if not queued:
        return [
            f"Warning: study {name!r} has no complete trial, so none of its settings is queued."
        ]
    study_rows.system_attrs.set(session, study_id, attrs.FROM, name)
    return [f"Starting from study {name!r}: its best {len(queued)} settings come first."]
