"""A trial's priority: above zero, training it to its next rung is worth more than a new trial.

It is a weighted sum. Each trial is measured against its rivals: all feasible trials, or with
several objectives those that are no worse in the known ones.
"""

from __future__ import annotations

import math

import numpy as np

from .curves import HUGE, Floats, TrialCurve
from .feasibility import bounds_on
from .history import BEST, History
from .model import Model

# The weights were fitted on recorded curves. The priority is higher when:
BASE = -0.75
FIRST = -0.9  # the trial is past its first rung, which says little,
SECOND = 1.8  # or at its second, which is usually one epoch from the third;
TIME = 1.3  # it is young, so that its next rung costs little;
FORECAST = 1.15  # its forecast is good,
CHANCE = 1.0  # and within few deviations of the best one;
SHARE = 1.85  # few others were as good at this rung;
PEER = 1.25  # it compares well with how the best trial stood at this rung;
PACE = 1.9  # it would reach the best value seen if it went on gaining as of late;
ROOM = 1.1  # few of the trials at this rung have gone on to the next;
CROSSING = 3.05  # the study's curves often cross, so that a lag says little,
CROSSING_LATE = 2.2  # though less so late in a trial;
SLOW_START = 1.5  # the study's best trials started slowly;
COMPLETE = 0.6  # few trials have completed;
MATURITY = 2.55  # the study has searched for long, so that a new trial is less likely to win;
LENGTH = 1.45  # the next rung is few epochs away;
COST = 1.6  # and, under a limit of time, it takes few seconds beside a new trial.

# When trials are what is counted, a new one costs more than its epochs. So the policy acts from the
# start like a study of this size, and gives each trial more of its early epochs.
COUNTED_AGE = 75
COUNTED = 3.5
COUNTED_LATE = 5.5

FRONT_GAP = 0.3  # A forecast that is this much worse leads with 1/e of the chance.
OWN_SPEED = 0.4  # The share of COST that a trial's own speed gets, at its first rung.
OLDEST = 500
HEAD_START = 10  # An earlier study counts as this many trials.


def age_of(history: History, trials: int, *, counted: bool) -> int:
    """The number of trials that the policy acts as if a study of ``trials`` had."""
    age = max(COUNTED_AGE, trials // 2) if counted else trials + HEAD_START * bool(history.earlier)
    return min(age, OLDEST)


class Comparison:
    """Some unfinished trials beside their rivals. Each array has an item for each of ``records``.

    They must be in the model.
    """

    def __init__(self, records: list[TrialCurve], history: History, model: Model) -> None:
        self._records, self._history, self._model = records, history, model
        latest = {record.number: record for record in (*history.records, *records)}
        self._all = [latest[number] for number in model.rows]
        self._rows = rows = np.array([model.rows[record.number] for record in records])
        self._k = k = model.rungs.depths[rows]  # Its last rung.

        # A column for each trial in the model. Each trial is its own rival.
        self._rivals = np.ones((len(records), len(self._all)), dtype=bool)
        if records[0].others:
            self._others = np.array([record.others for record in self._all])
            self._rivals &= (self._others <= self._others[rows, None]).all(axis=2)
        for other in history.running:
            if other.number in model.rows and not history.can_compete(other):
                self._rivals[:, model.rows[other.number]] = False
        self._rivals[np.arange(len(records)), rows] = True

        # The other rivals that were as good or better at that rung.
        values = model.rungs.values
        self._rank = ((values[k] <= values[k, rows, None]) & self._rivals).sum(axis=1) - 1
        self._best_forecast = self._best_of(model.forecasts)
        self._behind = model.forecasts[rows] - self._best_forecast

    def priorities(self, trials: int, counted: bool, front: float) -> Floats:
        """In a study of ``trials``. ``front`` is the weight of a share of the Pareto front."""
        history, model, k = self._history, self._model, self._k
        time, reached = model.rungs.times[k], ~np.isnan(model.rungs.values)
        here, further = ((reached[at] & self._rivals).sum(axis=1) for at in (k, k + 1))
        speed = 0.0 if counted else speed_weight(history, model)
        return np.asarray(
            BASE
            + FIRST * (k == 0)
            + SECOND * (k == 1)
            - TIME * time
            - FORECAST * (model.forecasts.min() + self._behind)
            - CHANCE * (self._behind / model.deviations[self._rows]).clip(max=5)
            - SHARE * np.log((self._rank + 0.5) / (here + 1))
            + PEER * self._peer()
            + PACE * time * self._pace()
            + ROOM * np.log((here + 1) / (further + 1))
            + (CROSSING - CROSSING_LATE * time) * model.rungs.log_crossing
            + SLOW_START * (1 - time) * slow_start(history, model)
            - COMPLETE * math.log(min(len(history.best), BEST) + 1)
            + MATURITY * math.log(age_of(history, trials, counted=counted) / 50)
            - LENGTH * time * model.rungs.log_length
            - COST * self._log_costs(speed * (1 - time))
            + counted * (COUNTED - COUNTED_LATE * time)
            + front * self._log_front_shares()
        )

    def hopes(self) -> list[tuple[bool, float]]:
        """Orders them by their chance of being the best in the end, whatever that would cost."""
        leads = (self._rank == 0) & [record.stalled == 0 for record in self._records]
        chances = -self._behind / self._model.deviations[self._rows]
        return list(zip(leads.tolist(), chances.tolist(), strict=True))

    def _best_of(self, values: Floats) -> Floats:
        """The least among its rivals, of a value for each trial in the model."""
        return np.asarray(np.where(self._rivals, values, HUGE).min(axis=1))

    def _peer(self) -> Floats:
        """From -2 to 2: by how much its score is better than the leader's was at the same rung."""
        curves = [best for best in self._history.best if best.reports]
        leaders = [next((b for b in curves if b.could_dominate(r)), r) for r in self._records]
        scores, rows = self._model.rungs.scores, [self._model.rows[r.number] for r in leaders]
        return np.asarray((scores[self._k, rows] - scores[self._k, self._rows]).clip(-2, 2))

    def _pace(self) -> Floats:
        """From -1 to 1: above 0 if gaining as over its last two rungs reaches the best value."""
        times, values, k = self._model.rungs.times, self._model.rungs.values, self._k
        back, now = np.maximum(k - 2, 0), values[k, self._rows]
        stretch = (1 - times[k]).clip(min=0) / (times[k] - times[back]).clip(min=0.01)
        gain = (values[back, self._rows] - now) * stretch
        gap = (now - self._best_of(np.array([record.best for record in self._all]))).clip(0, HUGE)
        both = gain + gap
        return np.asarray(np.divide(gain - gap, both, out=-np.ones(len(k)), where=both > 0))

    def _log_costs(self, weights: Floats) -> Floats | float:
        """By how much set-ups and its own speed make its next rung dearer beside a new trial."""
        if not (usual := self._history.usual_seconds.epoch):
            return 0.0
        start, resume = set_up_epochs(self._history)
        own = np.array([record.seconds.epoch or usual for record in self._records]) / usual
        # A first epoch may include a warm-up, so only so much of a difference is believed.
        own = own.clip(1 / 4, 4) ** (OWN_SPEED * weights)
        # The next rung is about 0.6 times its epochs further on.
        paused = set(self._history.paused)
        resumes = [resume / max(0.6 * r.epoch, 1) if r in paused else 0 for r in self._records]
        return np.asarray(np.log((own + resumes) / (1 + start)))

    def _log_front_shares(self) -> Floats | float:
        """How much of the Pareto front it could gain, as a logarithm. 0 with one objective.

        It is the share of the bounds on the other objectives under which its best rival would lead.
        """
        if not self._records[0].others:
            return 0.0
        bounds = bounds_on(self._others[np.isfinite(self._others).all(axis=1)])[:, None]
        within = np.asarray((self._others <= bounds).all(axis=2))
        leading = np.where(within, self._model.forecasts, HUGE).min(axis=1, keepdims=True)
        chances = np.exp(-(self._best_forecast - leading).clip(min=0) / FRONT_GAP)
        return np.asarray(np.log((within[:, self._rows] * chances).mean(axis=0) + 0.02))


def slow_start(history: History, model: Model) -> float:
    """Above 0 if the three best trials were not among the best at their first two rungs."""
    rows = [model.rows[best.number] for best in history.best[:3] if best.number in model.rows]
    return float((model.rungs.scores[:2, rows].mean(axis=0) + 1).sum()) / (len(rows) + 1)


def set_up_epochs(history: History) -> tuple[float, float]:
    """What a start and a resume cost. Until one is measured, a resume costs what a start does."""
    epoch, start, resume = history.usual_seconds
    return (start / epoch, (resume or start) / epoch) if epoch else (0.0, 0.0)


def speed_weight(history: History, model: Model) -> float:
    """From 0 to 1: how far to prefer quick settings. Not at all where the slow ones are better."""
    rows, logs = log_seconds(history, model)
    if len(rows) < 4 or not (np.ptp(logs) and np.ptp(forecasts := model.forecasts[rows])):
        return 0.0
    logs, forecasts = logs - logs.mean(), forecasts - forecasts.mean()
    correlation = logs @ forecasts / math.sqrt((logs @ logs) * (forecasts @ forecasts))
    return min(max(1 + 3 * float(correlation), 0), 1)


def log_seconds(history: History, model: Model) -> tuple[list[int], Floats]:
    """The model's rows whose epochs have been timed, and the logarithms of those times."""
    records = history.records if history.usual_seconds.epoch else []
    timed = [record for record in records if record.seconds.epoch and record.number in model.rows]
    return [model.rows[r.number] for r in timed], np.log([r.seconds.epoch for r in timed])
