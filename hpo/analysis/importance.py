"""Which parameters mattered, judged from how a study's trials rank.

Optuna's evaluators see complete trials only, which under pruning are a lucky few, and they always
name a winner. Here pruned trials take part, and an effect that chance could give is not reported.
The ranks are fitted by a sum of one curve for each parameter, and a parameter's effect is what the
fit loses without it. So one that the sampler merely moved in step with another gets no credit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import param_text
from ...storage import attrs
from ...storage.optuna_private import is_feasible
from .statistics import f_tail

_Array = NDArray[np.float64]
_Ranked = list[tuple[tuple[float, ...], FrozenTrial]]

FEWEST_TRIALS = 12
_FEWEST_SPARE = 4  # Trials beyond those that the fit itself uses up.
_MOST_TRIALS = 2000
_MOST_PARAMETERS = 40
_MOST_CHOICES = 12
_CHANCE = 0.05  # Of naming any parameter in a study where none matters.
_CHANCE_TOGETHER = 0.005


@dataclass(frozen=True, kw_only=True)
class Effect:
    name: str
    share: float
    """Of all the effects that stand out from chance."""
    among_best: str
    """What the best trials had."""


def effects(trials: Sequence[FrozenTrial], *, objective: int, maximize: bool) -> list[Effect]:
    """The largest first; none when the trials are too few to tell."""
    ranked = _ranked(trials, objective, maximize)
    if len(ranked) < FEWEST_TRIALS:
        return []
    sample, ranks = _sample(ranked)
    gains = _gains(_curves(sample), ranks)
    total, ordered = sum(gains.values()), _sorted(ranked)
    return [
        Effect(name=name, share=gain / total, among_best=_among_best(ordered, name))
        for name, gain in sorted(gains.items(), key=lambda pair: -pair[1])
    ]


def why_no_effects(trials: Sequence[FrozenTrial], *, objective: int, maximize: bool) -> str:
    """For trials that have no ``effects``: the reason, as the end of a sentence."""
    ranked = _ranked(trials, objective, maximize)
    if len(ranked) < FEWEST_TRIALS:
        return f"that takes {FEWEST_TRIALS} trials with a result, and this study has {len(ranked)}"
    sample, ranks = _sample(ranked)
    names = {name for trial in sample for name in trial.params}
    if len(names) > _MOST_PARAMETERS:
        return f"the study has {len(names)} parameters, and at most {_MOST_PARAMETERS} are compared"
    if not (curves := _curves(sample)):
        return "no parameter varies between the trials"
    if not ranks.any():
        return "every trial gave the same value"
    terms = np.linalg.matrix_rank(np.hstack(list(curves.values())))
    if len(sample) - terms - 1 < _FEWEST_SPARE:
        return f"{len(sample)} trials are too few to tell {len(curves)} parameters apart"
    if matter_together(trials, objective=objective, maximize=maximize):
        return "they do matter together, but the trials varied them in step, which hides each one"
    return f"over {len(ranked):,} trials, no parameter's effect stands out from chance"


def matter_together(trials: Sequence[FrozenTrial], *, objective: int, maximize: bool) -> bool:
    """Whether the whole fit stands out from chance. A sampler can hide which part of it does."""
    sample, ranks = _sample(_ranked(trials, objective, maximize))
    if not (curves := _curves(sample)) or not ranks.any():
        return False
    columns = np.hstack(list(curves.values()))
    weights, _, terms, _ = np.linalg.lstsq(columns, ranks, 1e-5)
    explained, spare = float(ranks @ columns @ weights), len(ranks) - int(terms) - 1
    if spare < _FEWEST_SPARE:
        return False
    noise = max(float(ranks @ ranks) - explained, 1e-9) / spare
    return f_tail(explained / int(terms) / noise, int(terms), spare) < _CHANCE_TOGETHER


def best_first(trials: Sequence[FrozenTrial], *, maximize: bool) -> list[FrozenTrial]:
    """Those that have a result, by the first objective."""
    return _sorted(_ranked(trials, 0, maximize))


def ranks_due_to(
    name: str, trials: Sequence[FrozenTrial], *, maximize: bool, alone: bool = False
) -> list[tuple[Any, float]]:
    """Each value of a parameter, with its trial's rank less what the other parameters explain.

    With ``alone``, they are taken to explain nothing.
    """
    sample, ranks = _sample(_ranked(trials, 0, maximize))
    curves = _curves(sample)
    if others := [curve for other, curve in curves.items() if other != name and not alone]:
        columns = np.hstack(others)
        weights = np.linalg.lstsq(np.hstack([columns, curves[name]]), ranks, 1e-5)[0]
        ranks = ranks - columns @ weights[: columns.shape[1]]
    pairs = zip(sample, ranks, strict=True)
    return [(trial.params[name], float(rank)) for trial, rank in pairs if name in trial.params]


def how_many_best(trials: int) -> int:
    """Of so many trials, the number that count as the best."""
    return min(max(trials // 10, 3), 20)


def _ranked(trials: Sequence[FrozenTrial], objective: int, maximize: bool) -> _Ranked:
    standings = ((_standing(trial, objective, maximize), trial) for trial in trials)
    return [(standing, trial) for standing, trial in standings if standing is not None]


def _sorted(ranked: _Ranked) -> list[FrozenTrial]:
    return [trial for _, trial in sorted(ranked, key=lambda pair: pair[0])]


def _sample(ranked: _Ranked) -> tuple[list[FrozenTrial], _Array]:
    sample = ranked[:: math.ceil(len(ranked) / _MOST_TRIALS)]
    return [trial for _, trial in sample], _ranks([standing for standing, _ in sample])


def _standing(trial: FrozenTrial, objective: int, maximize: bool) -> tuple[float, ...] | None:
    """Lower is better. Pruned and paused trials follow complete ones, by how far they came."""
    sign = -1 if maximize else 1
    if trial.state == TrialState.COMPLETE:
        value = sign * trial.values[objective]
        return (0, 0, math.inf if math.isnan(value) else value)
    is_behind = trial.state == TrialState.PRUNED or was_left_paused(trial)
    if is_behind and trial.last_step is not None:
        value = sign * trial.intermediate_values[trial.last_step]
        return (1, -trial.last_step, math.inf if math.isnan(value) else value)
    return None


def _ranks(keys: Sequence[Any]) -> _Array:
    """From -1 to 1; equal keys share their mean rank."""
    order = {key: place for place, key in enumerate(sorted(set(keys)))}
    places = np.array([order[key] for key in keys])
    counts = np.bincount(places)
    middles = np.cumsum(counts) - counts / 2
    return np.asarray(2 * middles[places] / len(keys) - 1)


def _curves(trials: Sequence[FrozenTrial]) -> dict[str, _Array]:
    """For each parameter that varies, the columns from which its curve is made."""
    names = list(dict.fromkeys(name for trial in trials for name in trial.params))
    if len(names) > _MOST_PARAMETERS:
        return {}
    degree = min(max(len(trials) // (4 * len(names) or 1), 2), 4)
    curves = {}
    for name in names:
        having = [index for index, trial in enumerate(trials) if name in trial.params]
        values = [trials[index].params[name] for index in having]
        if any(isinstance(trials[i].distributions[name], CategoricalDistribution) for i in having):
            _, codes, counts = np.unique(
                list(map(repr, values)), return_inverse=True, return_counts=True
            )
            columns = (codes[:, None] == np.argsort(-counts)[1:_MOST_CHOICES]).astype(float)
        else:
            powers = np.arange(1, min(degree, len(set(values)) - 1) + 1)
            columns = _ranks(values)[:, None] ** powers
        if columns.size:
            # Centred where it applies and zero elsewhere: that a conditional parameter exists at
            # all is the doing of the one that it depends on.
            curves[name] = np.zeros((len(trials), columns.shape[1]))
            curves[name][having] = columns - columns.mean(axis=0)
    return curves


def _gains(curves: Mapping[str, _Array], ranks: _Array) -> dict[str, float]:
    if not curves or not ranks.any():
        return {}
    columns = np.hstack(list(curves.values()))
    owners = np.array([i for i, curve in enumerate(curves.values()) for _ in curve.T])
    products, moments = columns.T @ columns, columns.T @ ranks

    def fit(used: NDArray[np.bool_]) -> tuple[float, int]:
        weights, _, rank, _ = np.linalg.lstsq(products[np.ix_(used, used)], moments[used], 1e-10)
        return float(weights @ moments[used]), int(rank)

    explained, terms = fit(owners >= 0)
    spare = len(ranks) - terms - 1
    if spare < _FEWEST_SPARE:
        return {}
    noise = max(float(ranks @ ranks) - explained, 1e-9) / spare
    gains = {}
    for index, name in enumerate(curves):
        explained_without, terms_without = fit(owners != index)
        gain, own = explained - explained_without, terms - terms_without
        if own > 0 and f_tail(gain / own / noise, own, spare) < _CHANCE / len(curves):
            gains[name] = gain - own * noise
    return gains


def _among_best(ordered: Sequence[FrozenTrial], name: str) -> str:
    having = [trial for trial in ordered if name in trial.params]
    having = list(filter(is_feasible, having)) or having
    best = having[: how_many_best(len(having))]
    values = [trial.params[name] for trial in best]
    if any(isinstance(trial.distributions[name], CategoricalDistribution) for trial in best):
        span = " or ".join(dict.fromkeys(map(param_text, values)))
    else:
        span = " to ".join(dict.fromkeys(map(param_text, (min(values), max(values)))))
    return f"the best {len(best)} had {span}"


def was_left_paused(trial: FrozenTrial) -> bool:
    """It has not trained since its last pause, though it may have been pruned long after."""
    paused_at = trial.system_attrs.get(attrs.PAUSED_AT)
    is_idle = trial.state in (TrialState.WAITING, TrialState.PRUNED)
    return is_idle and paused_at is not None and paused_at == trial.user_attrs.get(attrs.EPOCH)
