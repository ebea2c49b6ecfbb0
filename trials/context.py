"""A trial's context: all that the training loops know of their trial and of who runs it.

A run hands each epoch's result to ``TrialContext.report``, and acts on the ``Decision`` that comes
back. The class here talks to a plain Optuna trial. A worker has a subclass that also pauses,
interrupts and shows the trial.
"""

from __future__ import annotations

import math
import operator
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, partial, wraps
from itertools import product, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from ..storage import attrs
from ..storage.errors import Interrupted as Interrupted
from .checkpoint.own_files import FileRecord

if TYPE_CHECKING:
    from ..storage.snapshots import LiveProgress
    from .result import RunResult
    from .state import RunState

T = TypeVar("T")

# A signal to all of a job's processes may reach a loader's workers this long before their parent.
SIGNAL_DELAY_SECONDS = 1.0

# Each function's module and name, which of its arguments is the path, and the mode.
# Without a mode, the function takes one after the path.
_OPENERS_IN_C = (
    ("torch.serialization", "_open_zipfile_writer", 0, "w"),
    ("safetensors.torch", "serialize_file", 1, "w"),
    ("safetensors.torch", "safe_open", 0, "r"),
    ("safetensors.numpy", "serialize_file", 1, "w"),
    ("safetensors.numpy", "safe_open", 0, "r"),
    ("transformers.modeling_utils", "safe_open", 0, "r"),
    ("xgboost", "Booster.save_model", 1, "w"),
    ("lightgbm", "Booster.save_model", 1, "w"),
    ("catboost", "CatBoost.save_model", 1, "w"),
    ("h5py", "File.__init__", 1, ""),
    ("pandas", "DataFrame.to_parquet", 1, "w"),
    ("polars", "DataFrame.write_parquet", 1, "w"),
    ("polars", "DataFrame.write_csv", 1, "w"),
)

SCALES: tuple[Callable[[float], float], ...] = (
    float,
    lambda score: 100 * score,
    lambda score: math.sqrt(abs(score)),
    lambda score: math.exp(min(score, 700)),
)
"""What an objective may return for a score: the same, a percentage, an RMSE or a perplexity."""

_is_close = partial(math.isclose, rel_tol=1e-6)  # Either may have had 32 bits.

StepPosition = tuple[int, int, int]
"""The call of ``observe`` or its kin, the epoch, and the step within that."""


class Decision(Enum):
    """What a run is to do after a step or an epoch. Each driver does it in its framework's way."""

    CONTINUE = auto()
    SAVE = auto()  # Write a checkpoint within the epoch, and continue. The tracker does that.
    STOP = auto()  # The run has ended by its own rules, and its ``RunResult`` says by which.
    PRUNE = auto()
    PAUSE = auto()  # The run is saved, and goes on later if it comes to look hopeful.
    INTERRUPT = auto()  # This attempt ends, and a later one goes on with the trial.


@dataclass(frozen=True, kw_only=True)
class TrialInfo:
    """What the runner has given a trial."""

    number: int
    worker: int | None = None
    """``None`` when a trial is trained again outside its study."""
    seed: int | None = None
    root: Path
    """``--dir``. Paths are stored relative to it."""
    folder: Path
    attempt_folder: Path
    """From ``begin_attempt``. It vanishes when a later attempt takes over: never make it again."""
    resumes_from: Path | None = None
    """After ``retry --resume``, the failed trial's folder. Its checkpoints are here already."""
    secret: bytes = field(default=b"", repr=False)
    """The study's key. It signs what a checkpoint holds as a pickle."""
    switched_off: frozenset[str] = frozenset()
    """Default observers that flags switched off: ``progress``, ``tensorboard``, ``csv``."""
    has_crashed: bool = False
    """Whether the process of an earlier attempt has died."""


@dataclass(frozen=True, kw_only=True)
class EpochResult:
    run: RunState
    trial: Any
    """The trial that the run reports to, or ``None``. Only a trial's first run reports."""
    attrs: Mapping[str, Any]
    reports: Sequence[tuple[int, float]]
    """Epochs and their values: this epoch's, or after a resume all so far."""
    needs_decision: bool
    """Whether the run has just reported, and would go on."""


@dataclass(frozen=True)
class RunWeights:
    run: RunState
    path: str
    """Of its best weights."""
    take: Callable[[int], bool]
    """Puts that epoch's weights in their place. Returns whether it has those."""
    last_numbers: Sequence[float] = ()
    """Those that its last epoch has computed, and perhaps not logged."""
    evaluated: list[tuple[list[float], Callable[[], bool]]] = field(default_factory=list)
    """The results of each evaluation after the run, and what puts its weights in their place."""


class Ranks:
    """How the processes of one trial act as one. This class is for a trial of a single process.

    Every rank makes the same calls in the same order. None of them waits for a device.
    """

    rank = 0
    size = 1

    def run(self, objective: Callable[[], T], trial: Any, info: TrialInfo | None) -> T:
        """Rank 0 has every rank call its objective, and returns once they all have ended."""
        return objective()

    def share(self, value: Callable[[], T]) -> T:
        """Rank 0 calls the function, and every rank gets the result."""
        return value()

    def gather(self, value: T) -> list[T]:
        """Rank 0 gets every rank's value, in order; the others get their own alone."""
        return [value]

    def all_gather(self, value: T) -> list[T]:
        values = self.gather(value)
        return self.share(lambda: values)

    def decision_at(self, position: StepPosition, wanted: Decision) -> Decision:
        """What rank 0 wants, on all ranks at one and the same step, as soon as can be."""
        return wanted


class TrialContext:
    draws_progress = False
    """Whether progress goes to ``publish``, in place of the run's own ProgressView."""

    def __init__(self, info: TrialInfo | None = None, ranks: Ranks | None = None) -> None:
        self.info = info
        """``None`` outside the runner."""
        self.ranks = ranks or Ranks()
        self.began = time.monotonic()
        """A resume sets it back, by the age of the oldest clock reading that it restores."""
        self.why_start_again: str | None = None
        """What the runner knows against resuming from the trial's checkpoint."""
        self.drawn: dict[str, None] = {}
        """The parameters that this attempt has drawn, or had by the checkpoint that it resumed."""
        self.runs: list[RunState] = []
        """One for each call of ``observe`` or its kin in this attempt."""
        self.folders: list[Path] = []
        """Where each of those runs keeps its records."""
        self.reported_to: WeakSet[Any] = WeakSet()
        """The trials that a run reports to already. An objective may run a study of its own."""
        self.result: RunResult | None = None
        """How the run that reports to Optuna has ended."""
        self.weights: list[RunWeights] = []
        """One for each run that has ended with weights."""
        self.take_present: Callable[[], bool] | None = None
        """Puts the weights that the last run's model has now in the place of its best ones.

        It is set where the objective goes on with that model, and returns nothing from the run.
        """
        self.unwritten: list[Callable[[], None]] = []
        """These write a pruned run's checkpoints, which matter only if the trial completes."""
        self.objective: Callable[..., Any] | None = None
        self.caches: Sequence[object] = ()
        """Of all that the objective reaches, only these are left out of its checkpoints."""
        self.files: FileRecord | None = None
        """What the objective does to files. Only ``running`` can tell."""
        self.amend_progress: Callable[[LiveProgress], LiveProgress] | None = None
        """Under ``cross_validate``, it adds the fold to what the runs show."""

    @property
    def epochs_done(self) -> int:
        return sum(run.done for run in self.runs)

    def report(self, result: EpochResult) -> Decision:
        """Store the result, and say what the run is to do next. All ranks get the same answer."""
        self.set_attrs(result.trial, result.attrs)
        self.on_progress()
        for epoch, value in result.reports:
            from .objectives import report  # It imports Optuna, which a run may not need.

            report(self.stock(result.trial), value, epoch)
        if result.run.outcome is not None:
            return Decision.STOP

        def decide() -> Decision:
            decision = self.judge(result) if result.needs_decision else Decision.CONTINUE
            is_cut_off = decision is Decision.CONTINUE and self.should_interrupt()
            return Decision.INTERRUPT if is_cut_off else decision

        return self.ranks.share(decide)

    def set_attrs(self, trial: Any, values: Mapping[str, Any]) -> None:
        """Set those that are known and have changed."""
        if trial is None:
            return
        stored = _user_attrs(trial)
        if news := {key: v for key, v in values.items() if _is_known(v) and stored.get(key) != v}:
            self.store_attrs(trial, news)

    def store_attrs(self, trial: Any, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            self.stock(trial).set_user_attr(key, value)

    def note_value(self, trial: Any, values: Sequence[float]) -> None:
        """The trial keeps the weights that earned what its objective returned, if that is known.

        Otherwise they are the last run's best.
        """
        for write in self.unwritten:  # The objective has caught TrialPruned.
            write()
        if self.weights and not self.amend_progress:  # Each fold has chosen its own.
            earned = self.weights_for(values, self.weights) or self.weights[-1]
            stopping = earned.run.stopping
            best = {attrs.BEST: stopping.best, attrs.BEST_EPOCH: stopping.best_epoch}
            self.set_attrs(trial, {attrs.CHECKPOINT: earned.path, **best} if self.runs[1:] else {})

    def weights_for(self, values: Sequence[float], among: list[RunWeights]) -> RunWeights | None:
        """Of a run that has one of these as a best value, after its end, or in its last epoch."""
        bests = [(each, each.run.stopping.best or 0.0) for each in reversed(among)]
        for is_same in (operator.eq, _is_rounded):
            for each, best in bests:
                if any(starmap(is_same, product(values, forms_of(best)))):
                    return each
        for each, _ in bests:
            for results, take in reversed(each.evaluated):
                if any(starmap(_is_rounded, product(values, results))) and take():
                    return each
            last = each.run.metrics
            reported = forms_of(last.get(each.run.monitor, math.nan))
            is_last = any(starmap(_is_rounded, product(values, reported)))
            others = (v for name, v in last.items() if not re.match(r"train|loss$|lr", name))
            # Beside another objective, a whole number is more likely the model's size.
            scores = [value for value in values if value % 1 or len(values) == 1]
            logged = (form for v in (*others, *each.last_numbers) for form in forms_of(v))
            is_last |= any(starmap(_is_close, product(scores, logged)))
            if is_last and (self.ranks.rank or each.take(each.run.done)):
                return each
            epoch, record = each.run.returned_best or (0, math.nan)
            is_record = any(starmap(_is_rounded, product(values, forms_of(record))))
            if epoch and is_record and (self.ranks.rank or each.take(epoch)):
                return each
        return among[-1] if among and self.take_present and self.take_present() else None

    def stock(self, trial: Any) -> Any:
        """The same trial, without what the runner adds to the objective's own calls of it."""
        return trial

    def judge(self, result: EpochResult) -> Decision:
        """``CONTINUE``, ``PRUNE`` or ``PAUSE``."""
        from .objectives import should_prune

        return Decision.PRUNE if should_prune(self.stock(result.trial)) else Decision.CONTINUE

    def should_interrupt(self) -> bool:
        """True after a signal or the loss of the lease. Cheap enough for every step."""
        return False

    def on_paused(self) -> None:
        """The run is saved, as ``PAUSE`` asked."""

    def stop_pausing(self, reason: str) -> None:
        """The study is to pause no more trials, on any worker. ``reason`` is stored and shown."""

    def on_progress(self) -> None:
        """A run has started, finished an epoch, or saved within one."""

    def publish(self, progress: LiveProgress) -> None:
        """Show this on the supervisor's display."""


def _user_attrs(trial: Any) -> Mapping[str, Any]:
    """Without the deep copy that a live trial makes."""
    from ..storage import optuna_private

    is_live = isinstance(trial, sys.modules["optuna"].Trial)
    return getattr(optuna_private.latest(trial) if is_live else trial, "user_attrs", {})


def forms_of(score: float) -> list[float]:
    """What an objective may make of it: its negative, an error, a percentage, an RMSE."""
    reversed_forms = [-score, 1 - score, 100 - score, 100 * (1 - score)]
    return [scale(score) for scale in SCALES] + reversed_forms


def _is_rounded(value: float, exact: float) -> bool:
    """A whole number is more likely a count."""
    rounded = (round(exact, digits) for digits in range(2, 10) if value % 1)
    return _is_close(value, exact) or value in rounded


def _is_known(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else value is not None


# A global, not a context variable: an objective may train in a thread of its own.
_running: TrialContext | None = None
_outside_runner: WeakKeyDictionary[Any, TrialContext] = WeakKeyDictionary()
_audit_listeners: dict[str, list[Callable[[str, tuple[Any, ...]], None]]] = {}


@contextmanager
def running(context: TrialContext) -> Iterator[None]:
    global _running
    if context.info and not (context.files or context.ranks.rank):
        context.files = FileRecord(context.info.attempt_folder)
        on_audit(FileRecord.EVENTS, _note_file_event)
    outer, _running = _running, context
    try:
        yield
    finally:
        _running = outer
        if context.files:
            context.files.close()


def _note_file_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _running and _running.files:
        _running.files.hear(event, arguments)


@cache
def on_audit(events: Iterable[str], listener: Callable[[str, tuple[Any, ...]], None]) -> None:
    """All listeners share one hook, since Python calls each hook even for every ``id()``."""
    if not _audit_listeners:
        from wrapt import register_post_import_hook

        sys.addaudithook(_audit)
        for module, name, position, mode in _OPENERS_IN_C:
            register_post_import_hook(partial(_audit_calls, name, position, mode), module)
    for event in events:
        _audit_listeners.setdefault(event, []).append(listener)


def _audit_calls(name: str, position: int, mode: str, module: object) -> None:
    """This function opens files in C. Have it tell as ``open`` does."""
    kind, _, function = name.rpartition(".")
    owner = getattr(module, kind, None) if kind else module
    if (stock := getattr(owner, function, None)) is None:
        return

    @wraps(stock, updated=())
    def opener(*arguments: Any, **keywords: Any) -> Any:
        named = [keywords[key] for key in ("fname", "filename", "path", "file") if key in keywords]
        name, given, *_ = *arguments[position:], *named, keywords.get("mode"), None
        is_in_parts = keywords.get("partition_cols") or keywords.get("partition_by")
        if isinstance(name, str | os.PathLike) and not is_in_parts:
            is_new = (mode or given) == "w"
            _audit("open", (name, "w" if is_new else "r", os.O_TRUNC if is_new else os.O_RDONLY))
        return stock(*arguments, **keywords)

    setattr(owner, function, opener)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _audit_listeners:
        for listener in _audit_listeners[event]:
            listener(event, arguments)


def current_context() -> TrialContext | None:
    """That of the trial which the runner is running in this process, if there is one."""
    return _running


def context_of(trial: Any) -> TrialContext:
    """Outside the runner, each live trial has a context of its own, and any other run a new one."""
    if trial is not None and not (hasattr(trial, "params") and hasattr(trial, "report")):
        raise TypeError(
            f"The first argument must be an Optuna trial or None, not a {type(trial).__name__}."
        )
    if type(trial).__name__ == "TorchDistributedTrial":
        raise TypeError(
            "A TorchDistributedTrial could neither report nor be pruned here. Pass the trial "
            "itself, and start the ranks with `trialyard run --nproc-per-trial N`."
        )
    if _running is None and getattr(trial, "study", None) is not None:
        return _outside_runner.setdefault(trial, TrialContext())
    return _running or TrialContext()


def current_ranks() -> Ranks:
    return _running.ranks if _running else Ranks()


def raise_if_interrupted() -> None:
    """Several ranks stop only at steps that they have agreed on, so there it does nothing."""
    if _running is not None and _running.ranks.size == 1 and _running.should_interrupt():
        raise Interrupted


def tolerate_deaths_when_interrupted() -> None:
    """The signal that interrupts a trial may also end its loader's workers.

    torch tells of a worker's death by raising at whatever line is running, even in a save.
    """
    handler = signal.getsignal(signal.SIGCHLD)
    if callable(handler) and getattr(handler, "__module__", "").startswith("torch.utils.data"):
        with suppress(ValueError):  # Only the main thread gets signals, and may set a handler.
            signal.signal(signal.SIGCHLD, partial(_on_child_exit, handler))


def is_interrupted_soon() -> bool:
    context, deadline = current_context(), time.monotonic() + SIGNAL_DELAY_SECONDS
    while context and not context.should_interrupt() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(context and context.should_interrupt())


def _on_child_exit(torch_handler: Callable[..., Any], *arguments: Any) -> None:
    try:
        torch_handler(*arguments)
    except RuntimeError:
        if not is_interrupted_soon():
            raise
