"""``fit`` on several ranks: sharing out the batches, and averaging the gradients.

Rank 0 draws each pass's order from the user's own sampler, and the ranks take its batches in turn.
So two ranks at batch 16 train on the very samples that one process at batch 32 would. A sampler
that gives each rank its own part, as DistributedSampler does, is followed.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils import data

from ..batches import default_device, device_of, length_of
from ..checkpoint import rng
from ..context import Ranks, current_ranks
from ..result import Refusal
from ..seeding import seed_globals, trial_seed
from .forward import StepOutput
from .optimizer_step import Updater, beside, nonzero

_BUCKET_BYTES = 32 << 20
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
        is_plain = type(outer := batches.batch_sampler) is data.BatchSampler
        if not training and is_plain and type(inner) is data.DistributedSampler:
            every = range(len(vars(inner)["dataset"]))  # It would pad or cut them.
            self._order = data.BatchSampler(every, outer.batch_size, drop_last=False)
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
        if self.batch_sampler is None:
            return list({_key(index): index for index in order}.values())
        seen, batches = set[str](), []
        for batch in order:
            new = {key: index for index in batch if (key := _key(index)) not in seen}
            seen.update(new)
            batches += [list(new.values())] if new else []
        return batches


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


def _start_worker(rank: int, users_own: Callable[[int], None] | None, worker: int) -> None:
    """A loader's own generator would give every rank's workers the same seeds."""
    if rank:
        seed_globals(trial_seed(torch.initial_seed(), rank))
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


def own_wrapper(model: torch.nn.Module) -> DistributedDataParallel | None:
    inner = getattr(model, "_orig_mod", model)  # Under torch.compile.
    return inner if isinstance(inner, DistributedDataParallel) else None


@contextmanager
def own_noise(ranks: Ranks) -> Iterator[None]:
    """Within it the ranks draw other dropout masks and augmentations, as parts of a batch would.

    Rank 0 draws what one process would. Afterwards all do, so that a later random split agrees.
    """
    were_alike = len(set(ranks.all_gather(torch.initial_seed()))) == 1
    if ranks.rank:
        seed_globals(trial_seed(int(torch.randint(2**31, ())), ranks.rank))
    yield
    if were_alike and ranks.size > 1:
        state = ranks.share(rng.global_state)
        rng.set_global_state(state | {"cuda": state["cuda"][:1] * len(state["cuda"])})


class ParallelUpdater(Updater):
    """It averages the gradients at each update, so that any layer may be frozen or left unused.

    If the user has wrapped the model in DistributedDataParallel, that averages those it knows of.
    """

    def __init__(self, shard: Shard, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self._model = self._step.model
        self._shard, self._device, self._wrapper = shard, device_of(model), own_wrapper(model)
        self._wrapped = {id(p) for p in model.parameters() if p.requires_grad and self._wrapper}
        self._is_averaged = False
        self._share: Any = 0.0  # This rank's weight in the mean of the gradients.
        self._lazy = list(filter(is_lazy, model.parameters()))  # The first batch makes these.
        _join_process_group(self._device)
        broadcast([*self._all_parameters(), *model.buffers()], self._device)

    def learn(self, batch: Any) -> StepOutput:
        """The ranks are weighed so that the mean gradient is that of one batch of them all."""
        self._is_averaged = self._batches + 1 == self._accumulate
        with self._wrapper.no_sync() if self._wrapper and not self._is_averaged else nullcontext():
            result = self._step(batch)
            scale, weight = float(not self._shard.is_filler), self._weight_of(result, batch)
            if weight is None:
                scale, self._share = scale * dist.get_world_size(), 1.0
            elif self._wrapper:  # It weighs the ranks alike, so their losses have to differ.
                mean = self._mean(own := scale * weight)
                scale, weight, self._share = own / nonzero(mean), mean, 1.0
            else:
                self._share = self._share + (weight := scale * weight)
            self._add(result.loss * scale, weight)
        return result

    def _complete_gradients(self) -> None:
        """All ranks also go on with the model that is saved, which has rank 0's buffers."""
        super()._complete_gradients()
        done = self._wrapped if self._is_averaged else ()
        trained = (p for p in self._all_parameters() if p.requires_grad and not is_lazy(p))
        if left := [parameter for parameter in trained if id(parameter) not in done]:
            self._average(left)
        broadcast([*self._lazy, *self._model.buffers()], self._device)
        self._lazy, self._share = list(filter(is_lazy, self._lazy)), 0.0

    def _all_parameters(self) -> Iterable[torch.Tensor]:
        """The model's come first, since an optimizer made from a set has them in any order."""
        return dict.fromkeys(chain(self._model.parameters(), self._parameters()))

    def _mean(self, number: Any) -> Any:
        """On a GPU it is a tensor, so that nobody waits for it."""
        total = torch.zeros((), device=self._device) + number
        dist.all_reduce(total)
        return (float(total) if total.is_cpu else total) / dist.get_world_size()

    def _average(self, parameters: list[torch.Tensor]) -> None:
        """A parameter that no rank has used stays without a gradient, as in one process."""
        used = torch.ones(len(parameters), device=self._device)
        if unused := [index for index, each in enumerate(parameters) if each.grad is None]:
            used[unused] = 0
        means = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        _in_buckets(self._weighted_mean, [*means, used], self._device)
        shares = used.tolist() if unused else [1] * len(means)  # Reading it waits for the GPU.
        for each, mean, share in zip(parameters, means, shares, strict=True):
            if each.grad is not None and each.grad.is_sparse:
                each.grad = mean.to_sparse(each.grad.sparse_dim())
            elif share:
                each.grad = mean

    def _weighted_mean(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """The weight goes along as the last item, which saves a call. It has at least 32 bits."""
        flat = torch.cat([*parts, torch.ones(1, dtype=torch.float32, device=self._device)])
        # Never quite zero, so that all ranks learn which parameters a filler batch has used.
        dist.all_reduce(flat.mul_(beside(self._share, flat) + 1e-20))
        return flat[:-1].div_(flat[-1])


def _join_process_group(device: torch.device) -> None:
    """Unless the user's own code has made one."""
    if device.type == "cuda":
        if (rank := current_ranks().rank) and device.index == 0 != default_device().index:
            raise ValueError(
                f"Rank {rank}'s model is on cuda:0, which is rank 0's GPU. Write 'cuda' in place "
                "of 'cuda:0', or leave the model on the CPU for fit to move."
            )
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def broadcast(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """All ranks get rank 0's values, by way of this device."""

    def from_rank_0(parts: list[torch.Tensor]) -> torch.Tensor:
        dist.broadcast(flat := torch.cat(parts), 0)
        return flat

    dense = [each.data for each in tensors if not is_lazy(each) and each.layout == torch.strided]
    _in_buckets(from_rank_0, dense, device)


def _in_buckets(
    collective: Callable[[list[torch.Tensor]], torch.Tensor],
    tensors: list[torch.Tensor],
    device: torch.device,
) -> None:
    """Changes them in place, many in one call. NCCL needs them contiguous and on the GPU."""
    buckets, total = defaultdict(list), 0
    for tensor in tensors:
        total += tensor.nbytes
        buckets[tensor.dtype, total // _BUCKET_BYTES].append(tensor)
    for bucket in buckets.values():
        flat = collective([each.reshape(-1).to(device) for each in bucket])
        parts = torch.split(flat, [each.numel() for each in bucket])
        for each, part in zip(bucket, parts, strict=True):
            each.copy_(part.view(each.shape))
