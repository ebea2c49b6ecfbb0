"""In-memory copies of the studies that a script makes, until their ``optimize``.

That code runs again whenever the script is resumed. So it works on studies in memory, and the
supervisor applies what it did to the real study once.
"""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import optuna
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.errors import StorageError
from ...storage.optuna_private import rebind, storage_of, study_id_of, without_cache
from ...storage.optuna_storage import TIMEOUT_SECONDS, Storage, database_of
from ...storage.queue.runners import live_runners
from ...storage.rows.study_rows import find_study
from ...storage.sql.url import parse_url, sqlite_file
from .. import CurvePruner, CurveSampler
from ..effects.saved_variables import SavedVariables
from ..errors import UsageError
from ..study.config import ScriptSettings
from ..worker.memory_study import DEFAULTS, as_json, create_quietly
from ..worker.samplers import seed_from
from ..worker.spec import ObjectiveSpec
from .call_site import counts_what_is_left, names_of_best_so_far

# Optuna's own, taken before they are replaced.
_create, _load, _delete = optuna.create_study, optuna.load_study, optuna.delete_study
_OUR_DEFAULTS = (CurveSampler, CurvePruner)
_COUNTED = (TrialState.COMPLETE, TrialState.PRUNED)


@dataclass(kw_only=True)
class StagedStudy:
    study: optuna.Study
    storage: str | BaseStorage | None
    """As the script gave it."""
    named: bool = True
    may_exist: bool = False
    """The script said ``load_if_exists``."""
    defaults: list[object] = field(default_factory=list)
    """The sampler and pruner that were filled in, where the script chose none."""
    is_one_of_several: bool = False

    def __post_init__(self) -> None:
        self.place = storage_of(self.study), self.study.study_name


class StagedStudies:
    def __init__(self) -> None:
        self.studies: list[StagedStudy] = []
        self.deleted: list[tuple[str, str | BaseStorage]] = []
        self.spared_a_database = False
        self._memories: dict[object, InMemoryStorage] = {}
        self._loaded: dict[object, range] = {}
        """The numbers of the trials that are copies of stored ones."""
        self._real: dict[object, optuna.Study] = {}
        """Those that have been run, by where they were staged, or by their storage and name."""
        self._calls: Counter[object] = Counter()
        self._uuids: set[object] = set()
        """Of the studies that this program has run."""

    def create_study(self, **given: Any) -> optuna.Study:
        staged: dict[str, Any] = given | {"storage": self._memory(given.get("storage"))}
        if given.get("load_if_exists") and not (given.get("direction") or given.get("directions")):
            with _stored(given.get("study_name"), given.get("storage")) as real:
                staged["directions"] = real.directions if real else None
        return self._note(create_quietly(**staged), given)

    def load_study(self, **given: Any) -> optuna.Study:
        memory = self._memory(given["storage"])
        name, names = given["study_name"], optuna.get_all_study_names(memory)
        if name not in names and not (name is None and len(names) == 1):
            real = _load(study_name=name, storage=given["storage"])
            self._fill(copy_in_memory(real, (), memory), real)
        staged: dict[str, Any] = given | {"storage": memory}
        return self._note(_load(**staged), given | {"study_name": True})

    def delete_study(self, *, study_name: str, storage: str | BaseStorage) -> None:
        memory = self._memory(storage)
        if real := self._real.pop((memory, study_name), None):  # The script has run it itself.
            self._calls.pop(key := (url_of(storage), study_name), None)
            self._real.pop(key, None)
            _delete(study_name=real.study_name, storage=storage_of(real))
        else:
            self.deleted.append((study_name, storage))
        self._loaded.pop((memory, study_name), None)
        self.studies = [s for s in self.studies if s.place != (memory, study_name)]
        with suppress(KeyError):
            _delete(study_name=study_name, storage=memory)

    def find(self, study: optuna.Study) -> StagedStudy:
        for staged in self.studies:
            if staged.study is study:
                return staged
        place = storage_of(study), study.study_name
        for twin in self.studies:  # LightGBMTuner makes another handle on it for each of its steps.
            if (storage_of(twin.study), twin.study.study_name) == place:
                self.studies.append(found := copy.copy(twin))
                found.study, found.defaults = study, [study.pruner]
                return found
        # It was unpickled, or built by hand. An earlier release has pickled our own defaults.
        ours = [p for p in (study.sampler, study.pruner) if isinstance(p, _OUR_DEFAULTS)]
        defaults = [*ours, *vars(study).get(DEFAULTS, ())]
        named = not study.study_name.startswith("no-name-")
        found = StagedStudy(study=study, storage=storage_of(study), named=named, defaults=defaults)
        self.studies.append(found)
        return found

    def spec_of(self, study: optuna.Study, objective: Any, storage_given: bool) -> ObjectiveSpec:
        """Its ``trials`` are the finished ones that the script has added, which come on top."""
        staged, added = self.find(study), self.added_trials(study)
        # The trials that an earlier run has left in a pickle are part of that run's total.
        is_earlier = _uuid(study) not in (None, *self._uuids)
        own = [trial for trial in added if not (is_earlier and attrs.WORKER in trial.user_attrs)]
        done = sum(trial.state in _COUNTED for trial in own)
        seen = [] if staged.place in self._real else study.get_trials(deepcopy=False)
        if len(seen) > len(own) and counts_what_is_left():
            done = sum(trial.state is not TrialState.FAIL for trial in seen)
        sampler = None if study.sampler in staged.defaults else study.sampler
        pruner = None if study.pruner in staged.defaults else study.pruner
        script = ScriptSettings(
            has_study=True,
            is_one_of_several=staged.is_one_of_several,
            storage=None if storage_given else url_of(staged.storage),
            study=staged.place[1] if staged.named else None,
            directions=tuple(direction.name.lower() for direction in study.directions),
            sampler=type(sampler).__name__ if sampler else None,
            pruner=type(pruner).__name__ if pruner else None,
            seed=seed_from(sampler) if sampler else None,
            trials=done,
            user_attrs={key: as_json(value) for key, value in study.user_attrs.items()},
            system_attrs=_optunas_system_attrs(study),
            added_trials=tuple(map(_portable, added)),
            asked_to_delete=self.spared_a_database or staged.place[1] in dict(self.deleted),
        )
        return ObjectiveSpec(
            objective=objective,
            script=script,
            study=study,
            is_in_memory=staged.storage is None or isinstance(staged.storage, InMemoryStorage),
            sampler=sampler,
            pruner=pruner,
        )

    @contextmanager
    def running(self, spec: ObjectiveSpec, *, is_retry: bool = False) -> Iterator[None]:
        """Around a call of ``optimize``. A later call on the same study finds the stored one."""
        script, staged = spec.script, self.find(spec.study) if spec.study else None
        is_named = script.study and (script.storage or staged is None)
        key = (script.storage, script.study) if is_named else staged.place if staged else object()
        self._calls[key] -= is_retry and key in self._real
        if real := self._real.get(key):
            spec.script = replace(script, study=real.study_name, repeats=self._calls[key])
        attributes = spec.study.user_attrs if spec.study and spec.is_in_memory and not real else {}
        chosen = spec.sampler, spec.pruner
        try:
            yield
        finally:
            if spec.has_run and (study := spec.study):
                self._real[key], self._calls[key] = study, self._calls[key] + 1
                self._uuids.add(_uuid(study))
                self.deleted = [each for each in self.deleted if each[0] != script.study]
                for name, value in attributes.items():
                    if study.user_attrs.get(name) == as_json(value):  # No trial has set another.
                        study.set_user_attr(name, value)
                if staged:
                    self._real[staged.place] = study
                    staged.defaults += [p for p in (study.sampler, study.pruner) if p not in chosen]
                    self._bind_those_that_have_run()

    def rewind(self, study: optuna.Study, done: int, is_passed: bool) -> None:
        """For code between two calls on one study, when it runs again.

        It gets a copy with the trials that it saw the first time, ``done`` of them complete or
        pruned, or all for 0. What it adds to the copy, the stored study has already.
        """
        trials, name, memory = study.get_trials(deepcopy=False), study.study_name, InMemoryStorage()
        counted = [trial for trial in trials if trial.state in _COUNTED]
        if not (is_passed or len(counted) > done > 0):
            return  # The later call has added nothing yet.
        counted = counted[:done]
        copy_in_memory(study, trials[: counted[-1].number + 1] if counted else trials, memory)
        rebind(study, name, memory)
        self._loaded[memory, name] = range(sys.maxsize)

    def forget_calls(self) -> None:
        self._calls.clear()

    def added_trials(self, study: optuna.Study) -> list[FrozenTrial]:
        """Those that no database has yet."""
        if not isinstance(storage_of(study), InMemoryStorage):
            return []
        loaded = self._loaded.get((storage_of(study), study.study_name), ())
        trials = study.get_trials(deepcopy=False)
        return [t for t in trials if t.number not in loaded and t.state is not TrialState.RUNNING]

    def store_the_rest(self) -> None:
        """Do to the real storages what the script has done to studies that it never ran."""
        deleted, self.deleted = self.deleted, []
        for study_name, where in deleted:
            if not _is_running(study_name, where):
                with suppress(KeyError):
                    _delete(study_name=study_name, storage=where)
        for staged in self.studies:
            study, is_staged = staged.study, staged.place[0] in self._memories.values()
            if is_staged and staged.place not in self._real:
                real = self._real[staged.place] = _create(
                    study_name=study.study_name,
                    storage=staged.storage,
                    directions=study.directions,
                    load_if_exists=True,
                )
                _copy(study, real, self.added_trials(study))
        self._bind_those_that_have_run()

    def _bind_those_that_have_run(self) -> None:
        for staged in self.studies:
            if (real := self._real.get(staged.place)) and real is not staged.study:
                rebind(staged.study, real.study_name, storage_of(real))

    def _fill(self, study: optuna.Study, real: optuna.Study) -> None:
        first, trials = len(study.get_trials(deepcopy=False)), real.get_trials(deepcopy=False)
        _copy(real, study, trials)
        self._loaded[storage_of(study), study.study_name] = range(first, first + len(trials))

    def _fill_those_that_exist(self) -> None:
        """A script's only study looks new, so that ``N - len(study.trials)`` is the total, N.

        That is unless it takes its best value so far from it. Of several, one may be there to be
        read, as when the next starts from its best trial.
        """
        if len({s.place for s in self.studies} - self._real.keys()) < 2:
            if self.spared_a_database or not (names := names_of_best_so_far()):
                return
            SavedVariables.changed.update(dict.fromkeys(names))
        known, deleted = self._real.keys() | self._loaded.keys(), dict(self.deleted)
        new = {s.place: s for s in self.studies if s.may_exist and s.place not in known}
        for (_, name), staged in new.items():
            with _stored(name, staged.storage) as real:
                if real and name not in deleted and real.directions == staged.study.directions:
                    self._fill(staged.study, real)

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
        self._bind_those_that_have_run()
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


def _portable(trial: FrozenTrial) -> FrozenTrial:
    """The supervisor cannot unpickle the script's own classes."""
    trial = copy.copy(trial)
    trial.user_attrs = {key: as_json(value) for key, value in trial.user_attrs.items()}
    trial.system_attrs = as_json(trial.system_attrs)
    return trial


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
        read = partial(database_of(opened).read, timeout=TIMEOUT_SECONDS)
        key = read(lambda session: find_study(session, name))
        return key is not None and bool(read(partial(live_runners, key=key)))


def _uuid(study: optuna.Study) -> object:
    return storage_of(study).get_study_system_attrs(study_id_of(study)).get(attrs.UUID)


def _optunas_system_attrs(study: optuna.Study) -> dict[str, Any]:
    stored = storage_of(study).get_study_system_attrs(study_id_of(study))
    return {key: value for key, value in stored.items() if not key.startswith("yard:")}


def copy_in_memory(
    study: optuna.Study, trials: Sequence[FrozenTrial], memory: InMemoryStorage
) -> optuna.Study:
    """With its attributes, and these trials."""
    made = create_quietly(study_name=study.study_name, storage=memory, directions=study.directions)
    _copy(study, made, trials)
    return made


def _copy(source: optuna.Study, target: optuna.Study, trials: Sequence[FrozenTrial]) -> None:
    for key, value in source.user_attrs.items():
        target.set_user_attr(key, value)
    for key, value in _optunas_system_attrs(source).items():
        storage_of(target).set_study_system_attr(study_id_of(target), key, value)
    for trial in trials:
        storage_of(target).create_new_trial(study_id_of(target), trial)
