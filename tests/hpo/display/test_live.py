import io
import os
import pty
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from overviews import busy, ended, study
from tmux import Pane

from trialyard.hpo.display.live import open_display, print_status
from trialyard.storage.snapshots import Counts

TESTS = str(Path(__file__).parents[2] / "support")
NASTY = "\x1b[2J[red]x\x07"
NASTY_AS_TEXT = r"\x1b[2J[red]x\x07"


class Screen(io.StringIO):
    """A stream with a clock that the test turns."""

    def __init__(self, *, terminal):
        super().__init__()
        self.isatty = lambda: terminal
        self.now = 0.0

    def open(self, **options):
        return open_display(self, clock=lambda: self.now, **options)

    def take(self):
        text = self.getvalue()
        self.truncate(self.seek(0))
        return text


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)


def test_a_log_gets_throttled_whole_lines():
    log = Screen(terminal=False)
    with log.open() as display:
        display.update(study(1))
        first = "[W:  0] HPO [ 40.00%] Trial 21 Epoch [  3/ 30] Step [ 12/100] ETA 1m30s\n"
        assert log.take() == first, "trials that had ended before are not announced"
        for step in range(1, 41):
            log.now = step / 4
            display.update(study([busy(0, step=step)]))
        assert log.take().count("\n") == 2


def test_a_log_gets_one_line_for_each_trial_however_short():
    log, before = Screen(terminal=False), study(1)
    endings = (ended(21, "pruned", reason="behind", epochs_trained=3, worker=0), ended(22))
    after = study(0, recent=before.recent + endings)
    with log.open() as display:
        for overview in (before, after, after):
            display.update(overview)
    assert log.take().splitlines()[1:] == [
        "[W:  0] HPO [ 40.00%] Trial 21 Epoch [  3/ 30] pruned after 1m00s: behind"
        " | best 0.98 (#17)",
        "HPO [ 40.00%] Trial 22 Epoch [ 30/ 30] finished with 0.94 after 1m00s | best 0.98 (#17)",
    ]


def test_a_log_tells_of_each_pause_once_with_the_studys_range():
    log, before = Screen(terminal=False), study(1)
    first = replace(
        ended(19, "pruned", reason="behind", epochs_trained=3, seconds=6.0, worker=0),
        state="waiting",
        outcome="paused",
    )
    second = replace(first, epochs_trained=8, seconds=16.0)
    with log.open() as display:
        for paused in ((), (first,), (first,), (), (second,), (second,)):
            display.update(replace(before, paused=paused))
    lines = [line.split(" | ") for line in log.take().splitlines()[1:]]
    assert [trial for trial, _ in lines] == [
        "[W:  0] HPO [ 40.00%] Trial 19 Epoch [  3/ 30] paused after 6s: behind",
        "[W:  0] HPO [ 40.00%] Trial 19 Epoch [  8/ 30] paused after 16s: behind",
    ]
    assert all(re.fullmatch(r"best 0.98 \(#17\), study ETA \w+-\w+", rest) for _, rest in lines)


def test_a_log_owns_up_to_trials_that_it_never_saw():
    log = Screen(terminal=False)
    with log.open() as display:
        display.update(study(0, counts=Counts(), recent=()))
        flood = tuple(map(ended, range(20, 70)))
        display.update(study(0, counts=Counts(complete=70), recent=flood))
    assert log.take().startswith("20 more trials ended")


def test_the_table_is_drawn_twice_a_second_at_most_and_only_when_it_changed():
    screen = Screen(terminal=True)
    with screen.open() as display:
        for step in range(9):
            screen.now = step / 4
            display.update(study([busy(0, step=step)]))
        assert screen.take().count("digits") == 5
        screen.now += 10
        display.update(study([busy(0, step=8, samples_per_second=12346.0)]))
        assert screen.take() == ""
        display.update(study([busy(0, step=99)]))
    assert "99/100" in screen.take(), "the last state is drawn on the way out"


def test_a_flood_of_output_is_batched_and_none_is_lost():
    screen = Screen(terminal=True)
    with screen.open() as display:
        display.update(study())
        for number in range(1000):
            display.output(1, f"line {number}")
    text = screen.take()
    assert text.count("[W:  1] line") == 1000
    assert text.count("digits") <= 3


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize("progress", [True, False])
def test_an_outage_is_told_once_and_so_is_its_end(terminal, progress):
    screen = Screen(terminal=terminal)
    with screen.open(progress=progress) as display:
        for outage in (None, "refused", "refused", "timed out", None, None):
            screen.now += 1
            display.update(study(), outage=outage)
    text = screen.take()
    assert text.count("is unreachable; training goes on. refused") == text.count("is back") == 1
    assert ("trying again: timed out" in text) == (terminal and progress)


@pytest.mark.parametrize(("progress", "echoed"), [(True, "[W:  3] 100%|##\n"), (False, "")])
def test_without_progress_only_our_own_notes_are_printed(progress, echoed):
    screen = Screen(terminal=True)
    with screen.open(progress=progress) as display:
        display.say("two\nlines\n")
        display.output(3, "\r 10%|#\r\x1b[32m100%\x1b[0m|##\x1b[A\r")
        if not progress:
            display.update(study())
    assert screen.take() == f"two\nlines\n{echoed}"


def test_in_a_notebook_one_output_is_updated_in_place(monkeypatch):
    ipython = Mock()
    monkeypatch.setitem(sys.modules, "IPython.display", ipython)
    cell = type("OutStream", (Screen,), {"__module__": "ipykernel.iostream"})(terminal=False)
    with cell.open() as display:
        for step in (1, 2, 2, 3):
            cell.now += 1
            display.update(study([busy(0, step=step)]))
        display.output(0, "printed")
    updates = ipython.display.return_value.update.call_args_list
    steps = [re.search(r"(\d)/100", call.args[0]["text/plain"])[1] for call in updates]
    assert (ipython.display.call_count, steps) == (1, ["1", "2", "3"])
    assert cell.take().strip() == "[W:  0] printed"


def test_a_logs_line_names_the_fold():
    log = Screen(terminal=False)
    with log.open() as display:
        display.update(study([busy(0, fold=2, folds=5)]))
    assert "Trial 21 Fold 2/5 Epoch [  3/ 30]" in log.take()


@pytest.mark.parametrize("terminal", [True, False])
def test_escape_codes_and_markup_are_shown_as_text(terminal):
    screen = Screen(terminal=terminal)
    failure = ended(30, "failed", reason=NASTY)
    overview = study(study=NASTY, best=(ended(1, params={"p": NASTY}),), recent=(failure,))
    with screen.open() as display:
        display.update(replace(overview, recent=()))
        display.update(overview)
        display.say(NASTY)
        display.output(0, "\x1b]0;title\x07")
    text = screen.take()
    assert text.count(NASTY_AS_TEXT) >= (4 if terminal else 2)
    assert not any(code in text for code in ("\x1b[2J", "\x07", "\x1b]"))
    print_status(overview, screen)
    assert screen.take().count(NASTY_AS_TEXT) == 3


@pytest.mark.parametrize(
    ("variable", "value", "colour", "table"),
    [("TERM", "xterm", True, True), ("NO_COLOR", "1", False, True), ("TERM", "dumb", False, False)],
)
def test_the_terminals_limits_are_respected(monkeypatch, variable, value, colour, table):
    monkeypatch.setenv(variable, value)
    screen = Screen(terminal=True)
    with screen.open() as display:
        display.update(study())
    text = screen.take()
    assert ("\x1b[0m" in text, "\x1b" in text, "digits" in text) == (colour, table, table)


def test_status_in_a_pipe_lists_every_worker_with_its_job_in_any_encoding():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    workers = [busy(id, job=f"8123_{id}", host="a-long-host-name-07") for id in range(64)]
    print_status(study(workers, study="é"), stream)
    lines = stream.buffer.getvalue().decode().splitlines()
    assert lines[0].startswith(r"\xe9  ####")
    rows = [line.split()[:3] for line in lines[5:69]]
    assert rows == [[str(id), "a-long-host-name-07", f"8123_{id}"] for id in range(64)]


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_losing_the_reader_changes_nothing(connect):
    code = """if True:
        import sys, overviews
        from trialyard.hpo.display.live import open_display
        with open_display(sys.stderr) as display:
            input("open\\n")
            display.update(overviews.study())
            display.say("anyone?")
    """
    reader, writer = connect()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    with subprocess.Popen([sys.executable, "-c", code], cwd=TESTS, **pipes) as child:
        assert child.stdout.readline() == b"open\n"
        os.close(writer)
        os.close(reader)
        child.communicate(b"\n")
    assert child.returncode == 0


@pytest.mark.slow
def test_in_a_real_terminal_one_table_stays_below_the_output_through_a_resize():
    code = """if True:
        import itertools, sys, time, overviews
        from trialyard.hpo.display.live import open_display
        with open_display(sys.stderr) as display:
            for tick in itertools.count():
                display.update(overviews.study([overviews.busy(0, step=tick)] * (1 + tick % 3)))
                if tick < 40:
                    display.output(0, f"line {tick} " + "x" * 30 * (tick % 4))
                time.sleep(0.02)
    """
    with Pane([sys.executable, "-c", code], cwd=TESTS, columns=100, rows=40) as pane:
        pane.wait_for("line 39 ")
        pane.resize(60, 40)
        pane.wait_for("…")
        pane.press("C-c")
        pane.wait_for("exit status")
        text = pane.text("-J")
        assert pane.state("cursor_flag") == "1"
    above, _ = text.split("digits")
    expected = [f"[W:  0] line {tick} {'x' * 30 * (tick % 4)}".strip() for tick in range(40)]
    assert [line.strip() for line in above.splitlines()] == expected
