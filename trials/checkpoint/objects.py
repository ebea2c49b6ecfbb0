"""The objects that a user hands over in ``checkpoint=``."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Protocol

from ..error_kinds import is_out_of_memory
from .rng import GeneratorState
from .store import Checkpoint


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class CheckpointMismatch(Exception):
    """A checkpoint is whole, but is not this run's."""


class UserObjects:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise TypeError(
                f"checkpoint= takes a dict such as {{'model': model, 'optimizer': optimizer}}, "
                f"not a {type(objects).__name__}."
            )
        self._objects = {name: _stateful(name, thing) for name, thing in objects.items()}
        self.has_weights = bool(objects)

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.write_weights(self.state_dicts())

    def state_dicts(self) -> dict[str, Any]:
        return {name: thing.state_dict() for name, thing in self._objects.items()}

    def load(self, checkpoint: Checkpoint) -> None:
        """Load all of them, or raise ``CheckpointMismatch`` and leave all as they were."""
        states = checkpoint.read_weights()
        if set(states) != set(self._objects):
            raise CheckpointMismatch(f"it holds {sorted(states)}, not {sorted(self._objects)}")
        before = copy.deepcopy(self.state_dicts())
        for name, thing in self._objects.items():
            try:
                thing.load_state_dict(states[name])
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                for each, state in before.items():
                    self._objects[each].load_state_dict(state)
                raise CheckpointMismatch(f"{name}: {' '.join(str(error).split()):.300}") from error


def learning_rates(objects: Mapping[str, Any]) -> dict[str, float]:
    groups = [group for thing in objects.values() for group in getattr(thing, "param_groups", ())]
    rates = (group.get("lr") for group in groups)
    return {f"lr/group_{i}": float(rate) for i, rate in enumerate(rates) if rate is not None}


def _stateful(name: str, thing: Any) -> Stateful:
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        stateful: Stateful = thing
        return stateful
    if GeneratorState.suits(thing):
        return GeneratorState(thing)
    hint = "Pass the object itself, not its state_dict()" if isinstance(thing, dict) else None
    raise TypeError(
        f"checkpoint[{name!r}] is a {type(thing).__name__}, which can't be saved and restored. "
        f"{hint or 'It needs state_dict() and load_state_dict(), or to be a random generator'}."
    )
