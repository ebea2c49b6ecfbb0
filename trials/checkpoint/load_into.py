"""Loading saved weights into a model, whichever of the two was compiled or wrapped."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .trainable import frozen_of, load_without_frozen

if TYPE_CHECKING:
    import torch

# What torch.compile, and DataParallel or DistributedDataParallel, call the module inside them.
_COMPILED, _PARALLEL = "_orig_mod", "module"
_CAST_TOLERANCE = 0.01  # The model may have been cast to 16 bits since.


def load_into(model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """``weights`` has state dicts by their ``checkpoint=`` names."""
    names = list(model.state_dict())
    # A model may itself have a part called `module`, which then tells two names apart.
    wrappers = {_COMPILED, _PARALLEL}
    if len(_bare(names, wrappers)) < len(names):
        wrappers.remove(_PARALLEL)
    own = _bare(names, wrappers)

    def renamed(saved: Mapping[str, Any]) -> OrderedDict[str, Any]:
        bare = _bare(saved, wrappers)
        if len(bare) < len(saved):
            return OrderedDict(saved)
        return OrderedDict((own.get(short, name), saved[name]) for short, name in bare.items())

    states = {key: state for key, state in weights.items() if isinstance(state, Mapping)}
    fitting = [
        key for key in states if {*renamed({**states[key], **frozen_of(states[key])})} == {*names}
    ]
    if "model" in fitting or ("model" in states and not fitting):
        state = states["model"]
    elif len(fitting) == 1:
        state = states[fitting[0]]
    else:
        raise ValueError(
            f"The checkpoint holds {list(weights)}, and {'several' if fitting else 'none'} of them "
            "fit this model. Choose one: model.load_state_dict(best.weights[NAME])."
        )
    loaded = renamed(state)
    # It holds each module's version, which some need in order to read their state.
    versions = _bare((f"{name}." for name in getattr(state, "_metadata", {})), wrappers)
    vars(loaded)["_metadata"] = {
        name: vars(state)["_metadata"][versions[short][:-1]]
        for name, _ in model.named_modules()
        if (short := next(iter(_bare([f"{name}."], wrappers)))) in versions
    }
    load_without_frozen(model, loaded, renamed(frozen_of(state)), tolerance=_CAST_TOLERANCE)


def _bare(names: Iterable[Any], wrappers: set[str]) -> dict[str, Any]:
    """Each name, by its form without the wrappers."""
    bare = {}
    for name in names:
        *modules, last = str(name).split(".")
        bare[".".join([*(part for part in modules if part and part not in wrappers), last])] = name
    return bare
