"""From a batch to new weights: scaling, accumulation, clipping and the schedule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ...observers.base import batch_size
from ..batches import map_tensors
from ..metrics import to_scalar
from ..result import Refusal
from ..schedules import Schedule
from .forward import ForwardPass, StepOutput
from .resume_check import keeping_state_of
from .whole_set import is_sum


class Updater:
    """Updates the weights every ``accumulate`` batches, as one batch of them all would."""

    def __init__(
        self,
        step: ForwardPass,
        optimizer: Optimizer,
        schedule: Schedule,
        accumulate: int,
        clip_grad_norm: float | None,
    ) -> None:
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise ValueError(f"clip_grad_norm must be above 0, or None, not {clip_grad_norm!r}.")
        self._step, self._optimizer, self._schedule = step, optimizer, schedule
        self._accumulate, self._clip_grad_norm = accumulate, clip_grad_norm
        self.scaler = self._gradient_scaler()
        self._is_plain = not (self.scaler or clip_grad_norm or step.weighs)
        self._clears_by_itself = (
            getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad
        )
        self._batches = 0
        self._weight: Any = 0.0
        self._expected_weight: Any = 0.0
        self._is_sum: bool | None = None  # Until a batch has shown it.

    def state_dict(self) -> dict[str, Any]:
        return {"is_sum": self._is_sum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._is_sum = state["is_sum"]

    def learn(self, batch: Any) -> StepOutput:
        result = self._step(batch)
        if self._is_plain and result.loss is not None:  # The commonest case goes straight through.
            self._zero_grad()
            result.loss.backward()
            self._optimizer.step()
            self._schedule.after_update()
        else:
            self._add(result.loss, self._weight_of(result, batch))
        return result

    def has_updated(self) -> bool:
        """Whether no gradients are waiting for an update."""
        return not self._batches

    def flush(self) -> None:
        """Update with what has been added, however little."""
        if not self._batches:
            return
        self._complete_gradients()
        self._batches = 0
        if self._clip_grad_norm is not None:
            if self.scaler is not None:
                self.scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters(), self._clip_grad_norm)
        if self.scaler is None:
            self._optimizer.step()
        else:
            self.scaler.step(self._optimizer)
            self.scaler.update()
        self._schedule.after_update()

    def _weight_of(self, result: StepOutput, batch: Any) -> Any:
        """What the loss is the mean of. ``None`` if it is a sum, or is added to no other."""
        if result.loss is None:
            raise ValueError("The model's output has no loss. Pass loss=, such as cross_entropy.")
        if (reduction := result.reduction) is None:
            return None
        size = batch_size(batch) or 1
        if self._is_sum is None:
            with keeping_state_of(self._step.loss):
                pair = map_tensors((result.output, result.target), torch.Tensor.detach)
                adds_up = is_sum(self._step.mean_loss, pair, size, reduction)
                # A loss of 0 shows nothing, and has added nothing to the gradients.
                if vote := float(self._mean(bool(result.loss) * (1 if adds_up else -1))):
                    self._is_sum = vote > 0
            if self._is_sum:
                self._weight = self._expected_weight = 0.0
        if reduction.is_sum or (self._is_sum and not reduction.is_exact):
            return None
        weight = size if reduction.weight is None else reduction.weight
        return beside(to_scalar("The weight", weight), result.loss)

    def _mean(self, number: Any) -> Any:
        """Over the ranks."""
        return number

    def _add(self, loss: Any, weight: Any) -> None:
        if not self._batches:
            self._zero_grad()
        if weight is not None and self._accumulate > 1:
            if not self._batches:  # A guess, which keeps float16 gradients at their usual size.
                self._expected_weight = nonzero(weight) * self._accumulate
            loss = loss * (weight / self._expected_weight)
            self._weight = self._weight + weight
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()
        self._batches += 1
        if self._batches == self._accumulate:
            self.flush()

    def _zero_grad(self) -> None:
        if self._clears_by_itself:
            self._optimizer.zero_grad()
            return
        # The same as torch's, without the hooks for its profiler, which a small model feels.
        for group in self._optimizer.param_groups:
            for weights in group["params"]:
                weights.grad = None

    def _complete_gradients(self) -> None:
        """Correct the guess at the weight of the update's batches."""
        if self._accumulate == 1:
            return
        factor = self._expected_weight / nonzero(self._weight)
        self._weight = self._expected_weight = 0.0
        # On a GPU it may be a tensor, whose value we do not wait for.
        if not isinstance(factor, float) or factor not in (0, 1):
            for weights in self._parameters():
                if weights.grad is not None:
                    weights.grad.mul_(beside(factor, weights))

    def _parameters(self) -> Iterator[torch.Tensor]:
        return (weights for group in self._optimizer.param_groups for weights in group["params"])

    def _gradient_scaler(self) -> torch.amp.GradScaler | None:
        """Only float16 needs one, and it can unscale only float32 gradients."""
        dtype = self._step.dtype
        trained = {weights.dtype for weights in self._parameters() if weights.requires_grad}
        if dtype and torch.float16 in trained:
            raise Refusal(
                "amp=True can't train weights that are float16 themselves. Convert the model with "
                "model.float() or model.bfloat16(); Transformers loads it so with "
                "from_pretrained(..., dtype=torch.float32). Frozen weights may stay in float16."
            )
        if dtype == torch.float16 and torch.bfloat16 in trained:
            raise Refusal(
                "amp_dtype=torch.float16 can't train bfloat16 weights. Drop amp_dtype, or convert "
                "the model with model.float()."
            )
        return torch.amp.GradScaler(self._step.device_type) if dtype == torch.float16 else None


def beside(number: Any, tensor: torch.Tensor) -> Any:
    """A model may lie on several GPUs."""
    return number.to(tensor.device) if torch.is_tensor(number) else number


def nonzero(weight: Any) -> Any:
    """A divisor for a weight, which is 0 for a batch without labels."""
    return weight + (weight == 0)
