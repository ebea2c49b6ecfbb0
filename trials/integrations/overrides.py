"""What a driver changes on a trainer: methods for the length of one call, and output folders."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ..paths import RunPaths


class Overrides(ExitStack):
    """Only the given objects change, never their classes. Leaving the block undoes it all."""

    def __init__(self, requirement: str) -> None:
        """``requirement`` names the version of the framework that is known to work."""
        super().__init__()
        self._requirement = requirement

    def set(self, owner: Any, name: str, value: Any) -> None:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"The installed {type(owner).__name__} has no {name}, which trialyard needs in "
                f"order to follow and resume the training. Install {self._requirement}."
            )
        if name in vars(owner):
            self.callback(setattr, owner, name, getattr(owner, name))
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper`` is called in place of the method, with the method as its first argument."""
        self.set(owner, name, partial(wrapper, getattr(owner, name, None)))


class OutputFolders:
    """A folder of its own for what a framework writes in each trial: its logs and checkpoints."""

    def __init__(self, paths: RunPaths, framework: str, *, is_trial: bool) -> None:
        self._records, self._framework, self._is_trial = paths.records, framework, is_trial
        self._name = paths.relative(paths.records)
        if self._name.startswith("."):  # It lies outside of the root.
            digest = hashlib.sha256(os.fsencode(paths.records)).hexdigest()
            self._name = f"{paths.records.name}-{digest[:8]}"

    def own(self, owner: Any, chosen: str | os.PathLike[str] | None, part: str = "") -> str:
        """The folder to use in place of the one that ``owner`` has. It is the same in each attempt.

        A folder that the user chose gets a subfolder for the trial. ``None`` stands for the
        framework's default, which becomes ``part`` of a folder beside the trial's records.
        """
        # A logger that was made outside the objective comes back with the last trial's folder.
        earlier: dict[str, str | None] = vars(owner).setdefault("_trialyard_folders", {})
        chosen = None if chosen is None else earlier.get(os.fspath(chosen), os.fspath(chosen))
        if chosen is None:
            folder = str(self._records / self._framework / part)
        elif not self._is_trial or Path(chosen).resolve().is_relative_to(self._records.resolve()):
            return chosen
        else:
            folder = f"{chosen.rstrip('/')}/{self._name}"  # It may be a URL.
        earlier[folder] = chosen
        return folder
