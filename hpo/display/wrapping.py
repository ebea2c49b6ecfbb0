"""Lines and tables of at most 80 columns. Left to itself, a terminal would wrap inside a number."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from .styled_text import width_of

WIDTH = 80
_NARROWEST_COLUMN = 28
_NUMBER_OR_CHARACTER = re.compile(r"[-+]?\d[\d,.]{0,30}(?:e[-+]?\d{1,4})?%?|.", re.DOTALL)


def wrap(text: str, *, first: str = "", later: str = "  ") -> list[str]:
    """Breaks between words. ``first`` begins the first line, and ``later`` each of the others."""
    room = WIDTH - max(width_of(first), width_of(later))
    lines, is_empty = [first], True
    for word in text.split(" "):
        for part in _parts(word, room):
            if is_empty:
                lines[-1] += part
            elif width_of(lines[-1]) + 1 + width_of(part) <= WIDTH:
                lines[-1] += f" {part}"
            else:
                lines.append(later + part)
            is_empty = False
    return [line.rstrip() for line in lines]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The last column wraps within itself, or goes below its row if the others leave no room."""
    widths = [max(map(width_of, column)) for column in zip(*rows, strict=True)][:-1]
    indent = sum(widths) + 2 * len(widths) + 2
    lines = []
    for *cells, last in rows:
        if WIDTH - indent >= max(_NARROWEST_COLUMN, *map(width_of, last.split(" "))):
            padded = (f"{c}{' ' * (w - width_of(c))}  " for c, w in zip(cells, widths, strict=True))
            lines += wrap(last, first=f"  {''.join(padded)}", later=" " * indent)
        else:
            lines += wrap("  ".join(cells), first="  ", later="    ")
            lines += wrap(last, first="    ", later="    ") if last else []
    return lines


def _parts(word: str, room: int) -> Iterator[str]:
    """A word too long for any line is cut, but never inside a number."""
    part = ""
    for piece in [word] if width_of(word) <= room else _NUMBER_OR_CHARACTER.findall(word):
        if part and width_of(part + piece) > room:
            yield part
            part = ""
        part += piece
    yield part
