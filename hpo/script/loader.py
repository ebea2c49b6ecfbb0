"""Running the user's file, as ``python FILE`` would, until it yields an objective."""

from __future__ import annotations

import ast
import builtins
import difflib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ...trials.seeding import seed_trial
from ..errors import ScriptError, UsageError, user_traceback
from ..study.config import RunnerConfig, ScriptSettings, Target, is_sweep_file
from ..study.run_record import SetUp
from ..study.source import code_of_files, read_source
from ..worker.samplers import check_choices
from ..worker.spec import ObjectiveSpec
from . import objective_checks as checks
from .call_site import calls_optimize, may_make_a_study
from .intercept import OWN_PROCESSES, Interceptor, OnCall


def run_file(
    options: RunnerConfig, set_up: SetUp, on_call: OnCall, refuse: Callable[[str], NoReturn]
) -> None:
    """Call ``on_call`` from within each ``optimize`` of the script, or with the file's function."""
    target = options.target

    def call(spec: ObjectiveSpec, own: RunnerConfig) -> None:
        check_choices(own, load_function)
        on_call(spec, own)

    if is_sweep_file(target.file):
        return call(_sweep(options), options)
    tree, advice = checks.parse_file(target.file), ""
    if tree and target.name:
        checks.check_definition(target.file, tree, target.name)
    elif tree and not target.module and (notice := checks.plain_program_notice(target.file, tree)):
        print(notice, file=sys.stderr, flush=True)
        advice = f"\n{checks.sweep_advice(target.file, tree)}"
    sys.argv = [str(target.file), *options.arguments]
    sys.path.insert(0, str(Path.cwd() if target.module else target.file.resolve().parent))
    seed_trial(set_up.seed)  # So that an unseeded split is the same when this is run again.
    if target.name:
        function = load_function(target)
    else:
        main = _run_script(interceptor := Interceptor(options, call, refuse))
        if interceptor.calls or (not set_up.is_for_objective and _has_skipped(interceptor, tree)):
            return interceptor.studies.store_the_rest()
        if interceptor.studies.studies:
            raise UsageError(
                f"{target.file.name} makes a study, but ends without calling its optimize. Add "
                f"that call, or name the objective: {target.file.name}:FUNCTION."
            )
        function = _find(main, "objective", target.file, advice)
    checks.check_function(target.file, target.name or "objective", function)
    call(ObjectiveSpec(objective=function), options)


def _has_skipped(interceptor: Interceptor, tree: ast.Module | None) -> bool:
    """Whether the script has a study of its own, and has chosen not to run it this time."""
    if interceptor.studies.studies:
        return calls_optimize()
    return bool(tree and not interceptor.options.directions and may_make_a_study(tree))


def _run_script(interceptor: Interceptor) -> ModuleType:
    target, studies = interceptor.options.target, interceptor.studies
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
        if interceptor.calls or isinstance(error, KeyboardInterrupt):
            raise _exit_like_python(error) from None
        ended_well = isinstance(error, SystemExit) and not error.code
        if not ended_well or {"-h", "--help"} & set(interceptor.options.arguments):
            is_unseen = studies.studies and "Record does not exist" in str(error)
            raise _load_failure(
                target.file, error, f"\n{OWN_PROCESSES}" * bool(is_unseen)
            ) from None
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


def _load_failure(file: Path, error: BaseException, hint: str = "") -> ScriptError:
    if isinstance(error, SystemExit):
        return ScriptError(
            f"{file.name} exited ({error.code or 0}) before any trial. "
            "Its own arguments go after `--`."
        )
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


def _exit_like_python(error: BaseException) -> SystemExit:
    sys.last_value = error
    if isinstance(error, SystemExit):
        return error
    if isinstance(error, KeyboardInterrupt):
        return SystemExit(130)
    print(user_traceback(error), file=sys.stderr)
    return SystemExit(1)
