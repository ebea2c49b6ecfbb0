"""Writing, checking and reading the files of a checkpoint."""

from __future__ import annotations

import errno
import io
import pickle
import re
import sys
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...storage.files import atomic_write, sync_to_disk

_PICKLE = "archive/data.pkl"
_PIECE_BYTES = 4 << 20
_DENSE = {b"_rebuild_tensor_v2", b"_rebuild_tensor_v3", b"_rebuild_parameter"}

_writing = threading.local()


class Damaged(Exception):
    """A file is missing, or was read without an error and is not what was written."""


class _WatchedFile:
    """Keeps the error of a read or a write. torch and zipfile both raise another in its place."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: BaseException | None = None

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._file, name)

        def watched(*args: Any) -> Any:
            try:
                return attribute(*args)
            except BaseException as error:
                is_garbage = isinstance(error, ValueError | OverflowError)
                if not (
                    name == "seek" and (is_garbage or getattr(error, "errno", 0) == errno.EINVAL)
                ):
                    self.error = error  # A seek to an impossible place is the file's own fault.
                raise

        setattr(self, name, watched if callable(attribute) else attribute)
        return getattr(self, name)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("_codecs", "encode"):  # That is how bytes are stored.
            raise pickle.UnpicklingError(f"{module}.{name} is no plain value")
        return super().find_class(module, name)


@contextmanager
def _watched(file: IO[bytes]) -> Iterator[Any]:
    watched = _WatchedFile(file)
    try:
        yield watched
    finally:
        if watched.error is not None:
            raise watched.error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file, _watched(file) as watched:
        yield watched


def write(path: Path, content: Any, *, sync: bool = True) -> None:
    """In the format of ``torch.save``, also for a loop that has not imported torch."""
    try:
        with atomic_write(path, "wb", sync=sync) as draft:
            if sync:
                with _watched(draft) as file:
                    _save(content, file)
            else:  # It is small, and torch would write it in hundreds of pieces.
                _save(content, whole := io.BytesIO())
                draft.write(whole.getbuffer())
    except OSError as error:
        message = f"Can't save a checkpoint: {error.strerror}"
        raise OSError(error.errno, message, str(path)) from None


def read(path: Path) -> Any:
    if "torch" not in sys.modules:
        with _opened(path) as file, suppress(pickle.UnpicklingError, KeyError):
            return _PlainUnpickler(io.BytesIO(zipfile.ZipFile(file).read(_PICKLE))).load()
    import torch

    with _opened(path) as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def verify(path: Path) -> None:
    """torch.load ignores the checksums, and would hand back a tensor with a flipped bit."""
    with _required(path), _opened(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                is_whole = archive.testzip() is None
        except MemoryError:
            raise
        except Exception as error:  # Garbage gives errors of many kinds.
            raise Damaged(f"{path.name} is cut short or garbled ({error})") from None
        if not is_whole:
            raise Damaged(f"{path.name} fails its checksum")


def sync(path: Path) -> None:
    with path.open("rb") as file:
        sync_to_disk(file.fileno())


def sync_folder(folder: Path) -> dict[str, int]:
    """Bring the files that others wrote there to the disk. Returns each one's checksum."""
    checksums = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            checksums[path.relative_to(folder).as_posix()] = _checksum(file)
            sync_to_disk(file.fileno())
    return checksums


def verify_folder(folder: Path, checksums: Mapping[str, int]) -> None:
    for name, expected in checksums.items():
        with _required(folder / name), (folder / name).open("rb") as file:
            if _checksum(file) != expected:
                raise Damaged(f"{name} fails its checksum")


@contextmanager
def _required(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None


def _checksum(file: IO[bytes]) -> int:
    checksum = 0
    while chunk := file.read(1 << 20):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _save(content: Any, file: IO[bytes]) -> None:
    """Tensors leave their device one at a time."""
    if "torch" not in sys.modules:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_PICKLE, pickle.dumps(content, 2))
            archive.writestr("archive/version", "3")
        return
    import torch

    _record_tensors_as_on_cpu()
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    _writing.is_ours = True
    try:
        torch.save(content, file)
    finally:
        _writing.is_ours = False
        torch.serialization.set_crc32_options(had_checksums)


@cache
def _record_tensors_as_on_cpu() -> None:
    """So that our files load on a machine without a GPU, though no copy was made to save them."""
    import torch

    def location(storage: Any) -> str | None:
        is_ours = getattr(_writing, "is_ours", False) and storage.device.type != "meta"
        return "cpu" if is_ours else None

    # torch asks in order of priority, and its own begin at 10.
    torch.serialization.register_package(7, location, lambda storage, location: None)


class InPlaceReader:
    """Reads a weights file straight into the tensors of a model and its optimizer.

    ``torch.load`` would hold a second copy of all of them. So the file's structure is first read
    with empty tensors, each of which is matched with a live one, and the bytes go there in pieces.
    """

    def __init__(self, path: Path, live: Mapping[str, Any], devices: Mapping[str, Any]) -> None:
        """``live`` has the states whose tensors may be overwritten, laid out like the file.

        ``devices`` is laid out likewise, and has the devices of tensors that do not exist yet.
        """
        self._path = path
        self._storages: dict[str, Any] = {}  # By the file's key for them.
        self._devices: dict[str, Any] = {}
        self.overwritten: list[Any] = []
        """The live tensors that ``read`` will fill."""
        with _opened(path) as whole, zipfile.ZipFile(whole) as archive:
            self._prefix = archive.namelist()[0].partition("/")[0]
            self._pickled = archive.read(f"{self._prefix}/data.pkl")
        if not set(re.findall(rb"\n(_rebuild_\w+)\n", self._pickled)) <= _DENSE:
            return  # Sparse and quantized tensors, and subclasses, are left to torch.
        empty: dict[str, Any] = {}
        saved = self._unpickle(empty, lambda _, size: _new_storage(size, "meta"))
        keys = {id(storage): key for key, storage in empty.items()}
        taken: set[int] = set()
        for tensor, twin in _pairs(saved, live):
            key = keys.get(id(tensor.untyped_storage()))
            if key is None or _layout(tensor) != _layout(twin) or twin.is_meta:
                continue
            storage = twin.untyped_storage()
            if key not in self._storages and id(storage) not in taken:
                self._storages[key] = storage
                taken.add(id(storage))
            if self._storages.get(key) is storage:
                self.overwritten.append(twin)
        for tensor, device in _pairs(saved, devices):
            if tensor.ndim and (key := keys.get(id(tensor.untyped_storage()))):
                self._devices[key] = device

    def read(self) -> Any:
        """The file's content. Its tensors that have a live twin are that twin's memory."""
        if not self._storages:
            return read(self._path)
        with _opened(self._path) as whole, zipfile.ZipFile(whole) as archive:

            def filled(key: str, size: int) -> Any:
                storage = self._storages.get(key)
                if storage is None:
                    storage = _new_storage(size, self._devices.get(key, "cpu"))
                with archive.open(f"{self._prefix}/data/{key}") as file:
                    _fill(storage, file)
                return storage

            return self._unpickle({}, filled)

    def back_up(self, file: IO[bytes]) -> None:
        """Write out what ``read`` will overwrite."""
        file.seek(0)
        for storage in self._storages.values():
            for piece in _pieces(storage):
                file.write(np.from_dlpack(piece.cpu()).data)  # `numpy()` fixes its size.

    def undo(self, file: IO[bytes]) -> None:
        file.seek(0)
        for storage in self._storages.values():
            _fill(storage, file)

    def _unpickle(self, storages: dict[str, Any], make: Callable[[str, int], Any]) -> Any:
        """What ``torch.load(weights_only=True)`` does, with storages of our making."""
        import torch
        from torch._weights_only_unpickler import Unpickler

        def persistent_load(saved: tuple[Any, ...]) -> Any:
            _, kind, key, _, count = saved
            dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
            if key not in storages:
                storages[key] = make(key, count * dtype.itemsize)
            typed: Any = torch.storage.TypedStorage
            return typed(wrap_storage=storages[key], dtype=dtype, _internal=True)

        unpickler: Any = Unpickler(io.BytesIO(self._pickled), encoding="utf-8")
        unpickler.persistent_load = persistent_load
        return unpickler.load()


def _pairs(saved: Any, other: Any) -> Iterator[tuple[Any, Any]]:
    """Each saved tensor, with what stands in the same place in ``other``."""
    import torch

    if isinstance(saved, torch.Tensor):
        yield saved, other
    elif isinstance(saved, Mapping):
        for key, item in saved.items():
            if isinstance(other, torch.device):  # It stands for all below it.
                yield from _pairs(item, other)
            elif isinstance(other, Mapping) and key in other:
                yield from _pairs(item, other[key])


def _layout(tensor: Any) -> tuple[Any, ...] | None:
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    size = tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), size


def _new_storage(size: int, device: Any) -> Any:
    import torch

    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _pieces(storage: Any) -> Any:
    import torch

    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.split(_PIECE_BYTES) if len(whole) else ()  # type: ignore[no-untyped-call]


def _fill(storage: Any, file: IO[bytes]) -> None:
    import torch

    for piece in _pieces(storage):
        piece.copy_(torch.frombuffer(bytearray(file.read(len(piece))), dtype=torch.uint8))
