"""From losses to new weights: scaling, accumulation, clipping and the schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from ..schedules import Schedule


def nonzero(weight: Any) -> Any:
    """A divisor for a weight, which is 0 for a batch without labels."""
    return weight + (weight == 0)


class Updater:
    """Updates the weights every ``accumulate`` batches, as one batch of them all would."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        scaler: torch.amp.GradScaler | None,
        accumulate: int,
        clip_grad_norm: float | None,
        schedule: Schedule,
        before_update: Callable[[], None] | None = None,
    ) -> None:
        from torch.optim import Optimizer

        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise ValueError(f"clip_grad_norm must be above 0, or None, not {clip_grad_norm!r}.")
        self._optimizer = optimizer
        self._scaler = scaler
        self._accumulate = accumulate
        self._clip_grad_norm = clip_grad_norm
        self._schedule = schedule
        self._before_update = before_update
        self._is_plain = not (scaler or clip_grad_norm or before_update) and accumulate == 1
        self._clears_by_itself = (
            getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad
        )
        self._batches = 0
        self._weight: Any = 0.0
        self._expected_weight: Any = 0.0

    def add(self, loss: Any, weight: Any = None) -> None:
        """``weight`` is what the loss is the mean of. Without one, it counts as it is."""
        if not self._batches:
            self._zero_grad()
        if self._is_plain:  # The commonest case goes straight through.
            loss.backward()
            self._optimizer.step()
            self._schedule.after_update()
            return
        if weight is not None and self._accumulate > 1:
            if not self._batches:  # A guess, which keeps float16 gradients at their usual size.
                self._expected_weight = nonzero(weight) * self._accumulate
            loss = loss * (weight / self._expected_weight)
            self._weight = self._weight + weight
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        self._batches += 1
        if self._batches == self._accumulate:
            self.flush()

    def updates_next(self) -> bool:
        """Whether the next batch completes an update."""
        return self._batches + 1 == self._accumulate

    def has_updated(self) -> bool:
        """Whether no gradients are waiting for an update."""
        return not self._batches

    def flush(self) -> None:
        """Update with what has been added, however little."""
        if not self._batches:
            return
        if self._before_update:
            self._before_update()
        if self._accumulate > 1:
            self._correct_guess()
        self._batches = 0
        if self._clip_grad_norm is not None:
            from torch.nn.utils import clip_grad_norm_

            if self._scaler is not None:
                self._scaler.unscale_(self._optimizer)
            clip_grad_norm_(self._parameters(), self._clip_grad_norm)
        if self._scaler is None:
            self._optimizer.step()
        else:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        self._schedule.after_update()

    def _zero_grad(self) -> None:
        if self._clears_by_itself:
            self._optimizer.zero_grad()
            return
        # The same as torch's, without the hooks for its profiler, which a small model feels.
        for group in self._optimizer.param_groups:
            for weights in group["params"]:
                weights.grad = None

    def _correct_guess(self) -> None:
        factor = self._expected_weight / nonzero(self._weight)
        self._weight = self._expected_weight = 0.0
        # On a GPU it may be a tensor, whose value we do not wait for.
        if not isinstance(factor, float) or factor not in (0, 1):
            for weights in self._parameters():
                if weights.grad is not None:
                    weights.grad.mul_(factor)

    def _parameters(self) -> Iterator[torch.Tensor]:
        return (weights for group in self._optimizer.param_groups for weights in group["params"])
