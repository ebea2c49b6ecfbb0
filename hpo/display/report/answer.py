"""What the report leads with: the best setting, how sure that is, and what to do next."""

from __future__ import annotations

import shlex
from collections import Counter
from dataclasses import dataclass
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from ....observers.formatting import counted, duration
from ...analysis.advice import TRIALS_FOR_TREND, advise
from ..confirmation import conclusions
from ..summary import against_baseline, savings
from .study_data import INFEASIBLE, StudyData

_MOST_OF_FRONT = 10


@dataclass(frozen=True, kw_only=True)
class Answer:
    totals: list[str]
    outcomes: list[tuple[str, int]]
    unfinished: str | None
    """Says so if trials still run or wait."""
    no_best: str | None
    """Why there is no best trial."""
    front: list[FrozenTrial]
    """Spread from one end of the Pareto front to the other."""
    baseline: list[str]
    confirmed: list[str]
    confirm_command: str | None
    """Only if ``confirm`` has not checked the present best trial."""
    advice: list[str]
    is_too_small: bool
    """Whether some of the rules of advice have too little to go by."""


def answer_of(study: StudyData) -> Answer:
    outcomes = Counter(study.outcomes.values())
    shown = min(len(study.best), _MOST_OF_FRONT)
    ended = [trial for trial in study.trials if trial.state.is_finished()]
    confirmed = conclusions(study.confirmation) if study.confirmation else []
    checked = [each.number for each in study.confirmation.candidates] if study.confirmation else []
    needs_check = study.has_one_objective and study.best and study.best[0].number not in checked
    if needs_check and checked:
        confirmed.insert(0, f"This check is older than trial {study.best[0].number}'s lead.")
    command = f"trialyard confirm FILE --study {shlex.quote(study.name)}"
    return Answer(
        totals=[counted(len(study.trials), "trial"), *_time(study), *savings(study.trials)],
        outcomes=outcomes.most_common(),
        unfinished=_unfinished(outcomes),
        no_best=None if study.best else _why_no_best(study),
        front=[study.best[i * (len(study.best) - 1) // max(shown - 1, 1)] for i in range(shown)],
        baseline=against_baseline(ended, study.maximize),
        confirmed=confirmed,
        confirm_command=command if needs_check else None,
        advice=_next_steps(study, checked) + advise(study.trials, study.maximize),
        is_too_small=sum(study.score(trial, 0) is not None for trial in ended) < TRIALS_FOR_TREND,
    )


def value_text(value: float | None, digits: int = 6) -> str:
    return "–" if value is None else f"{value:.{digits}g}"


def setting_text(value: Any) -> str:
    """Unlike a missing value, the choice ``None`` is spelt out."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def worker_seconds(study: StudyData) -> float:
    return sum(study.seconds(trial) or 0.0 for trial in study.trials)


def _time(study: StudyData) -> list[str]:
    seconds = worker_seconds(study)
    return [f"{duration(seconds)} of worker time"] if seconds else []


def _unfinished(outcomes: Counter[str]) -> str | None:
    open_ = [f"{outcomes[o]:,} {o}" for o in ("running", "paused", "waiting") if outcomes[o]]
    if not open_:
        return None
    return f"This study has trials that have not ended ({', '.join(open_)}), so results may change."


def _why_no_best(study: StudyData) -> str:
    if INFEASIBLE in study.outcomes.values():
        return "No complete trial meets the constraints."
    if any(trial.state.is_finished() for trial in study.trials):
        return "No trial is complete."
    return "No trial has ended."


def _next_steps(study: StudyData, checked: list[int]) -> list[str]:
    """Those that follow from the state of the study, before the advice that its trials give."""
    if not study.best and any(trial.state is TrialState.FAIL for trial in study.trials):
        return ["Look at the failures below. After a fix, `trialyard retry` trains them again."]
    if study.confirmation and study.best and study.best[0].number in checked:
        first, *others = study.confirmation.candidates
        if any(each.number == study.best[0].number and not each.tied for each in others):
            return [
                f"Use the setting of trial {first.number}: on fresh seeds it did clearly better "
                f"than trial {study.best[0].number}."
            ]
    return []
