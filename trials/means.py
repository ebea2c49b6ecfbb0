"""Means by sample, kept on the values' own device until they are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..observers.meters import widest_float

# Summing this many at once costs a fraction of an addition for each.
_FOLD = 512


def single(name: str, value: Any) -> Any:
    """A float, or a tensor of no dimensions that is free of the graph and of later changes."""
    if hasattr(value, "detach"):
        if value.ndim == 0:
            return value.detach().clone()
        if value.numel() == 1:
            return value.detach().reshape(()).clone()
        found = f"a tensor of shape {tuple(value.shape)}. Take its mean"
    elif isinstance(value, list | tuple) and len(value) == 1:
        return single(name, value[0])  # What `accuracy` returns.
    else:
        try:
            if not isinstance(value, str | bytes):
                return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError):
            pass
        found = f"{value!r:.60}"
    raise TypeError(f"{name} must be one number, but is {found}.")


class Means:
    def __init__(self) -> None:
        self._pending: dict[str, tuple[list[Any], list[int]]] = {}
        self._sums: dict[str, Any] = {}
        self._weights: dict[str, int] = {}

    def add(self, name: str, value: Any, weight: int) -> None:
        """``value`` comes from ``single``."""
        if not weight:
            return  # An empty batch's mean is NaN.
        if name not in self._pending:
            self._pending[name] = ([], [])
        values, weights = self._pending[name]
        values.append(value)
        weights.append(weight)
        if len(values) >= _FOLD:
            self._fold(name)

    def read(self) -> dict[str, float]:
        for name in self._pending:
            self._fold(name)
        return {name: float(self._sums[name]) / self._weights[name] for name in self._pending}

    def _fold(self, name: str) -> None:
        values, weights = self._pending[name]
        total = self._sums.get(name, 0.0)
        # By weight, because sending the weights to the device would wait for it.
        alike: dict[tuple[int, Any], list[Any]] = {}
        for value, weight in zip(values, weights, strict=True):
            if isinstance(value, float):
                total = total + value * weight
            else:
                alike.setdefault((weight, value.device), []).append(value)
        for (weight, device), tensors in alike.items():
            import torch

            total = total + torch.stack(tensors).sum(dtype=widest_float(device)) * weight
        self._sums[name] = total
        self._weights[name] = self._weights.get(name, 0) + sum(weights)
        self._pending[name] = ([], [])


class StepMetrics(Mapping[str, float]):
    """What a step logged. Only an observer that reads a value waits for the device."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> float:
        return float(self._values[name])

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))
