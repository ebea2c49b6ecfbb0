"""Writes docs/api.md and docs/cli.md from the docstrings and the commands' help: `make reference`.

The pages are plain Markdown, so that they can be read in the repository as well as on the site.
The source is parsed and not imported, which keeps torch and the frameworks out of it.
"""

import re
import textwrap
from pathlib import Path

import click
import griffe

from trialyard.hpo.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PACKAGES = ["trialyard", "trialyard.hpo", "trialyard.storage", "trialyard.observers"]
# Public functions return these. Users neither import nor create them.
RETURNED = ["trialyard.hpo.analysis.results.TrialResult", "trialyard.hpo.analysis.export.Results"]
# Their methods are Optuna's interface, which Optuna documents.
WITHOUT_MEMBERS = {"CurvePruner", "CurveSampler", "Storage"}
NOTICE = "<!-- `make reference` writes this page. Edit the {} instead. -->"


def api_page():
    package = griffe.load("trialyard", search_paths=[ROOT / ".links"])
    parts = [
        "# Python API",
        NOTICE.format("docstrings"),
        "These are the public names. A program that uses them keeps working in later releases.",
    ]
    described = set()
    for path in PACKAGES:
        module = package.modules_collection[path]
        names = sorted(set(module.exports) - described, key=lambda name: (name[0].isupper(), name))
        described.update(names)
        parts += [f"## {path}", ", ".join(f"[`{name}`](#{name.lower()})" for name in names)]
        parts += [part for name in names for part in entry(module[name], has_constructor=True)]
    parts.append("## Returned objects")
    for path in RETURNED:
        parts += entry(package.modules_collection[path], has_constructor=False)
    return "\n\n".join(filter(None, parts)) + "\n"


def entry(thing, *, has_constructor):
    """The heading, signature and docstring of a function, or of a class with its members."""
    yield f"### {thing.name}"
    call = thing.members.get("__init__") if thing.is_class else thing
    if call and has_constructor and thing.name not in ("Run", "Progress"):
        yield signature(thing.name, call)
    yield markdown(thing)
    if thing.is_function or thing.name in WITHOUT_MEMBERS:
        return
    members = [m for name, m in thing.members.items() if name[0] != "_" and not m.is_alias]
    fields = [m for m in members if m.is_attribute and (m.docstring or "dataclass" in thing.labels)]
    yield "\n".join(map(field, fields))
    for method in (member for member in members if member.is_function and member.docstring):
        yield from (signature(f"{thing.name}.{method.name}", method), markdown(method))


def field(attribute):
    text = " ".join(attribute.docstring.value.split()) if attribute.docstring else ""
    kind = f" (`{attribute.annotation}`)" if attribute.annotation else ""
    return f"- `{attribute.name}`{kind}{': ' if text else ''}{text.replace('``', '`')}"


def signature(name, function):
    words, kinds = [], griffe.ParameterKind
    for each in function.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        if each.name != "self":
            annotation = f": {each.annotation}" if each.annotation else ""
            default = "" if stars or each.default is None else f" = {each.default}"
            words.append(f"{stars}{each.name}{annotation}{default}")
    returns = "" if str(function.returns) == "None" else f" -> {function.returns}"
    text = f"{name}({', '.join(words)}){returns}"
    if len(text) > 80:
        text = "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){returns}"])
    return f"```py\n{text}\n```"


def markdown(thing):
    """A docstring's examples after ``::`` are fenced, and sections such as ``Args:`` are lists."""

    def example(found):
        lead = f"{found[1]}:\n\n" if found[1] else ""
        return f"{lead}```py\n{textwrap.dedent(found[2]).strip()}\n```\n\n"

    def section(found):
        items = re.sub(r"(?m)^ {8}", "  ", found[2])
        items = re.sub(r"(?m)^ {4}([*\w, ]+):", r"- `\1`:", items)
        return f"**{found[1]}**\n\n{re.sub(r'(?m)^ {4}', '', items)}"

    text = (thing.docstring.value if thing.docstring else "").replace("``", "`") + "\n"
    text = re.sub(r"(?m)^(.*)::\n\n((?: {4}.*\n|\n)+)", example, text)
    return re.sub(r"(?m)^(Args|Returns|Raises):\n((?: {4}.*\n)+)", section, text).strip()


def cli_page():
    parts = ["# Command reference", NOTICE.format("commands' help")]
    top = click.Context(main, info_name="trialyard", terminal_width=100, **main.context_settings)
    parts.append(f"```text\n{main.get_help(top)}\n```")
    for name in COMMANDS:
        command = main.get_command(top, name)
        text = command.get_help(click.Context(command, top, info_name=name))
        parts += [f"## {name}", f"```text\n{text}\n```"]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": api_page, "cli.md": cli_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (ROOT / "docs" / file).write_text(page(), encoding="utf-8")
