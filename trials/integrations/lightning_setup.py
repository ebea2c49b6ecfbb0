"""Reading a Lightning trainer's settings, and changing those that trials can't share."""

# Lightning offers no public way to move a logger or the root folder.
# ruff: noqa: SLF001

from __future__ import annotations

import logging
import math
import os
import socket
from importlib import import_module
from pathlib import Path
from typing import Any

from ..context import current_context, current_ranks
from ..result import Refusal
from .driver import OutputFolders, Overrides, ValidationPlan

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}

_logger = logging.getLogger("trialyard")


def package_of(trainer: Any) -> Any:
    """Lightning is published under two names, whose classes can't be mixed."""
    for kind in type(trainer).__mro__:
        name = _PACKAGES.get(kind.__module__.partition(".")[0])
        if name and kind.__name__ == "Trainer":
            return import_module(name)
    raise TypeError(
        f"The second argument must be a Lightning Trainer, not a {type(trainer).__name__}. "
        "Call fit_lightning(trial, trainer, model, ...)."
    )


def check(package: Any, trainer: Any, model: Any) -> None:
    if not isinstance(getattr(model, "_orig_mod", model), package.LightningModule):
        raise TypeError(
            f"The model must be a {package.__name__}.LightningModule, from the same package as the "
            f"trainer, but is a {type(model).__name__}."
        )
    processes, ranks = trainer.num_devices * trainer.num_nodes, current_ranks().size
    if processes != ranks:
        raise Refusal(
            f"The trainer would use {processes} process(es), and this trial has {ranks}. Pass "
            f"Trainer(devices={ranks}, num_nodes=1), or start it with trialyard run "
            f"--nproc-per-trial {trainer.num_devices}."
        )
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if ranks > 1 and not (environment and environment.creates_processes_externally):
        raise Refusal(
            "The trainer would start processes of its own, beside this trial's ranks. "
            "Pass Trainer(strategy='ddp'), and no cluster environment."
        )
    launcher = type(trainer.strategy.launcher).__name__
    is_sharded = trainer.strategy.restore_checkpoint_after_setup
    if is_sharded or launcher == "_MultiProcessingLauncher":
        raise Refusal(
            f"fit_lightning can't follow a {type(trainer.strategy).__name__} that shards the model "
            "or trains in another process. Pass Trainer(strategy='auto')."
        )
    if trainer.global_step or trainer.current_epoch:
        raise Refusal(
            "This trainer has trained already, and would go on from there. "
            "Make a new Trainer for each call, inside the objective."
        )
    if trainer._checkpoint_connector._user_managed:
        raise Refusal(
            "trainer.ckpt_path is set, but fit_lightning chooses the checkpoint to resume from. "
            "To start from trained weights, load them into the model."
        )


def own_port(trainer: Any, overrides: Overrides) -> None:
    """Within a Slurm job, Lightning would give the process groups of all workers the same port."""
    is_alone = current_context() is not None and current_ranks().size == 1
    if is_alone and getattr(trainer.strategy, "cluster_environment", None):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = str(server.getsockname()[1])
        before = os.environ.get("MASTER_PORT")
        os.environ["MASTER_PORT"] = port
        overrides.callback(os.environ.update, {"MASTER_PORT": before} if before else {})
        overrides.callback(os.environ.pop, "MASTER_PORT", None)


def separate_logs(package: Any, trainer: Any, folders: OutputFolders) -> None:
    def own(owner: Any, folder: str) -> str:
        return folders.own(owner, None if Path(folder) == Path.cwd() else folder)

    trainer._default_root_dir = own(trainer, trainer.default_root_dir)
    for logger in trainer.loggers:
        if not isinstance(logger, package.loggers.TensorBoardLogger | package.loggers.CSVLogger):
            continue
        # With this placeholder it writes a list of columns that takes over the HParams tab.
        logger._default_hp_metric = False
        if (folder := own(logger, logger.save_dir)) != logger.save_dir:
            if logger._experiment is not None:  # It has a file open in the shared folder.
                logger.finalize("success")
            logger._root_dir, logger._save_dir, logger._experiment = folder, folder, None


def adapt_callbacks(package: Any, trainer: Any, folders: OutputFolders) -> None:
    kinds = package.callbacks
    for callback in trainer.callbacks:
        name = type(callback).__name__
        if isinstance(callback, kinds.LearningRateFinder | kinds.BatchSizeFinder):
            raise Refusal(
                f"{name} trains within the training, which would be reported as the trial's. "
                "Remove it, and use Lightning's Tuner before fit_lightning."
            )
        if isinstance(callback, kinds.ModelCheckpoint):
            callback.dirpath = folders.own(callback, callback.dirpath, "checkpoints")
        elif isinstance(callback, kinds.OnExceptionCheckpoint):
            callback.dirpath = folders.own(callback, callback.dirpath)
        elif name == "PyTorchLightningPruningCallback":
            _logger.warning("Leaving out %s: fit_lightning reports and prunes by itself.", name)
            trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def is_out_of_time(package: Any, trainer: Any) -> bool:
    timers = [each for each in trainer.callbacks if isinstance(each, package.callbacks.Timer)]
    return any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)


def validation_plan(trainer: Any) -> ValidationPlan:
    """In batches, once the training data is set up."""
    batches, accumulate = trainer.num_training_batches, trainer.accumulate_grad_batches
    is_sized = 0 < batches < math.inf
    limits = [trainer.max_epochs * batches] if is_sized and trainer.max_epochs > 0 else []
    if trainer.max_steps > 0 and is_sized:
        passes, updates = divmod(trainer.max_steps, math.ceil(batches / accumulate))
        limits.append(passes * batches + updates * accumulate)
    elif trainer.max_steps > 0:
        limits.append(trainer.max_steps * accumulate)
    total, every = min(limits, default=None), getattr(trainer, "val_check_batch", None)
    if not (every and isinstance(every, int)):
        return ValidationPlan(total=total, every=None)
    epochs, steps = trainer.check_val_every_n_epoch, range(every, (total or 0) + 1, every)
    if not (total and is_sized and epochs) or (epochs == 1 and batches % every == 0):
        return ValidationPlan(total=total, every=every, steps=steps)
    starts = range((epochs - 1) * batches, total, epochs * batches)  # Of the passes that validate.
    uneven = (start + step for start in starts for step in range(every, batches + 1, every))
    return ValidationPlan(total=total, every=every, steps=[s for s in uneven if s <= total])


def counts_steps(trainer: Any, plan: ValidationPlan) -> bool:
    """Whether ``max_steps`` ends the training, and its steps follow from the batches."""
    batches = trainer.max_steps * trainer.accumulate_grad_batches
    return bool(trainer.lightning_module.automatic_optimization and plan.total == batches)


def why_no_validation(trainer: Any, plan: ValidationPlan) -> str | None:
    if trainer.limit_val_batches == 0:
        return "Raise limit_val_batches above 0."
    if not trainer.enable_validation:
        return "Give the model a validation_step, and pass val_dataloaders= or a datamodule."
    if plan.total and plan.every and not plan.steps:
        return "Its training ends first: lower val_check_interval or check_val_every_n_epoch."
    return None
