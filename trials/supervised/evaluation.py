"""``evaluate``: one pass over some batches, without training."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from ...observers import GroupMeter, Observer, Progress
from ...observers.base import batch_size
from ..batches import device_of, length_of, map_tensors, place_beside, to_device
from ..context import Interrupted, Ranks, current_context, current_ranks, raise_if_interrupted
from ..metrics import StepMetrics
from ..observer_list import ObserverList
from ..run import active_tracker

if TYPE_CHECKING:
    import torch

    from ..batches import Placement
    from .forward import Forward, Metric


def evaluate(
    model: torch.nn.Module,
    batches: Iterable[Any],
    *,
    loss: Metric | None = None,
    metrics: Mapping[str, Any] | None = None,
    tag: str = "eval",
    amp: bool = False,
    amp_dtype: torch.dtype | None = None,
    grad: bool = False,
    device: Placement | None = None,
    groups: int | None = None,
    forward: Forward | None = None,
    observers: Sequence[Observer] = (),
    profiler: Observer | torch.profiler.profile | None = None,
) -> dict[str, float]:
    """The loss and the metrics of the whole set: ``{"eval_loss": …, "eval_acc": …}``.

    They do not depend on the batch size, and a last batch that the loader would drop is included.
    The model is in eval mode meanwhile, and each of its modules gets its own mode back. In a trial
    of several ranks, a loader with a distributed sampler gives every rank the result of all.

    Args:
        loss: A function of ``(output, target)``; or ``None``, if the output has a ``loss``.
        metrics: Such functions, or objects with ``update`` and ``compute``, by name. A function
            sees the whole set while the outputs fit in 256 MB. Past that it must be a mean or sum.
        tag: Begins the name of each result.
        grad: Whether autograd stays on, for a metric that needs gradients.
        device: Where batches go (by default, to the model), or a function that moves one.
        groups: The number of groups in ``(x, y, group)`` batches; adds each one's results.
        forward: A function of ``(model, batch)`` that returns ``(output, target)``.
        profiler: A ``Profiler``, or a running ``torch.profiler.profile`` to be stepped.
    """
    import torch

    from .data_parallel import Shard, broadcast, is_distributed, own_wrapper
    from .forward import ForwardPass, checked_metrics
    from .whole_set import WholeSet

    metrics = checked_metrics(model, metrics)
    if (ranks := current_ranks()).size > 1 and is_distributed(batches, ranks):
        batches = Shard("batches", batches, ranks, training=False)
    if not isinstance(batches, Shard):
        ranks = Ranks()
    elif wrapper := own_wrapper(model):
        model = wrapper.module  # It would not stand ranks with unequal numbers of batches.
        broadcast(model.buffers(), device_of(model))
    if profiler is not None:
        observers = [*observers, _as_observer(profiler)]
    step = ForwardPass(model, loss, forward, device, amp, amp_dtype, groups)
    if device is None and forward is None:  # Either may put the output somewhere else.
        place_beside(model, [loss, *metrics.values()])
    context, tracker = current_context(), active_tracker.get()
    loss_decides = not metrics or bool(tracker and tracker.state.monitor == f"{tag}_loss")
    sampler = getattr(batches, "batch_sampler", None)
    full_size = getattr(sampler, "batch_size", None) or 0
    drops_last = getattr(sampler, "__dict__", {}).get("drop_last")
    whole_set = WholeSet(step, metrics, loss_decides, full_size)
    meter = None if groups is None else GroupMeter(groups)
    results: dict[str, float] = {}
    events = _Events(ObserverList(observers), tag)
    with ExitStack() as stack:
        stack.callback(events.end, results)
        stack.enter_context(keeping_modes([model]))
        model.eval()
        stack.enter_context(torch.set_grad_enabled(grad))
        if tracker:
            stack.enter_context(tracker.validations.noting(None if forward else model, results))
        if drops_last:
            stack.enter_context(patch.object(sampler, "drop_last", False))
        stack.enter_context(whole_set.objects.one_pass(may_sync=current_ranks().size == 1))

        def measure(batch: Any) -> Any:
            events.begin_step(size := batch_size(batch))
            try:
                result = step(batch)
            except (RuntimeError, ValueError, AssertionError):
                if drops_last and (size or full_size) < full_size:
                    return None  # The model takes only whole batches, which is why it was dropped.
                raise
            scores = whole_set.measure(result, 1 if size is None else size)
            events.end_step(size, {name: value for name, (value, _) in scores.values.items()})
            return scores, None if meter is None else result.by_group()

        events.start(length_of(batches))
        for batch in batches:
            if context and ranks.size > 1 and ranks.share(context.should_interrupt):
                raise Interrupted
            if not (tracker and tracker.finishes_evaluation):
                raise_if_interrupted()
            own = None if batch is None else measure(batch)  # None was left for this rank.
            for scores, by_group in filter(None, _gathered(ranks, own, model)):
                whole_set.add(scores)
                if meter is not None:
                    meter.update(*by_group)
        if not ranks.share(lambda: len(whole_set.batches)):
            raise ValueError(
                f"There are no batches to evaluate for {tag!r}. An iterator gives its batches only "
                "once: pass a DataLoader or a list."
            )
        results |= events.named(ranks.share(lambda: whole_set.read() | _group_results(meter)))
    return results


def _as_observer(profiler: Any) -> Any:
    if isinstance(profiler, Observer):
        return profiler
    if isinstance(profiler, type) or not callable(getattr(profiler, "step", None)):
        raise TypeError(
            "profiler= takes a Profiler() or a running torch.profiler.profile, "
            f"not {profiler!r:.80}."
        )
    return SimpleNamespace(on_step=lambda progress: profiler.step())


def _gathered(ranks: Ranks, own: Any, model: torch.nn.Module) -> list[Any]:
    """Rank 0 gets all ranks' scores. They travel on the CPU, so that it uses no other GPU."""
    if ranks.size == 1:
        return [own]
    everyones = ranks.gather(map_tensors(own, lambda t: t.cpu(), lambda thing: thing.to("cpu")))
    return [] if ranks.rank else to_device(everyones, device_of(model))


def _group_results(meter: GroupMeter | None) -> dict[str, float]:
    if meter is None:
        return {}
    row = meter.value()
    values = {
        "worst_group_acc": meter.worst_group_accuracy(),
        "worst_group_loss": meter.worst_group_loss(),
    }
    for i in range(meter.n_groups):
        values[f"acc_group_{i}"] = row[f"avg_acc_group:{i}"]
        values[f"loss_group_{i}"] = row[f"avg_loss_group:{i}"]
    return {name: value for name, value in values.items() if value is not None}


class _Events:
    """Tells an evaluation's observers how far it has come."""

    def __init__(self, observers: ObserverList, tag: str) -> None:
        self._observers, self._tag = observers, tag
        context, tracker = current_context(), active_tracker.get()
        folder = context.info.folder if context and context.info else None
        outer = tracker.progress() if tracker else Progress(dir=folder)
        self._base = replace(outer, phase=tag, step=None, steps=None, batch_size=None, params=None)
        self._began = time.monotonic()
        self._done = self._samples = 0

    def start(self, steps: int | None) -> None:
        self._base = replace(self._base, steps=steps)
        self._observers.start(self._progress())

    def begin_step(self, size: int | None) -> None:
        self._due = self._observers.due(self._done + 1, time.monotonic())
        if self._due:
            progress = self._progress(step=self._done + 1, batch_size=size)
            self._observers.emit("on_step_start", progress, self._due)

    def end_step(self, size: int | None, values: Mapping[str, Any]) -> None:
        self._done, self._samples = self._done + 1, self._samples + (size or 0)
        if self._due:
            metrics = StepMetrics(self.named(values))
            progress = self._progress(step=self._done, batch_size=size, metrics=metrics)
            self._observers.emit("on_step", progress, self._due)

    def end(self, results: Mapping[str, float]) -> None:
        self._observers.emit("on_end", self._progress(step=self._done or None, metrics=results))

    def named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self._tag}_{name}" if self._tag else name: v for name, v in values.items()}

    def _progress(self, **fields: Any) -> Progress:
        seconds, steps = time.monotonic() - self._began, self._base.steps or 0
        return replace(
            self._base,
            samples=self._samples,
            elapsed_seconds=seconds,
            eta_seconds=seconds * (steps / self._done - 1) if 0 < self._done <= steps else None,
            samples_per_second=self._samples / seconds if self._samples and seconds else None,
            **fields,
        )


@contextmanager
def keeping_modes(parts: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Afterwards, each module in these parts has the mode that it had before."""
    modes = [(module, module.training) for part in parts for module in part.modules()]
    try:
        yield
    finally:
        # Through train(), which some modules override; parents come before their children.
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)
