"""``checkpoint="trainable"``: a model's state without the parameters that never change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# In a state dict's `_metadata`: a few values of each parameter that was left out. They show whether
# the model that it is loaded into has the same frozen weights.
_FROZEN = "yard:frozen"
_SAMPLED = 8


class TrainableOnly:
    """A parameter that needs a gradient at any time, or changes without one, is saved after all."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self._frozen = self._frozen_now()

    def state_dict(self) -> dict[str, Any]:
        now = self._frozen_now()
        self._frozen = {name: was for name, was in self._frozen.items() if now.get(name) == was}
        state = self.model.state_dict()
        left_out = {name: self._frozen[name][0] for name in self._frozen if name in state}
        for name in left_out:
            del state[name]
        vars(state).setdefault("_metadata", {})[_FROZEN] = left_out
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_without_frozen(self.model, state, frozen_of(state), tolerance=0.0)
        self._frozen = {name: was for name, was in self._frozen.items() if name not in state}

    def note_frozen(self) -> None:
        """Those that are still left out count as unchanged until now."""
        self._frozen = {
            name: now for name, now in self._frozen_now().items() if name in self._frozen
        }

    def _frozen_now(self) -> dict[str, tuple[list[float], int]]:
        """The sample shows a change through ``.data``, which makes no new version."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        return {n: (sample(p), p._version) for n, p in parameters if not p.requires_grad}  # noqa: SLF001


def frozen_of(state: Mapping[str, Any]) -> dict[str, list[float]]:
    return dict(getattr(state, "_metadata", {}).get(_FROZEN, {}))


def load_without_frozen(
    model: torch.nn.Module,
    state: Mapping[str, Any],
    frozen: Mapping[str, list[float]],
    *,
    tolerance: float,
) -> None:
    """Like a strict load, except that the model must have the ``frozen`` weights already."""
    own = model.state_dict()
    if lacking := [name for name in own if name not in state and name not in frozen]:
        raise ValueError(f"The saved weights lack {_some(lacking)}. Build the model as it was.")
    if extra := [name for name in [*state, *frozen] if name not in own]:
        raise ValueError(f"The model has no {_some(extra)}. Build the model as it was.")
    for name, saved in frozen.items():
        if _is_replaced(name, state):
            continue
        found = sample(own[name])
        was_cast = _has_16_bits(found) != _has_16_bits(saved) or own[name].element_size() < 4
        allowed = was_cast * tolerance * max(map(abs, saved), default=0.0)
        if len(found) != len(saved) or any(
            abs(a - b) > allowed for a, b in zip(found, saved, strict=True)
        ):
            raise ValueError(
                f"The frozen parameter {name!r} differs from the one in training. Only trainable "
                "parameters were saved, so load the same pretrained weights first."
            )
    model.load_state_dict(state, strict=False)


def _is_replaced(name: str, state: Mapping[str, Any]) -> bool:
    """PEFT trains a copy of a new head, and keeps the random original without using it."""
    owner, found, _ = name.partition("original_module.")
    return bool(found) and any(key.startswith(f"{owner}modules_to_save.") for key in state)


def sample(tensor: torch.Tensor) -> list[float]:
    values = tensor.detach().reshape(-1)
    # Steps of the golden ratio spread over the rows and the columns, whatever the shape.
    places = [int(len(values) * (0.6180339887 * i % 1)) for i in range(min(_SAMPLED, len(values)))]
    return values[places].float().tolist()


def _has_16_bits(values: list[float]) -> bool:
    import torch

    exact = torch.tensor(values)
    return values in (exact.half().tolist(), exact.bfloat16().tolist())


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" * (len(names) > 3))
