"""Deciding whose result may count, when a trial has changed variables or files.

One trial at a time is accepted: its changes go to the calling process, and its callbacks run there.
Once trials turn out to depend on each other, none is accepted that may have overlapped.
"""

from __future__ import annotations

from collections import deque

from ..worker.messages import AskToCommit, CallBack, Channel, Ended, Merge, Proceed, Rejected
from .program import UserProgram
from .slot import HeldTrial, Slot


class Commits:
    def __init__(
        self, slots: list[Slot], program: UserProgram, *, has_callbacks: bool, keeps_order: bool
    ) -> None:
        """With ``keeps_order``, the first trials are accepted in the order of their numbers."""
        self.dependence: str | None = None
        """Why the trials must run one at a time, in the calling process."""
        self.rejected: set[int] = set()
        """The trials that were running when that was found."""
        self._slots, self._program, self._has_callbacks = slots, program, has_callbacks
        self._ordered = len(slots) if keeps_order else 0
        self._turn: HeldTrial | None = None
        """No other is accepted before this one has ended."""
        self._waiting: deque[Channel] = deque()
        """The workers for which the calling process has yet to answer."""
        self._cached: dict[tuple[str, str], int] = {}
        self._beside_first_fill: list[HeldTrial] = []

    def decide(self, *, has_older_peer: bool) -> None:
        """If only one runner can go on with the study, it is the oldest."""
        running = {slot.trial: slot.process for slot in self._slots if slot.process}
        asking = [(trial.request, trial) for trial in running if trial.request]
        for request, trial in sorted(asking, key=lambda pair: pair[0].number):
            earlier = (t for t in running if t.lease and t.lease.number < request.number)
            is_early = self._ordered > 0 and not all(each.is_accepted for each in earlier)
            if is_early or self._turn in running or self._waiting or self.dependence:
                break
            process, changes = running[trial], request.changes
            disagreement = next(filter(None, (self._disagreement(r) for r, _ in asking)), None)
            reason = changes.dependence or disagreement or request.shared_file
            if reason and (len(self._slots) > 1 or has_older_peer or changes.data is None):
                self.dependence = reason
                break
            if changes.fills_lru_cache:
                # That cache can't be sent to other workers. So the first result waits for a second
                # one, which shows whether all workers fill it with the same values.
                self._beside_first_fill = self._beside_first_fill or [t for t in running if t.lease]
                others = (t for t in self._beside_first_fill if t in running and t is not trial)
                if len(asking) == 1 and any(not each.is_accepted for each in others):
                    break
                self._beside_first_fill = [trial]
            trial.request, trial.is_accepted, self._ordered = None, True, self._ordered - 1
            if not process.is_caller:
                self.dependence = changes.dependence
                self._turn = trial if changes.data or self._has_callbacks else None
            if changes.data and not process.is_caller:
                self._ask_caller(Merge(request.number, changes.data), process.channel)
            else:
                process.channel.send(Proceed())
        for trial, process in running.items() if self.dependence else ():
            if trial.lease and not (trial.is_accepted or process.stop_requested):
                self.rejected.add(trial.lease.number)
                process.channel.send(Rejected())
                process.kill_in(0)

    def ended(self, message: Ended, worker: Channel) -> None:
        if message.call_back is not None:
            self._ask_caller(CallBack(message.call_back, message.escaping), worker)
        elif message.error:
            worker.send(Proceed())

    def served(self) -> None:
        if self._waiting:
            self._waiting.popleft().send(Proceed())

    def _ask_caller(self, message: Merge | CallBack, worker: Channel) -> None:
        self._waiting.append(worker)
        self._program.caller.channel.send(message)

    def _disagreement(self, request: AskToCommit) -> str | None:
        for key, checksum in request.changes.cached.items():
            if self._cached.setdefault(key, checksum) != checksum:
                return f"they fill `{key[0].partition(':')[2]}` with different values"
        return None
