"""Running a study: the commands, the supervisor and its workers, the sampler and pruner."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .policy.pruner import CurvePruner
    from .policy.sampler import CurveSampler

__all__ = ["CurvePruner", "CurveSampler"]

# Names load on first use, so that `--help` imports neither Optuna nor NumPy.
_LAZY = {"CurvePruner": ".policy.pruner", "CurveSampler": ".policy.sampler"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _LAZY:
            return getattr(_import_module(_LAZY[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
