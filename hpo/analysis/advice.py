"""What to do next, for the run's summary and the report. A rule is silent without evidence."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import escape_controls, param_text
from ...storage import attrs
from ...storage.attrs import Outcome
from ...storage.optuna_private import is_feasible
from .importance import Importance, is_choice, was_left_paused
from .statistics import chance_of_overlap, chance_of_rise
from .study_results import JUDGED, StudyResults

TRIALS_FOR_TREND = 20
_MISLEADING = (
    "The best trials' reports only got worse as they trained, as when an objective reports its "
    "loss and returns its accuracy. Such curves are no ground for pruning, so the study takes "
    "longer than it needs to. Report the value that the objective returns."
)


def advise(study: StudyResults) -> list[str]:
    """A short paragraph for each finding.

    ``python benchmarks/report.py advice`` measures how often each rule speaks, with and without
    cause.
    """
    regions = dict(_failure_regions(study))
    if study.winner is None:  # The other rules need one best trial.
        return list(regions)
    kept = list(filter(is_feasible, study.trials))
    feasible = study if len(kept) == len(study.trials) else replace(study, trials=kept)
    to_narrow = {name for names in regions.values() for name in names}
    bounds = islice(_crowded_bounds(feasible, study.winner, leave=to_narrow), _MOST_BOUNDS)
    budget = [*_more_epochs(study, study.winner), *_more_trials(feasible)]
    return [*[_MISLEADING] * study.curves_mislead, *bounds, *budget, *regions]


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
    r"(?i)drop|prob|frac|ratio|sampl|momentum|beta|gamma|decay|smooth|keep|share|(^|[\W_])p($|[\W_])"
)


class _Bound(NamedTuple):
    name: str
    value: float
    other_end: float
    is_log: bool

    def distance(self, value: float) -> float:
        """From 0 at this end to 1 at the other, and negative beyond this end."""
        places = (self.value, self.other_end, value)
        own, other, value = (math.log(max(x, 1e-300)) for x in places) if self.is_log else places
        return (value - own) / (other - own)

    def improves(self, importance: Importance, *, alone: bool, reach: float = 0.5) -> bool:
        """Whether results do, over that much of the range, with no turn just before this end."""
        if not (pairs := importance.ranks_due_to(self.name, alone=alone)):
            return False
        distances, ranks = np.array([(self.distance(value), rank) for value, rank in pairs]).T
        # With few trials, or few values, half of the range holds too little to show a trend.
        within = distances <= max(reach, np.sort(distances)[:8][-1], np.unique(distances)[:2][-1])
        end = distances <= _NEAR
        return (
            chance_of_rise(distances[within], ranks[within]) < _CHANCE_OF_EDGE
            and chance_of_rise(distances[end], -ranks[end]) > _CHANCE_OF_TURN
        )

    def advice(self, finding: str, evidence: str) -> str:
        end, side = ("upper", "above") if self.value > self.other_end else ("lower", "below")
        return (
            f"The best {finding} the {end} bound of {escape_controls(self.name)}: {evidence}, and "
            f"results improve towards the bound. Widen the range {side} {self.value:.6g}, if such "
            "values make sense."
        )


def _crowded_bounds(
    study: StudyResults, winner: FrozenTrial, *, leave: Collection[str]
) -> Iterator[str]:
    importance = study.importance[0]
    shares = {effect.name: effect.share for effect in importance.effects}
    in_step = not shares and importance.matter_together()
    caveat = " The trials varied it in step with other parameters, so it may not be the cause."
    for name in sorted(winner.params, key=lambda name: -shares.get(name, 0)):
        best = importance.best_values(name)
        for bound in _open_bounds(name, study.trials) if best and name not in leave else ():
            distances = list(map(bound.distance, best))
            is_crowded = best[1:] and max(distances[0], median(distances)) <= _NEAR
            is_at_edge = distances[0] <= _AT_EDGE and len(importance.best_first) >= TRIALS_FOR_TREND
            trends = (bound.improves(importance, alone=alone, reach=1) for alone in (True, False))
            matters = in_step or name in shares
            if is_crowded and matters and bound.improves(importance, alone=in_step):
                yield bound.advice("trials crowd", importance.among_best(name)) + caveat * in_step
            elif is_at_edge and all(trends):
                had = f"trial {winner.number} had {param_text(best[0])}"
                yield bound.advice("trial lies at", had)


def _open_bounds(name: str, trials: Sequence[FrozenTrial]) -> Iterator[_Bound]:
    """The ends of the latest range that could be moved, and that no trial has looked beyond."""
    values = [trial.params[name] for trial in trials if name in trial.params]
    spaces = [trial.distributions[name] for trial in trials if name in trial.params]
    ranges = [each for each in spaces if isinstance(each, FloatDistribution | IntDistribution)]
    if len(ranges) < len(spaces) or (last := ranges[-1]).high - last.low <= (last.step or 0):
        return  # It is a choice, has one value, or is a switch.
    # Natural bounds are such as no dropout, one layer, or all of the samples.
    is_least = last.low == 0 or (last.low == 1 and isinstance(last, IntDistribution))
    is_most = last.high == 1 and last.low >= 0 and _FRACTION.search(name)
    for bound, ends, is_natural in (
        (_Bound(name, last.low, last.high, last.log), {each.low for each in ranges}, is_least),
        (_Bound(name, last.high, last.low, last.log), {each.high for each in ranges}, is_most),
    ):
        # A bound that changes from trial to trial is worked out from another parameter.
        if not is_natural and len(ends) <= 3 and min(map(bound.distance, values)) > -1e-9:
            yield bound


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


def _failure_regions(study: StudyResults) -> Iterator[tuple[str, list[str]]]:
    """Each one's advice, and the parameters that bound it."""
    ended = (t for t in study.trials if t.state.is_finished() or was_left_paused(t))
    # A retry repeats a setting, and so is no new evidence.
    tried = [trial for trial in ended if trial.params and attrs.RETRY_OF not in trial.user_attrs]
    outcomes = map(study.failure_kind, tried)
    kinds = np.array([kind and (kind if kind in _WORDS else "failed") for kind in outcomes], str)
    for kind, (verb, remedy) in _WORDS.items():
        if (failed := kinds == kind).sum() < _FEWEST_FAILURES:
            continue
        among = failed | (kinds == "")  # A trial that failed in another way might in this one too.
        conditions, inside = _region(tried, failed, among)
        if conditions:
            advice = (
                f"The failures share a region: {(failed & inside).sum():,} of the "
                f"{inside.sum():,} trials with {' and '.join(conditions)} {verb}, against "
                f"{(failed & ~inside).sum():,} of {(among & ~inside).sum():,} elsewhere. {remedy}"
            )
            yield escape_controls(advice), list(conditions.values())


def _region(
    trials: Sequence[FrozenTrial], failed: _Mask, among: _Mask
) -> tuple[dict[str, str], _Mask]:
    """Up to two conditions, such as a large batch and a wide model, each with its parameter."""
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    total, inside, conditions = int(failed.sum()), among, {}
    needed = max(math.ceil(_COVERED * total), _FEWEST_FAILURES)
    # In an outage the trials fail in a row, and an adaptive sampler has put them all in one place.
    first, last = np.flatnonzero(failed[among])[[0, -1]]
    most_conditions, rate = (1, 1.0) if total >= _COVERED * (last - first + 1) else (2, _RATE)
    for _ in range(most_conditions):
        tests, marked = [], failed & inside
        for name in names:
            for text, mask in _conditions(name, trials, marked):
                if (hits := (marked & mask).sum()) >= needed:
                    drawn = (inside & mask).sum()
                    chance = chance_of_overlap(hits, drawn, marked.sum(), inside.sum())
                    tests.append((chance, -hits / drawn, text, name, mask))
        # The more parameters there are, the likelier that one of them fits by chance.
        if clear := [test for test in tests if test[0] < _CHANCE_OF_REGION / (2 * len(names))]:
            *_, text, name, mask = min(clear, key=lambda test: test[:2])
            conditions[text], inside = name, inside & mask
    return conditions if failed[inside].mean() >= rate else {}, inside


def _conditions(
    name: str, trials: Sequence[FrozenTrial], failed: _Mask
) -> Iterator[tuple[str, _Mask]]:
    """Those on this parameter that most of the failures might meet, with the trials that do."""
    texts = [str(trial.params[name]) if name in trial.params else None for trial in trials]
    if is_choice(name, trials):
        counts = Counter(compress(texts, failed))
        commonest = max((text for text in texts if text is not None), key=counts.__getitem__)
        yield f"{name}={commonest}", np.array([text == commonest for text in texts])
    try:  # Choices such as batch sizes have an order too.
        values = np.array([math.nan if text is None else float(text) for text in texts])
    except ValueError:
        return
    own = np.sort(values[failed & ~np.isnan(values)]).tolist()
    for strays in {0, int((1 - _COVERED) * len(own) + 1e-9)} if own else ():
        low, high = own[strays], own[-1 - strays]
        yield f"{name} of {_number_text(low)} or more", values >= low
        yield f"{name} of {_number_text(high)} or less", values <= high


def _number_text(value: float) -> str:
    return param_text(int(value) if value.is_integer() and abs(value) < 1e9 else value)


# Advice on whether more epochs, or more trials, are likely to pay.

_FEWEST_EPOCHS = 5
_CHANCE_OF_GAIN = 0.01
_WORTHWHILE = 0.02  # A late gain counts from this share of all that was gained.
_SPENT_RATE = 0.1  # Of the highest learning rate.
_LONG_AGO = 0.4  # Of the trials.


def _more_epochs(study: StudyResults, best: FrozenTrial) -> Iterator[str]:
    """If the best trial used all of its epochs, and was clearly improving over the last of them."""
    noted, values = best.user_attrs, [v for _, v in sorted(best.intermediate_values.items())]
    has_stopped = noted.get(attrs.OUTCOME) in (Outcome.PLATEAU, Outcome.DIVERGED)
    # A rate that has decayed makes a curve end on its best, however many epochs it is given.
    is_spent = noted.get(attrs.LR_RATIO, 1.0) <= _SPENT_RATE * (1 + 1e-6)
    has_epochs = study.statuses[best.number].epochs_trained and len(values) >= _FEWEST_EPOCHS
    # Of several calls only the first reports, and that may be a warm-up.
    has_phases = attrs.TOTAL_EPOCH in noted and attrs.FOLDS not in noted
    if has_stopped or is_spent or has_phases or not has_epochs or not np.isfinite(values).all():
        return
    epochs = sorted(best.intermediate_values) if attrs.EPOCH in noted else range(1, len(values) + 1)
    curve, count = [-study.curve_sign * value for value in values], len(values)
    peak, last, window = max(curve), max(count // 4, 2), curve[-max(count // 3, 4) :]
    if (
        count - curve.index(peak) <= max(count // 10, 1)
        # The first epochs are left out of the whole gain, which they would otherwise dwarf.
        and curve[-1] - curve[-last - 1] > _WORTHWHILE * (peak - curve[count // 10])
        and chance_of_rise(range(len(window)), window) < _CHANCE_OF_GAIN
    ):
        schedule = ", and stretch the learning-rate schedule to match"
        yield (
            f"The best trial was still improving at its last epoch: trial {best.number} went from "
            f"{values[-last - 1]:.4g} to {values[-1]:.4g} over the last "
            f"{epochs[-1] - epochs[-last - 1]:,} of its {epochs[-1]:,} "
            f"epochs. Train for more epochs{schedule if noted.get(attrs.LR_SCHEDULED) else ''}."
        )


def _more_trials(study: StudyResults) -> Iterator[str]:
    """If the last trials still brought gains, or if none has come for most of the study."""
    tried = [t for t in study.in_order_of_work if t.state in JUDGED or was_left_paused(t)]
    sign, last = -study.signs[0], len(tried) // 5
    scores = {
        place: sign * trial.values[0]
        for place, trial in enumerate(tried)
        if trial.state is TrialState.COMPLETE and math.isfinite(trial.values[0])
    }
    if len(tried) < TRIALS_FOR_TREND or not scores:
        return
    best, values = max(scores.values()), list(scores.values())
    worthwhile = _WORTHWHILE * (best - median(values[: max(len(values) // 4, 3)]))
    early = [value for place, value in scores.items() if place < len(tried) - last]
    before = max(early, default=math.inf)
    gainers = sum(value > before for value in values)
    reached = next(place for place, value in scores.items() if value >= best - worthwhile / 2)
    since = len(tried) - reached - 1
    # By luck alone, the best two both fall in the last fifth of one study in 25. And a study that
    # pauses completes many trials at its end, so they win for that reason alone.
    if gainers >= 2 and best - before > worthwhile and len(early) > len(values) / 2:
        yield (
            f"The study was still finding gains: {gainers:,} of its last {last:,} trials beat all "
            f"the earlier ones, and took the best value from {sign * before:.6g} to "
            f"{sign * best:.6g}. A larger budget, such as a higher --trials, may bring more."
        )
    elif since >= TRIALS_FOR_TREND and reached < _LONG_AGO * len(tried):
        is_level = math.isclose(scores[reached], best, rel_tol=1e-6)
        gained = "nothing" if is_level else f"only {best - scores[reached]:.2g}"
        yield (
            f"The study stopped gaining long ago: trial {tried[reached].number} gave "
            f"{sign * scores[reached]:.6g}, and the {since:,} trials since have gained {gained}. "
            "Other ranges or other parameters may bring more than further trials would."
        )
