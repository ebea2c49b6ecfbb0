"""Moving a model to its device, together with the objects that work with it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..batches import default_device, device_of

if TYPE_CHECKING:
    import torch

    from ..batches import Placement


def place_model(
    model: torch.nn.Module, device: Placement | None, companions: Sequence[Any]
) -> None:
    """The modules and optimizers among the companions move only if the model does.

    So somebody who has placed the model, and keeps an averaged copy on the CPU, is left alone.
    """
    import torch

    here = device_of(model)
    if device is None or callable(device):
        target = default_device() if here.type == "cpu" else here
        if target.type == "mps" and any(p.dtype == torch.float64 for p in model.parameters()):
            target = here  # Apple's GPUs have no float64.
    else:
        target = torch.device(device)
    if target == here:
        return
    model.to(target)
    if device_of(model) != here:  # "cuda" may have meant the very GPU that it was on.
        place_beside(model, companions)
    for optimizer in (each for each in companions if hasattr(each, "param_groups")):
        optimizer.load_state_dict(optimizer.state_dict())  # Its state follows the weights.


def place_beside(model: torch.nn.Module, things: Iterable[Any]) -> None:
    """Those that are modules, such as a loss with class weights or a metric of torchmetrics."""
    import torch

    for thing in things:
        if isinstance(thing, torch.nn.Module):
            thing.to(device_of(model))
