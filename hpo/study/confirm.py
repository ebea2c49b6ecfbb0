"""What a ``confirm`` was asked to train. It is stored with the study that holds its runs."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import counted
from ...storage import attrs
from ...storage.overview import count_trials
from ...storage.rows import study_rows
from ...storage.rows.study_rows import StudyKey
from ...storage.rows.trial_rows import insert_trial, read_study
from ...storage.snapshots import Budget
from ...storage.sql.connection import Session
from ...storage.trial_folders import study_folder_name
from ...trials.seeding import trial_seed
from ..errors import UsageError
from .config import RunnerConfig, ScriptSettings, StudyConfig, check_version, is_sweep_file
from .copies import read_source
from .enqueue import waiting_trial
from .join import JoinedStudy, first_settings
from .source import describe, of_older_code, what_changed

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ConfirmPlan:
    study: str
    """The UUID of the study that is confirmed."""
    script: str
    """The name of the file that is run, without its ending."""
    candidates: Sequence[Mapping[str, Any]]
    """Each one's ``number``, ``params`` and ``value``, best first."""
    seeds: Sequence[int]
    asked_at: float
    is_changed: bool = False
    """Whether the runs have other code, data or arguments than the candidates had."""

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


def plans_of(session: Session, key: StudyKey) -> dict[int, ConfirmPlan]:
    """By the id of the study that holds the runs: one for each FILE, code and ARGS."""
    plans = {}
    for study_id, stored in study_rows.confirmations(session, key.uuid).items():
        check_version(stored, VERSION, attrs.CONFIRMATION)
        del stored["version"]
        plans[study_id] = ConfirmPlan(**stored)
    return plans


# Queueing the runs of a ``confirm``.
#
# They are the trials of a second study, which ``list`` leaves out. So they get all that any trial
# gets (leases, resume, logs, the live view), and the confirmed study stays as it is.


def queue_runs(
    session: Session,
    key: StudyKey,
    options: RunnerConfig,
    script: ScriptSettings,
    chosen: Sequence[tuple[FrozenTrial, float]],
    seeds: int,
) -> tuple[JoinedStudy, ConfirmPlan]:
    """In one transaction. Runs that have ended, or are queued already, are not queued again."""
    study_rows.read_budget(session, key, lock=True)
    best = [trial for trial, _ in chosen]
    key = study_rows.register(session, key.study_id)
    theirs = study_rows.system_attrs.get(session, key.study_id)
    original = StudyConfig.load(theirs)
    if original and original.ranks not in (None, options.nproc_per_trial):
        raise UsageError(
            f"Study {key.name!r} ran with --nproc-per-trial {original.ranks}, and other batches "
            "would give other values. Give that number."
        )
    own = _study_of_runs(session, key, options, script)
    if (settings := StudyConfig.load(study_rows.system_attrs.get(session, own.study_id))) is None:
        seed = original.seed if original else 0
        asked = replace(options, sampler="random", pruner="none", seed=seed)
        folder = study_folder_name(f"{key.name[:50]}-confirm", own.uuid)
        settings = first_settings(asked, script, folder)
    settings = replace(settings, keep_best=options.keep_best or settings.keep_best)
    changes, older = what_changed(theirs, options, script), of_older_code(theirs, best)
    plan = ConfirmPlan(
        study=key.uuid,
        script=options.target.stem,
        candidates=[
            {"number": t.number, "params": t.params, "value": value} for t, value in chosen
        ],
        # No trial has a negative number, so the study has used none of these.
        seeds=[trial_seed(settings.seed, -1 - index) for index in range(seeds)],
        asked_at=session.now(),
        is_changed=bool(changes or older),
    )
    _queue_missing(session, own, plan, best, count_trials(session, key.study_id).total)

    counts = count_trials(session, own.study_id)
    budget = Budget(trials=counts.total - counts.failed)
    stored = {
        name: value for name, value in theirs.items() if name in (attrs.METRIC_NAMES, attrs.MONITOR)
    }
    stored |= {attrs.SETTINGS: settings.stored(), attrs.BUDGET: asdict(budget)}
    stored |= {attrs.CODE: describe(script.code, 1)} if script.code else {}
    for name, value in (stored | {attrs.CONFIRMATION: plan.stored()}).items():
        study_rows.system_attrs.set(session, own.study_id, name, value)
    for name, value in study_rows.user_attrs.get(session, key.study_id).items():
        study_rows.user_attrs.set(session, own.study_id, name, value)
    notes = [
        f"Confirming study {key.name!r}: {counted(len(best), 'setting')} on "
        f"{counted(seeds, 'seed')}, {counted(counts.running + counts.waiting, 'run')} to train.",
    ]
    if pruned := ", ".join(str(t.number) for t in best if t.state is TrialState.PRUNED):
        notes.append(f"Too few trials are complete, so the best pruned ones take part: {pruned}.")
    if changes:
        notes.append(
            f"Changed since the study ran: {', '.join(changes)}. These runs compare the settings "
            "under that change. Without FILE and ARGS, confirm runs the study's own."
        )
    if older:
        notes.append(f"{older} These runs do not, so their values may differ by more than luck.")
    file = options.target.file
    if is_sweep_file(file) and b"{seed}" not in read_source(file).replace(b"\0", b""):
        notes.append(
            "The sweep's command has no {seed}. If the program always uses the same seed, these "
            "runs will only repeat the study's."
        )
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


def _study_of_runs(
    session: Session, key: StudyKey, options: RunnerConfig, script: ScriptSettings
) -> StudyKey:
    """Runs of other code, data or arguments are kept apart, so that no mean mixes them."""
    for study_id, plan in plans_of(session, key).items():
        stored = study_rows.system_attrs.get(session, study_id)
        if plan.script == options.target.stem and not what_changed(stored, options, script):
            study_rows.name_of(session, study_id, lock=True)
            return study_rows.register(session, study_id)
    mark = secrets.token_hex(3)
    directions = study_rows.directions_of(session, key.study_id)
    study_id, _ = study_rows.create(session, f"{key.name[:490]}-confirm-{mark}", directions)
    return study_rows.register(session, study_id)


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
            insert_trial(session, own.study_id, run, first_number=first_number)
