"""A worker, from its start to its exit. Only a supervisor runs this."""

from __future__ import annotations

import faulthandler
import gc
import os
import sys
from functools import partial

from ...storage.errors import StorageError
from ..errors import UsageError
from ..ipc.messages import Assignment, FatalError, Launch, Loaded, Shutdown
from ..ranks.leader import Leader, RankFailure
from ..script.loader import ScriptError, run_file, user_traceback
from ..script.spec import ObjectiveSpec
from .hard_exit import await_kill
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
    try:
        run_file(options.target, options.arguments, partial(_work, supervisor, launch, leader))
    except (UsageError, ScriptError) as error:
        supervisor.exit(FatalError(str(error)))


def _work(
    supervisor: SupervisorConnection,
    launch: Launch,
    leader: Leader | None,
    spec: ObjectiveSpec | UsageError,
) -> None:
    """Returns only in the one worker that is to go on with the script."""
    if gc.get_threshold() == _LOADING_GC:
        gc.set_threshold(*_USUAL_GC)
    if isinstance(spec, UsageError):
        supervisor.exit(FatalError(str(spec)))
    try:
        factory = SamplerFactory(launch.options, spec)
        if leader:
            leader.await_loading()
        supervisor.send(Loaded(spec.script_settings(storage_given=bool(launch.options.storage))))
        worker = Worker(
            supervisor, launch.options, supervisor.expect(Assignment), spec, factory, leader
        )
        worker.run()
        if not supervisor.expect(Shutdown).epilogue:
            supervisor.exit()
        if leader:
            leader.close()
        worker.return_study_to_script()
    except (UsageError, ScriptError, StorageError) as error:
        supervisor.exit(FatalError(str(error)))
    except RankFailure:
        await_kill()
    except Exception as error:
        # After a signal, torch may tell of its loader workers' deaths at any line.
        supervisor.exit(None if supervisor.interrupted else FatalError(user_traceback(error)))
    supervisor.restore_signals()
    os.dup2(launch.console[0], 1)
    os.dup2(launch.console[1], 2)


if __name__ == "__main__":
    main()
