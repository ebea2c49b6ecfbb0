"""What a learning-rate schedule may yet do for a trial that has stalled or fallen behind."""

from __future__ import annotations

import math

from ...storage import attrs
from .curves import STALL, TrialCurve
from .history import History

LATE_DROP = 1.2  # A late drop gains this many times as much as the epochs before it,
WORTHWHILE = 0.1  # and at least this share of what the stalled trial lacks.
SECOND_LOOK = 10  # From this trial on, a single late drop is put to the test.
FEW = 5  # Among this many trials, a rank says little.


def is_too_close_to_call(record: TrialCurve, history: History) -> bool:
    """Among a few trials under a schedule, a lag counts for little beside the gain yet to come."""
    if not (record.is_scheduled and history.best and history.trials <= FEW):
        return False
    then = history.best[0].best_at(record.epoch)
    return record.best - then < (then - history.best[0].best) / 2


def may_recover(record: TrialCurve, history: History, planned: int) -> bool:
    """``record`` has stalled behind the best of ``history``."""
    leader = history.best[0]
    window = math.ceil(STALL * planned)
    gap = record.best - leader.best if leader.reports else 0.0
    if record.is_scheduled:
        return not _schedule_is_spent(record, leader, window, gap)
    peers = [peer for peer in history.best if peer.epoch > record.epoch]
    if peers and all(peer.is_scheduled for peer in peers):
        return True  # A decay written by hand shows only once the rate has dropped.
    drops = sum(_dropped_late(peer, record.epoch, window, gap) for peer in peers)
    if drops == len(peers) == 1:
        # If all stalled trials were pruned, no second curve would ever confirm or refute it.
        is_refuted = any(
            other.epoch > record.epoch
            and other is not peers[0]
            and not _dropped_late(peers[0], other.epoch, window, gap)
            and not _dropped_late(other, record.epoch, window, gap)
            for other in history.records
        )
        return record.number >= SECOND_LOOK and not is_refuted
    return drops >= max(2, len(peers) / 2)


def _schedule_is_spent(record: TrialCurve, leader: TrialCurve, window: int, gap: float) -> bool:
    """Its rate is as low as the leader's ever got, and that did little for the leader of late."""
    own, final = (one.trial.user_attrs.get(attrs.LR_RATIO) for one in (record, leader))
    if not (isinstance(own, int | float) and isinstance(final, int | float) and leader.reports):
        return False
    gain = leader.best_at(record.epoch - window) - leader.best
    return final < 1 and own <= 1.01 * final and gain < WORTHWHILE * gap


def _dropped_late(peer: TrialCurve, epoch: int, window: int, gap: float) -> bool:
    """Curves level off as a rule. This one, at or after ``epoch``, gained faster than before."""
    for start in range(max(epoch - 1, peer.first_epoch + 1), peer.epoch, (window + 1) // 2):
        then = peer.best_at(start)
        before = peer.best_at(max(start - window, peer.first_epoch)) - then
        gain = then - peer.best_at(start + window)
        if gain > LATE_DROP * before and gain >= WORTHWHILE * gap:
            return True
    return False
