"""Building the sampler and the pruner that a study's settings name."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

from optuna import pruners, samplers
from optuna.exceptions import ExperimentalWarning
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from .. import CurvePruner, CurveSampler
from ..errors import UsageError
from ..script.loader import ScriptError, load_function, user_traceback
from ..script.sampler_seed import reseed_repeatably
from ..script.spec import ObjectiveSpec
from ..study.config import FROM_FACTORY, FROM_SCRIPT, RunnerConfig, StudyConfig, Target
from .messages import Assignment

T = TypeVar("T")

_SAMPLERS: dict[str, Callable[..., BaseSampler]] = {
    "curve": CurveSampler,
    "tpe": samplers.TPESampler,
    "random": samplers.RandomSampler,
    "qmc": samplers.QMCSampler,
    "cmaes": samplers.CmaEsSampler,
    "gp": samplers.GPSampler,
    "brute-force": samplers.BruteForceSampler,
}
_PRUNERS: dict[str, Callable[[], BasePruner]] = {
    "curve": CurvePruner,
    "median": pruners.MedianPruner,
    "hyperband": pruners.HyperbandPruner,
    "halving": pruners.SuccessiveHalvingPruner,
    "none": pruners.NopPruner,
}
_NEEDS = {"cmaes": "cmaes", "gp": "scipy", "qmc": "scipy"}


class SamplerFactory:
    """Made before the study exists, so that a bad choice leaves no study behind."""

    def __init__(self, options: RunnerConfig, spec: ObjectiveSpec) -> None:
        self._options = options
        self._study = spec.study
        if isinstance(options.sampler, Target):
            _call(options.sampler, BaseSampler, options.seed or 0)
        elif options.sampler:
            _check_installed(options.sampler)
        if isinstance(options.pruner, Target):
            _call(options.pruner, BasePruner, options.seed or 0)

    def sampler(self, assignment: Assignment) -> BaseSampler:
        """Built alike in every worker, because a grid's order depends on its seed."""
        settings = assignment.study.settings
        if settings.sampler == FROM_FACTORY and isinstance(self._options.sampler, Target):
            sampler = _call(self._options.sampler, BaseSampler, settings.seed)
        elif settings.sampler.startswith(FROM_SCRIPT) and self._study:
            sampler = self._study.sampler
        else:
            _check_installed(settings.sampler)
            with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
                sampler = _named(_SAMPLERS, settings.sampler)(seed=settings.seed)
        if not (assignment.is_first or isinstance(sampler, CurveSampler)):
            sampler.reseed_rng()
            if settings.sampler.startswith(FROM_SCRIPT):
                reseed_repeatably(
                    sampler, settings.seed, assignment.worker, assignment.predecessors
                )
        return sampler

    def pruner(self, settings: StudyConfig) -> BasePruner:
        if settings.pruner == FROM_FACTORY and isinstance(self._options.pruner, Target):
            return _call(self._options.pruner, BasePruner, settings.seed)
        if settings.pruner.startswith(FROM_SCRIPT) and self._study:
            return self._study.pruner
        return _named(_PRUNERS, settings.pruner)()


def _named(known: dict[str, T], name: str) -> T:
    if name not in known:
        raise UsageError(f"The study uses {name!r}, which this release lacks. Upgrade trialyard.")
    return known[name]


def _check_installed(sampler: str) -> None:
    if sampler in _NEEDS and not find_spec(_NEEDS[sampler]):
        package = _NEEDS[sampler]
        raise UsageError(f"The sampler {sampler!r} needs a package: pip install {package}")


def _call(factory: Target, kind: Callable[..., T], seed: int) -> T:
    """A factory takes no argument, or one named ``seed``."""
    function = load_function(factory)
    try:
        takes_seed = "seed" in inspect.signature(function).parameters
        made: Any = function(seed=seed) if takes_seed else function()
    except Exception as error:
        raise ScriptError(f"{factory.name}() failed.\n{user_traceback(error)}") from None
    if kind not in type(made).__mro__:
        raise UsageError(
            f"{factory.name}() returned a {type(made).__name__}. "
            f"Make it return an instance of Optuna's {kind.__name__}."
        )
    return made  # type: ignore[no-any-return]
