"""Switching a model between training and eval mode, without thawing the parts that are frozen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm


@contextmanager
def keeping_modes(parts: Iterable[Module]) -> Iterator[None]:
    """Afterwards, each module in these parts has the mode that it had before."""
    modes = [(module, module.training) for part in parts for module in part.modules()]
    try:
        yield
    finally:
        # Through train(), which some modules override; parents come before their children.
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)


def frozen_parts(module: Module, trained: set[int]) -> Iterator[Module]:
    """Those that are in eval mode on purpose. ``trained`` has the ids of the parameters that learn.

    A block that learns is put in eval mode only to freeze its batch norms. Otherwise it was loaded
    that way, as by ``from_pretrained``, and would train without its dropout.
    """
    for part in module.children() if module.training else ():
        inner = list(part.modules())[1:]
        learns = bool(inner) and not trained.isdisjoint(map(id, part.parameters()))
        has_norms = any(isinstance(each, _BatchNorm) for each in inner)
        if part.training:
            yield from frozen_parts(part, trained)
        elif not learns or (has_norms and not hasattr(part, "from_pretrained")):
            yield part
