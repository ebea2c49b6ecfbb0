"""``run_command``: one attempt at a program, from its command to the trial's value.

The program's reports go to the tracker, and the tracker's decisions act on the program.
"""

from __future__ import annotations

import logging
import math
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import fields, replace
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NoReturn, Unpack

from ...observers import EpochCSV, Observer, Progress, TensorBoard
from ...storage import attrs
from ...storage.trial_folders import PREFIX
from ..context import Decision, Interrupted, context_of, is_interrupted_soon
from ..early_stopping import Direction
from ..run_factory import RunOptions, checked_observers, open_tracker
from ..seeding import trial_seed
from ..tracker import Tracker, raise_for_decision
from . import failures
from . import options as checks
from .curve import (
    CommandCurve,
    Report,
    ReportRecord,
    name_their_places,
    up_to_checkpoint,
    with_unread,
)
from .folder import ProgramFolder, is_saved_in, last_change
from .options import OUTPUT, CommandOptions, Values, Words
from .program import Program
from .sources import open_source

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

STOP_SECONDS = 5.0
"""How long a program has after SIGTERM, when its trial has ended."""

_POLL_SECONDS = 0.1
# A save is waited for this long to begin, and to be over after its last write, and in all.
_BEGIN_SECONDS, _QUIET_SECONDS, _SAVE_SECONDS = 2.0, 0.25, 60.0
# The statuses after a signal to stop: the program's own, and that of a shell around it.
_STOPPED = {n for s in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) for n in (-s, 128 + s)}
_UNREAD_OUTPUT = f"{PREFIX}unread.log"
_NO_EPOCHS = "The program's output names no epoch, so %s. Print the epoch with each report."

_logger = logging.getLogger("trialyard")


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
    decimal: str | None = None,
    record: Sequence[str] = (),
    cwd: str | Path | None = None,
    inputs: Sequence[str | Path] = (),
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

    Outside ``trialyard run``, each call gets a new folder under ``runs``, so nothing is resumed.

    Args:
        trial: An Optuna trial, live, frozen or fixed; or ``None``.
        command: Its words, or one text to split into words. No shell runs. ``{dir}``, ``{seed}``,
            ``{port}`` and the names of the trial's parameters in braces are filled in. If a value
            may itself hold braces, write ``"{name}"`` and not an f-string.
        monitor: The metric's name, as the program prints or logs it.
        epochs: How many the program trains, for the ETA and the pruner. It is no limit.
        source: ``"output"``, ``"tensorboard"``, or a CSV or JSON Lines file in ``{dir}``.
        pattern: A regular expression with a group around the number, for other kinds of output.
            Of a file's values, it chooses those that count.
        decimal: The program's decimal mark, ``"."`` or ``","``. It settles what ``1,234`` means.
        record: Further metrics to read from the source, for ``epochs.csv`` and TensorBoard.
        cwd: The folder to run in. In ``"{dir}"``, the files that the command names are linked.
        inputs: Further files and folders to link into ``{dir}``.
        resume: The words to add in a later attempt, once the path in ``{dir}`` that they name
            exists; or ``True`` if the program finds its own checkpoint.
        weights: The file in ``{dir}`` that is the trial's checkpoint.

    The other options are as in ``observe``.
    """
    given, checked = dict(locals()), dict[str, Any]()
    for field in fields(CommandOptions):
        checked[field.name] = checks.checked_option(field.name, given.pop(field.name), checked)
    return run_checked(given.pop("trial"), CommandOptions(**checked), {}, {}, **given)


def run_checked(
    trial: Any,
    options: CommandOptions,
    texts: Values,
    copies: Mapping[Path, Path],
    **run: Unpack[RunOptions],
) -> float:
    """``texts`` spells parameters in another way than Python does.

    ``copies`` has the files to use in place of inputs that have been edited since.
    """
    if (ranks := context_of(trial).ranks.size) > 1:
        raise ValueError(failures.one_command_for_all_ranks(ranks))
    params = {} if trial is None else context_of(trial).stock(trial).params
    values = {**{name: str(value) for name, value in params.items()}, **texts}
    used = checks.placeholders(options.templates, {*values, *checks.BUILT_IN})
    if "seed" in used:
        values.setdefault("seed", str(_seed_of(trial)))
    if "port" in used:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            values.setdefault("port", str(probe.getsockname()[1]))

    tracked: list[Report] = []
    observers = checked_observers(run.get("observers", ()))
    for name, kind in (("csv", _LateCSV), ("tensorboard", _LateTensorBoard)):
        is_given = any(isinstance(observer, kind.__bases__[1]) for observer in observers)
        if options.record and run.get(name, True) and not is_given:
            observers.append(kind(tracked, options.record))
    run |= {"observers": observers, "patience": options.patience}
    run |= {"min_delta": options.min_delta, "smoothing": options.smoothing}
    tracker = open_tracker(trial, epochs=1, content=None, monitor=options.monitor, **run)
    tracker.state.set_open_ended(options.epochs, _usual_epochs(trial))
    try:
        raise_for_decision(tracker.start(), tracker)
        raise_for_decision(_CommandRun(tracker, options, values, copies, tracked).run(), tracker)
    except BaseException as error:
        tracker.close(error)
        raise
    tracker.close()
    best = tracker.state.stopping.best
    return math.nan if best is None else best


class _CommandRun:
    def __init__(
        self,
        tracker: Tracker,
        options: CommandOptions,
        values: Values,
        copies: Mapping[Path, Path],
        tracked: list[Report],
    ) -> None:
        """``tracked`` gets each report as the tracker does."""
        self._tracker, self._state, self._context = tracker, tracker.state, tracker.context
        self._paths, self._options, self._tracked = tracker.paths, options, tracked
        began = getattr(tracker.trial, "datetime_start", None) or datetime.now()
        self._folder = ProgramFolder(tracker.paths, options, values, copies, began.timestamp())
        self._source = open_source(options, self._folder.source, self._folder.path)
        self._decision = Decision.CONTINUE
        self._late: list[Report] = []  # Those after the decision.
        self._first_epoch, self._read_at = 1, 0.0
        self._has_checkpoint = self._lacks_epochs = False

    def run(self) -> Decision:
        """Raises ``CommandFailed`` unless the program has given a value, or was told to end."""
        folder, info = self._folder, self._context.info
        folder.prepare(info.resumes_from if info else None)
        unread = self._paths.checkpoints / _UNREAD_OUTPUT
        with closing(ReportRecord(self._paths, self._options.monitor)) as record:
            earlier = self._earlier_reports(record, unread) if folder.can_resume() else None
            if not (resumes := earlier is not None):
                folder.empty()
                self._source = open_source(self._options, folder.source, folder.path)
            self._keep_best_weights(earlier or [])
            self._earlier = {id(report): report for report in earlier or ()}
            self._curve = CommandCurve(record, earlier or [], folder.saved_at())
            unread.unlink(missing_ok=True)  # Only now that its reports are in the record.
            words = folder.command(resumes)
            with suppress(OSError):
                print(f"# running: {folder.shown_command(resumes)}", file=sys.stderr, flush=True)
            self._program = Program(words, folder.path, folder.cwd, unread)
            with closing(self._program):
                self._follow()
            if self._curve.has_started_over:
                record.replace([])
                folder.empty()
                self._start_again("its program counts its epochs from the start when it resumes")
        if (errno := self._program.start_error) is not None:
            raise failures.CommandFailed(
                f"The program {words[0]!r} could not be started: {os.strerror(errno)}. The "
                "command's first word must be on the PATH, or be the path of an executable file."
            )
        if self._decision is Decision.CONTINUE:
            self._check_own_end()
        if self._decision in (Decision.CONTINUE, Decision.STOP):
            self._curve.check(self._options, self._state.stopping)
        if self._decision not in (Decision.INTERRUPT, Decision.PAUSE):
            best = self._state.stopping.best
            is_new = any(r.value == best and id(r) not in self._earlier for r in self._tracked)
            if not is_new:
                folder.put_weights_back(repr(best))
            weights = folder.hand_over_weights()
            if folder.weights and not weights and self._decision is not Decision.PRUNE:
                _logger.warning("The program left no weights in %s.", folder.weights)
            noted = {attrs.CHECKPOINT: weights and self._paths.relative(weights)}
            self._context.set_attrs(self._tracker.trial, noted)
        return self._decision

    def _keep_best_weights(self, earlier: list[Report]) -> None:
        values = [report.value or 0.0 for report in earlier]
        choose = min if self._state.stopping.direction == "minimize" else max
        if finite := list(filter(math.isfinite, values)):
            at = values.index(best := choose(finite))
            times = [0.0, *(report.read_at for report in earlier), math.inf]
            self._folder.set_weights_aside(repr(best), fmean(times[at : at + 2]), times[at + 2])

    def _start_again(self, reason: str) -> NoReturn:
        """It would train for more epochs than the other trials."""
        _logger.warning("This trial starts again, since %s. Have it save its epoch.", reason)
        self._context.stop_pausing(reason)
        raise Interrupted

    def _earlier_reports(self, record: ReportRecord, unread: Path) -> list[Report] | None:
        """``None`` if nothing can show where the program would resume. It then starts again."""
        output = ""
        with suppress(OSError):
            output = unread.read_bytes().decode(errors="replace")
        found = self._source.read_earlier(output)
        earlier = with_unread(record.load(), found, are_new=self._source.reads_output)
        # Without {dir}, its checkpoint is out of our reach, and it would go on from there anyway.
        if name_their_places(earlier) or self._options.shares_folder:
            return earlier
        saved_at = self._folder.saved_at()
        if (kept := up_to_checkpoint(earlier, saved_at) if saved_at else None) is None:
            _logger.warning(_NO_EPOCHS, "it starts again, for want of a sure place to resume")
        return kept

    def _follow(self) -> None:
        """Returns once the program has ended, or has had its time to."""
        program, weights, stopping = self._program, self._folder.weights, self._state.stopping
        self._tracker.begin_epoch()
        try:
            while not program.has_ended and self._decision is Decision.CONTINUE:
                self._read()
        except KeyboardInterrupt:
            self._decision = Decision.INTERRUPT
            self._stop(STOP_SECONDS)
            raise
        if self._decision is Decision.CONTINUE and not program.status:
            self._count(self._curve.finish(), are_judged=False)
        elif self._decision is Decision.CONTINUE:
            # A signal to all of a job's processes may reach the program first.
            if program.status in _STOPPED and is_interrupted_soon():
                self._decision = Decision.INTERRUPT
        elif self._decision is Decision.INTERRUPT:
            self._stop(math.inf)  # The supervisor ends the wait, when the grace is over.
        elif self._decision is Decision.PAUSE:
            # Not so long that a program which saves before it validates has saved the next epoch.
            wait = min(self._tracked[-1].seconds / 4, _BEGIN_SECONDS)
            saved = [*self._folder.checkpoints, *filter(None, [weights])]
            self._stop(_SAVE_SECONDS, saved, wait)
        elif self._decision is Decision.PRUNE or weights is None:
            self._stop(STOP_SECONDS)
        else:
            wait = _BEGIN_SECONDS if stopping.best_epoch == self._state.done else _QUIET_SECONDS
            self._stop(STOP_SECONDS, [weights], wait)
            self._count_late_best()

    def _read(self, seconds: float = _POLL_SECONDS) -> None:
        program, goes_on = self._program, self._decision is Decision.CONTINUE
        output = program.read(seconds)
        is_due = time.monotonic() - self._read_at >= seconds
        if self._source.reads_output or is_due or program.has_ended:
            is_last = program.has_ended and program.status == 0 and goes_on
            # Record them all first: the tracker may have to wait for the database.
            reports = self._source.read(output, is_last=is_last)
            joining = [each for report in reports for each in self._curve.add(report)]
            program.mark_recorded()
            if self._curve.has_started_over:
                self._decision = Decision.PRUNE  # That stops the program without delay.
            self._count(joining)
            self._read_at = time.monotonic()
        if self._decision is Decision.CONTINUE and self._context.should_interrupt():
            self._decision = Decision.INTERRUPT

    def _count(self, reports: Sequence[Report], *, are_judged: bool = True) -> None:
        state = self._state
        for report in reports:
            if self._decision is not Decision.CONTINUE:
                self._late.append(report)
                continue
            decision = self._end_epoch(report, is_judged=are_judged)
            # After its last epoch a program may still have to save, and it ends by itself.
            if state.done == state.epochs and state.outcome is attrs.Outcome.PLATEAU:
                decision, self._tracker.result = Decision.CONTINUE, None
            if decision is Decision.CONTINUE:
                self._tracker.begin_epoch()
            self._decision = decision

    def _end_epoch(self, report: Report, *, is_judged: bool) -> Decision:
        """The report ends the epoch that it names if that lies ahead, and otherwise the next."""
        state, epoch = self._state, self._tracker.epoch
        assert epoch is not None
        if not state.done and report.epoch == 0:
            self._first_epoch = 0
        named = 0 if report.epoch is None else int(report.epoch) + 1 - self._first_epoch
        epoch.number = named if state.done < named < 2**31 else state.done + 1
        epoch.began = epoch.last_step_end = time.monotonic() - report.seconds
        epoch.logged.update(report.metrics)
        self._tracked.append(report)
        if self._earlier:
            self._folder.look_at_weights()
        # What an earlier attempt got past is not judged again, or a trial could pause for ever.
        is_new = len(self._tracked) > len(self._earlier)
        epoch.is_judged = is_judged and is_new and epoch.number != state.epochs
        state.seconds_before += report.seconds if id(report) in self._earlier else 0.0
        if self._options.resume:
            state.can_pause = self._can_pause()
        return self._tracker.end_epoch(report.value)

    def _can_pause(self) -> bool:
        """It needs a checkpoint, though the first may follow, and reports that name their epoch."""
        is_first, latest = not self._state.done, self._tracked[-2:]
        if file := self._folder.shared_checkpoint():
            self._context.stop_pausing(f"`resume` names {file}, which lies outside {{dir}}")
            return False
        if not self._has_checkpoint:
            self._has_checkpoint = self._folder.can_resume()
            if self._has_checkpoint or is_first:
                self._folder.mark_resumable()
        if self._lacks_epochs or name_their_places(latest):
            return (self._has_checkpoint or is_first) and not self._lacks_epochs
        if not is_first:
            self._lacks_epochs = True
            _logger.warning(_NO_EPOCHS, "its trials are never paused")
        return False

    def _check_own_end(self) -> None:
        program, info = self._program, self._context.info
        if not program.status:
            if not self._tracked:
                raise failures.nothing_reported(self._source.why_none(), program.tail)
            return
        # As with a worker that is killed; but only while it gains epochs, so that this has an end.
        has_gained = len(self._tracked) > len(self._earlier)
        has_queue = info is not None and info.worker is not None
        is_killed = program.status == -signal.SIGKILL
        if is_killed and has_gained and has_queue and self._folder.can_resume():
            print("The program was killed, and goes on from its checkpoint.", file=sys.stderr)
            raise Interrupted
        raise failures.exited(program.status, program.tail, self._folder.cwd == self._folder.path)

    def _stop(self, seconds: float, saved: Sequence[Path] = (), wait: float = 0.0) -> None:
        """Send SIGTERM, and give the program ``seconds`` to end.

        Many programs save just after a report, and SIGTERM would leave half a file. So a save to
        one of the ``saved`` paths has ``wait`` seconds to begin, and is left to finish.
        """
        paths = [path.resolve() for path in saved]
        seen, quiet_at = last_change(paths), time.monotonic() + wait

        def is_saving() -> bool:
            nonlocal seen, quiet_at
            if (stamps := last_change(paths)) != seen:
                seen, quiet_at = stamps, time.monotonic() + min(wait, _QUIET_SECONDS)
            if time.monotonic() < quiet_at and not self._late:
                return True
            return not self._program.terminate_unless_writing(
                lambda file: any(is_saved_in(path, file) for path in paths)
            )

        if not (paths and self._read_while(is_saving, _SAVE_SECONDS)):
            self._program.terminate()
        self._read_while(lambda: True, seconds)

    def _read_while(self, condition: Callable[[], bool], seconds: float) -> bool:
        """What it reports meanwhile is recorded for a resume. Returns ``False`` if time ran out."""
        deadline = time.monotonic() + seconds
        while not self._program.has_ended and condition():
            if time.monotonic() > deadline:
                return False
            self._read(_POLL_SECONDS / 5)
        return True

    def _count_late_best(self) -> None:
        """If the program got further and did better, its weights are those of that epoch."""
        stopping, ending = self._state.stopping, self._tracker.result
        for report in self._late:
            value = report.value or 0.0
            if math.isfinite(value) and stopping.beats(value, stopping.best):
                self._tracker.begin_epoch()
                self._end_epoch(report, is_judged=False)
        self._tracker.result = ending


class _Late(Observer):
    """Holds an epoch's row back until the next, while a metric of ``record`` may still follow."""

    def __init__(self, tracked: list[Report], names: Sequence[str]) -> None:
        super().__init__()
        self._tracked, self._names = tracked, names
        self._held: list[tuple[Progress, Report]] = []

    def on_epoch(self, progress: Progress) -> None:
        self._write_held()
        self._held.append((progress, self._tracked[-1]))
        if len(self._tracked[-1].metrics) == len(self._names):
            self._write_held()

    def on_end(self, progress: Progress) -> None:
        self._write_held()
        super().on_end(progress)

    def _write_held(self) -> None:
        while self._held:
            progress, report = self._held.pop()
            super().on_epoch(replace(progress, metrics={**progress.metrics, **report.metrics}))


class _LateCSV(_Late, EpochCSV):
    pass


class _LateTensorBoard(_Late, TensorBoard):
    pass


def _usual_epochs(trial: Any) -> int:
    """What the latest complete trials have taken, or 0."""
    if (study := getattr(trial, "study", None)) is None:
        return 0
    from optuna.trial import TrialState

    complete = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))[-20:]
    return max((other.last_step or 0 for other in complete), default=0)


def _seed_of(trial: Any) -> int:
    """The runner stores one with each trial. Elsewhere it follows from the trial's number."""
    info = context_of(trial).info
    seed = info.seed if info else getattr(trial, "user_attrs", {}).get(attrs.SEED)
    return int(trial_seed(0, getattr(trial, "number", 0)) if seed is None else seed)
