"""Parameters' values as text: how ``export`` spells them, and how typed ones are read back.

A typed value gets the type that the study's trials have shown for its parameter.
"""

from __future__ import annotations

import ast
import difflib
import json
import math
import re
import shlex
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    check_distribution_compatibility,
)
from optuna.trial import FrozenTrial

from ...storage.optuna_private import contains
from ...storage.rows.trial_rows import all_distributions
from ...storage.sql.connection import Session
from ...storage.sql.encoding import store_json
from ...trials.parsing import MARKS, MAX_NUMBER_LENGTH, PLAIN_NUMBER, numbers

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NON_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
# Where the separator is a semicolon, a spreadsheet starts a new cell after one.
_FORMULA_WITHIN = re.compile(r';(?=[\s"\\]*[=+\-@])')
_MAX_LITERAL_LENGTH = 100_000
PARAMETER_PREFIX = "params_"
"""Of a parameter's column in an export."""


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
    if len(text) <= MAX_NUMBER_LENGTH and PLAIN_NUMBER.fullmatch(text):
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


Range = FloatDistribution | IntDistribution

ABSENT: Any = object()
"""No value is given, so the sampler chooses one."""

_TRUTH = {
    True: ("true", "t", "yes", "y", "on", "1", "wahr", "vrai", "verdadero", "vero"),
    False: ("false", "f", "no", "n", "off", "0", "falsch", "faux", "falso"),
}
_REMOVE = "Rename or remove it; if the script does ask for it, add --unchecked."
_UNCHECKED = "If the script allows it now, add --unchecked."


class InvalidParam(ValueError):
    """A name or a value that the study cannot take. The message does not say where it stands."""


@dataclass(frozen=True)
class Text:
    """A cell or a word, whose type is still open. Values from JSON come with theirs."""

    text: str
    marks: str = MARKS
    """The decimal marks that it may use."""


class KnownParams:
    def __init__(
        self, seen: Iterable[tuple[str, BaseDistribution]], *, checked: bool = True
    ) -> None:
        self._seen: dict[str, list[BaseDistribution]] = {}
        for name, distribution in seen:
            _widen(self._seen.setdefault(name, []), distribution)
        self._by_loose_name: dict[str, list[str]] = {}
        for name in self._seen:
            self._by_loose_name.setdefault(_loose(name), []).append(name)
        self._chosen: dict[tuple[str, Text], Any] = {}
        self.checked = checked and bool(self._seen)

    @classmethod
    def read(cls, session: Session, study_id: int, *, checked: bool = True) -> KnownParams:
        return cls(all_distributions(session, study_id), checked=checked)

    @property
    def names(self) -> list[str]:
        return list(self._seen)

    def __contains__(self, name: str) -> bool:
        return name in self._seen

    def is_choice(self, name: str) -> bool:
        return any(isinstance(d, CategoricalDistribution) for d in self._seen.get(name, ()))

    def resembles(self, written: str) -> bool:
        return _loose(written) in self._by_loose_name

    def name(self, written: str, *, exact: bool = False) -> str:
        """The parameter that is meant. With ``exact``, a new name keeps its padding."""
        for name in (written, written.strip()):
            if name in self._seen:
                return name
        alike = self._by_loose_name.get(_loose(written), [])
        if len(alike) == 1:
            return alike[0]
        if alike:
            raise InvalidParam(f"this could be {_listed(alike, ' or ')}. Spell it exactly.")
        if not self.checked:
            return written if exact else written.strip()
        likely = difflib.get_close_matches(written.strip().lower()[:200], self._seen, n=1)
        hint = f"Did you mean {likely[0]!r}?" if likely else f"They have {_listed(self.names)}."
        raise InvalidParam(f"no trial of the study has such a parameter. {hint} {_REMOVE}")

    def value(self, name: str, given: Any) -> Any:
        if name not in self._seen:
            return _as_it_looks(given)
        if not (isinstance(given, Text) and self.is_choice(name)):
            return typed(given, self._seen[name], checked=self.checked)
        if (name, given) not in self._chosen:  # A column repeats a few cells, and a match is slow.
            self._chosen[name, given] = typed(given, self._seen[name], checked=self.checked)
        return self._chosen[name, given]


def typed(given: Any, seen: Sequence[BaseDistribution], *, checked: bool) -> Any:
    """``given`` as a value of one of these distributions, or ``ABSENT``."""
    if ranges := [d for d in seen if isinstance(d, Range)]:
        return ABSENT if given is None else _number(given, ranges, checked)
    choices = [c for d in seen if isinstance(d, CategoricalDistribution) for c in d.choices]
    found = _choices(given, choices)
    if len(set(map(store_json, found))) > 1:
        raise InvalidParam(f"{_shown(given)} could be {_listed(found, ' or ')}. Spell it exactly.")
    if found or given is None:
        return found[0] if found else ABSENT
    if not checked:
        return _as_it_looks(given)
    raise InvalidParam(f"{_shown(given)} is not among its choices: {_listed(choices)}.")


def changed_space_refusal(
    study: str, name: str, wanted: BaseDistribution, earlier: Iterable[FrozenTrial]
) -> str | None:
    """``None`` if the parameter, as it is asked for now, fits the earlier trials."""
    had = next((t.distributions[name] for t in earlier if name in t.distributions), wanted)
    try:
        check_distribution_compatibility(had, wanted)
    except ValueError:
        return (
            f"In study {study!r}, the parameter {name!r} {_kind(had)}, and now it "
            f"{_kind(wanted)}. A study cannot change that. Start a new one from this one's "
            f"best settings, with --study NEW --from {shlex.quote(study)}, or undo the change."
        )
    return None


def _kind(distribution: BaseDistribution) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return f"has the choices {list(distribution.choices)!r:.200}"
    kind = "an integer" if type(distribution).__name__.startswith("Int") else "a float"
    return f"is {kind} on a {'log' if getattr(distribution, 'log', False) else 'linear'} scale"


def _number(given: Any, ranges: Sequence[Range], checked: bool) -> int | float:
    readings = [number for number in _readings(given) if math.isfinite(number)]
    if not readings:
        raise InvalidParam(f"{_shown(given)} is not a number. Write one, such as {ranges[0].low}.")
    values: list[int | float] = [float(number) for number in readings]
    if isinstance(ranges[0], IntDistribution):
        values = [int(number) for number in readings if number == int(number)]
        if not values:
            raise InvalidParam(f"{_shown(given)} is not a whole number. Round it.")
    fitting = [value for value in values if any(contains(d, value) for d in ranges)]
    if checked and not fitting:
        allowed = " or ".join(map(_describe, ranges[:3]))
        raise InvalidParam(f"{_shown(given)} is out of its range, {allowed}. {_UNCHECKED}")
    return _only(given, fitting or values)


def _readings(given: Any) -> list[Decimal]:
    if isinstance(given, Text):
        return numbers(given.text, given.marks)
    if isinstance(given, str):
        return numbers(given, ".") or numbers(given)
    is_number = isinstance(given, int | float) and not isinstance(given, bool)
    return [Decimal(given)] if is_number else []


def _choices(given: Any, choices: Sequence[Any]) -> list[Any]:
    """Those that match, by the strictest test that any of them passes."""
    raw = given.text if isinstance(given, Text) else given if isinstance(given, str) else None
    value = literal(given.text.strip()) if isinstance(given, Text) else given
    if isinstance(given, Text) and raw in choices and raw != spell(value):
        return [raw]  # As "none" beside None.
    if found := [choice for choice in choices if _same(choice, value)]:
        return found[:1]
    word = spell(given) if raw is None else raw.strip()
    readings = [float(number) for number in _readings(given)]
    tests: tuple[Callable[[Any], bool], ...] = (
        lambda choice: choice in (raw, word) and isinstance(choice, str),
        lambda choice: _same(choice, literal(value if isinstance(value, str) else word)),
        lambda choice: _is_near(choice, readings),
        lambda choice: isinstance(choice, list | tuple) and _same(choice, literal(f"[{word}]")),
        lambda choice: isinstance(choice, str) and _loose(choice) == _loose(word),
        lambda choice: isinstance(choice, bool) and word.lower() in _TRUTH[choice],
        lambda choice: isinstance(choice, str) and _is_near(literal(choice), readings),
    )
    return next(filter(None, ([c for c in choices if test(c)] for test in tests)), [])


def _same(choice: Any, value: Any) -> bool:
    if not isinstance(choice, str | int | float | None):  # JSON has no tuples or classes.
        return bool(json.loads(store_json(choice)) == json.loads(store_json(value)))
    if isinstance(choice, bool) != isinstance(value, bool):
        return False
    return bool(choice == value or (choice != choice and value != value))


def _is_near(choice: Any, readings: Sequence[float]) -> bool:
    """A spreadsheet keeps 15 digits."""
    is_number = isinstance(choice, int | float) and not isinstance(choice, bool)
    return is_number and any(math.isclose(choice, number, rel_tol=1e-14) for number in readings)


def _as_it_looks(given: Any) -> Any:
    if not isinstance(given, Text):
        return given
    text = given.text.strip()
    value, readings = literal(text), numbers(text, given.marks)
    if not readings or (isinstance(value, int | float) and list(map(float, readings)) == [value]):
        return value
    finite = [number for number in readings if math.isfinite(number)]
    values = [int(n) if n.as_tuple().exponent == 0 else float(n) for n in finite]
    return _only(given, values) if values else value


def _only(given: Any, values: Sequence[int | float]) -> int | float:
    if len(values) > 1:
        low, high = sorted(values, key=abs)
        raise InvalidParam(
            f"{_shown(given)} could be {low} or {high:g}. Write {low:.4f} or {high:g}."
        )
    return values[0]


def _widen(seen: list[BaseDistribution], new: BaseDistribution) -> None:
    """A range that depends on another parameter differs in every trial: keep their hull."""
    old = seen[0] if seen else None
    if isinstance(old, Range) and isinstance(new, Range) and _is_dense(old) and _is_dense(new):
        kind: Any = type(old)
        seen[0] = kind(min(old.low, new.low), max(old.high, new.high))
    else:
        seen.append(new)


def _is_dense(span: Range) -> bool:
    return span.step == (1 if isinstance(span, IntDistribution) else None)


def _describe(span: Range) -> str:
    return f"{span.low} to {span.high}" + ("" if _is_dense(span) else f" in steps of {span.step}")


def _loose(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(folded.replace("_", " ").replace("\u200b", "").split())


def _shown(given: Any) -> str:
    return f"{given.text.strip() if isinstance(given, Text) else given!r:.80}"


def _listed(values: Sequence[Any], between: str = ", ") -> str:
    return between.join(map(_shown, values[:20])) + (", ..." if len(values) > 20 else "")
