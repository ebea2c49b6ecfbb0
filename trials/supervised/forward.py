"""From a batch to its loss and metrics: the part that training and evaluation share.

A loss is the mean of something: its samples, its labelled tokens, or their class weights. That is
the weight with which batches and ranks add up to one large batch. It is observed in the calls of
torch that make the value, so it is also found inside a lambda or a model's own forward.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ..batches import device_of, map_tensors, mover
from ..result import Refusal

if TYPE_CHECKING:
    from ..batches import Placement

Metric = Callable[[Any, Any], Any]
Forward = Callable[[Any, Any], tuple[Any, Any]]

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_SEQUENCES = (list, tuple)
_GROUP_KEYS = ("group", "groups")
_OVER_LABELS = ("cross_entropy", "nll_loss")
_OVER_ELEMENTS = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div", "soft_margin_loss"),
    *("huber_loss", "l1_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss"),
)
_ADDING, _DIVIDING = ("add", "sub"), ("div", "__truediv__")
_SCALING = (*_ADDING, *_DIVIDING, "__rsub__", "mul", "neg")
_LOSSES = {
    name: {p.name: p.default for p in inspect.signature(vars(functional)[name]).parameters.values()}
    for name in (*_OVER_LABELS, *_OVER_ELEMENTS)
}
"""With each one's parameters in order, and their defaults."""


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
    threshold: float = 0.0
    """From which a single score means class 1: 0 for a logit, and 0.5 for a probability."""

    def by_group(self) -> tuple[Any, Any, Any]:
        """For each sample: its loss, whether it is right, and its group.

        It is right if its highest score, or the side of the threshold that its one score is on,
        is its class.
        """
        output, target = self.output.detach(), self.target
        if output.numel() == target.numel() == len(output):
            is_right = (output.reshape(-1) > self.threshold) == (target.reshape(-1) > 0.5)
            return self.losses, is_right, self.groups
        if output.shape == target.shape:
            target = target.argmax(1)
        right = (output.argmax(1) == target).reshape(len(output), -1).float().mean(1)
        return self.losses, right, self.groups


@dataclass(eq=False)
class ForwardPass:
    """Its fields are ``fit``'s options."""

    model: torch.nn.Module
    loss: Any
    forward: Forward | None
    device: Placement | None
    amp: bool
    amp_dtype: torch.dtype | None
    groups: int | None
    weighs: bool = True
    """Whether to find the loss's ``reduction``, for adding it to others. Groups need that too."""

    def __post_init__(self) -> None:
        model, loss, self.loss = self.model, self.loss, output_first(self.loss)
        if isinstance(loss, type):
            raise TypeError(f"loss= takes an instance: write {loss.__name__}(), with the brackets.")
        if not isinstance(self.amp, bool):
            raise TypeError(f"amp is True or False, not {self.amp!r}. Its type goes in amp_dtype=.")
        if self.groups is not None and loss is None:
            raise ValueError("groups= needs a loss for each sample: one with reduction='none'.")
        self._move = mover(device_of(model) if self.device is None else self.device)
        self.device_type = device_of(model).type
        self.dtype = (self.amp_dtype or _autocast_type(model)) if self.amp else None
        self._is_plain = loss is not None and not (self.forward or self.amp or self.weighs)
        self._plans: dict[tuple[Any, ...], list[Any] | str] = {}

    def __call__(self, batch: Any) -> StepOutput:
        if self._move is not None:
            batch = self._move(batch)
        if self._is_plain and type(batch) in _SEQUENCES and len(batch) == 2:
            # The commonest case goes straight through: a small model feels each check.
            inputs, target = batch
            if type(inputs) is torch.Tensor:
                output, _ = _unpack(raw := self.model(inputs))
                return StepOutput(output, target, _mean(score(self.loss, output, target, raw)))
        watcher: Any = ReductionWatcher() if self.weighs else nullcontext()
        with watcher if self.loss is None else nullcontext():
            raw, target, groups = self._run_model(batch)
        output, loss = _unpack(raw)
        if self.dtype is not None:
            output = map_tensors(output, lambda t: t.float() if t.dtype == self.dtype else t)
        with watcher:  # Outside autocast, which on CUDA refuses BCELoss.
            each = loss if self.loss is None else score(self.loss, output, target, raw)
            loss = _mean(each)
        if not self.weighs:
            return StepOutput(output, target, loss)
        losses = None if groups is None else _per_sample(each, groups)
        threshold = 0.5 * any(call.name == "binary_cross_entropy" for call in watcher.unreduced)
        reduction = watcher.reduction_of(loss)
        return StepOutput(output, target, loss, losses, groups, reduction, threshold)

    def output_of(self, batch: Any) -> Any:
        """Without calling the loss."""
        raw, *_ = self._run_model(batch if self._move is None else self._move(batch))
        return _unpack(raw)

    def mean_loss(self, output: Any, target: Any) -> Any:
        return _mean(score(self.loss, output, target))

    def _run_model(self, batch: Any) -> tuple[Any, Any, Any]:
        """Returns its output, the target and the groups."""
        batch, groups = (batch, None) if self.groups is None else _split_groups(batch)
        with torch.autocast(self.device_type, self.dtype) if self.dtype else nullcontext():
            raw, target = (self.forward or self._call)(self.model, batch)
        return raw, target, groups

    def _call(self, model: torch.nn.Module, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, list | tuple) and len(batch) >= 2:
            has_dict = len(batch) == 2 and isinstance(batch[0], Mapping)
            return self._call_with(batch[0], None) if has_dict else model(*batch[:-1]), batch[-1]
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A batch must be (input, target) or a dict, but is {_describe(batch)}. For other "
                "kinds pass forward=, a function of (model, batch) that returns (output, target)."
            )
        key = next((key for key in _TARGET_KEYS if key in batch), None)
        if key is None and self.loss is not None:
            raise KeyError(
                f"The batch has the keys {list(batch)}, and its target must be under one of "
                f"{list(_TARGET_KEYS)}. Rename it, or pass forward=."
            )
        return self._call_with(batch, key), key and batch[key]

    def _call_with(self, inputs: Mapping[str, Any], target_key: str | None) -> Any:
        keys, model = tuple(inputs), self.model
        if keys not in self._plans:
            self._plans[keys] = _plan(model, keys, target_key, self.loss is None)
        if isinstance(plan := self._plans[keys], str):
            return model(inputs[plan])
        return model(**{name: inputs[key] for name, key in plan}) if plan else model(inputs)


def score(function: Metric, output: Any, target: Any, whole: Any = None) -> Any:
    """Calls a loss or a metric. One that takes the logits out by name gets the ``whole`` output."""
    try:
        return function(output, target)
    except (IndexError, AttributeError):
        if whole is not output:
            with suppress(TypeError, AttributeError, LookupError):  # Then that was not the cause.
                return function(_OnlyLogits(logits=output) if whole is None else whole, target)
        raise


class _OnlyLogits(dict[str, Any]):
    """Stands for the whole output, of which the rest is not kept."""

    logits = property(itemgetter("logits"))

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, str):
            raise KeyError(key)
        raise Refusal(
            f"A metric gets only the output's logits, and not its {key!r}. To pass it all parts, "
            "give 'logits' another name."
        )


def is_metric_object(metric: Any) -> bool:
    return hasattr(metric, "update") and hasattr(metric, "compute")


def checked_metrics(model: Any, metrics: Any) -> dict[str, Any]:
    """Anything with ``items`` will do, such as a MetricCollection."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    named = dict(metrics.items()) if hasattr(metrics, "items") else {}
    is_valid = all(callable(each) or is_metric_object(each) for each in named.values())
    if not (is_valid and (metrics is None or hasattr(metrics, "items"))):
        raise TypeError(
            "metrics= takes a dict of functions or metric objects, such as "
            "{'acc': fn(output, target)}."
        )
    if "loss" in named:
        raise ValueError("The name 'loss' is taken by loss=. Give that metric another.")
    return {n: each if is_metric_object(each) else output_first(each) for n, each in named.items()}


def output_first(function: Any) -> Any:
    """scikit-learn's and Keras's functions take the target first, and name it ``y_true``."""
    with suppress(TypeError, ValueError):  # It has no signature, or fewer parameters.
        first, second, *_ = inspect.signature(getattr(function, "forward", function)).parameters
        if first == "y_true" and (second.startswith("y_") or "pred" in second):
            return partial(_swapped, function)
    return function


def _swapped(function: Metric, output: Any, target: Any) -> Any:
    return function(target, output)


def _plan(
    model: Any, keys: tuple[str, ...], target_key: str | None, needs_own_loss: bool
) -> list[tuple[str, str]] | str:
    """How a dict reaches the model: as (parameter, key) pairs, one key's value, or [] for whole."""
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


def _autocast_type(model: torch.nn.Module) -> torch.dtype:
    """Without ``amp_dtype``: bfloat16 for a model that has such weights, else the device's own."""
    if any(weights.dtype == torch.bfloat16 for weights in model.parameters()):
        return torch.bfloat16
    return torch.get_autocast_dtype(device_of(model).type)


def _mean(loss: Any) -> Any:
    return loss.mean() if getattr(loss, "ndim", 0) else loss


def _unpack(raw: Any) -> tuple[Any, Any]:
    """A Hugging Face output's logits and loss. Any other output stays whole."""
    if hasattr(raw, "shape"):
        return raw, None
    get = raw.get if isinstance(raw, Mapping) else partial(getattr, raw)
    logits, loss = get("logits", None), get("loss", None)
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


class Reduction(NamedTuple):
    weight: Any = None
    """A number or a tensor; ``None`` where nothing better than the number of samples is known."""
    is_exact: bool = False
    """Whether the value is just that of one of torch's losses, so that batches surely add up."""
    is_sum: bool = False
    divisor: float = 0.0
    """The plain number that it was last divided by, or 0."""
    may_be_sum: bool = False
    """Whether it has no mean, and no division but that by ``divisor``."""


class _Call(NamedTuple):
    name: str
    args: Sequence[Any]
    options: Mapping[str, Any]
    result: torch.Tensor


class ReductionWatcher(TorchFunctionMode):
    """Within its block it notes the calls that give a single number. It waits for no device."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self.unreduced: list[_Call] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func is functional.l1_loss and not torch.compiler.is_compiling():
            # torch fails to pass this one argument on to a mode.
            options = {"weight": sys._getframe(2).f_locals.get("weight"), **options}  # noqa: SLF001
        result = func(*args, **options)
        call = _Call(getattr(func, "__name__", ""), args, options, result)
        if isinstance(result, torch.Tensor) and result.ndim == 0:
            self._calls.append(call)
        elif options.get("reduction") == "none":
            self.unreduced.append(call)
        return result

    def reduction_of(self, value: Any) -> Reduction:
        weighed, divisor = self._weigh(value), self._divisor_of(value)
        kinds = [call.options.get("reduction", call.name) for call in self._calls]
        is_undivided = sum(map(kinds.count, _DIVIDING)) == bool(divisor)
        may_be_sum = is_undivided and {"mean", *_LOSSES}.isdisjoint(kinds)
        return weighed._replace(divisor=divisor, may_be_sum=may_be_sum)

    def _divisor_of(self, value: Any) -> float:
        for call in reversed(self._calls):
            if call.name in _DIVIDING and call.args and isinstance(call.args[-1], int | float):
                return call.args[-1]
            if call.name == "sum" and type(value) is float and value:  # As in sum().item() / n.
                return 0.0 if (total := call.result.item()) == value else total / value
        return 0.0

    def _weigh(self, value: Any) -> Reduction:
        last = self._maker_of(value)
        if last and last.name in _LOSSES:
            return _of_loss(last)
        if self._is_summed_loss(value):
            return Reduction(is_sum=True)
        if last and last.name == "mean" and last.args:
            return Reduction(last.args[0].numel())
        if last and last.name in _DIVIDING and len(last.args) == 2:
            total, count = self._maker_of(last.args[0]), last.args[1]
            if total and "sum" in (total.name, total.options.get("reduction")):
                return Reduction(abs(count.detach() if torch.is_tensor(count) else count))
        if last and last.name in _SCALING:  # As in -scores[mask].mean().
            inner = list(filter(torch.is_tensor, last.args))
            if len(inner) == 1 and inner[0] is not value and self._maker_of(inner[0]):
                return Reduction(self._weigh(inner[0]).weight)
        # A sum of several terms goes by the first, which is usually the main one.
        return Reduction(next((_of_loss(c).weight for c in self._calls if c.name in _LOSSES), None))

    def _is_summed_loss(self, value: Any) -> bool:
        """Alone or with further sums, as in a VAE. Any other sum may be a mean in disguise."""
        call = self._maker_of(value)
        if call and call.name in _ADDING and len(terms := call.args) == 2:
            return any(map(self._is_summed_loss, terms)) and all(map(self._is_sum, terms))
        if call and call.name == "sum" and call.args:
            return any(call.args[0] is each.result for each in self.unreduced)
        return bool(call and call.options.get("reduction") == "sum")

    def _is_sum(self, value: Any) -> bool:
        call = self._maker_of(value)
        if call and call.name in (*_ADDING, "mul", "neg"):
            return all(self._is_sum(each) for each in call.args if torch.is_tensor(each))
        return bool(call and "sum" in (call.name, call.options.get("reduction")))

    def _maker_of(self, value: Any) -> _Call | None:
        return next((call for call in reversed(self._calls) if call.result is value), None)


def _of_loss(call: _Call) -> Reduction:
    options = {**_LOSSES[call.name], **call.options}
    options.update(zip(_LOSSES[call.name], call.args, strict=False))
    output, target = options["input"], options["target"]
    reduction, weights = options.get("reduction"), options.get("weight")
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return Reduction()
    if reduction == "sum":
        return Reduction(is_exact=True, is_sum=True)
    if call.name in _OVER_LABELS and target.is_floating_point():  # Probabilities, not labels.
        weight = target.numel() // target.shape[min(1, target.ndim - 1)]
    elif call.name in _OVER_LABELS:
        counted = target != options["ignore_index"]
        each = counted if weights is None else weights.detach()[target.long() * counted] * counted
        weight = each.sum(dtype=torch.float32)
    elif call.name in ("l1_loss", "mse_loss") and weights is not None:
        weight = weights.detach().sum()
    else:
        weight = len(output) if reduction == "batchmean" else max(output.numel(), target.numel())
    return Reduction(weight, is_exact=True)
