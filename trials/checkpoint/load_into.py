"""Choosing the saved state that earned the value, and loading it through any wrappers."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from .trainable import frozen_of, load_without_frozen, sample

if TYPE_CHECKING:
    import torch

# What torch.compile, and DataParallel or DistributedDataParallel, call the module inside them.
_COMPILED, _PARALLEL = "_orig_mod", "module"
_CAST_TOLERANCE = 0.01  # The model may have been cast to 16 bits since.
VALIDATED = "yard:validated"
"""In the ``_metadata`` of the state dict whose model gave the reported value."""


class Validations:
    """Notes which of the saved models gave the reported value, as far as ``evaluate`` knows."""

    def __init__(self, models: Mapping[str, torch.nn.Module]) -> None:
        self._models = models
        self._results: dict[float, tuple[str, list[float]]] = {}
        self._reported: tuple[str, list[float]] | None = None

    @contextmanager
    def noting(self, model: torch.nn.Module | None, results: Mapping[str, float]) -> Iterator[None]:
        """Around an evaluation that fills ``results``. Without ``model``, it sees which runs."""
        given = set(map(id, model.parameters())) if model is not None else set()
        layers = {name: _first_layer(each) for name, each in self._models.items()}
        ran: set[str] = set()
        with ExitStack() as hooks:
            for name, layer in layers.items():
                if layer is not None and id(next(layer.parameters())) in given:
                    ran.add(name)
                elif layer is not None and model is None:
                    hook = layer.register_forward_pre_hook(lambda *_, name=name: ran.add(name))
                    hooks.enter_context(hook)
            yield
        if len(ran) == 1:
            name = ran.pop()
            self._results |= dict.fromkeys(results.values(), (name, self._sample(name)))

    def report(self, value: float) -> None:
        self._reported, self._results = self._results.get(value), {}

    def mark(self, states: Mapping[str, Any]) -> None:
        """Unless its weights have changed since, as when an average was swapped in to validate."""
        name, then = self._reported or ("", None)
        if then and then == self._sample(name) and isinstance(states[name], OrderedDict):
            vars(states[name]).setdefault("_metadata", {})[VALIDATED] = {}

    def _sample(self, name: str) -> list[float]:
        *_, last = self._models[name].parameters()
        return sample(last)


def _first_layer(model: torch.nn.Module) -> torch.nn.Module | None:
    return next((m for m in model.modules() if list(m.parameters(recurse=False))), None)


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
