"""Turning a state into what ``torch.load`` reads with ``weights_only=True``, and back.

The plain form holds natural stand-ins, such as a float for a NumPy float, so that ``best.pt`` is
of use without trialyard. A separate recipe says how to get the exact types back.
"""

from __future__ import annotations

import copy
import io
import sys
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

Where = tuple[Any, ...]
Recipe = list[tuple[Where, str, Any]]

_PLAIN = frozenset({type(None), bool, int, float, complex, str})
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}


def to_plain(state: Any) -> tuple[Any, Recipe]:
    """Copies no tensor. Raises ``TypeError`` for a value that could not be loaded again."""
    import numpy

    recipe: Recipe = []
    torch = sys.modules.get("torch")  # A loop that has no need of it does not wait for its import.

    def visit(value: Any, where: Where) -> Any:
        if type(value) in _PLAIN:
            return value
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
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
            if torch and type(value) is torch.Size:
                return value
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, numpy.generic) and value.dtype.kind in "biufcU":
            recipe.append((where, "scalar", value.dtype.str))
            return visit(value.item(), where)
        if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufcU":
            recipe.append((where, "array", value.dtype.str))
            if not torch and value.dtype == numpy.uint8 and value.ndim == 1 and value.size:
                return value.tobytes()
            if value.dtype.kind == "U" or not torch:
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


def cpu_copy(value: Any, copies: dict[Any, Any] | None = None) -> Any:
    """A copy of a state that further training leaves alone. Tied weights stay one tensor."""
    copies = {} if copies is None else copies
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        own = copy.copy(value)
        for key, item in value.items():
            own[key] = cpu_copy(item, copies)
        return own
    if type(value) in (list, tuple):
        is_flat = _PLAIN.issuperset(map(type, value))
        return type(value)(value if is_flat else [cpu_copy(item, copies) for item in value])
    if not hasattr(value, "detach"):
        return copy.deepcopy(value)
    place: Any = id(value)
    with suppress(RuntimeError):  # A sparse tensor has no single address.
        place = value.data_ptr(), value.shape, value.stride(), value.dtype
    if place not in copies:
        copies[place] = value.detach().to("cpu", copy=True)
    return copies[place]


def size_of(value: Any) -> int:
    """The bytes in a state's tensors, roughly."""
    if isinstance(value, dict | list | tuple):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return int(value.numel() * value.element_size()) if hasattr(value, "numel") else 0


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
        value = bytearray(value) if type(value) is bytes else value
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
