"""The best weights: which of them are saved, which were validated, and loading them."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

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

    if not any(isinstance(each, Mapping) for each in weights.values()):
        weights = {"model": weights}  # A program has saved a bare state dict.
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


# ``checkpoint="trainable"``: a model's state without the parameters that never change.

# In a state dict's `_metadata`: a few values of each parameter that was left out. They show whether
# the model that it is loaded into has the same frozen weights.
_FROZEN = "yard:frozen"
_SAMPLED = 8


class TrainableOnly:
    """A parameter that needs a gradient at any time, or changes without one, is saved after all."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self._frozen = self._frozen_now()

    def state_dict(self) -> dict[str, Any]:
        now = self._frozen_now()
        self._frozen = {name: was for name, was in self._frozen.items() if now.get(name) == was}
        state = self.model.state_dict()
        left_out = {name: self._frozen[name][0] for name in self._frozen if name in state}
        for name in left_out:
            del state[name]
        vars(state).setdefault("_metadata", {})[_FROZEN] = left_out
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_without_frozen(self.model, state, frozen_of(state), tolerance=0.0)
        self._frozen = {name: was for name, was in self._frozen.items() if name not in state}

    def note_frozen(self) -> None:
        """Those that are still left out count as unchanged until now."""
        self._frozen = {
            name: now for name, now in self._frozen_now().items() if name in self._frozen
        }

    def _frozen_now(self) -> dict[str, tuple[list[float], int]]:
        """The sample shows a change through ``.data``, which makes no new version."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        return {n: (sample(p), p._version) for n, p in parameters if not p.requires_grad}  # noqa: SLF001


def frozen_of(state: Mapping[str, Any]) -> dict[str, list[float]]:
    return dict(getattr(state, "_metadata", {}).get(_FROZEN, {}))


def load_without_frozen(
    model: torch.nn.Module,
    state: Mapping[str, Any],
    frozen: Mapping[str, list[float]],
    *,
    tolerance: float,
) -> None:
    """Like a strict load, except that the model must have the ``frozen`` weights already."""
    own = model.state_dict()
    if lacking := [name for name in own if name not in state and name not in frozen]:
        raise ValueError(f"The saved weights lack {_some(lacking)}. Build the model as it was.")
    if extra := [name for name in [*state, *frozen] if name not in own]:
        raise ValueError(f"The model has no {_some(extra)}. Build the model as it was.")
    for name, saved in frozen.items():
        if _is_replaced(name, state):
            continue
        found = sample(own[name])
        was_cast = _has_16_bits(found) != _has_16_bits(saved) or own[name].element_size() < 4
        allowed = was_cast * tolerance * max(map(abs, saved), default=0.0)
        if len(found) != len(saved) or any(
            abs(a - b) > allowed for a, b in zip(found, saved, strict=True)
        ):
            raise ValueError(
                f"The frozen parameter {name!r} differs from the one in training. Only trainable "
                "parameters were saved, so load the same pretrained weights first."
            )
    model.load_state_dict(state, strict=False)


def _is_replaced(name: str, state: Mapping[str, Any]) -> bool:
    """PEFT trains a copy of a new head, and keeps the random original without using it."""
    owner, found, _ = name.partition("original_module.")
    return bool(found) and any(key.startswith(f"{owner}modules_to_save.") for key in state)


def sample(tensor: torch.Tensor) -> list[float]:
    values = tensor.detach().reshape(-1)
    # Steps of the golden ratio spread over the rows and the columns, whatever the shape.
    places = [int(len(values) * (0.6180339887 * i % 1)) for i in range(min(_SAMPLED, len(values)))]
    return values[places].float().tolist()


def _has_16_bits(values: list[float]) -> bool:
    import torch

    exact = torch.tensor(values)
    return values in (exact.half().tolist(), exact.bfloat16().tolist())


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" * (len(names) > 3))
