"""Choices that work in a study in memory, and that JSON would change or refuse.

Those are tuples, dicts whose keys are not text, and objects with a name, such as ``torch.nn.ReLU``.
They are tagged with their kind. Reading one loads no package and calls nothing: where its package
is not loaded, as in the supervisor, an object stays its name.
"""

import sys
from enum import Enum
from functools import reduce
from typing import Any

NAME_TAG = "yard:name"


class _Name(str):
    """In place of an object that is not loaded. A copy of the study keeps its tag."""


def tagged(value: Any) -> Any:
    """What ``restored`` turns back into the value, also after a trip through JSON."""
    if isinstance(value, list):
        return list(map(tagged, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(tagged, value))}
    if isinstance(value, dict):
        return {"dict": [tagged(list(item)) for item in value.items()]}
    if isinstance(value, str | int | float):
        return {NAME_TAG: value} if isinstance(value, _Name) else value
    return {NAME_TAG: name} if (name := name_of(value)) else value


def restored(stored: Any) -> Any:
    match stored:
        case list():
            return list(map(restored, stored))
        case {"tuple": items}:
            return tuple(restored(items))
        case {"dict": items}:
            return dict(restored(items))
        case dict():
            return _named(stored[NAME_TAG])
    return stored


def name_of(value: Any) -> str | None:
    """The shortest dotted name of a class, a function, an enum's member or a dtype."""
    if isinstance(value, Enum):
        names = [f"{name_of(type(value))}.{value.name}"]
    elif module := hasattr(value, "__name__") and getattr(value, "__module__", None):
        packages = (module.rsplit(".", cut)[0] for cut in range(module.count("."), -1, -1))
        names = [f"{package}.{value.__name__}" for package in packages]
    else:
        names = [str(value)] if type(value).__name__ == "dtype" else []
    return next((name for name in names if _named(name) is value), None)


def _named(name: str) -> Any:
    module, *attributes = name.split(".")
    try:
        return reduce(getattr, attributes, sys.modules[module])
    except (KeyError, AttributeError, ImportError):
        return _Name(name)
