"""Telling early that a file, or a function in it, is not what ``run`` needs."""

from __future__ import annotations

import ast
import inspect
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...observers.formatting import escape_controls
from ..errors import UsageError
from ..study.source import read_source

_PACKAGES = ("optuna", "optuna_integration", "optunahub", "trialyard")
_STUDY_CALLS = ("hyperparameter_search", "optimize", "create_study", "load_study")
_SETTINGS_TYPES = ("Namespace", "DictConfig")


def parse_quietly(file: Path) -> ast.Module | None:
    """``None`` if it is not Python. Running it then says why."""
    with suppress(SyntaxError, ValueError, OSError, RecursionError):
        return ast.parse(read_source(file), file.name)
    return None


def plain_program_notice(file: Path, tree: ast.Module) -> str | None:
    """For a file that shows no sign of Optuna or of an objective."""
    if any(map(_is_a_sign, ast.walk(tree))) or _bindings(tree, "objective"):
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
    elif "hydra" in {package for node in ast.walk(tree) for package in _imported(node)}:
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
    found = _bindings(tree, name)
    if len(found) == 1 and isinstance(found[0], ast.FunctionDef) and not found[0].decorator_list:
        given = found[0].args
        positional = len(given.posonlyargs) + len(given.args)
        needs_more = positional - len(given.defaults) > 1 or None in given.kw_defaults
        if needs_more or not (positional or given.vararg):
            raise _refusal(file, name, f"it is defined as {name}({_names(given)})")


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
    tree = parse_quietly(file)
    return UsageError(
        f"{file.name}:{name} cannot take a trial: {why}. An objective has one argument, the "
        "trial, and returns the value." + (f"\n{sweep_advice(file, tree)}" if tree else "")
    )


def _is_a_sign(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", getattr(node.func, "id", None)) in _STUDY_CALLS
    return any(package in _PACKAGES for package in _imported(node))


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name.partition(".")[0] for alias in node.names]
    return [(node.module or "").partition(".")[0]] if isinstance(node, ast.ImportFrom) else []


def _bindings(node: ast.AST, name: str) -> list[ast.AST]:
    """The nodes that give this name a value, outside of functions and classes."""
    found: list[ast.AST] = []
    pending = list(ast.iter_child_nodes(node))
    while pending:
        child = pending.pop()
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found += [child] if child.name == name else []
        elif isinstance(child, ast.alias):
            found += [child] if (child.asname or child.name) == name else []
        elif isinstance(child, ast.Name):
            found += [child] if child.id == name and isinstance(child.ctx, ast.Store) else []
        else:
            pending += ast.iter_child_nodes(child)
    return found


def _names(given: ast.arguments) -> str:
    return ", ".join(each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs))


def _tunable_flag(tree: ast.Module) -> str | None:
    """An argparse option that looks like a learning rate."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "add_argument":
            for argument in node.args:
                flag = str(getattr(argument, "value", ""))
                if flag.replace("_", "-") in ("--lr", "--learning-rate", "--base-lr", "--rate"):
                    return flag
    return None
