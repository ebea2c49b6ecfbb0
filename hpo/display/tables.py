"""Tables and wrapped lines, measured in a terminal's cells. Every table is drawn by ``draw_row``.

rich would wrap inside a number, and with its ``Text`` the live view took three times the CPU.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from ...observers.formatting import escape_controls

Line = list[tuple[str, str]]
"""Pieces of anybody's text, each with one of rich's styles."""
Row = dict[Any, tuple[str, str]]
"""Each cell's text and style, by its column's heading or number."""

WIDTH = 80
_NARROWEST_COLUMN = 28
_NUMBER_OR_CHARACTER = re.compile(r"[-+]?\d[\d,.]{0,30}(?:e[-+]?\d{1,4})?%?|.", re.DOTALL)


def cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else f"{set_cell_size(text, width - 1)}…"


def widen(widths: dict[Any, int], rows: Iterable[Row]) -> dict[Any, int]:
    """Makes room in the columns for these rows, and for the headings."""
    for row in rows:
        for name, (text, _) in row.items():
            heading = name if isinstance(name, str) else ""
            widths[name] = max(widths.get(name, len(heading)), cell_len(text))
    return widths


def draw_row(row: Row, widths: Mapping[Any, int], gap: int, right: Container[str] = ()) -> Line:
    """``gap`` is between two columns, and ``right`` has those that are aligned to the right."""
    line: Line = []
    for name, width in widths.items():
        text, style = row.get(name, ("", ""))
        padding = " " * (width - cell_len(text := cut(text, width)))
        text = padding + text if name in right else text + padding
        line.append((" " * (gap if line else 0) + text, style))
    return line


def aligned(rows: Iterable[Sequence[object]], gap: int = 2) -> list[str]:
    """Plain lines, all of one width."""
    cells = [{at: (escape_controls(cell), "") for at, cell in enumerate(row)} for row in rows]
    widths = widen({}, cells)
    return ["".join(text for text, _ in draw_row(row, widths, gap)) for row in cells]


def wrapped_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The last column wraps within itself, or goes below its row if the others leave no room."""
    for (*cells, last), start in zip(rows, aligned(row[:-1] for row in rows), strict=True):
        indent = cell_len(first := f"  {start}  ")
        if WIDTH - indent >= max(_NARROWEST_COLUMN, *map(cell_len, last.split(" "))):
            yield wrap(last, first=first, later=" " * indent)
        else:
            yield wrap("  ".join(cells), first="  ", later="    ")
            if last:
                yield wrap(last, first="    ", later="    ")


def wrap(text: str, *, first: str = "", later: str = "  ") -> str:
    """Breaks between words. ``first`` begins the first line, and ``later`` each of the others."""
    room = WIDTH - max(cell_len(first), cell_len(later))
    parts = (part for word in escape_controls(text).split(" ") for part in _parts(word, room))
    lines = [first + next(parts)]
    for part in parts:
        if cell_len(lines[-1]) + 1 + cell_len(part) <= WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(later + part)
    return "\n".join(map(str.rstrip, lines))


def _parts(word: str, room: int) -> Iterator[str]:
    """A word too long for any line is cut, but never inside a number."""
    part = ""
    for piece in [word] if cell_len(word) <= room else _NUMBER_OR_CHARACTER.findall(word):
        if part and cell_len(part + piece) > room:
            yield part
            part = ""
        part += piece
    yield part


def paragraphs(*sections: Iterable[str]) -> str:
    """The lines of each, with a blank line between two. An empty one is left out."""
    return "\n\n".join(filter(None, map("\n".join, sections)))
