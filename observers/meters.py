"""A running average, and top-k accuracy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class AverageMeter:
    """The latest value and the weighted mean of all since ``reset``.

    Tensors are detached and summed on their device; only reading ``val``, ``sum`` or ``avg`` waits
    for it. All three are floats, and 0.0 before the first update.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._val: Any = 0.0
        self._sum: Any = 0.0
        self.count: float = 0

    def update(self, value: float | torch.Tensor, n: float = 1) -> None:
        """Add a value that is the mean of ``n`` samples."""
        if n < 0:
            raise ValueError(f"n is a number of samples, so it can't be {n}.")
        self._val = _single(value)
        # The mean of an empty batch is NaN, and NaN times zero would spoil the sum.
        if n:
            self._sum = self._sum + self._val * n
            self.count += n

    @property
    def val(self) -> float:
        """The latest value."""
        return float(self._val)

    @property
    def sum(self) -> float:
        """The sum of the values, each times its ``n``."""
        return float(self._sum)

    @property
    def avg(self) -> float:
        """The mean of the values, weighted by ``n``."""
        return self.sum / self.count if self.count else 0.0

    def state_dict(self) -> dict[str, float]:
        return {"val": self.val, "sum": self.sum, "count": self.count}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._val, self._sum, self.count = state["val"], state["sum"], state["count"]


def widest_float(device: torch.device) -> torch.dtype:
    """The type to keep sums in. Apple's GPUs have no float64."""
    import torch

    return torch.float32 if device.type == "mps" else torch.float64


def _single(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return float(value)
    if value.numel() != 1:
        raise ValueError(
            f"AverageMeter takes one number, but got a tensor of shape {tuple(value.shape)}. "
            "Pass its mean, with n= the number of samples."
        )
    return value.detach().reshape(()).to(widest_float(value.device), copy=True)


def accuracy(
    output: torch.Tensor, target: torch.Tensor, topk: Sequence[int] = (1,)
) -> list[torch.Tensor]:
    """For each k, the percentage of samples whose class is among the k highest scores.

    ``output`` is (samples, classes) and ``target`` (samples,). The results are tensors of one
    number on ``output``'s device. A tie goes to the lower class, as with ``argmax``, and a sample
    with a NaN score is wrong.
    """
    import torch

    if not topk or min(topk) < 1:
        raise ValueError(f"topk must hold numbers from 1 up, such as (1, 5), but is {topk!r}.")
    if output.ndim != 2 or target.shape not in ((len(output),), (len(output), 1)):
        raise ValueError(
            "accuracy takes scores of shape (samples, classes) and classes of shape (samples,), "
            f"but got {tuple(output.shape)} and {tuple(target.shape)}."
        )
    output = output.detach()
    target = target.to(output.device).reshape(-1, 1)
    classes = torch.arange(output.shape[1], device=output.device)
    # Ranks by comparison, because torch.topk breaks ties differently on each device.
    own = output.gather(1, target.long().clamp(0, output.shape[1] - 1))
    ahead = ((output > own) | ((output == own) & (classes < target))).sum(1)
    valid = (classes == target).any(1) & ~output.isnan().any(1)
    return [((ahead < k) & valid).float().mean() * 100 for k in topk]
