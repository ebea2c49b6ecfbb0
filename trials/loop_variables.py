"""Looking at the variables of the function that holds a user's training loop."""

from __future__ import annotations

import gc
import inspect
from types import FrameType, ModuleType
from typing import Any


def variables_of(frame: FrameType) -> list[Any]:
    """The values of its locals, of the globals that it names, and of the attributes of ``self``."""
    named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    owner = getattr(frame.f_locals.get("self"), "__dict__", {})
    is_module = frame.f_locals is frame.f_globals
    return [*named, *owner.values(), *(() if is_module else frame.f_locals.values())]


def reaches(thing: Any, targets: set[int], depth: int) -> bool:
    """Whether it is one of them or wraps one, as ``islice`` and ``zip`` do."""
    if id(thing) in targets:
        return True
    if not depth or isinstance(thing, type | ModuleType | list) or inspect.isfunction(thing):
        return False
    return any(reaches(inner, targets, depth - 1) for inner in gc.get_referents(thing)[:50])
