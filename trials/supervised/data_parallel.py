"""``fit`` on several ranks: the process group, averaging gradients, and each rank's own noise."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..batches import default_device, device_of
from ..checkpoint import rng
from ..context import Ranks, current_ranks
from .forward import StepOutput
from .optimizer_step import Updater, nonzero
from .sharding import Shard, seed_for_rank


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


class _WholeStep(torch.nn.Module):
    """What gets wrapped, so that a user's ``forward=`` still sees the model itself."""

    def __init__(self, model: torch.nn.Module, others: list[Any]) -> None:
        super().__init__()
        self.model, self.others = model, torch.nn.ParameterList(others)

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()


class ParallelUpdater(Updater):
    """DistributedDataParallel averages the gradients that it knows of, and we average the rest.

    It knows of none in the first update. That one shows whether the model leaves parameters unused,
    which it must be told, and which makes it slower. It starts anew when layers freeze or thaw.
    """

    def __init__(self, shard: Shard, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self._step.model
        self._shard, self._device = shard, device_of(model)
        _join_process_group(self._device)
        known = set(map(id, model.parameters()))
        whole = _WholeStep(model, [p for p in self._parameters() if id(p) not in known])
        self._whole, self._own = whole, own_wrapper(model)
        self._wrapper = self._own
        self._wrapped = [p for p in model.parameters() if p.requires_grad and self._own]
        self._is_averaged = self._has_unused = False
        _broadcast(whole.others if self._own else [*whole.parameters(), *whole.buffers()])

    def learn(self, batch: Any) -> StepOutput:
        """Each rank's loss is scaled so that the mean gradient is that of one batch of them all."""
        self._is_averaged = self._wrapper is not None and self._batches + 1 == self._accumulate
        with self._wrapper.no_sync() if self._wrapper and not self._is_averaged else nullcontext():
            result = self._forward(batch)
            counts, weight = not self._shard.is_filler, self._weight_of(result, batch)
            if weight is None:
                self._add(result.loss * (counts * dist.get_world_size()), None)
            else:
                mean = self._mean(counts * weight)
                self._add(result.loss * (counts * weight / nonzero(mean)), mean)
        return result

    def flush(self) -> None:
        if not self._batches:
            return
        trained = [p for p in self._whole.parameters() if p.requires_grad]
        averaged = set(map(id, self._wrapped if self._is_averaged else ()))
        if left := [parameter for parameter in trained if id(parameter) not in averaged]:
            self._average(left)
        if self._own is None and list(map(id, trained)) != list(map(id, self._wrapped)):
            self._wrapper, self._wrapped = None, trained  # The old one's memory is freed first.
            self._wrapper = DistributedDataParallel(
                self._whole, find_unused_parameters=self._has_unused
            )
        super().flush()

    def before_validation(self) -> None:
        """All ranks validate the model that is saved, with rank 0's batch-norm statistics."""
        _broadcast(self._whole.buffers())

    def _forward(self, batch: Any) -> StepOutput:
        wrapper, results = self._wrapper, []
        if wrapper is None or self._own is not None:
            return self._step(batch)

        def step() -> Any:
            results.append(self._step(batch))
            if not all(parameter.requires_grad for parameter in self._wrapped):
                # It would wait for the frozen ones' gradients. This is what no_sync() sets.
                self._is_averaged = wrapper.require_backward_grad_sync = False
            return results[0].loss

        results[0].loss = wrapper(step)  # The call comes first, and fills the list.
        return results[0]

    def _mean(self, weight: Any) -> Any:
        """Over the ranks. On a GPU it is a tensor, so that nobody waits for it."""
        total = torch.zeros((), device=self._device) + weight
        dist.all_reduce(total)
        return (float(total) if total.is_cpu else total) / dist.get_world_size()

    def _average(self, parameters: list[Any]) -> None:
        users = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32)
        dist.all_reduce(users := users.to(self._device))
        counts, size = users.tolist(), dist.get_world_size()
        self._has_unused |= min(counts) < size
        for parameter, count in zip(parameters, counts, strict=True):
            if count:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = _in_place(dist.all_reduce, own.div_(size))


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


def _broadcast(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if not torch.nn.parameter.is_lazy(tensor):
            _in_place(lambda dense: dist.broadcast(dense, 0), tensor.detach())


def _in_place(collective: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> torch.Tensor:
    """NCCL takes only contiguous tensors, which one made by ``qr`` or ``.T`` is not."""
    collective(dense := tensor if tensor.is_sparse else tensor.contiguous())
    return tensor if dense is tensor else tensor.copy_(dense)
