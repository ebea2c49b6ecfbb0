"""Making a function under ``lru_cache`` draw the same numbers in every process.

Under python such a function draws its split once. Here each worker has a cache of its own, and so
has a resumed run. So the first call with given arguments leaves its random state in the study's
folder, and the same call in any other process starts from that state.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

from ...storage.files import read_own_pickle
from ...trials.checkpoint import rng
from ...trials.context import current_context
from ...trials.introspection import (
    is_array,
    is_generator,
    is_lru_cache,
    is_plain,
    is_users,
    is_users_class,
    nested_code,
)
from ...trials.object_state import (
    Watched,
    generator_state,
    put_members,
    sample_of,
    set_generator_state,
)
from ...trials.seeding import entropy
from ...trials.snapshot import Snapshot

VERSION = 1
MAX_CALLS = 32  # Of each function. One with more of them draws for single samples, and no split.
_DRAWING = re.compile(r"(?i)rand|rng|shuffle|sample|_split|fold|perm|choice|normal$|uniform|^make_")

_drawn_for: ContextVar[int | None] = ContextVar("drawn_for")
"""Within such a function: the trial that first called it."""


def drawing_caches(reached: Snapshot) -> list[Watched]:
    """The user's ``lru_cache`` functions that may draw random numbers."""

    def may_draw(function: Any) -> bool:
        functions = Snapshot({"": function}, skip=is_array).functions
        codes = (code for each in functions for code in nested_code(each.__code__))
        return any(_DRAWING.search(name) for code in codes for name in code.co_names)

    caches = (each for each in reached.watched.values() if is_lru_cache(each.value))
    own = (each for each in caches if each.value.__wrapped__ in reached.functions)
    return [each for each in own if may_draw(each.value.__wrapped__)]


def repeat_cached_draws(reached: Snapshot, study_folder: Path | None) -> None:
    """Wrap each such function where a variable, an attribute or an item holds it.

    Call this before variables are watched for changes. For a call in any other way, the workers'
    results are only compared.
    """
    names: list[str] = []
    for cached in (each.value for each in drawing_caches(reached)):
        names.append(name := cached.__qualname__)
        if (own := vars(cached).get("_repeating")) is None:
            own = vars(cached)["_repeating"] = _Repeating(cached, f"{name} {names.count(name)}")
            _replace(cached, own.wrapper(), reached)
        own.add_arguments(reached)
        own.study_folders += [study_folder.absolute()] if study_folder else []


def _replace(old: object, new: object, reached: Snapshot) -> None:
    changeable = (w for w in reached.watched.values() if not issubclass(w.kind, tuple))
    holders = [(each.value, each.members or {}) for each in changeable]
    spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    for holder, members in [*holders, *((each, each) for each in spaces if is_users(each))]:
        put_members(holder, {key: new for key, member in members.items() if member is old})


class _Repeating:
    """The calls of one cached function."""

    def __init__(self, cached: Any, name: str) -> None:
        self.study_folders: list[Path] = []
        """Of the studies that have used it so far. The first that has a state decides."""
        used = Snapshot({"": cached.__wrapped__}, skip=is_array).watched.values()
        self._generators = [each.value for each in used if is_generator(each.value)]
        self._cached, self._name = cached, name
        self._objects: list[tuple[object, str, int]] = []  # With the first study that reached it.
        self._seen: set[object] = set()
        self._clears, self._is_on = 0, True

    def add_arguments(self, reached: Snapshot) -> None:
        """An object that the set-up has made, such as a method's own, goes by its variable."""
        own = (each for each in reached.watched.values() if is_users_class(each.kind))
        known = {id(each[0]): each for each in self._objects}
        first = len(self.study_folders)
        self._objects = [known.get(id(w.value), (w.value, w.path, first)) for w in own]

    def wrapper(self) -> Callable[..., Any]:
        @functools.wraps(self._cached)
        def call(*args: Any, **kwargs: Any) -> Any:
            key = args, tuple(kwargs.items())
            if not self._is_on or key in self._seen or (text := self._text_of(key)) is None:
                return self._cached(*args, **kwargs)
            given = set(map(id, (*args, *kwargs.values())))
            since = max((at for each, _, at in self._objects if id(each) in given), default=0)
            result = self._as_at_first(text, since, lambda: self._cached(*args, **kwargs))
            self._seen.add(key)
            self._is_on = len(self._seen) < MAX_CALLS
            return result

        vars(call).update(cache_info=self._cached.cache_info, cache_clear=self._clear)
        vars(call).update(__wrapped__=self._cached.__wrapped__, cache=self._cached)
        return call

    def _text_of(self, value: Any) -> str | None:
        """The same in each process. ``None`` for an object that may be one trial's alone."""
        if type(value) is tuple:
            texts = [text for each in value if (text := self._text_of(each)) is not None]
            is_whole = len(texts) == len(value)
            return f"({', '.join(texts)}{',' * (len(texts) == 1)})" if is_whole else None
        if is_dataclass(value) and type(value).__eq__ is not object.__eq__:
            parts = (getattr(value, each.name) for each in fields(value))
            return self._text_of((type(value).__qualname__, *parts))
        if is_plain(value) or isinstance(value, Enum | PurePath):
            return repr(value)
        return next((path for known, path, _ in self._objects if known is value), None)

    def _clear(self) -> None:
        """The script wants new draws. A trial that wants its own gets them from its seed."""
        self._cached.cache_clear()
        self._seen, self._clears, self._is_on = set(), self._clears + 1, not current_context()

    def _as_at_first(self, key: str, since: int, call: Callable[[], Any]) -> Any:
        """Before the study ``since``, the same variable may have held another object."""
        own = self.study_folders[since:]
        key += "'" * sum(map(self.study_folders[:since].count, own[:1]))
        info = (context := current_context()) and context.info
        trial, now, owner = _drawn_for.get(info and info.number), self._state(), entropy.owner
        name = hashlib.sha256(f"{self._name}{key}{self._clears}".encode()).hexdigest()[:16]
        folders = dict.fromkeys(own or ([info.folder.parent] if info else ()))
        first_trial, first = _first_of([f / "draws" / name for f in folders], (trial, now))
        token = _drawn_for.set(first_trial)
        self._set_state(first)
        entropy.take_over()
        try:
            return call()
        finally:
            _drawn_for.reset(token)
            entropy.owner = owner
            # Under python, any other trial would have found the entry, and drawn nothing.
            if first_trial != trial or checksum(first) != checksum(now):
                self._set_state(now)

    def _state(self) -> tuple[Any, ...]:
        own = list(map(generator_state, self._generators))
        return rng.global_state() | {"next_hook": 0}, entropy.seed, own

    def _set_state(self, state: tuple[Any, ...]) -> None:
        common, entropy.seed, own = state
        rng.set_global_state(common)
        for generator, its in zip(self._generators, own, strict=False):
            with suppress(Exception):  # An edit has given it another kind.
                set_generator_state(generator, its)


def _first_of(files: list[Path], own: tuple[Any, ...]) -> tuple[Any, ...]:
    """Workers may come at the same moment. So each appends, and the file's first entry counts."""
    first = None
    for file in files:
        with suppress(Exception):  # The checksums then show whether the workers agree.
            if not (stored := read_own_pickle(file)):  # Another may be in the middle of writing it.
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("ab", buffering=0) as opened:
                    opened.write(pickle.dumps((VERSION, first or own)))
            if first is None and (stored := stored or read_own_pickle(file)):
                version, entry = stored
                first = entry if version == VERSION else None
    return first or own


def checksum(value: object) -> int:
    """The same for equal values in any process."""
    parts: list[object] = [value] if is_plain(value) else []
    for watched in Snapshot({"": value}, follow_globals=False).watched.values():
        if is_array(watched.value):
            with suppress(Exception):
                parts.append(sample_of(watched.value).tolist())
        parts += filter(is_plain, (watched.members or {}).values())
    return zlib.crc32(repr(parts).encode(errors="replace"))
