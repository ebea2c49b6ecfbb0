"""Readings of a clock, such as ``start = time.time()``, which a resume moves forward.

A checkpoint holds each one's age. So a trial that measures or limits its own time counts all of its
training, and none of the time for which it was paused. A reading is known by the statement that
assigns it, since a clock's value can look like any other number.
"""

from __future__ import annotations

import ast
import builtins
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..introspection import is_users, is_users_class, nested_code
from ..object_state import Variable, members_of, put_members
from ..snapshot import Snapshot, is_shared
from ..syntax import called, name_of
from . import frames

Clock = Callable[..., Any]

_OF_TIME = ("time", "monotonic", "perf_counter", "process_time")
_CLOCKS: list[Clock] = [getattr(time, name + unit) for name in _OF_TIME for unit in ("", "_ns")]
_CLOCKS += [datetime.now, datetime.utcnow]
_CLOCK_NAMES = {"default_timer", *(clock.__name__ for clock in _CLOCKS)}


class _Origin(NamedTuple):
    """The clock that a name's value comes from."""

    clock: Clock
    is_only_one: bool
    """Not after ``seconds = time.time() - seconds``."""

    def read(self, like: Any) -> Any:
        zone = getattr(like, "tzinfo", None)
        return datetime.now(zone) if zone else self.clock()

    def has_given(self, value: Any) -> bool:
        """Before its first reading, a variable may hold ``None`` or 0."""
        if not (type(value) in (int, float, datetime) and value):
            return False
        if type(now := self.read(value)) is not type(value):
            return False
        return self.is_only_one or type(value) is datetime or abs(now - value) < now / 2


class _Assigned(NamedTuple):
    """The names to which some code assigns a reading."""

    variables: dict[object, _Origin]
    members: dict[object, _Origin]


class _Reading(NamedTuple):
    place: str
    value: Any
    source: _Origin
    name: Any
    write: Callable[[dict[Any, Any]], None]


_assigned: WeakKeyDictionary[CodeType, _Assigned] = WeakKeyDictionary()


class ClockReadings:
    """Those in the functions that a trial is in, and in the objects that a snapshot watches."""

    def __init__(self, snapshot: Snapshot) -> None:
        variables, members = _Assigned({}, {})
        stack = list(_frames_of_trial())
        # An object that all trials share may be timing the whole study.
        holders = {
            each.path: each.value
            for each in snapshot.watched.values()
            if each.size and (type(each.value) is Variable or not is_shared(each))
        }
        for frame in stack:
            for name, value in frames.read(frame).items():
                if is_users_class(type(value)) and not snapshot.reaches(value):
                    holders[f"{frame.f_code.co_qualname}:{name}"] = value
        kinds = {base for each in holders.values() for base in type(each).__mro__}
        methods = [m for kind in filter(is_users_class, kinds) for m in vars(kind).values()]
        codes = [(frame.f_code, frame.f_globals) for frame in stack]
        for function in (f for f in [*snapshot.functions, *methods] if type(f) is FunctionType):
            codes += [(code, function.__globals__) for code in nested_code(function.__code__)]
        for code, namespace in codes:
            found = _assigned_in(code, namespace)
            variables |= {n: s for n, s in found.variables.items() if n not in code.co_varnames}
            members |= found.members
        self._members = [
            (f"{path}.{key}", holder, key, source)
            for path, holder in holders.items()
            for key, source in (variables if type(holder) is Variable else members).items()
            if key in (members_of(holder)[1] or ())
        ]

    def state_dict(self) -> dict[str, float]:
        ages = {r.place: r.source.read(r.value) - r.value for r in self._readings()}
        return {p: a.total_seconds() if type(a) is timedelta else a for p, a in ages.items()}

    def load_state_dict(self, ages: Mapping[str, float]) -> None:
        for place, value, source, name, write in self._readings():
            if place in ages:
                age = timedelta(seconds=ages[place]) if type(value) is datetime else ages[place]
                write({name: source.read(value) - age})

    def _readings(self) -> list[_Reading]:
        found = []
        for place, holder, key, source in self._members:
            if source.has_given(value := (members_of(holder)[1] or {}).get(key)):
                found.append(_Reading(place, value, source, key, partial(put_members, holder)))
        for frame in reversed(list(_frames_of_trial())):
            own = _assigned_in(frame.f_code, frame.f_globals).variables
            # A function may have been given its caller's reading, under another name.
            given = {id(each.value): each.source for each in found}
            for name, value in frames.read(frame).items() if own or given else ():
                if (known := own.get(name) or given.get(id(value))) and known.has_given(value):
                    place, write = (
                        f"{frame.f_code.co_qualname}:{name}",
                        partial(frames.write, frame),
                    )
                    found.append(_Reading(place, value, known, name, write))
        return found


def _frames_of_trial() -> Iterator[FrameType]:
    """The user's own, from the innermost to the objective's."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame and frame.f_globals.get("__name__") != "trialyard.hpo.worker.run_trial":
        if is_users(frame.f_globals):
            yield frame
        frame = frame.f_back


def _assigned_in(code: CodeType, namespace: Mapping[str, Any]) -> _Assigned:
    if (found := _assigned.get(code)) is not None:
        return found
    found = _assigned[code] = _Assigned({}, {})
    # Most functions name no clock, and then their file is not parsed.
    if not any(name in _CLOCK_NAMES or _is_clock(namespace.get(name)) for name in code.co_names):
        return found

    def names_like(node: ast.AST | None) -> dict[object, _Origin]:
        return found.variables if isinstance(node, ast.Name) else found.members

    def clock_of(node: ast.AST | None) -> Clock | None:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):  # A deadline.
            return clock_of(node.left) or clock_of(node.right)
        if isinstance(node, ast.Call):
            function: Clock = _global_value(node.func, namespace)
            return function if _is_clock(function) else None
        source = names_like(node).get(name_of(node))
        return source.clock if source else None

    lines, everywhere = {line for *_, line in code.co_lines() if line}, frames.nodes_of_file(code)
    nodes: list[Any] = [node for node in everywhere if getattr(node, "lineno", None) in lines]
    others = {node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    statements = (node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign))
    for statement in sorted(statements, key=lambda each: each.lineno):
        for target, value in _pairs(statement):
            if (clock := clock_of(value)) and _is_measured_from(name_of(target), everywhere):
                names_like(target)[name_of(target)] = _Origin(clock, is_only_one=True)
            if clock or (isinstance(value, ast.Constant) and not value.value):
                others.discard(target)
    for target in others:
        if source := names_like(target).get(name_of(target)):
            names_like(target)[name_of(target)] = source._replace(is_only_one=False)
    return found


def _is_clock(thing: object) -> bool:
    return type(thing) is BuiltinFunctionType and thing in _CLOCKS


def _pairs(statement: ast.Assign | ast.AnnAssign) -> Iterator[tuple[ast.AST, ast.AST | None]]:
    for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
        if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
            yield from zip(target.elts, statement.value.elts, strict=False)
        else:
            yield target, statement.value


def _global_value(node: ast.AST, namespace: Mapping[str, Any]) -> Any:
    """What a name stands for, or an attribute of a module or a class."""
    if isinstance(node, ast.Name):  # The function may import the module itself.
        return namespace.get(node.id, sys.modules.get(node.id))
    if isinstance(node, ast.Attribute):
        owner = _global_value(node.value, namespace)
        if owner is datetime:
            return getattr(owner, node.attr, None)
        return vars(owner).get(node.attr) if type(owner) is ModuleType else None
    return None


def _is_measured_from(name: object, nodes: list[ast.AST]) -> bool:
    """Otherwise it is a time stamp, which may have named a folder and so has to stay as it is."""
    uses = (
        node
        for node in nodes
        if isinstance(node, ast.Compare)
        or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub))
        or (isinstance(node, ast.Call) and not hasattr(builtins, called(node)))
    )
    parts = (part for use in uses for part in ast.iter_child_nodes(use))
    named = (name_of(part.value if isinstance(part, ast.keyword) else part) for part in parts)
    return name is not None and name in named
