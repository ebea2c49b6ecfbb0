"""Advice for trials that fail, or diverge, in one part of the search space."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import escape_controls
from ...storage import attrs
from ...storage.attrs import Outcome
from .significance import chance_of_overlap
from .styled_text import param_text
from .trial_order import was_left_paused

_Mask = NDArray[np.bool_]

_FEWEST_FAILURES = 3
_COVERED = 0.8  # A region holds at least this share of the failures,
_RATE = 0.5  # and at least this share of its trials fail.
_CHANCE = 0.01  # Of naming a region for failures that strike at random.
_WORDS = {
    "oom": ("ran out of memory", "Narrow the range, or make those trials need less memory."),
    "diverged": ("diverged", "Narrow the range, so that no trials are spent there."),
    "timeout": ("timed out", "Narrow the range, or allow a trial more time."),
    "failed": ("failed", "Mend the cause, or leave that region out of the search."),
}


@dataclass(frozen=True)
class _Column:
    """A parameter's values, or the indices of its choices. It is NaN where a trial lacks it."""

    name: str
    values: NDArray[np.float64]
    choices: list[str] | None


def failure_regions(trials: Sequence[FrozenTrial]) -> list[str]:
    # A retry repeats a setting, and so is no new evidence.
    tried = [
        trial
        for trial in trials
        if (trial.state.is_finished() or was_left_paused(trial))
        and trial.params
        and attrs.RETRY_OF not in trial.user_attrs
    ]
    kinds = np.array([_kind(trial) for trial in tried], dtype=str)
    common = [kind for kind in _WORDS if (kinds == kind).sum() >= _FEWEST_FAILURES]
    columns = _columns(tried) if common else []
    found = []
    for kind in common:
        failed = kinds == kind
        # A trial that failed in another way might have failed in this one too.
        among = failed | (kinds == "")
        if (region := _region(columns, failed, among)) is not None:
            where, inside = region
            outside, (verb, remedy) = among & ~inside, _WORDS[kind]
            found.append(
                f"The failures share a region: {(failed & inside).sum():,} of the "
                f"{inside.sum():,} trials with {where} {verb}, against "
                f"{(failed & outside).sum():,} of {outside.sum():,} elsewhere. {remedy}"
            )
    return found


def _kind(trial: FrozenTrial) -> str:
    outcome = trial.user_attrs.get(attrs.OUTCOME)
    if outcome in (Outcome.OOM, Outcome.DIVERGED, Outcome.TIMEOUT):
        return str(outcome)
    if trial.state is TrialState.COMPLETE and not all(map(math.isfinite, trial.values)):
        return str(Outcome.DIVERGED)  # Many objectives return infinity to say so.
    return "failed" if trial.state is TrialState.FAIL else ""


def _columns(trials: Sequence[FrozenTrial]) -> list[_Column]:
    spaces = [trial.distributions.items() for trial in trials]
    categorical = {n for each in spaces for n, s in each if isinstance(s, CategoricalDistribution)}
    columns = []
    for name in dict.fromkeys(name for trial in trials for name in trial.params):
        codes: dict[str, int] = {}
        values = np.full(len(trials), math.nan)
        for index, trial in enumerate(trials):
            if name in trial.params:
                value = trial.params[name]
                is_choice = name in categorical
                values[index] = codes.setdefault(str(value), len(codes)) if is_choice else value
        columns.append(_Column(name, values, list(codes) if name in categorical else None))
    return columns


def _region(columns: Sequence[_Column], failed: _Mask, among: _Mask) -> tuple[str, _Mask] | None:
    """One condition, or two, such as a large batch and a wide model."""
    total, inside, texts = int(failed.sum()), among, list[str]()
    needed = max(math.ceil(_COVERED * total), _FEWEST_FAILURES)
    # In an outage the trials fail in a row, and an adaptive sampler has put them all in one place.
    first, last = np.flatnonzero(failed[among])[[0, -1]]
    is_burst = total >= _COVERED * (last - first + 1)
    most_conditions, rate = (1, 1.0) if is_burst else (2, _RATE)
    while len(texts) < most_conditions:
        tests = [
            (_chance(failed & inside, inside & mask, inside), text, mask)
            for column in columns
            for text, mask in _conditions(column, failed & inside)
            if (failed & inside & mask).sum() >= needed
        ]
        # The more parameters there are, the likelier that one of them fits by chance.
        clear = [test for test in tests if test[0] < _CHANCE / (2 * len(columns))]
        if not clear:
            break
        _, text, mask = min(clear, key=lambda test: (test[0], -failed[inside & test[2]].mean()))
        texts.append(text)
        inside = inside & mask
    return (" and ".join(texts), inside) if texts and failed[inside].mean() >= rate else None


def _conditions(column: _Column, failed: _Mask) -> Iterator[tuple[str, _Mask]]:
    name, values = escape_controls(column.name), column.values
    own = np.sort(values[failed & ~np.isnan(values)])
    if not len(own):
        return
    if column.choices is not None:
        code = int(np.bincount(own.astype(int)).argmax())
        yield f"{name}={escape_controls(column.choices[code])}", values == code
        numbers = _as_numbers(column.choices)
        if numbers is None:
            return
        values = np.where(np.isnan(values), math.nan, numbers[np.nan_to_num(values).astype(int)])
        own = np.sort(values[failed & ~np.isnan(values)])
    for strays in {0, int((1 - _COVERED) * len(own) + 1e-9)}:
        low, high = own[strays], own[-1 - strays]
        yield f"{name} of {_number_text(low)} or more", values >= low
        yield f"{name} of {_number_text(high)} or less", values <= high


def _as_numbers(choices: Sequence[str]) -> NDArray[np.float64] | None:
    """Choices such as batch sizes have an order."""
    try:
        numbers = np.array([float(choice) for choice in choices])
    except ValueError:
        return None
    return None if np.isnan(numbers).any() else numbers


def _number_text(value: float) -> str:
    return param_text(int(value) if value.is_integer() and abs(value) < 1e9 else float(value))


def _chance(failed: _Mask, inside: _Mask, among: _Mask) -> float:
    counts = (failed & inside, inside, failed, among)
    return chance_of_overlap(*(int(mask.sum()) for mask in counts))
