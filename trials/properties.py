"""State that only a getter and a setter reach, in a form that a snapshot can watch."""

from __future__ import annotations

import io
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

from .introspection import is_a, is_subclass, per_class
from .object_state import Variable

Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]

_SIMULATORS = (("ale_py", "ALEInterface"), ("Box2D", "b2World"), ("mujoco", "MjData"))
_ARCHIVES = (("gzip", "GzipFile"), ("zipfile", "ZipFile"), ("tarfile", "TarFile"), ("h5py", "File"))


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
        **_of_attributes(torch.backends.cudnn, "benchmark", "deterministic", "allow_tf32"),
        **_of_attributes(torch.backends.mkldnn, "enabled"),
    )


def hidden_parts(thing: Any) -> Mapping[str, Any]:
    """By name, the state that an object keeps in C."""
    if is_a(thing, "numpy.random", "Generator"):  # That counts the generators spawned from it.
        return {"seed_seq": thing.bit_generator.seed_seq}
    if is_a(thing, "torch.jit", "ScriptModule"):
        return Properties(**_of_attributes(thing, "training")).variables()
    if is_a(thing, "sqlite3", "Cursor"):
        return {"connection": thing.connection}
    if is_a(thing, "sqlite3", "Connection"):
        database = _MemoryDatabase(thing)
        return Properties(tables=(database.dump, database.load)).variables()
    if is_a(thing, "ctypes", "_SimpleCData", "Array") and hasattr(thing, "_wrapper"):
        # Only multiprocessing's. Any other may hold an address.
        write = partial(memoryview(thing).cast("B").__setitem__, slice(None))
        return Properties(memory=(partial(bytes, thing), write)).variables()
    return {}


def is_out_of_reach(thing: Any) -> bool:
    """Whether its use changes it in a way that nothing can put back.

    That holds for a simulator, a pipe to another process, and an archive that is being written.
    """
    if not _may_be_out_of_reach(type(thing)):
        return False
    with suppress(ValueError, OSError):  # It is closed.
        thing = thing.buffer if type(thing) is io.TextIOWrapper else thing
        if _is_any_of(type(thing), _ARCHIVES):
            is_open = thing and getattr(thing, "fp", True) and not getattr(thing, "closed", False)
            return bool(is_open) and thing.mode in ("w", "wb", "x", "r+", 2)  # gzip's WRITE is 2.
        return not getattr(thing, "closed", False) and not isinstance(thing, io.IOBase)
    return False


@per_class
def _may_be_out_of_reach(kind: type) -> bool:
    others = ("multiprocessing.connection", "Connection"), ("io", "TextIOWrapper")
    return _is_any_of(kind, (*_SIMULATORS, *_ARCHIVES, *others))


def _is_any_of(kind: type, classes: Iterable[tuple[str, str]]) -> bool:
    return any(is_subclass(kind, *each) for each in classes)


def flag_of(event: Any) -> Mapping[str, Variable]:
    def put(is_set: bool) -> None:
        event.set() if is_set else event.clear()

    return Properties(is_set=(event.is_set, put)).variables()


def _of_attributes(owner: Any, *names: str) -> dict[str, Accessors]:
    return {name: (partial(getattr, owner, name), partial(setattr, owner, name)) for name in names}


class _MemoryDatabase:
    """One in memory. A database that has a file lasts by itself."""

    def __init__(self, connection: Any) -> None:
        self._connection, self._changes = connection, -1
        with suppress(sys.modules["sqlite3"].Error):  # It is closed.
            self._changes = connection.total_changes

    def dump(self) -> bytes | None:
        """``None`` until a row has changed."""
        if self._connection.total_changes == self._changes:
            return None
        cursor = self._connection.cursor()
        cursor.row_factory = None
        *_, file = cursor.execute("PRAGMA database_list").fetchall()[0]
        return None if file else bytes(self._connection.serialize())

    def load(self, tables: bytes) -> None:
        """By a copy, since a deserialized database would not show its uncommitted rows again."""
        with closing(sys.modules["sqlite3"].connect(":memory:")) as saved:
            saved.deserialize(tables)
            self._connection.commit()  # SQLite can't replace a database that is in use.
            saved.backup(self._connection)
        self._changes = -1
