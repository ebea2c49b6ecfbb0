"""What the displays are told about a study. Unknown is ``None``."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class LiveProgress:
    """What one worker is doing now. It is stored as JSON, for ``status`` on other hosts."""

    trial: int
    fold: int | None = None
    """Under ``cross_validate``, counted from 1."""
    folds: int | None = None
    epoch: int | None = None
    epochs: int | None = None
    step: int | None = None
    steps: int | None = None
    elapsed_seconds: float | None = None
    eta_seconds: float | None = None
    samples_per_second: float | None = None
    curve: tuple[float, ...] = ()
    """The latest reported values, at most 32, oldest first. They may be NaN or infinite."""
    epochs_no_improve: int | None = None
    patience: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The metrics that the trial's ProgressView chose to show."""
    gpu: Mapping[str, float] = field(default_factory=dict)
    """The latest readings, named as in TensorBoard without the ``gpu/``."""


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    id: int
    host: str
    pid: int | None = None
    device: str = "cpu"
    job: str | None = None
    """The Slurm job that it runs in."""
    activity: LiveProgress | None = None
    """``None`` between trials."""


@dataclass(frozen=True, kw_only=True)
class TrialStatus:
    """A trial that has ended, or is paused."""

    number: int
    state: str
    """``complete``, ``pruned``, ``failed`` or ``waiting``."""
    outcome: str
    values: tuple[float, ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    worker: int | None = None
    seconds: float | None = None
    epochs_trained: int | None = None
    """Over all of its folds, as is the plan."""
    epochs_planned: int | None = None
    folds_trained: int | None = None
    folds_planned: int | None = None
    reason: str | None = None
    """Why it was pruned, or failed."""


@dataclass(frozen=True, kw_only=True)
class Counts:
    complete: int = 0
    pruned: int = 0
    failed: int = 0
    running: int = 0
    waiting: int = 0

    @property
    def done(self) -> int:
        """The trials that count toward the budget."""
        return self.complete + self.pruned

    @property
    def total(self) -> int:
        return self.done + self.failed + self.running + self.waiting


@dataclass(frozen=True, kw_only=True)
class Budget:
    trials: int | None = None
    epochs: int | None = None


@dataclass(frozen=True, kw_only=True)
class Overview:
    """A study at one moment."""

    study: str
    directions: tuple[str, ...]
    metric_names: tuple[str, ...] = ()
    budget: Budget = Budget()
    epochs_spent: int = 0
    """By all trials, running ones included. No trial starts once it reaches the budget."""
    timeout_seconds: float | None = None
    seconds_left: float | None = None
    """Of that timeout. No trial starts after it; running ones finish."""
    counts: Counts = Counts()
    best: tuple[TrialStatus, ...] = ()
    """The best trial, or the Pareto front; empty before any is complete."""
    workers: tuple[WorkerStatus, ...] = ()
    """The live ones, on every host, by id."""
    recent: tuple[TrialStatus, ...] = ()
    """The latest 50 trials to end, oldest first."""
    paused: tuple[TrialStatus, ...] = ()
    """By number. ``counts`` has them among the waiting."""
