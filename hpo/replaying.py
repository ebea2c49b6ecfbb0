"""Training one trial again in this process, against a copy of its study in memory."""

from __future__ import annotations

import bdb
import pdb
import secrets
import sys
import time
import traceback
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from ..observers.text import plain
from ..storage import attrs, folders
from ..storage.errors import StorageError
from ..trials.context import TrialContext, running
from ..trials.seeding import seed_trial
from .errors import Refused
from .exchange.exporting import each_trial
from .joining import check_writable
from .options import RunOptions
from .place import Place
from .queueing import params_of, waiting_trial
from .results import chosen_trial
from .settings import fingerprint
from .worker.exiting import exit_process
from .worker.outcome import checked_values
from .worker.queued import type_queued_values
from .worker.script import ScriptError, run_file, user_traceback
from .worker.staging import create_quietly, rebind
from .worker.takeover import Job

FOLDER = "replays"


def replay(options: RunOptions, number: int | None, *, post_mortem: bool) -> None:
    """Ends the process, with status 1 if the objective raised."""
    check_writable(options.root)
    under_pdb = any(f.f_globals.get("__name__") == "bdb" for f, _ in traceback.walk_stack(None))

    def work(job: Job | Refused) -> None:
        code = 1
        try:
            if isinstance(job, Refused):
                raise job
            _train(options, number, job)
            code = 0
        except (Refused, StorageError) as error:
            _say(f"Error: {error}")
            code = 2
        except KeyboardInterrupt:
            code = 130
        except bdb.BdbQuit:
            pass
        except BaseException as error:
            print(user_traceback(error), file=sys.stderr)
            if post_mortem or under_pdb:
                pdb.post_mortem(error.__traceback__)
        exit_process(code)

    try:
        run_file(options.target, options.arguments, work)
    except ScriptError as error:
        raise Refused(str(error)) from None


def _train(options: RunOptions, number: int | None, job: Job) -> None:
    place = _find_study(options, job)
    with closing(place.opened):
        original = chosen_trial(place, number, how=f"as in `replay {options.target.file.name} N`")
        trial = _stand_in(place, original, job)
        if place.settings and place.settings.fingerprint != fingerprint(options):
            _say(
                f"Warning: {options.target.file.name} or its arguments differ from the last run's."
            )
        folder = _new_folder(place, original.number)
    seed = original.user_attrs.get(attrs.SEED)
    seeded = "unseeded: it has no stored seed" if seed is None else f"with seed {seed}"
    _say(f"Training trial {original.number} of study {place.key.name!r} again, {seeded}.")
    for name, value in params_of(original).items():
        _say(f"  {name} = {value!r}")
    context = TrialContext(
        number=original.number,
        worker=None,
        root=place.root,
        folder=folder,
        attempt_folder=folders.begin_attempt(folder),
        switched_off=frozenset(),
        check=lambda: None,
        publish=None,
        count_epochs=lambda epochs: None,
    )
    if seed is not None:
        seed_trial(seed)
    try:
        with running(context):
            result = _shown(checked_values(job.objective(trial), len(trial.study.directions)))
    except optuna.TrialPruned:
        result = "pruned"
    complete = original.state is TrialState.COMPLETE
    before = _shown(original.values) if complete else original.state.name.lower()
    print(f"Trial {original.number}: {result} (in the study: {before})")
    print(plain(f"Folder:  {folder}"))
    if weights := place.within_root(trial.user_attrs.get(attrs.CHECKPOINT)):
        print(plain(f"Weights: {weights}"))


def _find_study(options: RunOptions, job: Job) -> Place:
    """The one that ``run`` would join with this script, or else the only one."""
    script = job.declare(storage_given=bool(options.storage))
    place = Place(root=options.root, storage=options.storage or script.storage)
    stem = options.target.file.stem
    name = options.study or script.study or (stem if stem in place.study_names() else None)
    return replace(place, study=name)


def _stand_in(place: Place, original: FrozenTrial, job: Job) -> optuna.Trial:
    """A live trial under the same number, so that ``trial.study`` and callbacks work."""
    real, memory = place.opened, optuna.storages.InMemoryStorage()
    directions = real.get_study_directions(place.key.study_id)
    stand_in = create_quietly(study_name=place.key.name, storage=memory, directions=directions)
    study_id = stand_in._study_id
    for key, value in real.get_study_user_attrs(place.key.study_id).items():
        memory.set_study_user_attr(study_id, key, value)
    for earlier in takewhile(lambda trial: trial.number < original.number, each_trial(place)):
        if not earlier.state.is_finished():
            earlier.state = TrialState.FAIL
        memory.create_new_trial(study_id, earlier)
    own = {k: v for k, v in original.user_attrs.items() if not k.startswith("yard:")}
    memory.create_new_trial(study_id, waiting_trial(params_of(original), own))

    study = job.study or stand_in
    study.sampler = _Drawing(seed=original.user_attrs.get(attrs.SEED))
    study.pruner = optuna.pruners.NopPruner()
    rebind(study, place.key.name, memory)
    study._thread_local.in_optimize_loop = True  # Or `study.stop()` would raise.
    trial = study.ask()
    type_queued_values(trial)
    return trial


class _Drawing(optuna.samplers.RandomSampler):
    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        value = super().sample_independent(study, trial, param_name, param_distribution)
        _say(f"Warning: trial {trial.number} had no {param_name!r}. Drew {value!r} at random.")
        return value


def _new_folder(place: Place, number: int) -> Path:
    parent = place.root / FOLDER / folders.study_folder_name(place.key.name, place.key.uuid)
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{folders.trial_folder(parent, number).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = parent / f"{stem}-{secrets.token_hex(3)}"
    folder.mkdir()
    return folder


def _shown(values: list[float]) -> str:
    return ", ".join(map(repr, values))


def _say(line: str) -> None:
    print(plain(line), file=sys.stderr, flush=True)
