"""A snapshot of variables and all that they reach, which tells what has changed since.

Each object that can change gets a path, such as ``args.lr`` or ``history['loss']``. The same code
gives the same paths in any process. So a change can be pickled by itself, and put into the same
object of another process: objects that were one stay one, and what has not changed is not copied.
"""

from __future__ import annotations

import ctypes
import dis
import enum
import functools
import io
import itertools
import logging
import math
import operator
import pickle
import random
import sys
import sysconfig
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import numpy as np

# The smallest arrays are read whole, up to this size in all. The others are checked by a fixed
# sample of their items, as is a container of more than FULL_ITEMS.
FULL_BYTES = 64 << 20
FULL_ITEMS = 2_000
SAMPLE_ITEMS = 64
_SUMMED_BYTES = 4096  # Summing each such block is several times as fast as a CRC of it all.
_MAX_SCANNED = 100_000  # A dict can be sampled only by walking through it.
# The objects nearest to the variables come first, and those past this number are not watched.
MAX_OBJECTS = 20_000

# Attributes that hold or describe a part of this process, by the class that has them.
_OF_THE_PROCESS = {
    "DataLoader": "_iterator next_iter_state _initial_iter_for_state_dict",
    "Optimizer": "step _optimizer_step_post_hooks",
    "Metric": "distributed_available_fn",
    "LightningModule": "_metric_attributes _current_fx_name",
    "DistributedDataParallel": "_has_rebuilt_buckets _lazy_init_ran modules_buffers "
    "named_module_buffers _static_graph_delay_allreduce_enqueued",
}

T = TypeVar("T")
_Found = tuple[Any, str, object, "Watched | None"]
"""An object, its path, its name, and what holds it."""

_EMPTY = ()  # There is only one, so it belongs to no variable.
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, PurePath, enum.Enum, range)
CONTAINERS = frozenset({dict, OrderedDict, set, list})
"""Most of a model's objects are empty ones of these, for its hooks. They get a quicker way."""
_UNWATCHED = (logging.Logger, logging.Handler)
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (
    f"{sysconfig.get_path('stdlib')}/",
    *(f"{_PACKAGE / name}/" for name in ("hpo", "trials", "observers", "storage")),
    str(_PACKAGE / "__"),
)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """A cache that keeps no class alive, since one that a trial defines may hold its model."""
    known: dict[ref[type], T] = {}  # A WeakKeyDictionary would take twice as long.

    def cached(kind: type) -> T:
        try:
            return known[ref(kind)]
        except KeyError:
            return known.setdefault(ref(kind, known.pop), function(kind))

    return cached


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's globals are the user's own, and neither a library's nor ours."""
    file = namespace.get("__file__")
    if namespace.get("__name__") == "__main__":
        return True
    return isinstance(file, str) and file.endswith(".py") and not _is_installed(file)


@per_class
def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or is_users(getattr(module, "__dict__", {}))


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith(_LIBRARIES)


def is_plain(value: object) -> bool:
    """By type, since ``isinstance`` would wake a lazy proxy."""
    return issubclass(type(value), _PLAIN)


def is_a(value: object, module: str, *names: str) -> bool:
    """Without importing the module."""
    return _is_subclass(type(value), module, *names)


def _is_subclass(kind: type, module: str, *names: str) -> bool:
    namespace = sys.modules.get(module)
    for name in names if namespace else ():
        base = getattr(namespace, name, None)
        if isinstance(base, type) and issubclass(kind, base):
            return True
    return False


def is_generator(value: object) -> bool:
    """Of random numbers."""
    return _is_generator_class(type(value))


@per_class
def _is_generator_class(kind: type) -> bool:
    is_usual = issubclass(kind, np.random.Generator | np.random.RandomState | random.Random)
    return (is_usual and kind is not random.SystemRandom) or _is_subclass(
        kind, "torch", "Generator"
    )


def is_lru_cache(value: object) -> bool:
    return is_a(value, "functools", "_lru_cache_wrapper")


def is_array(value: object) -> bool:
    return _is_array_class(type(value))


@per_class
def _is_array_class(kind: type) -> bool:
    return (
        issubclass(kind, np.ndarray)
        or _is_subclass(kind, "torch", "Tensor")
        or _is_subclass(kind, "pandas", "DataFrame", "Series", "Index")
    )


class Unsavable(Exception):
    """A change that pickle cannot hold. The message is the variable's path."""


@dataclass(frozen=True)
class _Variable:
    """A global or a closure's cell, as a container with one member. Its path starts with &."""

    name: str
    place: MutableMapping[str, Any] | CellType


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
    """Whether ``add_shared`` has reached it."""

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


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, paths: dict[int, str], reduce: Callable[[Any], Any]
    ) -> None:
        self._paths, self._reduce = paths, reduce
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, thing: object) -> str | None:
        return self._paths.get(id(thing))

    def reducer_override(self, thing: object) -> Any:
        return self._reduce(thing)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, named: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._named = named

    def persistent_load(self, path: str) -> Any:
        return self._named[path]

    def find_class(self, module: str, name: str) -> Any:
        if np.__version__.startswith("1."):  # Another host of the study may have NumPy 2.
            module = module.replace("numpy._core", "numpy.core")
        return super().find_class(module, name)


class Snapshot:
    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        follow_globals: bool = True,
        skip: Callable[[object], bool] = lambda value: False,
        limit: int = MAX_OBJECTS,
    ) -> None:
        """``follow_globals`` adds the globals that the user's functions name, and their classes.

        What ``skip`` picks is not watched, but a change may still refer to it.
        """
        self.watched: dict[str, Watched] = {}
        self.functions: list[FunctionType] = []
        """The user's own, among what was reached."""
        self._follow_globals, self._skip = follow_globals, skip
        self._by_id: dict[object, Watched] = {}
        self._named: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        self._restored: dict[str, Change] = {}
        self._globals: list[_Found] = []  # Those that were reached, and not followed.
        self._walk(_found(roots), limit)

    def add_shared(self, roots: Mapping[str, Any]) -> None:
        """Also watch these, and the globals after all.

        Most hold data. A tensor counts its changes in place, so a sample of it is enough.
        """
        self._follow_globals = True
        found = [*_found(roots), *self._globals]
        self._walk(found, len(self.watched) + MAX_OBJECTS, is_shared=True)

    def _walk(self, found: Iterable[_Found], limit: int, is_shared: bool = False) -> None:
        queue, first = deque(found), len(self.watched)
        while queue and len(self.watched) < limit:
            value, path, name, parent = item = queue.popleft()
            kind, identity = type(value), _identity(value)
            is_empty = kind in CONTAINERS and not value
            if (known := self._by_id.get(identity)) is None:
                if identity in self._paths or not (is_empty or self._is_followed(item)):
                    continue
                path = self.name(value, path)
                for key, part in () if is_empty else self.hidden_parts(value).items():
                    queue.append((part, f"{path}.{key}", key, parent))
                if (not is_empty and _is_fixed(value)) or self._skip(value):
                    continue
                known = self.watched[path] = Watched(value, path, parent, kind=kind, members={})
                self._by_id[identity] = known
                if not is_empty:
                    known.size, known.members = members_of(value)
                    queue.extend((*child, known) for child in self._children(known))
            known.names.add(name if is_plain(name) else None)
            known.is_shared = is_shared
        new = itertools.islice(self.watched.values(), first, None)
        sizes = ((_bytes(each.value), each) for each in new if each.members is None)
        total = 0
        for size, watched in sorted(sizes, key=operator.itemgetter(0)):
            is_counted = is_shared and size > 4096 and is_a(watched.value, "torch", "Tensor")
            total += 0 if is_counted else size
            watched.is_sampled = is_counted or total > FULL_BYTES
            watched.checksum = _checksum(watched.value, watched.is_sampled)

    def _is_followed(self, item: _Found) -> bool:
        if is_plain(value := item[0]) or value is _EMPTY:
            return False
        if not self._follow_globals and _is_global(value):
            self._globals.append(item)
            return False
        return not issubclass(type(value), type) or is_users_class(value)

    def hidden_parts(self, value: Any) -> Mapping[str, Any]:
        """Further objects to watch, by name. It is asked about what is skipped too."""
        if type(value) is np.random.Generator:  # That counts the generators spawned from it.
            return {"seed_seq": value.bit_generator.seed_seq}
        return {}

    def name(self, value: object, path: str) -> str:
        """Have pickles refer to the object by a path, in place of copying it. Returns that path."""
        if (known := self._paths.get(key := id(value))) is not None:
            return known
        while path in self._named:
            path += "'"
        self._paths[key], self._named[path] = path, value
        return path

    def changes(self) -> list[Change]:
        found = []
        for watched in self.watched.values():
            if watched.kind in CONTAINERS and not (watched.size or watched.value):
                continue
            if (before := watched.members) is None:
                if _checksum(watched.value, watched.is_sampled) != watched.checksum:
                    found.append(Change(watched))
            elif not _has_the_same_members(watched, before):
                size, now = members_of(watched.value)
                assert now is not None
                updated = {
                    k: v for k, v in now.items() if k not in before or not _same(before[k], v)
                }
                is_whole = (size, watched.size) == (len(now), len(before))
                if updated or size != watched.size:
                    is_update = is_whole and before.keys() <= now.keys()
                    found.append(Change(watched, updated if is_update else None))
        return found

    def dumps(self, value: object) -> bytes:
        """A pickle in which each watched object is only named."""
        file = io.BytesIO()
        _Pickler(file, self._paths, self.reduce).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        """Raises ``KeyError`` for a path that leads nowhere here."""
        return _Unpickler(data, self._named).load()

    def reduce(self, thing: Any) -> Any:
        """How to pickle a new object, as ``__reduce__`` says it; or ``NotImplemented``."""
        return NotImplemented

    def contents(self, changes: Iterable[Change]) -> dict[str, ObjectState]:
        """What ``put`` needs, by path. What an earlier ``put`` has changed is included."""
        changed = {change.watched.path: change for change in changes}
        for change in list(changed.values()):
            # One item of a long list has changed, so those that are not watched may have too.
            for holder in lineage(change.watched.parent):
                if holder.is_sampled:
                    changed[holder.path] = Change(holder)
        for path, earlier in self._restored.items():
            now = members_of(earlier.watched.value)[1] or {}
            updated = changed[path].updated if path in changed else {}
            if updated is None or earlier.updated is None or earlier.updated.keys() - now.keys():
                changed[path] = Change(earlier.watched)
            else:
                changed[path] = Change(
                    earlier.watched, {k: now[k] for k in earlier.updated} | updated
                )
        return {path: _content(change) for path, change in changed.items()}

    def put(self, contents: Mapping[str, ObjectState]) -> Callable[[], None]:
        """Change the objects that are here. Returns a function that undoes it."""
        targets = [self.watched[path] for path in contents]
        before, restored = [_content(Change(each)) for each in targets], dict(self._restored)
        for watched, content in zip(targets, contents.values(), strict=True):
            _put(watched.value, _with_new_tail(watched, content))
            earlier = self._restored.get(watched.path, Change(watched, {})).updated
            is_update = content.is_update and earlier is not None
            self._restored[watched.path] = Change(
                watched, dict.fromkeys([*(earlier or ()), *content.value]) if is_update else None
            )

        def undo() -> None:
            self._restored = restored
            for watched, content in zip(targets, before, strict=True):
                _put(watched.value, content)

        return undo

    def save(self, changes: Iterable[Change]) -> bytes:
        """For ``restore``. Raises ``Unsavable``."""
        contents = self.contents(changes)
        with suppress(Exception):
            return self.dumps(contents)
        return self.dumps(self.savable(contents))

    def savable(self, contents: Mapping[str, ObjectState]) -> dict[str, ObjectState]:
        """Without the libraries' objects that can't be saved, as with a handle made on first use.

        Anything else that can't be saved raises ``Unsavable``.
        """
        left_out = set()
        for path, content in contents.items():
            try:
                self.dumps(content)
            except Exception as error:
                if not (owners := list(filter(_is_librarys, lineage(self.watched[path])))):
                    raise Unsavable(self.watched[path].label) from error
                left_out.add(owners[-1])
        return {p: c for p, c in contents.items() if left_out.isdisjoint(lineage(self.watched[p]))}

    def restore(self, data: bytes) -> list[str]:
        """Put saved changes into the objects that are here. Returns their paths."""
        contents = self.loads(data)
        self.put(contents)
        return list(contents)

    def _children(self, watched: Watched) -> Iterator[tuple[Any, str, object]]:
        value, path = watched.value, watched.path
        members = list((watched.members or {}).items())
        is_container = issubclass(type(value), dict | list | tuple | deque)
        # A long list usually holds data, whereas a dict may hold a large model's state.
        most = FULL_ITEMS if issubclass(type(value), dict) else FULL_ITEMS // 8
        watched.is_sampled = is_container and watched.size > most
        step = -(-len(members) // SAMPLE_ITEMS) if watched.is_sampled else 1
        if is_a(value, "torch.jit", "ScriptModule"):  # It keeps its tensors out of Python's sight.
            members += value.state_dict(keep_vars=True).items()
        if is_container and is_users_class(type(value)) and type(value).__dictoffset__:
            yield object.__getattribute__(value, "__dict__"), f"{path}.__dict__", None
        for index, (key, child) in list(enumerate(members))[::step]:
            if type(child) in CONTAINERS or not is_plain(child):
                part = f"[{key if is_plain(key) else index!r}]" if is_container else f".{key}"
                yield child, path[1:] if type(value) is _Variable else path + part, key
        if type(value) is FunctionType:
            yield from self._variables_of(value)
        elif type(value) is functools.partial:
            yield (value.func, value.args, value.keywords), f"{path}.args", None
        elif type(value) is BuiltinMethodType:
            yield value.__self__, f"{path}.self", "self"
        elif type(value) is MethodType:
            yield value.__self__, f"{path}.self", "self"
            yield value.__func__, f"{path}.function", None
        elif type(value) in (staticmethod, classmethod, property):
            yield getattr(value, "__func__", None) or value.fget, f"{path}.function", None
        elif type(value) is not _Variable:
            is_class = issubclass(type(value), type)
            for kind in value.__bases__ if is_class else [type(value)]:
                yield kind, f"{kind.__module__}:{kind.__qualname__}", None

    def _variables_of(self, function: FunctionType) -> Iterator[tuple[Any, str, object]]:
        code, namespace = function.__code__, function.__globals__
        place = f"{function.__module__}.{function.__qualname__}"
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield _Variable(name, cell), f"&{place}:{name}", name
        if not is_users(namespace):
            return
        self.functions.append(function)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for index, default in enumerate(defaults):
            yield default, f"{place}:{function.__name__}.defaults[{index}]", None
        names, modules = _names_in(code)
        for name in [*names, *(namespace if "globals" in names else ())]:
            if not name.startswith("__"):
                yield _Variable(name, namespace), f"&{namespace.get('__name__')}:{name}", name
        for name in modules:
            yield sys.modules.get(name), f":{name}", None


def _found(roots: Mapping[str, Any]) -> list[_Found]:
    return [(value, f":{name}", name, None) for name, value in roots.items()]


def _is_global(value: Any) -> bool:
    """One of the user's global variables, modules or top-level classes."""
    if issubclass(type(value), type):
        return is_users_class(value) and "<locals>" not in value.__qualname__
    if issubclass(type(value), ModuleType):
        return is_users(vars(value))
    return type(value) is _Variable and not isinstance(value.place, CellType)


def _is_fixed(value: Any) -> bool:
    is_module = issubclass(type(value), ModuleType)
    return not is_users(vars(value)) if is_module else issubclass(type(value), _UNWATCHED)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.cache
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that it names, and the modules that it imports."""
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
    names = {s.argval for s in steps if s.opname.endswith("_GLOBAL") or s.opname == "LOAD_NAME"}
    return sorted(names), [s.argval for s in steps if s.opname == "IMPORT_NAME"]


def _identity(value: object) -> object:
    return (id(value.place), value.name) if type(value) is _Variable else id(value)


def _same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and is_plain(now) and bool(before == now))


def _has_the_same_members(watched: Watched, before: dict[Any, Any]) -> bool:
    """A quick test for the usual kinds of object. ``False`` only asks for a closer look."""
    value = watched.value
    if type(value) is not watched.kind:
        return False
    if issubclass(type(value), tuple):
        return True
    if not issubclass(type(value), dict | list | deque | set):
        if type(value) is _Variable or _attribute_rules(type(value)) != ((), ()):
            return False
        value = object.__getattribute__(value, "__dict__")
    if not len(value) == watched.size == len(before):
        return False
    if not before:
        return True
    if issubclass(type(value), list | deque):
        return all(map(operator.is_, value, before.values()))
    return all(map(operator.is_, value, before)) and (
        issubclass(type(value), set) or all(map(operator.is_, value.values(), before.values()))
    )


def lineage(watched: Watched | None) -> Iterator[Watched]:
    """The object and those that hold it, up to its variable."""
    while watched:
        yield watched
        watched = None if type(watched.value) is _Variable else watched.parent


def _is_librarys(watched: Watched) -> bool:
    kind = type(watched.value)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or kind is _Variable or is_users_class(kind))


# Reading and writing each kind of object.


def members_of(value: Any) -> tuple[int, dict[Any, Any] | None]:
    """How many members it has, and all or a sample of them."""
    kind = type(value)
    if issubclass(kind, list | tuple | deque):
        step = 1 if len(value) <= FULL_ITEMS else len(value) // SAMPLE_ITEMS
        return len(value), {at: value[at] for at in range(0, len(value), step)}
    if issubclass(kind, dict | set):
        items = dict.items(value) if issubclass(kind, dict) else zip(value, itertools.repeat(None))
        return len(value), dict(itertools.islice(items, 0, _MAX_SCANNED, _sample_step(value)))
    found = None if is_array(value) or is_generator(value) else _attributes(value)
    return len(found or ()), found


def _sample_step(items: Sized) -> int:
    return 1 if len(items) <= FULL_ITEMS else min(len(items), _MAX_SCANNED) // SAMPLE_ITEMS


def _attributes(value: Any) -> dict[str, Any] | None:
    if type(value) is _Variable:
        if isinstance(value.place, CellType):
            with suppress(ValueError):
                return {value.name: value.place.cell_contents}
            return {}
        return {value.name: value.place[value.name]} if value.name in value.place else {}
    if issubclass(type(value), io.IOBase):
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
        own = vars(base).get("__slots__", ())
        slots += [name for name in ([own] if isinstance(own, str) else own) if name[:2] != "__"]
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
        sample = array.detach().view(-1)[::step].cpu()
    else:
        at = np.unravel_index(np.arange(0, array.numel(), step), array.shape)
        sample = array.detach()[at].cpu()
    return np.asarray((sample.double() if sample.is_floating_point() else sample).numpy())


def _bytes(value: Any) -> int:
    with suppress(Exception):
        return int(value.nbytes) if is_array(value) else 0
    return 0


def _checksum(value: Any, is_sampled: bool = False) -> object:
    """It differs once the object has changed. ``None`` for one that shows nothing of its state."""
    with suppress(Exception):
        if is_array(value):
            return _array_checksum(value, is_sampled)
        if is_generator(value):
            return pickle.dumps(generator_state(value))
        if type(value) is GeneratorType:
            frame = value.gi_frame
            return frame and (frame.f_lasti, list(map(_mark, frame.f_locals.values())))
        if type(value) in (io.StringIO, io.BytesIO):
            return hash(value.getvalue())
        if type(value).__module__ in ("builtins", "itertools", "array") and (
            hasattr(value, "__next__") or hasattr(value, "__setitem__")
        ):
            return _mark(value.__reduce__()[1:], depth=3)
        if hasattr(type(value), "__setstate__"):
            return zlib.crc32(pickle.dumps(value.__reduce_ex__(4)[2]))
    return None


def _mark(value: Any, depth: int = 0) -> object:
    if type(value) is tuple and depth:
        return [_mark(item, depth - 1) for item in value[:SAMPLE_ITEMS]]
    if hasattr(type(value), "__next__"):
        return _checksum(value) or list(filter(is_plain, (_attributes(value) or {}).values()))
    return repr(value) if is_plain(value) else None


def _array_checksum(array: Any, is_sampled: bool) -> object:
    parts: list[object] = [tuple(array.shape)]
    if is_a(array, "torch", "Tensor"):
        # The version counts changes in place, except for those made through `.data`.
        parts += [array.requires_grad, array.is_inference() or array._version]  # noqa: SLF001
        try:
            array = array.detach().numpy()
        except (TypeError, RuntimeError):  # It is on a GPU, or of a kind that NumPy lacks.
            parts.append(is_sampled or repr(array.detach().sum().item()))
            if array.layout != sys.modules["torch"].strided:
                return parts
    elif is_a(array, "pandas", "DataFrame"):
        parts.append(repr(list(array.columns)))
    if issubclass(type(array), np.ndarray) and not (is_sampled or array.dtype.hasobject):
        memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        summed = len(memory) // _SUMMED_BYTES * _SUMMED_BYTES if len(memory) > 256 << 10 else 0
        sums = memory[:summed].view(np.uint64).reshape(-1, _SUMMED_BYTES // 8).sum(axis=1)
        return [*parts, zlib.crc32(sums.data), zlib.crc32(memory[summed:].data)]
    size = min(math.prod(array.shape) // 1024 + 16, 4096) if is_sampled else 10 * FULL_ITEMS
    sample = sample_of(array, size)
    text = repr(sample.tolist()).encode() if sample.dtype.hasobject else sample.tobytes()
    return [*parts, zlib.crc32(text)]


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


def _content(change: Change) -> ObjectState:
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
    elif is_a(value, "torch", "Tensor"):
        if not sys.modules["torch"].nn.parameter.is_lazy(value):
            state = value.detach().to("cpu", copy=True), value.requires_grad
    elif is_array(value):
        state = value.copy()
    elif type(value) in (io.StringIO, io.BytesIO):
        state = value.getvalue(), value.tell()
    elif is_lru_cache(value):
        pass  # Its entries are out of reach.
    elif change.watched.members is not None and not issubclass(type(value), tuple):
        state = _attributes(value)
    elif hasattr(value, "__setstate__"):  # A list's iterator, or an object of a C library.
        state = (*value.__reduce_ex__(4), state)[2]
    length = _length_at_start(change.watched)
    return ObjectState(state, False, kind, length if length and len(value) == length else 0)


def _length_at_start(watched: Watched) -> int:
    """0 for all but lists, NumPy's arrays and tensors."""
    value, checksum = watched.value, watched.checksum
    if type(value) is np.ndarray or is_a(value, "torch", "Tensor"):
        return checksum[0][0] if isinstance(checksum, list) and checksum[0] and value.ndim else 0
    return watched.size if type(value) is list else 0


def _with_new_tail(watched: Watched, saved: ObjectState) -> ObjectState:
    """A history that is sized by ``epochs`` keeps its new places when that number is raised."""
    if not 0 < saved.length < _length_at_start(watched):
        return saved
    whole = _content(Change(watched)).value
    new, old = (each[0] if type(each) is tuple else each for each in (whole, saved.value))
    new[: saved.length] = old
    return saved._replace(value=whole)


def overwrite(target: Any, source: Watched) -> None:
    """Give it the state of another object of its kind."""
    _put(target, _content(Change(source)))


def put_members(value: Any, members: Mapping[Any, Any]) -> None:
    """Set these items of a container, or these attributes of an object."""
    for key, member in members.items():
        if type(value) is _Variable:
            if isinstance(value.place, CellType):
                value.place.cell_contents = member
            else:
                value.place[key] = member
        elif issubclass(type(value), dict | list | deque):
            value[key] = member
        elif issubclass(type(value), set):
            value.add(key)
        elif issubclass(type(value), type):
            if vars(value).get(key) is not member:
                setattr(value, key, member)
        elif key in _attribute_rules(type(value))[0]:
            object.__setattr__(value, key, member)
        else:
            vars(value)[key] = member


def _put(value: Any, saved: ObjectState) -> None:
    content = saved.value
    if type(content) is _Unchangeable:
        return
    if saved.kind:
        value.__class__ = saved.kind
    if saved.is_update:
        put_members(value, content)
    elif issubclass(type(value), list | deque | set | dict):
        value.clear()
        if isinstance(value, dict):
            put_members(value, content)
        else:
            (value.update if isinstance(value, set) else value.extend)(content)
    elif is_generator(value):
        set_generator_state(value, content)
    elif is_a(value, "torch", "Tensor"):
        _put_tensor(value, *content)
    elif issubclass(type(value), np.ndarray):
        if value.flags.writeable:
            value[...] = content
    elif is_array(value):
        value.__setstate__(content.__getstate__())
    elif type(value) in (io.StringIO, io.BytesIO):
        value.seek(0)
        value.truncate()
        value.write(content[0])
        value.seek(content[1])
    elif (now := _attributes(value)) is not None:
        for name in now.keys() - content.keys() if type(value) is not _Variable else ():
            delattr(value, name)
        put_members(value, content)
    else:
        value.__setstate__(content)


def _put_tensor(tensor: Any, values: Any, requires_grad: bool) -> None:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        tensor.materialize(values.shape)
    with torch.inference_mode(tensor.is_inference()):
        if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
            tensor.detach().copy_(values)
        else:
            tensor.data = values.to(tensor.device)
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
