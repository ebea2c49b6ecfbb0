"""The default sampler."""

from __future__ import annotations

import hashlib
import secrets
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial

from ...storage.optuna_private import FIXED_PARAMS, contains
from .curves import is_discrete
from .history import History, read_history
from .model import Model, model_of
from .proposals import propose, untried_value
from .pruner import counts_trials, max_epochs_of

STARTUP = 2  # Curves needed before the model is asked, those of an earlier study included.


class CurveSampler(BaseSampler):
    """Proposes parameters with a model of every trial's learning curve, pruned or not.

    A proposal depends only on the seed, the trial's number and the study's other trials, so every
    worker can be given the same seed, and a restart changes nothing. With no curves, several
    objectives or constraints, the proposals are those of Optuna's TPE.

    ::

        study = optuna.create_study(sampler=CurveSampler(seed=0), pruner=CurvePruner())

    Args:
        seed: Any integer, or None for a different study each time.
    """

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and not isinstance(seed, int | np.integer):
            raise TypeError(f"seed must be an integer or None, not {seed!r}.")
        self._seed = secrets.randbits(64) if seed is None else int(seed)

    def reseed_rng(self) -> None:
        """Do nothing: each trial already has random numbers of its own."""

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        history = read_history(study, trial)
        # Optuna takes a joint proposal as it is, so one that may be a repeat is handed out singly.
        return {} if history.discrete else _space(study, trial, history)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        return self._propose(study, trial, read_history(study, trial), search_space)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        history, seed = read_history(study, trial), self._seed_for(trial, param_name)
        proposal: dict[str, Any] = {}
        if history.discrete:
            proposal = history.memo(
                "proposal",
                (self._seed, trial.number, trial.datetime_start),
                lambda: self._propose(study, trial, history, _space(study, trial, history)),
            )
        if param_name in proposal and _fits(proposal[param_name], param_distribution):
            value = proposal[param_name]
        else:
            tpe = TPESampler(seed=seed % 2**32)
            value = tpe.sample_independent(study, trial, param_name, param_distribution)
        if not (history.discrete and is_discrete(param_distribution)):
            return value
        rng = np.random.default_rng(seed)
        continuous = [record.trial for record in history.records if not record.is_discrete]
        return untried_value(
            history.discrete, continuous, trial, param_name, param_distribution, value, rng
        )

    def _propose(
        self, study: Study, trial: FrozenTrial, history: History, space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        seed = self._seed_for(trial, None)
        if (model := _fit(study, history)) is None:
            return TPESampler(seed=seed % 2**32).sample_relative(study, trial, space)
        fixed = trial.system_attrs.get(FIXED_PARAMS, {})
        counted = counts_trials(history, study.pruner)
        params = propose(history, model, trial.number, fixed, counted, np.random.default_rng(seed))
        return {name: value for name, value in params.items() if name in space}

    def _seed_for(self, trial: FrozenTrial, name: str | None) -> int:
        # By name, so that a draw is the same whichever parameters an earlier attempt has stored.
        key = repr((self._seed, trial.number, name)).encode()
        return int.from_bytes(hashlib.sha256(key).digest()[:16])


def _space(study: Study, trial: FrozenTrial, history: History) -> dict[str, BaseDistribution]:
    if (model := _fit(study, history)) is None:
        return TPESampler().infer_relative_search_space(study, trial)
    return {name: axis.distribution for name, axis in model.space.axes.items()}


def _fit(study: Study, history: History) -> Model | None:
    """None where TPE is to decide."""
    if len(study.directions) > 1 or history.constrained:
        return None
    reports = [record.reports for record in history.records if record.reports]
    if not reports or len(reports) + sum(r.reports > 0 for r in history.earlier) < STARTUP:
        return None
    if max(reports) == 1 and history.best:
        return None  # One report and a result make no curve.
    return model_of(history, max_epochs_of(study.pruner))


def _fits(value: Any, distribution: BaseDistribution) -> bool:
    try:
        return contains(distribution, distribution.to_internal_repr(value))
    except ValueError:
        return False
