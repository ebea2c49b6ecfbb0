"""How Optuna's tables spell numbers, times and distributions."""

from __future__ import annotations

import math
from datetime import UTC, datetime
from functools import lru_cache

from optuna.distributions import BaseDistribution, json_to_distribution

_SPECIAL = {"INF_POS": math.inf, "INF_NEG": -math.inf, "NAN": math.nan}


def store_float(value: float) -> tuple[float | None, str]:
    if math.isfinite(value):
        return float(value), "FINITE"
    return None, "NAN" if math.isnan(value) else "INF_POS" if value > 0 else "INF_NEG"


def load_float(value: float | None, kind: str) -> float:
    return _SPECIAL[kind] if value is None else value


def store_time(moment: datetime | None) -> str | None:
    """Optuna's objects hold naive local time, and its tables naive UTC."""
    if moment is None:
        return None
    return moment.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")


def load_time(stored: datetime | str | None) -> datetime | None:
    if stored is None:
        return None
    moment = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
    return moment.replace(tzinfo=UTC).astimezone().replace(tzinfo=None)


@lru_cache(maxsize=4096)
def load_distribution(text: str) -> BaseDistribution:
    return json_to_distribution(text)
