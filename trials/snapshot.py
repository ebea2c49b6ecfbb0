"""A snapshot of variables and all that they reach, which tells what has changed since.

Each object that can change gets a path, such as ``args.lr`` or ``history['loss']``. The same code
gives the same paths in any process. So a change can be pickled by itself, and put into the same
object of another process: objects that were one stay one, and what has not changed is not copied.
"""

from __future__ import annotations

import dis
import enum
import functools
import io
import itertools
import logging
import pickle
import random
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

# Past these sizes, an array or a container is checked by a fixed sample of its items.
FULL_BYTES = 64 << 20
FULL_ITEMS = 2_000
SAMPLE_ITEMS = 64
# The objects nearest to the variables come first, and those past this number are not watched.
MAX_OBJECTS = 20_000

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, PurePath, enum.Enum, range)
_UNWATCHED = (logging.Logger, logging.Handler)
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (
    f"{sysconfig.get_path('stdlib')}/",
    *(f"{_PACKAGE / name}/" for name in ("hpo", "trials", "observers", "storage")),
    str(_PACKAGE / "__"),
)


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's globals are the user's own, and neither a library's nor ours."""
    file = namespace.get("__file__")
    if namespace.get("__name__") == "__main__":
        return True
    return isinstance(file, str) and file.endswith(".py") and not _is_installed(file)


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
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return any(isinstance(kind, type) and issubclass(type(value), kind) for kind in found)


def is_generator(value: object) -> bool:
    """Of random numbers."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    is_system = type(value) is random.SystemRandom
    return (issubclass(type(value), kinds) and not is_system) or is_a(value, "torch", "Generator")


def is_array(value: object) -> bool:
    return (
        issubclass(type(value), np.ndarray)
        or is_a(value, "torch", "Tensor")
        or is_a(value, "pandas", "DataFrame", "Series", "Index")
    )


class Unsavable(Exception):
    """A change that pickle cannot hold. The message is the variable's path."""


@dataclass(frozen=True)
class _Variable:
    """A global or a closure's cell, as a container with one member. Its path starts with &."""

    name: str
    place: MutableMapping[str, Any] | CellType


@dataclass(eq=False)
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


class Snapshot:
    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        follow_globals: bool = True,
        skip: Callable[[object], bool] = lambda value: False,
    ) -> None:
        """``follow_globals`` adds the globals that the user's functions name, and their classes."""
        self.watched: dict[str, Watched] = {}
        self.functions: list[FunctionType] = []
        """The user's own, among what was reached."""
        self._follow_globals = follow_globals
        self._by_id: dict[object, Watched] = {}
        self._restored: set[str] = set()
        queue: deque[tuple[Any, str, object, Watched | None]]
        queue = deque((value, f":{name}", name, None) for name, value in roots.items())
        while queue and len(self.watched) < MAX_OBJECTS:
            value, path, name, parent = queue.popleft()
            if (known := self._by_id.get(_identity(value))) is None:
                if is_plain(value) or self._is_fixed(value) or skip(value):
                    continue
                while path in self.watched:
                    path += "'"
                known = self.watched[path] = Watched(value, path, parent)
                self._by_id[_identity(value)] = known
                known.size, known.members = _members(value)
                known.checksum = _checksum(value) if known.members is None else None
                queue.extend((*child, known) for child in self._children(known))
            known.names.add(name if is_plain(name) else None)

    def changes(self) -> list[Change]:
        found = []
        for watched in self.watched.values():
            if (before := watched.members) is None:
                if _checksum(watched.value) != watched.checksum:
                    found.append(Change(watched))
                continue
            size, now = _members(watched.value)
            assert now is not None
            updated = {k: v for k, v in now.items() if k not in before or not _same(before[k], v)}
            is_whole = (size, watched.size) == (len(now), len(before))
            if updated or size != watched.size:
                found.append(
                    Change(watched, updated if is_whole and before.keys() <= now.keys() else None)
                )
        return found

    def dumps(self, value: object) -> bytes:
        """A pickle in which each watched object is only named."""
        file = io.BytesIO()
        by_id = self._by_id

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: object) -> str | None:
                return by_id[id(thing)].path if id(thing) in by_id else None

        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        """Raises ``KeyError`` for a path that leads nowhere here."""
        watched = self.watched

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, path: str) -> Any:
                return watched[path].value

        return Unpickler(io.BytesIO(data)).load()

    def save(self, changes: Iterable[Change]) -> bytes:
        """For ``restore``. What an earlier ``restore`` has put back is saved again.

        A library's object that can't be saved is left out whole, as with a handle that it has made
        on first use. Anything else that can't be saved raises ``Unsavable``.
        """
        changed = {path: Change(self.watched[path]) for path in self._restored}
        changed |= {c.watched.path: c for c in changes if c.watched.path not in changed}
        with suppress(Exception):
            return self.dumps({path: _content(change) for path, change in changed.items()})
        left_out = set()
        for change in changed.values():
            try:
                self.dumps(_content(change))
            except Exception as error:
                if not (owners := list(filter(_is_librarys, _lineage(change.watched)))):
                    raise Unsavable(change.label) from error
                left_out.add(owners[-1])
        kept = {p: c for p, c in changed.items() if left_out.isdisjoint(_lineage(c.watched))}
        return self.dumps({path: _content(change) for path, change in kept.items()})

    def restore(self, data: bytes) -> list[str]:
        """Put saved changes into the objects that are here. Returns their paths."""
        contents = self.loads(data)
        targets = [self.watched[path].value for path in contents]
        for target, content in zip(targets, contents.values(), strict=True):
            _put(target, *content)
        self._restored |= contents.keys()
        return list(contents)

    def _is_fixed(self, value: object) -> bool:
        if issubclass(type(value), ModuleType):
            return not (self._follow_globals and is_users(vars(value)))
        if issubclass(type(value), type):
            return not (self._follow_globals and is_users_class(value))  # type: ignore[arg-type]
        return issubclass(type(value), _UNWATCHED)

    def _children(self, watched: Watched) -> Iterator[tuple[Any, str, object]]:
        value, path = watched.value, watched.path
        members = list((watched.members or {}).items())
        step = -(-len(members) // SAMPLE_ITEMS) if len(members) > FULL_ITEMS // 8 else 1
        is_container = issubclass(type(value), dict | list | tuple | deque)
        for index, (key, child) in list(enumerate(members))[:: step if is_container else 1]:
            if not is_plain(child):
                part = f"[{key if is_plain(key) else index!r}]" if is_container else f".{key}"
                yield child, path[1:] if type(value) is _Variable else path + part, key
        if type(value) is FunctionType:
            yield from self._variables_of(value)
        elif type(value) is functools.partial:
            yield (value.func, value.args, value.keywords), f"{path}.args", None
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
        names, modules = _names_in(code) if self._follow_globals else ([], [])
        for name in [*names, *(namespace if "globals" in names else ())]:
            if not name.startswith("__"):
                yield _Variable(name, namespace), f"&{namespace.get('__name__')}:{name}", name
        for name in modules:
            yield sys.modules.get(name), f":{name}", None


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


def _lineage(watched: Watched | None) -> Iterator[Watched]:
    """The object and those that hold it, up to its variable."""
    while watched:
        yield watched
        watched = None if type(watched.value) is _Variable else watched.parent


def _is_librarys(watched: Watched) -> bool:
    kind = type(watched.value)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or kind is _Variable or is_users_class(kind))


# Reading and writing each kind of object.


def _members(value: Any) -> tuple[int, dict[Any, Any] | None]:
    """How many members it has, and all or a sample of them."""
    kind = type(value)
    if issubclass(kind, list | tuple | deque):
        step = 1 if len(value) <= FULL_ITEMS else len(value) // SAMPLE_ITEMS
        return len(value), {at: value[at] for at in range(0, len(value), step)}
    if issubclass(kind, dict | set):
        items = dict.items(value) if issubclass(kind, dict) else zip(value, itertools.repeat(None))
        return len(value), dict(
            items if len(value) <= FULL_ITEMS else itertools.islice(items, SAMPLE_ITEMS)
        )
    found = None if is_array(value) or is_generator(value) else _attributes(value)
    return len(found or ()), found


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
    slots = [name for kind in type(value).__mro__ for name in _slots(kind)]
    found = None
    for name in ("__dict__", *slots):
        with suppress(Exception):
            member = object.__getattribute__(value, name)
            found = (found or {}) | (dict(member) if name == "__dict__" else {name: member})
    if found and is_a(value, "torch.utils.data", "DataLoader"):
        found.pop("_iterator", None)  # It holds persistent workers, which each process starts.
    return found


@functools.cache
def _slots(kind: type) -> list[str]:
    slots = vars(kind).get("__slots__", ())
    return [name for name in ([slots] if isinstance(slots, str) else slots) if name[:2] != "__"]


def sample_of(array: Any, size: int = 4096) -> np.ndarray[Any, Any]:
    """The same evenly spread items of an array, a tensor or a data frame, each time."""
    if is_a(array, "pandas", "DataFrame", "Series", "Index"):
        rows = max(size // max(array.size // max(len(array), 1), 1), 8)
        return np.asarray(array.take(np.arange(0, len(array), len(array) // rows or 1))).ravel()
    count = int(np.prod(array.shape, dtype=np.int64))
    # An odd step, so that the sample does not keep to one column.
    at = np.unravel_index(np.arange(0, count, (count // size) | 1), array.shape or (1,))
    sample = (array if array.shape else array.reshape(1))[at]
    if issubclass(type(array), np.ndarray):
        return np.asarray(sample).ravel()
    sample = sample.detach().cpu()
    return np.asarray((sample.double() if sample.is_floating_point() else sample).numpy())


def _checksum(value: Any) -> object:
    """It differs once the object has changed. ``None`` for one that shows nothing of its state."""
    with suppress(Exception):
        if is_array(value):
            return _array_checksum(value)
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
    return None


def _mark(value: Any, depth: int = 0) -> object:
    if type(value) is tuple and depth:
        return [_mark(item, depth - 1) for item in value[:SAMPLE_ITEMS]]
    if hasattr(type(value), "__next__"):
        return _checksum(value)
    return repr(value) if is_plain(value) else None


def _array_checksum(array: Any) -> object:
    sample = sample_of(array)
    text = repr(sample.tolist()).encode() if sample.dtype.hasobject else sample.tobytes()
    parts: list[object] = [tuple(array.shape), zlib.crc32(text)]
    if is_a(array, "torch", "Tensor"):
        with suppress(RuntimeError):  # A tensor from inference mode has no version.
            parts.append(array._version)  # noqa: SLF001
        if array.is_cpu and array.nbytes <= FULL_BYTES:
            with suppress(TypeError):
                parts.append(_sum_of_bits(array.detach().numpy()))
    elif is_a(array, "pandas", "DataFrame"):
        parts.append(repr(list(array.columns)))
        if array.size <= 10 * FULL_ITEMS:
            parts.append(repr(array.to_numpy().tolist()))
    elif array.nbytes <= FULL_BYTES:
        parts.append(_sum_of_bits(np.asarray(array)))
    return parts


def _sum_of_bits(array: np.ndarray[Any, Any]) -> int | None:
    if array.dtype.hasobject or array.itemsize not in (1, 2, 4, 8):
        return None
    return int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.get_state()
    return state if isinstance(state, tuple) else state.numpy()


def _content(change: Change) -> tuple[Any, bool]:
    """What ``_put`` needs, and whether that is only the updated members."""
    value = change.watched.value
    if change.updated is not None and not issubclass(type(value), list | deque | set):
        return change.updated, True
    if issubclass(type(value), list | deque | set):
        return list(value), False
    if issubclass(type(value), dict):
        return dict(value), False
    if is_generator(value):
        return generator_state(value), False
    if is_array(value):
        return (value.detach().cpu() if is_a(value, "torch", "Tensor") else value.copy()), False
    if type(value) in (io.StringIO, io.BytesIO):
        return (value.getvalue(), value.tell()), False
    if change.watched.members is not None:
        return _attributes(value), False
    if hasattr(value, "__setstate__"):  # The iterator of a list or a range.
        return value.__reduce__()[2], False
    raise TypeError(f"A {type(value).__name__} cannot be changed in place.")


def put_members(value: Any, members: Mapping[Any, Any]) -> None:
    """Set these items of a dict, or these attributes of an object."""
    for key, member in members.items():
        if type(value) is _Variable:
            if isinstance(value.place, CellType):
                value.place.cell_contents = member
            else:
                value.place[key] = member
        elif issubclass(type(value), dict):
            value[key] = member
        elif issubclass(type(value), type):
            if vars(value).get(key) is not member:
                setattr(value, key, member)
        elif any(key in _slots(kind) for kind in type(value).__mro__):
            object.__setattr__(value, key, member)
        else:
            vars(value)[key] = member


def _put(value: Any, content: Any, is_update: bool) -> None:
    if is_update:
        put_members(value, content)
    elif issubclass(type(value), list | deque | set | dict):
        value.clear()
        if isinstance(value, dict):
            put_members(value, content)
        else:
            (value.update if isinstance(value, set) else value.extend)(content)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = content
    elif isinstance(value, random.Random):
        value.setstate(content)
    elif is_generator(value):
        is_numpy = isinstance(value, np.random.RandomState)
        value.set_state(content if is_numpy else sys.modules["torch"].tensor(content))
    elif is_a(value, "torch", "Tensor"):
        if value.shape == content.shape:
            value.detach().copy_(content)
        else:
            value.data = content.to(value.device)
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
