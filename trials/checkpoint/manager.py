"""The checkpoint manager: when a run is saved, what is saved with it, and resuming from there.

Writing to a disk would take a good part of a very short epoch. So by default, a small checkpoint
that comes within ``HOLD_SECONDS`` of the last write is held in memory, where the next one replaces
it. It is written when the run is paused, interrupted or ends. Only a process that is killed loses
it, and with it at most that much training, beside the epoch under way.

For the same reason, a run that is paused within its first ``HOLD_SECONDS`` does not wait for the
disk. If a power cut damages that checkpoint, its checksums show it, and the run starts again.
"""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Protocol

from ...storage import trial_folders
from ...storage.attrs import Outcome
from ...storage.files import retried
from ...storage.trial_folders import Position
from ..context import Interrupted, TrialContext, current_context
from ..introspection import is_tensor, is_users
from ..paths import RunPaths
from ..result import RunResult
from ..snapshot import Unsavable
from ..state import EpochState, RunState
from ..weights_only import cpu_copy
from . import rng
from .best_weights import TrainableOnly, sample
from .frames import calls_leading_here
from .objects import Stateful, UserAttrs
from .returned_score import scores_afterwards
from .store import Checkpoint, CheckpointMismatch, CheckpointStore, NotTheSameTrial
from .variables import Variables

_SAME_ON_ALL_RANKS = ("tally", "observers", "direction", "monitor", "params", "place")

HOLD_SECONDS = 2.0
MAX_RESTARTS = 3
SLOW_SHARE = 0.1
_SLOW = (
    "Saving checkpoints takes %.0f%% of this trial's time. Save less often, as with "
    "checkpoint_every='10m'; leave frozen weights out, with fit's checkpoint='trainable'; or put "
    "--dir on a faster disk."
)
_LOSES_EPOCH = "An interruption costs this trial its epoch under way. %s"
_NOT_RESUMABLE = (
    "This trial is not resumable: it is never paused, and an interruption makes it start again. %s"
)

_logger = logging.getLogger("trialyard")


class Content(Protocol):
    """What a driver saves: the objects in ``checkpoint=``, or a framework's own files."""

    has_weights: bool

    def save(self, checkpoint: Checkpoint) -> None:
        """Write the weights, at least if it is the best; and other files into its folder.

        Every rank calls this. Only rank 0 may write the weights.
        """

    def load(self, checkpoint: Checkpoint) -> None:
        """Raises ``CheckpointMismatch``, with nothing changed, if it is not this run's."""


@dataclass(frozen=True)
class Interval:
    """``checkpoint_every``: a number of epochs, or a time."""

    epochs: int | None = None
    seconds: float = math.inf
    may_hold: bool = False
    """Whether a checkpoint may wait in memory."""


class CheckpointManager:
    _has_said_it_is_slow = False  # Once in each process, and not for each of its trials.

    def __init__(
        self,
        content: Content,
        parts: Mapping[str, Stateful],
        state: RunState,
        paths: RunPaths,
        context: TrialContext,
        trial: Any,
        every: Interval,
        resumes_steps: bool,
    ) -> None:
        self.loaders = rng.LoaderGenerators()
        self.data_variables = Variables()
        """For a driver that replays its data apart from all else."""
        self.variables = Variables(self.data_variables, is_main=True)
        self._variables = {"variables": self.variables, "data_variables": self.data_variables}
        self.why_not_resumable: str | None = None
        """For a driver that knows it in advance."""
        self._unsavable: str | None = None
        self._held: list[Checkpoint] = []  # The newest, and before it the best ones.
        self._told: set[tuple[str, bool]] = set()
        self._has_failed_check = False
        self._evaluated_samples: list[list[float]] | None = None
        self.resumed: Checkpoint | None = None
        """The one that the run was restored from."""
        self.due_at = math.inf
        """When the next save is due by the clock."""
        self._content, self._state, self._paths, self._trial = content, state, paths, trial
        # These keys are part of the format.
        self._parts: dict[str, Stateful] = {"tally": state, "loaders": self.loaders, **parts}
        self._user_attrs = UserAttrs(trial, context)
        self._parts["user_attrs"] = self._user_attrs
        self._context, self._ranks = context, context.ranks
        self._every, self._resumes_steps = every, resumes_steps
        self._store = CheckpointStore(paths.checkpoints, paths.trial)
        self._saved_at = Position(0)
        self._began = self._written_at = time.monotonic()
        self._saving_seconds = 0.0
        # A call's number names its folder, but code that skips a call shifts the later numbers.
        calls = calls_leading_here(is_users) if context.objective else ()
        self._place = repr([*calls, *(run.done for run in context.runs if run.is_open)])

    @property
    def best_weights(self) -> Path | None:
        has_best = self._content.has_weights and self._state.stopping.best_epoch
        return self._store.best if has_best else None

    def epoch_as_best(self) -> Callable[[int], bool]:
        """For ``RunWeights``. It holds on to the store alone, and so not to the model."""
        store = self._store
        return lambda epoch: store.take_as_best(Position(epoch))

    def follow_weights(
        self, models: Mapping[str, Stateful], caller: FrameType, loop_line: int | None
    ) -> None:
        """After the run's end, the objective may score these itself."""
        store, position = self._store, Position(self._state.done, 1)

        def take_present() -> bool:
            return store.keep_evaluated({n: m.state_dict() for n, m in models.items()}, position)()

        modules = [each.model if type(each) is TrainableOnly else each for each in models.values()]
        may_follow = self.best_weights and self._context.info and not self._ranks.rank
        if may_follow and scores_afterwards(caller, loop_line, modules):
            self._context.take_present = take_present

    def keep_evaluated(
        self, weights: Callable[[], Mapping[str, Any]], results: list[float]
    ) -> None:
        """The objective may return one of the results that these have got after the run's end."""
        context, state = self._context, self._state
        is_after = current_context() is context and context.runs[-1] is state
        is_after &= bool(context.weights) and context.weights[-1].run is state
        if is_after and results and state.stopping.best not in results and not self._ranks.rank:
            evaluated, now = context.weights[-1].evaluated, weights()
            samples = [sample(each) for each in now.values() if is_tensor(each)]
            if samples != self._evaluated_samples:  # Predicting in chunks writes them only once.
                position = Position(state.done, len(evaluated) + 1)
                with self._fenced():
                    evaluated.append(([], self._store.keep_evaluated({"model": now}, position)))
            evaluated[-1][0].extend(results)
            self._evaluated_samples = samples

    def end_epoch(self, epoch: int, *, resumable: bool) -> None:
        self.loaders.end_epoch()
        is_best = self._state.stopping.best_epoch == epoch
        if self._every.epochs:
            is_due = epoch % self._every.epochs == 0
        else:  # Beside the best weights, the rest costs next to nothing.
            is_due = is_best or self._ranks.share(lambda: time.monotonic() >= self.due_at)
        resumable &= is_due or self._state.outcome is not None
        is_best |= self._returned_epoch() == epoch
        if resumable or is_best:
            state = self._own_state(None) if resumable else None
            if state is not None or (is_best and self._content.has_weights):
                is_soon = time.monotonic() < self._written_at + HOLD_SECONDS
                goes_on = state is not None and self._state.outcome is None
                self._write(Position(epoch), state, self._every.may_hold and is_soon and goes_on)

    def save(self, epoch: EpochState | None) -> None:
        """After a step of this epoch; or, with ``None``, between two epochs."""
        position = Position(self._state.done, epoch.steps_done if epoch else 0)
        if position > self._saved_at and (state := self._own_state(epoch)):
            self._write(position, state)
        self.flush()

    def flush(self) -> None:
        """Write what is held in memory."""
        held, self._held = self._held, []
        sync = self._state.elapsed_seconds >= HOLD_SECONDS or self._state.outcome is not None
        for checkpoint in held:
            with self._fenced():
                self._paths.check_held()
                self._store.commit(checkpoint, sync=sync)
            self._written_at = time.monotonic()

    def restore(self, end_set_up: Callable[[Checkpoint | None], None]) -> bool:
        """Load the newest checkpoint that is whole and fits. Returns whether there was one.

        ``end_set_up`` is called before anything is loaded. Rank 0's is shown the checkpoint.
        """
        self._user_attrs.end_set_up()
        with self._fenced():
            if self._ranks.rank:
                end_set_up(None)
            checkpoint = self._ranks.share(lambda: self._restore_content(end_set_up))
            if checkpoint is not None and checkpoint.state is not None:
                checkpoint = replace(checkpoint, state=self._state_of_rank(checkpoint.state))
                if self._ranks.rank:
                    self._load(checkpoint)
            if self._context.files:
                self._context.files.finish(has_resumed=checkpoint is not None)
        self._began = self._written_at = time.monotonic()
        self.due_at = self._began + self._every.seconds
        if checkpoint is None:
            return False
        self.resumed, self._saved_at = checkpoint, checkpoint.position
        self._context.drawn |= dict.fromkeys((checkpoint.state or {}).get("params", ()))
        self.data_variables.load_start()
        self.variables.load_files_and_clocks()
        for key in self._parts:
            self._restore_part(key)
        if self._state.outcome is not None:
            self.loaders.catch_up_unseen()
        return True

    def restore_random_state(self) -> None:
        """Last of all, since observers and the sampler may draw numbers as a run starts."""
        if self.resumed and self.resumed.state:
            rng.set_global_state(self.resumed.state["random"])

    def restore_epoch(self, epoch: EpochState) -> None:
        """For a checkpoint within an epoch, once the driver has come to its step again."""
        assert self.resumed and self.resumed.state
        epoch.load_state_dict(self.resumed.state["epoch"])
        for key in ("observers", "user_attrs"):  # The epoch has begun a second time.
            self._restore_part(key)
        self.restore_random_state()
        self.due_at = time.monotonic() + self._every.seconds

    def start_again(self, mismatch: CheckpointMismatch) -> NoReturn:
        """For a mismatch that shows only once the checkpoint has been loaded in part."""
        self._explain(mismatch)
        self._store.go_back_to(None)
        if self._paths.in_runner:
            raise Interrupted from None
        raise RuntimeError(f"The checkpoint no longer fits ({mismatch}). Run this again.") from None

    def _restore_content(
        self, end_set_up: Callable[[Checkpoint | None], None]
    ) -> Checkpoint | None:
        if reason := self._store.restarts()[1]:
            self._count_restart(reason)
        end_set_up(checkpoint := self._store.latest())
        if checkpoint is not None and not self._load_content(checkpoint):
            checkpoint = None
        retried(lambda: self._store.go_back_to(checkpoint))
        return checkpoint

    def _state_of_rank(self, state: dict[str, Any]) -> dict[str, Any]:
        """Rank 0's, with this rank's own generators and place in the data."""
        others, rank = state.get("ranks", []), self._ranks.rank
        if len(others) + 1 == self._ranks.size:
            return state | others[rank - 1] if rank else state
        if not rank:
            _logger.warning(
                "Warning: the checkpoint was saved by %d process(es), and %d go on from it. "
                "Their batches and random numbers differ, so the resume is not exact.",
                *(len(others) + 1, self._ranks.size),
            )
        return state

    def _restore_part(self, key: str) -> None:
        if self.resumed and self.resumed.state and self.resumed.state.get(key) is not None:
            self._parts[key].load_state_dict(self.resumed.state[key])

    def _write(self, position: Position, state: dict[str, Any] | None, hold: bool = False) -> None:
        began = time.monotonic()
        best_epoch = self._state.stopping.best_epoch if self._content.has_weights else None
        checkpoint = Checkpoint(
            position=position,
            base=self._store.folder,
            best_epoch=best_epoch,
            returned_epoch=self._returned_epoch(),
            state=state,
            is_held=hold,
        )
        with self._fenced():
            self._paths.check_held()
            self._content.save(checkpoint)
            if state is not None and self._ranks.size > 1:  # It also waits for their files.
                own = {key: part for key, part in state.items() if key not in _SAME_ON_ALL_RANKS}
                # A tensor on this rank's GPU would be made again there, by rank 0.
                state["ranks"] = self._ranks.gather(cpu_copy(own) if self._ranks.rank else {})[1:]
            if state is not None:  # Of those that it replaces, only the best weights still matter.
                best = [each for each in self._held if each.position in checkpoint.bests]
                self._held = [replace(each, state=None) for each in best]
            if checkpoint.is_held:
                self._held.append(replace(checkpoint, state=cpu_copy(state)))
            else:
                self.flush()
                self._ranks.share(lambda: self._store.commit(checkpoint))  # The others wait for it.
                self._written_at = time.monotonic()
        now, self._state.is_held = time.monotonic(), checkpoint.is_held
        if state is not None:
            self._saved_at, self.due_at = position, now + self._every.seconds
        self._saving_seconds += 0 if checkpoint.is_held else now - began
        is_slow = self._saving_seconds > max(SLOW_SHARE * (now - self._began), 1)
        if is_slow and not (self._has_said_it_is_slow or self._ranks.rank):
            CheckpointManager._has_said_it_is_slow = True
            _logger.warning(_SLOW, 100 * self._saving_seconds / (now - self._began))

    def _returned_epoch(self) -> int | None:
        return self._state.returned_best[0] if self._state.returned_best else None

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._paths.check_held()  # If the folder was taken over, that is the cause.
            raise

    def close(self, ending: RunResult | None) -> None:
        for variables in self._variables.values():
            variables.close()
        if ending and ending.outcome is Outcome.PRUNED:
            self._context.unwritten += [partial(self._store.commit, each) for each in self._held]
            self._context.unwritten.append(self._store.sync_best)
            self._held = []
        with suppress(Interrupted):  # A later attempt has the folder.
            self.flush()
        if ending and not ending.failed and ending.outcome is not Outcome.PRUNED:
            self._store.sync_best()
        if ending and not (ending.failed or self._paths.in_runner or self._paths.user_dir):
            trial_folders.drop_resume_files(self._paths.records)

    def _own_state(self, epoch: EpochState | None) -> dict[str, Any] | None:
        """``None`` if the loop carries something that can't be saved, on any rank."""
        reason, variables = self.why_not_resumable, {}
        try:
            variables = {key: each.state_dict() for key, each in self._variables.items()}
        except Unsavable as error:
            reason = str(error)
        if self._ranks.size > 1:
            reason = next(filter(None, self._ranks.all_gather(reason)), None)
        if reason and epoch:
            self.due_at = math.inf  # The end of the epoch may do better.
        if not (epoch or self._state.outcome):
            self._state.can_pause = reason is None and not self._has_failed_check
        if reason != self._unsavable and not (self._ranks.rank or self._state.outcome):
            self._note_unsavable(reason, is_within_epoch=epoch is not None)
        if reason:
            return None
        return {key: part.state_dict() for key, part in self._parts.items()} | {
            **variables,
            "direction": self._state.stopping.direction,
            "monitor": self._state.monitor,
            "params": self._params(),
            "place": self._place,
            "epoch": epoch and epoch.state_dict(),
            "random": rng.global_state(),
        }

    def _note_unsavable(self, reason: str | None, *, is_within_epoch: bool) -> None:
        if not is_within_epoch:
            self._unsavable = reason
            with self._fenced():
                retried(lambda: self._store.note_restarts(self._store.restarts()[0], reason))
        may_resume = self._paths.in_runner or self._paths.user_dir
        if reason and may_resume and (reason, is_within_epoch) not in self._told:
            self._told.add((reason, is_within_epoch))
            _logger.warning(_LOSES_EPOCH if is_within_epoch else _NOT_RESUMABLE, reason)

    def _count_restart(self, reason: str) -> None:
        count = self._store.restarts()[0] + 1 if self._paths.in_runner else 0
        retried(lambda: self._store.note_restarts(count % (MAX_RESTARTS + 1), None))
        if count > MAX_RESTARTS:
            raise RuntimeError(
                f"This trial can't resume, and has started again {MAX_RESTARTS} times. {reason}"
            )

    def _params(self) -> dict[str, str]:
        """Another trial's checkpoint can lie here: by ``dir=``, or once a backup is restored."""
        return {name: _as_text(value) for name, value in getattr(self._trial, "params", {}).items()}

    def _load_content(self, checkpoint: Checkpoint) -> bool:
        state = checkpoint.state or {}
        try:
            goal = (state["direction"], state["monitor"])
            if goal != (self._state.stopping.direction, self._state.monitor):
                raise CheckpointMismatch("its goal was to {} {}".format(*goal))
            for name, value in self._params().items():
                if state["params"].get(name, value) != value:
                    raise CheckpointMismatch(f"it was trained with {name}={state['params'][name]}")
            if state.get("place", self._place) != self._place:
                raise CheckpointMismatch("it was saved by another call in the objective")
            if self._context.why_start_again:
                raise NotTheSameTrial(self._context.why_start_again)
            if self.why_not_resumable:
                raise CheckpointMismatch(self.why_not_resumable)
            if checkpoint.position.step and not self._resumes_steps:
                raise CheckpointMismatch("it lies within an epoch, and resume_steps is off")
            self._load(checkpoint)
        except CheckpointMismatch as mismatch:
            for variables in self._variables.values():
                variables.expect(None)
            self._explain(mismatch)
            return False
        return True

    def _load(self, checkpoint: Checkpoint) -> None:
        for key, variables in self._variables.items():
            variables.expect((checkpoint.state or {}).get(key))
        # The variables come first: the loop may have added layers, or groups to an optimizer.
        undo = self.variables.load_start()
        try:
            self._content.load(checkpoint)
        except CheckpointMismatch:
            undo()
            self.variables.forget_start()
            raise

    def _explain(self, mismatch: CheckpointMismatch) -> None:
        if isinstance(mismatch, NotTheSameTrial):
            self._state.can_pause, self._has_failed_check = False, True
            self._context.stop_pausing(f"a trial could not resume, since {mismatch}")
            self._count_restart(f"The cause is that {mismatch}.")
        _logger.warning(
            "The checkpoint in %s no longer fits (%s). Starting again from epoch 1. "
            "The old files are in %s.",
            *(self._paths.records, mismatch, self._store.aside),
        )


def _as_text(value: Any) -> str:
    """The same in every process. A queued 1 comes back from the database as 1.0."""
    if isinstance(value, Real):
        return repr(float(value)).removesuffix(".0")
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
