"""A stopped terminal or a full pipe holds up neither the study nor its end."""

import os
import signal

from objectives import HOLD
from optuna.trial import TrialState
from yard import COMMAND, wait_until

from trialyard.hpo.screen.spool import MAX_BYTES, Spool
from trialyard.hpo.screen.terminal import Terminal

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

    with os.fdopen(writing, "w") as stream, Spool(stream, hurried=lambda: False) as spool:
        terminal = Terminal(spool)
        for line in ("a" * 2 * MAX_BYTES, "lost", "lost too"):
            terminal.write_lines([line])
        wait_until(lambda: has_read(b"a\n"))
        spool.__exit__()
        terminal.write_lines(["again"])
        wait_until(lambda: has_read(b"again\n"))
    os.close(reading)
    assert seen.lstrip(b"a") == b"\n[...]\nagain\n"
