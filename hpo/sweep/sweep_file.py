"""Reading and checking a sweep file. What it describes is an objective."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yaml import Node, SequenceNode

from ...observers.formatting import escape_controls
from ...storage import attrs
from ...storage.sql.url import scrub
from ...trials.command import options as command_options
from ...trials.command import template
from ...trials.command.driver import run_checked
from ...trials.command.failures import EveryTrialWouldFail, NothingReported
from ...trials.command.options import CommandOptions
from ...trials.early_stopping import EarlyStopping
from ...trials.run_factory import count_option
from ..errors import UsageError
from ..study.run_options import Target
from . import nodes
from .nodes import SweepProblem
from .parameters import SweepParameter, read_parameter
from .program_check import check_no_text_for_a_shell, check_program

if TYPE_CHECKING:
    from optuna import Trial

KEYS = (
    *("command", "monitor", "direction", "parameters", "epochs", "patience", "min_delta"),
    *("smoothing", "source", "pattern", "resume", "weights"),
)
_REQUIRED = {
    "command": "command: python train.py --lr {lr}",
    "monitor": "monitor: val_acc",
    "parameters": "parameters: {lr: [0.01, 0.1]}",
}
_DIRECTIONS = {
    **dict.fromkeys(("minimize", "minimise", "min"), "minimize"),
    **dict.fromkeys(("maximize", "maximise", "max"), "maximize"),
}
# Word processors and web pages put these in place of a space, a quotation mark or two hyphens.
_TYPOGRAPHY = tuple("“”„‘’–—")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    options: CommandOptions
    parameters: Mapping[str, SweepParameter]
    direction: str | None

    def __call__(self, trial: Trial) -> float:
        monitor, study = self.options.monitor, getattr(trial, "study", None)  # `replay` has none.
        earlier = study.get_trials(deepcopy=False) if study else []
        reported = next((other for other in earlier if other.intermediate_values), None)
        if reported and (was := reported.user_attrs.get(attrs.MONITOR, monitor)) != monitor:
            raise EveryTrialWouldFail(
                f"This study tunes {was!r}, not {monitor!r}. Put the sweep file back as it was, "
                "or start a new study with --study."
            )
        texts = {name: each.suggest(trial, name) for name, each in self.parameters.items()}
        trial.set_user_attr(attrs.MONITOR, monitor)
        try:
            return run_checked(trial, self.options, texts=texts)
        except NothingReported as error:
            raise (error if reported else EveryTrialWouldFail(str(error))) from None


def read_sweep(target: Target, arguments: Sequence[str] = (), *, on_path: bool = True) -> Sweep:
    """``arguments`` go at the command's end. Raises ``UsageError``, which names the line."""
    try:
        if target.name:
            raise SweepProblem(None, f"A sweep file has no functions. Leave out :{target.name}.")
        return _read(target.file, arguments, on_path)
    except SweepProblem as problem:
        line = f", line {problem.line}" if problem.line else ""
        raise UsageError(escape_controls(scrub(f"{target.file.name}{line}: {problem}"))) from None


def _read(file: Path, arguments: Sequence[str], on_path: bool) -> Sweep:
    shape = "A sweep file has keys, each with a colon and a space, such as `monitor: val_acc`."
    found = nodes.entries(nodes.read_document(file), shape)
    nodes.check_keys(found, KEYS)
    given = {name: node for name, (_, node) in found.items() if not nodes.is_blank(node)}
    for name, example in _REQUIRED.items():
        if name not in given:
            where = found[name][0] if name in found else None
            raise SweepProblem(where, f"{name} is missing. Add it, as in `{example}`.")
    listed = nodes.entries(
        given["parameters"], "parameters needs an indented line for each, as in `width: [32, 64]`."
    )
    parameters = {name: read_parameter(name, *pair) for name, pair in listed.items()}
    names = {*parameters, *template.BUILT_IN}

    options: dict[str, Any] = {"source": command_options.OUTPUT}
    for name in KEYS:
        if name in given and name != "parameters":
            with _at(found[name][0]):
                options[name] = _option(name, given[name], options["source"], names)
    direction = options.pop("direction", None)
    with _at(found["command"][0]):
        command = options["command"] = (*options["command"], *arguments)
        used = template.placeholders(command, names)
    for name, (key, _) in listed.items():
        if name not in used:
            raise SweepProblem(
                key,
                f"The command never uses {name!r:.60}. Put {{{name:.60}}} in it, or remove this.",
            )
    with _at(found["command"][0]):
        check_no_text_for_a_shell(command, parameters)
        check_program(command, names, file.parent, on_path=on_path)
    return Sweep(options=CommandOptions(**options), parameters=parameters, direction=direction)


def _option(name: str, node: Node, source: str, names: set[str]) -> Any:
    if name == "resume" and nodes.truth(node) is not None:
        return nodes.truth(node)
    if name in ("command", "resume"):
        words = _words(name, node)
        template.placeholders(words, names)
        return words
    if name in ("epochs", "patience"):
        count = nodes.number(node, name)
        return count_option(name, int(count) if count == int(count) else count)
    if name in ("min_delta", "smoothing"):
        checked: dict[str, Any] = {name: nodes.number(node, name)}
        return getattr(EarlyStopping(**checked), name)
    text = nodes.text(node, name)
    if name == "pattern":
        return command_options.checked_pattern(text.rstrip("\n"), source)
    text = text.strip()
    if name == "monitor":
        return command_options.checked_monitor(text)
    if name == "direction":
        if text.lower() not in _DIRECTIONS:
            raise ValueError(f"direction must be minimize or maximize, not {text!r:.60}.")
        return _DIRECTIONS[text.lower()]
    template.placeholders([text], names)
    if name == "source":
        return command_options.checked_source(text)
    return command_options.path_in_dir(name, text)


def _words(name: str, node: Node) -> tuple[str, ...]:
    if isinstance(node, SequenceNode):
        return command_options.split_words(name, [nodes.text(w, "A word") for w in node.value])
    text = nodes.text(node, name).replace("\xa0", " ")
    words = command_options.split_words(name, text)
    for word in text.split():
        if (start := word.rpartition("=")[2][:1]) in _TYPOGRAPHY or (
            start := word[0]
        ) in _TYPOGRAPHY:
            raise ValueError(
                f"{name} has the typographic character {start!r}, which a program would not "
                "understand. Type a plain quotation mark, or hyphens, in its place."
            )
    return words


@contextmanager
def _at(key: Node) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SweepProblem(key, str(error)) from None
