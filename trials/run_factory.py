"""Checking a run's options, and putting its tracker together."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ..observers import Observer
from ..observers.formatting import parse_duration
from ..observers.gpu import GpuMonitor
from .batches import default_device
from .checkpoint.manager import CheckpointManager, Content, Interval
from .checkpoint.objects import Stateful, UserObjects
from .context import context_of
from .early_stopping import Direction, EarlyStopping, monitored_direction
from .observer_list import ObserverList, with_defaults
from .paths import paths_in_runner, standalone_paths
from .place_in_data import StepResume
from .run import Run
from .state import RunState
from .tracker import Tracker

if TYPE_CHECKING:
    import random

    import numpy
    import torch
    from optuna.trial import BaseTrial

    Saved = Stateful | torch.Generator | numpy.random.Generator | random.Random


class RunOptions(TypedDict, total=False):
    """The options that every way of training takes. ``observe`` says what they mean."""

    patience: int | None
    min_delta: float
    smoothing: float
    direction: Direction | None
    checkpoint_every: int | str | timedelta
    dir: str | Path | None
    observers: Sequence[Observer]
    progress: bool
    tensorboard: bool
    csv: bool


def observe(
    trial: BaseTrial | None,
    *,
    epochs: int,
    checkpoint: Mapping[str, Saved] | bool = True,
    resume_steps: bool = False,
    monitor: str | None = None,
    **options: Unpack[RunOptions],
) -> Run:
    """Give your own training loop progress, records, early stopping, pruning and resume.

    ::

        with observe(trial, epochs=30, patience=6, checkpoint={"model": model}) as run:
            for epoch in run.epochs():
                for x, y in run.steps(loader):
                    run.log(loss=train_step(x, y))
                run.report(validation_loss())
        return run.best

    Args:
        trial: An Optuna trial, live, frozen or fixed; or ``None``.
        epochs: The most epochs to train.
        patience: Stop after this many reports in a row that do not improve.
        min_delta: By how much the smoothed value must beat its best, to count as improving.
        smoothing: The weight of the past in that smoothed value: by default 0.3. 0 is none.
        direction: ``"minimize"`` or ``"maximize"``. By default it is the study's.
        checkpoint: The objects whose best state ``load_best`` gives, by name: anything with
            ``state_dict`` and ``load_state_dict``, and random generators. The loop's other
            variables are saved and restored without being named. ``False`` saves nothing.
        checkpoint_every: How often to save: a number of epochs, or a duration such as ``"10m"``.
            By default it is each epoch, though under the runner at most every two seconds reach the
            disk. The best weights are saved regardless.
        resume_steps: Save within an epoch too: when asked to stop, and as that duration passes.
        dir: The folder of a run outside ``trialyard run``. The same folder again resumes it.
        observers: More observers. One of a default observer's class takes its place.
        monitor: The reported value's name in the records: by default ``val_loss`` when
            minimizing, and ``val_score`` when maximizing.
        progress, tensorboard, csv: ``False`` switches that default observer off.
    """
    saved: Any = {} if checkpoint is None or isinstance(checkpoint, bool) else checkpoint
    if resume_steps and checkpoint is False:
        raise ValueError("resume_steps=True saves the run, and checkpoint=False forbids that.")
    # Outside the runner, a run without a folder of the user's choice is never resumed.
    may_resume = context_of(trial).info is not None or options.get("dir") is not None
    objects = (
        UserObjects(saved) if saved != {} or (may_resume and checkpoint is not False) else None
    )
    step_resume = StepResume(objects) if resume_steps and objects else None
    tracker = open_tracker(
        trial,
        epochs=epochs,
        content=objects,
        resume_steps=resume_steps,
        parts={"steps": step_resume} if step_resume else None,
        monitor=monitor,
        **options,
    )
    tracker.finishes_evaluation = resume_steps
    tracker.state.has_scheduler = any(hasattr(thing, "last_epoch") for thing in saved.values())
    return Run(tracker, saved, content=objects, step_resume=step_resume)


def open_tracker(
    trial: BaseTrial | None,
    *,
    epochs: int,
    content: Content | None,
    monitor: str | None,
    resume_steps: bool = False,
    parts: Mapping[str, Stateful] | None = None,
    device: torch.device | None = None,
    **options: Unpack[RunOptions],
) -> Tracker:
    """For every driver. ``content`` writes the checkpoints; ``parts`` are its own state.

    ``device`` is the one whose memory and load are recorded, if it is not the default one.
    """
    # Everything is checked before a folder is made.
    if unknown := sorted(options.keys() - RunOptions.__optional_keys__):
        raise TypeError(f"There is no option {unknown[0]}=. Check its spelling.")
    patience, dir = options.get("patience"), options.get("dir")
    context = context_of(trial)
    epochs = count_option("epochs", epochs)
    if "checkpoint_every" in options:
        every = _interval(options["checkpoint_every"])
    else:  # A framework writes files of its own, and ranks would have to agree on the time.
        is_alone = isinstance(content, UserObjects) and context.ranks.size == 1
        # After a crash, progress must reach the disk: a few more crashes without any fail a trial.
        has_not_crashed = context.info is not None and not context.info.has_crashed
        every = Interval(epochs=1, may_hold=is_alone and has_not_crashed)
    stopping = EarlyStopping(
        direction=monitored_direction(trial, options.get("direction"), monitor),
        min_delta=options.get("min_delta", 0.0),
        smoothing=options.get("smoothing", 0.3),
        patience=None if patience is None else count_option("patience", patience),
    )
    name = monitor or ("val_loss" if stopping.direction == "minimize" else "val_score")
    state = RunState(epochs, stopping, name)
    state.can_pause = content is not None
    gpu = GpuMonitor(device or (default_device() if "torch" in sys.modules else "cpu"))
    given = checked_observers(options.get("observers", ()))
    everyone = ObserverList(with_defaults(given, options, context, gpu.latest))
    if context.ranks.rank:
        everyone = ObserverList([])  # Rank 0 alone shows and records the trial.

    if context.info:
        paths = paths_in_runner(context.info, len(context.runs) + 1, dir)
    else:
        paths = standalone_paths(dir, trial, context.folders)
    context.runs.append(state)
    context.folders.append(paths.records)
    checkpoints = None
    if content is not None:
        saved = {"observers": everyone, **(parts or {})}
        checkpoints = CheckpointManager(
            content, saved, state, paths, context, trial, every, resume_steps
        )
    return Tracker(state, context, trial, everyone, gpu, paths, checkpoints, resume_steps)


def checked_observers(observers: Sequence[Observer]) -> list[Observer]:
    if isinstance(observers, Observer):
        raise TypeError(f"observers= takes a list: write [{type(observers).__name__}()].")
    return list(observers)


def count_option(name: str, value: Any) -> int:
    try:
        count = 0 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = 0
    if count < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r:.60}.")
    return count


def _interval(every: int | str | timedelta) -> Interval:
    if isinstance(every, timedelta):
        every = f"{every.total_seconds()}s"
    if not isinstance(every, str):
        return Interval(epochs=count_option("checkpoint_every", every))
    if not every.strip()[-1:].isalpha():
        raise ValueError(
            f"checkpoint_every={every!r} has no unit. Write a duration such as '10m', or a number "
            "of epochs without quotes."
        )
    try:
        return Interval(seconds=parse_duration(every))
    except ValueError as error:
        raise ValueError(f"checkpoint_every: {error}") from None
