"""How a run or a trial ends. This is the one place that decides it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from ..observers.formatting import escape_controls
from ..storage.attrs import Outcome
from .error_kinds import is_out_of_memory, is_pruning

MAX_REASON_LENGTH = 500


class Verdict(Enum):
    """The tracker's answer to an event. Each driver acts on it in its own framework's way."""

    CONTINUE = auto()
    FINISHED = auto()
    PLATEAU = auto()
    DIVERGED = auto()
    PRUNE = auto()
    PAUSE = auto()  # The run is saved, and goes on later if it comes to look hopeful.
    LEAVE = auto()  # This attempt ends, and a later one goes on with the trial.


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    reason: str | None = None
    values: list[float] | None = None
    """Only a trial that has them is complete."""

    @property
    def failed(self) -> bool:
        return self.outcome in (Outcome.ERROR, Outcome.OOM)


class BadResult(Exception):
    """What the objective returned cannot be a trial's value."""


def ending_after(so_far: Ending | None, error: BaseException | None) -> Ending:
    """For a run or an objective that ends with ``error``, or without one."""
    if error is None:
        ended_early = so_far and so_far.outcome in (Outcome.PLATEAU, Outcome.DIVERGED)
        return so_far if so_far and ended_early else Ending(Outcome.FINISHED)
    if is_pruning(error):
        reason = one_line(str(error)) or "The objective raised TrialPruned."
        if so_far and so_far.outcome is Outcome.DIVERGED:
            return Ending(Outcome.DIVERGED, so_far.reason or reason)
        return Ending(Outcome.PRUNED, reason)
    if isinstance(error, BadResult):
        reason = str(error)
    elif isinstance(error, SystemExit):
        reason = f"The objective called sys.exit({error.code!r})."
    else:
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Ending(Outcome.OOM if is_out_of_memory(error) else Outcome.ERROR, one_line(reason))


def ending_with(values: list[float], so_far: Ending | None) -> Ending:
    """For an objective that returned these values.

    No report stands in for a NaN: it may be one fold's, which does not compare with a mean.
    """
    if not any(map(math.isnan, values)):
        return replace(ending_after(so_far, None), reason=None, values=values)
    return Ending(Outcome.DIVERGED, "The objective returned NaN.")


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


def one_line(text: str) -> str:
    from ..storage.sql.url import scrub  # It imports SQLAlchemy, which a run seldom needs.

    words = text[: 20 * MAX_REASON_LENGTH].split()
    return escape_controls(scrub(" ".join(words)))[:MAX_REASON_LENGTH]
