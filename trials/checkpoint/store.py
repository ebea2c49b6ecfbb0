"""The checkpoint files of one ``observe`` call.

::

    resume-7.weights   the state dicts after epoch 7, under their `checkpoint=` names
    resume-7.pt        the loop's own state then, which names the best epoch so far
    best.pt            a hard link to the best epoch's weights

An epoch's weights are written once, also when it is the best. A state is written after the
weights that it needs, and they stay as long as it does: wherever a kill falls, the newest state
is whole, and so is the one before it.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ...storage.files.trial_folders import BEST_WEIGHTS, DRAFT_SUFFIX, RESUME_PREFIX
from ..weights_only import from_plain, to_plain

FORMAT_VERSION = 1

_NAME = re.compile(rf"{re.escape(RESUME_PREFIX)}(\d+)\.(pt|weights)")
_logger = logging.getLogger("trialyard")


class NewerCheckpoint(RuntimeError):
    """Written by a later release. Starting over would destroy what that release can resume."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    epoch: int
    best_epoch: int | None
    weights: dict[str, Any]
    state: dict[str, Any]


class CheckpointFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.best = folder / BEST_WEIGHTS
        self._kept: list[tuple[int, int | None]] = []  # (epoch, best epoch), oldest first.

    def save(
        self,
        epoch: int,
        best_epoch: int | None,
        weights: Mapping[str, Any],
        state: Mapping[str, Any] | None,
    ) -> None:
        """Without a ``state``, the epoch can be the best but can't be resumed from."""
        plain_weights, weights_recipe = to_plain(dict(weights))
        _write(self._weights(epoch), plain_weights)
        if state is not None:
            plain_state, state_recipe = to_plain(dict(state))
            record = {
                "version": FORMAT_VERSION,
                "best_epoch": best_epoch,
                "state": plain_state,
                "state_recipe": state_recipe,
                "weights_recipe": weights_recipe,
            }
            _write(self._state(epoch), record)
            self._kept = [*self._kept[-1:], (epoch, best_epoch)]
        if best_epoch == epoch:
            self._link_best(epoch)
        needed = {self._state(kept) for kept, _ in self._kept}
        needed |= {self._weights(e) for pair in [*self._kept, [best_epoch]] for e in pair if e}
        for _, path in self._files():
            if path not in needed:
                path.unlink(missing_ok=True)

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        epochs = {epoch for epoch, path in self._files() if path.suffix == ".pt"}
        for epoch in sorted(epochs, reverse=True):
            try:
                return self._load(epoch)
            except (NewerCheckpoint, MemoryError, PermissionError):
                raise
            except Exception as error:
                reason = str(error).partition("\n")[0]
                _logger.warning("Skipping the damaged checkpoint of epoch %d: %s", epoch, reason)
        return None

    def go_back_to(self, checkpoint: Checkpoint | None) -> None:
        """Remove what was written after it, and make ``best.pt`` its best epoch's."""
        if checkpoint is None or checkpoint.best_epoch is None:
            self.best.unlink(missing_ok=True)
        else:
            self._link_best(checkpoint.best_epoch)
        self._kept = [(checkpoint.epoch, checkpoint.best_epoch)] if checkpoint else []
        for epoch, path in self._files():
            if checkpoint is None or epoch > checkpoint.epoch:
                path.unlink(missing_ok=True)

    def _load(self, epoch: int) -> Checkpoint:
        record = _read(self._state(epoch))
        if record["version"] > FORMAT_VERSION:
            raise NewerCheckpoint(
                f"{self._state(epoch)} has checkpoint format {record['version']}, and this "
                f"trialyard reads up to {FORMAT_VERSION}. Upgrade trialyard."
            )
        if record["best_epoch"] not in (None, epoch):
            _verify(self._weights(record["best_epoch"]))
        return Checkpoint(
            epoch=epoch,
            best_epoch=record["best_epoch"],
            weights=from_plain(_read(self._weights(epoch)), record["weights_recipe"]),
            state=from_plain(record["state"], record["state_recipe"]),
        )

    def _link_best(self, epoch: int) -> None:
        draft = _draft(self.best)
        draft.unlink(missing_ok=True)
        try:
            os.link(self._weights(epoch), draft)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(self._weights(epoch), draft)
        draft.replace(self.best)
        draft.unlink(missing_ok=True)  # Renaming does nothing if both are links to one file.

    def _files(self) -> Iterator[tuple[int, Path]]:
        for path in list(self.folder.iterdir()):
            if match := _NAME.fullmatch(path.name):
                yield int(match[1]), path

    def _state(self, epoch: int) -> Path:
        return self.folder / f"{RESUME_PREFIX}{epoch}.pt"

    def _weights(self, epoch: int) -> Path:
        return self.folder / f"{RESUME_PREFIX}{epoch}.weights"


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


def _write(path: Path, content: Any) -> None:
    import torch

    draft = _draft(path)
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


def _read(path: Path) -> Any:
    import torch

    _verify(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def _verify(path: Path) -> None:
    # torch.load ignores the checksums, and would hand back a tensor with a flipped bit.
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile(f"{path.name} fails its checksum")


def _draft(path: Path) -> Path:
    return path.with_name(path.name + DRAFT_SUFFIX)
