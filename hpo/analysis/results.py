"""A study's best trials, with where their files are."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from optuna.trial import FrozenTrial

from ...storage import attrs
from ...storage.overview import rank
from ...storage.rows.trial_rows import read_in_order
from ..errors import UsageError
from ..study.locator import StudyLocator

if TYPE_CHECKING:
    import torch

M = TypeVar("M", bound="torch.nn.Module")


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    number: int
    value: float | list[float] | None
    """A list for several objectives."""
    params: dict[str, Any]
    dir: Path | None
    checkpoint: Path | None
    """``None`` if the trial saved no weights, or they are gone, or out of this host's sight."""

    @cached_property
    def weights(self) -> dict[str, Any]:
        """The best epoch's state dicts, on the CPU, under their ``checkpoint=`` names."""
        if self.checkpoint is None:
            raise FileNotFoundError(
                f"Trial {self.number} has no weights here. It saved none (`fit` does, and "
                "`observe` with checkpoint=), it is not among the --keep-best, or its folder is "
                f"under another dir=. `trialyard replay FILE {self.number}` trains it again."
            )
        import torch

        weights: dict[str, Any] = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        return weights

    def load_into(self, model: M) -> M:
        """Give the model the best epoch's weights, and return it.

        Either may have been compiled, or wrapped for parallel training. After
        ``checkpoint="trainable"`` the model must have its frozen weights already.
        """
        from ...trials.checkpoint.load_into import load_into

        load_into(model, self.weights)
        return model


def load_best(
    study: str | None = None,
    *,
    dir: str | os.PathLike[str] = "runs",
    storage: str | None = None,
    trial: int | None = None,
) -> TrialResult:
    """The best trial: its ``number``, ``value``, ``params``, ``dir``, ``checkpoint``, ``weights``.

    ::

        best = trialyard.load_best()
        model = best.load_into(make_model(best.params["width"]))

    Args:
        study, dir, storage: As the commands' ``--study``, ``--dir`` and ``--storage``.
        trial: This trial instead, such as one of a Pareto front.

    Raises:
        LookupError: There is no such study or trial, or no single best one.
    """
    storage = storage or os.environ.get("TRIALYARD_STORAGE") or None
    locator = StudyLocator(root=Path(dir).expanduser().absolute(), storage=storage, study=study)
    try:
        with closing(locator.opened):
            return result_of(locator, chosen_trial(locator, trial, how="with trial="))
    except UsageError as error:
        raise LookupError(re.sub(r"--(dir|storage|study)\b", r"\1=", str(error))) from None


def chosen_trial(locator: StudyLocator, number: int | None, *, how: str) -> FrozenTrial:
    """That trial, or else the best. ``how`` tells the user how to name one."""
    if number is None:
        front = [result.number for result in best_results(locator)]
        if len(front) > 1:
            listed = ", ".join(map(str, front[:20])) + (", ..." if len(front) > 20 else "")
            raise UsageError(
                f"Study {locator.key.name!r} has several objectives, and trials {listed} are its "
                f"Pareto front. Choose one {how}."
            )
        number = front[0]
    return locator.opened.get_trial(locator.trial_id(number))


def best_results(locator: StudyLocator, top: int | None = None) -> list[TrialResult]:
    """The best trial or the Pareto front; with ``top``, that many, best first."""
    ranking = locator.read(lambda session: rank(session, locator.key.study_id))
    if not ranking.best:
        why = "meets its constraints" if ranking.infeasible else "is complete"
        raise UsageError(
            f"No trial of study {locator.key.name!r} {why} yet. "
            "`trialyard status` shows how it goes."
        )
    ids = ranking.best if top is None else [*ranking.best, *ranking.others][:top]
    found = locator.read(lambda session: read_in_order(session, ids, curves=False))
    return [result_of(locator, trial) for trial in found]


def result_of(locator: StudyLocator, trial: FrozenTrial) -> TrialResult:
    checkpoint = locator.within_root(trial.user_attrs.get(attrs.CHECKPOINT))
    return TrialResult(
        number=trial.number,
        value=one_or_several(trial.values or ()),
        params=trial.params,
        dir=locator.within_root(trial.user_attrs.get(attrs.DIR)),
        checkpoint=checkpoint if checkpoint and checkpoint.is_file() else None,
    )


def one_or_several(values: Sequence[float]) -> float | list[float] | None:
    return values[0] if len(values) == 1 else list(values) or None


def finite(value: Any) -> Any:
    """Ready for JSON, which has no NaN or infinity: they become text that ``float`` reads."""
    if isinstance(value, Mapping):
        return {key: finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [finite(part) for part in value]
    if isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
