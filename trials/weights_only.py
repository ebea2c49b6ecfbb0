"""Turning a state into what ``torch.load`` reads with ``weights_only=True``, and back.

The plain form holds natural stand-ins, such as a float for a NumPy float, so that ``best.pt`` is
of use without trialyard. A separate recipe says how to get the exact types back.
"""

from __future__ import annotations

import copy
import io
from collections import defaultdict, deque
from pathlib import Path, PurePath
from typing import Any

Where = tuple[Any, ...]
Recipe = list[tuple[Where, str, Any]]

_PLAIN = frozenset({type(None), bool, int, float, complex, str})
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}


def to_plain(state: Any) -> tuple[Any, Recipe]:
    """Copies no tensor. Raises ``TypeError`` for a value that could not be loaded again."""
    import numpy
    import torch

    recipe: Recipe = []

    def visit(value: Any, where: Where) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            return value
        if isinstance(value, dict):
            return visit_dict(value, where)
        if isinstance(value, list | tuple | deque):
            if _PLAIN.issuperset(map(type, value)):
                items = list(value)
            else:
                items = [visit(item, (*where, index)) for index, item in enumerate(value)]
            if isinstance(value, deque):
                recipe.append((where, "deque", value.maxlen))
            if type(value) is torch.Size:
                return value
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, numpy.generic) and value.dtype.kind in "biufcU":
            recipe.append((where, "scalar", value.dtype.str))
            return visit(value.item(), where)
        if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufcU":
            recipe.append((where, "array", value.dtype.str))
            if value.dtype.kind == "U":
                return value.tolist()
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        if isinstance(value, PurePath):
            recipe.append((where, "path", None))
            return str(value)
        return _checked(value, where)

    def visit_dict(value: dict[Any, Any], where: Where) -> dict[Any, Any]:
        plain: dict[Any, Any] = {}
        if type(value).__name__ in ("OrderedDict", "Counter"):
            plain = copy.copy(value)  # With the `_metadata` that a module's state carries.
            plain.clear()
        for key, item in value.items():
            key = key.item() if isinstance(key, numpy.generic) else key
            key = key if type(key) in _PLAIN else _checked(key, where)
            plain[key] = visit(item, (*where, key))
        if isinstance(value, defaultdict):
            factory = getattr(value.default_factory, "__name__", None)
            recipe.append((where, "defaultdict", factory))
        return plain

    return visit(state, ()), recipe


def from_plain(plain: Any, recipe: Recipe) -> Any:
    # The recipe lists children before their parents, so each path still leads through plain types.
    for where, kind, detail in recipe:
        plain = _changed(plain, where, kind, detail)
    return plain


def _changed(value: Any, where: Where, kind: str, detail: Any) -> Any:
    import numpy

    if where:
        key = where[0]
        child = _changed(value[key], where[1:], kind, detail)
        if isinstance(value, tuple):
            return (*value[:key], child, *value[key + 1 :])
        value[key] = child
        return value
    if kind == "scalar":
        return numpy.dtype(detail).type(value)
    if kind == "array":
        return numpy.array(value.numpy() if hasattr(value, "numpy") else value, dtype=detail)
    if kind == "deque":
        return deque(value, maxlen=detail)
    if kind == "defaultdict":
        return defaultdict(_FACTORIES.get(detail), value)
    return Path(value)


def _checked(value: Any, where: Where) -> Any:
    """Tried now, so that the user hears of it at the first epoch and not after a kill."""
    import torch

    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, weights_only=True)
    except Exception as error:
        place = "".join(f"[{key!r}]" for key in where)
        raise TypeError(
            f"Can't checkpoint the {type(value).__name__} at {place}: it would not load with "
            "weights_only=True. Have state_dict() return tensors, NumPy values and plain Python "
            "values, or allow the class with torch.serialization.add_safe_globals."
        ) from error
    return value
