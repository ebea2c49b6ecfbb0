"""Intercepting an unchanged Optuna script's first call of ``optimize``."""

from __future__ import annotations

import functools
import inspect
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import optuna

from ..errors import UsageError
from .delete_guard import holds_a_study, is_our_database
from .spec import ObjectiveSpec
from .staged_studies import StagedStudies

_OPTIMIZE = inspect.signature(optuna.Study.optimize)
_ASK_AND_TELL = (
    "The script runs its own ask/tell loop, which cannot be spread over workers. Move the loop's "
    "body into a function of the trial that returns the value, and pass it to study.optimize."
)
OWN_PROCESSES = (
    "Optimize cannot be taken over in threads or processes that the script starts. Call it once, "
    "in the script itself, and give their number as --workers."
)


class Interceptor:
    """While this is entered, and until the first ``optimize``, studies are only staged."""

    def __init__(self, work: Callable[[ObjectiveSpec | UsageError], None]) -> None:
        self.intercepted = False
        self._work = work
        self._staged_studies = StagedStudies()
        self._originals: list[tuple[object, str, object]] = []
        self._pid = os.getpid()
        self._thread = threading.current_thread()

    @property
    def made_a_study(self) -> bool:
        return bool(self._staged_studies.studies)

    def __enter__(self) -> Interceptor:
        for name in ("create_study", "load_study", "delete_study"):
            for module in (optuna, optuna.study):
                self._replace(module, name, getattr(self._staged_studies, name))
        self._replace(optuna.Study, "optimize", self._optimize)
        self._replace(optuna.Study, "ask", lambda *_, **__: self._work(UsageError(_ASK_AND_TELL)))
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
        self._staged_studies.delete_study(study_name=name, storage=storage)

    def _remove(self, remove: Callable[..., None], path: Any, **options: Any) -> None:
        """``os.remove("study.db")`` is a common way to start afresh, and every worker gets here."""
        if options.get("dir_fd") is None and is_our_database(path):
            self._staged_studies.spared_a_database = True
        else:
            remove(path, **options)

    def _remove_tree(self, remove: Callable[..., None], path: Any, *args: Any, **more: Any) -> None:
        """So is ``shutil.rmtree("runs")``, which is TensorBoard's usual folder too."""
        if more.get("dir_fd") is None and holds_a_study(Path(os.fsdecode(path))):
            self._staged_studies.spared_a_database = True
        else:
            remove(path, *args, **more)

    def _optimize(self, *args: Any, **kwargs: Any) -> None:
        given = dict(_OPTIMIZE.bind(*args, **kwargs).arguments)
        if os.getpid() != self._pid or threading.current_thread() is not self._thread:
            self._work(UsageError(OWN_PROCESSES))
        self.__exit__()
        self.intercepted = True
        catch = given.get("catch", ())
        spec = ObjectiveSpec(
            objective=given["func"],
            study=given["self"],
            staged_studies=self._staged_studies,
            catch=tuple(catch) if isinstance(catch, Iterable) else (catch,),
            callbacks=list(given.get("callbacks") or ()),
            **{
                k: given[k]
                for k in ("n_trials", "timeout", "n_jobs", "gc_after_trial")
                if k in given
            },
        )
        self._work(spec)
