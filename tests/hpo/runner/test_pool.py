"""The pool with real workers and a real database, in this process."""

import os
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
from optuna.trial import TrialState

from trialyard.hpo.runner.heartbeat import HeartbeatThread
from trialyard.hpo.runner.pool import StopReason, WorkerPool
from trialyard.hpo.runner.process import WorkerProcess
from trialyard.hpo.runner.signals import Signals
from trialyard.hpo.runner.slot import Slot
from trialyard.hpo.study.config import RunnerConfig, ScriptSettings, Target
from trialyard.hpo.study.join import join
from trialyard.hpo.worker.messages import Assignment, Launch
from trialyard.storage import Storage
from trialyard.storage.queue import runners


@contextmanager
def pool_of(folder, body, **given):
    (folder / "tune.py").write_text(f"import os, time\ndef objective(trial):\n    {body}\n")
    target = Target(file=folder / "tune.py")
    options = RunnerConfig(target=target, root=folder / "runs", directions=("minimize",), **given)
    database, study = join(options, ScriptSettings())
    runner, display, started = runners.Runner(lease_seconds=60), mock.Mock(), []
    database.write(lambda session: runners.write_heartbeat(session, study.key, runner))

    def start(slot):
        started.append(WorkerProcess(Launch(options=options, console=(1, 2)), {}))
        return started[-1]

    with Signals() as signals:
        heartbeat = HeartbeatThread(database, study.key, runner, options.root, signals.wake)
        where = {"url": database.url, "study": study, "runner": runner.id}
        slots = [Slot(0, "cpu", display)]
        pool = WorkerPool(
            slots,
            start=start,
            assignment=Assignment(**where, worker=0, is_first=False),
            options=options,
            heartbeat=heartbeat,
            signals=signals,
            display=display,
        )
        pool.started = started
        pool.states = lambda: [t.state for t in Storage(database.url).get_all_trials(1)]
        try:
            yield pool
        finally:
            if slots[0].process:
                slots[0].process.close()
            heartbeat.close()
            assert heartbeat.closed(60)


def test_a_worker_that_dies_is_replaced_and_its_trial_is_run_again(tmp_path):
    mark = repr(str(tmp_path / "died"))
    die_once = f"os.path.exists({mark}) or (open({mark}, 'w'), os._exit(3))"
    with pool_of(tmp_path, f"{die_once}; return 0", trials=2) as pool:
        pool.run()
        assert (pool.stop_reason, len(pool.started)) == (StopReason.FINISHED, 2)
        assert pool.states() == [TrialState.COMPLETE] * 2


def test_it_stops_after_exactly_so_many_failures(tmp_path):
    with pool_of(tmp_path, "1 / 0", trials=9, max_failures=2) as pool:
        pool.run()
        assert (pool.stop_reason, pool.states()) == (StopReason.BROKEN, [TrialState.FAIL] * 2)
        assert "ZeroDivisionError" in pool.error_text


@pytest.mark.parametrize(("grace", "state"), [(1.0, "WAITING"), (200.0, "COMPLETE")])
def test_after_a_signal_a_busy_trial_has_its_grace_and_no_more(tmp_path, grace, state):
    # It never looks up, and needs longer than the default grace allows.
    body = f"os.kill({os.getpid()}, {int(signal.SIGTERM)}); time.sleep(6); return 0"
    with pool_of(tmp_path, body, trials=2, grace=grace) as pool:
        pool.run()
    assert (pool.stop_reason, pool.states()) == (StopReason.STOPPED, [TrialState[state]])
