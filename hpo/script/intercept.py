"""Leading every ``Study.optimize`` of an unchanged script to us, and sparing its stored studies."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import math
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn
from unittest.mock import patch

import optuna

from ...storage.trial_folders import LOG
from ...trials.introspection import is_users
from ...trials.syntax import calls_in, is_loop, parse
from ..effects.files import is_our_database
from ..errors import UsageError
from ..gpus import usable_cpus
from ..study.config import RunnerConfig
from ..worker.spec import ObjectiveSpec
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
_parse_once = functools.lru_cache(maxsize=32)(parse)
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


# What the user's code around the call says.


def caught_around_the_call() -> tuple[type[BaseException], ...]:
    """The classes that an enclosing ``except`` names, apart from those that match any error."""
    found: list[Any] = []
    for frame, _, enclosing in _users_frames():
        for node in enclosing:
            if isinstance(node, ast.Try) and frame.f_lineno <= (node.body[-1].end_lineno or 0):
                for kinds in filter(None, (handler.type for handler in node.handlers)):
                    with suppress(Exception):
                        value = eval(ast.unparse(kinds), frame.f_globals, dict(frame.f_locals))
                        found += value if isinstance(value, tuple) else [value]
    is_error = (k for k in found if isinstance(k, type) and issubclass(k, BaseException))
    return tuple(kind for kind in is_error if kind not in (Exception, BaseException))


def is_one_of_several(function: str) -> bool:
    """Whether the call of this function lies in a loop, or the script has more such calls."""
    for frame, tree, enclosing in _users_frames():
        calls = calls_in(tree)
        is_repeated = calls.count(function) > 1 or calls.count(frame.f_code.co_name) > 1
        if is_repeated or any(map(is_loop, enclosing)):
            return True
    return False


def _users_frames() -> Iterator[tuple[FrameType, ast.AST, list[ast.AST]]]:
    """With each, its file's tree, and the nodes of its own function that enclose its line."""
    for frame, line in traceback.walk_stack(sys._getframe()):  # noqa: SLF001
        lines = linecache.getlines(frame.f_code.co_filename) if is_users(frame.f_globals) else []
        if lines and (tree := _parse_once("".join(lines))):
            nodes = (node for node in ast.walk(tree) if hasattr(node, "end_lineno"))
            first = frame.f_code.co_firstlineno
            yield frame, tree, [n for n in nodes if first <= n.lineno <= line <= n.end_lineno]  # type: ignore[attr-defined]
