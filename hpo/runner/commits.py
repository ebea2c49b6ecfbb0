"""Deciding whose result may count, when a trial has changed variables or files.

One trial at a time is accepted: its changes go to the calling process, and its callbacks run there.
Once trials turn out to depend on each other, none is accepted that may have overlapped.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..worker.messages import AskToCommit, CallBack, Ended, Merge, Proceed, Served
from .process import WorkerProcess


class Commits:
    def __init__(self, workers: int, *, has_callbacks: bool, keeps_order: bool) -> None:
        """With ``keeps_order``, the first trials are accepted in the order of their numbers."""
        self.dependence: str | None = None
        """Why the trials must run one at a time, in the calling process."""
        self._workers, self._has_callbacks = workers, has_callbacks
        self._ordered = workers if keeps_order else 0
        self._waiting: dict[WorkerProcess, AskToCommit] = {}
        self._accepted: WorkerProcess | None = None
        self._is_serving = False
        self._cached: dict[tuple[str, str], int] = {}

    @property
    def is_serving(self) -> bool:
        """Whether the calling process has yet to answer."""
        return self._is_serving

    def add(self, process: WorkerProcess, check: AskToCommit) -> None:
        self._waiting[process] = check

    def decide(
        self, caller: WorkerProcess, processes: Sequence[WorkerProcess], *, yields_to_peer: bool
    ) -> None:
        """``yields_to_peer``: another runner is the one to go on, if only one can."""
        self._waiting = {p: check for p, check in self._waiting.items() if p in processes}
        if self._accepted not in processes and not self._is_serving:
            self._accepted = None
        while self._waiting and not (self._accepted or self.dependence):
            process, check = min(self._waiting.items(), key=lambda pair: pair[1].number)
            earlier = (p for p in processes if p.lease and p.lease.number < check.number)
            if self._ordered > 0 and any(not p.is_accepted for p in earlier):
                return
            reason = check.changes.dependence or self._disagreement(check) or check.shared_file
            if reason and (self._workers > 1 or yields_to_peer or check.changes.data is None):
                self.dependence = reason
                return
            del self._waiting[process]
            process.is_accepted, self._ordered = True, self._ordered - 1
            if process is not caller:
                self.dependence = check.changes.dependence
                self._accepted = process if check.changes.data or self._has_callbacks else None
            if self._accepted and check.changes.data:
                self._is_serving = True
                caller.channel.send(Merge(check.number, check.changes.data))
            else:
                process.channel.send(Proceed())

    def ended(self, process: WorkerProcess, message: Ended, caller: WorkerProcess) -> None:
        if message.call_back is not None:
            self._accepted, self._is_serving = process, True
            caller.channel.send(CallBack(message.call_back, message.escaping))
            return
        if message.error:
            process.channel.send(Proceed())
        if process is self._accepted:
            self._accepted = None

    def served(self, message: Served) -> WorkerProcess | None:
        """Returns the worker that waits for ``Proceed``."""
        process, self._is_serving = self._accepted, False
        self.dependence = self.dependence or message.dependence
        if process and process.lease is None:  # It was the callbacks' answer.
            self._accepted = None
        return process

    def _disagreement(self, check: AskToCommit) -> str | None:
        for key, checksum in check.changes.cached.items():
            if self._cached.setdefault(key, checksum) != checksum:
                return f"they fill `{key[0].partition(':')[2]}` with different values"
        return None
