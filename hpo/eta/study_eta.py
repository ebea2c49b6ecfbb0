"""How far a study has come, and how long it has to go. Arithmetic only."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ...observers.formatting import duration
from ...storage.snapshots import LiveProgress, Overview, TrialStatus
from .trial_length_trend import length_trend

_ENOUGH_TRIALS = 3
_PACE_HALF_LIFE_TRIALS = 8


@dataclass(frozen=True, kw_only=True)
class _Work:
    """What a trial is expected to take, or to take from here."""

    seconds: float | None
    epochs: float | None


def study_percent(overview: Overview) -> float | None:
    """0 to 100, by whichever of the two budgets and the timeout is furthest spent."""
    shares = []
    if overview.budget.trials:
        shares.append(overview.counts.done / overview.budget.trials)
    if overview.budget.epochs:
        shares.append(overview.epochs_spent / overview.budget.epochs)
    if overview.timeout_seconds and overview.seconds_left is not None:
        shares.append(1 - overview.seconds_left / overview.timeout_seconds)
    return 100 * min(max(*shares, 0.0), 1.0) if shares else None


def study_eta_seconds(overview: Overview) -> float | None:
    """The time until the last trial ends; ``None`` when it can't be told, or nobody is working."""
    running = [worker.activity for worker in overview.workers if worker.activity]
    if study_percent(overview) == 100 and not running and not overview.counts.running:
        return 0.0
    if not overview.workers:
        return None
    rests = [_rest_of(activity, overview.recent) for activity in running]
    typical = _typical_trial(overview, running, rests)
    busy = [typical.seconds if rest.seconds is None else rest.seconds for rest in rests]
    # Trials that are running but have not been heard from yet, and workers that are between two.
    unheard = min(overview.counts.running, len(overview.workers)) - len(running)
    busy += [typical.seconds] * unheard
    free_in = [seconds or 0.0 for seconds in busy] + [0.0] * (len(overview.workers) - len(busy))

    ends = []
    to_start = _trials_to_start(overview, rests, typical)
    if to_start == 0:
        ends.append(max(free_in))
    elif to_start is not None and typical.seconds is not None:
        ends.append(_last_end(free_in, to_start, typical.seconds))
    if overview.seconds_left is not None:
        ends.append(_end_after_timeout(free_in, overview.seconds_left, typical.seconds))
    # Something is still running, so zero would be a guess.
    return min(ends, default=0.0) or None


def is_uncertain(overview: Overview) -> bool:
    """With only a number of trials to go by, nobody knows how long the pruner will let them run."""
    return (
        bool(overview.budget.trials)
        and not overview.budget.epochs
        and overview.seconds_left is None
    )


def study_eta_range(overview: Overview) -> tuple[float, float] | None:
    """It holds the truth about four times in five."""
    if (eta := study_eta_seconds(overview)) is None:
        return None
    low, high = (0.6, 1.7) if is_uncertain(overview) else (0.85, 1.2)
    return low * eta, high * eta


def eta_text(overview: Overview) -> str | None:
    eta, bounds = study_eta_seconds(overview), study_eta_range(overview)
    if not eta or bounds is None:
        return None
    return "-".join(dict.fromkeys(map(duration, bounds if is_uncertain(overview) else [eta])))


def _typical_trial(
    overview: Overview, running: Sequence[LiveProgress], rests: Sequence[_Work]
) -> _Work:
    """The mean cost of the trials still to start, each with its share of those that fail."""
    timed = [trial for trial in (*overview.paused, *overview.recent) if trial.seconds is not None]
    # Each worker's first trial met a cold process, and a pruner with nothing to compare it to.
    first = len(overview.workers)
    if sum(trial.number >= first and trial.state != "failed" for trial in timed) < _ENOUGH_TRIALS:
        first = 0
    ended = [trial for trial in timed if trial.number >= first]
    trials = [(t.number, _Work(seconds=t.seconds, epochs=t.epochs_trained)) for t in ended]
    # Running trials count too: short trials end first, so the ended ones alone are too short.
    trials += [
        (activity.trial, _in_all(activity, rest))
        for activity, rest in zip(running, rests, strict=True)
        if rest.seconds is not None and activity.trial >= first
    ]
    counted = len(trials) - sum(trial.state == "failed" for trial in ended)
    if not counted:
        return _Work(seconds=None, epochs=None)
    scales = length_trend(overview, [(number, work.epochs) for number, work in trials])
    works = [work for _, work in trials]
    pairs = list(zip(works, scales, strict=True))
    seconds = _tempered_sum([(work.seconds or 0.0) * scale for work, scale in pairs]) / counted
    epochs = _tempered_sum([(work.epochs or 0.0) * scale for work, scale in pairs]) / counted
    return _Work(seconds=seconds * _change_of_pace(works), epochs=epochs or None)


def _in_all(activity: LiveProgress, rest: _Work) -> _Work:
    return _Work(
        seconds=(activity.elapsed_seconds or 0.0) + (rest.seconds or 0.0),
        epochs=None if rest.epochs is None else _epochs_done(activity) + rest.epochs,
    )


def _tempered_sum(values: Sequence[float]) -> float:
    """The largest counts as the second largest: one trial that hung or led is no pattern."""
    if len(values) <= _ENOUGH_TRIALS:
        return sum(values)
    largest, second = heapq.nlargest(2, values)
    return sum(values) - largest + second


def _change_of_pace(trials: Sequence[_Work]) -> float:
    """The time of an epoch lately, over its time in all these trials.

    The sampler moves on to other models and the host's load changes. A few trials show that, while
    it takes many to show how early they end.
    """
    paced = [(trial.seconds, trial.epochs) for trial in trials if trial.seconds and trial.epochs]
    if not paced:
        return 1.0
    seconds, epochs = zip(*paced, strict=True)
    weights = [0.5 ** (age / _PACE_HALF_LIFE_TRIALS) for age in reversed(range(len(paced)))]
    return float(fmean(seconds, weights) / fmean(epochs, weights) * sum(epochs) / sum(seconds))


def _epochs_done(activity: LiveProgress) -> float:
    within = activity.step / activity.steps if activity.step and activity.steps else 0.0
    return max((activity.epoch or 0) - 1 + min(within, 1.0), 0.0)


def _rest_of(activity: LiveProgress, ended: Sequence[TrialStatus]) -> _Work:
    """A running trial goes on as those did that came as far, but at its own pace."""
    if activity.eta_seconds is None or not activity.epochs or activity.epoch is None:
        return _Work(seconds=_rest_by_time(activity, ended), epochs=None)
    done = _epochs_done(activity)
    left = activity.epochs - done
    if left <= 0:
        return _Work(seconds=activity.eta_seconds, epochs=0.0)
    lasts = [
        activity.epochs * trial.epochs_trained / (trial.epochs_planned or activity.epochs)
        for trial in ended
        if trial.epochs_trained and trial.epochs_trained >= activity.epoch
    ]
    expected = min(max(fmean(lasts or [activity.epochs]), activity.epoch) - done, left)
    return _Work(seconds=activity.eta_seconds * expected / left, epochs=expected)


def _rest_by_time(activity: LiveProgress, ended: Sequence[TrialStatus]) -> float | None:
    if activity.eta_seconds is not None:
        return activity.eta_seconds
    elapsed = activity.elapsed_seconds or 0.0
    longer = [
        trial.seconds - elapsed for trial in ended if trial.seconds and trial.seconds > elapsed
    ]
    return fmean(longer) if longer else None


def _trials_to_start(overview: Overview, rests: Sequence[_Work], typical: _Work) -> int | None:
    limits = []
    if overview.budget.trials:
        limits.append(
            overview.budget.trials
            - overview.counts.done
            - overview.counts.running
            - len(overview.paused)
        )
    if overview.budget.epochs:
        left = overview.budget.epochs - overview.epochs_spent
        unclaimed = left - sum(
            (typical.epochs or 0.0) if rest.epochs is None else rest.epochs for rest in rests
        )
        if unclaimed <= 0:
            limits.append(0)
        elif typical.epochs:
            limits.append(math.ceil(unclaimed / typical.epochs))
    return max(min(limits), 0) if limits else None


def _last_end(free_in: Sequence[float], trials: int, seconds: float) -> float:
    """Each trial goes to the worker that is free first."""
    workers = len(free_in)
    if trials > 8 * workers:
        level = (sum(free_in) + trials * seconds) / workers
        return max(*free_in, level + seconds * (workers - 1) / (2 * workers))
    ends = sorted(free_in)
    for _ in range(trials):
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def _end_after_timeout(free_in: Sequence[float], left: float, seconds: float | None) -> float:
    """No trial starts after the timeout, but those under way finish."""
    if left <= 0 or not seconds:
        return max(*free_in, left)
    workers = sum(free < left for free in free_in)
    # Each of them will be at some unknown point of a trial, and the study waits for the slowest.
    return max(*free_in, left + seconds * workers / (workers + 1))
