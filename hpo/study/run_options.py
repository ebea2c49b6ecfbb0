"""What ``run`` was asked to do. ``None`` leaves the choice to the study, or to the script."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..errors import UsageError
from .module_files import find_module

SAMPLERS = ("curve", "tpe", "random", "qmc", "cmaes", "gp", "brute-force")
PRUNERS = ("curve", "median", "hyperband", "halving", "none")
DEFAULT_GRACE_SECONDS = 10.0
KeepBest = int | Literal["all"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """``FILE[:NAME]``, or ``-m MODULE[:NAME]``."""

    file: Path
    name: str | None = None
    module: str | None = None

    @classmethod
    def parse(cls, text: str, *, is_module: bool = False) -> Target:
        if is_module:
            module, colon, name = text.partition(":")
            if colon and not all(part.isidentifier() for part in name.split(".")):
                raise UsageError(f"{name!r} is no function. Write -m MODULE[:FUNCTION].")
            module, path = find_module(module, to_run=not name)
            return cls(file=path, name=name or None, module=module)
        file, colon, name = text.rpartition(":")
        if not colon or _is_file(text):
            file, name = text, ""
        elif not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(
                f"{text!r} is no file, and {name!r} no function. Write FILE[:FUNCTION]."
            )
        if not _is_file(file):
            what = "is a folder" if Path(file[:255]).is_dir() else "does not exist"
            hint = f" For a module, write -m {text}." if _is_file(_as_path(file)) else ""
            raise UsageError(
                f"{file!r} {what}. Name a Python file, such as train.py, or a sweep file.{hint}"
            )
        if file.endswith(".ipynb"):
            raise UsageError(f"{file!r} is a notebook. Export it as a Python file, and run that.")
        return cls(file=Path(file).absolute(), name=name or None)

    @property
    def stem(self) -> str:
        """The name of its study, if nothing else gives one."""
        is_package = self.module and self.file.stem in ("__main__", "__init__")
        return self.file.parent.name if is_package else self.file.stem

    @property
    def words(self) -> list[str]:
        """As on the command line."""
        return ["-m", str(self)] if self.module else [str(self)]

    def __str__(self) -> str:
        place = self.module or str(self.file)
        return f"{place}:{self.name}" if self.name else place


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


def _as_path(module: str) -> str:
    return module.replace(".", "/") + ".py"


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except (OSError, ValueError):
        return False
