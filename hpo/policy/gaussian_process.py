"""A Gaussian process over parameters and time, fitted to the rung scores.

Its settings are fixed. Scores and points have no units, so one set serves every study.
"""

from __future__ import annotations

import math

import numpy as np

from .curves import Floats, TrialCurve
from .history import History
from .rung_scores import RungScores
from .search_space import SearchSpace

POINTS = 72  # Observations in the model.
BEST_SHARE = 0.15  # Of those, from the best trials. The rest are from the newest.
FAILED = 1.0  # The final score of a trial that failed or never gave a number.

ADDITIVE = 0.6  # The variance from each parameter's effect alone, in all,
JOINT = 1.5  # from their effect together,
COMMON = 0.08  # from what all trials share,
OWN = 0.3  # and from what the parameters do not explain.
NOISE = 0.01
LENGTH = 1.1  # Of the joint effect, with four parameters.
SHARED_MEMORY = 1.7  # The time over which the parameters' effect changes,
OWN_MEMORY = 0.6  # and over which a trial's luck does.

_WAVES = np.arange(1, 5)
_AMPLITUDES = np.sqrt(2 * _WAVES**-1.4 / (_WAVES**-1.4).sum())


def horizon_of(history: History, max_epochs: int | None) -> int:
    """How long the study's trials run when nothing stops them."""

    def longest() -> int:
        return max((r.planned or r.epochs[-1] for r in history.records if r.epochs), default=1)

    return max_epochs or history.memo("horizon", longest)


def model_of(history: History, horizon: int) -> Model:
    """The history must have a curve."""
    return history.memo(("model", horizon), lambda: Model(history.records, horizon))


class Model:
    def __init__(self, records: list[TrialCurve], horizon: int) -> None:
        self.records = records
        self.rung_scores = rung_scores = RungScores(records, horizon)
        ranked = rung_scores.best_first()
        newest = np.flatnonzero(rung_scores.depths)[::-1].tolist()
        kept: dict[int, int] = {}
        size = 0
        for rows, limit in ((ranked, POINTS * BEST_SHARE), (newest, POINTS)):
            for row in rows:
                if size >= limit:
                    break
                if row not in kept:
                    kept[row] = int(rung_scores.depths[row]) - 1
                    size += 1 + (kept[row] > 0)
        index = {row: i for i, row in enumerate(sorted(kept))}
        self.space = SearchSpace([records[row].trial for row in index])
        self.best_points = self.space.points[[index[row] for row in ranked if row in index]]

        # A trial's first score and its last tell most of what its curve does.
        seen: list[tuple[int, float, float]] = []
        for row, i in index.items():
            if records[row].failed:
                seen.append((i, 1.0, FAILED))
            else:
                seen += [
                    (i, rung_scores.times[k], rung_scores.scores[row, k])
                    for k in sorted({0, kept[row]})
                ]
        trials, self._times, scores = np.array(seen).T
        self._trials = trials.astype(int)

        present = np.count_nonzero(~np.isnan(self.space.points)) / len(index)
        self.dimensions = max(float(present), 1.0)
        self._features = self._describe(self.space.points)
        apart = np.abs(self._times[:, None] - self._times)
        gram = self._similarity(self._features)[self._trials] * np.exp(-apart / SHARED_MEMORY)
        gram += OWN * (trials[:, None] == trials) * np.exp(-apart / OWN_MEMORY)
        self._inverse = np.linalg.inv(gram + NOISE * np.eye(len(gram)))
        self._weights = self._inverse @ scores

    def _describe(self, points: Floats) -> tuple[Floats, Floats]:
        """Each point's features for the additive effect, and its position for the joint one."""
        choices = self.space.choices
        numbers = points[:, choices == 0]
        absent = np.isnan(numbers)
        numbers = np.where(absent, 0.5, numbers)
        waves = np.cos(numbers[:, :, None] * (np.pi * _WAVES)) * _AMPLITUDES
        waves[absent] = 0
        features, positions = [waves.reshape(len(points), -1)], [numbers]
        for column in np.flatnonzero(choices):
            chosen = points[:, column, None] == np.arange(choices[column])
            features.append(chosen.astype(float))
            positions.append(chosen * 0.35)  # Two categories lie half a range apart.
        length = LENGTH * math.sqrt(self.dimensions / 4)
        scale = math.sqrt(ADDITIVE / self.dimensions)
        return np.hstack(features) * scale, np.hstack(positions) / length

    def _similarity(self, described: tuple[Floats, Floats]) -> Floats:
        """The covariance, at equal times, of these points (rows) with the observations."""
        (features, x), (known_features, known) = described, self._features
        squares = (x * x).sum(axis=1)[:, None] + (known * known).sum(axis=1) - 2 * x @ known.T
        distance = np.sqrt(np.maximum(squares, 0))
        joint = JOINT * (1 + distance) * np.exp(-distance)
        return np.asarray((features @ known_features.T + joint + COMMON)[:, self._trials])

    def _prior(self, points: Floats) -> tuple[Floats, Floats]:
        described = self._describe(points)
        return self._similarity(described), (described[0] ** 2).sum(axis=1) + JOINT + COMMON

    def _fade(self, times: Floats) -> Floats:
        return np.asarray(np.exp(-np.abs(times[:, None] - self._times) / SHARED_MEMORY))

    def predict(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and deviation of the final score that these parameters deserve."""
        similarity, variance = self._prior(points)
        cross = similarity * self._fade(np.ones(1))
        variance = variance - ((cross @ self._inverse) * cross).sum(axis=1)
        return cross @ self._weights, np.sqrt(np.maximum(variance, 0))

    def forecast(self, record: TrialCurve, time: float, score: float) -> tuple[float, float]:
        """The mean and deviation of a new trial's final score, given its score at ``time``."""
        similarity, variance = self._prior(self.space.place([record.trial.params]))
        cross = similarity * self._fade(np.array([time, 1.0]))
        apart = np.array([[0, 1 - time], [1 - time, 0]])
        prior = variance * np.exp(-apart / SHARED_MEMORY) + OWN * np.exp(-apart / OWN_MEMORY)
        (now, both), (_, final) = prior + NOISE * np.eye(2) - cross @ self._inverse @ cross.T
        expected_now, expected = cross @ self._weights
        mean = expected + both / now * (score - expected_now)
        return float(mean), math.sqrt(max(final - both**2 / now, 1e-4))
