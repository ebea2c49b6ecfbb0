"""What the loop asks of its Optuna trial, and reports to it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

from ..storage import attrs
from .context import current_host
from .early_stopping import Direction


@dataclass
class _Calls:
    folders: list[Path] = field(default_factory=list)
    has_primary: bool = False


_calls: WeakKeyDictionary[Any, _Calls] = WeakKeyDictionary()


class TrialReporter:
    """Only a live trial is told anything, and only by its first run, the primary one."""

    def __init__(self, trial: Any) -> None:
        if trial is not None and not (hasattr(trial, "params") and hasattr(trial, "report")):
            raise TypeError(
                f"The first argument must be an Optuna trial or None, not a {type(trial).__name__}."
            )
        if type(trial).__name__ == "TorchDistributedTrial":
            raise TypeError(
                "A TorchDistributedTrial could neither report nor be pruned here. Pass the trial "
                "itself, and start the ranks with `trialyard run --nproc-per-trial N`."
            )
        self._trial = trial
        self._study: Any = getattr(trial, "study", None)
        self._calls = _Calls() if self._study is None else _calls.setdefault(trial, _Calls())
        self.is_primary = self._study is not None and not self._calls.has_primary
        self.has_curve = self.is_primary and len(self._directions()) == 1
        self._told: dict[str, Any] = {}

    @property
    def number(self) -> int | None:
        return getattr(self._trial, "number", None)

    @property
    def study_name(self) -> str | None:
        return getattr(self._study, "study_name", None)

    @property
    def folders(self) -> list[Path]:
        """Those of the trial's calls so far."""
        return self._calls.folders

    @property
    def params(self) -> dict[str, Any]:
        return {} if self._trial is None else dict(self._trial.params)

    @property
    def has_row(self) -> bool:
        """Whether this call's folder is the trial's row in the HParams tab."""
        return self._trial is not None and not self._calls.folders

    def direction(self, given: Direction | None, *, is_loss: bool = False) -> Direction:
        directions = self._directions()
        if self.has_curve and given in ("minimize", "maximize") and given != directions[0]:
            raise ValueError(
                f"direction={given!r}, but the study's is {directions[0]!r}, and its pruner reads "
                "the reported values that way. Drop direction=, and report what the study tunes."
            )
        if given is not None:
            return given
        if len(directions) == 1:
            return directions[0]
        is_replay = self._study is None and self._trial is not None
        if is_replay and (stored := self._trial.user_attrs.get(attrs.DIRECTION)):
            return cast(Direction, stored)
        if is_loss:
            return "minimize"
        if len(set(directions)) == 1:
            return directions[0]
        why = "The study has several objectives" if directions else "There is no study to ask"
        raise ValueError(
            f"{why}, so say which way the reported value improves: "
            "direction='minimize' or direction='maximize'."
        )

    def begin(self, folder: Path, metric_name: str) -> None:
        self._calls.folders.append(folder)
        self._calls.has_primary = True
        if self.has_curve and not self._study.metric_names:
            with warnings.catch_warnings(action="ignore"):  # Optuna calls it experimental.
                self._study.set_metric_names([metric_name])

    def release_primary(self) -> None:
        """Let the next call be the primary one, as after a retry with a smaller batch."""
        if self.is_primary:
            self._calls.has_primary = False

    def set_attrs(self, values: Mapping[str, Any]) -> None:
        """Set the attributes that are known and have changed."""
        if not self.is_primary:
            return
        for key, value in values.items():
            unknown = value is None or (isinstance(value, float) and not math.isfinite(value))
            if not unknown and self._told.get(key) != value:
                self._trial.set_user_attr(key, value)
                self._told[key] = value

    def report(self, curve: Iterable[tuple[int, float]]) -> None:
        if self.has_curve:
            for epoch, value in curve:
                self._trial.report(value, epoch)

    def should_prune(self) -> bool:
        if (host := current_host()) is None:
            return bool(self._trial.should_prune())
        host.is_asking_pruner = True
        try:
            return bool(self._trial.should_prune())
        finally:
            host.is_asking_pruner = False

    @property
    def is_live(self) -> bool:
        return self._study is not None

    def _directions(self) -> list[Direction]:
        directions = [] if self._study is None else self._study.directions
        return [cast(Direction, direction.name.lower()) for direction in directions]
