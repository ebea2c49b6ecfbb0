"""TensorBoard's event files, written without torch and without a thread."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

PREFIX = "events.out.tfevents."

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


def restart() -> Any:
    """Makes a TensorBoard that is already watching forget the run's epochs."""
    return event(step=1, session_log={"status": "START"})


def scalars(values: Mapping[str, float], step: int) -> Any:
    entries = [{"tag": tag, "simple_value": _float32(value)} for tag, value in values.items()]
    return event(step=step, summary={"value": entries})


def _float32(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) > _FLOAT32_MAX else value
