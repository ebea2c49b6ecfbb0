"""A snapshot of variables and all that they reach, which tells what has changed since.

Each object that can change gets a path, such as ``args.lr`` or ``history['loss']``. The same code
gives the same paths in any process. So a change can be pickled by itself, and put into the same
object of another process: objects that were one stay one, and what has not changed is not copied.
"""

from __future__ import annotations

import dis
import functools
import io
import itertools
import logging
import pickle
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from .introspection import (
    instance_test,
    is_a,
    is_plain,
    is_standard,
    is_tensor,
    is_users,
    is_users_class,
    module_of,
    nested_code,
)
from .object_state import (
    FULL_ITEMS,
    SAMPLE_ITEMS,
    Change,
    ObjectState,
    Variable,
    Watched,
    bytes_of,
    checksum_of,
    has_the_same_members,
    is_same,
    members_of,
    put_state,
    state_of,
    with_new_tail,
)
from .properties import STATE_IN_C, PartsOf, parts_by_class

# The smallest arrays are read whole, up to this size in all. The others are checked by a fixed
# sample of their items, as is a container of more than FULL_ITEMS.
FULL_BYTES = 64 << 20
# The objects nearest to the variables come first, and those past this number are not watched.
MAX_OBJECTS = 20_000
_Found = tuple[Any, str, object, "Watched | None"]
"""An object, its path, its name, and what holds it."""

_LOWEST_ADDRESS = 1 << 32
_EMPTY = ()  # There is only one, so it belongs to no variable.
CONTAINERS = frozenset({dict, OrderedDict, set, list})
"""Most of a model's objects are empty ones of these, for its hooks. They get a quicker way."""
_UNWATCHED = (logging.Logger, logging.Handler)
_is_scripted = instance_test("torch.jit.ScriptModule")
_parts_in_c = parts_by_class(STATE_IN_C)


class Unsavable(Exception):
    """A change that pickle cannot hold. The message is the variable's path."""


class _Pickler(pickle.Pickler):
    """A named object becomes its path. So does its address, since ``id(p)`` is a common key."""

    def __init__(
        self,
        file: io.BytesIO,
        paths: dict[int, str],
        named: Mapping[str, Any],
        reduce: Callable[[Any], Any],
    ) -> None:
        self._paths, self._named, self._reduce = paths, named, reduce
        self.number_keys: set[int] = set()
        """The first key of each dict that has integers as keys."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, thing: object) -> str | tuple[str, str] | None:
        if type(thing) is dict and thing and type(key := next(iter(thing))) is int:
            self.number_keys.add(key)
        if type(thing) is not int:
            return self._paths.get(id(thing))
        if thing in self._paths:
            return "id", self._paths[thing]
        return self._data_pointers.get(thing) if thing >= _LOWEST_ADDRESS else None

    @functools.cached_property
    def _data_pointers(self) -> dict[int, tuple[str, str]]:
        found: dict[int, tuple[str, str]] = {}
        for path, thing in self._named.items():
            with suppress(Exception):  # It is lazy or sparse.
                found |= {thing.data_ptr(): ("data_ptr", path)} if is_tensor(thing) else {}
        return found

    def reducer_override(self, thing: object) -> Any:
        return self._reduce(thing)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, named: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._named = named

    def persistent_load(self, name: str | tuple[str, str]) -> Any:
        if isinstance(name, str):
            return self._named[name]
        return id(self._named[name[1]]) if name[0] == "id" else self._named[name[1]].data_ptr()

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
        shared: Mapping[str, Any] | None = None,
        skip: Callable[[object], bool] = lambda value: False,
        limit: int = MAX_OBJECTS,
        hidden_parts: PartsOf = _parts_in_c,
    ) -> None:
        """``follow_globals`` adds the globals that the user's functions name, and their classes.

        Given ``shared`` roots, such as the objective, those and the globals are watched as data
        that all trials share. What ``skip`` picks is not watched, but a change may still refer to
        it. ``hidden_parts`` gives further objects to watch, also for what is skipped.
        """
        self.watched: dict[str, Watched] = {}
        self.functions: list[FunctionType] = []
        """The user's own, among what was reached."""
        self._follow_globals, self._skip, self._hidden_parts = follow_globals, skip, hidden_parts
        self._by_id: dict[object, Watched] = {}
        self._named: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        # The objects that count as changed from now on, with the keys if only those were set.
        self._touched: dict[str, dict[Any, None] | None] = {}
        self._globals: list[_Found] = []  # Those that were reached, and not followed.
        self._walk(_found(roots), limit)
        self.own = dict(self.watched)
        """What ``roots`` reach, as opposed to ``shared`` alone."""
        if shared:
            self._follow_globals = True
            self._walk([*_found(shared), *self._globals], len(self.own) + MAX_OBJECTS, True)
        # A tensor counts its changes in place, so a sample is enough for one that holds data.
        _take_checksums(self.own.values(), largest_shared_tensor=1 << 20)
        rest = itertools.islice(self.watched.values(), len(self.own), None)
        _take_checksums(rest, largest_shared_tensor=4096)

    def _walk(self, found: Iterable[_Found], limit: int, is_shared: bool = False) -> None:
        queue = deque(found)
        while queue and len(self.watched) < limit:
            value, path, name, parent = item = queue.popleft()
            kind, identity = type(value), _identity(value)
            is_empty = kind in CONTAINERS and not value
            if (known := self._by_id.get(identity)) is None:
                if identity in self._paths or not (is_empty or self._is_followed(item)):
                    continue
                path = self.name(value, path)
                for key, part in () if is_empty else self._hidden_parts(value).items():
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

    def _is_followed(self, item: _Found) -> bool:
        if is_plain(value := item[0]) or value is _EMPTY:
            return False
        if not self._follow_globals and _is_global(value):
            self._globals.append(item)
            return False
        return not issubclass(type(value), type) or is_users_class(value)

    def name(self, value: object, path: str) -> str:
        """Have pickles refer to the object by a path, in place of copying it. Returns that path."""
        if (known := self._paths.get(key := id(value))) is not None:
            return known
        while path in self._named:
            path += "'"
        self._paths[key], self._named[path] = path, value
        return path

    def reaches(self, value: object) -> bool:
        """Also if it is skipped."""
        return id(value) in self._paths

    def changes(self) -> list[Change]:
        found = []
        for watched in self.watched.values():
            if watched.kind in CONTAINERS and not (watched.size or watched.value):
                continue
            if (before := watched.members) is None:
                if checksum_of(watched.value, watched.is_sampled) != watched.checksum:
                    found.append(Change(watched))
            elif not has_the_same_members(watched, before):
                size, now = members_of(watched.value)
                if now is None:  # It has made its handle on first use, as LightGBM's Dataset does.
                    continue
                updated = {
                    k: v for k, v in now.items() if k not in before or not is_same(before[k], v)
                }
                is_whole = (size, watched.size) == (len(now), len(before))
                # The order of a dict's keys is state too, as in a buffer that drops its oldest.
                is_ordered = is_whole and issubclass(watched.kind, dict)
                is_reordered = is_ordered and not all(map(is_same, before, now))
                is_new = size != watched.size or type(watched.value) is not watched.kind
                if updated or is_new or is_reordered:
                    is_update = is_whole and not is_reordered and before.keys() <= now.keys()
                    found.append(Change(watched, updated if is_update else None))
        return found

    def dumps(self, value: object) -> bytes:
        """A pickle in which each watched object is only named."""
        file = io.BytesIO()
        (pickler := _Pickler(file, self._paths, self._named, self.reduce)).dump(value)
        addresses = {key for key in pickler.number_keys if key >= _LOWEST_ADDRESS}
        if addresses and addresses & pickler.memo.copy().keys():
            raise pickle.PicklingError("a key is the id() of an object that the loop has made")
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        """Raises ``KeyError`` for a path that leads nowhere here."""
        return _Unpickler(data, self._named).load()

    def reduce(self, thing: Any) -> Any:
        """How to pickle a new object, as ``__reduce__`` says it; or ``NotImplemented``."""
        return NotImplemented

    def contents(self, changes: Iterable[Change]) -> dict[str, ObjectState]:
        """What ``put`` needs, by path. What ``touch`` was told of is included."""
        changed = {change.watched.path: change for change in changes}
        for change in list(changed.values()):
            # One item of a long list has changed, so those that are not watched may have too.
            for holder in lineage(change.watched.parent):
                if holder.is_sampled:
                    changed[holder.path] = Change(holder)
        for path, keys in self._touched.items():
            watched = self.watched[path]
            updated = changed[path].updated if path in changed else {}
            if keys is None or updated is None:
                changed[path] = Change(watched)
            elif keys.keys() - updated.keys():
                now = members_of(watched.value)[1] or {}
                kept = None if keys.keys() - now.keys() else {k: now[k] for k in keys} | updated
                changed[path] = Change(watched, kept)
        return {path: state_of(change) for path, change in changed.items()}

    def touch(self, contents: Mapping[str, ObjectState]) -> None:
        """These count as changed from now on, even where they are as the snapshot found them."""
        for path, content in contents.items():
            if content.is_update and (keys := self._touched.get(path, {})) is not None:
                self._touched[path] = keys | dict.fromkeys(content.value)
            else:
                self._touched[path] = None

    def put(self, contents: Mapping[str, ObjectState]) -> Callable[[], None]:
        """Change the objects that are here. Returns a function that undoes it."""
        before = [(self.watched[path], state_of(Change(self.watched[path]))) for path in contents]
        touched = dict(self._touched)
        for watched, _ in before:
            put_state(watched.value, with_new_tail(watched, contents[watched.path]))
        self.touch(contents)

        def undo() -> None:
            self._touched = touched
            for watched, content in before:
                put_state(watched.value, content)

        return undo

    def revert(self) -> None:
        """Give variables, attributes and containers the members that they had. Arrays stay."""
        for watched in (change.watched for change in self.changes()):
            if (members := watched.members) is not None and len(members) == watched.size:
                is_sequence = issubclass(watched.kind, list | deque)
                put_state(watched.value, ObjectState(members.values() if is_sequence else members))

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

    def restore(self, data: bytes, *, but: Container[str] = ()) -> list[str]:
        """Put saved changes into the objects that are here. Returns their paths."""
        contents = {path: each for path, each in self.loads(data).items() if path not in but}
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
        if _is_scripted(value):  # It keeps its tensors out of Python's sight.
            members += value.state_dict(keep_vars=True).items()
        hides_attributes = is_container or watched.members is None
        if hides_attributes and is_users_class(type(value)) and type(value).__dictoffset__:
            yield object.__getattribute__(value, "__dict__"), f"{path}.__dict__", None
        for index, (key, child) in list(enumerate(members))[::step]:
            if type(child) in CONTAINERS or not is_plain(child):
                is_lasting = key < _LOWEST_ADDRESS if type(key) is int else is_plain(key)
                part = f"[{key if is_lasting else index!r}]" if is_container else f".{key}"
                yield child, path[1:] if type(value) is Variable else path + part, key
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
        elif type(value) is not Variable:
            is_class = issubclass(type(value), type)
            for kind in value.__bases__ if is_class else [type(value)]:
                yield kind, f"{module_of(kind)}:{kind.__qualname__}", None

    def _variables_of(self, function: FunctionType) -> Iterator[tuple[Any, str, object]]:
        code, namespace = function.__code__, function.__globals__
        place = f"{function.__module__}.{function.__qualname__}"
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield Variable(name, cell), f"&{place}:{name}", name
        if not is_users(namespace):
            return
        self.functions.append(function)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for index, default in enumerate(defaults):
            yield default, f"{place}:{function.__name__}.defaults[{index}]", None
        names, modules = _names_in(code)
        for name in [*names, *(namespace if "globals" in names else ())]:
            if not name.startswith("__"):
                yield Variable(name, namespace), f"&{namespace.get('__name__')}:{name}", name
        for name in modules:
            yield sys.modules.get(name), f":{name}", None


def _take_checksums(objects: Iterable[Watched], *, largest_shared_tensor: int) -> None:
    """The limit is on the bytes that are read whole."""
    sizes = [(bytes_of(each.value), each) for each in objects if each.members is None]
    # Data frames come last, since they are seldom edited.
    sizes.sort(key=lambda pair: (is_a(pair[1].value, "pandas", "DataFrame"), pair[0]))
    total = 0
    for size, watched in sizes:
        is_large = size > largest_shared_tensor and is_tensor(watched.value)
        is_data = is_large and is_shared(watched)
        total += 0 if is_data else size
        watched.is_sampled = is_data or total > FULL_BYTES
        watched.checksum = checksum_of(watched.value, watched.is_sampled)


def is_shared(watched: Watched) -> bool:
    return any(each.is_shared for each in lineage(watched))


def _found(roots: Mapping[str, Any]) -> list[_Found]:
    return [(value, f":{name}", name, None) for name, value in roots.items()]


def _is_global(value: Any) -> bool:
    """One of the user's global variables, modules or top-level classes."""
    if issubclass(type(value), type):
        return is_users_class(value) and "<locals>" not in value.__qualname__
    if issubclass(type(value), ModuleType):
        return is_users(vars(value))
    is_named = type(value) is Variable and not isinstance(value.place, CellType)
    return is_named and "__builtins__" in value.place


def _is_fixed(value: Any) -> bool:
    is_module = issubclass(type(value), ModuleType)
    return not is_users(vars(value)) if is_module else issubclass(type(value), _UNWATCHED)


@functools.cache
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that it names, and the modules that it imports."""
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
    names = {s.argval for s in steps if s.opname.endswith("_GLOBAL") or s.opname == "LOAD_NAME"}
    return sorted(names), [s.argval for s in steps if s.opname == "IMPORT_NAME"]


def _identity(value: object) -> object:
    return (id(value.place), value.name) if type(value) is Variable else id(value)


def lineage(watched: Watched | None) -> Iterator[Watched]:
    """The object and those that hold it, up to its variable."""
    while watched:
        yield watched
        watched = None if type(watched.value) is Variable else watched.parent


def _is_librarys(watched: Watched) -> bool:
    kind = type(watched.value)
    return not (is_standard(kind) or kind is Variable or is_users_class(kind))
