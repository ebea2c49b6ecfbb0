"""A sweep file as YAML nodes, which know their lines and leave every value as it was typed.

YAML's own types would make text of ``1e-4``, and a truth value of ``no``.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode

from ..import_export.value_text import literal

MAX_BYTES = 100_000
"""Of the file, and of its content with every alias written out."""
MAX_DEPTH = 20

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_OTHER_SPELLINGS = {"min": "low", "max": "high", "metric": "monitor", "goal": "direction"}


class SweepProblem(Exception):
    def __init__(self, where: Node | int | None, text: str) -> None:
        super().__init__(text)
        self.line = where.start_mark.line + 1 if isinstance(where, Node) else where


def read_document(file: Path) -> Node:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SweepProblem(None, f"It cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise SweepProblem(None, _too_large("It is"))
    try:
        _check_size(data)
        documents = [node for node in yaml.compose_all(data, yaml.BaseLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        raise _syntax_problem(error) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise SweepProblem(line, "This is not plain text in UTF-8. Save it as that.") from None
    if not documents:
        raise SweepProblem(None, "It is empty. It needs a command, a monitor and parameters.")
    if len(documents) > 1:
        raise SweepProblem(documents[1], "A second document begins here. A file holds one sweep.")
    return documents[0]


def entries(node: Node, what: str) -> dict[str, tuple[Node, Node]]:
    """Each key's node and its value's, by name. ``what`` says how the mapping should look."""
    if not isinstance(node, MappingNode):
        raise SweepProblem(node, what)
    merged: dict[str, tuple[Node, Node]] = {}
    own: dict[str, tuple[Node, Node]] = {}
    for key, value in node.value:
        name = text(key, "A key").strip()
        if name == "<<":
            for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = entries(part, what) | merged
        elif name in own:
            raise SweepProblem(key, f"{name!r:.60} is given a second time. Remove one.")
        else:
            own[name] = key, value
    return merged | own


def check_keys(found: Mapping[str, tuple[Node, Node]], known: Sequence[str]) -> None:
    for name, (key, _) in found.items():
        if name not in known:
            spelt = _OTHER_SPELLINGS.get(name, name.lower())
            if ":" in name:
                remedy = "Put a space after the colon."
            elif likely := difflib.get_close_matches(spelt, known, n=1):
                remedy = f"Did you mean {likely[0]!r}?"
            else:
                remedy = f"The keys here are {', '.join(known)}."
            raise SweepProblem(key, f"The key {name!r:.60} is unknown. {remedy}")


def text(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode):
        raise SweepProblem(
            node, f"{what} must be one value. If it begins with {{ or [, put it in quotes."
        )
    return str(node.value)


def is_blank(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value in ("", "~", "null")


def number(node: Node, what: str) -> int | float:
    typed = text(node, what).strip()
    value = literal(re.sub(r"(?<=\d)_(?=\d)", "", typed))
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e308:
        raise SweepProblem(node, f"{what} must be a number, such as 0.001, not {typed!r:.60}.")
    return value


def truth(node: Node) -> bool | None:
    return _TRUTH.get(node.value.strip().lower()) if isinstance(node, ScalarNode) else None


def _check_size(data: bytes) -> None:
    """By the parser's events, before anything is built."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, yaml.BaseLoader):
        line = event.start_mark.line + 1 if event.start_mark else None
        if getattr(event, "tag", None):
            raise SweepProblem(line, "A tag has no meaning here. For text, use quotes.")
        if isinstance(event, yaml.AliasEvent):
            is_recursive = any(anchor == event.anchor for anchor, _ in opened)
            total += MAX_BYTES + 1 if is_recursive else sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if total > MAX_BYTES:
            raise SweepProblem(line, _too_large("With its aliases written out, the file is"))
        if len(opened) > MAX_DEPTH:
            raise SweepProblem(line, f"This is nested more than {MAX_DEPTH} deep. Flatten it.")


def _too_large(subject: str) -> str:
    return (
        f"{subject} larger than {MAX_BYTES // 1000} kB, the limit for a sweep file. For a space "
        "that large, call trialyard.run_command from an objective."
    )


def _syntax_problem(error: yaml.MarkedYAMLError) -> SweepProblem:
    """Without the line's text, which may hold a secret."""
    is_unclosed = any(word in str(error.context) for word in ("flow", "quoted", "simple key"))
    mark = error.context_mark if is_unclosed else error.problem_mark
    if r"'\t'" in str(error.problem):
        mark, remedy = error.problem_mark, "Write spaces in place of tabs."
    elif "escape" in str(error.problem):
        remedy = "Put a value that holds a backslash in single quotes."
    else:
        remedy = (
            "Check the indentation and the brackets, and put a value in single quotes if it "
            "begins with { or holds ': '."
        )
    line = mark.line + 1 if mark else None
    return SweepProblem(line, f"This is not YAML: {error.problem}. {remedy}")
