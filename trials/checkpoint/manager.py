"""The checkpoint manager: when a run is saved, what is saved with it, and resuming from there."""

from __future__ import annotations

import logging
import shutil
import time
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

from ...storage.files import trial_folders
from ...storage.files.checkpoint_names import Position
from ..ending import Ending
from ..paths import RunPaths
from ..reporter import TrialReporter
from ..state import RunState
from . import rng
from .objects import CheckpointMismatch, Stateful
from .store import Checkpoint, CheckpointStore

_logger = logging.getLogger("trialyard")


class Content(Protocol):
    """What a driver saves: the objects in ``checkpoint=``, or a framework's own files."""

    has_weights: bool

    def save(self, checkpoint: Checkpoint) -> None:
        """Write the weights, at least if it is the best; and other files into its folder."""

    def load(self, checkpoint: Checkpoint) -> None:
        """Raises ``CheckpointMismatch``, with nothing changed, if it is not this run's."""


class CheckpointManager:
    def __init__(
        self,
        content: Content,
        parts: Mapping[str, Stateful],
        state: RunState,
        paths: RunPaths,
        reporter: TrialReporter,
        every: int,
    ) -> None:
        self.loaders = rng.LoaderGenerators()
        self._content, self._state, self._paths, self._reporter = content, state, paths, reporter
        # These keys are part of the format.
        self._parts: dict[str, Stateful] = {"tally": state, "loaders": self.loaders, **parts}
        self._every = every
        self._store = CheckpointStore(paths.checkpoints)
        self._random_state: Mapping[str, Any] | None = None

    @property
    def best_weights(self) -> Path | None:
        has_best = self._content.has_weights and self._state.stopping.best_epoch
        return self._store.best if has_best else None

    def end_epoch(self, epoch: int, *, resumable: bool) -> None:
        self.loaders.end_epoch()
        resumable &= self._state.outcome is not None or epoch % self._every == 0
        if resumable or self._state.stopping.best_epoch == epoch:
            self.save(Position(epoch), resumable=resumable)

    def save(self, position: Position, *, resumable: bool = True) -> None:
        checkpoint = Checkpoint(
            position=position,
            base=self._store.folder,
            best_epoch=self._state.stopping.best_epoch,
            state=self._own_state() if resumable else None,
        )
        try:
            self._content.save(checkpoint)
            self._store.commit(checkpoint)
        except OSError:
            self._paths.check_held()
            raise

    def restore(self) -> bool:
        """Load the newest checkpoint that is whole and fits. Returns whether there was one."""
        try:
            checkpoint = self._store.latest()
            if checkpoint is not None and not self._load_content(checkpoint):
                checkpoint = None
            self._store.discard_after(checkpoint)
        except OSError:
            self._paths.check_held()
            raise
        if checkpoint is None or checkpoint.state is None:
            return False
        for key, part in self._parts.items():
            if checkpoint.state.get(key) is not None:
                part.load_state_dict(checkpoint.state[key])
        if self._state.outcome is not None:
            self.loaders.catch_up_unseen()
        self._random_state = checkpoint.state["random"]
        return True

    def restore_random_state(self) -> None:
        """Last of all, since observers and the sampler may draw numbers as a run starts."""
        if self._random_state is not None:
            rng.set_global_state(self._random_state)

    def close(self, ending: Ending | None) -> None:
        if ending is not None and not (self._paths.in_runner or self._paths.user_dir):
            trial_folders.drop_resume_files(self._paths.records)

    def _own_state(self) -> dict[str, Any]:
        return {key: part.state_dict() for key, part in self._parts.items()} | {
            "direction": self._state.stopping.direction,
            "monitor": self._state.monitor,
            "params": self._params(),
            "random": rng.global_state(),
        }

    def _params(self) -> dict[str, str]:
        """Another trial's checkpoint can lie here: by ``dir=``, or once a backup is restored."""
        # A queued 1 comes back from the database as 1.0.
        return {
            name: repr(float(value)).removesuffix(".0") if isinstance(value, Real) else str(value)
            for name, value in self._reporter.params.items()
        }

    def _load_content(self, checkpoint: Checkpoint) -> bool:
        state = checkpoint.state or {}
        try:
            goal = (state["direction"], state["monitor"])
            if goal != (self._state.stopping.direction, self._state.monitor):
                raise CheckpointMismatch("its goal was to {} {}".format(*goal))
            for name, value in self._params().items():
                if state["params"].get(name, value) != value:
                    raise CheckpointMismatch(f"it was trained with {name}={state['params'][name]}")
            self._content.load(checkpoint)
        except CheckpointMismatch as mismatch:
            _logger.warning(
                "The checkpoint in %s no longer fits (%s). Starting again from epoch 1.%s",
                self._paths.records,
                mismatch,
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
