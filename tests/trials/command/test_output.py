"""Which printed lines are reports."""

import math
import re

import pytest

from trialyard.trials.command.failures import CommandFailed
from trialyard.trials.command.lines import MAX_LINE_BYTES, LineBuffer
from trialyard.trials.command.sources.output import OutputSource

BAR = "\r 50%|#####     | 5/10 [00:01<00:01,  4.95it/s, val_acc=0.1]"


def read(text, monitor="val_acc", pattern=None):
    return OutputSource(monitor, pattern and re.compile(pattern)).read(text + "\n", is_last=False)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("val_acc=0.91", 0.91),
        ("loss: 2 - val_acc: 0.91 - lr: 3", 0.91),
        ("Val_Acc 91.0%", 91.0),
        ('{"val_acc":1,"loss":2}', 1),
        ("{'val_acc': '9.1e-01'}", 0.91),
        ("{'val_acc': np.float64(0.91)}", 0.91),
        ("val_acc = tensor(-0.9100, device='cuda:0')", -0.91),
        ("best_val_acc=0.99 val_acc=0.91.", 0.91),
        ("best val_acc 0.99, val_acc 0.91", 0.91),
        ("val_acc 1,234.5", 1234.5),
        ("val_acc 12.5ms", 12.5),
        ("val_acc=1.e-3", 0.001),
        ("val_acc=inf", math.inf),
        ("\x1b[32mval_acc\x1b[0m: \x1b[1;36m0.91\x1b[0m\r", 0.91),
        ("val_acc=0.1\rval_acc=0.91", 0.91),
        (f"{BAR}val_acc=0.91", 0.91),
        ("\r   \r[12:30:01,123] val_acc=0.91 [1, 2]", 0.91),
    ],
)
def test_a_report(line, value):
    assert [report.value for report in read(line)] == [value]


@pytest.mark.parametrize(
    "line",
    [
        "best_val_acc=0.91",
        "val_acc_top5=0.91 val_acc5 0.91",
        "ema/val_acc=0.91 ema.val_acc=0.91",
        "saved val_acc=0.91.ckpt",
        "Namespace(monitor='val_acc', lr=0.1)",
        "val_acc improved from 0.1 to 0.2",
        "val_acc info",
        "val_acc=0,91",
        "val_acc=0.91\rdone",
        BAR,
    ],
)
def test_no_report(line):
    assert read(line) == []


@pytest.mark.parametrize(
    ("start", "epoch"),
    [
        ("Epoch [3/30]", 3),
        ("epoch=0", 0),
        ("{'epoch': '1.5'}", 1.5),
        ("best_epoch=2 best epoch 2 epoch: 4", 4),
        ("epochs=30 time per epoch 12 s/epoch 9", None),
    ],
)
def test_the_epoch_that_a_line_names(start, epoch):
    assert read(f"{start} val_acc=0.5")[0].epoch == epoch


def test_a_name_with_two_values_is_never_guessed():
    line = "train loss: 0.5, val loss: 0.7"
    with pytest.raises(CommandFailed, match=r"both 0\.5 and 0\.7"):
        read(line, "loss")
    with pytest.raises(CommandFailed, match="both train and val"):
        read("[Train] loss: 0.5\nValidation loss: 0.7", "loss")
    with pytest.raises(CommandFailed, match="both train and val"):
        read("train Loss: 0.5 Acc: 0.90\nval Loss: 0.7 Acc: 0.60", "Acc")
    assert read(line, "val loss")[0].value == 0.7


def test_a_line_about_the_best_counts_only_where_there_is_no_other():
    lone, usual = OutputSource("acc", None), OutputSource("acc", None)
    assert [r.value for r in lone.read("Best acc: 0.9\n", is_last=True)] == [0.9]
    text = "New best acc: 0.9\nacc: 0.9\nBest acc: 0.9\n"
    assert [r.value for r in usual.read(text, is_last=True)] == [0.9]


def test_a_pattern():
    text = "accuracy is unknown\nepoch 2: accuracy is 91%,"
    assert [(r.value, r.epoch) for r in read(text, pattern=r"accuracy is (\S+)")] == [(91, 2)]
    (report,) = read("7|0.5", pattern=r"(?P<epoch>\d+)\|(\S+)")
    assert (report.value, report.epoch) == (0.5, 7)


def test_lines_survive_any_cut_and_an_endless_one_is_bounded():
    data, buffer = "é=1\r\n".encode() + b"\xff\xfe=2\n", LineBuffer()
    assert "".join(buffer.add(bytes([byte])) for byte in data) == "é=1\r\n\ufffd\ufffd=2\n"
    for _ in range(3):
        buffer.add(b"x" * MAX_LINE_BYTES)
    assert len(buffer.rest()) == MAX_LINE_BYTES + 1
