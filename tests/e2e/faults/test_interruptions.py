"""Signals and kills: the trial goes back to the queue, and ends as if nothing had happened."""

import csv
import os
import pty
import signal
import termios
import threading
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from objectives import HOLD, PLAIN, TRAINING, story
from optuna.trial import TrialState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from yard import COMMAND, is_gone, wait_until

RUN = ("run", "tune.py", "--direction", "minimize")


def all_gone(processes):
    return all(map(is_gone, processes))


def test_a_study_hit_by_sigkill_sigterm_and_ctrl_c_ends_bit_for_bit_the_same(yard):
    yard.write("tune.py", TRAINING.replace("patience=2", "patience=2, checkpoint_every=1"))
    command = (*RUN, "--trials", 14, "--seed", 3, "--keep-best", "all")
    yard(*command, "--study", "calm")
    calm, epochs = yard.trials("calm"), yard.ledger()
    assert {"plateau", "pruned"} <= {trial.user_attrs["yard:outcome"] for trial in calm}
    (yard.dir / "ledger").unlink()
    deep = [point for point in epochs if point[1] >= 3]
    points = [deep[0], deep[len(deep) // 2], deep[-1]]
    for point, number in zip(points, (signal.SIGKILL, signal.SIGTERM, signal.SIGINT), strict=True):
        name = "{}-{}".format(*point)
        yard.hold(name)
        run = yard.start(*command, "--study", "rough")
        worker = yard.held(name)
        os.killpg(run.pid, number)
        if number != signal.SIGKILL:
            wait_until(lambda run=run: "Stopping" in run.err)
            yard.release(name)
        run.finish(-number if number == signal.SIGKILL else 128 + number)
        wait_until(lambda worker=worker: is_gone(worker))
        (yard.dir / f"hold-{name}").unlink(missing_ok=True)
    yard(*command, "--study", "rough")
    rough = yard.trials("rough")
    assert story(rough) == story(calm)
    assert Counter(yard.ledger()) - Counter(epochs) <= Counter(points)
    for trial in rough:
        whole = list(trial.intermediate_values)
        with (yard.folder(trial) / "epochs.csv").open() as file:
            assert [int(row["epoch"]) for row in csv.DictReader(file)] == whole
        events = EventAccumulator(str(yard.folder(trial))).Reload()
        assert [event.step for event in events.Scalars("loss/train")] == whole


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_every_process_with_loader_workers_requeues_the_trial(yard, number):
    yard.write("tune.py", TRAINING)
    yard.hold("0-2")
    run = yard.start(*RUN, "--trials", 1, env={"LOADER_WORKERS": "2"})
    worker = yard.held("0-2")
    everyone = [psutil.Process(run.pid), *worker.children(), worker]
    assert len(everyone) == 4
    for process in everyone:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    yard.release("0-2")
    run.finish(128 + number)
    assert [trial.state for trial in yard.trials()] == [TrialState.WAITING]
    wait_until(lambda: all_gone(everyone))
    assert "Traceback" not in run.err


DEAF = (
    HOLD
    + """
import ctypes, subprocess

def objective(trial):
    subprocess.Popen(["sleep", "1000"])
    hold("deaf", lambda: ctypes.PyDLL(None).sleep(1000))
"""
)


@pytest.mark.parametrize("how", ["stop --now", "Ctrl-C twice"])
def test_an_objective_that_never_looks_up_is_stopped_all_the_same(yard, how):
    yard.write("tune.py", DEAF)
    yard.hold("deaf")
    run = yard.start(*RUN, "--grace", 100 if "twice" in how else 1)
    yard.held("deaf")
    everyone = run.descendants()
    if how == "stop --now":
        yard("stop", "--now")
    else:
        run.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in run.err)
        run.send_signal(signal.SIGINT)
    run.finish(0 if how == "stop --now" else 130)
    assert [trial.state for trial in yard.trials()] == [TrialState.WAITING]
    wait_until(lambda: all_gone(everyone))


def test_killing_the_supervisor_leaves_no_worker_and_its_successor_takes_over_at_once(yard):
    deaf = "import ctypes\ndeaf = lambda: ctypes.PyDLL(None).sleep(1000)\n"
    yard.write("tune.py", PLAIN.replace('{epoch}")', '{epoch}", deaf)') + deaf)
    yard.hold("0-3")
    run = yard.start(*RUN, "--trials", 1, "--sampler", "random", "--lease-timeout", "10h")
    worker = yard.held("0-3")
    (before,) = yard.trials()
    run.kill()
    wait_until(lambda: is_gone(worker))
    assert yard.json("status")["workers"] == []
    yard.release("0-3")
    yard("run", "tune.py")
    (after,) = yard.trials()
    assert (after.params, after.datetime_start) == (before.params, before.datetime_start)
    assert list(after.intermediate_values) == [1, 2, 3, 4]


@pytest.mark.parametrize("instead", ["return 999.0", "raise optuna.TrialPruned"])
def test_an_objective_that_swallows_the_interruption_gets_no_result(yard, instead):
    yard.write(
        "tune.py",
        HOLD
        + f"""
import optuna

def objective(trial):
    try:
        hold("here", lambda: trial.set_user_attr("alive", True))
    except BaseException:
        {instead}
""",
    )
    yard.hold("here")
    run = yard.start(*RUN)
    yard.held("here")
    run.terminate()
    run.finish(143)
    assert [trial.state for trial in yard.trials()] == [TrialState.WAITING]


def test_ctrl_c_while_the_script_loads_leaves_nothing(yard):
    yard.write("tune.py", PLAIN + "hold('import')")
    yard.hold("import")
    run = yard.start(*RUN)
    worker = yard.held("import")
    run.send_signal(signal.SIGINT)
    assert run.finish(130).err == ""
    assert is_gone(worker)
    assert not (yard.dir / "runs").exists()


def test_ctrl_z_and_ctrl_c_on_a_terminal_reach_all_and_leave_it_usable(yard):
    yard.write("tune.py", PLAIN)
    yard.hold("0-2")
    master, terminal = pty.openpty()
    before, screen = termios.tcgetattr(terminal), bytearray()

    def read():
        with suppress(OSError):
            while data := os.read(master, 4096):
                screen.extend(data)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    # A session leader that opens a terminal makes it its own.
    attach = ["sh", "-c", 'exec "$@" <"$0" >"$0" 2>&1', os.ttyname(terminal), *COMMAND]
    run = yard.start(
        *RUN, program=attach, env={"TERM": "xterm"}, start_new_session=True, process_group=None
    )
    worker = yard.held("0-2")
    os.write(master, b"\x1a")
    wait_until(lambda: worker.status() == psutil.Process(run.pid).status() == "stopped")
    run.send_signal(signal.SIGCONT)
    wait_until(lambda: worker.status() != "stopped")
    os.write(master, b"\x03")
    wait_until(lambda: b"Stopping" in screen)
    yard.release("0-2")
    run.finish(130)
    assert termios.tcgetattr(terminal) == before
    os.close(terminal)
    reader.join()
    os.close(master)
    assert screen.rfind(b"\x1b[?25h") >= screen.rfind(b"\x1b[?25l")
    assert is_gone(worker)
    assert [trial.state for trial in yard.trials()] == [TrialState.WAITING]
