"""Which parameters mattered, judged from how a study's trials rank.

Optuna's evaluators see complete trials only, which under pruning are a lucky few, and they always
name a winner. Here pruned trials take part, and an effect that chance could give is not reported.
The ranks are fitted by a sum of one curve for each parameter, and a parameter's effect is what the
fit loses without it. So one that the sampler merely moved in step with another gets no credit.
"""

import math
from bisect import bisect
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import param_text
from ...storage import attrs
from ...storage.optuna_private import is_feasible
from ...trials.objectives import reports_of
from .statistics import f_tail

_Array = NDArray[np.float64]

_FEWEST_TRIALS = 12
_FEWEST_SPARE = 4  # Trials beyond those that the fit itself uses up.
_MOST_TRIALS = 2000
_MOST_PARAMETERS = 40
_MOST_CHOICES = 12
_CHANCE = 0.05  # Of naming any parameter in a study where none matters.
_CHANCE_TOGETHER = 0.005


class Effect(NamedTuple):
    name: str
    share: float
    """Of all the effects that stand out from chance."""
    among_best: str
    """What the best trials had."""


class Importance:
    """The parameters' effects on one objective."""

    def __init__(self, trials: Sequence[FrozenTrial], objective: int, maximize: bool) -> None:
        ranked = list(_shortfalls(trials, objective, maximize))
        self.best_first = [trial for _, trial in sorted(ranked, key=lambda pair: pair[0])]
        """The trials that have a result."""
        complete = (trial for trial in self.best_first if trial.state is TrialState.COMPLETE)
        self._contenders = list(filter(is_feasible, complete))
        sample = ranked[:: len(ranked) // (_MOST_TRIALS + 1) + 1]
        self._sample = [trial for _, trial in sample]
        self._ranks = _ranks([shortfall for shortfall, _ in sample])
        self._curves = _curves(self._sample) if len(ranked) >= _FEWEST_TRIALS else {}
        self._explained, self._terms = self._fit(without=())
        self._spare = len(sample) - self._terms - 1

    @cached_property
    def effects(self) -> list[Effect]:
        """The largest first; none when the trials are too few to tell."""
        tests = {name: self._chance_of_loss([name]) for name in self._curves}
        gains = {name: gain for name, (p, gain) in tests.items() if p < _CHANCE / len(tests)}
        total, largest_first = sum(gains.values()), sorted(gains, key=lambda name: -gains[name])
        return [Effect(name, gains[name] / total, self.among_best(name)) for name in largest_first]

    def best_values(self, name: str) -> list[Any]:
        """A parameter's values in the best tenth of the trials that have it, from 3 to 20 of them.

        As in the table of best trials, only complete ones that meet their constraints count.
        """
        values = [trial.params[name] for trial in self._contenders if name in trial.params]
        return values[: min(max(len(values) // 10, 3), 20)]

    def among_best(self, name: str) -> str:
        """Those values in words. It is empty if there are none."""
        if not (best := self.best_values(name)):
            return ""
        is_range = not is_choice(name, self.best_first)
        word, shown = (" to ", (min(best), max(best))) if is_range else (" or ", best)
        is_conditional = any(name not in trial.params for trial in self._contenders[: len(best)])
        who = f"the best {len(best) if best[1:] else 'trial'}{' with it' * is_conditional}"
        return f"{who} had {word.join(dict.fromkeys(map(param_text, shown)))}"

    def why_no_effects(self) -> str:
        """Where ``effects`` is empty: the reason, as the end of a sentence."""
        count, names = len(self.best_first), len({n for t in self._sample for n in t.params})
        if count < _FEWEST_TRIALS:
            return f"that takes {_FEWEST_TRIALS} trials with a result, and this study has {count}"
        if names > _MOST_PARAMETERS:
            return f"the study has {names} parameters, and at most {_MOST_PARAMETERS} are compared"
        if not self._curves:
            return "no parameter varies between the trials"
        if not self._ranks.any():
            return "every trial gave the same value"
        if self._spare < _FEWEST_SPARE:
            return f"{count} trials are too few to tell {len(self._curves)} parameters apart"
        if self.matter_together():
            return "they matter together, but the trials varied them in step, which hides each one"
        return f"over {count:,} trials, no parameter's effect stands out from chance"

    def matter_together(self) -> bool:
        """Whether the whole fit stands out from chance. A sampler can hide which part does."""
        return self._chance_of_loss(self._curves)[0] < _CHANCE_TOGETHER

    def ranks_due_to(self, name: str, *, alone: bool) -> list[tuple[Any, float]]:
        """Each value of a parameter, with its trial's rank less what the other parameters explain.

        With ``alone``, they are taken to explain nothing.
        """
        ranks = self._ranks
        others = [curve for other, curve in self._curves.items() if other != name]
        if others and name in self._curves and not alone:
            columns = np.hstack(others)
            weights = np.linalg.lstsq(np.hstack([columns, self._curves[name]]), ranks, 1e-5)[0]
            ranks = ranks - columns @ weights[: columns.shape[1]]
        pairs = zip(self._sample, ranks, strict=True)
        return [(trial.params[name], float(rank)) for trial, rank in pairs if name in trial.params]

    def _chance_of_loss(self, names: Collection[str]) -> tuple[float, float]:
        """The F test for leaving these out of the fit, and what is lost beyond mere noise."""
        explained, terms = self._fit(without=names)
        loss, own = self._explained - explained, self._terms - terms
        if own <= 0 or self._spare < _FEWEST_SPARE:
            return 1.0, 0.0
        noise = max(float(self._ranks @ self._ranks) - self._explained, 1e-9) / self._spare
        return f_tail(loss / own / noise, own, self._spare), loss - own * noise

    def _fit(self, without: Collection[str]) -> tuple[float, int]:
        """The sum of squares that the other curves explain, and the terms that they use."""
        if not (used := [curve for name, curve in self._curves.items() if name not in without]):
            return 0.0, 0
        columns = np.hstack(used)
        moments = columns.T @ self._ranks
        weights, _, terms, _ = np.linalg.lstsq(columns.T @ columns, moments, 1e-10)
        return float(weights @ moments), int(terms)


def is_choice(name: str, trials: Sequence[FrozenTrial]) -> bool:
    return any(isinstance(t.distributions.get(name), CategoricalDistribution) for t in trials)


def _shortfalls(
    trials: Sequence[FrozenTrial], objective: int, maximize: bool
) -> Iterator[tuple[float, FrozenTrial]]:
    """How far each trial that has a result stayed behind the best.

    A pruned or paused one is measured against the best report that any trial had made by the same
    step. How far it came would say less: a study's first trials finish however poor they are.
    """
    sign, losses, curves = -1 if maximize else 1, [], []
    for trial in trials:
        is_behind = trial.state is TrialState.PRUNED or was_left_paused(trial)
        given = trial.user_attrs.get(f"{attrs.OBJECTIVE}{objective}")
        if trial.state is TrialState.COMPLETE or (is_behind and given is not None):
            losses.append((sign * (trial.values[objective] if given is None else given), trial))
        if given is None and (curve := curve_of(trial)):
            turn = -1 if is_opposed(trial, maximize) else 1
            curves.append(({at: turn * sign * v for at, v in curve.items()}, trial, is_behind))
    least = min((loss for loss, _ in losses if math.isfinite(loss)), default=0.0)
    yield from ((loss - least, trial) for loss, trial in losses if math.isfinite(loss))

    least_at: dict[int, float] = {}
    for step, value in (report for curve, _, _ in curves for report in curve.items()):
        if -math.inf < value < least_at.get(step, math.inf):
            least_at[step] = value
    steps = sorted(least_at)
    least_by = list(accumulate((least_at[step] for step in steps), min))
    for curve, trial, is_behind in curves:
        if is_behind and all(map(math.isfinite, curve.values())):
            yield min(curve.values()) - least_by[bisect(steps, max(curve)) - 1], trial
        elif is_behind:
            yield math.inf, trial


def _ranks(values: Sequence[float]) -> _Array:
    """From -1 to 1; equal values share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(2 * (np.cumsum(counts) - counts / 2)[places] / len(values) - 1)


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
        if is_choice(name, trials):
            texts = list(map(repr, values))
            _, codes, counts = np.unique(texts, return_inverse=True, return_counts=True)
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


def curve_of(trial: FrozenTrial) -> dict[int, float]:
    """Its reports by step, with any number of objectives."""
    return trial.intermediate_values or reports_of(trial)


def is_opposed(trial: FrozenTrial, maximize: bool) -> bool:
    """Whether its reports improve the other way than its value, as a loss beside an accuracy."""
    return trial.user_attrs.get(attrs.DIRECTION) == ("minimize" if maximize else "maximize")


def was_left_paused(trial: FrozenTrial) -> bool:
    """It has not trained since its last pause, though it may have been pruned long after."""
    paused_at = trial.system_attrs.get(attrs.PAUSED_AT)
    is_idle = trial.state in (TrialState.WAITING, TrialState.PRUNED)
    return is_idle and paused_at is not None and paused_at == trial.user_attrs.get(attrs.EPOCH)
