"""Telling early that a file, or a function in it, is not what ``run`` needs."""

from __future__ import annotations

import ast
import inspect
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...observers.formatting import escape_controls
from ...trials.syntax import called, calls_in, imports_in, parse
from ..errors import UsageError
from ..study.source import read_source

_PACKAGES = {"optuna", "optuna_integration", "optunahub", "trialyard"}
_STUDY_CALLS = {"hyperparameter_search", "optimize", "create_study", "load_study"}
_SETTINGS_TYPES = ("Namespace", "DictConfig")
_RATES = ("--lr", "--learning-rate", "--base-lr", "--rate")


def parse_file(file: Path) -> ast.Module | None:
    with suppress(OSError):
        return parse(read_source(file))
    return None


def plain_program_notice(file: Path, tree: ast.Module) -> str | None:
    """For a file that shows no sign of Optuna or of an objective."""
    uses_optuna = _packages(tree) & _PACKAGES or _STUDY_CALLS.intersection(calls_in(tree))
    if uses_optuna or any(_bindings(tree, "objective")):
        return None
    return (
        f"{escape_controls(file.name)} shows no sign of Optuna or of an objective, so it will now "
        f"run as it is. Ctrl-C stops it.\n{sweep_advice(file, tree)}"
    )


def sweep_advice(file: Path, tree: ast.Module) -> str:
    """A sweep file to start from, with one of the program's own options if it has one."""
    name, option = "lr", "--lr {lr}"
    if flag := _tunable_flag(tree):
        name = flag.lstrip("-").replace("-", "_")
        option = f"{flag} {{{name}}}"
    elif "hydra" in _packages(tree):
        option = "lr={lr} hydra.run.dir={dir}"
    lines = (
        "To tune a program without changing it, write a sweep.yaml like this one:",
        f"    command: python {shlex.quote(os.path.relpath(file))} {option}",
        "    monitor: val_loss    # the name that it prints beside its result",
        "    direction: minimize",
        "    parameters:",
        f"      {name}: {{low: 1e-4, high: 1e-1, log: true}}",
        "Then: trialyard run sweep.yaml --trials 20",
    )
    return "\n".join(map(escape_controls, lines))


def check_definition(file: Path, tree: ast.Module, name: str) -> None:
    """Before the file runs, since it may train as it is imported."""
    found = list(_bindings(tree, name))
    if len(found) == 1 and isinstance(found[0], ast.FunctionDef) and not found[0].decorator_list:
        given = found[0].args
        positional = given.posonlyargs + given.args
        needs_more = len(positional) - len(given.defaults) > 1 or None in given.kw_defaults
        if needs_more or not (positional or given.vararg):
            names = ", ".join(each.arg for each in positional + given.kwonlyargs)
            raise _refusal(file, name, f"it is defined as {name}({names})")


def check_function(file: Path, name: str, function: Callable[..., Any]) -> None:
    if why := why_not_an_objective(name, function):
        raise _refusal(file, name, why)


def why_not_an_objective(name: str, function: Callable[..., Any]) -> str | None:
    if not callable(function):
        return f"it is a {type(function).__name__}, and not a function"
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        return "calling it would not run it, since it is async or a generator"
    if any(kind.__module__.startswith(("click.", "typer.")) for kind in type(function).__mro__):
        return "it reads the command line"
    try:  # A decorator may supply arguments itself, so only the outermost signature is certain.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
    if "cfg_passthrough" in signature.parameters:
        return "it is a Hydra application"
    try:
        first = next(iter(signature.bind(None).arguments))
    except TypeError:
        return f"it is defined as {name}({', '.join(signature.parameters)})"
    annotation = signature.parameters[first].annotation
    kind = str(getattr(annotation, "__name__", annotation)).rpartition(".")[2]
    return f"it takes a {kind}" if kind in _SETTINGS_TYPES else None


def _refusal(file: Path, name: str, why: str) -> UsageError:
    tree = parse_file(file)
    return UsageError(
        f"{file.name}:{name} cannot take a trial: {why}. An objective has one argument, the "
        "trial, and returns the value." + (f"\n{sweep_advice(file, tree)}" if tree else "")
    )


def _packages(tree: ast.Module) -> set[str]:
    return {module.partition(".")[0] for module in imports_in(tree)}


def _bindings(node: ast.AST, name: str) -> Iterator[ast.AST]:
    """The nodes that give this name a value, outside of functions and classes."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.alias):
            yield from [child] * ((getattr(child, "asname", None) or child.name) == name)
        elif isinstance(child, ast.Name) and child.id == name and isinstance(child.ctx, ast.Store):
            yield child
        elif not isinstance(child, ast.BinOp):  # A long sum is deeper than Python's stack.
            yield from _bindings(child, name)


def _tunable_flag(tree: ast.Module) -> str | None:
    """An argparse option that looks like a learning rate."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    given = (word for call in calls if called(call) == "add_argument" for word in call.args)
    flags = (str(getattr(word, "value", "")) for word in given)
    return next((flag for flag in flags if flag.replace("_", "-") in _RATES), None)
