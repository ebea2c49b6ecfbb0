"""The reports so far, on disk, for the attempt that resumes a program.

The tracker's own checkpoint would import torch. This file is JSON Lines: a header with the format
and the metric's name, then one line for each report. It lies beside ``{dir}``, and stays as long.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TextIO

from ...storage.trial_folders import DRAFT_SUFFIX
from ..paths import RunPaths
from .failures import CommandFailed

FILE_NAME = "reports.jsonl"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class RecordedReport:
    """The names of these fields are part of the format."""

    value: float
    epoch: float | None
    step: float | None
    seconds: float
    """Since the report before it, or since the program started."""
    is_first: bool
    """Of its attempt, so that its seconds hold the program's start."""
    read_at: float
    """By the clock that stamps the files."""


class ReportRecord:
    def __init__(self, paths: RunPaths, monitor: str) -> None:
        self._paths, self._path, self._monitor = paths, paths.records / FILE_NAME, monitor
        self._file: TextIO | None = None
        self._clock_offset = 0.0

    def now(self) -> float:
        """A file server's clock may differ from this host's."""
        return time.time() + self._clock_offset

    def load(self) -> list[RecordedReport]:
        reports = []
        with suppress(FileNotFoundError, ValueError):  # A kill may have cut the last line short.
            first, *lines = self._path.read_bytes().splitlines()
            header = json.loads(first)
            if header["version"] > FORMAT_VERSION:
                raise CommandFailed(
                    f"{self._path} has format {header['version']}, and this trialyard reads up to "
                    f"{FORMAT_VERSION}. Upgrade trialyard."
                )
            for line in lines if header["monitor"] == self._monitor else ():
                reports.append(RecordedReport(**json.loads(line)))
        return reports

    def replace(self, reports: Sequence[RecordedReport]) -> None:
        """With a new file, so that whatever a superseded attempt appends reaches nobody."""
        self._paths.check_held()
        self.close()
        header = json.dumps({"version": FORMAT_VERSION, "monitor": self._monitor})
        draft = self._path.with_name(f"{FILE_NAME}.{os.getpid()}{DRAFT_SUFFIX}")
        self._file = draft.open("w")
        self._write("".join([header, "\n", *map(_line, reports)]))
        offset = draft.stat().st_mtime - time.time()
        self._clock_offset = offset if abs(offset) > 0.05 else 0.0  # The stamps are coarse.
        draft.replace(self._path)

    def append(self, report: RecordedReport) -> None:
        self._write(_line(report))

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # The write has raised it already.
                self._file.close()

    def _write(self, text: str) -> None:
        assert self._file
        self._file.write(text)
        self._file.flush()


def _line(report: RecordedReport) -> str:
    return json.dumps(asdict(report)) + "\n"
