"""A stopped terminal or a full pipe holds up neither the study nor its end."""

import os
import signal
import subprocess

import pytest
from objectives import HOLD, QUICK
from optuna.trial import TrialState
from yard import COMMAND, wait_until

from trialyard.hpo.display.terminal import MAX_BYTES, NonBlockingWriter, Terminal

TALKATIVE = (
    HOLD
    + """
def objective(trial):
    print(*["x" * 99] * 80, sep="\\n")
    hold(trial.number, lambda: trial.set_user_attr("alive", True))
    return 0
"""
)


def test_workers_are_replaced_and_signals_obeyed_while_the_pipe_is_full(yard):
    yard.write("tune.py", TALKATIVE)
    os.mkfifo(yard.dir / "pipe")
    unread = os.open(yard.dir / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    yard.hold("40")
    piped = ["sh", "-c", 'exec "$@" 2>pipe', "sh", *COMMAND]
    run = yard.start("run", "tune.py", "--direction", "minimize", program=piped)
    first = yard.held("40")
    yard.hold("40")
    first.kill()
    assert yard.held("40").pid != first.pid
    run.send_signal(signal.SIGTERM)
    run.finish(143)
    assert yard.trials()[40].state == TrialState.WAITING
    assert b"[W:  0] xxx" in os.read(unread, 2**16)
    os.close(unread)


def test_lines_beyond_the_backlog_give_way_to_a_mark():
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    seen = bytearray()

    def has_read(end):
        try:
            seen.extend(os.read(reading, 2**16))
        except BlockingIOError:
            return False
        return seen.endswith(end)

    with (
        os.fdopen(writing, "w") as stream,
        NonBlockingWriter(stream, hurried=lambda: False) as spool,
    ):
        terminal = Terminal(spool)
        for line in ("a" * 2 * MAX_BYTES, "lost", "lost too"):
            terminal.write_lines([line])
        wait_until(lambda: has_read(b"a\n"))
        spool.__exit__()
        terminal.write_lines(["again"])
        wait_until(lambda: has_read(b"again\n"))
    os.close(reading)
    assert seen.lstrip(b"a") == b"\n[...]\nagain\n"


STUDY = """
import optuna
optuna.create_study().optimize(lambda trial: trial.suggest_float("x", 0, 1), 2)
print("after")
"""


def test_a_signal_is_obeyed_while_the_summary_waits_for_a_reader(yard):
    yard.write("tune.py", QUICK)
    os.mkfifo(yard.dir / "pipe")
    full = os.open(yard.dir / "pipe", os.O_RDWR | os.O_NONBLOCK)
    os.write(full, b"x" * MAX_BYTES)
    piped = ["sh", "-c", 'exec "$@" >pipe', "sh", *COMMAND]
    run = yard.start("run", "tune.py", "--direction", "minimize", "--trials", 1, program=piped)
    wait_until(lambda: "HPO [100.00%]" in run.err)
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(2)
    run.send_signal(signal.SIGTERM)
    run.finish(143)
    os.close(full)


@pytest.mark.parametrize("stderr", ["2>&-", "2> >(:)"])
def test_the_code_after_optimize_runs_though_stderr_is_closed(yard, stderr):
    yard.write("tune.py", STUDY)
    closed = ["bash", "-c", f'exec "$@" {stderr}', "bash", *COMMAND]
    assert yard("run", "tune.py", "--no-progress", program=closed).out == "after\n"
    assert len(yard.trials()) == 2
