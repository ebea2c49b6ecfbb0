"""Making one curve of a program's reports, over all its attempts.

Not every line with the metric's name is a report: ``ReportFilter`` tells them apart.

Only the first report after a resume shows where the program's checkpoint was. So the earlier
attempts' reports wait until then. Those before that point count, and those that the program
trains again give way to the new ones. Reports that name no epoch show nothing, and then the
checkpoint's time must: see ``up_to_checkpoint``.
"""

from __future__ import annotations

import json
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import IO

from ...storage.files import atomic_write
from ..early_stopping import EarlyStopping
from ..paths import RunPaths
from .failures import CommandFailed, WrongMonitor, ambiguous
from .options import CommandOptions

FILE_NAME = "reports.jsonl"
FORMAT_VERSION = 2
_STORED = ("value", "epoch", "step", "heading", "label", "metrics", "seconds", "read_at")
_MOST_RANKS = 16  # Each may print the same first line.
_COUNTED = "epoch N"  # The form of a line that names its epoch or step.
_JITTER_SECONDS = 0.02  # Between a report and its reading, and in the time stamps of files.
TESTED = "tested"
"""The kind of a line that begins by naming a test, though its metric is a validation's."""
_NEVER_ZERO = re.compile("(?i)loss|mse|mae|mape|nll|fid|ppl|perplexity")
_GIVE_A_PATTERN = "Give a pattern that finds the right lines."


@dataclass
class Report:
    value: float | None
    """``None`` if it has only ``metrics``."""
    epoch: float | None = None
    """As the program counts them. Transformers gives fractions."""
    step: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """Those that ``record`` names."""
    seconds: float = 0.0
    """Since the report before it, or since the program started."""
    read_at: float = 0.0
    """By the clock that stamps the files."""
    line: str = ""
    label: str | None = None
    """The word before the metric's name in that line. ``None`` where no name was searched for."""
    wording: str = ""
    """All the words before that name."""
    is_listed: bool = False
    """Whether the name is indented, or lies within brackets, as in a list of settings."""
    is_bare: bool = False
    """Whether it could be the training's: its name is a common one, and no word says more."""
    fold: int | None = None
    """The class that its line names, or else the fold or the run that the output has last named."""
    kinds: frozenset[str] = frozenset()
    """What that line calls its value, among ``validation``, ``test`` and ``mean``."""
    heading: float | None = None
    """The epoch that the output has named since the report before, as Keras does above each."""

    @property
    def is_counted(self) -> bool:
        return self.epoch is not None or self.step is not None

    @property
    def identity(self) -> str:
        """As text, since NaN equals nothing."""
        return repr((self.value, self.epoch, self.step))


class ReportFilter:
    """Lets through the lines that are reports, and no line that only mentions the metric.

    Reports have one form: they name their epoch or step, or else have one and the same word before
    the metric's name. A first line such as ``target val_acc: 0.99`` waits until its form recurs.
    """

    def __init__(self, earlier: Sequence[Report]) -> None:
        is_counted = any(report.is_counted for report in earlier)
        self._form = _COUNTED if is_counted else earlier[-1].label if earlier else None
        self._passed, self._others = list(earlier), list[Report]()
        self._held: dict[str, list[Report]] = {}
        self._last: Report | None = None
        self._gaps = 0.0, 0.0  # The steps between the last three.
        self._next: list[Report] = []
        self._seen: set[str] = set()
        self._places: set[tuple[float | None, float | None]] = set()

    def add(self, report: Report) -> list[Report]:
        """Returns what now counts: nothing, this report, or held ones and then this."""
        if self._is_repeated(report):
            return []
        if report.label is None:
            # Lightning logs a test one step after the last validation. So that waits for another.
            is_next = not report.line and self._gaps[1] == 1 and self._gaps[0] > 2
            passing, self._next = ([], [report]) if is_next else ([*self._next, report], [])
            return passing
        first = self._passed[0] if self._passed else report
        if TESTED in report.kinds and first.line and not first.kinds:
            return []  # As `Test results: {'eval_loss': 0.3}` after Transformers' validations.
        if self._passed and _is_same(report.value, self._passed[-1].value):
            report.kinds &= self._passed[-1].kinds
        form, passing = _COUNTED if report.is_counted else report.label, [report]
        if self._form is None and form not in ("", _COUNTED) and report.heading not in (0, 1):
            passing = self._held.setdefault(form, [])
            passing.append(report)
            if passing[0].value == report.value and len(passing) <= _MOST_RANKS:
                return []
        elif form == _COUNTED != self._form and not self._repeats_a_value(report):
            self._passed, self._others = [], self._others + self._passed
        elif self._form not in (None, form):
            is_final = report.label in ("final", "last") and not self._repeats_a_value(report)
            (self._passed if is_final else self._others).append(report)
            return passing if is_final else []
        self._form, self._held = form, {}
        self._passed += passing
        return passing

    def finish(self) -> list[Report]:
        """The held lines of a program that has printed no others."""
        *others, last = self._held.values() or [[]]
        self._others += [report for held in others for report in held]
        self._passed += last
        return last

    def check(self, stopping: EarlyStopping) -> None:
        """Raises if the best value may not be the one that the user means."""
        values = [r.value for r in self._passed if r.value is not None and math.isfinite(r.value)]
        if not values:
            return
        best = (min if stopping.direction == "minimize" else max)(values)
        lines = self._passed + self._others
        winners = [report for report in lines if _is_same(report.value, best)]
        is_outnumbered = len(values) == 1 and len({other.value for other in self._others}) > 2
        # As with `road IoU` beside `IoU`: the lines that have the name alone are the likelier ones.
        has_other_word = not winners[0].is_counted and winners[0].label and not winners[0].kinds
        is_outnamed = has_other_word and [other.label for other in self._others].count("") > 1
        for other in self._others:
            is_rival = is_outnumbered or stopping.beats(other.value or 0.0, best)
            is_rival |= bool(is_outnamed) and other.label == ""
            if is_rival and not _is_same(other.value, best):
                problem = (
                    f"Lines of two forms give the metric: the best is {best:g} in one, and another "
                    f"has {other.value:g}."
                )
                raise ambiguous(problem, other.line, _GIVE_A_PATTERN)
        # The lines of an earlier attempt are not kept.
        if any(not each.line or each.label in ("best", "final", "last") for each in winners):
            return
        epochs = [report.epoch for report in self._passed if report.epoch is not None]
        has_repeats = any(a > b for a, b in pairwise(epochs))
        for kind in {"mean", "validation", "test"}.difference(*(each.kinds for each in winners)):
            found = [report for report in lines if kind in report.kinds]
            # One test may follow the training, and so may one mean over its epochs.
            is_over_epochs = winners[0].is_counted and not any(each.is_counted for each in found)
            is_over_epochs &= not has_repeats
            if len(found) > (kind == "test" or (kind == "mean" and is_over_epochs)):
                problem = f"The best value, {best:g}, is no {kind} value, and other lines give one."
                remedy = f"Put more of their words into monitor. {_GIVE_A_PATTERN}"
                raise ambiguous(problem, found[-1].line, remedy, WrongMonitor)
        folds = {report.fold for report in self._passed if report.fold is not None}
        has_folds = any(fold + 1 in folds for fold in folds) and not _rising_units(self._passed)
        if has_folds and "mean" not in winners[0].kinds:
            problem = f"The best value, {best:g}, is that of one fold, run or class among several."
            remedy = "Set monitor to the words before their mean, such as 'mean acc'."
            raise ambiguous(problem, winners[0].line, remedy, WrongMonitor)
        if rival := self._of_another_series(winners[0]):
            problem = (
                f"Each epoch gives several values, and the best, {best:g}, follows the words "
                f"{winners[0].wording[-60:]!r}."
            )
            raise ambiguous(problem, rival.line, _GIVE_A_PATTERN, WrongMonitor)
        if rival := self._second_under_heading(winners[0]):
            problem = "Each epoch gives several values, and no word tells training from validation."
            raise ambiguous(problem, rival.line, _GIVE_A_PATTERN, WrongMonitor)
        if self._is_unlike_the_others(winners):
            problem = f"The best value, {best:g}, is on a line unlike the other reports."
            remedy = "Have the program print only its validations, or give a pattern."
            raise ambiguous(problem, winners[0].line, remedy)

    def _of_another_series(self, winner: Report) -> Report | None:
        """A line whose other words show it to measure something else, such as a class or a batch.

        It lies in the same epoch and step as a line like the winner's, and does so more than once.
        """
        places, heading, values = defaultdict(list), None, set()
        for report in self._passed:
            heading = heading if report.heading is None else report.heading
            place = (heading if report.epoch is None else report.epoch, report.step)
            if report.line and report.value not in values and place != (None, None):
                places[place].append(report)
            values.add(report.value)
        shared = (each for each in places.values() if winner.wording in [r.wording for r in each])
        others = ([r for r in each if r.wording != winner.wording] for each in shared)
        rivals = [found[0] for found in others if found and not winner.kinds > found[0].kinds]
        return rivals[-1] if len(rivals) > 1 else None

    def _second_under_heading(self, winner: Report) -> Report | None:
        """One with another value than the first, if two epochs in a row have such a line."""
        if winner.is_counted or winner.kinds or not winner.is_bare:
            return None
        seconds = {
            first.heading: second
            for first, second in pairwise(self._passed)
            if first.heading is not None and second.heading is None and second.is_bare
            if not _is_same(first.value, second.value)
        }
        return next((line for epoch, line in seconds.items() if epoch - 1 in seconds), None)

    def _is_unlike_the_others(self, winners: list[Report]) -> bool:
        # Lines that name their epoch have one form, whatever words stand before the metric.
        words = Counter((r.label, r.kinds) for r in self._passed if r.line and r.label != "best")
        if len(words) < words.total() and all(words[r.label, r.kinds] < 2 for r in winners):
            return True
        winner, others = winners[0], [r for r in self._passed if r is not winners[0]]
        if len(winners) > 1 or not others or winner not in (self._passed[0], self._passed[-1]):
            return False
        if winner.epoch is None:
            return winner.is_listed and all(r.line and not r.is_listed for r in others)
        # A sanity check before the first epoch, or a test after the last, names that epoch too.
        # The best model may have been validated once more before that test.
        others = list({report.value: report for report in reversed(others)}.values())
        epochs = {report.epoch for report in others}
        is_extra = winner.epoch in epochs and len(others) == len(epochs) > 1
        return is_extra and not any(
            r.step != winner.step for r in others if r.epoch == winner.epoch
        )

    def _is_repeated(self, report: Report) -> bool:
        """As by each rank, in a summary, or in a line on saving that has fewer digits."""
        # A printed step may start again in each epoch. Without a step, TensorBoard has 0.
        if report.epoch is None and (report.line or not report.step):
            return False
        last = self._last
        if report.identity in self._seen or (
            last is not None
            and last.epoch == report.epoch
            and (report.step or 0) <= (last.step or 0)
            and _is_same(last.value, report.value)
            and re.sub(r"[\d.]", "", last.line) != re.sub(r"[\d.]", "", report.line)
        ):
            return True
        if report.label == "best" and self._repeats_a_value(report):
            return True
        # In a file with one value for each step, a further one is a test after the training.
        place, is_regular = (report.epoch, report.step), len(self._places) == len(self._seen) > 1
        is_extra = last and place == (last.epoch, last.step)
        if is_extra and report.step and not report.line and is_regular:
            return True
        self._places.add(place)
        self._seen.add(report.identity)
        gap = (report.step or 0) - (last.step or 0) if last else 0
        self._last, self._gaps = report, (self._gaps[1], gap)
        return False

    def _repeats_a_value(self, report: Report) -> bool:
        """It is asked only about rare lines, and of the latest reports."""
        return any(_is_same(report.value, old.value) for old in self._passed[:-200:-1])


class CommandCurve:
    def __init__(self, record: ReportRecord, earlier: list[Report], saved_at: float | None) -> None:
        """``earlier`` is what earlier attempts reported, and ``saved_at`` the checkpoint's time."""
        self.counted: list[Report] = []
        self.has_started_over = False
        """Whether the program gave another first epoch, though it had saved after that."""
        self._filter = ReportFilter(earlier)
        self._record, self._waiting, self._saved_at = record, earlier, saved_at
        self._metrics: dict[str, float] = {}  # For the next report.
        self._last_at = time.monotonic()
        record.replace(earlier)

    def add(self, report: Report) -> list[Report]:
        """Returns what now joins the curve: any earlier reports, then this one; or nothing."""
        passing = [] if report.value is None else self._filter.add(report)
        if not passing:
            self._add_metrics(report)
        return [joining for new in passing for joining in self._join(new)]

    def finish(self) -> list[Report]:
        """What joins once the program has ended well. It may have had nothing left to train."""
        joining = [each for new in self._filter.finish() for each in self._join(new)]
        if not self.counted:
            self.counted, joining, self._waiting = self._waiting, list(self._waiting), []
        if self.counted:  # Such as a test after the last epoch.
            self.counted[-1].metrics = self._metrics | self.counted[-1].metrics
        return joining

    def check(self, options: CommandOptions, stopping: EarlyStopping) -> None:
        """Raises if the best value may not be the one that the user means."""
        self._filter.check(stopping)
        is_loss = _NEVER_ZERO.search(options.monitor) and stopping.direction == "minimize"
        values = [report.value or 0.0 for report in self.counted]
        if is_loss and not options.pattern and _has_placeholder(values):
            name = f"{re.escape(options.monitor)}[:= ]+"
            raise CommandFailed(
                f"A value of exactly {min(values):g} is followed by a higher one, so it may stand "
                "for a value that was not measured. To count it, give a pattern such as "
                rf"'{name}(\S+)'. To skip it, give one such as '{name}([0.]*[1-9]\S*)'."
            )

    def _join(self, report: Report) -> list[Report]:
        now, had_waiting = time.monotonic(), bool(self._waiting)
        report.seconds, report.read_at, self._last_at = now - self._last_at, self._record.now(), now
        report.metrics, self._metrics = self._metrics | report.metrics, {}
        joining = [*self._take_before(report), report]
        self.counted += joining
        if had_waiting:
            self._record.replace(self.counted + self._waiting)
        else:
            self._record.append(report)
        return joining

    def _add_metrics(self, report: Report) -> None:
        """They are the last report's if their step or epoch says so, or else if it lacks them."""
        last = self.counted[-1] if self.counted else Report(None)
        for name, value in report.metrics.items():
            is_last = name not in last.metrics and name not in self._metrics
            if report.step and last.step:
                is_last = report.step <= last.step
            elif report.epoch is not None and last.epoch is not None:
                is_last = report.epoch == last.epoch
            if is_last and self.counted:
                last.metrics[name] = value
                if not self._waiting:
                    self._record.append(Report(None, metrics={name: value}))
            else:
                self._metrics[name] = value

    def _take_before(self, report: Report) -> list[Report]:
        if not (waiting := self._waiting):
            return []
        for unit in _rising_units(waiting):
            if (at := getattr(report, unit)) is not None:
                first = waiting[0]
                is_other = at <= getattr(first, unit) and (report.step or 0) <= (first.step or 0)
                # It may report on the model that it has loaded, before it trains.
                is_other &= all(report.value != old.value for old in waiting)
                is_saved = (self._saved_at or 0) > first.read_at - first.seconds / 4
                self.has_started_over |= is_other and is_saved and not self.counted
                self._waiting = [old for old in waiting if getattr(old, unit) > at]
                return [old for old in waiting if getattr(old, unit) < at]
        self._waiting = []
        if (saved_at := self._saved_at) is None:
            return waiting
        # As where an epoch has several reports. A program saves just before one, or just after.
        ends = [n for n in range(1, len(waiting)) if report.epoch in (None, waiting[n].epoch)]
        nearest = min([len(waiting), *ends], key=lambda n: abs(waiting[n - 1].read_at - saved_at))
        return waiting[:nearest]


def _has_placeholder(losses: Sequence[float]) -> bool:
    """Some programs give 0 or -1 for the loss in an epoch without a validation.

    A true zero is followed by a tiny value, or by a small one if the first epochs were all
    validated. A count of errors goes on with a whole number.
    """
    if not losses or (best := min(losses)) not in (0, -1):
        return False
    small = 0 if best in losses[:3] else (losses[0] - best) / 10
    after = (later - best for value, later in pairwise(losses) if value == best)
    return any(gap % 1 > 0.01 and gap > small for gap in after)


def name_their_places(reports: Sequence[Report]) -> bool:
    """Whether the first report after a resume will show which of these it follows."""
    return all(report.epoch is not None for report in reports) or bool(_rising_units(reports))


def _rising_units(reports: Sequence[Report]) -> list[str]:
    """One heading is not enough, since it may be a setting, as in ``epoch: 30``."""
    units = ("epoch", "step", "heading") if len(reports) > 1 else ("epoch", "step")
    counts = {unit: [getattr(report, unit) for report in reports] for unit in units}
    return [
        unit
        for unit, each in counts.items()
        if None not in each and all(a < b for a, b in pairwise(each))
    ]


def up_to_checkpoint(reports: list[Report], saved_at: float) -> list[Report] | None:
    """Those that the checkpoint holds, or ``None`` if its time is not close to a report's.

    A save between two reports may follow the first, or come before the validation for the second.
    """
    at = min(range(len(reports)), key=lambda index: abs(reports[index].read_at - saved_at))
    delay = saved_at - reports[at].read_at
    gap = min(report.seconds for report in reports[at : at + 2])
    # A validation after the save may take longer than a save after the report.
    limit = max(gap / (4 if delay < 0 else 10), _JITTER_SECONDS)
    return reports[: at + 1] if abs(delay) < limit < gap / 2 else None


def with_unread(recorded: list[Report], found: Sequence[Report], *, are_new: bool) -> list[Report]:
    """Add what the program reported just before its last attempt died.

    ``found`` is from its output, which ``are_new``, or from its files, which have the recorded too.
    """
    found = [report for report in found if report.value is not None]
    known, names = [old.identity for old in recorded], [report.identity for report in found]
    if not are_new and names[: len(known)] == known:
        found = found[len(known) :]
    elif not are_new:
        found = found[len(names) - names[::-1].index(known[-1]) :] if known[-1] in names else []
    reports, seen = ReportFilter(recorded), set(known)
    unread = [new for report in found for new in reports.add(report)]
    for new in unread:
        new.read_at = recorded[-1].read_at if recorded else 0.0
    return recorded + [new for new in unread if new.epoch is None or new.identity not in seen]


def _is_same(one: float | None, other: float | None) -> bool:
    """Either may have been printed with fewer digits."""
    if one is None or other is None:
        return False
    pairs = ((one, other), (other, one))
    return any(
        b in (float(f"{a:.{digits}g}"), round(a, digits + 1) or a)
        for a, b in pairs
        for digits in range(2, 18)
    )


class ReportRecord:
    """The reports so far, on disk beside ``{dir}``, for the attempt that resumes the program.

    The file is JSON Lines: a header with the format and the metric's name, then a line for each
    report. Since format 2, a line without a value adds metrics to the report before it.
    """

    def __init__(self, paths: RunPaths, monitor: str) -> None:
        self._paths, self._path, self._monitor = paths, paths.records / FILE_NAME, monitor
        self._file: IO[str] | None = None
        self._clock_offset = 0.0

    def now(self) -> float:
        """A file server's clock may differ from this host's."""
        return time.time() + self._clock_offset

    def load(self) -> list[Report]:
        reports: list[Report] = []
        with suppress(FileNotFoundError, ValueError):  # A kill may have cut the last line short.
            first, *lines = self._path.read_bytes().splitlines()
            header = json.loads(first)
            if header["version"] > FORMAT_VERSION:
                raise CommandFailed(
                    f"{self._path} has format {header['version']}, and this trialyard reads up to "
                    f"{FORMAT_VERSION}. Upgrade trialyard."
                )
            for stored in map(json.loads, lines if header["monitor"] == self._monitor else ()):
                if stored["value"] is None:
                    reports[-1].metrics.update(stored["metrics"])
                else:
                    reports.append(Report(**{k: v for k, v in stored.items() if k in _STORED}))
        return reports

    def replace(self, reports: Sequence[Report]) -> None:
        """With a new file, so that whatever a superseded attempt appends reaches nobody."""
        self._paths.check_held()
        self.close()
        with atomic_write(self._path, sync=False, keep_open=True) as self._file:
            header = json.dumps({"version": FORMAT_VERSION, "monitor": self._monitor})
            self._file.writelines([header, "\n", *map(_line, reports)])
        offset = self._path.stat().st_mtime - time.time()
        self._clock_offset = offset if abs(offset) > 0.05 else 0.0  # The stamps are coarse.

    def append(self, report: Report) -> None:
        assert self._file
        self._file.write(_line(report))
        self._file.flush()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # The write has raised it already.
                self._file.close()


def _line(report: Report) -> str:
    return json.dumps({name: getattr(report, name) for name in _STORED}) + "\n"
