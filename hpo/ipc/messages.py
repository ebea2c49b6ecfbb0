"""What a supervisor and its workers say to each other.

A worker's life: ``Launch``, ``Loaded``, ``Assignment``; for each trial ``Started``,
``LiveProgress`` and ``Progressed`` messages, ``Returned`` and ``Ended``; then ``Idle`` and
``Shutdown``. A worker that exits with status 0 before that is asking to be replaced.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.engine import URL

from ...storage.queue.claims import NoTrial
from ...storage.queue.leases import Lease
from ..study.join import JoinedStudy
from ..study.run_options import RunOptions
from ..study.script_settings import ScriptSettings

# To a worker.


@dataclass(frozen=True, kw_only=True)
class Launch:
    options: RunOptions
    console: tuple[int, int]
    """Descriptors of the command's own stdout and stderr, for the code after ``optimize``."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    url: URL
    study: JoinedStudy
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
class LeaseRevoked:
    """This lease is lost."""

    lease: Lease


@dataclass(frozen=True, kw_only=True)
class Shutdown:
    epilogue: bool = False
    """Go on with the script, after its ``optimize``."""


# To the supervisor.


@dataclass(frozen=True)
class Loaded:
    script: ScriptSettings


@dataclass(frozen=True)
class FatalError:
    """The worker cannot go on, and neither could its replacement."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Started:
    lease: Lease
    log: Path | None
    log_offset: int


@dataclass(frozen=True)
class Progressed:
    epochs: int
    steps: int
    """As of the last checkpoint within an epoch."""


@dataclass(frozen=True)
class DatabaseWait:
    """For the database. That time does not count toward ``--trial-timeout``."""

    seconds: float


@dataclass(frozen=True, kw_only=True)
class Returned:
    """The objective is over. What the log holds from here on is not the user's output."""

    log_offset: int


@dataclass(frozen=True, kw_only=True)
class TrialError:
    reason: str
    traceback: str = ""
    expected: bool = False
    """The script names it in ``catch``."""


@dataclass(frozen=True, kw_only=True)
class Ended:
    stored: bool
    """False if the trial was interrupted, or was taken away."""
    error: TrialError | None = None


@dataclass(frozen=True)
class Notice:
    """A line for the user, which the supervisor shows once however many workers send it."""

    text: str


@dataclass(frozen=True)
class Idle:
    reason: NoTrial
