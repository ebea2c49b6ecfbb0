"""``run`` and ``confirm``: start the user's program, and supervise each of its calls."""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace

from ...storage.secrets import remember_arguments
from ...storage.sql.schema import open_database
from ...storage.sql.url import parse_url, sqlite_file
from ..errors import UsageError, describe_exit
from ..gpus import choose_gpus, gpu_sets, worker_environment
from ..ranks.rendezvous import refuse_under_torchrun
from ..study.config import RunnerConfig
from ..study.join import OtherSetUp, check_writable
from ..study.run_record import finish_run
from ..study.source import use_copies
from ..study.submitted import submitted_copies
from ..worker.messages import Channel, Done, Launch, OptimizeCall
from ..worker.supervisor_connection import GRACE_SECONDS
from .fork_server import ForkServer
from .job import RunnerJob
from .program import LaunchedProgram, raise_if_fatal
from .signals import TICK_SECONDS, Signals
from .supervisor import supervise


def run(job: RunnerJob, program_main: Callable[[Channel], object]) -> int:
    """Returns the exit status. Raises ``UsageError`` or ``StorageError`` for bad input."""
    options = job.options
    remember_arguments(options.arguments)
    use_copies(submitted_copies())
    check_writable(options.root)
    refuse_under_torchrun()
    environment = _environment(options)
    (launcher, requests), (workers, for_program) = socket.socketpair(), socket.socketpair()
    server = ForkServer(requests)
    # The order of a set of strings must be the same whenever the set-up is run again.
    if sys.flags.hash_randomization and os.environ.get("PYTHONHASHSEED", "random") == "random":
        entry = f"{program_main.__module__}:{program_main.__name__}"
        server.spawn(entry, environment, for_program.fileno())
    else:
        server.fork(program_main, close=[launcher.close, workers.close])
    launch = Launch(options=options, environment=environment, workers=for_program.fileno())
    requests.close()
    with launcher, workers, for_program, Signals() as signals:
        if options.storage:  # A bad URL is refused before the script takes its time to load.
            url = parse_url(options.storage)
            if not (file := sqlite_file(url)) or file.exists():
                open_database(url).check_writable()
        program = LaunchedProgram(signals, workers, launcher, replace(launch, set_up=job.set_up()))
        try:
            return _serve(program, job)
        finally:
            program.caller.close()
            server.retire()


def _environment(options: RunnerConfig) -> dict[str, str]:
    gpus, ranks = gpu_sets(choose_gpus(options.gpus), options), options.nproc_per_trial
    # Otherwise `torch.cuda.is_available()` starts CUDA, and no worker can be forked.
    usual = {"PYTHONHASHSEED": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    environment = {name: os.environ.get(name, value) for name, value in usual.items()}
    environment["PYTHONHASHSEED"] = environment["PYTHONHASHSEED"].replace("random", "0")
    if ranks > 1:  # They meet during the set-up, on the first worker's GPUs.
        return environment | worker_environment(0, options.workers or len(gpus) or 1, gpus, ranks)
    visible = worker_environment(0, 1, [",".join(gpus)] if gpus else [])
    return environment | {name: value for name, value in visible.items() if "OMP" not in name}


def _serve(program: LaunchedProgram, job: RunnerJob) -> int:
    signals, last, done, status = program.signals, None, Done(), 0
    while (call := _next_call(program)) is not None:
        try:
            last, done = call, supervise(program, job, call)
        except OtherSetUp as other:
            program.caller.close()
            program.start(
                replace(job.set_up(), seed=other.seed, calls=(other.call,), is_quiet=True)
            )
            continue
        if done.error:
            program.print(f"Error: {done.error}", sys.stderr)
        has_script = job.followed(call.script).has_study
        status = 1 if done.error else 128 + signals.received if signals.received else 0
        if has_script and program.caller.poll() is None:
            signals.received, signals.forced, status = None, False, int(bool(done.error))
        program.caller.channel.send(done if has_script else Done(goes_on=False))
    code = program.caller.poll() or 0
    if last is None and code and not signals.received:
        name = job.options.target.file.name
        raise UsageError(f"The process died {describe_exit(code)} while it loaded {name}.")
    if last and not (code or status or done.is_cut_short) and done.goes_on:
        finish_run(last.options)
    if signals.received and (code or last is None):
        return 128 + signals.received
    return status or (code if code >= 0 else 128 - code)


def _next_call(program: LaunchedProgram) -> OptimizeCall | None:
    """``None`` once the program has ended. Meanwhile it gets our signals, as under python."""
    signals, caller, is_passed_on = program.signals, program.caller, False
    while True:
        code = caller.poll()
        for message in program.listen():
            raise_if_fatal(message)
            if isinstance(message, OptimizeCall):
                return message
        if code is not None:
            return None
        if signals.received and not is_passed_on and caller.pid:
            is_passed_on = True
            caller.signal_group(signals.received)
            if signals.received != signal.SIGINT:
                caller.kill_in(GRACE_SECONDS)
        if signals.forced:
            caller.kill_in(0)
        signals.wait(TICK_SECONDS, [caller])
