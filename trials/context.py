"""What a worker of ``trialyard run`` tells the loop about the trial that it is running."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..storage.snapshots import LiveProgress


class Interrupted(BaseException):
    """This attempt must end now; the trial itself has not ended.

    It is no ``Exception``, so that neither the objective nor Optuna takes it for a failure.
    """


@dataclass(kw_only=True)
class TrialContext:
    number: int
    worker: int | None
    """``None`` when a trial is trained again outside its study."""
    root: Path
    """``--dir``. Paths are stored relative to it."""
    folder: Path
    attempt_folder: Path
    """From ``begin_attempt``. It vanishes when a later attempt takes over: never make it again."""
    switched_off: frozenset[str]
    """Default observers that flags switched off: ``progress``, ``tensorboard``, ``csv``."""
    check: Callable[[], None]
    """Raises ``Interrupted`` after a signal or the loss of the lease. Cheap enough for a step."""
    publish: Callable[[LiveProgress], None] | None
    """Sends live progress to the supervisor's display. Without it the loop draws its own."""
    count_epochs: Callable[[int], None]
    """Takes the epochs finished so far, over all ``observe`` calls and attempts."""
    calls: int = 0
    """``observe`` calls begun in this attempt. The loop counts them here."""
    epochs_before: int = 0
    """Epochs finished by the calls that have ended. The loop counts them here."""
    seconds_before: float = 0.0
    """Time that earlier attempts spent on the epochs that were kept. The loop adds it up here."""


_current: TrialContext | None = None


def current_context() -> TrialContext | None:
    """The running trial's context, or ``None`` outside ``trialyard run``."""
    return _current


@contextmanager
def running(context: TrialContext) -> Iterator[None]:
    # A global, not a context variable: an objective may train in a thread of its own.
    global _current
    _current = context
    try:
        yield
    finally:
        _current = None
