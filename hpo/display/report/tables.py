"""The failures by cause, the table of all trials, and what a plot says of a trial on hover."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from ....observers.formatting import param_text
from ....storage.attrs import Outcome
from .figures import label, short
from .study_data import INFEASIBLE, StudyData

_MOST_CELLS = 400_000  # Of parameters.
_MOST_TEXT = 2_000_000  # Characters, over all the different texts.
_MOST_IN_HOVER = 8
_LAST_COLUMNS = ("Epochs", "Seconds", "Worker", "Reason")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?")


@dataclass(frozen=True, kw_only=True)
class FailureCause:
    outcome: str
    message: str
    """The latest trial's. The others may differ from it in their numbers."""
    numbers: list[int]


def failure_causes(study: StudyData) -> list[FailureCause]:
    """The commonest first."""
    groups = defaultdict(list)
    for status in study.statuses.values():
        if status.state == "failed" or status.outcome == Outcome.DIVERGED:
            groups[status.outcome, _NUMBER.sub("0", status.reason or "")].append(status)
    return [
        FailureCause(
            outcome=outcome,
            message=group[-1].reason or "No reason was stored.",
            numbers=[status.number for status in group],
        )
        for (outcome, _), group in sorted(groups.items(), key=lambda pair: -len(pair[1]))
    ]


def trial_table(study: StudyData, first: Iterable[str]) -> dict[str, Any]:
    """For the page's script. A cell is a number, ``None``, or a list of one index into ``texts``.

    ``first`` names the parameters that mattered most. The rows start in the order of merit.
    """
    names = list(dict.fromkeys([*first, *study.parameters]))
    shown = names[: max(_MOST_CELLS // max(len(study.trials), 1), 1)]
    texts: dict[str, int] = {}

    def cell(value: Any) -> Any:
        if value is None or (type(value) is int and abs(value) < 2**53):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return short(value, 6)
        return [texts.setdefault(str(value), len(texts))]

    rows = []
    for trial in _by_merit(study):
        status, seconds = study.statuses[trial.number], study.seconds(trial)
        row = [
            *(trial.number, study.outcomes[trial.number]),
            *(trial.values or [None] * len(study.metrics)),
            *(_parameter(trial, name) for name in shown),
            *(study.epochs(trial), seconds and short(seconds, 3), status.worker, status.reason),
        ]
        rows.append(list(map(cell, row)))
    notes = []
    if len(shown) < len(names):
        notes.append(f"This shows {len(shown):,} of the {len(names):,} parameters.")
    longest = max(_MOST_TEXT // max(len(texts), 1), 40)
    is_cut = sum(map(len, texts)) > _MOST_TEXT
    if is_cut:
        notes.append(f"To keep the file small, texts are cut to {longest} characters.")
    return {
        "columns": ["Trial", "Outcome", *study.metrics, *shown, *_LAST_COLUMNS],
        "rows": rows,
        "texts": [text[:longest] if is_cut else text for text in texts],
        "notes": notes,
    }


def hover_text(study: StudyData, trial: FrozenTrial) -> str:
    """In plotly's markup."""
    values = zip(study.metrics, trial.values or (), strict=False)
    params = list(trial.params.items())
    lines = [
        f"<b>Trial {trial.number}</b>, {label(study.outcomes[trial.number])}",
        *(f"<b>{label(metric, 24)}: {value:.6g}</b>" for metric, value in values),
        *(f"{label(n, 24)}: {label(param_text(v), 24)}" for n, v in params[:_MOST_IN_HOVER]),
        *(["…"] if len(params) > _MOST_IN_HOVER else []),
    ]
    return "<br>".join(lines)


def _parameter(trial: FrozenTrial, name: str) -> Any:
    value = trial.params.get(name)
    return "None" if value is None and name in trial.params else value


def _by_merit(study: StudyData) -> list[FrozenTrial]:
    best, sign = {trial.number for trial in study.best}, -1 if study.maximize[0] else 1

    def merit(trial: FrozenTrial) -> tuple[bool, bool, bool, float]:
        score = trial.values[0] if trial.values else None
        return (
            trial.number not in best,
            trial.state is not TrialState.COMPLETE,
            study.outcomes[trial.number] == INFEASIBLE,
            math.inf if score is None or math.isnan(score) else sign * score,
        )

    return sorted(study.trials, key=merit)
