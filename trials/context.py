"""All that a run knows of the runner: facts about its trial, and a small interface to its host."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..storage.snapshots import LiveProgress
from ..storage.worker.interruption import Interrupted as Interrupted
from .ranks import Ranks

if TYPE_CHECKING:
    from .ending import Ending, Verdict
    from .state import RunState


@dataclass(frozen=True, kw_only=True)
class TrialInfo:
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
    switched_off: frozenset[str] = frozenset()
    """Default observers that flags switched off: ``progress``, ``tensorboard``, ``csv``."""


class Host:
    """The process that runs a trial. A worker overrides the methods; ``replay`` needs none."""

    draws_progress = False
    """Whether progress goes to ``publish``, in place of the run's own ProgressView."""

    def __init__(self, info: TrialInfo, ranks: Ranks | None = None) -> None:
        self.info = info
        self.ranks = ranks or Ranks()
        self.runs: list[RunState] = []
        """One for each call of ``observe`` or its kin in this attempt."""
        self.is_asking_pruner = False
        """True while it is the tracker, and not the objective, that calls ``should_prune``."""
        self.ending: Ending | None = None
        """How the run that reports to Optuna has ended."""

    @property
    def epochs_done(self) -> int:
        return sum(run.done for run in self.runs)

    @property
    def has_open_run(self) -> bool:
        return any(run.is_open for run in self.runs)

    @property
    def seconds_before(self) -> float:
        """Time that earlier attempts spent on what was kept."""
        return sum(run.seconds_before for run in self.runs)

    def must_leave(self) -> bool:
        """True after a signal or the loss of the lease. Cheap enough for every step."""
        return False

    def scheduler_verdict(self, run: RunState) -> Verdict | None:
        """In place of the pruner, after a report. ``None`` leaves it to the pruner."""
        return None

    def on_paused(self) -> None:
        """The run is saved, as ``PAUSE`` asked."""

    def publish(self, progress: LiveProgress) -> None:
        """Show this on the supervisor's display."""

    def on_progress(self) -> None:
        """A run has started, or has finished an epoch."""


_current: Host | None = None


def current_host() -> Host | None:
    """The running trial's host, or ``None`` outside ``trialyard run``."""
    return _current


def current_ranks() -> Ranks:
    return _current.ranks if _current else Ranks()


def leave_if_told() -> None:
    """Several ranks leave only at steps that they have agreed on, so there it does nothing."""
    if _current is not None and _current.ranks.size == 1 and _current.must_leave():
        raise Interrupted


@contextmanager
def running(host: Host) -> Iterator[None]:
    # A global, not a context variable: an objective may train in a thread of its own.
    global _current
    _current = host
    try:
        yield
    finally:
        _current = None
