"""A running program, as its trial sees it: its output, its exit status, and ending it."""

from __future__ import annotations

import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from .lines import LineBuffer

_GUARD = Path(__file__).with_name("guard.py")
_CHUNK_BYTES = 1 << 16
_TAIL_CHARACTERS = 1 << 15


class Program:
    """Starts it below a guard. What it prints is passed on to this process's own streams."""

    def __init__(self, words: Sequence[str]) -> None:
        self.has_ended = False
        """Whether all that it started is gone too, and all its output is read."""
        self.tail = ""
        """The end of its output."""
        self._said = b""
        self._socket, theirs = socket.socketpair()
        with theirs:
            numbers = (str(theirs.fileno()), str(os.getpid()))
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", _GUARD, *numbers, *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        assert self._guard.stdout and self._guard.stderr
        # Two pipes, so that a progress bar on one does not cut into a line on the other.
        self._pipes = {
            self._guard.stdout.fileno(): ("stdout", LineBuffer()),
            self._guard.stderr.fileno(): ("stderr", LineBuffer()),
        }
        self._selector = selectors.DefaultSelector()
        for descriptor in (*self._pipes, self._socket.fileno()):
            os.set_blocking(descriptor, False)
            self._selector.register(descriptor, selectors.EVENT_READ)

    @property
    def status(self) -> int | None:
        """Negative for a signal. ``None`` while it runs."""
        status = self._heard("exit")
        return -signal.SIGKILL if status is None and self.has_ended else status

    @property
    def start_error(self) -> int | None:
        """The ``errno``, if it could not be started."""
        return self._heard("errno")

    def read(self, seconds: float) -> str:
        """Wait this long at most, and return the lines that it has finished since the last call."""
        ready = {key.fd for key, _ in self._selector.select(seconds)}
        text = "".join(self._read_pipe(pipe) or "" for pipe in self._pipes if pipe in ready)
        if self._socket.fileno() in ready and not self._listen():
            text += self._finish()
        shown = text
        for name, buffer in self._pipes.values() if self.has_ended else ():
            if rest := buffer.rest():
                _pass_on(b"\n", getattr(sys, name))
                shown += rest
                # A kill may have cut a number short, and a line that is drawn over is not final.
                if self.status == 0 and "\r" not in rest:
                    text += rest
        self.tail = (self.tail + shown)[-_TAIL_CHARACTERS:]
        return text

    def terminate(self) -> None:
        """Send it SIGTERM, once."""
        with suppress(OSError):
            self._socket.send(b"\0")

    def kill(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # It may be stuck on a dead file system.
            self._guard.wait(5)
        for thing in (self._selector, self._socket, self._guard.stdout, self._guard.stderr):
            if thing:
                thing.close()

    def _listen(self) -> bool:
        """Returns whether the guard is still there."""
        try:
            said = self._socket.recv(4096)
        except ConnectionError:
            return False
        self._said += said
        return bool(said)

    def _heard(self, word: str) -> int | None:
        words = self._said.decode().split()
        return int(words[words.index(word) + 1]) if word in words else None

    def _finish(self) -> str:
        self.has_ended, text = True, ""
        if self._guard.wait() and (pid := self._heard("pid")):  # Somebody killed the guard.
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        for pipe in self._pipes:
            for _ in range(32):  # More than a pipe holds. A process that escaped could write on.
                if (more := self._read_pipe(pipe)) is None:
                    break
                text += more
        return text

    def _read_pipe(self, pipe: int) -> str | None:
        try:
            data = os.read(pipe, _CHUNK_BYTES)
        except BlockingIOError:
            return None
        if not data:
            with suppress(KeyError):
                self._selector.unregister(pipe)
            return None
        name, buffer = self._pipes[pipe]
        _pass_on(data, getattr(sys, name))
        return buffer.add(data)


def _pass_on(data: bytes, stream: TextIO) -> None:
    """On a full disk it is lost, and the reports in it still count."""
    with suppress(OSError, ValueError):
        if hasattr(stream, "buffer"):
            stream.flush()
            stream.buffer.write(data)
        else:  # A notebook's.
            stream.write(data.decode(errors="replace"))
        stream.flush()
