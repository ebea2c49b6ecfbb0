"""How a trial ends, given what its objective returned or raised."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...observers.formatting import escape_controls
from ...storage.attrs import Outcome
from ...storage.sql.url import scrub
from ...trials.error_kinds import is_out_of_memory

MAX_REASON_LENGTH = 500


class BadResult(Exception):
    """What the objective returned cannot be a trial's value."""


def checked_values(result: Any, objectives: int) -> list[float]:
    """NaN passes: it is divergence, not a fault."""
    if getattr(result, "ndim", 0) == 1:
        result = result.tolist()
    parts = result if isinstance(result, Sequence) and not isinstance(result, str) else [result]
    try:
        values = [float(part.detach() if hasattr(part, "detach") else part) for part in parts]
    except (TypeError, ValueError, RuntimeError):
        raise BadResult(
            f"The objective returned {result!r:.80}. Return a number, such as run.best."
        ) from None
    if len(values) != objectives:
        raise BadResult(
            f"The objective returned {len(values)} value(s), and the study has {objectives} "
            "direction(s). Give one --direction for each value."
        )
    return values


def best_finite(curve: Sequence[float], direction: str) -> float | None:
    choose = max if direction == "maximize" else min
    return choose(filter(math.isfinite, curve), default=None)


def classify(error: BaseException) -> tuple[Outcome, str]:
    """The outcome, and the reason in one line."""
    if isinstance(error, BadResult):
        reason = str(error)
    elif isinstance(error, SystemExit):
        reason = f"The objective called sys.exit({error.code!r})."
    else:
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Outcome.OOM if is_out_of_memory(error) else Outcome.ERROR, one_line(reason)


def one_line(text: str) -> str:
    return escape_controls(scrub(" ".join(text[: 20 * MAX_REASON_LENGTH].split())))[
        :MAX_REASON_LENGTH
    ]
