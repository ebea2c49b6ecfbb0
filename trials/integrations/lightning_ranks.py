"""A Lightning trainer on a trial's ranks, with the values that one process would log.

Lightning gives the ranks equal parts of the validation set, by repeating some samples, and without
``sync_dist`` it reduces a value over the batches of one rank alone. Both are put right here.
"""

# ruff: noqa: SLF001

from __future__ import annotations

import inspect
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..context import current_context, current_ranks
from ..introspection import is_users, is_users_class, nested_code
from ..result import Refusal
from .driver import Overrides
from .lightning_resume import SAMPLES, open_sums

_VALIDATING = ("forward", "validation_step", "on_validation_epoch_end")
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "trialyard.")
# `gather` alone is torch's indexing.
_COLLECTIVE = re.compile(r"(?!gather$).*gather.*|all_reduce.*|dist|distributed|strategy", re.I)


def check_processes(trainer: Any) -> None:
    processes, ranks = trainer.num_devices * trainer.num_nodes, current_ranks().size
    if processes != ranks:
        raise Refusal(
            f"The trainer would use {processes} process(es), and this trial has {ranks}. Pass "
            f"Trainer(devices={ranks}, num_nodes=1), or start it with trialyard run "
            f"--nproc-per-trial {trainer.num_devices}."
        )
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if ranks > 1 and not (environment and environment.creates_processes_externally):
        raise Refusal(
            "The trainer would start processes of its own, beside this trial's ranks. "
            "Pass Trainer(strategy='ddp'), and no cluster environment."
        )
    launcher = type(trainer.strategy.launcher).__name__
    is_sharded = trainer.strategy.restore_checkpoint_after_setup
    if is_sharded or launcher == "_MultiProcessingLauncher":
        raise Refusal(
            f"fit_lightning can't follow a {type(trainer.strategy).__name__} that shards the model "
            "or trains in another process. Pass Trainer(strategy='auto')."
        )


def own_port(trainer: Any, overrides: Overrides) -> None:
    """Within a Slurm job, Lightning would give the process groups of all workers the same port."""
    is_alone = current_context() is not None and current_ranks().size == 1
    if is_alone and getattr(trainer.strategy, "cluster_environment", None):
        before = os.environ.get("MASTER_PORT")
        with socket.create_server(("127.0.0.1", 0)) as server:
            os.environ["MASTER_PORT"] = str(server.getsockname()[1])
        overrides.callback(os.environ.update, {"MASTER_PORT": before} if before else {})
        overrides.callback(os.environ.pop, "MASTER_PORT", None)


def share_validation(trainer: Any, overrides: Overrides) -> None:
    """Have each sample validated once, where the ranks then still take equally many steps.

    Any step may wait for the other ranks. And a model that gathers tensors needs equal parts.
    """
    if current_ranks().size == 1:
        return
    loop = trainer.fit_loop.epoch_loop.val_loop

    def end_loader(store: Callable[[], None]) -> None:
        add_up(loop)
        store()

    def without_repeats(resolve: Callable[..., Any], loader: Any, shuffle: bool, mode: str) -> Any:
        sampler, size = resolve(loader, shuffle, mode), loader.batch_size
        if mode != "train" and sampler is not loader.sampler and size and not loader.drop_last:
            samples, ranks = len(sampler.dataset), sampler.num_replicas
            # Its last batch must neither vanish nor shrink to one sample, which `squeeze` spoils.
            if samples // ranks % size > 1:
                sampler.total_size = samples
                sampler.num_samples = len(range(sampler.rank, samples, ranks))
        return sampler

    overrides.wrap(loop, "_store_dataloader_outputs", end_loader)
    names = _names_used_by([*trainer.lightning_module.modules(), *trainer.callbacks])
    if not any(map(_COLLECTIVE.fullmatch, names)):
        overrides.wrap(trainer._data_connector, "_resolve_sampler", without_repeats)


def add_up(loop: Any) -> None:
    """Reduce what the loop's steps have logged over all ranks, before a callback reads it."""
    if (ranks := current_ranks()).size == 1:
        return
    sums = open_sums(loop)
    own = {key: (float(r.value), int(vars(r).get(SAMPLES, 0))) for key, r in sums.items()}
    everyones = ranks.all_gather(own)
    for key, result in sums.items():
        values, samples = zip(*(each[key] for each in everyones if key in each), strict=True)
        parts, is_mean = result.value.new_tensor(values), result.meta.is_mean_reduction
        result._computed = parts.sum() / sum(samples) if is_mean else result.meta.reduce_fx(parts)


def agreed_value(monitor: str, own: float | None) -> float | None:
    """What is logged at the validation's end can't be added up, so the ranks must agree."""
    values = [value for value in current_ranks().all_gather(own) if value is not None]
    if values and not np.allclose(values, values[0], rtol=1e-4, atol=0, equal_nan=True):
        raise Refusal(
            f"{monitor} differs between the ranks ({values}), since each has measured its "
            "own part of the data. Log it as a TorchMetrics object, which sees the whole set; "
            "or, if it is a mean, with sync_dist=True."
        )
    return values[0] if values else None


def _names_used_by(parts: Iterable[Any]) -> set[str]:
    """In the user's methods and all the code that those name, and in a library's validation."""
    kinds = {kind for part in parts for kind in type(part).__mro__}
    found = [
        method
        for kind in kinds
        if not kind.__module__.startswith(_FRAMEWORKS)
        for name, method in vars(kind).items()
        if is_users_class(kind) or name in _VALIDATING
    ]
    names: set[str] = set()
    for thing in found:  # The list grows meanwhile.
        if inspect.isclass(thing) and is_users_class(thing):
            found += (each for each in vars(thing).values() if not inspect.isclass(each))
        elif type(thing) in (staticmethod, classmethod):
            found.append(thing.__func__)
        elif inspect.isfunction(thing) and inspect.isfunction(function := inspect.unwrap(thing)):
            codes = nested_code(function.__code__)
            new = {name for code in codes for name in code.co_names} - names
            names |= new
            found += _users_things(map(function.__globals__.get, new))
    return names


def _users_things(named: Iterable[Any]) -> Iterator[Any]:
    """The classes and the user's functions among these, and in the user's modules among them."""
    for thing in named:
        is_own_module = inspect.ismodule(thing) and is_users(vars(thing))
        for each in vars(thing).values() if is_own_module else [thing]:
            if inspect.isclass(each) or (inspect.isfunction(each) and is_users(each.__globals__)):
                yield each
