"""Training one trial again in this process, against a copy of its study in memory."""

from __future__ import annotations

import bdb
import errno
import glob
import os
import pdb
import re
import secrets
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import optuna
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import escape_controls
from ...storage import attrs, trial_folders
from ...storage.errors import StorageError
from ...storage.optuna_private import begin_trial, rebind, study_id_of
from ...storage.secrets import hide_secrets, mask
from ...trials.context import TrialContext, TrialInfo
from ...trials.introspection import is_users
from ..analysis.export import each_trial
from ..analysis.results import chosen_trial
from ..effects.files import (
    Access,
    FileWatcher,
    hooked,
    last_written_by,
    open_writers,
    writes_of_trials,
    written_files,
)
from ..effects.kept_files import MODEL
from ..effects.saved_variables import load_generators
from ..effects.undo import undo
from ..effects.variables import TrialVariables
from ..errors import UsageError, user_traceback
from ..gpus import choose_gpus, gpu_sets, worker_environment
from ..ranks.leader import Leader
from ..ranks.rendezvous import RankEnded, refuse_under_torchrun
from ..runner.program import why_rank_ended
from ..study.config import RunnerConfig, ScriptSettings
from ..study.enqueue import params_of, waiting_trial
from ..study.join import check_writable
from ..study.locator import StudyLocator, study_of_script
from ..study.run_record import SetUp, as_it_ran
from ..study.source import changed_read_files, of_older_code, what_changed
from ..worker.observed_trial import ObservedTrial
from ..worker.run_trial import run_trial
from ..worker.spec import ObjectiveSpec
from ..worker.supervisor_connection import exit_process
from .caller import with_code
from .command import run_program, start_ranks
from .staged_studies import copy_in_memory

_HOW = "as in `replay N`"
_PASSING_ON = ("_audit", "opener", "open_file", "_open")  # Our functions that only watch an `open`.


def replay(
    options: RunnerConfig, ranks: int | None, number: int | None, *, post_mortem: bool
) -> None:
    """Ends the process, with status 1 if the objective raised."""
    options, set_up = as_it_ran(options, ranks, partial(chosen_trial, number=number, how=_HOW))
    for stop in (signal.SIGTERM, signal.SIGHUP):  # So that the study's files are put back.
        if signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, partial(_interrupt, os.getpid()))
    check_writable(options.root)
    hide_secrets(options.arguments)
    under_pdb = any(f.f_globals.get("__name__") == "bdb" for f, _ in traceback.walk_stack(None))
    leader = None
    if options.nproc_per_trial > 1 or options.gpus_per_trial is not None:
        refuse_under_torchrun()
        gpus = gpu_sets(choose_gpus(None), options)
        os.environ.update(worker_environment(0, 1, gpus, options.nproc_per_trial))
    if options.nproc_per_trial > 1:
        leader = start_ranks(options, set_up, _on_rank_trouble)

    def refuse(text: str) -> NoReturn:
        for line in f"Error: {mask(text)}".split("\n"):
            _say(line)
        exit_process(2)

    def work(spec: ObjectiveSpec, own: RunnerConfig, *_: object) -> NoReturn:
        code = 1
        try:
            _train(replace(own, seed=options.seed), number, spec, leader, set_up)
            code = 0
        except (UsageError, StorageError) as error:
            refuse(str(error))
        except KeyboardInterrupt:
            code = 130
        except bdb.BdbQuit:
            pass
        except BaseException as error:
            print(user_traceback(error), file=sys.stderr)
            if post_mortem or under_pdb:
                pdb.post_mortem(error.__traceback__)
        exit_process(code)

    run_program(options, set_up, work, refuse)


def _interrupt(process: int, number: int, frame: object) -> None:
    if os.getpid() != process:  # A fork has inherited this handler.
        os._exit(128 + number)
    raise KeyboardInterrupt


def _train(
    options: RunnerConfig,
    number: int | None,
    spec: ObjectiveSpec,
    leader: Leader | None,
    set_up: SetUp,
) -> None:
    script = with_code(spec, options)
    locator = study_of_script(options, script)
    with closing(locator.opened):
        original = chosen_trial(locator, number, how=_HOW)
        seed = original.user_attrs.get(attrs.SEED) if options.seed is None else options.seed
        trial = _in_memory_trial(locator, original, spec, seed, leader)
        _compare_with_study(locator, options, script, set_up, original)
        folder, stored = _new_folder(locator, original.number), locator.settings
    seeded = "unseeded: it has no stored seed" if seed is None else f"with seed {seed}"
    _say(f"Training trial {original.number} of study {locator.key.name!r} again, {seeded}.")
    for name, value in params_of(original).items():
        _say(f"  {name} = {value!r}")
    attempt = trial_folders.begin_attempt(folder)
    info = TrialInfo(
        number=original.number, seed=seed, root=locator.root, folder=folder, attempt_folder=attempt
    )
    if leader:
        leader.await_loading()
    variables = TrialVariables(spec.roots)
    source = stored and trial_folders.trial_folder(locator.root / stored.folder, original.number)
    is_as_it_ran = options.seed is None and source and load_generators(variables.generators, source)
    if seed is not None and not is_as_it_ran:
        variables.reseed(seed)
    files = FileWatcher(folder, 0, variables.strings(), open_writers())
    files.protected = written_files(locator.root / stored.folder) if stored else set()
    own = last_written_by(locator.root / stored.folder, original.number) if stored else []
    hidden = _checkpoints_of(original.number, locator.root / stored.folder) if stored else set()
    began = time.time_ns() - 10**7  # Files have a coarser clock.
    try:
        with files.watching(original.number, folder), _looking_absent(hidden, until=began):
            ended, error = run_trial(spec.objective, trial, TrialContext(info, leader))
    finally:
        overwritten = files.protected.intersection(last_written_by(folder, original.number))
        copies = _keep_copies(overwritten, folder)
        undo([folder], only=files.protected)
    for path in sorted(files.read_as_of(began).intersection(own) - hidden):
        _say(
            f"It has read {os.path.relpath(path)}, which trial {original.number} wrote in the "
            "study. If that is its checkpoint, move it away to train from the start."
        )
    if error and ended.failed:
        raise error
    result = _shown(ended.values) if ended.values else ended.outcome
    complete = original.state is TrialState.COMPLETE
    before = _shown(original.values) if complete else original.state.name.lower()
    print(f"Trial {original.number}: {result} (in the study: {before})")
    print(escape_controls(f"Folder:  {folder}"))
    if weights := locator.within_root(trial.user_attrs.get(attrs.CHECKPOINT)):
        print(escape_controls(f"Weights: {weights}"))
    for path, copy in copies.items():
        print(escape_controls(f"{os.path.relpath(path)} stays the study's. This run's is {copy}"))


def _checkpoints_of(number: int, study_folder: Path) -> set[Path]:
    """The files that only this trial wrote, and that may not be data which it made for all.

    Such a file has its number, and no other in that place; or it holds weights, and other trials
    have written their own beside it. An empty one is only a mark that something has been done.
    """

    def kind_of(path: Path) -> tuple[str, str]:
        return re.sub(r"\d+", "0", str(path.parent)), path.suffix

    writes = writes_of_trials(study_folder)
    of_others = {path for path, writer in writes if writer != number}
    kinds, own = set(map(kind_of, of_others)), {path for path, _ in writes} - of_others
    places = [
        (path, int(digits[0]), (name[: digits.start()], name[digits.end() :]))
        for path in own
        for name in [os.path.relpath(path)]
        for digits in re.finditer(r"\d+", name)
    ]
    counts = Counter(around for *_, around in places)
    found = {path for path in own if MODEL.search(path.name) and kind_of(path) in kinds}
    found |= {path for path, n, around in places if n == number and counts[around] == 1}
    return {path for path in found if path.is_file() and path.stat().st_size}


@contextmanager
def _looking_absent(paths: set[Path], until: int) -> Iterator[None]:
    """The user's code does not find these files, unless they were written after that time.

    So a replay does not go on from the trial's own checkpoint. The files stay where they are.
    """

    def is_hidden(*parts: Any) -> bool:
        with suppress(OSError, TypeError, ValueError):
            path = Path(os.path.realpath(Path(*map(os.fsdecode, parts))))
            return path in paths and path.lstat().st_ctime_ns < until and _is_asked_by_the_user()
        return False

    def on_access(name: Any, how: Access) -> None:
        if how == "read" and is_hidden(name):
            why = "A replay trains from the start, and so does not find the trial's own file"
            raise FileNotFoundError(errno.ENOENT, why, str(name))

    def status(stock: Callable[..., Any]) -> Callable[..., Any]:
        """``exists`` and ``isfile`` go by it."""

        def stat(path: Any, **options: Any) -> Any:
            found = stock(path, **options)
            if found.st_ino in inodes and options.get("follow_symlinks", True):
                on_access(path, "read")
            return found

        return stat

    def search(stock: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        return lambda *given, **options: filterfalse(is_hidden, stock(*given, **options))

    def listing(stock: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        return lambda path=".": [name for name in stock(path) if not is_hidden(path, name)]

    def opening(stock: Callable[..., Any], name: Any, *given: Any, **options: Any) -> Any:
        if "x" in (given[0] if given else options.get("mode", "")) and is_hidden(name):
            Path(name).unlink()  # As any other write, that is undone in the end.
        return stock(name, *given, **options)

    inodes = {path.stat().st_ino for path in paths}
    wrapped: dict[Any, Any] = {
        status: [(os, "stat")],
        search: [(glob, "iglob"), (Path, "glob"), (Path, "rglob"), (Path, "iterdir")],
        listing: [(os, "listdir")],
    }
    with ExitStack() as patches:
        for wrap, places in wrapped.items() if paths else ():
            for owner, name in places:
                patches.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        patches.enter_context(hooked(on_access, opening) if paths else nullcontext())
        yield


def _is_asked_by_the_user() -> bool:
    """Directly or through a library. Our own code has to find a file, to keep a copy of it."""
    for frame, _ in traceback.walk_stack(None):
        name = str(frame.f_globals.get("__name__"))
        is_wrapper = name == __name__ or frame.f_code.co_name in _PASSING_ON
        if is_users(frame.f_globals) or (name.startswith("trialyard.") and not is_wrapper):
            return is_users(frame.f_globals)
    return False


def _keep_copies(paths: set[Path], folder: Path) -> dict[Path, Path]:
    """Of the files that it has written over the study's, which are about to be put back."""
    copies = {
        path: folder / "files" / os.path.relpath(path).replace("../", "") for path in sorted(paths)
    }
    for path, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    return copies


def _compare_with_study(
    locator: StudyLocator,
    options: RunnerConfig,
    script: ScriptSettings,
    set_up: SetUp,
    trial: FrozenTrial,
) -> None:
    if (stored := locator.settings) is None:
        return
    if stored.set_up_seed != set_up.seed and not script.repeats:
        raise UsageError(
            f"The set-up of study {locator.key.name!r} must be repeated with its own seed, so the "
            "study must be known beforehand. Add --storage and --study."
        )
    system_attrs = locator.opened.get_study_system_attrs(locator.key.study_id)
    changes = what_changed(system_attrs, options, script)
    if older := of_older_code(system_attrs, [trial]):
        is_own = set_up.code_version == trial.system_attrs[attrs.CODE_VERSION]
        _say(f"{older} This run has {'that version' if is_own else 'another'}.")
        changes = changed_read_files(options.root / stored.folder) if is_own else changes
    if changes:
        _say(f"Changed since the study ran: {', '.join(changes)}.")


def _on_rank_trouble(ended: RankEnded) -> None:
    """This process may sit in a collective, so it is ended from here. The others die with it."""
    _say(why_rank_ended(ended))
    os._exit(int(ended.ending is None or ended.ending.failed))


def _in_memory_trial(
    locator: StudyLocator,
    original: FrozenTrial,
    spec: ObjectiveSpec,
    seed: int | None,
    leader: Leader | None,
) -> optuna.Trial:
    """A live trial under the same number, so that ``trial.study`` and callbacks work."""
    earlier = [trial for trial in each_trial(locator) if trial.number < original.number]
    for trial in earlier:
        trial.state = trial.state if trial.state.is_finished() else TrialState.FAIL
    memory = optuna.storages.InMemoryStorage()
    in_memory = copy_in_memory(optuna.Study(locator.key.name, locator.opened), earlier, memory)
    own = attrs.users_own(original.user_attrs)
    own |= {} if seed is None else {attrs.SEED: seed}
    queued = waiting_trial(params_of(original), own)
    trial_id = memory.create_new_trial(study_id_of(in_memory), queued)
    memory.set_trial_state_values(trial_id, TrialState.RUNNING)

    study = spec.study or in_memory
    study.sampler = _WarningSampler(seed=seed)
    study.pruner = optuna.pruners.NopPruner()
    rebind(study, locator.key.name, memory)
    begin_trial(study)
    return ObservedTrial(study, trial_id, leader)


class _WarningSampler(optuna.samplers.RandomSampler):
    def sample_independent(self, study: Any, trial: Any, name: str, distribution: Any) -> Any:
        value = super().sample_independent(study, trial, name, distribution)
        _say(f"Warning: trial {trial.number} had no {name!r}. Drew {value!r} at random.")
        return value


def _new_folder(locator: StudyLocator, number: int) -> Path:
    replays = trial_folders.replays_folder(locator.root, locator.key.name, locator.key.uuid)
    stem = trial_folders.trial_folder(replays, number)
    folder = Path(f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    folder.mkdir(parents=True)
    return folder


def _shown(values: list[float]) -> str:
    return ", ".join(map(repr, values))


def _say(line: str) -> None:
    print(escape_controls(line), file=sys.stderr, flush=True)
