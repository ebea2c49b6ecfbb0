"""What all plots share. They are plain dicts for plotly.js, which are quick to make."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial

from ...analysis.study_results import StudyResults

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


@dataclass(frozen=True, kw_only=True)
class Figure:
    """A trace's ``customdata``, if any, holds trial numbers; the page describes those on hover."""

    title: str
    traces: Sequence[Trace]
    layout: Mapping[str, Any]
    notes: Sequence[str] = field(default_factory=list)
    height: int = 320


def label(text: str, longest: int = 60) -> str:
    """Somebody's text, in a form that plotly shows as it is."""
    cut = text if len(text) <= longest else f"{text[: longest - 1]}…"
    return _SPECIAL.sub(lambda match: f"&#{ord(match[0])};", cut)


def axis(title: str, **options: Any) -> dict[str, Any]:
    style = {"gridcolor": "#e8ecf1", "zeroline": False, "automargin": True, "type": "linear"}
    title_options = {"text": label(title, 40), "standoff": 8}
    return {
        "title": title_options,
        "exponentformat": "e",
        "ticklabelstandoff": 4,
        **style,
        **options,
    }


def log_ticks(low: float, high: float) -> dict[str, Any]:
    """Plotly's own mark 0.002 and 0.005 as a bare 2 and 5."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    decades = math.log10(high) - math.log10(low)
    if decades < 0.7:
        return {"type": "log", "tickformat": "~g"}
    digits = (1, 2, 5) if decades < 1.7 else (1, 3) if decades < 3 else (1,)
    powers = range(first, min(last, 307) + 1, math.ceil(decades / 6))
    ticks = [float(f"{digit}e{power}") for power in powers for digit in digits]
    return {"type": "log", "tickvals": ticks, "ticktext": list(map(_tick_text, ticks))}


def _tick_text(tick: float) -> str:
    return (
        f"{tick:g}" if 1e-3 <= tick < 1e5 else f"{tick:.0e}".replace("-0", "-").replace("+0", "+")
    )


def value_axis(
    title: str, values: Sequence[float], maximize: bool, keep: Iterable[float] = ()
) -> tuple[dict[str, Any], list[str]]:
    """With a note, if it leaves out values so bad that they would flatten all the others."""
    if not values:
        return axis(title), []
    if min(values) == max(values):  # Plotly would add 1 on each side, however small the value.
        margin = 0.02 * abs(values[0]) or 0.1
        return axis(title, range=[values[0] - margin, values[0] + margin]), []
    sign = -1 if maximize else 1
    losses = sign * np.array(values)
    is_log = not maximize and 0 < 100 * losses.min() < np.quantile(losses, 0.9)
    scale = np.log10 if is_log else np.asarray
    losses = scale(losses)
    best, upper = losses.min(), np.quantile(losses, 0.75, method="lower")
    kept = (float(scale(sign * value)) for value in keep if value > 0 or not is_log)
    fence = max([upper + (1 if is_log else 3) * (upper - best), *kept])
    shown = losses[losses <= fence] if len(losses) >= 8 and upper > best else losses
    worst = shown.max()
    options = log_ticks(10**best, 10**worst) if is_log else {}
    if (hidden := len(losses) - len(shown)) == 0 or worst == best:
        return axis(title, **options), []
    margin = 0.07 * (worst - best)
    options["range"] = sorted([float(sign * (best - margin)), float(sign * (worst + margin))])
    note = "1 far worse value lies" if hidden == 1 else f"{hidden:,} far worse values lie"
    return axis(title, **options), [f"{note} beyond the axis. Double-click a plot to see all."]


def short(value: float, digits: int = 7) -> float:
    """Fewer digits keep the file small."""
    return float(f"{value:.{digits}g}")


def thinned(
    study: StudyResults, trials: Sequence[FrozenTrial], most: int, what: str
) -> tuple[list[FrozenTrial], list[str]]:
    """At most about so many, with a note if some were left out."""
    if len(trials) <= most:
        return list(trials), []
    firsts = [*filter(None, [study.baseline]), *study.ranked[: most // 20]]
    # A seeded draw, since every tenth trial, say, could be the work of one worker.
    drawn = np.random.default_rng(0).permutation(len(trials))[: most - most // 20]
    numbers = {trial.number for trial in firsts} | {trials[index].number for index in drawn}
    kept = [trial for trial in trials if trial.number in numbers]
    note = f"To stay quick, this shows {len(kept):,} of {len(trials):,} {what}"
    return kept, [f"{note}: the best ones, and a random sample of the others."]


def by_outcome(study: StudyResults, trials: Iterable[FrozenTrial]) -> dict[str, list[FrozenTrial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[study.outcomes[trial.number]].append(trial)
    return {outcome: groups[outcome] for outcome in [*COLOURS, *groups] if outcome in groups}


def colour_of(outcome: str) -> str:
    return COLOURS.get(outcome, MUTED)


def markers(name: str, points: Sequence[tuple[int, float, float]], **marker: Any) -> Trace:
    """``points`` are a trial's number, x and y."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": label(name),
        "customdata": [number for number, _, _ in points],
        "x": [short(x) for _, x, _ in points],
        "y": [short(y) for _, _, y in points],
        "marker": {"color": colour_of(name), "size": 7, "opacity": 0.8, **marker},
    }


def line(name: str, x: Sequence[float | None], y: Sequence[float | None], **style: Any) -> Trace:
    """``None`` leaves a gap."""
    return {"type": "scatter", "mode": "lines", "name": label(name), "x": x, "y": y, "line": style}


def marker_size(count: int) -> int:
    return 8 if count <= 100 else 6 if count <= 500 else 4


def highlights(study: StudyResults, points: Mapping[int, tuple[float, float]]) -> list[Trace]:
    """Marks the baseline and the best trial, if they are among the points."""
    styles = (("baseline", study.baseline, "diamond"), ("best", study.winner, "star"))
    large = {"size": 13, "opacity": 1, "line": {"color": "white", "width": 1}}
    return [
        markers(name, [(trial.number, *points[trial.number])], symbol=symbol, **large)
        for name, trial, symbol in styles
        if trial is not None and trial.number in points
    ]
