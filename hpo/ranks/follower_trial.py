"""The trial of a rank other than 0: a real one, in memory, whose sampler and pruner are rank 0."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import optuna

from ...trials.objectives import ReportingTrial
from ..worker.memory_study import create_quietly
from .messages import Begin

Receive = Callable[[tuple[Any, ...]], Any]


class _LeadersParams(optuna.samplers.RandomSampler):
    def __init__(self, known: dict[str, Any], receive: Receive) -> None:
        super().__init__()
        self._known, self._receive = known, receive

    def sample_independent(
        self, study: optuna.Study, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        is_known = param_name in self._known
        return self._known[param_name] if is_known else self._receive(("param", param_name))


class _LeadersVerdicts(optuna.pruners.BasePruner):
    knows_objectives = True

    def __init__(self, receive: Receive) -> None:
        self._receive, self._count = receive, itertools.count()

    def prune(self, study: optuna.Study, trial: Any) -> bool:
        return bool(self._receive(("prune", next(self._count))))


def follower_trial(begin: Begin, receive: Receive) -> optuna.Trial:
    class FollowerTrial(ReportingTrial):
        number = begin.info.number

    study = create_quietly(
        study_name=begin.study,
        directions=begin.directions,
        sampler=_LeadersParams(begin.params, receive),
        pruner=_LeadersVerdicts(receive),
    )
    vars(study)["stop"] = lambda: None  # Rank 0's call counts.
    for key, value in begin.study_attrs.items():
        study.set_user_attr(key, value)
    trial = study.ask()
    trial.__class__ = FollowerTrial
    for key, value in begin.user_attrs.items():
        trial.set_user_attr(key, value)
    return trial
