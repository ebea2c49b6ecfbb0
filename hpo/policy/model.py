"""A Bayesian linear model of the rung scores, over parameters and time.

The parameters have an effect on the final score, and a second one that shows early and fades. What
they do not explain is the trial's own, and carries over in part from rung to rung. The settings
are fixed: scores and points have no units, so one set serves every study.
"""

from __future__ import annotations

from bisect import insort
from operator import attrgetter

import numpy as np

from .curves import Floats, TrialCurve
from .features import Features, describe
from .history import History
from .rung_scores import RungScores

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
