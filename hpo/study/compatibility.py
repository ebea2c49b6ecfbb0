"""Refusing to let an old study answer for other code, other data or another search space."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    check_distribution_compatibility,
)
from optuna.trial import FrozenTrial

from .config import StudyConfig
from .source import Code


def what_changed(
    stored: StudyConfig, stored_code: Mapping[str, Any] | None, now: StudyConfig, code: Code | None
) -> list[str]:
    """A study without ``stored_code`` goes by the hash of its script and arguments."""
    found = ["the objective's name"] * (stored.function not in (None, now.function))
    found += ["the arguments"] * (stored.arguments not in (None, now.arguments))
    if stored_code is None:
        is_same = found or stored.fingerprint == now.fingerprint
        return found if is_same else ["the script"]
    return found + (code.differences(stored_code) if code else [])


def changed_code_refusal(name: str, changes: list[str]) -> str:
    listed = ", ".join(changes[:5]) + (", ..." if len(changes) > 5 else "")
    return (
        f"Study {name!r} has results of other code. Changed since: {listed}. If the values are "
        "still comparable, add --accept-changes. Otherwise start a study from this one's best "
        f"settings, with --study NEW --from {shlex.quote(name)}."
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
