"""Readings of a clock, such as ``start = time.time()``, which a resume moves forward.

A checkpoint holds each one's age. So a trial that measures or limits its own time counts all of its
training, and none of the time for which it was paused. A clock's value can look like any other
number. So a reading is known by two facts: the code assigns a clock's value to that name, and the
value is one that the clock has had during this trial.
"""

from __future__ import annotations

import ast
import operator
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..context import TrialContext, current_context
from ..introspection import is_users, is_users_class, nested_code
from ..object_state import Variable, members_of, put_members
from ..snapshot import Snapshot, is_shared
from ..syntax import called, name_of, nodes_of_file
from . import frames

_OF_TIME = ("time", "monotonic", "perf_counter")
_CLOCKS: dict[Any, type] = {
    **{getattr(time, name): float for name in _OF_TIME},
    **{getattr(time, f"{name}_ns"): int for name in _OF_TIME},
    datetime.now: datetime,
    datetime.utcnow: datetime,
}
_CLOCK_NAMES = {"default_timer", *(clock.__name__ for clock in _CLOCKS)}
_SCALINGS = {ast.Mult: operator.mul, ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv}
_TO_TEXT = ("str", "int", "round", "format", "strftime", "fromtimestamp")
_MEASURING = re.compile("(?i)time|since|elapsed")
_SHOWING = ("print", "write", "debug", "info", "warning")
_RESULT = "<returned>"
_OUTSIDE_RUNNER = TrialContext()  # There, a trial is as old as the process.


class _Clock(NamedTuple):
    read: Callable[..., Any]
    kind: type
    """That of the readings: ``int``, ``float`` or ``datetime``."""
    factor: float = 1
    """By which the code multiplies its value, as for milliseconds."""
    is_deadline: bool = False
    """Whether the code adds something to its value, which may then lie in the future."""

    def age_of(self, value: Any) -> float:
        """In seconds."""
        return float((self._now(value) - value) / self.second)

    def with_age(self, seconds: float, like: Any) -> Any:
        age = seconds * self.second
        return self._now(like) - (round(age) if self.kind is int else age)

    @property
    def second(self) -> Any:
        if self.kind is datetime:
            return timedelta(seconds=1)
        return self.factor * (10**9 if self.read.__name__.endswith("_ns") else 1)

    def _now(self, like: Any) -> Any:
        if self.kind is datetime:
            return datetime.now(like.tzinfo) if like.tzinfo else self.read()
        return self.kind(self.read() * self.factor)


class _Reading(NamedTuple):
    place: str
    value: Any
    clock: _Clock
    name: Any
    write: Callable[[dict[Any, Any]], None]


_assigned: WeakKeyDictionary[CodeType, dict[str, _Clock]] = WeakKeyDictionary()


class ClockReadings:
    """Those in the functions that a trial is in, and in the objects that a snapshot watches."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._context = current_context() or _OUTSIDE_RUNNER
        stack = list(frames.frames_of_trial(is_users))
        # An object that all trials share may hold the whole study's deadline.
        holders = {
            each.path: each.value
            for each in snapshot.watched.values()
            if (each.size or is_users_class(each.kind))
            and (each.kind is Variable or not is_shared(each))
        }
        for frame in stack:
            for name, value in frames.read(frame).items():
                may_hold = type(value) is dict or is_users_class(type(value))
                if may_hold and not snapshot.reaches(value):
                    holders[f"{frame.f_code.co_qualname}:{name}"] = value
        kinds = {base for each in holders.values() for base in type(each).__mro__}
        by_class = {kind: _assigned_by_class(kind) for kind in filter(is_users_class, kinds)}
        names = _assigned_by(snapshot.functions)
        for more in [*(_assigned_in(f.f_code, f.f_globals) for f in stack), *by_class.values()]:
            names |= more
        names.pop(_RESULT, None)
        self._members = []
        for path, holder in holders.items() if names else ():
            # A method may take its first reading only later.
            later = (name for kind in type(holder).__mro__ for name in by_class.get(kind, ()))
            for name in names.keys() & {*(members_of(holder)[1] or ()), *later}:
                self._members.append((f"{path}.{name}", holder, name, names[name]))

    def state_dict(self) -> dict[str, float]:
        ages, oldest = {}, time.monotonic() - self._context.began + 0.01  # Clocks may drift apart.
        for place, value, clock, _, _ in self._found():
            age, rounding = clock.age_of(value), 1 / clock.second if clock.kind is int else 0.01
            if age <= oldest + rounding and (age >= -rounding or clock.is_deadline):
                ages[place] = age
        return ages

    def load_state_dict(self, ages: Mapping[str, float]) -> None:
        for place, value, clock, name, write in self._found():
            if place in ages:
                write({name: clock.with_age(ages[place], value)})
                self._context.began = min(self._context.began, time.monotonic() - ages[place] - 1)

    def _found(self) -> list[_Reading]:
        found = []
        for place, holder, name, clock in self._members:
            value = (members_of(holder)[1] or {}).get(name)
            found.append(_Reading(place, value, clock, name, partial(put_members, holder)))
        for frame in reversed(list(frames.frames_of_trial(is_users))):
            own = _assigned_in(frame.f_code, frame.f_globals)
            # A function may have been given its caller's reading, under another name.
            given = {id(each.value): each.clock for each in found}
            for name, value in frames.read(frame).items() if own or given else ():
                if known := own.get(name) or given.get(id(value)):
                    place = f"{frame.f_code.co_qualname}:{name}"
                    found.append(_Reading(place, value, known, name, partial(frames.write, frame)))
        return [each for each in found if type(each.value) is each.clock.kind]


def _assigned_by(things: Iterable[Any]) -> dict[str, _Clock]:
    """By the functions among these, and those inside them."""
    return {
        name: clock
        for function in things
        if type(function) is FunctionType
        for code in nested_code(function.__code__)
        for name, clock in _assigned_in(code, function.__globals__).items()
    }


def _assigned_by_class(kind: type) -> dict[str, _Clock]:
    """By its methods, and by a dataclass's ``default_factory`` if the file measures time by it."""
    found = _assigned_by(vars(kind).values())
    for name, field in vars(kind).get("__dataclass_fields__", {}).items():
        if clock := _as_clock(field.default_factory):
            nodes = nodes_of_file(getattr(sys.modules.get(kind.__module__), "__file__", ""))
            found |= {name: clock} if nodes and name in _measured_from(nodes[0]) else {}
    return found


def _assigned_in(code: CodeType, namespace: Mapping[str, Any]) -> dict[str, _Clock]:
    """The variables, attributes and keys to which it assigns a reading, and its ``_RESULT``."""
    if (found := _assigned.get(code)) is not None:
        return found
    found = _assigned[code] = {}
    # Most functions name no clock, and then their file is not parsed.
    if not any(name in _CLOCK_NAMES or _as_clock(namespace.get(name)) for name in code.co_names):
        return found
    lines, nodes = {line for *_, line in code.co_lines()}, nodes_of_file(code.co_filename)
    own: list[Any] = [node for node in nodes if getattr(node, "lineno", -1) in lines]
    for node in sorted(own, key=lambda each: each.lineno):
        for name, value in _bindings(node):
            if type(name) is str and (clock := _clock_of(value, found, namespace)):
                found[name] = clock
    for name in found.keys() - _measured_from(nodes[0]) if found else ():
        del found[name]
    return found


def _clock_of(
    node: ast.AST | None, known: Mapping[str, _Clock], namespace: Mapping[str, Any]
) -> _Clock | None:
    """The clock of which the expression is a reading. ``known`` has the names that hold one."""
    inner = partial(_clock_of, known=known, namespace=namespace)
    match node:
        case ast.BinOp(left, ast.Add(), right) if clock := inner(left) or inner(right):
            return clock._replace(is_deadline=True)
        case ast.BinOp(ast.Constant() as by, ast.Mult() as how, each):
            return inner(ast.BinOp(each, how, by)) if type(each) is not ast.Constant else None
        case ast.BinOp(each, how, ast.Constant(int(by) | float(by))) if clock := inner(each):
            if scale := _SCALINGS.get(type(how)):
                factor = clock.factor * by if scale is operator.mul else clock.factor / by
                return clock._replace(factor=factor, kind=type(scale(clock.kind(1), by)))
        case ast.Call(ast.Name("int" | "round"), [each]) if clock := inner(each):
            return clock._replace(kind=int)
        case ast.Call(ast.Attribute(each, "timestamp")) if inner(each):
            return _as_clock(time.time)
        case ast.Call(function):
            return _as_clock(_global_value(function, namespace))
    return known.get(str(name_of(node)))


def _as_clock(function: Any) -> _Clock | None:
    """One of the standard library's, or a function of the user's that returns a reading."""
    if type(function) is FunctionType and is_users(function.__globals__):
        return _assigned_in(function.__code__, function.__globals__).get(_RESULT)
    is_clock = type(function) is BuiltinFunctionType and function in _CLOCKS
    return _Clock(function, _CLOCKS[function]) if is_clock else None


def _bindings(node: ast.AST) -> Iterator[tuple[object, ast.AST | None]]:
    if isinstance(node, ast.Dict):
        yield from zip((getattr(key, "value", 0) for key in node.keys), node.values, strict=True)
    elif isinstance(node, ast.Return | ast.Lambda):
        yield _RESULT, node.value if isinstance(node, ast.Return) else node.body
    elif isinstance(node, ast.keyword):
        yield node.arg, node.value
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(map(name_of, target.elts), node.value.elts, strict=False)
            else:
                yield name_of(target), node.value


def _global_value(node: ast.AST, namespace: Mapping[str, Any]) -> Any:
    """What a name stands for, or an attribute of a module or of ``datetime``."""
    if isinstance(node, ast.Name):  # The function may import the module itself.
        return namespace.get(node.id, sys.modules.get(node.id))
    if isinstance(node, ast.Attribute):
        owner = _global_value(node.value, namespace)
        if owner is datetime:
            return getattr(owner, node.attr, None)
        return vars(owner).get(node.attr) if type(owner) is ModuleType else None
    return None


@lru_cache(maxsize=8)
def _measured_from(tree: ast.AST) -> set[object]:
    """The names that a file measures time by. One that may name a folder has to stay as it is."""
    measured: set[object] = {_RESULT}
    in_texts: set[object] = set()
    pending = [(tree, False)]
    for node, is_shown in pending:  # It grows on the way.
        function = called(node) if isinstance(node, ast.Call) else ""
        parts = list(ast.iter_child_nodes(node))
        pending += [(part, is_shown or function in _SHOWING) for part in parts]
        names = map(name_of, [*parts, getattr(getattr(node, "func", None), "value", None)])
        is_format = isinstance(getattr(node, "op", None), ast.Mod)
        if isinstance(node, ast.FormattedValue) or is_format or function in _TO_TEXT:
            in_texts.update(() if is_shown else names)
        elif isinstance(node, ast.BinOp | ast.Compare) or _MEASURING.search(function):
            measured.update(names)
    return measured - in_texts
