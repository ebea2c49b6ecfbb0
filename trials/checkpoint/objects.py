"""The objects that a user hands over in ``checkpoint=``."""

from __future__ import annotations

import copy
import json
import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from tempfile import SpooledTemporaryFile
from types import FrameType, FunctionType
from typing import Any, Protocol

import cloudpickle
import numpy as np

from ...storage.attrs import users_own
from ...storage.files import retried, signed, verified
from ..batches import devices_in, has_gpu, on_devices
from ..context import TrialContext, current_ranks
from ..introspection import is_a, is_generator, is_optimizer, is_stateful, is_tensor, module_of
from ..result import corrupts_cuda_context, is_out_of_memory
from .best_weights import TrainableOnly, Validations
from .files import InPlaceReader
from .loop_snapshot import is_stateful_data
from .rng import GeneratorState
from .store import Checkpoint, CheckpointMismatch
from .variables import Variables

_BACKUP_IN_MEMORY_BYTES = 8 << 20
_LARGEST_STATISTIC = 1 << 16
# The names that torch's layers use. Another may make sense only with one that is not saved.
_OF_MODULES = ("training", "track_running_stats", "momentum", "p")
_MISSING = object()
_KEYS = "yard:keys"  # Beside a trial's changed attributes: the names of them all.


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Check(Protocol):
    """Tells whether a restored model does what it did when it was saved."""

    def measure(self) -> Any: ...
    def verify(self, state: Mapping[str, Any]) -> None: ...
    def verify_now(self) -> None:
        """What ``verify`` has put off until all ranks have loaded."""


class ModuleFlags:
    """What a model's state dict lacks, such as which layers are frozen. Make it as training starts.

    Only what the run has changed is saved, so what the user edits between two runs stays edited.
    """

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._modules = modules
        self._at_start = {key: getattr(owner, flag) for key, owner, flag in self._places()}

    def state_dict(self) -> dict[str, Any]:
        now = ((key, getattr(owner, flag)) for key, owner, flag in self._places())
        return {key: value for key, value in now if value != self._at_start.get(key, _MISSING)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A flag that ``state`` lacks goes back to what it was at the start."""
        wanted = {**self._at_start, **state}
        places = [
            (owner, flag, wanted[key]) for key, owner, flag in self._places() if key in wanted
        ]
        for owner, flag, value in places:  # Parents come before their children.
            if flag == "training" and owner.training != value:
                owner.train(value)  # The user's own, or a scripted one, does more than set flags.
        for owner, flag, value in places:
            if getattr(owner, flag) != value:
                setattr(owner, flag, value)

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        for root, model in self._modules.items():
            for name, weights in model.named_parameters(prefix=root):
                yield f"{name}.requires_grad", weights, "requires_grad"
            for name, module in model.named_modules(prefix=root):
                for flag in _OF_MODULES:
                    if flag == "training" or isinstance(
                        vars(module).get(flag, _MISSING), Real | None
                    ):
                        yield f"{name}.{flag}", module, flag


class UserAttrs:
    """The trial's user attributes that the loop has set. The set-up may set them again."""

    def __init__(self, trial: Any, context: TrialContext) -> None:
        is_saved = context.info and not context.ranks.rank
        self._trial: Any = trial if is_saved and getattr(trial, "study", None) is not None else None
        self._secret = context.info.secret if context.info else b""
        self._at_start: dict[str, str] = {}

    def end_set_up(self) -> None:
        self._at_start = _as_json(self._values())

    def state_dict(self) -> dict[str, Any]:
        """Each is a text of JSON, or a signed pickle if JSON would change it, as a tuple."""
        values = self._values()
        state: dict[str, Any] = dict(_as_json(values).items() - self._at_start.items())
        for key, text in state.items():
            if repr(json.loads(text)) != repr(values[key]):
                with suppress(Exception):
                    data = signed(cloudpickle.dumps(values[key]), self._secret)
                    state[key] = np.frombuffer(data, np.uint8)
        return state | {_KEYS: list(values)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Code that adds to a later attribute runs again, and so must not find that attribute."""
        if self._trial is None:
            return
        for key, value in self._values().items():
            if key not in state.get(_KEYS, [key]) and isinstance(value, list | dict | float):
                del self._own()[key]
        for key, saved in users_own(state).items():
            self._at_start.pop(key, None)
            with suppress(ValueError, AttributeError, ImportError):  # Its class may be gone.
                is_text = isinstance(saved, str)
                data = saved if is_text else verified(saved.tobytes(), self._secret)
                value = json.loads(data) if is_text else pickle.loads(data)
                # A list that a variable holds too has been restored, and must stay that object.
                if repr(self._own().get(key, _MISSING)) != repr(value):
                    self._trial.set_user_attr(key, value)

    def _own(self) -> dict[str, Any]:
        from ...storage.optuna_private import latest  # It imports Optuna.

        return latest(self._trial).user_attrs

    def _values(self) -> dict[str, Any]:
        return users_own(self._own()) if self._trial else {}


def _as_json(values: Mapping[str, Any]) -> dict[str, str]:
    texts = {}
    for key, value in values.items():
        with suppress(TypeError, ValueError):  # A model or its weights, say.
            texts[key] = json.dumps(value, default=np.generic.item)
    return texts


class UserObjects:
    def __init__(self, objects: Mapping[str, Any], check: Check | None = None) -> None:
        if not isinstance(objects, Mapping):
            raise TypeError(
                f"checkpoint= takes a dict such as {{'model': model, 'optimizer': optimizer}}, "
                f"not a {type(objects).__name__}."
            )
        self._objects = {name: _stateful(name, thing) for name, thing in objects.items()}
        self.has_weights, self.check = bool(objects), check
        self._modules: dict[str, Any] = {}
        self._flags, self.validations = ModuleFlags({}), Validations({})

    def watch(self, variables: Variables, roots: Mapping[str, Any], loop: FrameType | None) -> None:
        """Call it as the training starts. A checkpoint holds how things differ from now."""
        things = {
            n: t.model if isinstance(t, TrainableOnly) else t for n, t in self._objects.items()
        }
        stateful = {n: t for n, t in things.items() if not isinstance(t, GeneratorState)}
        variables.watch({**roots, **stateful}, stateful.values(), loop)
        models = self._modules = {n: t for n, t in things.items() if is_a(t, "torch.nn", "Module")}
        self._flags, self.validations = ModuleFlags(models), Validations(models)

    def save(self, checkpoint: Checkpoint) -> None:
        if checkpoint.state is not None:
            checkpoint.state["module_flags"] = self._flags.state_dict()
            checkpoint.state["check"] = self.check and self.check.measure()
        if not self._objects:
            return
        is_first = not current_ranks().rank
        # Models and optimizers are alike on all ranks. Anything else may be this rank's own.
        own = (n for n, t in self._objects.items() if not (_has_weights(t) or is_optimizer(t)))
        states = _states(self._objects if is_first else {name: self._objects[name] for name in own})
        if checkpoint.state is not None:
            checkpoint.state["devices"] = self._devices_in(states)
        if is_first:
            self.validations.mark(states)
            checkpoint.write_weights(states)
        elif checkpoint.state is not None:
            checkpoint.state["objects"], checkpoint.state["buffers"] = states, self._statistics()

    def _statistics(self) -> dict[str, Any]:
        """The models' small buffers, such as batch norm's, of which each rank may have its own."""
        found = {}
        for root, model in self._modules.items():
            for name, buffer in model.named_buffers(root):
                is_dense = not (is_a(buffer, "torch.nn", "UninitializedBuffer") or buffer.is_sparse)
                if is_dense and buffer.numel() <= _LARGEST_STATISTIC:
                    found[name] = buffer
        return found

    def _load_statistics(self, checkpoint: Checkpoint) -> None:
        saved = (checkpoint.state or {}).get("buffers", {})
        for name, buffer in self._statistics().items() if saved else ():
            if name in saved and saved[name].shape == buffer.shape and buffer.is_contiguous():
                buffer.data.copy_(saved[name])

    def models(self) -> dict[str, Stateful]:
        return {name: thing for name, thing in self._objects.items() if _has_weights(thing)}

    def _devices_in(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """A module copies what it loads into its own tensors, so it needs none."""
        if not has_gpu():
            return {}
        others = {n: t for n, t in self._objects.items() if not _has_weights(t)}
        parts = {n: _kept_apart(t) if is_optimizer(t) else states[n] for n, t in others.items()}
        return devices_in(parts) or {}

    def load(self, checkpoint: Checkpoint) -> None:
        """Load all of them, or raise ``CheckpointMismatch`` and leave all as they were."""
        if checkpoint.weights_recipe is None:
            self._load({}, {})
            return
        # The modes come first, since a layer's own train() may change its weights.
        self._load_flags(checkpoint)
        try:
            self._load_or_undo(checkpoint)
        except CheckpointMismatch:
            self._flags.load_state_dict({})
            raise

    def _load_flags(self, checkpoint: Checkpoint) -> None:
        self._flags.load_state_dict((checkpoint.state or {}).get("module_flags", {}))

    def _load_or_undo(self, checkpoint: Checkpoint) -> None:
        before = _states(self._objects)
        reader = retried(lambda: self._reader(checkpoint, before))
        devices = (checkpoint.state or {}).get("devices", {})
        # What is overwritten in place is backed up on disk, and only the rest in memory.
        before = copy.deepcopy(before, {id(tensor): tensor for tensor in reader.overwritten})
        with SpooledTemporaryFile(_BACKUP_IN_MEMORY_BYTES, dir=str(checkpoint.base)) as backup:
            retried(lambda: reader.back_up(backup))
            try:
                self._load(_read(checkpoint, reader), devices)
                self._load_statistics(checkpoint)
                if self.check and checkpoint.state:
                    self.check.verify(checkpoint.state)
            except CheckpointMismatch:
                reader.undo(backup)
                _load_states(self._objects, before, self._devices_in(before))
                raise

    def load_again(self, checkpoint: Checkpoint, *, but: Collection[str]) -> None:
        """After an epoch was replayed up to the checkpoint's step, with the code at its top."""
        if not self._objects:
            return
        self._load_flags(checkpoint)
        reader = retried(lambda: self._reader(checkpoint, _states(self._objects)))
        others = {name: thing for name, thing in self._objects.items() if name not in but}
        _load_states(others, _read(checkpoint, reader), (checkpoint.state or {}).get("devices", {}))
        self._load_statistics(checkpoint)

    def sources(self) -> dict[str, Stateful]:
        """The loaders and random generators, from whose state an epoch can be replayed."""
        things = self._objects.items()
        return {n: t for n, t in things if is_stateful_data(t) or isinstance(t, GeneratorState)}

    def _reader(self, checkpoint: Checkpoint, states: Mapping[str, Any]) -> InPlaceReader:
        live, devices = {}, {}
        for name, thing in self._objects.items():
            if _has_weights(thing) or is_optimizer(thing):
                live[name] = states[name]
            if is_optimizer(thing):
                devices[name] = {"state": {i: p.device for i, p in enumerate(_parameters(thing))}}
        return InPlaceReader(checkpoint.weights_file, live, devices)

    def _load(self, states: Mapping[str, Any], devices: Mapping[str, Any]) -> None:
        if set(states) != set(self._objects):
            raise CheckpointMismatch(f"it holds {sorted(states)}, not {sorted(self._objects)}")
        for name, thing in self._objects.items():
            if hasattr(thing, "optimizer") and hasattr(thing, "last_epoch"):
                saved, now = _schedule_lengths(states[name]), _schedule_lengths(saved_state(thing))
                if saved != now:
                    raise CheckpointMismatch(f"{name} was sized for {saved} steps, not {now}")
            try:
                load_state(thing, states[name], devices.get(name))
            except Exception as error:
                # These say nothing about the checkpoint. Nor does a typo in an edited script.
                is_typo = isinstance(error, NameError | ImportError | AttributeError | OSError)
                if is_typo or is_out_of_memory(error) or corrupts_cuda_context(error):
                    raise
                raise CheckpointMismatch(f"{name}: {' '.join(str(error).split()):.300}") from error


def _read(checkpoint: Checkpoint, reader: InPlaceReader) -> dict[str, Any]:
    own = (checkpoint.state or {}).get("objects", {})
    return {**checkpoint.with_types(retried(reader.read)), **copy.deepcopy(own)}


def _states(objects: Mapping[str, Stateful]) -> dict[str, Any]:
    return {name: saved_state(thing) for name, thing in objects.items()}


def saved_state(thing: Any) -> Any:
    """A scheduler's state is its attributes, which may hold another scheduler or a function."""
    state = thing.state_dict()
    return _with_inner_states(state) if hasattr(thing, "optimizer") else state


def _with_inner_states(state: Any) -> Any:
    if type(state) is dict:
        kept = {key: item for key, item in state.items() if type(item) is not FunctionType}
        return {key: _with_inner_states(item) for key, item in kept.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_with_inner_states, state))
    return saved_state(state) if is_stateful(state) else state


def _schedule_lengths(state: Any) -> list[int]:
    """With other lengths, the epochs that were saved would have had other learning rates."""
    if not isinstance(state, Mapping):
        return []
    own = [state[key] for key in ("T_max", "total_iters", "total_steps") if key in state]
    return own + [n for inner in state.get("_schedulers", ()) for n in _schedule_lengths(inner)]


def _has_weights(thing: Any) -> bool:
    return isinstance(thing, TrainableOnly) or is_a(thing, "torch.nn", "Module")


def _load_states(
    objects: Mapping[str, Stateful], states: Mapping[str, Any], devices: Mapping[str, Any]
) -> None:
    for name, thing in objects.items():
        load_state(thing, states[name], devices.get(name))


def load_state(thing: Any, state: Any, devices: Any = None) -> None:
    """``devices`` is from ``devices_in``, for the tensors that have no live twin to go by."""
    if is_a(thing, "accelerate.optimizer", "AcceleratedOptimizer"):
        thing = thing.optimizer
    if is_optimizer(thing) and "state" in vars(thing):
        _load_optimizer(thing, state, devices or {})
    elif is_optimizer(thing) or _has_weights(thing):
        thing.load_state_dict(state)
    else:  # Many just assign what they are given, so it has to be on the right device already.
        live = None if isinstance(thing, Iterable) else thing.state_dict()
        thing.load_state_dict(_placed_like(on_devices(state, devices), live))
    if is_stateful_data(thing):
        # torchdata's loader applies a state only when next used, and draws random numbers then.
        # This makes it do so now, before the generators are restored.
        thing.state_dict()
    if is_a(thing, "torchdata.nodes", "Loader"):
        # Only `iter` applies its state, and skips that once after `state_dict` has started it.
        if not vars(thing).get("_iter_for_state_dict"):  # The user holds an iterator already.
            iter(thing)
        vars(thing)["_iter_for_state_dict"] = False


def _load_optimizer(optimizer: Any, state: Any, devices: Mapping[int, Any]) -> None:
    """Into the containers that it has, to which the user's variables may refer."""
    groups, own = optimizer.param_groups, optimizer.state
    # A wrapper, such as Lookahead or SAM, shares its groups with the optimizer inside it.
    inner = [v for v in vars(optimizer).values() if getattr(v, "param_groups", None) is groups]
    optimizer.load_state_dict(state)
    _undo_casts(optimizer, state, devices)
    for old, new in zip(groups, optimizer.param_groups, strict=True):
        if is_tensor(old.get("lr")) and is_tensor(new["lr"]):  # A compiled step holds on to it.
            old["lr"].detach().copy_(new["lr"])
            new["lr"] = old["lr"]
    pairs = [*zip(groups, optimizer.param_groups, strict=True)]
    for weights, old in own.items():
        if type(old) is dict and type(optimizer.state.get(weights)) is dict:
            pairs.append((old, optimizer.state[weights]))
            optimizer.state[weights] = old
    for old, new in [*pairs, (own, optimizer.state)]:
        if old is not new:
            old.clear()
            old.update(new)
    for each in inner:
        each.param_groups = groups
        each.state = own if each.state is optimizer.state else each.state
    vars(optimizer).update(param_groups=groups, state=own)  # A wrapper's groups may be a property.


def _parameters(optimizer: Any) -> Iterator[Any]:
    """In the order in which its state dict numbers them."""
    return (p for group in getattr(optimizer, "param_groups", ()) for p in group["params"])


def _own_states(optimizer: Any) -> Iterator[tuple[int, Any, dict[Any, Any]]]:
    """Each parameter that has a state: its index in a state dict, itself, and that state."""
    for index, weights in enumerate(_parameters(optimizer)):
        if type(own := getattr(optimizer, "state", {}).get(weights)) is dict:
            yield index, weights, own


def _kept_apart(optimizer: Any) -> dict[int, dict[Any, Any]]:
    """The tensors of its state that are on another device than their parameter."""
    return {
        index: {key: t for key, t in own.items() if is_tensor(t) and t.device != weights.device}
        for index, weights, own in _own_states(optimizer)
    }


def _undo_casts(optimizer: Any, saved: Any, devices: Mapping[int, Any]) -> None:
    """torch gives all that it loads the dtype and the device of its parameter.

    That would round float32 moments of bfloat16 weights, and turn a mask or an index into floats.
    An optimizer that saves or loads in a way of its own may have another format, and is left alone.
    """
    methods = optimizer.state_dict, optimizer.load_state_dict
    has_hooks = any(hooks for name, hooks in vars(optimizer).items() if "state_dict_p" in name)
    if has_hooks or {module_of(each) for each in methods} != {"torch.optim.optimizer"}:
        return
    # Only the scalars of torch's own have another dtype, so the rest may follow an edited model.
    is_torchs = module_of(type(optimizer)).startswith("torch.")
    for index, _, own in _own_states(optimizer):
        for key, item in saved["state"].get(index, {}).items():
            is_nested = type(item) in (list, dict) and not is_torchs
            if key in own and (is_nested or (is_tensor(item) and not (is_torchs and item.ndim))):
                own[key] = _placed_like(item, own[key])
        own.update(on_devices(own, devices.get(index)))


def _placed_like(saved: Any, live: Any) -> Any:
    """Each tensor goes to the device of the one that stands in the same place in ``live``."""
    if is_stateful(live) and isinstance(saved, dict):  # An inner scheduler stays the same object.
        load_state(live, saved)
        return live
    if hasattr(saved, "device") and hasattr(saved, "to") and hasattr(live, "to"):
        return saved.to(live.device)
    if isinstance(saved, dict) and isinstance(live, Mapping):
        placed = copy.copy(saved)
        for key in saved.keys() & live.keys():
            placed[key] = _placed_like(saved[key], live[key])
        return placed
    if type(saved) in (list, tuple) and isinstance(live, list | tuple):
        return type(saved)([*map(_placed_like, saved, live), *saved[len(live) :]])
    return saved


def learning_rates(objects: Mapping[str, Any]) -> dict[str, float]:
    groups = [group for thing in objects.values() for group in getattr(thing, "param_groups", ())]
    rates = (group.get("lr") for group in groups)
    return {f"lr/group_{i}": float(rate) for i, rate in enumerate(rates) if rate is not None}


def _stateful(name: str, thing: Any) -> Stateful:
    if is_stateful(thing):
        stateful: Stateful = thing
        return stateful
    if is_generator(thing):
        return GeneratorState(thing)
    hint = "Pass the object itself, not its state_dict()" if isinstance(thing, dict) else None
    raise TypeError(
        f"checkpoint[{name!r}] is a {type(thing).__name__}, which can't be saved and restored. "
        f"{hint or 'It needs state_dict() and load_state_dict(), or to be a random generator'}."
    )
