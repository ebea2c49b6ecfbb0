"""The values of ``{seed}`` and ``{port}``, and how the filled command is shown."""

from __future__ import annotations

import logging
import re
import shlex
import socket
from collections.abc import Sequence
from typing import Any

from ...observers.formatting import escape_controls
from ...storage import attrs
from ..context import context_of
from ..seeding import trial_seed

_SECRET = re.compile("pass|pwd|secret|token|key", re.IGNORECASE)

_logger = logging.getLogger("trialyard")


def seed_of(trial: Any) -> int:
    """The runner stores one with each trial. Elsewhere it follows from the trial's number."""
    info = context_of(trial).info
    seed = info.seed if info else getattr(trial, "user_attrs", {}).get(attrs.SEED)
    if seed is None and info:
        _logger.warning("This trial has no stored seed, so {seed} may differ from the study's.")
    return int(trial_seed(0, getattr(trial, "number", 0)) if seed is None else seed)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def shown_command(words: Sequence[str]) -> str:
    """Without the values of options that are named like a secret."""
    from ...storage.sql.url import scrub  # It imports SQLAlchemy.

    shown, hides_next = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        is_secret = bool(_SECRET.search(name))
        hides_next |= " " in word and bool(_SECRET.search(word))  # It may be a shell's script.
        shown.append("***" if hides_next else f"{name}=***" if is_secret and equals else word)
        hides_next = is_secret and not equals and word.startswith("-")
    return escape_controls(scrub(shlex.join(shown)))
