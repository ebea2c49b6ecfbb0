"""Reading all that the report shows of each study, with passwords taken out of users' text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from ....observers.formatting import escape_controls
from ....storage import attrs
from ....storage.optuna_private import trial_id_of
from ....storage.overview import rank
from ....storage.rows.trial_rows import read_study
from ....storage.secrets import mask, mask_urls
from ...analysis.confirmation import Confirmation, read_confirmation
from ...study.locator import StudyLocator
from .study_data import StudyData

_Clean = Callable[[str], str]
_LONGEST_TEXT = 500


def read_studies(locator: StudyLocator, names: Sequence[str]) -> list[StudyData]:
    """The named studies, after that of ``--study``. With no name at all, the only study."""
    clean = cache(lambda text: escape_controls(mask_urls(text))[:_LONGEST_TEXT])
    wanted: list[str | None] = [*([locator.study] if locator.study else []), *names]
    source = replace(locator, read_only=True)
    return [_read(replace(source, study=name), clean) for name in dict.fromkeys(wanted or [None])]


def _read(locator: StudyLocator, clean: _Clean) -> StudyData:
    with closing(locator.opened) as storage:
        study_id = locator.key.study_id
        # Ranked first, so that every ranked trial is among those read, though the study goes on.
        ranking = locator.read(partial(rank, study_id=study_id))
        trials = locator.read(partial(read_study, study_id=study_id))
        maximize = [d is StudyDirection.MAXIMIZE for d in storage.get_study_directions(study_id)]
        noted = storage.get_study_system_attrs(study_id)
        confirmation = read_confirmation(locator) if locator.key.uuid else None
    cleaner = _TrialCleaner(clean)
    by_id = {trial_id_of(trial): cleaner.cleaned(trial) for trial in trials}
    metrics = noted.get(attrs.METRIC_NAMES) or []
    if len(metrics) != len(maximize):
        several = [f"objective {index}" for index in range(len(maximize))]
        metrics = several if len(maximize) > 1 else ["value"]
    return StudyData(
        name=clean(locator.key.name),
        metrics=[clean(str(metric)) for metric in metrics],
        maximize=maximize,
        trials=trials,
        best=[by_id[trial_id] for trial_id in ranking.best],
        confirmation=confirmation and cleaner.cleaned_confirmation(confirmation),
        is_ours=attrs.SETTINGS in noted,
    )


class _TrialCleaner:
    def __init__(self, clean: _Clean) -> None:
        self._clean = clean
        self._spaces: dict[int, tuple[BaseDistribution, BaseDistribution]] = {}

    def cleaned(self, trial: FrozenTrial) -> FrozenTrial:
        """The trial is changed in place."""
        trial.params = {self._clean(name): self._value(v) for name, v in trial.params.items()}
        trial.distributions = {
            self._clean(name): self._space(space) for name, space in trial.distributions.items()
        }
        for key in trial.user_attrs.keys() & {attrs.ERROR, attrs.REASON, attrs.OUTCOME}:
            trial.user_attrs[key] = self._clean(mask(str(trial.user_attrs[key])))
        return trial

    def cleaned_confirmation(self, confirmation: Confirmation) -> Confirmation:
        """The report takes a candidate's parameters from its trial."""
        return replace(confirmation, drawn_names=list(map(self._clean, confirmation.drawn_names)))

    def _value(self, value: Any) -> Any:
        return value if value is None or isinstance(value, int | float) else self._clean(str(value))

    def _space(self, space: BaseDistribution) -> BaseDistribution:
        if not isinstance(space, CategoricalDistribution):
            return space
        if id(space) not in self._spaces:  # The original is kept, so that its id is not used again.
            choices = [self._value(choice) for choice in space.choices]
            self._spaces[id(space)] = space, CategoricalDistribution(choices)
        return self._spaces[id(space)][1]
