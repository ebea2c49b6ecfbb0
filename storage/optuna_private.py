"""Every use of Optuna's private names, and of what differs between its versions.

A new release of Optuna can change any of these, so each has a test of its own.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import ANY

import numpy
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, GridSampler
from optuna.samplers._lazy_random_state import LazyRandomState
from optuna.search_space import IntersectionSearchSpace, _GroupDecomposedSearchSpace
from optuna.storages import BaseStorage
from optuna.study._frozen import FrozenStudy as FrozenStudy
from optuna.trial import FrozenTrial

FIXED_PARAMS = "fixed_params"
"""The system attribute that holds the parameters that a trial was queued with."""
STORES_UTC = not optuna.__version__.startswith("4.")
"""Optuna 4 keeps local time in its tables."""


def storage_of(study: optuna.Study) -> BaseStorage:
    return study._storage


def study_id_of(study: optuna.Study) -> int:
    return study._study_id


def trial_id_of(trial: FrozenTrial) -> int:
    return trial._trial_id


def latest(trial: optuna.Trial) -> FrozenTrial:
    """What Optuna hands to a pruner. It reads the storage only for the system attributes.

    Its other dicts are the trial's own, and no copies.
    """
    return trial._get_latest_trial()


def set_study_attr_if_new(study: optuna.Study, key: str, value: Any) -> None:
    if study._storage.get_study_system_attrs(study._study_id).get(key) != value:
        study._storage.set_study_system_attr(study._study_id, key, value)


def set_system_attr(trial: optuna.Trial, key: str, value: Any) -> None:
    trial.storage.set_trial_system_attr(trial._trial_id, key, value)


def with_direction(study: optuna.Study, direction: str) -> optuna.Study:
    """A view of the same trials, for a pruner that is to read their curves the other way."""
    view = object.__new__(type(study))  # `copy` would go through the study's pickled state.
    vars(view).update(vars(study), _directions=[optuna.study.StudyDirection[direction.upper()]])
    return view


def without_cache(storage: Any) -> Any:
    """A study wraps an ``RDBStorage`` in a cache, which hides its URL."""
    return getattr(storage, "_backend", storage)


def table_models() -> ModuleType:
    from optuna.storages._rdb import models

    return models


def schema_revision() -> str:
    """The newest of Optuna's migrations, which describes those tables."""
    versions = Path(optuna.__file__).parent / "storages/_rdb/alembic/versions"
    return max(path.stem for path in versions.glob("v*.py")).rstrip("_")


def is_stopped(study: optuna.Study) -> bool:
    return study._stop_flag


def set_stopped(study: optuna.Study, stopped: bool) -> None:
    """This also lets ``study.stop()`` be called outside of ``optimize``."""
    study._stop_flag, study._thread_local.in_optimize_loop = stopped, True


def begin_trial(study: optuna.Study) -> None:
    """What ``optimize`` and ``ask`` do to the study before they make a trial."""
    set_stopped(study, False)
    study._thread_local.cached_all_trials = None


def default_log_handler() -> logging.Handler | None:
    """The one by which Optuna writes to stderr."""
    return optuna.logging._default_handler


def generators_of(sampler: BaseSampler) -> list[numpy.random.RandomState]:
    """Those that exist. Optuna makes an unseeded sampler's only when it first draws."""
    found = (
        part._rng if isinstance(part, LazyRandomState) else part for _, part in _parts(sampler)
    )
    return [part for part in found if isinstance(part, numpy.random.RandomState)]


def seeds_of(sampler: BaseSampler) -> list[int]:
    """For the samplers that keep a number in place of a generator."""
    found = (part for name, part in _parts(sampler) if name in ("seed", "_seed"))
    return [int(seed) for seed in found if isinstance(seed, int | numpy.integer)]


def _parts(sampler: BaseSampler) -> Iterator[tuple[str, Any]]:
    for name, part in vars(sampler).items():
        if isinstance(part, BaseSampler) and part is not sampler:
            yield from _parts(part)
        else:
            yield name, part


def is_feasible(trial: FrozenTrial) -> bool:
    return all(value <= 0 for value in constraints_of(trial))


def has_constraints(sampler: BaseSampler) -> bool:
    return getattr(sampler, "_constraints_func", None) is not None


def constraints_of(trial: FrozenTrial) -> list[float]:
    if hasattr(trial, "constraints"):  # From Optuna 5 on.
        return list(trial.constraints.values())
    return list(trial.system_attrs.get("constraints") or ())


def contains(distribution: BaseDistribution, internal_value: float) -> bool:
    return distribution._contains(internal_value)


def attributes_of(distribution: BaseDistribution) -> dict[str, Any]:
    return distribution._asdict()


def grid_of(sampler: GridSampler) -> tuple[dict[str, Any], int]:
    """Its search space, and the number of its cells."""
    return sampler._search_space, len(sampler._all_grids)


class DrawingTrial(optuna.Trial):
    """A trial whose ``suggest`` methods all pass through ``draw``, which a subclass can extend."""

    def __init__(self, study: optuna.Study, trial_id: int) -> None:
        super().__init__(study, trial_id)
        self.queued = self._fixed_params = dict(self._fixed_params)
        """The values that it was queued with. ``draw`` goes by what this holds then."""

    def draw(self, name: str, distribution: BaseDistribution) -> Any:
        return super()._suggest(name, distribution)

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        return self.draw(name, distribution)


def rebind(study: optuna.Study, name: str, storage: BaseStorage) -> None:
    """Move the study to another storage in place, since the script holds this very object."""
    real = optuna.Study(name, storage, sampler=study.sampler, pruner=study.pruner)
    vars(study).update(vars(real))
    _allow_any_study(study.sampler)


def _allow_any_study(sampler: BaseSampler) -> None:
    """Optuna's samplers refuse a second study id, but all studies in memory have the same one.

    So scripts share a sampler among those, or unpickle it, and the move to a database changes it.
    """
    for part in vars(sampler).values():
        if isinstance(part, BaseSampler) and part is not sampler:
            _allow_any_study(part)
        elif isinstance(part, IntersectionSearchSpace | _GroupDecomposedSearchSpace):
            vars(part)["_study_id"] = ANY
