"""Whether the installed packages are those that trialyard asks for."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement

from .finding import Finding, Level

_NAMED = ("trialyard", "torch", "optuna", "lightning", "transformers")


def check_versions() -> Iterator[Finding]:
    found = (f"{name} {version}" for name in _NAMED if (version := _version(name)))
    yield Finding("versions", Level.OK, f"Python {platform.python_version()}, {', '.join(found)}.")
    seen = set()
    for wanted in _requirements():
        version, is_optional = _version(wanted.name), wanted.marker is not None
        if wanted.name in seen or (is_optional and (not version or '"dev"' in str(wanted.marker))):
            continue
        if not (version and wanted.specifier.contains(version, prereleases=True)):
            seen.add(wanted.name)
            needs = f"{wanted.name}{wanted.specifier}"
            yield Finding(
                "versions",
                Level.WARNING if is_optional else Level.FAILURE,
                f"{wanted.name} is {version or 'missing'}, and trialyard "
                f"{'works only with' if is_optional else 'needs'} {needs}. "
                f"Run: pip install '{needs}'",
            )


def _requirements() -> list[Requirement]:
    """None in a checkout that is not installed."""
    with suppress(metadata.PackageNotFoundError):
        return [Requirement(line) for line in metadata.requires("trialyard") or ()]
    return []


def _version(name: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None
