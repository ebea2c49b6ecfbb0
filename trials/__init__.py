"""The observed training loop."""

from .run import Run
from .run_factory import observe
from .seeding import set_seed
from .supervised.evaluation import evaluate
from .supervised.train import fit

__all__ = ["Run", "evaluate", "fit", "observe", "set_seed"]
