"""The trial that an objective gets: Optuna's own, which also tells its worker what it does."""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import optuna
from optuna.distributions import BaseDistribution

from ...storage import attrs
from ...storage.optuna_private import DrawingTrial, contains, latest
from ...trials.objectives import ReportingTrial
from ...trials.result import BadResult
from ..ranks.leader import Leader
from ..study.param_values import ABSENT, InvalidParam, typed
from .memory_study import as_pointer

if TYPE_CHECKING:
    from .context import WorkerContext


class ObservedTrial(ReportingTrial, DrawingTrial):
    """It passes its parameters and the pruner's answers on to the other ranks."""

    def __init__(self, study: optuna.Study, trial_id: int, leader: Leader | None) -> None:
        super().__init__(study, trial_id)
        self._leader, self._questions = leader, itertools.count()

    def draw(self, name: str, distribution: BaseDistribution) -> Any:
        is_new = name not in latest(self).params
        if is_new and name in self.queued:
            self._give_type(name, distribution)
        value = super().draw(name, distribution)
        if is_new and self._leader:
            self._leader.send(("param", name), value)
        return value

    def should_prune(self) -> bool:
        answer = not latest(self).user_attrs.get(attrs.NO_PRUNE) and bool(super().should_prune())
        if self._leader:
            self._leader.send(("prune", next(self._questions)), answer)
        return answer

    def _give_type(self, name: str, distribution: BaseDistribution) -> None:
        """The queue is JSON, which turns a tuple into a list. Now the distribution is certain.

        The sampler replaces an earlier study's value that the distribution does not hold.
        """
        value = self.queued.pop(name)
        with suppress(InvalidParam, TypeError):  # Optuna then says what is wrong with it.
            value = typed(value, [distribution], checked=False)
        is_own = attrs.FROM_TRIAL not in latest(self).user_attrs
        if is_own and getattr(distribution, "log", False) and value == 0:
            raise BadResult(
                f"{name}=0 from the queue, which a log scale cannot hold. Queue a tiny value, "
                "such as 1e-12."
            )
        with suppress(TypeError, ValueError):
            if value is not ABSENT and (
                is_own or contains(distribution, distribution.to_internal_repr(value))
            ):
                self.queued[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in another process, is a stock trial."""
        ours = ("_leader", "_questions", "_context")
        state = {key: value for key, value in vars(self).items() if key not in ours}
        return object.__new__, (optuna.Trial,), state | {"study": as_pointer(self.study)}


class WorkerTrial(ObservedTrial):
    """Each of the objective's calls is also a chance to interrupt it."""

    def __init__(
        self, study: optuna.Study, trial_id: int, leader: Leader | None, context: WorkerContext
    ) -> None:
        super().__init__(study, trial_id, leader)
        self._context, self._steps = context, set[int]()

    @property
    def stock(self) -> optuna.Trial:
        trial = object.__new__(optuna.Trial)
        trial.__dict__ = self.__dict__
        return trial

    @property
    def params(self) -> dict[str, Any]:
        return self._so_far(super().params)

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return self._so_far(super().distributions)

    def _so_far(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A set-up that runs again does not see what an earlier attempt has drawn later on."""
        return {name: stored[name] for name in self._context.drawn if name in stored}

    def draw(self, name: str, distribution: BaseDistribution) -> Any:
        self._context.check()
        is_new = name not in latest(self).params
        try:
            value = super().draw(name, distribution)
        except (ValueError, TypeError):
            self._context.refuse_changed_space(name, distribution)
            raise
        self._context.drawn[name] = None
        if is_new:
            self._context.on_suggest(name, value)
        self._context.check()
        return value

    def report(self, value: float, step: int) -> None:
        """It is stored first, since the objective's own checkpoint may hold this epoch already."""
        if self._is_new(value, step) and not self._context.runs:
            for at, earlier in self._context.reports.resume(int(step)).items():
                super().report(earlier, at)
                self._steps.add(at)
            self._steps.add(int(step))
            # First, so that one transaction takes both the report and the count of epochs.
            self._context.on_report(float(value))
        super().report(value, step)
        self._context.check()

    def set_user_attr(self, key: str, value: Any) -> None:
        super().set_user_attr(key, value)
        if not self._steps:  # Otherwise the epoch's report is yet to come.
            self._context.check()

    def _is_new(self, value: float, step: int) -> bool:
        """Optuna itself refuses a bad report, and passes over a step that it has already."""
        try:
            float(value)
            return 0 <= int(step) not in self._steps and attrs.curve_objective(self) is not None
        except (TypeError, ValueError):
            return False
