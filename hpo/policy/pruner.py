"""The default pruner."""

from __future__ import annotations

import math

import numpy as np
from optuna import Study
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

from .curves import TrialCurve, curve_of
from .gaussian_process import Model, horizon_of, model_of
from .history import History, counts_trials, read_history, sign_of, write_reason

# A trial goes on while its promise, a weighted sum, is above zero. docs/pruning.md has the terms.
BASE = 1.8
LATE = -0.25
FIRST = -0.8
CHANCE = 1.8
PEERS = 0.5
PACE = 0.85
MATURITY = 0.75
EARLY_MATURITY = 1.1

GRACE = 0.033  # The share of its epochs in which every fifth trial is not judged.
COUNTED = 75  # When trials are what is counted, act from the start like a study of this size.


def maturity(trials: int) -> float:
    """Zero at 50 trials. The longer a study has looked, the more it gives each trial."""
    return math.log(min(trials, 400) / 50)


class CurvePruner(BasePruner):
    """Stops trials that have stalled, or that are unlikely to beat the study's best.

    A trial that has beaten the study's best, or leads at its epoch and is still improving, is
    never pruned. A pruned trial's user attribute ``yard:reason`` says why it was.

    Args:
        max_epochs: How long a trial runs when nothing stops it, in the steps that it reports.
            Without it, the pruner goes by what ``observe`` was told, or by the longest curve.
        count_trials: True to get the most from a given number of trials, False from a given
            number of epochs. By default it is true under ``trialyard run --trials N`` without
            ``--total-epochs``, and false elsewhere.
    """

    def __init__(self, max_epochs: int | None = None, *, count_trials: bool | None = None) -> None:
        if max_epochs is not None:
            if isinstance(max_epochs, bool) or not isinstance(max_epochs, int | np.integer):
                raise TypeError(f"max_epochs must be an integer or None, not {max_epochs!r}.")
            if max_epochs < 1:
                raise ValueError(f"max_epochs must be 1 or more, or None, not {max_epochs}.")
        self._max_epochs = None if max_epochs is None else int(max_epochs)
        self._count_trials = count_trials

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        reason = self._reason(study, trial) if trial.intermediate_values else None
        if reason is not None:
            write_reason(study, trial, reason)
        return reason is not None

    def _reason(self, study: Study, trial: FrozenTrial) -> str | None:
        sign = sign_of(study)
        record = curve_of(trial, sign)
        epoch, step = record.epochs[-1], trial.last_step
        planned = record.planned or self._max_epochs
        if record.best == math.inf:
            # It may yet give one, and a study needs a trial that completes.
            hopeful = not read_history(study, trial).best and epoch < 4
            return None if hopeful else f"no finite value by epoch {step}"
        if epoch == planned:
            return None  # Its epochs are paid for.
        at_rung = epoch.bit_length() > max(record.epochs[-2:-1], default=0).bit_length()
        if not (at_rung or record.diverged or record.has_stalled(planned or epoch)):
            return None  # Most reports end here, without a look at the database.

        history = read_history(study, trial)
        horizon = horizon_of(history, self._max_epochs)
        planned = planned or max(horizon, epoch)
        if _has_beaten(record, history) or (record.stalled == 0 and _leads(record, history)):
            return None
        standing = f"best {sign * record.best:.4g} by epoch {step}"
        if not history.best:
            if at_rung and _trails_running(record, history) and not _counts_trials(study, self):
                return f"{standing} is not in the best third, and a running trial is ahead"
            return None

        leader = history.best[0].trial
        behind = f"the study's best ({leader.values[0]:.4g}, trial {leader.number})"
        if record.diverged:
            return f"diverged at epoch {step}, behind {behind}"
        if _is_warming_up(record, history.best[0]):
            return None
        if record.has_stalled(planned):
            reports = max(record.stalled, record.flat)
            return f"{standing}, with no gain in {reports} reports, is behind {behind}"
        leaders = [best for best in history.best if best.best < math.inf][:3]  # With curves.
        if not at_rung or not leaders or _is_spared(record, planned):
            return None
        trials = age_of(study, history, self)
        if _promise(record, leaders, model_of(history, horizon), planned, trials) < 0:
            peers = _peers(record, history)
            ahead = sum(value <= record.best for value in peers)
            return f"{standing} ranks {ahead + 1} of {len(peers) + 1}, unlikely to beat {behind}"
        return None


def max_epochs_of(pruner: BasePruner) -> int | None:
    return pruner._max_epochs if isinstance(pruner, CurvePruner) else None  # noqa: SLF001


def age_of(study: Study, history: History, pruner: BasePruner) -> int:
    """The number of trials that the policy acts as if the study had."""
    trials = history.trials + 1
    return max(COUNTED, trials // 2) if _counts_trials(study, pruner) else trials


def _counts_trials(study: Study, pruner: BasePruner) -> bool:
    told = pruner._count_trials if isinstance(pruner, CurvePruner) else None  # noqa: SLF001
    return counts_trials(study) if told is None else told


def _has_beaten(record: TrialCurve, history: History) -> bool:
    if not history.best:
        return False
    # An objective may return something other than the best point of its curve.
    leader = history.best[0]
    assert leader.value is not None
    if leader.best == math.inf or leader.value == leader.best:
        return record.best < leader.value
    # So like is compared with like: best with best, and last with a last value that was returned.
    return record.best < leader.best or record.latest < leader.value == leader.latest


def _is_warming_up(record: TrialCurve, leader: TrialCurve) -> bool:
    """A score such as mAP can stand at zero for epochs. The best trial's did too, if so."""
    never_moved = 0 < record.flat == len(record.epochs) - 1
    return never_moved and record.best == leader.best_at(record.epochs[-1]) > leader.best


def _peers(record: TrialCurve, history: History) -> list[float]:
    """The best values so far of the trials that got as far as this one, or completed sooner."""
    epoch = record.epochs[-1]
    return [
        other.best_at(epoch)
        for other in history.records
        if other.epochs
        and not other.failed
        and other.epochs[0] <= epoch
        and (other.epochs[-1] >= epoch or other.value is not None)
    ]


def _leads(record: TrialCurve, history: History) -> bool:
    return record.best < min(_peers(record, history), default=math.inf)


def _trails_running(record: TrialCurve, history: History) -> bool:
    """Before any trial is complete, the best running one is left to complete."""
    # That one may yet fail, or be what a killed process left behind.
    if record.trial.number % 100 == 4:
        return False
    peers = _peers(record, history)
    ahead = sum(value <= record.best for value in peers)
    is_led = any(other.best < record.best for other in history.running)
    return is_led and ahead > 0 and ahead + 0.5 > (len(peers) + 1) / 3


def _is_spared(record: TrialCurve, planned: int) -> bool:
    """Without a few such trials, the model would never learn that some settings start slowly."""
    return record.trial.number % 5 == 4 and record.epochs[-1] < GRACE * planned


def _promise(
    record: TrialCurve, leaders: list[TrialCurve], model: Model, planned: int, trials: int
) -> float:
    rung_scores = model.rung_scores
    k = rung_scores.rung_at(record.epochs[-1])
    if k is None:
        return math.inf
    time = float(rung_scores.times[k])
    score = float(rung_scores.rungs[k].score(np.array([record.best]), newcomer=True)[0])
    mean, deviation = model.forecast(record, time, score)
    best = rung_scores.scores[[model.records.index(leader) for leader in leaders]]
    return float(
        BASE
        + LATE * time
        + FIRST * (k == 0)
        + CHANCE * max((best[0, -1] - mean) / deviation, -6)
        + PEERS * (best[:, k].mean() - score)
        + PACE * time * _pace(record, leaders[0].best, planned)
        + (MATURITY + EARLY_MATURITY * (1 - time)) * maturity(trials)
    )


def _pace(record: TrialCurve, target: float, planned: int) -> float:
    """From -2 to 2: above 0 if gaining as much with each doubling of epochs reaches ``target``."""
    epoch = record.epochs[-1]
    earlier = record.best_at(epoch / 2)
    if earlier == math.inf:
        return 0.0
    gain = (earlier - record.best) * max(math.log2(planned / epoch), 0)
    gap = max(record.best - target, 0)
    return 2 * (gain - gap) / (gain + gap) if gain + gap > 0 else -2.0
