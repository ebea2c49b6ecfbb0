"""Advice on whether more epochs, or more trials, are likely to pay."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median

from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.attrs import Outcome
from .significance import chance_of_rise
from .trial_order import in_order_of_work, was_left_paused

_FEWEST_EPOCHS = 5
TRIALS_FOR_TREND = 20
_CHANCE = 0.01
_WORTHWHILE = 0.02  # A late gain counts from this share of all that was gained.
_SPENT_RATE = 0.1  # Of the highest learning rate.
_LONG_AGO = 0.4  # Of the trials.


def more_epochs(trials: Sequence[FrozenTrial], *, maximize: bool) -> list[str]:
    """If the best trial used all of its epochs, and was clearly improving over the last of them."""
    sign = 1 if maximize else -1
    complete = [trial for trial in trials if trial.state is TrialState.COMPLETE]
    best = max(complete, key=lambda trial: sign * trial.values[0], default=None)
    if best is None or best.user_attrs.get(attrs.OUTCOME) in (Outcome.PLATEAU, Outcome.DIVERGED):
        return []
    curve = [sign * value for _, value in sorted(best.intermediate_values.items())]
    # A rate that has decayed makes a curve end on its best, however many epochs it is given.
    is_spent = best.user_attrs.get(attrs.LR_RATIO, 1.0) <= _SPENT_RATE * (1 + 1e-6)
    if is_spent or not _still_rises(curve):
        return []
    last = max(len(curve) // 4, 2)
    schedule = ", and stretch the learning-rate schedule to match"
    return [
        f"The best trial was still improving at its last epoch: trial {best.number} went from "
        f"{sign * curve[-last - 1]:.4g} to {sign * curve[-1]:.4g} over the last {last:,} of its "
        f"{len(curve):,} epochs. Train for more epochs"
        f"{schedule if best.user_attrs.get(attrs.LR_SCHEDULED) else ''}."
    ]


def _still_rises(curve: Sequence[float]) -> bool:
    count = len(curve)
    if count < _FEWEST_EPOCHS or not all(map(math.isfinite, curve)):
        return False
    peak, window = max(curve), curve[-max(count // 3, 4) :]
    # The first epochs are left out of the whole gain, which they would otherwise dwarf.
    whole, late = peak - curve[count // 10], curve[-1] - curve[-max(count // 4, 2) - 1]
    return (
        count - curve.index(peak) <= max(count // 10, 1)
        and late > _WORTHWHILE * whole
        and chance_of_rise(range(len(window)), window) < _CHANCE
    )


def more_trials(trials: Sequence[FrozenTrial], *, maximize: bool) -> list[str]:
    """If the last trials still brought gains, or if none has come for most of the study."""
    sign, judged = (1 if maximize else -1), (TrialState.COMPLETE, TrialState.PRUNED)
    tried = in_order_of_work(t for t in trials if t.state in judged or was_left_paused(t))
    scores = {
        place: sign * trial.values[0]
        for place, trial in enumerate(tried)
        if trial.state is TrialState.COMPLETE and math.isfinite(trial.values[0])
    }
    if len(tried) < TRIALS_FOR_TREND or not scores:
        return []
    best, values = max(scores.values()), list(scores.values())
    worthwhile = _WORTHWHILE * (best - median(values[: max(len(values) // 4, 3)]))

    # By luck alone, the best two both fall in the last fifth of one study in 25.
    last = len(tried) // 5
    before = max((v for place, v in scores.items() if place < len(tried) - last), default=math.inf)
    gainers = sum(value > before for value in values)
    if gainers >= 2 and best - before > worthwhile and _late_share(scores, len(tried) - last) < 0.5:
        return [
            f"The study was still finding gains: {gainers:,} of its last {last:,} trials beat all "
            f"the earlier ones, and took the best value from {sign * before:.6g} to "
            f"{sign * best:.6g}. A larger budget, such as a higher --trials, may bring more."
        ]

    reached = next(place for place, value in scores.items() if value >= best - worthwhile / 2)
    since = len(tried) - reached - 1
    if since < TRIALS_FOR_TREND or reached >= _LONG_AGO * len(tried):
        return []
    is_level = math.isclose(scores[reached], best, rel_tol=1e-6)
    gained = "nothing" if is_level else f"only {best - scores[reached]:.2g}"
    return [
        f"The study stopped gaining long ago: trial {tried[reached].number} gave "
        f"{sign * scores[reached]:.6g}, and the {since:,} trials since have gained {gained}. "
        "Other ranges or other parameters may bring more than further trials would."
    ]


def _late_share(scores: dict[int, float], start: int) -> float:
    """A study that pauses completes many trials at its end, so they win for that reason alone."""
    return sum(place >= start for place in scores) / len(scores)
