"""``fit``: the usual supervised loop, written on the public ``Run``."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack

from ...observers import CSVBatchLogger, GroupMeter, Observer
from ..batches import length_of, place_beside, place_model
from ..checkpoint.best_weights import TrainableOnly
from ..checkpoint.objects import UserObjects
from ..context import context_of
from ..early_stopping import monitored_direction
from ..introspection import is_stateful
from ..place_in_data import FitData, StepResume
from ..result import Refusal
from ..run import Run
from ..run_factory import RunOptions, checked_observers, count_option, open_tracker
from ..schedules import RunLength, Schedule
from ..state import StepPlan
from .evaluation import evaluate, keeping_modes

if TYPE_CHECKING:
    import torch
    from optuna.trial import BaseTrial

    from ..batches import Placement
    from ..run_factory import Saved
    from .forward import Forward, Metric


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
    grad: bool = False,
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

    from .data_parallel import ParallelUpdater, Shard, own_noise, own_wrapper
    from .forward import ForwardPass, checked_metrics
    from .optimizer_step import Updater
    from .resume_check import ResumeCheck, saving_if_stopped
    from .whole_set import MetricObjects, in_training

    ranks, metrics = context_of(trial).ranks, checked_metrics(model, metrics)
    more = checkpoint if isinstance(checkpoint, Mapping) else {}
    _check_data(given := {"train": train, "val": val})
    trained = _trained_by(optimizer, things := [model, loss, *more.values()])
    _check_monitor(monitor, metrics, groups)
    chosen = options["direction"] = monitored_direction(trial, options.get("direction"), monitor)
    eval_every = count_option("eval_every", eval_every)
    if steps_per_epoch is not None:
        steps_per_epoch = count_option("steps_per_epoch", steps_per_epoch)
    accumulate = count_option("accumulate", accumulate)
    if isinstance(checkpoint, str) and checkpoint != "trainable":
        raise ValueError(f"checkpoint= is True, False, 'trainable' or a dict, not {checkpoint!r}.")
    if ranks.size > 1:
        train = Shard("train", train, ranks, training=True)
        val = Shard("val", val, ranks, training=False)
    by_epochs = {"epochs": epochs, "steps_per_epoch": steps_per_epoch, "eval_every": eval_every > 1}
    plan = _step_plan(max_steps, eval_every_steps, accumulate, train, by_epochs)
    epochs = 1 if plan else count_option("epochs", epochs)

    place_model(model, device, [optimizer, *more.values()])
    place_beside(model, [loss, *metrics.values()])
    with keeping_modes(_frozen_parts(model, trained)):
        model.train()
    shared: dict[str, Any] = {"loss": loss, "forward": forward, "device": device, "groups": groups}
    shared |= {"amp": amp, "amp_dtype": amp_dtype}
    weighs = accumulate > 1 or ranks.size > 1 or groups is not None
    step = ForwardPass(model, weighs=weighs, **shared)
    batches = (steps_per_epoch or length_of(each) or 0 for each in (train, given["train"]))
    length = _length(plan, epochs, accumulate, *batches)
    _check_scheduler(scheduler, optimizer)
    schedule = Schedule(scheduler, scheduler_step, length, monitor, chosen, trial)
    parts = step, optimizer, schedule, accumulate, clip_grad_norm
    updater = ParallelUpdater(train, *parts) if isinstance(train, Shard) else Updater(*parts)
    observers = options["observers"] = checked_observers(options.get("observers", ()))
    meter = None if groups is None else _group_meter(observers, groups, model, optimizer)

    saved = {
        "model": TrainableOnly(model) if checkpoint == "trainable" else model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": updater.scaler,
        "loss": loss if isinstance(loss, torch.nn.Module) and loss.state_dict() else None,
        **more,
    }
    saved = {name: thing for name, thing in saved.items() if thing is not None}
    objects = MetricObjects(metrics)
    # What changes in these is saved too, as in a function that draws from its own generator.
    roots: dict[str, Any] = {"loss": loss, "forward": forward, "device": device}
    roots |= {"metrics": objects, "metric functions": metrics}
    if scheduler is not None and not is_stateful(scheduler):
        roots["scheduler"] = saved.pop("scheduler")
    wrapper = own_wrapper(model) if ranks.size > 1 else None
    check = ResumeCheck(replace(step, model=wrapper.module) if wrapper else step, val, ranks)
    content = None if checkpoint in (False, None) else UserObjects(saved, check)
    data, step_resume = FitData(train, val, steps_per_epoch), StepResume(None)
    tracker = open_tracker(
        trial,
        epochs=epochs,
        content=content,
        parts={"data": data, "steps": step_resume, "updater": updater},
        resume_steps=True,
        monitor=monitor,
        device=next((weights.device for weights in model.parameters()), None),
        **options,
    )
    if tracker.checkpoints:
        check.start(tracker.checkpoints.variables)
        data.watch(tracker.checkpoints.data_variables, given)
    tracker.state.has_scheduler = scheduler is not None
    if plan:
        tracker.state.set_plan(plan)
    run = Run(
        tracker,
        saved if content else {"optimizer": optimizer},
        step_resume=step_resume if content else None,
        content=content,
        has_updated=updater.has_updated,
        roots=roots,
        on_arrival=data.arrive,
    )

    def train_on(batches: Iterable[Any]) -> None:
        for batch in run.steps(batches, total=data.steps):
            result = updater.learn(batch)
            tracker.log({"loss": result.loss})
            if metrics:
                with torch.no_grad():
                    objects.update(result.output, result.target)
                    tracker.log(in_training(metrics, result))
            if meter is not None:
                meter.update(*result.by_group(), None, result.loss)
            del result  # The next step can then use its memory.

    has_modes = hasattr(optimizer, "eval")  # A schedule-free one swaps in its averaged weights.
    with own_noise(ranks), run, closing(data):
        for epoch in run.epochs():
            if not model.training:  # An observer has left it in eval mode.
                model.train()
            if has_modes:
                optimizer.train()  # type: ignore[attr-defined]
            if plan:
                left = plan.max_steps * accumulate - tracker.state.global_step
                data.steps = min(plan.eval_every_steps * accumulate, left)
            with objects.one_pass(may_sync=False):
                train_on(data.epoch(epoch, bool(tracker.resumed_step)))
                run.log(**objects.compute())
            updater.flush()
            steps = tracker.epoch.step if tracker.epoch else 0
            if not steps or (plan and steps < (data.steps or 0)):
                raise ValueError(
                    f"train gave no {'more ' * bool(steps)}batches. An iterator gives its batches "
                    "only once: pass a DataLoader or a list, or cut an endless one into epochs "
                    "with steps_per_epoch=."
                )
            results: dict[str, float] = {}
            if epoch % eval_every == 0 or epoch == epochs:
                if has_modes:
                    optimizer.eval()  # type: ignore[attr-defined]
                with saving_if_stopped(tracker, things, [train, val]):
                    results = evaluate(model, val, metrics=metrics, tag="val", grad=grad, **shared)
                run.log(**results)
                run.report(results[monitor])
            schedule.after_epoch(epoch, results)
            data.end_epoch()
    return run.best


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
    plan: StepPlan | None, epochs: int, accumulate: int, own_batches: int, all_batches: int
) -> RunLength:
    """The batches are those of an epoch: this rank's, and the loader's before it was shared out."""
    if plan:
        epochs = math.ceil(plan.max_steps / plan.eval_every_steps)
        return RunLength(epochs, plan.max_steps, by_updates=True)
    updates = math.ceil(own_batches / accumulate)
    counts = {own_batches, all_batches, math.ceil(all_batches / accumulate)} - {updates}
    return RunLength(epochs, epochs * updates, [epochs * count for count in counts])


def _group_meter(observers: list[Observer], groups: int, model: Any, optimizer: Any) -> GroupMeter:
    """That of the user's CSVBatchLogger. If there is none, one is added."""
    if not any(isinstance(observer, CSVBatchLogger) for observer in observers):
        decay = optimizer.param_groups[0].get("weight_decay", 0.0)
        observers.append(CSVBatchLogger(GroupMeter(groups), model, decay))
    return next(each.meter for each in observers if isinstance(each, CSVBatchLogger))


def _check_data(given: Mapping[str, Any]) -> None:
    from torch.utils.data import Dataset, IterableDataset

    for name, batches in given.items():
        is_unbatched = isinstance(batches, Dataset) and not isinstance(batches, IterableDataset)
        if is_unbatched or not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
            found = type(batches).__name__
            raise TypeError(f"{name}= takes batches, such as a DataLoader, not a {found}.")


def _trained_by(optimizer: Any, things: list[Any]) -> set[int]:
    """The ids of its parameters that learn.

    It may train any of these things, or anything at all if the first, the model, is frozen.
    """
    import torch

    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not {optimizer!r:.60}.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS needs a closure. Write the loop yourself, with observe.")
    held = [weights for group in optimizer.param_groups for weights in group["params"]]
    modules = torch.nn.ModuleList(each for each in things if isinstance(each, torch.nn.Module))
    can_learn = any(weights.requires_grad for weights in modules[0].parameters())
    if can_learn and set(map(id, held)).isdisjoint(map(id, modules.parameters())):
        raise Refusal(
            "The optimizer holds none of the model's parameters, so the model would not learn. "
            "Make the optimizer from model.parameters(), after the model's last change."
        )
    return {id(weights) for weights in held if weights.requires_grad}


def _check_scheduler(scheduler: Any, optimizer: torch.optim.Optimizer) -> None:
    """By their groups, which an optimizer shares with any wrapper around it."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    if groups and set(map(id, groups)).isdisjoint(map(id, optimizer.param_groups)):
        raise Refusal(
            "The scheduler belongs to another optimizer, so it would change no learning rate. Make "
            "it from the optimizer that you pass."
        )


def _frozen_parts(module: torch.nn.Module, trained: set[int]) -> Iterator[torch.nn.Module]:
    """Those that are in eval mode on purpose. ``trained`` has the ids of the parameters that learn.

    ``from_pretrained`` gives a model in eval mode, which would then train without its dropout.
    """
    for part in module.children() if module.training else ():
        is_hugging_faces = type(part).__module__.startswith("transformers.")
        is_pretrained = is_hugging_faces or hasattr(part, "from_pretrained")
        if part.training:
            yield from _frozen_parts(part, trained)
        elif not is_pretrained or trained.isdisjoint(map(id, part.parameters())):
            yield part


def _check_monitor(monitor: str, metrics: Mapping[str, Metric], groups: int | None) -> None:
    names = ["loss", *metrics, *([] if groups is None else ["worst_group_acc", "worst_group_loss"])]
    choices = [f"val_{name}" for name in names]
    if monitor not in choices:
        raise Refusal(
            f"monitor={monitor!r} is not measured. Choose from {choices}, or add it to metrics=."
        )
