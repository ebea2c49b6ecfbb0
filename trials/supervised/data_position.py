"""The batches of each of ``fit``'s epochs, and where in its data a resumed run stands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..checkpoint import rng
from ..checkpoint.loader import LoaderPass
from ..checkpoint.objects import is_stateful, load_state
from ..checkpoint.variables import Variables
from .sharding import Shard

_END = object()


class DataPosition:
    """Gives each epoch the whole loader, or a round of ``steps`` batches from where it was."""

    def __init__(self, train: Iterable[Any], val: Iterable[Any], steps: int | None) -> None:
        self._train: Any = train
        self._val, self.steps = val, steps
        self._in_round = self._passes = 0
        self._generators = rng.generators_of(train) + rng.generators_of(val)
        self._variables = Variables()
        # These are for rounds, whose passes over the loader go on from epoch to epoch.
        self._pass: LoaderPass | None = None
        self._saved_pass: Mapping[str, Any] | None = None
        self._iterator: Iterator[Any] | None = None
        self._torch_state: Any = None

    def watch(self, variables: Variables) -> None:
        """Have the attributes and generators of the datasets and samplers saved too."""
        self._variables, given = variables, {"train": self._train, "val": self._val}
        roots = {
            name: each.source if isinstance(each, Shard) else each for name, each in given.items()
        }
        restored = [self._train] if is_stateful(self._train) else []
        if restored and not is_stateful(dataset := getattr(self._train, "dataset", None)):
            roots["train.dataset"] = dataset
        # An iterator is replayed from its start, which puts its state right. Ready batches have
        # none, and reading them all at each epoch would cost a small model 4% of its time. The
        # first one shows whether the set-up has made the same data again.
        roots = {name: r[:1] if type(r) in (list, tuple) else r for name, r in roots.items()}
        variables.watch({n: r for n, r in roots.items() if not isinstance(r, Iterator)}, restored)

    def epoch(self, number: int, is_resumed: bool) -> Iterable[Any]:
        """``is_resumed`` says that the checkpoint lies within this epoch."""
        if self.steps is not None:
            return self
        if not is_resumed:
            self._variables.mark_start()
        self._passes = number
        self._announce_pass()
        return self._train  # type: ignore[no-any-return]

    def arrive(self) -> None:
        """The replay of an epoch has come to the checkpoint's step."""
        self._find_place()
        self._variables.load_now()

    def end_epoch(self) -> None:
        if self.steps is None:
            self._variables.forget_start()

    def random_state(self) -> dict[str, Any]:
        return rng.take([self._train, self._val])

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        rng.restore(state, [self._train, self._val])

    def close(self) -> None:
        if self._saved_pass:  # The run had ended already, and a later one may use the same data.
            self._variables.load_now()
        self._iterator = None  # A DataLoader's workers end with it.

    def state_dict(self) -> dict[str, Any]:
        return {
            "generators": [generator.get_state() for generator in self._generators],
            "pass": self._saved_pass or (self._pass and self._pass.state_dict()),
            "passes": self._passes,
            "in_round": self._in_round,
            "torch": self._torch_state,
            "loader": self._train.state_dict() if is_stateful(self._train) else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_pass = state["pass"] if "pass" in state else _pass_of_format_2(state)
        self._torch_state, self._in_round = state["torch"], state.get("in_round", 0)
        self._iterator, self._passes = None, state.get("passes", 0)
        if is_stateful(self._train) and state["loader"] is not None:
            load_state(self._train, state["loader"])
        for generator, saved in zip(self._generators, state["generators"], strict=False):
            generator.set_state(saved)

    def __iter__(self) -> Iterator[Any]:
        self._find_place()
        while self._in_round < (self.steps or 0):
            batch = _END if self._iterator is None else next(self._iterator, _END)
            if batch is _END and (batch := next(self._begin_pass(), _END)) is _END:
                return
            self._in_round += 1
            yield batch
        self._in_round = 0

    def _find_place(self) -> None:
        """After a resume, load the pass again up to the checkpoint's batch."""
        if saved := self._saved_pass:
            now, own = self.random_state(), self._torch_state
            self._saved_pass, self._torch_state = None, saved["start"]["random"]["torch"]
            self._pass = LoaderPass(self._train, self._generators, starts_loader=False)
            self._iterator = self._pass.count(self._pass.resume(self._batches(), saved))
            self._torch_state = own
            self.set_random_state(now)
            self._variables.load_now()

    def _begin_pass(self) -> Iterator[Any]:
        import torch

        seed = int(torch.empty((), dtype=torch.int64).random_())
        self._torch_state = torch.Generator().manual_seed(seed).get_state()
        self._variables.mark_start()
        self._pass = LoaderPass(self._train, self._generators, starts_loader=False)
        self._pass.start["random"]["torch"] = self._torch_state
        self._passes += 1
        self._iterator = self._pass.count(self._batches())
        return self._iterator

    def _announce_pass(self) -> None:
        """A stream or a sampler shuffles by the number that ``set_epoch`` has given it."""
        inner = (
            getattr(self._train, name, None) for name in ("dataset", "batch_sampler", "sampler")
        )
        for owner in (self._train, *inner):
            if isinstance(owner, Iterable) and hasattr(owner, "set_epoch"):
                owner.set_epoch(self._passes - 1)
                return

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
