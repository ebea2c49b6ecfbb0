"""Reading in an objective's code which score it returns, so that its weights can be kept."""

from __future__ import annotations

import ast
import copy
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from ..introspection import is_users
from ..object_state import members_of
from ..syntax import called, calls_in, is_loop, name_of, statements_from
from .frames import frames_of_trial, read

_NO_SCORE = re.compile(r"param|state_dict|modules|size|flops|macs|latency")
_CHOOSING = re.compile(r"(?i)best|= (\w+\()?(\w+\.)?(nan|a)?(max|min)\(")
_ARITHMETIC = {"max", "min", "amax", "amin", "nanmax", "nanmin", "float", "round", "item", "sqrt"}


class _Origin(IntEnum):
    """Where a value comes from. One that is made of several has the highest of theirs."""

    ELSEWHERE = 0
    SCORE = 1  # A call after the run that takes or runs its model.
    RUN = 2  # The result of the run's call, `run.best`, or what its loop has stored.


def scores_afterwards(caller: FrameType, loop_line: int | None, models: Sequence[object]) -> bool:
    """Whether the objective, by its code, returns a score that it takes after this run."""
    returned, origins = _Origin.RUN, dict[object, _Origin]()
    for frame in frames_of_trial(is_users):
        line = loop_line if frame is caller and loop_line else frame.f_lineno
        training, later = statements_from(frame.f_code, line)
        if training is None or type(training) is ast.Return:  # Also a lambda passes its result on.
            continue
        holders: set[object] = {name for name, each in read(frame).items() if _holds(each, models)}
        origins |= dict.fromkeys(_kept_by(training) - holders, returned)
        returned = _Origin.ELSEWHERE
        for statement in later:
            value = getattr(statement, "iter", None) or getattr(statement, "value", None)
            origin = _origin_of(value, origins, holders) if value else _Origin.ELSEWHERE
            returned = origin if type(statement) is ast.Return else returned
            targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
            has_items = any(type(target) is ast.Subscript for target in targets)
            replaces = type(statement) in (ast.Assign, ast.For) and not has_items
            for name in {name for target in targets for name in _changed_by(target)} - holders:
                origins[name] = origin if replaces else max(origin, origins.get(name, origin))
    return returned is _Origin.SCORE


def returned_best(frame: FrameType, loop_line: int) -> float:
    """The best so far that the loop's function is going to return, such as ``max(scores)``.

    It is NaN if the function returns none, or if working it out would call the user's code.
    """
    for expression in _returned_bests(frame.f_code, loop_line):
        with suppress(Exception):  # A variable may be empty, or not set yet.
            return float(eval(expression, frame.f_globals | read(frame)))
    return math.nan


@lru_cache(maxsize=64)
def _returned_bests(code: CodeType, loop_line: int) -> list[str]:
    """The returned expressions that may be such a score, with later variables written out."""
    loop, later = statements_from(code, loop_line)
    if loop is None:
        return []
    changed, kept, assigned = _changed_by(loop), _kept_by(loop), dict[object, ast.expr]()

    class Expander(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return assigned.get(name.id, name)

    def may_be_best(value: ast.expr) -> bool:
        """With a second changing part, such as a penalty for the time, any epoch may change it."""
        names, text = list(map(name_of, ast.walk(value))), ast.unparse(value)
        bests = kept | {name for name in names if "best" in str(name).lower()}
        parts = [name for name in names if name in (changed | bests) - _changed_by(value)]
        is_one = len(parts) == 1 and parts[0] in bests and _ARITHMETIC.issuperset(calls_in(value))
        return is_one and not re.search(r"\brun\.best\b|\[-1]", text)  # Those are kept anyway.

    returned: list[ast.expr] = []
    in_loops = {node for each in later if is_loop(each) for node in ast.walk(each)}
    for statement in (each for each in later if each not in in_loops):
        if isinstance(statement, ast.Assign | ast.Return) and statement.value:
            value = Expander().visit(copy.deepcopy(statement.value))
            names = (each for each in getattr(statement, "targets", ()) if type(each) is ast.Name)
            assigned |= {each.id: value for each in names}
            returned += getattr(value, "elts", [value]) if type(statement) is ast.Return else ()
    return [ast.unparse(each) for each in returned if may_be_best(each)]


def _kept_by(training: ast.stmt) -> set[object]:
    """What may hold an earlier epoch's score. What each epoch overwrites or adds up does not."""
    if type(training) is not ast.For:
        return _changed_by(training)
    kept = _changed_by(training) - _changed_by(training.target)
    statements = list(training.body)
    for each in statements:  # It grows on the way.
        if isinstance(each, ast.With | ast.For):
            statements += each.body
        elif type(each) is ast.AugAssign and type(each.value) is not ast.List:
            kept.discard(getattr(each.target, "id", None))
        elif type(each) is ast.Assign and not _CHOOSING.search(ast.unparse(each)):
            targets = (part for t in each.targets for part in getattr(t, "elts", [t]))
            if kept.isdisjoint(set(map(name_of, ast.walk(each.value))) - _changed_by(each.value)):
                kept -= {part.id for part in targets if type(part) is ast.Name}
    return kept


def _origin_of(value: ast.AST, origins: Mapping[object, _Origin], holders: set[object]) -> _Origin:
    nodes, own = list(ast.walk(value)), _changed_by(value)  # A comprehension has its own names.
    if any("best" in getattr(node, "attr", "") for node in nodes):
        return _Origin.RUN
    calls = (n for n in nodes if type(n) is ast.Call and not _NO_SCORE.search(called(n)))
    given = (
        [n.func, getattr(n.func, "value", None), *n.args, *(k.value for k in n.keywords)]
        for n in calls
    )
    roots = (getattr(part, "value", None) or part for parts in given for part in parts)
    is_score = not holders.isdisjoint(map(name_of, roots))
    found = (origins.get(name, _Origin.ELSEWHERE) for name in set(map(name_of, nodes)) - own)
    return max([*found, _Origin.SCORE if is_score else _Origin.ELSEWHERE])


def _holds(thing: Any, models: Sequence[object]) -> bool:
    """Whether it is one of them, or has one, as a closure or a class that trains does."""
    members = members_of(thing)[1] or {}
    inner = [*members.values(), *(members_of(members.get("_modules"))[1] or {}).values()]
    for cell in thing.__closure__ or () if type(thing) is FunctionType else ():
        with suppress(ValueError):  # It is empty.
            inner.append(cell.cell_contents)
    return any(each is model for each in (thing, *inner) for model in models)


def _changed_by(code: ast.AST) -> set[object]:
    """The variables and attributes that it assigns, or adds to."""
    nodes = list(ast.walk(code))
    stored = [node for node in nodes if type(getattr(node, "ctx", None)) is ast.Store]
    stored += [
        n.value for n in nodes if type(n) is ast.Attribute and n.attr in ("append", "extend")
    ]
    return {name_of(n.value if type(n) is ast.Subscript else n) for n in stored} - {None}
