"""Running the user's program for a command, with each call of ``optimize`` leading to us."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import os
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NoReturn

from ...storage.errors import StorageError
from ...storage.optuna_storage import reopen
from ...storage.secrets import mask_standard_streams, remember_arguments
from ...trials.command.failures import one_command_for_all_ranks
from ..effects.files import KeptFiles
from ..effects.variables import TrialVariables
from ..errors import ScriptError, UsageError
from ..gpus import VARIABLES
from ..ranks import rendezvous
from ..ranks.follower import follow, give_up
from ..ranks.leader import Leader
from ..ranks.messages import RankEnded
from ..study.config import RunnerConfig, is_sweep_file
from ..study.join import storage_url
from ..study.run_record import SetUp
from ..study.source import read_source, use_copies
from ..study.submitted import submitted_copies
from ..worker import output
from ..worker.messages import Channel, FatalError, Launch, OptimizeCall
from ..worker.spec import ObjectiveSpec
from ..worker.supervisor_connection import exit_process
from .caller import Caller, restore_variables, with_code
from .loader import run_file
from .workers import choose_sampler, work_until_shutdown

Work = Callable[[ObjectiveSpec, RunnerConfig, KeptFiles], bool]
"""Does a call of ``optimize``. Returns whether the script may go on to destroy later files."""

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
    kept, count = KeptFiles(folders), 0

    def on_call(spec: ObjectiveSpec, own: RunnerConfig) -> None:
        nonlocal kept, count
        if gc.get_threshold() == _LOADING_GC:
            gc.set_threshold(*_USUAL_GC)
        index, count, is_passed = count, count + 1, True
        if index < set_up.passed:
            call = set_up.calls[index]
            kept.end(put_back=True)
            with closing(reopen(storage_url(own, spec.script))) as storage:
                spec.bind(call.study, storage, own.root / call.folder)
                restore_variables(spec, call.variables_file(own.root))
        else:
            is_passed = work(spec, own, kept)
        kept = KeptFiles(folders[count:] if is_passed else ())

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
        def work(spec: ObjectiveSpec, own: RunnerConfig, kept: KeptFiles) -> NoReturn:
            kept.end(put_back=True)
            follow(channel, lambda: spec.objective)

        rendezvous.use_own_gpu(int(os.environ["RANK"]), at_once=False)
        run_program(options, set_up, work, partial(give_up, channel))

    return Leader(options.nproc_per_trial, on_trouble, rank)


def main(channel: Channel) -> None:
    """In a child of the command's fork server. It is the calling process, or a worker of ranks."""
    if not isinstance(launch := channel.next(), Launch):
        return
    os.environ.update(launch.environment)
    faulthandler.enable(2)
    options, set_up, code = launch.options, launch.set_up, 0
    visible = {name: os.environ.get(name) for name in VARIABLES}
    stdout = os.dup(1)
    if set_up.is_quiet or launch.joined or not _looks_like_a_script(options):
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
    index, joined = set_up.passed, launch.joined

    def work(spec: ObjectiveSpec, own: RunnerConfig, kept: KeptFiles) -> bool:
        nonlocal index, joined, leader
        if leader:
            leader.await_loading()
        if workers is None:
            assert joined
            kept.end(put_back=True)
            choose_sampler(spec, joined)
            work_until_shutdown(channel, lambda: (spec, TrialVariables(spec.roots)), leader)
        output.flush()
        if spec.script.has_study and not set_up.is_for_objective:
            os.dup2(stdout, 1)
        changed = {n: v for n in VARIABLES if (v := os.environ.get(n)) not in (None, visible[n])}
        script = with_code(spec, own)
        call = OptimizeCall(options=own, script=script, index=index, visible=changed)
        caller = Caller(spec, channel, workers, leader=leader, can_restart=True)
        index, known, joined, leader = index + 1, joined, None, None
        return caller.run(call, known, kept)

    try:
        run_program(options, set_up, work, refuse)
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else int(end.code is not None)
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
    ctypes.pythonapi.Py_Exit(code)  # All that Python does at its exit, from within a fork.


def _looks_like_a_script(options: RunnerConfig) -> bool:
    """Only a script's set-up prints to stdout. For any other file, the summary goes there."""
    with suppress(OSError):
        return not options.target.name and b"optimize" in read_source(options.target.file)
    return False
