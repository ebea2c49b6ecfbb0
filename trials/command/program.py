"""A running program, as its trial sees it: its lines of output, its exit status, and ending it."""

from __future__ import annotations

import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import psutil

from .guard import FOLDER

MAX_LINE_BYTES = 1 << 20

_GUARD = Path(__file__).with_name("guard.py")
_CHUNK_BYTES = 1 << 16
_TAIL_CHARACTERS = 1 << 15
_ESCAPE_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x08")


class LineBuffer:
    """Holds a line back until it is finished. Of an endless one, it keeps the end."""

    def __init__(self) -> None:
        self._unfinished = b""

    def add(self, data: bytes) -> str:
        """The lines that this finishes, each with its newline."""
        finished, newline, unfinished = (self._unfinished + data).rpartition(b"\n")
        drawn_from = max(unfinished.rstrip(b"\r").rfind(b"\r"), 0)
        self._unfinished = unfinished[drawn_from:][-MAX_LINE_BYTES:]
        return (finished + newline).decode(errors="replace")

    def rest(self) -> str:
        return self.add(b"\n") if self._unfinished else ""


class _Stream:
    """The program's stdout or stderr, read so that a kill loses nothing of it.

    The kernel moves the bytes to a file in memory, which the guard has open too. That file's
    position marks how far their lines have been recorded, and the guard saves what follows.
    """

    def __init__(self, name: str, poll: select.poll) -> None:
        self.lines, self._name, self._poll = LineBuffer(), name, poll
        self._size = self._lines_end = 0
        self.pipe, self.writing_end = os.pipe()
        os.set_blocking(self.pipe, False)
        poll.register(self.pipe, select.POLLIN)
        is_linux = hasattr(os, "memfd_create")
        self.file = os.memfd_create("backlog") if is_linux else os.open(os.devnull, os.O_RDONLY)

    def read(self) -> str | None:
        """The lines that are now finished. ``None`` if the pipe is empty, or closed."""
        with suppress(BlockingIOError, KeyError):
            if data := self._take():
                self.pass_on(data)
                return self.lines.add(data)
            self._poll.unregister(self.pipe)
        return None

    def pass_on(self, data: bytes) -> None:
        """To this process's stream. On a full disk it is lost, and its reports still count."""
        stream = getattr(sys, self._name)
        with suppress(OSError, ValueError):
            if hasattr(stream, "buffer"):
                stream.flush()
                stream.buffer.write(data)
            else:  # A notebook's.
                stream.write(data.decode(errors="replace"))
            stream.flush()

    def _take(self) -> bytes:
        try:
            count = os.splice(
                self.pipe, self.file, _CHUNK_BYTES, None, self._size, os.SPLICE_F_NONBLOCK
            )
        except BlockingIOError:
            raise
        except (AttributeError, OSError):  # This system can't, or it limits the size of files.
            return os.read(self.pipe, _CHUNK_BYTES)
        data = os.pread(self.file, count, self._size)
        if b"\n" in data:
            self._lines_end = self._size + data.rindex(b"\n") + 1
        self._size += count
        return data

    def mark_recorded(self) -> None:
        if self._size > MAX_LINE_BYTES or 0 < self._lines_end == self._size:
            os.ftruncate(self.file, 0)
            self._size = self._lines_end = 0
        os.lseek(self.file, self._lines_end, os.SEEK_SET)


def visible(line: str) -> str:
    """What follows the last carriage return, without colours."""
    return _ESCAPE_CODES.sub("", line.rstrip("\r").rpartition("\r")[2])


def kill_orphans(folder: Path) -> None:
    """Kill the processes on this host that were started for this ``{dir}``.

    A guard does that itself, unless it is killed too. The processes are known by their environment.
    """
    deadline = time.monotonic() + 10  # One may be stuck on a dead file system.
    while time.monotonic() < deadline:
        everyone = psutil.process_iter(["environ"])
        orphans = [p for p in everyone if (p.info["environ"] or {}).get(FOLDER) == str(folder)]
        if not orphans:
            return
        _signal(orphans, signal.SIGKILL)
        time.sleep(0.01)


class Program:
    """Starts it below a guard. What it prints is passed on to this process's own streams."""

    def __init__(self, words: Sequence[str], folder: Path, cwd: Path, unread: Path) -> None:
        """If this process dies, the output that it has not recorded is saved in ``unread``."""
        from ...storage.sql.url import environment_without_passwords  # It imports SQLAlchemy.

        self.has_ended = False
        """Whether all that it started is gone too, and all its output is read."""
        self.tail = ""
        """The end of its output."""
        self._folder, self._said = folder, dict[str, int]()
        self._poll = select.poll()
        with ExitStack() as ours, ExitStack() as theirs:
            self._socket, their_socket = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(their_socket)
            self._poll.register(self._socket, select.POLLIN)
            # Two pipes, so that a progress bar on one does not cut into a line on the other.
            self._streams = out, err = _Stream("stdout", self._poll), _Stream("stderr", self._poll)
            for stream in self._streams:
                ours.callback(os.close, stream.pipe)
                ours.callback(os.close, stream.file)
                theirs.callback(os.close, stream.writing_end)
            shared = (their_socket.fileno(), out.pipe, err.pipe, out.file, err.file)
            arguments = map(str, (os.getpid(), *shared, unread, folder, *words))
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", _GUARD, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=out.writing_end,
                stderr=err.writing_end,
                pass_fds=shared,
                cwd=cwd,
                env=environment_without_passwords() | {"PYTHONUNBUFFERED": "1", "PWD": str(cwd)},
                start_new_session=True,
            )
            self._descriptors = ours.pop_all()

    @property
    def status(self) -> int | None:
        """Negative for a signal. ``None`` while it runs."""
        return self._said.get("exit", -signal.SIGKILL if self.has_ended else None)

    @property
    def start_error(self) -> int | None:
        """The ``errno``, if it could not be started."""
        return self._said.get("errno")

    def read(self, seconds: float) -> str:
        """Wait this long at most, and return the lines that it has finished since the last call."""
        ready = dict(self._poll.poll(seconds * 1000))
        text = "".join(stream.read() or "" for stream in self._streams if stream.pipe in ready)
        if self._socket.fileno() in ready and not self._listen():
            text += self._finish()
        shown = text
        for stream in self._streams if self.has_ended else ():
            if rest := stream.lines.rest():
                stream.pass_on(b"\n")
                shown += rest
                # A kill may have cut a number short, and a line that is drawn over is not final.
                if self.status == 0 and "\r" not in rest:
                    text += rest
        self.tail = (self.tail + shown)[-_TAIL_CHARACTERS:]
        return text

    def mark_recorded(self) -> None:
        """The lines that ``read`` has returned will outlast this process."""
        for stream in self._streams:
            stream.mark_recorded()

    def terminate(self) -> None:
        """Send it SIGTERM, once."""
        with suppress(OSError):
            self._socket.send(b"\0")

    def terminate_unless_writing(self, is_watched: Callable[[Path], bool]) -> bool:
        """Send all its processes SIGTERM, unless one has a watched file open for writing.

        They are suspended meanwhile, so that none can begin to write. Returns whether it was sent.
        """
        family: list[psutil.Process] = []
        try:
            family = psutil.Process(self._guard.pid).children(recursive=True)
            _signal(family, signal.SIGSTOP)
            deadline = time.monotonic() + 1
            while any(p.status() == psutil.STATUS_RUNNING for p in family):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.001)
            alive = (p for p in family if p.status() != psutil.STATUS_ZOMBIE)
            opened = [file for process in alive for file in process.open_files()]
            if any(getattr(f, "mode", "w") != "r" and is_watched(Path(f.path)) for f in opened):
                return False
            _signal(family, signal.SIGTERM)
            return True
        except psutil.Error:  # A process has just ended.
            return False
        finally:
            _signal(family, signal.SIGCONT)

    def close(self) -> None:
        """Kill whatever is left of it."""
        with suppress(OSError):  # Closing is not enough, if a fork of this process has a copy.
            self._socket.shutdown(socket.SHUT_WR)
        with suppress(OSError):
            self._socket.settimeout(5)  # It may be stuck on a dead file system.
            while self._socket.recv(4096):
                pass
            self._guard.wait()
        self._descriptors.close()

    def _listen(self) -> bool:
        """Returns whether anything is still running. The guard sends each line in one piece."""
        with suppress(ConnectionError):
            lines = self._socket.recv(4096).decode().splitlines()
            self._said |= {word: int(number) for word, number in map(str.split, lines)}
            return bool(lines) and "done" not in self._said
        return False

    def _finish(self) -> str:
        self.has_ended = True
        if "done" not in self._said and (pid := self._said.get("pid")):  # The guard was killed.
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            kill_orphans(self._folder)
        # 32 chunks are more than a pipe holds. A process that escaped could write on.
        return "".join("".join(islice(iter(each.read, None), 32)) for each in self._streams)


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
