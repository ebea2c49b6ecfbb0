"""Reading a duration as people write it."""

import math
import re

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
