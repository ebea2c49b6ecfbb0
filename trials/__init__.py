"""The observed training loop."""

from .evaluation import evaluate
from .fitting import fit
from .loop import Run
from .observing import observe
from .seeding import set_seed

__all__ = ["Run", "evaluate", "fit", "observe", "set_seed"]
