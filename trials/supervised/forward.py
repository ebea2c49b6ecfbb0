"""From a batch to its loss and metrics: the part that training and evaluation share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..batches import device_of, map_tensors, mover
from .placement import autocast_type

if TYPE_CHECKING:
    import torch

    from ..batches import Placement
    from .reductions import Reduction

Metric = Callable[[Any, Any], Any]
Forward = Callable[[Any, Any], tuple[Any, Any]]

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_SEQUENCES = (list, tuple)
_GROUP_KEYS = ("group", "groups")


@dataclass(slots=True)
class StepOutput:
    output: Any
    target: Any
    loss: Any
    """One number, or ``None``."""
    losses: Any = None
    """With groups: one for each sample."""
    groups: Any = None
    reduction: Reduction | None = None
    """What the loss is the mean of, if that was asked for."""


class ForwardPass:
    def __init__(
        self,
        model: torch.nn.Module,
        *,
        loss: Metric | None,
        forward: Forward | None,
        device: Placement | None,
        amp: bool,
        amp_dtype: torch.dtype | None,
        has_groups: bool,
        weighs: bool,
    ) -> None:
        """``weighs`` finds the loss's ``reduction``, for adding it to other batches' losses."""
        import torch

        from .reductions import ReductionWatcher

        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        if isinstance(loss, type):
            raise TypeError(f"loss= takes an instance: write {loss.__name__}(), with the brackets.")
        if not isinstance(amp, bool):
            raise TypeError(f"amp is True or False, not {amp!r}. Its type goes in amp_dtype=.")
        if has_groups and loss is None:
            raise ValueError("groups= needs a loss for each sample: one with reduction='none'.")
        self._model = model
        self._loss: Any = loss
        self._forward = forward
        self._has_groups = has_groups
        self._move = mover(device_of(model) if device is None else device)
        self.device_type = device_of(model).type
        self.dtype = (amp_dtype or autocast_type(model)) if amp else None
        self._tensor = torch.Tensor
        self._is_plain = not (forward or has_groups or amp or weighs) and loss is not None
        self._watcher = ReductionWatcher if weighs else nullcontext
        self._autocast = torch.amp.autocast
        self._plans: dict[tuple[Any, ...], list[Any] | str] = {}

    def __call__(self, batch: Any) -> StepOutput:
        if self._move is not None:
            batch = self._move(batch)
        if self._is_plain and type(batch) in _SEQUENCES and len(batch) == 2:
            # The commonest case goes straight through: a small model feels each check.
            inputs, target = batch
            if type(inputs) is self._tensor:
                output = self._model(inputs)
                if type(output) is not self._tensor:
                    output = _unpack(output)[0]
                loss = self._loss(output, target)
                return StepOutput(output, target, _mean(loss))
        batch, groups = _split_groups(batch) if self._has_groups else (batch, None)
        watcher: Any = self._watcher()
        amp = self._autocast(self.device_type, dtype=self.dtype) if self.dtype else nullcontext()
        with amp, watcher if self._loss is None else nullcontext():
            raw, target = self._call_model(batch)
        output, loss = (raw, None) if hasattr(raw, "shape") else _unpack(raw)
        if self.dtype is not None:
            output = map_tensors(output, lambda t: t.float() if t.dtype == self.dtype else t)
        with watcher:  # Outside autocast, which on CUDA refuses BCELoss.
            each = loss if self._loss is None else self._loss(output, target)
            loss = _mean(each)
        losses = None if groups is None else _per_sample(each, groups)
        reduction = None if self._watcher is nullcontext else watcher.reduction_of(loss)
        return StepOutput(output, target, loss, losses, groups, reduction)

    def output_of(self, batch: Any) -> Any:
        """Without calling the loss."""
        batch = batch if self._move is None else self._move(batch)
        with self._autocast(self.device_type, dtype=self.dtype) if self.dtype else nullcontext():
            raw, _ = self._call_model(_split_groups(batch)[0] if self._has_groups else batch)
        return raw if hasattr(raw, "shape") else _unpack(raw)

    def mean_loss(self, output: Any, target: Any) -> Any:
        return _mean(self._loss(output, target))

    def _call_model(self, batch: Any) -> tuple[Any, Any]:
        if self._forward is not None:
            return self._forward(self._model, batch)
        if isinstance(batch, list | tuple) and len(batch) >= 2:
            has_dict = len(batch) == 2 and isinstance(batch[0], Mapping)
            return self._call_with(batch[0]) if has_dict else self._model(*batch[:-1]), batch[-1]
        if isinstance(batch, Mapping):
            return self._call_with_labelled(batch)
        raise TypeError(
            f"A batch must be (input, target) or a dict, but is {_describe(batch)}. For other "
            "kinds pass forward=, a function of (model, batch) that returns (output, target)."
        )

    def _call_with_labelled(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        key = next((key for key in _TARGET_KEYS if key in batch), None)
        if key is None:
            if self._loss is not None:
                raise KeyError(
                    f"The batch has the keys {list(batch)}, and its target must be under one of "
                    f"{list(_TARGET_KEYS)}. Rename it, or pass forward=."
                )
            return self._call_with(batch), None
        return self._call_with(batch, target_key=key), batch[key]

    def _call_with(self, inputs: Mapping[str, Any], target_key: str | None = None) -> Any:
        keys = tuple(inputs)
        if keys not in self._plans:
            self._plans[keys] = _plan(self._model, keys, target_key, self._loss is None)
        plan = self._plans[keys]
        if isinstance(plan, str):
            return self._model(inputs[plan])
        return (
            self._model(**{name: inputs[key] for name, key in plan})
            if plan
            else self._model(inputs)
        )


def is_metric_object(metric: Any) -> bool:
    return hasattr(metric, "update") and hasattr(metric, "compute")


def checked_metrics(metrics: Any) -> dict[str, Any]:
    """Anything with ``items`` will do, such as a MetricCollection."""
    named = dict(metrics.items()) if hasattr(metrics, "items") else {}
    is_valid = all(callable(each) or is_metric_object(each) for each in named.values())
    if not (is_valid and (metrics is None or hasattr(metrics, "items"))):
        raise TypeError(
            "metrics= takes a dict of functions or metric objects, such as "
            "{'acc': fn(output, target)}."
        )
    if "loss" in named:
        raise ValueError("The name 'loss' is taken by loss=. Give that metric another.")
    return named


def correctness(result: StepOutput) -> Any:
    """For each sample: whether its highest score, or the sign of its one logit, is its class."""
    output, target = result.output.detach(), result.target
    if output.numel() == target.numel() == len(output):
        return (output.reshape(-1) > 0) == (target.reshape(-1) > 0.5)
    if output.shape == target.shape:
        target = target.argmax(1)
    return (output.argmax(1) == target).reshape(len(output), -1).float().mean(1)


def _plan(
    model: Any, keys: tuple[str, ...], target_key: str | None, needs_own_loss: bool
) -> list[tuple[str, str]] | str:
    """How a dict reaches the model: as (parameter, key) pairs, one key's value, or [] for whole."""
    from torch.nn import DataParallel
    from torch.nn.parallel import DistributedDataParallel

    model = getattr(model, "_orig_mod", model)  # Under torch.compile.
    model = model.module if isinstance(model, DataParallel | DistributedDataParallel) else model
    parameters = inspect.signature(model.forward).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    required = [name for name, p in named.items() if p.default is p.empty]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    inputs = [key for key in keys if key != target_key]
    pairs = {key: key for key in inputs if takes_any or key in named}
    if target_key is not None:
        name = "labels" if target_key not in named and "labels" in named else target_key
        # An encoder-decoder makes its decoder's input from the labels.
        decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if name in required or ((needs_own_loss or decodes) and (takes_any or name in named)):
            pairs[name] = target_key
    if pairs and all(name in pairs for name in required):
        return list(pairs.items())
    if len(required) > 1:
        raise TypeError(
            f"The model's forward needs {required}, and the batch has the keys {list(keys)}. "
            "Rename them, or pass forward=."
        )
    wants_whole = any(
        name == "batch" or "dict" in str(p.annotation).lower() for name, p in named.items()
    )
    return inputs[0] if len(inputs) == 1 and not wants_whole else []


def _mean(loss: Any) -> Any:
    return loss.mean() if getattr(loss, "ndim", 0) else loss


def _unpack(raw: Any) -> tuple[Any, Any]:
    """A Hugging Face output's logits and loss. Any other output stays whole."""
    if isinstance(raw, Mapping):
        logits, loss = raw.get("logits"), raw.get("loss")
    else:
        logits, loss = getattr(raw, "logits", None), getattr(raw, "loss", None)
    return (raw if logits is None else logits), loss


def _split_groups(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple) and len(batch) >= 3:
        return batch[:-1], batch[-1]
    if isinstance(batch, Mapping) and (key := next((k for k in _GROUP_KEYS if k in batch), None)):
        return {name: item for name, item in batch.items() if name != key}, batch[key]
    raise TypeError(
        "With groups=, a batch must be (input, target, group) or a dict with the key 'group', "
        f"but is {_describe(batch)}."
    )


def _per_sample(loss: Any, groups: Any) -> Any:
    if not loss.ndim or len(loss) != len(groups):
        raise ValueError(
            f"With groups=, loss must give a value for each of the {len(groups)} samples, but gave "
            f"the shape {tuple(loss.shape)}. Use reduction='none'."
        )
    return loss.detach().reshape(len(loss), -1).mean(1)


def _describe(batch: Any) -> str:
    length = f" of {len(batch)}" if isinstance(batch, list | tuple) else ""
    return f"a {type(batch).__name__}{length}"
