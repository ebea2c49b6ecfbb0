"""What a finished run found, as plain text."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import counted, duration, escape_controls, params_text, values_text
from ...storage import attrs
from ...storage.attrs import Outcome
from ...storage.optuna_private import is_feasible
from ...storage.overview import trial_status
from ...storage.snapshots import TrialStatus
from ..analysis.advice import advise
from ..analysis.importance import effects, why_no_effects
from .wrapping import table, wrap

_MOST_BEST = 3
_MOST_OF_FRONT = 10
_MOST_EFFECTS = 5


def summarize(study: optuna.Study) -> str:
    """The outcomes, the epochs saved, the best trials, the parameters that mattered, and advice."""
    everyone = study.get_trials(deepcopy=False)
    trials = [trial for trial in everyone if trial.state.is_finished()]
    facts = [status for status in map(trial_status, everyone) if status.outcome]  # Paused ones too.
    if not facts:
        return "\n".join(wrap(f"Study {escape_controls(study.study_name)}: no trial has ended."))
    names = study.metric_names
    maximize = [direction == StudyDirection.MAXIMIZE for direction in study.directions]
    advice = [wrap(text, first="  - ", later="    ") for text in advise(everyone, maximize)]
    sections = [
        _wrapped(
            [*_outcomes(study.study_name, facts), *savings(everyone), *_commonest_failure(facts)]
        ),
        _best(study, trials, names),
        _wrapped(against_baseline(trials, maximize)),
        *(_mattered(everyone, maximize, index, names) for index in range(len(maximize))),
        ["Advice", *chain(*advice)] if advice else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _wrapped(paragraphs: Sequence[str]) -> list[str]:
    return [line for text in paragraphs for line in wrap(text)]


def _outcomes(study_name: str, facts: Sequence[TrialStatus]) -> list[str]:
    outcomes = Counter(trial.outcome for trial in facts).most_common()
    counts = ", ".join(f"{count:,} {escape_controls(outcome)}" for outcome, count in outcomes)
    seconds = sum(trial.seconds or 0.0 for trial in facts)
    spent = f" in {duration(seconds)} of worker time" if seconds else ""
    name = escape_controls(study_name)
    return [f"Study {name}: {counted(len(facts), 'trial')}{spent}", f"Outcomes: {counts}"]


def _over_all_calls(trial: FrozenTrial) -> TrialStatus:
    """With the epochs of every fold. Early stopping may have ended any of them."""
    status, noted = trial_status(trial), trial.user_attrs
    if attrs.TOTAL_EPOCH not in noted:
        return status
    trained, planned = noted[attrs.TOTAL_EPOCH], noted[attrs.TOTAL_EPOCHS]
    return replace(status, epochs_trained=trained, epochs_planned=planned, outcome=Outcome.PLATEAU)


def savings(trials: Sequence[FrozenTrial]) -> list[str]:
    facts = [status for status in map(_over_all_calls, trials) if status.outcome]
    # An objective that only calls `trial.report` has no plan, but its complete trials show one.
    longest = max((t.epochs_trained or 0 for t in facts if t.state == "complete"), default=0)
    trained = pruned = stopped = 0
    for trial in facts:
        if trial.state == "failed" or trial.epochs_trained is None:
            continue
        trained += trial.epochs_trained
        if trial.state == "pruned":
            pruned += max((trial.epochs_planned or longest) - trial.epochs_trained, 0)
        elif trial.outcome in (Outcome.PLATEAU, Outcome.DIVERGED):
            stopped += max((trial.epochs_planned or 0) - trial.epochs_trained, 0)
    if not trained:
        return []
    if not pruned + stopped:
        return [f"Epochs: {trained:,} trained"]
    planned = trained + pruned + stopped
    causes = {"pruning": pruned, "early stopping": stopped}
    saved = ", ".join(f"{count:,} by {cause}" for cause, count in causes.items() if count)
    return [
        f"Epochs: {trained:,} of {planned:,} trained; {1 - trained / planned:.0%} saved ({saved})"
    ]


def _commonest_failure(facts: Sequence[TrialStatus]) -> list[str]:
    failed = [trial for trial in facts if trial.state == "failed" and trial.reason]
    if not failed:
        return []
    reason, count = Counter(trial.reason for trial in failed).most_common(1)[0]
    number = next(trial.number for trial in reversed(failed) if trial.reason == reason)
    others = f" and {counted(count - 1, 'other')}" if count > 1 else ""
    return [f"Trial {number}{others} failed with {escape_controls(reason)}"]


def _best(study: optuna.Study, trials: Sequence[FrozenTrial], names: list[str] | None) -> list[str]:
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    feasible = [t for t in complete if is_feasible(t)]
    if not feasible:
        return ["No complete trial meets the constraints." if complete else "No trial is complete."]
    sign = -1 if study.directions[0] == StudyDirection.MAXIMIZE else 1
    if len(study.directions) == 1:
        title = "Best trials"
        best = sorted(feasible, key=lambda trial: sign * trial.values[0])[:_MOST_BEST]
    else:
        front = sorted(study.best_trials, key=lambda trial: sign * trial.values[0])
        shown = min(len(front), _MOST_OF_FRONT)
        best = [front[i * (len(front) - 1) // max(shown - 1, 1)] for i in range(shown)]
        spread = f"{shown} spread over its " if shown < len(front) else ""
        title = f"Pareto front ({spread}{counted(len(front), 'trial')})"
    header = ("Trial", escape_controls(", ".join(names or ["Value"])), "Parameters")
    rows = [(str(t.number), values_text(t.values, 6), params_text(t.params)) for t in best]
    return [title, *table([header, *rows])]


def against_baseline(trials: Sequence[FrozenTrial], maximize: Sequence[bool]) -> list[str]:
    baseline = next((t for t in reversed(trials) if t.user_attrs.get(attrs.BASELINE)), None)
    if baseline is None:
        return []
    if baseline.state != TrialState.COMPLETE:
        return [f"The baseline, trial {baseline.number}, has no result to compare with."]
    line = f"The baseline, trial {baseline.number}, gave {values_text(baseline.values, 6)}."
    feasible = [t for t in trials if t.state == TrialState.COMPLETE and is_feasible(t)]
    if len(maximize) > 1 or not is_feasible(baseline):
        return [line]
    sign = -1 if maximize[0] else 1
    best = min(feasible, key=lambda trial: sign * trial.values[0])
    gain = sign * (baseline.values[0] - best.values[0])
    if not gain > 0:
        return [f"{line} No trial has beaten it."]
    share = (
        f" ({gain / abs(baseline.values[0]):.1%})" if 0 < abs(baseline.values[0]) < math.inf else ""
    )
    return [f"{line} Trial {best.number} is better by {gain:.4g}{share}."]


def _mattered(
    trials: Sequence[FrozenTrial], maximize: Sequence[bool], objective: int, names: list[str] | None
) -> list[str]:
    which = ""
    if len(maximize) > 1:
        which = f" for {escape_controls(names[objective]) if names else f'objective {objective}'}"
    found = effects(trials, objective=objective, maximize=maximize[objective])[:_MOST_EFFECTS]
    rows = [
        (escape_controls(e.name), f"{e.share:4.0%}", e.among_best) for e in found if e.share >= 0.01
    ]
    if rows:
        return [*wrap(f"Parameters that mattered{which}"), *table(rows)]
    why = why_no_effects(trials, objective=objective, maximize=maximize[objective])
    return wrap(f"No parameter importance is shown{which}: {why}.")
