"""From losses to new weights: scaling, accumulation, clipping and the schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...observers.base import batch_size

if TYPE_CHECKING:
    import torch

    from ..schedules import Schedule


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
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise ValueError(f"clip_grad_norm must be above 0, or None, not {clip_grad_norm!r}.")
        self._optimizer = optimizer
        self._scaler = scaler
        self._accumulate = accumulate
        self._clip_grad_norm = clip_grad_norm
        self._schedule = schedule
        self._is_plain = scaler is None and accumulate == 1 and clip_grad_norm is None
        self._is_plain &= before_update is None
        self._before_update = before_update
        self._batches = 0
        self._samples = self._expected_samples = 0.0

    def add(self, loss: Any, batch: Any, samples: float = 0.0) -> None:
        """``samples`` is how many the batch counts for, if not its own size."""
        if self._is_plain:
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            self._schedule.after_update()
            return
        samples = samples or batch_size(batch) or 1
        if not self._batches:
            self._optimizer.zero_grad()
            self._expected_samples = samples * self._accumulate
        if self._accumulate > 1:
            loss = loss * (samples / self._expected_samples)
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        self._batches += 1
        self._samples += samples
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
        if self._samples != self._expected_samples:
            for weights in self._parameters():
                if weights.grad is not None:
                    weights.grad.mul_(self._expected_samples / self._samples)
        self._batches, self._samples = 0, 0.0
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

    def _parameters(self) -> Iterator[torch.Tensor]:
        return (weights for group in self._optimizer.param_groups for weights in group["params"])
