"""A trial's curves in TensorBoard."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ..base import Observer, Progress
from ..text_log import TextLog
from . import event_file, hparams

_KIND = "epochs"


class TensorBoard(Observer):
    """Writes one run into the trial's folder, with the epoch as step, and its HParams row."""

    _state_key = "TensorBoard"

    def __init__(self) -> None:
        self._history = TextLog()
        self._file: BinaryIO | None = None

    def on_start(self, progress: Progress) -> None:
        folder = _folder(progress)
        folder.mkdir(parents=True, exist_ok=True)
        if not progress.epoch:
            self._history = TextLog()
        # A new file, so that epochs past the checkpoint are gone, and whatever a superseded
        # attempt still writes reaches nobody.
        event_file.empty_files(folder, _KIND)
        if progress.params is not None:
            hparams.write_row(folder, progress.params)
        self._close()
        self._file = event_file.new_file(folder, _KIND).open("xb")
        self._write(
            event_file.encode([event_file.header(), event_file.restart()])
            + bytes.fromhex(self._history.text())
        )

    def on_epoch(self, progress: Progress) -> None:
        values = {tag(name, progress.averaged): value for name, value in progress.metrics.items()}
        values.update(progress.readings)
        if progress.best is not None:
            values[hparams.BEST_TAG] = progress.best
        record = event_file.encode([event_file.scalars(values, progress.epoch or 0)])
        self._history.append(record.hex())
        self._write(record)

    def on_end(self, progress: Progress) -> None:
        self._close()
        if progress.params is not None and progress.outcome is not None:
            failed = progress.outcome in ("error", "oom")
            hparams.write_row(_folder(progress), progress.params, failed=failed)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history.blocks()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._history = TextLog(state["history"])

    def _write(self, records: bytes) -> None:
        if self._file is not None:
            self._file.write(records)
            self._file.flush()

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def tag(name: str, averaged: frozenset[str] = frozenset()) -> str:
    """``val_acc`` is ``acc/val`` and a step's ``acc`` is ``acc/train``, so they sit together."""
    phase, _, rest = name.partition("_")
    if "/" in name:
        return name
    if rest and phase in ("train", "val", "test"):
        return f"{rest}/{phase}"
    return f"{name}/train" if name == "loss" or name in averaged else f"metrics/{name}"


def _folder(progress: Progress) -> Path:
    if progress.dir is None:
        raise ValueError("TensorBoard needs a folder to write into: set Progress.dir.")
    return progress.dir
