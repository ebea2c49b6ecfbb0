"""Seeding Python, NumPy and torch, and the generators that a trial makes without a seed."""

from __future__ import annotations

import hashlib
import operator
import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import cache
from types import FrameType, ModuleType
from typing import Any


def set_seed(seed: int, deterministic: bool = True) -> None:
    """Seed Python, NumPy, torch and CUDA.

    ``deterministic`` makes cuDNN choose repeatable algorithms; ``False`` lets it choose the
    fastest ones.
    """
    import torch

    seed = operator.index(seed)
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be between 0 and 2**32 - 1, not {seed}.")
    seed_globals(seed)
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic


def trial_seed(study_seed: int, number: int) -> int:
    """A trial's seed. Hashed, so that studies with neighbouring seeds share no trial's."""
    digest = hashlib.sha256(f"trialyard:{study_seed}:{number}".encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1


def seed_trial(seed: int) -> None:
    """Make all that this thread draws from now on follow from the seed.

    That includes generators which are given no seed, such as ``default_rng()`` and ``Random()``.
    """
    seed_globals(seed, numbers_hooks=True)
    entropy.take_over()
    entropy.seed = seed
    entropy.drawn.clear()


class _Entropy:
    """Gives the seeds that would otherwise come from the operating system."""

    def __init__(self) -> None:
        self.seed = 0
        self.owner: tuple[int, int] | None = None
        self.drawn: Counter[str] = Counter()
        """By the module that asks, so that a library's draws do not shift those of the script."""

    def take_over(self) -> None:
        """From now on, for this thread."""
        _replace_system_entropy()
        self.owner = os.getpid(), threading.get_ident()

    def bits(self, count: int) -> int:
        frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
        while frame and frame.f_globals.get("__name__") in (__name__, "random"):
            frame = frame.f_back
        module = str(frame and frame.f_globals.get("__name__"))
        source: int | None = self.seed
        if self.owner != (os.getpid(), threading.get_ident()):
            # Each of a DataLoader's workers has a seed of its own, which is new in every pass.
            data = sys.modules.get("torch.utils.data")
            source = getattr(data and data.get_worker_info(), "seed", None)
        if source is None or module.partition(".")[0] in _NEED_REAL_ENTROPY:
            return random.SystemRandom().getrandbits(count)
        # A script has another name in each way of running it.
        module = module if "-packages" in (frame.f_code.co_filename if frame else "") else ""
        self.drawn[module] += 1
        return random.Random(f"{source}:{module}:{self.drawn[module]}").getrandbits(count)


entropy = _Entropy()
# They name files and spread out retries, which must differ between processes.
_NEED_REAL_ENTROPY = sys.stdlib_module_names | {"trialyard", "optuna"}


@cache
def _replace_system_entropy() -> None:
    import numpy

    seed = random.Random.seed

    def seed_or_draw(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, entropy.bits(128) if a is None else a, version)

    random.Random.seed = seed_or_draw  # type: ignore[method-assign]
    numpy.random.bit_generator.randbits = entropy.bits  # type: ignore[attr-defined]


_for_torch: list[Callable[[ModuleType], None]] = []
"""The latest seeding, while torch is not imported. An objective without torch never pays for it."""


def seed_globals(seed: int, *, numbers_hooks: bool = False) -> None:
    """Seed Python and NumPy, and torch now or whenever it is imported.

    torch numbers all hooks in a process. With ``numbers_hooks``, those of a trial get the same
    numbers in every attempt, so that a checkpoint can refer to them.
    """
    from unittest.mock import patch

    import numpy
    from wrapt import register_post_import_hook

    def seed_torch(torch: ModuleType) -> None:
        # For each kind of device it would format the whole stack, which takes a millisecond.
        with patch.object(sys, "tracebacklimit", 0, create=True):
            torch.manual_seed(seed)
        if numbers_hooks:
            torch.utils.hooks.RemovableHandle.next_id = (seed + 1) << 30

    random.seed(seed)
    numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        seed_torch(torch)
        return
    if not _for_torch:
        register_post_import_hook(lambda torch: _for_torch.pop()(torch), "torch")
    _for_torch[:] = [seed_torch]
