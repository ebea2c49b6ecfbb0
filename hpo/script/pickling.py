"""Pickling the objective for a fresh process, with what the set-up has made of this one.

The user's modules go by value. Importing them again would repeat their part of the set-up, and lose
any setting that the script has made in one.
"""

from __future__ import annotations

import importlib
import io
import linecache
import logging
import marshal
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any
from unittest.mock import patch

import cloudpickle
import numpy

from ...trials.introspection import is_lru_cache, is_users, is_users_class, module_of
from ...trials.properties import torch_settings
from ..effects.variables import take_snapshot
from ..worker.memory_study import as_pointer
from ..worker.spec import ObjectiveSpec

Setting = Callable[[], object]  # Makes a fresh process like this one in one respect.
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_received: dict[str, ModuleType] = {}


def dump(spec: ObjectiveSpec, file: IO[bytes]) -> None:
    snapshot = take_snapshot(spec.roots)
    reached = snapshot.watched.values()
    for each in reached:
        if issubclass(type(each.value), io.IOBase):
            with suppress(OSError, ValueError):
                if each.value.fileno() > 2:  # cloudpickle would send its text instead.
                    raise pickle.PicklingError(f"`{each.label}` is an open file")
    loaded = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    names = (name for name, its in loaded.items() if is_users(its) and its.get("__name__") == name)
    own = {name: sys.modules[name] for name in names}
    # A trial's own pickles look for functions and classes by their names.
    named = [e.value for e in reached if issubclass(type(e.value), FunctionType | type)]
    homes = {module_of(e) for e in named} - {"__main__"}
    homes |= {e.value.__name__ for e in reached if type(e.value) is ModuleType}
    modules = [own[n] for n in own if any(f"{home}.".startswith(f"{n}.") for home in homes)]
    of_main = {e.__qualname__: e for e in named if module_of(e) == "__main__"}
    settings: list[Setting] = [partial(numpy.seterr, **numpy.geterr())]
    if sklearn := sys.modules.get("sklearn"):
        settings.append(partial(sklearn.set_config, **sklearn.get_config()))
    filters: Any = warnings.filters
    for action, text, kind, where, _ in reversed(filters):
        if not is_users_class(kind):
            text, where = (getattr(each, "pattern", each or "") for each in (text, where))
            settings.append(partial(warnings.filterwarnings, action, text, kind, where))
    if torch := sys.modules.get("torch"):
        settings.append(partial(_set_torch, dict(torch_settings()), torch.is_grad_enabled()))
    cloudpickle.dump((sys.path, sys.argv, settings), file)
    with ExitStack() as registered:
        if spec.study and not spec.is_in_memory:  # As it is, and not with Optuna's own storage.
            plain = vars(as_pointer(spec.study))
            registered.enter_context(patch.dict(vars(spec.study), plain, clear=True))
        for module in own.values():
            cloudpickle.register_pickle_by_value(module)
            registered.callback(cloudpickle.unregister_pickle_by_value, module)
        sent = replace(spec, callbacks=()), _Globals(own["__main__"]), of_main, modules
        unused = (v for m in modules for v in vars(m).values() if not snapshot.reaches(v))
        left_out = {id(value) for value in unused if not (callable(value) or _can_pickle(value))}
        _ModulePickler(file, set(own.values()), left_out, snapshot.reaches).dump(sent)
    cloudpickle.dump(list(_log_settings()), file)


def load(file: Any) -> ObjectiveSpec:
    sys.path[:], sys.argv[:], settings = pickle.load(file)
    for setting in settings:
        setting()
    _whole_module("__main__")
    spec, main, of_main, _ = pickle.load(file)
    main.update(of_main | main)
    for name in _received.keys() & sys.modules.keys():
        package, _, last = name.rpartition(".")
        if package:  # A folder without an `__init__.py` has not come with its modules.
            vars(importlib.import_module(package)).setdefault(last, _received[name])
    for setting in pickle.load(file):
        setting()
    return spec  # type: ignore[no-any-return]


class _ModulePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: IO[bytes],
        modules: set[ModuleType],
        left_out: set[int],
        is_reached: Callable[[object], bool],
    ) -> None:
        """``left_out`` has the ids of globals that pickle refuses, and that no trial reaches."""
        super().__init__(file)
        self._modules, self._left_out, self._is_reached = modules, left_out, is_reached
        self.globals_ref.update({id(vars(module)): _Globals(module) for module in modules})

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is CodeType:  # With its text, for tracebacks and for the check of variables.
            linecache.getlines(thing.co_filename)
            return _load_code, (marshal.dumps(thing), linecache.cache.get(thing.co_filename))
        if type(thing) is ModuleType and thing in self._modules:
            state = {name: v for name, v in vars(thing).items() if id(v) not in self._left_out}
            state.pop("__builtins__", None)
            return _whole_module, (thing.__name__,), state
        is_empty_cache = is_lru_cache(thing) and not thing.cache_info().currsize
        # A cache's entries can't be sent.
        if is_empty_cache and is_users(getattr(thing.__wrapped__, "__globals__", {})):
            return _lru_cache, (thing.__wrapped__, thing.cache_parameters()), vars(thing)
        if type(thing) in _LOCKS and not self._is_reached(thing):  # Trials don't share this one.
            return _LOCKS[type(thing)], ()
        if id(thing) in self._left_out:
            return _nothing, ()
        if issubclass(type(thing), io.IOBase) and thing.closed:
            return io.StringIO, ()
        return super().reducer_override(thing)


class _Globals:
    """Stands in a pickle for a module's globals, which cloudpickle would copy for its functions."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        kept = ("__file__", "__package__", "__path__")
        known = {name: value for name, value in vars(self._module).items() if name in kept}
        return _globals_of, (self._module.__name__, known)


def _can_pickle(value: object) -> bool:
    with suppress(Exception):
        return type(value) is ModuleType or bool(cloudpickle.dumps(value))
    return False


def _lru_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _nothing() -> None:
    """Stands in a pickle for what is left out."""


def _globals_of(name: str, known: dict[str, Any]) -> dict[str, Any]:
    namespace = vars(_received.setdefault(name, ModuleType(name)))
    namespace.update(known)
    return namespace


def _whole_module(name: str) -> ModuleType:
    module = sys.modules[name] = _received.setdefault(name, ModuleType(name))
    return module


def _load_code(data: bytes, cached: tuple[int, float | None, list[str], str] | None) -> CodeType:
    code: CodeType = marshal.loads(data)
    if cached:  # Without its time, so that it is never compared with the file.
        linecache.cache[code.co_filename] = (cached[0], None, cached[2], cached[3])
    return code


def _log_settings() -> Iterator[Setting]:
    """Of each logger: its level, whether it propagates, and its handlers for files and streams."""
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            handlers = []
            for each in (h for h in logger.handlers if isinstance(h, logging.StreamHandler)):
                # A formatter of another class may hold anything.
                formatter = each.formatter if type(each.formatter) is logging.Formatter else None
                handlers.append((getattr(each, "baseFilename", None), each.level, formatter))
            yield partial(_set_logger, logger.name, logger.level, logger.propagate, handlers)


def _set_logger(name: str, level: int, propagates: bool, handlers: list[Any]) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate, has_its_own = propagates, bool(logger.handlers)
    for file, handler_level, formatter in handlers:
        if file or not has_its_own:  # A library adds its stream handler itself.
            handler = logging.FileHandler(file) if file else logging.StreamHandler()
            handler.setLevel(handler_level)
            handler.setFormatter(formatter)
            logger.addHandler(handler)


def _set_torch(settings: dict[str, Any], has_gradients: bool) -> None:
    importlib.import_module("torch").set_grad_enabled(has_gradients)
    torch_settings().update(settings)
