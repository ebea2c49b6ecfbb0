"""Telling the user's own code from that of libraries, and from ours."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).parents[2]
_NOT_THE_USERS = (
    sysconfig.get_path("stdlib") + os.sep,
    *(f"{_PACKAGE / name}{os.sep}" for name in ("hpo", "trials", "observers", "storage")),
    str(_PACKAGE / "__"),
    "<",
)


@functools.cache
def is_users_file(filename: str) -> bool:
    if filename == sys.argv[0]:  # Under -m, the script may be in an installed package.
        return True
    is_installed = "site-packages" in filename or "dist-packages" in filename
    return filename.endswith(".py") and not (is_installed or filename.startswith(_NOT_THE_USERS))


def users_modules() -> dict[str, ModuleType]:
    """By file, with the script first."""
    return _users_modules(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _users_modules(count: int) -> dict[str, ModuleType]:
    found = {}
    for module in [sys.modules["__main__"], *sys.modules.copy().values()]:
        # Not through `getattr`, which would wake a lazy module.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and Path(file).is_absolute() and is_users_file(file):
            found[file] = module
    return found


def users_stack() -> list[tuple[str, int]]:
    """The file and the line of each of the user's calls that led here, innermost first."""
    frames = traceback.walk_stack(sys._getframe())  # noqa: SLF001
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return [(file, line) for file, line in places if is_users_file(file)]
