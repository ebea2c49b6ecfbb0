"""In-memory copies of the studies that a script makes before its first ``optimize``.

That code runs in every worker, and again at every restart. So it works on studies in memory, and
the supervisor applies what it did to the real study once.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import optuna
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from ...storage.errors import StorageError
from ...storage.optuna_private import rebind, storage_of, study_id_of, without_cache
from ...storage.optuna_storage import PATIENCE_SECONDS, Storage, database_of
from ...storage.queue.runners import heartbeats
from ...storage.rows.study_rows import find_study
from ...storage.sql.url import parse_url, sqlite_file
from ...storage.worker_storage import WorkerStorage
from .. import CurvePruner, CurveSampler
from ..errors import UsageError

# Optuna's own, taken before they are replaced.
_create, _load, _delete = optuna.create_study, optuna.load_study, optuna.delete_study
_OUR_DEFAULTS = (CurveSampler, CurvePruner)


@dataclass(kw_only=True)
class StagedStudy:
    study: optuna.Study
    storage: str | BaseStorage | None
    """As the script gave it."""
    named: bool = True
    may_exist: bool = False
    """The script said ``load_if_exists``."""
    defaults: list[object] = field(default_factory=list)
    """The sampler and pruner that Optuna filled in, where the script chose none."""


class StagedStudies:
    def __init__(self) -> None:
        self.studies: list[StagedStudy] = []
        self.deleted: list[tuple[str, str | BaseStorage]] = []
        self.spared_a_database = False
        self._memories: dict[object, InMemoryStorage] = {}
        self._loaded: dict[tuple[object, str], range] = {}
        """The numbers of the trials that are copies of stored ones."""

    def create_study(self, **given: Any) -> optuna.Study:
        staged: dict[str, Any] = given | {"storage": self._memory(given.get("storage"))}
        if given.get("load_if_exists") and not (given.get("direction") or given.get("directions")):
            with _stored(given.get("study_name"), given.get("storage")) as real:
                staged["directions"] = real.directions if real else None
        return self._note(create_quietly(**staged), given)

    def load_study(self, **given: Any) -> optuna.Study:
        memory = self._memory(given["storage"])
        if given["study_name"] not in (names := optuna.get_all_study_names(memory)) and not (
            given["study_name"] is None and len(names) == 1
        ):
            real = _load(study_name=given["study_name"], storage=given["storage"])
            name, directions = real.study_name, real.directions
            self._fill(create_quietly(study_name=name, storage=memory, directions=directions), real)
        staged: dict[str, Any] = given | {"storage": memory}
        return self._note(_load(**staged), given | {"study_name": True})

    def delete_study(self, *, study_name: str, storage: str | BaseStorage) -> None:
        self.deleted.append((study_name, storage))
        memory = self._memory(storage)
        self._loaded.pop((memory, study_name), None)
        self.studies = [s for s in self.studies if not _is_at(s.study, memory, study_name)]
        with suppress(KeyError):
            _delete(study_name=study_name, storage=memory)

    def find(self, study: optuna.Study) -> StagedStudy:
        for staged in self.studies:
            if staged.study is study:
                return staged
        # It was unpickled, or built by hand. If an earlier run pickled it, it holds our defaults.
        ours = [p for p in (study.sampler, study.pruner) if isinstance(p, _OUR_DEFAULTS)]
        named = not study.study_name.startswith("no-name-")
        return StagedStudy(study=study, storage=storage_of(study), named=named, defaults=list(ours))

    def added_trials(self, study: optuna.Study) -> list[FrozenTrial]:
        """Those that no database has yet."""
        if not isinstance(storage_of(study), InMemoryStorage):
            return []
        loaded = self._loaded.get((storage_of(study), study.study_name), ())
        trials = study.get_trials(deepcopy=False)
        return [t for t in trials if t.number not in loaded and t.state is not TrialState.RUNNING]

    def make_real(self, taken: tuple[BaseStorage, str], name: str, storage: BaseStorage) -> None:
        """Before the rest of the script runs, point all its studies at their real storages.

        ``taken`` is where the study that was run had been staged, and under which name.
        """
        for study_name, where in self.deleted:
            if study_name not in (name, taken[1]) and not _is_running(study_name, where):
                with suppress(KeyError):
                    _delete(study_name=study_name, storage=where)
        made: dict[tuple[object, str], optuna.Study] = {}
        for staged in self.studies:
            study = staged.study
            place = (storage_of(study), study.study_name)
            if place == taken or isinstance(storage_of(study), WorkerStorage):
                rebind(study, name, storage)
            elif staged.storage is not None:
                if place not in made:
                    made[place] = _create(
                        study_name=study.study_name,
                        storage=staged.storage,
                        directions=study.directions,
                        load_if_exists=True,
                    )
                    _copy(study, made[place], self.added_trials(study))
                rebind(study, study.study_name, storage_of(made[place]))

    def _fill(self, study: optuna.Study, real: optuna.Study) -> None:
        first, trials = len(study.get_trials(deepcopy=False)), real.get_trials(deepcopy=False)
        _copy(real, study, trials)
        self._loaded[storage_of(study), study.study_name] = range(first, first + len(trials))

    def _fill_those_that_exist(self) -> None:
        """A script's only study looks new, so that ``N - len(study.trials)`` is the total, N.

        Of several, one may be there to be read, as when the next starts from its best trial.
        """
        if len({(storage_of(s.study), s.study.study_name) for s in self.studies}) < 2:
            return
        deleted = {name for name, _ in self.deleted}
        for staged in self.studies:
            study, name = staged.study, staged.study.study_name
            if (
                staged.may_exist
                and name not in deleted
                and (storage_of(study), name) not in self._loaded
            ):
                with _stored(name, staged.storage) as real:
                    if real and real.directions == study.directions:
                        self._fill(study, real)

    def _memory(self, storage: str | BaseStorage | None) -> InMemoryStorage:
        if storage is None:
            return InMemoryStorage()
        return self._memories.setdefault(getattr(storage, "url", storage), InMemoryStorage())

    def _note(self, study: optuna.Study, given: dict[str, Any]) -> optuna.Study:
        staged = StagedStudy(
            study=study,
            storage=given.get("storage"),
            named=given.get("study_name") is not None,
            may_exist=bool(given.get("load_if_exists")),
            defaults=[getattr(study, p) for p in ("sampler", "pruner") if given.get(p) is None],
        )
        self.studies.append(staged)
        self._fill_those_that_exist()
        return study


def url_of(storage: str | BaseStorage | None) -> str | None:
    """``None`` for a study in memory."""
    storage = without_cache(storage)
    if storage is None or isinstance(storage, InMemoryStorage):
        return None
    if isinstance(storage, Storage):
        return database_of(storage).url.render_as_string(hide_password=False)
    if not isinstance(storage, str | RDBStorage):
        raise UsageError(
            f"The script keeps its study in a {type(storage).__name__}, and workers share a study "
            "through an SQL database. Add --storage sqlite:///runs/studies.db (or a server's URL) "
            "to use one instead; optuna.copy_study carries earlier trials over."
        )
    url = parse_url(storage if isinstance(storage, str) else storage.url)
    if url.get_backend_name() == "sqlite" and sqlite_file(url) is None:
        return None
    return url.render_as_string(hide_password=False)


def _is_at(study: optuna.Study, storage: BaseStorage, name: str) -> bool:
    return storage_of(study) is storage and study.study_name == name


def create_quietly(**given: Any) -> optuna.Study:
    """Optuna would say that the study is new and in memory, and the real one may be neither."""
    logger = logging.getLogger(InMemoryStorage.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        return _create(**given)
    finally:
        logger.disabled = before


@contextmanager
def _stored(name: str | None, storage: str | BaseStorage | None) -> Iterator[optuna.Study | None]:
    """The real study, if there is one. No database file is made in order to look."""
    real = None
    with ExitStack() as stack:
        with suppress(KeyError, UsageError, StorageError):  # --storage may be given in its place.
            url = url_of(storage)
            file = sqlite_file(parse_url(url)) if url else None
            if name and url and (file is None or file.exists()):
                real = optuna.Study(name, stack.enter_context(closing(Storage(url))))
        yield real


def _is_running(name: str, storage: str | BaseStorage) -> bool:
    with _stored(name, storage) as real:
        if real is None or not isinstance(opened := storage_of(real), Storage):
            return False
        read = partial(database_of(opened).read, patience=PATIENCE_SECONDS)
        key = read(lambda session: find_study(session, name))
        return key is not None and any(seen.live for seen in read(partial(heartbeats, key=key)))


def _copy(source: optuna.Study, target: optuna.Study, trials: Sequence[FrozenTrial]) -> None:
    for key, value in source.user_attrs.items():
        target.set_user_attr(key, value)
    for key, value in storage_of(source).get_study_system_attrs(study_id_of(source)).items():
        if not key.startswith("yard:"):
            storage_of(target).set_study_system_attr(study_id_of(target), key, value)
    for trial in trials:
        storage_of(target).create_new_trial(study_id_of(target), trial)
