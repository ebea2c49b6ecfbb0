"""A study's best trials, with where their files are."""

from __future__ import annotations

import math
import os
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from optuna import Study
from optuna.trial import FrozenTrial

from ...observers.formatting import values_text
from ...storage import attrs
from ...storage.optuna_private import is_feasible, storage_of
from ...storage.optuna_storage import Storage, database_of
from ...storage.overview import Ranking, rank
from ...storage.rows.trial_rows import read_trials
from ...storage.sql.encoding import name_of
from ...trials.checkpoint.files import Damaged, verify
from ..errors import UsageError
from ..study.locator import StudyLocator

if TYPE_CHECKING:
    import torch

M = TypeVar("M", bound="torch.nn.Module")


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """What ``load_best`` returns: a trial, with the weights that earned its value."""

    number: int
    value: float | list[float] | None
    """A list for several objectives."""
    params: dict[str, Any]
    dir: Path | None
    """The trial's folder."""
    checkpoint: Path | None
    """``None`` if the trial saved no weights, or they are gone, or out of this host's sight."""
    seed: int | None = None
    """The seed that it trained with."""
    feasible: bool = True
    """Whether it meets its constraints. The best trials always do."""
    folds: list[TrialResult] = field(default_factory=list)
    """After ``cross_validate``: each fold, with its own ``value``, ``weights`` and ``load_into``.

    The trial's value is then their mean, and its own weights are the first fold's.
    """

    @cached_property
    def weights(self) -> dict[str, Any]:
        """The state dicts that earned the value, on the CPU, under their ``checkpoint=`` names."""
        if self.checkpoint is None:
            raise FileNotFoundError(
                f"Trial {self.number} has no weights here. It saved none (`fit` does, `observe` "
                "with checkpoint=, and a sweep with `weights:`), it is not among the --keep-best, "
                "or its folder is under another dir=. "
                f"`trialyard replay {self.number}` trains it again."
            )
        import torch

        check_weights(self.checkpoint, self.number)
        try:
            weights: dict[str, Any] = torch.load(self.checkpoint, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(
                f"{self.checkpoint} holds more than tensors. If you trust the program that wrote "
                "it, read it with torch.load(best.checkpoint, weights_only=False)."
            ) from None
        return weights

    def load_into(self, model: M, name: str | None = None) -> M:
        """Give the model the weights that earned the value, and return it.

        Either may have been compiled, or wrapped for parallel training. After
        ``checkpoint="trainable"`` the model must have its frozen weights already. Where several
        saved states fit it, this takes the one that was validated, or else asks for its ``name``.
        """
        from ...trials.checkpoint.best_weights import load_into

        load_into(model, self.weights, name)
        return model


def load_best(
    study: str | Study | None = None,
    *,
    dir: str | os.PathLike[str] = "runs",
    storage: str | None = None,
    trial: int | None = None,
) -> TrialResult:
    """The best complete trial that meets its constraints, as a ``TrialResult``.

    ::

        best = trialyard.load_best()
        model = best.load_into(make_model(best.params["width"]))

    Args:
        study: Its name, or what ``optimize`` has returned. That gives the storage, but not ``dir``.
        dir, storage: As the commands' ``--dir`` and ``--storage``.
        trial: This trial instead, such as one of the Pareto front that ``load_results`` lists.

    Raises:
        LookupError: There is no such study or trial, or no single best one.
    """
    with located(study, dir, storage) as locator:
        return result_of(locator, chosen_trial(locator, trial, how="with trial="))


@contextmanager
def located(
    study: str | Study | None, dir: str | os.PathLike[str], storage: str | None
) -> Iterator[StudyLocator]:
    """Finds a study as the commands do, with errors that name arguments in place of flags."""
    if isinstance(study, Study):
        if isinstance(own := storage_of(study), Storage):
            storage = storage or database_of(own).url.render_as_string(hide_password=False)
        study = study.study_name
    storage = storage or os.environ.get("TRIALYARD_STORAGE") or None
    locator = StudyLocator(root=Path(dir).expanduser().absolute(), storage=storage, study=study)
    try:
        with closing(locator.opened):
            yield locator
    except UsageError as error:
        raise LookupError(re.sub(r"--(dir|storage|study)\b", r"\1=", str(error))) from None


def chosen_trial(locator: StudyLocator, number: int | None, *, how: str) -> FrozenTrial:
    """That trial, or else the best. ``how`` tells the user how to name one."""
    if number is None and (number := handed_over(locator)) is None:
        front = ranking_of(locator).best
        if len(shown := read_ranked(locator, front[:20])) > 1:
            raise UsageError(
                f"Study {locator.key.name!r} has several objectives, and trials "
                f"{', '.join(str(trial.number) for trial in shown)}{', ...' * (len(front) > 20)} "
                f"are its Pareto front. Choose one {how}."
                + "".join(f"\n  Trial {t.number}: {values_text(t.values, 6)}" for t in shown)
            )
        number = shown[0].number
    return locator.opened.get_trial(locator.trial_id(number))


def handed_over(locator: StudyLocator) -> int | None:
    """In a folder from ``best --out``: the trial that it was written for, which counts as best.

    That ends once the study has gone on there.
    """
    storage, study_id = locator.opened, locator.key.study_id
    number, trials = storage.get_study_system_attrs(study_id).get(attrs.HANDED_OVER, (None, None))
    return number if trials and trials == storage.get_n_trials(study_id) else None


def ranking_of(locator: StudyLocator) -> Ranking:
    ranking = locator.read(lambda session: rank(session, locator.key.study_id))
    if not ranking.best:
        why = "meets its constraints" if ranking.infeasible else "is complete"
        raise UsageError(
            f"No trial of study {locator.key.name!r} {why} yet. "
            "`trialyard status` shows how it goes."
        )
    return ranking


def read_ranked(locator: StudyLocator, trial_ids: Sequence[int]) -> list[FrozenTrial]:
    return locator.read(lambda session: read_trials(session, trial_ids, curves=False))


def result_of(locator: StudyLocator, trial: FrozenTrial) -> TrialResult:
    def file(stored: object) -> Path | None:
        path = locator.within_root(stored)
        return path if path and path.is_file() else None

    noted = trial.user_attrs
    result = TrialResult(
        number=trial.number,
        value=one_or_several(trial.values or ()),
        params=trial.params,
        dir=locator.within_root(noted.get(attrs.DIR)),
        checkpoint=file(noted.get(attrs.CHECKPOINT)),
        seed=noted.get(attrs.SEED),
        feasible=is_feasible(trial),
    )
    saved = dict(enumerate(noted.get(attrs.FOLD_CHECKPOINTS, ())))
    folds = [
        replace(result, value=float(value), checkpoint=file(saved.get(fold)))
        for fold, value in enumerate(noted.get(attrs.FOLD_VALUES, ()))
    ]
    return replace(result, folds=folds)


def check_weights(path: Path, number: int) -> None:
    """``torch.load`` would hand out damaged tensors. A command's own format can't be checked."""
    try:
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                verify(path)
    except Damaged as error:
        raise OSError(
            f"The weights of trial {number} are damaged: {error}. "
            f"`trialyard replay {number}` trains it again."
        ) from None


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
    return value if isinstance(value, str | int | float | None) else name_of(value) or value
