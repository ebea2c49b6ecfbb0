"""Masking secrets in errors, logs and messages.

A secret is known by its form (a password in a URL, a service's token) or by its value, once this
process has been told of it. Masking a value that is also an ordinary word would mangle other text
and give the word away, so such a value is masked only where it is labelled as a secret.

Every pattern here takes time linear in the text, since an error may quote megabytes.
"""

import ctypes
import mmap
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

from .files import atomic_write

MASK = "***"

# Only a name's last word counts: --hf-token is a secret, but --tokenizer and --token-file are not.
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|pwd|secret|token|apikey|credentials?|signature"
    r"|(?<![a-z])(db|wandb)?(pass|key|auth|sig)|api.?keys|token.value)$"
)
# A number after the colon is a port. A match never passes the next URL, which keeps it linear.
_URL_PASSWORD = re.compile(r"""(://[^\s:/@\[]*:)(?!\d{1,5}[/?#"',])(?:(?!://)\S)+(?=@)""")
_QUERY_VALUE = re.compile(r"""([?&]([\w-]+)=)[^\s&"'?]+""")
_TOKEN = re.compile(
    r"(?:(?<![\w/.-])|(?<=://))(?:"
    r"(?:hf|gh[pousr])_(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{12,}"  # Hugging Face, GitHub.
    r"|(?:sk-|glpat-|github_pat_|xox[abps]-|wandb_v1_|AIza)(?=[a-z0-9_-]*[A-Z])[\w-]{20,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}"  # AWS.
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"  # A JSON web token.
    r"|(?<=Bearer )(?=[a-z]*[A-Z0-9_-])[\w.~+/-]{6,}=*"
    r")(?![\w/])"
)
_LABEL = r"""(?i:pass(?:word|wd|phrase)?|pwd|secret|token|key|auth)["']?[=:, ] ?["']?"""
# Within an argument, as in JSON or in `Server=h;Pwd=x`.
_PAIR = re.compile(r"""(?<=[{,;"' ])(\w{1,40})["']?[=:] ?["']?([^\s"',;}]+)""")
_SHORTEST_UNLABELLED = 4

# Each value that this process was told of, and whether it is masked without a label too.
_known: dict[str, bool] = {}
_arguments: list[str] = []


def without_arguments(words: Sequence[str]) -> list[str]:
    """A command, with ARGS for the user's own arguments. A secret may have any name."""
    size = len(_arguments)
    found = (at for at in range(len(words), -1, -1) if list(words[at : at + size]) == _arguments)
    at = next(found, None) if size else None
    return list(words) if at is None else [*words[:at], "ARGS", *words[at + size :]]


def is_secret_name(name: str) -> bool:
    """For the name of an option, a variable or a URL's parameter."""
    return bool(_SECRET_NAME.search(re.sub("(?<=[a-z])(?=Key$)", "_", name[-40:]).lower()))


def remember(value: str, *, is_word: bool = False) -> None:
    """Mask this value from now on: everywhere or, with ``is_word``, only after a label."""
    for form in {value, quote(value, safe="", errors="replace"), repr(value)[1:-1]} - {""}:
        _known[form] = _known.get(form) or not (is_word or len(value) < _SHORTEST_UNLABELLED)


def remember_arguments(words: Sequence[str]) -> None:
    """Note the user's arguments, and the secrets in them and the environment. Forks inherit all."""
    _arguments[:] = words
    remember_environment()
    remember_secrets_in(words)


def hide_secrets(script_arguments: Sequence[str]) -> None:
    """Take them out of the command line that ``ps`` shows to every user of the host.

    They are masked in the arguments' own memory, which forks inherit. ``sys.argv`` is a copy.
    """
    remember_arguments(script_arguments)
    with suppress(OSError, ValueError):  # Only Linux has the file and the symbol.
        line = Path("/proc/self/cmdline").read_bytes()
        start = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name")
        masked = b"\0".join(os.fsencode(mask(os.fsdecode(word))) for word in line.split(b"\0"))
        if masked != line and ctypes.string_at(start, len(line)) == line:
            size = len(line) - 1  # The last byte stays zero.
            ctypes.memmove(start, masked.ljust(size, b"\0"), size)


def remember_environment() -> None:
    """Such as ``WANDB_API_KEY``. Except for a password, a short value is more likely a setting."""
    for name, value in os.environ.items():
        is_long = len(value) >= (1 if re.search("(?i)passw|_pwd", name) else 16)
        if is_secret_name(name) and is_long and not (value[0] == "/" or _is_setting(value)):
            remember(value, is_word=len(value) < 16 and value.isalpha())


def remember_secrets_in(words: Sequence[str]) -> None:
    parts = [part.strip("\"';") for word in words if " " in word for part in word.split()]
    named = [(name, value) for name, _, value in (w.partition("=") for w in (*words, *parts))]
    for group in (words, parts):  # An argument with spaces may be a shell's script.
        options = (pair for pair in pairwise(group) if re.fullmatch(r"-[\w.-]+", pair[0]))
        named += [(name, value) for name, value in options if not value.startswith("--")]
    named += [pair for word in words for pair in _PAIR.findall(word)]
    for name, value in named:
        if " " not in name and is_secret_name(name) and not _is_setting(value):
            # As in `--sort-key val_loss` and `--auth none`.
            is_ambiguous = name.lower().endswith(("key", "auth"))
            remember(value, is_word=is_ambiguous and bool(re.fullmatch("[a-z_/]{,15}(f1)?", value)))
    for word in words:
        for token in _TOKEN.findall(word):
            remember(token)
        if mask_urls(word) != word:
            remember(word.partition("://")[2])


def are_known() -> bool:
    """Whether this process has been given a secret, which its output may then repeat."""
    return bool(_known)


def mask(text: str) -> str:
    """For errors and output: without known values, passwords in URLs, and tokens."""
    if _known:
        labelled, anywhere = _known_patterns(tuple(_known.items()))
        text = anywhere.sub(MASK, mask_urls(labelled.sub(rf"\1{MASK}", text)))
    return _TOKEN.sub(MASK, mask_urls(text))


def mask_urls(text: str) -> str:
    """For the user's own names and parameters, which otherwise stay as they are."""
    if "://" not in text:
        return text
    text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    return _QUERY_VALUE.sub(lambda m: m[1] + MASK if is_secret_name(m[2]) else m[0], text)


def mask_command(words: Sequence[str]) -> str:
    """The command as one would type it, without its secrets."""
    remember_secrets_in(words)
    return mask(shlex.join(map(mask, words))).replace(f"'{MASK}'", MASK)


def mask_file(path: Path) -> None:
    """Replace a text file by a masked copy, which has the usual permissions."""
    with path.open("rb") as source, atomic_write(path, "wb", sync=False) as target:
        while lines := source.readlines(1 << 20):
            text = b"".join(lines).decode(errors="surrogateescape")
            target.write(mask(text).encode(errors="surrogateescape"))


def is_known_in(path: Path) -> bool:
    """Whether a file of any kind holds a secret that this process was told of."""
    values = [os.fsencode(value) for value, anywhere in _known.items() if anywhere]
    if not (values and path.stat().st_size):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(value) >= 0 for value in values)


def mask_standard_streams() -> None:
    """If a secret is known, mask what Python code prints from now on, as in ``print(args)``."""
    for stream in (sys.stdout, sys.stderr) if _known else ():
        with suppress(AttributeError):  # It is closed, or some other object has taken its place.
            write = getattr(stream.write, "unmasked", stream.write)
            stream.write = lambda text, write=write: write(mask(text))  # type: ignore[method-assign]
            vars(stream.write)["unmasked"] = write


def _is_setting(value: str) -> bool:
    """A number, a switch as in ``--cls-token True``, a token such as ``<pad>``, or a path."""
    is_plain = re.fullmatch(
        r"(?i)[-+]?[\d.]+(e[-+]?\d+)?|true|false|none|null|[<\[][\w/|]+[>\]]", value
    )
    looks_like_path = "/" in value or "." in value
    return bool(is_plain) or (looks_like_path and os.path.exists(value))  # noqa: PTH110


@lru_cache(maxsize=1)
def _known_patterns(known: tuple[tuple[str, bool], ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For the values after a label or in a URL, and for those that count wherever they stand."""
    longest_first = sorted(known, key=lambda item: -len(item[0]))
    every = "|".join(re.escape(value) for value, _ in longest_first)
    distinct = "|".join(re.escape(value) for value, anywhere in longest_first if anywhere)
    return (
        re.compile(rf"({_LABEL}|:(?=(?:{every})@))(?:{every})(?![\w-])"),
        re.compile(rf"(?<![^\W_])(?:{distinct or '(?!)'})(?![^\W_])"),
    )
