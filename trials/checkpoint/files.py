"""Writing and checking the files of a checkpoint."""

from __future__ import annotations

import errno
import io
import pickle
import sys
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from ...storage.files import atomic_write, sync_to_disk

_PICKLE = "archive/data.pkl"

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
def opened(path: Path) -> Iterator[Any]:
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
        with opened(path) as file, suppress(pickle.UnpicklingError, KeyError):
            return _PlainUnpickler(io.BytesIO(zipfile.ZipFile(file).read(_PICKLE))).load()
    import torch

    with opened(path) as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def verify(path: Path) -> None:
    """torch.load ignores the checksums, and would hand back a tensor with a flipped bit."""
    with _required(path), opened(path) as file:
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
