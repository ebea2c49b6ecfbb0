"""One process as its supervisor sees it: its output, its signals, and how it has ended."""

from __future__ import annotations

import math
import os
import re
import signal
import socket
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..worker.messages import Channel, Launch, Lingering, Loaded, Ready

# Of a flood, the screen gets the end. The trial's log has it all.
MAX_BYTES = 8192
_TQDM = re.compile(rb".*?\[[\d:]+[<,][^\]]*\] *")


class LogTail:
    def __init__(self, file: IO[bytes], offset: int = 0) -> None:
        self.file = file
        self._offset = offset
        self._size = offset
        self._unfinished = b""

    def measure(self) -> None:
        """Call this before reading the worker's messages: one may say where its output ends."""
        self._size = os.fstat(self.file.fileno()).st_size

    def lines(self, *, end: int | None = None) -> list[str]:
        """The new whole lines; with ``end``, all that is left before that offset."""
        size = self._size if end is None else end
        start = max(self._offset, size - MAX_BYTES)
        data = os.pread(self.file.fileno(), size - start, start) if size > start else b""
        skipped = start > self._offset
        self._offset = max(self._offset, size)
        *whole, self._unfinished = ((b"" if skipped else self._unfinished) + data).split(b"\n")
        if end is not None:
            whole.append(self._unfinished)
        self._unfinished = self._unfinished[-MAX_BYTES:] if end is None else b""
        if skipped:
            whole[:1] = [b"[...]"]
        lines = (_without_bar(line.removesuffix(b"\r")) for line in whole)
        return [line.decode(errors="replace") for line in lines if line]

    def rest(self) -> list[str]:
        self.measure()
        return self.lines(end=self._size)


def _without_bar(line: bytes) -> bytes:
    """A line that was drawn over is a progress bar, but a print may have landed behind it."""
    _, redrawn, last = line.rpartition(b"\r")
    bar = _TQDM.match(last) if redrawn else None
    return last[bar.end() :].replace(b"\x1b[A", b"") if bar else last


class Process:
    def __init__(
        self, channel: Channel, status: Channel | None = None, output: LogTail | None = None
    ) -> None:
        """``status`` comes from its fork server. Without one, it has started us, and lives on."""
        self.channel, self._status = channel, status
        self.channels = [channel, status] if status else [channel]
        self.output = output
        """What a worker prints outside a trial. A calling process prints where python would."""
        self.is_caller, self.can_be_killed = output is None, status is not None
        self.pid = None if status else os.getppid()
        self.is_loaded = False
        """Whether it has the objective."""
        self.stop_requested = False
        """Whether its death would be our doing, and no fault of its trial."""
        self._code: int | None = None
        self._is_lingering = False
        self._kill_at = math.inf

    @classmethod
    def start(cls, requests: socket.socket, launch: Launch) -> Process:
        """Ask a fork server for one. The options may hold a password, so they go over a socket."""
        log = [tempfile.TemporaryFile("a+b")] if launch.workers is None else []  # noqa: SIM115
        (ours, theirs), (status, server) = socket.socketpair(), socket.socketpair()
        with theirs, server:
            given = [theirs.fileno(), server.fileno(), *(file.fileno() for file in log)]
            socket.send_fds(requests, [b"!"], given)
        process = cls(Channel(ours), Channel(status), *map(LogTail, log))
        process.channel.send(launch)
        return process

    def poll(self) -> int | None:
        """Its exit status, once it has ended. This is also where a kill that is due happens."""
        if self._status and time.monotonic() >= self._kill_at:
            self.send_signal(signal.SIGKILL)
            if self.pid is None:  # If the server ever forks it, it ends it at once.
                self._status.close()
        return self._exit_code()

    def receive(self) -> list[object]:
        messages = self.channel.receive()
        self.is_loaded |= any(isinstance(message, Loaded | Ready) for message in messages)
        self._is_lingering |= any(isinstance(message, Lingering) for message in messages)
        return messages

    def kill_in(self, seconds: float, *, is_crash: bool = False) -> None:
        self.stop_requested |= not is_crash
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def cancel_kill(self) -> None:
        self.stop_requested, self._kill_at = False, math.inf

    def send_signal(self, number: int, *, to_group: bool = True) -> None:
        if self.can_be_killed and self._exit_code() is None and self.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(-self.pid if to_group else self.pid, number)

    def close(self) -> None:
        """End it, and whatever it started. One that only waits for its threads lives on."""
        self.kill_in(0)
        deadline = time.monotonic() + 1  # It may be stuck on a dead file system.
        while self._status and self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        if self._status and self._is_lingering:
            self._status.send(None)
        for channel in self.channels:
            channel.close()
        if self.output:
            self.output.file.close()

    def _exit_code(self) -> int | None:
        """The server sends the pid, and later the exit status."""
        for number in self._status.receive() if self._status else ():
            assert isinstance(number, int)
            self.pid, self._code = (number, None) if self.pid is None else (self.pid, number)
        if self._is_lingering:
            return 0
        return -signal.SIGKILL if self._code is None and self.channels[-1].closed else self._code


class OomKillCounter:
    """Linux kills for memory with a plain SIGKILL. Only a counter tells it from anybody else's."""

    def __init__(self, counter: Path | None = None) -> None:
        self._counter = counter or _find_counter()
        self._count = self._read()
        self._kills: deque[float] = deque(maxlen=256)

    def update(self) -> None:
        count = self._read()
        self._kills.extend([time.monotonic()] * min(max(count - self._count, 0), 256))
        self._count = count

    def explains(self, code: int) -> bool:
        """Each recent kill explains one death."""
        self.update()
        recent = bool(self._kills) and time.monotonic() - self._kills[-1] < 10
        if code == -signal.SIGKILL and recent:
            self._kills.pop()
            return True
        return False

    def _read(self) -> int:
        with suppress(OSError):
            for line in self._counter.read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return 0


def _find_counter() -> Path:
    """Our control group's, so that a kill in somebody else's job is not taken for ours."""
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            folder = Path("/sys/fs/cgroup", controllers, group.lstrip("/"))
            for name in ("memory.events", "memory.oom_control"):
                if group != "/" and (folder / name).exists():
                    return folder / name
    own = Path("/sys/fs/cgroup/memory.events")  # A container sees its own group at the root.
    return own if own.exists() else Path("/proc/vmstat")
