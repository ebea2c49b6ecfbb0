"""What all plots share. They are plain dicts for plotly.js, which are quick to make."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...analysis.study_results import StudyResults, is_moderate

Trace = dict[str, Any]

MUTED = "#9aa5b4"
# In the order of drawing: the later lie on top.
COLOURS = {
    "waiting": "#cbd5e1",
    "pruned": MUTED,
    "dominated": "#5b6b80",
    "paused": "#d9a514",
    "infeasible": "#a9825a",
    "diverged": "#ea7a1c",
    "error": "#dc2626",
    "oom": "#c026a3",
    "timeout": "#9a3412",
    "crashed": "#7f1d1d",
    "running": "#38bdf8",
    "plateau": "#0d9488",
    "finished": "#2563eb",
    "Pareto front": "#2563eb",
    "baseline": "#7c3aed",
    "best": "#111827",
}
# Plotly reads tags and entities in any label, %{...} in some, and $...$ as mathematics.
_SPECIAL = re.compile(r"[&<>%$]")


class Figure(NamedTuple):
    """A trace's ``customdata``, if any, holds trial numbers; the page describes those on hover."""

    title: str
    traces: Sequence[Trace]
    layout: Mapping[str, Any]
    notes: list[str]
    height: int = 320


def label(text: str, longest: int = 60) -> str:
    """Somebody's text, in a form that plotly shows as it is."""
    cut = text if len(text) <= longest else f"{text[: longest - 1]}…"
    return _SPECIAL.sub(lambda match: f"&#{ord(match[0])};", cut)


def axis(title: str, exponents: Sequence[float] = (), **options: Any) -> dict[str, Any]:
    """With the ``exponents`` of ten at its two ends, it has a log scale."""
    style = {"gridcolor": "#e8ecf1", "zeroline": False, "automargin": True, "exponentformat": "e"}
    scale = _log_scale(*exponents) if exponents else {"type": "linear"}
    heading = {"text": label(title, 40), "standoff": 8}
    return {"title": heading, "ticklabelstandoff": 4, **style, **scale, **options}


def _log_scale(low: float, high: float) -> dict[str, Any]:
    """Plotly's own ticks mark 0.002 and 0.005 as a bare 2 and 5."""
    if (decades := high - low) < 0.7:
        return {"type": "log", "tickformat": "~g"}
    digits = (1, 2, 5) if decades < 1.7 else (1, 3) if decades < 3 else (1,)
    powers = range(math.floor(low), min(math.ceil(high), 307) + 1, math.ceil(decades / 6))
    ticks = [float(f"{digit}e{power}") for power in powers for digit in digits]
    texts = [f"{t:g}" if 1e-3 <= t < 1e5 else re.sub(r"(?<=[-+])0", "", f"{t:.0e}") for t in ticks]
    return {"type": "log", "tickvals": ticks, "ticktext": texts}


def value_axis(
    title: str, sign: int, values: Sequence[float], keep: Iterable[float]
) -> tuple[dict[str, Any], list[str]]:
    """With a note, if it leaves out values so bad that they would flatten all the others."""
    if not values:
        return axis(title), []
    if min(values) == max(values):  # Plotly would add 1 on each side, however small the value.
        margin = 0.02 * abs(values[0]) or 0.1
        return axis(title, range=[values[0] - margin, values[0] + margin]), []
    losses = sign * np.array(values)
    is_log = sign > 0 and 0 < 100 * losses.min() < np.quantile(losses, 0.9)
    scale = np.log10 if is_log else np.asarray
    losses = scale(losses)
    best, upper = losses.min(), np.quantile(losses, 0.75, method="lower")
    kept = (float(scale(sign * value)) for value in keep if value > 0 or not is_log)
    fence = max([upper + (1 if is_log else 3) * (upper - best), *kept])
    shown = losses[losses <= fence] if len(losses) >= 8 and upper > best else losses
    worst = shown.max()
    options: dict[str, Any] = {"exponents": (best, worst)} if is_log else {}
    if (hidden := len(losses) - len(shown)) == 0 or worst == best:
        return axis(title, **options), []
    margin = 0.07 * (worst - best)
    options["range"] = sorted([float(sign * (best - margin)), float(sign * (worst + margin))])
    note = "1 far worse value lies" if hidden == 1 else f"{hidden:,} far worse values lie"
    return axis(title, **options), [f"{note} beyond the axis. Double-click a plot to see all."]


def short(value: float, digits: int = 7) -> float:
    """Fewer digits keep the file small."""
    return float(f"{value:.{digits}g}")


def by_outcome(study: StudyResults, numbers: Iterable[int]) -> dict[str, list[int]]:
    """These trials, in the order of drawing."""
    groups = defaultdict(list)
    for number in numbers:
        groups[study.outcomes[number]].append(number)
    return {outcome: groups[outcome] for outcome in [*COLOURS, *groups] if outcome in groups}


def colour_of(outcome: str) -> str:
    return COLOURS.get(outcome, MUTED)


def markers(
    name: str, numbers: list[int], points: Mapping[int, tuple[float, float]], **marker: Any
) -> Trace:
    """One for each of these trials, at its point."""
    x, y = ([short(points[number][side]) for number in numbers] for side in (0, 1))
    marker = {"color": colour_of(name), "size": 7, "opacity": 0.8, **marker}
    trace = {"type": "scatter", "mode": "markers", "name": label(name), "marker": marker}
    return {**trace, "customdata": numbers, "x": x, "y": y}


def line(name: str, x: Sequence[float | None], y: Sequence[float | None], **style: Any) -> Trace:
    """``None`` leaves a gap, and so does a value that can't be drawn."""
    x = [short(each) if isinstance(each, float) else each for each in x]
    y = [short(each) if each is not None and is_moderate(each) else None for each in y]
    return {"type": "scatter", "mode": "lines", "name": label(name), "x": x, "y": y, "line": style}
