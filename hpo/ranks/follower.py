"""A rank other than 0, from its start to its exit."""

from __future__ import annotations

import faulthandler
import itertools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import optuna

from ...storage.attrs import Outcome
from ...trials.context import SIGNAL_DELAY_SECONDS, Decision, Interrupted, Ranks, TrialContext
from ...trials.objectives import ReportingTrial
from ...trials.result import Refusal, RunResult, is_pruning, result_after
from ..errors import user_traceback
from ..worker.memory_study import create_quietly
from ..worker.messages import Channel, Shutdown
from ..worker.output import flush
from ..worker.run_trial import run_trial
from ..worker.supervisor_connection import SupervisorConnection, exit_process
from . import rendezvous
from .rendezvous import ActAt, Begin, Order, RankEnded, Sent

if TYPE_CHECKING:
    from ...trials.context import StepPosition

T = TypeVar("T")
Receive = Callable[[tuple[Any, ...]], Any]


class Follower(SupervisorConnection, Ranks):
    """Rank 0 is its supervisor."""

    def __init__(self, channel: Channel) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._news = threading.Condition()
        self._reset()
        super().__init__(channel)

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
        return cast(T, self.receive(("share", next(self._shares))))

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
                case Order.ASK_POSITION:
                    self._is_holding = True
                    self.send(Sent(("position",), self._passed))
                case ActAt():
                    self._agreed.append(message)
                    self._is_holding = False
                case Order.TOLD_TO_LEAVE:
                    self.is_told_to_leave = True
                case Order.OBJECTIVE_OVER:
                    self._is_over = True
                case _:
                    if isinstance(message, Begin):
                        self._reset()
                    super()._handle(message)
            self._news.notify_all()

    def _on_close(self) -> NoReturn:
        os._exit(1)


class _FollowerContext(TrialContext):
    ranks: Follower

    def should_interrupt(self) -> bool:
        return self.ranks.is_told_to_leave


class _LeadersParams(optuna.samplers.RandomSampler):
    def __init__(self, known: dict[str, Any], receive: Receive) -> None:
        super().__init__()
        self._known, self._receive = known, receive

    def sample_independent(
        self, study: optuna.Study, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        is_known = param_name in self._known
        return self._known[param_name] if is_known else self._receive(("param", param_name))


def _trial_of(begin: Begin, receive: Receive) -> optuna.Trial:
    """A real one, in memory, whose parameters and pruning are rank 0's."""
    questions = itertools.count()

    class FollowerTrial(ReportingTrial):
        number = begin.info.number

        def should_prune(self) -> bool:
            return bool(receive(("prune", next(questions))))

    sampler = _LeadersParams(begin.params, receive)
    study = create_quietly(study_name=begin.study, directions=begin.directions, sampler=sampler)
    vars(study)["stop"] = lambda: None  # Rank 0's call counts.
    for key, value in begin.study_attrs.items():
        study.set_user_attr(key, value)
    trial = study.ask()
    trial.__class__ = FollowerTrial
    for key, value in begin.user_attrs.items():
        trial.set_user_attr(key, value)
    return trial


def give_up(channel: Channel, text: str) -> NoReturn:
    rank = int(os.environ["RANK"])
    flush()
    channel.send(RankEnded(rank=rank, ending=RunResult(Outcome.ERROR, f"Rank {rank}: {text}")))
    os._exit(0)


def follow(channel: Channel, load: Callable[[], Callable[[Any], Any]]) -> NoReturn:
    """Run each trial that rank 0 begins. ``load`` gives the objective."""
    follower = Follower(channel)
    faulthandler.enable(2)
    try:
        rendezvous.use_own_gpu(follower.rank, at_once=True)
        objective = load()
    except Exception as error:
        give_up(channel, user_traceback(error))
    follower.send(Sent(("loaded",), None))
    is_own_group = False
    while not isinstance(order := follower.next_order(), Shutdown):
        if isinstance(order, Begin):
            is_own_group = order.port is not None
            ended = _follow_trial(follower, objective, order)
            flush()
            follower.send(ended)
        elif order is Order.CLEAN_UP and is_own_group:
            rendezvous.destroy_process_group()
    exit_process(0)


def _follow_trial(follower: Follower, objective: Callable[[Any], Any], begin: Begin) -> RankEnded:
    follower.catch_signals()
    if begin.port is not None:
        rendezvous.use_port(begin.port)
    context, ended = _FollowerContext(begin.info, follower), RankEnded(rank=follower.rank)
    try:
        _, error = run_trial(objective, _trial_of(begin, follower.receive), context)
    except Interrupted:
        return ended
    if error is None:
        return ended
    if "DataLoader worker" in str(error):
        follower.sleep(SIGNAL_DELAY_SECONDS)
    is_shared = follower.was_told_to_prune or (context.result and context.result.reason)
    if follower.interrupted or (is_pruning(error) and is_shared):
        return ended
    ending = result_after(None, error)
    ending = replace(ending, reason=f"Rank {follower.rank}: {ending.reason}")
    traceback = user_traceback(error) if ending.failed and not isinstance(error, Refusal) else ""
    print(traceback, file=sys.stderr, end="\n" * ending.failed)
    is_echo = isinstance(error, Refusal) or rendezvous.is_echo(error)
    return replace(ended, ending=ending, traceback=traceback, is_echo=is_echo)
