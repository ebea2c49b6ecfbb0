"""Sharing a loader's batches out among the ranks of a trial.

Rank 0 draws each pass's order from the user's own sampler, and the ranks take its batches in turn.
So two ranks at batch 16 train on the very samples that one process at batch 32 would. A sampler
that gives each rank its own part, as DistributedSampler does, is followed.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import torch
from torch.utils import data

from ..batches import length_of
from ..checkpoint import rng
from ..context import Ranks
from ..result import Refusal
from ..seeding import seed_globals, trial_seed

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class Shard:
    """One rank's part. All ranks get equally many batches; in validation the last may be None."""

    def __init__(self, name: str, batches: Any, ranks: Ranks, *, training: bool) -> None:
        self.is_filler = False
        """Whether the latest batch is another rank's, since none was left. It must not count."""
        self.source, self._ranks, self._training = batches, ranks, training
        self.generator = getattr(batches, "generator", None)  # For `generators_of`, as are these.
        self.sampler = getattr(batches, "sampler", None)
        self.batch_sampler: Any = getattr(batches, "batch_sampler", None)
        inner: Any = getattr(self.batch_sampler, "sampler", self.sampler)
        self._has_filler = self._is_split = False
        self._drawn = 0
        if isinstance(batches, Sequence):
            self._order: Any = range(len(batches))
            return
        _check_shareable(name, batches)
        is_plain = type(self.batch_sampler) is data.BatchSampler
        if not training and is_plain and type(inner) is data.DistributedSampler:
            every = range(len(vars(inner)["dataset"]))  # It would pad or cut them.
            self._order = data.BatchSampler(
                every, batches.batch_sampler.batch_size, drop_last=False
            )
        else:
            self._order = self.sampler if self.batch_sampler is None else self.batch_sampler
            is_stock = type(inner) in (data.RandomSampler, data.SequentialSampler)
            if not (batches.batch_size and is_stock):
                self._is_split = is_distributed(batches, ranks) or self._has_own_samples()
        self._all_batches = sum(ranks.all_gather(len(self._order)))
        options = {name: getattr(batches, name) for name in _LOADER_OPTIONS}
        options["worker_init_fn"] = partial(_start_worker, ranks.rank, batches.worker_init_fn)
        if self.batch_sampler is None:
            options |= {"batch_size": None, "sampler": _Planned(self)}
        else:
            options["batch_sampler"] = _Planned(self)
        self._loader = data.DataLoader(batches.dataset, **options)

    def __len__(self) -> int:
        return self._steps_for(self._all_batches if self._is_split else len(self._order))

    def __iter__(self) -> Iterator[Any]:
        self.is_filler = False
        is_list = isinstance(self.source, Sequence)
        batches = (self.source[index] for index in self.draw()) if is_list else self._loader
        for number, batch in enumerate(batches, 1):
            self.is_filler = self._has_filler and number == self._drawn
            yield None if self.is_filler and not self._training else batch

    def draw(self) -> list[Any]:
        """The indices of this rank's batches for a new pass."""
        rank, size = self._ranks.rank, self._ranks.size
        if self._is_split:
            turns = zip_longest(*self._every_ranks_order())
            order = [batch for turn in turns for batch in turn if batch is not None]
            order = order if self._training else self._without_repeats(order)
        else:
            own = list(self._order)  # All draw, so that their samplers' generators stay alike.
            order = self._ranks.share(lambda: own)
        steps = [order[i * size : (i + 1) * size] for i in range(self._steps_for(len(order)))]
        if steps and self._training and self.batch_sampler is not None and not self._is_split:
            steps[-1] = self._split_anew(steps[-1])
        self._drawn, self._has_filler = len(steps), bool(steps) and rank >= len(steps[-1])
        return [step[rank] if rank < len(step) else step[0] for step in steps]

    def _steps_for(self, batches: int) -> int:
        drops = self._training and getattr(self.batch_sampler, "drop_last", False)
        return (math.floor if drops else math.ceil)(batches / self._ranks.size)

    def _split_anew(self, step: list[Any]) -> list[Any]:
        """A pass's last samples. A batch of one is avoided, since batch norm can't train on it."""
        if len(step) == self._ranks.size and len(step[-1]) > 1:
            return step
        indices = list(chain.from_iterable(step))
        parts = min(self._ranks.size, max(len(indices) // 2, len(step)))
        return [indices[part::parts] for part in range(parts)]

    def _every_ranks_order(self) -> list[list[Any]]:
        """Drawn with the same random numbers, on which samplers that split may rely."""
        before = rng.global_state()
        rng.set_global_state(self._ranks.share(lambda: before | {"cuda": []}))
        own = list(self._order)
        if self._ranks.rank:
            rng.set_global_state(before)
        return self._ranks.all_gather(own)

    def _has_own_samples(self) -> bool:
        """Whether the sampler gives the ranks other samples, but for some that pad the parts."""
        before, orders = rng.take([self.source]), self._every_ranks_order()
        rng.restore(before, [self.source])
        flat = iter if self.batch_sampler is None else chain.from_iterable
        first, second = (set(map(_key, flat(order))) for order in orders[:2])
        return first != second and len(first & second) < self._ranks.size

    def _without_repeats(self, order: list[Any]) -> list[Any]:
        seen: set[str] = set()

        def is_new(index: Any) -> bool:
            count = len(seen)
            seen.add(_key(index))
            return len(seen) > count

        if self.batch_sampler is None:
            return list(filter(is_new, order))
        return [left for batch in order if (left := list(filter(is_new, batch)))]


class _Planned:
    """The sampler of a rank's own loader."""

    def __init__(self, shard: Shard) -> None:
        self._shard = weakref.proxy(shard)  # With a cycle, its loader's workers would linger.

    def __iter__(self) -> Iterator[Any]:
        yield from self._shard.draw()


def is_distributed(loader: Any, ranks: Ranks) -> bool:
    """Whether its sampler says that it gives each of several ranks its own part."""
    outer = getattr(loader, "batch_sampler", None)
    samplers = outer, getattr(outer, "sampler", getattr(loader, "sampler", None))
    has_part = any(getattr(each, "num_replicas", 1) == ranks.size for each in samplers)
    return has_part and not isinstance(loader, Shard)


def seed_for_rank(rank: int, seed: int) -> None:
    """Rank 0 is left as it is."""
    if rank:
        seed_globals(trial_seed(seed, rank))


def _start_worker(rank: int, users_own: Callable[[int], None] | None, worker: int) -> None:
    """A loader's own generator would give every rank's workers the same seeds."""
    seed_for_rank(rank, torch.initial_seed())
    if users_own:
        users_own(worker)


def _key(index: Any) -> str:
    return repr(index.tolist() if hasattr(index, "tolist") else index)


def _check_shareable(name: str, batches: Any) -> None:
    iterates = type(batches).__iter__.__module__ if isinstance(batches, data.DataLoader) else ""
    if (
        not iterates.startswith(("torch.", "torchdata."))
        or isinstance(batches.dataset, data.IterableDataset)
        or length_of(batches) is None
    ):
        over = f" over a {type(batches.dataset).__name__}" if iterates else ""
        raise Refusal(
            f"{name}= is a {type(batches).__name__}{over}, which fit can't share out among several "
            "processes. Pass a list of batches, or a DataLoader over a dataset with __getitem__ "
            "and __len__. To stream, give each rank its own part in your own loop, with observe."
        )
