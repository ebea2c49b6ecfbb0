"""``fit_transformers``: the ``Trainer`` of Hugging Face Transformers as a driver of the tracker."""

# No callback hook runs at a step boundary, so this file wraps the Trainer's own methods.
# ruff: noqa: SLF001

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ...observers.base import batch_size
from ...storage.attrs import Outcome
from ...storage.files import retried
from ..checkpoint import files
from ..checkpoint.store import Checkpoint, CheckpointMismatch
from ..checkpoint.trainable import TrainableOnly
from ..run_factory import RunOptions
from ..state import StepPlan
from . import transformers_setup as setup
from .driver import Driver, users
from .overrides import Overrides
from .transformers_resume import TransformersResume

if TYPE_CHECKING:
    import torch
    from optuna.trial import BaseTrial

# The records have these already, from the tracker's own measurements.
_MEASURED = ("loss", "learning_rate", "epoch", "step")
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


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
    return _TransformersDriver(
        trial,
        trainer,
        monitor=monitor,
        **options,
    ).run()


class _TransformersDriver(Driver):
    """The tracker's step is one update, with all the batches that are accumulated for it."""

    framework = "transformers"
    requirement = "Transformers 5.27"
    how_to_log = "have compute_metrics return it, without the eval_ in front"

    def __init__(self, trial: BaseTrial | None, trainer: Any, **options: Any) -> None:
        setup.check(trainer)
        self._trainer = trainer
        self._resume = TransformersResume(trainer, self)
        self._batches_in_pass = 0
        self._losses: list[torch.Tensor] = []  # Of the step under way.
        self._value: float | None = None  # Of an evaluation that is not reported yet.
        self._stateful: tuple[Any, Any] = (None, None)
        limits = [trainer.args.num_train_epochs, trainer.args.max_steps]
        super().__init__(trial, epochs=setup.guess_epochs(trainer.args), limits=limits, **options)

    @property
    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._trainer.model  # With model_init, `train` makes a new one.
        return model

    def optimizers(self) -> Iterable[Any]:
        return [self._trainer.optimizer]

    def needed_to_resume(self) -> list[tuple[Any, str]]:
        return [
            (self._trainer, "_save_optimizer_and_scheduler _save_scaler store_flos"),
            (self._trainer, "_load_from_checkpoint _load_rng_state _load_callback_state"),
            (self._trainer, "get_resumed_dataloader"),
        ]

    def roots(self) -> dict[str, Any]:
        trainer = self._trainer
        names = (
            "train_dataset",
            "eval_dataset",
            "data_collator",
            "compute_loss_func",
            "compute_metrics",
        )
        roots = {name: getattr(trainer, name, None) for name in names}
        return roots | {"callbacks": users(trainer.callback_handler.callbacks)}

    def train(self, overrides: Overrides) -> None:
        trainer = self._trainer
        setup.separate_output(trainer, self.folders)
        setup.adapt_callbacks(trainer, overrides, hides_progress_bar=self.hides_progress_bar)
        self.tracker.state.has_scheduler = trainer.args.lr_scheduler_type != "constant"
        if resumed := self.resumed:
            saved = retried(lambda: files.read(self.file_of_rank(resumed)))
            self._resume.load_state_dict(saved)
            overrides.set(trainer, "_load_from_checkpoint", self._load_weights)
        self._resume.install(overrides)
        overrides.wrap(trainer, "_init_training_state", self._start)
        overrides.wrap(trainer, "_run_epoch", self._run_pass)
        overrides.wrap(trainer, "get_batch_samples", self._fetch)
        overrides.wrap(trainer, "training_step", self._train_on_batch)
        overrides.wrap(trainer, "_maybe_log_save_evaluate", self._after_update)
        overrides.wrap(trainer, "_evaluate", self._evaluate)
        overrides.wrap(trainer, "log", self._log)
        trainer.train(resume_from_checkpoint=self.resumed and str(self._resumed_folder()))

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
        return super().state_dict() | {"samples": setup.samples_per_update(self._trainer.args)}

    def load(self, checkpoint: Checkpoint) -> None:
        samples = setup.samples_per_update(self._trainer.args)
        before = (checkpoint.state or {}).get(self.framework, {}).get("samples", samples)
        if before != samples:  # The schedule and the end of the training are counted in updates.
            raise CheckpointMismatch(f"its updates had {before} samples each, and now {samples}")
        super().load(checkpoint)

    def _write_trainer_files(self, checkpoint: Checkpoint) -> None:
        from transformers.trainer import TRAINER_STATE_NAME

        folder = checkpoint.folder
        folder.mkdir(exist_ok=True)
        files.write(self.file_of_rank(checkpoint), self._resume.state_dict())
        if not self.tracker.ranks.rank:
            self._trainer._save_optimizer_and_scheduler(str(folder))
            self._trainer._save_scaler(str(folder))
            self._trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))

    def _resumed_folder(self) -> Path:
        assert self.resumed is not None
        return self.resumed.folder

    def _weights(self) -> Any:
        """Of a model with adapters, the frozen base is left out, as Transformers leaves it out."""
        model = self.model
        if self._stateful[0] is not model:
            self._stateful = (model, TrainableOnly(model) if setup.has_adapters(model) else model)
        return self._stateful[1]

    def _load_weights(self, *arguments: Any) -> None:
        checkpoint = self.resumed
        assert checkpoint is not None
        weights = checkpoint.with_types(retried(lambda: files.read(checkpoint.weights_file)))
        self._weights().load_state_dict(weights["model"])

    def _start(
        self, init: Callable[..., Any], max_steps: int, in_pass: int, passes: int, *others: Any
    ) -> tuple[int, int]:
        """Returns the passes that are done, and the batches that are done of the next."""
        trainer = self._trainer
        position: tuple[int, int] = init(max_steps, in_pass, passes, *others)
        self.watch()
        self._weights()  # It notes what is frozen before the training can change any of it.
        trainer.state.compute_steps(trainer.args, max_steps)
        plan = setup.validation_plan(trainer, max_steps, in_pass, passes)
        by_steps = trainer.args.max_steps > 0 or trainer.args.eval_strategy == "steps"
        self.set_plan(plan, StepPlan(max_steps, plan.every) if by_steps and plan.every else None)
        if trainer.args.eval_strategy == "no":
            self.why_no_validation = (
                "Set eval_strategy to 'epoch' or 'steps', with an eval_dataset."
            )
        is_over = self.has_stopped or trainer.state.global_step >= max_steps
        return (passes, 0) if is_over else position

    def _run_pass(self, run_epoch: Callable[..., None], **arguments: Any) -> None:
        self._batches_in_pass = arguments["steps_in_epoch"]
        run_epoch(**arguments)
        if self.has_stopped:
            return
        state = self._trainer.state
        is_last = (
            state.global_step >= state.max_steps or arguments["epoch"] + 1 >= state.num_train_epochs
        )
        is_stopped = self._trainer.control.should_training_stop
        self._at_step_boundary(is_last, Outcome.PLATEAU if is_stopped else None)

    def _fetch(self, fetch: Callable[..., Any], iterator: Iterator[Any], *others: Any) -> Any:
        fetched = fetch(iterator, *others)
        if batches := fetched[0]:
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
        if losses and not ends_pass and self._resume.batches_taken < self._batches_in_pass:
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
        self.log({k: v for k, v in metrics.items() if not (k in left_out or k.endswith(_TIMINGS))})

    def _at_step_boundary(self, is_last: bool = False, cut_short: Outcome | None = None) -> None:
        value, self._value = self._value, None
        if value is None and not (is_last or cut_short):
            self.end_step()
        else:
            self.end_interval(value, is_last=is_last, cut_short=cut_short)
