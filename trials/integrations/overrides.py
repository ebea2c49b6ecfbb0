"""Changing attributes of a trainer for the length of one call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


class Overrides(ExitStack):
    """Only the given objects change, never their classes. Leaving the block undoes it all."""

    def __init__(self, requirement: str) -> None:
        """``requirement`` names the version of the framework that is known to work."""
        super().__init__()
        self._requirement = requirement

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = self._get(owner, name)
        if name in vars(owner):
            self.callback(setattr, owner, name, before)
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper`` is called in place of the method, with the method as its first argument."""
        self.set(owner, name, partial(wrapper, self._get(owner, name)))

    def disable(self, owner: Any, name: str) -> None:
        self.set(owner, name, lambda *arguments, **options: None)

    def _get(self, owner: Any, name: str) -> Any:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"The installed {type(owner).__name__} has no {name}, which trialyard needs in "
                f"order to follow and resume the training. Install {self._requirement}."
            )
        return getattr(owner, name)
