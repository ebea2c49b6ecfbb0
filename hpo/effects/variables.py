"""The script's variables that a trial changes, and whether another trial could tell.

A change is found by comparing snapshots. ``usage.py`` tells from the code whether it is harmless.
"""

from __future__ import annotations

import gc
import io
import itertools
import os
import random
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from ...trials.introspection import (
    is_a,
    is_generator,
    is_plain,
    is_users,
    module_of,
    nested_code,
)
from ...trials.object_state import Change, Variable, Watched, members_of
from ...trials.seeding import trial_seed
from ...trials.snapshot import Snapshot, Unsavable
from ...trials.syntax import imports_in
from .cached_draws import checksum, drawing_caches
from .files import TESTS_OF_FILES
from .usage import Usage, trees_of

# A larger container holds data, and no settings.
_MAX_SETTINGS = 200
_MAX_COMPARED_ENTRIES = 8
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
    "multiprocessing.managers": ["BaseProxy"],
    "multiprocessing.sharedctypes": ["SynchronizedBase"],
}


def take_snapshot(roots: Mapping[str, object]) -> Snapshot:
    """Studies are shared through the database. Stock samplers and pools are each worker's own."""
    ours = ("optuna.", "trialyard.", "tqdm.", "ipykernel.", "IPython.", "rich.console")

    def is_skipped(value: object) -> bool:
        module = module_of(type(value))
        is_pool = module.startswith(("concurrent.futures.", "multiprocessing.pool", "joblib."))
        return is_pool or (module.startswith(ours) and type(value) is not Variable)

    return Snapshot(roots, skip=is_skipped)


def import_modules_with_state(roots: Mapping[str, object]) -> None:
    """The user's module that a trial would import is imported now, if it has variables to watch."""
    for name in (name for tree in trees_of(take_snapshot(roots)) for name in imports_in(tree)):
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
    fills_lru_cache: bool = False
    has_appends: bool = False
    has_draws: bool = False


class TrialVariables:
    """All that the objective reaches."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self.first = self._last = take_snapshot(roots)
        self._drawing_caches = drawing_caches(self.first)
        self._entries = set(self._lru_entries())
        self._merged: set[int] = set()
        self._last_settings = (-1, b"")
        """Those of the merged trial with the highest number."""

    @cached_property
    def code(self) -> Usage:
        return Usage(self.first)

    @cached_property
    def caches(self) -> list[object]:
        """The dicts that trials only fill and look up. No checkpoint needs them."""
        dicts = (each for each in self.first.watched.values() if isinstance(each.value, dict))
        return [each.value for each in dicts if self.code.is_cache(each)]

    def strings(self) -> set[str]:
        return strings_in(self.first)

    def is_only_filled(self, container: object) -> bool:
        """Whether trials reach it, and none could tell what others have added to it."""
        watched = (each for each in self.first.watched.values() if each.value is container)
        return any(map(self.code.is_only_filled, watched))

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
        if self.code.reads_and_sets_study_attributes():
            return "they read and set `study.user_attrs`"
        return None

    def may_be_changed(self) -> bool:
        """Before any trial has run, only the code can say that one may depend on another."""
        variables = (each for each in self.first.watched.values() if each.path.startswith("&"))
        settings = {key for keys in self._settings.values() for key in keys}
        return any(self.code.may_change(each) - settings for each in variables)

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

    @cached_property
    def generators(self) -> list[Any]:
        return [each.value for each in self.first.watched.values() if is_generator(each.value)]

    def reseed(self, seed: int) -> None:
        """Or each worker's copy of a generator would draw the same numbers."""
        for index, generator in enumerate(self.generators):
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
            watched, new = change.watched, added_items(change)
            first = self.first.watched.get(watched.path)
            if by_callbacks and not is_generator(watched.value):
                # Workers don't get such a change, so only an append that no trial reads is safe.
                if new is None or not self.code.is_only_added_to(watched):
                    result.dependence = f"a callback changes `{change.label}`"
                continue
            result.has_draws |= is_generator(watched.value)
            if not self._is_harmless(change, new):
                result.dependence = result.dependence or f"they change `{change.label}`"
            if first is None or not (first.value is watched.value or type(first.value) is Variable):
                result.dependence = f"they change `{change.label}`"
                result.data = None
            elif new is None:
                others.append(Change(first, change.updated))
            elif isinstance(watched.value, dict) and self.code.is_cache(watched):
                result.cached |= {(watched.path, repr(key)): checksum(v) for key, v in new}
                with suppress(Exception):  # Without these entries, the cache is filled again.
                    added[watched.path] = self.first.dumps(new) if with_data else b""
            else:
                result.has_appends, added[watched.path] = True, new
        for key, value in () if by_callbacks else self._lru_entries().items():
            if key not in self._entries:
                result.cached[key], result.fills_lru_cache = checksum(value), True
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
        self._entries = set(self._lru_entries())
        if self._last.changes():
            self._last = take_snapshot(self._roots)

    def merge(self, number: int, data: bytes) -> None:
        """In the calling process: take in what a worker's trial has changed."""
        if number in self._merged:
            return  # Its worker died before it could store the result.
        added, saved = self.first.loads(data)
        self.first.restore(saved)
        for path, items in added.items():
            target = self.first.watched[path].value
            items = self.first.loads(items) if isinstance(items, bytes) else items
            (target.extend if isinstance(target, list | deque) else target.update)(items)
        self._merged.add(number)
        self._last_settings = max(self._last_settings, (number, saved))

    def end_merging(self) -> None:
        """Leave the settings as the last trial would have, had the trials ended in order."""
        if self._merged:
            self.first.restore(self._last_settings[1])

    def _lru_entries(self) -> dict[tuple[str, str], object]:
        """By path and key, a few results of each cached function that may draw random numbers."""
        return {
            (each.path.removesuffix(".cache"), repr(key)): result
            for each in self._drawing_caches
            for key, result in itertools.islice(_entries_of(each.value), _MAX_COMPARED_ENTRIES)
            if all(is_plain(k) or type(k) is object for k in (key if type(key) is tuple else [key]))
        }

    def _is_harmless(self, change: Change, added: list[Any] | None) -> bool:
        watched = change.watched
        if is_generator(watched.value) or (added and self.code.is_only_filled(watched)):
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


def _is_open(connection: Any) -> bool:
    with suppress(Exception):
        if is_a(connection, "threading", "Thread"):
            return bool(connection.is_alive())
        if is_a(connection, "zipfile", "ZipFile") or is_a(connection, "tarfile", "TarFile"):
            return bool(connection.mode != "r")
    return True


def settings_in(reached: Snapshot) -> Iterator[tuple[Watched, object, object]]:
    """The plain values of its variables, attributes and small dicts, with holders and keys."""
    for holder in reached.watched.values():
        if holder.size <= _MAX_SETTINGS:
            members = (holder.members or {}).items()
            yield from ((holder, k, v) for k, v in members if type(k) is str and is_plain(v))


def strings_in(reached: Snapshot) -> set[str]:
    """The words of the strings in its code and settings. Some may be paths.

    With them come the names of the calls by which the code asks whether a file is new.
    """
    codes = [code for function in reached.functions for code in nested_code(function.__code__)]
    values = [c for code in codes for c in code.co_consts] + [v for *_, v in settings_in(reached)]
    texts = {str(v): None for v in values if isinstance(v, str | PurePath) and len(str(v)) < 300}
    for function in reached.functions:
        texts.pop(str(function.__doc__), None)
    words = [word for text in texts for word in (text, *re.split(r"[\s=<>;'\"]+", text))]
    names = filter(None, dict.fromkeys(n for w in words for n in (w, w.rpartition("/")[0])))
    likeliest = sorted(names, key=lambda name: not re.fullmatch(r"\S*[./]\w+/?", name))[:500]
    return {*likeliest, *(TESTS_OF_FILES & {name for code in codes for name in code.co_names})}


def added_items(change: Change) -> list[Any] | None:
    """The new items of a container that has only grown."""
    value, size, before = change.watched.value, change.watched.size, change.watched.members or {}
    if not isinstance(value, list | deque | dict | set) or len(value) <= size:
        return None
    if getattr(value, "maxlen", None):  # Which items it keeps depends on their order.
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


def _entries_of(cached: Any) -> Iterable[tuple[Any, Any]]:
    """CPython lists a bounded cache's entries in threes, and then its dict and its function."""
    parts = gc.get_referents(cached)
    *_, end = (at for at, part in enumerate(parts) if part is cached.__wrapped__)
    if cached.cache_info().maxsize is None:
        return parts[end - 1].items()  # type: ignore[no-any-return]
    return zip(parts[1:end:3], parts[2:end:3], strict=False)
