"""The script's variables that a trial changes, and whether another trial could tell.

A change is found by comparing snapshots. It is harmless if the code shows that no trial depends on
it: a list that is only appended to, a cache, or a setting that each trial sets before reading it.
"""

from __future__ import annotations

import ast
import io
import itertools
import os
import pickle
import random
import re
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any, ClassVar

import numpy as np

from ...storage.files import atomic_write
from ...trials.introspection import (
    is_a,
    is_array,
    is_generator,
    is_plain,
    is_users,
    is_users_class,
    nested_code,
)
from ...trials.object_state import Change, Variable, Watched, members_of, sample_of
from ...trials.seeding import trial_seed
from ...trials.snapshot import Snapshot, Unsavable
from ..errors import UsageError
from ..syntax import imports_in, name_of, source_tree
from .files import TESTS_OF_FILES

VERSION = 1
MAX_SAVED_BYTES = 1 << 30
_ADDING = ("append", "extend", "add")
_CHANGING = (*_ADDING, "update", "pop", "insert", "remove", "clear")
_CONNECTIONS = {
    "socket": ["socket"],
    "sqlite3": ["Connection", "Cursor"],
    "shelve": ["Shelf"],
    "queue": ["Queue", "SimpleQueue"],
    "subprocess": ["Popen"],
    "threading": ["Thread"],
    "zipfile": ["ZipFile"],
    "tarfile": ["TarFile"],
    "multiprocessing.connection": ["Connection"],
}


def take_snapshot(roots: Mapping[str, object]) -> Snapshot:
    """Studies are shared through the database. Stock samplers and pools are each worker's own."""
    ours = ("optuna.", "trialyard.", "tqdm.", "ipykernel.", "IPython.", "rich.console")

    def is_skipped(value: object) -> bool:
        module = str(type(value).__module__)
        is_pool = module.startswith(("concurrent.futures.", "multiprocessing.pool", "joblib."))
        return is_pool or (module.startswith(ours) and type(value) is not Variable)

    return Snapshot(roots, skip=is_skipped)


def import_modules_with_state(roots: Mapping[str, object]) -> None:
    """The user's module that a trial would import is imported now, if it has variables to watch."""
    trees = filter(None, map(source_tree, take_snapshot(roots).functions))
    for name in (name for tree in trees for name in imports_in(tree)):
        with suppress(Exception):  # The trial's own import then says what is wrong.
            file = find_spec(name.partition(".")[0]).origin  # type: ignore[union-attr]
            if name not in sys.modules and is_users({"__file__": file}):
                text = Path(find_spec(name).origin).read_bytes()  # type: ignore[union-attr,arg-type]
                if re.search(rb"(?m)^\s+global |^\w.*= *(\[|\{|\w*(dict|list|set)\()", text):
                    import_module(name)


@dataclass(kw_only=True)
class VariableChanges:
    """What one trial has changed, on its way to the calling process."""

    dependence: str | None = None
    """Why other trials depend on this one, if they do."""
    data: bytes | None = b""
    """For ``TrialVariables.merge``. ``None`` if pickle cannot hold the changes."""
    cached: dict[tuple[str, str], int] = field(default_factory=dict)
    """A checksum of each new entry of a cache. Workers that fill in the same key must agree."""
    has_appends: bool = False
    has_draws: bool = False


class TrialVariables:
    """All that the objective reaches."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self.first = self._last = take_snapshot(roots)
        self._merged: dict[int, tuple[dict[str, list[Any]], bytes]] = {}
        self._places: dict[str, list[tuple[int, int]]] = defaultdict(list)
        """For each list: the trial that appended an item, and where that item is."""

    @cached_property
    def code(self) -> _Usage:
        return _Usage(_callable_in_a_trial(self.first))

    @cached_property
    def caches(self) -> list[object]:
        """The dicts that trials only fill and look up. No checkpoint needs them."""
        dicts = (each for each in self.first.watched.values() if isinstance(each.value, dict))
        return [each.value for each in dicts if self.code.is_cache(each.names)]

    def strings(self) -> set[str]:
        """The words of the strings in its code and variables. Some may be paths.

        With them come the names of the calls by which it asks whether a file is new.
        """
        members = (m for each in self.first.watched.values() for m in _variable(each).values())
        codes = [code for f in self.first.functions for code in nested_code(f.__code__)]
        texts = {
            str(text)
            for text in (*members, *(c for code in codes for c in code.co_consts))
            if issubclass(type(text), str | PurePath) and len(str(text)) < 300
        }
        words = {word for text in texts for word in re.split(r"[\s=<>;'\"]+", text)}
        folders = {word.rpartition("/")[0] for word in words}
        longest = sorted(filter(None, texts | words | folders), key=len, reverse=True)[:500]
        return {*longest, *(TESTS_OF_FILES & {name for code in codes for name in code.co_names})}

    def connection(self) -> str | None:
        """Something reached whose use can be neither undone nor shared, as a reason."""
        for watched in self.first.watched.values():
            value = watched.value
            if any(is_a(value, module, *names) for module, names in _CONNECTIONS.items()):
                is_open = _is_open(value)
            elif issubclass(type(value), io.IOBase):
                is_open = self._is_stream(value)
            else:
                is_open = hasattr(type(value), "commit") and hasattr(type(value), "rollback")
            if is_open:
                return f"they share `{watched.label}`, which is an open {type(value).__name__}"
        return None

    def may_be_changed(self) -> bool:
        """Before any trial has run, only the code can say that one may depend on another."""
        variables = (each for each in self.first.watched.values() if each.path.startswith("&"))
        settings = {key for keys in self._settings.values() for key in keys}
        return any(self.code.may_change(each.names) - settings for each in variables)

    @cached_property
    def _settings(self) -> dict[Watched, list[object]]:
        """The members that each trial sets before it reads them."""
        keys, found = self.code.first_assigned(), {}
        for each in self.first.watched.values():
            is_named = each.parent is None or any(self.code.uses[n] for n in each.names if n)
            own = keys & each.names if each.path.startswith("&") else keys
            if is_named and each.members is not None and not isinstance(each.value, list | deque):
                found[each] = [key for key in own if self.code.is_set_first(each, key)]
        return {each: keys for each, keys in found.items() if keys}

    def reseed(self, seed: int) -> None:
        """Or each worker's copy of a generator would draw the same numbers."""
        found = (each.value for each in self.first.watched.values() if is_generator(each.value))
        for index, generator in enumerate(found):
            own = trial_seed(seed, index)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif isinstance(generator, random.Random | np.random.RandomState):
                generator.seed(own)
            else:
                generator.manual_seed(own)

    def changes(self, *, with_data: bool = False, by_callbacks: bool = False) -> VariableChanges:
        """Since the last ``forget_changes``."""
        result, others = VariableChanges(), []
        added: dict[str, Any] = {}
        for change in self._last.changes():
            watched, new = change.watched, _added(change)
            first = self.first.watched.get(watched.path)
            if by_callbacks and not is_generator(watched.value):
                # Workers don't get such a change, so only an append that no trial reads is safe.
                if new is None or not self.code.is_only_added_to(watched.names):
                    result.dependence = f"a callback changes `{change.label}`"
                continue
            result.has_draws |= is_generator(watched.value)
            if not self._is_harmless(change, new):
                result.dependence = result.dependence or f"they change `{change.label}`"
            if first is None or not (first.value is watched.value or _variable(first)):
                result.dependence = f"they change `{change.label}`"
                result.data = None
            elif new is None:
                others.append(Change(first, change.updated))
            elif isinstance(watched.value, dict) and self.code.is_cache(watched.names):
                result.cached |= {(watched.path, repr(key)): _checksum(v) for key, v in new}
                with suppress(Exception):  # Without these entries, the cache is filled again.
                    added[watched.path] = self.first.dumps(new) if with_data else b""
            else:
                result.has_appends, added[watched.path] = True, new
        # A trial may set what its worker's last one had set, while the caller has another's value.
        for holder, keys in self._settings.items() if with_data else ():
            now = members_of(holder.value)[1] or {}
            if not result.dependence or all(change.watched is not holder for change in others):
                others.append(Change(holder, {key: now[key] for key in keys if key in now}))
        if with_data and result.data is not None and (added or others):
            try:
                result.data = self.first.dumps((added, self.first.save(others)))
            except Exception as error:
                names = [path.split(":")[-1] for path in added] + [each.label for each in others]
                label = error if isinstance(error, Unsavable) else names[0]
                result.dependence = f"they change `{label}`, which can't be sent between processes"
                result.data = None
        return result

    def forget_changes(self) -> None:
        if self._last.changes():
            self._last = take_snapshot(self._roots)

    def merge(self, number: int, data: bytes) -> None:
        """In the calling process: take in what a worker's trial has changed."""
        if number in self._merged:
            return  # Its worker died before it could store the result.
        added, saved = self.first.loads(data)
        self.first.restore(saved)
        for earlier in [n for n in self._merged if n < number]:  # Its settings are outdated.
            self._merged[earlier] = self._merged[earlier][0], b""
        keys: dict[str, list[Any]] = {}
        for path, items in added.items():
            target = self.first.watched[path].value
            items = self.first.loads(items) if isinstance(items, bytes) else items
            if isinstance(target, list):
                self._places[path] += [(number, len(target) + at) for at in range(len(items))]
            elif isinstance(target, dict):
                keys[path] = [key for key, _ in items if key not in target]
            (target.extend if isinstance(target, list | deque) else target.update)(items)
        self._merged[number] = keys, saved

    def sort_merged(self) -> None:
        """Leave the variables as if the trials had ended in the order of their numbers."""
        for path, places in self._places.items():
            items = self.first.watched[path].value
            if places and places[-1][1] < len(items):
                ordered = [items[at] for _, at in sorted(places)]
                for (_, at), item in zip(places, ordered, strict=True):
                    items[at] = item
        for _, (keys, saved) in sorted(self._merged.items()):
            for path, names in keys.items():
                target = self.first.watched[path].value
                target.update([(name, target.pop(name)) for name in names if name in target])
            if saved:
                self.first.restore(saved)
        self._places.clear()
        self._merged.clear()

    def _is_harmless(self, change: Change, added: list[Any] | None) -> bool:
        watched, code = change.watched, self.code
        if is_generator(watched.value):
            return True
        if added is not None and (
            code.is_only_added_to(watched.names)
            or (isinstance(watched.value, dict) and code.is_cache(watched.names))
        ):
            return True
        settings = self._settings.get(self.first.watched.get(watched.path, watched), [])
        return change.updated is not None and change.updated.keys() <= set(settings)

    def _is_stream(self, file: Any) -> bool:
        if type(file) in (io.StringIO, io.BytesIO) or file.closed:
            return False
        with suppress(OSError, ValueError):
            if file.fileno() <= 2:
                return False
            if not file.writable():  # Each worker has a position of its own in it.
                return "seek" not in self.code.uses and type(file).__module__ == "_io"
            raw = getattr(getattr(file, "buffer", file), "raw", file)
            is_plain_file = type(raw) is io.FileIO and Path(f"/dev/fd/{raw.fileno()}").is_file()
            return not (is_plain_file and not file.readable()) and raw.name != os.devnull
        return False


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


def _is_open(connection: Any) -> bool:
    with suppress(Exception):
        if is_a(connection, "threading", "Thread"):
            return bool(connection.is_alive())
        if is_a(connection, "zipfile", "ZipFile") or is_a(connection, "tarfile", "TarFile"):
            return bool(connection.mode != "r")
    return True


def _variable(watched: Watched) -> dict[Any, Any]:
    """Its name and value, if it is a global, a closure's cell or a namespace of settings."""
    is_variable = watched.path.startswith("&") or is_a(watched.value, "argparse", "Namespace")
    return (watched.members or {}) if is_variable else {}


def _added(change: Change) -> list[Any] | None:
    """The new items of a container that has only grown."""
    value, size, before = change.watched.value, change.watched.size, change.watched.members or {}
    if not isinstance(value, list | deque | dict | set) or len(value) <= size:
        return None
    if isinstance(value, set):
        return list(value - before.keys()) if size == len(before) and value >= set(before) else None
    with suppress(LookupError):
        is_dict = isinstance(value, dict)
        if all((not is_dict or key in value) and value[key] is old for key, old in before.items()):
            return list(
                itertools.islice(value.items() if isinstance(value, dict) else value, size, None)
            )
    return None


def _checksum(value: object) -> int:
    """The same for equal values in any process."""
    parts: list[object] = [value] if is_plain(value) else []
    for watched in Snapshot({"": value}, follow_globals=False).watched.values():
        if is_array(watched.value):
            with suppress(Exception):
                parts.append(sample_of(watched.value).tolist())
        parts += filter(is_plain, (watched.members or {}).values())
    return zlib.crc32(repr(parts).encode(errors="replace"))


class _Usage:
    """How the user's functions use each variable, attribute or key, by its name."""

    def __init__(self, functions: list[FunctionType]) -> None:
        self.uses: dict[object, list[ast.AST]] = defaultdict(list)
        self._parents: dict[ast.AST, ast.AST] = {}
        self._trees: dict[str, ast.AST] = {}
        self._is_whole = True
        for index, function in enumerate(functions):
            if (tree := source_tree(function)) is None:
                # Dataclasses make methods without a source, which touch only their own fields.
                self._is_whole &= function.__name__.startswith("__")
                continue
            self._trees[f"{function.__name__} {index}"] = tree
            for node in ast.walk(tree):
                self._parents |= dict.fromkeys(ast.iter_child_nodes(node), node)
                self.uses[name_of(node)].append(node)

    def may_change(self, names: set[object]) -> set[object]:
        """What the code stores into, of a value with these names, unless that is harmless."""
        statements = (n for n in self.uses[None] if isinstance(n, ast.Global | ast.Nonlocal))
        stored = names & {name for node in statements for name in node.names}
        for user in (
            [] if self.is_only_added_to(names) or self.is_cache(names) else self._users(names)
        ):
            if isinstance(getattr(user, "ctx", None), ast.Store) or name_of(user) in _CHANGING:
                stored.add(name_of(user))
        return stored

    def is_only_added_to(self, names: set[object]) -> bool:
        def adds(user: ast.AST) -> bool:
            is_store = isinstance(user, ast.Subscript) and isinstance(user.ctx, ast.Store)
            is_plain_store = is_store and isinstance(self._parents[user], ast.Assign)
            return is_plain_store or (isinstance(user, ast.Attribute) and user.attr in _ADDING)

        users = self._users(names)
        return bool(users) and all(map(adds, users))

    def is_cache(self, names: set[object]) -> bool:
        """Its values are read, and every key that is looked up is one that is also filled in."""
        filled: set[str] = set()
        read: set[str] = set()
        tested: set[str] = set()
        for user in self._users(names):
            call = self._parents.get(user)
            if isinstance(user, ast.Subscript):
                if isinstance(call, ast.AugAssign):
                    return False
                (filled if isinstance(user.ctx, ast.Store) else read).add(ast.dump(user.slice))
            elif isinstance(user, ast.Compare) and isinstance(user.ops[0], ast.In | ast.NotIn):
                tested.add(ast.dump(user.left))
            elif name_of(user) in ("get", "setdefault") and isinstance(call, ast.Call):
                read.add(key := ast.dump(call.args[0]))
                tested.add(key)
                filled |= {key} if name_of(user) == "setdefault" else set()
            else:
                return False
        return bool(read and tested) and read | tested <= filled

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

        readers: set[object] = set()  # The functions that read it, and those that call them.
        while more := {k.split()[0] for k, tree in self._trees.items() if reads(tree)} - readers:
            readers |= more
        declared = (s.names for s in self._statements if isinstance(s, ast.Global | ast.Nonlocal))
        if key is None or (is_variable and not any(key in names for names in declared)):
            return False
        for statement in self._statements:
            targets = filter(is_it, _targets(statement))
            if any(is_variable or name_of(getattr(t, "value", None)) in bases for t in targets):
                return not reads(statement.value)  # type: ignore[attr-defined]
            if reads(statement):
                break
        return False

    @cached_property
    def _statements(self) -> list[ast.stmt]:
        """Those of the function that draws the parameters."""
        trees = [tree for tree in self._trees.values() if isinstance(tree, ast.FunctionDef)]
        drawing = [t for t in trees if any("suggest_" in str(name_of(n)) for n in ast.walk(t))]
        return (drawing or trees)[0].body if trees and self._is_whole else []

    def _users(self, names: set[object]) -> list[ast.AST]:
        """The nodes that do something with a value of these names. Empty if that is unknown."""
        if not self._is_whole or not all(isinstance(name, str) for name in names):
            return []
        loads = (n for name in names for n in self.uses[name])
        return [self._parents[n] for n in loads if isinstance(getattr(n, "ctx", None), ast.Load)]


def _targets(statement: ast.stmt) -> list[ast.expr]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [each for target in targets for each in getattr(target, "elts", [target])]


class SavedVariables:
    """What finished trials and callbacks have changed, kept in a file for a resumed run.

    It is saved before a trial's result is stored, with the trial's number. If that result never
    reached the database, the state before it counts.
    """

    changed: ClassVar[set[str]] = set()
    """The variables that trials have changed in this process. They are not a study's data."""

    def __init__(self, file: Path | None, roots: Mapping[str, object]) -> None:
        """Without a ``file``, nothing is kept."""
        self._files, self._roots = (file, file.with_suffix(".before")) if file else (), roots
        self.unsavable: str | None = None
        """The variable that the last ``save`` could not hold."""
        self._is_too_large = False
        self._first = self._last = take_snapshot(roots)

    def save(self, number: int | None = None) -> None:
        if self._is_too_large or not (self._files and self._last.changes()):
            return
        state: dict[str, Any] = {"version": VERSION, "trial": number}
        try:
            changes = self._first.changes()
            self.changed.update(change.label for change in changes)
            state["data"], self.unsavable = self._first.save(changes), None
            if len(state["data"]) > MAX_SAVED_BYTES:
                self._is_too_large, state["data"] = True, b""
                raise Unsavable("`, `".join(change.label for change in changes[:3]))
        except Unsavable as error:
            state["unsavable"] = self.unsavable = str(error)
        self._last = take_snapshot(self._roots)
        latest, before = self._files
        try:
            latest.parent.mkdir(parents=True, exist_ok=True)
            if latest.exists():
                latest.replace(before)
            with atomic_write(latest, "wb", private=True, sync=False) as file:
                pickle.dump(state, file)
        except OSError as error:
            print(f"Warning: the script's variables could not be saved: {error}", file=sys.stderr)

    def exists(self) -> bool:
        return any(file.exists() for file in self._files)

    def restore(self, study: str, finished: set[int]) -> None:
        for state in self._states():
            if state["trial"] is not None and state["trial"] not in finished:
                continue
            name = state.get("unsavable")
            try:
                if name is None:
                    paths = self._first.restore(state["data"])
                    self.changed.update(path.partition(":")[2] for path in paths)
                    self._last = take_snapshot(self._roots)
                    return
            except (KeyError, AttributeError, ImportError, ValueError) as error:
                name = str(error).strip("'\"").split(":")[-1]
            raise UsageError(
                f"Study {study!r} cannot go on: its trials have changed `{name}`, and that can't "
                "be put back. Make it inside the objective, and start again with --study NEW."
            )

    def _states(self) -> Iterator[dict[str, Any]]:
        for file in self._files:
            with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
                if file.stat().st_uid == os.getuid():  # A pickle can run code.
                    yield pickle.loads(file.read_bytes())
