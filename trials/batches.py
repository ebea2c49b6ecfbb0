"""Getting batches, models and saved states to their device, and counting batches."""

from __future__ import annotations

import copy
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from .context import current_ranks
from .introspection import is_tensor

if TYPE_CHECKING:
    import torch

    Placement = torch.device | str | Callable[[Any], Any]


def default_device() -> torch.device:
    import torch

    if not torch.cuda.is_available():
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # As by --gpus none.
        has_apples = torch.backends.mps.is_available() and not is_hidden
        return torch.device("mps" if has_apples and current_ranks().size == 1 else "cpu")
    # The runner shows each worker only its own GPUs, which CUDA then numbers from 0.
    return torch.device("cuda", current_ranks().rank % torch.cuda.device_count())


def device_of(model: torch.nn.Module) -> torch.device:
    import torch

    tensor = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


def place_model(model: torch.nn.Module, device: Placement | None, companions: list[Any]) -> None:
    """The modules and optimizers among the companions move only if the model does.

    So somebody who has placed the model, and keeps an averaged copy on the CPU, is left alone.
    """
    import torch

    target = here = device_of(model)
    if not (device is None or callable(device)):
        target = torch.device(device)
    elif here.type == "cpu":
        has_doubles = any(weights.dtype == torch.float64 for weights in model.parameters())
        if not (default_device().type == "mps" and has_doubles):  # Apple's GPUs have no float64.
            target = default_device()
    if target == here:
        return
    model.to(target)
    if device_of(model) != here:  # "cuda" may have meant the very GPU that it was on.
        place_beside(model, companions)
    for optimizer in (each for each in companions if hasattr(each, "param_groups")):
        if getattr(optimizer, "state", None):
            optimizer.load_state_dict(optimizer.state_dict())  # Its state follows the weights.


def place_beside(model: torch.nn.Module, things: Iterable[Any]) -> None:
    """Those that are modules, such as a loss with class weights or a metric of torchmetrics."""
    import torch

    for thing in things:
        if isinstance(thing, torch.nn.Module):
            thing.to(device_of(model))


def has_gpu() -> bool:
    """Without importing torch, which a loop may not need."""
    return bool((torch := sys.modules.get("torch")) and torch.accelerator.is_available())


def devices_in(state: Any) -> Any:
    """For ``on_devices``: the state's layout, with the name of each tensor's device.

    It is ``None`` in a process without a GPU. That process's own GPU has an empty name, since
    another rank or host may number it otherwise.
    """
    if not has_gpu():
        return None
    own = default_device()

    def visit(part: Any) -> Any:
        if is_tensor(part):
            is_own = part.device.type == own.type and own.index in (None, part.device.index)
            return "" if is_own and not part.is_cpu else str(part.device)
        items: Any = enumerate(part) if type(part) in (list, tuple) else ()
        items = part.items() if isinstance(part, dict) else items
        return {key: name for key, item in items if (name := visit(item)) is not None} or None

    return visit(state)


def on_devices(state: Any, devices: Any) -> Any:
    """A state that was read from a file, with its tensors where they were when it was saved."""
    if is_tensor(state) and isinstance(devices, str):
        try:
            return state.to(devices or default_device())
        except (AssertionError, RuntimeError):  # This host does not have that device.
            return state.to(default_device())
    if not isinstance(devices, dict):
        return state
    if type(state) in (list, tuple):
        return type(state)(on_devices(item, devices.get(at)) for at, item in enumerate(state))
    if isinstance(state, dict):
        state = copy.copy(state)
        for key in state.keys() & devices.keys():
            state[key] = on_devices(state[key], devices[key])
    return state


def length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, RuntimeError):  # A loader may know it only once it has started, or never.
        return None


def mover(placement: Placement) -> Callable[[Any], Any] | None:
    """``None`` for the CPU, where batches are already."""
    import torch

    if callable(placement):
        return placement
    device = torch.device(placement)
    return None if device.type == "cpu" else partial(to_device, device=device)


def to_device(batch: Any, device: torch.device) -> Any:
    """A copy of the batch, of the same types, with every tensor in it on the device."""
    return map_tensors(
        batch,
        lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"),
        lambda thing: thing.to(device),
    )


def map_tensors(
    batch: Any, change: Callable[[Any], Any], change_whole: Callable[[Any], Any] | None = None
) -> Any:
    """A copy of the batch, of the same types, with every tensor in it changed.

    A PackedSequence or a graph knows which of its parts must stay as they are. Such a thing, which
    has a ``to``, is given to ``change_whole``, or else left alone.
    """
    import torch

    if isinstance(batch, torch.Tensor):
        return change(batch)
    each = partial(map_tensors, change=change, change_whole=change_whole)
    if isinstance(batch, Mapping):
        changed = {key: each(item) for key, item in batch.items()}
        if not isinstance(batch, MutableMapping):
            return changed
        twin = copy.copy(batch)
        for key, item in changed.items():  # Hugging Face's outputs refuse `update`.
            twin[key] = item
        return twin
    if hasattr(batch, "to"):
        return change_whole(batch) if change_whole else batch
    if isinstance(batch, list | tuple):
        items = [each(item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: each(getattr(batch, name)) for name in names})
    return batch
