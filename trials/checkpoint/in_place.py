"""Reading a weights file straight into the tensors of a model and its optimizer.

``torch.load`` would hold a second copy of all of them. So the file's structure is first read with
empty tensors, each of which is matched with a live one, and the bytes then go there in pieces.
"""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from . import files

_PIECE_BYTES = 4 << 20
_DENSE = {b"_rebuild_tensor_v2", b"_rebuild_tensor_v3", b"_rebuild_parameter"}


class InPlaceReader:
    def __init__(self, path: Path, live: Mapping[str, Any], devices: Mapping[str, Any]) -> None:
        """``live`` has the states whose tensors may be overwritten, laid out like the file.

        ``devices`` is laid out likewise, and has the devices of tensors that do not exist yet.
        """
        self._path = path
        self._storages: dict[str, Any] = {}  # By the file's key for them.
        self._devices: dict[str, Any] = {}
        self.overwritten: list[Any] = []
        """The live tensors that ``read`` will fill."""
        with files.opened(path) as whole, zipfile.ZipFile(whole) as archive:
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
            return files.read(self._path)
        with files.opened(self._path) as whole, zipfile.ZipFile(whole) as archive:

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
