"""State that only a getter and a setter reach, in a form that a snapshot can watch."""

from __future__ import annotations

import io
import os
import sys
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from types import CodeType
from typing import Any

from .introspection import instance_test, is_subclass, module_of, nested_code, per_class
from .object_state import Variable

Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]
PartsOf = Callable[[Any], Mapping[str, Any]]
"""Gives the state that an object's attributes don't show, by name."""

_is_archive = instance_test("gzip.GzipFile", "zipfile.ZipFile", "tarfile.TarFile", "h5py.File")
_COMPRESSORS = ("zlib.Compress", "_bz2.BZ2Compressor", "_lzma.LZMACompressor")
_has_outside_state = instance_test(
    "ale_py.ALEInterface", "Box2D.b2World", "mujoco.MjData", "multiprocessing.connection.Connection"
)


class Properties(UserDict[str, Any]):
    """Plain values by name. One that can't be read, as from a closed database, is ``None``."""

    def __init__(self, **accessors: Accessors) -> None:
        self.data = accessors

    def __getitem__(self, name: str) -> Any:
        with suppress(Exception):
            return self.data[name][0]()
        return None

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not None and value != self[name]:
            self.data[name][1](value)

    def variables(self) -> dict[str, Variable]:
        return {name: Variable(name, self) for name in self}


def mark(read: Callable[[], object]) -> dict[str, Variable]:
    """For state that can't be put back: what ``read`` gives shows a change, and can't be saved."""
    return Properties(state=(lambda: _Mark(read()), lambda _: None)).variables()


class _Mark(str):
    def __reduce__(self) -> Any:
        raise TypeError("nothing can put it back as it was")


def library_globals() -> dict[str, Any]:
    """Those in which a library keeps what it learns."""
    store = getattr(sys.modules.get("pyro"), "get_param_store", None)
    return {"pyro.get_param_store()": store()} if store else {}


def torch_settings() -> Properties:
    """Those that hold for the whole process. Until torch is imported, there are none."""
    if (torch := sys.modules.get("torch")) is None:
        return Properties()
    return Properties(
        dtype=(
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        device=(lambda: str(torch.get_default_device()), torch.set_default_device),
        precision=(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        algorithms=(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        **_accessors(torch.backends.cudnn, "benchmark", "deterministic", "allow_tf32"),
        **_accessors(torch.backends.mkldnn, "enabled"),
    )


def environment_in(code: CodeType) -> dict[str, Variable]:
    """The environment variables that code may name. The others belong to a worker or a library."""
    codes = [each for each in nested_code(code) if "environ" in each.co_names]
    constants = (c if type(c) is tuple else [c] for each in codes for c in each.co_consts)
    names = {name for each in constants for name in each if type(name) is str}
    return {f"${name}": Variable(name, os.environ) for name in sorted(names) if name.isidentifier()}


def parts_by_class(table: Mapping[str, PartsOf]) -> PartsOf:
    """The table's keys are full names of classes, and the first that fits an object counts."""

    @per_class
    def entry(kind: type) -> PartsOf:
        fitting = (f for name, f in table.items() if is_subclass(kind, *name.rsplit(".", 1)))
        return next(fitting, lambda _: {})

    return lambda thing: entry(type(thing))(thing)


def _shared_memory(thing: Any) -> Mapping[str, Any]:
    if not hasattr(thing, "_wrapper"):  # Only multiprocessing's. Any other may hold an address.
        return {}
    write = partial(memoryview(thing).cast("B").__setitem__, slice(None))
    return Properties(memory=(partial(bytes, thing), write)).variables()


STATE_IN_C: dict[str, PartsOf] = {
    # That counts the generators spawned from it.
    "numpy.random.Generator": lambda each: {"seed_seq": each.bit_generator.seed_seq},
    "torch.jit.ScriptModule": lambda each: Properties(**_accessors(each, "training")).variables(),
    "numpy.ma.MaskedArray": lambda each: {"__dict__": vars(each)},
    "sqlite3.Cursor": lambda each: {"connection": each.connection},
    "sqlite3.Connection": lambda each: _MemoryDatabase(each).variables(),
    "ctypes._SimpleCData": _shared_memory,
    "ctypes.Array": _shared_memory,
}


def is_out_of_reach(thing: Any) -> bool:
    """Whether its use changes it in a way that nothing can put back.

    That holds for a simulator, a pipe to another process, a compressor, and an archive that is
    being written.
    """
    if (
        _has_outside_state(thing)
        or f"{module_of(type(thing))}.{type(thing).__name__}" in _COMPRESSORS
    ):
        return not getattr(thing, "closed", False)
    thing = thing.buffer if type(thing) is io.TextIOWrapper else thing
    if not (_is_archive(thing) and thing and getattr(thing, "fp", True)):
        return False
    is_writing = thing.mode in ("w", "wb", "x", "r+", 2)  # gzip's WRITE is 2.
    return is_writing and not getattr(thing, "closed", False)


def _accessors(owner: Any, *names: str) -> dict[str, Accessors]:
    return {name: (partial(getattr, owner, name), partial(setattr, owner, name)) for name in names}


class _MemoryDatabase(Properties):
    """One in memory. A database that has a file lasts by itself."""

    def __init__(self, connection: Any) -> None:
        super().__init__(tables=(self._dump, self._load))
        self._connection, self._changes = connection, -1
        with suppress(sys.modules["sqlite3"].Error):  # It is closed.
            self._changes = connection.total_changes

    def _dump(self) -> bytes | None:
        """``None`` until a row has changed."""
        if self._connection.total_changes == self._changes:
            return None
        cursor = self._connection.cursor()
        cursor.row_factory = None
        *_, file = cursor.execute("PRAGMA database_list").fetchall()[0]
        return None if file else bytes(self._connection.serialize())

    def _load(self, tables: bytes) -> None:
        """By a copy, since a deserialized database would not show its uncommitted rows again."""
        with closing(sys.modules["sqlite3"].connect(":memory:")) as saved:
            saved.deserialize(tables)
            self._connection.commit()  # SQLite can't replace a database that is in use.
            saved.backup(self._connection)
        self._changes = -1
