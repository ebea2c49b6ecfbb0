"""``run_command``: one attempt at a program, from its command to the trial's value."""

from __future__ import annotations

import math
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...observers import Observer
from ...storage import attrs
from ...storage.trial_folders import PREFIX
from ..context import Decision, Interrupted, context_of, current_context
from ..early_stopping import Direction
from ..run_factory import count_option, open_tracker
from ..tracker import Tracker, raise_for_decision
from . import failures, template
from .curve import CommandCurve
from .folder import ProgramFolder
from .monitor import ProgramMonitor
from .options import (
    OUTPUT,
    CommandOptions,
    Words,
    checked_monitor,
    checked_pattern,
    checked_source,
    path_in_dir,
    split_words,
)
from .program import Program
from .record import ReportRecord
from .sources import open_source
from .state import CommandState
from .values import free_port, seed_of, shown_command

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

_UNREAD_OUTPUT = f"{PREFIX}unread.log"


def run_command(
    trial: BaseTrial | None,
    command: Words,
    *,
    monitor: str,
    direction: Direction | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    smoothing: float = 0.3,
    source: str = OUTPUT,
    pattern: str | re.Pattern[str] | None = None,
    resume: Words | bool | None = None,
    weights: str | None = None,
    observers: Sequence[Observer] = (),
    progress: bool = True,
    tensorboard: bool = True,
    csv: bool = True,
) -> float:
    """Run a program as this trial, and return the best value that it reports.

    ::

        lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
        command = ["python", "train.py", f"--lr={lr}", "--out={dir}"]
        return run_command(trial, command, monitor="val_acc")

    Args:
        trial: An Optuna trial, live, frozen or fixed; or ``None``.
        command: Its words, or one text to split into words. No shell runs. ``{dir}``, ``{seed}``,
            ``{port}`` and the names of the trial's parameters in braces are filled in.
        monitor: The metric's name, as the program prints or logs it.
        epochs: How many the program trains, for the ETA and the pruner. It is no limit.
        source: ``"output"``, ``"tensorboard"``, or a CSV or JSON Lines file in ``{dir}``.
        pattern: A regular expression with a group around the number, for other kinds of output.
        resume: The words to add in a later attempt, once the path in ``{dir}`` that they name
            exists; or ``True`` if the program finds its own checkpoint.
        weights: The file in ``{dir}`` that is the trial's checkpoint.

    The other options are as in ``observe``.
    """
    source = checked_source(str(source))
    options = CommandOptions(
        command=split_words("command", command),
        monitor=checked_monitor(monitor),
        epochs=None if epochs is None else count_option("epochs", epochs),
        patience=patience,
        min_delta=min_delta,
        smoothing=smoothing,
        source=source,
        pattern=None if pattern is None else checked_pattern(pattern, source),
        resume=resume is True or (split_words("resume", resume) if resume else False),
        weights=None if weights is None else path_in_dir("weights", str(weights)),
    )
    wanted = {"progress": progress, "tensorboard": tensorboard, "csv": csv}
    return run_checked(trial, options, direction=direction, observers=observers, wanted=wanted)


def run_checked(
    trial: BaseTrial | None,
    options: CommandOptions,
    *,
    texts: Mapping[str, str] | None = None,
    direction: Direction | None = None,
    observers: Sequence[Observer] = (),
    wanted: Mapping[str, bool] | None = None,
) -> float:
    """``texts`` spells parameters in another way than Python does."""
    if (ranks := context_of(trial).ranks.size) > 1:
        raise ValueError(failures.one_command_for_all_ranks(ranks))
    params = {} if trial is None else trial.params
    values = {name: str(value) for name, value in params.items()} | dict(texts or {})
    used = template.placeholders(options.templates, {*values, *template.BUILT_IN})
    if "seed" in used - values.keys():
        values["seed"] = str(seed_of(trial))
    if "port" in used - values.keys():
        values["port"] = str(free_port())
    tracker, state = _open(trial, options, direction, observers, wanted or {})
    try:
        _attempt(tracker, state, options, values)
    except BaseException as error:
        tracker.close(error)
        raise
    tracker.close()
    return math.nan if state.stopping.best is None else state.stopping.best


def _open(
    trial: Any,
    options: CommandOptions,
    direction: Direction | None,
    observers: Sequence[Observer],
    wanted: Mapping[str, bool],
) -> tuple[Tracker, CommandState]:
    usual = 0 if options.epochs else _usual_epochs(trial)
    tracker = open_tracker(
        trial,
        epochs=options.epochs or 1,
        content=None,
        patience=options.patience,
        min_delta=options.min_delta,
        smoothing=options.smoothing,
        direction=direction,
        observers=observers,
        monitor=options.monitor,
        progress=wanted.get("progress", True),
        tensorboard=wanted.get("tensorboard", True),
        csv=wanted.get("csv", True),
    )
    state = CommandState(options.epochs, usual, tracker.state.stopping, options.monitor)
    tracker.context.runs[-1] = tracker.state = state
    return tracker, state


def _attempt(
    tracker: Tracker,
    state: CommandState,
    options: CommandOptions,
    values: dict[str, str],
) -> None:
    paths, context = tracker.paths, current_context()
    assert paths is not None
    info = tracker.context.info
    raise_for_decision(tracker.start(), tracker)
    folder = ProgramFolder(paths, options, values)
    resumes = folder.prepare(info.resumes_from if info else None)
    added = options.resume_words if resumes else ()
    words = template.fill([*options.command, *added], folder.values) or [""]
    source = open_source(
        options, "".join(template.fill([options.source], folder.values)), folder.path
    )
    unread = paths.checkpoints / _UNREAD_OUTPUT
    with closing(ReportRecord(paths, options.monitor)) as record:
        curve = CommandCurve(record)
        output = _take_text(unread)
        found = source.read_earlier(output) if resumes else []
        curve.start(resumes, found, are_all_new=source.reads_output, saved_at=folder.saved_at())
        state.is_resuming = curve.earlier_length > 0
        with suppress(OSError):
            print(f"# running: {shown_command(words)}", file=sys.stderr, flush=True)
        with closing(Program(words, unread)) as program:
            monitor = ProgramMonitor(
                program, source, curve, tracker, state, context, folder.weights
            )
            decision = monitor.run()

    if program.start_error is not None:
        raise failures.not_started(words[0], program.start_error)
    if decision is Decision.CONTINUE and program.status:
        # As with a worker that is killed; but only while it gains epochs, so that this has an end.
        has_gained = len(curve.counted) > curve.earlier_length
        has_queue = info is not None and info.worker is not None
        if program.status == -signal.SIGKILL and has_gained and has_queue and folder.can_resume():
            print("The program was killed, and goes on from its checkpoint.", file=sys.stderr)
            raise Interrupted
        raise failures.exited(program.status, program.tail)
    if decision is Decision.CONTINUE and not state.curve:
        raise failures.nothing_reported(source.why_none(), program.tail)
    if decision is not Decision.INTERRUPT:
        weights = folder.hand_over_weights(are_expected=decision is not Decision.PRUNE)
        tracker.context.set_attrs(
            tracker.trial, {attrs.CHECKPOINT: weights and paths.relative(weights)}
        )
    raise_for_decision(decision, tracker)


def _take_text(path: Path) -> str:
    with suppress(FileNotFoundError):
        text = path.read_bytes().decode(errors="replace")
        path.unlink()
        return text
    return ""


def _usual_epochs(trial: Any) -> int:
    """What the latest complete trials have taken, or 0."""
    if (study := getattr(trial, "study", None)) is None:
        return 0
    from optuna.trial import TrialState

    complete = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))[-20:]
    return max((other.last_step or 0 for other in complete), default=0)
