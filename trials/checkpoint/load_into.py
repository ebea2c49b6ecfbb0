"""Choosing the saved state that earned the value, and loading it through any wrappers."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .trainable import frozen_of, load_without_frozen

if TYPE_CHECKING:
    import torch

# What torch.compile, and DataParallel or DistributedDataParallel, call the module inside them.
_COMPILED, _PARALLEL = "_orig_mod", "module"
_CAST_TOLERANCE = 0.01  # The model may have been cast to 16 bits since.
VALIDATED = "yard:validated"
"""In the ``_metadata`` of the state dict whose model gave the reported value."""


def load_into(model: torch.nn.Module, weights: Mapping[str, Any], name: str | None = None) -> None:
    """``weights`` has state dicts by their ``checkpoint=`` names, and ``name`` is one of those."""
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
    if "n_averaged" not in own:
        states = {key: _averaged_model(state, states, model) for key, state in states.items()}
    fitting = [
        key for key in states if {*renamed({**states[key], **frozen_of(states[key])})} == {*names}
    ]
    validated = [key for key in fitting if VALIDATED in getattr(weights[key], "_metadata", {})]
    # Where none fits, loading the likely one says what is amiss.
    choices = [name] if name else validated or fitting or ["model"]
    if len(choices) > 1:
        raise ValueError(
            f"The saved states {choices} all fit this model, and it is not known which was "
            f"validated. Choose one, as in load_into(model, name={choices[-1]!r})."
        )
    if (state := states.get(choices[0])) is None:
        fault = f"none is called {name!r}" if name else "none of them fits this model"
        raise ValueError(f"The checkpoint holds {list(weights)}, and {fault}.")
    loaded = renamed(state)
    # It holds each module's version, which some need in order to read their state.
    versions = _bare((f"{name}." for name in getattr(state, "_metadata", {})), wrappers)
    vars(loaded)["_metadata"] = {
        name: vars(state)["_metadata"][versions[short][:-1]]
        for name, _ in model.named_modules()
        if (short := next(iter(_bare([f"{name}."], wrappers)))) in versions
    }
    load_without_frozen(model, loaded, renamed(frozen_of(state)), tolerance=_CAST_TOLERANCE)


def _averaged_model(
    state: Mapping[str, Any], states: Mapping[str, Any], model: torch.nn.Module
) -> Mapping[str, Any]:
    """The model's state within that of a moving average. Any other state stays as it is."""
    if "n_averaged" in state:  # torch's AveragedModel.
        inner = copy.copy(state)
        del inner["n_averaged"]  # type: ignore[attr-defined]
        return inner
    if "shadow_params" in state:  # Diffusers' EMAModel, and torch_ema, hold no names or buffers.
        names = [name for name, _ in model.named_parameters()]
        whole = next((s for s in states.values() if set(names) <= set(s)), None)
        if whole and len(names) == len(state["shadow_params"]):
            shadows = zip(model.parameters(), state["shadow_params"], strict=True)
            by_id = {id(parameter): shadow for parameter, shadow in shadows}
            tied = model.named_parameters(remove_duplicate=False)
            return {**whole, **{name: by_id[id(parameter)] for name, parameter in tied}}
    return state


def _bare(names: Iterable[Any], wrappers: set[str]) -> dict[str, Any]:
    """Each name, by its form without the wrappers."""
    bare = {}
    for name in names:
        *modules, last = str(name).split(".")
        bare[".".join([*(part for part in modules if part and part not in wrappers), last])] = name
    return bare
