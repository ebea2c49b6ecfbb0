import io
import os
import pty
import re
import subprocess
import sys
import termios
import threading
from contextlib import suppress

import optuna
import pytest
from training import play, quick_fit

from trialyard.observers import Progress, ProgressView


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_line(capsys):
    progress = Progress(worker=2, trial=21, epoch=3, epochs=30, step=12, steps=100, eta_seconds=90)
    ProgressView().on_step(progress)
    assert capsys.readouterr() == (
        "",
        "[W:  2] Trial 21 Epoch [  3/ 30] Step [ 12/100] ETA 1m30s\n",
    )


def test_a_log_gets_few_whole_lines_and_some_for_each_trial(capsys):
    view = ProgressView(every_n_secs=1e6)
    options = {"observers": [view], "monitor": "\x1b[2J[red]"}
    optuna.create_study().optimize(lambda t: play(t, [2, 1] * 20, **options).best, n_trials=2)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Trial")]
    assert len(lines) == 4
    assert lines[3] == r"Trial 1 Epoch [ 40/ 40] finished (best \x1b[2J[red] 1)"


@pytest.mark.parametrize(
    ("metrics", "shown"), [(None, set()), ("batch", {"loss"}), ("epoch", {"loss", "val_loss"})]
)
def test_which_metrics_show(metrics, shown):
    file = io.StringIO()
    quick_fit(observers=[ProgressView(every_n_steps=2, metrics=metrics, file=file)])
    assert set(re.findall(r"(\w+)=", file.getvalue())) == shown
    assert file.getvalue().count("Step [  1/  3]") == 1


def test_a_notebook_redraws_one_line():
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    quick_fit(observers=[ProgressView(every_n_steps=1, file=cell)])
    assert cell.getvalue().count("\n") == 1
    assert cell.getvalue().count("\r") > 9
    assert "\x1b" not in cell.getvalue()


def test_a_terminal_is_drawn_on_and_left_usable_and_stdout_stays_in_its_pipe():
    script = """
import trialyard
view = trialyard.observers.ProgressView(every_n_steps=1)
with trialyard.observe(None, epochs=5, patience=4, direction="minimize", observers=[view]) as run:
    for epoch in run.epochs():
        list(run.steps(range(2)))
        print("result", epoch)
        run.report([3, 1, 2][epoch - 1] if epoch < 4 else 1 / 0)
"""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 30))
    env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    env |= {"TERM": "xterm", "NO_COLOR": "1", "PYTHONUTF8": "1"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": theirs}
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):  # Linux's way to say that the other end has closed.
            while chunk := os.read(ours, 4096):
                drawn += chunk
        os.close(ours)
        assert process.stdout.read().count(b"result") == 4
    screen = drawn.decode()
    assert "█▁▅  best 1  patience 1/4" in screen
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l")
    assert "Epoch [  3/  5] error (best val_loss 1)" in screen


def test_a_step_and_an_epoch_that_end_together_print_one_line(capsys):
    quick_fit(None, observers=[ProgressView(every_n_steps=1)])
    lines = [line.partition(" ETA")[0] for line in capsys.readouterr().err.splitlines()]
    assert len(lines) == len(set(lines)) > 2


def test_trials_in_threads_print_whole_lines_with_their_own_metrics():
    both = threading.Barrier(2, timeout=60)

    class Pieces(io.StringIO):
        def write(self, text):
            pieces.append(text)

    pieces, view = [], ProgressView(every_n_steps=1, metrics="batch", file=Pieces())

    def train(number):
        progress = Progress(trial=number, epoch=1, epochs=1, metrics={f"of{number}": 1.0})
        for hook in (view.on_start, view.on_step, view.on_end):
            hook(progress)
            both.wait()

    threads = [threading.Thread(target=train, args=[number]) for number in (0, 1)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert len(pieces) == 4
    assert all(re.fullmatch(r"Trial (\d) .*of\1.*\n", piece) for piece in pieces), pieces
