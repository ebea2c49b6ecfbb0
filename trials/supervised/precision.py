"""Mixed precision: the type that ``amp=True`` computes in, and whether its loss is scaled."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from ..batches import device_of

if TYPE_CHECKING:
    import torch

_logger = logging.getLogger("trialyard")

_CONVERT = (
    "Convert the model with model.float() or model.bfloat16(); Transformers loads it so with "
    "from_pretrained(..., dtype=torch.float32). Frozen weights may stay in float16."
)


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
    if dtype != torch.float16:
        if torch.float16 in trained:
            _logger.warning("Warning: float16 weights lose small updates. %s", _CONVERT)
        return None
    if torch.float16 in trained:
        raise ValueError(f"amp=True can't train weights that are float16 themselves. {_CONVERT}")
    if torch.bfloat16 in trained:
        raise ValueError(
            "amp_dtype=torch.float16 can't train bfloat16 weights. Drop amp_dtype, or convert the "
            "model with model.float()."
        )
    return torch.amp.GradScaler(device_type)
