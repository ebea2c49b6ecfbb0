"""A study's best trials, with where their files are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from ..storage import attrs
from ..storage.ranking import rank
from ..storage.trial_reads import read_trials
from .errors import Refused
from .place import Place


@dataclass(frozen=True, kw_only=True)
class Result:
    number: int
    value: float | list[float] | None
    """A list for several objectives."""
    params: dict[str, Any]
    dir: Path | None
    checkpoint: Path | None
    """``None`` if the trial saved no weights, or they are gone, or out of this host's sight."""


def best_results(place: Place, top: int | None = None) -> list[Result]:
    """The best trial or the Pareto front; with ``top``, that many, best first."""
    ranking = place.read(lambda session: rank(session, place.key.study_id))
    if not ranking.best:
        why = "meets its constraints" if ranking.infeasible else "is complete"
        raise Refused(
            f"No trial of study {place.key.name!r} {why} yet. `trialyard status` shows how it goes."
        )
    ids = ranking.best if top is None else [*ranking.best, *ranking.others][:top]
    found = place.read(lambda session: read_trials(session, ids, curves=False))
    by_id = {trial._trial_id: trial for trial in found}
    return [result_of(place, by_id[trial_id]) for trial_id in ids]


def result_of(place: Place, trial: FrozenTrial) -> Result:
    checkpoint = place.within_root(trial.user_attrs.get(attrs.CHECKPOINT))
    return Result(
        number=trial.number,
        value=one_or_several(trial.values or ()),
        params=trial.params,
        dir=place.within_root(trial.user_attrs.get(attrs.DIR)),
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
