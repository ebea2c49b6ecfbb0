"""Making one curve of a program's reports, over all its attempts.

Only the first report after a resume shows where the program's checkpoint was. So the earlier
attempts' reports wait until then. Those before that point count, and those that the program
trains again give way to the new ones.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from itertools import pairwise, takewhile

from .record import RecordedReport, ReportRecord
from .sources.base import MetricReport

_logger = logging.getLogger("trialyard")


class CommandCurve:
    def __init__(self, record: ReportRecord) -> None:
        self.counted: list[RecordedReport] = []
        self.earlier_length = 0
        self._record = record
        self._waiting: list[RecordedReport] = []
        self._saved_at: float | None = None
        self._values: dict[float, float] = {}  # By the program's epoch.
        self._last: MetricReport | None = None  # Of those that name their epoch.
        self._last_at = time.monotonic()
        self._has_warned = False

    def start(
        self,
        resumes: bool,
        found: Sequence[MetricReport],
        *,
        are_all_new: bool,
        saved_at: float | None,
    ) -> None:
        """``found`` is what earlier attempts left, and ``saved_at`` is the checkpoint's time."""
        self._waiting = self._record.load() if resumes else []
        self._add_unread(found if are_all_new else self._after_recorded(found))
        self.earlier_length, self._saved_at = len(self._waiting), saved_at
        self._record.replace(self._waiting)

    def add(self, report: MetricReport) -> list[RecordedReport]:
        """Returns what now joins the curve: any earlier reports, then this one; or nothing."""
        if self._is_repeated(report):
            return []
        now = time.monotonic()
        new = RecordedReport(
            value=report.value,
            epoch=report.epoch,
            step=report.step,
            seconds=now - self._last_at,
            is_first=not self.counted,
            read_at=self._record.now(),
        )
        self._last_at, had_waiting = now, bool(self._waiting)
        joining = [*self._take_before(report), new]
        self.counted += joining
        if had_waiting:
            self._record.replace(self.counted + self._waiting)
        else:
            self._record.append(new)
        return joining

    def finish(self) -> list[RecordedReport]:
        """For a resumed program that had nothing left to train: the earlier reports."""
        joining = [] if self.counted else self._waiting
        self.counted, self._waiting = self.counted + joining, []
        return joining

    def warn_if_mixed(self, best: float | None) -> None:
        """One line more, such as a value from before training, is harmless unless it wins."""
        loose = [old.value for old in self.counted if old.epoch is None and old.step is None]
        if len(loose) < len(self.counted) and (best in loose or len(loose) > 2):
            _logger.warning(
                "Warning: some of the reports name their epoch or step and others don't, such as "
                "%g. If those are not the same metric, give a pattern that finds the right lines.",
                best if best in loose else loose[0],
            )

    def _is_repeated(self, report: MetricReport) -> bool:
        if report.epoch is None:
            # Such as "Saved the checkpoint (val_acc=0.91)", beside lines that name their epoch.
            earlier = (*self.counted, *self._waiting) if self._last or self._waiting else ()
            known = [old.value for old in earlier if old.epoch is not None]
            return report.step is None and any(_is_same(report.value, each) for each in known)
        if self._last is None or _is_later(report, self._last):
            self._last, self._values[report.epoch] = report, report.value
            return False
        if self._values.get(report.epoch, report.value) != report.value and not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "The program has reported epoch %g again, with another value and no later step. "
                "Only its first report counts.",
                report.epoch,
            )
        return True

    def _take_before(self, report: MetricReport) -> list[RecordedReport]:
        waiting = self._waiting
        if not waiting:
            return []
        if unit := _shared_unit(waiting, report):
            at = getattr(report, unit)
            self._waiting = [old for old in waiting if getattr(old, unit) > at]
            return [old for old in waiting if getattr(old, unit) < at]
        self._waiting = []
        if (epoch := report.epoch) is not None:  # Only some of the program's reports name theirs.
            return list(takewhile(lambda old: old.epoch is None or old.epoch < epoch, waiting))
        _logger.warning(
            "The program's reports name no epoch, so it is not certain where it has resumed. "
            "The curve may have an epoch twice, or lack one."
        )
        if (saved_at := self._saved_at) is None:
            return waiting
        # A program saves just before a report, or just after it.
        nearest = min(
            reversed(range(len(waiting))), key=lambda i: abs(waiting[i].read_at - saved_at)
        )
        return waiting[: nearest + 1]

    def _after_recorded(self, found: Sequence[MetricReport]) -> Sequence[MetricReport]:
        """Compared as text, since NaN equals nothing."""
        known = [repr(MetricReport(old.value, old.epoch, old.step)) for old in self._waiting]
        texts = list(map(repr, found))
        if texts[: len(known)] == known:
            return found[len(known) :]
        return found[len(texts) - texts[::-1].index(known[-1]) :] if known[-1] in texts else []

    def _add_unread(self, unread: Sequence[MetricReport]) -> None:
        """What the program reported just before the last attempt died."""
        read_at = self._waiting[-1].read_at if self._waiting else 0.0
        places = {(old.epoch, old.step) for old in self._waiting}
        for new in unread:
            if new.epoch is None or (new.epoch, new.step) not in places:
                places.add((new.epoch, new.step))
                late = RecordedReport(**vars(new), seconds=0.0, is_first=True, read_at=read_at)
                self._waiting.append(late)


def _is_later(report: MetricReport, last: MetricReport) -> bool:
    """A program may validate several times in one epoch."""
    counts = ((report.epoch, last.epoch), (report.step, last.step))
    return any(new is not None and old is not None and new > old for new, old in counts)


def _is_same(one: float, other: float) -> bool:
    """Either may have been printed with fewer digits."""
    return any(round(one, n) == other or round(other, n) == one for n in (*range(1, 9), 99))


def _shared_unit(waiting: Sequence[RecordedReport], report: MetricReport) -> str | None:
    """``epoch`` or ``step``, if all of them have it, and it has only ever grown."""
    for unit in ("epoch", "step"):
        counts = [getattr(old, unit) for old in waiting]
        if None not in [*counts, getattr(report, unit)] and all(a < b for a, b in pairwise(counts)):
            return unit
    return None
