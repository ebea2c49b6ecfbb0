"""Choosing the saved state that earned the value, and loading it through any wrappers."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from .trainable import frozen_of, load_without_frozen, sample

if TYPE_CHECKING:
    import torch

Rename = Callable[[Mapping[str, Any]], Mapping[str, Any]]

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
                # By the last parameter, since a moving average may hold the model before its copy.
                if layer is not None and id([*self._models[name].parameters()][-1]) in given:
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

    def fits(state: Mapping[str, Any]) -> bool:
        return {*renamed({**state, **frozen_of(state)})} == {*names}

    whole: Any = next((renamed(state) for state in states.values() if fits(state)), {})
    for key, each in states.items():
        if not fits(each) and (average := _average_in(each, whole, model, renamed)):
            states[key] = average
    fitting = [key for key in states if fits(states[key])]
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


def _average_in(
    state: Mapping[str, Any], whole: Mapping[str, Any], model: torch.nn.Module, renamed: Rename
) -> Mapping[str, Any] | None:
    """The copy of the model that a moving average holds. ``whole`` is the model's own state."""
    if "n_averaged" in state:  # torch's AveragedModel.
        inner = copy.copy(state)
        del inner["n_averaged"]  # type: ignore[attr-defined]
        return inner
    parameters = dict(model.named_parameters())
    if len(shadows := state.get("shadow_params", ())) == len(parameters):
        # Diffusers' EMAModel, and torch_ema, hold no names.
        copies: list[Mapping[str, Any]] = [dict(zip(parameters, shadows, strict=True))]
    else:
        found = (each for each in map(renamed, _parts(state)) if each.keys() >= parameters.keys())
        copies = [each for each in found if not all(_is_same(each, whole, n) for n in parameters)]
    if not whole or len(copies) != 1:
        return None
    by_id = {id(parameter): copies[0][name] for name, parameter in parameters.items()}
    tied = {n: by_id[id(p)] for n, p in model.named_parameters(remove_duplicate=False)}
    return {**whole, **copies[0], **tied}  # It may hold no buffers.


def _parts(state: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The state itself, the dicts in it, and the states of its submodules."""
    yield state
    yield from (each for each in state.values() if isinstance(each, Mapping))
    modules = defaultdict[str, dict[str, Any]](dict)
    for key, value in state.items():
        module, _, name = str(key).partition(".")
        modules[module][name] = value
    yield from modules.values()


def _is_same(first: Mapping[str, Any], second: Mapping[str, Any], name: str) -> bool:
    return name in second and bool(first[name].equal(second[name]))


def _bare(names: Iterable[Any], wrappers: set[str]) -> dict[str, Any]:
    """Each name, by its form without the wrappers."""
    bare = {}
    for name in names:
        *modules, last = str(name).split(".")
        bare[".".join([*(part for part in modules if part and part not in wrappers), last])] = name
    return bare
