"""Building the sampler and the pruner that a study's settings name."""

from __future__ import annotations

import hashlib
import inspect
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

from optuna import Study, pruners, samplers
from optuna.exceptions import ExperimentalWarning
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from ...storage.optuna_private import generators_of, seeds_of
from .. import CurvePruner, CurveSampler
from ..errors import ScriptError, UsageError, user_traceback
from ..study.config import FROM_FACTORY, FROM_SCRIPT, RunnerConfig, StudyConfig, Target
from .messages import Assignment
from .spec import ObjectiveSpec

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
_factories: dict[Target, Callable[..., Any]] = {}
_NEEDS = {"cmaes": "cmaes", "gp": "scipy", "qmc": "scipy"}


def check_choices(options: RunnerConfig, load: Callable[[Target], Any]) -> None:
    """Before the study exists, so that a bad choice leaves no study behind."""
    for choice, kind in ((options.sampler, BaseSampler), (options.pruner, BasePruner)):
        if isinstance(choice, Target):
            _factories[choice] = load(choice)
            _call(choice, kind, options.seed or 0)
        elif choice and kind is BaseSampler:
            _check_installed(choice)


def choose(
    spec: ObjectiveSpec, options: RunnerConfig, settings: StudyConfig
) -> tuple[BaseSampler, BasePruner]:
    """Built once for all workers, because a grid's order depends on its seed."""
    if settings.sampler == FROM_FACTORY and isinstance(options.sampler, Target):
        sampler = _call(options.sampler, BaseSampler, settings.seed)
    elif settings.sampler.startswith(FROM_SCRIPT) and spec.sampler:
        sampler = spec.sampler
    else:
        _check_installed(settings.sampler)
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            sampler = _named(_SAMPLERS, settings.sampler)(seed=settings.seed)
    if settings.pruner == FROM_FACTORY and isinstance(options.pruner, Target):
        return sampler, _call(options.pruner, BasePruner, settings.seed)
    if settings.pruner.startswith(FROM_SCRIPT) and spec.pruner:
        return sampler, spec.pruner
    return sampler, _named(_PRUNERS, settings.pruner)()


def set_sampler_and_pruner(study: Study, spec: ObjectiveSpec, assignment: Assignment) -> None:
    """Each worker but the study's first gets other random numbers."""
    assert spec.sampler and spec.pruner
    study.sampler, study.pruner, settings = spec.sampler, spec.pruner, assignment.study.settings
    if assignment.keeps_seed or isinstance(study.sampler, CurveSampler):
        return
    study.sampler.reseed_rng()
    source = [settings.seed, assignment.worker, assignment.predecessors]
    for index, generator in enumerate(generators_of(study.sampler)):
        generator.seed(_number([*source, index]))


def seed_from(sampler: BaseSampler) -> int | None:
    """A seed for the study, and so for its trials, that follows from the sampler's own."""
    states = [generator.get_state(legacy=False)["state"] for generator in generators_of(sampler)]
    found = [*seeds_of(sampler), *((state["key"].tobytes(), state["pos"]) for state in states)]
    return _number(found) if found else None


def _number(source: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:4], "big") >> 1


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
    function = _factories[factory]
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
