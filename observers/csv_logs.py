"""The observers that write CSV: a row for each epoch, or for every so many batches."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ..storage.files import atomic_write
from .base import FileObserver, Progress
from .meters import GroupMeter, widest_float
from .text_log import TextLog

if TYPE_CHECKING:
    import torch


class EpochCSV(FileObserver):
    """Writes ``epochs.csv``: the epoch, every metric, then the loop's own readings.

    A value that an epoch lacks is blank. A relative ``path`` is within the trial's folder.
    """

    def __init__(self, path: str | Path = "epochs.csv") -> None:
        self._path = Path(path)
        self._columns = ["epoch"]
        self._rows = TextLog()

    def on_start(self, progress: Progress) -> None:
        if not progress.epoch:
            self._columns, self._rows = ["epoch"], TextLog()
        self._use(_new_file((progress.dir or Path()) / self._path, self._text(), sync=False))

    def on_epoch(self, progress: Progress) -> None:
        values = {**progress.metrics, **progress.readings, "epoch": progress.epoch}
        if added := [name for name in values if name not in self._columns]:
            self._columns += added
            self._rows = TextLog(self._rows.text().replace("\n", "," * len(added) + "\n"))
        row = _line(values.get(name) for name in self._columns)
        self._rows.append(row)
        if added and self._file:  # Through the open file: the name may be a later attempt's by now.
            self._file.seek(0)
        self._write(self._text() if added else row)

    def state_dict(self) -> dict[str, Any]:
        return {"columns": list(self._columns), "rows": self._rows.blocks()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._columns, self._rows = list(state["columns"]), TextLog(state["rows"])

    def _text(self) -> str:
        return _line(map(_inert, self._columns)) + self._rows.text()


def _new_file(path: Path, text: str, *, sync: bool) -> IO[str]:
    """A new inode, so that a superseded attempt's open file reaches nobody."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, sync=sync, keep_open=True) as file:
        file.write(text)
    return file


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _inert(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


class CSVBatchLogger(FileObserver):
    """Writes a ``GroupMeter``'s row every n batches and at each epoch's end, and resets the meter.

    The columns are ``epoch``, ``batch``, those of ``GroupMeter.value``, ``model_norm_sq`` (the sum
    of the squared parameters) and ``reg_loss`` (that times half the weight decay). Without a model,
    the last two are blank. A relative ``path`` is within the trial's folder. A resume restores the
    meter, and drops the rows from after its checkpoint. ``fit(groups=N)`` sets all this up; in your
    own loop, pass this in ``observers=`` and call the meter's ``update`` at each step.
    """

    def __init__(
        self,
        meter: GroupMeter,
        model: torch.nn.Module | None = None,
        weight_decay: float = 0.0,
        *,
        every_n_steps: int = 50,
        path: str | Path = "batches.csv",
    ) -> None:
        if every_n_steps < 1:
            raise ValueError(f"every_n_steps must be 1 or more, but is {every_n_steps}.")
        self.every_n_steps = every_n_steps
        self.meter = meter
        self._model = model
        self._weight_decay = weight_decay
        self._path = Path(path)
        self._last_batch = 0
        self._rows_in_epoch = 0

    def on_start(self, progress: Progress) -> None:
        path = (progress.dir or Path()) / self._path
        header = ",".join(["epoch", "batch", *self.meter.value(), "model_norm_sq", "reg_loss"])
        kept = _rows_up_to(path, header, progress.epoch or 0, self._rows_in_epoch)
        self._use(_new_file(path, "".join([header, "\n", *kept]), sync=True))
        self.meter.reset()

    def on_epoch_start(self, progress: Progress) -> None:
        self._last_batch = self._rows_in_epoch = 0

    def on_step(self, progress: Progress) -> None:
        if progress.phase == "train":
            self._write_row(progress)

    def on_epoch(self, progress: Progress) -> None:
        self._write_row(progress, batch=self._last_batch + self.meter.batches)
        self._rows_in_epoch = 0

    def on_end(self, progress: Progress) -> None:
        self._rows_in_epoch = 0
        super().on_end(progress)

    def state_dict(self) -> dict[str, Any]:
        return {
            "meter": self.meter.state_dict(),
            "in_epoch": (self._rows_in_epoch, self._last_batch),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.meter.load_state_dict(state["meter"])
        self._rows_in_epoch, self._last_batch = state.get("in_epoch", (0, 0))

    def _write_row(self, progress: Progress, batch: int | None = None) -> None:
        if self._file is None or not self.meter.batches:
            return
        self._last_batch = batch or progress.step or self._last_batch + self.meter.batches
        norm = self._model_norm_sq()
        reg_loss = None if norm is None else self._weight_decay / 2 * norm
        row = [progress.epoch, self._last_batch, *self.meter.value().values(), norm, reg_loss]
        self._write(_line(row))
        self._rows_in_epoch += 1
        self.meter.reset()

    def _model_norm_sq(self) -> float | None:
        if self._model is None:
            return None
        by_device: dict[torch.device, Any] = {}
        for weights in self._model.parameters():
            square = weights.detach().abs().to(widest_float(weights.device)).square().sum()
            by_device[weights.device] = by_device.get(weights.device, 0.0) + square
        return sum(map(float, by_device.values()), 0.0)


def _rows_up_to(path: Path, header: str, last_epoch: int, more: int) -> list[str]:
    """The file's whole rows from the epochs that the checkpoint holds, and some of the next."""
    try:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
    except FileNotFoundError:
        return []
    if lines[:1] != [header + "\n"]:
        return []
    whole = (line for line in lines if line[-1] == "\n" and line.count(",") == header.count(","))
    by_epoch = ((line.partition(",")[0], line) for line in whole)
    rows = [(int(epoch), line) for epoch, line in by_epoch if epoch.isdecimal()]
    following = [line for epoch, line in rows if epoch == last_epoch + 1]
    return [line for epoch, line in rows if epoch <= last_epoch] + following[:more]
