"""What a supervisor and its workers say to each other.

A worker's life: ``Launch``, ``Loaded``, ``Assignment``; for each trial ``Started``, ``Activity``
and ``Counted`` messages, ``Returned`` and ``Ended``; then ``Idle`` and ``Leave``. A worker that
exits with status 0 before that is asking to be replaced.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.engine import URL

from ..storage.claims import NoTrial
from ..storage.leases import Lease
from .declaration import Declaration
from .joining import Joined
from .options import RunOptions

# To a worker.


@dataclass(frozen=True, kw_only=True)
class Launch:
    options: RunOptions
    console: tuple[int, int]
    """Descriptors of the command's own stdout and stderr, for the code after ``optimize``."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    url: URL
    study: Joined
    runner: str
    worker: int
    is_first: bool
    """The study's very first process, whose sampler keeps the seed that it was built with."""


class Proceed:
    """The answer to a failure. Waiting for it keeps ``--max-failures`` exact."""


class Drain:
    """Finish the trial in hand, and take no other."""


class Interrupt:
    """Put the trial in hand back in the queue, and exit."""


@dataclass(frozen=True)
class Drop:
    """This lease is lost."""

    lease: Lease


@dataclass(frozen=True, kw_only=True)
class Leave:
    epilogue: bool = False
    """Go on with the script, after its ``optimize``."""


# To the supervisor.


@dataclass(frozen=True)
class Loaded:
    script: Declaration


@dataclass(frozen=True)
class GaveUp:
    """The worker cannot go on, and neither could its replacement."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Started:
    lease: Lease
    log: Path | None
    log_offset: int


@dataclass(frozen=True)
class Counted:
    epochs: int


@dataclass(frozen=True)
class Waited:
    """For the database. That time does not count toward ``--trial-timeout``."""

    seconds: float


@dataclass(frozen=True, kw_only=True)
class Returned:
    """The objective is over. What the log holds from here on is not the user's output."""

    log_offset: int


@dataclass(frozen=True, kw_only=True)
class Problem:
    reason: str
    traceback: str = ""
    expected: bool = False
    """The script names it in ``catch``."""


@dataclass(frozen=True, kw_only=True)
class Ended:
    stored: bool
    """False if the trial went back to the queue, or was taken away."""
    problem: Problem | None = None


@dataclass(frozen=True)
class Idle:
    reason: NoTrial
