"""Switching a model between training and eval mode, without thawing the parts that are frozen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.nn import Module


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

    ``from_pretrained`` gives a model in eval mode, which would then train without its dropout.
    """
    for part in module.children() if module.training else ():
        learns = not trained.isdisjoint(map(id, part.parameters()))
        if part.training:
            yield from frozen_parts(part, trained)
        elif not (learns and _is_pretrained(part)):
            yield part


def _is_pretrained(part: Module) -> bool:
    return hasattr(part, "from_pretrained") or type(part).__module__.startswith("transformers.")
