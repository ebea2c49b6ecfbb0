"""A snapshot of a training loop's objects, with what only such a loop carries.

That is its place in iterators and files, and its tensors' gradients and hooks. The snapshot also
tells whether the set-up has made the same data as in the attempt that was saved.
"""

from __future__ import annotations

import io
import json
import os
import random
import re
import sys
import threading
import weakref
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ...observers import Observer
from ..batches import on_devices
from ..introspection import (
    is_a,
    is_array,
    is_lru_cache,
    is_optimizer,
    is_plain,
    is_standard,
    is_stateful,
    is_tensor,
    is_users,
    is_users_class,
    module_of,
    nested_code,
    per_class,
)
from ..object_state import (
    MAX_PARTS,
    Change,
    Fingerprint,
    ObjectState,
    Variable,
    Watched,
    checksum_of,
    members_of,
    put_members,
    put_state,
    sample_of,
    state_of,
)
from ..properties import (
    STATE_IN_C,
    Properties,
    environment_in,
    is_out_of_reach,
    mark,
    parts_by_class,
)
from ..snapshot import CONTAINERS, Snapshot, Unsavable, is_shared, lineage
from . import iterators, own_files, tensors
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
    *("lightning.fabric.loggers", "lightning_fabric.loggers"),
)
_SERVICE_CLASSES = (Observer, type(os.environ), *own_files.FILES)
_CONNECTIONS = (threading.Thread, type(threading.Lock()), type(threading.RLock()))
_SETTINGS = (SimpleNamespace, Namespace, dict, Variable)
_MAX_OBJECTS = 200_000  # A model has about 15 for each of its modules.
_MAX_COMPARED = 64
_INTERPRETER = os.urandom(8)  # With a process id, it tells this process from any other.


class LoopSnapshot(Snapshot):
    def __init__(
        self,
        roots: Mapping[str, Any],
        restored: Iterable[Any],
        named: Mapping[str, Any],
        unsaved: Iterable[Any],
        objective: Callable[..., Any] | None,
    ) -> None:
        """Changes may refer to the ``named`` and the ``unsaved`` objects, which are not watched.

        With an ``objective``, all that it reaches is watched too, and so are the globals.
        """
        restored = list(restored)
        self._roots = {**roots, "objective": objective}
        self._observers = {id(each) for each in roots.values() if issubclass(type(each), Observer)}
        self._loaders = {id(each) for each in restored if is_stateful_data(each)}
        self._saved_elsewhere = {id(part): part for each in restored for part in _parts_saved(each)}
        self._restored_optimizers = list(filter(is_optimizer, restored))
        self._saved_elsewhere |= {id(each): each for each in unsaved}

        shared = {"objective": objective} if objective else None
        walk = partial(
            super().__init__,
            roots,
            follow_globals=False,
            shared=shared,
            skip=self._is_skipped,
            limit=_MAX_OBJECTS,
            hidden_parts=_hidden_parts,
        )
        walk()
        self._replaced = self._count_iterators()
        if self._replaced:
            walk()
        self._name_what_lasts(named)
        self._things = [each for each in self.objects() if type(each) not in CONTAINERS]
        self._out_of_reach = next(filter(is_out_of_reach, self._things), None)
        self._arrays = list(filter(is_array, self._things))
        self._tensors = [(t, tensors.attached_to(t)) for t in filter(is_tensor, self._arrays)]
        self._memories = tensors.Memories(tensor for tensor, _ in self._tensors)
        self._first_weights = [
            (tensor, checksum_of(tensor, is_sampled=True))
            for tensor, _ in (self._tensors if self._replaced else ())
            if is_a(tensor, "torch.nn", "Parameter")
        ]
        self.gradients = tensors.Gradients((), ())
        self._gradients_to_clear: list[tuple[Any, None]] = []
        self._read_files = [
            (file, own_files.position_in(file))
            for file in self._things
            if own_files.is_file(file) and not file.closed and not file.writable()
        ]
        self._fingerprints = {
            path: Fingerprint(each.value, self._paths, looks_inside=not is_shared(each))
            for path, each in self.watched.items()
            if (each.size or each.kind not in CONTAINERS) and _is_partly_seen(each)
        }
        self._reducer, self._has_drawn = tensors.ArrayReducer(()), False
        self._signs = dict(islice(self._signs_of_set_up(), _MAX_COMPARED))
        self._signs_as_text = json.dumps(self._signs)

    def is_watched(self, thing: object) -> bool:
        return id(thing) in self._by_id

    def objects(self) -> Iterable[Any]:
        return self._named.values()

    def texts(self, codes: Iterable[CodeType]) -> dict[str, str]:
        """What the trial may name files by, as ``args.out`` or a writer's ``log_dir``.

        A date is given in each format that its functions, or these ``codes``, spell out.
        """
        codes = [*codes, *(function.__code__ for function in self.functions)]
        found = {}
        for path, thing in self._named.items():
            members = None
            if (watched := self.watched.get(path)) is None:
                members = members_of(thing)[1] if is_service(thing) else None
            elif watched.size and (watched.kind in _SETTINGS or is_users_class(watched.kind)):
                members = watched.members
            for key, member in (members or {}).items():
                is_number = type(member) is int and member.bit_length() <= 128
                if is_number or issubclass(type(member), str | PurePath):
                    found[f"{path}.{key}"] = str(member)
                elif type(member) is float and 1e9 < member < 1e10:  # It may be a time.
                    found |= {f"{path}.{key}": str(member), f"{path}.{key}:d": str(int(member))}
                elif type(member) is datetime:
                    for form in (c for code in codes for c in code.co_consts if type(c) is str):
                        if re.search("%[YyHM]", form):
                            found[f"{path}.{key}:{form}"] = member.strftime(form)
        return found

    def watch_gradients(self) -> None:
        """It costs each step a hook, so it is for a loop that does not say when it updates."""
        optimizers = filter(is_optimizer, self._things)
        self.gradients = tensors.Gradients(optimizers, (tensor for tensor, _ in self._tensors))

    def capture(self) -> bytes:
        if (thing := self._out_of_reach) is not None:
            raise Unsavable(
                f"The state of `{self._paths[id(thing)].partition(':')[2].lstrip(' .')}` can't be "
                f"saved. Make that {type(thing).__name__} anew in each epoch."
            )
        self._check_iterators_repeat()
        changes, prints = self.changes(), self._fingerprints
        # Containers within whose items something has changed. They are saved whole.
        deep = {path for path, each in prints.items() if each.has_changed_inside()}
        moved = {path for path, each in prints.items() if path in deep or each.has_new_items()}
        deep |= {up.path for c in changes for up in lineage(c.watched.parent) if up.is_sampled}
        changes += [Change(self.watched[path]) for path in sorted(moved)]
        contents = {p: self._without_services(p, c) for p, c in self.contents(changes).items()}
        for path in contents:
            if module_of(type(value := self.watched[path].value)) == "itertools":
                raise Unsavable(
                    f"The place in `{self._label(path)}` can't be saved. Keep that "
                    f"{type(value).__name__}() in a variable or a list, and not in a tuple."
                )
        self.touch(contents)  # A replay starts from an earlier capture, and has to undo that.
        orders, tails = {}, {}
        for path in contents.keys() - deep:
            watched = self.watched[path]
            if type(watched.value) is not list:
                continue
            if is_shared(watched) and _is_only_longer(watched):
                tails[path] = watched.size, contents.pop(path).value[watched.size :]
            elif path in prints and (order := prints[path].order()):
                orders[path], contents[path] = np.array(order, np.int32), ObjectState([])
        state = {
            "places": [(wrapper, wrapper.place()) for _, _, wrapper in self._replaced],
            "positions": self._positions(),
            "orders": orders,
            "tails": sorted(tails.items()),
            "process": (_INTERPRETER, os.getpid()),
            "gradients": self.gradients.carried(),
            "attached": [
                (tensor, now)
                for tensor, before in self._tensors
                if (now := tensors.attached_to(tensor))
                and any(before.get(name, now) is not value for name, value in now.items())
            ],
        }
        moved_tensors = self._memories.moved()
        state["devices"] = self._memories.devices(moved_tensors)
        self._reducer, self._has_drawn = tensors.ArrayReducer(self._arrays, moved_tensors), False
        data = self._pickled(state, contents)
        if views := self._memories.views(moved_tensors, self._reducer.is_shared):
            data = self._pickled(state := state | {"views": views}, contents)
        if states := self._reducer.states_pointed_into(self._restored_optimizers):
            data = self._pickled(state := state | {"optimizer states": states}, contents)
        if self._reducer.has_split_a_view:
            data = self._pickled(state, contents)
        self._reducer = tensors.ArrayReducer(())  # It holds on to what it has saved.
        # An iterator has drawn from a generator, whose state was taken before that.
        return self.capture() if self._has_drawn else data

    def put_back(self, data: bytes) -> Callable[[], None]:
        try:
            state, contents = self.loads(data)
            for path, order in state["orders"].items():
                contents[path] = ObjectState([self._fingerprints[path].items[at] for at in order])
            if missing := {*contents, *dict(state["tails"])} - self.watched.keys():
                raise KeyError(min(missing))
        except (LookupError, AttributeError, ValueError) as error:
            raise CheckpointMismatch(f"the set-up no longer makes {error}") from None
        for iterator, place in state["places"]:
            iterator.advance_to(*place)
        for file, position in state["positions"]:
            if position is not None:
                file.seek(position)
        for path, (size, tail) in state["tails"]:
            # Other trials add to a shared list too. The process that added these still has them.
            watched = self.watched[path]
            if size == watched.size or state["process"] != (_INTERPRETER, os.getpid()):
                contents[path] = ObjectState([*watched.value[: watched.size], *tail])
        placed = [(t, on_devices(t.detach(), device)) for t, device in state.get("devices", ())]
        views = tensors.move([*placed, *state.get("views", ())])
        undo_contents = self.put(contents)
        states = tensors.put_states(state.get("optimizer states", ()))
        for tensor, attributes in state["attached"]:
            tensors.attach(tensor, attributes)
        for tensor, gradient in [*self._gradients_to_clear, *state["gradients"]]:
            tensor.grad = gradient
        self._gradients_to_clear = [(tensor, None) for tensor, _ in state["gradients"]]

        def undo() -> None:
            tensors.put_states(states)
            undo_contents()
            tensors.move(reversed(views))

        return undo

    def put_back_within_call(self, data: bytes) -> None:
        """Objects that the loop has made stay the same objects, and get the saved state.

        A caller may hold one out of our reach, as in ``history["loss"].append(train_epoch())``.
        """
        before = Snapshot(self._roots, skip=self._is_skipped).watched
        self.put_back(data)
        after = Snapshot(self._roots, skip=self._is_skipped).watched
        # These are still in use, are the set-up's own, or lie where they can't be exchanged.
        fixed = {id(each.value) for each in before.values()}
        fixed &= {id(each.value) for each in after.values()}
        fixed |= self._paths.keys()
        for each in after.values():
            if issubclass(type(each.value), tuple):
                fixed.update(map(id, each.value))
            elif type(each.value) in (MethodType, BuiltinMethodType):
                fixed.add(id(each.value.__self__))
        kept = {}
        for path in before.keys() & after.keys():
            old, new = before[path].value, after[path].value
            is_simple = type(new) in (list, dict, set, deque) or is_users_class(type(new))
            if is_simple and type(old) is type(new) and fixed.isdisjoint((id(old), id(new))):
                kept[id(new)] = old, after[path]
        for holder in after.values():
            members = (holder.members or {}).items()
            put_members(holder.value, {k: kept[id(v)][0] for k, v in members if id(v) in kept})
        for old, new in kept.values():
            put_state(old, state_of(Change(new)))

    def set_up(self) -> tuple[str, list[str]]:
        """Signs of the set-up's data, and those that the loop has changed or replaced."""

        def is_changed(path: str) -> bool:
            each = self.watched[path]
            replaced = self._touched.get(each.parent.path) if each.parent else None
            return path in self._touched or not each.names.isdisjoint(replaced or ())

        return self._signs_as_text, sorted(filter(is_changed, self._signs))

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
        if kind is FunctionType and id(thing.__code__) in self._paths and not thing.__closure__:
            parts = thing.__code__, thing.__globals__, thing.__defaults__, thing.__kwdefaults__
            return _function, (*parts, vars(thing))
        if kind is FunctionType and (outer := _outer_function(thing)):
            return _inner_function, (outer, thing.__qualname__)
        if kind is weakref.ref and is_tensor(thing()):  # Pyro's parameters have those.
            return weakref.ref, (thing(),)
        if kind is GeneratorType and thing.gi_frame is None:
            return iter, ((),)
        if is_a(thing, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
            self._has_drawn |= iterators.fix_remaining_order(thing)
            loaders = (t for t in self.objects() if is_a(t, "torch.utils.data", "DataLoader"))
            return iterators.reduce_loader_iterator(thing, loaders)
        if any(base.__name__ == "_ModeIterator" for base in kind.__mro__):
            return object.__new__, (kind,), vars(thing)  # Lightning's would drop its iterators.
        if is_a(thing, "tqdm", "tqdm"):
            return partial(sys.modules["tqdm"].tqdm, disable=True), ()
        if own_files.is_file(thing):
            return own_files.reduce_file(thing)
        return self._reducer.reduce(thing)

    def close(self) -> None:
        self.gradients.close()
        for holder, key, wrapper in self._replaced:
            if (members_of(holder)[1] or {}).get(key) is wrapper:
                put_members(holder, {key: wrapper.wrapped})
        del self._skip  # It refers to this object, and the model must not wait for a collection.

    def _name_what_lasts(self, named: Mapping[str, Any]) -> None:
        """That includes the global generators, and the code of lambdas that the loop may make."""
        generators = {
            f"{each.__name__}.random": getattr(each.random, "__self__", None)
            for each in (random, np.random)
        }
        for name, thing in {**named, **generators}.items():
            if not is_plain(thing):
                self.name(thing, f"global:{name}")
        for function in self.functions:
            self.name(function.__globals__, f"module:{function.__module__}")
            for code in nested_code(function.__code__):
                text = repr((code.co_code, code.co_names, list(filter(is_plain, code.co_consts))))
                self.name(code, f"code:{code.co_qualname}:{zlib.crc32(text.encode())}")

    def _is_skipped(self, thing: Any) -> bool:
        if (key := id(thing)) in self._loaders or key in self._saved_elsewhere:
            return True
        if type(thing) in CONTAINERS or key in self._observers:
            return False
        if type(thing) is GeneratorType and thing.gi_running:  # That of the run's own epochs.
            return True
        is_fed = self._loaders and _is_iterator(thing)
        return is_service(thing) or bool(is_fed and iterators.wraps_any(thing, self._loaders))

    def _check_iterators_repeat(self) -> None:
        """A resume draws their items again with the first weights, which may give other items."""
        for _, name, wrapper in self._replaced:
            used = ((t, first) for t, first in self._first_weights if id(t) in wrapper.weights_used)
            if any(checksum_of(tensor, is_sampled=True) != first for tensor, first in used):
                raise Unsavable(
                    f"The place in `{name}` can't be saved, since it runs the model, which the "
                    "loop changes. Write it as a class with __next__."
                )

    def _positions(self) -> list[tuple[Any, int | None]]:
        """Of the files that the loop reads."""
        found = [(f, now) for f, at in self._read_files if (now := own_files.position_in(f)) != at]
        for file, position in found:
            if position is None and not (file.closed or self._replaced):
                raise Unsavable(
                    f"The place in {file.name} can't be saved. Read that file with readline()."
                )
        return found

    def _pickled(self, state: Mapping[str, Any], contents: Mapping[str, ObjectState]) -> bytes:
        with suppress(Exception):
            return self.dumps((state, contents))
        with suppress(Unsavable):
            own = {path: content for path, content in contents.items() if path in self.own}
            contents = own | self.savable({p: c for p, c in contents.items() if p not in own})
        try:
            return self.dumps((state, contents))
        except Exception as error:
            raise Unsavable(
                f"{self._cause(state, contents)} can't be saved: {error}. Make it before the "
                "loop, or anew in each epoch, or keep it in a form that pickle can save."
            ) from None

    def _count_iterators(self) -> list[tuple[Any, Any, CountedIterator]]:
        """Put a wrapper in each one's place. Returns those places, with their wrappers."""
        wrappers: dict[int, CountedIterator] = {}
        replaced = []
        for each in self.watched.values():
            for key, member in (each.members or {}).items():
                is_new = type(member) not in CONTAINERS and _is_iterator(member)
                is_new = is_new and self.is_watched(member)
                if is_new and not (
                    issubclass(type(each.value), tuple) or _is_inside_iterator(each)
                ):
                    wrapper = wrappers.setdefault(id(member), CountedIterator(member))
                    put_members(each.value, {key: wrapper})
                    replaced.append((each.value, key, wrapper))
        return replaced

    def _without_services(self, path: str, content: ObjectState) -> ObjectState:
        """A handle that is opened on first use is left out, and so is opened again.

        So is a class that a library makes on first use, as PyTorch Forecasting does for outputs.
        """
        if not content.is_update:
            return content
        before = self.watched[path].members or {}

        def is_left(key: Any, new: Any) -> bool:
            if type(new) is type and "<locals>" in new.__qualname__:
                return not is_users_class(new) and key not in before
            is_handle = is_service(new) or type(new) is np.memmap
            is_handle &= not is_a(new, "concurrent.futures", "Future")  # That holds a result.
            is_log = own_files.is_file(new) and not new.closed and new.writable()
            return is_handle and not is_log and id(new) not in self._paths and key in before

        return content._replace(value={k: v for k, v in content.value.items() if not is_left(k, v)})

    def _signs_of_set_up(self) -> Iterator[tuple[str, tuple[str, list[float]]]]:
        """For data, what must be equal after a resume, and what may differ by rounding."""
        for path, each in self.own.items():
            value, members = each.value, each.members or {}
            if each.members is not None and len(members) < 16:
                continue
            if any(up.is_shared and type(up.value) in (list, dict) for up in lineage(each)):
                continue  # What it holds depends on the trials that this process has run.
            if is_array(value):
                with suppress(Exception):  # It is lazy, sparse or on no device.
                    sample = sample_of(value, 8)
                    is_float = sample.dtype.kind == "f"
                    names = list(map(_portable, sample.tolist()))
                    exact = repr((tuple(value.shape), is_float or names)).encode()
                    yield path, (str(zlib.crc32(exact)), sample.tolist() if is_float else [])
            elif issubclass(type(value), dict | list | tuple):
                kinds = set(map(type, members.values()))
                if kinds == {int} and self._paths.keys() & {*members, *members.values()}:
                    continue  # They are ids, which differ in each attempt.
                if kinds == {int} or (kinds == {str} and not isinstance(value, dict)):
                    items = (f"{k!r}:{_portable(v)}" for k, v in members.items())
                    exact = repr(sorted(items)).encode()
                    if all(map(is_plain, members)):
                        yield path, (str(zlib.crc32(exact)), [])

    def _cause(self, state: Mapping[str, Any], contents: Mapping[str, ObjectState]) -> str:
        parts = [(self._label(path), tail) for path, tail in state["tails"]]
        parts += [(self._paths[id(t)].partition(":")[2], now) for t, now in state["attached"]]
        for path, content in contents.items():
            parts.append((self._label(path), content.kind))
            members = content.value if type(content.value) is dict else {None: content}
            is_item = issubclass(type(self.watched[path].value), dict)
            for key, member in members.items():
                name = "" if key is None else f"[{key!r}]" if is_item else f".{key}"
                is_variable = path.startswith("&")
                parts.append((self._label(path) + ("" if is_variable else name), (key, member)))
        for label, part in parts:
            try:
                self.dumps(part)
            except Exception:
                return f"`{label.lstrip(' .')}`"
        return "A variable or a gradient"

    def _label(self, path: str) -> str:
        return self.watched[path].label.lstrip(" .")


def _function(code: Any, namespace: Any, defaults: Any, keywords: Any, attributes: Any) -> Any:
    function = FunctionType(code, namespace, argdefs=defaults)
    function.__kwdefaults__, function.__dict__ = keywords, attributes
    return function


def _outer_function(function: FunctionType) -> FunctionType | None:
    """That of a library which can make this one again, such as a hook that it has registered."""
    outer, is_inner, name = function.__qualname__.partition(".<locals>.")
    has_state = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    with suppress(KeyError, AttributeError, StopIteration):
        if is_inner and name.isidentifier() and not (has_state or vars(function)):
            found: FunctionType = attrgetter(outer)(sys.modules[function.__module__])
            is_same = _inner_function(found, function.__qualname__).__code__ is function.__code__
            return found if is_same else None
    return None


def _inner_function(outer: FunctionType, name: str) -> FunctionType:
    code = next(each for each in nested_code(outer.__code__) if each.co_qualname == name)
    return FunctionType(code, outer.__globals__)


def _is_partly_seen(watched: Watched) -> bool:
    """A long container, or an object that keeps its state in C, such as an ``lru_cache``.

    What all trials share is usually data or a cache, so there a sample has to do.
    """
    if watched.members is not None and watched.is_sampled:
        return watched.size <= MAX_PARTS or not is_shared(watched)
    is_opaque = watched.members is None and watched.checksum is None
    is_opaque &= not issubclass(type(watched.value), io.IOBase)
    return (is_opaque or is_lru_cache(watched.value)) and not is_shared(watched)


def _is_only_longer(watched: Watched) -> bool:
    now, before = watched.value, watched.members or {}
    return len(now) >= watched.size and all(now[at] is item for at, item in before.items())


def has_own_threads() -> bool:
    """What a thread of the user's fills or waits for starts again with that thread."""
    threads = threading.enumerate()
    targets = (getattr(vars(each).get("_target"), "__globals__", {}) for each in threads)
    return any(map(is_users, targets)) or any(is_users_class(type(each)) for each in threads)


def _environment_of(function: FunctionType) -> Mapping[str, Variable]:
    return environment_in(function.__code__) if is_users(function.__globals__) else {}


def _attribute(name: str, owner: Any) -> Mapping[str, Variable]:
    return {name: Variable(name, vars(owner))}


def _numbers_of_thread(local: Any) -> Mapping[str, Variable]:
    """Its other attributes are usually connections, which each attempt opens for itself."""
    own = vars(local)

    def read() -> str:
        return json.dumps({name: each for name, each in own.items() if type(each) in (int, float)})

    return Properties(numbers=(read, lambda text: own.update(json.loads(text)))).variables()


def _trials_in_memory(study: Any) -> Mapping[str, Variable]:
    """Of a study that the loop runs within the trial. One in a database lasts by itself."""
    from ...storage.optuna_private import storage_of  # It imports Optuna.

    is_in_memory = is_a(storage_of(study), "optuna.storages", "InMemoryStorage")
    return mark(lambda: len(study.get_trials(deepcopy=False))) if is_in_memory else {}


def _flag_of(event: Any) -> Mapping[str, Variable]:
    flag = Properties(is_set=(event.is_set, lambda on: event.set() if on else event.clear()))
    return {} if has_own_threads() else flag.variables()


_hidden_parts = parts_by_class(
    {
        "torch.Tensor": tensors.attached_to,
        "types.FunctionType": _environment_of,
        "collections.defaultdict": lambda each: {"default_factory": each.default_factory},
        # Some loops count their steps by a bar. An accelerator's is its place in an accumulation.
        "tqdm.tqdm": partial(_attribute, "n"),
        "accelerate.Accelerator": partial(_attribute, "step"),
        "trialyard.trials.run.Run": lambda run: {"__dict__": vars(run)},  # Its own are slots.
        "multiprocessing.sharedctypes.SynchronizedBase": lambda each: {"value": each.get_obj()},
        "multiprocessing.synchronize.Event": _flag_of,
        "threading.Event": _flag_of,
        "threading.local": _numbers_of_thread,
        "optuna.Study": _trials_in_memory,
        "tokenizers.Tokenizer": lambda each: mark(lambda: len(each.get_added_tokens_decoder())),
        "contextvars.ContextVar": lambda each: Properties(value=(each.get, each.set)).variables(),
        "queue.Queue": lambda each: {} if has_own_threads() else {"queue": each.queue},
        **STATE_IN_C,
    }
)


def _portable(item: object) -> object:
    """Without an address, or a folder: the same files may lie in another on another host."""
    if isinstance(item, str | PurePath):
        return str(item).rpartition("/")[2]
    return item if is_plain(item) else type(item).__name__


def is_stateful_data(thing: object) -> bool:
    """A loader or a stream that saves its own place."""
    is_data = isinstance(thing, Iterable) and not isinstance(thing, Mapping)
    return is_data and is_stateful(thing) and not is_a(thing, "torch.nn", "Module")


def _parts_saved(thing: Any) -> list[Any]:
    """The large parts of an object in ``checkpoint=``, which the weights file holds."""
    if is_optimizer(thing):
        return [thing.state]
    if is_a(thing, "torch.nn", "Module"):
        parts = list(thing.state_dict(keep_vars=True).values())
    else:
        parts = [] if is_stateful_data(thing) else [thing.state_dict()]
    for part in parts:
        if isinstance(part, dict | list | tuple):
            parts += part.values() if isinstance(part, dict) else part
    tensors = filter(is_tensor, parts)
    return [each for each in tensors if not sys.modules["torch"].nn.parameter.is_lazy(each)]


def is_service(thing: object) -> bool:
    """Whether it shows, records or connects, as a trial, a logger or a progress bar does."""
    if (known := _is_service_class(type(thing))) is not None:
        return known
    with suppress(AttributeError):  # Any other library's object that has a thread or a lock.
        members = object.__getattribute__(thing, "__dict__").values()
        return any(issubclass(type(member), _CONNECTIONS) for member in members)
    return False


@per_class
def _is_service_class(kind: type) -> bool | None:
    """``None`` if it depends on the object."""
    modules = [f"{module_of(base)}." for base in kind.__mro__]
    if "torch.nn.modules.module." in modules:
        return False
    prefixes = tuple(f"{name}." for name in _SERVICES)
    if issubclass(kind, _SERVICE_CLASSES) or any(m.startswith(prefixes) for m in modules):
        return True
    is_known = is_standard(kind) or is_users_class(kind) or hasattr(kind, "state_dict")
    return False if is_known else None


def _is_iterator(thing: object) -> bool:
    """One of the user's own class is not counted, since its attributes say where it is.

    Nor is a loader that is its own iterator. Its ``__iter__`` starts it again, and so uses some
    attribute or function, whereas an iterator's only returns ``self``.
    """
    kind = type(thing)
    if not hasattr(kind, "__next__") or is_users_class(kind) or issubclass(kind, io.IOBase):
        return False
    code = getattr(getattr(kind, "__iter__", None), "__code__", None)
    return not (code and code.co_names)


def _is_inside_iterator(watched: Watched | None) -> bool:
    return watched is not None and (
        _is_iterator(watched.value) or _is_inside_iterator(watched.parent)
    )
