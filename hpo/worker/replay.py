"""Training one trial again in this process, against a copy of its study in memory."""

from __future__ import annotations

import bdb
import os
import pdb
import secrets
import sys
import time
import traceback
from contextlib import closing
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import escape_controls
from ...storage import attrs, trial_folders
from ...storage.errors import StorageError
from ...storage.optuna_private import rebind, set_stopped, study_id_of
from ...trials.context import TrialContext, TrialInfo, running
from ...trials.result import checked_values
from ...trials.seeding import seed_trial
from ..analysis.export import each_trial
from ..analysis.results import chosen_trial
from ..errors import UsageError
from ..gpus import choose_gpus, gpu_sets, worker_environment
from ..ranks.leader import Leader
from ..ranks.leader_events import LeaderEvents
from ..ranks.messages import RankEnded
from ..ranks.rendezvous import refuse_under_torchrun
from ..runner.process import describe_exit
from ..script.fixed_params import type_queued_values
from ..script.loader import ScriptError, run_file, user_traceback
from ..script.setup_files import SetUpFiles
from ..script.spec import ObjectiveSpec
from ..script.staged_studies import create_quietly
from ..study.config import RunnerConfig, fingerprint
from ..study.enqueue import params_of, waiting_trial
from ..study.join import check_writable
from ..study.locator import StudyLocator, study_of_script
from .hard_exit import exit_process
from .observed_trial import observe_trial

FOLDER = "replays"


def replay(options: RunnerConfig, number: int | None, *, post_mortem: bool) -> None:
    """Ends the process, with status 1 if the objective raised."""
    check_writable(options.root)
    under_pdb = any(f.f_globals.get("__name__") == "bdb" for f, _ in traceback.walk_stack(None))
    leader = None
    if options.nproc_per_trial > 1 or options.gpus_per_trial is not None:
        refuse_under_torchrun()
        gpus = gpu_sets(choose_gpus(None), options)
        os.environ.update(worker_environment(0, 1, gpus, options.nproc_per_trial))
    if options.nproc_per_trial > 1:
        leader = Leader(options, _on_rank_trouble)
    setup = SetUpFiles(options)

    def work(spec: ObjectiveSpec | UsageError) -> None:
        code = 1
        try:
            if isinstance(spec, UsageError):
                raise spec
            setup.finish()
            _train(options, number, spec, leader)
            code = 0
        except (UsageError, StorageError) as error:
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
        raise UsageError(str(error)) from None


def _train(
    options: RunnerConfig, number: int | None, spec: ObjectiveSpec, leader: Leader | None
) -> None:
    locator = study_of_script(options, spec.script_settings(storage_given=bool(options.storage)))
    with closing(locator.opened):
        original = chosen_trial(locator, number, how=f"as in `replay {options.target.file.name} N`")
        seed = original.user_attrs.get(attrs.SEED) if options.seed is None else options.seed
        trial = _in_memory_trial(locator, original, spec, seed)
        if locator.settings and locator.settings.fingerprint != fingerprint(options):
            _say(
                f"Warning: {options.target.file.name} or its arguments differ from the last run's."
            )
        folder = _new_folder(locator, original.number)
    seeded = "unseeded: it has no stored seed" if seed is None else f"with seed {seed}"
    _say(f"Training trial {original.number} of study {locator.key.name!r} again, {seeded}.")
    for name, value in params_of(original).items():
        _say(f"  {name} = {value!r}")
    attempt = trial_folders.begin_attempt(folder)
    info = TrialInfo(
        number=original.number, seed=seed, root=locator.root, folder=folder, attempt_folder=attempt
    )
    if seed is not None:
        seed_trial(seed)
    objective = partial(spec.objective, trial)
    if leader:
        leader.await_loading()
        observe_trial(trial, LeaderEvents(leader))
    try:
        with running(TrialContext(info, leader)):
            returned = leader.run(objective, trial, info, seed) if leader else objective()
        result = _shown(checked_values(returned, len(trial.study.directions)))
    except optuna.TrialPruned:
        result = "pruned"
    complete = original.state is TrialState.COMPLETE
    before = _shown(original.values) if complete else original.state.name.lower()
    print(f"Trial {original.number}: {result} (in the study: {before})")
    print(escape_controls(f"Folder:  {folder}"))
    if weights := locator.within_root(trial.user_attrs.get(attrs.CHECKPOINT)):
        print(escape_controls(f"Weights: {weights}"))


def _on_rank_trouble(ended: RankEnded) -> None:
    """This process may sit in a collective, so it is ended from here. The others die with it."""
    died = f"Rank {ended.rank} died {describe_exit(ended.exit_code or 0)}."
    _say(str(ended.ending.reason) if ended.ending else died)
    os._exit(int(ended.ending is None or ended.ending.failed))


def _in_memory_trial(
    locator: StudyLocator, original: FrozenTrial, spec: ObjectiveSpec, seed: int | None
) -> optuna.Trial:
    """A live trial under the same number, so that ``trial.study`` and callbacks work."""
    real, memory = locator.opened, optuna.storages.InMemoryStorage()
    directions = real.get_study_directions(locator.key.study_id)
    in_memory = create_quietly(study_name=locator.key.name, storage=memory, directions=directions)
    study_id = study_id_of(in_memory)
    for key, value in real.get_study_user_attrs(locator.key.study_id).items():
        memory.set_study_user_attr(study_id, key, value)
    for earlier in takewhile(lambda trial: trial.number < original.number, each_trial(locator)):
        if not earlier.state.is_finished():
            earlier.state = TrialState.FAIL
        memory.create_new_trial(study_id, earlier)
    own = attrs.users_own(original.user_attrs)
    own |= {} if seed is None else {attrs.SEED: seed}
    memory.create_new_trial(study_id, waiting_trial(params_of(original), own))

    study = spec.study or in_memory
    study.sampler = _WarningSampler(seed=seed)
    study.pruner = optuna.pruners.NopPruner()
    rebind(study, locator.key.name, memory)
    set_stopped(study, False)  # Or `study.stop()` would raise.
    trial = study.ask()
    type_queued_values(trial)
    return trial


class _WarningSampler(optuna.samplers.RandomSampler):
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


def _new_folder(locator: StudyLocator, number: int) -> Path:
    parent = (
        locator.root / FOLDER / trial_folders.study_folder_name(locator.key.name, locator.key.uuid)
    )
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{trial_folders.trial_folder(parent, number).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = parent / f"{stem}-{secrets.token_hex(3)}"
    folder.mkdir()
    return folder


def _shown(values: list[float]) -> str:
    return ", ".join(map(repr, values))


def _say(line: str) -> None:
    print(escape_controls(line), file=sys.stderr, flush=True)
