"""A sweep file's parameters: ranges and lists of choices."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from yaml import Node, ScalarNode, SequenceNode

from ..import_export.value_text import literal
from . import nodes
from .nodes import SweepProblem

if TYPE_CHECKING:
    from optuna import Trial

ChoiceValue = str | int | float | bool | None

_RANGE_KEYS = ("low", "high", "log", "step")
_WORDS: dict[str, ChoiceValue] = {"true": True, "false": False, "null": None}


@dataclass(frozen=True, kw_only=True)
class RangeParameter:
    low: float
    high: float
    log: bool
    step: float | None
    is_integer: bool

    def suggest(self, trial: Trial, name: str) -> str:
        if self.is_integer:
            low, high, step = int(self.low), int(self.high), int(self.step or 1)
            return str(trial.suggest_int(name, low, high, step=step, log=self.log))
        return repr(
            float(trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log))
        )


@dataclass(frozen=True)
class ChoiceParameter:
    texts: dict[ChoiceValue, str]
    """The study holds the value, and the program is given it as it was typed."""

    def suggest(self, trial: Trial, name: str) -> str:
        return self.texts[trial.suggest_categorical(name, list(self.texts))]


SweepParameter = RangeParameter | ChoiceParameter


def read_parameter(name: str, key: Node, node: Node) -> SweepParameter:
    if isinstance(node, SequenceNode):
        return _choices(name, node)
    how = f"Write {name!r:.60} as a range, {{low: 0.1, high: 0.9}}, or as a list, [32, 64]."
    if isinstance(node, ScalarNode):
        raise SweepProblem(key, how)
    found = nodes.entries(node, how)
    nodes.check_keys(found, _RANGE_KEYS)
    return _range(f"{name!r:.60}", key, {part: value for part, (_, value) in found.items()})


def _range(name: str, key: Node, given: dict[str, Node]) -> RangeParameter:
    if missing := [part for part in ("low", "high") if part not in given]:
        raise SweepProblem(key, f"The range of {name} needs {' and '.join(missing)}.")
    low, high = (nodes.number(given[part], part) for part in ("low", "high"))
    step = nodes.number(given["step"], "step") if "step" in given else None
    log = nodes.truth(given["log"]) if "log" in given else False
    is_integer = all(isinstance(each, int) for each in (low, high, step or 1))
    if log is None:
        raise SweepProblem(given["log"], "log must be true or false.")
    if low > high:
        raise SweepProblem(key, f"In {name}, low ({low}) is above high ({high}). Swap them.")
    if log and low <= 0:
        raise SweepProblem(key, f"With log: true, low must be above 0, and in {name} it is {low}.")
    if is_integer and (low, high, step) == (0, 1, None):
        raise SweepProblem(
            key,
            f"The range of {name} is ambiguous. Write low: 0.0 for any number from 0 to 1, or the "
            "list [0, 1] for just those two.",
        )
    if step is not None and log and not (is_integer and step == 1):
        raise SweepProblem(key, f"{name} has both step and log, which exclude each other.")
    if step is not None and (step <= 0 or 0 < high - low < step * (1 - 1e-9)):
        raise SweepProblem(given["step"], "step must be above 0, and at most high minus low.")
    if is_integer and max(abs(low), abs(high)) > 2**53:
        raise SweepProblem(key, f"The integers of {name} must lie within 2**53 of 0.")
    return RangeParameter(low=low, high=high, log=log, step=step, is_integer=is_integer)


def _choices(name: str, node: SequenceNode) -> ChoiceParameter:
    texts: dict[ChoiceValue, str] = {}
    for item in node.value:
        text = nodes.text(item, "A choice")
        value = text if item.style else _typed(text)
        if "\0" in text:
            raise SweepProblem(item, "A choice holds a NUL character. Remove it.")
        if value in texts:
            raise SweepProblem(
                item,
                f"The choices {texts[value]!r:.60} and {text!r:.60} of {name!r:.60} are the same "
                "value. Remove one, or put it in quotes. A decimal mark is a point.",
            )
        texts[value] = "null" if value is None else text
    if not texts:
        raise SweepProblem(node, f"{name!r:.60} has no choices. List some, as in [32, 64].")
    return ChoiceParameter(texts)


def _typed(text: str) -> ChoiceValue:
    """``no``, ``off`` and ``none`` stay text, and so does a name such as ``007``."""
    if text.lower() in _WORDS or text == "~":
        return _WORDS.get(text.lower())
    value = literal(text)
    is_number = isinstance(value, int | float) and abs(value) < 1e308
    return value if is_number and not re.match(r"0\d", text) else text
