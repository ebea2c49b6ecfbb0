"""The trial that an objective gets: Optuna's own, which also tells its attempt what it does."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import optuna
from optuna import distributions

from ...storage import attrs
from ...storage.optuna_private import contains, edit_fixed_params
from ...trials.objectives import ReportingTrial
from ..ranks.leader import Leader
from ..study.param_values import ABSENT, InvalidParam, typed
from .memory_study import as_pointer


class TrialEvents:
    """This class only passes rank 0's parameters and answers on to the other ranks."""

    def __init__(self, leader: Leader | None) -> None:
        self._leader, self._questions = leader, itertools.count()

    def check(self) -> None:
        """Raises ``Interrupted`` if the objective must not go on."""

    def on_suggest(self, name: str, value: Any) -> None:
        """A parameter is drawn."""
        if self._leader:
            self._leader.send(("param", name), value)

    def on_suggest_error(self, name: str, distribution: distributions.BaseDistribution) -> None:
        """Drawing it has raised. This may raise something else instead."""

    def resume_reports(self, step: float) -> dict[int, float]:
        """Before a report: those of an earlier attempt that are to come before it."""
        return {}

    def on_report(self, value: float) -> None:
        """A new step is reported."""

    def on_should_prune(self, answer: bool) -> None:
        """The pruner has answered."""
        if self._leader:
            self._leader.send(("prune", next(self._questions)), answer)


def _suggesting(stock: Callable[..., Any]) -> Any:
    @wraps(stock)
    def suggest(self: ObservedTrial, name: str, *args: Any, **kwargs: Any) -> Any:
        self.events.check()
        is_new = name not in self.params
        try:
            value = stock(self, name, *args, **kwargs)
        except (ValueError, TypeError):
            if distribution := _asked_for(stock, self, name, *args, **kwargs):
                self.events.on_suggest_error(name, distribution)
            raise
        if is_new:
            self.events.on_suggest(name, value)
        self.events.check()
        return value

    return suggest


def _asked_for(
    stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> distributions.BaseDistribution | None:
    """Its kind, scale and choices. ``None`` if the arguments themselves are wrong."""
    with suppress(ValueError, TypeError, KeyError):
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if "choices" in given:
            return distributions.CategoricalDistribution(given["choices"])
        is_int = stock.__name__ == "suggest_int"
        kind = distributions.IntDistribution if is_int else distributions.FloatDistribution
        return kind(given["low"], given["high"], log=given.get("log", False))
    return None


class ObservedTrial(ReportingTrial):
    def __init__(self, study: optuna.Study, trial_id: int, events: TrialEvents) -> None:
        super().__init__(study, trial_id)
        self.events = events
        self._steps: set[int] = set()
        self._is_protected = bool(self.user_attrs.get(attrs.NO_PRUNE))

    suggest_float = _suggesting(optuna.Trial.suggest_float)
    suggest_int = _suggesting(optuna.Trial.suggest_int)
    suggest_categorical = _suggesting(optuna.Trial.suggest_categorical)

    @property
    def stock(self) -> optuna.Trial:
        trial = object.__new__(optuna.Trial)
        trial.__dict__ = self.__dict__
        return trial

    def report(self, value: float, step: int) -> None:
        self.events.check()
        if self._is_new(value, step):
            for at, earlier in self.events.resume_reports(int(step)).items():
                super().report(earlier, at)
                self._steps.add(at)
            self._steps.add(int(step))
            # First, so that one transaction takes both the report and the count of epochs.
            self.events.on_report(float(value))
        super().report(value, step)
        self.events.check()

    def should_prune(self) -> bool:
        answer = not self._is_protected and bool(super().should_prune())
        self.events.on_should_prune(answer)
        return answer

    def set_user_attr(self, key: str, value: Any) -> None:
        self.events.check()
        super().set_user_attr(key, value)

    def _is_new(self, value: float, step: int) -> bool:
        """Optuna itself refuses a bad report, and passes over a step that it has already."""
        try:
            float(value)
            return 0 <= int(step) not in self._steps and attrs.curve_objective(self) is not None
        except (TypeError, ValueError):
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in another process, is a stock trial."""
        state = {key: value for key, value in vars(self).items() if key != "events"}
        return object.__new__, (optuna.Trial,), state | {"study": as_pointer(self.study)}


def type_queued_values(trial: optuna.Trial, *, only_fitting: bool = False) -> None:
    """Give a queued value its type when the objective asks for it, and its distribution is certain.

    The queue is JSON, which turns a tuple into a list. With ``only_fitting``, the sampler replaces
    a value that its distribution does not hold.
    """
    edit_fixed_params(trial, _drop_unless_fitting if only_fitting else _give_type)


def _give_type(
    queued: dict[str, Any], name: str, distribution: distributions.BaseDistribution
) -> None:
    with suppress(InvalidParam, TypeError):  # Optuna then says what is wrong with it.
        queued[name] = typed(queued[name], [distribution], checked=False)
    if queued[name] is ABSENT:
        del queued[name]


def _drop_unless_fitting(
    queued: dict[str, Any], name: str, distribution: distributions.BaseDistribution
) -> None:
    _give_type(queued, name, distribution)
    with suppress(KeyError, TypeError, ValueError):
        if contains(distribution, distribution.to_internal_repr(queued[name])):
            return
    queued.pop(name, None)
