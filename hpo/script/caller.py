"""The process that has called ``optimize``, during that call.

It holds the script's variables and runs its callbacks. If the trials can't run in other processes,
or must not, it runs them too.
"""

from __future__ import annotations

import copy
import inspect
import io
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
from optuna.trial import FrozenTrial, TrialState

from ...storage.errors import StorageError
from ...storage.optuna_private import is_stopped, rebind, set_stopped, storage_of
from ...storage.optuna_storage import TIMEOUT_SECONDS, database_of, reopen
from ...storage.queue import runners
from ...storage.sql.sqlite_files import write_log_into
from ...storage.sql.url import sqlite_file
from ...trials.seeding import entropy
from ..display.live import open_display
from ..effects.cached_draws import repeat_cached_draws
from ..effects.files import FileWatcher, flush_all, open_writers
from ..effects.kept_files import LastWeights, removed_files
from ..effects.saved_variables import SavedVariables
from ..effects.usage import trees_of
from ..effects.variables import TrialVariables, import_modules_with_state, strings_in, take_snapshot
from ..errors import StudyFailed, UsageError
from ..gpus import VARIABLES
from ..ranks.leader import Leader
from ..runner.fork_server import ForkServer
from ..study.config import NO_FILE, RunnerConfig, ScriptSettings, Target, is_sweep_file
from ..study.fingerprints import changed_data, is_setting
from ..study.run_record import RecordedCall, RunRecord
from ..study.source import read_code
from ..worker import messages, output
from ..worker.messages import Channel, Done, FatalError, Joined, Ready, Served
from ..worker.spec import ObjectiveSpec
from ..worker.supervisor_connection import CallerConnection, exit_process
from ..worker.worker import Worker, work
from . import workers

_as_left: dict[str, list[Any]] = {}
"""In a notebook: the fingerprint of each variable that trials have changed, as they left it."""


def with_code(spec: ObjectiveSpec, options: RunnerConfig) -> ScriptSettings:
    if is_sweep_file(options.target.file):
        return spec.script
    factories = [it.file for it in (options.sampler, options.pruner) if isinstance(it, Target)]
    reached = take_snapshot(spec.roots)
    words = (word for word in strings_in(reached) if word.endswith(".py"))
    programs = [Path(word).absolute() for word in words if os.path.isfile(word)]  # noqa: PTH113
    own = spec.study.study_name if spec.study else spec.script.study
    code = read_code(options.target, reached, factories, trees_of(reached), own, programs)
    if options.target == NO_FILE:  # In a notebook, the user may have changed them too.
        # A setting that trials set says nothing of the task, and a refit sets it too.
        arrays = {name: sums for name, sums in _as_left.items() if not is_setting(sums)}
        same = _as_left.keys() - set(changed_data(code.data, arrays))
        code, data = replace(code, left_by_trials=frozenset(same)), dict(code.data)
    else:
        changed = SavedVariables.changed.keys()
        data = {n: v for n, v in code.data.items() if not changed & {n, n.rpartition(".")[0]}}
    if spec.script.default_name:  # One file may give several objectives the same `study=`.
        data["objective"] = [spec.script.default_name, 0.0, 0.0]
    return replace(spec.script, code=replace(code, data=data))


def restore_variables(
    spec: ObjectiveSpec, options: RunnerConfig, call: RecordedCall | None
) -> SavedVariables:
    """Put back what the study's finished trials and callbacks had changed, and where they wrote."""
    import_modules_with_state(spec.roots)
    file = call.variables_file(options.root) if call else None
    repeat_cached_draws(take_snapshot(spec.roots), file and file.parent)
    saved = SavedVariables(file, spec.roots | {"callbacks": tuple(spec.callbacks)})
    if spec.study and file and any(file.parent.glob(f"{file.stem}.*")):
        trials = [t for t in spec.study.get_trials(deepcopy=False) if t.state.is_finished()]
        if any(t.state is not TrialState.FAIL for t in trials) and not options.accept_changes:
            for name, value in saved.restore_output_paths():
                output.note(f"`{name}` is {value} again, as when the earlier trials saved files.")
        finished = {trial.number for trial in trials}
        saved.restore(spec.study.study_name, finished, accepts_changes=options.accept_changes)
    if file:
        removed_files.put_back(file.parent)
    return saved


def keep_last_weights(options: RunnerConfig) -> None:
    """Those of the run's last call, which may have been killed, before an earlier one's return."""
    if (record := RunRecord.load(options)) and len(record.calls) > 1:
        LastWeights(options.root / record.calls[-1].folder).keep(of_each_trial=True)


@dataclass
class Caller:
    spec: ObjectiveSpec
    channel: Channel
    requests: socket.socket
    """On which the workers' fork server is to listen."""
    can_restart: bool
    leader: Leader | None = None
    """It leads the ranks that have run the set-up beside this process."""

    def __post_init__(self) -> None:
        self._error: BaseException | None = None
        """It is to come out of ``optimize``."""
        self._server: ForkServer | None = None
        self._display: Any = None
        self._is_stopped = False

    def join(self, call: messages.OptimizeCall) -> Joined | Done:
        self.channel.send(call)
        if isinstance(answer := self.channel.next(), Joined | Done):
            return answer
        return Done(error=StudyFailed("The supervisor's process has died."))

    def run(self, joined: Joined | Done, *, is_replacement: bool = False) -> bool:
        """Returns whether an earlier command had finished this call."""
        if isinstance(joined, Done):
            self._end(joined)
            raise SystemExit(1)  # A handler has let the script go on, but it has no study.
        self._joined, self._folder = joined, joined.options.root / joined.study.settings.folder
        with removed_files.after_call(self._folder):
            with self._noting_changes():
                began, done = time.time(), self._run(is_replacement)
            if self.spec.script.has_study and not joined.study.confirmed_folder:
                is_one_of_several = self.spec.script.is_one_of_several
                LastWeights(self._folder).keep(of_each_trial=is_one_of_several, since=began)
            self._end(done)
        return joined.study.is_over

    @contextmanager
    def _noting_changes(self) -> Iterator[None]:
        options = self._joined.options
        before = self.spec.script.code if options.target == NO_FILE else None
        try:
            yield
        finally:
            if before and hasattr(self, "_saved") and (after := with_code(self.spec, options).code):
                _as_left.update({n: after.data[n] for n in changed_data(after.data, before.data)})
                self._saved.end_call()

    def _run(self, is_replacement: bool) -> Done:
        study = self._joined.study
        self._storage = reopen(self._joined.url, study.key, study.directions)
        with closing(self._storage), _random_state_kept(), ExitStack() as cleanup:
            self._study = self.spec.bind(study.key.name, self._storage, self._folder)
            message: object
            try:
                self._prepare()
                message = messages.Loaded() if is_replacement else self._start_workers(cleanup)
            except (UsageError, StorageError) as error:
                message = FatalError(str(error))
            self._connection = CallerConnection(self.channel, self._show)
            cleanup.callback(self._connection.restore_signals)
            self.channel.send(message)
            done = self._serve()
        if self.leader:
            self.leader.go_on_alone()
        return done

    def save_variables(self, number: int) -> None:
        self._saved.save(number)
        self._saved.note_output_paths()

    def are_variables_saved(self) -> bool:
        return not self._saved.unsavable

    def after_trial(self, trial_id: int, error: BaseException | None) -> bool:
        self._error = self._error or error
        if self.spec.callbacks and not self._error:
            self._call_back(storage_of(self._study).get_trial(trial_id))
        if self._error:
            self.channel.send(Served(raises=True))
        return bool(self._error or self._is_stopped)

    def _prepare(self) -> None:
        spec, joined = self.spec, self._joined
        self._study.sampler, self._study.pruner = workers.choose_sampler(spec, joined)
        keep_last_weights(joined.options)
        LastWeights(self._folder).put_back()
        self._saved = restore_variables(spec, joined.options, joined.study.call)
        self._variables = TrialVariables(spec.roots)
        self._writers = open_writers()
        flush_all(self._writers)  # A header in a buffer would land after the trials' rows.

    @cached_property
    def _files_of_callbacks(self) -> FileWatcher:
        watcher = FileWatcher(self._folder, -1, strings_in(self._saved.first), self._writers)
        watcher.keeps_originals = False
        return watcher

    def _start_workers(self, cleanup: ExitStack) -> Ready:
        """Start a fork server, unless this process is to run the trials."""
        spec, options, count = self.spec, self._joined.options, self._joined.workers
        if self._joined.study.is_over:
            return Ready()
        shared = None if options.independent else self._variables.connection()
        if shared or (self.leader and count == 1):
            return Ready(in_caller=True, why_alone=shared, is_dependent=bool(shared))
        ready = Ready(
            may_change_variables=bool(spec.has_callbacks or spec.escaping)
            or self._variables.may_be_changed()
        )
        if self.leader:
            workers.keep_open_files(self._folder)
            return replace(ready, repeats_set_up=True)
        # One worker is this process, where that is closest to python and a crash loses nothing.
        is_alone = count == 1 and options.nproc_per_trial == 1 and not options.isolate
        if is_alone and self.can_restart and spec.script.has_study:
            return Ready(in_caller=True)
        self._storage.close()
        server, obstacle = ForkServer(self.requests), workers.obstacle_to_forking()
        if obstacle is None:
            workers.fork(server, spec, self._variables, self._writers, self.channel)
        elif is_alone or (unsendable := workers.send(server, spec)):
            server.retire()
            why = None if is_alone else f"{obstacle}, and {unsendable}"
            return Ready(in_caller=True, why_alone=why)
        else:
            ready = replace(ready, why_alone=f"{obstacle}, and they fail in fresh processes")
        self._server = server
        cleanup.callback(workers.retire, server)
        return ready

    def _serve(self) -> Done:
        while not isinstance(order := self._connection.next_order(1.0), Done):
            try:
                match order:
                    case messages.Assignment():
                        self._work(order)
                    case messages.Merge(number, data):
                        self._variables.merge(number, data)
                        self.save_variables(number)
                        self.channel.send(Served())
                    case messages.CallBack(trial_id, escaping):
                        self._serve_callbacks(trial_id, escaping)
                    case None if self._server and self._server.has_ended():
                        self._server = None
                        raise UsageError("The process that starts the workers has died.")
                    case None:
                        self._saved.note_output_paths()
            except Exception as error:
                self.channel.send(FatalError(f"{error}" or repr(error)))
                self.channel.send(Served())
        self._catch_up()
        return order

    def _serve_callbacks(self, trial_id: int, escaping: tuple[int, bytes, str] | None) -> None:
        spec = self.spec
        self._variables.forget_changes()
        self._error = self._error or (spec.unpack(*escaping) if escaping else None)
        if not self._error:
            self._call_back(self._storage.get_trial(trial_id))
        dependence = self._variables.changes(by_callbacks=True).dependence
        if (chosen := (self._study.sampler, self._study.pruner)) != (spec.sampler, spec.pruner):
            spec.sampler, spec.pruner = chosen
            dependence = "a callback replaces the study's sampler or pruner"
        # The script may pair their items, and only the trials' own can be put in order afterwards.
        growing = self._saved.growing(but=self._variables.caches)
        if len(set(map(self._variables.is_only_filled, growing))) > 1:
            dependence = dependence or "they fill one list or dict, and a callback fills another"
        dependence = None if self._joined.options.independent else dependence
        is_over = bool(self._error or self._is_stopped)
        self.channel.send(Served(dependence=dependence, is_over=is_over, raises=bool(self._error)))

    def _call_back(self, trial: FrozenTrial) -> None:
        # On a terminal, a print of their own would break into the live view.
        printed = io.StringIO() if sys.stdout is sys.__stdout__ and os.isatty(1) else None
        set_stopped(self._study, False)
        if self.spec.script.storage and (file := sqlite_file(self._joined.url)):
            write_log_into(file)  # A callback may copy that file as a backup.
        try:
            with (
                redirect_stdout(printed) if printed else nullcontext(),
                self._files_of_callbacks.watching(None, self._folder),
            ):
                for callback in self.spec.callbacks:
                    callback(self._study, trial)
        except BaseException as error:
            self._error = error
        output.flush()
        if printed and printed.getvalue():
            self.channel.send(messages.Notice(printed.getvalue(), is_once=False))
        self.save_variables(trial.number)
        if is_stopped(self._study):
            self._is_stopped, key = True, self._joined.study.key
            database_of(self._storage).write(
                lambda session: runners.request_stop(session, key, runners.Stop.STUDY),
                timeout=TIMEOUT_SECONDS,
            )

    def _work(self, assignment: messages.Assignment) -> None:
        self._catch_up()
        self._server, writers = None, open_writers() if self._server else self._writers
        with _on_devices(assignment.environment), ExitStack() as cleanup:
            leader = self.leader
            if leader is None and assignment.options.nproc_per_trial > 1:
                leader = cleanup.enter_context(
                    workers.forked_ranks(self.spec, assignment.options, self.channel)
                )
            work(
                self._connection,
                lambda: Worker(
                    self._connection, assignment, self.spec, self._variables, writers, leader, self
                ),
            )
        self.spec.bind(self._study.study_name, self._storage, self._folder)

    def _catch_up(self) -> None:
        """Take in what the workers have left: the order of appends, and the ends of open files."""
        if self._server:  # What an interrupted trial has changed here must not be saved.
            self._variables.end_merging()
            self._saved.save()
            workers.seek_to_ends()
        if self._server or not self._connection.interrupted:
            self._saved.sort(self._variables.is_only_filled)
            self._variables.forget_changes()
        self._saved.note_output_paths()
        rebind(self._study, self._study.study_name, self._storage)  # `stop` is allowed no more.

    def _show(self, call: messages.Show) -> None:
        if self._display is None:
            progress = "progress" not in self._joined.options.switched_off
            self._display = open_display(sys.stderr, progress=progress).__enter__()
        getattr(self._display, call.method)(*call.args, **call.kwargs)

    def _end(self, done: Done) -> None:
        """Return, raise or exit, as the script would under python."""
        if self._error and done.goes_on:
            raise self._error
        if done.error and not self.can_restart:
            raise done.error
        if not done.goes_on and self.can_restart:
            workers.wait_for_threads()
            exit_process(0)
        handler = signal.getsignal(done.signal) if done.signal else None
        if callable(handler) and handler is not signal.default_int_handler and self.spec.study:
            set_stopped(self.spec.study, False)  # The script's handler may call `study.stop()`.
            handler(done.signal or 0, inspect.currentframe())
        elif done.signal == signal.SIGINT:
            raise KeyboardInterrupt
        elif done.signal or done.error or done.is_cut_short:
            raise SystemExit(128 + done.signal if done.signal else int(bool(done.error)))


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """The rest of the script draws the same, wherever the trials have run, and after a resume."""
    torch = sys.modules.get("torch")
    states = random.getstate(), numpy.random.get_state(), torch and torch.get_rng_state()
    on_gpus = torch and torch.cuda.is_initialized() and torch.cuda.get_rng_state_all()
    own = copy.deepcopy(vars(entropy))
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
        if torch and entropy.seed != own["seed"]:  # A trial has run here, and has seeded CUDA too.
            torch.cuda.manual_seed_all(torch.initial_seed())  # In case CUDA had not started.
            torch.cuda.set_rng_state_all(on_gpus or ())
        vars(entropy).update(own)


@contextmanager
def _on_devices(environment: Mapping[str, str]) -> Iterator[None]:
    """Unless CUDA has started, and so has chosen already."""
    names = (*VARIABLES, "CUDA_DEVICE_ORDER")
    given = (
        {} if workers.has_started_cuda() else {n: v for n, v in environment.items() if n in names}
    )
    before = {name: os.environ.get(name) for name in given}
    os.environ.update(given)
    try:
        yield
    finally:
        for name, value in before.items() if not workers.has_started_cuda() else ():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
