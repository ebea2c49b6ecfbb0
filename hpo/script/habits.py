"""Watching a script's trials for habits that would give another result here than under python."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial

from ...observers.formatting import escape_controls
from ...trials.result import BadResult, checked_values, is_pruning
from ..worker.messages import Condition, Notice
from .attribute_types import type_warning
from .kept_state import KeptState, TrialFacts
from .setup_files import SetUpFiles
from .spec import ObjectiveSpec
from .trial_files import TrialFiles
from .user_code import is_users_file, users_stack
from .variables import codes_of
from .written_files import shown

# Past its first trials, a worker compares variables only while that takes this share of its time.
_ALWAYS_COMPARED = 20
_SHARE_OF_TIME = 0.01
_MOST_WARNINGS = 12
_METHODS = ("before_trial", "sample_relative", "sample_independent", "after_trial", "prune")
_ARCHIVES = (".gz", ".bz2", ".xz", ".zip", ".tar")

logger = logging.getLogger(__name__)


class ScriptHabits:
    """Made within the script's call of ``optimize``."""

    def __init__(
        self,
        spec: ObjectiveSpec,
        setup: SetUpFiles,
        study_folder: Path,
        devices: Mapping[str, str | None],
        send: Callable[[Notice], None],
    ) -> None:
        """``devices`` has ``CUDA_VISIBLE_DEVICES`` and its kin from before the script began."""
        self._spec, self._devices, self._send = spec, devices, send
        self._said: set[str] = set()
        self._stack = users_stack()
        self._state = KeptState([spec.objective, *_own_methods(spec)], spec.callbacks, self._stack)
        self._files = TrialFiles(study_folder, setup, self._warn)
        self._began, self._seconds_spent, self._trials = time.monotonic(), 0.0, 0
        self._is_comparing = self._has_failed = False
        for warning in setup.warnings:
            self._warn(warning)
        for path in setup.handles.values():
            if path.suffix in _ARCHIVES:
                self._warn(
                    f"Warning: the script holds {shown(path)} open, but this study's trials run in "
                    "several processes, whose writes would make it unreadable. Write a plain "
                    "file, and compress it after optimize.",
                    Condition.SEVERAL_PROCESSES,
                )
        self._check_devices()
        for key, value in spec.study.user_attrs.items() if spec.study else ():
            self.check_attribute(key, value)

    def call_objective(self, trial: optuna.Trial) -> Any:
        with self._checking():
            self._trials += 1
            allowed = _SHARE_OF_TIME * (time.monotonic() - self._began)
            was_comparing = self._is_comparing
            self._is_comparing = self._trials <= _ALWAYS_COMPARED or self._seconds_spent < allowed
            if self._is_comparing and not was_comparing:
                self._state.remember()
            self._files.begin_objective()
        result = None
        try:
            result = self._spec.objective(trial)
            return result
        except Exception as error:
            with self._checking():
                self._check_error(error)
            raise
        finally:
            with self._checking():
                self._files.end_objective(trial.number)
                self._check_devices()
                values = []
                with suppress(BadResult):
                    values = checked_values(result, len(trial.study.directions))
                self._check_state(trial, values, by_callback=False)

    def before_callbacks(self) -> None:
        if self._spec.callbacks:
            self._files.begin_callbacks()

    def after_callbacks(self, trial: FrozenTrial) -> None:
        if self._spec.callbacks:
            with self._checking():
                self._files.end_callbacks(trial.number)
                self._check_state(trial, trial.values or (), by_callback=True)

    def end_trial(self) -> None:
        with self._checking():
            self._files.end_trial()

    def check_attribute(self, key: str, value: Any) -> None:
        if self._spec.is_in_memory:
            with self._checking():
                if warning := type_warning(key, value):
                    self._warn(warning)

    def _check_state(
        self, trial: optuna.Trial | FrozenTrial, values: Sequence[float], *, by_callback: bool
    ) -> None:
        if not self._is_comparing:
            return
        facts = TrialFacts(number=trial.number, params=trial.params, values=values)
        for name in self._state.changed(facts, by_callback=by_callback):
            self._warn(
                f"Warning: the script keeps state in `{name}`, but this study's trials run in "
                "several processes, and each has its own copy. Make what a trial changes inside "
                "the objective. Keep results with trial.set_user_attr, and work from study.trials "
                "or study.best_trial.",
                Condition.SEVERAL_PROCESSES,
            )

    def _check_devices(self) -> None:
        for name, before in self._devices.items():
            if os.environ.get(name) not in (before, "", "-1"):  # The last two choose the CPU.
                self._warn(
                    f"Warning: the script overwrites {name}, by which each worker gets a GPU of "
                    "its own, so workers may crowd onto one. Remove that line, and choose the "
                    "GPUs with --gpus.",
                    Condition.SEVERAL_WORKERS,
                )

    def _check_error(self, error: Exception) -> None:
        if is_pruning(error) or isinstance(error, self._spec.catch) or not self._stack:
            return
        if self._state.source.caught_around(self._stack) & {
            kind.__name__ for kind in type(error).__mro__
        }:
            self._warn(
                f"Warning: the objective raised {type(error).__name__}, which the script catches "
                "around optimize. Here it fails only its trial, and the study goes on. To end "
                "the study, call trial.study.stop(), or raise from a callback."
            )

    def _warn(self, text: str, only_if: Condition | None = None) -> None:
        if text not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(text)
            self._send(Notice(escape_controls(text), only_if))

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """A check that fails must not cost the trial."""
        began = time.monotonic()
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                logger.warning("A check of the script's habits failed: %r", error)
            self._has_failed = True
        finally:
            self._seconds_spent += time.monotonic() - began


def _own_methods(spec: ObjectiveSpec) -> list[object]:
    """Those that the user has written for a sampler or a pruner. Each trial runs them too."""
    parts = (spec.study.sampler, spec.study.pruner) if spec.study else ()
    methods = (getattr(part, name) for part in parts for name in _METHODS if hasattr(part, name))
    return [m for m in methods if any(is_users_file(code.co_filename) for code in codes_of(m))]
