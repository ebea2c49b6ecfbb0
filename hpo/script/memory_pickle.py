"""Pickling a study with its trials, as the script that made it in memory expects."""

from __future__ import annotations

from functools import partial
from typing import Any

import optuna
from optuna.storages import InMemoryStorage

from ...storage.optuna_private import rebind, storage_of, study_id_of
from .staged_studies import create_quietly

_HOOK = "__getstate__"  # `pickle` and `copy` look it up on the instance.


def pickle_with_trials(study: optuna.Study) -> None:
    vars(study)[_HOOK] = partial(_state_in_memory, study)


def as_pointer(study: optuna.Study) -> optuna.Study:
    """The same study, whose pickle still reaches the database, as a running trial's must."""
    plain = object.__new__(type(study))
    vars(plain).update({key: value for key, value in vars(study).items() if key != _HOOK})
    return plain


def _state_in_memory(study: optuna.Study) -> Any:
    real, real_id, memory = storage_of(study), study_id_of(study), InMemoryStorage()
    name = study.study_name
    study_id = study_id_of(
        create_quietly(study_name=name, storage=memory, directions=study.directions)
    )
    for key, value in study.user_attrs.items():
        memory.set_study_user_attr(study_id, key, value)
    for key, value in real.get_study_system_attrs(real_id).items():
        memory.set_study_system_attr(study_id, key, value)
    for trial in real.get_all_trials(real_id, deepcopy=False):
        memory.create_new_trial(study_id, trial)
    copy = as_pointer(study)
    rebind(copy, name, memory)
    return copy.__getstate__()
