"""Meters that sum on the device: a running average, top-k accuracy, and both for each group."""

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


# The rows of GroupMeter's sums.
_SAMPLES, _LOSS, _CORRECT, _UPDATE_SAMPLES, _UPDATE_BATCHES = range(5)
_KEPT_OF_AVERAGE = 0.9


class GroupMeter:
    """Sums per-sample losses and correctness by group, on their device.

    ``update`` never waits for the device; reading does. Group ids run from 0 to ``n_groups - 1``.
    Any other raises ``ValueError``: at once on the CPU, and otherwise at the next read.
    """

    def __init__(self, n_groups: int) -> None:
        import torch

        if isinstance(n_groups, bool) or not isinstance(n_groups, int) or n_groups < 1:
            raise ValueError(f"n_groups must be a whole number from 1 up, but is {n_groups!r}.")
        self.n_groups = n_groups
        # The extra column collects ids out of range, which on a GPU would end the process.
        self._sums = torch.zeros(5, n_groups + 1, dtype=torch.float64)
        self._exp_avg = torch.zeros(n_groups + 1, dtype=torch.float64)
        self._ever_seen = torch.zeros(n_groups + 1, dtype=torch.bool)
        self._actual_loss = torch.zeros((), dtype=torch.float64)
        self.batches = 0
        """Batches since ``reset``."""

    def reset(self) -> None:
        """Forget everything except ``exp_avg_loss``."""
        self._sums = self._sums.new_zeros(self._sums.shape)
        self._actual_loss = self._actual_loss.new_zeros(())
        self.batches = 0

    def update(
        self,
        losses: torch.Tensor,
        correct: torch.Tensor,
        groups: torch.Tensor,
        weights: torch.Tensor | Sequence[float] | None = None,
        actual_loss: torch.Tensor | float | None = None,
    ) -> None:
        """Add a batch: a loss, a correctness (0 to 1) and a group id for each sample.

        ``weights`` has one number for each group. ``actual_loss`` is the loss that was optimised,
        by default the mean of ``losses``.
        """
        import torch

        losses, correct, groups = (
            torch.as_tensor(each).detach().reshape(-1) for each in (losses, correct, groups)
        )
        if not len(losses) == len(correct) == len(groups):
            raise ValueError(
                f"GroupMeter needs one of each for every sample, but got {len(losses)} losses, "
                f"{len(correct)} correctness values and {len(groups)} group ids. "
                'A loss from torch needs reduction="none".'
            )
        if not len(losses):
            return
        self._move_to(losses.device)
        updating = self._updating(weights)
        losses, correct = self._here(losses), self._here(correct)
        samples = torch.stack([torch.ones_like(losses), losses, correct])
        batch = self._sums.new_zeros(3, self.n_groups + 1)
        batch.index_add_(1, self._columns(groups), samples)

        counts, present = batch[_SAMPLES], batch[_SAMPLES] > 0
        updated = torch.stack([counts, present.to(counts.dtype)]) * updating
        # Never in place: a tensor made under inference_mode could not be changed outside it.
        self._sums = self._sums + torch.cat([batch, updated])
        mean = batch[_LOSS] / counts.clamp(min=1)
        blend = _KEPT_OF_AVERAGE * self._exp_avg + (1 - _KEPT_OF_AVERAGE) * mean
        self._exp_avg = blend.where(self._ever_seen, mean).where(present, self._exp_avg)
        self._ever_seen = self._ever_seen | present
        actual = losses.mean() if actual_loss is None else self._here(actual_loss).reshape(())
        self._actual_loss = self._actual_loss + actual
        self.batches += 1

    def value(self) -> dict[str, float | None]:
        """The means and counts since ``reset``; ``None`` where unknown.

        Group i has ``avg_loss_group:i``, ``avg_acc_group:i`` (0 to 1), and
        ``exp_avg_loss_group:i``, which each of its batches moves a tenth of the way to their mean.
        ``processed_data_count_group:i`` counts its samples. ``update_data_count_group:i`` and
        ``update_batch_count_group:i`` count only where its weight was above zero.
        ``avg_actual_loss`` is a mean over batches, and ``avg_per_sample_loss`` and ``avg_acc``
        over all samples.
        """
        sums = self._read()
        exp_avg, ever_seen = self._exp_avg.tolist(), self._ever_seen.tolist()
        row: dict[str, float | None] = {}
        for i in range(self.n_groups):
            row[f"avg_loss_group:{i}"] = _mean(sums[_LOSS][i], sums[_SAMPLES][i])
            row[f"exp_avg_loss_group:{i}"] = exp_avg[i] if ever_seen[i] else None
            row[f"avg_acc_group:{i}"] = _mean(sums[_CORRECT][i], sums[_SAMPLES][i])
            row[f"processed_data_count_group:{i}"] = round(sums[_SAMPLES][i])
            row[f"update_data_count_group:{i}"] = round(sums[_UPDATE_SAMPLES][i])
            row[f"update_batch_count_group:{i}"] = round(sums[_UPDATE_BATCHES][i])
        row["avg_actual_loss"] = _mean(float(self._actual_loss), self.batches)
        row["avg_per_sample_loss"] = _mean(sum(sums[_LOSS]), sum(sums[_SAMPLES]))
        row["avg_acc"] = _mean(sum(sums[_CORRECT]), sum(sums[_SAMPLES]))
        return row

    def worst_group_accuracy(self) -> float | None:
        """The lowest accuracy (0 to 1) of a group seen since ``reset``; ``None`` if none was."""
        means = self._means_of_seen(_CORRECT)
        return float(means.min()) if len(means) else None

    def worst_group_loss(self) -> float | None:
        """The highest mean loss of a group seen since ``reset``; NaN if any group's is."""
        means = self._means_of_seen(_LOSS)
        return float(means.max()) if len(means) else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "sums": self._sums.tolist(),
            "exp_avg": self._exp_avg.tolist(),
            "ever_seen": self._ever_seen.tolist(),
            "actual_loss": float(self._actual_loss),
            "batches": self.batches,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved_groups = len(state["exp_avg"]) - 1
        if saved_groups != self.n_groups:
            raise ValueError(f"The state has {saved_groups} groups, this meter {self.n_groups}.")
        self._sums = self._sums.new_tensor(state["sums"])
        self._exp_avg = self._exp_avg.new_tensor(state["exp_avg"])
        self._ever_seen = self._ever_seen.new_tensor(state["ever_seen"])
        self._actual_loss = self._actual_loss.new_tensor(state["actual_loss"])
        self.batches = state["batches"]

    def _move_to(self, device: torch.device) -> None:
        if device != self._sums.device:
            dtype = widest_float(device)
            self._sums = self._sums.to(device, dtype)
            self._exp_avg = self._exp_avg.to(device, dtype)
            self._actual_loss = self._actual_loss.to(device, dtype)
            self._ever_seen = self._ever_seen.to(device)

    def _here(self, values: Any) -> torch.Tensor:
        import torch

        device, dtype = self._sums.device, self._sums.dtype
        tensor = torch.as_tensor(values, dtype=dtype).detach()
        return tensor.to(device, non_blocking=device.type == "cuda")

    def _updating(self, weights: torch.Tensor | Sequence[float] | None) -> torch.Tensor | bool:
        import torch

        if weights is None:
            return True
        positive = self._here(weights).reshape(-1) > 0
        if len(positive) != self.n_groups:
            raise ValueError(
                f"weights needs one number for each of the {self.n_groups} groups, "
                f"but has {len(positive)}."
            )
        return torch.cat([positive, positive.new_zeros(1)])

    def _columns(self, groups: torch.Tensor) -> torch.Tensor:
        ids = groups.long()
        known = (ids >= 0) & (ids < self.n_groups) & (ids == groups)
        if known.device.type == "cpu" and not known.all():
            raise self._unknown_group()
        device = self._sums.device
        return ids.where(known, self.n_groups).to(device, non_blocking=device.type == "cuda")

    def _read(self) -> list[list[float]]:
        sums: list[list[float]] = self._sums.tolist()
        if sums[_SAMPLES][-1]:
            raise self._unknown_group()
        return sums

    def _means_of_seen(self, row: int) -> torch.Tensor:
        self._read()
        return (self._sums[row] / self._sums[_SAMPLES])[self._sums[_SAMPLES] > 0]

    def _unknown_group(self) -> ValueError:
        return ValueError(
            f"Group ids must be whole numbers from 0 to {self.n_groups - 1}, but a batch had "
            "another. Renumber the groups, or raise their count."
        )


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None
