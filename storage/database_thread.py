"""A thread that does a worker's database work in order, and retries it through any outage."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from .errors import Unavailable

T = TypeVar("T")

RETRY_SECONDS = 0.5
PERIOD_SECONDS = 0.25
# The longest that training waits for the database, once for each outage.
BRIEF_WAIT_SECONDS = 1.0


class DatabaseThread(threading.Thread):
    """Each job is tried until the database takes it, so it must be safe to do twice.

    Args:
        periodic: A job that is done every ``PERIOD_SECONDS``.
        on_wait: Called with the seconds that pass while a caller waits. It may raise.
    """

    def __init__(self, periodic: Callable[[], None], on_wait: Callable[[float], None]) -> None:
        super().__init__(name="trialyard-writes", daemon=True)
        self.periodic, self._on_wait = periodic, on_wait
        self.outage: Unavailable | None = None
        """The error that the job in hand last met."""
        self._overdue: Future[Any] | None = None
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pid: int | None = os.getpid()
        self.start()

    @property
    def is_absent(self) -> bool:
        """In a fork, or after ``shut_down``, each job is done by the thread that submits it."""
        return os.getpid() != self._pid

    @property
    def is_lagging(self) -> bool:
        """Whether the database is failing, or a job that somebody gave up on is still not done."""
        return self.outage is not None or not (self._overdue is None or self._overdue.done())

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self.is_absent:
            self._do(job, future)
        else:
            self._jobs.put((job, future))
        return future

    def wait(self, job: Callable[[], T]) -> T:
        self._is_done_within(future := self.submit(job), math.inf)
        return future.result()

    def wait_briefly(self, job: Callable[[], None]) -> None:
        """If the database does not answer soon, the job is done later."""
        future = self.submit(job)
        if not self.is_lagging and self._is_done_within(future, BRIEF_WAIT_SECONDS):
            future.result()
        else:
            self._overdue = future

    def shut_down(self) -> None:
        self._pid = None
        self._jobs.put(None)

    def run(self) -> None:
        due = time.monotonic() + PERIOD_SECONDS
        while True:
            try:
                if (request := self._jobs.get(timeout=max(due - time.monotonic(), 0))) is None:
                    return
            except queue.Empty:
                request, due = (self.periodic, Future()), time.monotonic() + PERIOD_SECONDS
            self._do(*request)

    def _do(self, job: Callable[[], T], future: Future[T]) -> None:
        while not future.done():
            try:
                result = job()
            except Unavailable as error:
                self.outage = error
                time.sleep(RETRY_SECONDS)
            except BaseException as error:
                self.outage = None
                future.set_exception(error)
            else:
                self.outage = None
                future.set_result(result)

    def _is_done_within(self, future: Future[Any], seconds: float) -> bool:
        began = last = time.monotonic()
        while not wait([future], 0.1).done:
            before, last = last, time.monotonic()
            self._on_wait(last - before)
            if last - began >= seconds:
                return False
        return True
