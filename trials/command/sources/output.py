"""Reading reports from the lines that a program prints."""

from __future__ import annotations

import re

from ..failures import CommandFailed
from ..lines import visible
from .base import MetricReport

_FIGURES = r"\d{1,3}(?:,\d{3})+\.\d+|\d+\.\d+|\.\d+|\d+(?!\d|,\d)(?:\.(?=e[-+]?\d))?"
# The look-ahead leaves out a file's name, such as val_acc=0.91.ckpt.
_NUMBER = rf"(?P<number>[-+]?(?>(?:{_FIGURES})(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b))(?!\.\w)"
# Such as tensor(0.91), np.float64(0.91) and '0.91'.
_VALUE = rf"""(?:[a-z][\w.]{{0,20}}\(\[?)?["']?{_NUMBER}"""
_THEN = r"""["']?(?:\s*+[:=]\s*+|\s++)"""
_NOT_WITHIN_A_NAME = r"(?<![\w/@])(?<!\w[.-])"
_BEST = r"(?P<best>\bbest\s{1,3})?"
_COUNT = r"""["']?\s*+[:=#]?\s*+["'\[(]?\s*+(?P<count>\d{1,12}(?:\.\d{1,9})?)"""
_NOT_A_RATE = "(?<!per )(?<!s/)(?<!sec/)(?<!min/)(?<!time/)"
_PHASE = r"(?<![a-z])(train|val|eval|test)(?:ing|id|idation|uation)?(?![a-z])"
_PHASES = re.compile(_PHASE, re.IGNORECASE)
_EPOCH = re.compile(rf"{_BEST}(?<!\w){_NOT_A_RATE}epoch{_COUNT}", re.IGNORECASE)
_STEP = re.compile(rf"{_BEST}(?<![\w/])(?:global_)?(?:step|iter|iteration){_COUNT}", re.IGNORECASE)
_CAPTURED = re.compile(rf"\s*{_VALUE}", re.IGNORECASE)
# The end of one of tqdm's bars: [00:01<00:00, 9.5it/s, val_acc=0.9]
_BAR_END = re.compile(r"\[[\d:]++(?:<[\d:?]++)?, ++[\d.?]++[\w ]*+/\w++[^\]]*+\]")


class OutputSource:
    reads_output = True

    def __init__(self, monitor: str, pattern: re.Pattern[str] | None) -> None:
        self._monitor, self._pattern = monitor, pattern
        name = r"\s+".join(map(re.escape, monitor.split()))
        self._first_word = monitor.split()[0].lower()
        self._named = re.compile(f"{_BEST}{_NOT_WITHIN_A_NAME}{name}{_THEN}{_VALUE}", re.IGNORECASE)
        self._names_its_phase = bool(_PHASES.search(monitor))
        self._phases: set[str] = set()
        self._has_reported = False
        # "Best val_acc: 0.9" repeats a report, unless the program prints nothing else.
        self._bests: list[MetricReport] = []

    def read_earlier(self, output: str) -> list[MetricReport]:
        return self.read(output, is_last=False)

    def read(self, output: str, *, is_last: bool) -> list[MetricReport]:
        lines = output.split("\n")[:-1]
        if self._pattern:
            found = [self._by_pattern(visible(line), self._pattern) for line in lines]
        else:
            found = [self._by_name(line) for line in lines if self._first_word in line.lower()]
        reports = [report for report in found if report]
        self._has_reported |= bool(reports)
        return self._bests if is_last and not self._has_reported else reports

    def why_none(self) -> str:
        if self._pattern:
            return "The command printed no line in which the pattern finds a number."
        return (
            f"The command printed no line with {self._monitor!r} and a number. Set monitor to the "
            "name that it prints, or give a pattern or a source."
        )

    def _by_name(self, line: str) -> MetricReport | None:
        text = visible(line)
        if "\r" in line.rstrip("\r") and (bar := _BAR_END.search(text)):
            text = text[bar.end() :]  # A print may have landed behind the bar.
        found = list(self._named.finditer(text))
        values = [match["number"] for match in found if not match["best"]]
        if len(set(values)) > 1:
            raise CommandFailed(
                f"A line gives {self._monitor!r} as both {values[0]:.30} and "
                f"{next(v for v in values if v != values[0]):.30}. Set monitor to the whole name, "
                "such as 'val loss', or give a pattern that finds the right one."
            )
        if values:
            self._check_phase(text[: next(m.start() for m in found if not m["best"])])
            return _report(values[0], text)
        if found and not self._has_reported:
            self._bests.append(_report(found[0]["number"], text))
        return None

    def _check_phase(self, before: str) -> None:
        """Training's loss on one line and validation's on the next must not make one curve."""
        if not self._names_its_phase and (phases := _PHASES.findall(before)):
            self._phases.add(phases[-1].lower())
            if len(self._phases) > 1:
                both = " and ".join(sorted(self._phases))
                raise CommandFailed(
                    f"The output gives {self._monitor!r} for both {both}. Set monitor to the "
                    r"whole name, such as 'val loss', or give a pattern such as 'val .*loss: (\S+)'"
                )

    def _by_pattern(self, text: str, pattern: re.Pattern[str]) -> MetricReport | None:
        if not (match := pattern.search(text)):
            return None
        groups = pattern.groupindex
        captured = match[groups.get("value", 2 if groups.get("epoch") == 1 else 1)]
        if not (number := _CAPTURED.match(captured or "")):
            return None
        if "epoch" in groups:
            text = f"epoch {match['epoch']}"
        return _report(number["number"], text)


def _report(number: str, line: str) -> MetricReport:
    return MetricReport(float(number.replace(",", "")), _count(_EPOCH, line), _count(_STEP, line))


def _count(pattern: re.Pattern[str], line: str) -> float | None:
    return next((float(m["count"]) for m in pattern.finditer(line) if not m["best"]), None)
