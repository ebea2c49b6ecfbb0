"""Attributes that a database gives back as another type than the memory of a study would."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy


def type_warning(key: str, value: Any) -> str | None:
    if key.startswith("yard:") or (change := _change(value)) is None:
        return None
    return (
        f"Warning: set_user_attr({key!r}) was given {change}, since the study is kept in a "
        "database. Store plain numbers, texts, lists and dicts, as with .item() or .tolist(), "
        "and save other objects in files."
    )


def _change(value: Any) -> str | None:
    """A NumPy scalar comes back as the number that it stands for, which serves as well."""
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            return "a dict whose keys will come back as texts"
        value = list(value.values())
    if isinstance(value, list):
        return next(filter(None, map(_change, value)), None)
    if isinstance(value, tuple):
        back = "a list"
    elif isinstance(value, Enum):
        back = "its value"
    elif hasattr(value, "tolist") and not isinstance(value, numpy.generic):
        back = "a list" if getattr(value, "ndim", 1) else "a number"
    else:
        return None
    return f"a value of type {type(value).__name__}, which will come back as {back}"
