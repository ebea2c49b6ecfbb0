"""How a worker and its storage share what they know of a wait for the database."""

from dataclasses import dataclass


class Interrupted(BaseException):
    """This attempt must end now; the trial itself has not ended.

    It is no ``Exception``, so that neither the objective nor Optuna takes it for a failure.
    """


@dataclass
class WaitState:
    """Plain fields and no lock, because a signal handler writes to it."""

    interrupted: bool = False
    """Set by the worker. An objective that is waiting for the database gets ``Interrupted``."""
    seconds: float = 0.0
    """Added up by the storage: all the time spent waiting."""
