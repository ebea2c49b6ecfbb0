"""Readings of a clock, such as ``start = time.time()``, which a resume moves forward.

A checkpoint holds each one's age. So a trial that measures or limits its own time counts all of its
training, and none of the time for which it was paused. A clock's value can look like any other
number. So a reading is known by two facts: the code assigns a clock's value to that name, and the
value is one that the clock has had during this trial.
"""

from __future__ import annotations

import ast
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..context import TrialContext, current_context
from ..introspection import is_users, is_users_class, nested_code
from ..object_state import Variable, members_of, put_members
from ..snapshot import Snapshot, is_shared
from ..syntax import called, name_of
from . import frames

_OF_TIME = ("time", "monotonic", "perf_counter")
_CLOCKS = [getattr(time, name + unit) for name in _OF_TIME for unit in ("", "_ns")]
_CLOCKS += [datetime.now, datetime.utcnow]
_CLOCK_NAMES = {"default_timer", *(clock.__name__ for clock in _CLOCKS)}
_TO_TEXT = ("str", "int", "round", "format", "strftime", "fromtimestamp")
_SHOWING = ("print", "write", "debug", "info", "warning")
_OUTSIDE_RUNNER = TrialContext()  # There, a trial is as old as the process.


class _Clock(NamedTuple):
    read: Callable[..., Any]
    is_deadline: bool = False
    """Whether the code adds something to its value, which may then lie in the future."""

    def age_of(self, value: Any) -> float | None:
        """In seconds. ``None`` if it gives no value of that type."""
        if type(value) not in (int, float, datetime) or type(now := self._now(value)) is not type(
            value
        ):
            return None
        return float((now - value) / self._second(value))

    def with_age(self, seconds: float, like: Any) -> Any:
        age = seconds * self._second(like)
        return self._now(like) - (round(age) if type(like) is int else age)

    def _now(self, like: Any) -> Any:
        return datetime.now(like.tzinfo) if getattr(like, "tzinfo", None) else self.read()

    def _second(self, like: Any) -> Any:
        return {datetime: timedelta(seconds=1), int: 10**9}.get(type(like), 1)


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
        self._context, stack = current_context() or _OUTSIDE_RUNNER, list(_frames_of_trial())
        # An object that all trials share may hold the whole study's deadline.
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
        names = {name: clock for each in codes for name, clock in _assigned_in(*each).items()}
        self._members = [
            (f"{path}.{name}", holder, name, clock)
            for path, holder in holders.items()
            for name, clock in names.items()
            if name in (members_of(holder)[1] or ())
        ]

    def state_dict(self) -> dict[str, float]:
        ages = {each.place: (each.clock.age_of(each.value), each.clock) for each in self._found()}
        oldest = time.monotonic() - self._context.began + 0.01  # The clocks may drift apart.
        return {
            place: age
            for place, (age, clock) in ages.items()
            if age is not None and age <= oldest and (age >= 0 or clock.is_deadline)
        }

    def load_state_dict(self, ages: Mapping[str, float]) -> None:
        for place, value, clock, name, write in self._found():
            if place in ages and clock.age_of(value) is not None:
                write({name: clock.with_age(ages[place], value)})
                self._context.began = min(self._context.began, time.monotonic() - ages[place] - 1)

    def _found(self) -> list[_Reading]:
        found = []
        for place, holder, name, clock in self._members:
            value = (members_of(holder)[1] or {}).get(name)
            found.append(_Reading(place, value, clock, name, partial(put_members, holder)))
        for frame in reversed(list(_frames_of_trial())):
            own = _assigned_in(frame.f_code, frame.f_globals)
            # A function may have been given its caller's reading, under another name.
            given = {id(each.value): each.clock for each in found}
            for name, value in frames.read(frame).items() if own or given else ():
                if known := own.get(name) or given.get(id(value)):
                    place = f"{frame.f_code.co_qualname}:{name}"
                    found.append(_Reading(place, value, known, name, partial(frames.write, frame)))
        return found


def _frames_of_trial() -> Iterator[FrameType]:
    """The user's own, from the innermost to the objective's."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame and frame.f_globals.get("__name__") != "trialyard.hpo.worker.run_trial":
        if is_users(frame.f_globals):
            yield frame
        frame = frame.f_back


def _assigned_in(code: CodeType, namespace: Mapping[str, Any]) -> dict[str, _Clock]:
    """The variables, attributes and keys to which it assigns a reading."""
    if (found := _assigned.get(code)) is not None:
        return found
    found = _assigned[code] = {}
    # Most functions name no clock, and then their file is not parsed.
    if not any(name in _CLOCK_NAMES or _is_clock(namespace.get(name)) for name in code.co_names):
        return found

    def clock_of(node: ast.AST | None) -> _Clock | None:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            clock = clock_of(node.left) or clock_of(node.right)
            return clock and clock._replace(is_deadline=True)
        if isinstance(node, ast.Call):
            return _Clock(read) if _is_clock(read := _global_value(node.func, namespace)) else None
        return found.get(str(name_of(node)))

    lines, nodes = {line for *_, line in code.co_lines()}, frames.nodes_of_file(code)
    own: list[Any] = [node for node in nodes if getattr(node, "lineno", -1) in lines]
    for node in sorted(own, key=lambda each: each.lineno):
        for name, value in _bindings(node):
            if (
                type(name) is str
                and (clock := clock_of(value))
                and name in _measured_from(nodes[0])
            ):
                found[name] = clock
    return found


def _is_clock(thing: object) -> bool:
    return type(thing) is BuiltinFunctionType and thing in _CLOCKS


def _bindings(node: ast.AST) -> Iterator[tuple[object, ast.AST | None]]:
    if isinstance(node, ast.Dict):
        yield from zip((getattr(key, "value", 0) for key in node.keys), node.values, strict=True)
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

    def operands(nodes: Iterable[ast.AST]) -> set[object]:
        nodes = list(nodes)
        owners = (getattr(getattr(node, "func", None), "value", None) for node in nodes)
        return set(map(name_of, chain(owners, *map(ast.iter_child_nodes, nodes))))

    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    shown = {part for call in calls if called(call) in _SHOWING for part in ast.walk(call)}
    texts: list[ast.AST] = [node for node in ast.walk(tree) if isinstance(node, ast.FormattedValue)]
    texts += [call for call in calls if called(call) in _TO_TEXT]
    measures: list[ast.AST] = [n for n in ast.walk(tree) if isinstance(n, ast.BinOp | ast.Compare)]
    measures += [call for call in calls if re.search("(?i)time|since|elapsed", called(call))]
    return operands(measures) - operands(node for node in texts if node not in shown)
