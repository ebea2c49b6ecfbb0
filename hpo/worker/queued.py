"""Giving a queued value its type when the objective asks for it.

Only then is its distribution certain. The queue is JSON, which turns a tuple into a list, and
a value may have been queued before any trial had shown the parameter's type.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import optuna
from optuna.distributions import BaseDistribution

from ..exchange.space import ABSENT, Misfit, typed


def type_queued_values(trial: optuna.Trial) -> None:
    if not trial._fixed_params:
        return
    queued: dict[str, Any] = dict(trial._fixed_params)
    stock = trial._is_fixed_param

    def is_fixed(name: str, distribution: BaseDistribution) -> bool:
        if name in queued:
            with suppress(Misfit, TypeError):  # Optuna then says what is wrong with it.
                queued[name] = typed(queued[name], [distribution], checked=False)
            if queued[name] is ABSENT:
                del queued[name]
        return stock(name, distribution)

    trial._fixed_params = queued
    trial._is_fixed_param = is_fixed  # type: ignore[method-assign]
