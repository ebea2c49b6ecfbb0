"""``fit_lightning``: a Lightning trainer as a driver of the tracker."""

# No callback hook runs at a step boundary, so this file reaches into Lightning's loops.
# ruff: noqa: SLF001

from __future__ import annotations

import math
import pickle
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from ...observers.base import batch_size
from ...storage.attrs import Outcome
from ...storage.files import retried
from ..checkpoint import files
from ..checkpoint.objects import saved_state
from ..checkpoint.store import Checkpoint
from ..context import current_context
from ..object_state import Variable
from ..result import Refusal
from ..run_factory import RunOptions
from ..state import StepPlan
from ..weights_only import cpu_copy
from . import lightning_setup as setup
from .driver import Driver, Overrides, users
from .lightning_resume import SAMPLES, LightningResume, open_sums

if TYPE_CHECKING:
    import torch
    from optuna.trial import BaseTrial

CHECKPOINT_FILE = "lightning.ckpt"
_SET_BY_HOOKS = ("gradient_clip_val", "limit_train_batches", "limit_val_batches")
_DEFAULT_EPOCHS = 1000  # Lightning's own, for a trainer that is given no limit.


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
        self._package = setup.package_of(trainer)
        setup.check(self._package, trainer, model)
        self._trainer, self._model, self._data = trainer, model, data
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._resume = LightningResume(trainer, self)
        self._has_validated = False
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

    def needed_to_resume(self) -> list[tuple[Any, str]]:
        return [
            (self._loop, "on_iteration_done _last_train_dl_reload_epoch"),
            (self._epoch_loop.val_loop, "on_iteration_done _last_val_dl_reload_epoch"),
        ]

    def roots(self) -> dict[str, Any]:
        callbacks, datamodule = users(self._trainer.callbacks), self._trainer.datamodule
        settings = {name: Variable(name, vars(self._trainer)) for name in _SET_BY_HOOKS}
        return settings | {
            "datamodule": datamodule,
            "data": list(self._data),
            "callbacks": callbacks,
        }

    def train(self, overrides: Overrides) -> None:
        trainer, self._overrides = self._trainer, overrides
        path = self.resumed and str(self.resumed.folder / CHECKPOINT_FILE)
        setup.separate_logs(self._package, trainer, self.folders)
        setup.own_port(trainer, overrides)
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
            configs = self._trainer.lr_scheduler_configs
            saved["lr_schedulers"] = [saved_state(config.scheduler) for config in configs]
            for key in [key for key in saved if key.endswith("hyper_parameters")]:
                try:
                    pickle.dumps(saved[key])
                except Exception:  # It holds a lambda, say. The set-up makes them again.
                    del saved[key]
            # Trainer.save_checkpoint goes through /tmp, changes modes, and hides a refused write.
            retried(lambda: files.write(checkpoint.folder / CHECKPOINT_FILE, saved))
        if checkpoint.is_best:
            assert self._validated_weights is not None
            checkpoint.write_weights({"model": self._validated_weights})

    def _add_callback(self) -> None:
        hooks = {
            "setup": self._set_up_callbacks,
            "on_load_checkpoint": self._on_load_checkpoint,
            "on_train_batch_start": self._on_batch_start,
            "on_train_batch_end": self._on_batch_end,
            "on_train_epoch_end": lambda *_: self._add_up_over_ranks(self._epoch_loop),
            "on_validation_epoch_end": self._on_validation_epoch_end,
            "on_validation_end": self._on_validation_end,
        }
        callback = type("TrialyardCallback", (self._package.Callback,), hooks)()
        self._trainer.callbacks = [callback, *self._trainer.callbacks]
        self._overrides.callback(lambda: self._trainer.callbacks.remove(callback))

    def _set_up_callbacks(self, trainer: Any, module: Any, stage: str) -> None:
        """By now the trainer also has those of the model's ``configure_callbacks``."""
        setup.adapt_callbacks(self._package, trainer, self.folders)
        if self.hides_progress_bar and (bar := trainer.progress_bar_callback):
            trainer.callbacks = [each for each in trainer.callbacks if each is not bar]
            self._overrides.callback(lambda: trainer.callbacks.insert(0, bar))

    def _on_load_checkpoint(self, trainer: Any, module: Any, saved: dict[str, Any]) -> None:
        import torch

        assert self.resumed is not None
        path = self.file_of_rank(self.resumed)
        own = retried(lambda: torch.load(path, map_location="cpu", weights_only=False))
        saved["loops"] = own["loops"]  # They hold the states of this rank's loaders.
        self._resume.load(own["resume"], own["loops"])

    def resume_tracker(self) -> None:
        self._last_monitored = self._trainer._logger_connector._callback_metrics.get(self.monitor)
        super().resume_tracker()

    def _run_loop(self, run: Callable[[], None]) -> None:
        trainer = self._trainer
        self._resume.before_loop()
        self._loop.setup_data()
        plan = setup.validation_plan(trainer)
        by_steps = None
        if plan.every and setup.counts_steps(trainer, plan):
            accumulate = trainer.accumulate_grad_batches
            by_steps = StepPlan(trainer.max_steps, math.ceil(plan.every / accumulate), accumulate)
        self.set_plan(plan, by_steps)
        self.tracker.state.has_scheduler = bool(trainer.lr_scheduler_configs)
        # Lightning's callbacks for fine-tuning put their groups back by themselves.
        finetuning = self._package.callbacks.BaseFinetuning
        if not any(isinstance(callback, finetuning) for callback in trainer.callbacks):
            self.note_optimizers()
        if any(getattr(each, "_use_lottery_ticket_hypothesis", 0) for each in trainer.callbacks):
            assert self.tracker.checkpoints
            self.tracker.checkpoints.why_not_resumable = (
                "ModelPruning does not save the weights that it goes back to. Pass it "
                "use_lottery_ticket_hypothesis=False."
            )
        self.why_no_validation = setup.why_no_validation(trainer, plan)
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
        if not (trainer.sanity_checking or self.tracker.ranks.rank):
            # Later hooks may change them before the save, as one that swaps in an average does.
            self._validated_weights = _copy_of_weights(module)
        self._add_up_over_ranks(self._epoch_loop.val_loop)

    def _add_up_over_ranks(self, loop: Any) -> None:
        """Without ``sync_dist``, Lightning reduces a value over the batches of one rank alone.

        This gives it those of all, before any callback or scheduler reads the value.
        """
        if self.tracker.ranks.size == 1:
            return
        sums = {key: each for key, each in open_sums(loop).items() if not each.meta.sync.should}
        own = {k: (float(r.value), int(vars(r).get(SAMPLES, 0))) for k, r in sums.items()}
        everyones = self.tracker.ranks.all_gather(own)
        for key, result in sums.items():
            values, samples = zip(*(each[key] for each in everyones if key in each), strict=True)
            parts, result._computed = result.value.new_tensor(values), None
            is_mean = result.meta.is_mean_reduction
            result.value = parts.sum() if is_mean else result.meta.reduce_fx(parts)
            if is_mean:
                result.cumulated_batch_size = result.cumulated_batch_size.new_tensor(sum(samples))
            result.compute()  # Left to Lightning, this comes with the advice to use sync_dist.

    def _on_validation_end(self, trainer: Any, module: Any) -> None:
        self._has_validated = not trainer.sanity_checking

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
            is_late = setup.is_out_of_time(self._package, trainer)
            cut_short = Outcome.FINISHED if is_late else Outcome.PLATEAU
        self._at_step_boundary(is_last, cut_short)

    def _at_step_boundary(self, is_last: bool = False, cut_short: Outcome | None = None) -> None:
        has_validated, self._has_validated = self._has_validated, False
        if not (has_validated or is_last or cut_short):
            self.end_step(can_save=not self._resume.is_accumulating)
            return
        metrics, value = self._trainer._logger_connector._callback_metrics, None
        # Lightning keeps a metric until it is logged again, and an old one is not a report.
        is_new = metrics.get(self.monitor, ()) is not self._last_monitored
        if has_validated and is_new and (self.monitor in metrics or not self.tracker.ranks.rank):
            value, self._last_monitored = self.monitored(metrics), metrics[self.monitor]
        if has_validated:
            value = self._of_all_ranks(value)
        if has_validated and self.tracker.epoch is not None:
            endings = ("", "_step", "_epoch")
            left_out = {name + ending for name in self._step_values for ending in endings}
            self.log({k: v for k, v in metrics.items() if k not in {*left_out, self.monitor}})
        self.end_interval(value, is_last, cut_short)

    def _of_all_ranks(self, own: float | None) -> float | None:
        """What is logged at the validation's end can't be added up, so the ranks must agree."""
        values = [value for value in self.tracker.ranks.all_gather(own) if value is not None]
        if values and not np.allclose(values, values[0], rtol=1e-4, atol=0, equal_nan=True):
            raise Refusal(
                f"{self.monitor} differs between the ranks ({values}), since each has measured its "
                "own part of the data. Log it as a TorchMetrics object, which sees the whole set; "
                "or, if it is a mean, with sync_dist=True."
            )
        return values[0] if values else None


def _copy_of_weights(module: torch.nn.Module) -> dict[str, Any]:
    """On the CPU, and as a new module can load them."""
    weights: dict[str, Any] = cpu_copy(module.state_dict())
    for name in [key.removesuffix("_mask") for key in weights if key.endswith("_mask")]:
        if f"{name}_orig" in weights:  # That is how torch stores a pruned parameter.
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    return weights
