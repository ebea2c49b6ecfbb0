"""What the user's code shows about a variable: whether a trial's change of it is harmless.

It is if the variable is a list that is only appended to, a cache, or a setting that each trial sets
before reading it.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from functools import cached_property
from types import FunctionType
from typing import TypeGuard

from ...trials.introspection import is_standard, is_users_class, nested_code
from ...trials.object_state import Variable, Watched
from ...trials.snapshot import Snapshot, lineage
from ...trials.syntax import called, name_of, source_tree

# The nearest come first. So many are only reached in a library that is not in site-packages.
MAX_FUNCTIONS = 500
_ADDING = ("append", "extend", "add")
_RECORDING = (*_ADDING, "write", "writerow", "writelines", "to_csv")
_CHANGING = (*_ADDING, "update", "pop", "insert", "remove", "clear")


def trees_of(reached: Snapshot) -> list[ast.AST]:
    """The syntax trees of the user's functions."""
    return list(filter(None, map(source_tree, reached.functions[:MAX_FUNCTIONS])))


class Usage:
    """How the user's functions use each variable, attribute or key, by its name."""

    def __init__(self, reached: Snapshot) -> None:
        self.uses: dict[object, list[ast.AST]] = defaultdict(list)
        self._parents: dict[ast.AST, ast.AST] = {}
        self._trees: dict[str, ast.AST] = {}
        functions = _callable_in_a_trial(reached)
        self._is_whole = len(functions) <= MAX_FUNCTIONS
        """If some of the code is unread, no change counts as harmless."""
        for index, function in enumerate(functions[:MAX_FUNCTIONS]):
            if (tree := source_tree(function)) is None:
                # Dataclasses make methods without a source, which touch only their own fields.
                self._is_whole &= function.__name__.startswith("__")
                continue
            self._trees[f"{function.__name__} {index}"] = tree
            for node in ast.walk(tree):
                self._parents |= dict.fromkeys(ast.iter_child_nodes(node), node)
                self.uses[name_of(node)].append(node)
        statements = (n for n in self.uses[None] if isinstance(n, ast.Global | ast.Nonlocal))
        self._declared = {name for node in statements for name in node.names}

    @cached_property
    def asks_for_the_best(self) -> bool:
        """As in ``trial.study.best_value``."""
        names = ("best_value", "best_params", "best_trial", "best_trials")
        owners = (getattr(node, "value", None) for n in names for node in self.uses.get(n, ()))
        return any("study" in str(name_of(owner)).lower() for owner in owners)

    @cached_property
    def records_in_finally(self) -> bool:
        """Whether a ``finally`` adds to a list or a file, or counts."""
        blocks = (node.finalbody for node in self.uses[None] if isinstance(node, ast.Try))
        nodes = (node for block in blocks for statement in block for node in ast.walk(statement))
        return any(
            type(node) is ast.AugAssign or (type(node) is ast.Call and called(node) in _RECORDING)
            for node in nodes
        )

    def may_change(self, watched: Watched) -> set[object]:
        """What the code stores into, of this value, unless that is harmless."""
        users = [] if self.is_only_filled(watched) else self._users(watched)
        return (watched.names & self._declared) | {
            name_of(user) for user in users if _changes(user)
        }

    def is_only_filled(self, watched: Watched) -> bool:
        may_be_cache = isinstance(watched.value, dict | Variable)
        return self.is_only_added_to(watched) or (may_be_cache and self.is_cache(watched))

    def is_only_added_to(self, watched: Watched) -> bool:
        def adds(user: ast.AST) -> bool:
            is_store = isinstance(user, ast.Subscript) and isinstance(user.ctx, ast.Store)
            is_plain_store = is_store and isinstance(self._parents[user], ast.Assign)
            return is_plain_store or (isinstance(user, ast.Attribute) and user.attr in _ADDING)

        users = self._users(watched)
        is_hidden = any(map(self._reads_its_members, lineage(watched.parent)))
        return bool(users) and all(map(adds, users)) and not is_hidden

    def is_cache(self, watched: Watched) -> bool:
        """Every key that is looked up is also filled in, and no value follows from its last."""
        filled: set[str] = set()
        read: set[str] = set()
        tested: set[str] = set()
        for user in self._users(watched):
            outer = self._parents.get(user)
            if isinstance(user, ast.Compare) and isinstance(user.ops[0], ast.In | ast.NotIn):
                tested.add(ast.dump(user.left))
            elif isinstance(user, ast.Subscript) and isinstance(user.ctx, ast.Store):
                named = {name_of(node) for node in ast.walk(getattr(outer, "value", user.slice))}
                if isinstance(outer, ast.AugAssign) or named & watched.names:
                    return False
                filled.add(ast.dump(user.slice))
            elif isinstance(user, ast.Subscript) and not _changes(outer):
                read.add(ast.dump(user.slice))
            elif _is_look_up(outer, user) and not _changes(self._parents.get(outer)):
                read.add(key := ast.dump(outer.args[0]))
                tested.add(key)
                filled |= {key} if name_of(user) == "setdefault" else set()
            else:
                return False
        return bool(read and tested) and read | tested <= filled

    def reads_and_sets_study_attributes(self) -> bool:
        """Those are shared through the database, where no snapshot sees them."""
        found = self.uses["user_attrs"], self.uses["set_user_attr"]
        return all(any(name_of(getattr(n, "value", None)) == "study" for n in ns) for ns in found)

    def first_assigned(self) -> set[object]:
        """The names to which the objective assigns, whatever its parameters are."""
        return {name_of(t) for statement in self._statements for t in _targets(statement)}

    def is_set_first(self, holder: Watched, key: object) -> bool:
        """Whether the objective always assigns this member before anything can read it."""
        is_variable = holder.path.startswith("&")
        bases = holder.names | ({"self"} if holder.parent is None else set())

        def is_it(node: ast.AST) -> bool:
            return name_of(node) == key and isinstance(node, ast.Name) == is_variable

        def reads(tree: ast.AST) -> bool:
            for node in ast.walk(tree):
                user = self._parents.get(node)
                is_passed_on = name_of(node) in bases and (
                    name_of(user) is None
                    or getattr(self._parents.get(user or node), "func", 0) is user
                )
                is_read = isinstance(user, ast.AugAssign) or isinstance(
                    getattr(node, "ctx", 0), ast.Load
                )
                if (
                    (is_it(node) and is_read)
                    or name_of(node) in readers
                    or (is_passed_on and not is_variable)
                ):
                    return True
            return False

        def sets(statement: ast.stmt) -> bool:
            targets = filter(is_it, _targets(statement))
            return any(is_variable or name_of(getattr(t, "value", None)) in bases for t in targets)

        declared = (s.names for s in self._statements if isinstance(s, ast.Global | ast.Nonlocal))
        is_local = is_variable and not any(key in names for names in declared)
        if key is None or is_local or not (first := next(filter(sets, self._statements), None)):
            return False
        readers: set[object] = set()  # The functions that read it, and those that call them.
        while more := {k.split()[0] for k, tree in self._trees.items() if reads(tree)} - readers:
            readers |= more
        before = self._statements[: self._statements.index(first)]
        return not any(map(reads, [*before, first.value]))  # type: ignore[attr-defined]

    @cached_property
    def _statements(self) -> list[ast.stmt]:
        """Those of the function that draws the parameters."""
        trees = [tree for tree in self._trees.values() if isinstance(tree, ast.FunctionDef)]
        drawing = [t for t in trees if any("suggest_" in str(name_of(n)) for n in ast.walk(t))]
        return (drawing or trees)[0].body if trees and self._is_whole else []

    def _users(self, watched: Watched) -> list[ast.AST]:
        """The nodes that do something with the value, by its names. Empty if that is unknown."""
        if not self._is_whole or not all(isinstance(name, str) for name in watched.names):
            return []
        loads = (n for name in watched.names for n in self.uses[name])
        return [self._parents[n] for n in loads if isinstance(getattr(n, "ctx", None), ast.Load)]

    def _reads_its_members(self, holder: Watched) -> bool:
        """Without naming them: as a library's object may, or a loop over a dict."""
        kind = type(holder.value)
        if isinstance(holder.value, dict):
            return any(
                name_of(user) in ("values", "items", "get")
                or (isinstance(user, ast.Subscript) and name_of(user) is None)
                for user in self._users(holder)
            )
        return not (is_standard(kind) or kind is Variable or is_users_class(kind))


def _changes(user: ast.AST | None) -> bool:
    return isinstance(getattr(user, "ctx", None), ast.Store) or name_of(user) in _CHANGING


def _is_look_up(call: ast.AST | None, method: ast.AST) -> TypeGuard[ast.Call]:
    """A ``get`` with a default is how a count or a best so far begins."""
    if not (isinstance(call, ast.Call) and call.args):
        return False
    has_default = any(getattr(each, "value", 0) is not None for each in call.args[1:])
    return name_of(method) == "setdefault" or (name_of(method) == "get" and not has_default)


def _targets(statement: ast.stmt) -> list[ast.expr]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [each for target in targets for each in getattr(target, "elts", [target])]


def _callable_in_a_trial(reached: Snapshot) -> list[FunctionType]:
    """Without the methods that nothing calls, such as the one that has called ``optimize``."""
    uncalled = set()
    for watched in reached.watched.values():
        owner = watched.parent.value if watched.parent else None
        # A library's base class, such as a LightningModule, may call any method.
        is_own_class = isinstance(owner, type) and all(map(is_users_class, owner.__mro__[:-1]))
        if is_own_class and type(watched.value) is FunctionType:
            uncalled |= set() if watched.value.__name__.startswith("__") else {watched.value}
    while True:
        kept = [function for function in reached.functions if function not in uncalled]
        codes = [code for function in kept for code in nested_code(function.__code__)]
        names = {name for code in codes for name in code.co_names}
        called = {f for f in uncalled if f.__name__ in names or "getattr" in names}
        if not called:
            return kept
        uncalled -= called
