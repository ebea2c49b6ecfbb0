"""A worker, from its start to its exit. Only a supervisor runs this."""

from __future__ import annotations

import faulthandler
import gc
import os
import sys
from functools import partial

from ...storage.errors import StorageError
from ..errors import Refused
from ..messages import Assignment, GaveUp, Launch, Leave, Loaded
from .choices import Choices
from .link import Link
from .loop import Worker
from .script import ScriptError, run_file, user_traceback
from .takeover import Job

_USUAL_GC = gc.get_threshold()
# Collecting seldom while the script imports torch takes a fifth off that time.
_LOADING_GC = (100_000, *_USUAL_GC[1:])


def main() -> None:
    gc.set_threshold(*_LOADING_GC)
    link = Link(int(sys.argv[1]), supervisor=int(sys.argv[2]))
    launch = link.expect(Launch)
    for descriptor in launch.console:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(2)
    options = launch.options
    try:
        run_file(options.target, options.arguments, partial(_work, link, launch))
    except (Refused, ScriptError) as error:
        link.exit(GaveUp(str(error)))


def _work(link: Link, launch: Launch, job: Job | Refused) -> None:
    """Returns only in the one worker that is to go on with the script."""
    if gc.get_threshold() == _LOADING_GC:
        gc.set_threshold(*_USUAL_GC)
    if isinstance(job, Refused):
        link.exit(GaveUp(str(job)))
    try:
        choices = Choices(launch.options, job)
        link.send(Loaded(job.declare(storage_given=bool(launch.options.storage))))
        worker = Worker(link, launch.options, link.expect(Assignment), job, choices)
        worker.run()
        if not link.expect(Leave).epilogue:
            link.exit()
        worker.hand_back()
    except (Refused, ScriptError, StorageError) as error:
        link.exit(GaveUp(str(error)))
    except Exception as error:
        # After a signal, torch may tell of its loader workers' deaths at any line.
        link.exit(None if link.interrupted else GaveUp(user_traceback(error)))
    link.restore_signals()
    os.dup2(launch.console[0], 1)
    os.dup2(launch.console[1], 2)


if __name__ == "__main__":
    main()
