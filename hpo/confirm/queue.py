"""Queueing the runs of a ``confirm``.

They are the trials of a second study, which ``list`` leaves out. So they get all that any trial
gets (leases, resume, logs, the live view), and the confirmed study stays as it is.
"""

from __future__ import annotations

import hashlib
from dataclasses import asdict, replace
from datetime import datetime

from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.files.trial_folders import study_folder_name
from ...storage.rows import study_identity, study_rows
from ...storage.rows.study_identity import StudyKey
from ...storage.rows.trial_reads import read_study
from ...storage.rows.trial_writes import insert_trial
from ...storage.snapshots import Budget
from ...storage.sql.connection import Session
from ...storage.status.overview import count_trials
from ...trials.seeding import trial_seed
from ..display.styled_text import counted
from ..import_export.enqueue import waiting_trial
from ..study.changed_question import what_changed
from ..study.join import JoinedStudy
from ..study.run_options import RunOptions
from ..study.script_settings import ScriptSettings
from ..study.settings import Settings, first_settings
from .candidates import best_settings
from .plan import ConfirmPlan, plans_of


def queue_runs(
    session: Session,
    key: StudyKey,
    options: RunOptions,
    script: ScriptSettings,
    top: int,
    seeds: int,
) -> tuple[JoinedStudy, ConfirmPlan]:
    """In one transaction. Runs that have ended, or are queued already, are not queued again."""
    study_identity.read_budget(session, key, lock=True)
    chosen = best_settings(session, key, top)
    best = [trial for trial, _ in chosen]
    key = study_identity.register(session, key.study_id)
    theirs = study_rows.system_attrs.get(session, key.study_id)
    original = Settings.load(theirs)
    base_seed = original.seed if original else 0
    asked = replace(options, sampler="random", pruner="none", seed=base_seed)
    settings = first_settings(asked, script, folder="")
    own = _study_of_runs(session, key, options.target.stem, settings)
    earlier = Settings.load(study_rows.system_attrs.get(session, own.study_id))
    settings = replace(
        settings,
        folder=earlier.folder
        if earlier
        else study_folder_name(f"{key.name[:50]}-confirm", own.uuid),
        keep_best=options.keep_best or (earlier or settings).keep_best,
    )
    plan = ConfirmPlan(
        study=key.uuid,
        script=options.target.stem,
        candidates=[
            {"number": t.number, "params": t.params, "value": value} for t, value in chosen
        ],
        # No trial has a negative number, so the study has used none of these.
        seeds=[trial_seed(base_seed, -1 - index) for index in range(seeds)],
        asked_at=session.now(),
    )
    _queue_missing(session, own, plan, best, count_trials(session, key.study_id).total)

    counts = count_trials(session, own.study_id)
    budget = Budget(trials=counts.total - counts.failed)
    stored = {name: value for name, value in theirs.items() if name == attrs.METRIC_NAMES}
    stored |= {attrs.SETTINGS: settings.stored(), attrs.BUDGET: asdict(budget)}
    for name, value in (stored | {attrs.CONFIRMATION: plan.stored()}).items():
        study_rows.system_attrs.set(session, own.study_id, name, value)
    for name, value in study_rows.user_attrs.get(session, key.study_id).items():
        study_rows.user_attrs.set(session, own.study_id, name, value)
    notes = [
        f"Confirming study {key.name!r}: {counted(len(best), 'setting')} on "
        f"{counted(seeds, 'seed')}, {counted(counts.running + counts.waiting, 'run')} to train.",
        *_shortage(best, top),
        *_changes(options, settings, original),
    ]
    joined = JoinedStudy(
        key=own,
        directions=tuple(d.name.lower() for d in study_rows.directions_of(session, own.study_id)),
        settings=settings,
        budget=budget,
        joined_at=plan.asked_at,
        notes=tuple(notes),
        counts=counts,
        confirmed_folder=(original or settings).folder,
    )
    return joined, plan


def _study_of_runs(session: Session, key: StudyKey, script: str, settings: Settings) -> StudyKey:
    """Another file or function, or other arguments, ask another question and share no runs."""
    question = script, settings.function, settings.arguments
    for study_id, plan in plans_of(session, key).items():
        stored = Settings.load(study_rows.system_attrs.get(session, study_id))
        if stored and (plan.script, stored.function, stored.arguments) == question:
            study_rows.name_of(session, study_id, lock=True)
            return study_identity.register(session, study_id)
    mark = hashlib.sha256(repr((key.uuid, question)).encode()).hexdigest()[:6]
    directions = study_rows.directions_of(session, key.study_id)
    study_id, _ = study_rows.create(session, f"{key.name[:490]}-confirm-{mark}", directions)
    return study_identity.register(session, study_id)


def _queue_missing(
    session: Session, own: StudyKey, plan: ConfirmPlan, best: list[FrozenTrial], study_size: int
) -> None:
    present = {
        (run.user_attrs.get(attrs.CONFIRMS), run.user_attrs.get(attrs.SEED))
        for run in read_study(session, own.study_id, curves=False)
        if run.state is not TrialState.FAIL
    }
    # Past the study's own numbers, since many objectives name their files by `trial.number`.
    first_number = (study_size // 1000 + 1) * 1000
    for seed in plan.seeds:  # Seed by seed, so that whatever has ended can be compared.
        for trial in (trial for trial in best if (trial.number, seed) not in present):
            noted = {attrs.CONFIRMS: trial.number, attrs.SEED: seed, attrs.NO_PRUNE: True}
            run = waiting_trial(trial.params, attrs.users_own(trial.user_attrs) | noted)
            insert_trial(session, own.study_id, run, datetime.now(), first_number=first_number)


def _shortage(best: list[FrozenTrial], top: int) -> list[str]:
    pruned = ", ".join(str(trial.number) for trial in best if trial.state is TrialState.PRUNED)
    notes = [f"Too few trials are complete, so the best pruned ones take part: {pruned}."]
    return notes * bool(pruned) + ["The study has no other setting to confirm."] * (len(best) < top)


def _changes(options: RunOptions, now: Settings, original: Settings | None) -> list[str]:
    name, why = options.target.file.name, "so its values may not compare"
    if original is None:
        return []
    if original.ranks not in (None, now.ranks):
        return [f"Warning: the study ran with --nproc-per-trial {original.ranks}, {why}. Add that."]
    if change := what_changed(original, now):
        return [f"Warning: the study ran {name} with {change}, {why}."]
    if original.fingerprint != now.fingerprint:
        return [f"Warning: {name} has changed since the study ran, {why}."]
    return []
