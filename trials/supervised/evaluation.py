"""``evaluate``: one pass over some batches, without training."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...observers import GroupMeter, Observer, Progress
from ...observers.base import batch_size
from ..batches import device_of, length_of, map_tensors, to_device
from ..context import Interrupted, Ranks, current_context, current_ranks, raise_if_interrupted
from ..metrics import StepMetrics
from ..observer_list import ObserverList
from ..run import active_tracker
from .forward import Forward, ForwardPass, Metric, checked_metrics, correctness
from .placement import place_beside
from .sharding import Shard, is_distributed, with_last_batch

if TYPE_CHECKING:
    import torch

    from ..batches import Placement
    from .whole_set import BatchScores, WholeSet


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

    from .data_parallel import own_wrapper
    from .whole_set import WholeSet

    metrics = checked_metrics(metrics)
    if (ranks := current_ranks()).size > 1 and is_distributed(batches, ranks):
        batches = Shard("batches", batches, ranks, training=False)
    if isinstance(batches, Shard) and (wrapper := own_wrapper(model)):
        model = wrapper.module  # It would not stand ranks with unequal numbers of batches.
    is_stepped = callable(getattr(profiler, "step", None)) and not isinstance(profiler, type)
    if not (profiler is None or isinstance(profiler, Observer) or is_stepped):
        raise TypeError(
            f"profiler= takes a Profiler() or a running torch.profiler.profile, "
            f"not {profiler!r:.80}."
        )
    step = ForwardPass(
        model,
        loss=loss,
        forward=forward,
        device=device,
        amp=amp,
        amp_dtype=amp_dtype,
        has_groups=groups is not None,
        weighs=True,
    )
    if device is None and forward is None:  # Either may put the output somewhere else.
        place_beside(model, [loss, *metrics.values()])
    if profiler is not None:
        observers = [*observers, profiler if isinstance(profiler, Observer) else _Step(profiler)]
    tracker = active_tracker.get()
    loss_decides = not metrics or bool(tracker and tracker.state.monitor == f"{tag}_loss")
    whole_set = WholeSet(
        None if loss is None else step.mean_loss, metrics, loss_decides=loss_decides
    )
    evaluation = _Evaluation(ObserverList(observers), tag, whole_set, groups, device_of(model))
    modes = [(module, module.training) for module in model.modules()]
    results: dict[str, float] = {}
    model.eval()
    try:
        with (
            torch.set_grad_enabled(grad),
            tracker.validations.noting(None if forward else model, results)
            if tracker
            else nullcontext(),
            with_last_batch(batches) as full_size,
            whole_set.objects.one_pass(may_sync=not isinstance(batches, Shard)),
        ):
            results |= evaluation.run(batches, step, full_size)
    finally:
        # Through train(), which some modules override; parents come before their children.
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)
        evaluation.end(results)
    return results


class _Evaluation:
    def __init__(
        self,
        observers: ObserverList,
        tag: str,
        whole_set: WholeSet,
        groups: int | None,
        device: torch.device,
    ) -> None:
        self._observers = observers
        self._tag = tag
        self._whole_set, self._device = whole_set, device
        self._steps: int | None = None
        self._meter = None if groups is None else GroupMeter(groups)
        context, tracker = current_context(), active_tracker.get()
        self._may_leave = not (tracker and tracker.finishes_evaluation)
        folder = context.info.folder if context and context.info else None
        self._outer = tracker.progress() if tracker else Progress(dir=folder)
        self._began = time.monotonic()
        self._done = self._samples = 0

    def run(self, batches: Iterable[Any], step: ForwardPass, full_size: int) -> dict[str, float]:
        """``full_size`` is that of a whole batch, if the loader would have dropped a smaller."""
        context = current_context() if isinstance(batches, Shard) else None
        ranks = context.ranks if context else Ranks()
        self._steps, count = length_of(batches), 0
        self._observers.start(self._progress())
        for batch in batches:
            if context and ranks.share(context.should_interrupt):
                raise Interrupted
            if self._may_leave:
                raise_if_interrupted()
            # A rank for which no batch is left gets None.
            own = None if batch is None else self._measure(batch, step, full_size)
            for scores, by_group in filter(None, self._gathered(ranks, own)):
                self._whole_set.add(scores)
                count += 1
                if self._meter is not None:
                    self._meter.update(*by_group)
        if not ranks.share(lambda: count):
            raise ValueError(
                f"There are no batches to evaluate for {self._tag!r}. An iterator gives its "
                "batches only once: pass a DataLoader or a list."
            )
        results = ranks.share(lambda: self._whole_set.read() | self._group_results())
        return {self._named(name): value for name, value in results.items()}

    def _measure(
        self, batch: Any, step: ForwardPass, full_size: int
    ) -> tuple[BatchScores, Any] | None:
        observers, number, size = self._observers, self._done + 1, batch_size(batch)
        if entries := observers.due(number, time.monotonic()):
            observers.emit("on_step_start", self._progress(step=number, batch_size=size), entries)
        try:
            result = step(batch)
        except (RuntimeError, ValueError, AssertionError):
            if (size or full_size) < full_size:
                return None  # The model takes only whole batches, which is why it was dropped.
            raise
        scores = self._whole_set.measure(result, 1 if size is None else size)
        self._done, self._samples = number, self._samples + (size or 0)
        if entries:
            values = StepMetrics({self._named(name): v for name, (v, _) in scores.values.items()})
            progress = self._progress(step=number, batch_size=size, metrics=values)
            observers.emit("on_step", progress, entries)
        if self._meter is None:
            return scores, None
        return scores, (result.losses, correctness(result), result.groups)

    def _gathered(self, ranks: Ranks, own: Any) -> list[Any]:
        """Rank 0 gets all ranks' scores. They travel on the CPU, so that it uses no other GPU."""
        if ranks.size == 1:
            return [own]
        everyones = ranks.gather(map_tensors(own, lambda t: t.cpu(), lambda thing: thing.to("cpu")))
        return [] if ranks.rank else to_device(everyones, self._device)

    def end(self, results: Mapping[str, float]) -> None:
        self._observers.emit("on_end", self._progress(step=self._done or None, metrics=results))

    def _group_results(self) -> dict[str, float]:
        if self._meter is None:
            return {}
        row = self._meter.value()
        values = {
            "worst_group_acc": self._meter.worst_group_accuracy(),
            "worst_group_loss": self._meter.worst_group_loss(),
        }
        for i in range(self._meter.n_groups):
            values[f"acc_group_{i}"] = row[f"avg_acc_group:{i}"]
            values[f"loss_group_{i}"] = row[f"avg_loss_group:{i}"]
        return {name: value for name, value in values.items() if value is not None}

    def _named(self, name: str) -> str:
        return f"{self._tag}_{name}" if self._tag else name

    def _progress(self, **fields: Any) -> Progress:
        seconds = time.monotonic() - self._began
        known = self._done and self._steps is not None and self._steps >= self._done
        own: dict[str, Any] = {
            "phase": self._tag,
            "step": None,
            "steps": self._steps,
            "batch_size": None,
            "params": None,
            "samples": self._samples,
            "elapsed_seconds": seconds,
            "eta_seconds": seconds * ((self._steps or 0) / self._done - 1) if known else None,
            "samples_per_second": self._samples / seconds if self._samples and seconds else None,
        }
        return replace(self._outer, **own | fields)


class _Step(Observer):
    def __init__(self, profile: torch.profiler.profile) -> None:
        self._profile: Any = profile

    def on_step(self, progress: Progress) -> None:
        self._profile.step()
