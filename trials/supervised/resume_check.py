"""Checking a resume, and keeping a half-done validation out of a checkpoint.

The restored model must give a validation batch the output that it gave it when it was saved. This
is the net under state that no checkpoint holds, such as a module's global.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..batches import map_tensors
from ..checkpoint import rng
from ..checkpoint.loop_snapshot import has_own_threads, is_service
from ..checkpoint.objects import load_state
from ..checkpoint.store import NotTheSameTrial
from ..checkpoint.variables import Variables
from ..context import Interrupted, Ranks, current_context, is_interrupted_soon
from ..introspection import is_a, is_array, is_generator, is_stateful
from ..object_state import sample_of
from ..seeding import seed_globals
from ..snapshot import Snapshot, Unsavable
from ..tracker import Tracker
from ..weights_only import cpu_copy, size_of
from .forward import ForwardPass

_SAMPLED = 64
_MAX_ATTRIBUTE_ITEMS = 100_000  # A larger tensor that is no buffer is taken for data.


class ResumeCheck:
    """All ranks run the model together, since its forward pass may need them. Rank 0's counts.

    The other ranks' buffers are not saved, so their outputs may differ after a right resume.
    """

    def __init__(self, step: ForwardPass, val: Iterable[Any], ranks: Ranks) -> None:
        self._step, self._val, self._ranks = step, val, ranks
        self._tolerance = 1e-4 if step.device_type == "cpu" and not step.dtype else 0.05
        self._is_on = False
        self._batch: Any = None
        self._variables: Variables | None = None  # Until the output is known to change none.
        self._unverified: Mapping[str, Any] = {}

    def start(self, variables: Variables) -> None:
        if not isinstance(self._val, Iterator):  # That would lose the batch.
            self._variables, self._batch = variables, self._first_batch(seed=0)
            self._is_on = self._ranks.share(lambda: self._batch is not None)

    def measure(self) -> dict[str, Any] | None:
        if not self._is_on:
            return None
        variables, self._variables = self._variables, None
        before: Any = variables and variables.capture()
        output = self._output(self._batch)
        has_changed = variables and not np.array_equal(before, variables.capture())
        # A model that changes as it validates must not do so more often than the user thinks.
        if variables and any(self._ranks.all_gather(has_changed)):
            variables.put_back(before)
            output, self._is_on = [], False
        return {"output": output, "tolerance": self._tolerance} if output else None

    def verify(self, state: Mapping[str, Any]) -> None:
        """Several ranks load one after the other, so for them it waits for ``verify_now``."""
        if self._is_on and len(state.get("ranks", [])) + 1 == self._ranks.size:
            self._unverified = state
        if self._ranks.size == 1:
            self.verify_now()

    def verify_now(self) -> None:
        state, self._unverified = self._unverified, {}
        if not (state and (saved := self._ranks.share(lambda: state.get("check")))):
            return
        output = self._output(self._batch, state["random"])
        tolerance = max(self._tolerance, saved["tolerance"])
        if self._ranks.share(lambda: _are_close(output, saved["output"], tolerance)):
            return
        # If its batch or its output is random, then a difference shows nothing.
        again = self._output(self._first_batch(seed=1))
        if not self._ranks.share(lambda: _are_close(output, again, tolerance / 10)):
            return
        if self._ranks.rank:
            raise Interrupted  # Rank 0 has the trial start again.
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

    def _output(self, batch: Any, random: Mapping[str, Any] | None = None) -> list[float]:
        with leaving_no_trace([self._step.model]), suppress(Exception):
            if random:
                rng.set_global_state(random)
            for module in self._step.model.modules():
                module.training = False  # Directly, since a layer's train() may change its weights.
                if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
                    module.max_norm = None  # It would rescale the rows that it looks up.
            batch = map_tensors(batch, torch.clone)  # The model may change it in place.
            parts = tree_leaves(None if batch is None else self._step.output_of(batch))
            samples = (sample_of(part, _SAMPLED) for part in parts if torch.is_tensor(part))
            return [value for each in samples for value in each.astype(float).tolist()]
        return []


@contextmanager
def leaving_no_trace(things: Sequence[Any]) -> Iterator[None]:
    """For a call that the user has not asked for. These things and the generators are put back."""
    before, put_back = rng.global_state(), _note_state(things)
    try:
        with torch.no_grad():
            yield
    finally:
        put_back()
        rng.set_global_state(before)


@contextmanager
def keeping_state_of(loss: Any) -> Iterator[None]:
    """Around further calls of a loss, which may count its calls for a warm-up, or keep a queue.

    Where other threads may share its variables, only the modules that it uses are put back.
    """
    near = partial(Snapshot, skip=lambda each: is_array(each) or is_service(each), limit=1000)
    state = near({"": loss})
    modules = [w.value for w in state.watched.values() if is_a(w.value, "torch.nn", "Module")]
    if has_own_threads() or threading.current_thread() is not threading.main_thread():
        state = near({str(at): module for at, module in enumerate(modules)}, follow_globals=False)
    held = (each for w in state.watched.values() for each in (w.members or {}).values())
    with leaving_no_trace([*modules, *(each for each in held if type(each) is torch.Tensor)]):
        try:
            yield
        finally:
            state.revert()


@contextmanager
def saving_if_stopped(
    tracker: Tracker, things: Sequence[Any], loaders: Sequence[Any]
) -> Iterator[None]:
    """Around a validation. Told to leave, it saves the run as if the validation had not begun.

    ``things`` are the model, the loss and the further objects in ``checkpoint=``. If the validation
    has changed weights, that can't be undone, and the last checkpoint stays.
    """
    if not (tracker.checkpoints and current_context()):
        yield
        return
    models = [each for each in things if isinstance(each, torch.nn.Module)]

    def versions() -> list[int]:
        return [p._version for model in models for p in model.parameters()]  # noqa: SLF001

    sets, states = (tracker.checkpoints.variables, tracker.checkpoints.data_variables), None
    with suppress(Unsavable):
        states = [each.state_dict() for each in sets]
    random, put_back, before = rng.take(loaders), _note_state(models), versions()
    others = [rng.GeneratorState(each) if is_generator(each) else each for each in things]
    small = [(each, cpu_copy(each.state_dict())) for each in others if _is_small(each)]
    try:
        yield
    except (Interrupted, Exception) as error:
        is_cut_off = not isinstance(error, Interrupted)  # The signal may have ended the loader.
        if is_cut_off and not (tracker.ranks.size == 1 and is_interrupted_soon()):
            raise
        if all(tracker.ranks.all_gather(states is not None and versions() == before)):
            put_back()
            for each, state in small:
                load_state(each, state)
            rng.restore(random, loaders)
            for variables, state in zip(sets, states or (), strict=True):
                variables.earlier_state = state
            tracker.save_step()
        raise


def _is_small(thing: Any) -> bool:
    """As a meter or a generator is. Copying averaged weights before each validation is too slow."""
    is_other = isinstance(thing, torch.nn.Module | torch.optim.Optimizer | Iterable)
    is_other |= hasattr(thing, "optimizer")  # A scheduler.
    return is_stateful(thing) and not is_other and size_of(thing.state_dict()) < 1 << 20


def _note_state(things: Sequence[Any]) -> Callable[[], None]:
    """A forward pass may set attributes, add to lists or move buffers, as a stateful model does.

    Returns a function that puts them back.
    """
    models = torch.nn.ModuleList(each for each in things if isinstance(each, torch.nn.Module))
    modules = [(module, module.training) for module in models.modules()]
    spaces = [space for m, _ in modules for space in (vars(m), vars(m).get("_buffers"))]
    copies = [(space, dict(space)) for space in spaces if isinstance(space, dict)]
    lists = [(x, len(x)) for m, _ in modules for x in vars(m).values() if type(x) is list]
    plain = [b for b in models.buffers() if type(b) is torch.Tensor]
    members = chain(things, *(vars(m).values() for m, _ in modules))
    held = {id(x): x for x in members if type(x) is torch.Tensor}.values()
    plain += [x for x in held if x.numel() <= _MAX_ATTRIBUTE_ITEMS and not x.requires_grad]
    buffers = [(b, b.clone()) for b in plain if b.layout == torch.strided and not b.is_meta]

    def put_back() -> None:
        for space, before in copies:
            space.clear()
            space.update(before)
        for items, length in lists:
            del items[length:]
        for module, is_training in modules:
            module.training = is_training
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data = values

    return put_back


def _are_close(first: list[float], second: list[float], tolerance: float) -> bool:
    if not first or len(first) != len(second):
        return False
    a, b = np.nan_to_num([first, second], posinf=0.0, neginf=0.0)
    return bool(np.abs(a - b).mean() <= tolerance * np.abs(b).mean())
