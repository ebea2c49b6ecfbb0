"""Writing and reading one file of a checkpoint, with checksums."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ...storage.files.trial_folders import DRAFT_SUFFIX


class _Sink:
    """Keeps the OSError of a failed write, for which torch raises "unexpected pos"."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = error
            raise

    def flush(self) -> None:
        """The owner flushes."""


def write(path: Path, content: Any) -> None:
    import torch

    draft = draft_of(path)
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with draft.open("wb") as file:
            sink: Any = _Sink(file)
            try:
                torch.save(content, sink)
            except RuntimeError:
                if sink.error is None:
                    raise
            if sink.error is not None:
                raise sink.error
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        message = f"Can't save a checkpoint: {error.strerror}"
        raise OSError(error.errno, message, str(path)) from None
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def read(path: Path) -> Any:
    import torch

    verify(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def verify(path: Path) -> None:
    # torch.load ignores the checksums, and would hand back a tensor with a flipped bit.
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile(f"{path.name} fails its checksum")


def seal(folder: Path) -> dict[str, int]:
    """Bring the files that others wrote there to the disk. Returns each one's checksum."""
    checksums = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            checksums[path.relative_to(folder).as_posix()] = _checksum(file)
            os.fsync(file.fileno())
    return checksums


def verify_folder(folder: Path, checksums: Mapping[str, int]) -> None:
    for name, expected in checksums.items():
        with (folder / name).open("rb") as file:
            if _checksum(file) != expected:
                raise zipfile.BadZipFile(f"{name} fails its checksum")


def _checksum(file: BinaryIO) -> int:
    checksum = 0
    while chunk := file.read(1 << 20):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def draft_of(path: Path) -> Path:
    return path.with_name(path.name + DRAFT_SUFFIX)
