"""Values as text: how ``export`` spells them, and how people and spreadsheets do."""

from __future__ import annotations

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NON_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
# Where the separator is a semicolon, a spreadsheet starts a new cell after one.
_FORMULA_WITHIN = re.compile(r';(?=[\s"\\]*[=+\-@])')
_PLAIN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,4})?", re.ASCII | re.IGNORECASE)
_MAX_NUMBER_LENGTH = 400
_MAX_LITERAL_LENGTH = 100_000
# By decimal mark.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '’])\d{3}(\1\d{3})*(\.\d*)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '’])\d{3}(\1\d{3})*(,\d*)?", re.ASCII),
}
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\xa0": " ", "\u202f": " "})
MARKS = ".,"


def spell(value: Any) -> str:
    """Text that ``literal`` reads back, and that no spreadsheet runs as a formula."""
    if isinstance(value, str):
        bare = is_tidy(value) and not value.startswith(_FORMULA_STARTS)
        if bare and literal(value) == value and not numbers(value):
            return value
    elif not isinstance(value, list | tuple | dict):
        return '"-inf"' if value == -math.inf else repr(value)  # Bare, it would be a formula.
    return quoted(value)


def is_tidy(text: str) -> bool:
    """Whether it is safe on a terminal, and survives the trimming of a cell."""
    trimmed = text != "" and text == text.strip()
    return trimmed and text.isprintable() and not _FORMULA_WITHIN.search(text)


def quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _FORMULA_WITHIN.sub(r"\\u003b", text if text.isprintable() else json.dumps(value))


def literal(text: str) -> Any:
    """What the text looks like: a number, a truth value, None, quoted text, a list; or itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text in _NON_FINITE:
        return _NON_FINITE[text]
    if len(text) <= _MAX_NUMBER_LENGTH and _PLAIN.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if text.startswith(tuple("\"'[({")) and len(text) <= _MAX_LITERAL_LENGTH:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return text


def numbers(text: str, marks: str = MARKS) -> list[Decimal]:
    """Each number that the text may mean, with one of these decimal marks."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return []
    text = text.translate(_TYPOGRAPHY).strip()
    percent, text = text.endswith("%"), text.removesuffix("%").rstrip()
    found = []
    for mark in marks:
        grouped = _GROUPED[mark].fullmatch(text)
        digits = text.replace(grouped[1], "") if grouped else text
        if (mark == "." or "." not in digits) and _PLAIN.fullmatch(digits.replace(mark, ".")):
            number = Decimal(digits.replace(mark, "."))
            found.append(number.scaleb(-2) if percent else number)
    return list(dict.fromkeys(found))


def decimal_marks(cells: Iterable[str], *, usual: str) -> str:
    """The marks that a file's unmistakable numbers use, or ``usual`` if it has none."""
    seen: set[str] = set()
    for cell in cells:
        if any(mark in cell and mark not in seen for mark in MARKS):
            possible = [mark for mark in MARKS if numbers(cell, mark)]
            seen.update(possible if len(possible) == 1 else ())
    return "".join(sorted(seen, reverse=True)) or usual
