"""Running the user's file, as ``python FILE`` would, until it yields an objective."""

from __future__ import annotations

import ast
import builtins
import difflib
import importlib
import importlib.util
import inspect
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ...observers.formatting import escape_controls
from ...trials.seeding import seed_trial
from ...trials.syntax import called, calls_in, imports_in, parse
from ..errors import ScriptError, UsageError, user_traceback
from ..study.config import RunnerConfig, ScriptSettings, Target, is_sweep_file
from ..study.copies import read_source, source_or_empty
from ..study.source import code_of_files
from ..worker.samplers import check_choices
from ..worker.spec import ObjectiveSpec
from .intercept import OWN_PROCESSES, Interceptor, OnCall

_PACKAGES = {"optuna", "optuna_integration", "optunahub", "trialyard"}
_STUDY_CALLS = {"hyperparameter_search", "optimize", "create_study", "load_study"}
_SETTINGS_TYPES = ("Namespace", "DictConfig")
_ONLY_READS = "Start a run that only reads the study, as for plots, with python."
_RATES = ("--lr", "--learning-rate", "--base-lr", "--rate")


def run_file(
    options: RunnerConfig, seed: int, on_call: OnCall, refuse: Callable[[str], NoReturn]
) -> None:
    """Call ``on_call`` from within each ``optimize`` of the script, or with the file's function."""
    target = options.target

    def call(spec: ObjectiveSpec, own: RunnerConfig) -> None:
        check_choices(own, load_function)
        on_call(spec, own)

    if is_sweep_file(target.file):
        return call(_sweep(options), options)
    tree, advice = parse(source_or_empty(target.file)), ""
    if tree and target.name:
        check_definition(target.file, tree, target.name)
    elif tree and not target.module and (notice := plain_program_notice(target.file, tree)):
        print(notice, file=sys.stderr, flush=True)
        advice = f"\n{_sweep_advice(target.file, tree)}"
    sys.argv = [str(target.file), *options.arguments]
    sys.path.insert(0, str(Path.cwd() if target.module else target.file.resolve().parent))
    seed_trial(seed)  # So that an unseeded split is the same when this is run again.
    if target.name:
        function = load_function(target)
    else:
        main = _run_script(interceptor := Interceptor(options, call, refuse))
        if interceptor.calls:
            return interceptor.studies.store_the_rest()
        if interceptor.studies.studies:
            raise UsageError(
                f"{target.file.name} makes a study, but ends without calling its optimize. Add "
                f"that call, or name the objective: {target.file.name}:FUNCTION. {_ONLY_READS}"
            )
        function = _find(main, "objective", target.file, advice)
    check_function(target.file, target.name or "objective", function)
    call(ObjectiveSpec(objective=function), options)


def _run_script(interceptor: Interceptor) -> ModuleType:
    target = interceptor.options.target
    main = _new_module("__main__", target.file)
    try:
        with interceptor:
            if target.module:  # As under `python -m`, its packages are imported first.
                main.__spec__ = importlib.util.find_spec(target.module)
                main.__package__ = target.module.rpartition(".")[0]
            _execute(main)
    except (UsageError, ScriptError):
        raise
    except BaseException as error:
        sys.last_value = error
        if isinstance(error, KeyboardInterrupt):
            raise SystemExit(130) from None
        if interceptor.calls:  # It ends as under python.
            if isinstance(error, SystemExit):
                raise
            print(user_traceback(error), file=sys.stderr)
            raise SystemExit(1) from None
        ended_well = isinstance(error, SystemExit) and not error.code
        if not ended_well or {"-h", "--help"} & set(interceptor.options.arguments):
            raise _load_failure(target.file, error, bool(interceptor.studies.studies)) from None
    return main


def _sweep(options: RunnerConfig) -> ObjectiveSpec:
    from ..study.sweep import read_sweep

    sweep = read_sweep(options.target, options.arguments)
    script = ScriptSettings(
        directions=(sweep.direction,) if sweep.direction else (),
        code=code_of_files([options.target.file, *sweep.source_files]),
        prefers_one_worker=sweep.shares_folder,
    )
    return ObjectiveSpec(objective=sweep, script=script)


def load_function(target: Target) -> Callable[..., Any]:
    """Import the file under its own name, so that its main block does not run."""
    file = target.file
    for module in map(sys.modules.get, ("__main__", target.module or file.stem)):
        if module is not None and getattr(module, "__file__", None) == str(file):
            return _find(module, str(target.name), file)
    if not target.module and str(file.resolve().parent) not in sys.path:
        sys.path.append(str(file.resolve().parent))

    def refuse(*_: object) -> NoReturn:
        raise UsageError(
            f"{file.name} runs a study of its own when it is imported. Leave out :{target.name}, "
            'or put that code under `if __name__ == "__main__":`.'
        )

    try:
        with Interceptor(RunnerConfig(target=target, root=Path()), refuse, refuse):
            if target.module:
                module = importlib.import_module(target.module)
            else:
                name = f"_{file.stem}_" if file.stem in sys.modules else file.stem
                _execute(module := _new_module(name, file))
    except UsageError:
        raise
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BaseException as error:
        raise _load_failure(file, error) from None
    return _find(module, str(target.name), file)


def _new_module(name: str, file: Path) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    vars(module)["__builtins__"] = builtins
    module.__loader__ = SourceFileLoader(name, str(file))
    return module


def _execute(module: ModuleType) -> None:
    file = str(module.__file__)
    exec(compile(read_source(Path(file)), file, "exec", dont_inherit=True), vars(module))


def _find(module: ModuleType, name: str, file: Path, advice: str = "") -> Callable[..., Any]:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if callable(found):
        return found  # type: ignore[no-any-return]
    own = [
        key
        for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    likely = difflib.get_close_matches(name, own, n=1) or own
    hint = f" It has {', '.join(likely[:8])}." if likely else ""
    raise UsageError(
        f"{file.name} has no function {name!r}.{hint} Name one as {file.name}:FUNCTION.{advice}"
    )


def _load_failure(file: Path, error: BaseException, has_study: bool = False) -> ScriptError:
    if isinstance(error, SystemExit):
        return ScriptError(
            f"{file.name} exited ({error.code or 0}) before any trial. "
            "Its own arguments go after `--`."
        )
    is_unseen = has_study and re.search("Record does not exist|No trials are completed", str(error))
    hint = f"\n{_ONLY_READS} {OWN_PROCESSES}" if is_unseen else ""
    if isinstance(error, FileExistsError) or "already exist" in str(error):
        hint = (
            "\nIt may have failed only because it ran before: the set-up runs again when a study "
            "is resumed. Make it safe to repeat, as with exist_ok=True."
        )
    elif isinstance(error, ImportError) and "no known parent package" in str(error):
        top = Path.cwd() if file.parent.parent.is_relative_to(Path.cwd()) else file.parent.parent
        module = ".".join(file.relative_to(top).with_suffix("").parts)
        hint = f"\nFor a script inside a package, write -m {module}."
    return ScriptError(f"{file.name} failed before any trial.\n{user_traceback(error)}{hint}")


# Telling early that a file, or a function in it, is not what ``run`` needs.


def plain_program_notice(file: Path, tree: ast.Module) -> str | None:
    """For a file that shows no sign of Optuna or of an objective."""
    uses_optuna = _packages(tree) & _PACKAGES or _STUDY_CALLS.intersection(calls_in(tree))
    if uses_optuna or any(_bindings(tree, "objective")):
        return None
    return (
        f"{escape_controls(file.name)} shows no sign of Optuna or of an objective, so it will now "
        f"run as it is. Ctrl-C stops it.\n{_sweep_advice(file, tree)}"
    )


def _sweep_advice(file: Path, tree: ast.Module) -> str:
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
    tree = parse(source_or_empty(file))
    return UsageError(
        f"{file.name}:{name} cannot take a trial: {why}. An objective has one argument, the "
        "trial, and returns the value." + (f"\n{_sweep_advice(file, tree)}" if tree else "")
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
