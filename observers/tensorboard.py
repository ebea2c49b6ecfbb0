"""A trial's curves and HParams row as TensorBoard's event files, without torch or a thread.

There is no experiment summary: TensorBoard works the columns out from the rows, which is what
keeps conditional parameters visible.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from numbers import Real
from pathlib import Path
from typing import Any

from ..storage.files import atomic_write
from .base import FileObserver, Progress
from .text_log import TextLog

PREFIX = "events.out.tfevents."
# The capital sorts these first, and the HParams tab shows only its first few metrics unasked.
BEST_TAG = "Result/best"
OBJECTIVE_TAG = "Result/objective"
CURVE_TAG = "reported/value"

# TensorBoard believes the first start and the first end that it reads. So they have a file of
# their own, which sorts first and is replaced when more is known.
_ROW_FILE = f"{PREFIX}0000000000.hparams"
_KIND = "epochs"
_FLOAT32_MAX = 3.4028234e38


def new_file(folder: Path, kind: str) -> Path:
    """A name that sorts after those made before it: TensorBoard reads files in that order."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return folder / f"{PREFIX}{seconds:010d}.{nanoseconds:09d}.{kind}"


def empty_files(folder: Path, kind: str) -> None:
    """Put an empty file in place of each: a watching TensorBoard sticks at one that is gone."""
    for path in list(folder.glob(f"{PREFIX}*.{kind}")):
        path.unlink(missing_ok=True)
        path.touch()


def encode(events: Iterable[Any]) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = BytesIO()
    writer = RecordWriter(buffer)
    for one in events:
        writer.write(one.SerializeToString())
    return buffer.getvalue()


def event(**fields: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=time.time(), **fields)


def header() -> Any:
    return event(file_version="brain.Event:2")


def scalars(values: Mapping[str, float], step: int) -> Any:
    entries = [{"tag": tag, "simple_value": _float32(value)} for tag, value in values.items()]
    return event(step=step, summary={"value": entries})


def _float32(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) > _FLOAT32_MAX else value


def record_trial(
    folder: Path,
    *,
    params: Mapping[str, Any],
    value: float | Sequence[float] | None,
    failed: bool,
    curve: Mapping[int, float] | None = None,
    distributions: Mapping[str, Any] | None = None,
) -> None:
    """Write the whole row of a trial that has ended, in place of any earlier one."""
    write_row(folder, params, distributions, failed=failed)
    records = [header()]
    records += [scalars({CURVE_TAG: v}, step) for step, v in sorted((curve or {}).items())]
    if value is not None:
        values = list(value) if isinstance(value, Sequence) else [value]
        suffixes = [""] if len(values) == 1 else [f"_{i}" for i in range(len(values))]
        tagged = {OBJECTIVE_TAG + s: float(v) for s, v in zip(suffixes, values, strict=True)}
        records.append(scalars(tagged, 0))
    empty_files(folder, "result")
    new_file(folder, "result").write_bytes(encode(records))


def has_row(folder: Path) -> bool:
    return (folder / _ROW_FILE).exists()


def write_row(
    folder: Path,
    params: Mapping[str, Any],
    distributions: Mapping[str, Any] | None,
    *,
    failed: bool | None = None,
) -> None:
    """``failed`` is ``None`` while the trial runs."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    start = HParamsPluginData(session_start_info={"start_time_secs": time.time()})
    for name, value in params.items():
        # TensorBoard can sort and filter a column of one type only, unlike [None, 5, 10].
        choices = getattr((distributions or {}).get(name), "choices", ())
        is_mixed = len({_cell(choice)[0] for choice in choices}) > 1
        setattr(start.session_start_info.hparams[name], *_cell(str(value) if is_mixed else value))
    records = [header(), _plugin_event("session_start_info", start)]
    if failed is not None:
        status = "STATUS_FAILURE" if failed else "STATUS_SUCCESS"
        end = HParamsPluginData(session_end_info={"status": status, "end_time_secs": time.time()})
        records.append(_plugin_event("session_end_info", end))
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / _ROW_FILE, "wb", sync=False) as file:
        file.write(encode(records))


def _cell(value: object) -> tuple[str, bool | float | str]:
    if isinstance(value, bool):
        return "bool_value", value
    if isinstance(value, Real) and math.isfinite(value):
        return "number_value", float(value)
    return "string_value", str(value).encode(errors="backslashreplace").decode()


def _plugin_event(kind: str, data: Any) -> Any:
    plugin_data = {"plugin_name": "hparams", "content": data.SerializeToString()}
    entry = {
        "tag": f"_hparams_/{kind}",
        "metadata": {"plugin_data": plugin_data},
        "tensor": {"dtype": "DT_FLOAT", "float_val": [0.0]},
    }
    return event(summary={"value": [entry]})


class TensorBoard(FileObserver):
    """Writes one run into the trial's folder, with the epoch as step, and its HParams row.

    A resumed trial rewrites its curve from the checkpoint, so no epoch is doubled or missing.

    | Tag | Value |
    |---|---|
    | `loss/train`, `acc/val`, … | A step's `loss`, and a metric logged as `val_acc`. |
    | `metrics/NAME` | Any other value of an epoch. A name with a `/` is its own tag. |
    | `loss/val_ema`, `early_stopping/…` | Early stopping's moving average and count. |
    | `lr/…`, `throughput/…`, `gpu/…` | Learning rates, speed and the GPU's readings. |
    | `Result/best`, `Result/objective` | The best value so far, and what the objective returned. |
    | `reported/value` | The curve of an objective that only calls `trial.report`. |
    """

    def __init__(self) -> None:
        self._history = TextLog()

    def on_start(self, progress: Progress) -> None:
        if (folder := progress.dir) is None:
            raise ValueError("TensorBoard needs a folder to write into: set Progress.dir.")
        folder.mkdir(parents=True, exist_ok=True)
        if not progress.epoch:
            self._history = TextLog()
        if progress.params is not None and not (progress.epoch and has_row(folder)):
            write_row(folder, progress.params, progress.distributions)
        # A new file, so that epochs past the checkpoint are gone, and whatever a superseded
        # attempt still writes reaches nobody.
        empty_files(folder, _KIND)
        self._use(new_file(folder, _KIND).open("xb"))
        # This makes a TensorBoard that is already watching forget the run's epochs.
        restart = event(step=1, session_log={"status": "START"})
        self._write(encode([header(), restart]) + bytes.fromhex(self._history.text()))

    def on_epoch(self, progress: Progress) -> None:
        values = {tag(name, progress.averaged): value for name, value in progress.metrics.items()}
        values.update(progress.readings)
        if progress.best is not None:
            values[BEST_TAG] = progress.best
        record = encode([scalars(values, progress.epoch or 0)])
        self._history.append(record.hex())
        self._write(record)

    def on_end(self, progress: Progress) -> None:
        super().on_end(progress)
        if progress.dir and progress.params is not None and progress.outcome is not None:
            failed = progress.outcome in ("error", "oom")
            write_row(progress.dir, progress.params, progress.distributions, failed=failed)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history.blocks()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._history = TextLog(state["history"])


def tag(name: str, averaged: frozenset[str] = frozenset()) -> str:
    """``val_acc`` is ``acc/val`` and a step's ``acc`` is ``acc/train``, so they sit together."""
    phase, _, rest = name.partition("_")
    if "/" in name:
        return name
    if rest and phase in ("train", "val", "test"):
        return f"{rest}/{phase}"
    return f"{name}/train" if name == "loss" or name in averaged else f"metrics/{name}"
