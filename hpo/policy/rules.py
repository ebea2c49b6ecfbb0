"""The rules that hold whatever the model says, for the pruner and the scheduler alike."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...storage import attrs
from .curves import STALL, TrialCurve
from .history import History
from .proposals import widenings

GRACE = 0.15  # For this share of its epochs, a trial in a range's new part is not judged.

# What a learning-rate schedule may yet do for a trial that has stalled or fallen behind.
LATE_DROP = 1.2  # A late drop gains this many times as much as the epochs before it,
WORTHWHILE = 0.1  # and at least this share of what the stalled trial lacks.
SECOND_LOOK = 10  # From this trial on, a single late drop is put to the test.
FEW = 5  # Among this many trials, a rank says little.


def needs_verdict(record: TrialCurve, planned: int | None) -> bool:
    """Most reports end here, without a look at the database."""
    if not record.reports or record.is_protected:
        return False
    if record.best == math.inf:
        return True
    if record.epoch == planned:
        return False  # Its epochs are paid for.
    if record.is_at_rung:
        return True
    # A long curve may stall for many reports, so it is looked at after each 1 to 2% of its length.
    coarse = max(record.epoch.bit_length() - 7, 0)
    is_due = record.epoch >> coarse > record.previous_epoch >> coarse
    return is_due and (record.diverged or record.has_stalled(planned or record.epoch))


def has_beaten(record: TrialCurve, history: History) -> bool:
    """Whether it would be the best trial, or join the Pareto front, if it completed now."""
    if (leader := history.leader_for(record)) is None:
        return bool(history.best)
    # An objective may return something other than the best point of its curve.
    assert leader.value is not None
    if leader.best == math.inf or leader.value == leader.best:
        return record.best < leader.value
    # So like is compared with like: best with best, and last with a last value that was returned.
    return record.best < leader.best or record.latest < leader.value == leader.latest


def leads(record: TrialCurve, history: History) -> bool:
    """Whether it is ahead of all others at its epoch, and still improving."""
    is_ahead = (record.best < peer for peer in _peers(record, history))
    return record.stalled == 0 and record.best < math.inf and all(is_ahead)


def rank(record: TrialCurve, history: History) -> tuple[int, int]:
    """Its place at its epoch, from 1 and behind its equals, and the number of places."""
    peers = list(_peers(record, history))
    return 1 + sum(peer <= record.best for peer in peers), 1 + len(peers)


def _peers(record: TrialCurve, history: History) -> Iterator[float]:
    """The best values so far of the rivals that got as far as this one, or completed sooner."""
    epoch = record.epoch
    far = [other for other in history.records if other.epoch >= epoch or other.value is not None]
    for other in history.rivals_of(record, far):
        if 0 < other.first_epoch <= epoch and not other.failed:
            yield other.best_at(epoch)


def dead_end(record: TrialCurve, history: History, planned: int) -> str | None:
    """Why more epochs would be of no use to it: it is infeasible, diverged or stalled for good."""
    if not record.is_feasible:
        return f"infeasible: a constraint is {max(record.constraints):.4g}, above 0"
    if record.best == math.inf:
        # It may yet give one, and a study needs a trial that completes.
        hopeful = not history.best and record.epoch < 4
        # An objective that validates now and then has none before it first does.
        hopeful |= all(other.best_at(record.epoch) == math.inf for other in history.records)
        return None if hopeful else f"no finite value by {_latest_epoch(record)}"
    is_stuck = record.diverged or record.has_stalled(planned)
    if not (is_stuck and history.best) or has_beaten(record, history) or leads(record, history):
        return None
    if record.diverged:
        return f"diverged at {_latest_epoch(record)}, behind {the_best(record, history)}"
    if _looks_worse_than_it_is(record, history) or may_recover(record, history, planned):
        return None
    no_gain = f"with no smoothed gain in {max(record.stalled, record.flat)} reports"
    return f"{standing(record)}, {no_gain}, is behind {the_best(record, history)}"


def is_spared(record: TrialCurve, history: History, planned: int) -> bool:
    """It has yet to show anything, or lies in a range's new part, which may start slowly."""
    if _looks_worse_than_it_is(record, history) or _is_ahead_at_its_own_pace(record, history):
        return True
    if record.step == 0 and any(other.stride > 1 for other in history.records):
        return True  # It has hardly trained yet.
    if record.epoch >= GRACE * planned:
        return False
    records = [*(other for other in history.records if other.number < record.number), record]
    return any(widening.is_new(record.trial.params) for widening in widenings(records))


def _looks_worse_than_it_is(record: TrialCurve, history: History) -> bool:
    return _is_warming_up(record, history) or _is_ahead_on_average(record, history)


def _is_warming_up(record: TrialCurve, history: History) -> bool:
    """A score such as mAP can stand at zero for epochs. The best trial's did too, if so."""
    if not (0 < record.flat == record.reports - 1 and (leader := history.leader_for(record))):
        return False
    return record.best == leader.best_at(record.epoch)


def _is_ahead_on_average(record: TrialCurve, history: History) -> bool:
    """An objective may return a mean, as of folds or rewards. One lucky report then says little."""
    leader = history.leader_for(record)
    if not (leader and leader.value is not None and leader.best < leader.value != leader.latest):
        return False
    return record.mean_to(record.step) <= leader.mean_to(record.step) < math.inf


def _is_ahead_at_its_own_pace(record: TrialCurve, history: History) -> bool:
    """With more epochs, or more steps in each, it is compared at the same share of its training."""
    leader = history.leader_for(record)
    if not (leader and leader.reports):
        return False
    own, its = record.first_epoch, leader.first_epoch
    if record.planned and leader.planned:
        own, its = record.planned, leader.planned
    return own > its and record.best <= leader.best_at(record.epoch * its / own)


def standing(record: TrialCurve) -> str:
    return f"best {record.sign * record.best:.4g} by {_latest_epoch(record)}"


def ranking(record: TrialCurve, history: History) -> str:
    place, places = rank(record, history)
    return standing(record) + f" ranks {place} of {places}" * (places > 1)


def why_paused(record: TrialCurve, history: History) -> str:
    place, places = rank(record, history)
    why = f"ranks {place} of {places}" if place > 1 else "leads, but other settings are tried first"
    return f"{standing(record)} {why}"


def unlikely(record: TrialCurve, history: History) -> str:
    return f"{ranking(record, history)}, unlikely to beat {the_best(record, history)}"


def the_best(record: TrialCurve, history: History) -> str:
    leader = (history.leader_for(record) or history.best[0]).trial
    values = ", ".join(f"{value:.4g}" for value in leader.values)
    if (folds := leader.user_attrs.get(attrs.FOLD_VALUES)) and attrs.BEST in leader.user_attrs:
        values = f"{float(folds[0]):.4g} on its first fold"
    what = "the Pareto front" if record.others else "the study's best"
    return f"{what} ({values}, trial {leader.number})"


def _latest_epoch(record: TrialCurve) -> str:
    """As the screen counts, for an objective that reports at steps or from 0."""
    epoch = record.trial.user_attrs.get(attrs.EPOCH, record.step)
    return f"epoch {epoch}" + (f" (step {record.step})" if epoch != record.step else "")


def is_too_close_to_call(record: TrialCurve, history: History) -> bool:
    """Among a few trials under a schedule, a lag counts for little beside the gain yet to come."""
    leader = history.leader_for(record)
    if not (record.is_scheduled and leader and history.trials <= FEW):
        return False
    then = leader.best_at(record.epoch)
    return record.best - then < (then - leader.best) / 2


def may_recover(record: TrialCurve, history: History, planned: int) -> bool:
    """Whether a drop of the learning rate may end its stall behind the leader."""
    leader = history.leader_for(record)
    assert leader is not None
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
