"""A row for each epoch, in a file that spreadsheets and pandas read."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from .base import Observer, Progress
from .text_log import TextLog


class EpochCSV(Observer):
    """Writes ``epochs.csv``: the epoch, every metric, then the loop's own readings.

    A value that an epoch lacks is blank. A relative ``path`` is within the trial's folder.
    """

    _state_key = "EpochCSV"

    def __init__(self, path: str | Path = "epochs.csv") -> None:
        self._path = Path(path)
        self._columns = ["epoch"]
        self._rows = TextLog()
        self._file: TextIO | None = None

    def on_start(self, progress: Progress) -> None:
        if not progress.epoch:
            self._columns, self._rows = ["epoch"], TextLog()
        path = (progress.dir or Path()) / self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._close()
        # A new inode, so that a superseded attempt's open file reaches nobody.
        draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
        self._file = draft.open("w", encoding="utf-8", errors="backslashreplace", newline="")
        self._write_all()
        draft.replace(path)

    def on_epoch(self, progress: Progress) -> None:
        values = {**progress.metrics, **progress.readings, "epoch": progress.epoch}
        if added := [name for name in values if name not in self._columns]:
            self._columns += added
            self._rows = TextLog(self._rows.text().replace("\n", "," * len(added) + "\n"))
        row = _line(values.get(name) for name in self._columns)
        self._rows.append(row)
        if added:
            self._write_all()
        elif self._file is not None:
            self._file.write(row)
            self._file.flush()

    def on_end(self, progress: Progress) -> None:
        self._close()

    def state_dict(self) -> dict[str, Any]:
        return {"columns": list(self._columns), "rows": self._rows.blocks()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._columns, self._rows = list(state["columns"]), TextLog(state["rows"])

    def _write_all(self) -> None:
        # Through the open file, never by name: the name may be a later attempt's by now.
        if self._file is not None:
            self._file.seek(0)
            self._file.write(_line(map(_inert, self._columns)) + self._rows.text())
            self._file.flush()

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _inert(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
