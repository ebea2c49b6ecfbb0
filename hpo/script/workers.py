"""Making workers from the calling process: by fork where that is safe, or else from a pickle."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import logging
import mmap
import os
import signal
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import psutil
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from threadpoolctl import ThreadpoolController

from ...observers.formatting import is_notebook
from ...storage.optuna_private import has_constraints
from ...storage.secrets import remember_arguments
from ...trials.context import current_context
from ..effects.files import FileWatcher, flush_all, open_writers
from ..effects.undo import Journal
from ..effects.variables import TrialVariables, strings_in, take_snapshot
from ..errors import UsageError, user_traceback
from ..ranks.follower import follow
from ..ranks.leader import Leader
from ..runner.fork_server import ForkServer
from ..study.config import RunnerConfig
from ..worker import output, samplers
from ..worker.messages import Assignment, Channel, FatalError, Joined, Launch, Loaded, Shutdown
from ..worker.spec import ObjectiveSpec
from ..worker.supervisor_connection import GRACE_SECONDS, SupervisorConnection
from ..worker.worker import Worker, work
from . import pickling
from .loader import load_function

Load = Callable[[], tuple[ObjectiveSpec, TrialVariables]]

# Their threads hold no lock that a trial needs.
_HARMLESS_THREADS = ("trialyard", "ipykernel", "IPython", "debugpy", "pydevd", "_pydev", "tqdm")
# Their own threads, which Python does not see, are missing in a fork.
_WITH_NATIVE_THREADS = ("jax", "tensorflow", "polars", "duckdb", "rustworkx", "tensorstore")
_OMP_PAUSE_HARD = 2

_retired: list[ForkServer] = []


def choose_sampler(spec: ObjectiveSpec, joined: Joined) -> tuple[BaseSampler, BasePruner]:
    samplers.check_choices(joined.options, load_function)
    chosen = samplers.choose(spec, joined.options, joined.study.settings)
    if joined.study.confirmed_folder and spec.sampler and has_constraints(spec.sampler):
        chosen = spec.sampler, chosen[1]  # It draws nothing there, and only stores those.
    spec.sampler, spec.pruner = chosen
    return chosen


def has_started_cuda() -> bool:
    """By any library. Asking only for the list of GPUs opens neither of these devices."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if getattr(cuda, "is_initialized", bool)():
        return True
    opened = set()
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            opened.add(str(link.readlink()))
    return bool(opened & {"/dev/nvidia-uvm", "/dev/kfd"})


def obstacle_to_forking() -> str | None:
    if sys.platform != "linux":
        return "this system cannot fork safely"
    if has_started_cuda():
        return "the set-up has started CUDA"
    if library := next((name for name in _WITH_NATIVE_THREADS if name in sys.modules), None):
        return f"{library} does not survive a fork"
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None)
        marks = (thread.name, type(thread).__module__, getattr(target, "__module__", None))
        is_harmless = any(str(mark).startswith(_HARMLESS_THREADS) for mark in marks)
        if thread is not threading.current_thread() and not is_harmless:
            return f"the set-up has a thread of its own, {thread.name}"
    for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
        # A child would wait for ever for the parent's pool of threads. This ends the pool.
        if not hasattr(library.dynlib, "omp_pause_resource_all"):
            return "its OpenMP library does not survive a fork"
        library.dynlib.omp_pause_resource_all(_OMP_PAUSE_HARD)
    return None


def fork(
    server: ForkServer,
    spec: ObjectiveSpec,
    variables: TrialVariables,
    writers: list[Any],
    channel: Channel,
) -> None:
    output.flush()
    reading = [file for file in psutil.Process().open_files() if file.mode == "r"]

    def load() -> tuple[ObjectiveSpec, TrialVariables]:
        for file in reading:  # A fork shares each file's position with all the others.
            with suppress(OSError), Path(file.path).open("rb") as own:
                os.lseek(own.fileno(), file.position, os.SEEK_SET)
                os.dup2(own.fileno(), file.fd, inheritable=False)
        return spec, variables

    main = partial(_work_in_child, load, writers)
    server.fork(main, close=[channel.close, _forget_exit_handlers, gc.freeze])


def send(server: ForkServer, spec: ObjectiveSpec) -> str | None:
    """Start a server of fresh processes. Returns why the objective can't be sent, if it can't."""
    with tempfile.TemporaryFile() as file:
        try:
            pickling.dump(spec, file)
        except Exception as error:
            return f"the objective can't be sent to another process ({error})"
        file.flush()
        server.spawn(f"{__name__}:{work_on_pickle.__name__}", file.fileno())
    return None


def work_on_pickle(channel: Channel) -> None:
    descriptor = int(sys.argv[-1])

    def load() -> tuple[ObjectiveSpec, TrialVariables]:
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as file:
            spec = pickling.load(file)
        return spec, TrialVariables(spec.roots)

    _work_in_child(load, None, channel)


def retire(server: ForkServer) -> None:
    server.retire()
    if not _retired:
        atexit.register(wait_for_threads)
    _retired[:] = [server, *(each for each in _retired if not each.has_ended())]


def wait_for_threads() -> None:
    """A worker lives on until the threads that its trials started have ended, as under python."""
    if _retired and not all(server.has_ended(GRACE_SECONDS) for server in _retired):
        output.note("Waiting for threads that the trials have started. Ctrl-C ends them.")
        try:
            for server in _retired:
                server.has_ended(None)
        except KeyboardInterrupt:
            for server in _retired:
                with suppress(psutil.NoSuchProcess):
                    server.process.kill()
    _retired.clear()


def seek_to_ends() -> None:
    """The workers have written to the files that this process holds open."""
    for file in open_writers():
        with suppress(OSError, ValueError):
            if not file.readable():
                file.seek(0, os.SEEK_END)


def keep_open_files(study_folder: Path) -> None:
    """Keep the logs of this process's ranks from the workers, which repeat the set-up."""
    for process in (own := psutil.Process(), *own.children()):
        with suppress(psutil.Error):
            for file in process.open_files():
                if getattr(file, "mode", "") in ("w", "a") and file.fd > 2:
                    Journal(study_folder).add(Path(file.path))


@contextmanager
def forked_ranks(spec: ObjectiveSpec, options: RunnerConfig, channel: Channel) -> Iterator[Leader]:
    """For a calling process that is rank 0, and whose set-up the other ranks have not run."""
    if obstacle := obstacle_to_forking():
        raise UsageError(
            f"The other ranks can't be started, since {obstacle}. Start the script with "
            "`trialyard run --nproc-per-trial N`, which runs its set-up in each rank."
        )
    flush_all(open_writers())

    def rank(own: Channel) -> None:
        _forget_exit_handlers()
        follow_trials(own, lambda: spec)

    with patch.dict(os.environ):
        leader = Leader(options.nproc_per_trial, channel.send, rank)
        try:
            leader.await_loading()
            yield leader
        finally:
            leader.close()


def follow_trials(channel: Channel, load: Callable[[], ObjectiveSpec]) -> NoReturn:
    """Be a rank other than 0. Its writes are noted as its worker's, so that they can be undone."""

    def watched_objective() -> Callable[[Any], Any]:
        spec, writers = load(), open_writers()
        flush_all(writers)
        names = strings_in(take_snapshot(spec.roots))
        watcher = cache(lambda folder, worker: FileWatcher(folder, worker, names, writers))

        def objective(trial: Any) -> Any:
            context = current_context()
            assert context and context.info
            context.objective, info = spec.objective, context.info
            with watcher(info.folder.parent, info.worker or 0).watching(info.number, info.folder):
                return spec.objective(trial)

        return objective

    follow(channel, watched_objective)


def work_until_shutdown(
    channel: Channel, load: Load, leader: Leader | None, writers: list[Any] | None = None
) -> NoReturn:
    supervisor = SupervisorConnection(channel)
    # The supervisor's way to end a trial that hangs: where it stood goes to its log.
    faulthandler.register(signal.SIGUSR2, 2, chain=True)
    try:
        spec, variables = load()
        if leader:
            leader.await_loading()
    except Exception as error:
        supervisor.exit(FatalError(user_traceback(error)))
    supervisor.send(Loaded())
    assignment = supervisor.expect(Assignment)
    held = open_writers() if writers is None else writers
    work(supervisor, lambda: Worker(supervisor, assignment, spec, variables, held, leader))
    supervisor.expect(Shutdown)
    supervisor.exit()


def _work_in_child(load: Load, writers: list[Any] | None, channel: Channel) -> None:
    ranks = receive_launch(channel).options.nproc_per_trial
    for name in ("stdout", "stderr"):
        if is_notebook(getattr(sys, name)):
            setattr(sys, name, getattr(sys, f"__{name}__"))
    leader = None
    if ranks > 1:
        leader = Leader(ranks, channel.send, lambda own: follow_trials(own, lambda: load()[0]))
    work_until_shutdown(channel, load, leader, writers)


def receive_launch(channel: Channel) -> Launch:
    """The first step of a fork server's child."""
    if not isinstance(launch := channel.next(), Launch):
        os._exit(1)
    remember_arguments(launch.options.arguments)
    faulthandler.enable(2)
    environment = dict(launch.environment)
    threads = int(environment.pop("OMP_NUM_THREADS", 0))
    os.environ.update(environment)
    if threads and not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(threads)
        # The libraries that are loaded have read the variable already.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(min(threads, torch.get_num_threads()))
        for library in ThreadpoolController().lib_controllers:
            library.set_num_threads(min(threads, library.num_threads))
    return launch


def _forget_exit_handlers() -> None:
    """Those of the set-up are for the calling process to run, once."""
    atexit._clear()  # noqa: SLF001
    atexit.register(logging.shutdown)
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]  # noqa: SLF001
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]  # noqa: SLF001
    _retired.clear()
