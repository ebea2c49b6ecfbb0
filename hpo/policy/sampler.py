"""The default sampler."""

from __future__ import annotations

import hashlib
import secrets
from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from ...storage.optuna_private import FIXED_PARAMS, contains
from .curves import TrialCurve, is_discrete
from .discrete import untried_value
from .history import History, read_history
from .model import Model, model_of, scored, space_of
from .proposals import propose_by_curves, propose_by_results, startup_trials
from .pruner import counts_trials, max_epochs_of
from .search_space import SearchSpace

STARTUP = 2  # Curves needed before the model is asked, those of an earlier study included.


class CurveSampler(BaseSampler):
    """Proposes parameters with a model of every trial's learning curve, pruned or not.

    A proposal depends only on the seed, the trial's number and the study's other trials, so every
    worker can be given the same seed, and a restart changes nothing. Where trials report no curve,
    a Gaussian process of their results takes the model's place. Both keep away from settings that
    fail or break a constraint, and with several objectives they spread along the Pareto front.
    Optuna's TPE draws a parameter that is new, or whose range does not hold the proposal.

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
        return {} if history.discrete else _distributions(study, history)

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
                lambda: self._propose(study, trial, history, _distributions(study, history)),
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
        rng = np.random.default_rng(self._seed_for(trial, None))
        fixed = trial.system_attrs.get(FIXED_PARAMS, {})
        if model := _fit(study, history):
            counted = counts_trials(history, study.pruner)
            params = propose_by_curves(history, model, trial.number, fixed, counted, rng)
        elif known := _space_of_results(history):
            params = propose_by_results(history, known, fixed, rng)
        else:
            return {}
        return {name: value for name, value in params.items() if name in space}

    def _seed_for(self, trial: FrozenTrial, name: str | None) -> int:
        # By name, so that a draw is the same whichever parameters an earlier attempt has stored.
        key = repr((self._seed, trial.number, name)).encode()
        return int.from_bytes(hashlib.sha256(key).digest()[:16])


def _distributions(study: Study, history: History) -> dict[str, BaseDistribution]:
    space = model.space if (model := _fit(study, history)) else _space_of_results(history)
    return {name: axis.distribution for name, axis in space.axes.items()} if space else {}


def _fit(study: Study, history: History) -> Model | None:
    """None without enough curves."""
    reports = [record.reports for record in scored(history.records)]
    if not reports or len(reports) + len(scored(history.earlier)) < STARTUP:
        return None
    if max(reports) == 1 and history.best:
        return None  # One report and a result make no curve.
    # The model would take a choice that reports no curve for one that has never been tried.
    results = sum(record.value is not None and not record.reports for record in history.records)
    if results > max(len(reports) / 3, 2) or history.curves_mislead:
        return None
    return model_of(history, max_epochs_of(study.pruner))


def _space_of_results(history: History) -> SearchSpace | None:
    """None while there is nothing to learn from, so that each parameter is drawn at random."""
    ended = [r for r in history.records if r.trial.state.is_finished() and r.trial.params]
    # Any other trial may have ended before it had asked for all its parameters.
    whole = [record for record in ended if record.trial.state == TrialState.COMPLETE]
    if not ended:
        return None
    space = space_of(whole or ended, history, without=_with_varying_ranges(whole))
    has_setback = any(record.failed or not record.is_feasible for record in ended)
    return space if space.axes and (has_setback or len(whole) >= startup_trials(space)) else None


def _with_varying_ranges(records: list[TrialCurve]) -> list[str]:
    """A thorough search would keep proposing values that such a parameter's range does not hold."""
    ranges = defaultdict(list)
    for record in records[-20:]:
        for name, distribution in record.trial.distributions.items():
            ranges[name].append(distribution)
    # One change is the user's edit.
    return [name for name, seen in ranges.items() if sum(a != b for a, b in pairwise(seen)) > 2]


def _fits(value: Any, distribution: BaseDistribution) -> bool:
    try:
        return contains(distribution, distribution.to_internal_repr(value))
    except ValueError:
        return False
