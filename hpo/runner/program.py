"""The user's program, as its supervisor sees it: the calling process, its workers, its screen."""

from __future__ import annotations

import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TextIO, TypeVar, cast

from ..display.live import Display, open_display
from ..display.terminal import NonBlockingWriter
from ..errors import UsageError, describe_exit
from ..ranks.rendezvous import RankEnded
from ..study.copies import stored_command
from ..study.run_record import RunRecord, SetUp
from ..worker.messages import Channel, FatalError, Joined, Launch, OptimizeCall, Show, Signalled
from .process import Process
from .signals import Signals

T = TypeVar("T")


class Stopped(Exception):
    """A signal came while nothing was running that needs to be put back."""


class UserProgram:
    caller: Process

    def __init__(
        self, signals: Signals, workers: socket.socket, launcher: socket.socket | None = None
    ) -> None:
        """Both sockets lead to fork servers.

        The calling process starts that of ``workers`` at each call. A command has a ``launcher``,
        whose children run the program from its start.
        """
        self.signals, self._workers, self._launcher = signals, workers, launcher
        self.can_restart = launcher is not None
        self.launch: Launch | None = None
        """Of the calling process, if we have started it."""
        self.notebook: Display | None = None
        self.killed_by: int | None = None
        """The signal, if somebody's kill of the calling process has ended the run."""

    def start(self, launch: Launch) -> Process:
        """A calling process, in place of the last."""
        assert self._launcher
        if self.launch:
            self.caller.close()
        self.launch, self.caller = launch, Process.start(self._launcher, launch)
        return self.caller

    def restart(self, call: OptimizeCall, joined: Joined) -> Process:
        if self.launch is None:
            raise OSError("the calling process is gone")
        set_up = _repeated(self.launch.set_up, call.index, joined)
        return self.start(replace(self.launch, set_up=set_up, joined=joined))

    def start_worker(self, launch: Launch) -> Process:
        """With ``launch.joined``, it runs the set-up itself."""
        if not (launch.joined and self.launch and self._launcher):
            return Process.start(self._workers, launch)
        environment = {**self.launch.environment, **launch.environment}
        set_up = _repeated(self.launch.set_up, 0, launch.joined)
        return Process.start(
            self._launcher, replace(launch, environment=environment, set_up=set_up)
        )

    def listen(self) -> list[object]:
        """What the calling process has said. The signals that it passes on become ours."""
        messages = self.caller.receive()
        for message in messages:
            if isinstance(message, Signalled):
                self.signals.note(message.number)
        return messages

    def receive(self, kind: type[T]) -> T | None:
        """Such a message, if one has come. Raises ``UsageError`` if the set-up has failed."""
        for message in self.listen():
            if isinstance(message, FatalError):
                raise UsageError(message.text)
            if isinstance(message, RankEnded):
                raise UsageError(why_rank_ended(message))
            if isinstance(message, kind):
                return message
        return None

    def expect(self, kind: type[T]) -> T:
        while not self.signals.received:
            code = self.caller.poll()
            if message := self.receive(kind):
                return message
            if code is not None:
                raise self.died(code)
            self.signals.wait([self.caller])
        raise Stopped

    def died(self, code: int, when: str = "") -> UsageError:
        self.killed_by = -code if -code in (signal.SIGKILL, signal.SIGTERM) else None
        return UsageError(f"The script's process died {describe_exit(code)}{when}.")

    @contextmanager
    def open_display(self, *, progress: bool) -> Iterator[Display]:
        if self.notebook:
            try:
                yield self.notebook
            finally:
                self.notebook.__exit__()
            return
        with self._writer(sys.stderr) as stream, open_display(stream, progress=progress) as display:
            yield display

    def print(self, text: str, stream: TextIO) -> None:
        if self.notebook:
            return self.notebook.say(text)
        with self._writer(stream) as writer:
            writer.write(f"{text}\n")
            writer.flush()
        try:
            writer.write("")  # It raises the error that the text has met.
        except OSError as error:
            if stream is not sys.stderr and not isinstance(error, BrokenPipeError):
                why = f"stdout cannot be written ({error.strerror}), so the summary is here."
                self.print(f"Warning: {why}\n{text}", sys.stderr)

    def _writer(self, stream: TextIO) -> NonBlockingWriter:
        return NonBlockingWriter(stream, hurried=lambda: self.signals.received is not None)


def _repeated(set_up: SetUp, calls_before: int, joined: Joined) -> SetUp:
    """With the source as it was when the study was joined, whatever has been edited since."""
    set_up = replace(set_up, passed=calls_before)
    if set_up.is_for_objective:  # Its calls and its source are stored ones already.
        return set_up
    record = RunRecord.load(joined.options) or RunRecord()
    command = stored_command(joined.options.root / joined.study.settings.folder) or {}
    return replace(set_up, calls=tuple(record.calls), copies=command.get("copies", {}))


def why_rank_ended(ended: RankEnded) -> str:
    died = f"Rank {ended.rank} died {describe_exit(ended.exit_code or 0)}."
    return str(ended.ending.reason) if ended.ending else died


def notebook_display(channel: Channel) -> Display:
    """Only the kernel can draw in a cell, so each call of the display is sent there."""

    class Remote:
        def __getattr__(self, method: str) -> Any:
            return lambda *args, **kwargs: channel.send(
                Show(method, args, kwargs), droppable=method == "output"
            )

    return cast(Display, Remote())
