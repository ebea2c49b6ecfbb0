"""Finding the file that ``python -m`` would run, without importing its packages."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from ..errors import UsageError


def find_module(name: str, *, to_run: bool) -> tuple[str, Path]:
    """Its full name and its file. A package that is to be run stands for its ``__main__``."""
    if not all(part and "/" not in part for part in name.split(".")):
        raise UsageError(f"{name!r} is no module's name. Write -m PACKAGE.MODULE, or drop -m.")
    spec = _find(name)
    if spec and spec.submodule_search_locations is not None and to_run:
        if (spec := _find(f"{name}.__main__")) is None:
            raise UsageError(
                f"{name!r} is a package without a __main__.py. Write -m {name}.MODULE."
            )
        name += ".__main__"
    if spec is None or not (spec.origin or "").endswith(".py"):
        remedy = "Drop -m to name a file" if name.endswith(".py") else "Run this where it lies"
        raise UsageError(
            f"No Python module {name!r} is in this folder, or installed. {remedy}, as for python."
        )
    return name, Path(str(spec.origin)).absolute()


def _find(name: str) -> ModuleSpec | None:
    top, *inner = name.split(".")
    spec = PathFinder.find_spec(top, [str(Path.cwd()), *sys.path])
    if spec is None and top not in sys.modules:
        spec = find_spec(top)  # An editable install has a finder of its own.
    for part in inner:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, folders)
    return spec
