"""``fit``: the usual supervised loop, written on the public ``Run``."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack

from ...observers import CSVBatchLogger, GroupMeter
from ...observers.base import batch_size
from ..batches import length_of
from ..checkpoint.loader import StepResume
from ..checkpoint.objects import UserObjects
from ..checkpoint.trainable import TrainableOnly
from ..context import Interrupted, context_of, current_ranks, is_interrupted_soon
from ..early_stopping import monitored_direction
from ..metrics import to_scalar
from ..result import Refusal
from ..run import Run
from ..run_factory import RunOptions, checked_observers, count_option, open_tracker
from ..schedules import RunLength, Schedule
from ..state import StepPlan
from ..tracker import Tracker
from .data_position import DataPosition
from .evaluation import evaluate
from .forward import (
    Forward,
    ForwardPass,
    Metric,
    StepOutput,
    checked_metrics,
    correctness,
    is_metric_object,
)
from .optimizer_step import Updater, nonzero
from .placement import gradient_scaler, place_beside, place_model
from .resume_check import ResumeCheck
from .sharding import Shard

if TYPE_CHECKING:
    import torch
    from optuna.trial import BaseTrial

    from ..batches import Placement
    from ..run_factory import Saved
    from .data_parallel import GradientAveraging
    from .whole_set import MetricObjects

_NO_LOSS = "The model's output has no loss. Pass loss=, such as cross_entropy."


def fit(
    trial: BaseTrial | None,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    train: Iterable[Any],
    val: Iterable[Any],
    loss: Metric | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    eval_every_steps: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    monitor: str = "val_loss",
    scheduler: Any = None,
    scheduler_step: Literal["step", "epoch"] | None = None,
    amp: bool = False,
    amp_dtype: torch.dtype | None = None,
    accumulate: int = 1,
    clip_grad_norm: float | None = None,
    eval_every: int = 1,
    steps_per_epoch: int | None = None,
    groups: int | None = None,
    device: Placement | None = None,
    forward: Forward | None = None,
    checkpoint: bool | Literal["trainable"] | Mapping[str, Saved] = True,
    **options: Unpack[RunOptions],
) -> float:
    """Train and validate a model, and return the best value of ``monitor``.

    The model is left as its last epoch made it. Options not listed here are those of ``observe``
    and ``evaluate``.

    Args:
        train, val: Batches: ``(input, target)``, or dicts with a ``labels`` key.
        loss: A function of ``(output, target)``; or ``None``, if the output has a ``loss``.
        max_steps: In place of ``epochs``: the number of updates of the weights.
        eval_every_steps: With ``max_steps``: the updates between two validations. That stretch is
            what records and the pruner call an epoch. By default it is one pass over ``train``.
        metrics: Such functions, or objects with ``update`` and ``compute``, by name.
        monitor: What to report: ``val_loss``, or ``val_`` and a metric's name.
        scheduler_step: When to step the scheduler. By default it is found from the schedule.
        accumulate: The number of batches in one update of the weights.
        eval_every: Validate every so many epochs, and at the last.
        steps_per_epoch: Makes an epoch this many batches, going on from where the last one ended.
        groups: The number of groups in ``(x, y, group)`` batches. ``loss`` is then per sample.
        checkpoint: ``False`` saves nothing; a dict names more objects to save; ``"trainable"``
            leaves out the parameters that need no gradient.
    """
    import torch

    from .data_parallel import GradientAveraging, own_noise
    from .whole_set import MetricObjects

    ranks = context_of(trial).ranks
    metrics = checked_metrics(metrics)
    _check_data(optimizer, train, val)
    _check_monitor(monitor, metrics, groups)
    chosen = options["direction"] = monitored_direction(trial, options.get("direction"), monitor)
    eval_every = count_option("eval_every", eval_every)
    if steps_per_epoch is not None:
        steps_per_epoch = count_option("steps_per_epoch", steps_per_epoch)
    accumulate = count_option("accumulate", accumulate)
    if isinstance(checkpoint, str) and checkpoint != "trainable":
        raise ValueError(f"checkpoint= is True, False, 'trainable' or a dict, not {checkpoint!r}.")
    by_epochs = {"epochs": epochs, "steps_per_epoch": steps_per_epoch, "eval_every": eval_every > 1}
    all_batches = steps_per_epoch or length_of(train) or 0
    if ranks.size > 1:
        train = Shard("train", train, ranks, training=True)
        val = Shard("val", val, ranks, training=False)
    plan = _step_plan(max_steps, eval_every_steps, accumulate, train, by_epochs)
    epochs = 1 if plan else count_option("epochs", epochs)

    companions = checkpoint.values() if isinstance(checkpoint, Mapping) else ()
    _check_optimizer(model, optimizer, [loss, *companions])
    place_model(model, device, [optimizer, *companions])
    place_beside(model, [loss, *metrics.values()])
    shared: dict[str, Any] = {"loss": loss, "forward": forward, "amp": amp, "amp_dtype": amp_dtype}
    weighs = accumulate > 1 or ranks.size > 1
    step = ForwardPass(model, device=device, has_groups=groups is not None, weighs=weighs, **shared)
    scaler = gradient_scaler(optimizer, step.dtype, step.device_type)
    length = _length(
        plan, epochs, steps_per_epoch or length_of(train) or 0, all_batches, accumulate
    )
    schedule = Schedule(
        scheduler, scheduler_step, length, by_updates=bool(plan), monitor=monitor, direction=chosen
    )
    averaging = GradientAveraging(step, model, optimizer) if ranks.size > 1 else None
    updater = Updater(
        optimizer,
        scaler=scaler,
        accumulate=accumulate,
        clip_grad_norm=clip_grad_norm,
        schedule=schedule,
        before_update=averaging.before_update if averaging else None,
    )
    position = DataPosition(train, val, steps_per_epoch)
    observers = options["observers"] = checked_observers(options.get("observers", ()))
    meter = None
    if groups is not None:
        if not any(isinstance(observer, CSVBatchLogger) for observer in observers):
            decay = optimizer.param_groups[0].get("weight_decay", 0.0)
            observers.append(CSVBatchLogger(GroupMeter(groups), model, decay))
        meter = next(each.meter for each in observers if isinstance(each, CSVBatchLogger))

    saved = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    if isinstance(loss, torch.nn.Module) and loss.state_dict():
        saved["loss"] = loss
    if checkpoint == "trainable":
        saved["model"] = TrainableOnly(model)
    saved |= checkpoint if isinstance(checkpoint, Mapping) else {}
    saved = {name: thing for name, thing in saved.items() if thing is not None}
    saved = {} if checkpoint in (False, None) else saved
    is_exact = step.device_type == "cpu" and not amp
    check = ResumeCheck(model, step.output_of, val, is_exact=is_exact)
    content, step_resume = UserObjects(saved, check) if saved else None, StepResume(None)
    tracker = open_tracker(
        trial,
        epochs=epochs,
        content=content,
        parts={"data": position, "steps": step_resume},
        resume_steps=True,
        monitor=monitor,
        device=next((weights.device for weights in model.parameters()), None),
        **options,
    )
    if tracker.checkpoints:
        if ranks.size == 1:  # Rank 0 loads alone, and a model's forward may need all ranks.
            check.start(tracker.checkpoints.variables)
        position.watch(tracker.checkpoints.data_variables)
    tracker.state.has_scheduler = scheduler is not None
    if plan:
        tracker.state.set_plan(plan)
    learn = partial(_learn, step, updater)
    if averaging and isinstance(train, Shard):
        learn = partial(_learn_together, averaging, train, updater)
    objects = MetricObjects(metrics)
    functions = {name: each for name, each in metrics.items() if not is_metric_object(each)}
    validate = partial(
        evaluate, model, val, metrics=metrics, tag="val", device=device, groups=groups, **shared
    )
    run = Run(
        tracker,
        saved or {"optimizer": optimizer},
        step_resume=step_resume if saved else None,
        content=content,
        has_updated=updater.has_updated,
        roots={"loss": loss, "forward": forward, "metrics": objects},
        on_arrival=position.arrive,
    )
    with own_noise(ranks) if averaging else nullcontext(), run, closing(position):
        for epoch in run.epochs():
            # A model that is in training mode already keeps its frozen parts in eval mode.
            if not model.training:
                model.train()
            if plan:
                left = plan.max_steps * accumulate - tracker.state.global_step
                position.steps = min(plan.eval_every_steps * accumulate, left)
            batches = run.steps(
                position.epoch(epoch, bool(tracker.resumed_step)), total=position.steps
            )
            with objects.one_pass(may_sync=False):
                _train(run, batches, learn, functions, objects, meter)
                run.log(**objects.compute())
            updater.flush()
            steps = tracker.epoch.step if tracker.epoch else 0
            if not steps or (plan and steps < (position.steps or 0)):
                raise ValueError(
                    f"train gave no {'more ' * bool(steps)}batches. An iterator gives its batches "
                    "only once: pass a DataLoader or a list, or cut an endless one into epochs "
                    "with steps_per_epoch=."
                )
            results: dict[str, float] = {}
            if epoch % eval_every == 0 or epoch == epochs:
                if averaging:
                    averaging.before_validation()
                results = _validated(validate, tracker, position)
                run.log(**results)
                run.report(results[monitor])
            schedule.after_epoch(results)
            position.end_epoch()
    return run.best


def _validated(
    validate: Callable[[], dict[str, float]], tracker: Tracker, position: DataPosition
) -> dict[str, float]:
    """Told to leave meanwhile, it saves the epoch's training, as if validation had not begun."""
    before = position.random_state()
    try:
        return validate()
    except (Interrupted, Exception) as error:
        is_cut_off = not isinstance(error, Interrupted)  # The signal may have ended the loader.
        if is_cut_off and not (tracker.ranks.size == 1 and is_interrupted_soon()):
            raise
        position.set_random_state(before)
        if tracker.resumes_steps:
            tracker.save_step()
        raise


def _step_plan(
    max_steps: int | None,
    eval_every_steps: int | None,
    accumulate: int,
    train: Iterable[Any],
    by_epochs: Mapping[str, object],
) -> StepPlan | None:
    """``by_epochs`` has the options that only a run by epochs takes."""
    if max_steps is None:
        if eval_every_steps is not None:
            raise ValueError("eval_every_steps goes with max_steps. With epochs, use eval_every.")
        if by_epochs["epochs"] is None:
            raise TypeError("fit needs epochs= or max_steps=.")
        return None
    if given := [name for name, value in by_epochs.items() if value not in (None, False)]:
        raise ValueError(f"Drop {given[0]}=: max_steps and eval_every_steps take its place.")
    if eval_every_steps is None:
        if not (batches := length_of(train)):
            raise ValueError("train has no length, so say when to validate: eval_every_steps=.")
        eval_every_steps = math.ceil(batches / accumulate)
    every = count_option("eval_every_steps", eval_every_steps)
    return StepPlan(count_option("max_steps", max_steps), every, accumulate)


def _length(
    plan: StepPlan | None, epochs: int, own_batches: int, all_batches: int, accumulate: int
) -> RunLength:
    """The batches are those of an epoch: this rank's, and the loader's before it was shared out."""
    if plan:
        return RunLength(math.ceil(plan.max_steps / plan.eval_every_steps), plan.max_steps)
    updates = math.ceil(own_batches / accumulate)
    counts = {own_batches, all_batches, math.ceil(all_batches / accumulate)} - {updates}
    return RunLength(epochs, epochs * updates, [epochs * count for count in counts])


def _train(
    run: Run,
    batches: Iterable[Any],
    learn: Callable[[Any], StepOutput],
    functions: Mapping[str, Metric],
    objects: MetricObjects,
    meter: GroupMeter | None,
) -> None:
    import torch

    from .whole_set import may_be_undefined

    has_metrics = bool(functions or objects)
    for batch in batches:
        result = learn(batch)
        run.log(loss=result.loss)
        if has_metrics:
            with torch.no_grad():
                objects.update(result.output, result.target)
                for name, function in functions.items():
                    try:
                        value = function(result.output, result.target)
                    except Exception as error:
                        if may_be_undefined(error):
                            continue
                        raise
                    run.log(**{name: value})
        if meter is not None:
            meter.update(result.losses, correctness(result), result.groups, None, result.loss)
        del result  # The next step can then use its memory.


def _learn(step: ForwardPass, updater: Updater, batch: Any) -> StepOutput:
    result = step(batch)
    if result.loss is None:
        raise ValueError(_NO_LOSS)
    updater.add(result.loss, result.reduction and _weight(result, batch))
    return result


def _learn_together(
    averaging: GradientAveraging, shard: Shard, updater: Updater, batch: Any
) -> StepOutput:
    """Each rank's loss is scaled so that the mean gradient is that of one batch of them all."""
    with averaging.averaging(updater.updates_next()):
        result = averaging.forward(batch)
        if result.loss is None:
            raise ValueError(_NO_LOSS)
        counts, weight = not shard.is_filler, _weight(result, batch)
        if weight is None:
            updater.add(result.loss * (counts * current_ranks().size))
        else:
            mean = averaging.mean(counts * weight)
            updater.add(result.loss * (counts * weight / nonzero(mean)), mean)
    return result


def _weight(result: StepOutput, batch: Any) -> Any:
    """What the loss is the mean of, or ``None`` if it is a sum."""
    assert result.reduction is not None
    if result.reduction.is_sum:
        return None
    weight = result.reduction.weight
    return to_scalar("The weight", (batch_size(batch) or 1) if weight is None else weight)


def _check_data(optimizer: Any, train: Any, val: Any) -> None:
    from torch.utils.data import Dataset, IterableDataset

    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not {optimizer!r:.60}.")
    for name, batches in (("train", train), ("val", val)):
        is_unbatched = isinstance(batches, Dataset) and not isinstance(batches, IterableDataset)
        if is_unbatched or not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
            found = type(batches).__name__
            raise TypeError(f"{name}= takes batches, such as a DataLoader, not a {found}.")


def _check_optimizer(model: Any, optimizer: torch.optim.Optimizer, others: list[Any]) -> None:
    """It may train one of the ``others`` instead, or anything at all if the model is frozen."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS needs a closure. Write the loop yourself, with observe.")
    updated = {id(weights) for group in optimizer.param_groups for weights in group["params"]}
    modules = torch.nn.ModuleList(m for m in [model, *others] if isinstance(m, torch.nn.Module))
    can_learn = any(weights.requires_grad for weights in model.parameters())
    if can_learn and updated.isdisjoint(map(id, modules.parameters())):
        raise Refusal(
            "The optimizer holds none of the model's parameters, so the model would not learn. "
            "Make the optimizer from model.parameters(), after the model's last change."
        )


def _check_monitor(monitor: str, metrics: Mapping[str, Metric], groups: int | None) -> None:
    names = ["loss", *metrics, *([] if groups is None else ["worst_group_acc", "worst_group_loss"])]
    choices = [f"val_{name}" for name in names]
    if monitor not in choices:
        raise Refusal(
            f"monitor={monitor!r} is not measured. Choose from {choices}, or add it to metrics=."
        )
