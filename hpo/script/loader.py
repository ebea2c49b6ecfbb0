"""Running the user's file, as ``python FILE`` would, until it yields an objective."""

from __future__ import annotations

import builtins
import difflib
import importlib
import importlib.util
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import optuna

from ...storage.sql.url import scrub
from ...trials.seeding import seed_trial
from ..errors import UsageError
from ..study.config import Target, is_sweep_file
from . import objective_checks
from .intercept import OWN_PROCESSES, Interceptor
from .spec import ObjectiveSpec

_OUR_FOLDERS = (Path(__file__).parents[1], Path(optuna.__file__).parent)
# Long enough for the supervisor to show a notice before the program's own output buries it.
_NOTICE_SECONDS = 0.6
SETUP_RUNS_AGAIN = (
    "The script's set-up runs in every worker, and again at every restart. Make it safe to "
    "repeat, as with exist_ok=True, or move that step out of the script."
)


class ScriptError(Exception):
    """The user's file failed to load. The message is its traceback."""


def run_file(
    target: Target, arguments: Sequence[str], work: Callable[[ObjectiveSpec | UsageError], None]
) -> None:
    """Call ``work`` from within the script's first ``optimize``, or with the file's function.

    A refusal that arises inside the script goes to ``work`` too, which must then end the process:
    raised there, it could be caught. If ``work`` returns, the script goes on to its end.
    """
    if is_sweep_file(target.file):
        from ..study.sweep import read_sweep

        sweep = read_sweep(target, arguments)
        work(ObjectiveSpec(objective=sweep, direction=sweep.direction))
        return
    advice = _look_before_running(target)
    sys.argv = [str(target.file), *arguments]
    sys.path.insert(0, str(Path.cwd() if target.module else target.file.resolve().parent))
    # Or an unseeded split of the data would differ between workers, restarts and replays. The
    # study's seed is not known yet: the script may be the one to say where the study is.
    seed_trial(0)
    if target.name:
        function = load_function(target)
        objective_checks.check_function(target.file, target.name, function)
        work(ObjectiveSpec(objective=function))
        return
    main = _new_module("__main__", target.file)
    with Interceptor(work) as interceptor:
        try:
            if target.module:
                _enter_package(main, target.module)
            _execute(main)
        except BaseException as error:
            if interceptor.intercepted:
                raise _exit_like_python(error) from None
            ended_well = isinstance(error, SystemExit) and not error.code
            if not ended_well or {"-h", "--help"} & set(arguments):
                failure = _load_failure(target.file, error)
                if interceptor.made_a_study and "Record does not exist" in str(error):
                    failure = ScriptError(f"{failure}\n{OWN_PROCESSES}")  # They cannot see it.
                raise failure from None
    if interceptor.intercepted:
        return
    if interceptor.made_a_study:
        raise UsageError(
            f"{target.file.name} makes a study, but ends without calling its optimize. Add that "
            f"call, or name the objective: {target.file.name}:FUNCTION."
        )
    try:
        function = _find(main, "objective", target.file)
    except UsageError as error:
        raise UsageError(f"{error}{advice}") from None
    objective_checks.check_function(target.file, "objective", function)
    work(ObjectiveSpec(objective=function))


def load_function(target: Target) -> Callable[..., Any]:
    """Import the file under its own name, so that its main block does not run."""
    file = target.file
    for module in map(sys.modules.get, ("__main__", target.module or file.stem)):
        if module is not None and getattr(module, "__file__", None) == str(file):
            return _find(module, str(target.name), file)
    if not target.module and str(file.resolve().parent) not in sys.path:
        sys.path.append(str(file.resolve().parent))

    def refuse(spec: ObjectiveSpec | UsageError) -> None:
        raise UsageError(
            f"{file.name} runs a study of its own when it is imported. Leave out :{target.name}, "
            'or put that code under `if __name__ == "__main__":`.'
        )

    try:
        with Interceptor(refuse):
            if target.module:
                module = importlib.import_module(target.module)
            else:
                name = f"_{file.stem}_" if file.stem in sys.modules else file.stem
                _execute(module := _new_module(name, file))
    except UsageError:
        raise
    except BaseException as error:
        raise _load_failure(file, error) from None
    return _find(module, str(target.name), file)


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and _is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if frames is None and not isinstance(error, SyntaxError):
        frames = error.__traceback__
    return scrub("".join(traceback.format_exception(type(error), error, frames))).rstrip()


def _look_before_running(target: Target) -> str:
    """Returns what to add to the error, should the file have no objective."""
    with warnings.catch_warnings(action="ignore"):  # Running the file gives them.
        tree = objective_checks.parse_quietly(target.file)
    if tree and target.name:
        objective_checks.check_definition(target.file, tree, target.name)
    elif (
        tree
        and not target.module
        and (notice := objective_checks.plain_program_notice(target.file, tree))
    ):
        print(notice, file=sys.stderr, flush=True)
        time.sleep(_NOTICE_SECONDS)
        return f"\n{objective_checks.sweep_advice(target.file, tree)}"
    return ""


def _is_ours(filename: str) -> bool:
    ours = any(Path(filename).is_relative_to(folder) for folder in _OUR_FOLDERS)
    return ours or filename.startswith("<frozen ")


def _new_module(name: str, file: Path) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    vars(module)["__builtins__"] = builtins
    module.__loader__ = SourceFileLoader(name, str(file))
    return module


def _enter_package(main: ModuleType, name: str) -> None:
    """As under ``python -m``: its packages are imported first, and relative imports work."""
    main.__spec__ = importlib.util.find_spec(name)
    main.__package__ = name.rpartition(".")[0]


def _execute(module: ModuleType) -> None:
    file = str(module.__file__)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))


def _find(module: ModuleType, name: str, file: Path) -> Callable[..., Any]:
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
        f"{file.name} has no function {name!r}.{hint} Name one as {file.name}:FUNCTION."
    )


def _load_failure(file: Path, error: BaseException) -> ScriptError:
    if isinstance(error, SystemExit):
        return ScriptError(
            f"{file.name} exited ({error.code or 0}) before any trial. "
            "Its own arguments go after `--`."
        )
    hint = ""
    if isinstance(error, FileExistsError) or "already exist" in str(error):
        hint = f"\nIt may have failed only because it ran before. {SETUP_RUNS_AGAIN}"
    elif isinstance(error, ImportError) and "no known parent package" in str(error):
        top = Path.cwd() if file.parent.parent.is_relative_to(Path.cwd()) else file.parent.parent
        module = ".".join(file.relative_to(top).with_suffix("").parts)
        hint = f"\nFor a script inside a package, write -m {module}."
    return ScriptError(f"{file.name} failed before any trial.\n{user_traceback(error)}{hint}")


def _exit_like_python(error: BaseException) -> SystemExit:
    if isinstance(error, SystemExit):
        return error
    print(user_traceback(error), file=sys.stderr)
    return SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1)
