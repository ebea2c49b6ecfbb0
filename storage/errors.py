"""What can go wrong with a database, or end a wait for it. No message holds a password."""

from dataclasses import dataclass
from pathlib import Path

from optuna.exceptions import StorageInternalError


class StorageError(StorageInternalError):
    """The database cannot be used as asked. The message names the cause and the remedy."""


class Unavailable(StorageError):
    """The database is down, out of reach, locked or full. The same work may succeed later."""

    def __init__(self, message: str, *, locked: bool = False, crowded: bool = False) -> None:
        super().__init__(message)
        self.locked = locked
        self.crowded = crowded
        """The server allows no more connections."""
        self.unconfirmed = False
        """It was the answer to a commit that was lost, so the work may have been done."""


class AccessDenied(StorageError):
    """The database is read-only, or the role lacks a privilege."""


class StudyGone(StorageError):
    def __init__(self, name: str) -> None:
        super().__init__(f"Study {name!r} was deleted or renamed while it was running.")


class DatabaseGone(StudyGone):
    def __init__(self, file: Path) -> None:
        StorageError.__init__(self, f"The database {file} was deleted or moved while in use.")


class LeaseLost(StorageError):
    """The trial went back to the queue, or somebody else ended it."""


class Interrupted(BaseException):
    """This attempt must end now; the trial itself has not ended.

    It is no ``Exception``, so that neither the objective nor Optuna takes it for a failure.
    """


@dataclass
class WaitState:
    """What a worker and its storage share. It has no lock, because a signal handler writes it."""

    interrupted: bool = False
    """Set by the worker. An objective that is waiting for the database gets ``Interrupted``."""
    seconds: float = 0.0
    """Added up by the storage: all the time spent waiting."""
