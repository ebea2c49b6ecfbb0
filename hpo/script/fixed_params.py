"""Giving a queued value its type when the objective asks for it.

Only then is its distribution certain. The queue is JSON, which turns a tuple into a list, and
a value may have been queued before any trial had shown the parameter's type.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import optuna
from optuna.distributions import BaseDistribution

from ...storage.optuna_private import contains, edit_fixed_params
from ..study.param_values import ABSENT, InvalidParam, typed


def type_queued_values(trial: optuna.Trial, *, only_fitting: bool = False) -> None:
    """With ``only_fitting``, the sampler replaces a value that its distribution does not hold."""
    edit_fixed_params(trial, _drop_unless_fitting if only_fitting else _give_type)


def _give_type(queued: dict[str, Any], name: str, distribution: BaseDistribution) -> None:
    with suppress(InvalidParam, TypeError):  # Optuna then says what is wrong with it.
        queued[name] = typed(queued[name], [distribution], checked=False)
    if queued[name] is ABSENT:
        del queued[name]


def _drop_unless_fitting(queued: dict[str, Any], name: str, distribution: BaseDistribution) -> None:
    _give_type(queued, name, distribution)
    with suppress(KeyError, TypeError, ValueError):
        if contains(distribution, distribution.to_internal_repr(queued[name])):
            return
    queued.pop(name, None)
