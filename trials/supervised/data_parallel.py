"""``fit`` on several ranks: the process group, and averaging gradients over it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..batches import default_device, device_of
from ..context import current_ranks
from .forward import ForwardPass, StepOutput


def join_process_group(device: torch.device) -> None:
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


def own_wrapper(model: torch.nn.Module) -> DistributedDataParallel | None:
    inner = getattr(model, "_orig_mod", model)  # Under torch.compile.
    return inner if isinstance(inner, DistributedDataParallel) else None


class _WholeStep(torch.nn.Module):
    """What gets wrapped, so that a user's ``forward=`` still sees the model itself."""

    def __init__(self, step: ForwardPass, model: torch.nn.Module, others: list[Any]) -> None:
        super().__init__()
        self.model, self.others = model, torch.nn.ParameterList(others)
        self._step = step
        self.result: Any = None

    def forward(self, batch: Callable[[], Any]) -> Any:
        self.result = self._step(batch())
        return self.result.loss


class GradientAveraging:
    """The first update is averaged by hand. It shows whether the model leaves parameters unused,
    which DistributedDataParallel must be told, and which makes it slower.
    """

    def __init__(self, step: ForwardPass, model: torch.nn.Module, optimizer: Any) -> None:
        join_process_group(device_of(model))
        self._step, self._own = step, own_wrapper(model)
        known = set(map(id, model.parameters()))
        updated = (p for group in optimizer.param_groups for p in group["params"])
        self._whole = _WholeStep(step, model, [p for p in updated if id(p) not in known])
        self._wrapper = self._own
        self._is_averaged = True
        if self._own is None:
            self._broadcast(chain(self._whole.parameters(), self._whole.buffers()))

    def averaging(self, is_last_of_update: bool) -> AbstractContextManager[Any]:
        """Around a batch's forward and backward pass."""
        self._is_averaged = is_last_of_update and self._wrapper is not None
        return nullcontext() if self._is_averaged or not self._wrapper else self._wrapper.no_sync()

    def forward(self, batch: Any) -> StepOutput:
        if self._wrapper is None or self._own is not None:
            return self._step(batch)
        # In a function, so that the wrapper leaves the batch as it is.
        loss = self._wrapper(lambda: batch)
        result: StepOutput = self._whole.result
        result.loss, self._whole.result = loss, None
        return result

    def before_update(self) -> None:
        if self._is_averaged:
            return
        parameters = [p for p in self._whole.parameters() if p.requires_grad]
        users = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32)
        users = users.to(parameters[0].device)
        dist.all_reduce(users)
        counts, size = users.tolist(), dist.get_world_size()
        for parameter, count in zip(parameters, counts, strict=True):
            if count:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = own.div_(size)
                dist.all_reduce(parameter.grad)
        if self._wrapper is None:
            unused = min(counts) < size
            self._wrapper = DistributedDataParallel(self._whole, find_unused_parameters=unused)

    def before_validation(self) -> None:
        """All ranks validate the model that is saved, with rank 0's batch-norm statistics."""
        self._broadcast(self._whole.buffers())

    def _broadcast(self, tensors: Iterator[torch.Tensor]) -> None:
        for tensor in tensors:
            if not torch.nn.parameter.is_lazy(tensor):
                dist.broadcast(dense := tensor.detach().contiguous(), 0)  # As NCCL needs it.
                if not tensor.is_contiguous():
                    tensor.detach().copy_(dense)
