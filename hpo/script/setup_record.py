"""What one run of a script's set-up did to files, and how it differs from another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class SetUpRecord:
    sizes: Mapping[Path, int] = field(default_factory=dict)
    """Of the files that it wrote afresh."""
    tables: frozenset[Path] = frozenset()
    """The files that it gave a header, or other first lines."""
    touched: frozenset[Path] = frozenset()
    """The files that it wrote, and the folders that it made or would have made."""
    made: frozenset[Path] = frozenset()
    """Those of them that were not there before."""
    spared: frozenset[Path] = frozenset()
    """What it was kept from emptying or removing."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """The script's variables that may hold a path."""


def different_paths(first: SetUpRecord, later: SetUpRecord) -> tuple[Path, Path] | None:
    """A path that only the first set-up made, and one that the later made in its place."""
    pairs = [
        (theirs, ours)
        for ours in sorted(later.made - first.touched)[:50]
        for theirs in sorted(first.made - later.touched)
        if (ours.parent, ours.is_dir()) == (theirs.parent, theirs.is_dir())
    ]
    return pairs[0] if pairs else None
