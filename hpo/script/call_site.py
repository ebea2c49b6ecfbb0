"""What the user's code around a call of ``create_study`` or ``optimize`` says."""

import ast
import functools
import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

from ...trials.introspection import is_plain, is_users
from ...trials.syntax import called, calls_in, is_loop, name_of, parse
from ..study.config import short_hash

_BEST = {"best_value", "best_trial", "best_params"}
_TRIALS = {"trials", "get_trials", "trials_dataframe"}
_parse_once = functools.lru_cache(maxsize=32)(parse)


def caught_around_the_call() -> tuple[type[BaseException], ...]:
    """The classes that an enclosing ``except`` names, apart from those that match any error."""
    found: list[Any] = []
    for frame, _, enclosing in _users_frames():
        for node in enclosing:
            if isinstance(node, ast.Try) and frame.f_lineno <= (node.body[-1].end_lineno or 0):
                for kinds in filter(None, (handler.type for handler in node.handlers)):
                    with suppress(Exception):
                        value = eval(ast.unparse(kinds), frame.f_globals, dict(frame.f_locals))
                        found += value if isinstance(value, tuple) else [value]
    is_error = (k for k in found if isinstance(k, type) and issubclass(k, BaseException))
    return tuple(kind for kind in is_error if kind not in (Exception, BaseException))


def is_one_of_several(function: str) -> bool:
    """Whether the call of this function lies in a loop, or the script has more such calls."""
    for frame, tree, enclosing in _users_frames():
        calls = calls_in(tree)
        is_repeated = calls.count(function) > 1 or calls.count(frame.f_code.co_name) > 1
        if is_repeated or any(map(is_loop, enclosing)):
            return True
    return False


def place_of_call(objective: object) -> str:
    """A hash of the objective, of the calls that lead here, and of the loops' variables.

    It leaves out what may be a budget, since a run goes on when that is raised.
    """
    parts = [_described(objective)]
    for frame, _, enclosing in _users_frames():
        calls = [node for node in enclosing if isinstance(node, ast.Call)]
        budgets = (k.value for call in calls for k in call.keywords if "trials" in (k.arg or ""))
        loops = (each for node in enclosing for each in [node, *getattr(node, "generators", ())])
        targets = (loop.target for loop in loops if isinstance(loop, ast.For | ast.comprehension))
        names = set().union(*map(_names, targets)).difference({None}, *map(_names, budgets))
        parts += [_described(frame.f_locals.get(name)) for name in sorted(map(str, names))]
        for call in calls:
            if called(call) == "optimize":
                parts += map(ast.unparse, call.args[:1])
            else:
                words = (getattr(n, "id", getattr(n, "value", 0)) for n in ast.walk(call))
                parts += [word for word in words if isinstance(word, str)]
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            break  # What lies beyond has only started the script.
    return short_hash(parts)


def _described(value: object) -> str:
    return repr(value) if is_plain(value) else str(getattr(value, "__name__", type(value).__name__))


def names_of_best_so_far() -> set[str]:
    """The variables that the set-up takes from its study's best trial, as from ``best_value``.

    There are none if it also counts trials for another purpose, as in ``N - len(study.trials)``.
    """
    for _, tree, _ in islice(_users_frames(), 1):
        calls = (n for n in ast.walk(tree) if isinstance(n, ast.Call) and called(n) == "optimize")
        end = min((call.end_lineno or 0 for call in calls), default=0)
        nodes = [node for node in ast.walk(tree) if getattr(node, "lineno", end + 1) <= end]
        assignments = [n for n in nodes if isinstance(n, ast.Assign) and _names(n.value) & _BEST]
        guards = [n.test for n in nodes if isinstance(n, ast.If) and n.body[0] in assignments]
        explained = {part for node in [*assignments, *guards] for part in ast.walk(node)}
        if not any(getattr(n, "attr", None) in _TRIALS for n in nodes if n not in explained):
            return {str(name_of(target)) for each in assignments for target in each.targets}
    return set()


def counts_what_is_left() -> bool:
    """Whether the script subtracts its study's trials from a total: ``N - len(study.trials)``."""
    counts, left = set[object](_TRIALS), set[object]()

    def is_left(node: ast.AST) -> bool:
        subtractions = (n for n in ast.walk(node) if isinstance(getattr(n, "op", None), ast.Sub))
        taken = (getattr(each, "right", getattr(each, "value", each)) for each in subtractions)
        return bool(_names(node) & left) or any(_names(each) & counts for each in taken)

    nodes = (node for _, tree, _ in islice(_users_frames(), 1) for node in ast.walk(tree))
    for node in sorted(nodes, key=lambda each: getattr(each, "lineno", 0)):
        if isinstance(node, ast.Assign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = set(map(name_of, targets)) - {None}
            left.update(names if is_left(node) else ())
            counts.update(names if _names(node.value) & counts else ())
        elif isinstance(node, ast.Call) and called(node) == "optimize" and is_left(node):
            return True
    return False


def _names(tree: ast.AST) -> set[object]:
    return set(map(name_of, ast.walk(tree)))


def _users_frames() -> Iterator[tuple[FrameType, ast.AST, list[ast.AST]]]:
    """With each, its file's tree, and the nodes of its own function that enclose its line."""
    for frame, line in traceback.walk_stack(sys._getframe()):  # noqa: SLF001
        lines = linecache.getlines(frame.f_code.co_filename) if is_users(frame.f_globals) else []
        if lines and (tree := _parse_once("".join(lines))):
            nodes = (node for node in ast.walk(tree) if hasattr(node, "end_lineno"))
            first = frame.f_code.co_firstlineno
            yield frame, tree, [n for n in nodes if first <= n.lineno <= line <= n.end_lineno]  # type: ignore[attr-defined]
