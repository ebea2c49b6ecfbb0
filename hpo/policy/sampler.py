"""The default sampler."""

from __future__ import annotations

import hashlib
import math
import secrets
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial

from ...storage.optuna_private import FIXED_PARAMS
from .curves import Floats
from .gaussian_process import Model, horizon_of, model_of
from .history import History, read_history
from .pruner import age_of, maturity, max_epochs_of
from .search_space import SearchSpace

STARTUP = 5  # Curves needed before the model is asked.

# Few candidates, most of them from anywhere: a thorough search of the model gets stuck.
ANYWHERE = 24
NEARBY = 4
CENTRES = 3  # The best trials, which the nearby candidates are drawn around.
WIDTH = 0.3
REDRAW = 0.25

OPTIMISM = 0.55  # In deviations,
OPTIMISM_GROWTH = 0.18  # and its rise with the study's maturity.
EDGE = 0.15  # People put a range around the values they believe in.

# Some trials refine instead: all their candidates lie close to the best trials.
REFINING = 1 / 3  # Their greatest share,
REFINING_AGES = (30, 70)  # which is reached between these ages,
REFINING_PATIENCE = 30  # and is halved after this many trials without a new best.
CLOSE = 24
CLOSE_WIDTH = 0.14  # At 50 trials. It shrinks with the square root of their number.


class CurveSampler(BaseSampler):
    """Proposes parameters with a model of every trial's learning curve, pruned or not.

    A proposal depends only on the seed, the trial's number and the study's other trials, so every
    worker can be given the same seed, and a restart changes nothing. With no curves, several
    objectives or constraints, the proposals are those of Optuna's TPE.

    Example:
        >>> import optuna
        >>> from trialyard.hpo import CurvePruner, CurveSampler
        >>> study = optuna.create_study(sampler=CurveSampler(seed=0), pruner=CurvePruner())

    Args:
        seed: Any integer, or None for a different study each time.
    """

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and not isinstance(seed, int | np.integer):
            raise TypeError(f"seed must be an integer or None, not {seed!r}.")
        self._seed = secrets.randbits(64) if seed is None else int(seed)

    def reseed_rng(self) -> None:
        """Do nothing: each trial already has random numbers of its own."""

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        if (fitted := _fit(study, trial)) is None:
            return TPESampler().infer_relative_search_space(study, trial)
        return {name: axis.distribution for name, axis in fitted[1].space.axes.items()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        seed = self._seed_for(trial, None)
        if (fitted := _fit(study, trial)) is None:
            return TPESampler(seed=seed % 2**32).sample_relative(study, trial, search_space)
        fixed = trial.system_attrs.get(FIXED_PARAMS, {})
        history, model = fitted
        refine = _is_refinement(trial.number, history, age_of(study, history, study.pruner))
        params = _propose(history, model, fixed, refine, np.random.default_rng(seed))
        return {name: value for name, value in params.items() if name in search_space}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        tpe = TPESampler(seed=self._seed_for(trial, param_name) % 2**32)
        return tpe.sample_independent(study, trial, param_name, param_distribution)

    def _seed_for(self, trial: FrozenTrial, name: str | None) -> int:
        # By name, so that a draw is the same whichever parameters an earlier attempt has stored.
        key = repr((self._seed, trial.number, name)).encode()
        return int.from_bytes(hashlib.sha256(key).digest()[:16])


def _fit(study: Study, trial: FrozenTrial) -> tuple[History, Model] | None:
    """None where TPE is to decide."""
    if len(study.directions) > 1:
        return None
    history = read_history(study, trial)
    curves = [record.epochs for record in history.records if record.epochs]
    if history.constrained or len(curves) < STARTUP:
        return None
    if all(len(epochs) == 1 for epochs in curves) and history.best:
        return None  # One report and a result make no curve.
    return history, model_of(history, horizon_of(history, max_epochs_of(study.pruner)))


def _is_refinement(number: int, history: History, age: int) -> bool:
    if not history.best:
        return False
    since_best = max(number - history.best[0].trial.number, 0)
    share = np.interp(age, REFINING_AGES, (0, REFINING)) / (1 + since_best / REFINING_PATIENCE)
    return bool((number + 1) * 0.7548776662 % 1 < share)  # More even than chance would be.


def _propose(
    history: History, model: Model, fixed: dict[str, Any], refine: bool, rng: np.random.Generator
) -> dict[str, Any]:
    space, trials = model.space, history.trials + 1
    best = model.best_points[:CENTRES]
    if refine:
        width = CLOSE_WIDTH * math.sqrt(50 / trials)
        candidates = space.near(rng, rng.choice(best, CLOSE), width, redraw=0)
    else:
        nearby = space.near(rng, rng.choice(best, NEARBY), WIDTH, REDRAW)
        candidates = np.vstack([space.uniform(rng, ANYWHERE), nearby])
    if fixed:
        given = space.place([fixed])
        candidates = np.where(np.isnan(given), candidates, given)
    points = space.as_run(candidates)

    mean, deviation = model.predict(points)
    hope = mean - OPTIMISM * deviation
    if not refine:
        off_centre = np.nansum(12 * (points[:, space.choices == 0] - 0.5) ** 2 - 1, axis=1)
        hope += EDGE * off_centre / math.sqrt(model.dimensions)
        hope -= OPTIMISM_GROWTH * maturity(trials) * deviation
    for row in hope.argsort(kind="stable"):
        if not _was_tried(points[row], history, model.space):
            return space.params(candidates[row])
    if refine:
        return _propose(history, model, fixed, False, rng)
    return space.params(candidates[hope.argmin()])


def _was_tried(point: Floats, history: History, space: SearchSpace) -> bool:
    smooth = [getattr(axis.distribution, "step", 1) is None for axis in space.axes.values()]
    if not np.isnan(point[smooth]).all():
        return False  # It has a continuous parameter, drawn just now.

    def tried() -> set[bytes]:
        return {_key(one) for one in space.place([r.trial.params for r in history.records])}

    return _key(point) in history.memo(("tried", space), tried)


def _key(point: Floats) -> bytes:
    return np.nan_to_num(point, nan=-1).round(9).tobytes()
