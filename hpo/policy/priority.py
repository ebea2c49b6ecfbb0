"""A trial's priority: above zero, training it to its next rung is worth more than a new trial.

It is a weighted sum. Each trial is measured against its rivals: all feasible trials, or with
several objectives those that are no worse in the known ones.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from .curves import HUGE, Floats, TrialCurve
from .feasibility import bounds_on
from .history import History
from .model import Model

# The weights were fitted on recorded curves. The priority is higher when:
BASE = -2.0
FIRST = -1.0  # the trial is past its first rung, which says little;
FORECAST = 1.1  # its forecast is good,
CHANCE = 0.9  # and within few deviations of the best one;
SHARE = 1.05  # few others were as good at this rung,
LEAD = 0.4  # or none;
PEER = 0.6  # it compares well with how the best trial stood at this rung;
PACE = 0.85  # it would reach the best value seen if it went on gaining as of late;
ROOM = 0.4  # few of the trials at this rung have gone on to the next;
MATURITY = 2.2  # the study has searched for long, so that a new trial is less likely to win;
LENGTH = 0.85  # the next rung is few epochs away;
COST = 1.2  # and, under a limit of time, it takes few seconds beside a new trial.

# When trials are what is counted, a new one costs more than its epochs. So the policy acts from the
# start like a study of this size, and gives each trial more of its early epochs.
COUNTED_AGE = 75
COUNTED = 3.25
COUNTED_LATE = 5.0

FRONT_GAP = 0.3  # A forecast that is this much worse leads with 1/e of the chance.
OWN_SPEED = 0.5  # The share of COST that a trial's own speed gets, at its first rung.
OLDEST = 500
HEAD_START = 10  # An earlier study counts as this many trials.

Rivals = NDArray[np.bool_]
"""A row for each trial that is judged, and a column for each in the model. Each is its own."""


def age_of(history: History, trials: int, *, counted: bool) -> int:
    """The number of trials that the policy acts as if a study of ``trials`` had."""
    age = max(COUNTED_AGE, trials // 2) if counted else trials + HEAD_START * bool(history.earlier)
    return min(age, OLDEST)


def priorities(
    records: list[TrialCurve], history: History, model: Model, *, trials: int, counted: bool
) -> Floats:
    """For unfinished trials that are in the model, in a study of ``trials``."""
    rungs, rows = model.rungs, np.array([model.rows[record.number] for record in records])
    k, rivals = rungs.depths[rows], _rivals(records, history, model)
    time = rungs.times[k]
    here, further = ((~np.isnan(rungs.values[at]) & rivals).sum(axis=1) for at in (k, k + 1))
    rank = _ranks(model, rows, rivals)
    behind = _behind(model, rows, rivals)
    length = min(max(rungs.epochs[-1] / rungs.epochs[0], 10), 300)  # In first reports.
    speed = 0.0 if counted else speed_weight(history, model)
    return np.asarray(
        BASE
        + FIRST * (k == 0)
        - FORECAST * (model.forecasts.min() + behind)
        - CHANCE * (behind / model.deviations[rows]).clip(max=5)
        - SHARE * np.log((rank + 0.5) / (here + 1))
        + LEAD * (rank == 0)
        + PEER * _peer(records, history, model, rows)
        + PACE * time * _pace(records, history, model, rows, rivals)
        + ROOM * np.log((here + 1) / (further + 1))
        + MATURITY * math.log(age_of(history, trials, counted=counted) / 50)
        - LENGTH * time * math.log(length / 30)
        - COST * _log_costs(records, history, speed * (1 - time))
        + counted * (COUNTED - COUNTED_LATE * time)
    )


def log_front_shares(records: list[TrialCurve], history: History, model: Model) -> Floats | float:
    """How much of the Pareto front each trial could gain, as a logarithm. 0 with one objective.

    It is the share of the bounds on the other objectives under which its best rival would lead.
    """
    if not records[0].others:
        return 0.0
    own, theirs = _others(records, history, model)
    rivals = _rivals(records, history, model)
    bounds = bounds_on(theirs[np.isfinite(theirs).all(axis=1)])[:, None]
    leading = np.where((theirs <= bounds).all(axis=2), model.forecasts, HUGE).min(axis=1)
    gaps = np.where(rivals, model.forecasts, HUGE).min(axis=1) - leading[:, None]
    shares = ((own <= bounds).all(axis=2) * np.exp(-gaps.clip(min=0) / FRONT_GAP)).mean(axis=0)
    return np.asarray(np.log(shares + 0.02))


def hopes(records: list[TrialCurve], history: History, model: Model) -> list[tuple[bool, float]]:
    """Orders trials by their chance of being the best in the end, whatever that would cost."""
    rows = np.array([model.rows[record.number] for record in records])
    rivals = _rivals(records, history, model)
    leads = (_ranks(model, rows, rivals) == 0) & [record.stalled == 0 for record in records]
    chances = -_behind(model, rows, rivals) / model.deviations[rows]
    return list(zip(leads.tolist(), chances.tolist(), strict=True))


def set_up_epochs(history: History) -> tuple[float, float]:
    """What a start and a resume cost. Until one is measured, a resume costs what a start does."""
    epoch, start, resume = history.usual_seconds
    return (start / epoch, (resume or start) / epoch) if epoch else (0.0, 0.0)


def speed_weight(history: History, model: Model) -> float:
    """From 0 to 1: how far to prefer quick settings. Not at all where the slow ones are better."""
    if not history.usual_seconds.epoch:
        return 0.0
    timed = [
        (math.log(seconds), model.forecasts[model.rows[record.number]])
        for record in history.records
        if record.number in model.rows and (seconds := record.seconds.epoch)
    ]
    if len(timed) < 4 or not np.ptp(timed, axis=0).all():
        return 0.0
    return float(np.clip(1 + 4 * np.corrcoef(timed, rowvar=False)[0, 1], 0, 1))


def _rivals(records: list[TrialCurve], history: History, model: Model) -> Rivals:
    rivals: Rivals = np.ones((len(records), len(model.rows)), dtype=bool)
    if records[0].others:
        own, theirs = _others(records, history, model)
        rivals = np.asarray((theirs <= own[:, None]).all(axis=2))
    for other in history.running:
        if other.number in model.rows and not history.can_compete(other):
            rivals[:, model.rows[other.number]] = False
    rivals[np.arange(len(records)), [model.rows[record.number] for record in records]] = True
    return rivals


def _others(records: list[TrialCurve], history: History, model: Model) -> tuple[Floats, Floats]:
    """The other objectives of the trials that are judged, and of those in the model."""
    known = {record.number: record.others for record in (*history.records, *records)}
    return np.array([r.others for r in records]), np.array([known[n] for n in model.rows])


def _ranks(model: Model, rows: NDArray[np.int_], rivals: Rivals) -> NDArray[np.int_]:
    """The other rivals that were as good or better at the trial's last rung."""
    values, k = model.rungs.values, model.rungs.depths[rows]
    return np.asarray(((values[k] <= values[k, rows][:, None]) & rivals).sum(axis=1) - 1)


def _behind(model: Model, rows: NDArray[np.int_], rivals: Rivals) -> Floats:
    """How far each forecast lies from the best rival's."""
    return np.asarray(model.forecasts[rows] - np.where(rivals, model.forecasts, HUGE).min(axis=1))


def _peer(
    records: list[TrialCurve], history: History, model: Model, rows: NDArray[np.int_]
) -> Floats:
    """From -2 to 2: by how much its score is better than the leader's was at the same rung."""
    curves = [best for best in history.best if best.reports]
    leaders = [next((b for b in curves if b.could_dominate(r)), r).number for r in records]
    scores, k = model.rungs.scores, model.rungs.depths[rows]
    return np.asarray((scores[k, [model.rows[n] for n in leaders]] - scores[k, rows]).clip(-2, 2))


def _pace(
    records: list[TrialCurve],
    history: History,
    model: Model,
    rows: NDArray[np.int_],
    rivals: Rivals,
) -> Floats:
    """From -1 to 1: above 0 if gaining as over its last two rungs reaches the best value seen."""
    times, values, k = model.rungs.times, model.rungs.values, model.rungs.depths[rows]
    back = np.maximum(k - 2, 0)
    stretch = (1 - times[k]).clip(min=0) / (times[k] - times[back]).clip(min=0.01)
    gain = (values[back, rows] - values[k, rows]) * stretch
    bests = {record.number: record.best for record in (*history.records, *records)}
    best = np.where(rivals, [bests[number] for number in model.rows], HUGE).min(axis=1)
    gap = (values[k, rows] - best).clip(0, HUGE)
    return np.asarray(np.divide(gain - gap, gain + gap, out=-np.ones(len(k)), where=gain + gap > 0))


def _log_costs(records: list[TrialCurve], history: History, weights: Floats | float) -> Floats:
    """By how much set-ups and its own speed make its next rung dearer beside a new trial."""
    if not (usual := history.usual_seconds.epoch):
        return np.zeros(len(records))
    start, resume = set_up_epochs(history)
    own = np.array([(record.seconds.epoch or usual) / usual for record in records])
    # A first epoch may include a warm-up, so only so much of a difference is believed.
    own = own.clip(1 / 4, 4) ** (OWN_SPEED * weights)
    # The next rung is about 0.6 times its epochs further on.
    resumes = [resume / max(0.6 * r.epoch, 1) if r in history.paused else 0 for r in records]
    return np.asarray(np.log((own + resumes) / (1 + start)))
