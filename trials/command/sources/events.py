"""Reading reports from the TensorBoard events that a program writes."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..failures import CommandFailed
from .base import MetricReport, listed

# A record is its length and a checksum, then its bytes and another checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


class EventSource:
    """Follows every event file below a folder. The name is a tag, or a run's folder and a tag."""

    reads_output = False

    def __init__(self, monitor: str, folder: Path) -> None:
        self._monitor, self._folder = monitor, folder
        self._offsets: dict[Path, int] = {}
        self._tags: set[str] = set()
        self._run: str | None = None
        self._seen: set[MetricReport] = set()

    def read_earlier(self, output: str) -> list[MetricReport]:
        return [report for _, report in self._new_reports()]

    def read(self, output: str, *, is_last: bool) -> list[MetricReport]:
        reports = []
        for name, report in self._new_reports():
            if self._run not in (None, name):
                raise CommandFailed(
                    f"The TensorBoard events have both {self._run!r} and {name!r}. "
                    "Set monitor to one of them."
                )
            self._run = name
            # Each rank may write the same. A program that gives no step has 0 throughout.
            if not (report.step and report in self._seen):
                self._seen.add(report)
                reports.append(report)
        return reports

    def why_none(self) -> str:
        if not self._offsets:
            return "The command wrote no TensorBoard events in {dir}. Pass it {dir} to log to."
        return (
            f"The command's TensorBoard events have no scalar {self._monitor!r}. Set monitor to "
            f"one that they have: {listed(self._tags) or 'none'}."
        )

    def _new_reports(self) -> list[tuple[str, MetricReport]]:
        found, wanted = [], self._monitor.lower()
        paths: list[Path] = []
        with suppress(OSError):  # The program may be removing a folder just now.
            paths = sorted(filter(Path.is_file, self._folder.rglob("*tfevents*")))
        for path in paths:
            for event in self._new_events(path):
                for entry in event.summary.value:
                    name = "/".join([*path.parent.relative_to(self._folder).parts, entry.tag])
                    if (value := _scalar(entry)) is None:
                        continue
                    self._tags.add(entry.tag)
                    with_run = len(wanted) > len(entry.tag) and f"/{name}".lower().endswith(
                        f"/{wanted}"
                    )
                    if wanted == entry.tag.lower() or with_run:
                        found.append((event.wall_time, name, MetricReport(value, step=event.step)))
        return [(name, report) for _, name, report in sorted(found, key=lambda each: each[0])]

    def _new_events(self, path: Path) -> Iterator[Any]:
        """TensorBoard's own reader checks each byte in Python, which a logged image makes slow."""
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event

        with suppress(FileNotFoundError), path.open("rb") as file:
            size = file.seek(0, 2)
            file.seek(self._offsets.setdefault(path, 0))
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length = _HEADER.unpack(header)[0]
                if file.tell() + length + _FOOTER_BYTES > size:
                    return
                record = file.read(length)
                self._offsets[path] = file.seek(_FOOTER_BYTES, 1)
                with suppress(DecodeError):
                    yield Event.FromString(record)


def _scalar(entry: Any) -> float | None:
    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    if not entry.HasField("tensor") or entry.tensor.tensor_shape.dim:
        return None
    from tensorboard.util.tensor_util import make_ndarray

    array = make_ndarray(entry.tensor)
    return float(array) if array.dtype.kind in "fiu" else None
