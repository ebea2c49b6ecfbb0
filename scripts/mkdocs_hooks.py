"""Turns help texts and docstrings, which are written for a terminal, into Markdown for MkDocs."""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import griffe

LINKS = str(Path(__file__).parents[1] / ".links")


def on_config(config):
    """Click marks a block that must not be rewrapped with ``\\b``. It becomes a code block."""
    if LINKS not in sys.path:
        sys.path.insert(0, LINKS)  # Document this tree, whichever one is installed.
    from trialyard.hpo.cli import COMMANDS, main

    for name in COMMANDS:
        main.add_command(main.get_command(None, name))  # The group loads them on demand.
    for command in [main, *main.commands.values()]:
        paragraphs = inspect.cleandoc(command.help).split("\n\n")
        command.help = "\n\n".join(map(_as_markdown, paragraphs))


def _as_markdown(paragraph):
    if paragraph.startswith("\b\n"):
        title, _, lines = paragraph.removeprefix("\b\n").partition("\n")
        return f"**{title}**\n\n```bash\n{textwrap.dedent(lines)}\n```"
    return paragraph


class PlainDocstrings(griffe.Extension):
    """Reads ``::`` before an example, and ``a, b: text`` for arguments that share a text."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = re.sub(r"(?m)^::\n\n|(?<=\S)::\n\n", _before_example, obj.docstring.value)
            text = re.sub(r"(?m)^\0((?: {4}.*\n?)+)", _fenced, text)
            text = re.sub(r"(?m)^ {4}(\w+(?:, \w+)+):(.*(?:\n {8}.*)*)", _one_each, text)
            obj.docstring.value = text


def _before_example(match):
    starts_line = match.string[match.start() - 1] == "\n"
    return "\0" if starts_line else ":\n\n\0"


def _fenced(match):
    return f"```python\n{textwrap.dedent(match[1]).rstrip()}\n```\n"


def _one_each(match):
    return "\n".join(f"    {name}:{match[2]}" for name in match[1].split(", "))
