"""Resuming a Lightning trainer exactly where it was, also within a pass over the data.

Lightning's checkpoint has the weights, optimizers, callbacks and counters. It lacks the random
generators, the place in the data, gradients that are being accumulated, and the metrics so far.
Lightning also expects a checkpoint to lie in the middle of a step's work, and makes up for that by
skipping or repeating hooks. Ours lie at step boundaries, so that is switched off here.
"""

# ruff: noqa: SLF001

from __future__ import annotations

import copy
import csv
import io
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ..batches import length_of, map_tensors
from ..checkpoint import rng
from ..checkpoint.iterators import weights_in_use
from ..checkpoint.objects import load_state
from ..checkpoint.store import NotTheSameTrial
from ..introspection import is_stateful, is_tensor, is_users
from ..place_in_data import described, own_state, saves_place
from ..snapshot import Unsavable
from .driver import Driver, Overrides

SAMPLES = "cumulated_batch_size"
OWN_WEIGHTS = "trialyard_weights"
# The keys under which a checkpoint says how the training's and the validation's loaders were made.
_TRAIN, _VAL = "made", "val_made"
_RUNS_MODEL = (
    "train_dataloader() runs the model, whose weights have changed since. Choose the samples in "
    "on_train_epoch_end, and keep them in an attribute."
)


def open_sums(loop: Any) -> dict[str, Any]:
    """What Lightning has added up so far in this pass, for each ``self.log(on_epoch=True)``."""
    results = loop._results.items()
    return {k: r for k, r in results if r.is_tensor and r.meta.on_epoch and not r.has_reset}


def weights_not_in(saved: Mapping[str, Any], module: Any) -> dict[str, Any]:
    """Those that ``on_save_checkpoint`` has dropped or replaced, as with an average.

    The set-up gives the frozen parameters again.
    """
    frozen = {name for name, each in module.named_parameters() if not each.requires_grad}
    live = ((n, w) for n, w in module.state_dict().items() if is_tensor(w) and n not in frozen)
    return {n: w for n, w in live if not (is_tensor(saved.get(n)) and _is_same_memory(saved[n], w))}


def _is_same_memory(one: Any, other: Any) -> bool:
    with suppress(RuntimeError):  # It is sparse or lazy.
        return bool(one.data_ptr() == other.data_ptr())
    return True


class LightningResume:
    def __init__(self, package: Any, trainer: Any, driver: Driver) -> None:
        self._package, self._trainer, self._driver = package, trainer, driver
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._val_loop = self._epoch_loop.val_loop
        self._fetcher: Any = None  # That of the pass under way.
        self._loader_states: list[Any] = []  # In the checkpoint, of the loaders that have one.
        self._at_start: list[Any] = []  # Each loader's own state, as the pass began.
        self._after_first_batch: str | None = None
        # The random state as the loaders were made, as `iter` was called, and at the first batch.
        self._random: dict[str, Any] = {}
        self._variables_at_reload: dict[str, Any] = {}
        self._loops = {_TRAIN: self._loop, _VAL: self._val_loop}
        self._stock_set_ups = {key: loop.setup_data for key, loop in self._loops.items()}
        self._saved: Mapping[str, Any] | None = None  # Until the trainer has come back to it.
        self._earlier_sums: dict[str, Any] = {}
        self._put_off: list[Callable[[], Any]] = []  # Until the hooks for the start have run.
        self._later_weights: dict[str, Any] = {}
        self._own_weights: dict[str, Any] = {}
        self._sanity_check: list[tuple[Callable[[], None], dict[str, Any]]] = []  # While it waits.
        self._is_in_first_pass, self._stand_ins = False, Overrides(driver.requirement)

    @property
    def is_accumulating(self) -> bool:
        return self._fetcher is not None and bool(self._epoch_loop._should_accumulate())

    def install(self, overrides: Overrides) -> None:
        self._loop._combined_loader = None  # Lightning's Tuner may have left its own.
        connector = self._trainer._checkpoint_connector
        overrides.wrap(connector, "_restore_modules_and_callbacks", self._put_loading_off)
        overrides.set(connector, "restore_optimizers_and_schedulers", self._put_optimizers_off)
        overrides.wrap(self._trainer, "_run_sanity_check", self._put_sanity_check_off)
        overrides.wrap(self._loop, "on_run_start", self._start_training)
        for key, loop in self._loops.items():
            overrides.set(loop, "setup_data", partial(self._set_up_data, key))
        overrides.set(self._loop, "_load_combined_loader_states", self._before_iter)
        overrides.wrap(self._loop, "on_advance_start", self._before_pass)
        overrides.wrap(self._epoch_loop, "reset", self._reset_counters)
        overrides.wrap(self._epoch_loop, "on_run_start", self._start_pass)

    def state_dict(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        keeps_gradients = self.is_accumulating or not module.automatic_optimization
        parameters = module.named_parameters() if keeps_gradients else ()
        return {
            "random": self._random | {"now": rng.take(self._all_loaders())},
            "pass": None if self._fetcher is None else self._pass_state(),
            "has_val_loaders": self._val_loop._combined_loader is not None,
            "loaded_in_epoch": (
                self._loop._last_train_dl_reload_epoch,
                self._val_loop._last_val_dl_reload_epoch,
            ),
            "variables_at_reload": self._variables_at_reload,
            "gradients": {name: each.grad for name, each in parameters if each.grad is not None},
            "should_stop": trainer.should_stop,  # It waits there while min_epochs is not reached.
            "logged_metrics": dict(trainer._logger_connector._logged_metrics),
            "tables": list(map(_text_of, self._csv_writers())),
            "callback_metrics": dict(trainer._logger_connector._callback_metrics),
        }

    def load(self, state: Mapping[str, Any], checkpoint: dict[str, Any]) -> None:
        """It takes the loaders' states out of Lightning's checkpoint, to load them in good time."""
        self._saved, loops = state, checkpoint["loops"]
        self._own_weights = checkpoint.pop(OWN_WEIGHTS, {})
        self._is_in_first_pass = not loops["fit_loop"]["epoch_progress"]["current"]["processed"]
        self._loader_states = loops["fit_loop"]["state_dict"].pop("combined_loader", [])

    def before_loop(self) -> None:
        if self._saved and not self._saved["pass"]:
            self._forget_restart()

    def between_passes(self) -> None:
        """Put back the checkpoint's loaders, and all of one that was written at a pass's end."""
        if self._saved:
            self._repeat_reloads(self._saved)
        if not self._saved or self._saved["pass"]:
            return
        self._load_loader_states(self._loader_states)
        for loader in self._train_loaders():
            if getattr(loader, "next_iter_state", None) is not None:
                iter(loader)  # torchdata's loader first gives the rest of the pass that has ended.
        self._resume_averaging(within_pass=False)
        self._restore(self._saved)

    def end_pass(self) -> None:
        self._fetcher, self._earlier_sums = None, {}
        self._driver.variables.forget_start()
        checkpoints = self._driver.checkpoints
        if checkpoints.why_not_resumable == _RUNS_MODEL and self._loop._should_reload_train_dl:
            checkpoints.why_not_resumable = None

    def after_batch(self) -> None:
        if self._after_first_batch is None and any(self._at_start):
            self._after_first_batch = described([each.state_dict() for each in self._stateful()])
        # Lightning makes the sum behind `self.log(on_epoch=True)` when it is first logged.
        for key in self._earlier_sums.keys() & self._epoch_loop._results.keys():
            result = self._epoch_loop._results[key]
            total, samples = self._on_device(self._earlier_sums.pop(key))
            if result.meta.is_max_reduction or result.meta.is_min_reduction:
                result.value = result.meta.reduce_fx(total, result.value)
            else:
                result.value = total + result.value
            if result.meta.is_mean_reduction:
                result.cumulated_batch_size = samples + result.cumulated_batch_size

    def _pass_state(self) -> dict[str, Any]:
        results = open_sums(self._epoch_loop).items()
        sums = {key: (each.value, vars(each).get(SAMPLES)) for key, each in results}
        return {
            "fetched": self._fetcher.fetched,
            "at_start": self._at_start,
            "after_first_batch": self._after_first_batch,
            "ranks": self._trainer.world_size,
            "prefetched": getattr(self._fetcher, "batches", []),
            "accumulate": self._trainer.accumulate_grad_batches,  # A callback may set it by epoch.
            "sums": self._earlier_sums | sums,
        }

    def _put_loading_off(self, restore: Callable[..., None], *arguments: Any) -> None:
        """Hooks for the training's start may set or copy weights, so they get the first ones."""

        def put_off(load: Callable[..., Any], state: Any, **_: Any) -> Any:
            self._put_off.append(partial(load, state))
            return [], []  # No key is missing or unexpected.

        module = self._trainer.lightning_module
        with Overrides(self._driver.requirement) as overrides:
            overrides.set(module, "load_state_dict", partial(put_off, self._load_weights))
            for callback in self._trainer.callbacks:
                if is_users(callback.load_state_dict.__globals__):
                    overrides.wrap(callback, "load_state_dict", put_off)
            restore(*arguments)

    def _start_training(self, on_run_start: Callable[[], None]) -> None:
        on_run_start()
        while self._put_off:
            self._put_off.pop(0)()

    def _load_weights(self, state: Mapping[str, Any]) -> None:
        """Those of layers that training has added or wrapped wait until the variables are back."""
        keys = self._trainer.lightning_module.load_state_dict(state, strict=False)
        self._later_weights = {key: state[key] for key in getattr(keys, "unexpected_keys", ())}

    def _put_optimizers_off(self) -> None:
        """A scheduler that a hook for the start makes would set the learning rate back."""
        trainer, saved = self._trainer, self._trainer._checkpoint_connector._loaded_checkpoint
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        pairs = [*zip(trainer.optimizers, saved["optimizer_states"], strict=False)]
        pairs += zip(schedulers, saved["lr_schedulers"], strict=False)
        self._put_off += [partial(load_state, *pair) for pair in pairs]

    def _put_sanity_check_off(self, check: Callable[[], None]) -> None:
        """A resume skips it. So it waits for the snapshot, and what it changes is saved."""
        trainer = self._trainer
        if self._driver.variables.snapshot and not self._saved:
            check()
        elif trainer.enable_validation and trainer.num_sanity_val_steps:
            trainer.sanity_checking = True
            self._val_loop.setup_data()  # That still comes first, and belongs to the set-up.
            trainer.training = True
            self._sanity_check = [] if self._saved else [(check, rng.global_state())]

    def _check_sanity(self, check: Callable[[], None], random: dict[str, Any]) -> None:
        """It finds the training data not set up, as in Lightning, and its draws are undone."""
        loop, loaders, at_iter = self._loop, self._loop._combined_loader, rng.global_state()

        def set_up_data() -> None:
            """A hook asks for the number of steps. So the loaders' start is a part of the check."""
            nonlocal at_iter
            at_iter = rng.global_state()
            loop._combined_loader, loop.max_batches = loaders, max(loaders.limits)
            self._stand_ins.callback(rng.set_global_state, random)

        rng.set_global_state(random)
        with patch.multiple(loop, _combined_loader=None, setup_data=set_up_data):
            check()
        rng.set_global_state(at_iter)

    def _set_up_data(self, key: str) -> None:
        """On a resume, the loaders are first made as at the start, since the snapshot follows."""
        loop, driver = self._loops[key], self._driver
        is_first = loop._combined_loader is None
        if self._saved:
            if is_first:
                self._make_loaders_again(key, self._saved, epoch=0)
            return
        is_due = loop._should_reload_train_dl if key == _TRAIN else loop._should_reload_val_dl
        if not (is_first or is_due):
            return
        self._random[key] = rng.global_state()
        if not (self._trainer.reload_dataloaders_every_n_epochs and driver.variables.snapshot):
            self._make_loaders(key)
            return
        try:
            self._variables_at_reload[key] = driver.variables.capture()
        except Unsavable as error:
            driver.checkpoints.why_not_resumable = str(error)
        with weights_in_use(used := set[int]()):
            self._make_loaders(key)
        if not used.isdisjoint(map(id, driver.model.parameters())) and key == _TRAIN:
            driver.checkpoints.why_not_resumable = (
                driver.checkpoints.why_not_resumable or _RUNS_MODEL
            )

    def _make_loaders(self, key: str) -> None:
        with self._stand_ins if key == _TRAIN else nullcontext():
            self._stock_set_ups[key]()

    def _make_loaders_again(self, key: str, saved: Mapping[str, Any], epoch: int) -> None:
        if key in saved["random"]:
            rng.set_global_state(saved["random"][key])
        self._loops[key]._combined_loader = None
        with patch.multiple(self._loop.epoch_progress.current, processed=epoch, completed=epoch):
            self._make_loaders(key)

    def _repeat_reloads(self, saved: Mapping[str, Any]) -> None:
        """Make the checkpoint's loaders again, with the epoch and the variables of that time."""
        trainer = self._trainer
        self._variables_at_reload = dict(saved.get("variables_at_reload", {}))
        for (key, loop), epoch in zip(self._loops.items(), saved["loaded_in_epoch"], strict=True):
            is_missing = loop._combined_loader is None and saved["has_val_loaders"]
            if is_missing or epoch > 0 or key in self._variables_at_reload:
                undo = self._driver.variables.put_back(self._variables_at_reload.get(key))
                trainer.training, trainer.validating = True, key == _VAL
                self._make_loaders_again(key, saved, max(epoch, 0))
                trainer.training = True
                undo()

    def _before_iter(self) -> None:
        # A loader that is made anew for each epoch has no state to carry on.
        lasting = [] if self._trainer.reload_dataloaders_every_n_epochs else self._train_loaders()
        self._driver.watch(lasting)
        if self._sanity_check:
            self._check_sanity(*self._sanity_check.pop())
        if not self._saved:
            self._at_start = [own_state(each, may_start=False) for each in self._stateful()]
            self._after_first_batch = None
            self._random["iter"] = self._driver.begin_pass(self._train_loaders(), None).start
        elif self._saved["pass"] and self._is_in_first_pass:
            # Lightning starts the loaders now, and so would use up the pass that is to be replayed.
            lengths = map(length_of, self._train_loaders())
            stand_ins = [iter(()) if length is None else range(length) for length in lengths]
            self._stand_ins.set(self._loop._combined_loader, "_flattened", stand_ins)

    def _before_pass(self, on_advance_start: Callable[[], None]) -> None:
        self.between_passes()
        on_advance_start()

    def _reset_counters(self, reset: Callable[[], None]) -> None:
        if not self._saved:
            reset()

    def _start_pass(self, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        self._fetcher = fetcher
        if self._saved:
            on_run_start(fetcher)
            self._resume_averaging(within_pass=True)
            self._skip_batches(fetcher, self._saved)
            self._forget_restart()
            self._restore(self._saved)
            return
        if self._trainer.current_epoch > 0:  # The first pass has had its `iter` during set-up.
            self._before_iter()
        on_run_start(fetcher)
        self._random["first_batch"] = rng.take(self._train_loaders())

    def _skip_batches(self, fetcher: Any, saved: Mapping[str, Any]) -> None:
        loaders, place = self._train_loaders(), saved["pass"]
        self._at_start = place.get("at_start", [])
        first_state = self._after_first_batch = place.get("after_first_batch")
        is_static = first_state is not None and described(self._loader_states) == first_state
        knows_its_place = all(map(saves_place, loaders)) and not is_static
        self._load_loader_states(self._loader_states if knows_its_place else self._at_start)
        again = self._driver.begin_pass(loaders, saved["random"]["iter"])
        fetcher.iterator = iter(fetcher.combined_loader)
        fetcher.reset()
        # Without a length, Lightning takes one batch as it calls `iter`.
        first = {len(place["prefetched"]): saved["random"]["first_batch"]}
        is_shorter = place["ranks"] != self._trainer.world_size  # More ranks get fewer batches.
        taken = 0 if knows_its_place else place["fetched"]
        again.replay(fetcher.iterator, taken, first, may_end=is_shorter)
        fetcher.fetched = place["fetched"]
        if place["prefetched"]:
            fetcher.batches = list(place["prefetched"])
        self._trainer.accumulate_grad_batches = place["accumulate"]
        self._earlier_sums = dict(place["sums"])

    def _restore(self, saved: Mapping[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        self._saved = None
        train_epoch, val_epoch = saved["loaded_in_epoch"]
        self._loop._last_train_dl_reload_epoch = train_epoch
        self._val_loop._last_val_dl_reload_epoch = val_epoch
        for name, gradient in saved["gradients"].items():
            parameter = module.get_parameter(name)
            parameter.grad = gradient.to(parameter.device)
        for name, state in saved.get("torchmetrics", {}).items():  # Format 2 has no variables.
            vars(module.get_submodule(name)).update(self._on_device(state))
        trainer.should_stop = saved["should_stop"]
        metrics = self._on_device(saved["callback_metrics"])
        trainer._logger_connector._callback_metrics.update(metrics)
        trainer._logger_connector._logged_metrics.update(saved.get("logged_metrics", {}))
        for writer, text in zip(self._csv_writers(), saved.get("tables", ()), strict=False):
            writer.metrics[:0] = csv.DictReader(io.StringIO(text))  # Each attempt has a new file.
        self._random = dict(saved["random"])
        rng.restore(self._random.pop("now"), self._all_loaders())
        self._driver.resume_tracker()
        weights, self._own_weights = self._later_weights | self._own_weights, {}
        if weights:
            self._load_weights(weights)
        if self._later_weights:
            raise NotTheSameTrial(f"the restored model has no {min(self._later_weights)}")

    def _resume_averaging(self, *, within_pass: bool) -> None:
        """``StochasticWeightAveraging`` saves only a part of its state.

        For a model with batch norms, it adds a last pass over the data that only gathers their
        statistics. Call this when the weights are loaded, and before the modules' flags are.
        """
        from torch.nn.modules.batchnorm import _BatchNorm

        trainer, model = self._trainer, self._trainer.lightning_module
        for callback in trainer.callbacks:
            if not isinstance(callback, self._package.callbacks.StochasticWeightAveraging):
                continue
            norms = [each for each in model.modules() if isinstance(each, _BatchNorm)]
            # It puts these back when the training ends, which may be at once.
            callback.momenta = {each: each.momentum for each in norms}
            callback._accumulate_grad_batches = trainer.accumulate_grad_batches
            if within_pass:
                # This hook makes its scheduler, and knows not to average an epoch twice. In the
                # last pass it also clears the statistics, of which some have been gathered by now.
                kept = [(b, name, each.clone()) for b in norms for name, each in b.named_buffers()]
                callback.on_train_epoch_start(trainer, model)
                for norm, name, values in kept:
                    norm.get_buffer(name).copy_(values)

    def _forget_restart(self) -> None:
        for loop in (self._loop, self._epoch_loop, self._val_loop):
            loop.on_iteration_done()

    def _load_loader_states(self, states: list[Any]) -> None:
        for loader, state in zip(self._stateful(), states, strict=False):
            if state is not None:
                loader.load_state_dict(copy.deepcopy(state))

    def _csv_writers(self) -> list[Any]:
        kind, trainer = self._package.loggers.CSVLogger, self._trainer
        loggers = trainer.loggers if trainer.is_global_zero else ()
        return [logger.experiment for logger in loggers if isinstance(logger, kind)]

    def _stateful(self) -> list[Any]:
        return list(filter(is_stateful, self._train_loaders()))

    def _on_device(self, value: Any) -> Any:
        return map_tensors(value, lambda tensor: tensor.to(self._trainer.strategy.root_device))

    def _train_loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def _all_loaders(self) -> list[Any]:
        val = self._val_loop._combined_loader
        return [*self._train_loaders(), *(() if val is None else val.flattened)]


def _text_of(writer: Any) -> str:
    writer.save()
    with suppress(OSError):  # Nothing is logged yet, or the file lies on a server.
        return Path(writer.metrics_file_path).read_text()
    return ""
