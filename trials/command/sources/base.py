"""What every source gives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

_NAMES_SHOWN = 12


@dataclass(frozen=True)
class MetricReport:
    value: float
    epoch: float | None = None
    """As the program counts them. Transformers gives fractions."""
    step: float | None = None


class Source(Protocol):
    reads_output: bool
    """If not, it looks at files, and is asked only a few times a second."""

    def read_earlier(self, output: str) -> list[MetricReport]:
        """Before a program resumes: the reports in its files, or in output that went unread."""

    def read(self, output: str, *, is_last: bool) -> list[MetricReport]:
        """The new reports. ``output`` is the lines printed since the last call."""

    def why_none(self) -> str:
        """For a program that has ended without a report: the fact, and the remedy."""


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = ", ..." if len(ordered) > _NAMES_SHOWN else ""
    return ", ".join(f"{name!r:.40}" for name in ordered[:_NAMES_SHOWN]) + more
