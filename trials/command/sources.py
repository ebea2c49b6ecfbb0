"""Reading a program's reports: from its output, from a CSV or JSON Lines file, or from TensorBoard.

A number is read whole, or refused with its line. Reading takes time linear in what is written.
"""

from __future__ import annotations

import csv
import json
import math
import re
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..parsing import MARKS, csv_rows, decimal_marks, decode, find_header, numbers
from .curve import TESTED, Report
from .failures import CommandFailed, ambiguous
from .options import CSV_SUFFIXES, OUTPUT, TENSORBOARD, CommandOptions
from .program import MAX_LINE_BYTES, visible

_NAMES_SHOWN = 12
# As C, Julia (NaN32) and Windows print them too.
_NON_FINITE = r"(?:nan|inf(?:inity)?)(?:16|32)?\b"
_OTHER_EXPONENT = re.compile(r"(?<=[\d.])[dfq](?=[-+]?\d)")  # Fortran's 2.5D-04, Julia's 1.5f-5.


def open_source(options: CommandOptions, source: str, folder: Path) -> Source:
    """``source`` is that of the options, with its placeholders filled in."""
    if source == OUTPUT:
        return OutputSource(options)
    if source == TENSORBOARD:
        return EventSource(options, folder)
    return TableSource(options, folder, source)


class Source:
    reads_output = False
    """If not, it looks at files, and is asked only a few times a second."""

    def read(self, output: str, *, is_last: bool) -> list[Report]:
        """The new reports. ``output`` is the lines printed since the last call."""
        raise NotImplementedError

    def read_earlier(self, output: str) -> list[Report]:
        """Before a program resumes: the reports in its files, or in output that went unread."""
        return self.read(output, is_last=False)

    def why_none(self) -> str:
        """For a program that has ended without a report: the fact, and the remedy."""
        raise NotImplementedError


class _Metric:
    """Reads one metric's numbers, and refuses them unless they all come in one way."""

    def __init__(self, name: str, decimal: str | None) -> None:
        self.name, self._decimal = name, decimal
        self.marks = ""
        """The decimal marks that its numbers have shown. ``1,234`` goes by them."""
        self._first: dict[str, str] = {}

    def number(self, given: str, line: str) -> float:
        text = _OTHER_EXPONENT.sub("e", given.lower().replace("\u2212", "-")).removesuffix("%")
        if re.fullmatch(rf"[-+]?{_NON_FINITE}", text):
            return float(text.rstrip("1236"))
        self.marks = decimal_marks([text], usual=self.marks)
        readings = numbers(text, self._decimal or (self.marks or MARKS if "," in text else "."))
        if len(readings) == 1:
            return float(readings[0])
        if not readings:
            problem = f"{self.name!r} is {given!r:.40}, which is not one plain number."
            raise ambiguous(problem, line, "Write it as one, such as 0.91.")
        problem = f"{self.name!r} is {given}, which could be {readings[0]} or {readings[1]}."
        raise ambiguous(problem, line, 'Set decimal to the decimal mark, "." or ",".')

    def check_phase(self, phases: Sequence[str], line: str, subject: str, remedy: str) -> None:
        """Training's loss on one line and validation's on the next must not make one curve."""
        for phase in () if _PHASES.search(self.name) else map(str.lower, phases):
            if (first := self._first.setdefault("phase", phase)) != phase:
                both = " and ".join(sorted([first, phase]))
                raise ambiguous(f"{subject} {self.name!r} for both {both}.", line, remedy)


_FIGURES = r"\.?\d(?:\d|[.,_](?=\d))*+(?:\.?[edfq][-+]?\d++)?"
# With what may stand before it: tensor(0.91), np.float64(0.91) and '0.91'.
_VALUE = (
    r"""(?P<call>[a-z][\w.]{0,20}(?:\(\[?|\[))?["']?"""
    rf"(?P<number>[-+\u2212]?(?>{_FIGURES}|{_NON_FINITE})|\*{{4,}}+(?!\S))"
)
# After a number in a file's name, the old one in "0.5 -> 0.4", or the percentage of a progress bar.
_NO_REPORT = re.compile(
    r"(?:[-_][\w=.-]{0,200})?\.[a-z]|_[a-z]|%?\s?(?:--?>|→)\s?\d|"
    r"%\|[ #█-▏\d]{2,200}+\||% [━╸─]{1,200}+ \d",
    re.I,
)
# What shows that a number is not all there is to it.
_GOES_ON = re.compile(
    r"""(?:[-+:^*'’]|//?)\.?\d | \.\#           # 1.0-100, 1:23, 45/50, 1'234, 1.#INF
    | %?\s/\s[\d.]++(?!\w)                       # 45 / 50
    | %?[:,]?\s++\d++\.\d++%?(?=\s*+$|,?\s++\d)   # mAP 0.5: 0.83, or a table's next column
    | \s?[x×*·]\s?10(?![\d.]) | \s?[eE]\s?[-+]\d   # 1.5 x 10^-3
    | (?![sxh])[^\W\d](?![^\W\d]) | [^\W\d]++\d   # 1.2k, 0x1p-3, 1h30m
    | \s?(?:[kKMGB](?![\w=:])|(?:thousand|million|billion|bn)\b)""",
    re.VERBOSE,
)
_MORE_THOUSANDS = re.compile(r"\s\d{3}(?![\w/])")
_MORE_ITEMS = re.compile(r"\.?[,;\s]\s*+[-+]?\.?\d")
_UNIT = re.compile(r"\s?([nuµμm]?s|sec|min|h|[kKMGT]i?B)(?![\w=:])")
_WHOLE_NUMBER = re.compile(
    r"(?<!\d)(?:(?<![\w-])[-\u2212])?(?:\d++(?:,\d{3}\b)*+(?:\.\d++)?|(?<![\w.])\.\d++)"
    r"(?:\.?[edfEDF][-+]?\d++|[kKMG]\b)?"
)
_CAPTURED = re.compile(rf"\s*{_VALUE}", re.IGNORECASE)
_THEN = r"""["']?(?:\s*+[:=]\s*+|\s++)"""
_NOT_WITHIN_A_NAME = r"(?<![\w/@])(?<!\w[.-])(?<!--)"
_BEST = r"(?P<best>\bbest:?\s{1,3})?"
_SUMMARY = re.compile("best", re.IGNORECASE)
_LOADED = re.compile(r"\b(?:loaded checkpoint|(?:resum|restor)(?:ed|ing)\b)", re.IGNORECASE)
_NEW_BEST = re.compile(r"\bnew best", re.IGNORECASE)
_LABEL = re.compile(r"\b([^\W\d]+)\s+$")
_LISTED = re.compile(r"\s+$|.*[({][^)}]*$")
_TEST_FIRST = re.compile(r"\D{0,30}\btest(?:ing)?\b", re.IGNORECASE)
_FOLD = re.compile(r"(?:\bfold|^\W*(?:run|seed|repeat))[\s:=#_]{0,3}(\d{1,3})\b(?![.,:]\d)", re.I)
_CLASS = re.compile(r"\W*class[\s:=#_]{0,3}(\d{1,3})\b(?![.,:]\d)", re.IGNORECASE)
_IN_BRACKETS = re.compile(r"%?\s{0,3}\(\s*+(\d++\.\d++(?:e[-+]\d++)?)%?\)")
_COUNT = r"""["']?\s*+[:=#]?\s*+["'\[(]?\s*+(?P<count>\d{1,12}(?:,\d{3}\b){0,3}(?:\.\d{1,9})?)"""
_NOT_A_RATE = "(?<!per )(?<!s/)(?<!sec/)(?<!min/)(?<!time/)"
_PHASE = (
    r"(?<![a-z])(train|val|eval|test|holdout|(?<!/)(?<!std.)dev)"
    r"(?:ing|id|idation|uation|elopment)?(?![a-z])"
)
_PHASES = re.compile(_PHASE, re.IGNORECASE)
_MEAN = re.compile(r"\b(?:mean|average|avg|overall|cv)\b(?:(?!nan|inf)[^\d,])*$", re.IGNORECASE)
_KINDS = dict.fromkeys(("val", "eval", "dev", "holdout"), "validation") | {"test": "test"}
# As in "0.9 (train)", "0.9 on the training set" and "0.9, split: train".
_PHASE_AFTER = re.compile(
    rf"(?:%?\s?[(\[](?=\w+[)\]])|%?\s+on\s+(?:the\s+)?|.{{0,200}}?\b(?:split|phase|mode|stage)"
    rf"""["']?\s?[:=]\s?["']?){_PHASE}""",
    re.IGNORECASE,
)
_PHASE_HEADING = re.compile(
    rf"(?:^|\*\*\* )\W{{0,40}}+{_PHASE}(?: set)?(?: results?| metrics| scores?)?\W{{0,40}}$", re.I
)
_OF_ANY_PHASE = ("loss", "acc", "accuracy", "err", "error")
_PRAISE = re.compile(r"\b(?:improved?|new|best|sav\w+)\b")
_WORD = re.compile(r"[^\W\d]+(?:[-@]\d\b)?")
_EPOCH = re.compile(rf"{_BEST}(?<!\w){_NOT_A_RATE}epoch{_COUNT}", re.IGNORECASE)
_STEP = re.compile(  # Not the time that one takes, as in "Step: 20ms".
    rf"{_BEST}(?<![\w/])(?:global_)?(?:step|iter|iteration)(?>{_COUNT})(?!m?s(?![a-z]))", re.I
)
# The end of one of tqdm's bars: [00:01<00:00, 9.5it/s, val_acc=0.9]
_BAR_END = re.compile(r"\[[\d:]++(?:<[\d:?]++)?, ++[\d.?]++[\w ]*+/\w++[^\]]*+\]")
_WHOLE_NAME = r"Use the whole name, such as 'val loss', or a pattern such as 'val .*loss: (\S+)'."


class _PrintedMetric(_Metric):
    """Finds one metric in lines of output."""

    def __init__(self, name: str, decimal: str | None, *, is_monitor: bool = False) -> None:
        super().__init__(name, decimal)
        self._is_monitor, self._has_met_bracket = is_monitor, False
        self._beside_brackets: set[float] = set()
        words = r"\s+".join(map(re.escape, name.split()))
        self._first_word = name.split()[0].lower()
        self._named = re.compile(f"{_BEST}{_NOT_WITHIN_A_NAME}{words}{_THEN}{_VALUE}", re.I)

    def find(self, line: str, *, after_best: bool = False, under: str = "") -> Report | None:
        """Its value, and what the words around it say. ``under`` is the phase of a heading."""
        if self._first_word not in line.lower():
            return None
        matches = [
            match
            for match in self._named.finditer(line)
            if bool(match["best"]) == after_best and not _NO_REPORT.match(line, match.end())
        ]
        if not matches:
            return None
        first, before = matches[0]["number"], line[: matches[0].start()]
        if other := next((m["number"] for m in matches if m["number"] != first), None):
            problem = f"A line gives {self.name!r} as both {first:.30} and {other:.30}."
            raise ambiguous(problem, line, _WHOLE_NAME)
        after = _PHASE_AFTER.match(line, matches[0].end())
        phases = [after[1]] if after else _PHASES.findall(before)[-1:]
        # A test may follow the validations. The curve's own check refuses one that would win.
        is_late = self._first.get("phase") in _KINDS and {"test", "holdout"} & {
            *map(str.lower, phases)
        }
        self.check_phase([] if is_late else phases, line, "The output gives", _WHOLE_NAME)
        phases = phases or [under]
        kinds = {_KINDS.get(phase.lower()) for phase in phases if not _PHASES.search(self.name)}
        is_validation = {"val", "eval"} & {*_PHASES.findall(self.name.lower())}
        kinds.add(TESTED if is_validation and _TEST_FIRST.match(before) else None)
        kinds.add(_MEAN.search(before[-40:]) and "mean")
        word, is_common = _LABEL.search(before[-40:]), self.name.lower() in _OF_ANY_PHASE
        return Report(
            self.value(matches[0], line),
            label="best" if after_best else word[1].lower() if word else "",
            wording=" ".join(_WORD.findall(_PRAISE.sub("", before[-200:].lower()))),
            is_listed=bool(_LISTED.match(before[-200:])),
            is_bare=is_common and not (any(phases) or _PRAISE.search(line.lower())),
            kinds=frozenset(filter(None, kinds)),
        )

    def follows(self, words: re.Pattern[str], line: str) -> bool:
        before, name, _ = line[:400].lower().partition(self._first_word)
        return bool(name and words.search(before))

    def value(self, match: re.Match[str], line: str) -> float:
        number, text, end = match["number"], match.string, match.end()
        if (
            _GOES_ON.match(text, end)
            or (match["call"] and ("," in number or _MORE_ITEMS.match(text, end)))
            or (len(number) < 5 and "." not in number and _MORE_THOUSANDS.match(text, end))
        ):
            problem = f"{self.name!r} is not one plain number: more follows {number:.40}."
            raise ambiguous(problem, line, r"Print one, or give a pattern such as 'acc: (\d+)/'.")
        scale = "percent" if text.startswith(("%", " %"), end) else "plain numbers"
        unit = _UNIT.match(text, end)
        for key, now in {"scale": scale, "unit": unit and unit[1]}.items():
            if now and (first := self._first.setdefault(key, now)) != now:
                problem = f"The output gives {self.name!r} both in {first} and in {now}."
                raise ambiguous(problem, line, "Print one unit, or give a pattern or a source.")
        value = self.number(number, line)
        if self._is_monitor and (other := _IN_BRACKETS.match(text, end)):
            self._check_no_meter(value, float(other[1]), line)
        return value

    def _check_no_meter(self, value: float, in_brackets: float, line: str) -> None:
        """A meter prints a batch's value, and in brackets the mean so far.

        The two are equal at first. Later the mean is none of the values, unlike a best so far.
        """
        self._has_met_bracket |= value == in_brackets != 0
        self._beside_brackets.add(value)
        could_be_mean = in_brackets > value / 2  # A deviation or a change is smaller.
        if self._has_met_bracket and could_be_mean and in_brackets not in self._beside_brackets:
            problem = f"{self.name!r} is one batch's value, beside a running mean."
            raise ambiguous(problem, line, "Give a pattern that finds the mean of all batches.")


class OutputSource(Source):
    """A report is a line with the metric's name and a number, or one that the pattern fits."""

    reads_output = True

    def __init__(self, options: CommandOptions) -> None:
        self._pattern = options.pattern
        self._monitor = _PrintedMetric(options.monitor, options.decimal, is_monitor=True)
        self._recorded = [_PrintedMetric(name, options.decimal) for name in options.record]
        self._last: Report | None = None
        self._heading: float | None = None
        self._fold: int | None = None
        self._phase = ""  # That of the last heading in this epoch.
        # "Best val_acc: 0.9" and W&B's summary repeat a report, unless there is no other.
        self._summaries: list[str] = []

    def read(self, output: str, *, is_last: bool) -> list[Report]:
        reports = [report for line in output.split("\n")[:-1] if (report := self._report(line))]
        for line in self._summaries if is_last and not self._last else ():
            if found := self._monitor.find(line) or self._monitor.find(line, after_best=True):
                reports.append(Report(found.value, _count(_EPOCH, line), _count(_STEP, line)))
        return reports

    def why_none(self) -> str:
        if self._pattern:
            return "The command printed no line in which the pattern finds a number."
        return (
            f"The command printed no line with {self._monitor.name!r} and a number. Set monitor to "
            "the name that it prints, or give a pattern or a source."
        )

    def _report(self, drawn: str) -> Report | None:
        line, is_redrawn = visible(drawn), "\r" in drawn.rstrip("\r")
        if is_redrawn and not self._pattern and (bar := _BAR_END.search(line)):
            line = line[bar.end() :]  # A print may have landed behind the bar.
        if line.startswith(("|", "│")) and not self._pattern:  # A table of names and values.
            line = re.sub("[|│]", " ", line).lstrip()
        epoch = _count(_EPOCH, line) if "epoch" in line.lower() else None
        report = self._by_pattern(line, epoch) if self._pattern else self._by_name(line, epoch)
        found = {each.name: each.find(line) for each in self._recorded}
        metrics = {name: r.value for name, r in found.items() if r and r.value is not None}
        if fold := _FOLD.search(line[:200]):
            self._fold = int(fold[1])
        if report:
            self._last, report.heading, self._heading = report, self._heading, None
            report.fold = int(named[1]) if (named := _CLASS.match(line[:200])) else self._fold
        elif phase := _PHASE_HEADING.search(line[-200:]):
            self._phase = phase[1]
        elif epoch is not None and not is_redrawn:  # A bar's end may overtake a report.
            self._heading, self._phase = epoch, ""
        if report or metrics:
            report = report or Report(None, epoch)
            report.step, report.metrics, report.line = _count(_STEP, line), metrics, line[:2000]
        return report

    def _by_name(self, line: str, epoch: float | None) -> Report | None:
        is_repeat = line.startswith("wandb: ") or self._monitor.follows(_LOADED, line)
        report = None if is_repeat else self._monitor.find(line, under=self._phase)
        if report is None and not self._last and (is_repeat or _SUMMARY.search(line)):
            self._summaries.append(line)
        # A program may print "Epoch 3: new best val_acc 0.9" in place of its usual line.
        before = self._last.epoch if self._last else -1
        if epoch is not None and before is not None and epoch > before and not report:
            report = self._monitor.find(line, after_best=True) if _NEW_BEST.search(line) else None
        return report and replace(report, epoch=epoch)

    def _by_pattern(self, line: str, epoch: float | None) -> Report | None:
        assert self._pattern
        groups, match = self._pattern.groupindex, self._pattern.search(line)
        group = groups.get("value", 2 if groups.get("epoch") == 1 else 1)
        if not (match and match[group]):
            return None
        if not (number := _CAPTURED.match(_whole_group(match, group))):
            return None
        epoch = _count(_EPOCH, f"epoch {match['epoch']}") if "epoch" in groups else epoch
        return Report(self._monitor.value(number, line), epoch)


def _whole_group(match: re.Match[str], group: int) -> str:
    """A group such as ``(\\d+)`` must not cut -3.5, 1.5e-5, 1,234.5 or 1.2k short."""
    line, (start, end) = match.string, match.span(group)
    for whole in _WHOLE_NUMBER.finditer(line):
        if whole.start() < end and start < whole.end():
            before, after = line[whole.start() : start], line[end : whole.end()]
            is_unit = after.isalpha() and f"){after}" in match.re.pattern
            end += 0 if is_unit else len(after)
            is_separator = "," in before or (before == "-" and "-(" in match.re.pattern)
            start -= 0 if is_separator else len(before)
    return line[start:end]


def _count(pattern: re.Pattern[str], line: str) -> float | None:
    counts = (match["count"] for match in pattern.finditer(line) if not match["best"])
    return next((float(count.replace(",", "")) for count in counts), None)


class _FileSource(Source):
    """Follows the files in ``folder`` that match ``name``, which may have wildcards."""

    _SHARE = 0.004

    def __init__(self, options: CommandOptions, folder: Path, name: str) -> None:
        self._options, self._folder, self._name = options, folder, name
        self._paths: list[Path] = []
        self._due_at = 0.0

    def _search(self, *, must: bool) -> list[Path]:
        """Oldest first. It takes a fixed share of the time, so a full folder costs no more."""
        if must or time.monotonic() >= self._due_at:
            began, exact = time.thread_time(), self._folder / self._name
            with suppress(OSError):  # The program may be removing a folder just now.
                found = [exact] if exact.exists() else self._folder.glob(self._name)
                self._paths = sorted(filter(Path.is_file, found), key=lambda p: p.stat().st_mtime)
            self._due_at = time.monotonic() + (time.thread_time() - began) / self._SHARE
        return self._paths


_MISSING = ("", "na", "n/a", "none", "null", "-")
_WRAPPED = re.compile(r"[\w.]+\(([^,()]+)(?:,\s*[a-z_]+=[^()]*)?\)")  # tensor(0.9, device='cpu')
_STATISTIC = re.compile(r"mean|average|avg|overall|median|std\w*|sd|sum|total|min|max|count", re.I)
_ENCODINGS = ("utf_8", "latin_1")  # Those in which a growing file can be cut into lines.
_COMPARED_BYTES = 4096
_CHUNK_BYTES = 1 << 20


class TableSource(_FileSource):
    def __init__(self, options: CommandOptions, folder: Path, name: str) -> None:
        super().__init__(options, folder, name)
        self._files: dict[Path, _TableFile] = {}
        self._reporting: Path | None = None

    def read_earlier(self, output: str) -> list[Report]:
        return [report for file in self._found(must=True) for report in file.read_earlier()]

    def read(self, output: str, *, is_last: bool) -> list[Report]:
        reports = []
        for file in self._found(must=is_last or not any(c in self._name for c in "*?[")):
            reports += (new := file.read(is_last=is_last))
            if any(report.value is not None for report in new):
                if self._reporting not in (None, file.path):
                    raise CommandFailed(
                        f"More than one file that matches {self._name!r} has "
                        f"{self._options.monitor!r}. Set source to one of them."
                    )
                self._reporting = file.path
        return reports

    def why_none(self) -> str:
        if not self._files:
            return f"The command wrote no {self._name!r} in {{dir}}. Pass it {{dir}} to write to."
        names = {name for file in self._files.values() for name in file.names}
        return (
            f"{self._name!r} has no row with a number for {self._options.monitor!r}. Set monitor "
            f"to a name that it has: {_listed(names)}."
        )

    def _found(self, *, must: bool) -> Iterable[_TableFile]:
        for path in self._search(must=must):
            if path not in self._files:
                self._files[path] = _TableFile(path, self._options)
        return self._files.values()


class _TableFile:
    """Gives each row once, whether the program appends to the file or writes all of it again."""

    def __init__(self, path: Path, options: CommandOptions) -> None:
        self.path, self._options, self._monitor = path, options, options.monitor
        self.names: set[str] = set()
        wanted = (self._monitor, *options.record, "epoch", "step")
        self._metrics = {name: _Metric(name, options.decimal) for name in wanted}
        self._given: list[str] = []
        self._first_row: Mapping[str, Any] = {}
        self._last_row: tuple[object, object] = (None, None)
        self._shared_places: set[object] = set()
        self._open_lines: list[str]  # Of a row that goes on in the next line.
        self._start_over()

    def read_earlier(self) -> list[Report]:
        """A kill may have left half a row, and the next attempt writes on behind it."""
        reports = []
        for line in self._new_lines(is_last=False):
            with suppress(CommandFailed):
                reports += self._new_reports(line)
        self._unfinished, self._open_lines = b"", []
        return reports

    def read(self, *, is_last: bool) -> list[Report]:
        return [report for line in self._new_lines(is_last) for report in self._new_reports(line)]

    def _start_over(self) -> None:
        self._offset = self._index = 0
        self._head = self._end = self._unfinished = b""
        self._separator = ","
        self._open_lines = []
        self._header: list[str] = []

    def _new_lines(self, is_last: bool) -> Iterator[str]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            head = file.read(len(self._head))
            file.seek(self._offset - len(self._end))
            if (head, file.read(len(self._end))) != (self._head, self._end):
                self._start_over()
            file.seek(self._offset)
            while data := file.read(_CHUNK_BYTES):
                self._offset += len(data)
                self._head = (self._head + data[:_COMPARED_BYTES])[:_COMPARED_BYTES]
                self._end = (self._end + data)[-_COMPARED_BYTES:]
                *lines, rest = re.split(rb"[\r\n]", self._unfinished + data)
                self._unfinished = rest[-MAX_LINE_BYTES:]
                yield from (decode(line, _ENCODINGS) for line in lines if line)
        if is_last and self._unfinished:
            yield decode(self._unfinished, _ENCODINGS)

    def _new_reports(self, line: str) -> list[Report]:
        is_csv = self.path.suffix.lower() in CSV_SUFFIXES
        rows = [self._csv_row(line)] if is_csv else self._json_rows(line)
        return [report for row in rows for report in self._new_report(row, line)]

    def _new_report(self, row: Mapping[str, Any], line: str) -> list[Report]:
        found = {n: self._number(row, n, line) for n in (self._monitor, *self._options.record)}
        metrics = {name: number for name, number in found.items() if number is not None}
        if (value := metrics.pop(self._monitor, None)) is not None:
            value = value if self._options.counts(value) else None
        if value is None and not metrics:
            return []
        if value is not None:
            if self._is_summary(row, line):
                return []
            cells = (_PHASES.fullmatch(cell) for cell in row.values() if isinstance(cell, str))
            phases = [found[1] for found in cells if found][:1]
            remedy = "Write each under its own name, and set monitor."
            self._metrics[self._monitor].check_phase(phases, line, "Rows give", remedy)
        report = Report(value, self._count(row, "epoch"), self._count(row, "step"), metrics)
        if value is not None:
            self._check_one_series(report, row, line)
        self._index += 1
        if self._given[self._index - 1 : self._index] == [report.identity]:
            return []
        self._given[self._index - 1 :] = [report.identity]
        return [report]

    def _check_one_series(self, report: Report, row: Mapping[str, Any], line: str) -> None:
        """Rows with other words for the same epoch and step measure other things, as classes."""
        cells = (cell for name, cell in row.items() if not _PRAISE.search(name.replace("_", " ")))
        texts = (cell for cell in cells if isinstance(cell, str) and not numbers(cell))
        words = [_WORD.findall(text) for text in texts if text.lower() not in _MISSING]
        place, (last_place, last_words) = (report.epoch, report.step), self._last_row
        self._last_row = place, words
        if report.is_counted and place == last_place and words != last_words:
            self._shared_places.add(place)
        if len(self._shared_places) > 1:
            problem = f"Each epoch has rows that give {self._monitor!r} for different things."
            raise ambiguous(problem, line, "Write each under its own name, and set monitor.")

    def _is_summary(self, row: Mapping[str, Any], line: str) -> bool:
        """Whether the row sums up the epochs. Raises where the rows are folds, and not epochs."""
        first = self._first_row = self._first_row or row
        words = (name for name in first if _STATISTIC.fullmatch(str(row.get(name))))
        columns = {name for name in words if numbers(str(first[name]))}
        repeats = ("fold", "seed") if row.get("epoch") == first.get("epoch") else ("fold",)
        columns |= {name for name in repeats if row.get(name) != first.get(name)}
        # A data frame's index has no name.
        if columns - {"epoch", "step"} - ({""} if "epoch" in row else set()):
            problem = f"Rows give {self._monitor!r} for several folds or seeds, or sum up others."
            raise ambiguous(problem, line, "Write their mean under its own name, and set monitor.")
        return bool(columns)

    def _csv_row(self, line: str) -> dict[str, Any]:
        line, self._open_lines = " ".join([*self._open_lines, line])[: csv.field_size_limit()], []
        monitor = self._monitor.lower()
        try:
            cells = _cells(line, self._separator, strict=bool(self._header))
        except csv.Error as error:
            if "end of data" in str(error):  # A cell in quotes goes on in the next line.
                self._open_lines = [line]
                return {}
            cells = _cells(line, self._separator)
        row = dict(zip(self._header, cells, strict=False))
        # A resumed program writes its header again, perhaps with other columns.
        is_header = monitor in map(str.lower, cells) and not any(map(numbers, cells))
        if not self._header or is_header or row.get(monitor, "").lower() == monitor:
            self._look_for_header(line.lstrip("#"))
            return {}
        if any(cells[len(self._header) :]):
            problem = f"A row of {self.path.name!r} has more cells than its header has names."
            raise ambiguous(problem, line, f"Put a cell that holds {self._separator!r} in quotes.")
        return row

    def _look_for_header(self, line: str) -> None:
        monitor = self._monitor.lower()
        separator, _ = find_header(line, lambda cell: cell.strip().lower() == monitor, ",;\t|")
        cells = _cells(line, separator)
        if monitor in (header := [cell.lower() for cell in cells]):
            self._header, self._separator = header, separator
            for metric in self._metrics.values() if separator == ";" else ():
                metric.marks = metric.marks or ","  # As R's write.csv2 and spreadsheets do.
        self.names = set(cells) if self._header or not self.names else self.names

    def _json_rows(self, line: str) -> list[dict[str, Any]]:
        """An object or a list of them, on one line or indented as by ``json.dump``."""
        if line.rstrip() in ("{", "[") or (self._open_lines and line[:1].isspace()):
            self._open_lines.append(line)
            return []
        line, self._open_lines = "".join([*self._open_lines, line]), []
        try:
            found = json.loads(line)
        except (ValueError, RecursionError):
            if self._monitor.lower() not in line.lower():
                return []
            problem = f"A line of {self.path.name!r} has {self._monitor!r}, but is not JSON."
            raise ambiguous(problem, line, "Write one whole object on each line.") from None
        items = found if isinstance(found, list) else [found]
        rows = [dict(_flattened(item)) for item in items if isinstance(item, dict)]
        self.names.update(*rows if len(self.names) < 1000 else ())
        return [{name.lower(): value for name, value in row.items()} for row in rows]

    def _number(self, row: Mapping[str, Any], name: str, line: str) -> float | None:
        if (text := str(row.get(name.lower())).strip()).lower() in _MISSING:
            return None
        text = wrapped[1] if (wrapped := _WRAPPED.fullmatch(text)) else text
        return self._metrics[name].number(text, f"{self.path.name}: {line}")

    def _count(self, row: Mapping[str, Any], name: str) -> float | None:
        with suppress(CommandFailed):
            count = self._number(row, name, "")
            return count if count is not None and math.isfinite(count) else None
        return None


def _cells(line: str, separator: str, *, strict: bool = False) -> list[str]:
    return [cell.strip() for cell in next(csv_rows(line, separator, strict=strict), [])]


def _flattened(row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """``{"val": {"acc": 0.9}}`` has the name ``val.acc``."""
    for name, value in row.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", part) for inner, part in _flattened(value))
        else:
            yield name, value


# An event's record is its length and a checksum, then its bytes and another checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


class EventSource(_FileSource):
    """Follows every event file below a folder. A name is a tag, or a run's folder and a tag."""

    def __init__(self, options: CommandOptions, folder: Path) -> None:
        super().__init__(options, folder, "**/*tfevents*")
        self._monitor, self._wanted = options.monitor, (options.monitor, *options.record)
        self._offsets: dict[Path, int] = {}
        self._tags: set[str] = set()
        self._runs: dict[str, str] = {}
        self._has_hparams: set[Path] = set()

    def read_earlier(self, output: str) -> list[Report]:
        return [self._report(*point[:3]) for point in self._new_points(must=True)]

    def read(self, output: str, *, is_last: bool) -> list[Report]:
        reports = []
        for name, value, step, run, path in self._new_points(must=is_last):
            if self._runs.setdefault(name, run) == run:
                reports.append(self._report(name, value, step))
            elif path not in self._has_hparams:  # `add_hparams` repeats a value in a new run.
                raise CommandFailed(
                    f"The TensorBoard events have both {self._runs[name]!r} and {run!r}. "
                    f"Write one of them in place of {name!r}."
                )
        return reports

    def why_none(self) -> str:
        if not self._offsets:
            return "The command wrote no TensorBoard events in {dir}. Pass it {dir} to log to."
        return (
            f"The command's TensorBoard events have no scalar {self._monitor!r}. Set monitor to "
            f"one that they have: {_listed(self._tags)}."
        )

    def _report(self, name: str, value: float, step: int) -> Report:
        if name == self._monitor:
            return Report(value if self._options.counts(value) else None, step=step)
        return Report(None, step=step, metrics={name: value})

    def _new_points(self, *, must: bool) -> list[tuple[str, float, int, str, Path]]:
        """In order of time: the name that was asked for, value, step, full name and file."""
        found = []
        for path in self._search(must=must):
            for event in self._new_events(path):
                for entry in event.summary.value:
                    if entry.tag == "_hparams_/session_end_info":
                        self._has_hparams.add(path)
                    if (value := _scalar(entry)) is None:
                        continue
                    self._tags.add(entry.tag)
                    run = "/".join([*path.parent.relative_to(self._folder).parts, entry.tag])
                    for name in (name for name in self._wanted if len(name) >= len(entry.tag)):
                        if f"/{run}".lower().endswith(f"/{name}".lower()):
                            found.append((event.wall_time, (name, value, event.step, run, path)))
        return [point for _, point in sorted(found, key=lambda each: each[0])]

    def _new_events(self, path: Path) -> Iterator[Any]:
        """TensorBoard's own reader checks each byte in Python, which a logged image makes slow."""
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event

        with suppress(FileNotFoundError), path.open("rb") as file:
            size = file.seek(0, 2)
            file.seek(self._offsets.setdefault(path, 0))
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length = _HEADER.unpack(header)[0]
                if file.tell() + length + _FOOTER_BYTES > size:
                    return
                record = file.read(length)
                self._offsets[path] = file.seek(_FOOTER_BYTES, 1)
                with suppress(DecodeError):
                    yield Event.FromString(record)


def _scalar(entry: Any) -> float | None:
    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    if not entry.HasField("tensor") or entry.tensor.tensor_shape.dim:
        return None
    from tensorboard.util.tensor_util import make_ndarray

    array = make_ndarray(entry.tensor)
    return float(array) if array.dtype.kind in "fiu" else None


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = ", ..." if len(ordered) > _NAMES_SHOWN else ""
    return (", ".join(f"{name!r:.40}" for name in ordered[:_NAMES_SHOWN]) or "none") + more
