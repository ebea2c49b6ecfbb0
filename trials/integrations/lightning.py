"""``fit_lightning``: a Lightning trainer as a driver of the tracker."""

# No callback hook runs at a step boundary, so this file reaches into Lightning's loops.
# ruff: noqa: SLF001

from __future__ import annotations

import logging
import math
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ...observers.base import batch_size
from ...storage.attrs import Outcome
from ...storage.files import retried
from ..checkpoint import files
from ..checkpoint.objects import saved_state
from ..checkpoint.store import Checkpoint
from ..context import current_context
from ..introspection import is_a, is_plain
from ..object_state import Variable
from ..result import Refusal
from ..run_factory import RunOptions
from ..state import StepPlan
from ..weights_only import cpu_copy
from . import lightning_ranks
from .driver import Driver, Overrides, ValidationPlan, state_in
from .lightning_resume import OWN_WEIGHTS, LightningResume, weights_not_in

if TYPE_CHECKING:
    import torch
    from optuna.trial import BaseTrial

CHECKPOINT_FILE = "lightning.ckpt"
_DEFAULT_EPOCHS = 1000  # Lightning's own, for a trainer that is given no limit.

_logger = logging.getLogger("trialyard")


def fit_lightning(
    trial: BaseTrial | None,
    trainer: Any,
    model: torch.nn.Module,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    monitor: str = "val_loss",
    **options: Unpack[RunOptions],
) -> float:
    """Take the place of ``trainer.fit``, and return the best value of ``monitor``.

    ::

        return fit_lightning(trial, trainer, model, monitor="val_acc", patience=5, datamodule=data)

    Each validation is one report. Options not listed here are those of ``observe``.

    Args:
        trainer: A new ``Trainer`` of ``lightning`` or of ``pytorch_lightning``.
        model: A new ``LightningModule``.
        train_dataloaders, val_dataloaders, datamodule: As for ``Trainer.fit``.
        monitor: A name that the validation passes to ``self.log``.
    """
    data = (train_dataloaders, val_dataloaders, datamodule)
    return _LightningDriver(trial, trainer, model, data, monitor=monitor, **options).run()


class _LightningDriver(Driver):
    framework = "lightning"
    requirement = "Lightning 2.6"
    how_to_log = "call self.log({name!r}, value) in validation_step"

    def __init__(self, trial: Any, trainer: Any, model: Any, data: Any, **options: Any) -> None:
        self._package = _package_of(trainer)
        _check(self._package, trainer, model)
        self._trainer, self._model, self._data = trainer, model, data
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._resume = LightningResume(self._package, trainer, self)
        self._has_validated = False
        self._versions: list[int | str | None] = []  # Of the loggers, in the checkpoint.
        self._step_values: dict[str, Any] = {}  # The newest of each metric that is logged by step.
        self._last_monitored: Any = None
        self._validated_weights: dict[str, Any] | None = None  # Until the next step.
        limits = [trainer.max_epochs, trainer.max_steps]
        passes = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else _DEFAULT_EPOCHS
        epochs = math.ceil(passes / (trainer.check_val_every_n_epoch or 1))
        super().__init__(trial, epochs=epochs, limits=limits, **options)

    @property
    def model(self) -> Any:
        return self._model

    def optimizers(self) -> Iterable[Any]:
        return list(self._trainer.optimizers)

    def schedulers(self) -> Iterable[Any]:
        is_swapped = self._callbacks("StochasticWeightAveraging")  # It puts its own back.
        return [] if is_swapped else [each.scheduler for each in self._trainer.lr_scheduler_configs]

    def needed_to_resume(self) -> list[tuple[Any, str]]:
        return [
            (self._loop, "on_iteration_done _last_train_dl_reload_epoch"),
            (self._epoch_loop.val_loop, "on_iteration_done _last_val_dl_reload_epoch"),
        ]

    def roots(self) -> dict[str, Any]:
        trainer = self._trainer
        # A hook may change any of its settings. Lightning works out the last of these later.
        settings = [n for n, v in vars(trainer).items() if n[0] != "_" and is_plain(v)]
        roots = {n: Variable(n, vars(trainer)) for n in (*settings, "val_check_batch")}
        data = {"datamodule": trainer.datamodule, "data": list(self._data)}
        monitors = self._callbacks("LearningRateMonitor")  # It has a history, and saves none.
        return {**roots, **data, **state_in(trainer.callbacks), "monitors": monitors}

    def train(self, overrides: Overrides) -> None:
        trainer, self._overrides = self._trainer, overrides
        path = self.resumed and str(self.resumed.folder / CHECKPOINT_FILE)
        self._separate_logs()
        lightning_ranks.own_port(trainer, overrides)
        self._add_callback()
        self._resume.install(overrides)
        overrides.wrap(self._loop, "run", self._run_loop)
        overrides.wrap(self._loop, "on_advance_end", self._after_pass)
        overrides.wrap(self._epoch_loop, "on_advance_end", self._after_batch)
        # Given no path, Lightning would look for one that Slurm or an exception has left behind.
        overrides.set(trainer._checkpoint_connector, "_select_ckpt_path", lambda *_, **__: path)
        if current_context() is not None:  # Signals and requeueing are the runner's business.
            overrides.set(trainer._signal_connector, "register_signal_handlers", lambda: None)
        on_interrupt = signal.getsignal(signal.SIGINT)
        try:
            trainer.fit(self._model, *self._data, ckpt_path=path, weights_only=False)
        except SystemExit as exit:
            # Lightning turns Ctrl-C into sys.exit(1), which would count as the trial's error.
            if not isinstance(exit.__context__, KeyboardInterrupt):
                raise
            with suppress(ValueError, TypeError):
                signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
        self.follow_evaluations(trainer, _weights_of, "validate", "test")

    def stop_training(self) -> None:
        self._trainer.should_stop = True
        self._overrides.set(self._loop, "min_epochs", 0)
        self._overrides.set(self._epoch_loop, "min_steps", None)

    def save(self, checkpoint: Checkpoint) -> None:
        saved = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        if checkpoint.state is not None:
            own = {"loops": saved["loops"], "resume": self._resume.state_dict()}
            retried(lambda: checkpoint.folder.mkdir(exist_ok=True))
            retried(lambda: files.write(self.file_of_rank(checkpoint), own))
        if self.tracker.ranks.rank:
            return
        if checkpoint.state is not None:
            module = self._trainer.lightning_module
            saved[OWN_WEIGHTS] = weights_not_in(saved.get("state_dict", {}), module)
            configs = self._trainer.lr_scheduler_configs
            saved["lr_schedulers"] = [saved_state(config.scheduler) for config in configs]
            for key in [key for key in saved if key.endswith("hyper_parameters")]:
                try:
                    pickle.dumps(saved[key])
                except Exception:  # It holds a lambda, say. The set-up makes them again.
                    del saved[key]
            # Trainer.save_checkpoint goes through /tmp, changes modes, and hides a refused write.
            retried(lambda: files.write(checkpoint.folder / CHECKPOINT_FILE, saved))
        # The objective may return the last epoch's value.
        if checkpoint.is_best or (self.tracker.state.outcome and self._validated_weights):
            assert self._validated_weights is not None
            checkpoint.write_weights({"model": self._validated_weights})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"versions": [each._version for each in self._loggers()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._versions = state.get("versions", [])

    def _loggers(self) -> list[Any]:
        """Those that write to a folder."""
        kinds = self._package.loggers.TensorBoardLogger | self._package.loggers.CSVLogger
        return [each for each in self._trainer.loggers if isinstance(each, kinds)]

    def _separate_logs(self) -> None:
        """Lightning offers no public way to move a logger or the root folder."""

        def own(owner: Any, folder: str) -> str:
            return self.own_folder(owner, None if Path(folder) == Path.cwd() else folder)

        trainer = self._trainer
        trainer._default_root_dir = own(trainer, trainer.default_root_dir)
        for logger in self._loggers():
            # With this placeholder it writes a list of columns that takes over the HParams tab.
            logger._default_hp_metric = False
            if (folder := own(logger, logger.save_dir)) != logger.save_dir:
                if logger._experiment is not None:  # It has a file open in the shared folder.
                    logger.finalize("success")
                logger._root_dir, logger._save_dir, logger._experiment = folder, folder, None
        # A resume goes on in the same version_N, where the user's code may have saved files.
        for logger, version in zip(self._loggers(), self._versions, strict=False):
            if logger._experiment is None:
                logger._version = version
                warnings.filterwarnings("ignore", "Experiment logs directory .* is not empty")

    def _add_callback(self) -> None:
        trainer, overrides = self._trainer, self._overrides
        hooks = {
            "setup": self._adapt_callbacks,
            "on_load_checkpoint": self._on_load_checkpoint,
            "on_fit_start": lambda *_: lightning_ranks.share_validation(trainer, overrides),
            "on_train_batch_start": self._on_batch_start,
            "on_train_batch_end": self._on_batch_end,
            "on_train_epoch_end": lambda *_: lightning_ranks.add_up(trainer.fit_loop.epoch_loop),
            "on_validation_epoch_end": self._on_validation_epoch_end,
        }
        callback = type("TrialyardCallback", (self._package.Callback,), hooks)()
        trainer.callbacks = [callback, *trainer.callbacks]
        overrides.callback(lambda: trainer.callbacks.remove(callback))

    def _adapt_callbacks(self, trainer: Any, module: Any, stage: str) -> None:
        """By now the trainer also has those of the model's ``configure_callbacks``."""
        kinds, left_out = self._package.callbacks, []
        for callback in trainer.callbacks:
            name = type(callback).__name__
            if isinstance(callback, kinds.LearningRateFinder | kinds.BatchSizeFinder):
                raise Refusal(
                    f"{name} trains within the training, which would be reported as the trial's. "
                    "Remove it, and use Lightning's Tuner before fit_lightning."
                )
            if isinstance(callback, kinds.ModelCheckpoint):
                callback.dirpath = self.own_folder(callback, callback.dirpath, "checkpoints")
            elif isinstance(callback, kinds.OnExceptionCheckpoint):
                callback.dirpath = self.own_folder(callback, callback.dirpath)
            elif name == "PyTorchLightningPruningCallback":
                _logger.warning("Leaving out %s: fit_lightning reports and prunes by itself.", name)
                left_out.append(callback)
        bar = trainer.progress_bar_callback
        if self.hides_progress_bar and getattr(bar, "is_enabled", False):
            bar.disable()
            self._overrides.callback(bar.enable)
        trainer.callbacks = [each for each in trainer.callbacks if each not in left_out]

    def _callbacks(self, kind: str) -> list[Any]:
        base = getattr(self._package.callbacks, kind)
        return [each for each in self._trainer.callbacks if isinstance(each, base)]

    def _on_load_checkpoint(self, trainer: Any, module: Any, saved: dict[str, Any]) -> None:
        import torch

        assert self.resumed is not None
        path = self.file_of_rank(self.resumed)
        own = retried(lambda: torch.load(path, map_location="cpu", weights_only=False))
        saved["loops"] = own["loops"]  # They hold the states of this rank's loaders.
        self._resume.load(own["resume"], saved)

    def resume_tracker(self) -> None:
        self._last_monitored = self._trainer._logger_connector._callback_metrics.get(self.monitor)
        super().resume_tracker()

    def _run_loop(self, run: Callable[[], None]) -> None:
        trainer = self._trainer
        self._resume.before_loop()
        self._loop.setup_data()
        plan, accumulate = _validation_plan(trainer), trainer.accumulate_grad_batches
        by_steps = None
        ends_by_steps = plan.total == trainer.max_steps * accumulate
        if plan.every and ends_by_steps and trainer.lightning_module.automatic_optimization:
            by_steps = StepPlan(trainer.max_steps, math.ceil(plan.every / accumulate), accumulate)
        self.set_plan(plan, by_steps)
        self.tracker.state.has_scheduler = bool(trainer.lr_scheduler_configs)
        # These put their groups back by themselves.
        self.note_optimizers(may_grow=bool(self._callbacks("BaseFinetuning")))
        if any(each._use_lottery_ticket_hypothesis for each in self._callbacks("ModelPruning")):
            self.checkpoints.why_not_resumable = (
                "ModelPruning does not save the weights that it goes back to. Pass it "
                "use_lottery_ticket_hypothesis=False."
            )
        self.why_no_validation = _why_no_validation(trainer, plan)
        if not self.has_stopped:
            run()
            return
        # The last attempt may have been killed before the hooks for the training's end had run.
        self._loop.on_run_start()
        self._resume.between_passes()
        self._loop.on_run_end()

    def _on_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._validated_weights = None
        self.begin_step(batch_size(batch))

    def _on_batch_end(self, trainer: Any, module: Any, output: Any, batch: Any, index: int) -> None:
        if self.tracker.step_metrics is None:  # The loader gave None, and so no step began.
            self.begin_step(None)
        self._resume.after_batch()
        metrics = {}
        if isinstance(output, dict) and (loss := output.get("loss")) is not None:
            shares = trainer.accumulate_grad_batches  # Lightning has divided the loss by this.
            metrics["loss"] = loss if shares == 1 else loss * shares
        for result in self._epoch_loop._results.values():
            name, value = result.meta.name, result._forward_cache
            if not result.meta.on_step:
                self.names_seen.add(name)
            elif value is not None and value is not self._step_values.get(name):
                metrics[name] = self._step_values[name] = value
        self.log(metrics)
        self.tracker.count_step()

    def _on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._has_validated = not trainer.sanity_checking
        if self._has_validated and not self.tracker.ranks.rank:
            # Later hooks may change them before the save, as one that swaps in an average does.
            self._validated_weights = _weights_of(trainer)

    def _after_batch(self, on_advance_end: Callable[[Any], None], fetcher: Any) -> None:
        on_advance_end(fetcher)
        if not self._epoch_loop.done:  # Otherwise the end of the pass still belongs to this step.
            self._at_step_boundary()

    def _after_pass(self, on_advance_end: Callable[[], None]) -> None:
        on_advance_end()
        self._resume.end_pass()
        if self.has_stopped:
            return
        trainer, loop = self._trainer, self._loop
        is_last = (
            0 <= trainer.max_steps <= trainer.global_step
            or 0 <= trainer.max_epochs <= loop.epoch_progress.current.processed
        )
        cut_short = None
        if trainer.should_stop and loop._can_stop_early:
            left = (timer.time_remaining() for timer in self._callbacks("Timer"))
            is_late = any(seconds is not None and seconds <= 0 for seconds in left)
            cut_short = Outcome.FINISHED if is_late else Outcome.PLATEAU
        self._at_step_boundary(is_last, cut_short)

    def _at_step_boundary(self, is_last: bool = False, cut_short: Outcome | None = None) -> None:
        has_validated, self._has_validated = self._has_validated, False
        if has_validated or is_last or cut_short:
            value = self._validation_result() if has_validated else None
            self.end_interval(value, is_last, cut_short)
        else:
            self.end_step(can_save=not self._resume.is_accumulating)

    def _validation_result(self) -> float | None:
        """The monitored value. What else the validation has logged goes into the records."""
        metrics, value = self._trainer._logger_connector._callback_metrics, None
        # Lightning keeps a metric until it is logged again, and an old one is not a report.
        is_new = metrics.get(self.monitor, ()) is not self._last_monitored
        if is_new and (self.monitor in metrics or not self.tracker.ranks.rank):
            value, self._last_monitored = self.monitored(metrics), metrics[self.monitor]
        if self.tracker.epoch is not None:
            endings = ("", "_step", "_epoch")
            left_out = {name + ending for name in self._step_values for ending in endings}
            self.log({k: v for k, v in metrics.items() if k not in {*left_out, self.monitor}})
        return lightning_ranks.agreed_value(self.monitor, value)


def _weights_of(trainer: Any) -> dict[str, Any]:
    """A copy on the CPU, as a new module can load it."""
    weights: dict[str, Any] = cpu_copy(trainer.lightning_module.state_dict())
    for name in [key.removesuffix("_mask") for key in weights if key.endswith("_mask")]:
        if f"{name}_orig" in weights:  # That is how torch stores a pruned parameter.
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    return weights


def _package_of(trainer: Any) -> Any:
    """Lightning is published under two names, whose classes can't be mixed."""
    for name in ("lightning.pytorch", "pytorch_lightning"):
        if is_a(trainer, name, "Trainer"):
            return sys.modules[name]
    raise TypeError(
        f"The second argument must be a Lightning Trainer, not a {type(trainer).__name__}. "
        "Call fit_lightning(trial, trainer, model, ...)."
    )


def _check(package: Any, trainer: Any, model: Any) -> None:
    if not isinstance(getattr(model, "_orig_mod", model), package.LightningModule):
        raise TypeError(
            f"The model must be a {package.__name__}.LightningModule, from the same package as the "
            f"trainer, but is a {type(model).__name__}."
        )
    lightning_ranks.check_processes(trainer)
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


def _validation_plan(trainer: Any) -> ValidationPlan:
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


def _why_no_validation(trainer: Any, plan: ValidationPlan) -> str | None:
    if trainer.limit_val_batches == 0:
        return "Raise limit_val_batches above 0."
    if not trainer.enable_validation:
        return "Give the model a validation_step, and pass val_dataloaders= or a datamodule."
    if plan.total and plan.every and not plan.steps:
        return "Its training ends first: lower val_check_interval or check_val_every_n_epoch."
    return None
