"""Creating a study, or joining it, in one transaction: a refusal leaves nothing behind."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import FIXED_PARAMS
from ...storage.optuna_storage import PATIENCE_SECONDS
from ...storage.overview import count_trials, rank
from ...storage.queue.claims import epochs_spent
from ...storage.rows import study_rows
from ...storage.rows.study_rows import StudyKey
from ...storage.rows.trial_cache import StudyCache, as_states
from ...storage.rows.trial_rows import insert_trial, read_in_order, read_study
from ...storage.snapshots import Budget, Counts
from ...storage.sql.connection import Database, Session
from ...storage.sql.encoding import store_json
from ...storage.sql.schema import open_database
from ...storage.sql.url import parse_url, sqlite_file, sqlite_url
from ...storage.trial_folders import study_folder_name
from ..errors import UsageError
from ..policy.history import EARLIER_SETTINGS
from .compatibility import old_answer_refusal, what_changed
from .config import (
    RunnerConfig,
    ScriptSettings,
    StudyConfig,
    check_directions,
    first_settings,
    joined_settings,
    raised_budget,
)
from .enqueue import parse_words, waiting_trial
from .locator import DATABASE_FILE
from .param_values import KnownParams


@dataclass(frozen=True, kw_only=True)
class JoinedStudy:
    key: StudyKey
    directions: tuple[str, ...]
    settings: StudyConfig
    budget: Budget
    joined_at: float
    """By the database's clock."""
    notes: tuple[str, ...]
    counts: Counts = field(default_factory=Counts)
    """Of its trials, as this runner joined it."""
    before: tuple[StudyConfig, Budget] | None = None
    """What it held until then, if a runner had joined it before."""
    refusal_if_idle: str | None = None
    """What to say if no trial turns out to be left, as in a grid that is exhausted."""
    confirmed_folder: str | None = None
    """If it holds the runs of ``confirm``: the folder of the study that they confirm."""


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def check_writable(root: Path) -> None:
    """Without making the folder: the command may still be refused."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(root)).close()
    except OSError as error:
        raise UsageError(
            f"Cannot write to {root}: {error.strerror}. Choose another folder with --dir."
        ) from None


def join(options: RunnerConfig, script: ScriptSettings) -> tuple[Database, JoinedStudy]:
    name = options.study or script.study or options.target.stem
    check_study_name(name)
    storage = options.storage or script.storage
    url = parse_url(storage) if storage else sqlite_url(options.root / DATABASE_FILE)
    file = sqlite_file(url)
    if file and not file.exists() and not (options.directions or script.directions):
        raise needs_direction(name)
    if file and not file.exists() and options.from_study:
        raise no_earlier_study(options.from_study)
    baseline_of(options)
    database = open_database(url)
    return database, database.write(
        lambda session: _join(session, name, options, script), patience=PATIENCE_SECONDS
    )


def _join(
    session: Session, name: str, options: RunnerConfig, script: ScriptSettings
) -> JoinedStudy:
    wanted = [StudyDirection[word.upper()] for word in options.directions or script.directions]
    study_id, created = study_rows.create(session, name, wanted)
    if created and not wanted:
        raise needs_direction(name)
    key = study_rows.register(session, study_id)
    system_attrs = study_rows.system_attrs.get(session, study_id)
    if attrs.CONFIRMATION in system_attrs:
        raise UsageError(
            f"Study {name!r} holds the runs of `trialyard confirm`. Choose another --study."
        )
    stored = StudyConfig.load(system_attrs)
    folder = study_folder_name(name, key.uuid)
    if stored is None:
        settings = first_settings(options, script, folder)
    else:
        settings = joined_settings(name, stored, options, script)
        if not settings.folder.endswith(key.uuid[:8]):  # It is a copy of another study.
            settings = replace(settings, folder=folder)
    directions = tuple(d.name.lower() for d in study_rows.directions_of(session, study_id))
    check_directions(name, directions, settings.flags, options, script)

    trials = options.trials if "trials" in settings.flags else script.trials
    old_budget = study_rows.read_budget(session, key)
    budget, notes = raised_budget(old_budget, Budget(trials=trials, epochs=options.total_epochs))
    if options.baseline:
        queue_baseline(session, study_id, baseline_of(options))
    if options.from_study:
        notes += start_from(session, study_id, name, options.from_study)
    if stored is None or stored.fingerprint != settings.fingerprint:
        _apply_script(session, study_id, script, len(directions))
    counts, refusal = count_trials(session, study_id), None
    has_all_trials = budget.trials is not None and counts.done >= budget.trials
    if stored and (change := what_changed(stored, settings)):
        if script.has_study and not (options.study or script.study):
            refusal = old_answer_refusal(name, change)
        if has_all_trials or (budget.epochs and epochs_spent(session, key) >= budget.epochs):
            if refusal:
                raise UsageError(refusal)
            settings = replace(settings, arguments=stored.arguments, function=stored.function)
        notes.append(
            f"Warning: the command has changed: study {name!r} last ran {options.target.file.name} "
            f"with {change}. Its trials may not be comparable; --study starts another."
        )
    elif stored and stored.fingerprint != settings.fingerprint:
        notes.append(
            f"Warning: {options.target.file.name} or its arguments have changed since study "
            f"{name!r} last ran. Its trials may not be comparable; --study starts another."
        )
    _store(session, study_id, settings, budget)
    if has_all_trials:
        notes.append("The study has all its trials. For more, raise --trials or choose a --study.")
    if script.asked_to_delete and not created:
        notes.append(
            f"The script's deletion was passed over, so that study {name!r} goes on. "
            "`trialyard delete` removes it."
        )
    return JoinedStudy(
        key=key,
        directions=directions,
        settings=settings,
        budget=budget,
        joined_at=session.now(),
        notes=tuple(notes),
        counts=counts,
        before=(stored, old_budget) if stored else None,
        refusal_if_idle=refusal,
    )


def undo_joining(session: Session, study: JoinedStudy) -> bool:
    """For a refusal that comes late. It does nothing, and says so, if a trial has ended since."""
    study_id = study.key.study_id
    study_rows.read_budget(session, study.key, lock=True)
    is_unchanged = count_trials(session, study_id).done == study.counts.done
    if is_unchanged and study.before:
        settings, budget = study.before
        _store(session, study_id, replace(settings, folder=study.settings.folder), budget)
    return is_unchanged


def _store(session: Session, study_id: int, settings: StudyConfig, budget: Budget) -> None:
    study_rows.system_attrs.set(session, study_id, attrs.SETTINGS, settings.stored())
    study_rows.system_attrs.set(session, study_id, attrs.BUDGET, asdict(budget))


def _apply_script(session: Session, study_id: int, script: ScriptSettings, objectives: int) -> None:
    """What the script did to its study before ``optimize``, now done once to the real one."""
    for key, value in script.user_attrs.items():
        study_rows.user_attrs.set(session, study_id, key, value)
    if len(script.metric_names) == objectives:
        study_rows.system_attrs.set(session, study_id, attrs.METRIC_NAMES, script.metric_names)
    for trial in _not_yet_in_study(session, study_id, script.added_trials):
        insert_trial(session, study_id, trial, datetime.now())


def _not_yet_in_study(
    session: Session, study_id: int, trials: Sequence[FrozenTrial]
) -> list[FrozenTrial]:
    if not trials:
        return []
    cache, every = StudyCache(study_id), as_states(None)
    cache.refresh(session, every)
    present = set(map(_identity, cache.trials(every)))
    return [trial for trial in trials if _identity(trial) not in present]


def _identity(trial: FrozenTrial) -> str:
    queued = trial.state is TrialState.WAITING or FIXED_PARAMS in trial.system_attrs
    params = trial.system_attrs.get(FIXED_PARAMS, trial.params)
    return store_json([queued, sorted(params.items())])


def check_study_name(name: str) -> None:
    is_text = name == name.encode(errors="replace").decode()
    if len(name) > study_rows.MAX_NAME_LENGTH or "\0" in name or not is_text:
        raise UsageError(
            f"A study's name is text of at most {study_rows.MAX_NAME_LENGTH} characters. "
            "Choose another with --study."
        )


def needs_direction(name: str) -> UsageError:
    return UsageError(
        f"Study {name!r} is new, and a direction is never guessed. "
        "Add --direction minimize or --direction maximize."
    )


# ``--baseline`` and ``--from``: the trials that a study starts with.


def baseline_of(options: RunnerConfig) -> dict[str, Any]:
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
