"""Trying file operations again after the errors that network file systems give now and then."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_TRANSIENT = (errno.ESTALE, errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.EHOSTDOWN)
PAUSES_SECONDS = (0.05, 0.25, 1.0, 3.0)


def retried(work: Callable[[], T]) -> T:
    """``work`` must be safe to repeat. After the last pause, its error is raised."""
    for pause in PAUSES_SECONDS:
        try:
            return work()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(pause)
    return work()
