"""``trialyard.optimize``: running a study from Python."""

from __future__ import annotations

import atexit
import difflib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage

from ..observers.formatting import is_notebook
from ..storage.secrets import mask, remember_arguments
from ..trials.context import current_context
from ..trials.introspection import is_users
from ..trials.snapshot import Snapshot
from .cli import take_locator
from .cli.run import OPTUNAS_NAMES, run_command, to_options
from .effects.variables import take_snapshot
from .errors import UsageError
from .script.call_site import caught_around_the_call, is_one_of_several, place_of_call
from .script.caller import Caller, with_code
from .script.intercept import Interceptor
from .script.loader import load_function, why_not_an_objective
from .script.staged_studies import StagedStudies, url_of
from .study.config import NO_FILE, RunnerConfig, ScriptSettings, Target
from .study.run_record import finish_run, run_key
from .worker.messages import Channel, OptimizeCall
from .worker.samplers import check_choices, seed_from
from .worker.spec import Callback, ObjectiveSpec
from .worker.supervisor_connection import STOP_SIGNALS

_SUPERVISOR = "trialyard.hpo.runner.main"
_OTHER_NAMES = {"from_": "from_study", "directions": "direction"}


def optimize(
    objective: Callable[[optuna.Trial], Any],
    *,
    study: str | optuna.Study | None = None,
    direction: str | Sequence[str] | None = None,
    trials: int | None = None,
    workers: int | None = None,
    sampler: str | BaseSampler | None = None,
    pruner: str | BasePruner | None = None,
    callbacks: Sequence[Callback] | None = None,
    **options: Any,
) -> optuna.Study:
    """Run a study, or go on with it, and return the stored study.

    ::

        study = trialyard.optimize(objective, study="knn", direction="maximize", trials=50)

    Ctrl-C puts the running trials back in the queue, and then raises ``KeyboardInterrupt``. The
    same call again resumes the study.

    Args:
        objective: Any callable that takes a trial and returns its value.
        study: Its name, or an Optuna study. Without it, the study is named after the objective.
            An unfinished call is then resumed, and any other gets a new study: NAME-2, and so on.
        direction: ``"minimize"`` or ``"maximize"``, or a list of them. A new study needs it.
        trials: The study's total of complete and pruned trials.
        workers: How many trials run at a time. The default is one for each GPU, or else one.
        sampler, pruner: A name, as for ``trialyard run``, or an object of Optuna's.
        callbacks: As in Optuna. They run in this process, one at a time.
        options: Any other flag of ``trialyard run`` in snake case, such as ``timeout="2h"``,
            ``dir="runs"`` or ``no_progress=True``. ``--from`` is ``from_study``, and ``baseline``
            may be a dict.

    Raises:
        UsageError: The call is refused. The message names the cause and the remedy.
        StudyFailed: Too many trials have failed in a row.
    """
    if current_context():
        raise UsageError("A trial can't call trialyard.optimize. Use optuna.create_study there.")
    if why := why_not_an_objective("objective", objective):
        raise UsageError(f"The objective cannot take a trial: {why}.")
    options |= {"direction": direction, "trials": trials, "workers": workers}
    if isinstance(options.get("storage"), BaseStorage):
        options["storage"] = url_of(options["storage"])
    chosen = {"sampler": sampler, "pruner": pruner}
    objects = {k: v for k, v in chosen.items() if isinstance(v, BaseSampler | BasePruner)}
    options |= {name: value for name, value in chosen.items() if name not in objects}
    config = _checked(options, study if isinstance(study, str) else None)
    command = Interceptor.current
    studies = command.studies if command else _run.begin(config).studies
    if isinstance(study, optuna.Study):
        spec = studies.spec_of(study, objective, bool(config.storage))
    elif study is None or isinstance(study, str):
        spec = ObjectiveSpec(
            objective=objective, script=ScriptSettings(has_study=True, study=study)
        )
    else:
        raise UsageError(f"study= takes a name or an optuna.Study, not a {type(study).__name__}.")
    vars(spec).update(objects)
    name = getattr(objective, "__name__", "")
    spec.script = replace(
        spec.script,
        **{part: type(value).__name__ for part, value in objects.items()},  # type: ignore[arg-type]
        trials=None,
        seed=seed_from(spec.sampler) if spec.sampler else None,
        default_name=name if name.isidentifier() else config.target.stem,
        is_one_of_several=is_one_of_several("optimize"),
        place=place_of_call(objective),
    )
    spec.set_callbacks(callbacks, caught_around_the_call())
    if command:
        command.call(spec, _with_flags(config, command.options))
    else:
        _run.call(spec, config)
    assert spec.study
    return spec.study


def _checked(options: dict[str, Any], study: str | None) -> RunnerConfig:
    """By the very checks of the command's flags."""
    flags = {
        p.opts[0][2:].replace("-", "_"): p for p in run_command.params if p.opts[0][:2] == "--"
    }
    flags["from_study"] = flags.pop("from")
    if options.pop("no_pause", False):
        options["pause"] = False
    words = [] if study is None else [f"--study={study}"]
    for given, value in options.items():
        if (flag := flags.get(_OTHER_NAMES.get(given, given))) is None:
            likely = [OPTUNAS_NAMES.get(given), *difflib.get_close_matches(given, flags, n=1)]
            hint = next((f" Did you mean {name}=?" for name in likely if name), "")
            raise UsageError(f"optimize has no option {given!r}.{hint}")
        if isinstance(value, Mapping):
            value = [f"{name}={each}" for name, each in value.items()]
        values = value if isinstance(value, list | tuple) else [] if value is None else [value]
        if getattr(flag, "is_flag", False):
            words += flag.opts[:1] if value else flag.secondary_opts[: len(values)]
        elif flag.multiple:
            words += [f"{flag.opts[0]}={getattr(each, 'name', each)}" for each in values]
        elif values:
            words.append(f"{flag.opts[0]}={','.join(map(str, values))}")
    try:
        parsed = run_command.make_context("run", [*words, __file__], help_option_names=[]).params
        locator = take_locator(parsed)
    except click.ClickException as error:
        raise UsageError(mask(error.format_message())) from None
    config = replace(to_options(locator, **parsed), study=None)
    script = vars(sys.modules["__main__"])
    file = Path(script.get("__file__") or "").absolute()
    if _shell() or not file.is_file() or not is_users({"__file__": str(file)}):
        return replace(config, target=NO_FILE)
    module = getattr(script.get("__spec__"), "name", None)
    return replace(config, target=Target(file=file, module=module), arguments=tuple(sys.argv[1:]))


def _with_flags(own: RunnerConfig, command: RunnerConfig) -> RunnerConfig:
    """Under ``trialyard run``, a flag overrides the call's option."""
    usual = RunnerConfig(target=own.target, root=Path("runs").absolute())
    names = (field.name for field in fields(command))
    given = {n: getattr(command, n) for n in names if getattr(command, n) != getattr(usual, n)}
    return replace(replace(own, **given), target=command.target, arguments=command.arguments)


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


class _ProgramRun:
    """The calls of one run of a script, or of one cell of a notebook."""

    def __init__(self) -> None:
        self.studies = StagedStudies()
        self._config: RunnerConfig | None = None
        self._calls, self._place = 0, ""
        self._interrupted: tuple[object, Snapshot] | None = None
        self._is_registered = False

    def begin(self, config: RunnerConfig) -> _ProgramRun:
        if self._config and self._config.root != config.root:
            self._end(ended_well=True)
        if not self._is_registered:
            self._is_registered = True
            atexit.register(self._at_exit, os.getpid())
            if shell := _shell():
                shell.events.register("post_run_cell", lambda result: self._end(result.success))
        return self

    def call(self, spec: ObjectiveSpec, config: RunnerConfig) -> None:
        remember_arguments(config.arguments)
        check_choices(config, load_function)
        script = spec.script = with_code(spec, config)
        name = Target(file=Path(script.study or script.default_name or ""))
        key = run_key(config if config.target.file.is_file() else replace(config, target=name))
        self._config = config = replace(config, run_key=(self._config or config).run_key or key)
        last, self._interrupted = self._interrupted, None
        is_retry = last is not None and last[0] is spec.objective and not last[1].changes()
        self._place = self._place if is_retry else script.place  # A loop may count the tries.
        spec.script = replace(script, place=self._place)
        index = self._calls - is_retry
        self._calls = index + 1
        try:
            with self.studies.running(spec, is_retry=is_retry):
                _call_supervisor(spec, config, index)
        except (KeyboardInterrupt, SystemExit):
            self._interrupted = spec.objective, take_snapshot({"objective": spec.objective})
            raise
        except UsageError:
            self._calls = index
            raise

    def _at_exit(self, pid: int) -> None:
        if os.getpid() == pid:
            self._end(ended_well=not hasattr(sys, "last_value"))

    def _end(self, ended_well: bool) -> None:
        if self._config and ended_well and not self._interrupted:
            finish_run(self._config)
        self._config, self._calls, self._interrupted = None, 0, None
        self.studies.forget_calls()


_run = _ProgramRun()


def _call_supervisor(spec: ObjectiveSpec, config: RunnerConfig, index: int) -> None:
    """It has a process of its own, so that a trial that runs here can't hold up its heartbeat."""
    (ours, theirs), (requests, workers) = socket.socketpair(), socket.socketpair()
    descriptors = theirs.fileno(), workers.fileno()
    where = "notebook" if is_notebook(sys.stderr) else "terminal"
    with theirs, workers:
        mask_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Until it is ready.
        try:
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", _SUPERVISOR, *map(str, descriptors), where],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask_before)
    with supervisor, ours, requests:
        caller = Caller(spec, Channel(ours), requests, can_restart=False)
        caller.run(caller.join(OptimizeCall(options=config, script=spec.script, index=index)))
