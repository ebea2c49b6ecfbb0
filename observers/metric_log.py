"""The observers that log metrics to a file: as rows of CSV, or as lines of JSON."""

from __future__ import annotations

import csv
import io
import json
import logging
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, SupportsFloat

from ..storage.files import atomic_write
from .base import FileObserver, Observer, Progress
from .meters import GroupMeter, widest_float
from .text_log import TextLog

if TYPE_CHECKING:
    import torch

_FORMAT_VERSION = 1
_logger = logging.getLogger("trialyard.metrics")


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


class MetricLogger:
    """Logs metrics through ``logging``, or with a ``path`` appends them to a JSON Lines file.

    A line has the keys ``name``, ``value``, ``global_step``, ``timestamp`` (UTC), ``extras`` and
    ``version`` (1). NaN and infinity are ``null``. The file only grows, so a step that is trained
    again after an interruption appears twice. Without a path, each value is an INFO record of the
    logger ``trialyard.metrics``, or a line on stderr if logging has no handler.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        self._path = None if path is None else Path(path).absolute()
        # Whoever makes one wants its records, which the root logger's default level would drop.
        if path is None and _logger.level == logging.NOTSET:
            _logger.setLevel(logging.INFO)

    def log_metric(
        self,
        name: str,
        value: SupportsFloat,
        global_step: int | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Log one value, with the step that it belongs to and any other facts about it."""
        record = {
            "name": name,
            "value": _number(name, value),
            "global_step": global_step,
            "timestamp": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "extras": dict(extras or {}),
        }
        if self._path is not None:
            _append(self._path, json.dumps(_jsonable({**record, "version": _FORMAT_VERSION})))
        elif _logger.hasHandlers():
            _logger.info("Benchmark metric: %s", record)
        elif _logger.isEnabledFor(logging.INFO):
            print(f"Benchmark metric: {record}", file=sys.stderr)


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"The metric {name!r} must be one number, but is {value!r}.")


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return value if isinstance(value, str | int | None) else str(value)


def _append(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # One write in append mode, so that workers can share a file.
    with path.open("ab", buffering=0) as file:
        file.write(line.encode() + b"\n")


class LoggingMetrics(Observer):
    """Sends the chosen metrics to a ``MetricLogger``: ``None`` chooses all that there are.

    Reading a batch's metric waits for the GPU, so give ``per_batch`` an interval.
    """

    def __init__(
        self,
        metric_logger: MetricLogger | None = None,
        *,
        per_batch: Sequence[str] | None = (),
        per_epoch: Sequence[str] | None = None,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
    ) -> None:
        self._metric_logger = metric_logger or MetricLogger()
        self._per_batch = [per_batch] if isinstance(per_batch, str) else per_batch
        self._per_epoch = [per_epoch] if isinstance(per_epoch, str) else per_epoch
        self.every_n_steps = every_n_steps
        self.every_n_secs = every_n_secs

    def on_step(self, progress: Progress) -> None:
        self._send(progress, self._per_batch, per="batch")

    def on_epoch(self, progress: Progress) -> None:
        self._send(progress, self._per_epoch, per="epoch")

    def _send(self, progress: Progress, names: Iterable[str] | None, *, per: str) -> None:
        place = {"trial": progress.trial, "epoch": progress.epoch, "phase": progress.phase}
        extras = {"per": per} | {key: value for key, value in place.items() if value is not None}
        for name in progress.metrics if names is None else names:
            if name in progress.metrics:
                value = progress.metrics[name]
                self._metric_logger.log_metric(name, value, progress.global_step, extras)
