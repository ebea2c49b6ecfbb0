"""Iterators that a loop carries from one epoch to the next, such as ``cycle(loader)``.

Few of them can be pickled. So one that the set-up has made is replaced by a wrapper that counts
its items, and after a resume the new one is advanced by as many.
"""

# A DataLoader's iterator shows its place only in private attributes.
# ruff: noqa: SLF001

from __future__ import annotations

import dis
import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from ..context import raise_if_interrupted
from ..introspection import is_a, is_array, is_users, nested_code
from ..object_state import checksum_of, is_same
from ..snapshot import Snapshot, Unsavable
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

    def __iter__(self) -> CountedIterator:
        return self

    def __next__(self) -> Any:
        if getattr(_drawing, "is_inside", False):  # The outer iterator will draw this again.
            return next(self.wrapped)
        before, _drawing.is_inside = rng.cpu_state(), True
        try:
            return next(self.wrapped)
        finally:
            _drawing.is_inside = False
            if before != rng.cpu_state():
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
        return found

    def place(self) -> tuple[int, dict[int, list[Any]]]:
        if self._uncounted:
            raise Unsavable(
                f"The place in a {type(self.wrapped).__name__} can't be saved once its "
                f"{self._uncounted}() is used. Take its items with next()."
            )
        return self._drawn, self._random_before

    def advance_to(self, drawn: int, random_before: dict[int, list[Any]]) -> None:
        """It leaves the global generators as they were."""
        outer = rng.cpu_state()
        states = {at - self._drawn: state for at, state in random_before.items()}
        skip(self, drawn - self._drawn, states, rng.set_cpu_state)
        self._random_before = random_before
        rng.set_cpu_state(outer)


class GeneratorInputs:
    """The variables and weights that a generator of the user's reads.

    Once the loop has changed one, advancing the generator again would lead somewhere else, as with
    episodes that a policy plays.
    """

    def __init__(self, generator: Any, skip: Callable[[object], bool]) -> None:
        self._generator, code = generator, generator.gi_code
        steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
        self._names = {s.argval for s in steps if s.opname in ("LOAD_DEREF", "LOAD_GLOBAL")}
        self._names -= {s.argval for s in steps if s.opname.startswith("STORE")}
        self._before = self._variables()
        roots = self._before | frames.read(generator.gi_frame)
        attributes = getattr(roots.pop("self", None), "__dict__", {})
        roots |= {name: attributes[name] for name in code.co_names if name in attributes}
        weights: list[Any] = []

        def is_skipped(thing: Any) -> bool:
            if is_a(thing, "torch.nn", "Parameter"):
                weights.append(thing)
            return is_array(thing) or skip(thing)

        Snapshot(roots, skip=is_skipped)
        self._weights = [(each, checksum_of(each, is_sampled=True)) for each in weights]

    def check(self) -> None:
        now = self._variables()
        causes = [f"`{n}`" for n, v in now.items() if not is_same(self._before.get(n), v)]
        if any(checksum_of(each, is_sampled=True) != was for each, was in self._weights):
            causes.append("a model")
        if causes:
            raise Unsavable(
                f"The place in `{self._generator.__name__}()` can't be saved, since it reads "
                f"{causes[0]}, which the loop changes. Write it as a class with __next__."
            )

    def _variables(self) -> dict[str, Any]:
        frame = self._generator.gi_frame
        found = frame.f_globals | frames.read(frame) if frame else {}
        return {name: found[name] for name in sorted(self._names) if name in found}


def users_generators_in(iterator: Any, depth: int = 3) -> Iterator[Any]:
    """Itself, or those that it wraps, as ``enumerate`` and ``zip`` do."""
    if type(iterator) is GeneratorType and iterator.gi_frame:
        yield from [iterator] if is_users(iterator.gi_frame.f_globals) else []
    if depth and (type(iterator) is tuple or hasattr(type(iterator), "__next__")):
        for inner in gc.get_referents(iterator)[:50]:
            yield from users_generators_in(inner, depth - 1)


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
    batches = iter(loader)
    if order is None:  # Workers have fetched ahead, so the rest of this pass gets a new order.
        skip(batches, drawn)
    else:
        batches._sampler_iter, batches._num_yielded = order, drawn
    return batches
