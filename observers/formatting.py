"""Values, durations and progress as text that is safe in a terminal and in a log."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from .base import Progress

BARS = "▁▂▃▄▅▆▇█"


def escape_controls(text: object) -> str:
    """The text on one line, with control and escape codes spelt out, as in ``\\x1b[2J``."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(char if _harmless(char) else ascii(char)[1:-1] for char in text)


def _harmless(char: str) -> bool:
    return char.isprintable() or unicodedata.category(char) == "Zs"


def duration(seconds: float) -> str:
    """``45s``, ``1m30s``, ``2h05m`` or ``3d04h``. Only zero itself reads ``0s``."""
    if not math.isfinite(seconds):
        return "?"
    whole = max(round(seconds), 1) if seconds > 0 else 0
    if whole < 60:
        return f"{whole}s"
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02d}s"
    minutes = whole // 60
    if minutes < 24 * 60:
        return f"{minutes // 60}h{minutes % 60:02d}m"
    hours = minutes // 60
    return f"{hours // 24}d{hours % 24:02d}h"


def values_text(values: Sequence[float], digits: int = 4) -> str:
    return ", ".join(f"{value:.{digits}g}" for value in values)


def param_text(value: Any) -> str:
    if not isinstance(value, float):
        return escape_controls(value)
    # Of a momentum such as 0.99973, what matters is its distance from 1.
    digits = min(2 - int(math.log10(1 - value)), 15) if 0.99 < value < 1 else 3
    return f"{value:.{digits}g}"


def params_text(params: Mapping[str, Any]) -> str:
    return " ".join(
        f"{escape_controls(name)}={param_text(value)}" for name, value in params.items()
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_notebook(stream: object) -> bool:
    return type(stream).__module__.startswith("ipykernel")


def progress_line(
    *,
    worker: int | None = None,
    percent: float | None = None,
    trial: int | None = None,
    fold: int | None = None,
    folds: int | None = None,
    epoch: int | None = None,
    epochs: int | None = None,
    step: int | None = None,
    steps: int | None = None,
    eta_seconds: float | None = None,
    metrics: Mapping[str, float] | None = None,
) -> str:
    """``[W:  2] HPO [ 40.00%] Trial 21 Epoch [  3/ 30] Step [ 12/100] ETA 1m30s``, then metrics."""
    parts = []
    if worker is not None:
        parts.append(f"[W:{worker:3d}]")
    if percent is not None:
        parts.append(f"HPO [{min(percent, 100.0):6.2f}%]")
    if trial is not None:
        parts.append(f"Trial {trial}")
    if fold is not None:
        parts.append(f"Fold {fold}/{folds}")
    if epoch is not None:
        parts.append(f"Epoch {_out_of(epoch, epochs)}")
    if step is not None:
        parts.append(f"Step {_out_of(step, steps)}")
    if eta_seconds is not None:
        parts.append(f"ETA {duration(eta_seconds)}")
    parts.extend(f"{escape_controls(name)}={value:.4g}" for name, value in (metrics or {}).items())
    return " ".join(parts)


def _out_of(count: int, total: int | None) -> str:
    if total is None:
        return f"[{count:3d}]"
    width = max(3, len(str(total)))
    return f"[{count:{width}d}/{total:{width}d}]"


def sparkline(values: Sequence[float]) -> str:
    """One character a value, from the lowest to the highest; ``!`` for NaN and infinity."""
    # Halved, so that the range between two huge values is finite too.
    halves = [value / 2 for value in values]
    finite = [half for half in halves if math.isfinite(half)]
    low = min(finite, default=0.0)
    spread = max(finite, default=0.0) - low
    top = len(BARS) - 1
    return "".join(
        BARS[round((half - low) / spread * top) if spread else top // 2]
        if math.isfinite(half)
        else "!"
        for half in halves
    )


def shown_steps(progress: Progress) -> dict[str, Any]:
    """A run whose length is given in steps shows those of the whole run."""
    if progress.max_steps and progress.phase == "train":
        return {"step": progress.update, "steps": progress.max_steps}
    return {"step": progress.step, "steps": progress.steps}


_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_PART = re.compile(rf"({_NUMBER})\s*([dhms])\s*", re.ASCII)
MAX_SECONDS = 10 * 365 * 86400


def parse_duration(text: str) -> float:
    """Seconds, from ``90``, ``90s``, ``15m``, ``2h``, ``1d`` or ``1h30m``."""
    word = text.strip().lower() if len(text) <= 100 else ""
    if re.fullmatch(_NUMBER, word, re.ASCII):
        seconds = float(word)
    elif re.fullmatch(f"(?:{_PART.pattern})+", word, re.ASCII):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(word))
    else:
        raise ValueError(f"{text!r} is not a duration. Write seconds, or 90s, 15m, 2h, 1h30m.")
    if not (math.isfinite(seconds) and 0 < seconds <= MAX_SECONDS):
        raise ValueError(f"{text!r} is out of range. Give more than 0 s, and at most 10 years.")
    return seconds
