"""The default sampler."""

from __future__ import annotations

import hashlib
import math
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from ...storage.optuna_private import FIXED_PARAMS, contains
from .curves import TrialCurve, is_discrete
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


# Keeps a space of integers, steps and categories from repeating a setting.
#
# The objective asks for one parameter at a time, and may choose the next by the last. So each value
# is checked as it is asked for: it must leave some setting that has not been tried.


def untried_value(
    tried: Sequence[FrozenTrial],
    continuous: Sequence[FrozenTrial],
    trial: FrozenTrial,
    name: str,
    distribution: BaseDistribution,
    preferred: Any,
    rng: np.random.Generator,
) -> Any:
    """The value nearest to ``preferred`` that, with the trial's others, can make a new setting.

    ``tried`` have discrete parameters only. A value that led one of ``continuous`` to a continuous
    parameter always can.
    """
    groups, endless = (_by_value(_alike(some, trial), name) for some in (tried, continuous))
    spent = []
    for value in _nearest_first(distribution, preferred, rng):
        key = _key(value, distribution)
        if endless[key] or not _is_exhausted(groups[key], {*trial.params, name}):
            return value
        spent.append(value)
    # If a later parameter's range has grown, the least tried value is where there may be room.
    return min(spent, key=lambda value: len(groups[_key(value, distribution)]))


def _alike(trials: Sequence[FrozenTrial], trial: FrozenTrial) -> Sequence[FrozenTrial]:
    for name, value in trial.params.items():
        trials = _by_value(trials, name)[_key(value, trial.distributions[name])]
    return trials


def _is_exhausted(trials: list[FrozenTrial], fixed: set[str]) -> bool:
    """Whether ``trials``, which agree on the ``fixed`` parameters, cover all the rest."""
    longer = [trial for trial in trials if len(trial.params) > len(fixed)]
    if not longer:
        return bool(trials)
    # The parameter that the objective asks for next is in all of them, and with one range.
    newest = longer[-1].distributions
    names = sorted(newest.keys() - fixed)
    name = max(names, key=lambda n: sum(t.distributions.get(n) == newest[n] for t in longer))
    groups = _by_value(longer, name)
    if len(groups) < _size(newest[name]):
        return False
    keys = (_key(_value(newest[name], i), newest[name]) for i in range(_size(newest[name])))
    return all(_is_exhausted(groups[key], fixed | {name}) for key in keys)


def _by_value(trials: Iterable[FrozenTrial], name: str) -> defaultdict[float, list[FrozenTrial]]:
    groups: defaultdict[float, list[FrozenTrial]] = defaultdict(list)
    for trial in trials:
        if name in trial.params:
            groups[_key(trial.params[name], trial.distributions[name])].append(trial)
    return groups


def _key(value: Any, distribution: BaseDistribution) -> float:
    """Steps of a float differ in their last digits, and a category need not be hashable."""
    try:
        number = distribution.to_internal_repr(value)
    except (TypeError, ValueError):  # A queued trial can bring anything.
        return math.inf
    if isinstance(distribution, FloatDistribution) and distribution.step:
        return round(number / distribution.step, 6)
    return number


def _size(distribution: Any) -> int:
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    steps: int = round((distribution.high - distribution.low) / (distribution.step or 1))
    return steps + 1


def _value(distribution: Any, index: int) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[index]
    return min(distribution.low + index * (distribution.step or 0), distribution.high)


def _nearest_first(distribution: Any, preferred: Any, rng: np.random.Generator) -> Iterator[Any]:
    yield preferred
    size = _size(distribution)
    if isinstance(distribution, CategoricalDistribution):
        yield from (distribution.choices[index] for index in rng.permutation(size))
        return
    centre = round((preferred - distribution.low) / (distribution.step or 1))
    side = int(rng.choice((-1, 1)))
    for distance in range(1, size):
        for index in (centre + side * distance, centre - side * distance):
            if 0 <= index < size:
                yield _value(distribution, index)
