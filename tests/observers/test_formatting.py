import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.observers.formatting import duration, escape_controls, progress_line


def test_the_line_is_as_documented_and_leaves_out_what_does_not_apply():
    line = progress_line(
        worker=2, percent=40, trial=21, epoch=3, epochs=30, step=12, steps=100, eta_seconds=90
    )
    assert line == "[W:  2] HPO [ 40.00%] Trial 21 Epoch [  3/ 30] Step [ 12/100] ETA 1m30s"
    assert progress_line(worker=0, trial=0, percent=120) == "[W:  0] HPO [100.00%] Trial 0"
    assert progress_line(step=7, metrics={"a\n": 0.123456}) == r"Step [  7] a\n=0.1235"


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        *[(0, "0s"), (0.01, "1s"), (59.6, "1m00s"), (65, "1m05s")],
        *[(3599.9, "1h00m"), (90000, "1d01h"), (math.inf, "?"), (math.nan, "?")],
    ],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_escape_codes_are_spelt_out_and_other_text_is_kept():
    assert (
        escape_controls("\x1b[2J\x9b\u202e\udc80 [b]学习 é") == r"\x1b[2J\x9b\u202e\udc80 [b]学习 é"
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.text())
def test_plain_text_is_one_line_without_control_codes(text):
    shown = escape_controls(text)
    assert len(shown.splitlines()) <= 1
    assert not any(char < " " or "\x7f" <= char <= "\x9f" for char in shown)
    assert escape_controls(shown) == shown
