"""Runners that freeze, and trials that are taken from their workers."""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import optuna
import psutil
import pytest
import servers
import torch
from objectives import HOLD, PLAIN, TRAINING
from optuna.trial import TrialState
from yard import Yard, require, wait_until

RUN = ("run", "tune.py", "--direction", "minimize")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_runner_frozen_past_its_lease_changes_nothing_when_it_wakes(any_yard):
    yard = any_yard
    yard.write("tune.py", TRAINING.replace("hold(f", "os.environ.get('FROZEN') and hold(f"))
    yard.hold("0-2")
    flags = ("--trials", 1, "--seed", 3)
    frozen = yard.start(*RUN, *flags, "--lease-timeout", 1, env={"FROZEN": "1"})
    worker = yard.held("0-2")
    # The test's own mark is a write of the trial, which the worker notes just afterwards.
    (journal,) = yard.dir.glob("runs/*/trial-0000/undo/written-files.jsonl")
    wait_until(lambda: journal.read_text().count("at-0-2") == 2)
    worker.suspend()
    freeze_between_transactions(yard, frozen)
    assert "Traceback" not in yard(*RUN).err
    (trial,) = yard.trials()
    assert (trial.state, trial.user_attrs["yard:worker"]) == (TrialState.COMPLETE, 1)
    on_disk = files(yard.folder(trial))
    yard.release("0-2")
    worker.resume()  # Before its supervisor, so that nobody can warn it.
    wait_until(lambda: "output.log" not in str(Path(f"/proc/{worker.pid}/fd/1").readlink()))
    frozen.send_signal(signal.SIGCONT)
    assert "Traceback" not in frozen.finish().err
    assert yard.trials() == [trial]
    assert files(yard.folder(trial)) == on_disk
    assert "model" in torch.load(yard.json("best")["checkpoint"])


def freeze_between_transactions(yard, run):
    """On SQLite, a process that froze inside a transaction would keep its lock."""
    storage = yard.study()._storage
    storage._write(lambda session: run.send_signal(signal.SIGSTOP) or wait_stopped(run))


def wait_stopped(run):
    wait_until(lambda: psutil.Process(run.pid).status() == "stopped")


@pytest.mark.parametrize("looks_up", [True, False])
def test_a_trial_failed_from_the_dashboard_is_dropped_for_the_next(yard, looks_up):
    yard.write("tune.py", PLAIN)
    yard.hold("0-2")
    run = yard.start(*RUN, "--trials", 2)
    yard.held("0-2")
    optuna.load_study(study_name="tune", storage=yard.url).tell(0, state=TrialState.FAIL)
    if looks_up:
        yard.release("0-2")
    assert "Traceback" not in run.finish().err
    trials = yard.trials()
    assert [t.state.name for t in trials] == ["FAIL", "COMPLETE", "COMPLETE"]
    assert list(trials[0].intermediate_values) == [1]


FREEZER = """
import os, signal, sys
from trialyard.storage import Storage
from trialyard.storage.rows import study_rows

def freeze(session):
    study_rows.name_of(session, study_rows.find(session, "tune"), lock=True)
    os.kill(os.getpid(), signal.SIGSTOP)

Storage(os.environ["TRIALYARD_STORAGE"])._write(freeze)
"""


@pytest.mark.parametrize("kind", servers.SERVER_KINDS)
def test_a_process_frozen_inside_a_transaction_does_not_block_its_peers(tmp_path, server, kind):
    with closing(Yard(tmp_path, server(kind).new_database())) as yard:
        yard.write("tune.py", PLAIN)
        yard(*RUN, "--trials", 1)
        freezer = yard.start("-c", FREEZER, program=[sys.executable])
        wait_stopped(freezer)
        yard(*RUN, "--trials", 3)
        assert len(yard.trials()) == 3


WRONG_CLOCK = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME) now->tv_sec += DAYS * 86400;
    return result;
}
"""


def wrong_clock(folder, days):
    library = folder / f"clock{days}.so"
    build = ["cc", "-shared", "-fPIC", f"-DDAYS={days}", "-x", "c", "-", "-o", library]
    subprocess.run(build, input=WRONG_CLOCK, text=True, check=True)
    return str(library)


def test_wrong_clocks_and_time_zones_do_not_matter(tmp_path, server):
    require(shutil.which("cc"), "a C compiler")
    with closing(Yard(tmp_path, server("postgres").new_database())) as yard:
        yard.write("tune.py", PLAIN)
        runners = []
        for number, (days, zone) in enumerate([(-3, "JST-9"), (3, "PET5")]):
            yard.hold(f"{number}-2")
            env = {"TZ": zone, "LD_PRELOAD": wrong_clock(tmp_path, days)}
            believed = float(yard.python("-c", "import time; print(time.time())", env=env).out)
            assert round((believed - time.time()) / 86400) == days
            command = (*RUN, "--trials", 2, "--lease-timeout", 2)
            runners.append(yard.start(*command, env=env))
            yard.held(f"{number}-2")
        with pytest.raises(AssertionError):  # For longer than a lease, no trial starts again.
            wait_until(lambda: len(yard.ledger()) > 2, seconds=3.5)
        assert len(yard.json("status")["workers"]) == 2
        yard.release("0-2"), yard.release("1-2")
        for runner in runners:
            runner.finish()
        first, second = yard.trials()
        assert len(yard.ledger()) == 8
        assert 0 < (second.datetime_start - first.datetime_start).total_seconds() < 3600


@pytest.mark.parametrize(("kind", "workers"), [("sqlite", 16), ("postgres", 32)])
def test_many_workers_with_short_trials_keep_the_budget_exact(tmp_path, server, kind, workers):
    url = None if kind == "sqlite" else server(kind).new_database()
    with closing(Yard(tmp_path, url)) as yard:
        yard.write("tune.py", PLAIN.replace("    x = ", "    hold('all')\n    x = ", 1))
        yard.hold("all")
        run = yard.start(*RUN, "--trials", 100, "--workers", workers)
        yard.held("all")
        wait_until(lambda: len(yard.trials()) == workers, seconds=500)
        if url:
            name = url.rpartition("/")[2]
            query = f"SELECT count(*) FROM pg_stat_activity WHERE datname = '{name}'"
            # One for each worker, one for the supervisor, and this test's own.
            assert server(kind).execute(query) == [(workers + 2,)]
        yard.release("all")
        err = run.finish().err
        assert [trial.state for trial in yard.trials()] == [TrialState.COMPLETE] * 100
        assert len(yard.ledger()) == 400
        assert not any(word in err for word in ("Traceback", "Error", "died", "no longer"))


def test_a_study_deleted_under_its_runner_ends_it_with_a_message(yard):
    yard.write("tune.py", HOLD + "def objective(trial): hold('here'); return 0")
    yard.hold("here")
    run = yard.start(*RUN)
    yard.held("here")
    optuna.delete_study(study_name="tune", storage=yard.url)
    yard.release("here")
    assert "was deleted" in run.finish(1).err
    assert "Traceback" not in run.err
