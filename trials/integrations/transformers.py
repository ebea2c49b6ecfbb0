"""``fit_transformers``: the ``Trainer`` of Hugging Face Transformers as a driver of the tracker.

When it resumes by itself, the Trainer fetches its first batches before it restores the random
generators, which changes what a collator masks. It also loses its place in data without a length
after the first pass, and forgets the patience of early stopping. So those parts are replaced.
"""

# No callback hook runs at a step boundary, so this file wraps the Trainer's own methods.
# ruff: noqa: SLF001

from __future__ import annotations

import copy
import dis
import inspect
import json
import math
import signal
import sys
from bisect import bisect_left
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack
from unittest.mock import patch

from ...observers.base import batch_size
from ...storage.attrs import Outcome
from ...storage.files import retried
from ..checkpoint import files, rng
from ..checkpoint.best_weights import TrainableOnly
from ..checkpoint.objects import load_state
from ..checkpoint.store import Checkpoint, CheckpointMismatch
from ..context import current_ranks
from ..introspection import is_a, is_plain, module_of, per_class
from ..object_state import Variable
from ..place_in_data import LoaderPass
from ..result import Refusal
from ..run_factory import RunOptions
from ..state import StepPlan
from ..weights_only import from_plain, to_plain
from .driver import TIMINGS, Driver, Overrides, ValidationPlan, foreign, state_in

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

_DEFAULT_OUTPUT_DIRS = ("trainer_output", "tmp_trainer")
_PROGRESS_CALLBACKS = ("ProgressCallback", "NotebookProgressCallback", "PrinterCallback")
_GIVEN = (
    *("args", "train_dataset", "eval_dataset"),
    *("data_collator", "compute_loss_func", "compute_metrics"),
)
_LOSS_SO_FAR = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
# The records have these already, from the tracker's own measurements.
_MEASURED = ("loss", "learning_rate", "epoch", "step")


def fit_transformers(
    trial: BaseTrial | None,
    trainer: Any,
    *,
    monitor: str = "eval_loss",
    **options: Unpack[RunOptions],
) -> float:
    """Take the place of ``trainer.train()``, and return the best value of ``monitor``.

    ::

        return fit_transformers(trial, trainer, monitor="eval_accuracy", patience=5)

    Each evaluation is one report. Options not listed here are those of ``observe``.

    Args:
        trainer: A ``transformers.Trainer`` whose ``eval_strategy`` is ``"epoch"`` or ``"steps"``.
        monitor: A key of what ``trainer.evaluate()`` returns.
    """
    _check(trainer)
    return _TransformersDriver(trial, trainer, monitor=monitor, **options).run()


class _TransformersDriver(Driver):
    """The tracker's step is one update, with all the batches that are accumulated for it."""

    framework = "transformers"
    requirement = "Transformers 5.27"
    how_to_log = "have compute_metrics return it, without the eval_ in front"

    def __init__(self, trial: BaseTrial | None, trainer: Any, **options: Any) -> None:
        self._trainer, args = trainer, trainer.args
        self._samples = args.world_size * args.train_batch_size * args.gradient_accumulation_steps
        self._passes_done = self._batches_in_pass = 0
        self._pass: LoaderPass | None = None
        self._last_fetch: dict[str, Any] | None = None
        self._saved: Mapping[str, Any] | None = None  # Until the trainer has come back to it.
        self._losses: list[Any] = []  # Of the step under way.
        self._value: float | None = None  # Of an evaluation that is not reported yet.
        self._stateful: tuple[Any, Any] = (None, None)
        self._attributes = [*_own_attributes(trainer), *_LOSS_SO_FAR]
        limits = [args.num_train_epochs, args.max_steps]
        epochs = max(math.ceil(args.num_train_epochs), 1)
        super().__init__(trial, epochs=epochs, limits=limits, **options)

    @property
    def model(self) -> Any:
        return self._trainer.model  # With model_init, `train` makes a new one.

    def optimizers(self) -> Iterable[Any]:
        return [self._trainer.optimizer]

    def schedulers(self) -> Iterable[Any]:
        return [self._trainer.lr_scheduler]

    def needed_to_resume(self) -> list[tuple[Any, str]]:
        return [
            (self._trainer, "_save_optimizer_and_scheduler _save_scaler store_flos"),
            (self._trainer, "_load_from_checkpoint _load_optimizer_and_scheduler"),
            (self._trainer, "get_resumed_dataloader"),
        ]

    def roots(self) -> dict[str, Any]:
        roots = {name: getattr(self._trainer, name, None) for name in _GIVEN}
        attributes = _Attributes(self._trainer)
        roots |= {name: Variable(name, attributes) for name in self._attributes}
        return roots | state_in(self._trainer.callback_handler.callbacks)

    def train(self, overrides: Overrides) -> None:
        trainer = self._trainer
        # The trainer keeps its new `output_dir`, so that a later `save_model()` goes there too.
        args = trainer.args = copy.copy(trainer.args)  # Several trainers may share the original.
        is_default = args.output_dir in _DEFAULT_OUTPUT_DIRS
        args.output_dir = self.own_folder(args, None if is_default else args.output_dir)
        overrides.set(trainer.callback_handler, "callbacks", list(self._adapted_callbacks()))
        self.tracker.state.has_scheduler = args.lr_scheduler_type != "constant"
        if self.resumed:
            self._prepare_resume(self.resumed, overrides)
        overrides.wrap(trainer, "_init_training_state", self._start)
        overrides.wrap(trainer.callback_handler, "on_train_begin", self._begin)
        overrides.wrap(trainer, "_run_epoch", self._run_pass)
        overrides.wrap(trainer, "get_batch_samples", self._fetch)
        overrides.wrap(trainer, "training_step", self._train_on_batch)
        overrides.wrap(trainer, "_maybe_log_save_evaluate", self._after_update)
        overrides.wrap(trainer, "_evaluate", self._evaluate)
        overrides.wrap(trainer, "log", self._log)
        trainer.train(resume_from_checkpoint=self.resumed and str(self.resumed.folder))
        weights = self._weights()
        self.follow_evaluations(trainer, lambda _: weights.state_dict(), "evaluate", "predict")

    def stop_training(self) -> None:
        self._trainer.control.should_training_stop = True

    def save(self, checkpoint: Checkpoint) -> None:
        # One file serves as the best weights and for resuming. `save_model` would write them a
        # second time, and under names that the Trainer does not always find again.
        if not self.tracker.ranks.rank:
            checkpoint.write_weights({"model": self._weights().state_dict()})
        if checkpoint.state is not None:
            self._trainer.store_flos()  # All ranks take part in this, so it is not tried again.
            retried(lambda: self._write_trainer_files(checkpoint))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"samples": self._samples}

    def load(self, checkpoint: Checkpoint) -> None:
        now = self._samples
        before = (checkpoint.state or {}).get(self.framework, {}).get("samples", now)
        if before != now:  # The schedule and the end of the training are counted in updates.
            raise CheckpointMismatch(f"its updates had {before} samples each, and now {now}")
        super().load(checkpoint)

    def _adapted_callbacks(self) -> Iterator[Any]:
        for callback in self._trainer.callback_handler.callbacks:
            name = type(callback).__name__
            if name == "TensorBoardCallback" and callback.logging_dir:
                callback.logging_dir = self.own_folder(callback, callback.logging_dir)
            if name == "JITCheckpointCallback":
                # On SIGTERM it ends the training, which would pass for early stopping.
                with suppress(ValueError, TypeError):
                    signal.signal(signal.SIGTERM, callback.jit_manager._original_sigterm_handler)
            elif not (self.hides_progress_bar and name in _PROGRESS_CALLBACKS):
                yield callback

    def _weights(self) -> Any:
        """Of a model with adapters, the frozen base is left out, as Transformers leaves it out."""
        if self._stateful[0] is not (model := self.model):
            has_adapters = getattr(model, "peft_config", None)
            self._stateful = (model, TrainableOnly(model) if has_adapters else model)
        return self._stateful[1]

    def _write_trainer_files(self, checkpoint: Checkpoint) -> None:
        from transformers.trainer import TRAINER_STATE_NAME

        callbacks = [(type(each).__name__, each.state()) for each in self._stateful_callbacks()]
        own = {
            "passes_done": self._passes_done,
            "batches_taken": self._pass.taken if self._pass else 0,
            "pass_start": self._pass and self._pass.start,
            "last_fetch": self._last_fetch,
            "now": rng.take(self._loaders()),
            "callbacks": json.dumps(callbacks),
        }
        folder, (plain, recipe) = checkpoint.folder, to_plain(own)
        folder.mkdir(exist_ok=True)
        files.write(self.file_of_rank(checkpoint), {"state": plain, "recipe": recipe})
        if not self.tracker.ranks.rank:
            self._trainer._save_optimizer_and_scheduler(str(folder))
            self._trainer._save_scaler(str(folder))
            self._trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))

    def _prepare_resume(self, checkpoint: Checkpoint, overrides: Overrides) -> None:
        trainer, own = self._trainer, retried(lambda: files.read(self.file_of_rank(checkpoint)))
        saved = self._saved = from_plain(own["state"], own["recipe"])
        self._load_callbacks(json.loads(saved["callbacks"]))
        self._load_optimizer = trainer._load_optimizer_and_scheduler
        for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler"):
            overrides.set(trainer, name, lambda *_: None)  # See `_load_states`.
        overrides.set(trainer, "get_resumed_dataloader", lambda loader, batches: loader)
        overrides.set(trainer.args, "restore_callback_states_from_checkpoint", False)
        overrides.set(trainer.args, "eval_on_start", False)
        overrides.set(trainer.args, "ignore_data_skip", False)

    def _load_callbacks(self, saved: list[Any]) -> None:
        """In place, since the user may hold on to them."""
        for callback in self._stateful_callbacks():
            names = [name for name, _ in saved]
            if type(callback).__name__ in names:
                _, state = saved.pop(names.index(type(callback).__name__))
                if self._trainer.args.restore_callback_states_from_checkpoint:
                    vars(callback).update(vars(type(callback)(**state.get("args", {}))))
                for name, value in state.get("attributes", {}).items():
                    setattr(callback, name, value)

    def _stateful_callbacks(self) -> list[Any]:
        from transformers.trainer_callback import ExportableState

        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def _loaders(self) -> list[Any]:
        return [self._trainer.callback_handler.train_dataloader]

    def _load_states(self, checkpoint: Checkpoint) -> None:
        """After the callbacks that a resume runs again, since those may change any of them."""
        saved = checkpoint.with_types(retried(lambda: files.read(checkpoint.weights_file)))
        self._weights().load_state_dict(saved["model"])
        optimizer = self._trainer.optimizer
        with patch.object(optimizer, "load_state_dict", partial(load_state, optimizer)):
            retried(lambda: self._load_optimizer(str(checkpoint.folder)))

    def _arrive(self, saved: Mapping[str, Any]) -> None:
        self._saved = None
        rng.restore(saved["now"], self._loaders())
        self.resume_tracker()

    def _start(
        self, init: Callable[..., Any], max_steps: int, in_pass: int, passes: int, *others: Any
    ) -> Any:
        """Returns the passes that are done, and the batches that are done of the next."""
        trainer, saved = self._trainer, self._saved
        position = init(max_steps, in_pass, passes, *others)
        self.watch()
        trainer.state.compute_steps(trainer.args, max_steps)
        strategy, delay = trainer.args.eval_strategy, trainer.args.eval_delay or 0
        if strategy == "steps":
            every: int | None = int(trainer.state.eval_steps)
        else:  # Data without a length has endless passes.
            every, delay = None if passes == sys.maxsize else in_pass, delay * in_pass
        steps = range(every, max_steps + 1, every) if every else range(0)
        plan = ValidationPlan(
            total=max_steps, every=every, steps=steps[bisect_left(steps, delay) :]
        )
        by_steps = trainer.args.max_steps > 0 or strategy == "steps"
        self.set_plan(plan, StepPlan(max_steps, every) if by_steps and every else None)
        if strategy == "no":
            self.why_no_validation = (
                "Set eval_strategy to 'epoch' or 'steps', with an eval_dataset."
            )
        if self.has_stopped or trainer.state.global_step >= max_steps:
            return passes, 0
        return (saved["passes_done"], saved["batches_taken"]) if saved else position

    def _begin(self, on_train_begin: Callable[..., Any], *arguments: Any) -> Any:
        if isinstance(weights := self._weights(), TrainableOnly):
            weights.note_frozen()  # Handing them to the other ranks has counted as a change.
        self.note_optimizers()
        control = on_train_begin(*arguments)
        if self.resumed:
            self._load_states(self.resumed)
        if self._saved and not self._saved["batches_taken"]:
            self._arrive(self._saved)
        return control

    def _run_pass(self, run_epoch: Callable[..., None], **arguments: Any) -> None:
        self._passes_done, self._batches_in_pass = arguments["epoch"], arguments["steps_in_epoch"]
        self._pass = self.begin_pass(self._loaders(), self._saved and self._saved["pass_start"])
        run_epoch(**arguments)
        self._passes_done, self._pass, self._last_fetch = self._passes_done + 1, None, None
        self.variables.forget_start()
        if not self.has_stopped:
            state, is_stopped = self._trainer.state, self._trainer.control.should_training_stop
            is_last = state.global_step >= state.max_steps
            is_last |= self._passes_done >= state.num_train_epochs
            self._at_step_boundary(is_last, Outcome.PLATEAU if is_stopped else None)

    def _fetch(self, fetch: Callable[..., Any], iterator: Iterator[Any], *others: Any) -> Any:
        assert self._pass
        if saved := self._saved:
            # The loader keeps one batch ahead, so the next one was made during the last fetch.
            last = self._last_fetch = saved["last_fetch"]
            later = {last["after"]: {"global": last["random"], "loaders": []}}
            self._pass.replay(iterator, saved["batches_taken"], later)
            if self.resumed and foreign(self._trainer.callback_handler.callbacks):
                self._load_states(self.resumed)  # Their on_epoch_begin has run a second time.
            self._arrive(saved)
        before = {"random": rng.global_state(), "after": self._pass.taken}
        fetched = fetch(iterator, *others)
        if batches := fetched[0]:
            self._last_fetch = before
            self._pass.taken += len(batches)
            self.begin_step(sum(batch_size(batch) or 0 for batch in batches) or None)
        return fetched

    def _train_on_batch(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._losses.append(loss := step(*arguments, **options))
        return loss

    def _after_update(self, finish: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """The Trainer calls this after each update, and once more at the end of a pass."""
        losses, self._losses = self._losses, []
        if losses:
            self.log({"loss": sum(losses[1:], losses[0])})  # Each is its share of the mean.
            self.tracker.count_step()
        finish(*arguments, **options)
        control = self._trainer.control
        ends_pass = control.should_epoch_stop or control.should_training_stop
        # The end of a pass still belongs to its last step.
        if losses and not ends_pass and self._pass and self._pass.taken < self._batches_in_pass:
            self._at_step_boundary()

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        metrics = evaluate(*arguments, **options)
        value = self.monitored(metrics)
        if self.tracker.epoch is not None:  # What eval_on_start measures is not a report.
            self._value = value
            self._record(metrics)
        return metrics

    def _log(self, log: Callable[..., None], *arguments: Any, **options: Any) -> None:
        log(*arguments, **options)
        if self.tracker.epoch is not None and (history := self._trainer.state.log_history):
            self._record(history[-1])

    def _record(self, metrics: Mapping[str, Any]) -> None:
        left_out = (*_MEASURED, self.monitor)
        self.log({k: v for k, v in metrics.items() if not (k in left_out or k.endswith(TIMINGS))})

    def _at_step_boundary(self, is_last: bool = False, cut_short: Outcome | None = None) -> None:
        value, self._value = self._value, None
        if value is None and not (is_last or cut_short):
            self.end_step()
        else:
            self.end_interval(value, is_last, cut_short)


class _Attributes(UserDict[str, Any]):
    """A trainer's, without the functions and loaders that it makes when it first needs them."""

    def __init__(self, trainer: Any) -> None:
        self.data = vars(trainer)

    def __contains__(self, name: Any) -> bool:
        is_loader = is_a(value := self.data.get(name), "torch.utils.data", "DataLoader")
        return name in self.data and not (is_loader or inspect.isfunction(value))


def _own_attributes(trainer: Any) -> list[str]:
    """Those that only a subclass sets, such as a count, a teacher or a loss with weights."""
    if not _is_added(type(trainer)):
        return []
    stored = {True: {n for n, v in vars(trainer).items() if is_plain(v)}, False: set()}
    for kind in type(trainer).__mro__:
        stored[_is_added(kind)] |= _stored_by(kind)
    return sorted(stored[True] - stored[False])


def _is_added(kind: type) -> bool:
    """By the user, or by a library such as TRL or Sentence Transformers."""
    return not module_of(kind).startswith(("transformers.", "builtins"))


@per_class
def _stored_by(kind: type) -> set[str]:
    methods = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    steps = (step for method in methods for step in dis.get_instructions(method))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _check(trainer: Any) -> None:
    if not is_a(trainer, "transformers.trainer", "Trainer"):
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
        raise Refusal(
            f"The trainer has {processes} process(es), and this trial has {ranks}. {remedy}"
        )
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise Refusal("fit_transformers can't save a sharded model. Drop deepspeed= or fsdp=.")
    if trainer.args.auto_find_batch_size:
        raise Refusal(
            "auto_find_batch_size=True starts the training again within one trial, which would "
            "mix two curves. Switch it off, and set or tune per_device_train_batch_size."
        )
    if trainer.state.global_step and trainer.model_init is None:
        raise Refusal(
            "This trainer has trained already, and would go on with those weights. "
            "Make a new Trainer for each call, inside the objective."
        )
