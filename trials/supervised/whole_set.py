"""The loss and the metrics of a whole set, from its batches.

One of torch's losses is added up by its weights, and a metric object adds up by itself. Any other
function is called once on all the outputs, while they fit in ``MAX_KEPT_BYTES``. Past that it is
averaged by batch if that gave the same value on those that fitted, and else refused.

A function is also averaged by batch where the whole set at once has no meaning: if the batches
cannot be joined, if it reads more than its arguments, such as a term kept on the model, or if it is
a loss that compares each sample with each other, and there are over ``MAX_PAIRED_SAMPLES``.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..batches import map_tensors
from ..metrics import to_scalar
from ..result import Refusal, corrupts_cuda_context, is_out_of_memory
from .forward import (
    ForwardPass,
    Metric,
    Reduction,
    ReductionWatcher,
    StepOutput,
    is_metric_object,
    output_first,
    score,
)
from .resume_check import keeping_state_of

MAX_KEPT_BYTES = 256 << 20
MAX_PAIRED_SAMPLES = 10_000
_BATCHES_CHECKED = 8
_BACKWARDS = slice(None, None, -1)
_CAN_SYNC = "distributed_available_fn"  # TorchMetrics calls it.

Join = Callable[[Sequence[torch.Tensor], slice], torch.Tensor]
"""Of a tensor from each batch, it makes the chosen ones into one."""
Layout = tuple[Join, Join]
"""For the output and for the target."""


class MetricObjects:
    """Those metrics that have ``update`` and ``compute``, as TorchMetrics' do."""

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        self._given = {name: each for name, each in metrics.items() if is_metric_object(each)}
        self._takes_pair = {  # As Ignite's do.
            name: [p.kind for p in inspect.signature(each.update).parameters.values()]
            == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
            for name, each in self._given.items()
        }
        self._live: dict[str, Any] = {}
        self._updates: dict[str, Any] = {}
        self._has_data = False

    def __bool__(self) -> bool:
        return bool(self._given)

    @contextmanager
    def one_pass(self, *, may_sync: bool) -> Iterator[None]:
        """They start and end empty. ``may_sync`` lets them add up over the ranks by themselves."""
        given = self._given.items()
        self._live = {n: m if hasattr(m, "reset") else copy.deepcopy(m) for n, m in given}
        self._updates = {name: output_first(each.update) for name, each in self._live.items()}
        with ExitStack() as stack:
            for part in (p for _, each in given for p in getattr(each, "modules", tuple)()):
                if not may_sync and _CAN_SYNC in vars(part):
                    stack.enter_context(patch.object(part, _CAN_SYNC, bool))  # `bool()` is False.
            self._reset()
            stack.callback(self._reset)
            yield

    def update(self, output: Any, target: Any) -> None:
        self._has_data = True
        pair = map_tensors((output, target), torch.Tensor.detach)
        for name, update in self._updates.items():
            update(*([pair] if self._takes_pair[name] else pair))

    def compute(self) -> dict[str, float]:
        live = self._live.items() if self._has_data else ()
        return {name: float(to_scalar(name, metric.compute())) for name, metric in live}

    def _reset(self) -> None:
        self._has_data = False
        for metric in self._live.values():
            getattr(metric, "reset", tuple)()


def in_training(metrics: Mapping[str, Any], result: StepOutput) -> dict[str, Any]:
    """The values of those that are functions, and are defined on this batch."""
    functions = ((name, each) for name, each in metrics.items() if not is_metric_object(each))
    values = ((name, _value_or_error(f, result.output, result.target)) for name, f in functions)
    return {name: value for name, value in values if not isinstance(value, Exception)}


def _value_or_error(metric: Metric, output: Any, target: Any) -> Any:
    """A metric that has no value on one batch may still have one on the whole set."""
    try:
        return score(metric, output, target)
    except (ValueError, ArithmeticError, TypeError, IndexError, RuntimeError) as error:
        if is_out_of_memory(error) or corrupts_cuda_context(error):
            raise
        return error


@dataclass
class BatchScores:
    """What a rank has measured on one batch."""

    size: int
    values: dict[str, tuple[Any, Reduction]]
    errors: dict[str, Exception]
    """A function may be undefined on one batch, as an AUROC is on a single class."""
    pair: tuple[Any, Any] | None = None
    """The output and the target, while they are needed."""
    pair_bytes: int = 0


class WholeSet:
    """Every rank calls ``measure``. Rank 0 is given all ranks' results, in the order of the set."""

    def __init__(
        self, step: ForwardPass, metrics: Mapping[str, Any], loss_decides: bool, full_size: int
    ) -> None:
        """Unless ``loss_decides`` which model wins, the loss is never refused.

        ``full_size`` is the loader's batch size, or 0.
        """
        self.objects = MetricObjects(metrics)
        self._metrics = {n: each for n, each in metrics.items() if not is_metric_object(each)}
        self._loss = step.loss
        self._functions = ({} if step.loss is None else {"loss": step.mean_loss}) | self._metrics
        self._loss_decides, self._full_size = loss_decides, full_size
        self.batches: list[BatchScores] = []
        self._measured = self._measured_bytes = self._kept_bytes = 0
        self._is_keeping = True
        self._summed: set[str] = set()

    def measure(self, result: StepOutput, size: int) -> BatchScores:
        scores = BatchScores(size, {}, {})
        if result.loss is not None:
            scores.values["loss"] = to_scalar("loss", result.loss), result.reduction or Reduction()
        for name, metric in self._metrics.items():
            copies = map_tensors((result.output, result.target), torch.clone)  # It may change them.
            with ReductionWatcher() as watcher:
                value = _value_or_error(metric, *copies)
            if isinstance(value, Exception):
                scores.errors[name] = value
                value = math.nan
            scores.values[name] = to_scalar(name, value), watcher.reduction_of(value)

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            scores.pair_bytes += tensor.numel() * tensor.element_size()
            return tensor.detach().clone()  # The model or the loader may use its memory again.

        has_room = self._measured < 2 or self._measured_bytes <= MAX_KEPT_BYTES
        if self.objects or (has_room and self._inexact([scores])):
            scores.pair = map_tensors((result.output, result.target), kept)
        self._measured += 1
        self._measured_bytes += scores.pair_bytes
        return scores

    def add(self, scores: BatchScores) -> None:
        if self.objects and scores.pair:
            self.objects.update(*scores.pair)
        self.batches.append(scores)
        self._kept_bytes += scores.pair_bytes
        if not (self._is_keeping and self._inexact([scores])):
            scores.pair = None
        # One batch alone can't show whether batches add up.
        if self._is_keeping and self._kept_bytes > MAX_KEPT_BYTES and len(self.batches) > 1:
            for name in self._inexact(self.batches):
                with self._calling_again(name):
                    self._check_adds_up(name)
            self._is_keeping = False
            for each in self.batches:
                each.pair = None

    def read(self) -> dict[str, float]:
        results, inexact = {}, self._inexact(self.batches)
        for name in dict.fromkeys(name for each in self.batches for name in each.values):
            whole = None
            if name in inexact and self.batches[1:]:
                with self._calling_again(name):
                    if (whole := self._at_once(name)) is None:
                        self._check_is_sum(name)
            results[name] = self._by_batch(name) if whole is None else whole
            if name in inexact and self._has_fixed_divisor(name, results[name]):
                results[name] *= self.batches[0].size / sum(each.size for each in self.batches)
        return results | self.objects.compute()

    def _calling_again(self, name: str) -> AbstractContextManager[None]:
        """The loss's state goes on into the training. A metric may keep what its last call made."""
        return keeping_state_of(self._loss) if name == "loss" else nullcontext()

    def _has_fixed_divisor(self, name: str, whole: float) -> bool:
        """Whether it divides a sum by the batch size, however many samples it is given.

        It means the mean, perhaps in percent. Its total would be smaller for larger batches.
        """
        size, divisors = self.batches[0].size, {b.values[name][1].divisor for b in self.batches}
        is_size = any(math.isclose(d * scale, size) for d in divisors for scale in (1, 100))
        return is_size and self._is_total(name, whole)

    def _is_total(self, name: str, whole: float) -> bool:
        return self._agree(name, whole, sum(float(each.values[name][0]) for each in self.batches))

    def _inexact(self, batches: Sequence[BatchScores]) -> list[str]:
        return [n for n in self._functions if not all(b.values[n][1].is_exact for b in batches)]

    def _by_batch(self, name: str) -> float:
        total = weights = 0.0
        for each in self.batches:
            if name in each.errors:
                raise each.errors[name]
            value, reduction = each.values.get(name, (0.0, Reduction(0)))
            weight = float(each.size if reduction.weight is None else reduction.weight)
            if reduction.is_sum or name in self._summed:
                total, weights = total + float(value), 1.0
            elif weight:  # The mean of nothing is NaN.
                total, weights = total + float(value) * weight, weights + weight
        return total / weights if weights else math.nan

    def _check_is_sum(self, name: str) -> None:
        last, function = self.batches[-1], self._functions[name]
        if is_sum(function, last.pair, last.size, last.values[name][1]):
            self._summed.add(name)

    def _check_adds_up(self, name: str) -> None:
        if (whole := self._at_once(name)) is None:
            self._check_is_sum(name)
            return
        if not any(name in each.errors for each in self.batches):
            if self._agree(name, whole, self._by_batch(name)):
                return
            if self._is_total(name, whole):
                self._summed.add(name)
                return
        if name != "loss" or self._loss_decides:
            raise Refusal(
                f"{name!r} is not a mean over batches, and the outputs of the whole set do not fit "
                f"in {MAX_KEPT_BYTES >> 20} MB. Measure it with a metric object that has update() "
                "and compute(), as those of TorchMetrics do"
                + (", and name that in monitor=." if name == "loss" else ".")
            )

    def _at_once(self, name: str) -> float | None:
        """``None`` if the batches can't be joined so that each still gives its own value."""
        batches, function = self.batches, self._functions[name]
        pairs, sizes = [each.pair for each in batches if each.pair], [each.size for each in batches]
        if not 2 <= len(pairs) == len(batches):
            return None

        # Then a single number is a sample's, and no term of the loss.
        if are_single := set(sizes) == {1}:
            pairs = [(_as_batch(output), _as_batch(target)) for output, target in pairs]

        def on(layout: Layout, chosen: slice) -> float:
            return _on_joined(function, pairs, sizes, layout, chosen)

        def is_square(layout: Layout, count: int) -> bool:
            with _SquareWatcher(sum(sizes[:count])) as watcher, suppress(Exception):
                on(layout, slice(count))
            return bool(watcher.has_seen)

        def ignores_order(layout: Layout, index: int) -> bool:
            at = min(index, len(batches) - 2)
            orders = slice(at, at + 2), slice(at + 1, at - 1 if at else None, -1)
            with suppress(Exception):  # Two samples may be too few for it.
                return self._agree(name, *(on(layout, order) for order in orders))
            return True

        def is_for_one_sample(layout: Layout) -> bool:
            """As with ``output[0]``: the samples' order counts, and a copy of one does not."""
            twice = ([_on_copies(function, pairs[i], 1, n) for n in (1, 2)] for i in checked)
            has_order = not all(ignores_order(layout, index) for index in checked)
            return has_order and all(self._agree(name, *values) for values in twice)

        defined = [i for i, each in enumerate(batches) if name not in each.errors]
        checked = defined[:: math.ceil(len(batches) / _BATCHES_CHECKED)]
        # The shortest in each dimension are those that a layout changes most.
        shapes = [_shape_of(pair) for pair in pairs]
        for axis in range(min(map(len, shapes)) if defined else 0):
            checked.append(min(defined, key=lambda i: shapes[i][axis]))
        for layout in _layouts(shapes, self._full_size):
            with suppress(Exception):  # The user's function may fail in any way on this layout.
                values = (
                    (on(layout, slice(i, i + 1)), batches[i].values[name][0]) for i in checked
                )
                if not all(self._agree(name, again, float(before)) for again, before in values):
                    continue
                if are_single and is_for_one_sample(layout):
                    return None
                is_large = name == "loss" and sum(sizes) > MAX_PAIRED_SAMPLES
                if is_large and all(is_square(layout, count) for count in (2, 3)):
                    return None
                whole = on(layout, slice(None))
                # If the second dimension is time after all, another order gives another value.
                if layout in _BATCH_FIRST or self._agree(name, whole, on(layout, _BACKWARDS)):
                    return whole
        return None

    def _agree(self, name: str, first: float, second: float) -> bool:
        share = 1e-2 if _has_16_bits(self.batches[0].pair) else 1e-5
        scale = abs(float(self.batches[0].values[name][0]))  # For a mean whose terms cancel.
        is_close = math.isclose(first, second, rel_tol=share, abs_tol=max(1e-12, share * scale))
        return is_close or (math.isnan(first) and math.isnan(second))


def is_sum(function: Metric, pair: Any, size: int, reduction: Reduction) -> bool:
    """Whether each further copy of this output and target adds the same to the function's value."""
    # A divisor that may count samples or tokens makes it a mean, even if that is a constant.
    divisor, shape = reduction.divisor, _shape_of(pair)
    if not (pair and reduction.may_be_sum) or (divisor and (divisor >= size or divisor in shape)):
        return False
    is_close, found = partial(math.isclose, rel_tol=0.03 if _has_16_bits(pair) else 1e-3), []
    for layout in [_BATCH_FIRST[0], *(_TIME_FIRST if len(shape) == 3 else ())]:
        one, two, three = (_on_copies(function, pair, size, n, layout) for n in (1, 2, 3))
        if math.isfinite(three):
            found.append(is_close(two - one, three - two) and not is_close(one, two))
    return set(found) == {True}


def _on_copies(
    function: Metric, pair: Any, size: int, count: int, layout: Layout | None = None
) -> float:
    with suppress(Exception):  # The user's function may fail in any way on these.
        pairs = [[_as_batch(side) if size == 1 else side for side in pair]] * count
        return _on_joined(function, pairs, [size] * count, layout or _BATCH_FIRST[0], slice(None))
    return math.nan


def _on_joined(
    function: Metric, pairs: Sequence[Any], sizes: Sequence[int], layout: Layout, chosen: slice
) -> float:
    sides = zip(zip(*pairs, strict=True), layout, strict=True)
    output, target = (_joined(parts, sizes, join, chosen) for parts, join in sides)
    return float(to_scalar("The value", score(function, output, target)))


def _layouts(shapes: Sequence[Sequence[int]], full_size: int) -> list[Layout]:
    """Those that outputs of these shapes may have, the likeliest first."""
    if set(map(len, shapes)) != {3}:
        return _BATCH_FIRST
    *others, last = (shape[1] for shape in shapes)
    if set(others) != {full_size or others[0]} or last > others[0]:
        return _BATCH_FIRST
    is_known = full_size and shapes[0][0] != full_size
    return _TIME_FIRST + _BATCH_FIRST if is_known else _BATCH_FIRST + _TIME_FIRST


def _shape_of(pair: Any) -> Sequence[int]:
    return getattr(tree_leaves(pair)[0], "shape", ())


def _has_16_bits(pair: Any) -> bool:
    return bool(pair) and getattr(pair[0], "dtype", None) in (torch.float16, torch.bfloat16)


class _SquareWatcher(TorchFunctionMode):
    """Notes whether a function of so many samples makes a tensor with an item for each pair."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples, self.has_seen = samples, False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        self.has_seen |= isinstance(result, torch.Tensor) and result.shape.count(self._samples) > 1
        return result


def _as_batch(part: Any) -> Any:
    return part[None] if isinstance(part, torch.Tensor) and not part.ndim else part


def _joined(parts: Sequence[Any], sizes: Sequence[int], join: Join, chosen: slice) -> Any:
    """The chosen batches' parts as one, of the same structure."""
    first = parts[0]
    if isinstance(first, torch.Tensor) and (ndim := max(part.ndim for part in parts)):
        # A model that ends in squeeze() drops the first dimension of a batch of one sample.
        return join([p if p.ndim == ndim else p[None] for p in parts], chosen)
    if isinstance(first, torch.Tensor):  # A further term of the loss, say.
        shares = torch.tensor(sizes[chosen], device=first.device) / sum(sizes[chosen])
        return (torch.stack(list(parts[chosen])) * shares).sum()
    if isinstance(first, numpy.ndarray):
        return numpy.concatenate(parts[chosen])
    if isinstance(first, Mapping):
        twin: Any = copy.copy(first)
        for key in first:
            twin[key] = _joined([part[key] for part in parts], sizes, join, chosen)
        return twin
    if is_dataclass(first):
        vars(twin := copy.copy(first)).update(_joined([*map(vars, parts)], sizes, join, chosen))
        return twin
    if isinstance(first, list | tuple):
        if _has_an_item_for_each_sample(parts, sizes):
            return [item for part in parts[chosen] for item in part]
        items = [_joined(each, sizes, join, chosen) for each in zip(*parts, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if all(part == first for part in parts):
        return first
    raise TypeError(f"Can't join several of {type(first).__name__}.")


def _has_an_item_for_each_sample(parts: Sequence[Any], sizes: Sequence[int]) -> bool:
    """As a list of texts or of boxes has, and unlike a list of a model's heads."""
    if list(map(len, parts)) != sizes:
        return False
    shapes = [(getattr(x, "shape", None), len(part)) for part in parts for x in part]
    if isinstance(parts[0], tuple):
        return all(shape is None for shape, _ in shapes)
    return not all(shape and shape[0] == size for shape, size in shapes)


def _padded(parts: Sequence[torch.Tensor], chosen: slice) -> torch.Tensor:
    """To the largest shape. Labels are padded with the negative number that they use, if any."""
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) == 1:
        return torch.cat(list(parts[chosen]))
    largest = [max(lengths) for lengths in zip(*shapes, strict=True)]
    fill = 0 if parts[0].is_floating_point() else min(0, *(int(part.min()) for part in parts))
    padded = [part.new_full((len(part), *largest), fill) for part in parts[chosen]]
    for whole, part in zip(padded, parts[chosen], strict=True):
        whole[tuple(map(slice, part.shape))] = part
    return torch.cat(padded)


def _by_position(parts: Sequence[torch.Tensor], chosen: slice) -> torch.Tensor:
    """Each token or pixel becomes a sample of its own, which needs no padding."""
    shape = parts[0].shape
    ragged = [d for d in range(1, len(shape)) if any(part.shape[d] != shape[d] for part in parts)]
    rest = [1 if d in ragged else shape[d] for d in range(1, len(shape))]
    front = list(range(1, len(ragged) + 1))
    return torch.cat([part.movedim(ragged, front).reshape(-1, *rest) for part in parts[chosen]])


def _time_first(parts: Sequence[torch.Tensor], chosen: slice) -> torch.Tensor:
    """Along the second dimension, where there is one."""
    axis = min(1, parts[0].ndim - 1)
    return _padded([part.movedim(axis, 0) for part in parts], chosen).movedim(0, axis).contiguous()


_BATCH_FIRST: list[Layout] = [(_padded, _padded), (_by_position, _by_position)]
_TIME_FIRST: list[Layout] = [(_time_first, _time_first), (_time_first, _padded)]
