"""What kind an object is, and whose code it is, found without importing or waking anything."""

from __future__ import annotations

import enum
import functools
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, TypeVar
from weakref import ref

import numpy as np

T = TypeVar("T")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, PurePath, enum.Enum, range)
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (
    f"{sysconfig.get_path('stdlib')}/",
    *(f"{_PACKAGE / name}/" for name in ("hpo", "trials", "observers", "storage")),
    str(_PACKAGE / "__"),
)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """A cache that keeps no class alive, since one that a trial defines may hold its model."""
    known: dict[ref[type], T] = {}  # A WeakKeyDictionary would take twice as long.

    def cached(kind: type) -> T:
        try:
            return known[ref(kind)]
        except KeyError:
            return known.setdefault(ref(kind, known.pop), function(kind))

    return cached


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's globals are the user's own, and neither a library's nor ours."""
    file = namespace.get("__file__")
    if namespace.get("__name__") == "__main__":
        return True
    return isinstance(file, str) and file.endswith(".py") and not _is_installed(file)


def module_of(kind: object) -> str:
    """A class of a C library may name none."""
    return str(getattr(kind, "__module__", "builtins"))


def is_standard(kind: type) -> bool:
    return module_of(kind).partition(".")[0] in sys.stdlib_module_names


@per_class
def is_users_class(kind: type) -> bool:
    module = sys.modules.get(module_of(kind))
    return module is None or is_users(getattr(module, "__dict__", {}))


@functools.cache  # Each checkpoint asks it about every frame on the stack.
def _is_installed(file: str) -> bool:
    if "site-packages" in file or "dist-packages" in file or file.startswith(_LIBRARIES):
        return True
    path, searched = Path(file).resolve(), {Path(entry).resolve() for entry in sys.path}
    return any(path in _installed_in(folder) for folder in searched.intersection(path.parents))


@functools.cache
def _installed_in(folder: Path) -> set[Path]:
    """The files that ``pip install --target`` has put there."""
    with suppress(OSError, ValueError):
        texts = (record.read_text() for record in folder.glob("*.dist-info/RECORD"))
        return {folder / line.partition(",")[0] for text in texts for line in text.splitlines()}
    return set()


def is_plain(value: object) -> bool:
    """By type, since ``isinstance`` would wake a lazy proxy."""
    return issubclass(type(value), _PLAIN)


def is_a(value: object, module: str, *names: str) -> bool:
    """Without importing the module."""
    return is_subclass(type(value), module, *names)


def is_subclass(kind: type, module: str, *names: str) -> bool:
    namespace = sys.modules.get(module)
    for name in names if namespace else ():
        base = getattr(namespace, name, None)
        if isinstance(base, type) and issubclass(kind, base):
            return True
    return False


def instance_test(*classes: str) -> Callable[[object], bool]:
    """A quicker ``is_a`` for the classes with these full names."""
    test = per_class(lambda kind: any(is_subclass(kind, *n.rsplit(".", 1)) for n in classes))
    return lambda value: test(type(value))


is_tensor = instance_test("torch.Tensor")
is_array = instance_test(
    "numpy.ndarray", "torch.Tensor", "pandas.DataFrame", "pandas.Series", "pandas.Index"
)
is_optimizer = instance_test("torch.optim.Optimizer")
is_lru_cache = instance_test("functools._lru_cache_wrapper")
_is_random = instance_test(
    "numpy.random.Generator", "numpy.random.RandomState", "random.Random", "torch.Generator"
)


def is_generator(value: object) -> bool:
    """Of random numbers."""
    return _is_random(value) and type(value) is not random.SystemRandom


def is_stateful(thing: object) -> bool:
    """Accelerate's loader has these methods even where they would fail."""
    has_methods = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    return has_methods and getattr(thing, "use_stateful_dataloader", True) is not False


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
