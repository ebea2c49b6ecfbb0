"""Saving a run at an epoch's end, and taking it up from there."""

from __future__ import annotations

import logging
import shutil
import time
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from ..observer_list import ObserverList
from ..paths import RunPaths
from ..reporter import TrialReporter
from ..state import RunState
from . import rng
from .objects import CheckpointMismatch, UserObjects
from .store import Checkpoint, CheckpointFiles

_logger = logging.getLogger("trialyard")


class CheckpointManager:
    def __init__(
        self,
        *,
        objects: UserObjects,
        place: RunPaths,
        reporter: TrialReporter,
        run_state: RunState,
        observers: ObserverList,
    ) -> None:
        self._objects = objects
        self._paths = place
        self._reporter = reporter
        self._run_state = run_state
        self._observers = observers
        self._files = CheckpointFiles(place.checkpoints)
        self.loaders = rng.LoaderGenerators()

    @property
    def best_weights(self) -> Path | None:
        return self._files.best if self._objects and self._run_state.stopping.best_epoch else None

    def save(self, epoch: int, *, resumable: bool) -> None:
        self.loaders.end_epoch()
        best_epoch = self._run_state.stopping.best_epoch
        if not resumable and best_epoch != epoch:
            return
        state = self._state() if resumable else None
        try:
            self._files.save(epoch, best_epoch, self._objects.state_dicts(), state)
        except OSError:
            self._paths.check_held()
            raise

    def restore(self) -> Mapping[str, Any] | None:
        """Load the newest checkpoint that is whole and fits.

        Returns the state of the global generators, for the caller to set last.
        """
        try:
            checkpoint = self._files.newest()
            if checkpoint is not None and not self._load_objects(checkpoint):
                checkpoint = None
            self._files.go_back_to(checkpoint)
        except OSError:
            self._paths.check_held()
            raise
        if checkpoint is None:
            return None
        state = checkpoint.state
        self._run_state.load_state_dict(state["tally"])
        self.loaders.load_state_dict(state["loaders"])
        if self._run_state.outcome is not None:
            self.loaders.catch_up_unseen()
        self._observers.load_state_dict(state["observers"])
        random_state: Mapping[str, Any] = state["random"]
        return random_state

    def _state(self) -> dict[str, Any]:
        return {
            "direction": self._run_state.stopping.direction,
            "monitor": self._run_state.monitor,
            "params": self._params(),
            "tally": self._run_state.state_dict(),
            "observers": self._observers.state_dict(),
            "loaders": self.loaders.state_dict(),
            "random": rng.global_state(),
        }

    def _params(self) -> dict[str, str]:
        """Another trial's checkpoint can lie here: by ``dir=``, or once a backup is restored."""
        # A queued 1 comes back from the database as 1.0.
        return {
            name: repr(float(value)).removesuffix(".0") if isinstance(value, Real) else str(value)
            for name, value in self._reporter.params.items()
        }

    def _load_objects(self, checkpoint: Checkpoint) -> bool:
        state = checkpoint.state
        try:
            goal = (state["direction"], state["monitor"])
            if goal != (self._run_state.stopping.direction, self._run_state.monitor):
                raise CheckpointMismatch("its goal was to {} {}".format(*goal))
            for name, value in self._params().items():
                if state["params"].get(name, value) != value:
                    raise CheckpointMismatch(f"it was trained with {name}={state['params'][name]}")
            self._objects.load(checkpoint.weights)
        except CheckpointMismatch as misfit:
            _logger.warning(
                "The checkpoint in %s no longer fits (%s). Starting again from epoch 1.%s",
                self._paths.records,
                misfit,
                self._set_aside(),
            )
            return False
        return True

    def _set_aside(self) -> str:
        if not self._paths.user_dir:
            return ""
        # It may be another run's only copy, in a folder named by mistake.
        aside = self._paths.records / f"set-aside-{time.time_ns()}"
        shutil.move(self._paths.checkpoints, aside)
        self._paths.checkpoints.mkdir()
        return f" The old files are in {aside}."
