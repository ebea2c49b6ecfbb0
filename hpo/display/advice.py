"""What to do next, for the run's summary and the report. A rule is silent without evidence."""

from __future__ import annotations

from collections.abc import Sequence

from optuna.trial import FrozenTrial

from ...storage.optuna_private import is_feasible
from .crowded_bounds import crowded_bounds
from .failure_regions import failure_regions
from .late_gains import more_epochs, more_trials


def advise(trials: Sequence[FrozenTrial], maximize: Sequence[bool]) -> list[str]:
    """A short paragraph for each finding. ``maximize`` has an entry for each objective."""
    if len(maximize) > 1:  # The other rules need one best trial.
        return failure_regions(trials)
    feasible = [trial for trial in trials if is_feasible(trial)]
    return [
        *crowded_bounds(feasible, maximize=maximize[0]),
        *more_epochs(feasible, maximize=maximize[0]),
        *more_trials(feasible, maximize=maximize[0]),
        *failure_regions(trials),
    ]
