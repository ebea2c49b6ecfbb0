"""An idle process that forks a child whenever the supervisor asks, and tells how each has ended.

A child has a process group of its own. The server ends that group when the child exits or the
supervisor dies, so no program that a trial started outlives it. A request is up to three
descriptors: for the child's messages, for its status, and for its output. Any message on the second
lets the child live on after the supervisor.
"""

from __future__ import annotations

import fcntl
import os
import pkgutil
import signal
import socket
import sys
import termios
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NoReturn

import psutil

from ..worker.messages import Channel
from ..worker.supervisor_connection import STOP_SIGNALS, die_with_parent


class ForkServer:
    """The side of the process that starts one. The server takes requests until ``retire``."""

    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._lifeline, self._held = os.pipe()

    def fork(
        self, main: Callable[[Channel], object], *, close: Sequence[Callable[[], None]]
    ) -> None:
        """The children share this process's memory. The server first calls each of ``close``."""
        if not (pid := os.fork()):
            try:
                os.close(self._held)
                for each in close:
                    each()
                _serve(self._requests, self._lifeline, main)
            finally:
                os._exit(1)
        self.process = psutil.Process(pid)

    def spawn(self, main: str, file: int) -> None:
        """The children are fresh processes. ``main``, a ``MODULE:FUNCTION``, may read ``file``."""
        descriptors = (self._requests.fileno(), self._lifeline, file)
        # -P keeps the working folder off the path.
        self.process = psutil.Popen(
            [sys.executable, "-P", "-m", __name__, main, *map(str, descriptors)],
            pass_fds=descriptors,
            process_group=0,
        )

    def retire(self) -> None:
        os.close(self._held)
        os.close(self._lifeline)

    def has_ended(self, timeout: float | None = 0) -> bool:
        """Once retired, it ends with the last of its children."""
        return not psutil.wait_procs([self.process], timeout)[1]


def _serve(requests: socket.socket, lifeline: int, main: Callable[[Channel], object]) -> NoReturn:
    os.setpgid(0, 0)
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    # Slurm and systemd signal every process, and the children need their time to save.
    before = {n: signal.signal(n, lambda *_: None) for n in (*STOP_SIGNALS, signal.SIGCHLD)}
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    children: dict[int, Channel] = {}
    detached: set[int] = set()
    asking, server = [requests.fileno(), lifeline], os.getpid()
    while asking or children:
        listening = [status.fileno() for status in children.values() if not status.closed]
        ready = wait([woken, *asking, *listening])
        if woken in ready:
            woken.recv(4096)
        for pid, status in list(children.items()):
            detached |= {pid} if status.receive() else set()
            ended, code = os.waitpid(pid, os.WNOHANG)
            if ended or (status.closed and pid not in detached):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
            if ended:
                status.send(os.waitstatus_to_exitcode(code))
                children.pop(pid).close()
        if not set(asking) & set(ready):
            continue
        if lifeline in ready or not (given := socket.recv_fds(requests, 1, 3)[1]):
            asking = []
            continue
        ends = [socket.socket(fileno=descriptor) for descriptor in given[:2]]
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            for other in (requests, woken, wake, ends[1]):
                other.close()
            for status in children.values():
                status.close()
            os.close(lifeline)
            _run_child(server, ends[0], given[2:], main)
        with suppress(OSError):
            os.setpgid(pid, pid)
        children[pid] = Channel(ends[1])
        children[pid].send(pid)
        ends[0].close()
        for output in given[2:]:
            os.close(output)
    os._exit(0)


def _run_child(
    server: int, end: socket.socket, output: list[int], main: Callable[[Channel], object]
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        die_with_parent(server)
        end.set_inheritable(False)
        # Outside the terminal's foreground group, touching the terminal would stop the process.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        with suppress(OSError):  # Once it is not ours, `input()` may read from it even so.
            fcntl.ioctl(0, termios.TIOCNOTTY)
        for descriptor in output:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            os.close(descriptor)
        main(Channel(end))
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)


if __name__ == "__main__":
    for number in map(int, sys.argv[2:]):
        os.set_inheritable(number, False)
    entry = pkgutil.resolve_name(sys.argv[1])
    _serve(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]), entry)
