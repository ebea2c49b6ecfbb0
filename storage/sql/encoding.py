"""How Optuna's tables spell numbers, times, attributes and distributions."""

import json
import math
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from enum import Enum
from functools import lru_cache, reduce
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, json_to_distribution

from ..optuna_private import STORES_UTC, attributes_of

_SPECIAL = {"INF_POS": math.inf, "INF_NEG": -math.inf, "NAN": math.nan}


def store_float(value: float) -> tuple[float | None, str]:
    if math.isfinite(value):
        return float(value), "FINITE"
    return None, "NAN" if math.isnan(value) else "INF_POS" if value > 0 else "INF_NEG"


def load_float(value: float | None, kind: str) -> float:
    return _SPECIAL[kind] if value is None else value


def store_time(moment: datetime | None) -> str | None:
    """Optuna's objects hold naive local time, and its tables naive UTC or local time."""
    if moment is None:
        return None
    naive = moment.astimezone(UTC if STORES_UTC else None).replace(tzinfo=None)
    return naive.isoformat(" ", "microseconds")


def load_time(stored: datetime | str | None) -> datetime | None:
    if stored is None:
        return None
    moment = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
    return moment.replace(tzinfo=UTC).astimezone().replace(tzinfo=None) if STORES_UTC else moment


def store_json(value: Any) -> str:
    """NumPy values and tensors are stored as their numbers, and a class or function as its name."""
    return _ENCODER.encode(value)


def store_attrs(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: store_json(value) for key, value in values.items()}


def load_json(text: str) -> Any:
    """A value that MySQL cut short, for a client without strict mode, is left as its text."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def store_distribution(distribution: BaseDistribution) -> str:
    stored = {"name": type(distribution).__name__, "attributes": attributes_of(distribution)}
    choices = list(getattr(distribution, "choices", ()))
    if (exact := _tagged(choices)) != choices:
        stored["yard:choices"] = exact  # Stock Optuna passes over this key.
    return store_json(stored)


def load_distribution(text: str) -> BaseDistribution:
    # A name may mean another object by now, as after a notebook's cell has run again.
    return (_load_distribution.__wrapped__ if _NAME_TAG in text else _load_distribution)(text)


@lru_cache(maxsize=4096)
def _load_distribution(text: str) -> BaseDistribution:
    stored = json.loads(text)
    if stored.get("name") != "CategoricalDistribution":
        return json_to_distribution(text)
    choices = stored["attributes"]["choices"]
    if "yard:choices" in stored:
        choices = _restored(stored["yard:choices"])
    elif "yard:tuples" in stored:  # How earlier releases marked tuples.
        choices = _tuples(choices)
    distribution = CategoricalDistribution([None])  # Given unusual choices, it would warn again.
    distribution.choices = tuple(choices)
    return distribution


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if name := name_of(value):
        return name
    raise TypeError(
        f"A database cannot hold {value!r:.80} as an attribute or a choice. Use numbers, text, "
        "lists, dicts, or a module's classes and functions, and save other objects in files."
    )


_ENCODER = json.JSONEncoder(default=_plain)


# Choices that work in a study in memory, and that JSON would change or refuse.
#
# Those are tuples, dicts whose keys are not text, and objects with a name, such as
# ``torch.nn.ReLU``. They are tagged with their kind. Reading one loads no package and calls
# nothing: where its package is not loaded, as in the supervisor, an object stays its name.

_NAME_TAG = "yard:name"


class _Name(str):
    """In place of an object that is not loaded. A copy of the study keeps its tag."""


def _tagged(value: Any) -> Any:
    """What ``_restored`` turns back into the value, also after a trip through JSON."""
    if isinstance(value, list):
        return list(map(_tagged, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(_tagged, value))}
    if isinstance(value, dict):
        return {"dict": [_tagged(list(item)) for item in value.items()]}
    if isinstance(value, str | int | float):
        return {_NAME_TAG: value} if isinstance(value, _Name) else value
    return {_NAME_TAG: name} if (name := name_of(value)) else value


def _restored(stored: Any) -> Any:
    match stored:
        case list():
            return list(map(_restored, stored))
        case {"tuple": items}:
            return tuple(_restored(items))
        case {"dict": items}:
            return dict(_restored(items))
        case dict():
            return _named(stored[_NAME_TAG])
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
