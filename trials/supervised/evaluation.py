"""``evaluate``: one pass over some batches, without training."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...observers import GroupMeter, Observer, Progress
from ...observers.base import batch_size
from ..batches import length_of
from ..context import Interrupted, Ranks, current_context, raise_if_interrupted
from ..metrics import Means, StepMetrics, to_scalar
from ..observer_list import ObserverList
from ..run import active_tracker
from .forward import Forward, ForwardPass, Metric, StepOutput, correctness
from .placement import place_beside
from .sharding import Shard

if TYPE_CHECKING:
    import torch

    from ..batches import Placement


def evaluate(
    model: torch.nn.Module,
    batches: Iterable[Any],
    *,
    loss: Metric | None = None,
    metrics: Mapping[str, Metric] | None = None,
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
    """The loss and the metrics, averaged by sample: ``{"eval_loss": …, "eval_acc": …}``.

    The model is in eval mode meanwhile, and each of its modules gets its own mode back.

    Args:
        loss, metrics: Functions of ``(output, target)`` that give the batch's mean.
        tag: Begins the name of each result.
        grad: Whether autograd stays on, for a metric that needs gradients.
        device: Where batches go (by default, to the model), or a function that moves one.
        groups: The number of groups in ``(x, y, group)`` batches; adds each one's results.
        forward: A function of ``(model, batch)`` that returns ``(output, target)``.
        profiler: A ``Profiler``, or a running ``torch.profiler.profile`` to be stepped.
    """
    import torch

    metrics = checked_metrics(metrics)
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
    )
    if device is None and forward is None:  # Either may put the output somewhere else.
        place_beside(model, [loss, *metrics.values()])
    if profiler is not None:
        observers = [*observers, profiler if isinstance(profiler, Observer) else _Step(profiler)]
    evaluation = _Evaluation(ObserverList(observers), tag, length_of(batches), groups)
    modes = [(module, module.training) for module in model.modules()]
    results: dict[str, float] = {}
    model.eval()
    try:
        with torch.set_grad_enabled(grad):
            results = evaluation.run(batches, step, metrics)
    finally:
        # Through train(), which some modules override; parents come before their children.
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)
        evaluation.end(results)
    return results


def checked_metrics(metrics: Mapping[str, Metric] | None) -> Mapping[str, Metric]:
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError("metrics= takes a dict of functions, such as {'acc': fn(output, target)}.")
    if "loss" in metrics:
        raise ValueError("The name 'loss' is taken by loss=. Give that metric another.")
    return metrics


class _Evaluation:
    def __init__(
        self, observers: ObserverList, tag: str, steps: int | None, groups: int | None
    ) -> None:
        self._observers = observers
        self._tag = tag
        self._steps = steps
        self._meter = None if groups is None else GroupMeter(groups)
        context, tracker = current_context(), active_tracker.get()
        self._may_leave = not (tracker and tracker.finishes_evaluation)
        folder = context.info.folder if context and context.info else None
        self._outer = tracker.progress() if tracker else Progress(dir=folder)
        self._began = time.monotonic()
        self._done = self._samples = 0

    def run(
        self, batches: Iterable[Any], step: ForwardPass, metrics: Mapping[str, Metric]
    ) -> dict[str, float]:
        observers, means = self._observers, Means()
        context = current_context() if isinstance(batches, Shard) else None
        was_cut_short = False
        observers.start(self._progress())
        for number, batch in enumerate(batches, 1):
            if self._may_leave:
                raise_if_interrupted()
            if context and (was_cut_short := context.should_interrupt()):
                break
            size = batch_size(batch)
            if entries := observers.due(number, time.monotonic()):
                observers.emit(
                    "on_step_start", self._progress(step=number, batch_size=size), entries
                )
            values = self._measure(step(batch), metrics)
            for name, value in values.items():
                means.add(name, value, 1 if size is None else size)
            self._done, self._samples = number, self._samples + (size or 0)
            if entries:
                progress = self._progress(step=number, batch_size=size, metrics=StepMetrics(values))
                observers.emit("on_step", progress, entries)
        if context:
            means = self._merged(context.ranks, means, was_cut_short)
        if not self._done:
            raise ValueError(
                f"There are no batches to evaluate for {self._tag!r}. An iterator gives its "
                "batches only once: pass a DataLoader or a list."
            )
        return means.read() | self._group_results()

    def _merged(self, ranks: Ranks, means: Means, was_cut_short: bool) -> Means:
        """Over the ranks, each of which has seen its own part of the batches."""
        import numpy

        own = (
            was_cut_short,
            self._done,
            means.state_dict(),
            self._meter and self._meter.state_dict(),
        )
        cut_short, done, states, meters = zip(*ranks.all_gather(own), strict=True)
        if any(cut_short):
            raise Interrupted
        self._done = sum(done)
        if self._meter is not None:
            sums = numpy.sum([meter["sums"] for meter in meters], axis=0).tolist()
            self._meter.load_state_dict(meters[0] | {"sums": sums})
        return Means.merged(states)

    def end(self, results: Mapping[str, float]) -> None:
        self._observers.emit("on_end", self._progress(step=self._done or None, metrics=results))

    def _measure(self, result: StepOutput, metrics: Mapping[str, Metric]) -> dict[str, Any]:
        values = {} if result.loss is None else {"loss": result.loss}
        values |= {name: metric(result.output, result.target) for name, metric in metrics.items()}
        if self._meter is not None:
            self._meter.update(result.losses, correctness(result), result.groups)
        return {self._named(name): to_scalar(name, value) for name, value in values.items()}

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
        return {self._named(name): value for name, value in values.items() if value is not None}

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
