"""The settings of a model that its state dict lacks, such as which of its layers are frozen.

A loop that unfreezes a layer in epoch 3 does not do so again when it resumes in epoch 5. Only what
has changed during the run is saved, so a setting that the user edits between two runs stays edited.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

# The names that torch's layers use. Another may make sense only with one that is not saved.
_OF_MODULES = ("training", "track_running_stats", "momentum", "p")
_MISSING = object()


class ModuleFlags:
    """Make it as the training starts."""

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._modules = modules
        self._at_start = {key: getattr(owner, flag) for key, owner, flag in self._places()}

    def state_dict(self) -> dict[str, Any]:
        now = ((key, getattr(owner, flag)) for key, owner, flag in self._places())
        return {key: value for key, value in now if value != self._at_start.get(key, _MISSING)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A flag that ``state`` lacks goes back to what it was at the start."""
        wanted = {**self._at_start, **state}
        places = [
            (owner, flag, wanted[key]) for key, owner, flag in self._places() if key in wanted
        ]
        for owner, flag, value in places:  # Parents come before their children.
            if flag == "training" and owner.training != value:
                owner.train(value)  # The user's own, or a scripted one, does more than set flags.
        for owner, flag, value in places:
            if getattr(owner, flag) != value:
                setattr(owner, flag, value)

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        for root, model in self._modules.items():
            for name, weights in model.named_parameters(prefix=root):
                yield f"{name}.requires_grad", weights, "requires_grad"
            for name, module in model.named_modules(prefix=root):
                for flag in _OF_MODULES:
                    if flag == "training" or isinstance(
                        vars(module).get(flag, _MISSING), Real | None
                    ):
                        yield f"{name}.{flag}", module, flag
