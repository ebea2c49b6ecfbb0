"""Reading, comparing and writing the state of each kind of object that a snapshot watches."""

from __future__ import annotations

import ctypes
import gc
import io
import itertools
import math
import operator
import pickle
import random
import sys
import zlib
from array import ArrayType
from collections import OrderedDict, deque
from collections.abc import Container, Mapping, MutableMapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, is_not
from types import CellType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .introspection import (
    instance_test,
    is_a,
    is_array,
    is_generator,
    is_lru_cache,
    is_plain,
    is_tensor,
    is_users_class,
    per_class,
)

FULL_ITEMS = 2_000
SAMPLE_ITEMS = 64
_ROW_BYTES = 4096
_MAX_SCANNED = 100_000  # A dict can be sampled only by walking through it.

_CHANGEABLE_CONTAINERS = (dict, list, deque, set)
_BUFFERS = (bytearray, ArrayType)
# Their attributes don't show their data, so they are saved whole, by their own `__setstate__`.
_is_polars = instance_test("polars.DataFrame", "polars.Series")


def _is_image(value: object) -> bool:
    """Not one of a file, which is decoded on first use, and may have several frames."""
    return type(value).__name__ == "Image" and is_a(value, "PIL.Image", "Image")


# Attributes that hold or describe a part of this process, by the class that has them.
_OF_THE_PROCESS = {
    "DataLoader": "_iterator next_iter_state _initial_iter_for_state_dict",
    "Optimizer": "step",
    "RecursiveScriptModule": "forward",
    "Metric": "distributed_available_fn",
    "LightningModule": "_metric_attributes _current_fx_name",
    "DistributedDataParallel": "_has_rebuilt_buckets _lazy_init_ran modules_buffers "
    "named_module_buffers _static_graph_delay_allreduce_enqueued",
}


@dataclass(frozen=True)
class Variable:
    """A global, a cell or an attribute, as a container with one member. Its path starts with &."""

    name: str
    place: MutableMapping[str, Any] | CellType

    def members(self) -> dict[str, Any]:
        try:
            if isinstance(self.place, CellType):
                return {self.name: self.place.cell_contents}
            return {self.name: self.place[self.name]}
        except (KeyError, ValueError):
            return {}


@dataclass(eq=False, slots=True)
class Watched:
    value: Any
    path: str
    parent: Watched | None
    names: set[object] = field(default_factory=set)
    """The variables, attributes and keys under which it was found."""
    size: int = 0
    members: dict[Any, Any] | None = None
    """A container's items or an object's attributes, as they were. ``None`` for all else."""
    checksum: object = None
    kind: type = object
    is_sampled: bool = False
    """An array that is not read whole, or a container of whose items only some are watched."""
    is_shared: bool = False
    """Whether a snapshot's shared roots or the globals reach it."""

    @property
    def label(self) -> str:
        """The path as the user would write it."""
        return self.path.partition(":")[2]


@dataclass(frozen=True)
class Change:
    watched: Watched
    updated: dict[Any, Any] | None = None
    """The members that are new or replaced. ``None`` if it has changed in any other way."""

    @property
    def label(self) -> str:
        return self.watched.label


class ObjectState(NamedTuple):
    """A changed object's state."""

    value: Any
    is_update: bool = False
    """Whether ``value`` has only the members that are new or replaced."""
    kind: type | None = None
    """Its class, if that has changed, as a lazy layer's does."""
    length: int = 0
    """Of a list or an array that was filled in, and so is as long as the set-up made it."""


def is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and is_plain(now) and bool(before == now))


def has_the_same_members(watched: Watched, before: dict[Any, Any]) -> bool:
    """A quick test for the usual kinds of object. ``False`` only asks for a closer look."""
    value = watched.value
    if type(value) is not watched.kind:
        return False
    if issubclass(type(value), tuple):
        return True
    if not issubclass(type(value), _CHANGEABLE_CONTAINERS):
        is_usual = type(value) is not Variable and _attribute_rules(type(value)) == ((), ())
        value = object.__getattribute__(value, "__dict__") if is_usual else _attributes(value) or {}
    if not len(value) == watched.size == len(before):
        return False
    if not before:
        return True
    if issubclass(type(value), (list, deque)):
        return all(map(operator.is_, value, before.values()))
    return all(map(operator.is_, value, before)) and (
        issubclass(type(value), set) or all(map(operator.is_, value.values(), before.values()))
    )


def members_of(value: Any) -> tuple[int, dict[Any, Any] | None]:
    """How many members it has, and all or a sample of them."""
    kind = type(value)
    if issubclass(kind, list | tuple | deque):
        step = 1 if len(value) <= FULL_ITEMS else len(value) // SAMPLE_ITEMS
        return len(value), {at: value[at] for at in range(0, len(value), step)}
    if issubclass(kind, dict | set):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        items = base.items(value) if issubclass(kind, dict) else zip(value, itertools.repeat(None))
        return len(value), dict(itertools.islice(items, 0, _MAX_SCANNED, _sample_step(value)))
    found = None if is_array(value) or is_generator(value) else _attributes(value)
    return len(found or ()), found


def _sample_step(items: Sized) -> int:
    return 1 if len(items) <= FULL_ITEMS else min(len(items), _MAX_SCANNED) // SAMPLE_ITEMS


def _attributes(value: Any) -> dict[str, Any] | None:
    if type(value) is Variable:
        return value.members()
    if issubclass(type(value), io.IOBase) or _is_polars(value) or _is_image(value):
        return None
    if issubclass(type(value), type | ModuleType):
        hidden = ("__", "_abc_")
        return {k: v for k, v in vars(value).items() if not k.startswith(hidden) or callable(v)}
    slots, ignored = _attribute_rules(type(value))
    found = None
    for name in ("__dict__", *slots):
        with suppress(Exception):
            member = object.__getattribute__(value, name)
            found = (found or {}) | (dict(member) if name == "__dict__" else {name: member})
    for name in ignored if found else ():
        found.pop(name, None)  # type: ignore[union-attr]
    # With a handle, as XGBoost's models have, its state lies in a C library.
    has_handle = found and ctypes.c_void_p in map(type, found.values())
    return None if has_handle else found


@per_class
def _attribute_rules(kind: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The slots of its instances, and the attributes that are not watched."""
    slots: list[str] = []
    ignored: list[str] = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):  # By their descriptors, since a private name is mangled.
            slots += [name for name, v in vars(base).items() if type(v) is MemberDescriptorType]
        ignored += _OF_THE_PROCESS.get(base.__name__, "").split()
    return tuple(slots), tuple(ignored)


def sample_of(array: Any, size: int = 4096) -> np.ndarray[Any, Any]:
    """The same evenly spread items of an array, a tensor or a data frame, each time."""
    if is_a(array, "pandas", "DataFrame", "Series", "Index"):
        rows = max(size // max(array.size // max(len(array), 1), 1), 8)
        return np.asarray(array.take(np.arange(0, len(array), len(array) // rows or 1))).ravel()
    # An odd step, so that the sample does not keep to one column.
    step = (math.prod(array.shape) // size) | 1
    if issubclass(type(array), np.ndarray):
        return np.asarray(array.flat[::step]).ravel()
    if array.is_contiguous():
        sample = array.detach().view(-1)[::step]
    else:
        at = np.unravel_index(np.arange(0, array.numel(), step), array.shape)
        sample = array.detach()[at]
    sample = sample.to("cpu", copy=True)  # A tensor that NumPy has seen can't be resized.
    return np.asarray((sample.double() if sample.is_floating_point() else sample).numpy())


def bytes_of(value: Any) -> int:
    with suppress(Exception):
        if is_a(value, "pandas", "DataFrame"):
            return int(sum(getattr(kind, "itemsize", 8) for kind in value.dtypes) * len(value))
        if _is_polars(value):
            return int(value.estimated_size())
        if _is_image(value):
            return 4 * math.prod(value.size)
        return int(value.nbytes) if is_array(value) else 0
    return 0


def checksum_of(value: Any, is_sampled: bool = False) -> object:
    """It differs once the object has changed. ``None`` for one that shows nothing of its state."""
    with suppress(Exception):
        if is_array(value):
            return _array_checksum(value, is_sampled)
        if _is_polars(value):
            frame = sys.modules["polars"].DataFrame(value)
            rows = frame.gather_every(len(frame) // SAMPLE_ITEMS + 1) if is_sampled else frame
            hashes = rows.hash_rows().to_numpy().tobytes() if len(rows) else b""
            return len(frame), repr(frame.schema), zlib.crc32(hashes)
        if _is_image(value):
            return value.size, repr(value.info), is_sampled or zlib.crc32(value.tobytes())
        if is_generator(value):
            return pickle.dumps(generator_state(value))
        if type(value) is GeneratorType:
            frame = value.gi_frame
            return frame and (frame.f_lasti, list(map(_mark, frame.f_locals.values())))
        if type(value) in (io.StringIO, io.BytesIO):
            return hash(value.getvalue())
        if hasattr(type(value), "hexdigest"):
            return value.hexdigest()
        if type(value) in _BUFFERS:
            return zlib.crc32(value)
        if type(value).__module__ in ("builtins", "itertools") and hasattr(value, "__next__"):
            return _mark(value.__reduce__()[1:], depth=3)
        if hasattr(type(value), "__setstate__"):
            return zlib.crc32(pickle.dumps(value.__reduce_ex__(4)[2]))
    return None


def _mark(value: Any, depth: int = 0) -> object:
    if type(value) is tuple and depth:
        return [_mark(item, depth - 1) for item in value[:SAMPLE_ITEMS]]
    if hasattr(type(value), "__next__"):
        return checksum_of(value) or list(filter(is_plain, (_attributes(value) or {}).values()))
    return repr(value) if is_plain(value) else None


def _array_checksum(array: Any, is_sampled: bool) -> object:
    parts: list[object] = [tuple(array.shape)]
    if is_tensor(array):
        # The version counts changes in place, except for those made through `.data`.
        parts += [array.requires_grad, array.is_inference() or array._version]  # noqa: SLF001
        if not is_sampled:
            with suppress(Exception):  # It is sparse, or a subclass that hides its memory.
                return [*parts, _tensor_checksum(array.detach())]
            parts.append(repr(array.detach().sum().item()))
        if array.layout != sys.modules["torch"].strided:
            return parts
    elif is_a(array, "pandas", "DataFrame", "Series"):
        frame = sys.modules["pandas"].DataFrame(array)
        parts += [repr(list(frame.columns)), _array_checksum(frame.index, is_sampled=True)]
        for kind in () if is_sampled else dict.fromkeys(frame.dtypes):
            if isinstance(kind, np.dtype) and kind.kind in "biuf":  # Other columns are sampled.
                columns = frame.loc[:, (frame.dtypes == kind).to_numpy()]
                parts.append(_array_checksum(columns.to_numpy().T, is_sampled=False))
    if issubclass(type(array), np.ndarray) and not (is_sampled or array.dtype.hasobject):
        return [*parts, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)]
    size = min(math.prod(array.shape) // 1024 + 16, 4096) if is_sampled else 10 * FULL_ITEMS
    sample = sample_of(array, size)
    text = repr(sample.tolist()).encode() if sample.dtype.hasobject else sample.tobytes()
    return [*parts, zlib.crc32(text)]


def _tensor_checksum(tensor: Any) -> int:
    """Of its bytes. NumPy gets only copies, since a tensor that it has seen can't be resized.

    Many bytes are first summed as a table's rows and columns, of which a change of order alters
    one. That is several times as fast as a CRC of them all, and leaves little to fetch from a GPU.
    """
    torch, is_small = sys.modules["torch"], tensor.nbytes <= 1 << 20
    if is_small or tensor.storage_offset() or tensor.is_complex() or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    memory = tensor.view(-1).view(torch.uint8)
    if not is_small:
        end = len(memory) // _ROW_BYTES * _ROW_BYTES
        table = memory[:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
        sums = (table.sum(axis).view(torch.uint8) for axis in (0, 1))
        # The last row comes whole, since flipping every sign of a float64 leaves the sums alone.
        memory = torch.cat([*sums, memory[end - _ROW_BYTES :]])
    return zlib.crc32(memory.cpu().numpy().data)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.get_state()
    return state if isinstance(state, tuple) else state.numpy()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(
            state if isinstance(state, tuple) else sys.modules["torch"].asarray(state, copy=True)
        )


class _Unchangeable:
    """Stands for the state of an object that can't be changed in place. Pickling it fails."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __reduce__(self) -> Any:
        raise TypeError(f"a {self._kind.__name__} cannot be put back as it was")


def state_of(change: Change) -> ObjectState:
    value = change.watched.value
    kind = None if type(value) is change.watched.kind else type(value)
    if change.updated is not None and not issubclass(type(value), list | deque):
        return ObjectState(change.updated, True, kind)
    state: Any = _Unchangeable(type(value))
    if issubclass(type(value), list | deque | set):
        state = list(value)
    elif issubclass(type(value), dict):
        state = dict(value)
    elif is_generator(value):
        state = generator_state(value)
    elif is_tensor(value):
        if not sys.modules["torch"].nn.parameter.is_lazy(value):
            state = value.detach().to("cpu", copy=True), value.requires_grad
    elif is_array(value):
        if not isinstance(value, np.ndarray) or value.shape == _shape_at_start(change.watched):
            state = value.copy()
    elif type(value) in _BUFFERS:
        state = value[:]
    elif is_lru_cache(value) or is_a(value, "lightgbm", "Booster"):
        pass  # A cache's entries are out of reach, and a loaded booster can't be trained on.
    elif change.watched.members is not None and not issubclass(type(value), tuple):
        state = _attributes(value)
    elif hasattr(value, "__setstate__"):  # A StringIO, an iterator, or an object of a C library.
        state = (*value.__reduce_ex__(4), state)[2]
    length = _length_at_start(change.watched)
    return ObjectState(state, False, kind, length if length and len(value) == length else 0)


def _length_at_start(watched: Watched) -> int:
    """0 for all but lists, NumPy's arrays and tensors."""
    value = watched.value
    if type(value) is np.ndarray or is_tensor(value):
        return shape[0] if (shape := _shape_at_start(watched)) and value.ndim else 0
    return watched.size if type(value) is list else 0


def _shape_at_start(watched: Watched) -> Any:
    return watched.checksum[0] if isinstance(watched.checksum, list) else None


def with_new_tail(watched: Watched, saved: ObjectState) -> ObjectState:
    """A history that is sized by ``epochs`` keeps its new places when that number is raised."""
    if not 0 < saved.length < _length_at_start(watched):
        return saved
    whole = state_of(Change(watched)).value
    new, old = (each[0] if type(each) is tuple else each for each in (whole, saved.value))
    new[: saved.length] = old
    return saved._replace(value=whole)


def put_members(value: Any, members: Mapping[Any, Any]) -> None:
    """Set these items of a container, or these attributes of an object."""
    for key, member in members.items():
        if type(value) is Variable:
            if isinstance(value.place, CellType):
                value.place.cell_contents = member
            else:
                value.place[key] = member
        elif issubclass(type(value), dict | list | deque):
            _library_class(value).__setitem__(value, key, member)
        elif issubclass(type(value), set):
            set.add(value, key)
        elif issubclass(type(value), type):
            if vars(value).get(key) is not member:
                setattr(value, key, member)
        elif key in _attribute_rules(type(value))[0]:
            object.__setattr__(value, key, member)
        else:
            vars(value)[key] = member


def put_state(value: Any, saved: ObjectState) -> None:
    content = saved.value
    if type(content) is _Unchangeable:
        return
    if saved.kind:
        value.__class__ = saved.kind
    if saved.is_update:
        put_members(value, content)
    elif issubclass(type(value), list | deque | set | dict):
        (kind := _library_class(value)).clear(value)
        if isinstance(value, dict):
            put_members(value, content)
        else:
            (kind.update if isinstance(value, set) else kind.extend)(value, content)
    elif type(value) in _BUFFERS:
        value[:] = content
    elif is_generator(value):
        set_generator_state(value, content)
    elif is_tensor(value):
        _put_tensor(value, *content)
    elif issubclass(type(value), np.ndarray):
        if value.flags.writeable:
            value[...] = content
    elif is_array(value):
        value.__setstate__(content.__getstate__())
    elif _is_image(value) and list(content[1:3]) == [value.mode, value.size]:
        # Into the pixels that it has, on which an ImageDraw goes on to draw.
        value.paste(sys.modules["PIL.Image"].frombytes(value.mode, value.size, content[4]))
        value.info = content[0]
    elif (now := _attributes(value)) is not None:
        for name in now.keys() - content.keys():
            if type(value) is not Variable:
                delattr(value, name)
            elif not isinstance(value.place, CellType):
                del value.place[name]
        put_members(value, content)
    else:
        value.__setstate__(content)


def _library_class(container: Any) -> Any:
    """The user's own methods may do more than store an item, and their effects are saved too."""
    kinds = (kind for kind in type(container).__mro__ if issubclass(kind, _CHANGEABLE_CONTAINERS))
    return next(kind for kind in kinds if not is_users_class(kind))


def _put_tensor(tensor: Any, values: Any, requires_grad: bool) -> None:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        tensor.materialize(values.shape)
    with torch.inference_mode(tensor.is_inference()):
        is_alike = (tensor.shape, tensor.dtype) == (values.shape, values.dtype)
        if is_alike and tensor.layout == torch.strided:
            # An expanded tensor has one item for many places.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor.detach()[once].copy_(values[once])
        elif is_alike and not tensor.is_sparse:  # A compressed layout, such as CSR.
            tensor.detach().copy_(values)
        else:
            tensor.data = values.to(tensor.device)
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)


# Noticing a change in what a snapshot sees only in part: a long container, or an object of C.

# Past these, only the snapshot's sample shows a change inside the items.
MAX_PARTS = 100_000
MAX_ARRAY_BYTES = 8 << 20

_CONTAINERS = (list, tuple, deque, set, dict)


class Fingerprint:
    """Remembers which objects hold which. Comparing that runs no Python code for each of them."""

    def __init__(self, value: Any, watched: Container[int], *, looks_inside: bool) -> None:
        """It never looks into the objects whose ids are ``watched``."""
        self._value = value
        self.items = _items(value)
        self._containers: list[Any] = []
        self._tensors: list[Any] = []
        self._arrays: list[Any] = []
        pending = self.items[:MAX_PARTS] if looks_inside else []
        seen, room = set(), MAX_ARRAY_BYTES
        for part in pending:  # It grows on the way.
            if is_plain(part) or id(part) in watched or id(part) in seen:
                continue
            seen.add(id(part))
            if is_users_class(type(part)) and not issubclass(type(part), _CONTAINERS):
                pending.append(getattr(part, "__dict__", None))
            elif type(part) is np.ndarray and (room := room - part.nbytes) > 0:
                self._arrays.append(part)
            elif is_tensor(part) and not part.is_inference():
                self._tensors.append(part)
            elif issubclass(type(part), _CONTAINERS) and len(pending) + len(part) < MAX_PARTS:
                self._containers += [] if issubclass(type(part), tuple) else [part]
                pending += _items(part)
        self._dicts = [each for each in self._containers if isinstance(each, dict)]
        self._parts, self._numbers = self._inside()

    def has_new_items(self) -> bool:
        return _differ(self.items, _items(self._value))

    def has_changed_inside(self) -> bool:
        parts, numbers = self._inside()
        return numbers != self._numbers or _differ(parts, self._parts)

    def order(self) -> list[Any] | None:
        """Each item's first place, if none is new. A list of samples is shuffled, but not saved."""
        at = {id(item): index for index, item in enumerate(self.items)}
        order = [at.get(id(item)) for item in self._value]
        return None if None in order else order

    def _inside(self) -> tuple[list[Any], list[int]]:
        parts = chain.from_iterable(chain(self._containers, map(dict.values, self._dicts)))
        numbers = chain(
            map(len, self._containers),
            map(attrgetter("_version"), self._tensors),
            map(zlib.crc32, map(np.ndarray.tobytes, self._arrays)),
        )
        return list(parts), list(numbers)


def _items(value: Any) -> list[Any]:
    if issubclass(type(value), dict):
        return [*dict.keys(value), *dict.values(value)]
    return list(value) if issubclass(type(value), _CONTAINERS) else gc.get_referents(value)


def _differ(first: list[Any], second: list[Any]) -> bool:
    return len(first) != len(second) or any(map(is_not, first, second))
