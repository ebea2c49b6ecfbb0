"""Reading a file of parameters, however it was saved: CSV, TSV, JSON or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO, TypeVar

from ...trials import parsing
from ...trials.parsing import MARKS, decimal_marks, decode, numbers
from ..errors import UsageError
from .param_values import ABSENT, PARAMETER_PREFIX, InvalidParam, KnownParams, Text, literal

MAX_BYTES = 10_000_000
MAX_ROWS = 10_000
_MAX_LINES = 2**20  # A spreadsheet may save its every row, though all but a few are empty.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook (.xlsx or .ods) or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"\x1f\x8b": "compressed with gzip",
    b"SQLite format 3": "a database",
}
# The other columns of `trialyard export`, and of Optuna's `trials_dataframe`.
_NO_PARAMETER = re.compile(
    r"|number|state|outcome|best.(epoch|value)|epochs|seconds|reason|duration|unnamed: 0"
    r"|seed|feasible|code.version|values?([_ ].*)?"
    r"|(datetime|(user.|system.)?attrs|metrics)[_ ].*",
    re.DOTALL,
)
_FIGURES = re.compile(r"[-+.\s]*\d[-+\d\s.,;|%eE]*")
_EXPORTED = re.compile(rf"\s*{PARAMETER_PREFIX[:-1]}[_ ](.*)", re.DOTALL | re.IGNORECASE)

T = TypeVar("T")
Params = dict[str, Any]


def read_param_file(file: BinaryIO, space: KnownParams) -> list[Params]:
    """Each row's parameters. A row that gives none is left out."""
    text = _decode(file.read(MAX_BYTES + 1))
    is_json = re.match(r"\s*(\{|\[\s*([\[\]{\"\d]|$))", text)
    rows = list(filter(None, _from_json(text, space) if is_json else _from_table(text, space)))
    if not rows:
        raise UsageError(
            "it holds no parameters. Give a header of names, and a row for each trial."
        )
    return rows


def _decode(data: bytes) -> str:
    for start, kind in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise UsageError(f"it is {kind}. Save the parameters as CSV, and give that file.")
    if len(data) > MAX_BYTES:
        raise UsageError(f"it is larger than {MAX_BYTES // 10**6} MB. Split it.")
    # Joined files have a mark at the start of each, and DOS ends one with Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", decode(data)).rstrip("\x1a")
    if data and (not text or "\0" in text):
        raise UsageError(
            "it is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8."
        )
    return text


def _from_table(text: str, space: KnownParams) -> Iterator[Params]:
    hint = re.match(r'"?sep=([^\r\n"])"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE)
    separator, start = parsing.find_header(
        text,
        lambda cell: space.resembles(cell) or bool(_EXPORTED.match(cell)),
        hint[1] if hint else parsing.SEPARATORS,
        first_row=2 if hint else 1,
    )
    rows = _rows(text, separator)
    header = _skip_titles(rows, start, space)
    body = list(_limited((number, cells) for number, cells in rows if cells != header))
    names = _columns(header, start, space)
    # With semicolons or tabs between the cells, 1.234 may well be a thousand and more.
    usual = "." if separator == "," else MARKS
    numeric = [i for i, name in enumerate(names) if name is None or not space.is_choice(name)]
    marks = decimal_marks((row[i] for _, row in body for i in numeric if i < len(row)), usual=usual)
    for number, cells in body:
        filled = {index: cell for index, cell in enumerate(cells) if cell.strip()}
        for index, cell in filled.items():
            is_index = index == 0 and cell.strip().isdigit()  # pandas gives that column no name.
            if index >= len(names) or not (header[index].strip() or is_index):
                raise UsageError(
                    f"row {number}, column {index + 1}: {cell!r:.80} has no name above it in row "
                    f"{start}. Name the column, or put quotes round a value that holds "
                    f"{separator!r}."
                )
        texts = {
            i: Text(cell, marks if numbers(cell, marks) else MARKS) for i, cell in filled.items()
        }
        yield _typed_row(((names[index], text) for index, text in texts.items()), number, space)


def _skip_titles(
    rows: Iterator[tuple[int, list[str]]], start: int, space: KnownParams
) -> list[str]:
    """Returns the header. What stands above it must not be a table of its own."""
    earlier = None
    for number, cells in rows:
        if number == start:
            return cells
        if earlier is not None:
            raise UsageError(
                f"rows {earlier} and {start} both name columns, and they differ. "
                "Keep one header, or queue the two tables from two files."
            )
        if all(space.resembles(cell) for cell in cells if cell.strip()):
            earlier = number
    return []


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, numbered as a spreadsheet would."""
    number = 0
    try:
        for number, cells in enumerate(_limited(parsing.csv_rows(text, separator), _MAX_LINES), 1):
            if "".join(cells).strip():
                yield number, cells
    except csv.Error as error:
        raise UsageError(
            f"row {number + 1}: {error}. Look for a quote that is not closed."
        ) from None


def _columns(header: Sequence[str], row: int, space: KnownParams) -> list[str | None]:
    """The parameter that each column holds, if any."""
    exported = any(_EXPORTED.match(cell) and cell not in space for cell in header)
    names: list[str | None] = []
    taken: set[str] = set()
    for cell in header:
        if not cell.strip() or (exported and _NO_PARAMETER.fullmatch(cell.strip().lower())):
            names.append(None)
            continue
        prefixed = _EXPORTED.match(cell) if exported else None
        written = prefixed[1].strip() if prefixed else cell
        exact = bool(prefixed) and written.startswith('"')
        with _at(row, cell.strip()):
            if not (prefixed or space.resembles(cell)) and _FIGURES.fullmatch(cell):
                raise InvalidParam("this is no name. Put a row of the parameters' names first.")
            name = space.name(str(literal(written)) if exact else written, exact=exact)
            if name in taken:
                raise InvalidParam(f"an earlier column holds {name!r} too. Keep one of them.")
        names.append(name)
        taken.add(name)
    return names


def _from_json(text: str, space: KnownParams) -> Iterator[Params]:
    for number, record in enumerate(list(_limited(_records(text, space))), start=1):
        if not isinstance(record, dict):
            raise UsageError(f'row {number}: {record!r:.80} is no object, such as {{"lr": 0.01}}.')
        if isinstance(record.get("params"), dict) and ("number" in record or "params" not in space):
            record, names = record["params"], list[str | None]()
            for key in record:
                with _at(number, key):
                    names.append(space.name(key, exact=True))
        else:
            names = _columns(list(record), number, space)
        yield _typed_row(zip(names, record.values(), strict=True), number, space)


def _records(text: str, space: KnownParams) -> Iterator[Any]:
    """From one list, or from objects one after another."""
    decoder, blank = json.JSONDecoder(object_pairs_hook=_without_repeats), re.compile(r"\s*")
    position = 0
    while (position := blank.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise UsageError(f"{where}: this is not valid JSON ({error.msg}).") from None
        except (ValueError, RecursionError):
            raise UsageError("its JSON is nested too deeply, or has an endless number.") from None
        if isinstance(value, dict) and len(value) == 1:  # Such as {"trials": [...]}.
            ((key, inner),) = value.items()
            holds_rows = isinstance(inner, list) and all(isinstance(row, dict) for row in inner)
            value = inner if holds_rows and not space.resembles(key) else value
        yield from value if isinstance(value, list) else [value]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"an object has the key {key!r:.80} twice. Keep one of them.")
        found[key] = value
    return found


def _typed_row(cells: Iterable[tuple[str | None, Any]], row: int, space: KnownParams) -> Params:
    params = {}
    for name, given in cells:
        if name is not None:
            with _at(row, name):
                params[name] = space.value(name, given)
    return {name: value for name, value in params.items() if value is not ABSENT}


def _limited(rows: Iterator[T], most: int = MAX_ROWS) -> Iterator[T]:
    yield from islice(rows, most)
    for _ in rows:
        raise UsageError(f"it has more than {MAX_ROWS:,} rows. Split it.")


@contextmanager
def _at(row: int, column: str) -> Iterator[None]:
    try:
        yield
    except InvalidParam as error:
        raise UsageError(f"row {row}, column {column!r:.80}: {error}") from None
