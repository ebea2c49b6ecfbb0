"""Seeding Python, NumPy and torch."""

from __future__ import annotations

import hashlib
import operator
import random
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def set_seed(seed: int, deterministic: bool = True) -> None:
    """Seed Python, NumPy, torch and CUDA.

    ``deterministic`` makes cuDNN choose repeatable algorithms; ``False`` lets it choose the
    fastest ones.
    """
    import torch

    seed = operator.index(seed)
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be between 0 and 2**32 - 1, not {seed}.")
    seed_trial(seed)
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic


def trial_seed(study_seed: int, number: int) -> int:
    """A trial's seed. Hashed, so that studies with neighbouring seeds share no trial's."""
    digest = hashlib.sha256(f"trialyard:{study_seed}:{number}".encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1


def seed_trial(seed: int) -> None:
    """Seed Python and NumPy, and torch now or whenever it is imported."""
    import numpy

    random.seed(seed)
    numpy.random.seed(seed)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _SeedTorch)]
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    else:
        sys.meta_path.insert(0, _SeedTorch(seed))


class _SeedTorch:
    """Seeds torch as its import ends. An objective that needs no torch then never pays for it."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "torch" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            module.manual_seed(self._seed)

        spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec
