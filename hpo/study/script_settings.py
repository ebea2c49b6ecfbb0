"""What the user's own script says about its study, up to its first ``optimize``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial


@dataclass(frozen=True, kw_only=True)
class ScriptSettings:
    """Empty for a file that only has an objective. A sweep file gives only its direction."""

    has_study: bool = False
    storage: str | None = field(default=None, repr=False)
    study: str | None = None
    directions: tuple[str, ...] = ()
    sampler: str | None = None
    """Its class's name, if the script chose one."""
    pruner: str | None = None
    seed: int | None = None
    """For a new study, if the script has seeded its sampler."""
    trials: int | None = None
    timeout: float | None = None
    workers: int | None = None
    user_attrs: Mapping[str, Any] = field(default_factory=dict)
    metric_names: tuple[str, ...] = ()
    added_trials: tuple[FrozenTrial, ...] = ()
    """From ``enqueue_trial`` and ``add_trial``."""
    asked_to_delete: bool = False
