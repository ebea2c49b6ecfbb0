"""A cheap summary of a variable's value, by which a change to it shows, also one made in place."""

from __future__ import annotations

import io
import itertools
import os
import queue
import shelve
import sys
import tempfile
import zlib
from collections import deque
from contextlib import suppress
from enum import Enum, auto
from pathlib import PosixPath
from typing import Any, NamedTuple

import numpy

from .file_events import is_temporary_folder

MOST_ITEMS = 8
"""The items of a list that is no longer than this are variables themselves."""

_SCALARS = (int, float, str, numpy.integer, numpy.floating)
_MOST_LIST_ITEMS = 2000
_ARRAY_SAMPLES = 1024
_FILE_SAMPLES = 16
_MOST_SUBMODULES = 500
_MOST_FOLDER_ENTRIES = 500


class MarkKind(Enum):
    UNSET = auto()
    SCALAR = auto()
    COLLECTION = auto()
    BUFFER = auto()  # Text in memory, or a temporary folder. It may only hold waste.
    MODEL = auto()
    OTHER = auto()


class Mark(NamedTuple):
    """Enough to tell a change, without keeping a model or a tensor alive."""

    kind: MarkKind
    identity: object = None
    """A scalar's value, or any other object's ``id``."""
    size: int = 0
    content: object = None
    is_repeat: bool = False

    def differs_from(self, old: Mark) -> bool:
        if self.identity != old.identity:
            return True
        if self.is_repeat:  # A change within it shows under its other name.
            return False
        if isinstance(self.content, dict) and isinstance(old.content, dict):
            # A model's layer that was replaced has not been trained further.
            return any(old.content.get(key, now) != now for key, now in self.content.items())
        return (self.size, self.content) != (old.size, old.content)


UNSET = Mark(MarkKind.UNSET)


def mark_of(value: Any) -> Mark:
    kind = type(value)
    if value is None:
        return UNSET
    name = value.name if kind is tempfile.TemporaryDirectory else value
    if type(name) in (str, PosixPath) and is_temporary_folder(str(name)):
        return Mark(MarkKind.BUFFER, str(name), _count_entries(name))
    if issubclass(kind, _SCALARS):
        return Mark(MarkKind.SCALAR, value if value == value else "nan")
    with suppress(RuntimeError, ValueError):  # An inference tensor, or a closed file.
        if kind in (io.StringIO, io.BytesIO):
            return Mark(MarkKind.BUFFER, id(value), value.tell())
        if is_model(value):
            return Mark(MarkKind.MODEL, id(value), content=_weight_updates(value))
        if (size := _size(value)) is not None:
            return Mark(MarkKind.COLLECTION, id(value), size, _content(value))
        return Mark(MarkKind.OTHER, id(value), content=_content(value))
    return Mark(MarkKind.OTHER, id(value))


def is_model(value: Any) -> bool:
    return _is_of(value, "torch.nn", "Module")


def _is_of(value: Any, module: str, name: str) -> bool:
    """Without importing a library that the script does not use."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _size(value: Any) -> int | None:
    kind = type(value)
    for collection in (list, dict, set, deque, tuple):
        if issubclass(kind, collection):
            return collection.__len__(value)
    if kind in (numpy.ndarray, numpy.memmap):
        return int(value.size)
    if kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue, queue.SimpleQueue):
        return int(value.qsize())
    if issubclass(kind, shelve.Shelf) or _is_of(value, "pandas", "DataFrame"):
        return len(value)
    return None


def _count_entries(folder: str | PosixPath) -> int:
    with suppress(OSError), os.scandir(folder) as entries:
        return len(list(itertools.islice(entries, _MOST_FOLDER_ENTRIES)))
    return 0


def _owns_memory(array: Any) -> bool:
    """Reading a view of other memory, such as shared memory that was closed, ends the process."""
    while isinstance(array.base, numpy.ndarray):
        array = array.base
    return bool(array.flags.owndata)


def _sample_of_file(name: Any) -> int | None:
    with suppress(OSError, TypeError), open(name, "rb") as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, size // _FILE_SAMPLES + 1)
        return zlib.crc32(b"".join(os.pread(file.fileno(), 4096, start) for start in starts))
    return None


def _content(value: Any) -> object:
    kind = type(value)
    if kind is list and MOST_ITEMS < len(value) <= _MOST_LIST_ITEMS:
        return hash(tuple(map(id, value)))  # It may be filled in, as `[None] * n` is.
    if kind is numpy.memmap and value.mode == "w+":  # In other modes, the workers share the file.
        return _sample_of_file(value.filename)
    if kind is numpy.ndarray and _owns_memory(value):
        spread = value.flat[:: value.size // _ARRAY_SAMPLES + 1]
        return zlib.crc32(value.flat[:_ARRAY_SAMPLES].tobytes() + spread.tobytes())
    if _is_of(value, "torch", "Tensor"):
        return _updates(value)
    return repr(value) if kind is itertools.count else None


def _weight_updates(model: Any) -> dict[int, int]:
    """By parameter. The last layers come first, since the first ones are the more often frozen."""
    pending = [model]
    updates: dict[int, int] = {}
    for _ in range(_MOST_SUBMODULES):
        if not pending:
            break
        members = vars(pending.pop())
        pending += (each for each in members.get("_modules", {}).values() if each is not None)
        weights = members.get("_parameters", {}).values()
        updates |= {id(each): _updates(each) for each in weights if each is not None}
    return updates


def _updates(tensor: Any) -> int:
    """Torch counts the changes that are made in place. Reading that does not wait for a GPU."""
    return int(tensor._version)  # noqa: SLF001
