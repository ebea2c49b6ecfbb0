"""Reading text as people and programs write it: its encoding, its CSV rows and its numbers.

Files of parameters and a command's metrics are both read with these.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice

SEPARATORS = ";,\t|"
MARKS = ".,"
"""The decimal marks."""
MAX_NUMBER_LENGTH = 400
PLAIN_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,4})?", re.ASCII | re.IGNORECASE)

_ENCODINGS = ("utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
_HEADER_WITHIN_ROWS, _HEADER_CELLS = 30, 10_000
# Numbers with separators between their thousands, by decimal mark.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '’_])\d{3}(\1\d{3})*(\.\d*)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '’_])\d{3}(\1\d{3})*(,\d*)?", re.ASCII),
}
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\xa0": " ", "\u202f": " "})


def decode(data: bytes, encodings: Iterable[str] = _ENCODINGS) -> str:
    """Empty if it is no text. A table looks nothing like prose, so only its start is judged."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, steps=1, chunk_size=16, threshold=10, cp_isolation=list(encodings))
    return str(matches.best() or "")


def csv_rows(text: str, separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def find_header(
    text: str, is_name: Callable[[str], bool], separators: str = SEPARATORS, first_row: int = 1
) -> tuple[str, int]:
    """The separator and the row, from 1, that give the most names, or else the most words."""
    best: tuple[tuple[int, ...], str, int] = ((), separators[0], 0)
    for separator in separators:
        rows = islice(enumerate(csv_rows(text, separator), start=1), first_row - 1, 2**20)
        filled = ((number, cells) for number, cells in rows if "".join(cells).strip())
        with suppress(csv.Error):
            for number, cells in islice(filled, _HEADER_WITHIN_ROWS):
                cells = [cell for cell in cells[:_HEADER_CELLS] if cell.strip()]
                known = sum(map(is_name, cells))
                words = 0 if known or any(map(numbers, cells)) else len(cells)
                score = (known, words, -number, len(cells))
                best = max(best, (score, separator, number), key=lambda found: found[0])
    return best[1:]


def numbers(text: str, marks: str = MARKS) -> list[Decimal]:
    """Each number that the text may mean, with one of these decimal marks."""
    if len(text) > MAX_NUMBER_LENGTH:
        return []
    text = text.translate(_TYPOGRAPHY).strip()
    percent, text = text.endswith("%"), text.removesuffix("%").rstrip()
    found = []
    for mark in marks:
        grouped = _GROUPED[mark].fullmatch(text)
        digits = text.replace(grouped[1], "") if grouped else text
        if (mark == "." or "." not in digits) and PLAIN_NUMBER.fullmatch(digits.replace(mark, ".")):
            number = Decimal(digits.replace(mark, "."))
            found.append(number.scaleb(-2) if percent else number)
    return list(dict.fromkeys(found))


def decimal_marks(cells: Iterable[str], *, usual: str) -> str:
    """The marks that the unmistakable numbers among these use, or ``usual`` if there are none."""
    seen: set[str] = set()
    for cell in cells:
        if any(mark in cell and mark not in seen for mark in MARKS):
            possible = [mark for mark in MARKS if numbers(cell, mark)]
            seen.update(possible if len(possible) == 1 else ())
    return "".join(sorted(seen, reverse=True)) or usual
