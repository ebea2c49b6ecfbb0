"""A warning for a resumed loop whose optimizer or scheduler was left out of ``checkpoint=``."""

from __future__ import annotations

import logging
from collections.abc import Collection
from types import FrameType
from typing import Any

from .loop_variables import reaches, variables_of

_logger = logging.getLogger("trialyard")


def warn_if_unsaved(frame: FrameType, saved: Collection[Any]) -> None:
    import torch
    from torch.optim import SGD, Optimizer
    from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

    found = [each for each in variables_of(frame) if isinstance(each, Optimizer | LRScheduler)]
    parts = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
    weights = {
        id(p) for each in saved if isinstance(each, torch.nn.Module) for p in each.parameters()
    }
    # An object of the user's own may save what it holds. A scheduler does not save its optimizer.
    holders = [each for each in saved if not isinstance(each, LRScheduler)]
    has_optimizer = any(isinstance(each, Optimizer) for each in saved)

    def has_started_again(thing: Any) -> bool:
        if id(thing) in {*parts, *map(id, saved)} or any(
            reaches(h, {id(thing)}, 3) for h in holders
        ):
            return False
        # These multiply the optimizer's rate by the same factor each time, so they need no count.
        if type(thing) is ExponentialLR or getattr(thing, "step_size", None) == 1:
            return False
        optimizer = getattr(thing, "optimizer", thing)
        is_other = has_optimizer and id(optimizer) not in map(id, saved)
        if is_other and getattr(optimizer, "state", None):  # It has run before the loop.
            return False
        groups = getattr(optimizer, "param_groups", ())
        # Plain SGD has no state, unless a scheduler has changed its rate.
        if type(thing) is SGD and not any(g["momentum"] or "initial_lr" in g for g in groups):
            return False
        return any(id(each) in weights for group in groups for each in group["params"])

    if names := sorted({type(each).__name__ for each in found if has_started_again(each)}):
        _logger.warning(
            "Warning: this run was resumed, but checkpoint= lacks its %s, which has therefore "
            "started again. Name every optimizer and scheduler in checkpoint=.",
            " and its ".join(names),
        )
