"""Telling from its bytecode that a function only computes a number, and so is safe to call."""

from __future__ import annotations

import dis
import inspect
from numbers import Number
from types import FunctionType
from typing import Any

import numpy

_PURE_BUILTINS = (abs, float, int, len, max, min, pow, round)
_UNSAFE_OPERATIONS = (
    *("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_"),
    *("FOR_ITER", "MAKE_FUNCTION", "IMPORT_"),
)
_MISSING = object()


def is_pure(rule: Any) -> bool:
    """It may read numbers, do arithmetic and call mathematical functions. In doubt, it is not."""
    function = getattr(rule, "func", rule)
    if not isinstance(function, FunctionType):
        return False
    code = list(dis.get_instructions(function))
    if any(each.opname.startswith(_UNSAFE_OPERATIONS) for each in code):
        return False
    try:
        outer = inspect.getclosurevars(function)
    except ValueError:  # One of its variables has no value yet.
        return False
    keywords = {**(function.__kwdefaults__ or {}), **getattr(rule, "keywords", {})}
    named = (outer.nonlocals, outer.globals, outer.builtins, keywords)
    values = [*(v for each in named for v in each.values()), *(function.__defaults__ or ())]
    values += getattr(rule, "args", ())
    attributes = {each.argval for each in code if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    return all(_is_mathematical(each) for each in values if callable(each)) and all(
        _is_plain_attribute(name, values) for name in attributes
    )


def _is_plain_attribute(name: str, owners: list[Any]) -> bool:
    """Such as ``args.warmup`` or ``math.cos``, but not ``rates.append``."""
    members = (inspect.getattr_static(owner, name, _MISSING) for owner in owners)
    found = [each for each in members if each is not _MISSING]
    return bool(found) and all(isinstance(m, Number) or _is_mathematical(m) for m in found)


def _is_mathematical(function: Any) -> bool:
    is_known = any(function is each for each in _PURE_BUILTINS) or type(function) is numpy.ufunc
    return is_known or (inspect.isbuiltin(function) and function.__module__ == "math")
