"""What the sampler expects of a setting besides its value.

``Feasibility`` keeps proposals where trials neither fail nor break a constraint. ``TradeOff``
weighs them by the study's other objectives.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from optuna.trial import TrialState

from ...storage import attrs
from .curves import HUGE, Floats, TrialCurve
from .gaussian_process import MAX_POINTS, GaussianProcess
from .history import History
from .search_space import SearchSpace

# A trial that ran counts as -1, and one that failed as 1. Failures that the parameters do not
# explain are taken for noise, and close no region.
DOUBT = 0.3  # The least noise in those numbers, as a variance.
OUT_OF_MEMORY = 2.5  # Such a failure counts this much, since it is seldom a passing one.
BOUNDS = 24
OPEN_BOUNDS = 4


class Feasibility:
    """What one proposal must keep to. It is false if there is nothing to keep to."""

    def __init__(self, history: History, space: SearchSpace, rng: np.random.Generator) -> None:
        self._space = space
        self._limits: list[GaussianProcess] = []  # A setting must keep each below zero.
        records = [record for record in history.records if record.trial.params]
        self._learn_failures(records, rng)
        self._learn_constraints([record for record in records if record.constraints])
        # It varies, so that some trials find out where exactly a limit lies.
        self._needed = 0.9 * rng.random() ** (1 / 5) if self._limits else 0.0

    def __bool__(self) -> bool:
        return bool(self._limits)

    def passes(self, points: Floats) -> NDArray[np.bool_]:
        """Which candidates are likely enough to be feasible. The likeliest always is."""
        chances = np.ones(len(points))
        for limit in self._limits:
            chances *= _chance_below(0.0, *limit.predict(points))
        return np.asarray(chances >= self._needed * chances.max())

    def _learn_failures(self, records: list[TrialCurve], rng: np.random.Generator) -> None:
        failed = [record for record in records if _did_not_run(record)]
        if not failed:
            return
        ran = [record for record in records if not _did_not_run(record)]
        ran = [record for record in ran if record.reports or record.trial.state.is_finished()]
        # A setting that ran on another try had a passing fault.
        settings = [record.trial.params for record in ran]
        failed = [r for r in failed[-MAX_POINTS // 2 :] if r.trial.params not in settings]
        if not failed:
            return
        ran = ran[len(failed) - MAX_POINTS :]
        outcomes = [record.trial.user_attrs.get(attrs.OUTCOME) for record in failed]
        values = [OUT_OF_MEMORY if outcome == attrs.Outcome.OOM else 1.0 for outcome in outcomes]
        if rng.random() < (1 + sum(values)) ** -2:
            return  # This trial may find out that so few failures were passing ones.
        values += [-1.0] * len(ran)
        points = _place(failed + ran, self._space)
        self._limits.append(GaussianProcess(self._space, points, np.array(values), DOUBT))

    def _learn_constraints(self, records: list[TrialCurve]) -> None:
        count = max((len(record.constraints) for record in records), default=0)
        records = [record for record in records if len(record.constraints) == count][-MAX_POINTS:]
        for values in np.array([record.constraints for record in records]).clip(-HUGE, HUGE).T:
            if (over := values > 0).any():
                # Zero goes between the two sides, in case the values only say yes or no.
                values = values - (values[over].min() + max(values[~over], default=0)) / 2
                values = np.arcsinh(values / np.median(np.abs(values))).clip(-4, 4)
                points = _place(records, self._space)
                self._limits.append(GaussianProcess(self._space, points, values))


class TradeOff:
    """Turns several objectives into one: the curve's best value under each of many bounds.

    Summed over bounds on the other objectives, what a setting gains in that value is what it
    adds to the hypervolume. It is false in a study of one objective.
    """

    def __init__(self, history: History, space: SearchSpace) -> None:
        self._models: list[tuple[GaussianProcess, Floats]] = []  # With the bounds on its scale.
        records = [r for r in history.records if r.others and np.isfinite(r.others).all()]
        if not (records := records[-MAX_POINTS:]):
            return
        others = np.array([record.others for record in records]).clip(-HUGE, HUGE)
        self._bounds = bounds_on(others)
        for values, bounds in zip(others.T, self._bounds.T, strict=True):
            both = np.concatenate([values, bounds])
            if both.min() > 0:  # Sizes and times are products of the parameters.
                both = np.log(both)
            both = (both - both[: len(values)].mean()) / (both[: len(values)].std() or 1)
            process = GaussianProcess(space, _place(records, space), both[: len(values)])
            self._models.append((process, both[len(values) :]))

    def __bool__(self) -> bool:
        return bool(self._models)

    def leaders(self, records: list[TrialCurve], values: Floats) -> NDArray[np.int_]:
        """For each bound, the record with the least value within it, or else the worst record."""
        others = np.array([[record.others] for record in records])
        within = (others <= self._bounds).all(axis=2)
        best = np.where(within, values[:, None], np.inf).argmin(axis=0)
        return np.where(within.any(axis=0), best, values.argmax())

    def chances(self, points: Floats) -> Floats:
        """That each point, in rows, lies within each bound, in columns."""
        chances = np.ones((len(points), len(self._bounds)))
        for process, bounds in self._models:
            mean, deviation = process.predict(points)
            chances *= _chance_below(bounds, mean[:, None], deviation[:, None])
        return chances.clip(min=1e-9)


def bounds_on(others: Floats) -> Floats:
    """Evenly over the trials' range and evenly over the trials, since either scale may count.

    Some lie beyond all trials, for the best value whatever the other objectives are.
    """
    grid = np.random.default_rng(0).permuted(np.indices((BOUNDS, others.shape[1]))[0], axis=0)
    shares = (grid + 1) / (BOUNDS - OPEN_BOUNDS)
    ranks = (shares.clip(max=1) * (len(others) - 1)).round().astype(int)
    by_trial = np.take_along_axis(np.sort(others, axis=0), ranks, axis=0)
    by_range = others.max(axis=0) - (1 - shares) * np.ptp(others, axis=0)
    return np.vstack([np.where(shares > 1, HUGE, bounds) for bounds in (by_range, by_trial)])


def _did_not_run(record: TrialCurve) -> bool:
    """It failed, or its objective gave it up at once, as with settings that do not go together."""
    if record.trial.state == TrialState.PRUNED:
        return not record.reports and record.is_feasible
    return record.trial.state == TrialState.FAIL


def _chance_below(limit: Floats | float, mean: Floats, deviation: Floats) -> Floats:
    """A logistic curve that is close to the normal distribution."""
    return np.asarray(np.exp(-np.logaddexp(0, 1.7 * (mean - limit) / deviation)))


def _place(records: list[TrialCurve], space: SearchSpace) -> Floats:
    """A parameter that a trial never got to is drawn at random, so that it explains nothing."""
    points = space.place([record.trial.params for record in records])
    return np.where(np.isnan(points), space.uniform(np.random.default_rng(0), len(points)), points)
