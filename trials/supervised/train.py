"""``fit``: the usual supervised loop, written on the public ``Run``."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ...observers import CSVBatchLogger, GroupMeter, Observer
from ..batches import default_device, device_of
from ..checkpoint.objects import UserObjects
from ..early_stopping import Direction
from ..reporter import TrialReporter
from ..run import Run
from ..run_factory import checked_observers, count_option, open_tracker
from .data_position import DataPosition
from .evaluation import checked_metrics, evaluate
from .forward import Forward, ForwardPass, Metric, correctness
from .optimizer_step import Schedule, Updater

if TYPE_CHECKING:
    import torch
    from optuna.trial import BaseTrial

    from ..batches import Placement
    from ..run_factory import Saved

_logger = logging.getLogger("trialyard")


def fit(
    trial: BaseTrial | None,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    train: Iterable[Any],
    val: Iterable[Any],
    loss: Metric | None = None,
    epochs: int,
    metrics: Mapping[str, Metric] | None = None,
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
    checkpoint: bool | Mapping[str, Saved] = True,
    checkpoint_every: int = 1,
    patience: int | None = None,
    min_delta: float = 0.0,
    smoothing: float = 0.3,
    direction: Direction | None = None,
    dir: str | Path | None = None,
    observers: Sequence[Observer] = (),
    progress: bool = True,
    tensorboard: bool = True,
    csv: bool = True,
) -> float:
    """Train and validate a model, and return the best value of ``monitor``.

    The model is left as its last epoch made it. Options not listed here are those of ``observe``
    and ``evaluate``.

    Args:
        train, val: Batches: ``(input, target)``, or dicts with a ``labels`` key.
        loss: A function of ``(output, target)``; or ``None``, if the output has a ``loss``.
        metrics: Functions of ``(output, target)`` that give the batch's mean, by name.
        monitor: What to report: ``val_loss``, or ``val_`` and a metric's name.
        scheduler_step: When to step the scheduler, where its class does not say.
        accumulate: The number of batches in one update of the weights.
        eval_every: Validate every so many epochs, and at the last.
        steps_per_epoch: Makes an epoch this many batches, going on from where the last one ended.
        groups: The number of groups in ``(x, y, group)`` batches. ``loss`` is then per sample.
        checkpoint: ``False`` saves nothing; a dict names more objects to save.
    """
    import torch

    reporter = TrialReporter(trial)
    metrics = checked_metrics(metrics)
    _check_data(optimizer, train, val)
    _check_monitor(monitor, metrics, groups)
    is_loss = monitor.endswith("loss")
    chosen = reporter.direction(direction, is_loss=is_loss)
    if is_loss and chosen == "maximize" and direction is None:
        _logger.warning("The study maximizes, so fit maximizes %s. Is monitor= missing?", monitor)
    if monitor.endswith(("acc", "accuracy")) and chosen == "minimize" and direction is None:
        _logger.warning("The study minimizes, so fit minimizes %s. Should it maximize?", monitor)
    eval_every = count_option("eval_every", eval_every)
    if steps_per_epoch is not None:
        steps_per_epoch = count_option("steps_per_epoch", steps_per_epoch)

    _place_model(model, optimizer, loss, device)
    _check_optimizer(model, optimizer)
    shared: dict[str, Any] = {"loss": loss, "forward": forward, "amp": amp, "amp_dtype": amp_dtype}
    step = ForwardPass(model, device=device, has_groups=groups is not None, **shared)
    scaler = torch.amp.GradScaler(step.device_type) if step.dtype == torch.float16 else None
    schedule = Schedule(scheduler, scheduler_step, monitor, chosen)
    updater = Updater(
        optimizer,
        scaler=scaler,
        accumulate=count_option("accumulate", accumulate),
        clip_grad_norm=clip_grad_norm,
        schedule=schedule,
    )
    position = DataPosition(train, val, steps_per_epoch)
    observers = checked_observers(observers)
    meter = None
    if groups is not None:
        if not any(isinstance(observer, CSVBatchLogger) for observer in observers):
            decay = optimizer.param_groups[0].get("weight_decay", 0.0)
            observers.append(CSVBatchLogger(GroupMeter(groups), model, decay))
        meter = next(each.meter for each in observers if isinstance(each, CSVBatchLogger))

    saved = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    if isinstance(loss, torch.nn.Module) and loss.state_dict():
        saved["loss"] = loss
    saved |= checkpoint if isinstance(checkpoint, Mapping) else {}
    saved = {name: thing for name, thing in saved.items() if thing is not None}
    saved = {} if checkpoint in (False, None) else saved
    tracker = open_tracker(
        trial,
        epochs=epochs,
        patience=patience,
        min_delta=min_delta,
        smoothing=smoothing,
        direction=chosen,
        content=UserObjects(saved) if saved else None,
        parts={"data": position},
        checkpoint_every=checkpoint_every,
        dir=dir,
        observers=observers,
        monitor=monitor,
        wanted={"progress": progress, "tensorboard": tensorboard, "csv": csv},
    )
    with Run(tracker, saved or {"optimizer": optimizer}) as run, closing(position):
        for epoch in run.epochs():
            # A model that is in training mode already keeps its frozen parts in eval mode.
            if not model.training:
                model.train()
            batches = run.steps(position.epoch(), total=steps_per_epoch)
            _train(run, batches, step, updater, metrics, meter)
            results: dict[str, float] = {}
            if epoch % eval_every == 0 or epoch == epochs:
                results = evaluate(
                    model, val, metrics=metrics, tag="val", device=device, groups=groups, **shared
                )
                run.log(**results)
                run.report(results[monitor])
            schedule.after_epoch(results)
    return run.best


def _train(
    run: Run,
    batches: Iterable[Any],
    step: ForwardPass,
    updater: Updater,
    metrics: Mapping[str, Metric],
    meter: GroupMeter | None,
) -> None:
    import torch

    was_empty = True
    for batch in batches:
        was_empty = False
        result = step(batch)
        if result.loss is None:
            raise ValueError("The model's output has no loss. Pass loss=, such as cross_entropy.")
        run.log(loss=result.loss)
        updater.add(result.loss, batch)
        if metrics:
            with torch.no_grad():
                run.log(**{name: fn(result.output, result.target) for name, fn in metrics.items()})
        if meter is not None:
            meter.update(result.losses, correctness(result), result.groups, None, result.loss)
        del result  # The next step can then use its memory.
    if was_empty:
        raise ValueError(
            "train gave no batches. An iterator gives its batches only once: pass a DataLoader or "
            "a list, or cut an endless iterator into epochs with steps_per_epoch=."
        )
    updater.flush()


def _place_model(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, loss: Any, device: Placement | None
) -> None:
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    here = device_of(model)
    if device is None or callable(device):
        target = default_device() if here.type == "cpu" else here
    else:
        target = torch.device(device)
    if isinstance(loss, torch.nn.Module):
        loss.to(target)
    if target != here:
        model.to(target)
        optimizer.load_state_dict(optimizer.state_dict())  # Its state follows the weights.


def _check_data(optimizer: Any, train: Any, val: Any) -> None:
    from torch.utils.data import Dataset, IterableDataset

    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not {optimizer!r:.60}.")
    for name, batches in (("train", train), ("val", val)):
        is_unbatched = isinstance(batches, Dataset) and not isinstance(batches, IterableDataset)
        if is_unbatched or not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
            found = type(batches).__name__
            raise TypeError(f"{name}= takes batches, such as a DataLoader, not a {found}.")


def _check_optimizer(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    import torch

    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS needs a closure. Write the loop yourself, with observe.")
    updated = {id(weights) for group in optimizer.param_groups for weights in group["params"]}
    if not any(id(weights) in updated for weights in model.parameters()):
        _logger.warning("The optimizer has none of this model's parameters. Is it another's?")


def _check_monitor(monitor: str, metrics: Mapping[str, Metric], groups: int | None) -> None:
    names = ["loss", *metrics, *([] if groups is None else ["worst_group_acc", "worst_group_loss"])]
    choices = [f"val_{name}" for name in names]
    if monitor not in choices:
        raise ValueError(
            f"monitor={monitor!r} is not measured. Choose from {choices}, or add it to metrics=."
        )
