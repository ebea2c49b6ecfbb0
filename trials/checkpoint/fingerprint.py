"""Noticing a change in what a snapshot sees only in part: a long container, or an object of C."""

from __future__ import annotations

import gc
import zlib
from collections import deque
from collections.abc import Container
from itertools import chain
from operator import attrgetter, is_not
from typing import Any

import numpy as np

from ..introspection import is_plain, is_tensor, is_users_class

# Past these, only the snapshot's sample shows a change inside the items.
MAX_PARTS = 100_000
MAX_ARRAY_BYTES = 8 << 20

_CONTAINERS = (list, tuple, deque, set, dict)


class Fingerprint:
    """Remembers which objects hold which. Comparing that runs no Python code for each of them."""

    def __init__(self, value: Any, watched: Container[int], *, looks_inside: bool) -> None:
        """It never looks into the objects whose ids are ``watched``."""
        self._value = value
        self.items = _items(value)
        self._containers: list[Any] = []
        self._tensors: list[Any] = []
        self._arrays: list[Any] = []
        pending = self.items[:MAX_PARTS] if looks_inside else []
        seen, room = set(), MAX_ARRAY_BYTES
        for part in pending:  # It grows on the way.
            if is_plain(part) or id(part) in watched or id(part) in seen:
                continue
            seen.add(id(part))
            if is_users_class(type(part)) and not issubclass(type(part), _CONTAINERS):
                pending.append(getattr(part, "__dict__", None))
            elif type(part) is np.ndarray and (room := room - part.nbytes) > 0:
                self._arrays.append(part)
            elif is_tensor(part) and not part.is_inference():
                self._tensors.append(part)
            elif issubclass(type(part), _CONTAINERS) and len(pending) + len(part) < MAX_PARTS:
                self._containers += [] if issubclass(type(part), tuple) else [part]
                pending += _items(part)
        self._dicts = [each for each in self._containers if isinstance(each, dict)]
        self._parts, self._numbers = self._inside()

    def has_new_items(self) -> bool:
        return _differ(self.items, _items(self._value))

    def has_changed_inside(self) -> bool:
        parts, numbers = self._inside()
        return numbers != self._numbers or _differ(parts, self._parts)

    def order(self) -> list[Any] | None:
        """Each item's first place, if none is new. A list of samples is shuffled, but not saved."""
        at = {id(item): index for index, item in enumerate(self.items)}
        order = [at.get(id(item)) for item in self._value]
        return None if None in order else order

    def _inside(self) -> tuple[list[Any], list[int]]:
        parts = chain.from_iterable(chain(self._containers, map(dict.values, self._dicts)))
        numbers = chain(
            map(len, self._containers),
            map(attrgetter("_version"), self._tensors),
            map(zlib.crc32, map(np.ndarray.tobytes, self._arrays)),
        )
        return list(parts), list(numbers)


def _items(value: Any) -> list[Any]:
    if issubclass(type(value), dict):
        return [*dict.keys(value), *dict.values(value)]
    return list(value) if issubclass(type(value), _CONTAINERS) else gc.get_referents(value)


def _differ(first: list[Any], second: list[Any]) -> bool:
    return len(first) != len(second) or any(map(is_not, first, second))
