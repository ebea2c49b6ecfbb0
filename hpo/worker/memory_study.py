"""A stored study that behaves as the one in memory which the script made.

Its attributes may be any objects, and its pickle holds its trials.
"""

from __future__ import annotations

import copy
import hashlib
import json
import logging
import pickle
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import optuna
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage
from optuna.trial import FrozenTrial

from ...storage import attrs
from ...storage.files import atomic_write, read_own_pickle
from ...storage.optuna_private import rebind, storage_of, study_id_of, trial_id_of
from ...storage.optuna_storage import Storage, database_of
from ...storage.sql.encoding import store_json
from ...storage.worker_storage import WorkerStorage
from ...trials.introspection import module_of

DEFAULTS = "_yard_defaults"
"""On an unpickled study: Optuna's sampler and pruner, which stand in for ours."""
_HOOK = "__getstate__"  # `pickle` and `copy` look it up on the instance.
_create = optuna.create_study  # Optuna's own, taken before `run` replaces it.


def create_quietly(**given: Any) -> optuna.Study:
    """Optuna would say that the study is new and in memory, and the real one may be neither."""
    logger = logging.getLogger(InMemoryStorage.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        return _create(**given)
    finally:
        logger.disabled = before


def pickle_for_optuna(study: optuna.Study, *, with_trials: bool, unchosen: Collection[str]) -> None:
    """Its pickle then holds no class of ours. ``unchosen`` may name its sampler and its pruner."""
    vars(study)[_HOOK] = partial(_stock_state, study, with_trials, unchosen)


def as_pointer(study: optuna.Study) -> optuna.Study:
    """The same study, whose pickle still reaches the database, as a running trial's must."""
    plain = object.__new__(type(study))
    vars(plain).update({key: value for key, value in vars(study).items() if key != _HOOK})
    return plain


def _stock_state(study: optuna.Study, with_trials: bool, unchosen: Collection[str]) -> Any:
    real, real_id, memory = storage_of(study), study_id_of(study), InMemoryStorage()
    stock = create_quietly(study_name=study.study_name, storage=memory, directions=study.directions)
    moved, study_id = as_pointer(study), study_id_of(stock)
    ours = [part for part in unchosen if module_of(getattr(study, part)).startswith("trialyard.")]
    defaults = {part: getattr(stock, part) for part in ours}
    vars(moved).update(defaults, **{DEFAULTS: list(defaults.values())})
    if with_trials:
        for key, value in study.user_attrs.items():
            memory.set_study_user_attr(study_id, key, value)
        for key, value in real.get_study_system_attrs(real_id).items():
            memory.set_study_system_attr(study_id, key, value)
        for trial in real.get_all_trials(real_id, deepcopy=False):
            trial.user_attrs = copy.copy(trial.user_attrs)  # With ours, which tell who has run it.
            memory.create_new_trial(study_id, trial)
        rebind(moved, study.study_name, memory)
    elif isinstance(real, Storage):
        opened = RDBStorage(database_of(real).url.render_as_string(hide_password=False))
        rebind(moved, study.study_name, opened)
        opened.engine.dispose()
    return moved.__getstate__()


def as_json(value: Any) -> Any:
    """What the database holds of an attribute."""
    try:
        return json.loads(store_json(value))
    except (TypeError, ValueError):
        return f"<{type(value).__name__}>"


_loaded: dict[Path, tuple[int, str, Any]] = {}
unsaved: set[str] = set()
"""The keys of the attributes that only this process has."""


class _UsersAttributes(dict[str, Any]):
    """It lists only what the script has set. Ours can still be looked up by their names."""

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__(attrs.users_own(stored))
        self._stored = stored

    def __missing__(self, key: str) -> Any:
        return self._stored[key]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self._stored.get(key, default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._stored | self,)

    def __deepcopy__(self, memo: dict[int, Any]) -> _UsersAttributes:
        return _UsersAttributes(copy.deepcopy(self._stored | self, memo))


def keep_objects(storage: BaseStorage, study_folder: Path) -> None:
    """Make user attributes come back as they were set. Those that JSON would change get a file."""
    folder, stock = study_folder / "attributes", type(storage)

    def store(owner: object, key: str, value: Any) -> Any:
        file = folder / f"{owner}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.pickle"
        if _is_same(value, plain := as_json(value)):
            file.unlink(missing_ok=True)
            return plain
        folder.mkdir(parents=True, exist_ok=True)
        # The value may hold the study, and so the database's password.
        with atomic_write(file, "wb", private=True, sync=False) as opened:
            try:
                opened.write(pickle.dumps((1, key, value)))
            except Exception:
                unsaved.add(key)
                with suppress(Exception):  # For a resume, a copy of a lambda or a class will do.
                    opened.write(cloudpickle.dumps((1, key, value)))
        _loaded[file] = file.stat().st_mtime_ns, key, value
        return plain

    def objects() -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for file in folder.glob("*.pickle"):
            with suppress(Exception):
                status = file.stat()
                is_known = _loaded.get(file, [None])[0] == status.st_mtime_ns
                if not is_known:
                    _, key, value = read_own_pickle(file)
                    _loaded[file] = status.st_mtime_ns, key, value
                _, key, value = _loaded[file]
                found.setdefault(file.name.partition("-")[0], {})[key] = value
        return found

    def with_objects(trials: list[FrozenTrial]) -> list[FrozenTrial]:
        found, is_for_script = objects(), not isinstance(storage, WorkerStorage)
        for at, trial in enumerate(trials if found or is_for_script else ()):
            trials[at], given = (
                copy.copy(trial),
                trial.user_attrs | found.get(str(trial_id_of(trial)), {}),
            )
            trials[at].user_attrs = _UsersAttributes(given) if is_for_script else given
        return trials

    vars(storage).update(
        set_trial_user_attr=lambda trial_id, key, value: stock.set_trial_user_attr(
            storage, trial_id, key, store(trial_id, key, value)
        ),
        set_study_user_attr=lambda study_id, key, value: stock.set_study_user_attr(
            storage, study_id, key, store("study", key, value)
        ),
        get_trial=lambda trial_id: with_objects([stock.get_trial(storage, trial_id)])[0],
        get_all_trials=lambda *a, **k: with_objects(list(stock.get_all_trials(storage, *a, **k))),
        get_study_user_attrs=lambda study_id: (
            stock.get_study_user_attrs(storage, study_id) | objects().get("study", {})
        ),
    )


def _is_same(value: Any, plain: Any) -> bool:
    if type(value) is not type(plain):
        return isinstance(value, str | float) and bool(value == plain)
    if isinstance(value, dict):
        return list(value) == list(plain) and all(map(_is_same, value.values(), plain.values()))
    return not isinstance(value, list) or all(map(_is_same, value, plain))
