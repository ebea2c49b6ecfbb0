"""A thread that does a worker's database work in order, and retries it through any outage."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..errors import Unavailable

T = TypeVar("T")

RETRY_SECONDS = 0.5


class RetryExecutor:
    """Each job is tried until the database takes it, so it must be safe to do twice."""

    def __init__(self) -> None:
        self.outage: Unavailable | None = None
        """The error that the job in hand last met."""
        self._overdue: Future[Any] | None = None
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._pid = os.getpid()
        threading.Thread(target=self._serve, name="trialyard-writes", daemon=True).start()

    @property
    def forked(self) -> bool:
        """A fork has no thread: it does its jobs itself."""
        return os.getpid() != self._pid

    @property
    def lagging(self) -> bool:
        """Whether the database is failing, or a job that somebody gave up on is still not done."""
        return self.outage is not None or not (self._overdue is None or self._overdue.done())

    def give_up_on(self, future: Future[Any]) -> None:
        self._overdue = future

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self.forked:
            self._run_job(job, future)
        else:
            self._jobs.put((job, future))
        return future

    def _serve(self) -> None:
        while True:
            self._run_job(*self._jobs.get())

    def _run_job(self, job: Callable[[], T], future: Future[T]) -> None:
        while True:
            try:
                result = job()
            except Unavailable as error:
                self.outage = error
                time.sleep(RETRY_SECONDS)
                continue
            except BaseException as error:
                self.outage = None
                future.set_exception(error)
            else:
                self.outage = None
                future.set_result(result)
            return
