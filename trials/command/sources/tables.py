"""Reading reports from a CSV or JSON Lines file while a program writes it."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..failures import CommandFailed
from ..lines import MAX_LINE_BYTES
from ..options import CSV_SUFFIXES
from .base import MetricReport, listed

_SEPARATORS = ",;\t|"
_MISSING = ("", "na", "n/a", "none", "null", "-")
_WRAPPED = re.compile(r"[\w.]+\(([^,()]+)[^()]*\)")  # Such as tensor(0.91, device='cuda:0').
_COMPARED_BYTES = 4096
_CHUNK_BYTES = 1 << 20


class TableSource:
    """``name`` is a file within the folder, and may have wildcards."""

    reads_output = False

    def __init__(self, monitor: str, folder: Path, name: str) -> None:
        self._monitor, self._folder, self._name = monitor, folder, name
        self._files: dict[Path, TableFile] = {}
        self._reporting: Path | None = None

    def read_earlier(self, output: str) -> list[MetricReport]:
        reports = [report for file in self._found() for report in file.read(skips_bad_rows=True)]
        for file in self._files.values():
            file.drop_unfinished_line()
        return reports

    def read(self, output: str, *, is_last: bool) -> list[MetricReport]:
        reports = []
        for file in self._found():
            if new := file.read(is_last=is_last):
                if self._reporting not in (None, file.path):
                    raise CommandFailed(
                        f"More than one file that matches {self._name!r} has {self._monitor!r}. "
                        "Set source to one of them."
                    )
                self._reporting = file.path
                reports += new
        return reports

    def why_none(self) -> str:
        if not self._files:
            return f"The command wrote no {self._name!r} in {{dir}}. Pass it {{dir}} to write to."
        names = {name for file in self._files.values() for name in file.names}
        return (
            f"{self._name!r} has no row with a number for {self._monitor!r}. Set monitor to a "
            f"name that it has: {listed(names) or 'none'}."
        )

    def _found(self) -> list[TableFile]:
        with suppress(OSError):  # The program may be removing a folder just now.
            exact = self._folder / self._name
            paths = [exact] if exact.exists() else list(self._folder.glob(self._name))
            for path in sorted(filter(Path.is_file, paths), key=lambda p: p.stat().st_mtime):
                self._files.setdefault(path, TableFile(path, self._monitor))
        return list(self._files.values())


class TableFile:
    """Gives each row once, whether the program appends to the file or writes all of it again."""

    def __init__(self, path: Path, monitor: str) -> None:
        self.path, self._monitor = path, monitor.lower()
        self.names: set[str] = set()
        self._given: list[str] = []
        self._start_over()

    def read(self, *, is_last: bool = False, skips_bad_rows: bool = False) -> list[MetricReport]:
        """An earlier kill may have left half a row, with another behind it."""
        new, is_csv = [], self.path.suffix.lower() in CSV_SUFFIXES
        for line in self._new_lines(is_last):
            value = None
            with suppress(*([CommandFailed] if skips_bad_rows else [])):
                row = self._csv_row(line) if is_csv else self._json_row(line)
                value = self._number(row, self._monitor)
            if value is None:
                continue
            report = MetricReport(value, self._count(row, "epoch"), self._count(row, "step"))
            if self._given[self._index : self._index + 1] != [repr(report)]:
                self._given[self._index :] = [repr(report)]
                new.append(report)
            self._index += 1
        return new

    def drop_unfinished_line(self) -> None:
        """A kill has cut it short, and the next attempt writes on behind it."""
        self._unfinished, self._open_row = b"", ""

    def _start_over(self) -> None:
        self._offset = self._index = 0
        self._head = self._end = self._unfinished = b""
        self._open_row, self._separator = "", ","
        self._header: list[str] = []

    def _new_lines(self, is_last: bool) -> Iterator[str]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            head = file.read(len(self._head))
            file.seek(self._offset - len(self._end))
            if (head, file.read(len(self._end))) != (self._head, self._end):
                self._start_over()
            file.seek(self._offset)
            while data := file.read(_CHUNK_BYTES):
                self._offset += len(data)
                self._head = (self._head + data[:_COMPARED_BYTES])[:_COMPARED_BYTES]
                self._end = (self._end + data)[-_COMPARED_BYTES:]
                *lines, rest = re.split(rb"[\r\n]", self._unfinished + data)
                self._unfinished = rest[-MAX_LINE_BYTES:]
                yield from map(_decoded, filter(None, lines))
        if is_last and self._unfinished:
            yield _decoded(self._unfinished)

    def _csv_row(self, line: str) -> dict[str, Any]:
        line, self._open_row = self._open_row + line, ""
        if not self._header:
            self._look_for_header(line)
            return {}
        try:
            cells = _cells(line, self._separator, strict=True)
        except csv.Error as error:
            if "end of data" in str(error):  # A cell in quotes goes on in the next line.
                self._open_row = line + " "
                return {}
            cells = _cells(line, self._separator)
        if self._monitor in map(str.lower, cells):  # A resumed program writes its header again.
            self._look_for_header(line)
            return {}
        if any(cells[len(self._header) :]):
            raise CommandFailed(
                f"A row of {self.path.name!r} has more cells than its header has names. Put a cell "
                f"that holds {self._separator!r} in quotes."
            )
        return dict(zip(self._header, cells, strict=False))

    def _look_for_header(self, line: str) -> None:
        split = {each: _cells(line.lstrip("#"), each) for each in _SEPARATORS}
        for separator, cells in sorted(split.items(), key=lambda each: -len(each[1])):
            if self._monitor in (header := [cell.lower() for cell in cells]):
                self._header, self._separator, self.names = header, separator, set(cells)
                return
        longest = max(split.values(), key=len)
        self.names = self.names or set(longest)

    def _json_row(self, line: str) -> dict[str, Any]:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            if self._monitor not in line.lower():
                return {}
            raise CommandFailed(
                f"A line of {self.path.name!r} has {self._monitor!r}, but is not JSON. Write one "
                "whole object on each line, as json.dumps does."
            ) from None
        flat = dict(_flattened(row)) if isinstance(row, dict) else {}
        self.names.update(flat if len(self.names) < 1000 else ())
        return {name.lower(): value for name, value in flat.items()}

    def _number(self, row: Mapping[str, Any], name: str) -> float | None:
        cell = row.get(name)
        if cell is None or (text := str(cell).strip()).lower() in _MISSING:
            return None
        if wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[1]
        if self._separator != "," and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            text = text.replace(",", ".")  # As R's write.csv2 does.
        try:
            return float(text.removesuffix("%"))
        except ValueError:
            raise CommandFailed(
                f"{self.path.name!r} gives {name!r} as {cell!r:.60}. Write one plain number, "
                "such as 0.91."
            ) from None

    def _count(self, row: Mapping[str, Any], name: str) -> float | None:
        with suppress(CommandFailed):
            count = self._number(row, name)
            return count if count is not None and math.isfinite(count) else None
        return None


def _decoded(line: bytes) -> str:
    return line.decode("utf-8-sig", errors="replace")


def _cells(line: str, separator: str, *, strict: bool = False) -> list[str]:
    line = line[: csv.field_size_limit()]
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=strict)
    return [cell.strip() for cell in next(reader)]


def _flattened(row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """``{"val": {"acc": 0.9}}`` has the name ``val.acc``."""
    for name, value in row.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", part) for inner, part in _flattened(value))
        else:
            yield name, value
