"""The supervisor of one call of ``trialyard.optimize``. Only that function runs this."""

from __future__ import annotations

import signal
import socket
import sys

from ...storage.errors import StorageError
from ...storage.secrets import mask, remember_arguments
from ..errors import UsageError
from ..ranks.rendezvous import refuse_under_torchrun
from ..study.join import check_writable
from ..worker.messages import Channel, Done, OptimizeCall
from ..worker.supervisor_connection import STOP_SIGNALS
from .job import RunnerJob
from .process import WorkerProcess
from .program import UserProgram
from .signals import Signals
from .supervisor import supervise


def main(channel: Channel, workers: socket.socket, in_notebook: bool) -> None:
    if not isinstance(call := channel.next(), OptimizeCall):
        return
    remember_arguments(call.options.arguments)
    with Signals(stopping=()) as signals:
        program = UserProgram(signals, workers, in_notebook)
        program.caller = WorkerProcess(channel, None)
        try:
            check_writable(call.options.root)
            refuse_under_torchrun()
            done = supervise(program, RunnerJob(call.options), call)
        except (UsageError, StorageError) as error:
            done = Done(error=UsageError(mask(str(error))))
        channel.send(done)


if __name__ == "__main__":
    for number in STOP_SIGNALS:  # The calling process passes them on.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    ends = [socket.socket(fileno=int(word)) for word in sys.argv[1:3]]
    main(Channel(ends[0]), ends[1], in_notebook=sys.argv[3] == "notebook")
