"""Resuming a Transformers trainer exactly where it was, also within a pass over the data.

By itself, the Trainer fetches its first batches before it restores the random generators, which
changes what a collator masks. It also loses its place in data without a length after the first
pass, and forgets the patience of early stopping. So the pass is replayed here, as ``fit`` does it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..checkpoint import rng
from ..checkpoint.iterators import skip
from ..weights_only import from_plain, to_plain
from .driver import Driver, data_ended
from .overrides import Overrides


class TransformersResume:
    def __init__(self, trainer: Any, driver: Driver) -> None:
        self.batches_taken = 0
        """In the pass under way."""
        self._trainer, self._driver = trainer, driver
        self._passes_done = 0
        self._pass_start: dict[str, Any] | None = None  # The random state then.
        self._last_fetch: dict[str, Any] | None = None
        self._saved: Mapping[str, Any] | None = None  # Until the trainer has come back to it.

    def install(self, overrides: Overrides) -> None:
        trainer = self._trainer
        overrides.wrap(trainer, "_run_epoch", self._run_pass)
        overrides.wrap(trainer, "get_batch_samples", self._fetch)
        if self._saved is None:
            return
        self._load_callbacks(json.loads(self._saved["callbacks"]))
        overrides.wrap(trainer, "_init_training_state", self._position)
        overrides.wrap(trainer.callback_handler, "on_train_begin", self._begin)
        overrides.set(trainer, "get_resumed_dataloader", lambda loader, batches: loader)
        overrides.disable(trainer, "_load_rng_state")
        overrides.disable(trainer, "_load_callback_state")
        overrides.set(trainer.args, "eval_on_start", False)
        overrides.set(trainer.args, "ignore_data_skip", False)

    def state_dict(self) -> dict[str, Any]:
        callbacks = [(type(each).__name__, each.state()) for each in self._stateful_callbacks()]
        plain, recipe = to_plain(
            {
                "passes_done": self._passes_done,
                "batches_taken": self.batches_taken,
                "pass_start": self._pass_start,
                "last_fetch": self._last_fetch,
                "now": rng.take(self._loaders()),
                "callbacks": json.dumps(callbacks),
            }
        )
        return {"state": plain, "recipe": recipe}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = from_plain(state["state"], state["recipe"])

    def _position(self, init: Callable[..., Any], *arguments: Any) -> tuple[int, int]:
        assert self._saved is not None
        init(*arguments)
        return self._saved["passes_done"], self._saved["batches_taken"]

    def _begin(self, on_train_begin: Callable[..., Any], *arguments: Any) -> Any:
        control = on_train_begin(*arguments)
        if self._saved and not self._saved["batches_taken"]:
            self._restore(self._saved)
        return control

    def _run_pass(self, run_epoch: Callable[..., None], **arguments: Any) -> None:
        self._passes_done = arguments["epoch"]
        self._driver.begin_pass(self._loaders(), is_replayed=self._saved is not None)
        if self._saved:
            self._driver.variables.load_start()
            rng.restore(self._saved["pass_start"], self._loaders())
        self._pass_start = rng.take(self._loaders())
        run_epoch(**arguments)
        self._passes_done, self.batches_taken = arguments["epoch"] + 1, 0
        self._pass_start = self._last_fetch = None
        self._driver.variables.forget_start()

    def _fetch(
        self, fetch: Callable[..., Any], iterator: Iterator[Any], count: int, *others: Any
    ) -> Any:
        if self._saved:
            self._skip_batches(iterator, self._saved)
        before = {"random": rng.global_state(), "after": self.batches_taken}
        fetched = fetch(iterator, count, *others)
        if fetched[0]:
            self._last_fetch = before
            self.batches_taken += len(fetched[0])
        return fetched

    def _skip_batches(self, iterator: Iterator[Any], saved: Mapping[str, Any]) -> None:
        self._last_fetch = last = saved["last_fetch"]
        # The loader keeps one batch ahead, so the next one was made during the last fetch.
        self.batches_taken = skip(iterator, saved["batches_taken"], {last["after"]: last["random"]})
        if self.batches_taken < saved["batches_taken"]:
            raise data_ended(self.batches_taken, saved["batches_taken"])
        self._restore(saved)

    def _restore(self, saved: Mapping[str, Any]) -> None:
        self._saved = None
        rng.restore(saved["now"], self._loaders())
        self._driver.resume_tracker()

    def _load_callbacks(self, saved: list[Any]) -> None:
        """In place, since the user may hold on to them."""
        with_arguments = self._trainer.args.restore_callback_states_from_checkpoint
        for callback in self._stateful_callbacks():
            names = [name for name, _ in saved]
            if type(callback).__name__ in names:
                _, state = saved.pop(names.index(type(callback).__name__))
                if with_arguments:
                    vars(callback).update(vars(type(callback)(**state.get("args", {}))))
                for name, value in state.get("attributes", {}).items():
                    setattr(callback, name, value)

    def _stateful_callbacks(self) -> list[Any]:
        from transformers.trainer_callback import ExportableState

        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def _loaders(self) -> list[Any]:
        return [self._trainer.callback_handler.train_dataloader]
