"""A worker, from its start to its exit. Only a supervisor runs this."""

from __future__ import annotations

import faulthandler
import gc
import os
import sys
import threading
from dataclasses import dataclass, field, replace

from ...storage.errors import StorageError
from ...trials.command.failures import one_command_for_all_ranks
from ..errors import UsageError
from ..gpus import VARIABLES
from ..ranks.leader import Leader, RankFailure
from ..script.after_optimize import pass_on_ctrl_c, warn_of_later_optimize
from ..script.habits import ScriptHabits
from ..script.loader import ScriptError, run_file, user_traceback
from ..script.setup_files import SetUpFiles
from ..script.spec import ObjectiveSpec
from ..study.config import is_sweep_file
from . import lingering_threads
from .hard_exit import await_kill
from .messages import Assignment, FatalError, Launch, Loaded, Shutdown
from .sampler_factory import SamplerFactory
from .supervisor_connection import SupervisorConnection
from .worker import Worker

_USUAL_GC = gc.get_threshold()
# Collecting seldom while the script imports torch takes a fifth off that time.
_LOADING_GC = (100_000, *_USUAL_GC[1:])


def main() -> None:
    gc.set_threshold(*_LOADING_GC)
    supervisor = SupervisorConnection(int(sys.argv[1]), supervisor=int(sys.argv[2]))
    launch = supervisor.expect(Launch)
    for descriptor in launch.console:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(2)
    options = launch.options
    leader = None
    if options.nproc_per_trial > 1:
        leader = Leader(
            options, lambda ended: None if supervisor.interrupted else supervisor.send(ended)
        )
    setup = SetUpFiles(options, launch.study_folder, launch.first_setup)
    devices = {name: os.environ.get(name) for name in VARIABLES}
    takeover = _Takeover(supervisor, launch, leader, setup, devices)
    try:
        run_file(options.target, options.arguments, takeover)
    except (UsageError, ScriptError) as error:
        supervisor.exit(FatalError(str(error)))
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else int(end.code is not None)
        lingering_threads.exit_despite(takeover.older_threads, code)
        raise
    lingering_threads.exit_despite(takeover.older_threads, 0)


@dataclass
class _Takeover:
    """What the script's ``optimize`` does. It returns only in the worker that is to go on."""

    supervisor: SupervisorConnection
    launch: Launch
    leader: Leader | None
    setup: SetUpFiles
    devices: dict[str, str | None]
    older_threads: set[threading.Thread] = field(default_factory=set)

    def __call__(self, spec: ObjectiveSpec | UsageError) -> None:
        supervisor = self.supervisor
        if gc.get_threshold() == _LOADING_GC:
            gc.set_threshold(*_USUAL_GC)
        if isinstance(spec, UsageError):
            supervisor.exit(FatalError(str(spec)))
        supervisor.remember_scripts_handlers()
        try:
            worker = self._join(spec)
            worker.run()
            if not (shutdown := supervisor.expect(Shutdown)).epilogue:
                supervisor.exit()
            supervisor.waits.interrupted = False
            if self.leader:
                self.leader.go_on_alone()
            worker.return_study_to_script()
        except (UsageError, ScriptError, StorageError) as error:
            supervisor.exit(FatalError(str(error)))
        except RankFailure:
            await_kill()
        except Exception as error:
            # After a signal, torch may tell of its loader workers' deaths at any line.
            supervisor.exit(None if supervisor.interrupted else FatalError(user_traceback(error)))
        supervisor.restore_signals()
        os.dup2(self.launch.console[0], 1)
        os.dup2(self.launch.console[1], 2)
        self.older_threads = lingering_threads.waited_for()
        warn_of_later_optimize()
        if worker.callback_error:
            raise worker.callback_error
        if shutdown.ctrl_c and spec.study:
            pass_on_ctrl_c(spec.study)

    def _join(self, spec: ObjectiveSpec) -> Worker:
        supervisor, options = self.supervisor, self.launch.options
        record = self.setup.finish()
        if self.leader and is_sweep_file(options.target.file):
            raise UsageError(one_command_for_all_ranks(self.leader.size))
        factory = SamplerFactory(options, spec)
        if self.leader:
            self.leader.await_loading()
        supervisor.send(Loaded(spec.script_settings(storage_given=bool(options.storage)), record))
        assignment, habits = supervisor.expect(Assignment), None
        if assignment.study.confirmed_folder is not None:
            spec = replace(spec, callbacks=())  # They are there to steer and record the search.
        if not is_sweep_file(options.target.file):
            folder = options.root / assignment.study.settings.folder
            habits = ScriptHabits(spec, self.setup, folder, self.devices, supervisor.send)
        return Worker(supervisor, options, assignment, spec, factory, self.leader, habits)


if __name__ == "__main__":
    main()
