"""How far a study has come, and how long it has to go. Arithmetic only.

The ETA plays out the rest of the study on the workers that are alive now. A running trial goes on
at its own pace, for as many epochs as the trials that came as far. A new one takes the mean time of
the latest ones, shortened by the trend that pruning gives. The range around it should hold the
truth about four times in five; it can't foresee a change in the host's load or in the workers.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from ...observers.formatting import duration
from ...storage.snapshots import LiveProgress, Overview

_DEVIATIONS = 1.4  # From an estimate to each end of its range.
_PACE_DOUBT = 0.05  # The host's pace is never known better than this.
_GREATEST_DOUBT = 3.0
# An overrun's range reaches further down, since trials tend to be shorter than those before them.
_OVERRUN_QUANTILES = (0.03, 0.5, 0.9)
_ENOUGH_TRIALS = 3
_PACE_HALF_LIFE_TRIALS = 8

# A pruner lets a trial go on if it stands out from those before, which grows ever rarer. On
# recorded learning curves, lengths fall about as a power of the trial's number, for a hundred
# trials or so.
_SETTLED_TRIALS = 100
_USUAL_POWER = 0.9
_USUAL_POWER_PAUSING = 0.5  # A paused trial may go on later, so the early ones are shorter too.
_GREATEST_POWER = 1.3
_TRUST = 10  # In the usual power. The first twenty trials or so weigh as much.

# These are round figures, which benchmarks/study_eta_replay.py checks.
_KNOWN_TRIALS = 5  # Fewer do not show how much trials differ, or whether they will be pruned.
_LEFT_BY_PRUNING = 0.2  # The least of the expected time that a pruner is likely to leave.
# Once no new trial may start, the hopeful paused ones are trained on. That adds this share of the
# time of all trials that were cut short,
_CLOSING_SHARE = 0.45
_CLOSING_LEFT = 0.15  # and this share is taken to be left once it has begun.
_CLOSING_SPREAD = 0.7
_DRIFT = 0.25  # The change in the mean trial as the sampler moves on, over the trials' spread.
_PACE_DRIFT = 0.4  # Likewise for the time of an epoch.


class Estimate(NamedTuple):
    low: float
    seconds: float
    high: float


def study_percent(overview: Overview) -> float | None:
    """0 to 100, by whichever of the two budgets and the timeout is furthest spent."""
    budget = overview.budget
    limits = [(overview.counts.done, budget.trials), (overview.epochs_spent, budget.epochs)]
    shares = [spent / limit for spent, limit in limits if limit]
    if overview.timeout_seconds and overview.seconds_left is not None:
        shares.append(1 - overview.seconds_left / overview.timeout_seconds)
    return 100 * min(max(*shares, 0.0), 1.0) if shares else None


def study_eta(overview: Overview) -> Estimate | None:
    """The time until the last trial ends; ``None`` when it can't be told, or nobody is working."""
    is_busy = (
        overview.counts.running or overview.paused or any(w.activity for w in overview.workers)
    )
    if study_percent(overview) == 100 and not is_busy:
        return Estimate(0.0, 0.0, 0.0)
    if not overview.workers:
        return None
    study = _Forecast(overview)
    ends = [end for end in (study.by_trials(), study.by_epochs(), study.by_timeout()) if end]
    # Something is still running or paused, so zero would be a guess.
    return _each_end(min, ends) if ends and all(end.low > 0 for end in ends) else None


def eta_text(overview: Overview) -> str | None:
    """With a budget of trials it is a range: nobody knows how long the pruner will let them run."""
    eta = study_eta(overview)
    if eta is None or not eta.seconds:
        return None
    shown = (eta.low, eta.high) if overview.budget.trials else (eta.seconds,)
    return "-".join(dict.fromkeys(map(duration, shown)))


class _Trial(NamedTuple):
    """What one took, or is expected to take in all. Zero is unknown."""

    number: int
    seconds: float
    epochs: float


class _Work(NamedTuple):
    """What a trial is expected to take from here."""

    seconds: float
    epochs: float | None = None
    spread: float = 0.0  # The standard deviation of the seconds.
    longest: float = math.inf  # The seconds if nothing ends it early.


class _Forecast:
    """When each of its limits would end a study. Without that limit, it is ``None``."""

    def __init__(self, overview: Overview) -> None:
        self._study, counts, paused = overview, overview.counts, len(overview.paused)
        self._peers = (*overview.paused, *overview.recent)
        self._started = counts.done + counts.running + paused
        # From 0 to 1: how far pruning and pausing set the length of trials. They can't where under
        # a tenth are cut short, and a trial that pruned itself before any epoch met no pruner.
        pruned = sum(t.state == "pruned" and bool(t.epochs_trained) for t in overview.recent)
        self._pruner_share = min(10 * (pruned + paused) / max(len(self._peers), 1), 1.0)

        running = [self._play_out(each.activity) for each in overview.workers if each.activity]
        self._judge_typical_trial([whole for whole, rest in running if rest])
        # Workers whose trials have not been heard from yet, and those that are between two.
        self._busy = [rest or self._typical for _, rest in running]
        self._busy += [self._typical] * (min(counts.running, len(overview.workers)) - len(running))
        self._busy += [_Work(0.0, 0.0)] * (len(overview.workers) - len(self._busy))

    def by_trials(self) -> Estimate | None:
        study, busy, typical = self._study, self._busy, self._typical
        to_start = max((study.budget.trials or 0) - self._started, 0)
        if not study.budget.trials or (to_start and not self._samples):
            return None
        if not to_start and not study.paused:
            return self._last_to_finish()
        # A study does not end without a complete trial.
        timed = (trial for trial in study.paused if trial.seconds and trial.epochs_trained)
        rest = 0.0
        if furthest := max(timed, key=lambda trial: trial.epochs_trained or 0, default=None):
            done = furthest.epochs_trained or 1
            rest = max((furthest.epochs_planned or 0) - done, 1) * (furthest.seconds or 0.0) / done
        has_other = study.counts.complete or study.counts.running or to_start
        cut_short = sum(t.seconds or 0.0 for t in study.paused) + to_start * typical.seconds
        share = (_CLOSING_SHARE if to_start else _CLOSING_LEFT) if study.paused else 0.0
        closing = share * cut_short / max(len(busy), 1)
        seconds = self._last_end(to_start) + max(closing, 0.0 if has_other else rest)
        # The trials to come differ by chance, the mean is of few, and the sampler moves on.
        chance = to_start + to_start**2 * (1 / max(len(self._samples), 1) + _DRIFT**2)
        new = typical.spread * math.sqrt(chance) / max(min(len(busy), to_start), 1)
        spreads = new, _CLOSING_SPREAD * closing, max(work.spread for work in busy)
        end = _around(seconds, math.hypot(*spreads))
        has_pruned = study.counts.pruned or study.paused
        if typical.epochs and not has_pruned and study.counts.done < _KNOWN_TRIALS:
            return end._replace(low=min(end.low, _LEFT_BY_PRUNING * seconds))
        return end

    def by_epochs(self) -> Estimate | None:
        busy, typical = self._busy, self._typical
        if not self._study.budget.epochs:
            return None
        left = self._study.budget.epochs - self._study.epochs_spent
        claimed = sum((typical.epochs or 0.0) if w.epochs is None else w.epochs for w in busy)
        if left <= 0 or not (typical.epochs and typical.seconds):
            return self._last_to_finish() if left <= claimed else None
        spent_in = left * typical.seconds / typical.epochs / len(busy)
        end = self._end_after(_around(spent_in, spent_in * self._pace_doubt))
        # Where trials are alike, playing them out shows at which point of one the budget is spent.
        played = _around(self._last_end(max(math.ceil((left - claimed) / typical.epochs), 0)))
        return Estimate(min(end.low, played.low), played.seconds, max(end.high, played.high))

    def by_timeout(self) -> Estimate | None:
        left = self._study.seconds_left
        return None if left is None else self._end_after(Estimate(*[max(left, 0.0)] * 3))

    def _end_after(self, limit: Estimate) -> Estimate:
        """No trial starts after the limit, but those under way finish.

        Each worker is at some unknown point of a trial, more likely of a long one than of a short.
        """
        if workers := sum(work.seconds < limit.seconds for work in self._busy):
            after = (_time_holding(q ** (1 / workers), self._samples) for q in _OVERRUN_QUANTILES)
            limit = Estimate(*map(sum, zip(limit, after, strict=True)))
        return _each_end(max, [limit, self._last_to_finish()])

    def _last_to_finish(self) -> Estimate:
        ends = ([_around(work.seconds, work.spread), _around(work.longest)] for work in self._busy)
        return _each_end(max, (_each_end(min, both) for both in ends))

    def _last_end(self, trials: int) -> float:
        """With so many new trials. Each goes to the worker that is free first."""
        ends, seconds = sorted(work.seconds for work in self._busy), self._typical.seconds
        if trials > 8 * (workers := len(ends)):
            level = (sum(ends) + trials * seconds) / workers
            return max(*ends, level + seconds * (workers - 1) / (2 * workers))
        for _ in range(trials):
            heapq.heapreplace(ends, ends[0] + seconds)
        return max(ends)

    def _play_out(self, now: LiveProgress) -> tuple[_Trial, _Work | None]:
        """A running trial in all, and its rest if that can be told."""
        epoch, epochs, elapsed = now.epoch, now.epochs, now.elapsed_seconds or 0.0
        if now.fold and now.folds and epoch and epochs:  # Its ETA and its peers count all folds.
            epoch, epochs = (now.fold - 1) * epochs + epoch, now.folds * epochs
        done = max((epoch or 0) - 1 + (min((now.step or 0) / now.steps, 1) if now.steps else 0), 0)
        if now.eta_seconds is None:
            times = [t.seconds - elapsed for t in self._peers if t.seconds and t.seconds > elapsed]
            rest = _Work(fmean(times), None, fmean(times) * _variation(times)) if times else None
        elif not epochs or epoch is None:
            rest = _Work(now.eta_seconds)
        elif (left := epochs - done) <= 0:
            rest = _Work(now.eta_seconds, 0.0)
        else:
            lasts = [
                epochs * trial.epochs_trained / (trial.epochs_planned or epochs)
                for trial in self._peers
                if trial.epochs_trained and trial.epochs_trained >= epoch
            ]
            rests = [min(max(last, epoch) - done, left) for last in lasts or [epochs]]
            seconds = now.eta_seconds * fmean(rests) / left
            doubt = max(_variation(rests), self._pruner_share)  # It may end at any report.
            rest = _Work(seconds, fmean(rests), seconds * doubt, longest=now.eta_seconds)
        in_all = done + rest.epochs if rest and rest.epochs is not None else 0.0
        return _Trial(now.trial, elapsed + (rest.seconds if rest else 0.0), in_all), rest

    def _judge_typical_trial(self, running: Sequence[_Trial]) -> None:
        """The mean cost of the trials still to start, each with its share of those that fail."""
        timed = sorted((t for t in self._peers if t.seconds is not None), key=lambda t: t.number)
        # Each worker's first trial met a cold process, and a pruner with nothing to compare it to.
        first = len(self._study.workers)
        if sum(t.number >= first and t.state != "failed" for t in timed) < _ENOUGH_TRIALS:
            first = 0
        # Running trials count too: short trials end first, so the ended ones alone are too short.
        ended = (_Trial(t.number, t.seconds or 0.0, t.epochs_trained or 0) for t in timed)
        trials = [trial for trial in (*ended, *running) if trial.number >= first]
        count = len(trials) - sum(t.number >= first and t.state == "failed" for t in timed)
        self._samples = [trial.seconds for trial in trials] if count else []
        paced = [trial for trial in trials if trial.seconds and trial.epochs]
        unknown = float(len(timed) < _KNOWN_TRIALS)
        paces = _variation([trial.seconds / trial.epochs for trial in paced])
        self._pace_doubt = _PACE_DRIFT * max(paces, unknown / 2)  # Relative, of an epoch's time.
        self._typical = _Work(0.0)
        if count:
            scaled = list(zip(trials, self._length_trend(trials), strict=True))
            times = [trial.seconds * scale for trial, scale in scaled]
            seconds = _tempered_sum(times) / count * _change_of_pace(paced)
            epochs = _tempered_sum([trial.epochs * scale for trial, scale in scaled]) / count
            self._typical = _Work(seconds, epochs, seconds * max(_variation(times), unknown))

    def _length_trend(self, trials: Sequence[_Trial]) -> list[float]:
        """How long the trials to come should be, relative to each of these."""
        study = self._study
        power = _USUAL_POWER_PAUSING if study.paused else _USUAL_POWER
        if aged := [(_age(trial.number), trial.epochs) for trial in trials if trial.epochs]:
            # One step of a gamma regression of epochs on age, from the usual power.
            middle = fmean(age for age, _ in aged)
            levelled = [(age - middle, epochs * math.exp(power * age)) for age, epochs in aged]
            level = fmean(epochs for _, epochs in levelled)
            slope = sum(age * (epochs / level - 1) for age, epochs in levelled)
            power -= slope / (_TRUST + sum(age * age for age, _ in levelled))
        power = self._pruner_share * min(max(power, 0.0), _GREATEST_POWER)
        to_start = study.budget.trials - self._started if study.budget.trials else _SETTLED_TRIALS
        following = self._started + study.counts.failed
        ahead = range(following, following + max(min(to_start, _SETTLED_TRIALS), 1))
        coming = fmean(math.exp(-power * _age(number)) for number in ahead)
        return [coming * math.exp(power * _age(trial.number)) for trial in trials]


def _age(number: int) -> float:
    return math.log(min(max(number, 0), _SETTLED_TRIALS) + 2)


def _around(seconds: float, spread: float = 0.0) -> Estimate:
    """A time with this standard deviation. It is taken as log-normal, so it stays above zero."""
    if seconds <= 0:
        return Estimate(0.0, 0.0, 0.0)
    doubt = math.hypot(min(spread / seconds, _GREATEST_DOUBT), _PACE_DOUBT)
    factor = math.exp(_DEVIATIONS * math.sqrt(math.log1p(doubt**2)))
    return Estimate(seconds / factor, seconds, seconds * factor)


def _each_end(choose: Callable[[Sequence[float]], float], among: Iterable[Estimate]) -> Estimate:
    return Estimate(*map(choose, zip(*among, strict=True)))


def _variation(values: Sequence[float]) -> float:
    """The standard deviation over the mean."""
    mean = fmean(values or [0.0])
    return math.sqrt(fmean([(value / mean - 1) ** 2 for value in values])) if mean > 0 else 0.0


def _time_holding(share: float, lengths: Sequence[float]) -> float:
    """The time that keeps this share of the trials' total, if each is cut off at it."""
    wanted = share * sum(lengths)
    for index, length in enumerate(sorted(lengths)):
        if (longer := len(lengths) - index) * length >= wanted:
            return wanted / longer
        wanted -= length
    return max(lengths, default=0.0)


def _tempered_sum(values: Sequence[float]) -> float:
    """The largest counts as the second largest: one trial that hung or led is no pattern."""
    if len(values) <= _ENOUGH_TRIALS:
        return sum(values)
    largest, second = heapq.nlargest(2, values)
    return sum(values) - largest + second


def _change_of_pace(trials: Sequence[_Trial]) -> float:
    """The time of an epoch lately, over its time in all these trials.

    The sampler moves on to other models and the host's load changes. A few trials show that, while
    it takes many to show how early they end.
    """
    if not trials:
        return 1.0
    _, seconds, epochs = zip(*trials, strict=True)
    weights = [0.5 ** (age / _PACE_HALF_LIFE_TRIALS) for age in reversed(range(len(trials)))]
    return float(fmean(seconds, weights) / fmean(epochs, weights) * sum(epochs) / sum(seconds))
