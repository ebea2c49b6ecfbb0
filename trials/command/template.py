"""The placeholders in a command's words."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

BUILT_IN = ("dir", "seed", "port")

_BRACED = re.compile(r"\{([^{}]+)\}")
_NAME = re.compile(r"[^\W\d][\w./-]*")


class Piece(NamedTuple):
    text: str
    is_placeholder: bool = False


def fill(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """A value is never split, nor read for placeholders. A word that becomes empty is dropped."""
    filled = (join(list(pieces(word, values)), values) for word in words)
    return [word for word, typed in zip(filled, words, strict=True) if word or not typed]


def join(parts: Sequence[Piece], values: Mapping[str, str]) -> str:
    return "".join(values[part.text] if part.is_placeholder else part.text for part in parts)


def placeholders(words: Sequence[str], names: Collection[str]) -> set[str]:
    return {piece.text for word in words for piece in pieces(word, names) if piece.is_placeholder}


def pieces(word: str, names: Collection[str]) -> Iterator[Piece]:
    """Raises ``ValueError`` for a placeholder that is not among ``names``.

    Braces that hold no name, as JSON's, stay as they are.
    """
    at = 0
    opened: list[str] = []
    while at < len(word):
        braced = _BRACED.match(word, at)
        if word.startswith("${", at):
            end = _interpolation_end(word, at)
            yield Piece(word[at:end])
        elif word.startswith("{{", at):
            opened.append("{{")
            end = at + 2
            yield Piece("{")
        elif braced and _is_placeholder(braced[1], names):
            end = braced.end()
            yield Piece(braced[1], is_placeholder=True)
        else:
            end = at + 1
            if word[at] == "{":
                opened.append("{")
            elif word[at] == "}" and (opened.pop() if opened else "{{") == "{{":
                end += word.startswith("}}", at)
            yield Piece(word[at])
        at = end


def _is_placeholder(inside: str, names: Collection[str]) -> bool:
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
