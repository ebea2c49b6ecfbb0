"""A rank other than 0, from its start to its exit. Only a worker, or ``replay``, runs this."""

from __future__ import annotations

import faulthandler
import itertools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

from ...storage.attrs import Outcome
from ...trials.context import Decision, Interrupted, Ranks, StepPosition, TrialContext, running
from ...trials.loader_workers import SIGNAL_DELAY_SECONDS
from ...trials.result import RunResult, is_pruning, result_after
from ...trials.seeding import seed_trial
from ..errors import UsageError
from ..script.loader import ScriptError, run_file, user_traceback
from ..script.setup_files import SetUpFiles
from ..script.spec import ObjectiveSpec
from ..worker.messages import Launch, Shutdown
from ..worker.output import flush
from ..worker.supervisor_connection import SupervisorConnection
from . import rendezvous
from .follower_trial import follower_trial
from .messages import (
    ActAt,
    AskPosition,
    Begin,
    CleanUp,
    ObjectiveOver,
    RankEnded,
    Sent,
    ToldToLeave,
)

T = TypeVar("T")


class Follower(SupervisorConnection, Ranks):
    """Rank 0 is its supervisor."""

    def __init__(self, descriptor: int, *, leader: int) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._news = threading.Condition()
        self._reset()
        super().__init__(descriptor, supervisor=leader)

    def _reset(self) -> None:
        self.is_told_to_leave = self.was_told_to_prune = False
        self._shares, self._gathers = itertools.count(), itertools.count()
        self._values: dict[tuple[Any, ...], Any] = {}
        self._passed: StepPosition = (0, 0, 0)
        self._agreed: list[ActAt] = []
        self._is_holding = self._is_over = False

    def receive(self, key: tuple[Any, ...]) -> Any:
        with self._news:
            self._news.wait_for(lambda: key in self._values or self._is_over)
            if key not in self._values:
                raise Interrupted
            value = self._values.pop(key)
        self.was_told_to_prune |= value is Decision.PRUNE or (key[0] == "prune" and value)
        return value

    def share(self, value: Callable[[], T]) -> T:
        shared: T = self.receive(("share", next(self._shares)))
        return shared

    def gather(self, value: T) -> list[T]:
        self.send(Sent(("gather", next(self._gathers)), value))
        return [value]

    def decision_at(self, position: StepPosition, wanted: Decision) -> Decision:
        with self._news:
            if self._is_holding:
                self._news.wait_for(lambda: not self._is_holding or self._is_over)
            self._passed = position
            if self._agreed and position >= self._agreed[0].position:
                return self._agreed.pop(0).action
        return Decision.CONTINUE

    def _handle(self, message: object) -> None:
        with self._news:
            match message:
                case Sent(key, value):
                    self._values[key] = value
                case AskPosition():
                    self._is_holding = True
                    self.send(Sent(("position",), self._passed))
                case ActAt():
                    self._agreed.append(message)
                    self._is_holding = False
                case ToldToLeave():
                    self.is_told_to_leave = True
                case ObjectiveOver():
                    self._is_over = True
                case _:
                    if isinstance(message, Begin):
                        self._reset()
                    super()._handle(message)
            self._news.notify_all()

    def next_order(self) -> object:
        return self._inbox.get()

    def _on_close(self) -> NoReturn:
        os._exit(1)


class _FollowerHost(TrialContext):
    ranks: Follower

    def should_interrupt(self) -> bool:
        return self.ranks.is_told_to_leave


def main() -> None:
    follower = Follower(int(sys.argv[1]), leader=int(sys.argv[2]))
    launch = follower.next_order()
    assert isinstance(launch, Launch)
    faulthandler.enable(2)
    rendezvous.use_own_gpu(follower.rank)
    setup = SetUpFiles(launch.options)
    try:
        run_file(launch.options.target, launch.options.arguments, partial(_work, follower, setup))
    except (UsageError, ScriptError) as error:
        _give_up(follower, error)


def _give_up(follower: Follower, error: Exception) -> NoReturn:
    ending = RunResult(Outcome.ERROR, f"Rank {follower.rank}: {error}")
    follower.exit(RankEnded(rank=follower.rank, ending=ending))


def _work(follower: Follower, setup: SetUpFiles, spec: ObjectiveSpec | UsageError) -> NoReturn:
    if isinstance(spec, UsageError):
        _give_up(follower, spec)
    setup.finish()
    follower.send(Sent(("loaded",), None))
    is_own_group = False
    while not isinstance(order := follower.next_order(), Shutdown):
        if isinstance(order, Begin):
            is_own_group = order.port is not None
            ended = _run_trial(follower, spec, order)
            flush()
            follower.send(ended)
        elif isinstance(order, CleanUp) and is_own_group:
            rendezvous.destroy_process_group()
    follower.exit()


def _run_trial(follower: Follower, spec: ObjectiveSpec, begin: Begin) -> RankEnded:
    follower.catch_signals()
    if begin.port is not None:
        rendezvous.use_port(begin.port)
    trial, host = follower_trial(begin, follower.receive), _FollowerHost(begin.info, follower)
    if begin.seed is not None:
        seed_trial(begin.seed)
    ended = RankEnded(rank=follower.rank)
    try:
        with running(host):
            spec.objective(trial)
    except Interrupted:
        pass
    except BaseException as error:
        if "DataLoader worker" in str(error):
            follower.sleep(SIGNAL_DELAY_SECONDS)
        is_shared = follower.was_told_to_prune or (host.result and host.result.reason)
        if follower.interrupted or (is_pruning(error) and is_shared):
            return ended
        ending = result_after(None, error)
        ending = replace(ending, reason=f"Rank {follower.rank}: {ending.reason}")
        traceback = user_traceback(error) if ending.failed else ""
        print(traceback, file=sys.stderr, end="\n" * ending.failed)
        return replace(ended, ending=ending, traceback=traceback, is_echo=rendezvous.is_echo(error))
    return ended


if __name__ == "__main__":
    main()
