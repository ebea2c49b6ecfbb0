"""Saving a run at an epoch's end, and taking it up from there."""

from __future__ import annotations

import logging
import shutil
import time
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from . import generators
from .audience import Audience
from .checkpoint_files import Checkpoint, CheckpointFiles
from .optuna_link import OptunaLink
from .place import Place
from .stateful import Misfit, UserObjects
from .tally import Tally

_logger = logging.getLogger("trialyard")


class Keeper:
    def __init__(
        self,
        *,
        objects: UserObjects,
        place: Place,
        link: OptunaLink,
        tally: Tally,
        audience: Audience,
    ) -> None:
        self._objects = objects
        self._place = place
        self._link = link
        self._tally = tally
        self._audience = audience
        self._files = CheckpointFiles(place.checkpoints)
        self.loaders = generators.LoaderGenerators()

    @property
    def best_weights(self) -> Path | None:
        return self._files.best if self._objects and self._tally.stopping.best_epoch else None

    def save(self, epoch: int, *, resumable: bool) -> None:
        self.loaders.end_epoch()
        best_epoch = self._tally.stopping.best_epoch
        if not resumable and best_epoch != epoch:
            return
        state = self._state() if resumable else None
        try:
            self._files.save(epoch, best_epoch, self._objects.state_dicts(), state)
        except OSError:
            self._place.check_held()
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
            self._place.check_held()
            raise
        if checkpoint is None:
            return None
        state = checkpoint.state
        self._tally.load_state_dict(state["tally"])
        self.loaders.load_state_dict(state["loaders"])
        if self._tally.outcome is not None:
            self.loaders.catch_up_unseen()
        self._audience.load_state_dict(state["observers"])
        random_state: Mapping[str, Any] = state["random"]
        return random_state

    def _state(self) -> dict[str, Any]:
        return {
            "direction": self._tally.stopping.direction,
            "monitor": self._tally.monitor,
            "params": self._params(),
            "tally": self._tally.state_dict(),
            "observers": self._audience.state_dict(),
            "loaders": self.loaders.state_dict(),
            "random": generators.global_state(),
        }

    def _params(self) -> dict[str, str]:
        """Another trial's checkpoint can lie here: by ``dir=``, or once a backup is restored."""
        # A queued 1 comes back from the database as 1.0.
        return {
            name: repr(float(value)).removesuffix(".0") if isinstance(value, Real) else str(value)
            for name, value in self._link.params.items()
        }

    def _load_objects(self, checkpoint: Checkpoint) -> bool:
        state = checkpoint.state
        try:
            goal = (state["direction"], state["monitor"])
            if goal != (self._tally.stopping.direction, self._tally.monitor):
                raise Misfit("its goal was to {} {}".format(*goal))
            for name, value in self._params().items():
                if state["params"].get(name, value) != value:
                    raise Misfit(f"it was trained with {name}={state['params'][name]}")
            self._objects.load(checkpoint.weights)
        except Misfit as misfit:
            _logger.warning(
                "The checkpoint in %s no longer fits (%s). Starting again from epoch 1.%s",
                self._place.records,
                misfit,
                self._set_aside(),
            )
            return False
        return True

    def _set_aside(self) -> str:
        if not self._place.was_chosen:
            return ""
        # It may be another run's only copy, in a folder named by mistake.
        aside = self._place.records / f"set-aside-{time.time_ns()}"
        shutil.move(self._place.checkpoints, aside)
        self._place.checkpoints.mkdir()
        return f" The old files are in {aside}."
