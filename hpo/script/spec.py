"""What a worker is to run: the objective, and what the script says about its study."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import storage_of, study_id_of
from ...storage.sql.encoding import store_json
from ..gpus import usable_cpus
from ..study.config import ScriptSettings
from .sampler_seed import seed_from
from .staged_studies import StagedStudies, url_of

Callback = Callable[[optuna.Study, FrozenTrial], None]


@dataclass(frozen=True, kw_only=True)
class ObjectiveSpec:
    """An objective, and what the script's call of ``optimize`` says, if there is one."""

    objective: Callable[[optuna.Trial], Any]
    study: optuna.Study | None = None
    staged_studies: StagedStudies = field(default_factory=StagedStudies)
    n_trials: int | None = None
    timeout: float | None = None
    n_jobs: int = 1
    catch: tuple[type[Exception], ...] = ()
    callbacks: Sequence[Callback] = ()
    gc_after_trial: bool = False
    direction: str | None = None
    """A sweep file's. A script's is in its study."""

    is_in_memory: bool = field(init=False)
    """Whether the script has a study, and named no storage for it."""

    def __post_init__(self) -> None:
        storage = self.staged_studies.find(self.study).storage if self.study else ""
        in_memory = storage is None or isinstance(storage, InMemoryStorage)
        object.__setattr__(self, "is_in_memory", in_memory)

    def script_settings(self, *, storage_given: bool) -> ScriptSettings:
        if self.study is None:
            return ScriptSettings(directions=(self.direction,) if self.direction else ())
        study, staged = self.study, self.staged_studies.find(self.study)
        added = self.staged_studies.added_trials(study)
        # The trials that an earlier run has left in a pickle are part of that run's total.
        is_ours = attrs.UUID in storage_of(study).get_study_system_attrs(study_id_of(study))
        own = [trial for trial in added if not (is_ours and attrs.WORKER in trial.user_attrs)]
        done = sum(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in own)
        endless = self.n_trials is None or self.n_trials >= 2**31
        sampler, pruner = (
            None if part in staged.defaults else type(part).__name__
            for part in (study.sampler, study.pruner)
        )
        return ScriptSettings(
            has_study=True,
            storage=None if storage_given else url_of(staged.storage),
            study=study.study_name if staged.named else None,
            directions=tuple(direction.name.lower() for direction in study.directions),
            sampler=sampler,
            pruner=pruner,
            seed=seed_from(study.sampler) if sampler else None,
            trials=None if endless else max(math.ceil(self.n_trials or 0), 0) + done,
            timeout=None if self.timeout is None else float(self.timeout),
            workers=usable_cpus() if self.n_jobs < 0 else self.n_jobs if self.n_jobs > 1 else None,
            user_attrs=json.loads(store_json(study.user_attrs)),
            metric_names=tuple(study.metric_names or ()),
            added_trials=tuple(map(_portable, added)),
            asked_to_delete=self.staged_studies.spared_a_database
            or any(name == study.study_name for name, _ in self.staged_studies.deleted),
        )


def _portable(trial: FrozenTrial) -> FrozenTrial:
    """The supervisor cannot unpickle the script's own classes."""
    trial = copy.copy(trial)
    trial.user_attrs = json.loads(store_json(trial.user_attrs))
    trial.system_attrs = json.loads(store_json(trial.system_attrs))
    return trial
