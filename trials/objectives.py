"""Which of a study's objectives a trial's curve belongs to, and which way that curve improves.

Optuna refuses reports in a study of several objectives, and its TPE sampler raises if it meets one
there. So such a trial keeps its curve in attributes: the reports under their ordinal numbers, and
their count, which lets a later attempt start the curve again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import SupportsFloat

import optuna
from optuna.trial import FrozenTrial

from ..storage import attrs, optuna_private
from .result import Refusal


def set_objective(trial: optuna.trial.BaseTrial | None, index: int, value: SupportsFloat) -> None:
    """Give the value of an objective that is known before training, such as the model's size.

    When all objectives but one are known, the trial's curve is that one's. ``fit`` and the other
    loops then report it, ``trial.report`` and ``trial.should_prune`` work, and the ``curve`` pruner
    ends or pauses a trial that is unlikely to reach the Pareto front. The objective still returns
    all its values::

        trialyard.set_objective(trial, 1, latency)
        accuracy = trialyard.fit(trial, ..., monitor="val_acc")
        return accuracy, latency

    Args:
        trial: The objective's trial. With ``None``, the call does nothing.
        index: The objective's place among the study's directions, from 0.
        value: What the objective will return in that place.
    """
    try:
        index, number = operator.index(index), float(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"set_objective takes a trial, an objective's index and a number, not {index!r} and "
            f"{value!r}."
        ) from None
    if not math.isfinite(number):
        raise ValueError(f"Objective {index} must be a finite number, not {number}.")
    if not isinstance(trial, optuna.Trial):
        return  # It is trained outside a study, where nothing is pruned.
    count = len(trial.study.directions)
    if count == 1:
        raise ValueError(
            "set_objective is for a study of several objectives, and this one has one. Give the "
            "study a direction for each objective."
        )
    if not 0 <= index < count:
        raise ValueError(f"The study's objectives are 0 to {count - 1}, so there is no {index}.")
    trial.set_user_attr(f"{attrs.OBJECTIVE}{index}", number)
    if type(trial) is optuna.Trial:
        trial.__class__ = ReportingTrial


def check_known_objectives(trial: optuna.Trial, values: Sequence[float]) -> None:
    """With the wrong index, the curve has been judged in another objective's direction."""
    for index in range(len(values)) if len(values) > 1 else ():
        given = optuna_private.latest(trial).user_attrs.get(f"{attrs.OBJECTIVE}{index}")
        if given != values[index] and given in values:
            raise Refusal(
                f"set_objective gave {given} as objective {index}, and the objective returned it "
                f"as objective {values.index(given)}. Give set_objective that index."
            )


def reports_of(trial: FrozenTrial) -> dict[int, float]:
    """The reports, by step, of a trial in a study of several objectives."""
    stored = trial.system_attrs
    reports = (stored[f"{attrs.REPORT}{n}"] for n in range(stored.get(attrs.REPORTS, 0)))
    return {step: float(value) for step, value in reports}


def report(trial: optuna.Trial, value: float, step: int) -> None:
    if len(trial.study.directions) == 1:
        trial.report(value, step)
        return
    value, step = float(value), int(step)
    if step < 0:
        raise ValueError(f"The step must be 0 or more, not {step}.")
    steps = vars(trial).setdefault("_reported_steps", set())
    if step not in steps:
        # As text, since JSON has no NaN.
        optuna_private.set_system_attr(trial, f"{attrs.REPORT}{len(steps)}", [step, repr(value)])
        steps.add(step)
        optuna_private.set_system_attr(trial, attrs.REPORTS, len(steps))


def should_prune(trial: optuna.Trial) -> bool:
    """Ask the study's pruner, which is to read the curve in the sense that its run gave it."""
    study = trial.study
    if len(study.directions) > 1:
        # Any other pruner would end the small models, which are worse on the curve alone.
        if not getattr(study.pruner, "knows_objectives", False):
            return False
    elif (sense := trial.user_attrs.get(attrs.DIRECTION)) in (None, study.direction.name.lower()):
        return trial.should_prune()
    elif not getattr(study.pruner, "knows_objectives", False):
        study = optuna_private.with_direction(study, sense)
    return bool(study.pruner.prune(study, optuna_private.latest(trial)))


class ReportingTrial(optuna.Trial):
    """A trial that also reports in a study of several objectives, once all but one are known."""

    def report(self, value: float, step: int) -> None:
        if self._has_open_objective():
            report(self, value, step)
        else:
            super().report(value, step)

    def should_prune(self) -> bool:
        return should_prune(self) if self._has_open_objective() else super().should_prune()

    def _has_open_objective(self) -> bool:
        return len(self.study.directions) > 1 and attrs.curve_objective(self) is not None
