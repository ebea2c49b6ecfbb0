"""The place in the data: how a pass over a loader is saved, and found again after a resume.

A pass starts again with the random state that it first began with, and so gets the same batches.
Those that were trained on are skipped. A loader that saves its own place is restored through its
``state_dict`` instead.

``LoaderPass`` does that for every way of training. Lightning and Transformers iterate by
themselves, and use it directly. The other classes serve ``run.steps`` and ``fit``. The keys in
their states are part of the checkpoint format.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any

from .batches import length_of
from .checkpoint import rng
from .checkpoint.iterators import skip
from .checkpoint.loop_snapshot import is_stateful_data
from .checkpoint.objects import UserObjects, load_state
from .checkpoint.variables import Variables
from .introspection import is_a, is_array, is_stateful
from .weights_only import to_plain

OnArrival = Callable[[Collection[str]], None]
"""Called at the checkpoint's own step, with the names of the loaders that are there already."""

_END = object()
_INNER = ("source", "iterable", "loader", "dataset", "batch_sampler", "sampler")
"""Where a rank's shard, a progress bar, a wrapper, a loader and a subset keep their source."""


class LoaderPass:
    def __init__(self, loaders: Sequence[Any], start: Mapping[str, Any] | None = None) -> None:
        """Make it just before ``iter``. Given an earlier pass's ``start``, it repeats that pass."""
        self.loaders, self.taken = loaders, 0
        if start:
            rng.restore(start, loaders)
        self.start = start or rng.take(loaders)
        """The random state in which it began."""

    def replay(
        self, batches: Iterator[Any], taken: int, later: Mapping[int, Any], *, may_end: bool = False
    ) -> None:
        """Skip the batches that were trained on.

        ``later`` has random states by the number of batches before them, for a loader that draws
        once the training has drawn too.
        """
        found = skip(batches, taken, later, partial(rng.restore, loaders=self.loaders))
        if found < taken and not may_end:
            raise RuntimeError(
                f"The training data now ends after {found} batches, and the checkpoint lies after "
                f"{taken}. Put the data back, or start the run again."
            )
        self.taken = taken


def own_state(loader: Any, *, may_start: bool = True) -> Any:
    """A copy of its ``state_dict``, or ``None``. Asking torchdata's loader for that starts it."""
    may_ask = saves_place(loader) and (may_start or not hasattr(loader, "next_iter_state"))
    return copy.deepcopy(loader.state_dict()) if may_ask else None


def saves_place(loader: Any) -> bool:
    """Whether its ``state_dict`` is to be used within a pass.

    The loader of ``torchdata.nodes`` would begin another pass if its state lay at the end of one.
    """
    return is_stateful(loader) and not is_a(loader, "torchdata.nodes", "Loader")


def described(state: Any) -> str:
    """Equal for equal states, also once one of them has been saved and read again.

    A loader's state may count only its epochs. That shows in its being the same as after the first
    batch, and such a loader has to be replayed like any other.
    """
    return repr(to_plain({"loader": state})[0])


class _CountedPass(LoaderPass):
    """A pass whose batches go through ``count``, so that it can save and resume by itself."""

    def __init__(self, loader: Any, *, may_start: bool = True) -> None:
        self._loader, self._generators = loader, rng.generators_of(loader)
        before = _source_state(loader, self._generators, may_start)
        super().__init__([loader])
        self._first = {**before, "random": self.start["global"]}
        self._after_first_batch: str | None = None
        self.is_over = False

    def count(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            self.taken += 1
            if self.taken == 1 and self._first["loader"] is not None:
                self._after_first_batch = described(self._loader.state_dict())
            yield batch
        self.is_over = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": self._first,
            "now": _source_state(self._loader, self._generators),
            "after_first_batch": self._after_first_batch,
            "taken": self.taken,
            "is_over": self.is_over,
        }

    def resume(self, batches: Iterable[Any], state: Mapping[str, Any]) -> Iterator[Any]:
        """The batches that are left."""
        self._first, self._after_first_batch = state["start"], state["after_first_batch"]
        now, has_state, left = state["now"], saves_place(self._loader), iter(())
        knows_its_place = has_state and described(now["loader"]) != self._after_first_batch
        go_to = partial(_load_source, self._loader, self._generators)
        if state["is_over"] and (has_state or not isinstance(batches, Iterator)):
            go_to(now)
        else:
            go_to(now if knows_its_place else self._first)
            rng.set_global_state(self._first["random"])
            taken = 0 if knows_its_place else state["taken"] + state["is_over"]
            # Not `iter`: many loaders return themselves from it, and a loop would start them again.
            self.replay(left := (batch for batch in batches), taken, {}, may_end=True)
            go_to(now | {"loader": None})
        self.taken = state["taken"]
        return left


class StepResume:
    """The passes of one epoch of a ``Run``: one for each call of ``run.steps``."""

    def __init__(self, objects: UserObjects | None) -> None:
        """``objects`` are those that code at the top of an epoch may change; ``fit`` has none."""
        self._sources = objects.sources() if objects else None
        self._epoch_start: dict[str, Any] | None = None
        self._passes: list[_CountedPass] = []
        self._saved: list[Mapping[str, Any]] = []  # The passes still to be replayed.
        self._moved: set[str] = set()

    def begin_epoch(self) -> None:
        if self._sources is None:
            return
        if self._saved and self._epoch_start:
            for name, source in self._sources.items():
                load_state(source, self._epoch_start["data"][name])
            rng.set_global_state(self._epoch_start["random"])
        else:
            data = {name: own_state(source) for name, source in self._sources.items()}
            self._epoch_start = {"data": data, "random": rng.global_state()}

    def end_epoch(self) -> None:
        if self._saved:
            raise RuntimeError(
                "This epoch was saved within a call of run.steps() that has not come again. With "
                "resume_steps=True, an epoch must make the same calls each time."
            )
        self._passes = []

    def batches(self, batches: Iterable[Any], on_arrival: OnArrival) -> Iterator[Any]:
        """Those not yet trained on."""
        self._passes.append(current := _CountedPass(batches))
        if not self._saved:
            return current.count(batches)
        before = self._places()
        left = current.resume(batches, self._saved.pop(0))
        self._moved |= {name for name, now in self._places().items() if now != before[name]}
        if self._saved:
            current.is_over = True
            return iter(())
        on_arrival(self._moved)
        return current.count(left)

    def skip_replay(self, on_arrival: OnArrival) -> None:
        """The loop has ended before it came to the checkpoint's step again."""
        if self._saved:
            self._saved = []
            on_arrival(())

    def _places(self) -> dict[str, str]:
        loaders = (each for each in (self._sources or {}).items() if is_stateful_data(each[1]))
        return {name: described(loader.state_dict()) for name, loader in loaders}

    def state_dict(self) -> dict[str, Any]:
        passes = [each.state_dict() for each in self._passes]
        return {"epoch_start": self._epoch_start if passes else None, "passes": passes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epoch_start, self._saved = state["epoch_start"], list(state["passes"])


class FitData:
    """Gives each of ``fit``'s epochs the whole loader, or a round of ``steps`` batches.

    A round goes on from where the last one ended, so its pass may be older than its epoch.
    """

    def __init__(self, train: Any, val: Any, steps: int | None) -> None:
        self._train, self._loaders, self.steps = train, [train, val], steps
        self._in_round = self._passes = 0
        self._generators = rng.generators_of(train) + rng.generators_of(val)
        self._variables = Variables()
        self._pass: _CountedPass | None = None
        self._saved_pass: Mapping[str, Any] | None = None
        self._iterator: Iterator[Any] = iter(())
        self._torch_state: Any = None

    def watch(self, variables: Variables, roots: dict[str, Any]) -> None:
        """Have the attributes and generators of the datasets and samplers saved too.

        ``roots`` has the loaders as the user gave them, before ranks shared them out.
        """
        self._variables = variables
        restored = [self._train] if saves_place(self._train) else []
        if restored and not is_stateful(dataset := getattr(self._train, "dataset", None)):
            roots = roots | {"train.dataset": dataset}
        # A stream is replayed from its start, which puts its state right. Ready batches have
        # none, and reading them all at each epoch would cost a small model 4% of its time. The
        # first one shows whether the set-up has made the same data again.
        roots = {name: r[:1] if type(r) in (list, tuple) else r for name, r in roots.items()}
        variables.watch({n: r for n, r in roots.items() if not _is_stream(r)}, restored)

    def epoch(self, number: int, is_resumed: bool) -> Any:
        """Its batches. ``is_resumed`` says that the checkpoint lies within this epoch."""
        if self.steps is not None:
            return self
        if not is_resumed:
            self._variables.mark_start()
        self._passes = number
        self._announce_pass()
        return self._train

    def arrive(self) -> None:
        """The replay of an epoch has come to the checkpoint's step."""
        self._find_place()
        self._variables.load_now()

    def end_epoch(self) -> None:
        if self.steps is None:
            self._variables.forget_start()

    def close(self) -> None:
        if self._saved_pass:  # The run had ended already, and a later one may use the same data.
            self._variables.load_now()
        self._iterator = iter(())  # A DataLoader's workers end with the old one.

    def state_dict(self) -> dict[str, Any]:
        return {
            **_source_state(self._train, self._generators),
            "pass": self._saved_pass or (self._pass and self._pass.state_dict()),
            "passes": self._passes,
            "in_round": self._in_round,
            "torch": self._torch_state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_pass = state["pass"] if "pass" in state else _pass_of_format_2(state)
        self._torch_state, self._in_round = state["torch"], state.get("in_round", 0)
        self._iterator, self._passes = iter(()), state.get("passes", 0)
        _load_source(self._train, self._generators, state)

    def __iter__(self) -> Iterator[Any]:
        self._find_place()
        while self._in_round < (self.steps or 0):
            batch = next(self._iterator, _END)
            if batch is _END and (batch := next(self._begin_pass(), _END)) is _END:
                return
            self._in_round += 1
            yield batch
        self._in_round = 0

    def _find_place(self) -> None:
        """After a resume, load the pass again up to the checkpoint's batch."""
        if saved := self._saved_pass:
            now, own = rng.take(self._loaders), self._torch_state
            self._saved_pass, self._torch_state = None, saved["start"]["random"]["torch"]
            self._pass = _CountedPass(self._train, may_start=False)
            self._iterator = self._pass.count(self._pass.resume(self._batches(), saved))
            self._torch_state = own
            rng.restore(now, self._loaders)
            self._variables.load_now()

    def _begin_pass(self) -> Iterator[Any]:
        import torch

        seed = int(torch.empty((), dtype=torch.int64).random_())
        self._torch_state = torch.Generator().manual_seed(seed).get_state()
        self._variables.mark_start()
        self._pass = _CountedPass(self._train, may_start=False)
        self._pass.start["global"]["torch"] = self._torch_state
        self._passes += 1
        self._iterator = self._pass.count(self._batches())
        return self._iterator

    def _announce_pass(self) -> None:
        """A dataset or a sampler shuffles by the number that ``set_epoch`` has given it."""
        owners = [self._train]
        for owner in owners:
            if hasattr(type(owner), "set_epoch"):
                owner.set_epoch(self._passes - 1)
            for inner in (getattr(owner, name, None) for name in _INNER):
                if isinstance(inner, Iterable | Sized) and id(inner) not in map(id, owners):
                    owners.append(inner)

    def _batches(self) -> Iterator[Any]:
        """The loader draws from a stream of its own.

        Mixed with dropout's draws, its shuffling could not be repeated without the training.
        """
        import torch

        batches = None
        while True:
            outer = torch.get_rng_state()
            torch.set_rng_state(self._torch_state)
            try:
                if batches is None:  # Starting a loader draws numbers too.
                    self._announce_pass()
                    batches = iter(self._train)
                batch = next(batches, _END)
            finally:
                self._torch_state = torch.get_rng_state()
                torch.set_rng_state(outer)
            if batch is _END:
                return
            yield batch


def _is_stream(loader: Any) -> bool:
    """An iterator, unless it holds the samples as arrays, which it may shuffle at each ``iter``."""
    if not isinstance(loader, Iterator):
        return False
    held = getattr(loader, "__dict__", {}).values()
    parts = (part for each in held for part in (each if type(each) in (list, tuple) else [each]))
    batches = length_of(loader) or math.inf
    return not any(is_array(part) and (length_of(part) or 0) >= batches for part in parts)


def _source_state(loader: Any, generators: list[Any], may_start: bool = True) -> dict[str, Any]:
    own = own_state(loader, may_start=may_start)
    return {"generators": [each.get_state() for each in generators], "loader": own}


def _load_source(loader: Any, generators: list[Any], state: Mapping[str, Any]) -> None:
    if is_stateful(loader) and state["loader"] is not None:
        load_state(loader, copy.deepcopy(state["loader"]))
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved)


def _pass_of_format_2(state: Mapping[str, Any]) -> dict[str, Any] | None:
    if (start := state["at_pass_start"]) is None:
        return None
    random = start["global"] | {"torch": start["torch"]}
    return {
        "start": {"generators": start["own"], "loader": start.get("loader"), "random": random},
        "now": {"generators": state["generators"], "loader": state["loader"]},
        "after_first_batch": start.get("after_first_batch"),
        "taken": state["taken"],
        "is_over": False,
    }
