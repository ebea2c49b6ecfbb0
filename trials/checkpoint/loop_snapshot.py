"""A snapshot of a training loop's objects, with what only such a loop carries.

That is its place in iterators and files, gradients that are being accumulated, and tensors on
devices. It also tells whether the set-up has made the same data as in the attempt that was saved.
"""

from __future__ import annotations

import io
import json
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from operator import is_not
from pathlib import PurePath
from types import GeneratorType
from typing import Any

import numpy as np

from ...observers import Observer
from ..batches import default_device
from ..snapshot import (
    FULL_ITEMS,
    Change,
    ObjectState,
    Snapshot,
    Unsavable,
    Watched,
    is_a,
    is_array,
    is_plain,
    is_users_class,
    members_of,
    per_class,
    put_members,
    sample_of,
)
from . import iterators, own_files
from .iterators import CountedIterator
from .store import CheckpointMismatch, NotTheSameTrial

# Their objects show, record or connect. Each attempt makes its own, and none of them is saved.
_SERVICES = (
    *("tqdm", "rich", "logging", "loguru", "matplotlib", "IPython", "ipywidgets"),
    *("wandb", "mlflow", "neptune", "comet_ml", "clearml", "aim", "dvclive"),
    *("tensorboard", "tensorboardX", "torch.utils.tensorboard", "torch.profiler"),
    *("optuna", "trialyard.hpo", "trialyard.storage", "trialyard.trials.run", "tokenizers"),
    *("trialyard.trials.context", "trialyard.trials.checkpoint", "trialyard.trials.integrations"),
    *("threading", "_thread", "queue", "multiprocessing", "concurrent", "asyncio", "subprocess"),
    *("socket", "sqlite3", "tempfile", "mmap", "h5py", "lmdb", "zipfile", "tarfile"),
    *("lightning.pytorch.trainer", "pytorch_lightning.trainer", "transformers.trainer"),
    *("accelerate.accelerator", "accelerate.state", "torch._dynamo", "torch._inductor"),
    *(
        "lightning.fabric.loggers",
        "lightning_fabric.loggers",
    ),
)
_CONNECTIONS = (threading.Thread, type(threading.Lock()), type(threading.RLock()))
_MAX_OBJECTS = 200_000  # A model has about 15 for each of its modules.
_MAX_COMPARED = 64


class LoopSnapshot(Snapshot):
    def __init__(
        self,
        roots: dict[str, Any],
        restored: Iterable[Any],
        named: Mapping[str, Any],
        shared: Iterable[Any],
    ) -> None:
        """Changes may refer to the ``named`` and the ``shared`` objects, which are not saved."""
        restored = list(restored)
        self._loaders = {id(each) for each in restored if is_stateful_data(each)}
        self._saved_elsewhere = {id(part): part for each in restored for part in _parts_saved(each)}
        self._saved_elsewhere |= {id(each): each for each in shared}
        self._walk(roots)
        self._replaced = self._count_iterators()
        if self._replaced:
            self._walk(roots)
        for name, thing in named.items():
            if not is_plain(thing):
                self.name(thing, f"global:{name}")
        self.updates = UpdateWatcher(())
        self._read_files = [
            (file, own_files.position_in(file))
            for file in self._named.values()
            if own_files.is_file(file) and not file.closed and not file.writable()
        ]
        self._has_drawn = False
        self._gradients_to_clear: list[tuple[Any, None]] = []
        # So that a list of samples which the loop shuffles is saved as its order.
        self._long_lists = {
            path: list(each.value)
            for path, each in self.watched.items()
            if each.is_sampled and type(each.value) is list
        }
        self._long = {
            each: _all_items(each.value)
            for each in self.watched.values()
            if each.is_sampled and each.size > FULL_ITEMS and not isinstance(each.value, tuple)
        }
        self._signs = dict(islice(self._signs_of_set_up(), _MAX_COMPARED))
        self._signs_as_text = json.dumps(self._signs)
        self._changed_signs: set[str] = set()

    def is_watched(self, thing: object) -> bool:
        return id(thing) in self._by_id

    def watch_updates(self) -> None:
        """It costs each step a hook, so it is for a loop that does not say when it updates."""
        values = (each.value for each in self.watched.values())
        self.updates = UpdateWatcher(v for v in values if is_a(v, "torch.optim", "Optimizer"))

    def changes(self) -> list[Change]:
        """A loop may change only a few items of a long container, as of a table of counts."""
        found = super().changes()
        for each, (items, checksum) in self._long.items():
            now, checksum_now = _all_items(each.value)
            if (len(items), checksum) != (len(now), checksum_now) or any(map(is_not, items, now)):
                found.append(Change(each))
        return found

    def capture(self) -> bytes:
        self._has_drawn = False
        changes = self.changes()
        contents = {p: self._without_services(p, c) for p, c in self.contents(changes).items()}
        self._changed_signs |= contents.keys() & self._signs.keys()
        orders = {}
        for path in contents.keys() & self._long_lists.keys():
            if not any(each.watched.path.startswith(f"{path}[") for each in changes):
                at = {id(item): index for index, item in enumerate(self._long_lists[path])}
                if None not in (order := [at.get(id(item)) for item in contents[path].value]):
                    orders[path], contents[path] = np.array(order, np.int32), ObjectState([])
        places = [(wrapper, wrapper.place()) for _, _, wrapper in self._replaced]
        positions = [
            (f, now) for f, at in self._read_files if (now := own_files.position_in(f)) != at
        ]
        if not places and (
            lost := [file for file, at in positions if at is None and not file.closed]
        ):
            raise Unsavable(
                f"The place in {lost[0].name} can't be saved. Read that file with readline()."
            )
        try:
            data = self.dumps(
                (places, positions, contents, orders, self.updates.unused_gradients())
            )
        except Exception as error:
            raise Unsavable(
                f"`{self._cause(contents)}` can't be saved: {error}. Make it before the loop, or "
                "anew in each epoch, or keep it in a form that pickle can save."
            ) from None
        # An iterator has drawn from a generator, whose state was taken before that.
        return self.capture() if self._has_drawn else data

    def put_back(self, data: bytes) -> Callable[[], None]:
        try:
            places, positions, contents, orders, gradients = self.loads(data)
            for path, order in orders.items():
                contents[path] = ObjectState([self._long_lists[path][index] for index in order])
            if missing := contents.keys() - self.watched.keys():
                raise KeyError(min(missing))
        except (KeyError, IndexError, AttributeError) as error:
            raise CheckpointMismatch(f"the set-up no longer makes {error}") from None
        for iterator, place in places:
            iterator.advance_to(*place)
        for file, position in positions:
            if position is not None:
                file.seek(position)
        undo = self.put(contents)
        for parameter, gradient in [*self._gradients_to_clear, *gradients]:
            parameter.grad = gradient
        self._gradients_to_clear = [(parameter, None) for parameter, _ in gradients]
        return undo

    def set_up(self) -> tuple[str, list[str]]:
        """Signs of the data that the set-up has made, and which of them the loop has changed."""
        return self._signs_as_text, sorted(self._changed_signs)

    def check_set_up(self, saved: tuple[str, list[str]]) -> None:
        """What has not changed is not saved, so it has to come from the set-up again."""
        for path, (exact, rounded) in json.loads(saved[0]).items():
            if path in saved[1] or path not in self._signs:
                continue
            exact_now, rounded_now = self._signs[path]
            scale = max(filter(np.isfinite, map(abs, rounded)), default=0.0)
            if exact != exact_now or not np.allclose(rounded, rounded_now, 0, 0.01 * scale, True):
                raise NotTheSameTrial(
                    f"the set-up has made other data for `{self._label(path)}`; if that is drawn "
                    "at random or ordered by a set, seed it or sort it"
                )

    def reduce(self, thing: Any) -> Any:
        kind = type(thing)
        if kind.__name__ == "Tensor" and is_a(thing, "torch", "Tensor") and _is_dense(thing):
            return self._reduce_tensor(thing)
        if kind is GeneratorType and thing.gi_frame is None:
            return iter, ((),)
        if is_a(thing, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
            self._has_drawn |= iterators.fix_remaining_order(thing)
            named = self._named.values()
            loaders = (each for each in named if is_a(each, "torch.utils.data", "DataLoader"))
            return iterators.reduce_loader_iterator(thing, loaders)
        if is_a(thing, "tqdm", "tqdm"):
            return partial(sys.modules["tqdm"].tqdm, disable=True), ()
        return own_files.reduce_file(thing) if own_files.is_file(thing) else NotImplemented

    def close(self) -> None:
        self.updates.close()
        for holder, key, wrapper in self._replaced:
            if (members_of(holder)[1] or {}).get(key) is wrapper:
                put_members(holder, {key: wrapper.wrapped})

    def _walk(self, roots: Mapping[str, Any]) -> None:
        def skip(thing: Any) -> bool:
            if id(thing) in self._loaders or id(thing) in self._saved_elsewhere:
                return True
            if type(thing) is GeneratorType and thing.gi_running:  # That of the run's own epochs.
                return True
            is_fed = self._loaders and _is_iterator(thing)
            return _is_service(thing) or bool(is_fed and iterators.wraps_any(thing, self._loaders))

        Snapshot.__init__(self, roots, follow_globals=False, skip=skip, limit=_MAX_OBJECTS)

    def _count_iterators(self) -> list[tuple[Any, Any, CountedIterator]]:
        """Put a wrapper in each one's place. Returns those places, with their wrappers."""
        wrappers: dict[int, CountedIterator] = {}
        replaced = []
        for each in self.watched.values():
            for key, member in (each.members or {}).items():
                is_new = _is_iterator(member) and self.is_watched(member)
                if is_new and not (
                    issubclass(type(each.value), tuple) or _is_inside_iterator(each)
                ):
                    wrapper = wrappers.setdefault(id(member), CountedIterator(member))
                    put_members(each.value, {key: wrapper})
                    replaced.append((each.value, key, wrapper))
        return replaced

    def _without_services(self, path: str, content: ObjectState) -> ObjectState:
        """A handle that is opened on first use is left out, and so is opened again."""
        if not content.is_update:
            return content
        before = self.watched[path].members or {}

        def is_left(key: Any, new: Any) -> bool:
            is_handle = _is_service(new) or type(new) is np.memmap
            is_log = own_files.is_file(new) and not new.closed and new.writable()
            return is_handle and not is_log and id(new) not in self._paths and key in before

        return content._replace(value={k: v for k, v in content.value.items() if not is_left(k, v)})

    def _signs_of_set_up(self) -> Iterator[tuple[str, tuple[str, list[float]]]]:
        """For data, what must be equal after a resume, and what may differ by rounding."""
        for path, each in self.watched.items():
            value, members = each.value, each.members or {}
            if is_array(value):
                with suppress(Exception):  # It is lazy, sparse or on no device.
                    sample = sample_of(value, 8)
                    is_float = sample.dtype.kind == "f"
                    names = list(map(_portable, sample.tolist()))
                    exact = repr((tuple(value.shape), is_float or names)).encode()
                    yield path, (str(zlib.crc32(exact)), sample.tolist() if is_float else [])
            elif len(members) >= 16 and issubclass(type(value), dict | list | tuple):
                kinds = set(map(type, members.values()))
                if kinds == {int} or (kinds == {str} and not isinstance(value, dict)):
                    items = (f"{k!r}:{_portable(v)}" for k, v in members.items())
                    exact = repr(sorted(items)).encode()
                    if all(map(is_plain, members)):
                        yield path, (str(zlib.crc32(exact)), [])

    @cached_property
    def _by_storage(self) -> dict[int, Any]:
        tensors = (each for each in self._named.values() if is_a(each, "torch", "Tensor"))
        return {id(t.untyped_storage()): t for t in tensors if _is_dense(t)}

    def _reduce_tensor(self, tensor: Any) -> Any:
        """torch's own way would copy all of the memory that a slice lies in."""
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        base = self._by_storage.get(id(tensor.untyped_storage()))
        is_view = base is not None and base.untyped_storage() is tensor.untyped_storage()
        if base is not None and is_view and base.dtype == tensor.dtype:
            return _view_of, (base, *layout)
        torch = sys.modules["torch"]
        is_slice = tensor.untyped_storage().nbytes() != tensor.nbytes
        own = tensor.detach().resolve_conj().resolve_neg().to("cpu", copy=is_slice)
        memory = torch.empty(0, dtype=torch.uint8).set_(own.untyped_storage()).numpy()
        kind = own.dtype, str(tensor.device), tensor.requires_grad and tensor.is_leaf
        return _tensor_from, (memory, tuple(own.shape), own.stride(), *kind)

    def _cause(self, contents: Mapping[str, ObjectState]) -> str:
        for path, content in contents.items():
            members = content.value if type(content.value) is dict else {None: content}
            for key, member in members.items():
                try:
                    self.dumps((key, member))
                except Exception:
                    is_item = issubclass(type(self.watched[path].value), dict)
                    part = "" if key is None else f"[{key!r}]" if is_item else f".{key}"
                    return (self._label(path) + part).lstrip(" .")
        return "a gradient"

    def _label(self, path: str) -> str:
        return self.watched[path].label.lstrip(" .")


class UpdateWatcher:
    """Knows which optimizers have stepped, and whether they have used their gradients."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        # A wrapper, such as Accelerate's, has no hooks. The optimizer inside it has.
        self._optimizers = [
            each for each in optimizers if "_optimizer_step_post_hooks" in vars(each)
        ]
        self._ever: set[int] = set()
        self._now: set[int] = set()
        self._hooks = [each.register_step_post_hook(self._note) for each in self._optimizers]

    def has_updated(self) -> bool:
        """Whether every optimizer that is in use has stepped since this last said yes."""
        self._ever |= self._now
        if self._hooks and not (self._now and self._now == self._ever):
            return False
        self._now = set()
        return True

    def unused_gradients(self) -> list[tuple[Any, Any]]:
        """Those that are being accumulated. The next step clears any others."""
        return [
            (parameter, parameter.grad)
            for each in self._optimizers
            if (last := _last_gradient(each)) is not None
            and getattr(last, "used_at_version", None) != last._version  # noqa: SLF001
            for group in each.param_groups
            for parameter in group["params"]
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._now.add(id(optimizer))
        if (last := _last_gradient(optimizer)) is not None:
            last.used_at_version = last._version  # noqa: SLF001


def _all_items(container: Any) -> tuple[list[Any], int]:
    """Its keys and values, and the checksum of a dict's small arrays, such as a Q-table's rows."""
    if not isinstance(container, dict):
        return list(container), 0
    values, checksum = list(dict.values(container)), 0
    if values and type(first := values[0]) is np.ndarray and first.nbytes * len(values) < 8 << 20:
        checksum = zlib.crc32(b"".join(v.tobytes() for v in values if type(v) is np.ndarray))
    return [*dict.keys(container), *values], checksum


def _last_gradient(optimizer: Any) -> Any:
    for group in optimizer.param_groups:
        for parameter in reversed(group["params"]):
            if parameter.grad is not None:
                return parameter.grad
    return None


def _portable(item: object) -> object:
    """Without an address, or a folder: the same files may lie in another on another host."""
    if isinstance(item, str | PurePath):
        return str(item).rpartition("/")[2]
    return item if is_plain(item) else type(item).__name__


def is_stateful_data(thing: object) -> bool:
    """A loader or a stream that saves its own place."""
    is_data = isinstance(thing, Iterable) and not isinstance(thing, Mapping)
    return is_data and hasattr(thing, "state_dict") and not is_a(thing, "torch.nn", "Module")


def _parts_saved(thing: Any) -> list[Any]:
    """The large parts of an object in ``checkpoint=``, which the weights file holds."""
    if is_a(thing, "torch.optim", "Optimizer"):
        return [thing.state]
    if is_a(thing, "torch.nn", "Module"):
        parts = list(thing.state_dict(keep_vars=True).values())
    else:
        parts = [] if is_stateful_data(thing) else [thing.state_dict()]
    for part in parts:
        if isinstance(part, dict | list | tuple):
            parts += part.values() if isinstance(part, dict) else part
    tensors = (part for part in parts if is_a(part, "torch", "Tensor"))
    return [each for each in tensors if not sys.modules["torch"].nn.parameter.is_lazy(each)]


def _is_service(thing: object) -> bool:
    if (known := _is_service_class(type(thing))) is not None:
        return known
    with suppress(AttributeError):  # Any other library's object that has a thread or a lock.
        members = object.__getattribute__(thing, "__dict__").values()
        return any(issubclass(type(member), _CONNECTIONS) for member in members)
    return False


@per_class
def _is_service_class(kind: type) -> bool | None:
    """``None`` if it depends on the object."""
    modules = [f"{base.__module__}." for base in kind.__mro__]
    if "torch.nn.modules.module." in modules:
        return False
    prefixes = tuple(f"{name}." for name in _SERVICES)
    if issubclass(kind, (Observer, *own_files.FILES)) or any(
        m.startswith(prefixes) for m in modules
    ):
        return True
    is_standard = modules[0].partition(".")[0] in sys.stdlib_module_names
    return False if is_standard or is_users_class(kind) or hasattr(kind, "state_dict") else None


def _is_iterator(thing: object) -> bool:
    """One of the user's own class is not counted, since its attributes say where it is."""
    kind = type(thing)
    return hasattr(kind, "__next__") and not (is_users_class(kind) or issubclass(kind, io.IOBase))


def _is_inside_iterator(watched: Watched | None) -> bool:
    return watched is not None and (
        _is_iterator(watched.value) or _is_inside_iterator(watched.parent)
    )


def _is_dense(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_plain_tensor = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return bool(is_plain_tensor and tensor.layout == torch.strided and not is_special)


def _view_of(base: Any, shape: Any, stride: Any, offset: int) -> Any:
    return base.detach().as_strided(shape, stride, offset)


def _tensor_from(
    memory: Any, shape: Any, stride: Any, dtype: Any, device: str, requires_grad: bool
) -> Any:
    import torch

    storage = torch.tensor(memory).untyped_storage()
    tensor = torch.empty(0, dtype=dtype).set_(storage, 0, shape, stride)
    try:
        tensor = tensor.to(device)
    except (AssertionError, RuntimeError):  # This attempt runs on a host without that device.
        tensor = tensor.to(default_device())
    return tensor.requires_grad_(requires_grad)
