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

from . import read_files
from .config import RunnerConfig, ScriptSettings, StudyConfig, as_asked
from .source import stored_code


def what_changed(
    system_attrs: Mapping[str, Any], options: RunnerConfig, script: ScriptSettings
) -> list[str]:
    """Since a study's trials last ran. One without stored code goes by the hash of its script."""
    if (stored := StudyConfig.load(system_attrs)) is None:
        return []
    now = as_asked(stored, options, script)
    found = ["the objective's name"] * (stored.function not in (None, now.function))
    found += ["the arguments"] * (stored.arguments not in (None, now.arguments))
    if (code := stored_code(system_attrs)) is None:
        return found or ["the script"] * (stored.fingerprint != now.fingerprint)
    found += script.code.differences(code) if script.code else []
    return list(dict.fromkeys(found + read_files.changed(options.root / stored.folder)))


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
