"""The place in the data: how a pass over a loader is saved, and found again after a resume.

A pass starts again with the random state that it first began with, and so gets the same batches.
Those that were trained on are skipped, and then the checkpoint's state is put in place. A loader
that saves its own place is restored through its ``state_dict`` instead.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from ..weights_only import to_plain
from . import rng
from .iterators import skip
from .objects import UserObjects, is_stateful, load_state

OnArrival = Callable[[Collection[str]], None]
"""Called at the checkpoint's own step, with the names of the loaders that are there already."""


class LoaderPass:
    """One pass over a loader, for ``observe`` and for ``fit``."""

    def __init__(
        self, batches: Any, generators: list[Any] | None = None, *, starts_loader: bool = True
    ) -> None:
        """``starts_loader`` allows asking torchdata's loader for its state, which starts it."""
        self.taken = 0
        self.is_over = False
        self._generators = rng.generators_of(batches) if generators is None else generators
        self._loader = batches if is_stateful(batches) else None
        may_ask = starts_loader or not hasattr(batches, "next_iter_state")
        self.start = {**self._source_state(may_ask), "random": rng.global_state()}
        self._after_first_batch: str | None = None

    def count(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            self.taken += 1
            if self.taken == 1 and self._loader is not None and self.start["loader"] is not None:
                self._after_first_batch = described(self._loader.state_dict())
            yield batch
        self.is_over = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": self.start,
            "now": self._source_state(),
            "after_first_batch": self._after_first_batch,
            "taken": self.taken,
            "is_over": self.is_over,
        }

    def resume(self, batches: Iterable[Any], state: Mapping[str, Any]) -> Iterator[Any]:
        """The batches that are left."""
        self.taken, self.start = state["taken"], state["start"]
        self._after_first_batch = state["after_first_batch"]
        # A loader's state may count only its epochs. Then it has to be replayed like any other.
        now = state["now"]["loader"]
        knows_its_place = self._loader is not None and described(now) != self._after_first_batch
        has_to_move = isinstance(batches, Iterator) and self._loader is None
        if state["is_over"] and not has_to_move:
            self._set_source_state(state["now"])
            return iter(())
        self._set_source_state(state["now" if knows_its_place else "start"])
        rng.set_global_state(self.start["random"])
        left = iter(batches)
        skip(left, 0 if knows_its_place else self.taken + state["is_over"])
        self._set_source_state(state["now"] | {"loader": None})
        return left

    def _source_state(self, may_ask: bool = True) -> dict[str, Any]:
        loader = None
        if self._loader is not None and may_ask:
            loader = copy.deepcopy(self._loader.state_dict())
        return {"generators": [each.get_state() for each in self._generators], "loader": loader}

    def _set_source_state(self, state: Mapping[str, Any]) -> None:
        if self._loader is not None and state["loader"] is not None:
            load_state(self._loader, copy.deepcopy(state["loader"]))
        for generator, saved in zip(self._generators, state["generators"], strict=False):
            generator.set_state(saved)


def described(state: Any) -> str:
    """Equal for equal states, also once one of them has been saved and read again."""
    return repr(to_plain({"loader": state})[0])


class StepResume:
    def __init__(self, objects: UserObjects | None) -> None:
        """``objects`` are those that code at the top of an epoch may change; ``fit`` has none."""
        self._objects = objects
        self._epoch_start: dict[str, Any] | None = None
        self._passes: list[LoaderPass] = []
        self._saved: list[Mapping[str, Any]] = []  # The passes still to be replayed.
        self._moved: set[str] = set()

    def begin_epoch(self) -> None:
        if self._objects is None:
            return
        if self._saved and self._epoch_start:
            self._objects.set_data_state(self._epoch_start["data"])
            rng.set_global_state(self._epoch_start["random"])
        else:
            self._epoch_start = {"data": self._objects.data_state(), "random": rng.global_state()}

    def end_epoch(self) -> None:
        if self._saved:
            raise RuntimeError(
                "This epoch was saved within a call of run.steps() that has not come again. With "
                "resume_steps=True, an epoch must make the same calls each time."
            )
        self._passes = []

    def batches(self, batches: Iterable[Any], on_arrival: OnArrival) -> Iterator[Any]:
        """Those not yet trained on."""
        self._passes.append(current := LoaderPass(batches))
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
        things = self._objects.iterables() if self._objects else {}
        return {name: described(thing.state_dict()) for name, thing in things.items()}

    def state_dict(self) -> dict[str, Any]:
        passes = [each.state_dict() for each in self._passes]
        return {"epoch_start": self._epoch_start if passes else None, "passes": passes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epoch_start, self._saved = state["epoch_start"], list(state["passes"])
