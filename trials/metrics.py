"""Means by sample, kept on the values' own device until they are read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..observers.meters import widest_float

# Summing this many at once costs a fraction of an addition for each.
_FOLD = 512


def to_scalar(name: str, value: Any) -> Any:
    """A float, or a tensor of no dimensions that is free of the graph and of later changes."""
    if hasattr(value, "detach"):
        if value.ndim == 0:
            # The CPU has nothing to wait for, and a number is cheaper than a copy.
            return float(value.tolist()) if value.is_cpu else value.detach().clone()
        if value.numel() == 1:
            return to_scalar(name, value.detach().reshape(()))
        found = f"a tensor of shape {tuple(value.shape)}. Take its mean"
    elif isinstance(value, list | tuple) and len(value) == 1:
        return to_scalar(name, value[0])  # What `accuracy` returns.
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
        self._pending: dict[tuple[str, int, Any], list[Any]] = {}
        self._sums: dict[str, Any] = {}
        self._weights: dict[str, int] = {}

    def add(self, name: str, value: Any, weight: int) -> None:
        """``value`` comes from ``to_scalar``."""
        if not weight:
            return  # An empty batch's mean is NaN.
        self._weights[name] = self._weights.get(name, 0) + weight
        if type(value) is float:
            self._sums[name] = self._sums.get(name, 0.0) + value * weight
            return
        # By weight, because sending the weights to the device would wait for it.
        key = (name, weight, value.device)
        self._pending.setdefault(key, []).append(value)
        if len(self._pending[key]) >= _FOLD:
            self._fold(key)

    def read(self) -> dict[str, float]:
        sums = self.state_dict()["sums"]
        return {name: sums[name] / weight for name, weight in self._weights.items()}

    def state_dict(self) -> dict[str, Any]:
        for key in list(self._pending):
            self._fold(key)
        sums = {name: float(total) for name, total in self._sums.items()}
        return {"sums": sums, "weights": dict(self._weights)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pending, self._sums, self._weights = {}, dict(state["sums"]), dict(state["weights"])

    @classmethod
    def merged(cls, states: Iterable[Mapping[str, Any]]) -> Means:
        """Those of several ranks, as one."""
        means = cls()
        for state in states:
            for name, weight in state["weights"].items():
                means._sums[name] = means._sums.get(name, 0.0) + state["sums"][name]
                means._weights[name] = means._weights.get(name, 0) + weight
        return means

    def _fold(self, key: tuple[str, int, Any]) -> None:
        import torch

        name, weight, device = key
        total = torch.stack(self._pending.pop(key)).sum(dtype=widest_float(device))
        self._sums[name] = self._sums.get(name, 0.0) + total * weight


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
