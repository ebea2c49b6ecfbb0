"""How far a study has come, and how long it has to go. Arithmetic only.

The ETA plays out the rest of the study on the workers that are alive now. A running trial goes on
at its own pace, for as many epochs as the trials that came as far. A new one takes the mean time of
the latest ones, shortened by the trend that pruning gives. The range around it should hold the
truth about four times in five; it can't foresee a change in the host's load or in the workers.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from ...observers.formatting import duration
from ...storage.snapshots import LiveProgress, Overview, TrialStatus

_DEVIATIONS = 1.4  # From an estimate to each end of its range.
_PACE_DOUBT = 0.05  # The host's pace is never known better than this.
_GREATEST_DOUBT = 3.0
# An overrun's range reaches further down, since trials tend to be shorter than those before them.
_OVERRUN_QUANTILES = (0.03, 0.5, 0.9)


class Estimate(NamedTuple):
    low: float
    seconds: float
    high: float


def around(seconds: float, spread: float = 0.0) -> Estimate:
    """A time with this standard deviation. It is taken as log-normal, so it stays above zero."""
    if seconds <= 0:
        return Estimate(0.0, 0.0, 0.0)
    doubt = math.hypot(min(spread / seconds, _GREATEST_DOUBT), _PACE_DOUBT)
    factor = math.exp(_DEVIATIONS * math.sqrt(math.log1p(doubt**2)))
    return Estimate(seconds / factor, seconds, seconds * factor)


def earliest(estimates: Iterable[Estimate]) -> Estimate:
    return Estimate(*map(min, zip(*estimates, strict=True)))


def latest(estimates: Iterable[Estimate]) -> Estimate:
    return Estimate(*map(max, zip(*estimates, strict=True)))


def variation(values: Sequence[float]) -> float:
    """The standard deviation over the mean."""
    mean = fmean(values or [0.0])
    return math.sqrt(fmean([(value / mean - 1) ** 2 for value in values])) if mean > 0 else 0.0


def overrun(lengths: Sequence[float], workers: int) -> Estimate:
    """How long the slowest of these workers goes on after a limit, in trials of these lengths.

    Each is at some unknown point of a trial, and more likely of a long one than of a short one.
    """
    if not workers:
        return Estimate(0.0, 0.0, 0.0)
    return Estimate(*(_time_holding(q ** (1 / workers), lengths) for q in _OVERRUN_QUANTILES))


def _time_holding(share: float, lengths: Sequence[float]) -> float:
    """The time that keeps this share of the trials' total, if each is cut off at it."""
    wanted = share * sum(lengths)
    for index, length in enumerate(sorted(lengths)):
        if (longer := len(lengths) - index) * length >= wanted:
            return wanted / longer
        wanted -= length
    return max(lengths, default=0.0)


# How pruning shortens a study's trials as it goes on.
#
# A pruner lets a trial go on if it stands out from those before, which grows ever rarer. On
# recorded learning curves, lengths fall about as a power of the trial's number, for a hundred
# trials or so.


_SETTLED_TRIALS = 100
_USUAL_POWER = 0.9
_USUAL_POWER_PAUSING = 0.5  # A paused trial may go on later, so the early ones are shorter too.
_GREATEST_POWER = 1.3
_TRUST = 10  # In the usual power. The first twenty trials or so weigh as much.


def pruner_share(overview: Overview) -> float:
    """From 0 to 1: how far pruning and pausing set the length of trials."""
    # A trial that pruned itself before any epoch met no pruner.
    pruned = sum(t.state == "pruned" and bool(t.epochs_trained) for t in overview.recent)
    paused = len(overview.paused)
    # Where under a tenth are cut short, the pruner can't be what sets their length.
    return min(10 * (pruned + paused) / max(len(overview.recent) + paused, 1), 1.0)


def length_trend(overview: Overview, trials: Sequence[tuple[int, float | None]]) -> list[float]:
    """For each (number, epochs): how long the trials to come should be, relative to that one."""
    counts, usual = overview.counts, _USUAL_POWER_PAUSING if overview.paused else _USUAL_POWER
    aged = [(_age(number), epochs) for number, epochs in trials if epochs]
    power = pruner_share(overview) * _fitted_power(aged, usual)
    started = counts.done + counts.running + len(overview.paused)
    to_start = _SETTLED_TRIALS
    if overview.budget.trials:
        to_start = max(min(overview.budget.trials - started, to_start), 1)
    following = started + counts.failed
    coming = fmean(math.exp(-power * _age(following + ahead)) for ahead in range(to_start))
    return [coming * math.exp(power * _age(number)) for number, _ in trials]


def _age(number: int) -> float:
    return math.log(min(max(number, 0), _SETTLED_TRIALS) + 2)


def _fitted_power(trials: Sequence[tuple[float, float]], usual: float) -> float:
    """One step of a gamma regression of epochs on age, from the usual power."""
    if not trials:
        return usual
    middle = fmean(age for age, _ in trials)
    levelled = [(age - middle, epochs * math.exp(usual * age)) for age, epochs in trials]
    level = fmean(epochs for _, epochs in levelled)
    slope = sum(age * (epochs / level - 1) for age, epochs in levelled)
    slope /= _TRUST + sum(age * age for age, _ in levelled)
    return min(max(usual - slope, 0.0), _GREATEST_POWER)


# The study's percentage and ETA.


_ENOUGH_TRIALS = 3
_PACE_HALF_LIFE_TRIALS = 8

# These are round figures, which benchmarks/study_eta_replay.py checks.
_KNOWN_TRIALS = 5  # Fewer do not show how much trials differ, or whether they will be pruned.
_LEFT_BY_PRUNING = 0.2  # The least of the expected time that a pruner is likely to leave.
_CLOSING_SHARE = 0.25  # Of a paused trial's rest, trained on once no new trial may start.
_DRIFT = 0.25  # The change in the mean trial as the sampler moves on, over the trials' spread.
_PACE_DRIFT = 0.4  # Likewise for the time of an epoch.


@dataclass(frozen=True, kw_only=True)
class _Work:
    """What a trial is expected to take, or to take from here."""

    seconds: float | None
    epochs: float | None
    spread: float = 0.0  # The standard deviation of the seconds.
    longest: float = math.inf  # The seconds if nothing ends it early.


@dataclass(frozen=True, kw_only=True)
class _Typical(_Work):
    """The mean of the trials still to start."""

    samples: Sequence[float] = ()  # The seconds of the trials that it is judged by.
    pace_doubt: float = 0.0  # The relative error of its time for an epoch.


_NOTHING = _Work(seconds=0.0, epochs=0.0)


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
    estimate = _estimate(overview)
    return None if estimate is None else estimate.seconds


def is_uncertain(overview: Overview) -> bool:
    """With a budget of trials, nobody knows how long the pruner will let them run."""
    return bool(overview.budget.trials)


def study_eta_range(overview: Overview) -> tuple[float, float] | None:
    """The ETA's low and high ends, which hold the truth about four times in five."""
    estimate = _estimate(overview)
    return None if estimate is None else (estimate.low, estimate.high)


def eta_text(overview: Overview) -> str | None:
    """A range or one figure, as the screen shows it."""
    estimate = _estimate(overview)
    if estimate is None or not estimate.seconds:
        return None
    shown = (estimate.low, estimate.high) if is_uncertain(overview) else (estimate.seconds,)
    return "-".join(dict.fromkeys(map(duration, shown)))


def _estimate(overview: Overview) -> Estimate | None:
    running = [_over_folds(worker.activity) for worker in overview.workers if worker.activity]
    if study_percent(overview) == 100 and not (
        running or overview.counts.running or overview.paused
    ):
        return Estimate(0.0, 0.0, 0.0)
    if not overview.workers:
        return None
    peers = (*overview.paused, *overview.recent)
    least_doubt = pruner_share(overview)  # A running trial may be cut short at any report.
    rests = [_rest_of(activity, peers, least_doubt) for activity in running]
    typical = _typical_trial(overview, running, rests)
    busy = [typical if rest.seconds is None else rest for rest in rests]
    # Trials that are running but have not been heard from yet, and workers that are between two.
    busy += [typical] * (min(overview.counts.running, len(overview.workers)) - len(running))
    busy += [_NOTHING] * (len(overview.workers) - len(busy))

    limits = (
        _end_by_trials(overview, busy, typical),
        _end_by_epochs(overview, busy, typical),
        _end_by_timeout(overview, busy, typical),
    )
    if not (ends := [end for end in limits if end is not None]):
        return None
    estimate = earliest(ends)
    # Something is still running or paused, so zero would be a guess.
    return estimate if estimate.low > 0 else None


def _end_by_trials(overview: Overview, busy: Sequence[_Work], typical: _Typical) -> Estimate | None:
    if not overview.budget.trials:
        return None
    started = overview.counts.done + overview.counts.running + len(overview.paused)
    to_start = max(overview.budget.trials - started, 0)
    if to_start and typical.seconds is None:
        return None
    if not to_start and not overview.paused:
        return _last_to_finish(busy)
    closing = _closing_work(overview, to_start)
    seconds = _last_end(busy, to_start, typical.seconds or 0.0) + (closing.seconds or 0.0)
    # The trials to come differ by chance, the mean is of few, and the sampler moves on.
    chance = to_start + to_start**2 * (1 / max(len(typical.samples), 1) + _DRIFT**2)
    new = typical.spread * math.sqrt(chance) / max(min(len(busy), to_start), 1)
    end = around(seconds, math.hypot(new, closing.spread, max(work.spread for work in busy)))
    if _may_yet_be_pruned(overview, typical):
        return end._replace(low=min(end.low, _LEFT_BY_PRUNING * seconds))
    return end


def _end_by_epochs(overview: Overview, busy: Sequence[_Work], typical: _Typical) -> Estimate | None:
    if not overview.budget.epochs:
        return None
    left = overview.budget.epochs - overview.epochs_spent
    claims = [(typical.epochs or 0.0) if work.epochs is None else work.epochs for work in busy]
    if left <= 0 or not (typical.epochs and typical.seconds):
        return _last_to_finish(busy) if left <= sum(claims) else None
    to_start = max(math.ceil((left - sum(claims)) / typical.epochs), 0)
    seconds = _last_end(busy, to_start, typical.seconds)
    spent_in = left * typical.seconds / typical.epochs / len(busy)
    end = _end_after(around(spent_in, spent_in * typical.pace_doubt), busy, typical)
    # Where trials are alike, playing them out shows at which point of one the budget is spent.
    played = around(seconds)
    return Estimate(min(end.low, played.low), seconds, max(end.high, played.high))


def _end_by_timeout(
    overview: Overview, busy: Sequence[_Work], typical: _Typical
) -> Estimate | None:
    if overview.seconds_left is None:
        return None
    left = max(overview.seconds_left, 0.0)
    return _end_after(Estimate(left, left, left), busy, typical)


def _end_after(limit: Estimate, busy: Sequence[_Work], typical: _Typical) -> Estimate:
    """No trial starts after the limit, but those under way finish."""
    workers = sum((work.seconds or 0.0) < limit.seconds for work in busy)
    after = overrun(typical.samples, workers)
    end = Estimate(limit.low + after.low, limit.seconds + after.seconds, limit.high + after.high)
    return latest([end, _last_to_finish(busy)])


def _last_to_finish(busy: Sequence[_Work]) -> Estimate:
    return latest(
        earliest([around(work.seconds or 0.0, work.spread), around(work.longest)]) for work in busy
    )


def _may_yet_be_pruned(overview: Overview, typical: _Typical) -> bool:
    has_begun = overview.counts.pruned or overview.paused
    return bool(typical.epochs) and not has_begun and overview.counts.done < _KNOWN_TRIALS


def _closing_work(overview: Overview, to_start: int) -> _Work:
    """When no new trial may start, the hopeful paused ones are trained on.

    Earlier resumes are not counted here, since they are in the time of the typical trial.
    """
    timed = [t for t in overview.paused if t.seconds and t.epochs_trained]
    if not timed:
        return _NOTHING
    furthest = max(timed, key=lambda trial: trial.epochs_trained or 0)
    done = furthest.epochs_trained or 1
    rest = max((furthest.epochs_planned or 0) - done, 1) * (furthest.seconds or 0.0) / done
    # A study does not end without a complete trial.
    has_other = overview.counts.complete or overview.counts.running or to_start
    share = _CLOSING_SHARE if has_other else 1.0
    return _Work(seconds=share * rest, epochs=None, spread=_CLOSING_SHARE * rest)


def _typical_trial(
    overview: Overview, running: Sequence[LiveProgress], rests: Sequence[_Work]
) -> _Typical:
    """The mean cost of the trials still to start, each with its share of those that fail."""
    timed = [trial for trial in (*overview.paused, *overview.recent) if trial.seconds is not None]
    timed.sort(key=lambda trial: trial.number)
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
        return _Typical(seconds=None, epochs=None)
    scales = length_trend(overview, [(number, work.epochs) for number, work in trials])
    works = [work for _, work in trials]
    pairs = list(zip(works, scales, strict=True))
    times = [(work.seconds or 0.0) * scale for work, scale in pairs]
    seconds = _tempered_sum(times) / counted * _change_of_pace(works)
    epochs = _tempered_sum([(work.epochs or 0.0) * scale for work, scale in pairs]) / counted
    unknown = float(len(timed) < _KNOWN_TRIALS)
    paces = [work.seconds / work.epochs for work in works if work.seconds and work.epochs]
    return _Typical(
        seconds=seconds,
        epochs=epochs or None,
        spread=seconds * max(variation(times), unknown),
        samples=[work.seconds or 0.0 for work in works],
        pace_doubt=_PACE_DRIFT * max(variation(paces), unknown / 2),
    )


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


def _over_folds(activity: LiveProgress) -> LiveProgress:
    """With its epochs counted over all folds, as its ETA and the trials that have ended are."""
    if not (activity.fold and activity.folds and activity.epoch and activity.epochs):
        return activity
    epoch = (activity.fold - 1) * activity.epochs + activity.epoch
    return replace(activity, epoch=epoch, epochs=activity.folds * activity.epochs)


def _epochs_done(activity: LiveProgress) -> float:
    within = activity.step / activity.steps if activity.step and activity.steps else 0.0
    return max((activity.epoch or 0) - 1 + min(within, 1.0), 0.0)


def _rest_of(activity: LiveProgress, peers: Sequence[TrialStatus], least_doubt: float) -> _Work:
    """A running trial goes on as those did that came as far, but at its own pace."""
    if activity.eta_seconds is None or not activity.epochs or activity.epoch is None:
        return _rest_by_time(activity, peers)
    done = _epochs_done(activity)
    left = activity.epochs - done
    if left <= 0:
        return _Work(seconds=activity.eta_seconds, epochs=0.0)
    lasts = [
        activity.epochs * trial.epochs_trained / (trial.epochs_planned or activity.epochs)
        for trial in peers
        if trial.epochs_trained and trial.epochs_trained >= activity.epoch
    ]
    rests = [min(max(last, activity.epoch) - done, left) for last in lasts or [activity.epochs]]
    expected = fmean(rests)
    seconds = activity.eta_seconds * expected / left
    spread = seconds * max(variation(rests), least_doubt)
    return _Work(seconds=seconds, epochs=expected, spread=spread, longest=activity.eta_seconds)


def _rest_by_time(activity: LiveProgress, peers: Sequence[TrialStatus]) -> _Work:
    if activity.eta_seconds is not None:
        return _Work(seconds=activity.eta_seconds, epochs=None)
    elapsed = activity.elapsed_seconds or 0.0
    rests = [t.seconds - elapsed for t in peers if t.seconds and t.seconds > elapsed]
    if not rests:
        return _Work(seconds=None, epochs=None)
    return _Work(seconds=fmean(rests), epochs=None, spread=fmean(rests) * variation(rests))


def _last_end(busy: Sequence[_Work], trials: int, seconds: float) -> float:
    """Each trial goes to the worker that is free first."""
    free_in, workers = [work.seconds or 0.0 for work in busy], len(busy)
    if trials > 8 * workers:
        level = (sum(free_in) + trials * seconds) / workers
        return max(*free_in, level + seconds * (workers - 1) / (2 * workers))
    ends = sorted(free_in)
    for _ in range(trials):
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)
