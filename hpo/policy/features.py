"""The features on which the model is linear: cosines of the parameters, alone and together."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import attrgetter

import numpy as np

from .curves import Floats, TrialCurve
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
