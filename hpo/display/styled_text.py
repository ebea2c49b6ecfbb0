"""Lines of coloured text, for whatever the terminal can show.

The live view is a few dozen plain lines, redrawn for hours. Laying them out as rich renderables
costs tens of times more than joining strings, so only rich's measure of width is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from ...observers.formatting import BARS, escape_controls, sparkline
from ...observers.formatting import counted as counted

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"


class Span(NamedTuple):
    text: str
    style: str = ""


Line = list[Span]


@dataclass(frozen=True, kw_only=True)
class Glyphs:
    levels: str
    done: str
    to_do: str
    cut: str
    divider: str


UNICODE = Glyphs(levels=BARS, done="━", to_do="─", cut="…", divider="│")
ASCII = Glyphs(levels="_.-=*#", done="#", to_do="-", cut="~", divider="|")


def width_of(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def line_width(line: Line) -> int:
    return sum(width_of(span.text) for span in line)


class TextStyle:
    def __init__(self, *, encoding: str = "utf-8", colour: bool = False) -> None:
        self._encoding = encoding
        self._colour = colour
        self.glyphs = UNICODE if encoding.lower().startswith("utf") else ASCII

    def safe(self, text: object) -> str:
        """Somebody else's text, as it will be shown."""
        return (
            escape_controls(text).encode(self._encoding, "backslashreplace").decode(self._encoding)
        )

    def cut(self, text: str, width: int) -> str:
        if width_of(text) <= width:
            return text
        return set_cell_size(text, width - 1) + self.glyphs.cut if width > 0 else ""

    def fit(self, line: Line, width: int) -> Line:
        """The line without its trailing blanks, cut to the width."""
        fitted = []
        for text, style in line:
            fitted.append(Span(self.cut(text, width), style))
            width -= width_of(text)
            if width <= 0:
                break
        while fitted and not fitted[-1].text.strip():
            fitted.pop()
        return [*fitted[:-1], *(Span(text.rstrip(), style) for text, style in fitted[-1:])]

    def paint(self, line: Line) -> str:
        return "".join(
            f"\x1b[{style}m{text}\x1b[0m" if style and self._colour else text
            for text, style in line
        )

    def bar(self, percent: float, width: int) -> Line:
        done = int(width * percent / 100)
        return [Span(self.glyphs.done * done, GREEN), Span(self.glyphs.to_do * (width - done), DIM)]

    def sparkline(self, values: Sequence[float]) -> str:
        return sparkline(values, self.glyphs.levels)
