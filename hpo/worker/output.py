"""A trial's ``output.log``: all that the process writes, from C code too, marked by rank."""

from __future__ import annotations

import ctypes
import io
import os
import re
import shlex
import shutil
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from ...observers.formatting import escape_controls
from ...storage import secrets
from ...storage.files import atomic_write
from ...storage.queue.leases import Lease
from ..study.config import RunnerConfig

_libc = ctypes.CDLL(None)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    _libc.fflush(None)


def reopen_closed_streams() -> None:
    """A trial may have closed one. The descriptors beneath Python's own stay open."""
    for descriptor, name in enumerate(("stdout", "stderr"), start=1):
        if _is_closed(own := getattr(sys, f"__{name}__")):
            raw = io.FileIO(descriptor, "w", closefd=False)
            fresh = io.TextIOWrapper(raw, own.encoding, own.errors, write_through=True)
            setattr(sys, f"__{name}__", fresh)
        if _is_closed(getattr(sys, name)):
            setattr(sys, name, getattr(sys, f"__{name}__"))


def _is_closed(stream: object) -> bool:
    try:
        return getattr(stream, "closed", False) is True
    except ValueError:  # It is detached from its buffer, for a wrapper that took its place.
        return True


def note(text: str) -> None:
    """A line of our own. On a full disk it is lost, and the database still has the reason."""
    flush()
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def offset() -> int:
    flush()
    return os.fstat(2).st_size


@contextmanager
def captured(log: Path, heading: str) -> Iterator[None]:
    """If it may repeat a secret, the log is private until it has been masked at the end."""
    is_private = secrets.are_known() or (log.exists() and not log.stat().st_mode & 0o044)
    # A new file: an earlier attempt that wakes up writes on to the old one, which nobody reads.
    with (
        atomic_write(log, "wb", private=is_private, sync=False) as new,
        suppress(FileNotFoundError),
        log.open("rb") as old,
    ):
        shutil.copyfileobj(old, new)
    with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
        own = os.fstat(file.fileno())
        print(heading, file=file, flush=True)
        flush()
        with suppress(AttributeError, ValueError):  # The supervisor follows the log as it grows.
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        before = os.dup(1), os.dup(2)
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        flush()
        for descriptor, saved in enumerate(before, start=1):
            os.dup2(saved, descriptor)
            os.close(saved)
        with suppress(OSError):
            if secrets.are_known() and os.path.samestat(own, log.stat()):
                secrets.mask_file(log)


def heading(lease: Lease, seed: int, params: Mapping[str, Any], options: RunnerConfig) -> str:
    """Parameters that are not known yet follow as they are drawn."""
    command = shlex.join(["trialyard", "run", *options.target.words])
    lines = [
        f"Trial {lease.number} of study {lease.study.name!r}, attempt {lease.attempt}",
        f"started: {datetime.now().astimezone().isoformat(' ', 'seconds')}",
        f"host: {socket.gethostname()} (worker {lease.worker}, pid {os.getpid()})",
        f"command: {command}{' -- ARGS' * bool(options.arguments)}",  # They may hold secrets.
        f"seed: {seed}",
    ]
    known = [parameter_line(name, value) for name, value in params.items()]
    return "\n".join([*(f"# {escape_controls(line)}" for line in lines), *known])


PARAMETER_PREFIX = "# parameter "


def parameter_line(name: str, value: Any) -> str:
    return escape_controls(f"{PARAMETER_PREFIX}{name} = {value!r}")


_LONGEST_LINE = 1 << 16


class MarkedLines:
    """Writes whole lines to descriptor 2, which is the trial's log, so that ranks never mix."""

    def __init__(self, rank: int) -> None:
        self._mark, self._unfinished = f"[rank {rank}] ".encode(), b""

    def add(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > _LONGEST_LINE:
            lines, self._unfinished = [*lines, self._unfinished], b""
        # Of a progress bar, only its last drawing is kept.
        last = (re.sub(rb".*\r(?=.)", b"", line) for line in lines)
        with suppress(OSError):
            os.write(2, b"".join(self._mark + line + b"\n" for line in last))

    def finish(self) -> None:
        if self._unfinished:
            self.add(b"\n")


class _MarkedStream:
    def __init__(self, stream: TextIO, lines: MarkedLines) -> None:
        self._stream, self._lines = stream, lines

    def write(self, text: str) -> int:
        self._lines.add(text.encode(errors="backslashreplace"))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def marked_as_rank_0() -> Iterator[None]:
    lines = MarkedLines(0)
    out: Any = _MarkedStream(sys.stdout, lines)
    err: Any = _MarkedStream(sys.stderr, lines)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        lines.finish()
