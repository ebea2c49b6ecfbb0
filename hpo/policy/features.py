"""The features on which the model is linear: cosines of the parameters, alone and together."""

from __future__ import annotations

import math

import numpy as np

from .curves import Floats
from .search_space import SearchSpace

ADDITIVE = 0.4  # The variance from each parameter's effect alone, in all,
JOINT = 0.43  # from their effect together,
COMMON = 0.25  # and from what all trials share.
FREQUENCY = 3.3  # Of the joint effect.
CHOICES = 64  # Further categories share the features of these, so that the model stays small.

_WAVES = np.arange(1, 5)
_AMPLITUDES = np.sqrt(2 * _WAVES**-1.5 / (_WAVES**-1.5).sum())


class Features:
    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        present = np.count_nonzero(~np.isnan(space.points)) / len(space.points)
        self.dimensions = max(round(present), 1)  # The parameters of a typical trial.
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
