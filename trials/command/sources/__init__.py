"""Where a program's reports are read from."""

from __future__ import annotations

from pathlib import Path

from ..options import OUTPUT, TENSORBOARD, CommandOptions
from .base import Source
from .events import EventSource
from .output import OutputSource
from .tables import TableSource


def open_source(options: CommandOptions, source: str, folder: Path) -> Source:
    """``source`` is that of the options, with its placeholders filled in."""
    if source == OUTPUT:
        return OutputSource(options.monitor, options.pattern)
    if source == TENSORBOARD:
        return EventSource(options.monitor, folder)
    return TableSource(options.monitor, folder, source)
