"""An idle process that forks a child whenever the supervisor asks, and tells how each has ended.

A child has a process group of its own. The server ends that group when the child exits or the
supervisor dies, so no program that a trial started outlives it.
"""

from __future__ import annotations

import os
import pkgutil
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import psutil

from ..worker.messages import Channel
from ..worker.supervisor_connection import STOP_SIGNALS, die_with_parent


class ForkServer:
    """The side of the process that starts one. The server takes requests until ``retire``."""

    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._lifeline, self._held = os.pipe()
        self._process: psutil.Process | None = None

    def fork(
        self, main: Callable[[Channel], object], *, close: Sequence[Callable[[], None]]
    ) -> None:
        """The children share this process's memory. The server first calls each of ``close``."""
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self._held)
                for each in close:
                    each()
                _serve(self._requests, self._lifeline, main)
            finally:
                os._exit(1)
        self._process = psutil.Process(self.pid)

    def spawn(self, main: str, environment: Mapping[str, str], *descriptors: int) -> None:
        """The children are fresh processes. ``main`` is ``MODULE:FUNCTION``."""
        descriptors = (self._requests.fileno(), self._lifeline, *descriptors)
        # -P keeps the working folder off the path.
        self._process = psutil.Popen(
            [sys.executable, "-P", "-m", __name__, main, *map(str, descriptors)],
            pass_fds=descriptors,
            env=os.environ | dict(environment),
            process_group=0,
        )
        self.pid = self._process.pid

    def retire(self) -> None:
        os.close(self._held)
        os.close(self._lifeline)

    def has_died(self) -> bool:
        return self.wait(0)

    def wait(self, seconds: float | None) -> bool:
        """Returns whether it has ended. Once retired, it ends with the last of its children."""
        try:
            if self._process:
                self._process.wait(seconds)
        except psutil.TimeoutExpired:
            return False
        return True


class Child:
    """The supervisor's side of one forked process."""

    def __init__(self, requests: socket.socket, output: int | None) -> None:
        """Without ``output``, it writes where the server does."""
        (ours, theirs), (status, server) = socket.socketpair(), socket.socketpair()
        with theirs, server:
            given = [theirs.fileno(), server.fileno(), *([] if output is None else [output])]
            socket.send_fds(requests, [b"!"], given)
        self.channel, self.status = Channel(ours), Channel(status)
        self.pid: int | None = None
        self._code: int | None = None

    def poll(self) -> int | None:
        for number in self.status.receive():
            assert isinstance(number, int)
            self.pid, self._code = (number, None) if self.pid is None else (self.pid, number)
        return -signal.SIGKILL if self._code is None and self.status.closed else self._code

    def detach(self) -> None:
        """Let it live on after the supervisor."""
        self.status.send(None)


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
        poll = select.poll()
        for each in (
            woken.fileno(),
            *asking,
            *(s.fileno() for s in children.values() if not s.closed),
        ):
            poll.register(each, select.POLLIN)
        ready = [descriptor for descriptor, _ in poll.poll()]
        if woken.fileno() in ready:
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
        if lifeline in ready or requests.fileno() not in ready:
            asking = [] if lifeline in ready else asking
            continue
        if not (given := socket.recv_fds(requests, 1, 3)[1]):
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
