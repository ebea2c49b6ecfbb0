"""Listing the variables that outlive a trial: globals, closures, attributes and their entries.

It runs none of the user's code, and lists none of the attributes that a library gives its objects.
"""

from __future__ import annotations

import functools
import inspect
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from optuna import Study

from .marks import MOST_ITEMS, is_model
from .user_code import is_users_file, users_modules

_MOST_OF_SCRIPT, _MOST_OF_OTHERS = 400, 150
_MOST_ENTRIES = 64
_MOST_DEPTH = 4


class Variable(NamedTuple):
    place: str
    """The same before and after a trial."""
    label: str
    """For the user, such as ``stopper.best``."""
    key: str
    """As ``source_accesses`` spells it: ``name``, ``.attribute`` or ``container[]``."""
    owner: Variable | None
    value: Any
    is_repeat: bool = False
    """Its value has been listed under another name, with its parts."""


def variables(callables: Sequence[object]) -> Iterator[Variable]:
    """Breadth first, and only so many: the script's own, and then those of its other modules."""
    main, *others = [*users_modules().values()] or [ModuleType("")]
    held = [
        Variable(f"<{index}>", _name_of(each), "", None, each)
        for index, each in enumerate(callables)
    ]
    seen: set[int] = set()
    own = [*_globals([main]), *held][-_MOST_OF_SCRIPT // 2 :]
    for roots, most in ((iter(own), _MOST_OF_SCRIPT), (_globals(others), _MOST_OF_OTHERS)):
        pending = deque((root, 0) for root in islice(roots, most))
        room = most - len(pending)
        while pending:
            variable, depth = pending.popleft()
            if type(variable.value) in (int, float, str, bool, type(None)):
                yield variable
            elif id(variable.value) in seen:
                yield variable._replace(is_repeat=True)
            else:
                seen.add(id(variable.value))
                yield variable
                if depth < _MOST_DEPTH and room > 0:
                    with suppress(Exception):  # Another thread may be changing it.
                        parts = [(part, depth + 1) for part in _parts(variable)]
                        pending += parts
                        room -= len(parts)


def codes_of(function: Any, depth: int = 0) -> Iterator[CodeType]:
    """The code that calling it runs first, through partials, instances and decorators."""
    if isinstance(function, FunctionType):
        yield function.__code__
        inner: list[Any] = [
            value for _, value in _cells(function) if isinstance(value, FunctionType)
        ]
    elif isinstance(function, MethodType):
        inner = [function.__func__]
    elif isinstance(function, functools.partial):
        inner = [function.func]
    else:
        inner = [inspect.getattr_static(type(function), "__call__", None)]
    for each in inner if depth < _MOST_DEPTH else ():
        yield from codes_of(each, depth + 1)


def _globals(modules: Iterable[ModuleType]) -> Iterator[Variable]:
    for module in modules:
        for name, value in list(vars(module).items()):
            if not name.startswith("__") and _may_hold_state(value):
                yield Variable(f"{module.__name__}:{name}", name, name, None, value)


def _may_hold_state(value: Any) -> bool:
    """Imports, and most functions, take none of the room."""
    if type(value) is FunctionType:
        return bool(value.__closure__ or value.__defaults__ or vars(value))
    if _makes_classes(type(value)):
        return _is_users(value)
    return not issubclass(type(value), ModuleType | BuiltinFunctionType)


def _parts(owner: Variable) -> Iterator[Variable]:
    value, kind = owner.value, type(owner.value)

    def local(name: str, part: Any) -> Variable:
        return Variable(f"{owner.place}/{name}", name, name, None, part)

    def entry(step: str, key: str, part: Any) -> Variable:
        return Variable(owner.place + step, owner.label + step, key, owner, part)

    if issubclass(kind, dict):
        for name, part in islice(reversed(dict.items(value)), _MOST_ENTRIES):
            if type(name) in (str, int):
                yield entry(f"[{name!r}]", f".{name}" if type(name) is str else "[]", part)
    elif kind in (list, tuple) and len(value) <= MOST_ITEMS:
        yield from (entry(f"[{index}]", "[]", part) for index, part in enumerate(value))
    elif kind is MethodType:
        yield local(_name_of(value.__self__), value.__self__)
    elif kind is functools.partial:
        yield local(_name_of(value.func), value.func)
        names = inspect.signature(value.func).parameters
        for name, part in (*zip(names, value.args, strict=False), *value.keywords.items()):
            yield local(name, part)
    elif kind is FunctionType and (is_users_file(value.__code__.co_filename) or vars(value)):
        code = value.__code__
        names_back = reversed(code.co_varnames[: code.co_argcount])
        defaults = zip(names_back, reversed(value.__defaults__ or ()), strict=False)
        if is_users_file(code.co_filename):
            yield from (local(*pair) for pair in (*_cells(value), *defaults))
        yield from (entry(f".{name}", f".{name}", part) for name, part in vars(value).items())
    else:
        yield from (entry(f".{name}", f".{name}", part) for name, part in _users_attributes(value))


def _users_attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    others: tuple[str, ...] = ("__",)
    if issubclass(kind, Study):
        others = ("_", "study_name", "sampler", "pruner")
    elif not (
        kind in (Namespace, SimpleNamespace) or _is_users(value if _makes_classes(kind) else kind)
    ):
        return
    elif is_model(value):
        others = ("__", "_modules", "_parameters", "_buffers")  # Its mark covers its weights.
    yield from (pair for pair in _attributes(value) if not pair[0].startswith(others))


def _makes_classes(kind: type) -> bool:
    return issubclass(kind, type)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    with suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for name in vars(type(value)).get("__slots__", ()):
        with suppress(AttributeError):
            yield name, object.__getattribute__(value, name)


def _cells(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return type(module) is ModuleType and vars(module).get("__file__") in users_modules()


def _name_of(value: Any) -> str:
    is_named = type(value) is FunctionType or _makes_classes(type(value))
    return str(value.__name__ if is_named else type(value).__name__)
