"""Stand-ins for the studies that a script makes before its first ``optimize``.

That code runs in every worker, and again at every restart. So it works on studies in memory, and
the supervisor applies what it did to the real study once.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage

from ...storage.optuna_storage import Storage
from ...storage.url import parse_url, sqlite_file
from ...storage.worker_storage import WorkerStorage
from ..errors import Refused

# Optuna's own, taken before they are replaced.
_create, _load, _delete = optuna.create_study, optuna.load_study, optuna.delete_study


@dataclass(kw_only=True)
class Staged:
    study: optuna.Study
    storage: str | BaseStorage | None
    """As the script gave it."""
    named: bool = True
    loaded_trials: int = 0
    defaults: list[object] = field(default_factory=list)
    """The sampler and pruner that Optuna filled in, where the script chose none."""


class Stage:
    def __init__(self) -> None:
        self.studies: list[Staged] = []
        self.deleted: list[tuple[str, str | BaseStorage]] = []
        self._memories: dict[object, InMemoryStorage] = {}
        self._loaded_trials: dict[tuple[object, str], int] = {}

    def create_study(self, **given: Any) -> optuna.Study:
        staged: dict[str, Any] = given | {"storage": self._memory(given.get("storage"))}
        return self._note(_create(**staged), given)

    def load_study(self, **given: Any) -> optuna.Study:
        memory = self._memory(given["storage"])
        if given["study_name"] not in (names := optuna.get_all_study_names(memory)) and not (
            given["study_name"] is None and len(names) == 1
        ):
            real = _load(study_name=given["study_name"], storage=given["storage"])
            copy = _create(study_name=real.study_name, storage=memory, directions=real.directions)
            _copy(real, copy, first_trial=0)
            self._loaded_trials[memory, real.study_name] = len(real.get_trials(deepcopy=False))
        staged: dict[str, Any] = given | {"storage": memory}
        return self._note(_load(**staged), given | {"study_name": True})

    def delete_study(self, *, study_name: str, storage: str | BaseStorage) -> None:
        self.deleted.append((study_name, storage))
        memory = self._memory(storage)
        self._loaded_trials.pop((memory, study_name), None)
        self.studies = [s for s in self.studies if not _is_at(s.study, memory, study_name)]
        with suppress(KeyError):
            _delete(study_name=study_name, storage=memory)

    def find(self, study: optuna.Study) -> Staged:
        for staged in self.studies:
            if staged.study is study:
                return staged
        stored = len(study.get_trials(deepcopy=False))  # It was built without create_study.
        return Staged(study=study, storage=study._storage, loaded_trials=stored)

    def make_real(self, taken: tuple[BaseStorage, str], name: str, storage: BaseStorage) -> None:
        """Before the rest of the script runs, point all its studies at their real storages.

        ``taken`` is where the study that was run had been staged, and under which name.
        """
        for study_name, where in self.deleted:
            if study_name not in (name, taken[1]):
                with suppress(KeyError):
                    _delete(study_name=study_name, storage=where)
        made: dict[tuple[object, str], optuna.Study] = {}
        for staged in self.studies:
            study = staged.study
            place = (study._storage, study.study_name)
            if place == taken or isinstance(study._storage, WorkerStorage):
                rebind(study, name, storage)
            elif staged.storage is not None:
                if place not in made:
                    made[place] = _create(
                        study_name=study.study_name,
                        storage=staged.storage,
                        directions=study.directions,
                        load_if_exists=True,
                    )
                    _copy(study, made[place], first_trial=staged.loaded_trials)
                rebind(study, study.study_name, made[place]._storage)

    def _memory(self, storage: str | BaseStorage | None) -> InMemoryStorage:
        if storage is None:
            return InMemoryStorage()
        return self._memories.setdefault(getattr(storage, "url", storage), InMemoryStorage())

    def _note(self, study: optuna.Study, given: dict[str, Any]) -> optuna.Study:
        staged = Staged(
            study=study,
            storage=given.get("storage"),
            named=given.get("study_name") is not None,
            loaded_trials=self._loaded_trials.get((study._storage, study.study_name), 0),
            defaults=[getattr(study, p) for p in ("sampler", "pruner") if given.get(p) is None],
        )
        self.studies.append(staged)
        return study


def rebind(study: optuna.Study, name: str, storage: BaseStorage) -> None:
    """In place: the script, and its objective, hold this very object."""
    real = optuna.Study(name, storage, sampler=study.sampler, pruner=study.pruner)
    vars(study).update(vars(real))


def url_of(storage: str | BaseStorage | None) -> str | None:
    """``None`` for a study in memory."""
    if isinstance(backend := getattr(storage, "_backend", None), RDBStorage):
        storage = backend
    if storage is None or isinstance(storage, InMemoryStorage):
        return None
    if isinstance(storage, Storage):
        return storage._database.url.render_as_string(hide_password=False)
    if not isinstance(storage, str | RDBStorage):
        raise Refused(
            f"The script keeps its study in a {type(storage).__name__}, and workers share a study "
            "through an SQL database. Add --storage sqlite:///runs/studies.db (or a server's URL) "
            "to use one instead; optuna.copy_study carries earlier trials over."
        )
    url = parse_url(storage if isinstance(storage, str) else storage.url)
    if url.get_backend_name() == "sqlite" and sqlite_file(url) is None:
        return None
    return url.render_as_string(hide_password=False)


def _is_at(study: optuna.Study, storage: BaseStorage, name: str) -> bool:
    return study._storage is storage and study.study_name == name


def _copy(source: optuna.Study, target: optuna.Study, *, first_trial: int) -> None:
    for key, value in source.user_attrs.items():
        target.set_user_attr(key, value)
    for key, value in source._storage.get_study_system_attrs(source._study_id).items():
        target._storage.set_study_system_attr(target._study_id, key, value)
    for trial in source.get_trials(deepcopy=False)[first_trial:]:
        target._storage.create_new_trial(target._study_id, trial)
