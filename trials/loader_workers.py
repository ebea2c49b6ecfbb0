"""Saving a run although the signal that tells it to leave has ended its loader's workers."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .context import current_context

# A signal to all of a job's processes may reach a loader's workers this long before their parent.
SIGNAL_DELAY_SECONDS = 1.0


def tolerate_deaths_when_interrupted() -> None:
    """torch tells of a worker's death by raising at whatever line is running, even in a save."""
    handler = signal.getsignal(signal.SIGCHLD)
    if callable(handler) and getattr(handler, "__module__", "").startswith("torch.utils.data"):
        with suppress(ValueError):  # Only the main thread gets signals, and may set a handler.
            signal.signal(signal.SIGCHLD, partial(_on_child_exit, handler))


def is_interrupted_soon() -> bool:
    context, deadline = current_context(), time.monotonic() + SIGNAL_DELAY_SECONDS
    while context and not context.should_interrupt() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(context and context.should_interrupt())


def _on_child_exit(torch_handler: Callable[..., Any], *arguments: Any) -> None:
    try:
        torch_handler(*arguments)
    except RuntimeError:
        if not is_interrupted_soon():
            raise
