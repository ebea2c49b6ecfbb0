"""How a supervisor starts: a command starts it and then the program, or the program starts it."""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace

from ...storage.errors import StorageError
from ...storage.secrets import hide_secrets, mask
from ...storage.sql.schema import open_database
from ...storage.sql.url import parse_url, remember_secrets, sqlite_file
from ..errors import UsageError
from ..gpus import choose_gpus, gpu_sets, worker_environment
from ..ranks.rendezvous import refuse_under_torchrun
from ..study.config import RunnerConfig
from ..study.copies import edit_since_submit, submitted_copies, use_copies
from ..study.join import OtherSetUp, check_writable
from ..study.run_record import finish_run
from ..worker.messages import Channel, Done, Launch, OptimizeCall
from ..worker.supervisor_connection import GRACE_SECONDS, STOP_SIGNALS
from .fork_server import ForkServer
from .jobs import RunnerJob
from .process import Process
from .program import UserProgram, notebook_display
from .signals import Signals
from .supervisor import supervise


def run(job: RunnerJob, program_main: Callable[[Channel], object]) -> int:
    """Start the user's program, and supervise each of its calls. Returns the exit status.

    Raises ``UsageError`` or ``StorageError`` for bad input.
    """
    options = job.options
    _check(options)
    use_copies(submitted_copies())
    (launcher, requests), (workers, for_program) = socket.socketpair(), socket.socketpair()
    server = ForkServer(requests)
    server.fork(program_main, close=[launcher.close, workers.close])
    requests.close()
    with launcher, workers, for_program, Signals() as signals:
        launch = Launch(
            options=options, environment=_environment(options), workers=for_program.fileno()
        )
        if options.storage:  # A bad URL is refused before the script takes its time to load.
            url = parse_url(options.storage)
            if not (file := sqlite_file(url)) or file.exists():
                open_database(url).check_writable()
        program = UserProgram(signals, workers, launcher)
        try:
            return _serve(program, job, launch)
        except UsageError as error:
            if not program.killed_by:
                raise
            program.print(f"Error: {error}", sys.stderr)
            return 128 + program.killed_by
        finally:
            if program.launch:
                program.caller.close()
            server.retire()


def _check(options: RunnerConfig) -> None:
    if options.storage:
        remember_secrets(parse_url(options.storage))
    hide_secrets(options.arguments)
    check_writable(options.root)
    refuse_under_torchrun()
    if edit := edit_since_submit(in_trial=False):
        raise UsageError(edit)


def _environment(options: RunnerConfig) -> dict[str, str]:
    gpus, ranks = gpu_sets(choose_gpus(options.gpus), options), options.nproc_per_trial
    # Otherwise `torch.cuda.is_available()` starts CUDA, and no worker can be forked.
    check = "PYTORCH_NVML_BASED_CUDA_CHECK"
    environment = {check: os.environ.get(check, "1")}
    if ranks > 1:  # They meet during the set-up, on the first worker's GPUs.
        return environment | worker_environment(0, options.workers or len(gpus) or 1, gpus, ranks)
    visible = worker_environment(0, 1, [",".join(gpus)] if gpus else [])
    return environment | {name: value for name, value in visible.items() if "OMP" not in name}


def _serve(program: UserProgram, job: RunnerJob, launch: Launch) -> int:
    signals, last, done, status = program.signals, None, Done(), 0
    program.start(replace(launch, set_up=job.set_up()))
    while (call := _next_call(program, is_first=last is None)) is not None:
        try:
            last, done = call, supervise(program, job, call)
        except OtherSetUp as other:
            set_up = replace(job.set_up(), seed=other.seed, calls=(other.call,), is_quiet=True)
            program.start(replace(launch, set_up=set_up))
            continue
        if done.error:
            program.print(f"Error: {done.error}", sys.stderr)
        has_script = job.followed(call.script).has_study
        if has_script and program.caller.poll() is None:  # The script decides what a signal means.
            signals.received, signals.forced = None, False
        status = 1 if done.error else 128 + signals.received if signals.received else 0
        program.caller.channel.send(done if has_script else Done(goes_on=False))
    code = program.caller.poll() or 0
    if last is None and code and not signals.received:
        raise program.died(code, f" while it loaded {job.options.target.file.name}")
    if last and not (code or status or done.is_cut_short) and done.goes_on:
        finish_run(last.options)
    if (number := signals.received or program.killed_by) and (code or last is None):
        return 128 + number
    return status or (code if code >= 0 else 128 - code)


def _next_call(program: UserProgram, *, is_first: bool) -> OptimizeCall | None:
    """``None`` once the program has ended. Meanwhile it gets our signals, as under python."""
    signals, caller = program.signals, program.caller
    if is_passed_on := bool(signals.received and not is_first):
        caller.kill_in(GRACE_SECONDS)  # That signal has ended its call, and it is exiting.
    while True:
        code = caller.poll()
        if (call := program.receive(OptimizeCall)) or code is not None:
            return call
        if signals.received and not is_passed_on and caller.pid:
            is_passed_on = True
            caller.send_signal(signals.received)
            if signals.received != signal.SIGINT:
                caller.kill_in(GRACE_SECONDS)
        if signals.forced:
            caller.kill_in(0)
        signals.wait([caller])


def _supervise_one_call(channel: Channel, workers: socket.socket, in_notebook: bool) -> None:
    """Only ``trialyard.optimize`` starts a supervisor in this way."""
    for number in STOP_SIGNALS:  # The calling process passes them on.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if not isinstance(call := channel.next(), OptimizeCall):
        return
    with Signals(stopping=()) as signals:
        program = UserProgram(signals, workers)
        program.caller = Process(channel)
        program.notebook = notebook_display(channel) if in_notebook else None
        try:
            _check(call.options)
            done = supervise(program, RunnerJob(call.options), call)
        except (UsageError, StorageError) as error:
            done = Done(error=UsageError(mask(str(error))))
        channel.send(done)


if __name__ == "__main__":
    ends = [socket.socket(fileno=int(word)) for word in sys.argv[1:3]]
    _supervise_one_call(Channel(ends[0]), ends[1], in_notebook=sys.argv[3] == "notebook")
