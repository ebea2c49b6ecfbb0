"""Sharing a loader's batches out among the ranks of a trial.

Rank 0 draws each pass's order from the user's own sampler, and the ranks take its batches in turn.
So two ranks at batch 16 train on the very samples that one process at batch 32 would.
"""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import Any

from ...observers.base import batch_size
from ..batches import length_of
from ..context import Ranks

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)

_logger = logging.getLogger("trialyard")


class Shard:
    """One rank's part. For training, all ranks get equally many batches."""

    def __init__(self, name: str, batches: Any, ranks: Ranks, *, training: bool) -> None:
        from torch.utils.data import BatchSampler

        self.weight, self.samples = 1.0, 0.0
        """For the latest batch: what its loss counts for, and the ranks' mean number of samples."""
        self._source = batches
        self._ranks, self._training = ranks, training
        self._plan: list[tuple[Any, float, float]] = []
        self.generator = getattr(batches, "generator", None)  # For `generators_of`, as are these.
        self.sampler = getattr(batches, "sampler", None)
        self.batch_sampler = getattr(batches, "batch_sampler", None)
        inner = getattr(self.batch_sampler, "sampler", self.sampler)
        self._own_sampler = next(filter(_is_distributed, (self.batch_sampler, inner)), None)
        self._name, self._has_drawn = name, False
        if isinstance(batches, Sequence):
            self._order: Any = [[index] for index in range(len(batches))]
            return
        _check_shareable(name, self._source)
        self._order = self.batch_sampler or self.sampler
        if self._own_sampler is not None and not training:  # It would repeat samples, to pad.
            size = getattr(self.batch_sampler, "batch_size", 1)
            every = range(len(self._source.dataset))
            self._order = BatchSampler(every, size, False) if self.batch_sampler else every
        self._loader = _loader_over(self._source, _Planned(self))

    def set_epoch(self, epoch: int) -> None:
        if set_epoch := getattr(self._own_sampler, "set_epoch", None):
            set_epoch(epoch)

    def __len__(self) -> int:
        total, ranks = len(self._order), self._ranks
        if not self._training:
            return len(range(ranks.rank, total, ranks.size))
        if self._own_sampler is not None:
            return total
        return self._steps_for(total)

    def __iter__(self) -> Iterator[Any]:
        if self._training and self._own_sampler is not None:
            yield from self._source
            return
        is_list = isinstance(self._source, Sequence)
        batches = (self._source[index] for (index,) in self.draw()) if is_list else self._loader
        for number, batch in enumerate(batches):
            _, self.weight, self.samples = self._plan[number]
            yield batch

    def draw(self) -> list[Any]:
        """The indices of this rank's batches for a new pass."""
        own, ranks = list(self._order), self._ranks  # All draw, so their generators stay alike.
        order = ranks.share(lambda: own)
        if not self._has_drawn:
            self._has_drawn = True
            self._warn_if_shared_out_already(own, order)
        if not self._training:
            self._plan = [(each, 1.0, 0.0) for each in order[ranks.rank :: ranks.size]]
        else:
            starts = range(0, self._steps_for(len(order)) * ranks.size, ranks.size)
            self._plan = [self._part_of(order[start : start + ranks.size]) for start in starts]
        return [indices for indices, _, _ in self._plan]

    def _steps_for(self, batches: int) -> int:
        rounded = math.floor if getattr(self.batch_sampler, "drop_last", False) else math.ceil
        return rounded(batches / self._ranks.size)

    def _warn_if_shared_out_already(self, own: list[Any], order: list[Any]) -> None:
        def samples(drawn: list[Any]) -> set[Any]:
            indices = chain.from_iterable(drawn) if self.batch_sampler else drawn
            return {index for index in indices if isinstance(index, Hashable)}

        mine = samples(own) if self._ranks.rank else set()
        is_apart = bool(mine) and mine.isdisjoint(samples(order))
        if any(self._ranks.gather(is_apart)) and not self._ranks.rank:
            _logger.warning(
                "Warning: the sampler of %s= gives each rank other samples, but fit shares out "
                "rank 0's alone. If it is meant to share them out itself, give it the attributes "
                "`rank` and `num_replicas`, as DistributedSampler has them.",
                self._name,
            )

    def _part_of(self, step: list[Any]) -> tuple[Any, float, float]:
        rank, size = self._ranks.rank, self._ranks.size
        if isinstance(self._source, Sequence):
            counts = [batch_size(self._source[index]) or 1 for (index,) in step]
        elif self.batch_sampler is None:
            counts = [1] * len(step)
        else:
            # A pass's last samples are split anew, so that none is repeated. A batch of one
            # sample is avoided, since batch norm can't train on that.
            if len(step) < size or len(step[-1]) == 1:
                indices = [index for batch in step for index in batch]
                parts = min(size, max(len(indices) // 2, len(step)))
                step = [indices[part::parts] for part in range(parts)]
            counts = [len(batch) for batch in step]
        mean = sum(counts) / size
        # A rank for which nothing is left goes through the motions, with a loss that counts nil.
        return (step[rank], counts[rank] / mean, mean) if rank < len(step) else (step[0], 0.0, mean)


class _Planned:
    """The sampler of a rank's own loader."""

    def __init__(self, shard: Shard) -> None:
        self._shard = weakref.proxy(shard)  # With a cycle, its loader's workers would linger.

    def __iter__(self) -> Iterator[Any]:
        yield from self._shard.draw()

    def __len__(self) -> int:
        return len(self._shard)


def _is_distributed(sampler: Any) -> bool:
    return hasattr(sampler, "num_replicas") and hasattr(sampler, "rank")


def _check_shareable(name: str, batches: Any) -> None:
    from torch.utils.data import DataLoader, IterableDataset

    iterates = type(batches).__iter__.__module__ if isinstance(batches, DataLoader) else ""
    if (
        not iterates.startswith(("torch.", "torchdata."))
        or isinstance(batches.dataset, IterableDataset)
        or length_of(batches) is None
    ):
        over = f" over a {type(batches.dataset).__name__}" if iterates else ""
        raise TypeError(
            f"{name}= is a {type(batches).__name__}{over}, which fit can't share out among several "
            "processes. Pass a list of batches, or a DataLoader over a dataset with __getitem__ "
            "and __len__. To stream, give each rank its own part in your own loop, with observe."
        )


def _loader_over(source: Any, order: Any) -> Any:
    from torch.utils.data import DataLoader

    options = {name: getattr(source, name) for name in _LOADER_OPTIONS}
    if source.batch_sampler is None:
        return DataLoader(source.dataset, batch_size=None, sampler=order, **options)
    return DataLoader(source.dataset, batch_sampler=order, **options)
