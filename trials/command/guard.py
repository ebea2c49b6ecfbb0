"""The guard: a small process between a trial and its program, which ends all that it started.

It runs as ``python -I -S guard.py OWNER SOCKET PIPE PIPE BACKLOG BACKLOG UNREAD FOLDER WORD...``,
so it imports nothing of ours and starts in milliseconds. It has a session of its own, and so
survives the SIGKILL that ends its owner. On Linux it is a subreaper: every orphan below it becomes
its child, also after ``setsid``. Elsewhere only the program's process group is ended.

It sends the lines ``pid N``, ``errno N`` and ``exit N``, and ``done 0`` once it has no child left.
A byte from the owner asks the program to end. The socket's closing, or the owner's death, kills it.
Last of all, what the owner has not recorded of the two streams is saved in the file UNREAD.
"""

import ctypes
import os
import select
import signal
import sys
import time
from contextlib import suppress

FOLDER = "TRIALYARD_PROGRAM_DIR"
"""The variable that marks the program's processes, and not the guard, with their ``{dir}``."""

_TICK_SECONDS = 0.1
# What the program leaves behind gets a tick to end by itself, then SIGTERM, and this long.
_LEFTOVER_SECONDS = 2.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Guard:
    def __init__(self, socket: int, owner: int) -> None:
        self._socket, self._owner = socket, owner
        self._program = 0
        self._ended_at: float | None = None
        self._terminated: set[int] = set()
        self._is_suspended = self._must_end = False
        self._poll = select.poll()

    def run(self, words: list[str]) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for descriptor in (self._socket, woken):
            self._poll.register(descriptor, select.POLLIN)
        # Slurm signals every process of a job. A handler, unlike SIG_IGN, is not inherited.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._program = os.fork() or self._become(words)
        try:
            self._say("pid", self._program)
            self._watch()
        finally:
            self._kill_all()
        self._say("done", 0)
        while os.getppid() == self._owner and self._listen():
            pass

    def _become(self, words: list[str]) -> int:
        try:
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
                signal.signal(number, signal.SIG_DFL)
            os.execvp(words[0], words)
        except OSError as error:
            self._say("errno", error.errno or 0)
        finally:
            os._exit(127)

    def _watch(self) -> None:
        while self._reap() and os.getppid() == self._owner:
            since_end = 0.0 if self._ended_at is None else time.monotonic() - self._ended_at
            if since_end > _LEFTOVER_SECONDS and not self._must_end:
                return
            if self._must_end or since_end > _TICK_SECONDS:
                self._terminate()
            self._follow_suspension()
            if not self._listen():
                return

    def _listen(self) -> bool:
        """Wait a tick for a signal, or a byte from the owner. ``False`` if the socket is closed."""
        ready = [descriptor for descriptor, _ in self._poll.poll(_TICK_SECONDS * 1000)]
        self._must_end |= self._socket in ready
        return all(map(_read, ready))

    def _reap(self) -> bool:
        """Returns whether a child is left."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._program and self._ended_at is None:
                    self._ended_at = time.monotonic()
                    self._say("exit", os.waitstatus_to_exitcode(ended[1]))
            return True
        return False

    def _terminate(self) -> None:
        """Only the program while it lives, since it may need its own children in order to save."""
        targets = [self._program] if self._ended_at is None else _children().get(os.getpid(), [])
        for pid in set(targets) - self._terminated:
            self._terminated.add(pid)
            _kill(pid, signal.SIGTERM)

    def _follow_suspension(self) -> None:
        """Ctrl-Z stops only the owner, and nothing announces that to a child."""
        is_suspended = _status(self._owner)[:1] == [b"T"]
        if is_suspended != self._is_suspended:
            self._is_suspended = is_suspended
            self._signal_all(signal.SIGSTOP if is_suspended else signal.SIGCONT)

    def _kill_all(self) -> None:
        while self._reap():  # A process may fork between the listing and the kill.
            self._signal_all(signal.SIGKILL)
            time.sleep(0.002)
        if sys.platform != "linux":
            _kill(-self._program, signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        if self._ended_at is None:
            _kill(-self._program, number)
        children = _children()
        pending = children.pop(os.getpid(), [])
        while pending:
            pid = pending.pop()
            _kill(pid, number)
            pending += children.pop(pid, [])

    def _say(self, word: str, number: int) -> None:
        with suppress(OSError):
            os.write(self._socket, f"{word} {number}\n".encode())


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


def _read(descriptor: int, size: int = 4096) -> bytes:
    with suppress(OSError):
        return os.read(descriptor, size)
    return b""


def _kill(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


def _status(pid: int) -> list[bytes]:
    """Its state, its parent and so on. Empty if it is gone, or there is no ``/proc``."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].split()
    return []


def _children() -> dict[int, list[int]]:
    """By parent. Importing psutil would take longer than all the rest."""
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if sys.platform == "linux" else ():  # noqa: PTH208
        if name.isdigit() and (status := _status(int(name))):
            children.setdefault(int(status[1]), []).append(int(name))
    return children


def _save_unread(pipes: list[int], backlogs: list[int], path: str) -> None:
    """The program's checkpoint may be later than the last report that its owner has seen."""
    unread = [
        (_read(backlog, 1 << 22) + _read(pipe, 1 << 20)).rpartition(b"\n")[0]
        for pipe, backlog in zip(pipes, backlogs, strict=True)
    ]
    if any(unread):
        os.umask(0o077)  # The output may repeat a secret.
        with open(path, "wb") as file:  # noqa: PTH123
            file.write(b"\n".join([*unread, b""]))


def main() -> None:
    owner, socket, *streams = map(int, sys.argv[1:7])
    for descriptor in (socket, *streams):
        os.set_inheritable(descriptor, False)
    unread, os.environ[FOLDER], *words = sys.argv[7:]
    Guard(socket, owner).run(words)
    _save_unread(streams[:2], streams[2:], unread)


if __name__ == "__main__":
    main()
