"""What a batch's loss is the mean of: its samples, its labelled tokens, or their class weights.

That is the weight with which batches and ranks add up to one large batch. It is observed in the
calls of torch that make the value, so it is also found inside a lambda or a model's own forward.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_OVER_LABELS = ("cross_entropy", "nll_loss")
_OVER_ELEMENTS = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div", "soft_margin_loss"),
    *("huber_loss", "l1_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss"),
)
_ADDING, _DIVIDING = ("add", "sub"), ("div", "__truediv__")
_LOSSES = {
    name: {p.name: p.default for p in inspect.signature(vars(functional)[name]).parameters.values()}
    for name in (*_OVER_LABELS, *_OVER_ELEMENTS)
}
"""With each one's parameters in order, and their defaults."""


class Reduction(NamedTuple):
    weight: Any = None
    """A number or a tensor; ``None`` where nothing better than the number of samples is known."""
    is_exact: bool = False
    """Whether the value is just that of one of torch's losses, so that batches surely add up."""
    is_sum: bool = False
    divisor: float = 0.0
    """The plain number that it was last divided by, or 0."""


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
        return self._weigh(value)._replace(divisor=self._divisor_of(value))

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
