"""Leading every ``Study.optimize`` of an unchanged script to us, and sparing its stored studies."""

from __future__ import annotations

import functools
import inspect
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import optuna

from ...storage.trial_folders import LOG
from ..effects.files import is_our_database
from ..errors import UsageError
from ..gpus import usable_cpus
from ..study.config import RunnerConfig
from ..worker.spec import ObjectiveSpec
from .call_site import caught_around_the_call, is_one_of_several, place_of_call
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
OnCall = Callable[[ObjectiveSpec, RunnerConfig], None]


class Interceptor:
    """While this is entered, studies are only staged until their ``optimize``."""

    current: Interceptor | None = None

    def __init__(
        self, options: RunnerConfig, on_call: OnCall, refuse: Callable[[str], NoReturn]
    ) -> None:
        """``refuse`` must end the process: an exception could be caught by the script."""
        self.options, self.studies, self.calls = options, StagedStudies(), 0
        self._on_call, self._refuse = on_call, refuse
        self._patches = ExitStack()
        self._owner = os.getpid(), threading.current_thread()
        self._is_active = True
        """Not during a call, since a trial may run a study of its own."""

    def __enter__(self) -> Interceptor:
        self._patches.enter_context(patch.object(Interceptor, "current", self))
        for module in (optuna, optuna.study):
            self._replace(module, "create_study", self._create_study)
            for name in ("load_study", "delete_study"):
                self._replace(module, name, lambda _, n=name, **k: getattr(self.studies, n)(**k))
        self._replace(optuna.Study, "optimize", self._optimize)
        self._replace(optuna.Study, "ask", self._ask)
        self._replace(optuna.storages.RDBStorage, "delete_study", self._delete_by_id)
        for owner, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            self._replace(owner, name, self._remove)
        self._replace(os, "mkdir", self._mkdir)
        return self

    def __exit__(self, *error: object) -> None:
        self._is_active = False
        self._patches.close()

    def call(self, spec: ObjectiveSpec, options: RunnerConfig) -> None:
        if (os.getpid(), threading.current_thread()) != self._owner:
            self._refuse(OWN_PROCESSES)
        self.calls, self._is_active = self.calls + 1, False
        try:
            with self.studies.running(spec):
                self._on_call(spec, options)
        except UsageError as error:
            if not spec.has_run:
                self._refuse(str(error))
            raise
        finally:
            self._is_active = True

    def _replace(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        # `from optuna import create_study` keeps this function after the original is put back.
        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            function = functools.partial(replacement, original) if self._is_active else original
            return function(*args, **kwargs)

        self._patches.enter_context(patch.object(owner, name, either))

    def _create_study(self, stock: object, **given: Any) -> optuna.Study:
        study = self.studies.create_study(**given)
        self.studies.find(study).is_one_of_several = is_one_of_several("create_study")
        return study

    def _optimize(self, stock: object, *args: Any, **kwargs: Any) -> None:
        given = _OPTIMIZE.bind(*args, **kwargs).arguments
        count, jobs, catch = given.get("n_trials"), given.get("n_jobs", 1), given.get("catch", ())
        try:
            spec = self.studies.spec_of(given["self"], given["func"], bool(self.options.storage))
        except UsageError as error:
            self._refuse(str(error))
        is_endless, done = count is None or count >= 2**31, spec.script.trials or 0
        spec.script = replace(
            spec.script,
            trials=None if is_endless else max(math.ceil(count or 0), 0) + done,
            timeout=None if given.get("timeout") is None else float(given["timeout"]),
            workers=usable_cpus() if jobs < 0 else jobs if jobs > 1 else None,
            prefers_one_worker=True,
            place=place_of_call(spec.objective),
        )
        spec.catch = tuple(catch) if isinstance(catch, Iterable) else (catch,)
        spec.gc_after_trial = bool(given.get("gc_after_trial"))
        spec.set_callbacks(given.get("callbacks"), caught_around_the_call())
        self.call(spec, self.options)

    def _ask(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.calls:
            self._refuse(_ASK_AND_TELL)
        self.studies.store_the_rest()
        return stock(*args, **kwargs)

    def _delete_by_id(self, stock: Callable[..., None], storage: Any, study_id: int) -> None:
        if self.calls:
            return stock(storage, study_id)
        name = storage.get_study_name_from_id(study_id)
        self.studies.delete_study(study_name=name, storage=storage)

    def _remove(self, stock: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        """``os.remove("study.db")`` is a common way to start afresh, and would lose the study.

        So is ``shutil.rmtree("runs")``, which is TensorBoard's usual folder too.
        """
        is_ours = _holds_a_study if stock.__name__ == "rmtree" else is_our_database
        if not self.calls and options.get("dir_fd") is None and is_ours(Path(os.fsdecode(path))):
            self.studies.spared_a_database = True
        else:
            stock(path, *args, **options)

    def _mkdir(self, stock: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        """The script may make the folder again that it takes for removed."""
        if not (self.studies.spared_a_database and _holds_a_study(Path(os.fsdecode(path)))):
            stock(path, *args, **options)


def _holds_a_study(folder: Path) -> bool:
    for depth in ("", "*/", "*/*/"):
        if any(folder.glob(f"{depth}trial-[0-9]*/{LOG}")):
            return True
        if any(map(is_our_database, folder.glob(f"{depth}*.[ds][bq]*"))):  # .db, .sqlite3
            return True
    return False
