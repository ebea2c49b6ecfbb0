"""What ``confirm`` has found: its runs, gathered by candidate and compared.

A mean has Student's t interval. A candidate differs from the first if a paired t test says so, at
5% divided by the number of pairs of candidates. Both take the noise to be roughly normal, which is
doubtful with two or three seeds and a metric that has only a few values.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from statistics import fmean
from typing import Any

from optuna.study import StudyDirection
from optuna.trial import TrialState

from ...storage import attrs
from ...storage.optuna_private import is_feasible
from ...storage.rows import study_rows
from ...storage.rows.trial_rows import read_study
from ...storage.sql.connection import Session
from ..study.confirm import ConfirmPlan, plans_of
from ..study.locator import StudyLocator
from .statistics import differs_from_zero, interval


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """These are the keys of ``confirm --json``."""

    number: int
    params: Mapping[str, Any]
    value: float
    """The study's."""
    values: Sequence[float | None]
    """By seed. ``None`` if that run has failed or not ended, and NaN if it gave no number."""
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    tied: bool = True
    feasible: bool = True
    """Whether it has met its constraints on at least half of the seeds."""

    @property
    def known(self) -> list[float]:
        return [value for value in self.values if value is not None]


@dataclass(frozen=True, kw_only=True)
class Confirmation:
    candidates: Sequence[Candidate]
    """The best mean first, and those that are not feasible after those that are."""
    seeds: Sequence[int]
    maximize: bool
    winner: int
    """The number of the candidate that the study ranked first."""
    drawn_names: Sequence[str] = ()
    """Parameters that the runs asked for, and that their candidate did not have."""
    infeasible: Sequence[int] = ()
    """For each run that broke a constraint, its candidate's number."""
    is_changed: bool = False
    """Whether the runs have other code, data or arguments than the candidates had."""
    own_seed: int | None = None
    """The one seed that torch had at the end of every run, whichever it was given."""

    @property
    def ignores_seed(self) -> bool:
        pairs = [(each.known[0], later) for each in self.candidates for later in each.known[1:]]
        return bool(pairs) and all(math.isclose(*pair, rel_tol=1e-9) for pair in pairs)


def compare(candidates: Sequence[Candidate], *, maximize: bool) -> list[Candidate]:
    """With their means, intervals and ties filled in, and the best mean first.

    Where runs are missing, the means are over the seeds that all have, or a candidate could win
    by missing an unlucky one.
    """

    def order(candidate: Candidate) -> tuple[bool, bool, float]:
        mean = math.nan if candidate.mean is None else candidate.mean
        loss = 0.0 if math.isnan(mean) else -mean if maximize else mean
        return math.isnan(mean), not candidate.feasible, loss

    rows = [candidate.values for candidate in candidates if candidate.known]
    shared = [None not in by_seed for by_seed in zip(*rows, strict=True)]
    means = (_with_mean(each, shared if sum(shared) > 1 else None) for each in candidates)
    first, *others = sorted(means, key=order)
    count = len(candidates)
    return [first, *(replace(one, tied=_is_tied(one, first, count, maximize)) for one in others)]


def read_confirmation(locator: StudyLocator) -> Confirmation | None:
    """That of the study's latest ``confirm``, if any run has ended. One with no change first."""
    if not (plans := locator.read(lambda session: plans_of(session, locator.key))):
        return None
    study_id = max(plans, key=lambda id_: (not plans[id_].is_changed, plans[id_].asked_at))
    found = locator.read(lambda session: gather(session, study_id, plans[study_id]))
    return found if any(candidate.known for candidate in found.candidates) else None


def gather(session: Session, study_id: int, plan: ConfirmPlan) -> Confirmation:
    """``study_id`` is that of the study which holds the runs."""
    params = {each["number"]: each["params"] for each in plan.candidates}
    values: dict[tuple[object, object], float] = {}
    drawn: set[str] = set()
    facts, infeasible = [], list[Any]()
    for run in read_study(session, study_id, curves=False):
        number, seed = run.user_attrs.get(attrs.CONFIRMS), run.user_attrs.get(attrs.SEED)
        if number in params and run.state in (TrialState.COMPLETE, TrialState.PRUNED):
            values[number, seed] = run.values[0] if run.state is TrialState.COMPLETE else math.nan
            if seed in plan.seeds and attrs.CONFIRM_RUN in run.system_attrs:
                facts.append(run.system_attrs[attrs.CONFIRM_RUN] | {"seed": seed})
            if seed in plan.seeds and not is_feasible(run):
                infeasible.append(number)
            drawn |= run.params.keys() - params[number].keys()
    candidates = [
        Candidate(**each, values=[values.get((each["number"], seed)) for seed in plan.seeds])
        for each in plan.candidates
    ]
    candidates = [
        replace(each, feasible=2 * infeasible.count(each.number) <= len(each.known))
        for each in candidates
    ]
    maximize = study_rows.directions_of(session, study_id) == [StudyDirection.MAXIMIZE]
    torch_seeds = {each["torch_seed"] for each in facts}
    is_overridden = len(torch_seeds) == 1 and len({each["seed"] for each in facts}) > 1
    return Confirmation(
        own_seed=torch_seeds.pop() if is_overridden else None,
        candidates=compare(candidates, maximize=maximize),
        seeds=plan.seeds,
        maximize=maximize,
        winner=candidates[0].number,
        drawn_names=sorted(drawn),
        infeasible=infeasible,
        is_changed=plan.is_changed,
    )


def _with_mean(candidate: Candidate, shared: Sequence[bool] | None) -> Candidate:
    """A run that gave no number spoils the mean: leaving it out would flatter the setting."""
    known = candidate.known
    if not all(map(math.isfinite, known)):
        return replace(candidate, mean=sum(known))
    if shared and known:
        known = [value for value in compress(candidate.values, shared) if value is not None]
    low, high = interval(known) or (None, None)
    return replace(candidate, mean=fmean(known) if known else None, low=low, high=high)


def _is_tied(candidate: Candidate, first: Candidate, count: int, maximize: bool) -> bool:
    pairs = zip(candidate.values, first.values, strict=True)
    differences = [
        b - a if maximize else a - b for a, b in pairs if a is not None and b is not None
    ]
    if first.feasible and not candidate.feasible:
        return False
    if not all(map(math.isfinite, [*candidate.known, *differences])):
        return not all(map(math.isfinite, first.known))
    return not (differs_from_zero(differences, count) and fmean(differences) > 0)
