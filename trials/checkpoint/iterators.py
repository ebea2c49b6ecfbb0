"""Iterators that a loop carries from one epoch to the next, such as ``cycle(loader)``.

Few of them can be pickled. So one that the set-up has made is replaced by a wrapper that counts
its items, and after a resume the new one is advanced by as many.
"""

# A DataLoader's iterator shows its place only in private attributes.
# ruff: noqa: SLF001

from __future__ import annotations

import gc
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from ..context import raise_if_interrupted
from ..introspection import is_users
from ..snapshot import Unsavable
from . import frames, rng

# The random state is kept for this many of the first draws that use it, and as many of the last.
# That covers the shuffles of a loader, though not an augmentation of every batch.
_KEPT_STATES = 8

_DRAWING_METHODS = ("next", "send", "read", "get_chunk")
_END = object()
_drawing = threading.local()


def skip(
    items: Iterator[Any],
    count: int,
    random_before: Mapping[int, Any] | None = None,
    restore: Callable[[Any], None] = rng.set_global_state,
) -> int:
    """Draw items again, some from the random state that they first had. Returns how many."""
    for index in range(count):
        if random_before and index in random_before:
            restore(random_before[index])
        if next(items, _END) is _END:
            return index
        raise_if_interrupted()
    return count


class CountedIterator:
    def __init__(self, wrapped: Iterator[Any]) -> None:
        self.wrapped = wrapped
        self._drawn = 0
        self._random_before: dict[int, list[Any]] = {}
        self._uncounted: str | None = None
        self.weights_used: set[int] = set()
        """The ids of the parameters of modules that have run during a draw."""

    def __iter__(self) -> CountedIterator:
        return self

    def __next__(self) -> Any:
        if getattr(_drawing, "is_inside", False):  # The outer iterator will draw this again.
            return next(self.wrapped)
        before, _drawing.is_inside = _random_state(), True
        try:
            with weights_in_use(self.weights_used):
                return next(self.wrapped)
        finally:
            _drawing.is_inside = False
            if before != _random_state():
                self._random_before[self._drawn] = before
                if len(self._random_before) > 2 * _KEPT_STATES:
                    del self._random_before[list(self._random_before)[_KEPT_STATES]]
            self._drawn += 1

    def __len__(self) -> int:
        return len(self.wrapped)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "wrapped"), name)
        if name in _DRAWING_METHODS:
            self._uncounted = name
        elif name == "reset":  # It is then like the new one that a resume gets.
            self._drawn, self._random_before = 0, {}
        return found

    def place(self) -> tuple[int, dict[int, list[Any]], list[dict[str, float]]]:
        if self._uncounted:
            raise Unsavable(
                f"The place in a {type(self.wrapped).__name__} can't be saved once its "
                f"{self._uncounted}() is used. Take its items with next()."
            )
        numbers = list(map(_numbers_in, _users_frames_in(self.wrapped)))
        return self._drawn, self._random_before, numbers

    def advance_to(
        self, drawn: int, random_before: dict[int, list[Any]], numbers: Iterable[Any] = ()
    ) -> None:
        """It leaves the global generators as they were."""
        outer = _random_state()
        states = {at - self._drawn: state for at, state in random_before.items()}
        skip(self, drawn - self._drawn, states, _set_random_state)
        self._random_before = random_before
        _set_random_state(outer)
        # They may have followed from variables that the loop has changed.
        for frame, saved in zip(_users_frames_in(self.wrapped), numbers, strict=False):
            frames.write(frame, {name: saved[name] for name in saved.keys() & _numbers_in(frame)})


def weights_in_use(ids: set[int]) -> AbstractContextManager[Any]:
    """In the block, ``ids`` gets those of the parameters of each module that runs."""

    def note(module: Any, inputs: Any) -> None:
        ids.update(map(id, module._parameters.values()))

    modules = sys.modules.get("torch.nn.modules.module")
    return modules.register_module_forward_pre_hook(note) if modules else nullcontext()


def _numbers_in(frame: FrameType) -> dict[str, float]:
    """Those that a generator carries to its next item, such as a position in a text."""
    names = frames.live_names(frame.f_code, max(frame.f_lasti, 0)) & {*frame.f_code.co_varnames}
    return {n: v for n, v in frames.read(frame).items() if n in names and type(v) in (int, float)}


def _users_frames_in(iterator: Any, depth: int = 3) -> Iterator[FrameType]:
    """Of the user's generators: itself, or those that it wraps, as ``enumerate`` and ``zip`` do."""
    if type(iterator) is GeneratorType and (frame := iterator.gi_frame):
        yield from [frame] if is_users(frame.f_globals) else []
    elif depth and (type(iterator) is tuple or hasattr(type(iterator), "__next__")):
        for inner in gc.get_referents(iterator)[:50]:
            yield from _users_frames_in(inner, depth - 1)


def wraps_any(thing: Any, targets: set[int], depth: int = 3) -> bool:
    """Whether an iterator takes its items from one of the objects with these ids."""
    if id(thing) in targets:
        return True
    if not depth or issubclass(type(thing), type | ModuleType | FunctionType | list):
        return False
    return any(wraps_any(inner, targets, depth - 1) for inner in gc.get_referents(thing)[:50])


def fix_remaining_order(batches: Any) -> bool:
    """Have a DataLoader's iterator draw the rest of its order now. Returns whether it did."""
    can_list = type(batches).__name__ == "_SingleProcessDataLoaderIter" and batches._num_yielded
    is_listed = type(batches._sampler_iter) is type(iter([]))
    if (
        is_listed
        or not can_list
        or batches._dataset_kind
        or not hasattr(batches._index_sampler, "__len__")
    ):
        return False
    batches._sampler_iter = iter(list(islice(batches._sampler_iter, len(batches._index_sampler))))
    return True


def reduce_loader_iterator(batches: Any, loaders: Iterable[Any]) -> Any:
    """For one that the loop has made, as after ``except StopIteration: batches = iter(loader)``."""
    for loader in loaders:
        if loader._index_sampler is batches._index_sampler:
            order: Any = (
                batches._sampler_iter if type(batches._sampler_iter) is type(iter([])) else None
            )
            return _loader_iterator, (loader, batches._num_yielded, order)
    return NotImplemented


def _loader_iterator(loader: Any, drawn: int, order: Iterator[Any] | None) -> Any:
    """It leaves the global generators as they were."""
    outer, batches = _random_state(), iter(loader)
    if order is None:  # Workers have fetched ahead, so the rest of this pass gets a new order.
        skip(batches, drawn)
    else:
        batches._sampler_iter, batches._num_yielded = order, drawn
    _set_random_state(outer)
    return batches


def _random_state() -> list[Any]:
    """That of the CPU's generators, in a form that is quick to take and to compare."""
    torch = sys.modules.get("torch")
    name, keys, *rest = np.random.get_state()
    own = torch and torch.get_rng_state().numpy().tobytes()
    return [random.getstate(), (name, np.asarray(keys).tobytes(), *rest), own]


def _set_random_state(state: list[Any]) -> None:
    python, (name, keys, *rest), own = state
    random.setstate(python)
    legacy: Any = (name, np.frombuffer(keys, np.uint32), *rest)
    np.random.set_state(legacy)
    if own and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.frombuffer(bytearray(own), dtype=torch.uint8))
