import sys
from contextlib import closing

import pytest

from trialyard.trials.command.program import Program

# It writes its second line in two pieces, as an unbuffered print does.
SCRIPT = """
import os, signal, time
os.write(1, b"epoch 1\\nepoch 2")
while not os.path.exists("go"):
    time.sleep(0.01)
os.write(1, b" goes on\\n")
signal.pause()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs splice")
@pytest.mark.parametrize(
    ("marks", "saved"), [(0, "epoch 1\nepoch 2 goes on\n"), (1, "epoch 2 goes on\n"), (2, "")]
)
def test_lines_that_were_read_but_not_recorded_are_saved(tmp_path, marks, saved):
    unread = tmp_path / "unread"
    with closing(Program([sys.executable, "-c", SCRIPT], tmp_path, tmp_path, unread)) as program:
        for number, line in enumerate(["epoch 1\n", "epoch 2 goes on\n"]):
            while not (text := program.read(10)):
                assert not program.has_ended
            assert text == line
            if number < marks:
                program.mark_recorded()
            (tmp_path / "go").touch()
    assert (unread.read_text().rstrip() if unread.exists() else "") == saved.rstrip()
