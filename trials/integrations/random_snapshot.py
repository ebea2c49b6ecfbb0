"""The random state that decides a loader's batches: the global generators, and its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..checkpoint import rng


def take(loaders: Iterable[Any]) -> dict[str, Any]:
    own = [[each.get_state() for each in rng.generators_of(loader)] for loader in loaders]
    return {"global": rng.global_state(), "loaders": own}


def restore(snapshot: Mapping[str, Any], loaders: Iterable[Any]) -> None:
    rng.set_global_state(snapshot["global"])
    for loader, states in zip(loaders, snapshot["loaders"], strict=False):
        for generator, state in zip(rng.generators_of(loader), states, strict=False):
            generator.set_state(state)
