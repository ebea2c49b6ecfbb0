"""What ``run`` was asked to do. ``None`` leaves the choice to the study, or to the script."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..errors import UsageError

SAMPLERS = ("curve", "tpe", "random", "qmc", "cmaes", "gp", "brute-force")
PRUNERS = ("curve", "median", "hyperband", "halving", "none")
DEFAULT_GRACE_SECONDS = 10.0
KeepBest = int | Literal["all"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """``FILE[:NAME]``."""

    file: Path
    name: str | None = None

    @classmethod
    def parse(cls, text: str) -> Target:
        file, colon, name = text.rpartition(":")
        if not colon or _is_file(text):
            file, name = text, ""
        elif not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(
                f"{text!r} is no file, and {name!r} no function. Write FILE[:FUNCTION]."
            )
        if not _is_file(file):
            what = "is a folder" if Path(file[:255]).is_dir() else "does not exist"
            raise UsageError(f"{file!r} {what}. Name a Python file, such as train.py.")
        if file.endswith(".ipynb"):
            raise UsageError(f"{file!r} is a notebook. Export it as a Python file, and run that.")
        return cls(file=Path(file).absolute(), name=name or None)

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.name else str(self.file)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    target: Target
    arguments: tuple[str, ...] = ()
    root: Path
    storage: str | None = field(default=None, repr=False)
    study: str | None = None
    directions: tuple[str, ...] = ()
    trials: int | None = None
    total_epochs: int | None = None
    timeout: float | None = None
    sampler: str | Target | None = None
    pruner: str | Target | None = None
    seed: int | None = None
    keep_best: KeepBest | None = None
    pause: bool = False
    max_paused: int | None = None
    from_study: str | None = None
    baseline: tuple[str, ...] = ()
    """``NAME=VALUE`` words."""
    workers: int | None = None
    gpus: str | None = None
    nproc_per_trial: int = 1
    gpus_per_trial: int | None = None
    isolate: bool = False
    max_failures: int = 10
    trial_timeout: float | None = None
    lease_timeout: float = 60.0
    grace: float | None = None
    wait: bool = True
    switched_off: frozenset[str] = frozenset()

    @property
    def seconds_to_save(self) -> float:
        """The trials' share of ``--grace``. The rest is for putting them back in the queue."""
        grace = self.grace or DEFAULT_GRACE_SECONDS
        return max(grace - 5, grace / 2)


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except (OSError, ValueError):
        return False
