"""Reading from the user's source which variables are read before they are set.

A variable that each trial sets before it reads it carries nothing from one trial to the next.
Calls are followed by name alone, so the answer is a good guess and no proof.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

from .objective_checks import parse_quietly

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# The calls by which a trial gives a model its first weights again.
_SETS_WEIGHTS = re.compile(
    r"load_state_dict|load_model|apply|post_init|vector_to_parameters"
    r"|\w*(reset|reinit|restore|init_weights)\w*"
    r"|\w*(copy|fill|normal|uniform|orthogonal|zeros|ones|constant)_"
)


@dataclass
class Accesses:
    """A key is ``name``, ``.attribute`` (also for a text in brackets) or ``container[]``."""

    read_first: set[str] = field(default_factory=set)
    """Also ``container.text`` for a text in brackets."""
    attributes_read_first: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    always_assigned: set[str] = field(default_factory=set)
    """Whichever way the code's ``if`` statements go."""
    advanced: set[str] = field(default_factory=set)
    """Given to ``next`` before it is set."""
    sets_weights: bool = False
    """Of any model, since a model often goes by several names."""
    followed: set[ast.AST] = field(default_factory=set)

    def carries(self, key: str) -> bool:
        return key in self.read_first and key in self.assigned

    def sometimes_sets(self, key: str) -> bool:
        return key in self.assigned and key not in self.always_assigned

    def resets(self, key: str) -> bool:
        return key in self.assigned and key not in self.read_first


class UserSource:
    def __init__(self, files: Iterable[str]) -> None:
        with warnings.catch_warnings(action="ignore"):  # Running the files gave them.
            trees = {file: parse_quietly(Path(file)) for file in files}
        self._nodes = {file: list(ast.walk(tree)) for file, tree in trees.items() if tree}
        self._definitions: dict[str, list[ast.AST]] = defaultdict(list)
        for nodes in self._nodes.values():
            for node in nodes:
                if isinstance(node, _Definition):
                    self._definitions[node.name].append(node)

    def of_calling(self, codes: Iterable[CodeType]) -> Accesses:
        reader = _AccessFinder(self._definitions)
        for code in codes:
            for node in self._nodes.get(code.co_filename, ()):
                if isinstance(node, _Function) and _first_line(node) == code.co_firstlineno:
                    reader.follow(node)
        return reader.found

    def after(self, stack: Sequence[tuple[str, int]], without: set[ast.AST]) -> Accesses:
        """Of the code that runs when these calls have returned, leaving out some functions."""
        reader = _AccessFinder(self._definitions)
        reader.found.followed |= without
        for file, line in stack:
            around = [node for node in self._nodes.get(file, ()) if _holds(node, line)]
            statements = [node for node in around if isinstance(node, ast.stmt)]
            scopes = [node for node in around if isinstance(node, ast.FunctionDef)]
            if statements:
                scope = scopes[-1] if scopes else self._nodes[file][0]
                reader.read_after(scope, statements[-1].end_lineno or line)
        return reader.found

    def caught_around(self, stack: Sequence[tuple[str, int]]) -> set[str]:
        """The names of the exceptions that ``try`` statements around these calls catch."""
        return {
            _key(kind).lstrip(".")
            for file, line in stack
            for node in self._nodes.get(file, ())
            if isinstance(node, ast.Try) and any(_holds(each, line) for each in node.body)
            for handler in node.handlers
            for kind in ast.walk(handler.type or ast.Name("BaseException"))
        }


class _AccessFinder(ast.NodeVisitor):
    """Visits code in the order in which it runs."""

    def __init__(self, definitions: dict[str, list[ast.AST]]) -> None:
        self.found = Accesses()
        self._definitions = definitions
        self._locals: set[str] = set()
        self._after_line = 0

    def follow(self, node: ast.AST) -> None:
        if node in self.found.followed:
            return
        self.found.followed.add(node)
        outer = self._locals, self._after_line
        self._locals, self._after_line = _locals_of(node), 0
        with suppress(RecursionError):
            for child in ast.iter_child_nodes(node):
                is_method = isinstance(node, ast.ClassDef) and isinstance(child, _Definition)
                self.follow(child) if is_method else self.visit(child)
        self._locals, self._after_line = outer

    def read_after(self, scope: ast.AST, line: int) -> None:
        self._after_line = line
        self.generic_visit(scope)

    def visit(self, node: ast.AST) -> None:
        is_past = (getattr(node, "end_lineno", None) or self._after_line + 1) <= self._after_line
        if not (is_past or isinstance(node, _Definition)):
            super().visit(node)

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        before, outcomes = self.found.always_assigned, []
        for branch in (node.body, node.orelse):
            self.found.always_assigned = set(before)
            for statement in branch:
                self.visit(statement)
            outcomes.append(self.found.always_assigned)
        self.found.always_assigned = outcomes[0] & outcomes[1]

    def visit_Assign(self, node: ast.Assign) -> None:
        for child in (node.value, *node.targets):
            self.visit(child)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(node.value)
        self._read(node.target)
        if isinstance(node.target, ast.Subscript):
            self.visit(node.target.value)
        self.visit(node.target)

    def visit_Call(self, node: ast.Call) -> None:
        name = _key(node.func)
        if name.lstrip(".") in ("rmtree", "cleanup"):
            return  # Removing a folder makes no use of what it holds.
        for argument in (*node.args, *node.keywords):
            self.visit(argument)
        if _SETS_WEIGHTS.fullmatch(name.lstrip(".")):
            self.found.sets_weights = True
        if name == "next" and node.args and self._is_unset(key := _key(node.args[0])):
            self.found.advanced.add(key)
        if isinstance(call := node.func, ast.Attribute):
            if call.attr in ("clear", "load_state_dict"):
                if (key := _key(call.value)) not in self._locals:
                    self._assign(key)
                return
            if call.attr in ("get", "setdefault") and node.args:
                self._read(ast.Subscript(call.value, node.args[0]))
            if call.attr == "update":
                texts = [k for a in node.args if isinstance(a, ast.Dict) for k in a.keys if k]
                for text in (*texts, *(ast.Constant(each.arg) for each in node.keywords)):
                    self._assign(_key(ast.Subscript(call.value, text)))
        self.visit(node.func)
        if isinstance(call, ast.Attribute) and call.attr == "apply":
            self.found.always_assigned.add(_key(call.value))  # As in `model.apply(reset)`.

    def visit_Name(self, node: ast.Name | ast.Attribute | ast.Subscript) -> None:
        if isinstance(node, ast.Subscript) and _sets_all_items(node):
            if (whole := _key(node.value)) not in self._locals:
                self._assign(whole)
            return
        self.generic_visit(node)
        key = _key(node)
        if key in self._locals:
            return
        if not isinstance(node.ctx, ast.Load):
            self._assign(key)
            return
        self._read(node)
        if not isinstance(node, ast.Subscript):
            for definition in self._definitions.get(key.lstrip("."), ()):
                self.follow(definition)

    visit_Attribute = visit_Subscript = visit_Name  # noqa: N815

    def _read(self, node: ast.AST) -> None:
        if not self._is_unset(key := _key(node)):
            return
        self.found.read_first.add(key)
        if isinstance(node, ast.Subscript):
            self.found.read_first.add(_key(node.value) + key)
        elif isinstance(node, ast.Attribute):
            self.found.attributes_read_first.add(key)

    def _assign(self, key: str) -> None:
        self.found.assigned.add(key)
        self.found.always_assigned.add(key)
        self.found.sets_weights |= key == ".data"

    def _is_unset(self, key: str) -> bool:
        return key not in self.found.always_assigned and key not in self._locals


def _key(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        text = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return f".{text}" if isinstance(text, str) else f"{_key(node.value)}[]"
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _sets_all_items(node: ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load) and ast.unparse(node.slice) in (":", "...")


def _locals_of(function: ast.AST) -> set[str]:
    nodes = list(ast.walk(function))
    shared = {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    names = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return names - shared


def _first_line(function: _Function) -> int:
    return min(node.lineno for node in (function, *getattr(function, "decorator_list", ())))


def _holds(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0))
