"""What the drivers of all frameworks share: turning a trainer's steps into the tracker's events.

The tracker's epoch is the interval between two validations. It ends at a *step boundary*: a moment
between two steps at which the framework has done all that belongs to the first, including its
validation, its schedulers and the user's callbacks. Checkpoints are only written there, so a
resumed trainer has nothing to make up for and nothing to repeat.
"""

from __future__ import annotations

import hashlib
import math
import os
import weakref
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack
from unittest.mock import patch

from ...storage.attrs import Outcome
from ..checkpoint import rng
from ..checkpoint.manager import CheckpointManager
from ..checkpoint.objects import ModuleFlags, learning_rates
from ..checkpoint.store import Checkpoint, CheckpointMismatch
from ..context import Decision
from ..early_stopping import monitored_direction
from ..introspection import is_stateful, is_users_class, module_of
from ..metrics import to_scalar
from ..object_state import Variable
from ..place_in_data import LoaderPass
from ..result import Refusal, RunResult
from ..run_factory import RunOptions, open_tracker
from ..state import StepPlan
from ..tracker import raise_for_decision

if TYPE_CHECKING:
    import torch
    from optuna.trial import BaseTrial

WeightsOf = Callable[[Any], Mapping[str, Any]]
"""Gives the state dict of a trainer's model."""
TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "transformers.", "trialyard.")


@dataclass(frozen=True, kw_only=True)
class ValidationPlan:
    """When a trainer is expected to validate. This serves the display, and never ends a training.

    All is in the tracker's steps. An interval is the steps from one validation to the next.
    """

    total: int | None
    """``None`` if the length of the training is unknown."""
    every: int | None
    """``None`` if it goes by the clock, or by passes of unknown length."""
    steps: Sequence[int] = ()
    """Those after which it validates."""

    def interval_after(self, step: int) -> int | None:
        """The length of the interval that begins after this step."""
        later = self.steps[bisect(self.steps, step) :]
        end = later[0] if later else self.total
        return self.every and (max(end - step, 1) if end else self.every)

    def intervals_after(self, step: int, last_interval: int | None = None) -> int | None:
        """How many follow this step. The last one may end without a validation."""
        if self.total is None:
            return None
        if step >= self.total:
            return 0
        if not self.every:
            return math.ceil((self.total - step) / last_interval) if last_interval else None
        return bisect(self.steps, self.total - 1) - bisect(self.steps, step) + 1


class Driver(ABC):
    """It is also the checkpoints' ``Content``, and a part of their state."""

    framework: str
    """The key of that part, and the name of the folder for the framework's own output."""
    requirement: str
    how_to_log: str
    has_weights = True

    def __init__(
        self,
        trial: BaseTrial | None,
        *,
        monitor: str,
        epochs: int,
        limits: list[float | None],
        **options: Unpack[RunOptions],
    ) -> None:
        """``epochs`` is a first guess. ``limits`` are the trainer's settings for when it ends."""
        if not isinstance(monitor, str) or not monitor:
            raise TypeError(f"monitor= takes the name of a logged metric, not {monitor!r}.")
        self.monitor, self._is_trial = monitor, trial is not None
        self.resumed: Checkpoint | None = None
        self.names_seen: set[str] = set()
        self.why_no_validation: str | None = None
        """Set where it is known in advance. The error waits for the names that one step logs."""
        self._decision = Decision.CONTINUE
        self._plan = ValidationPlan(total=None, every=None)
        self._limits, self._first_guess = limits, epochs
        self._has_plateaued = False
        self._groups: list[Any] | None = None
        self._flags = ModuleFlags({})
        self._saved_flags: Mapping[str, Any] = {}
        self._shapes_at_start = _shapes(self.model)
        self._random_at_start = rng.global_state()
        options["direction"] = monitored_direction(trial, options.get("direction"), monitor)
        self.tracker = open_tracker(
            trial,
            epochs=epochs,
            content=self,
            parts={self.framework: self},
            resume_steps=True,
            monitor=monitor,
            **options,
        )
        assert self.tracker.checkpoints
        self.checkpoints = self.tracker.checkpoints
        self.variables = self.checkpoints.variables
        needs = self.needed_to_resume()
        if names := [n for owner, words in needs for n in words.split() if not hasattr(owner, n)]:
            self.checkpoints.why_not_resumable = (
                f"The installed version of {self.framework} lacks {', '.join(names)}. "
                f"Install {self.requirement}."
            )
        self.hides_progress_bar = (
            options.get("progress", True) or self.tracker.context.draws_progress
        )

    @property
    @abstractmethod
    def model(self) -> torch.nn.Module: ...

    @abstractmethod
    def train(self, overrides: Overrides) -> None:
        """Run the trainer. If ``has_stopped`` already, it only restores the checkpoint."""

    @abstractmethod
    def stop_training(self) -> None:
        """Have the trainer end in its regular way, without another step."""

    @abstractmethod
    def optimizers(self) -> Iterable[Any]: ...

    @abstractmethod
    def schedulers(self) -> Iterable[Any]: ...

    @abstractmethod
    def needed_to_resume(self) -> list[tuple[Any, str]]:
        """The framework's objects, each with the private names that saving and resuming use."""

    @abstractmethod
    def roots(self) -> dict[str, Any]:
        """Beside the model, what the user has given the trainer that training may change."""

    @abstractmethod
    def save(self, checkpoint: Checkpoint) -> None:
        """The only place where a driver writes files. Every rank calls it."""

    @property
    def has_stopped(self) -> bool:
        return self._decision is not Decision.CONTINUE

    def run(self) -> float:
        tracker, error = self.tracker, None
        try:
            self._decision = tracker.start()
            if self.has_stopped and self._decision is not Decision.STOP:
                raise_for_decision(self._decision, tracker)
            # The trainer's set-up may split the data at random, and must do so as it first did.
            rng.set_global_state(self._random_at_start)
            with Overrides(self.requirement) as overrides:
                self.train(overrides)
            raise_for_decision(self._decision, tracker)
            if not tracker.state.curve:
                raise self._never_validates()
            if self._has_plateaued and not tracker.state.stopping.diverged:
                tracker.result = RunResult(Outcome.PLATEAU)
        except BaseException as raised:
            error = raised
            raise
        finally:
            # The driver is in reference cycles. The model must not wait for their collection,
            # since the next trial's may not fit on the GPU beside it.
            vars(self).clear()
            tracker.close(error)
        best = tracker.state.stopping.best
        return math.nan if best is None else best

    def follow_evaluations(self, trainer: Any, weights_of: WeightsOf, *methods: str) -> None:
        """Keep the weights that these measure after the training, such as an average."""
        for name in methods if self.tracker.context.info else ():
            parts = weakref.ref(trainer), getattr(type(trainer), name), weights_of, self.checkpoints
            vars(trainer).setdefault(name, _FollowedEvaluation(*parts))

    def file_of_rank(self, checkpoint: Checkpoint) -> Path:
        """For this rank's generators and place in the data. A rank that is new reads rank 0's."""
        own = checkpoint.folder / f"trialyard-{self.tracker.ranks.rank}.pt"
        is_new = checkpoint is self.resumed and not own.exists()
        return own.with_name("trialyard-0.pt") if is_new else own

    def own_folder(self, owner: Any, chosen: str | os.PathLike[str] | None, part: str = "") -> str:
        """For logs and checkpoints, in place of the folder that ``owner`` has. No trials share it.

        A folder that the user chose gets a subfolder for the trial. ``None`` stands for the
        framework's default, which becomes ``part`` of a folder beside the trial's records.
        """
        records = self.tracker.paths.records
        # A logger that was made outside the objective comes back with the last trial's folder.
        earlier: dict[str, str | None] = vars(owner).setdefault("_trialyard_folders", {})
        chosen = None if chosen is None else earlier.get(os.fspath(chosen), os.fspath(chosen))
        if chosen is None:
            folder = str(records / self.framework / part)
        elif not self._is_trial or Path(chosen).resolve().is_relative_to(records.resolve()):
            return chosen
        else:
            if (name := self.tracker.paths.relative(records)).startswith("."):  # Outside the root.
                name = f"{records.name}-{hashlib.sha256(os.fsencode(records)).hexdigest()[:8]}"
            folder = f"{chosen.rstrip('/')}/{name}"  # It may be a URL.
        earlier[folder] = chosen
        return folder

    def set_plan(self, plan: ValidationPlan, by_steps: StepPlan | None) -> None:
        """Once the trainer is set up. With ``by_steps``, the screen shows the whole run's steps."""
        self._flags = ModuleFlags({"model": self.model})
        state = self.tracker.state
        self._plan, state.plan = plan, by_steps
        if not self.has_stopped:
            self._expect_more_after(state.done, state.global_step)
        if plan.total and plan.every and isinstance(plan.steps, range):  # They are evenly spaced.
            state.eta.steps_short = -plan.total % plan.every

    def watch(self, loaders: Sequence[Any] = ()) -> None:
        """From now on, what changes on the model and the data goes into the checkpoints."""
        if self.variables.snapshot is None:
            restored = list(filter(is_stateful, [self.model, *self.optimizers(), *loaders]))
            roots = {"model": self.model, "train": loaders, **self.roots()}
            # A loader's state lacks its dataset's attributes, and is not used beside a plain one.
            for index, loader in enumerate(filter(is_stateful, loaders)):
                dataset = getattr(loader, "dataset", None)
                if not (is_stateful(dataset) and all(map(is_stateful, loaders))):
                    roots[f"dataset {index}"] = dataset
            self.variables.watch(roots, restored)

    def note_optimizers(self, *, may_grow: bool = False) -> None:
        """As the set-up makes them. A trainer can resume only with optimizers like those."""
        self._groups = None if may_grow else self._groups_now()
        if (snapshot := self.variables.snapshot) is None:
            return
        # A scheduler that a hook makes is saved as a variable, and must not get a copy of them.
        for index, each in enumerate([*self.optimizers(), *self.schedulers()]):
            parts = [each, getattr(each, "optimizer", each), *getattr(each, "param_groups", ())]
            for depth, part in enumerate(parts):
                snapshot.name(part, f"optimizers:{index}.{depth}")

    def begin_pass(self, loaders: Sequence[Any], start: Mapping[str, Any] | None) -> LoaderPass:
        """With the ``start`` of the checkpoint's pass, the data goes back to how it was then."""
        if start:
            self.variables.load_start()
        else:
            self.variables.mark_start()
        return LoaderPass(loaders, start)

    def resume_tracker(self) -> None:
        """Call it once the trainer stands where the checkpoint was written."""
        self.variables.load_now()
        self._flags.load_state_dict(self._saved_flags)
        if self.tracker.resumed_step:
            self._begin_epoch()
            self.tracker.resume_epoch()

    def begin_step(self, batch_size: int | None) -> None:
        if self.tracker.epoch is None:
            self._begin_epoch()
        self.tracker.begin_step(batch_size)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Frameworks also log what is not one number. That is left to their own loggers."""
        for name, value in metrics.items():
            try:
                self.tracker.log({name: value})
            except TypeError:
                continue
            self.names_seen.add(name)

    def monitored(self, metrics: Mapping[str, Any]) -> float:
        if self.monitor not in metrics:
            raise Refusal(
                f"monitor={self.monitor!r} was not logged by the validation. The names seen are "
                f"{sorted({*metrics, *self.names_seen})}. Choose one that the validation logs, or "
                f"{self.how_to_log.format(name=self.monitor)}."
            )
        return float(to_scalar(f"monitor={self.monitor!r}", metrics[self.monitor]))

    def end_step(self, *, can_save: bool = True) -> None:
        """At a step boundary within an interval."""
        if self.why_no_validation:
            raise self._never_validates()
        self._check_optimizers()
        self._act_on(self.tracker.end_step(can_save))

    def end_interval(self, value: float | None, is_last: bool, cut_short: Outcome | None) -> None:
        """At a step boundary after a validation, or at the trainer's last one.

        ``is_last`` says that the trainer has reached its limit, and ``cut_short`` that a callback
        has stopped it before that.
        """
        tracker, epoch = self.tracker, self.tracker.epoch
        cut_short = None if is_last else cut_short
        self._has_plateaued = cut_short is Outcome.PLATEAU
        if epoch is None:  # The data ran out just after a validation.
            return
        if value is None and not tracker.state.curve:
            raise self._never_validates()
        tracker.count_step()
        self._check_optimizers()
        if is_last:
            tracker.state.set_epochs(epoch.number)
        else:
            step = tracker.state.global_step + epoch.step
            self._expect_more_after(epoch.number, step, epoch.step)
        tracker.state.exited_early = cut_short is not None
        self._act_on(tracker.end_epoch(value))

    def load(self, checkpoint: Checkpoint) -> None:
        saved = (checkpoint.state or {}).get(self.framework)
        if saved is None:
            raise CheckpointMismatch(f"it was not written by fit_{self.framework}")
        # A model may get some of its layers only as the trainer sets it up.
        if self._shapes_at_start not in (saved["shapes_at_start"], saved["shapes"]):
            raise CheckpointMismatch("its model has parameters of other names or shapes")
        self.resumed = checkpoint

    def state_dict(self) -> dict[str, Any]:
        return {
            "shapes_at_start": self._shapes_at_start,
            "shapes": _shapes(self.model),
            "random_at_start": self._random_at_start,
            "limits": self._limits,
            "epochs": self.tracker.state.epochs,
            "has_plateaued": self._has_plateaued,
            "module_flags": self._flags.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._random_at_start = state["random_at_start"]
        self._has_plateaued = state["has_plateaued"]
        self._saved_flags = state.get("module_flags", {})
        # A run that ended at its limit goes on if that was raised.
        at_least = 0 if state["limits"] == self._limits else self.tracker.state.done + 1
        self.tracker.state.set_epochs(max(state["epochs"], at_least))

    def _check_optimizers(self) -> None:
        if self._groups not in (None, self._groups_now()):
            self.checkpoints.why_not_resumable = (
                "Its optimizer or scheduler has been replaced, or given more parameters. Give it "
                "all of them from the start, and freeze those that are to wait. SequentialLR "
                "switches between schedulers."
            )

    def _groups_now(self) -> list[Any]:
        groups = [
            (type(each), [list(map(id, group["params"])) for group in each.param_groups])
            for each in self.optimizers()
        ]
        return [*groups, *self.schedulers()]

    def _begin_epoch(self) -> None:
        tracker = self.tracker
        optimizers = {str(index): each for index, each in enumerate(self.optimizers())}
        tracker.begin_epoch(learning_rates(optimizers))
        assert tracker.epoch is not None
        tracker.epoch.steps = self._plan.interval_after(tracker.state.global_step)

    def _expect_more_after(self, done: int, step: int, last_interval: int | None = None) -> None:
        """At least one more, whatever the plan says: only the trainer knows when it ends."""
        left = self._plan.intervals_after(step, last_interval)
        left = self._first_guess - done if left is None else left
        self.tracker.state.set_epochs(done + max(left, 1))

    def _act_on(self, decision: Decision) -> None:
        self._decision = decision
        if decision in (Decision.INTERRUPT, Decision.PAUSE):
            # The training is not over, so the hooks for its end must not run.
            raise_for_decision(decision, self.tracker)
        elif self.has_stopped:
            self.stop_training()

    def _never_validates(self) -> ValueError:
        remedy = self.why_no_validation or "Have it validate before its training ends."
        return ValueError(
            f"The trainer never validates, so there is no {self.monitor!r} to report. {remedy} "
            f"The names seen are {sorted(self.names_seen)}."
        )


@dataclass(frozen=True)
class _FollowedEvaluation:
    """Stands in for a method of a trainer whose training has ended."""

    trainer: Callable[[], Any]
    """A weak reference, so that the trainer is freed as soon as the objective drops it."""
    method: Callable[..., Any]
    weights_of: WeightsOf
    checkpoints: CheckpointManager

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        results = self.method(trainer := self.trainer(), *arguments, **options)
        tables = results if isinstance(results, list) else [getattr(results, "metrics", results)]
        pairs = (pair for table in tables if isinstance(table, Mapping) for pair in table.items())
        numbers = [v for name, v in pairs if isinstance(v, float) and not name.endswith(TIMINGS)]
        self.checkpoints.keep_evaluated(partial(self.weights_of, trainer), numbers)
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the trainer gets the plain method."""
        return partial, (self.method, self.trainer())


def foreign(callbacks: Iterable[Any]) -> list[Any]:
    """Those of the user and of other libraries. The framework saves the state of its own."""
    return [each for each in callbacks if not module_of(type(each)).startswith(_FRAMEWORKS)]


def state_in(callbacks: Iterable[Any]) -> dict[str, Any]:
    """As roots: the user's, and the numbers of other libraries', which may also hold a session."""
    own = [each for each in callbacks if is_users_class(type(each))]
    others = enumerate(vars(each) for each in foreign(callbacks) if each not in own)
    numbers = ((i, n, of) for i, of in others for n, v in of.items() if type(v) in (int, float))
    return {"callbacks": own} | {f"callback {i} {n}": Variable(n, of) for i, n, of in numbers}


def _shapes(model: torch.nn.Module) -> str:
    """A digest of the parameters' names and shapes."""
    from torch.nn.parameter import is_lazy

    shapes = [
        (name.replace("_orig_mod.", ""), None if is_lazy(weights) else tuple(weights.shape))
        for name, weights in model.named_parameters()
    ]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


class Overrides(ExitStack):
    """Only the given objects change, never their classes. Leaving the block undoes it all."""

    def __init__(self, requirement: str) -> None:
        """``requirement`` names the version of the framework that is known to work."""
        super().__init__()
        self._requirement = requirement

    def set(self, owner: Any, name: str, value: Any) -> None:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"The installed {type(owner).__name__} has no {name}, which trialyard needs in "
                f"order to follow and resume the training. Install {self._requirement}."
            )
        self.enter_context(patch.object(owner, name, value))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper`` is called in place of the method, with the method as its first argument."""
        self.set(owner, name, partial(wrapper, getattr(owner, name, None)))
