"""Refusing to let an old study answer for other arguments, another function or another space."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    check_distribution_compatibility,
)
from optuna.trial import FrozenTrial

from .config import StudyConfig


def what_changed(stored: StudyConfig, now: StudyConfig) -> str | None:
    """A study of an earlier release has recorded neither."""
    if stored.function not in (None, now.function):
        return "another FUNCTION"
    return "other ARGS" if stored.arguments not in (None, now.arguments) else None


def old_answer_refusal(name: str, change: str) -> str:
    return (
        f"Study {name!r} was run with {change} and has all its trials, so the script would get "
        "the old winner. Add --study NEW to start a study for this command, or "
        f"--study {shlex.quote(name)} to take the stored one as it is."
    )


def changed_space_refusal(
    study: str, name: str, wanted: BaseDistribution, earlier: Iterable[FrozenTrial]
) -> str | None:
    """``None`` if the parameter, as it is asked for now, fits the earlier trials."""
    had = next((t.distributions[name] for t in earlier if name in t.distributions), wanted)
    try:
        check_distribution_compatibility(had, wanted)
    except ValueError:
        return (
            f"In study {study!r}, the parameter {name!r} {_described(had)}, and now it "
            f"{_described(wanted)}. A study cannot change that. Start a new one from this one's "
            f"best settings, with --study NEW --from {shlex.quote(study)}, or undo the change."
        )
    return None


def _described(distribution: BaseDistribution) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return f"has the choices {list(distribution.choices)!r:.200}"
    kind = "an integer" if type(distribution).__name__.startswith("Int") else "a float"
    return f"is {kind} on a {'log' if getattr(distribution, 'log', False) else 'linear'} scale"
