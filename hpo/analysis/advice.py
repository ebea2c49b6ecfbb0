"""What to do next, for the run's summary and the report. A rule is silent without evidence."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import escape_controls, param_text
from ...storage import attrs
from ...storage.attrs import Outcome
from ...storage.optuna_private import is_feasible
from .importance import FEWEST_TRIALS, Importance, how_many_best, was_left_paused
from .statistics import chance_of_overlap, chance_of_rise
from .study_results import StudyResults


def advise(study: StudyResults) -> list[str]:
    """A short paragraph for each finding.

    ``python benchmarks/report.py advice`` measures how often each rule speaks, with and without
    cause.
    """
    regions = failure_regions(study)
    about_failures = [region.advice for region in regions]
    if not study.has_one_objective:  # The other rules need one best trial.
        return about_failures
    kept = list(filter(is_feasible, study.trials))
    feasible = study if len(kept) == len(study.trials) else replace(study, trials=kept)
    bounds = crowded_bounds(feasible, leave={name for region in regions for name in region.names})
    return [*bounds, *more_epochs(feasible), *more_trials(feasible), *about_failures]


# Advice to widen a range whose best trials lie at one of its ends.
#
# Crowding alone is no evidence: an adaptive sampler gathers its trials wherever an early one was
# lucky. So the parameter must also matter, and the results must improve all the way to that end.
# A sampler that gains quickly leaves few good trials to crowd. From 20 trials on, the best one is
# therefore enough, if results improve over the whole range, with and without the other parameters.


_NEAR = 0.15  # Of the range, on its own scale.
_AT_EDGE = 0.1
_CHANCE_OF_EDGE = 0.025
_CHANCE_OF_TURN = 0.1
_MOST_BOUNDS = 3
# Names of quantities that cannot pass 1.
_FRACTION = re.compile(
    r"drop|prob|frac|ratio|sampl|momentum|beta|gamma|decay|smooth|keep|share|(^|[\W_])p($|[\W_])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Bound:
    name: str
    space: FloatDistribution | IntDistribution
    is_upper: bool

    @property
    def value(self) -> float:
        return self.space.high if self.is_upper else self.space.low

    def distance(self, value: float) -> float:
        """From 0 at this end to 1 at the other, and negative beyond this end."""
        low, high = self.space.low, self.space.high
        if self.space.log:
            low, high, value = math.log(low), math.log(high), math.log(max(value, 1e-300))
        return (high - value if self.is_upper else value - low) / (high - low)

    @property
    def is_natural(self) -> bool:
        """Such as no dropout, one layer, or all of the samples."""
        if not self.is_upper:
            return self.value == 0 or (self.value == 1 and isinstance(self.space, IntDistribution))
        is_fraction = self.value == 1 and self.space.low >= 0
        return is_fraction and _FRACTION.search(self.name) is not None


def crowded_bounds(study: StudyResults, *, leave: Collection[str] = ()) -> list[str]:
    """``leave`` has the parameters that make trials fail, whose ranges are to be narrowed."""
    importance, winner = study.importance[0], study.winner
    ordered = importance.best_first
    if len(ordered) < FEWEST_TRIALS or winner is None:
        return []
    shares = {effect.name: effect.share for effect in importance.effects}
    in_step = not shares and importance.matter_together()
    caveat = " The trials varied it in step with other parameters, so it may not be the cause."
    found = []
    for name in sorted(winner.params, key=lambda name: -shares.get(name, 0)):
        for bound in () if name in leave else _open_bounds(name, study.trials):
            values = [trial.params[name] for trial in ordered if name in trial.params]
            best = values[: how_many_best(len(values))]
            distances = list(map(bound.distance, best))
            is_crowded = max(distances[0], median(distances)) <= _NEAR and (
                in_step or name in shares
            )
            is_at_edge = distances[0] <= _AT_EDGE and len(ordered) >= TRIALS_FOR_TREND
            if is_crowded and _improves_towards(bound, importance, alone=in_step):
                span = " to ".join(dict.fromkeys(map(param_text, (min(best), max(best)))))
                text = _text(bound, "trials crowd", f"the best {len(best)} had {span}")
                found.append(text + caveat * in_step)
            elif is_at_edge and all(
                _improves_towards(bound, importance, alone=alone, reach=1)
                for alone in (True, False)
            ):
                had = f"trial {winner.number} had {param_text(best[0])}"
                found.append(_text(bound, "trial lies at", had))
    return found[:_MOST_BOUNDS]


def _open_bounds(name: str, trials: Sequence[FrozenTrial]) -> list[_Bound]:
    """The ends of the latest range that could be moved, and that no trial has looked beyond."""
    having = [trial for trial in trials if name in trial.params]
    spaces = [trial.distributions[name] for trial in having]
    numeric = [s for s in spaces if isinstance(s, FloatDistribution | IntDistribution)]
    if len(numeric) < len(spaces):
        return []
    space = numeric[-1]
    if space.high - space.low <= (space.step or 0):  # One value, or a switch.
        return []
    values = [trial.params[name] for trial in having]
    extremes, bounds = (min(values), max(values)), []
    for bound in (_Bound(name, space, False), _Bound(name, space, True)):
        # A bound that changes from trial to trial is worked out from another parameter.
        is_fixed = len({s.high if bound.is_upper else s.low for s in numeric}) <= 3
        is_outermost = min(map(bound.distance, extremes)) > -1e-9
        if is_fixed and is_outermost and not bound.is_natural:
            bounds.append(bound)
    return bounds


def _improves_towards(
    bound: _Bound, importance: Importance, *, alone: bool, reach: float = 0.5
) -> bool:
    """Over that much of the range, and with no turn for the worse just before its end."""
    pairs = importance.ranks_due_to(bound.name, alone=alone)
    distances, ranks = np.array([(bound.distance(value), rank) for value, rank in pairs]).T
    # With few trials, or few values, half of the range holds too little to show a trend.
    within = distances <= max(reach, np.sort(distances)[:8][-1], np.unique(distances)[:2][-1])
    end = distances <= _NEAR
    return (
        chance_of_rise(distances[within], ranks[within]) < _CHANCE_OF_EDGE
        and chance_of_rise(distances[end], -ranks[end]) > _CHANCE_OF_TURN
    )


def _text(bound: _Bound, finding: str, evidence: str) -> str:
    end, side = ("upper", "above") if bound.is_upper else ("lower", "below")
    return (
        f"The best {finding} the {end} bound of {escape_controls(bound.name)}: {evidence}, and "
        f"results improve towards the bound. Widen the range {side} {bound.value:.6g}, if such "
        "values make sense."
    )


# Advice for trials that fail, or diverge, in one part of the search space.


_Mask = NDArray[np.bool_]

_FEWEST_FAILURES = 3
_COVERED = 0.8  # A region holds at least this share of the failures,
_RATE = 0.5  # and at least this share of its trials fail.
_CHANCE_OF_REGION = 0.01  # Of naming a region for failures that strike at random.
_WORDS = {
    "oom": ("ran out of memory", "Narrow the range, or make those trials need less memory."),
    "diverged": ("diverged", "Narrow the range, so that no trials are spent there."),
    "timeout": ("timed out", "Narrow the range, or allow a trial more time."),
    "failed": ("failed", "Mend the cause, or leave that region out of the search."),
}


@dataclass(frozen=True)
class _Column:
    """A parameter's values, or the indices of its choices. It is NaN where a trial lacks it."""

    name: str
    values: NDArray[np.float64]
    choices: list[str] | None


class _Region(NamedTuple):
    advice: str
    names: list[str]


def failure_regions(study: StudyResults) -> list[_Region]:
    # A retry repeats a setting, and so is no new evidence.
    tried = [
        trial
        for trial in study.trials
        if (trial.state.is_finished() or was_left_paused(trial))
        and trial.params
        and attrs.RETRY_OF not in trial.user_attrs
    ]
    outcomes = map(study.failure_kind, tried)
    kinds = np.array([kind and (kind if kind in _WORDS else "failed") for kind in outcomes], str)
    common = [kind for kind in _WORDS if (kinds == kind).sum() >= _FEWEST_FAILURES]
    columns = _columns(tried) if common else []
    found = []
    for kind in common:
        failed = kinds == kind
        # A trial that failed in another way might have failed in this one too.
        among = failed | (kinds == "")
        if (region := _region(columns, failed, among)) is not None:
            conditions, inside = region
            where = " and ".join(text for _, text in conditions)
            outside, (verb, remedy) = among & ~inside, _WORDS[kind]
            advice = (
                f"The failures share a region: {(failed & inside).sum():,} of the "
                f"{inside.sum():,} trials with {where} {verb}, against "
                f"{(failed & outside).sum():,} of {outside.sum():,} elsewhere. {remedy}"
            )
            found.append(_Region(advice, [name for name, _ in conditions]))
    return found


def _columns(trials: Sequence[FrozenTrial]) -> list[_Column]:
    spaces = [trial.distributions.items() for trial in trials]
    categorical = {n for each in spaces for n, s in each if isinstance(s, CategoricalDistribution)}
    columns = []
    for name in dict.fromkeys(name for trial in trials for name in trial.params):
        codes: dict[str, int] = {}
        values = np.full(len(trials), math.nan)
        for index, trial in enumerate(trials):
            if name in trial.params:
                value = trial.params[name]
                is_choice = name in categorical
                values[index] = codes.setdefault(str(value), len(codes)) if is_choice else value
        columns.append(_Column(name, values, list(codes) if name in categorical else None))
    return columns


def _region(
    columns: Sequence[_Column], failed: _Mask, among: _Mask
) -> tuple[list[tuple[str, str]], _Mask] | None:
    """One condition or two, such as a large batch and a wide model: each one's name and text."""
    total, inside, texts = int(failed.sum()), among, list[tuple[str, str]]()
    needed = max(math.ceil(_COVERED * total), _FEWEST_FAILURES)
    # In an outage the trials fail in a row, and an adaptive sampler has put them all in one place.
    first, last = np.flatnonzero(failed[among])[[0, -1]]
    is_burst = total >= _COVERED * (last - first + 1)
    most_conditions, rate = (1, 1.0) if is_burst else (2, _RATE)
    while len(texts) < most_conditions:
        tests = [
            (_chance(failed & inside, inside & mask, inside), (column.name, text), mask)
            for column in columns
            for text, mask in _conditions(column, failed & inside)
            if (failed & inside & mask).sum() >= needed
        ]
        # The more parameters there are, the likelier that one of them fits by chance.
        clear = [test for test in tests if test[0] < _CHANCE_OF_REGION / (2 * len(columns))]
        if not clear:
            break
        _, text, mask = min(clear, key=lambda test: (test[0], -failed[inside & test[2]].mean()))
        texts.append(text)
        inside = inside & mask
    return (texts, inside) if texts and failed[inside].mean() >= rate else None


def _conditions(column: _Column, failed: _Mask) -> Iterator[tuple[str, _Mask]]:
    name, values = escape_controls(column.name), column.values
    own = np.sort(values[failed & ~np.isnan(values)])
    if not len(own):
        return
    if column.choices is not None:
        code = int(np.bincount(own.astype(int)).argmax())
        yield f"{name}={escape_controls(column.choices[code])}", values == code
        numbers = _as_numbers(column.choices)
        if numbers is None:
            return
        values = np.where(np.isnan(values), math.nan, numbers[np.nan_to_num(values).astype(int)])
        own = np.sort(values[failed & ~np.isnan(values)])
    for strays in {0, int((1 - _COVERED) * len(own) + 1e-9)}:
        low, high = own[strays], own[-1 - strays]
        yield f"{name} of {_number_text(low)} or more", values >= low
        yield f"{name} of {_number_text(high)} or less", values <= high


def _as_numbers(choices: Sequence[str]) -> NDArray[np.float64] | None:
    """Choices such as batch sizes have an order."""
    try:
        numbers = np.array([float(choice) for choice in choices])
    except ValueError:
        return None
    return None if np.isnan(numbers).any() else numbers


def _number_text(value: float) -> str:
    return param_text(int(value) if value.is_integer() and abs(value) < 1e9 else float(value))


def _chance(failed: _Mask, inside: _Mask, among: _Mask) -> float:
    counts = (failed & inside, inside, failed, among)
    return chance_of_overlap(*(int(mask.sum()) for mask in counts))


# Advice on whether more epochs, or more trials, are likely to pay.


_FEWEST_EPOCHS = 5
TRIALS_FOR_TREND = 20
_CHANCE_OF_GAIN = 0.01
_WORTHWHILE = 0.02  # A late gain counts from this share of all that was gained.
_SPENT_RATE = 0.1  # Of the highest learning rate.
_LONG_AGO = 0.4  # Of the trials.


def more_epochs(study: StudyResults) -> list[str]:
    """If the best trial used all of its epochs, and was clearly improving over the last of them."""
    sign, best = (1 if study.maximize[0] else -1), study.winner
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
        and chance_of_rise(range(len(window)), window) < _CHANCE_OF_GAIN
    )


def more_trials(study: StudyResults) -> list[str]:
    """If the last trials still brought gains, or if none has come for most of the study."""
    sign, judged = (1 if study.maximize[0] else -1), (TrialState.COMPLETE, TrialState.PRUNED)
    tried = [t for t in study.in_order_of_work if t.state in judged or was_left_paused(t)]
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
