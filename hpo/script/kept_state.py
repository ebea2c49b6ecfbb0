"""Finding the variables in which an objective or a callback keeps state from trial to trial.

A variable that changes is not yet state. A cache is filled once and then only read, and a setting
such as ``args.lr`` is set by each trial before that trial reads it.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy
from optuna.trial import FrozenTrial

from .marks import UNSET, Mark, MarkKind, mark_of
from .source_accesses import Accesses, UserSource
from .user_code import users_modules
from .variables import Variable, codes_of, variables

_MOST_FILES = 60


@dataclass(frozen=True, kw_only=True)
class TrialFacts:
    number: int
    params: Mapping[str, Any]
    values: Sequence[float]


class KeptState:
    def __init__(
        self,
        in_trial: Sequence[object],
        callbacks: Sequence[object],
        stack: Sequence[tuple[str, int]],
    ) -> None:
        """``in_trial`` has the objective, and ``stack`` the calls that led to ``optimize``."""
        self._in_trial, self._callbacks, self._stack = in_trial, callbacks, stack
        self._callables = [*in_trial, *callbacks]
        self._marks: dict[str, Mark] = {}
        self._changes: Counter[str] = Counter()

    @cached_property
    def source(self) -> UserSource:
        codes = (code for each in self._callables for code in codes_of(each))
        needed = {*(file for file, _ in self._stack), *(code.co_filename for code in codes)}
        files = sorted(users_modules(), key=lambda file: file not in needed)
        return UserSource(files[:_MOST_FILES])

    def remember(self) -> None:
        self._marks = {each.place: _mark_of(each) for each in variables(self._callables)}

    def changed(self, trial: TrialFacts, *, by_callback: bool) -> list[str]:
        """The names of the state that has changed since the last look."""
        before, self._marks, names = self._marks, {}, []
        for variable in variables(self._callables):
            new = self._marks[variable.place] = _mark_of(variable)
            old = before.get(variable.place, UNSET)
            owner = before.get(variable.owner.place, UNSET) if variable.owner else None
            # A new entry, or a part of a new object, is judged with what holds it.
            is_part = owner and (
                owner.kind is MarkKind.UNSET or owner.is_repeat or variable.label.endswith("]")
            )
            if new == old and self._is_advanced(variable, by_callback):
                names.append(variable.label)
            elif new.differs_from(old) and not (is_part and variable.place not in before):
                self._changes[variable.place] += 1
                if self._is_state(variable, old, new, trial, by_callback):
                    names.append(variable.label)
        return names

    def _is_state(
        self, variable: Variable, old: Mark, new: Mark, trial: TrialFacts, by_callback: bool
    ) -> bool:
        value = variable.value
        is_again = self._changes[variable.place] > 1
        is_result = _holds_result(value, trial.values)
        # Filling a cache is none of these.
        is_telling = is_again or is_result or by_callback
        is_in_place = new.identity == old.identity
        has_grown = old.kind is new.kind is MarkKind.COLLECTION and new.size > old.size
        has_shrunk = is_in_place and new.size < old.size
        if has_grown or has_shrunk or old.kind is new.kind is MarkKind.BUFFER:
            is_kept = self._are_items_kept(
                variable, new.kind, new.size - old.size, trial, by_callback
            )
            return is_kept and not self._accesses(by_callback).resets(variable.key)
        if is_in_place and new.kind is MarkKind.MODEL:
            return is_telling and self._are_weights_kept(variable, by_callback)
        if type(value) is itertools.count:
            return old.kind is new.kind
        if (is_result or by_callback) and self._is_kept_for_later(variable, by_callback):
            return True
        if MarkKind.SCALAR not in (old.kind, new.kind):
            if not is_telling or new.kind is MarkKind.UNSET:
                return False
            # A library sets some, as when Lightning calls a data module's `setup`.
            assigned = self._accesses(by_callback).assigned
            is_users = not assigned.isdisjoint([*_keys(variable), f"{variable.key}[]"])
            return is_users and self._is_read_later(variable)
        if not is_result and new.kind is MarkKind.SCALAR and _is_param(value, trial):
            return False
        if is_telling or isinstance(old.identity, float):
            accesses = self._accesses(by_callback)
            return any(map(accesses.carries, _keys(variable))) or self._is_read_later(variable)
        return type(old.identity) is int and self._is_read_later(variable)

    def _are_items_kept(
        self, variable: Variable, kind: MarkKind, growth: int, trial: TrialFacts, by_callback: bool
    ) -> bool:
        """For a buffer, or a collection whose size has changed."""
        value, is_again = variable.value, self._changes[variable.place] > 1
        is_dict = issubclass(type(value), dict)
        if kind is MarkKind.BUFFER:
            return is_again and growth > 0 and self._is_read_later(variable)
        if growth < 0:  # Trials use it up. A dict is more likely a cache that makes room.
            return is_again and not is_dict
        is_result = by_callback or _holds_result(value, trial.values)
        if not is_dict:
            return is_again or is_result or (growth == 1 and self._is_read_later(variable))
        is_by_trial = growth == 1 and _names_trial(next(reversed(dict.keys(value))), trial)
        # Trials read a cache's entries, though its keys may be 0, 1, 2 as well.
        is_by_trial = is_by_trial and not self._reads_entries(variable, by_callback)
        return (is_by_trial and is_again) or (
            (is_by_trial or is_result) and self._is_read_later(variable)
        )

    def _is_advanced(self, variable: Variable, by_callback: bool) -> bool:
        """Most iterators don't show their position, so the source has to tell."""
        if not issubclass(type(variable.value), Iterator) or variable.is_repeat:
            return False
        return variable.key in self._accesses(by_callback).advanced

    def _are_weights_kept(self, variable: Variable, by_callback: bool) -> bool:
        """Each trial trains the model further, or some trials leave their weights in it."""
        accesses = self._accesses(by_callback)
        if accesses.sometimes_sets(variable.key):
            return self._is_read_later(variable) or not accesses.sets_weights
        return not (accesses.sets_weights or accesses.resets(variable.key))

    def _is_kept_for_later(self, variable: Variable, by_callback: bool) -> bool:
        """An entry that only some trials set, as the best does, in a dict that later code uses."""
        if variable.owner is None or not variable.label.endswith("]"):
            return False
        is_set_by_some = self._accesses(by_callback).sometimes_sets(variable.key)
        return is_set_by_some and self._is_read_later(variable.owner)

    def _reads_entries(self, variable: Variable, by_callback: bool) -> bool:
        return f"{variable.key}[]" in self._accesses(by_callback).read_first

    def _accesses(self, by_callback: bool) -> Accesses:
        return self._of_callbacks if by_callback else self._of_objective

    @cached_property
    def _of_objective(self) -> Accesses:
        return self.source.of_calling(c for each in self._in_trial for c in codes_of(each))

    @cached_property
    def _of_callbacks(self) -> Accesses:
        return self.source.of_calling(c for each in self._callbacks for c in codes_of(each))

    @cached_property
    def _of_later_code(self) -> Accesses:
        return self.source.after(self._stack, self._of_objective.followed)

    def _is_read_later(self, variable: Variable) -> bool:
        """By the code after ``optimize``."""
        later, key = self._of_later_code, variable.key
        if variable.owner is None:
            return key in later.read_first
        if variable.label.endswith("]"):
            return variable.owner.key + key in later.read_first
        return key in later.attributes_read_first


def _keys(variable: Variable) -> list[str]:
    """The ways in which the source may spell it."""
    if variable.owner is None:
        return [variable.key, f".{variable.key}"]  # A global is also its module's attribute.
    is_entry = variable.label.endswith("]")
    return [variable.key, f"{variable.owner.key}[]"] if is_entry else [variable.key]


def _mark_of(variable: Variable) -> Mark:
    mark = mark_of(variable.value)
    return mark._replace(is_repeat=True) if variable.is_repeat else mark


def _holds_result(value: Any, results: Sequence[float], depth: int = 0) -> bool:
    """Whether it is the trial's value, or has that among its last few parts."""
    kind = type(value)
    if issubclass(kind, float | numpy.floating):
        return float(value) in results and not float(value).is_integer()  # 0 and 1 are everywhere.
    if depth < 3 and issubclass(kind, dict | list | tuple | deque):
        parts = reversed(dict.values(value) if issubclass(kind, dict) else value)
        return any(_holds_result(part, results, depth + 1) for part in islice(parts, 12))
    return kind is FrozenTrial


def _is_param(value: Any, trial: TrialFacts) -> bool:
    return any(type(param) is type(value) and param == value for param in trial.params.values())


def _names_trial(key: Any, trial: TrialFacts) -> bool:
    digits = "".join(filter(str.isdecimal, str(key))) if type(key) in (str, int) else ""
    return 0 < len(digits) < 10 and int(digits) == trial.number and not _is_param(key, trial)
