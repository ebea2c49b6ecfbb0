"""Rank 0's side: starting the other ranks, leading them through each trial, and watching them."""

from __future__ import annotations

import atexit
import importlib
import itertools
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import psutil

from ...storage.attrs import Outcome
from ...storage.optuna_private import latest
from ...trials.context import Decision, Interrupted, Ranks, StepPosition, TrialInfo
from ...trials.result import RunResult, is_pruning
from ..worker.messages import Channel, Shutdown
from ..worker.output import MarkedLines, marked_as_rank_0
from ..worker.supervisor_connection import STOP_SIGNALS, die_with_parent
from . import rendezvous
from .rendezvous import ActAt, Begin, Order, RankEnded, Sent

T = TypeVar("T")

# How long the others get to end their objective: after rank 0's has raised, and has returned.
STRAGGLER_SECONDS = 5.0
RETURN_SECONDS = 300.0
_PATIENT_SECONDS = 120.0


class RankFailure(Exception):
    """Another rank has ended the trial."""

    def __init__(self, ended: RankEnded) -> None:
        super().__init__(ended.traceback)
        self.ended = ended


class _RankProcess:
    def __init__(self, rank: int, size: int, main: Callable[[Channel], object]) -> None:
        self.rank, self.lines = rank, MarkedLines(rank)
        self.inbox: dict[tuple[Any, ...], Any] = {}
        self.ended: RankEnded | None = None
        self.ended_at = 0.0
        ours, theirs = socket.socketpair()
        self.output, writing = os.pipe()
        leader = os.getpid()
        if not (pid := os.fork()):
            try:
                die_with_parent(leader)
                ours.close()
                for number in STOP_SIGNALS:  # It ends with rank 0.
                    signal.signal(number, lambda *_: None)
                os.dup2(writing, 1)
                os.dup2(writing, 2)
                with suppress(AttributeError, ValueError):
                    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
                os.environ.update(rendezvous.variables(rank, size))
                main(Channel(theirs))
            finally:
                os._exit(1)
        self.process = psutil.Process(pid)
        theirs.close()
        os.close(writing)
        os.set_blocking(self.output, False)
        self.channel = Channel(ours)

    def wait(self, seconds: float) -> int | None:
        """Its exit status, once it has one."""
        with suppress(psutil.TimeoutExpired):
            return int(self.process.wait(seconds) or 0)
        return None


class Leader(Ranks):
    def __init__(
        self, size: int, on_trouble: Callable[[RankEnded], None], main: Callable[[Channel], object]
    ) -> None:
        """The other ranks are forks of this process, which call ``main``.

        ``on_trouble`` is called on another thread, since this one may sit in a collective.
        """
        self.size = size
        self.is_usable = True
        """False once a rank may be stuck, so that all must be replaced."""
        self._on_trouble, self._pid = on_trouble, os.getpid()
        self._news = threading.Condition()
        self._is_closing = self._is_loaded = self._is_in_objective = False
        self._reset()
        os.environ.update(rendezvous.variables(0, self.size))
        self._for_set_up = self._rendezvous = rendezvous.Rendezvous()
        importlib.import_module("torch")  # Once for all ranks.
        self._others = [_RankProcess(rank, size, main) for rank in range(1, self.size)]
        threading.Thread(target=self._listen, name="trialyard-ranks", daemon=True).start()
        atexit.register(self.close)
        self._rendezvous.serve()

    def _reset(self) -> None:
        self._shares, self._gathers = itertools.count(), itertools.count()
        self._agreed: ActAt | None = None
        self._has_told_to_leave = False

    def await_loading(self) -> None:
        if not self._is_loaded:
            self._collect(("loaded",), "to call optimize, or to find its objective")
        self._is_loaded = True

    def run(self, objective: Callable[[], T], trial: Any, info: TrialInfo | None) -> T:
        assert info
        self._reset()
        self._wait(lambda: True)
        for other in self._others:
            other.ended, other.inbox = None, {}
        if is_own_group := not rendezvous.has_process_group():  # Else the set-up has made one.
            self._rendezvous = rendezvous.Rendezvous().serve()
        begin = Begin(
            info=info,
            port=self._rendezvous.port if is_own_group else None,
            study=trial.study.study_name,
            directions=trial.study.directions,
            params=dict(latest(trial).params),  # Also those that it has yet to draw again.
            user_attrs=trial.user_attrs,
            study_attrs=trial.study.user_attrs,
        )
        self._send(begin)
        self.is_usable, self._is_in_objective = False, True
        try:
            with marked_as_rank_0():
                try:
                    result = objective()
                finally:
                    self._is_in_objective = False
                    self._send(Order.OBJECTIVE_OVER)
        except BaseException as error:
            if is_pruning(error) or isinstance(error, Interrupted):
                with suppress(RankFailure):
                    self._finish(STRAGGLER_SECONDS, is_own_group)
            elif rendezvous.is_echo(error):
                self._wait(lambda: False, STRAGGLER_SECONDS)  # It raises the cause, if that comes.
            raise
        if not self._finish(RETURN_SECONDS, is_own_group):
            raise RuntimeError(
                f"Rank 0's objective returned, and another's had not {RETURN_SECONDS:g} s later. "
                "Do all ranks make the same collective calls?"
            )
        return result

    def send(self, key: tuple[Any, ...], value: Any) -> None:
        self._send(Sent(key, value))

    def tell_to_leave(self) -> None:
        if not self._has_told_to_leave:
            self._has_told_to_leave = True
            self._send(Order.TOLD_TO_LEAVE)

    def share(self, value: Callable[[], T]) -> T:
        shared = value()
        self.send(("share", next(self._shares)), shared)
        return shared

    def gather(self, value: T) -> list[T]:
        return [value, *self._collect(("gather", next(self._gathers)), "to come to the same point")]

    def decision_at(self, position: StepPosition, wanted: Decision) -> Decision:
        if self._agreed is None and wanted is not Decision.CONTINUE:
            self._send(Order.ASK_POSITION)
            passed = self._collect(("position",), "to answer")
            first_unpassed = [(call, epoch, step + 1) for call, epoch, step in passed]
            self._agreed = ActAt(max(position, *first_unpassed), wanted)
            self._send(self._agreed)
        if self._agreed is None or position < self._agreed.position:
            return Decision.CONTINUE
        action, self._agreed = self._agreed.action, None
        return action

    def go_on_alone(self) -> None:
        """For the code after ``optimize``, which would otherwise wait for the other ranks."""
        self.close()
        rendezvous.destroy_process_group()
        os.environ.update(rendezvous.variables(0, 1))
        self._rendezvous = rendezvous.Rendezvous().serve()

    def close(self) -> None:
        if os.getpid() != self._pid or self._is_closing:
            return
        self._is_closing = True
        self._send(Shutdown())
        deadline = time.monotonic() + (2.0 if self.is_usable else 0.0)
        for other in self._others:
            if other.wait(max(deadline - time.monotonic(), 0)) is None:
                with suppress(psutil.NoSuchProcess):
                    other.process.kill()

    def _finish(self, seconds: float, is_own_group: bool) -> bool:
        if not self._wait(lambda: all(other.ended for other in self._others), seconds):
            return False
        if echo := next((o.ended for o in self._others if o.ended and o.ended.is_echo), None):
            raise RankFailure(echo)
        self._send(Order.CLEAN_UP)
        if is_own_group:
            rendezvous.destroy_process_group()
        self.is_usable = True
        return True

    def _send(self, message: object) -> None:
        for other in self._others:
            other.channel.send(message)

    def _collect(self, key: tuple[Any, ...], what: str) -> list[Any]:
        def has_all() -> bool:
            return all(key in other.inbox or other.ended for other in self._others)

        if not self._wait(has_all, _PATIENT_SECONDS):
            print(f"Warning: rank 0 is still waiting for the other ranks {what}.", file=sys.stderr)
            self._wait(has_all)
        for other in self._others:
            if key not in other.inbox and (ended := other.ended):
                reason = f"Rank {other.rank} ended its objective early. All ranks must do the same."
                early = RankEnded(rank=other.rank, ending=RunResult(Outcome.ERROR, reason))
                raise RankFailure(ended if ended.ending else early)
        return [other.inbox.pop(key) for other in self._others]

    def _wait(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """Raises ``RankFailure`` if another rank ends the trial meanwhile."""
        with self._news:
            is_met = self._news.wait_for(lambda: self._trouble() or condition(), seconds)
            if trouble := self._trouble():
                raise RankFailure(trouble)
        return bool(is_met)

    def _trouble(self) -> RankEnded | None:
        return next((o.ended for o in self._others if o.ended and _is_trouble(o.ended)), None)

    def _listen(self) -> None:
        living = list(self._others)
        while living and not self._is_closing:
            poll = select.poll()
            for other in living:
                if not other.channel.closed:
                    poll.register(other.output, select.POLLIN)
                    poll.register(other.channel, select.POLLIN)
            # A rank's loader workers may keep its socket open, so its process is looked at too.
            poll.poll(20 if any(other.channel.closed for other in living) else 200)
            for other in list(living):
                code, messages = other.wait(0), other.channel.receive()
                with suppress(BlockingIOError):  # After the messages, so that no line comes late.
                    other.lines.add(os.read(other.output, 1 << 20))
                if code is not None and not self._is_closing:
                    living.remove(other)
                    if not any(isinstance(message, RankEnded) for message in messages):
                        messages.append(RankEnded(rank=other.rank, exit_code=code))
                for message in messages:
                    self._handle(other, message)
                self._doubt_echo(other)

    def _doubt_echo(self, other: _RankProcess) -> None:
        """If no cause follows, it was that rank's own error, and rank 0 may be waiting for it."""
        ended, is_old = other.ended, time.monotonic() > other.ended_at + STRAGGLER_SECONDS
        if ended and ended.is_echo and is_old and self._is_in_objective and not self._trouble():
            self._handle(other, replace(ended, is_echo=False))

    def _handle(self, other: _RankProcess, message: object) -> None:
        if isinstance(message, RankEnded):
            other.lines.finish()
            if _is_trouble(message):
                self._on_trouble(message)
        with self._news:
            if isinstance(message, RankEnded):
                other.ended, other.ended_at = message, time.monotonic()
            elif isinstance(message, Sent):
                other.inbox[message.key] = message.value
            self._news.notify_all()


def _is_trouble(ended: RankEnded) -> bool:
    return ended.exit_code is not None or (ended.ending is not None and not ended.is_echo)
