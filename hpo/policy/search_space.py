"""A search space as points: one column for each parameter, NaN where it is absent.

A number lies in [0, 1], on its own scale. A category is its index.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial

from .curves import Floats

CHOICES = 64  # To a model, further categories look like these, so that it stays small.

_NUMBERS = (float, int, np.number)


@dataclass(frozen=True)
class Number:
    distribution: FloatDistribution | IntDistribution
    low: float
    high: float

    def _edges(self) -> tuple[float, float]:
        # Half a step beyond each end, so that the end values are as likely as the others.
        half = (self.distribution.step or 0) / 2
        low, high = self.low - half, self.high + half
        return (math.log(low), math.log(high)) if self.distribution.log else (low, high)

    def place(self, values: Sequence[Any]) -> Floats:
        # A queued trial can bring anything, even text.
        numbers = [value if isinstance(value, _NUMBERS) else math.nan for value in values]
        return self._unit(np.array(numbers, dtype=float))

    def holds(self, value: Any) -> bool:
        return isinstance(value, _NUMBERS) and bool(self.low <= value <= self.high)

    def _unit(self, values: Floats) -> Floats:
        start, end = self._edges()
        values = values.clip(self.low, self.high)
        return ((np.log(values) if self.distribution.log else values) - start) / (end - start)

    def _values(self, units: Floats) -> Floats:
        start, end = self._edges()
        values = start + units * (end - start)
        values = np.exp(values) if self.distribution.log else values
        if step := self.distribution.step:
            values = self.low + np.round((values - self.low) / step) * step
        return values.clip(self.low, self.high)

    def snap(self, units: Floats) -> Floats:
        return self._unit(self._values(units)) if self.distribution.step else units

    def value(self, unit: float) -> Any:
        value = float(self._values(np.array([unit]))[0])
        return round(value) if isinstance(self.distribution, IntDistribution) else value


@dataclass(frozen=True)
class Category:
    distribution: CategoricalDistribution

    def place(self, values: Sequence[Any]) -> Floats:
        choices = self.distribution.choices
        return np.array([choices.index(v) if v in choices else math.nan for v in values], float)

    def holds(self, value: Any) -> bool:
        return value in self.distribution.choices

    def value(self, index: float) -> Any:
        return self.distribution.choices[int(index)]


_ABSENT = object()  # None can be a category.


class SearchSpace:
    """Every parameter that ``trials`` have, over the widest range that any of them gave it."""

    def __init__(self, trials: Sequence[FrozenTrial], without: Collection[str] = ()) -> None:
        seen: dict[str, list[BaseDistribution]] = {}
        for trial in trials:
            for name, distribution in trial.distributions.items():
                seen.setdefault(name, []).append(distribution)
        # Commonest first, so that a parameter comes after any that decides whether it exists.
        # Then by name: the order within a trial differs between storages.
        names = sorted(seen.keys() - without, key=lambda name: (-len(seen[name]), name))
        self.axes = {name: axis for name in names if (axis := _axis(seen[name]))}
        self._trials = trials
        self.choices = np.zeros(len(self.axes), dtype=int)  # 0 for a number.
        for column, axis in enumerate(self.axes.values()):
            if isinstance(axis, Category):
                self.choices[column] = len(axis.distribution.choices)
        widths = np.where(self.choices, self.choices.clip(max=CHOICES), 2)
        self.embedded_axes = np.repeat(np.arange(len(widths)), widths)
        """The axis that each column of ``embed`` belongs to."""
        self._embedded_index = np.arange(widths.sum()) - np.repeat(widths.cumsum() - widths, widths)

    @cached_property
    def points(self) -> Floats:
        """A row for each of its trials, unless it is given those of more."""
        return self.place([trial.params for trial in self._trials])

    def place(self, params: Sequence[Mapping[str, Any]]) -> Floats:
        points = np.empty((len(params), len(self.axes)))
        for column, (name, axis) in enumerate(self.axes.items()):
            points[:, column] = axis.place([one.get(name, _ABSENT) for one in params])
        return points

    def embed(self, points: Floats) -> Floats:
        """Coordinates in which distances mean something.

        A category has a column for each choice. A number has two, and the second marks it absent.
        """
        values, index = points[:, self.embedded_axes], self._embedded_index
        numbers = np.where(np.isnan(values), 0.5, values * (index == 0))
        return np.where(
            self.choices[self.embedded_axes], 0.7 * (values % CHOICES == index), numbers
        )

    def holds(self, params: Mapping[str, Any]) -> bool:
        """Whether they share a parameter with the space, and none of those lies outside it."""
        shared = [axis.holds(params[name]) for name, axis in self.axes.items() if name in params]
        return bool(shared) and all(shared)

    def params(self, point: Floats) -> dict[str, Any]:
        return {name: a.value(x) for (name, a), x in zip(self.axes.items(), point, strict=True)}

    def uniform(self, rng: np.random.Generator, count: int) -> Floats:
        units = rng.random((count, len(self.axes)))
        return np.where(self.choices, np.floor(units * self.choices), units)

    def near(
        self, rng: np.random.Generator, centres: Floats, width: Floats | float, redraw: float
    ) -> Floats:
        """Neighbours of ``centres``, with a share of their categories drawn anew."""
        moved = centres + width * rng.standard_normal(centres.shape)
        moved = np.where(self.choices, centres, 1 - np.abs(1 - moved % 2))  # Reflect at the ends.
        anew = np.isnan(centres) | (rng.random(centres.shape) < redraw * (self.choices > 0))
        return np.where(anew, self.uniform(rng, len(centres)), moved)

    def as_run(self, points: Floats) -> Floats:
        """Round the points, and blank the parameters that the objective would not ask for."""
        points = points.copy()
        for column, axis in enumerate(self.axes.values()):
            if isinstance(axis, Number):
                points[:, column] = axis.snap(points[:, column])
        absent = np.isnan(self.points)
        for column in np.flatnonzero(absent.any(axis=0)).tolist():
            points[self._lacks(points, column, absent[:, column]), column] = np.nan
        return points

    def _lacks(self, points: Floats, column: int, absent: Any) -> Any:
        """Guess from the one earlier parameter that best sorts the trials into with and without."""
        # The objective may simply have been edited: then the trials' order sorts them best.
        switches, lacks = np.count_nonzero(np.diff(absent)), np.full(len(points), absent[-1])
        for parent in range(column - 1, -1, -1):
            known = np.nan_to_num(self.points[:, parent], nan=-9)
            order = known.argsort(kind="stable")
            count = np.count_nonzero(np.diff(absent[order]))
            if count <= switches:
                wanted = np.nan_to_num(points[:, parent], nan=-9)
                nearest = np.abs(wanted[:, None] - known).argmin(axis=1)
                switches, lacks = count, absent[nearest]
        return lacks


def _axis(distributions: list[BaseDistribution]) -> Number | Category | None:
    """None for a parameter that has only one value."""
    newest = distributions[-1]
    if isinstance(newest, CategoricalDistribution):
        return None if newest.single() else Category(newest)
    if not isinstance(newest, FloatDistribution | IntDistribution):
        return None
    alike = [
        other
        for other in distributions
        if isinstance(other, FloatDistribution | IntDistribution)
        and (other.log, other.step) == (newest.log, newest.step)
    ]
    low, high = min(other.low for other in alike), max(other.high for other in alike)
    return Number(newest, low, high) if low < high else None
