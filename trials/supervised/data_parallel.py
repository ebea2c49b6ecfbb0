"""``fit`` on several ranks: the process group, averaging gradients, and each rank's own noise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..batches import default_device, device_of
from ..checkpoint import rng
from ..context import Ranks, current_ranks
from .forward import StepOutput
from .optimizer_step import Updater, beside, nonzero
from .sharding import Shard, seed_for_rank

_BUCKET_BYTES = 32 << 20


def own_wrapper(model: torch.nn.Module) -> DistributedDataParallel | None:
    inner = getattr(model, "_orig_mod", model)  # Under torch.compile.
    return inner if isinstance(inner, DistributedDataParallel) else None


@contextmanager
def own_noise(ranks: Ranks) -> Iterator[None]:
    """Within it the ranks draw other dropout masks and augmentations, as parts of a batch would.

    Rank 0 draws what one process would. Afterwards all do, so that a later random split agrees.
    """
    were_alike = len(set(ranks.all_gather(torch.initial_seed()))) == 1
    seed_for_rank(ranks.rank, int(torch.randint(2**31, ())) if ranks.rank else 0)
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

    def _mean(self, weight: Any) -> Any:
        """Over the ranks. On a GPU it is a tensor, so that nobody waits for it."""
        total = torch.zeros((), device=self._device) + weight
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
