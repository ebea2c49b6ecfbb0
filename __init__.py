"""A trial runner for people who tune PyTorch models with Optuna."""

import os as _os
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trialyard.hpo.analysis.export import load_results
    from trialyard.hpo.analysis.results import load_best
    from trialyard.hpo.errors import StudyFailed, UsageError
    from trialyard.hpo.optimize import optimize
    from trialyard.observers import Observer, Progress
    from trialyard.trials.command import run_command
    from trialyard.trials.folds import cross_validate
    from trialyard.trials.integrations.lightning import fit_lightning
    from trialyard.trials.integrations.transformers import fit_transformers
    from trialyard.trials.objectives import set_objective
    from trialyard.trials.paths import trial_dir
    from trialyard.trials.run import Run
    from trialyard.trials.run_factory import observe
    from trialyard.trials.seeding import set_seed
    from trialyard.trials.supervised.evaluation import evaluate
    from trialyard.trials.supervised.train import fit

__all__ = [
    "Observer",
    "Progress",
    "Run",
    "StudyFailed",
    "UsageError",
    "cross_validate",
    "evaluate",
    "fit",
    "fit_lightning",
    "fit_transformers",
    "load_best",
    "load_results",
    "observe",
    "optimize",
    "run_command",
    "set_objective",
    "set_seed",
    "trial_dir",
]

# With this key, child processes read the database's password in a pickled trial. It has to be
# there before the user's program can start a pool of them.
_os.environ.setdefault("_TRIALYARD_SEAL", _os.urandom(32).hex())

# Names load on first use, so that `import trialyard` and the quick commands stay quick.
_LAZY = {
    "Observer": "observers",
    "Progress": "observers",
    "Run": "trials.run",
    "StudyFailed": "hpo.errors",
    "UsageError": "hpo.errors",
    "cross_validate": "trials.folds",
    "evaluate": "trials.supervised.evaluation",
    "fit": "trials.supervised.train",
    "fit_lightning": "trials.integrations.lightning",
    "fit_transformers": "trials.integrations.transformers",
    "load_best": "hpo.analysis.results",
    "load_results": "hpo.analysis.export",
    "observe": "trials.run_factory",
    "optimize": "hpo.optimize",
    "run_command": "trials.command",
    "set_objective": "trials.objectives",
    "set_seed": "trials.seeding",
    "trial_dir": "trials.paths",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _LAZY:
            return getattr(_import_module(f"trialyard.{_LAZY[name]}"), name)
        if name in ("hpo", "observers", "storage", "trials"):
            return _import_module(f"trialyard.{name}")
        raise AttributeError(f"module 'trialyard' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
