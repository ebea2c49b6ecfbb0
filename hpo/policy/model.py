"""The model of all learning curves, which the sampler, the pruner and the scheduler share.

``RungScores`` puts trials that stopped at different epochs on one scale. ``Model`` is a Bayesian
linear model of those scores, on ``Features`` of the parameters. Scores and points have no units, so
one set of constants serves every study.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Collection
from functools import lru_cache
from operator import attrgetter

import numpy as np

from .curves import HUGE, RUNGS, Floats, TrialCurve
from .history import History
from .search_space import CHOICES, SearchSpace

ADDITIVE = 0.4  # The variance from each parameter's effect alone, in all,
JOINT = 0.48  # from their effect together,
WITHIN = 0.5  # from each number's effect within one choice, as a learning rate's by optimizer,
COMMON = 0.25  # and from what all trials share.
FREQUENCY = 2.8  # Of the joint effect.

_MOST_WITHIN = 96  # Features of that kind. Categories that would need more go without.

_key = attrgetter("number", "ranges")
_WAVES = np.arange(1, 5)
_AMPLITUDES = np.sqrt(2 * _WAVES**-2.0 / (_WAVES**-2.0).sum())


def space_of(
    records: list[TrialCurve], history: History, without: Collection[str] = ()
) -> SearchSpace:
    """The space of these trials, with their points. A trial is placed only once."""
    examples = {record.ranges: record.trial for record in records}  # The newest of each kind.
    space = SearchSpace(sorted(examples.values(), key=lambda trial: trial.number), without)
    points = history.memo("points", list(space.axes.items()), dict[object, Floats])
    space.points = _rows(records, points, lambda new: space.place([r.trial.params for r in new]))
    return space


def describe(records: list[TrialCurve], history: History) -> tuple[Features, Floats]:
    """The features of the records' space, and each record's. A trial is described only once."""
    space = space_of(records, history)
    features, points = Features(space), dict(zip(records, space.points, strict=True))
    described = history.memo("described", features.key, dict[object, Floats])
    return features, _rows(
        records, described, lambda new: features.of(np.array([points[r] for r in new]))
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


@lru_cache(maxsize=8)
def _random_waves(dimensions: int, columns: int) -> tuple[Floats, Floats]:
    """The phases and frequencies of random Fourier features, the same in every process."""
    rng, count = np.random.default_rng(0), max(63 - 4 * dimensions, 31)
    phases = rng.uniform(0, 2 * np.pi, count)
    return phases, rng.normal(0, FREQUENCY / math.sqrt(dimensions), (columns, count))


class Features:
    """Cosines of the parameters, alone and together."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        present = np.count_nonzero(~np.isnan(space.points)) / len(space.points)
        self.dimensions = max(round(present), 1)  # The parameters of a typical trial.
        self.key = list(space.axes.items()), self.dimensions  # They depend on nothing else.
        columns = int(space.choices.clip(1, CHOICES).sum())
        self._phases, self._waves = _random_waves(self.dimensions, columns)

    def of(self, points: Floats) -> Floats:
        """A row for each point, with the constant last. The weights' prior is standard normal."""
        choices = self.space.choices
        numbers = points[:, choices == 0]
        absent = np.isnan(numbers)
        numbers = np.where(absent, 0.5, numbers)
        waves = np.cos(numbers[:, :, None] * (np.pi * _WAVES)) * _AMPLITUDES
        waves[absent] = 0
        alone, positions, within = [waves.reshape(len(points), -1)], [numbers], []
        slow, room = waves[:, :, :2].reshape(len(points), 1, -1), _MOST_WITHIN
        for column in np.flatnonzero(choices):
            chosen = points[:, column, None] % CHOICES == np.arange(min(choices[column], CHOICES))
            alone.append(chosen.astype(float))
            if (size := chosen.shape[1] * slow.shape[2]) <= room:
                within.append((chosen[:, :, None] * slow).reshape(len(points), size))
                room -= size
            positions.append(chosen * 0.35)  # Two categories lie half a range apart.
        joint = np.cos(np.hstack(positions) @ self._waves + self._phases)
        return np.hstack(
            [
                np.hstack(alone) * math.sqrt(ADDITIVE / self.dimensions),
                *(each * math.sqrt(WITHIN / len(within) / self.dimensions) for each in within),
                joint * math.sqrt(2 * JOINT / len(self._phases)),
                np.full((len(points), 1), math.sqrt(COMMON)),
            ]
        )


MEMORY = 0.6  # Scores this far apart in time correlate by 1/e.
MAGNITUDE = 0.3  # The share of a score that comes from the value's size, not from its rank.
WORST = 0.36  # However bad a value is, its size counts as this much of the best value's.
USUAL_MOVE = 0.5  # By how much a score changes over two rungs. It counts as three such changes.
CROSSING_BOUNDS = 0.3, 3.5  # On the mean squared change, beside the usual one.


class RungScores:
    """The rungs that lie well before ``horizon``, then one for the final results.

    A score is like a standard normal variable over all trials: 0 is middling and -2 is excellent.
    Those that reach a rung are a selected few, so their scores there are spread around what their
    scores at the rung before predict, not around 0.

    Time runs from 0 at the first report to 1 at the horizon, on a log scale. Each table has a row
    for each rung and a column for each record. The records must have a report.
    """

    def __init__(self, records: list[TrialCurve], horizon: int) -> None:
        first = min(record.first_epoch for record in records)
        self.lowest = bisect_right(RUNGS, first) - 1
        top = max(bisect_left(RUNGS, horizon / 1.2), self.lowest + 1)
        epochs = np.array([first, *RUNGS[self.lowest + 1 : top], horizon], dtype=float)
        self.times = np.log(epochs / first) / math.log(max(horizon / first, 2))
        self.times[-1] = 1
        # A trial's length in first reports, beside a usual 30.
        self.log_length = math.log(min(max(horizon / first, 10), 300) / 30)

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
        self.depths = reached.sum(axis=0) - 1  # Each trial's highest rung.
        self.scores = np.zeros(values.shape)
        for k in np.flatnonzero(reached.any(axis=1)).tolist():
            rows = reached[k]
            scores = _score(values[k, rows])
            if k:
                before = self.scores[k - 1, rows]
                kept = math.exp((self.times[k - 1] - self.times[k]) / MEMORY)
                mean = before.sum() / len(before)
                variance = max(before @ before / len(before) - mean**2, 0)
                scores = kept * mean + math.sqrt(kept**2 * (variance - 1) + 1) * scores
            self.scores[k, rows] = scores

        # A rung with a single trial, or with equal values, says nothing of their order.
        differs = np.fmax.reduce(values, axis=1) > np.fmin.reduce(values, axis=1)
        moves = (self.scores[2:] - self.scores[:-2])[(reached & differs[:, None])[2:]] / USUAL_MOVE
        crossing = (moves @ moves + 3) / (len(moves) + 3)
        # Above 0 if trials change places from rung to rung more than is usual.
        self.log_crossing = math.log(np.clip(crossing, *CROSSING_BOUNDS))

    def is_past_last_rung(self, epoch: int) -> bool:
        """Whether it has reached a rung too near the horizon to be among these."""
        return bisect_right(RUNGS, epoch) - self.lowest >= len(self.times)


def _score(values: Floats) -> Floats:
    """Scores around 0. The logit over 1.7 is close to the normal quantile."""
    ordered, count = np.sort(values), len(values)
    twice = ordered.searchsorted(values) + ordered.searchsorted(values, "right")
    scores = np.log(twice / (2 * count - twice)) / 1.7
    median = ordered[count // 2]
    if count > 2 and ordered[0] < median < HUGE:
        span = median - ordered[0]
        size = np.minimum(values - median, WORST * span) / span
        scores += MAGNITUDE * (size * (math.log(2 * count - 1) / 1.7) - scores)
    return np.asarray(scores)


def _has_settled(record: TrialCurve, horizon: int) -> bool:
    if record.value is not None or record.diverged:
        return True
    planned = record.epoch_at(record.planned) if record.planned else horizon
    return record.has_stalled(planned) and not record.is_scheduled


OWN = 0.4  # The variance of what the parameters do not explain,
OWN_MEMORY = 0.23  # and the time over which it is forgotten.
TURN = 1.25  # The angle between the parameters' first effect and their final one.
WEIGHT_ERROR = 0.3  # The variance that a forecast from the first rung owes to the weights.
FAILED = 1.5  # The final score of a trial that never gave a finite value.

# The weights start as an earlier study's, times a factor that the new results estimate.
CARRY = 0.5  # That factor's mean,
DOUBT = 0.5  # and its deviation.
CHANGE = 0.8  # The share of the weights' variance that is left for what is new.


def horizon_of(records: list[TrialCurve], max_epochs: int | None) -> int:
    """How long the study's trials run when nothing stops them."""
    if not (curves := [record for record in records if record.reports]):
        return max_epochs or 1
    epoch_at = max(curves, key=attrgetter("stride")).epoch_at  # One report shows no stride yet.
    return max(epoch_at(steps) if (steps := max_epochs or r.planned) else r.epoch for r in curves)


def model_of(history: History, max_epochs: int | None, asking: TrialCurve | None = None) -> Model:
    """There must be a curve. It is fitted again only when a trial has reached a rung, or ended."""
    records = scored(history.records)
    if asking is not None:
        insort(records, asking, key=attrgetter("number"))
    horizon = horizon_of(records, max_epochs)

    def fit() -> Model:
        settings = list(map(_key, records))
        features, described = history.memo("features", settings, lambda: describe(records, history))
        earlier = history.memo(
            "earlier",
            (history.earlier, features.key),
            lambda: _earlier_weights(scored(history.earlier), features),
        )
        return Model(records, horizon, features, described, earlier)

    evidence = [record.evidence for record in records]
    return history.memo("model", (evidence, horizon, history.earlier), fit)


def scored(records: list[TrialCurve]) -> list[TrialCurve]:
    return [record for record in records if record.is_scored]


def _earlier_weights(records: list[TrialCurve], features: Features) -> Floats | None:
    """The earlier study's model, from those of its trials that lie within the new space."""
    records = [record for record in records if features.space.holds(record.trial.params)]
    if not records:
        return None
    described = features.of(features.space.place([record.trial.params for record in records]))
    weights = Model(records, horizon_of(records, None), features, described, None).weights
    weights[:, -1] = 0  # The constant: each study's scores are relative to its own trials.
    return weights.ravel()


class Model:
    """The parameters have an effect on the final score, and another that shows early and fades.

    What they do not explain is the trial's own, and carries over in part from rung to rung. It
    holds only what the records' rungs say, since it outlives the records.
    """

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

        left = (1 - times[depths]).clip(min=0.01)
        variances = OWN * np.maximum(1 - lasting**2, 0) + WEIGHT_ERROR * left
        self.deviations: Floats = np.sqrt(variances)  # Of the forecasts.

    def predict(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """The final effect of these parameters, its deviation, and their early effect."""
        described = self.features.of(points)
        padded = np.hstack([described, np.zeros_like(described)])
        variance = (padded * np.linalg.solve(self._precision, padded.T).T).sum(axis=1)
        final, early = self.weights @ described.T
        return final, np.sqrt(np.maximum(variance, 0)), early
