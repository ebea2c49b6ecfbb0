"""What to run and how to read it: the options' checks, and the placeholders in a command's words.

``run_command`` and sweep files share these. Every check raises ``ValueError``.
"""

import difflib
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ..early_stopping import EarlyStopping
from ..run_factory import count_option

OUTPUT, TENSORBOARD = "output", "tensorboard"
CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
OWN_FOLDER = "{dir}"
BUILT_IN = ("dir", "seed", "port")

Words = str | Sequence[str | os.PathLike[str] | int | float]
Values = Mapping[str, str | tuple[str, ...]]
"""For the placeholders. A tuple is a choice that is a list."""

_BRACED = re.compile(r"\{([^{}]+)\}")
_NAME = re.compile(r"[^\W\d][\w./-]*")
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
    cwd: str | None = None
    inputs: tuple[str, ...] = ()
    record: tuple[str, ...] = ()
    decimal: str | None = None

    @property
    def resume_words(self) -> tuple[str, ...]:
        return () if isinstance(self.resume, bool) else self.resume

    @property
    def shares_folder(self) -> bool:
        """Whether all trials would write to the same files, for want of ``{dir}``."""
        return self.cwd != OWN_FOLDER and OWN_FOLDER not in " ".join(self.command)

    @property
    def launch_folder(self) -> Path:
        """Where the files that the command names lie."""
        return Path("" if self.cwd == OWN_FOLDER else self.cwd or "").absolute()

    @property
    def templates(self) -> tuple[str, ...]:
        """All that may hold a placeholder."""
        return (*self.command, *self.resume_words, self.source, self.weights or "")

    def counts(self, value: float) -> bool:
        """For a value in a file, which the pattern sees as if it were printed."""
        return not self.pattern or bool(self.pattern.search(f"{self.monitor} {value}"))


def checked_option(name: str, value: Any, earlier: Mapping[str, Any]) -> Any:
    """The value of one of ``CommandOptions``' fields. ``earlier`` has those that come before it."""
    match name:
        case "resume" if value is True or not value:
            return bool(value)
        case "command" | "resume":
            return _words(name, value)
        case "monitor":
            if not isinstance(value, str) or not value.strip():
                raise ValueError("monitor must be the metric's name, such as val_acc.")
            return value.strip()
        case "min_delta" | "smoothing":
            return getattr(EarlyStopping(**{name: value}), name)
        case "source":
            return _source(str(value))
        case _ if value is None:
            return None
        case "epochs" | "patience":
            return count_option(name, value)
        case "pattern":
            return _pattern(value, earlier.get("source", OUTPUT), earlier["monitor"])
        case "weights":
            return path_in_dir(name, str(value))
        case "cwd" if PurePosixPath(value) == PurePosixPath(OWN_FOLDER):
            return OWN_FOLDER
        case "cwd" if not os.path.isdir(value):  # noqa: PTH112
            raise ValueError(f'cwd must be "{{dir}}" or a folder that exists, not {value!r:.80}.')
        case "inputs":
            return _inputs(value, earlier.get("cwd"))
        case "record":
            names = (value if isinstance(value, str) else ",".join(value)).split(",")
            known = ("", earlier["monitor"].lower())
            return tuple(n for n in dict.fromkeys(map(str.strip, names)) if n.lower() not in known)
        case "decimal" if value not in (".", ","):
            raise ValueError(f'decimal must be "." or ",", not {value!r:.60}.')
    return str(value)


def _words(name: str, given: Words) -> tuple[str, ...]:
    words = _split(given) if isinstance(given, str) else tuple(map(str, given))
    if not any(words):
        raise ValueError(f"{name} is empty. Write it as you would in a terminal.")
    if any("\0" in word for word in words):
        raise ValueError(f"{name} holds a NUL character, which no program can be given.")
    return words


def _inputs(inputs: Words, cwd: str | None) -> tuple[str, ...]:
    paths = tuple(map(str, [inputs] if isinstance(inputs, str | os.PathLike) else inputs))
    if paths and cwd != OWN_FOLDER:
        raise ValueError('inputs are linked into {dir}. Add cwd: "{dir}" to run the program there.')
    for path in paths:
        if not os.path.exists(path) or Path(path).name in ("", ".."):  # noqa: PTH110
            raise ValueError(
                f"The input {path!r:.80} is no file or folder that can be linked. A path starts "
                "from the folder that you are in."
            )
    return paths


def _source(source: str) -> str:
    if source.lower() in (OUTPUT, TENSORBOARD):
        return source.lower()
    if not source.lower().endswith(CSV_SUFFIXES + JSON_SUFFIXES):
        raise ValueError(
            f"source must be {OUTPUT}, {TENSORBOARD}, or a .csv or .jsonl file in {{dir}}, "
            f"not {source!r:.80}."
        )
    return path_in_dir("source", source)


def _pattern(pattern: str | re.Pattern[str], source: str, monitor: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"pattern is no regular expression: {error}.") from None
    if source != OUTPUT and not compiled.search(f"{monitor} 0.5"):
        raise ValueError(
            f"With the source {source!r}, pattern only chooses among the values, as in "
            f"'{monitor} 0.5', and it does not fit that. Drop one."
        )
    named = compiled.groupindex
    if "value" not in named and compiled.groups - ("epoch" in named) != 1:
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


def fill(words: Sequence[str], values: Values) -> list[str]:
    """A value is never split, nor read for placeholders. A word that becomes empty is dropped.

    A list that is a whole word becomes several words. Within a word it is ``[64,32]``, as in Hydra.
    """
    filled: list[str] = []
    for word in words:
        parts = [values[name] if name else text for text, name in _pieces(word, values)]
        if len(parts) == 1 and isinstance(parts[0], tuple):
            filled += parts[0]
        else:
            text = "".join(p if isinstance(p, str) else f"[{','.join(p)}]" for p in parts)
            filled += [text] if text or not word else []
    return filled


def holds_secret(file: Path) -> bool:
    """By its name, as ``gcp-key.json``. Such a file is never copied."""
    last_word = r"(?<![a-z])(key|secrets?|credentials?|token|password)(\.(json|txt|ya?ml|toml))?$"
    return bool(re.search(rf"{last_word}|\.(pem|env)$|^\.env", file.name.lower()))


def named_files(words: Sequence[str], folder: Path) -> list[str]:
    """The files that a command names, from ``folder``: as a word, after ``=``, or after ``-m``."""
    names = [word.rpartition("=")[2] for word in words]
    if "-m" in words[:-1]:
        module = words[words.index("-m") + 1].replace(".", "/")
        names += [f"{module}.py", f"{module}/__main__.py"]
    return [name for name in dict.fromkeys(names) if os.path.isfile(folder / name)]  # noqa: PTH113


def placeholders(words: Sequence[str], names: Collection[str]) -> set[str]:
    return {name for word in words for _, name in _pieces(word, names) if name}


def _pieces(word: str, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each is a text or a placeholder's name, with "" for the other."""
    at = 0
    opened: list[str] = []
    while at < len(word):
        text, name, end = word[at], "", at + 1
        if word.startswith("${", at):
            text = word[at : (end := _interpolation_end(word, at))]
        elif (braced := _BRACED.match(word, at)) and _is_placeholder(braced[1], names):
            text, name, end = "", braced[1], braced.end()
        elif text == "{":
            opened.append("{{" if word.startswith("{{", at) else "{")
            end = at + len(opened[-1])
        elif text == "}" and (opened.pop() if opened else "{{") == "{{":
            end += word.startswith("}}", at)
        yield text, name
        at = end


def _is_placeholder(inside: str, names: Collection[str]) -> bool:
    """Raises for a name that is not among ``names``. Other braces, as JSON's, stay as they are."""
    if inside in names:
        return True
    bare = re.split("[:!]", inside)[0].strip()
    if bare in names:
        raise ValueError(
            f"{'{' + inside + '}'!r} is no placeholder, which holds only a name. "
            f"Write {{{bare}}}, or {{{{ for a brace."
        )
    if _NAME.fullmatch(inside):
        likely = difflib.get_close_matches(inside, names, n=1)
        remedy = f"Write {{{likely[0]}}}" if likely else "Add that parameter"
        raise ValueError(f"{{{inside}}} names no parameter. {remedy}, or write {{{{ for a brace.")
    return False


def _interpolation_end(word: str, start: int) -> int:
    """``${…}`` is Hydra's, and may have others within it."""
    depth = 0
    for at in range(start + 1, len(word)):
        depth += {"{": 1, "}": -1}.get(word[at], 0)
        if not depth:
            return at + 1
    return len(word)
