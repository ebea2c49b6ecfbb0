"""Running the user's program for a command, with each call of ``optimize`` leading to us."""

from __future__ import annotations

import ctypes
import gc
import os
import socket
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NoReturn

from ...storage.errors import StorageError
from ...storage.optuna_storage import reopen
from ...storage.secrets import mask_standard_streams, remember_arguments
from ...trials.command.failures import one_command_for_all_ranks
from ..effects.cached_draws import repeat_cached_draws
from ..effects.kept_files import KeptFiles, KeptOutputs, LastWeights
from ..effects.variables import TrialVariables, take_snapshot
from ..errors import ScriptError, UsageError
from ..gpus import VARIABLES
from ..ranks import rendezvous
from ..ranks.follower import give_up
from ..ranks.leader import Leader
from ..ranks.rendezvous import RankEnded
from ..study.config import RunnerConfig, is_sweep_file
from ..study.copies import submitted_copies, use_copies
from ..study.join import storage_url
from ..study.run_record import SetUp, looks_like_a_script
from ..worker import output
from ..worker.messages import Channel, Done, FatalError, OptimizeCall
from ..worker.spec import ObjectiveSpec
from ..worker.supervisor_connection import exit_process
from .caller import Caller, restore_variables, with_code
from .intercept import Interceptor
from .loader import run_file
from .workers import choose_sampler, follow_trials, receive_launch, work_until_shutdown

Work = Callable[[ObjectiveSpec, RunnerConfig, int, KeptFiles], bool]
"""Does the call of ``optimize`` with that index. Returns whether an earlier command had done it."""

_USUAL_GC = gc.get_threshold()
# Collecting seldom while the script imports torch takes a fifth off that time.
_LOADING_GC = (100_000, *_USUAL_GC[1:])


def run_program(
    options: RunnerConfig, set_up: SetUp, work: Work, refuse: Callable[[str], NoReturn]
) -> None:
    """Calls before ``set_up.passed`` only get their stored study back. ``work`` does the others."""
    remember_arguments(options.arguments)
    mask_standard_streams()
    use_copies({**submitted_copies(), **set_up.copies})
    gc.set_threshold(*_LOADING_GC)
    folders = [options.root / call.folder for call in set_up.calls]
    is_first_rank = os.environ.get("RANK", "0") == "0"
    outputs = KeptOutputs(options.root) if set_up.is_for_objective and is_first_rank else None
    kept, count = KeptFiles(folders), 0

    def on_call(spec: ObjectiveSpec, own: RunnerConfig) -> None:
        nonlocal kept, count
        if gc.get_threshold() == _LOADING_GC:
            gc.set_threshold(*_USUAL_GC)
        index, count, is_passed = count, count + 1, True
        if index < set_up.passed or set_up.is_for_objective:
            kept.end(put_back=True)
        if index < set_up.passed:
            call = set_up.calls[index]
            with closing(reopen(storage_url(own, spec.script))) as storage:
                spec.bind(call.study, storage, own.root / call.folder)
                restore_variables(spec, own, call)
        else:
            if outputs:
                outputs.end_set_up()
            is_repeated = set_up.is_for_objective and index < len(folders)
            # A replay and the ranks don't pass through `restore_variables`, which does this too.
            if set_up.is_for_objective or own.nproc_per_trial > 1:
                folder = folders[index] if is_repeated else None
                repeat_cached_draws(take_snapshot(spec.roots), folder)
            if set_up.is_for_objective:  # They steer and record the search.
                spec.set_callbacks(None)
            is_passed = work(spec, own, index, kept)
        kept = KeptFiles(folders[count:] if is_passed else ())
        if index < set_up.passed and own.nproc_per_trial == 1:
            LastWeights(folders[index]).put_back()
        later = [call for call in set_up.calls[count:] if call.folder == set_up.calls[index].folder]
        if later and spec.study and Interceptor.current and not own.accept_changes:
            Interceptor.current.studies.rewind(spec.study, later[0].trials_before, is_passed)

    try:
        run_file(options, set_up.seed, on_call, refuse)
    except (UsageError, ScriptError, StorageError) as error:
        kept.end(put_back=True)
        refuse(str(error))
    finally:
        kept.end(put_back=True)


def start_ranks(
    options: RunnerConfig, set_up: SetUp, on_trouble: Callable[[RankEnded], None]
) -> Leader:
    """Before the set-up, which each rank runs itself: it may read its rank, or make a group."""

    def rank(channel: Channel) -> None:
        def work(spec: ObjectiveSpec, own: RunnerConfig, index: int, kept: KeptFiles) -> NoReturn:
            kept.end(put_back=True)
            follow_trials(channel, lambda: spec)

        rendezvous.use_own_gpu(int(os.environ["RANK"]), at_once=False)
        run_program(options, set_up, work, partial(give_up, channel))

    return Leader(options.nproc_per_trial, on_trouble, rank)


def main(channel: Channel) -> None:
    """In a child of the command's fork server. It is the calling process, or a worker of ranks."""
    launch = receive_launch(channel)
    options, set_up, code = launch.options, launch.set_up, 0
    visible = {name: os.environ.get(name) for name in VARIABLES}
    stdout = os.dup(1)
    # Only a script's set-up prints to stdout. For any other file, the summary goes there.
    if set_up.is_quiet or launch.joined or not looks_like_a_script(options):
        os.dup2(2, 1)

    def refuse(text: str) -> NoReturn:
        output.flush()
        channel.send(FatalError(text))
        exit_process(2)

    leader = None
    if options.nproc_per_trial > 1:
        if is_sweep_file(options.target.file):
            refuse(one_command_for_all_ranks(options.nproc_per_trial))
        leader = start_ranks(options, set_up, channel.send)
    workers = None if launch.workers is None else socket.socket(fileno=launch.workers)

    def work(spec: ObjectiveSpec, own: RunnerConfig, index: int, kept: KeptFiles) -> bool:
        # The ranks, and the study of a process that replaces another, belong to the first call.
        ranks, known = (leader, launch.joined) if index == set_up.passed else (None, None)
        if ranks:
            ranks.await_loading()
        if known:
            kept.end(put_back=True)
        if workers is None:
            assert known
            choose_sampler(spec, known)
            work_until_shutdown(channel, lambda: (spec, TrialVariables(spec.roots)), ranks)
        output.flush()
        if spec.script.has_study and not set_up.is_for_objective:
            os.dup2(stdout, 1)
        changed = {n: v for n in VARIABLES if (v := os.environ.get(n)) not in (None, visible[n])}
        call = OptimizeCall(options=own, script=with_code(spec, own), index=index, visible=changed)
        caller = Caller(spec, channel, workers, can_restart=True, leader=ranks)
        answer = known or caller.join(call)
        kept.end(put_back=isinstance(answer, Done) or bool(answer.study.before))
        return caller.run(answer, is_replacement=bool(known))

    try:
        run_program(options, set_up, work, refuse)
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else int(end.code is not None)
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
    ctypes.pythonapi.Py_Exit(code)  # All that Python does at its exit, from within a fork.
