"""The features on which the model is linear: cosines of the parameters, alone and together."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from .curves import HUGE, RUNGS, Floats, TrialCurve
from .history import History
from .search_space import SearchSpace

ADDITIVE = 0.4  # The variance from each parameter's effect alone, in all,
JOINT = 0.43  # from their effect together,
COMMON = 0.25  # and from what all trials share.
FREQUENCY = 3.3  # Of the joint effect.
CHOICES = 64  # Further categories share the features of these, so that the model stays small.

_key = attrgetter("number", "ranges")
_WAVES = np.arange(1, 5)
_AMPLITUDES = np.sqrt(2 * _WAVES**-1.5 / (_WAVES**-1.5).sum())


def describe(records: list[TrialCurve], history: History) -> tuple[Features, Floats]:
    """The features of the records' space, and each record's. A trial is described only once."""
    examples = {record.ranges: record.trial for record in records}  # The newest of each kind.
    space = SearchSpace(sorted(examples.values(), key=lambda trial: trial.number))
    points = history.memo("points", list(space.axes.items()), dict[object, Floats])
    space.points = _rows(records, points, lambda new: space.place([r.trial.params for r in new]))
    features = Features(space)
    described = history.memo("described", features.key, dict[object, Floats])
    return features, _rows(
        records, described, lambda new: features.of(np.array([points[_key(r)] for r in new]))
    )


def _rows(
    records: list[TrialCurve],
    known: dict[object, Floats],
    compute: Callable[[list[TrialCurve]], Floats],
) -> Floats:
    keys = list(map(_key, records))
    if new := [record for record, key in zip(records, keys, strict=True) if key not in known]:
        known.update(zip(map(_key, new), compute(new), strict=True))
    return np.array([known[key] for key in keys])


class Features:
    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        present = np.count_nonzero(~np.isnan(space.points)) / len(space.points)
        self.dimensions = max(round(present), 1)  # The parameters of a typical trial.
        self.key = list(space.axes.items()), self.dimensions  # They depend on nothing else.
        # Random Fourier features, the same in every process.
        rng, count = np.random.default_rng(0), max(63 - 4 * self.dimensions, 31)
        self._phases = rng.uniform(0, 2 * np.pi, count)
        columns = int(space.choices.clip(1, CHOICES).sum())
        self._waves = rng.normal(0, FREQUENCY / math.sqrt(self.dimensions), (columns, count))

    def of(self, points: Floats) -> Floats:
        """A row for each point, with the constant last. The weights' prior is standard normal."""
        choices = self.space.choices
        numbers = points[:, choices == 0]
        absent = np.isnan(numbers)
        numbers = np.where(absent, 0.5, numbers)
        waves = np.cos(numbers[:, :, None] * (np.pi * _WAVES)) * _AMPLITUDES
        waves[absent] = 0
        alone, positions = [waves.reshape(len(points), -1)], [numbers]
        for column in np.flatnonzero(choices):
            chosen = points[:, column, None] % CHOICES == np.arange(min(choices[column], CHOICES))
            alone.append(chosen.astype(float))
            positions.append(chosen * 0.35)  # Two categories lie half a range apart.
        joint = np.cos(np.hstack(positions) @ self._waves + self._phases)
        return np.hstack(
            [
                np.hstack(alone) * math.sqrt(ADDITIVE / self.dimensions),
                joint * math.sqrt(2 * JOINT / len(self._phases)),
                np.full((len(points), 1), math.sqrt(COMMON)),
            ]
        )


# Puts trials that stopped at different epochs on one scale.
#
# A score is like a standard normal variable over all trials: 0 is middling and -2 is excellent.
# Those that reach a rung are a selected few, so their scores there are spread around what their
# scores at the rung before predict, not around 0.


MEMORY = 0.77  # Scores this far apart in time correlate by 1/e.
MAGNITUDE = 0.47  # The share of a score that comes from the value's size, not from its rank.
WORST = 0.36  # However bad a value is, its size counts as this much of the best value's.


class RungScores:
    """The rungs that lie well before ``horizon``, then one for the final results.

    Time runs from 0 at the first report to 1 at the horizon, on a log scale. Each table has a row
    for each rung and a column for each record. The records must have a report, or have failed.
    """

    def __init__(self, records: list[TrialCurve], horizon: int) -> None:
        first = min((record.first_epoch for record in records if record.reports), default=1)
        self.lowest = bisect_right(RUNGS, first) - 1
        top = max(bisect_left(RUNGS, horizon / 1.2), self.lowest + 1)
        self.epochs = np.array([first, *RUNGS[self.lowest + 1 : top], horizon], dtype=float)
        self.times = np.log(self.epochs / first) / math.log(max(horizon / first, 2))
        self.times[-1] = 1

        values = np.full((len(records), len(self.times)), np.nan)
        values[:, :-1] = np.array([record.rungs for record in records])[:, self.lowest : top]
        for row, record in enumerate(records):
            if record.failed:
                values[row] = np.nan
                values[row, 0] = HUGE
            elif record.has_ended and _has_settled(record, horizon):
                # It had nothing more to give, so its best stands for the rungs it did not reach.
                values[row, np.isnan(values[row])] = record.best
                values[row, -1] = np.nan if record.value is None else record.value
        self.values = values = values.T.clip(-HUGE, HUGE)

        reached = ~np.isnan(values)
        self.counts = reached.sum(axis=1)  # The trials at each rung.
        self.depths = reached.sum(axis=0) - 1  # Each trial's highest rung.
        self.ranks = np.zeros(values.shape)  # The others that are as good or better.
        self.scores = np.zeros(values.shape)
        for k in np.flatnonzero(self.counts).tolist():
            rows = reached[k]
            self.ranks[k, rows], scores = _score(values[k, rows])
            if k:
                before = self.scores[k - 1, rows]
                kept = math.exp((self.times[k - 1] - self.times[k]) / MEMORY)
                mean = before.sum() / len(before)
                variance = max(before @ before / len(before) - mean**2, 0)
                scores = kept * mean + math.sqrt(kept**2 * (variance - 1) + 1) * scores
            self.scores[k, rows] = scores

    def is_past_last_rung(self, epoch: int) -> bool:
        """Whether it has reached a rung too near the horizon to be among these."""
        return bisect_right(RUNGS, epoch) - self.lowest >= len(self.times)


def _score(values: Floats) -> tuple[Floats, Floats]:
    """Ranks, and scores around 0. The logit over 1.7 is close to the normal quantile."""
    ordered, count = np.sort(values), len(values)
    up_to = ordered.searchsorted(values, "right")
    twice = ordered.searchsorted(values) + up_to
    scores = np.log(twice / (2 * count - twice)) / 1.7
    median = ordered[count // 2]
    if count > 2 and ordered[0] < median < HUGE:
        span = median - ordered[0]
        size = np.minimum(values - median, WORST * span) / span
        scores += MAGNITUDE * (size * (math.log(2 * count - 1) / 1.7) - scores)
    return np.asarray(up_to - 1, dtype=float), scores


def _has_settled(record: TrialCurve, horizon: int) -> bool:
    if record.value is not None or record.diverged:
        return True
    return record.has_stalled(record.planned or horizon) and not record.is_scheduled


# A Bayesian linear model of the rung scores, over parameters and time.
#
# The parameters have an effect on the final score, and a second one that shows early and fades.
# What they do not explain is the trial's own, and carries over in part from rung to rung. The
# settings are fixed: scores and points have no units, so one set serves every study.


OWN = 0.5  # The variance of what the parameters do not explain,
OWN_MEMORY = 0.3  # and the time over which it is forgotten.
TURN = 1.3  # The angle between the parameters' first effect and their final one.
WEIGHT_ERROR = 0.3  # The variance that a forecast from the first rung owes to the weights.
FAILED = 1.5  # The final score of a trial that failed or never gave a number.

# The weights start as an earlier study's, times a factor that the new results estimate.
CARRY = 0.5  # That factor's mean,
DOUBT = 0.5  # and its deviation.
CHANGE = 0.8  # The share of the weights' variance that is left for what is new.


def horizon_of(records: list[TrialCurve], max_epochs: int | None) -> int:
    """How long the study's trials run when nothing stops them."""
    return max_epochs or max([r.planned or r.epoch for r in records if r.reports], default=1)


def model_of(history: History, max_epochs: int | None, asking: TrialCurve | None = None) -> Model:
    """There must be a curve. It is fitted again only when a trial has reached a rung, or ended."""
    records = _scored(history.records)
    if asking is not None:
        insort(records, asking, key=attrgetter("number"))
    horizon = horizon_of(records, max_epochs)

    def fit() -> Model:
        features, described = describe(records, history)
        earlier = history.memo(
            "earlier",
            (history.earlier, features.key),
            lambda: _earlier_weights(_scored(history.earlier), features),
        )
        return Model(records, horizon, features, described, earlier)

    evidence = [record.evidence for record in records]
    return history.memo("model", (evidence, horizon, history.earlier), fit)


def _scored(records: list[TrialCurve]) -> list[TrialCurve]:
    return [record for record in records if record.reports or record.failed]


def _earlier_weights(records: list[TrialCurve], features: Features) -> Floats | None:
    """The earlier study's model, from those of its trials that lie within the new space."""
    records = [record for record in records if features.space.holds(record.trial.params)]
    if not any(record.reports for record in records):
        return None
    described = features.of(features.space.place([record.trial.params for record in records]))
    weights = Model(records, horizon_of(records, None), features, described, None).weights
    weights[:, -1] = 0  # The constant: each study's scores are relative to its own trials.
    return weights.ravel()


class Model:
    """It holds only what the records' rungs say, since it outlives the records."""

    def __init__(
        self,
        records: list[TrialCurve],
        horizon: int,
        features: Features,
        described: Floats,
        earlier: Floats | None,
    ) -> None:
        self.features, self.space, self.horizon = features, features.space, horizon
        self.rows = {record.number: row for row, record in enumerate(records)}
        self.rungs = rungs = RungScores(records, horizon)
        times, depths, scores = rungs.times, rungs.depths, rungs.scores

        # A score less what it keeps of the one before is independent of the others.
        kept = np.exp(-np.diff(times, prepend=-np.inf) / OWN_MEMORY)
        angle = TURN * (1 - times.clip(max=1) ** 1.44)
        effect = np.column_stack([np.cos(angle), np.sin(angle)])
        new_effect, new_scores = effect.copy(), scores.copy()
        new_effect[1:] -= kept[1:, None] * effect[:-1]
        new_scores[1:] -= kept[1:, None] * scores[:-1]
        new_scores[np.isnan(rungs.values)] = 0
        weighted = new_effect / (OWN * np.maximum(1 - kept**2, 0.01))[:, None]

        # What each trial tells of the two effects, and how precisely.
        evidence = weighted.T @ new_scores
        precisions = np.cumsum(weighted[:, :, None] * new_effect[:, None], axis=0)[depths]
        failed = np.array([record.failed for record in records])
        evidence[0, failed] += FAILED / OWN
        precisions[failed, 0, 0] += 1 / OWN

        final, both, early = (
            (described.T * precisions[:, a, b]) @ described for a, b in ((0, 0), (0, 1), (1, 1))
        )
        self._precision = np.vstack([np.hstack([final, both]), np.hstack([both, early])])
        total = (evidence @ described).ravel()
        prior = np.eye(len(total))
        if earlier is not None:
            pull = earlier / (CHANGE + DOUBT**2 * (earlier @ earlier))
            prior = (prior - DOUBT**2 * np.outer(earlier, pull)) / CHANGE
            total += CARRY * pull
        self._precision += prior
        self.weights = np.linalg.solve(self._precision, total).reshape(2, -1)

        expected = described @ self.weights.T
        own = scores[depths, np.arange(len(depths))] - (expected * effect[depths]).sum(axis=1)
        lasting = np.exp((times[depths] - 1) / OWN_MEMORY)
        self.forecasts: Floats = expected[:, 0] + lasting * own  # Of the final scores.
        self.forecasts[failed] = FAILED

        # How many deviations each forecast lies from the best one, as a number up to zero.
        left = (1 - times[depths]).clip(min=0.01)
        deviations = np.sqrt(OWN * np.maximum(1 - lasting**2, 0) + WEIGHT_ERROR * left)
        self.chances: Floats = (self.forecasts.min() - self.forecasts) / deviations

    def predict(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """The final effect of these parameters, its deviation, and their early effect."""
        described = self.features.of(points)
        padded = np.hstack([described, np.zeros_like(described)])
        variance = (padded * np.linalg.solve(self._precision, padded.T).T).sum(axis=1)
        final, early = self.weights @ described.T
        return final, np.sqrt(np.maximum(variance, 0)), early


# A trial's promise: above zero, its next rung is worth more than a new trial.
#
# It is a weighted sum, and docs/pruning.md explains the terms.


BASE = -2.0
FIRST = -1.0
FORECAST = 1.1
CHANCE = 0.9
SHARE = 1.05
LEAD = 0.4
PEER = 0.6
PACE = 0.85
ROOM = 0.4
MATURITY = 2.2
LENGTH = 0.85

# When trials are what is counted, a new one costs more than its epochs. So the policy acts from the
# start like a study of this size, and gives each trial more of its early epochs.
COUNTED_AGE = 75
COUNTED = 3.25
COUNTED_LATE = 5.0

OLDEST = 500
HEAD_START = 10  # An earlier study counts as this many trials.


def age_of(history: History, trials: int, *, counted: bool) -> int:
    """The number of trials that the policy acts as if a study of ``trials`` had."""
    age = max(COUNTED_AGE, trials // 2) if counted else trials + HEAD_START * bool(history.earlier)
    return min(age, OLDEST)


def promises(
    records: list[TrialCurve], history: History, model: Model, *, trials: int, counted: bool
) -> Floats:
    """For unfinished trials that are in the model, in a study of ``trials``."""
    rungs, rows = model.rungs, np.array([model.rows[record.number] for record in records])
    k = rungs.depths[rows]
    time, forecast, rank = rungs.times[k], model.forecasts[rows], rungs.ranks[k, rows]
    leader = next((model.rows[best.number] for best in history.best if best.reports), None)
    peer = 0 if leader is None else (rungs.scores[k, leader] - rungs.scores[k, rows]).clip(-2, 2)
    length = min(max(rungs.epochs[-1] / rungs.epochs[0], 10), 300)  # In first reports.
    return np.asarray(
        BASE
        + FIRST * (k == 0)
        - FORECAST * forecast
        + CHANCE * model.chances[rows].clip(min=-5)
        - SHARE * np.log((rank + 0.5) / (rungs.counts[k] + 1))
        + LEAD * (rank == 0)
        + PEER * peer
        + PACE * time * _pace(records, history, model, rows)
        + ROOM * np.log((rungs.counts[k] + 1) / (rungs.counts[k + 1] + 1))
        + MATURITY * math.log(age_of(history, trials, counted=counted) / 50)
        - LENGTH * time * math.log(length / 30)
        + counted * (COUNTED - COUNTED_LATE * time)
    )


def _pace(
    records: list[TrialCurve], history: History, model: Model, rows: NDArray[np.int_]
) -> Floats:
    """From -1 to 1: above 0 if gaining as over its last two rungs reaches the best value seen."""
    times, values, k = model.rungs.times, model.rungs.values, model.rungs.depths[rows]
    back = np.maximum(k - 2, 0)
    stretch = (1 - times[k]).clip(min=0) / (times[k] - times[back]).clip(min=0.01)
    gain = (values[back, rows] - values[k, rows]) * stretch
    best = min((r.best for r in (*history.records, *records) if not r.failed), default=HUGE)
    gap = (values[k, rows] - best).clip(0, HUGE)
    return np.asarray(np.divide(gain - gap, gain + gap, out=-np.ones(len(k)), where=gain + gap > 0))
