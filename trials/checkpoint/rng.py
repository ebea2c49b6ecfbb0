"""Saving and restoring random generators: the global ones, and a loader's own."""

from __future__ import annotations

import gc
import hashlib
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np

from ..introspection import is_a
from ..object_state import generator_state, set_generator_state
from ..seeding import entropy

if TYPE_CHECKING:
    import torch


def global_state() -> dict[str, Any]:
    """Without torch's, in a process that has not imported it."""
    version, words, spare = random.getstate()
    state: dict[str, Any] = {
        # An array, because torch.save calls back into Python for each item of a tuple.
        "python": (version, np.array(words), spare),
        "numpy": np.random.get_state(legacy=False),
        "entropy": dict(entropy.drawn),
    }
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        state["next_hook"] = torch.utils.hooks.RemovableHandle.next_id
        state["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        state["mps"] = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    return state


def set_global_state(state: Mapping[str, Any]) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    entropy.drawn = Counter(state.get("entropy", entropy.drawn))
    if "torch" not in state:
        return
    import torch

    torch.set_rng_state(state["torch"])
    handles = torch.utils.hooks.RemovableHandle  # A new hook must not replace a restored one.
    handles.next_id = max(handles.next_id, state.get("next_hook", 0))
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.init()  # type: ignore[no-untyped-call]  # Or a seed that waits for it would win.
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if state.get("mps") is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


def reseed_cudnn() -> None:
    """Have cuDNN seed the dropout of recurrent layers anew, as it does after a resume.

    That has a generator of its own, which can't be saved. It takes a new seed from CUDA's
    whenever CUDA's state is set.
    """
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())


@contextmanager
def kept_across_imports() -> Iterator[None]:
    """In the block, each of this thread's imports leaves the global generators as it found them.

    A module runs once in a process. Otherwise a process's first trial would make another split than
    its own resume does: importing rich is enough for that.
    """
    machinery: Any = sys.modules["_frozen_importlib"]
    load, owner, is_inside = machinery._find_and_load, threading.get_ident(), False  # noqa: SLF001
    numpys = partial(np.random.get_state, legacy=False), np.random.set_state
    accessors: Any = (random.getstate, random.setstate), numpys

    def find_and_load(name: str, *rest: Any) -> Any:
        """torch imports modules while it traces a model, so this must not compute with tensors."""
        nonlocal is_inside
        if is_inside or name in sys.modules or threading.get_ident() != owner:
            return load(name, *rest)
        states = [(put, get()) for get, put in accessors]
        if own := getattr(sys.modules.get("torch"), "default_generator", None):
            states.append((own.set_state, own.get_state()))
        drawn, is_inside = entropy.drawn.copy(), True
        try:
            return load(name, *rest)
        finally:
            if not own and (new := getattr(sys.modules.get("torch"), "default_generator", None)):
                new.manual_seed(entropy.seed)
            for put, state in states:
                put(state)
            entropy.drawn, is_inside = drawn, False

    with patch.object(machinery, "_find_and_load", find_and_load):
        yield


def take(loaders: Iterable[Any]) -> dict[str, Any]:
    """The random state that decides these loaders' batches: the global one, and their own."""
    own = [[each.get_state() for each in generators_of(loader)] for loader in loaders]
    return {"global": global_state(), "loaders": own}


def restore(taken: Mapping[str, Any], loaders: Iterable[Any]) -> None:
    set_global_state(taken["global"])
    for loader, states in zip(loaders, taken["loaders"], strict=False):
        for generator, state in zip(generators_of(loader), states, strict=False):
            generator.set_state(state)


class GeneratorState:
    """Gives a generator of Python, NumPy or torch the two methods that a checkpoint needs."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"state": generator_state(self._generator)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        set_generator_state(self._generator, state["state"])


def generators_of(loader: Any) -> list[torch.Generator]:
    """Those of a loader and of its samplers, also inside a tqdm bar."""
    found: list[torch.Generator] = []
    owners = [loader]
    for _ in range(4):
        for owner in owners:
            generator: Any = getattr(owner, "generator", None)
            if is_a(generator, "torch", "Generator") and not any(g is generator for g in found):
                found.append(generator)
        inner = ("iterable", "batch_sampler", "sampler")
        owners = [
            o for owner in owners for n in inner if (o := getattr(owner, n, None)) is not None
        ]
    return found


@dataclass
class _LoaderGenerator:
    generator: torch.Generator
    origin: str  # A fingerprint of the loader and the generator, when first seen.
    carried: bool | None = None  # Whether it goes on from epoch to epoch; unknown in the first.
    at_boundary: torch.Tensor | None = None


class LoaderGenerators:
    """The generators of the loaders that pass through ``steps``.

    After a resume, a loader is first seen in the middle of an epoch, so its generator is restored
    then. One that the user makes or seeds anew for each epoch must be left as it is.
    """

    def __init__(self) -> None:
        self._slots: dict[tuple[int, int], _LoaderGenerator] = {}
        self._saved: dict[tuple[int, int], dict[str, Any]] = {}
        self._loaders_seen = 0

    def see(self, loader: Any, is_saved: Callable[[object], bool]) -> None:
        """``is_saved`` tells the generators that are saved among the loop's variables."""
        self._loaders_seen += 1
        for index, generator in enumerate(generators_of(loader)):
            key = (self._loaders_seen, index)
            if any(k < key and s.generator is generator for k, s in self._slots.items()):
                continue
            if is_saved(generator) and key not in self._saved:
                self._slots.pop(key, None)
                continue
            if slot := self._slots.get(key):
                before = slot.at_boundary
                slot.carried = before is not None and before.equal(generator.get_state())
                slot.generator = generator
                continue
            slot = self._slots[key] = _LoaderGenerator(generator, _fingerprint(loader, generator))
            if saved := self._saved.pop(key, None):
                untouched = saved["origin"] == slot.origin
                slot.carried = untouched if saved["carried"] is None else saved["carried"]
                if slot.carried:
                    generator.set_state(saved["state"])
                    slot.origin = saved["origin"]

    def end_epoch(self) -> None:
        self._loaders_seen = 0
        for slot in self._slots.values():
            slot.at_boundary = slot.generator.get_state()

    def state_dict(self) -> dict[str, Any]:
        slots = {
            key: {"origin": slot.origin, "carried": slot.carried, "state": slot.at_boundary}
            for key, slot in self._slots.items()
            if slot.at_boundary is not None
        }
        return {"slots": [(*key, slot) for key, slot in (self._saved | slots).items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = {(loader, index): slot for loader, index, slot in state["slots"]}

    def catch_up_unseen(self) -> None:
        """For a finished call, whose loaders never pass by, though a later call may use them."""
        if not self._saved:
            return
        from torch.utils.data import DataLoader

        loaders = [each for each in gc.get_objects() if issubclass(type(each), DataLoader)]
        living = [(_fingerprint(each, g), g) for each in loaders for g in generators_of(each)]
        for saved in self._saved.values():
            matches = {id(g): g for origin, g in living if origin == saved["origin"]}
            # Several alike belong to a fold each, and this fold's is not used again.
            if len(matches) == 1:
                matches.popitem()[1].set_state(saved["state"])


def _fingerprint(loader: Any, generator: torch.Generator) -> str:
    sampler = getattr(getattr(loader, "iterable", loader), "sampler", None)
    digest = hashlib.sha256(generator.get_state().numpy().tobytes()).hexdigest()
    return f"{type(sampler).__name__}:{digest}"
