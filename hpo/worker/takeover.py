"""Taking an unchanged Optuna script over at its first ``optimize``. Nothing else patches Optuna."""

from __future__ import annotations

import copy
import functools
import inspect
import json
import math
import os
import re
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from ...storage.encoding import store_json
from ...storage.folders import LOG
from ...storage.tables import homes
from ..declaration import Declaration
from ..devices import usable_cpus
from ..errors import Refused
from .staging import Stage, url_of

Callback = Callable[[optuna.Study, FrozenTrial], None]

_OPTIMIZE = inspect.signature(optuna.Study.optimize)
_ASK_AND_TELL = (
    "The script runs its own ask/tell loop, which cannot be spread over workers. Move the loop's "
    "body into a function of the trial that returns the value, and pass it to study.optimize."
)
OWN_PROCESSES = (
    "Optimize cannot be taken over in threads or processes that the script starts. Call it once, "
    "in the script itself, and give their number as --workers."
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """An objective, and what the script's call of ``optimize`` says, if there is one."""

    objective: Callable[[optuna.Trial], Any]
    study: optuna.Study | None = None
    stage: Stage = field(default_factory=Stage)
    n_trials: int | None = None
    timeout: float | None = None
    n_jobs: int = 1
    catch: tuple[type[Exception], ...] = ()
    callbacks: Sequence[Callback] = ()
    gc_after_trial: bool = False

    def declare(self, *, storage_given: bool) -> Declaration:
        if self.study is None:
            return Declaration()
        study, staged = self.study, self.stage.find(self.study)
        added = self.stage.added_trials(study)
        done = sum(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in added)
        endless = self.n_trials is None or self.n_trials >= 2**31
        sampler, pruner = (
            None if part in staged.defaults else type(part).__name__
            for part in (study.sampler, study.pruner)
        )
        return Declaration(
            has_study=True,
            storage=None if storage_given else url_of(staged.storage),
            study=study.study_name if staged.named else None,
            directions=tuple(direction.name.lower() for direction in study.directions),
            sampler=sampler,
            pruner=pruner,
            trials=None if endless else max(math.ceil(self.n_trials or 0), 0) + done,
            timeout=None if self.timeout is None else float(self.timeout),
            workers=usable_cpus() if self.n_jobs < 0 else self.n_jobs if self.n_jobs > 1 else None,
            user_attrs=json.loads(store_json(study.user_attrs)),
            metric_names=tuple(study.metric_names or ()),
            added_trials=tuple(map(_portable, added)),
            asked_to_delete=self.stage.spared_a_database
            or any(name == study.study_name for name, _ in self.stage.deleted),
        )


class Takeover:
    """While this is entered, and until the first ``optimize``, studies are only staged."""

    def __init__(self, work: Callable[[Job | Refused], None]) -> None:
        self.happened = False
        self._work = work
        self._stage = Stage()
        self._originals: list[tuple[object, str, object]] = []
        self._pid = os.getpid()
        self._thread = threading.current_thread()

    @property
    def made_a_study(self) -> bool:
        return bool(self._stage.studies)

    def __enter__(self) -> Takeover:
        for name in ("create_study", "load_study", "delete_study"):
            for module in (optuna, optuna.study):
                self._replace(module, name, getattr(self._stage, name))
        self._replace(optuna.Study, "optimize", self._optimize)
        self._replace(optuna.Study, "ask", lambda *_, **__: self._work(Refused(_ASK_AND_TELL)))
        self._replace(optuna.storages.RDBStorage, "delete_study", self._delete_by_id)
        for name in ("remove", "unlink"):
            self._replace(os, name, functools.partial(self._remove, getattr(os, name)))
        self._replace(shutil, "rmtree", functools.partial(self._remove_tree, shutil.rmtree))
        return self

    def __exit__(self, *error: object) -> None:
        while self._originals:
            setattr(*self._originals.pop())

    def _replace(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        # `from optuna import create_study` keeps this function after the original is put back.
        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (replacement if self._originals else original)(*args, **kwargs)

        self._originals.append((owner, name, original))
        setattr(owner, name, either)

    def _delete_by_id(self, storage: optuna.storages.RDBStorage, study_id: int) -> None:
        name = storage.get_study_name_from_id(study_id)
        self._stage.delete_study(study_name=name, storage=storage)

    def _remove(self, remove: Callable[..., None], path: Any, **options: Any) -> None:
        """``os.remove("study.db")`` is a common way to start afresh, and every worker gets here."""
        if options.get("dir_fd") is None and _is_our_database(path):
            self._stage.spared_a_database = True
        else:
            remove(path, **options)

    def _remove_tree(self, remove: Callable[..., None], path: Any, *args: Any, **more: Any) -> None:
        """So is ``shutil.rmtree("runs")``, which is TensorBoard's usual folder too."""
        if more.get("dir_fd") is None and _holds_a_study(Path(os.fsdecode(path))):
            self._stage.spared_a_database = True
        else:
            remove(path, *args, **more)

    def _optimize(self, *args: Any, **kwargs: Any) -> None:
        given = dict(_OPTIMIZE.bind(*args, **kwargs).arguments)
        if os.getpid() != self._pid or threading.current_thread() is not self._thread:
            self._work(Refused(OWN_PROCESSES))
        self.__exit__()
        self.happened = True
        catch = given.get("catch", ())
        job = Job(
            objective=given["func"],
            study=given["self"],
            stage=self._stage,
            catch=tuple(catch) if isinstance(catch, Iterable) else (catch,),
            callbacks=list(given.get("callbacks") or ()),
            **{
                k: given[k]
                for k in ("n_trials", "timeout", "n_jobs", "gc_after_trial")
                if k in given
            },
        )
        self._work(job)


def _holds_a_study(folder: Path) -> bool:
    for depth in ("", "*/", "*/*/"):
        if any(folder.glob(f"{depth}trial-[0-9]*/{LOG}")):
            return True
        if any(map(_is_our_database, folder.glob(f"{depth}*.[ds][bq]*"))):  # .db, .sqlite3
            return True
    return False


def _is_our_database(path: Any) -> bool:
    file = Path(re.sub(r"-(wal|shm|journal)$", "", os.fsdecode(path))).absolute()
    query = "SELECT 1 FROM sqlite_master WHERE name = ?"
    with suppress(OSError, sqlite3.Error):
        if file.is_file():
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", 60, uri=True)) as database:
                return database.execute(query, [homes.name]).fetchone() is not None
    return False


def _portable(trial: FrozenTrial) -> FrozenTrial:
    """The supervisor cannot unpickle the script's own classes."""
    trial = copy.copy(trial)
    trial.user_attrs = json.loads(store_json(trial.user_attrs))
    trial.system_attrs = json.loads(store_json(trial.system_attrs))
    return trial
