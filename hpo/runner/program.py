"""The user's program, as its supervisor sees it: the calling process, and its workers."""

from __future__ import annotations

import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TextIO, TypeVar, cast

from ..display.live import Display, open_display
from ..display.terminal import NonBlockingWriter
from ..errors import UsageError, describe_exit
from ..ranks.messages import RankEnded
from ..study.config import RunnerConfig
from ..study.run_record import RunRecord, SetUp
from ..study.source import stored_command
from ..worker.messages import Channel, FatalError, Joined, Launch, Show, Signalled
from .process import WorkerProcess
from .signals import TICK_SECONDS, Signals

T = TypeVar("T")


class Stopped(Exception):
    """A signal came while nothing was running that needs to be put back."""


class UserProgram:
    """This class is for a program that has started the supervisor, by ``trialyard.optimize``."""

    can_restart = False
    set_up_seed: int | None = None
    caller: WorkerProcess

    def __init__(self, signals: Signals, workers: socket.socket, in_notebook: bool = False) -> None:
        """``workers`` leads to the fork server that the calling process starts at each call."""
        self.signals, self._workers, self._in_notebook = signals, workers, in_notebook

    def start_worker(self, launch: Launch, repeating: Joined | None) -> WorkerProcess:
        return WorkerProcess.start(self._workers, launch)

    def restart(self, calls_before: int, joined: Joined | None) -> WorkerProcess:
        raise OSError("the calling process is gone")

    def listen(self) -> list[object]:
        """What the calling process has said, apart from the signals that it passes on."""
        messages = self.caller.receive()
        for message in messages:
            if isinstance(message, Signalled):
                self.signals.note(message.number)
        return messages

    def expect(self, kind: type[T]) -> T:
        while not self.signals.received:
            code = self.caller.poll()
            for message in self.listen():
                raise_if_fatal(message)
                if isinstance(message, kind):
                    return message
            if code is not None:
                raise UsageError(f"The script's process died {describe_exit(code)}.")
            self.signals.wait(TICK_SECONDS, [self.caller])
        raise Stopped

    @contextmanager
    def open_display(self, options: RunnerConfig) -> Iterator[Display]:
        progress = "progress" not in options.switched_off
        if self._in_notebook:
            try:
                yield cast(Display, _NotebookDisplay(self.caller.channel))
            finally:
                self.caller.channel.send(Show("__exit__", (), {}))
            return
        with self._writer(sys.stderr) as stream, open_display(stream, progress=progress) as display:
            yield display

    def print(self, text: str, stream: TextIO) -> None:
        if self._in_notebook:
            _NotebookDisplay(self.caller.channel).say(text)
            return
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


class LaunchedProgram(UserProgram):
    """One that a command has started, and can start again."""

    can_restart = True

    def __init__(
        self, signals: Signals, workers: socket.socket, launcher: socket.socket, launch: Launch
    ) -> None:
        super().__init__(signals, workers)
        self._launcher, self._launch = launcher, launch
        self.start(launch.set_up)

    def start(self, set_up: SetUp, joined: Joined | None = None) -> None:
        self._launch, self.set_up_seed = (
            replace(self._launch, set_up=set_up, joined=joined),
            set_up.seed,
        )
        self.caller = WorkerProcess.start(self._launcher, self._launch)

    def start_worker(self, launch: Launch, repeating: Joined | None) -> WorkerProcess:
        if repeating is None:
            return super().start_worker(launch, None)
        environment: Mapping[str, str] = {**self._launch.environment, **launch.environment}
        launch = replace(
            launch, environment=environment, set_up=self._again(0, repeating), joined=repeating
        )
        return WorkerProcess.start(self._launcher, launch)

    def restart(self, calls_before: int, joined: Joined | None) -> WorkerProcess:
        assert joined
        self.caller.close()
        self.start(self._again(calls_before, joined), joined)
        return self.caller

    def _again(self, calls_before: int, joined: Joined) -> SetUp:
        """With the source as it was when the study was joined, whatever has been edited since."""
        set_up = replace(self._launch.set_up, passed=calls_before)
        if joined.study.confirmed_folder is not None:
            return set_up
        record = RunRecord.load(joined.options) or RunRecord()
        command = stored_command(joined.options.root / joined.study.settings.folder) or {}
        return replace(set_up, calls=tuple(record.calls), copies=command.get("copies", {}))


def raise_if_fatal(message: object) -> None:
    if isinstance(message, FatalError):
        raise UsageError(message.text)
    if isinstance(message, RankEnded):
        died = f"Rank {message.rank} died {describe_exit(message.exit_code or 0)}."
        raise UsageError(message.ending.reason if message.ending else died)


class _NotebookDisplay:
    """Only the kernel can draw in a cell, so each call of the display is sent there."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __getattr__(self, method: str) -> Any:
        return lambda *args, **kwargs: self._channel.send(
            Show(method, args, kwargs), droppable=method == "output"
        )
