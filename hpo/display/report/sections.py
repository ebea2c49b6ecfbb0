"""A study's part of the page, gathered for the template."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...analysis.importance import Effect, effects, why_no_effects
from .answer import Answer, answer_of
from .curve_plot import curve_figures
from .figures import Figure
from .parameter_plots import parameter_figures
from .pareto_plot import pareto_figures
from .progress_plots import progress_figures
from .study_data import StudyData
from .tables import FailureCause, failure_causes, trial_table
from .timeline_plot import timeline_figures


@dataclass(frozen=True, kw_only=True)
class ObjectiveSections:
    metric: str
    parameters: list[Figure]
    effects: list[Effect]
    why_no_effects: str | None


@dataclass(frozen=True, kw_only=True)
class StudySections:
    study: StudyData
    answer: Answer
    pareto: list[Figure]
    progress: list[Figure]
    curves: list[Figure]
    objectives: list[ObjectiveSections]
    timeline: list[Figure]
    failures: list[FailureCause]
    table: dict[str, Any]


def sections_of(study: StudyData) -> StudySections:
    objectives = [_objective(study, index) for index in range(len(study.metrics))]
    return StudySections(
        study=study,
        answer=answer_of(study),
        pareto=pareto_figures(study),
        progress=progress_figures(study),
        curves=curve_figures(study),
        objectives=objectives,
        timeline=timeline_figures(study),
        failures=failure_causes(study),
        table=trial_table(study, (effect.name for each in objectives for effect in each.effects)),
    )


def _objective(study: StudyData, index: int) -> ObjectiveSections:
    maximize = study.maximize[index]
    found = effects(study.trials, objective=index, maximize=maximize)
    why = None if found else why_no_effects(study.trials, objective=index, maximize=maximize)
    return ObjectiveSections(
        metric=study.metrics[index],
        parameters=parameter_figures(study, index, [effect.name for effect in found]),
        effects=found,
        why_no_effects=why,
    )
