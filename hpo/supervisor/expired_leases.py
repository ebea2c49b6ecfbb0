"""Putting the trials of runners that are gone back in the queue."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from functools import partial

from ...storage.queue import leases, runners
from ...storage.queue.leases import Lease
from ...storage.queue.runners import Heartbeat
from ...storage.sql.connection import Database

# Long enough for a runner to find that its connection is dead, and to open another.
RECONNECT_SECONDS = 25.0
FORGET_SECONDS = 24 * 3600.0


class ExpiredLeases:
    """A lease that ran out during an outage says nothing about its holder.

    So we take none until we have ourselves been in unbroken contact with the database for long
    enough that its holder could have renewed it.
    """

    def __init__(self, database: Database, own_id: str, interval: float) -> None:
        self._database, self._own_id = database, own_id
        self._longest_gap = interval + 2.0
        self._since = self._last = time.monotonic()

    def lost_contact(self) -> None:
        self._last = -float("inf")

    def requeue(self, held: Mapping[Lease, bool], sightings: Iterable[Heartbeat]) -> list[Lease]:
        """``held`` must be read first: a runner is listed before it holds anything."""
        now = time.monotonic()
        if now - self._last > self._longest_gap:
            self._since = now
        self._last = now
        known = {seen.runner.id: seen for seen in sightings}
        gone = {id_ for id_, seen in known.items() if id_ != self._own_id and self._is_gone(seen)}
        requeued = [
            lease
            for lease, running in held.items()
            if (not running or lease.runner in gone or lease.runner not in known)
            and self._database.write(partial(leases.release, lease=lease))
        ]
        for id_ in gone:
            if known[id_].dead or known[id_].silent_seconds > FORGET_SECONDS:
                self._database.write(partial(runners.remove, runner_id=id_))
        return requeued

    def _is_gone(self, seen: Heartbeat) -> bool:
        grace = min(seen.runner.lease_seconds, RECONNECT_SECONDS)
        return seen.dead or (seen.expired and self._last - self._since >= grace)
