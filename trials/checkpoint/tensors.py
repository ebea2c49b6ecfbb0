"""What tensors and arrays have beside their values: shared memory, devices, hooks and gradients."""

# torch shows a tensor's version and hooks only in private attributes.
# ruff: noqa: SLF001

from __future__ import annotations

import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any
from weakref import ref

import numpy as np

from ..batches import devices_in, on_devices
from ..introspection import is_tensor
from .store import NotTheSameTrial


def attached_to(tensor: Any) -> dict[str, Any]:
    """Its hooks, and the attributes that were set on it."""
    if sys.modules["torch"].nn.parameter.is_lazy(tensor):
        return {}
    found = dict(vars(tensor))
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if tensor.is_leaf and (hooks := getattr(tensor, name)) is not None:
            found[name] = hooks
    return found


def attach(tensor: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if getattr(tensor, name, attach) is not value:
            setattr(tensor, name, value)


class Gradients:
    """Follows the optimizers' steps, to know which gradients a later step could still use."""

    def __init__(self, optimizers: Iterable[Any], tensors: Iterable[Any]) -> None:
        # A wrapper, such as Accelerate's, has no hooks. The optimizer inside it has.
        self._optimizers = [o for o in optimizers if "_optimizer_step_post_hooks" in vars(o)]
        # One for all optimizers, since the hooks on each are the user's, and are saved.
        module: Any = sys.modules.get("torch.optim.optimizer")
        self._hook = self._optimizers and module.register_optimizer_step_post_hook(self._note)
        self._at_start = [(tensor, _stamp(_gradient(tensor))) for tensor in tensors]
        self._used: dict[int, Any] = {}  # By optimizer, the stamp of a gradient at its last step.
        self._clears: dict[int, bool] = {}  # Whether each of its steps has had new gradients.
        self._stepped: set[int] = set()

    def has_updated(self) -> bool:
        """Whether every optimizer that is in use has stepped since this last said yes."""
        if self._optimizers and not (self._stepped and self._stepped == self._used.keys()):
            return False
        self._stepped = set()
        return True

    def carried(self) -> list[tuple[Any, Any]]:
        """All that have changed, except those that were used by a loop that always drops them."""
        spent = {
            id(parameter)
            for each in self._optimizers
            if self._clears.get(id(each)) and _is_stamp_of(self._used[id(each)], _last(each))
            for group in each.param_groups
            for parameter in group["params"]
        }
        return [
            (tensor, gradient)
            for tensor, stamp in self._at_start
            if id(tensor) not in spent and not _is_stamp_of(stamp, gradient := _gradient(tensor))
        ]

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def _note(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer not in self._optimizers:
            return
        key, gradient = id(optimizer), _last(optimizer)
        if before := self._used.get(key):
            self._clears[key] = self._clears.get(key, True) and before[0]() is not gradient
        self._used[key] = _stamp(gradient)
        self._stepped.add(key)


def _gradient(tensor: Any) -> Any:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy(tensor)
    return tensor.grad if not is_lazy and tensor.is_leaf else None


def _last(optimizer: Any) -> Any:
    """One of its gradients, which stands for all."""
    parameters = (p for group in optimizer.param_groups for p in reversed(group["params"]))
    return next((p.grad for p in parameters if p.grad is not None), None)


def _stamp(gradient: Any) -> Any:
    """Which tensor it is, without keeping it alive, and how often it has changed."""
    from torch.utils.weak import TensorWeakRef

    return None if gradient is None else (TensorWeakRef(gradient), gradient._version)


def _is_stamp_of(stamp: Any, gradient: Any) -> bool:
    if stamp is None or gradient is None:
        return stamp is gradient
    return stamp[0]() is gradient and stamp[1] == gradient._version


class Memories:
    """Which tensors the loop has given other memory, as by ``p.data = vector[:9]``."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._at_start = {id(t): (t, ref(_memory_of(t)), _form(t)) for t in tensors if _is_dense(t)}
        self._devices = {key: tensor.device for key, (tensor, _, _) in self._at_start.items()}

    def moved(self) -> list[Any]:
        return [t for t, memory, _ in self._at_start.values() if _memory_of(t) is not memory()]

    def devices(self, moved: list[Any]) -> list[tuple[Any, str]]:
        """Of those that have gone to another, as by ``model.to(device)`` within the loop."""
        return [
            (each, devices_in(each)) for each in moved if each.device != self._devices[id(each)]
        ]

    def views(self, moved: list[Any], is_shared: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
        """For ``move``: those for which it is not enough to copy values into the old memory.

        Another tensor uses their old memory or their new, or they have another dtype or layout.
        """
        starts = Counter(each.data_ptr() for each in moved)

        def needs_view(tensor: Any) -> bool:
            _, old_memory, form = self._at_start[id(tensor)]
            shares_new = starts[tensor.data_ptr()] > 1 or is_shared(tensor)
            return shares_new or old_memory() is not None or _form(tensor) != form

        return [(each, each.detach()) for each in filter(needs_view, moved)]


def _form(tensor: Any) -> Any:
    return tensor.dtype, tensor.shape, tensor.stride()


def move(views: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Give each tensor the memory of its view. Returns the views that undo this."""
    before = []
    for tensor, view in views:
        before.append((tensor, tensor.detach()))
        tensor.data = view
    return before


def put_states(entries: Iterable[tuple[Any, Any, Any]]) -> list[tuple[Any, Any, Any]]:
    """Into their optimizers, whose loading then fills them in place. Returns what undoes this."""
    before = []
    for states, weights, own in entries:
        before.append((states, weights, states.get(weights, {})))
        states[weights] = own
    return before


class ArrayReducer:
    """Pickles new tensors and arrays so that views stay views, and a slice takes only its own part.

    One lasts for one checkpoint. A slice may come before the array that it is a view of: then
    ``has_split_a_view`` is set, and pickling the same objects once more gets it right.
    """

    def __init__(self, named: Iterable[Any], moved: Sequence[Any] = ()) -> None:
        """A pickle can refer to the ``named`` objects, but not to the memory of the ``moved``."""
        self._named, self._moved = named, moved
        self.has_split_a_view = self._has_met_tensor = False
        self._sliced: dict[int, Any] = {}

    def reduce(self, thing: Any) -> Any:
        if type(thing) is np.ndarray and not thing.dtype.hasobject:
            return self._reduce_array(thing)
        return self._reduce_tensor(thing) if _is_dense(thing) else NotImplemented

    def is_shared(self, moved: Any) -> bool:
        """Whether a named or a pickled tensor has the same memory."""
        return id(memory := _memory_of(moved)) in self._holders or id(memory) in self._sliced

    def states_pointed_into(self, optimizers: Iterable[Any]) -> list[tuple[Any, Any, Any]]:
        """For ``put_states``: each parameter's state that shares memory with a pickled tensor."""
        return [
            (optimizer.state, weights, own)
            for optimizer in (optimizers if self._has_met_tensor else ())
            for weights, own in optimizer.state.items()
            if type(own) is dict and any(map(self.is_shared, filter(_is_dense, own.values())))
        ]

    @cached_property
    def _holders(self) -> dict[int, tuple[Any, Any]]:
        """By id, each block of memory that is named or saved whole, with an object that has it."""
        moved = set(map(id, self._moved))
        arrays = (t for t in self._named if issubclass(type(t), np.ndarray) or _is_dense(t))
        return {id(memory := _memory_of(t)): (memory, t) for t in arrays if id(t) not in moved}

    def _holder_of(self, memory: Any, whole: Any = None) -> Any:
        """Without one, ``whole`` becomes that, if it is given."""
        if id(memory) not in self._holders:
            if whole is None:
                self._sliced[id(memory)] = memory
                return None
            self._holders[id(memory)] = memory, whole
            self.has_split_a_view |= id(memory) in self._sliced
        return self._holders[id(memory)][1]

    def _reduce_array(self, array: Any) -> Any:
        root = _memory_of(array)
        if _is_dense(array.base) and self._holder_of(_memory_of(array.base)) is not None:
            return sys.modules["torch"].Tensor.numpy, (array.base,)
        if not (root.flags.forc and array.size):
            return NotImplemented
        is_whole = array.flags.forc and array.nbytes == root.nbytes
        holder = self._holder_of(root, array if is_whole else None)
        if holder is None or holder is array:
            return NotImplemented
        offset = array.ctypes.data - root.ctypes.data
        return _array_view, (holder, array.shape, array.dtype, offset, array.strides)

    def _reduce_tensor(self, tensor: Any) -> Any:
        self._has_met_tensor = True
        own, memory = tensor.detach(), _memory_of(tensor)
        is_lazy = tensor.is_conj() or tensor.is_neg()
        is_whole = memory.nbytes() <= tensor.nbytes
        holder = None if is_lazy else self._holder_of(memory, _Memory(own) if is_whole else None)
        if holder is None or holder.dtype != tensor.dtype:
            holder = _Memory(own := own.resolve_conj().resolve_neg().clone())
        layout = tuple(own.shape), own.stride(), own.storage_offset()
        is_parameter = type(tensor) is not sys.modules["torch"].Tensor
        role = is_parameter, tensor.requires_grad, tensor.is_leaf
        gradient = {} if _gradient(tensor) is None else {"grad": tensor.grad}
        state = attached_to(tensor) | gradient
        return _tensor_view, (holder, layout, *role), state or None, None, None, attach


class _Memory:
    """A tensor's storage. It is unpickled as a flat tensor on the same device."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.dtype = tensor, tensor.dtype

    def __reduce__(self) -> Any:
        torch, device = sys.modules["torch"], self._tensor.device
        flat = torch.empty(0, dtype=torch.uint8, device=device).set_(_memory_of(self._tensor))
        memory = pickle.PickleBuffer(np.from_dlpack(flat.cpu()).data)  # `numpy()` fixes its size.
        return _flat_tensor, (memory, self.dtype, devices_in(flat))


def _memory_of(array: Any) -> Any:
    """A tensor's storage, or the array that an array is a view of."""
    if not issubclass(type(array), np.ndarray):
        return array.untyped_storage()
    while issubclass(type(array.base), np.ndarray):
        array = array.base
    return array


def _is_dense(thing: Any) -> bool:
    if type(thing).__name__ not in ("Tensor", "Parameter") or not is_tensor(thing):
        return False
    is_special = thing.is_meta or thing.is_quantized or thing.is_nested
    return bool(thing.layout == sys.modules["torch"].strided and not is_special)


def _array_view(holder: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    memory = np.asarray(_memory_of(holder)).reshape(-1, order="A").view(np.uint8)
    return np.ndarray(shape, dtype, memory, offset, strides)


def _tensor_view(
    holder: Any, layout: Any, is_parameter: bool, requires_grad: bool, is_leaf: bool
) -> Any:
    if requires_grad and not is_leaf and holder.requires_grad:
        return holder.as_strided(*layout)  # Gradients go on to the parameter that it is a view of.
    view = holder.detach().as_strided(*layout).detach()
    if is_parameter:
        return sys.modules["torch"].nn.Parameter(view, requires_grad)
    if not requires_grad or is_leaf:
        return view.requires_grad_(requires_grad)
    # Its graph is not saved. That matters only if it is used, which a sum of losses seldom is.
    view.requires_grad_().register_hook(_miss_graph)
    return view.clone()


def _miss_graph(gradient: Any) -> None:
    raise NotTheSameTrial(
        "the loop goes back through a graph from before the checkpoint; call backward() within "
        "the epoch, or detach() what the loop carries on"
    )


def _flat_tensor(memory: bytearray, dtype: Any, device: str | None) -> Any:
    import torch

    flat = torch.tensor(np.frombuffer(memory, np.uint8), device="cpu")
    return on_devices(flat.view(dtype) if memory else flat.new_empty(0, dtype=dtype), device)
