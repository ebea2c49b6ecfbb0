"""The device and the precision in which a model trains."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..batches import default_device, device_of
from ..result import Refusal

if TYPE_CHECKING:
    import torch

    from ..batches import Placement

_CONVERT = (
    "Convert the model with model.float() or model.bfloat16(); Transformers loads it so with "
    "from_pretrained(..., dtype=torch.float32). Frozen weights may stay in float16."
)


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


def autocast_type(model: torch.nn.Module) -> torch.dtype:
    """Without ``amp_dtype``: bfloat16 for a model that has such weights, else the device's own."""
    import torch

    if any(weights.dtype == torch.bfloat16 for weights in model.parameters()):
        return torch.bfloat16
    return torch.get_autocast_dtype(device_of(model).type)


def gradient_scaler(
    optimizer: torch.optim.Optimizer, dtype: torch.dtype | None, device_type: str
) -> torch.amp.GradScaler | None:
    """Only float16 needs one, and it can unscale only float32 gradients."""
    import torch

    groups = optimizer.param_groups if dtype else []
    trained = {p.dtype for group in groups for p in group["params"] if p.requires_grad}
    if torch.float16 in trained:
        raise Refusal(f"amp=True can't train weights that are float16 themselves. {_CONVERT}")
    if dtype != torch.float16:
        return None
    if torch.bfloat16 in trained:
        raise Refusal(
            "amp_dtype=torch.float16 can't train bfloat16 weights. Drop amp_dtype, or convert the "
            "model with model.float()."
        )
    return torch.amp.GradScaler(device_type)
