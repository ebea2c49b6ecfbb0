"""A Gaussian process over a search space, for what is a single number for each trial.

The kernel is Matérn 5/2 with a length for each parameter, plus a constant and noise. It is written
here because Optuna's needs SciPy and torch, and takes ten times as long for a trial.
"""

from __future__ import annotations

import math

import numpy as np

from .curves import Floats
from .search_space import SearchSpace

MAX_POINTS = 100  # Callers choose this many trials at most, since the cost grows with the cube.
FITTING_STEPS = 16
JITTER = 1e-8

# Normal priors on the logarithms, as a mean and a deviation.
LENGTH = math.log(0.5), 1.2  # Times the square root of the number of parameters.
SIGNAL = 0.0, 1.5  # This and the noise are variances.
NOISE = math.log(1e-3), 3.0


class GaussianProcess:
    """``values`` must be of about unit size. Their noise has a variance above ``doubt``."""

    def __init__(
        self, space: SearchSpace, points: Floats, values: Floats, doubt: float = 0.0
    ) -> None:
        self._space, self._values, self._doubt = space, values, doubt
        self._inputs = space.embed(points)
        axes = len(space.axes)
        length = LENGTH[0] + math.log(max(axes, 1)) / 2, LENGTH[1]
        centre, spread = np.array([*[length] * axes, SIGNAL, NOISE]).T

        # The most probable settings, by Rprop, which needs no line search and no step size.
        logs, steps, before = centre.copy(), spread / 4, np.zeros_like(centre)
        for _ in range(FITTING_STEPS):
            uphill = np.sign(self._slope(logs) - (logs - centre) / spread**2)
            steps *= np.where(uphill * before < 0, 0.5, 1.15)
            logs, before = (logs + steps * uphill).clip(centre - 4 * spread, 6), uphill
        self._condition(logs)

    def predict(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and the deviation of the value without its noise."""
        inputs = self._space.embed(points) / self._lengths
        between = self._kernel(inputs, self._scaled)[0] + 1
        variance = self._signal + 1 - ((between @ self._whitening.T) ** 2).sum(axis=1)
        return between @ self._weights, np.sqrt(variance.clip(min=1e-12))

    def assume_mean_at(self, points: Floats) -> Floats:
        """Take these for tried, so that they draw no further trial. Returns the assumed values."""
        means = self.predict(points)[0]
        self._values = np.concatenate([self._values, means])
        self._inputs = np.vstack([self._inputs, self._space.embed(points)])
        self._condition(self._logs)
        return means

    def _kernel(self, some: Floats, others: Floats) -> tuple[Floats, Floats]:
        """Its values, and minus twice their derivatives by the squared distance."""
        squares = (some**2).sum(axis=1)[:, None] + (others**2).sum(axis=1) - 2 * some @ others.T
        distance = np.sqrt(5 * squares.clip(min=0))
        decay = self._signal * np.exp(-distance)
        return decay * (1 + distance + distance**2 / 3), decay * (1 + distance) * (5 / 3)

    def _condition(self, logs: Floats) -> tuple[Floats, Floats]:
        self._logs, self._lengths = logs, np.exp(logs[self._space.embedded_axes])
        self._signal, self._noise = np.exp(logs[-2:])
        self._scaled = self._inputs / self._lengths
        kernel, derivative = self._kernel(self._scaled, self._scaled)
        noise = self._noise + self._doubt + JITTER * (1 + self._signal)
        covariance = kernel + 1 + noise * np.eye(len(kernel))
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        self._weights = self._whitening.T @ (self._whitening @ self._values)
        return kernel, derivative

    def _slope(self, logs: Floats) -> Floats:
        """The gradient of the log marginal likelihood."""
        kernel, derivative = self._condition(logs)
        misfit = np.outer(self._weights, self._weights) - self._whitening.T @ self._whitening
        pull, x = misfit * derivative, self._scaled
        columns = pull.sum(axis=1) @ x**2 - (x * (pull @ x)).sum(axis=0)
        lengths = np.bincount(self._space.embedded_axes, columns, len(logs) - 2)
        return np.array([*lengths, (misfit * kernel).sum() / 2, self._noise * misfit.trace() / 2])
