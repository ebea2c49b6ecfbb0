"""Checking a resume: the restored model must give a validation batch the output it gave it then.

This is the net under state that no checkpoint holds, such as a module's global.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..checkpoint import rng
from ..checkpoint.store import NotTheSameTrial
from ..checkpoint.variables import Variables
from ..seeding import seed_globals
from ..snapshot import sample_of

if TYPE_CHECKING:
    import torch

_SAMPLED = 64


class ResumeCheck:
    def __init__(
        self,
        model: torch.nn.Module,
        output_of: Callable[[Any], Any],
        val: Iterable[Any],
        *,
        is_exact: bool,
    ) -> None:
        """``is_exact`` says that it computes in full precision on the CPU."""
        self._model, self._output_of, self._val = model, output_of, val
        self._tolerance = 1e-4 if is_exact else 0.05
        self._batch: Any = None
        self._variables: Variables | None = None  # Until the output is known to change none.

    def start(self, variables: Variables) -> None:
        self._variables = variables
        if not isinstance(self._val, Iterator):  # That would lose the batch.
            self._batch = self._first_batch(seed=0)

    def measure(self) -> dict[str, Any] | None:
        if self._batch is None:
            return None
        variables, self._variables = self._variables, None
        before: Any = variables and variables.capture()
        output = self._output(self._batch)
        # A model that changes as it validates must not do so more often than the user thinks.
        if variables and not np.array_equal(before, variables.capture()):
            variables.put_back(before)
            output = self._batch = None
        return {"output": output, "tolerance": self._tolerance} if output else None

    def verify(self, state: Mapping[str, Any]) -> None:
        if self._batch is None or not (saved := state.get("check")):
            return
        output = self._output(self._batch, state["random"])
        tolerance = max(self._tolerance, saved["tolerance"])
        if _are_close(output, saved["output"], tolerance):
            return
        # If its batch or its output is random, then a difference shows nothing.
        if _are_close(output, self._output(self._first_batch(seed=1)), tolerance / 10):
            raise NotTheSameTrial(
                "the restored model gives other outputs than it gave when it was saved; if it "
                "depends on a global that training changes, make that an attribute of the model"
            )

    def _first_batch(self, seed: int) -> Any:
        before = rng.take([self._val])
        seed_globals(seed)
        try:
            with suppress(Exception):  # The validation will raise it, in its own words.
                return next(iter(self._val))
            return None
        finally:
            rng.restore(before, [self._val])

    def _output(self, batch: Any, random: Mapping[str, Any] | None = None) -> list[float] | None:
        import torch
        from torch.utils._pytree import tree_leaves

        before, values = rng.global_state(), list[float]()
        try:
            if random:
                rng.set_global_state(random)
            with torch.no_grad(), _evaluating_without_trace(self._model), suppress(Exception):
                for part in tree_leaves(self._output_of(batch)):
                    if isinstance(part, torch.Tensor):
                        values += sample_of(part, _SAMPLED).astype(float).tolist()
        finally:
            rng.set_global_state(before)
        return values or None


@contextmanager
def _evaluating_without_trace(model: torch.nn.Module) -> Iterator[None]:
    """A forward pass may set attributes or move buffers, as a stateful or quantized model does."""
    import torch

    modules = [(module, module.training) for module in model.modules()]
    spaces = [space for m, _ in modules for space in (vars(m), vars(m).get("_buffers"))]
    copies = [(space, dict(space)) for space in spaces if isinstance(space, dict)]
    dense = (b for b in model.buffers() if not torch.nn.parameter.is_lazy(b) and not b.is_meta)
    buffers = [(b, b.clone()) for b in dense if type(b) is torch.Tensor and not b.is_sparse]
    try:
        # The flags are set directly, since a layer's own train() may change its weights.
        for module, _ in modules:
            module.training = False
        yield
    finally:
        for space, before in copies:
            space.clear()
            space.update(before)
        for module, is_training in modules:
            module.training = is_training
        for buffer, values in buffers:
            if buffer.layout == torch.strided and not torch.equal(buffer, values):
                buffer.data = values


def _are_close(first: list[float] | None, second: list[float] | None, tolerance: float) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    a, b = np.nan_to_num([first, second], posinf=0.0, neginf=0.0)
    return bool(np.abs(a - b).mean() <= tolerance * np.abs(b).mean())
