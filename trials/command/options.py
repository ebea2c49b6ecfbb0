"""What to run and how to read it. ``run_command`` and sweep files share these checks."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

OUTPUT, TENSORBOARD = "output", "tensorboard"
CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

Words = str | Sequence[str | os.PathLike[str] | int | float]

_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_SHELL_WORD = re.compile(
    r"(?<!\S)(\|\|?|&&?|<|[12&]?>>?\S*|#)(?!\S)|;(?!\S)|(?<![^\s=])~/|\$[A-Za-z_]\w*"
)
# YAML folds a line's end into a space, and leaves the backslash before it.
_CONTINUATION = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*")|(?<!\S)\\(?:\s|$)|\\\r?\n|\\ (?=-)""")


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    """As ``run_command`` describes them. The words still have their placeholders."""

    command: tuple[str, ...]
    monitor: str
    epochs: int | None = None
    patience: int | None = None
    min_delta: float = 0.0
    smoothing: float = 0.3
    source: str = OUTPUT
    pattern: re.Pattern[str] | None = None
    resume: tuple[str, ...] | bool = False
    weights: str | None = None

    @property
    def resume_words(self) -> tuple[str, ...]:
        return () if isinstance(self.resume, bool) else self.resume

    @property
    def templates(self) -> tuple[str, ...]:
        """All that may hold a placeholder."""
        return (*self.command, *self.resume_words, self.source, self.weights or "")


def split_words(name: str, given: Words) -> tuple[str, ...]:
    words = _split(given) if isinstance(given, str) else tuple(map(str, given))
    if not any(words):
        raise ValueError(f"{name} is empty. Write it as you would in a terminal.")
    if any("\0" in word for word in words):
        raise ValueError(f"{name} holds a NUL character, which no program can be given.")
    return words


def checked_monitor(monitor: str) -> str:
    if not isinstance(monitor, str) or not monitor.strip():
        raise ValueError("monitor must be the metric's name, such as val_acc.")
    return monitor.strip()


def checked_source(source: str) -> str:
    if source.lower() in (OUTPUT, TENSORBOARD):
        return source.lower()
    if not source.lower().endswith(CSV_SUFFIXES + JSON_SUFFIXES):
        raise ValueError(
            f"source must be {OUTPUT}, {TENSORBOARD}, or a .csv or .jsonl file in {{dir}}, "
            f"not {source!r:.80}."
        )
    return path_in_dir("source", source)


def checked_pattern(pattern: str | re.Pattern[str], source: str) -> re.Pattern[str]:
    if source != OUTPUT:
        raise ValueError(f"pattern reads the output, but the source is {source!r}. Drop one.")
    try:
        compiled = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"pattern is no regular expression: {error}.") from None
    if compiled.groups - ("epoch" in compiled.groupindex) != 1 and (
        "value" not in compiled.groupindex
    ):
        raise ValueError(
            r"pattern needs one group, round the number, as in 'accuracy is (\S+)'. With several, "
            r"name them: (?P<value>\S+) and (?P<epoch>\d+)."
        )
    return compiled


def path_in_dir(name: str, given: str) -> str:
    path = PurePosixPath(given.removeprefix("{dir}/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in given:
        raise ValueError(
            f"{name} must be a file within {{dir}}, not {given!r:.80}. Trials would share any "
            "other: pass {dir} to the program as its output folder."
        )
    return str(path)


def _split(text: str) -> tuple[str, ...]:
    text = _CONTINUATION.sub(lambda found: found[1] or " ", text)
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError("A quotation mark is never closed. Close it, or write \\ first.") from None
    if found := _SHELL_WORD.search(_QUOTED.sub("_", text)):
        raise ValueError(
            f"No shell runs the command, so the program would be given {found[0]!r:.40} as it is. "
            "Put such steps into a script and run that, or put the word in quotes."
        )
    return tuple(words)
