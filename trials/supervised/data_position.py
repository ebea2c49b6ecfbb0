"""The batches of each of ``fit``'s epochs, and where in its data a resumed run stands."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..checkpoint import rng
from ..checkpoint.objects import is_stateful, load_state
from ..checkpoint.step_resume import described
from ..context import raise_if_interrupted
from .sharding import Shard

_END = object()


class DataPosition:
    """Gives each epoch the whole loader, or a round of ``steps`` batches from where it was."""

    def __init__(self, train: Iterable[Any], val: Iterable[Any], steps: int | None) -> None:
        self._train: Any = train
        self.steps = steps
        self._in_round = self._passes = 0
        self._generators = rng.generators_of(train) + rng.generators_of(val)
        self._keeps_own_place = is_stateful(train)
        self._iterator: Iterator[Any] | None = None
        self._at_pass_start: dict[str, Any] | None = None
        self._taken = 0
        self._torch_state: Any = None

    def epoch(self, number: int) -> Iterable[Any]:
        if self.steps is None:
            self._passes = number
            self._announce_pass()
        return self._train if self.steps is None else self

    def close(self) -> None:
        self._iterator = None  # A DataLoader's workers end with it.

    def state_dict(self) -> dict[str, Any]:
        loader = self._train.state_dict() if self._keeps_own_place else None
        return {
            "generators": [generator.get_state() for generator in self._generators],
            "at_pass_start": self._at_pass_start,
            "taken": self._taken,
            "passes": self._passes,
            "in_round": self._in_round,
            "torch": self._torch_state,
            "loader": loader,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._at_pass_start, self._taken = state["at_pass_start"], state["taken"]
        self._torch_state, self._in_round = state["torch"], state.get("in_round", 0)
        self._iterator, self._passes = None, state.get("passes", 0)
        if self._keeps_own_place and state["loader"] is not None:
            load_state(self._train, state["loader"])
        self._set_generators(state["generators"])

    def __iter__(self) -> Iterator[Any]:
        if self._iterator is None and self._at_pass_start is not None:
            self._find_place(self._at_pass_start)
        while self._in_round < (self.steps or 0):
            batch = _END if self._iterator is None else self._next()
            if batch is _END:
                self._begin_pass()
                if (batch := self._next()) is _END:
                    return
            self._taken += 1
            if self._taken == 1 and self._at_pass_start and "loader" in self._at_pass_start:
                self._at_pass_start["after_first_batch"] = described(self._train.state_dict())
            self._in_round += 1
            yield batch
        self._in_round = 0

    def _begin_pass(self) -> None:
        import torch

        seed = int(torch.empty((), dtype=torch.int64).random_())
        self._torch_state = torch.Generator().manual_seed(seed).get_state()
        self._at_pass_start = self.random_state() | {"torch": self._torch_state}
        # torchdata's loader always knows its place, and asking for its state would start it.
        if self._keeps_own_place and not hasattr(self._train, "next_iter_state"):
            self._at_pass_start["loader"] = copy.deepcopy(self._train.state_dict())
        self._iterator, self._taken = self._lazily(), 0
        self._passes += 1

    def _announce_pass(self) -> None:
        if isinstance(self._train, Shard):
            self._train.set_epoch(self._passes - 1)

    def _lazily(self) -> Iterator[Any]:
        self._announce_pass()
        yield from self._train  # Starting a loader draws numbers too.

    def _next(self) -> Any:
        # The loader draws from a stream of its own. Mixed with dropout's draws, its shuffling
        # could not be repeated without repeating the training.
        import torch

        assert self._iterator is not None
        outer = torch.get_rng_state()
        torch.set_rng_state(self._torch_state)
        try:
            return next(self._iterator, _END)
        finally:
            self._torch_state = torch.get_rng_state()
            torch.set_rng_state(outer)

    def _find_place(self, at_pass_start: Mapping[str, Any]) -> None:
        """Load the pass again up to the checkpoint's batch, unless the loader knows its place."""
        self._iterator = self._lazily()
        if self._keeps_own_place:
            if described(self._train.state_dict()) != at_pass_start.get("after_first_batch"):
                return
            # Its state may count only its passes.
            load_state(self._train, copy.deepcopy(at_pass_start["loader"]))
        now = self.random_state()
        self.set_random_state(at_pass_start)
        self._torch_state = at_pass_start["torch"]
        for _ in range(self._taken):
            raise_if_interrupted()
            self._next()
        self.set_random_state(now)

    def random_state(self) -> dict[str, Any]:
        own = [generator.get_state() for generator in self._generators]
        return {"global": rng.global_state(), "own": own}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        rng.set_global_state(state["global"])
        self._set_generators(state["own"])

    def _set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)
