"""Reading a Transformers trainer's settings, and changing those that trials can't share."""

from __future__ import annotations

import copy
import math
import signal
import sys
from contextlib import suppress
from typing import Any

from ..context import current_ranks
from .driver import ValidationPlan
from .overrides import OutputFolders, Overrides

_DEFAULT_OUTPUT_DIRS = ("trainer_output", "tmp_trainer")
_PROGRESS_CALLBACKS = ("ProgressCallback", "NotebookProgressCallback", "PrinterCallback")


def check(trainer: Any) -> None:
    kinds = [(kind.__module__, kind.__name__) for kind in type(trainer).__mro__]
    if ("transformers.trainer", "Trainer") not in kinds:
        raise TypeError(
            f"The second argument must be a transformers.Trainer, not a {type(trainer).__name__}. "
            "Call fit_transformers(trial, trainer)."
        )
    processes, ranks = trainer.args.world_size, current_ranks().size
    if processes != ranks:
        remedy = (
            "Without GPUs, pass TrainingArguments(use_cpu=True), so that it joins the ranks."
            if ranks > 1
            else f"In place of torchrun, start it with trialyard run --nproc-per-trial {processes}."
        )
        raise ValueError(
            f"The trainer has {processes} process(es), and this trial has {ranks}. {remedy}"
        )
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise ValueError("fit_transformers can't save a sharded model. Drop deepspeed= or fsdp=.")
    if trainer.args.auto_find_batch_size:
        raise ValueError(
            "auto_find_batch_size=True starts the training again within one trial, which would "
            "mix two curves. Switch it off, and set or tune per_device_train_batch_size."
        )
    if trainer.state.global_step and trainer.model_init is None:
        raise ValueError(
            "This trainer has trained already, and would go on with those weights. "
            "Make a new Trainer for each call, inside the objective."
        )


def samples_per_update(args: Any) -> int:
    return int(args.world_size * args.train_batch_size * args.gradient_accumulation_steps)


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def separate_output(trainer: Any, folders: OutputFolders) -> None:
    """The trainer keeps its new ``output_dir``, so that a later ``save_model()`` goes there too."""
    args = trainer.args = copy.copy(trainer.args)  # Several trainers may share the original.
    is_default = args.output_dir in _DEFAULT_OUTPUT_DIRS
    args.output_dir = folders.own(args, None if is_default else args.output_dir)
    for callback in trainer.callback_handler.callbacks:
        if type(callback).__name__ == "TensorBoardCallback" and callback.logging_dir:
            callback.logging_dir = folders.own(callback, callback.logging_dir)


def adapt_callbacks(trainer: Any, overrides: Overrides, *, hides_progress_bar: bool) -> None:
    kept = []
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        if name == "JITCheckpointCallback":
            # On SIGTERM it ends the training, which would pass for early stopping.
            with suppress(ValueError, TypeError):
                manager = callback.jit_manager
                signal.signal(signal.SIGTERM, manager._original_sigterm_handler)  # noqa: SLF001
        elif not (hides_progress_bar and name in _PROGRESS_CALLBACKS):
            kept.append(callback)
    overrides.set(trainer.callback_handler, "callbacks", kept)


def guess_epochs(args: Any) -> int:
    """The number of evaluations, as far as it can be told before the data is set up."""
    if args.eval_strategy == "steps" and args.eval_steps:
        if args.eval_steps < 1:
            return math.ceil(1 / float(args.eval_steps))
        if args.max_steps > 0:
            return math.ceil(float(args.max_steps / args.eval_steps))
    return max(math.ceil(float(args.num_train_epochs)), 1)


def validation_plan(trainer: Any, max_steps: int, in_pass: int, passes: int) -> ValidationPlan:
    """In updates, of which a pass over the data has ``in_pass``."""
    delay = trainer.args.eval_delay or 0
    if trainer.args.eval_strategy == "steps":
        every = int(trainer.state.eval_steps)
        return ValidationPlan(total=max_steps, every=every, delay=math.ceil(delay))
    if passes == sys.maxsize:  # The data has no length.
        return ValidationPlan(total=max_steps, every=None)
    return ValidationPlan(total=max_steps, every=in_pass, delay=math.ceil(delay * in_pass))
