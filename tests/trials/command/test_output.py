"""Which printed lines are reports."""

import math
import random
import re
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

import pytest

from trialyard.trials.command.curve import Report, ReportFilter
from trialyard.trials.command.failures import CommandFailed
from trialyard.trials.command.options import CommandOptions
from trialyard.trials.command.program import MAX_LINE_BYTES, LineBuffer
from trialyard.trials.command.sources import OutputSource
from trialyard.trials.early_stopping import EarlyStopping

BAR = "\r 50%|#####     | 5/10 [00:01<00:01,  4.95it/s, val_acc=0.1]"


def source(monitor="val_acc", pattern=None, **options):
    pattern = pattern and re.compile(pattern)
    return OutputSource(CommandOptions(command=(), monitor=monitor, pattern=pattern, **options))


def read(text, *arguments, **options):
    return source(*arguments, **options).read(text + "\n", is_last=False)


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
        ("val_acc 0.91 (best: val_acc 0.99)", 0.91),
        ("val_acc 1,234.5", 1234.5),
        ("val_acc 12.5ms", 12.5),
        ("val_acc=1.e-3", 0.001),
        ("val_acc=inf", math.inf),
        ("val_acc=-Inf32", -math.inf),
        ("val_acc = 1.5f-5", 1.5e-5),
        ("val_acc =   2.5D-04", 2.5e-4),
        ("val_acc=0,91", 0.91),
        ("val_acc=1,234,567, loss=2", 1234567),
        ("val_acc=1_000", 1000),
        ("val_acc=\u22120.5", -0.5),
        ("val_acc=0.91+-0.02 t=3", 0.91),
        ("val_acc 0.91 k=5 100 batches", 0.91),
        ("val_acc: 0.91...done", 0.91),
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
        "val_acc: 0.1 -> 0.2",
        "python train.py --val_acc 0.9",
        "saved val_acc=0.91-v1.ckpt and val_acc=0.9_last/",
        "val_acc=0.91\rdone",
        "  Class  Images  val_acc: 100%|██████| 4/4 [00:01<00:00, 3it/s]",
        "  Class  Images  val_acc: 100% ━━━━━━ 4/4 3.1it/s",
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


@pytest.mark.parametrize(
    "shown",
    [
        *("1.2k", "3 million", "1.2 M", "1.0-100", "1,234", "1 234", "1'234", "1.234.5", "45/50"),
        *("3//4", "1:23", "1h30m", "0x1.8p-3", "1.#INF", "1.5 x 10^-3", "0.5,0.7", "******"),
        *("tensor([0.5, 0.7])", "Fraction(3, 4)", "0.5+0.2j", "45 / 50"),
    ],
)
def test_a_number_that_cannot_be_read_whole_is_refused_with_its_line(shown):
    with pytest.raises(CommandFailed, match=re.escape(f"The line is: epoch 2 val_acc={shown}")):
        read(f"epoch 2 val_acc={shown}")


def test_the_decimal_mark_is_given_or_shown_by_an_earlier_number():
    def values(text, **options):
        return [report.value for report in read(text, "r", **options)]

    with pytest.raises(CommandFailed, match="Set decimal"):
        values("r: 950\nr: 1,234")
    assert values("r: 950\nr: 1,234\nr: 12,345", decimal=".") == [950, 1234, 12345]
    assert values("r: 1,234\nr: 1.234", decimal=",") == [1.234, 1234]
    assert values("r: 0.5\nr: 1,234") == [0.5, 1234]
    assert values("r: 0,5\nr: 1,234") == [0.5, 1.234]


def test_a_change_of_unit_is_refused():
    with pytest.raises(CommandFailed, match="both in ms and in s"):
        read("latency 950 ms\nlatency 1.2 s", "latency")


def fortran(x, letter):
    digits, _, exponent = f"{x:.6E}".partition("E")
    return digits + (letter if abs(int(exponent)) < 100 else "") + exponent


def test_every_way_of_printing_a_number_is_read_exactly_or_refused():
    formats = ["{!r}", "{:f}", "{:.0f}", "{:#.0f}", "{:e}", "{:+.3E}", "{:g}", "{:14.4f}"]
    exact = [(each.format, each.format) for each in formats]  # Python, C and R.
    exact += [
        ("np.float64({!r})".format, repr),
        ("{:,.2f}".format, "{:.2f}".format),
        ("{:_.0f}".format, "{:.0f}".format),
        (lambda x: f"{x:.4e}".replace("e", "f").replace("+", ""), "{:.4e}".format),  # Julia.
        (lambda x: f"{x:.4f}".replace(".", ","), "{:.4f}".format),  # R with OutDec.
    ]
    doubtful = [
        *((lambda x, e=letter: fortran(x, e), "{:.6E}".format) for letter in "EDQ"),
        ("{:,.0f}".format, "{:.0f}".format),
        (lambda x: f"{x:.3f}".replace(".", ","), "{:.3f}".format),
        (lambda x: f"{x:,.1f}".replace(",", " "), "{:.1f}".format),
        (lambda x: str(Fraction(x)), repr),
        (float.hex, repr),
    ]
    draw = random.Random(0)
    for _ in range(150):
        x = draw.uniform(-10, 10) * 10.0 ** draw.choice([-120, -7, -1, 0, 2, 3, 5, 9, 120])
        end = draw.choice(["", ", lr=0.1", " | 12 s", "}", "."])
        for show, plain in exact + doubtful:
            with suppress(*([CommandFailed] if (show, plain) in doubtful else [])):
                (report,) = read(f"val_acc = {show(x)}{end}")
                assert report.value == float(Decimal(plain(x))), show(x)


def test_a_name_with_two_values_is_never_guessed():
    line = "train loss: 0.5, val loss: 0.7"
    with pytest.raises(CommandFailed, match=r"both 0\.5 and 0\.7"):
        read(line, "loss")
    with pytest.raises(CommandFailed, match="both train and val"):
        read("[Train] loss: 0.5\nValidation loss: 0.7", "loss")
    with pytest.raises(CommandFailed, match="both train and val"):
        read("train Loss: 0.5 Acc: 0.90\nval Loss: 0.7 Acc: 0.60", "Acc")
    assert read(line, "val loss")[0].value == 0.7


def test_a_name_means_what_it_does_in_keras():
    line = "5/5 - 0s - accuracy: 0.9 - loss: 0.2 - val_accuracy: 0.8 - val_loss: 0.4"
    assert [read(line, name)[0].value for name in ("accuracy", "val_accuracy")] == [0.9, 0.8]


def test_a_line_about_the_best_counts_only_where_there_is_no_other():
    lone, usual = source("acc"), source("acc")
    assert [r.value for r in lone.read("Best acc: 0.9\n", is_last=True)] == [0.9]
    text = "New best acc: 0.9\nacc: 0.9\nBest acc: 0.9\n"
    assert [r.value for r in usual.read(text, is_last=True)] == [0.9]


def test_a_pattern():
    text = "accuracy is unknown\nepoch 2: accuracy is 91%,"
    assert [(r.value, r.epoch) for r in read(text, pattern=r"accuracy is (\S+)")] == [(91, 2)]
    (report,) = read("7|0.5", pattern=r"(?P<epoch>\d+)\|(\S+)")
    assert (report.value, report.epoch) == (0.5, 7)


@pytest.mark.parametrize(
    ("line", "pattern", "value"),
    [
        ("loss 1.5e-5", r"loss ([\d.]+)", 1.5e-5),
        ("loss 1.5e-5", r"loss.*([\d.]+)", 1.5e-5),
        ("acc: 45/50", r"acc: (\d+)/", 45),
        ("acc: 98.5%", r"acc: (\d+)", 98.5),
        ("reward 1,234.5", r"reward ([\d.]+)", 1234.5),
        ("reward -3.5", r"reward.*?([\d.]+)", -3.5),
        ("reward is 12.75", r"reward.*(\d+\.\d+)", 12.75),
        ("rate 1.2k", r"rate ([\d.]+)k", 1.2),
        ("reward:-3.5", r"reward:-(\S+)", 3.5),
        ("3,100.5", r"\d+,(\S+)", 100.5),
        ("acc...0.9", r"acc\.+(\S+)", 0.9),
    ],
)
def test_a_patterns_group_never_cuts_a_number(line, pattern, value):
    assert read(line, pattern=pattern)[0].value == value


def test_lines_survive_any_cut_and_an_endless_one_is_bounded():
    data, buffer = "é=1\r\n".encode() + b"\xff\xfe=2\n", LineBuffer()
    assert "".join(buffer.add(bytes([byte])) for byte in data) == "é=1\r\n\ufffd\ufffd=2\n"
    for _ in range(3):
        buffer.add(b"x" * MAX_LINE_BYTES)
    assert len(buffer.rest()) == MAX_LINE_BYTES + 1


def curve_of(lines):
    reports = ReportFilter([])
    counted = [new for line in read(lines.replace("; ", "\n"), "acc") for new in reports.add(line)]
    counted += reports.finish()
    reports.check(EarlyStopping("maximize"))
    return [report.value for report in counted]


@pytest.mark.parametrize(
    ("lines", "curve"),
    [
        ("target acc: 0.99; epoch 1 acc 0.5; epoch 2 acc 0.6; saved with acc 0.6", [0.5, 0.6]),
        ("target acc: 0.99; target acc: 0.99; acc 0.5; acc 0.6", [0.5, 0.6]),
        ("acc 0.1; epoch 1 acc 0.5; epoch 2 acc 0.6; test acc 0.4", [0.1, 0.5, 0.6]),
        ("mean acc 0.5; mean acc 0.5; mean acc 0.6", [0.5, 0.5, 0.6]),
        ("goal acc 0.2; mean acc 0.5", [0.5]),
        (
            "epoch 1 acc 0.5; epoch 1 acc 0.6; epoch 2 acc 0.8; epoch 2 acc 0.7",
            [0.5, 0.6, 0.8, 0.7],
        ),
        ("epoch 1 acc 80%; epoch 2 acc 82.3%; wandb:  acc 82.34567", [80, 82.3]),
        ("epoch 1 acc 0.0004; saved with acc 0.00044", [0.0004]),
        ("step 50 acc 0.5; step 50 acc 0.8; step 50 acc 0.8", [0.5, 0.8, 0.8]),
        ("epoch 1 avg loss 1, acc 0.8; epoch 2 avg loss nan, acc 0.1", [0.8, 0.1]),
        ("epoch 1 acc 0.5; epoch 2 acc 0.7; average acc 0.6", [0.5, 0.7]),
        ("epoch 1 new best acc 0.5; epoch 2 acc 0.4; epoch 3 new best acc 0.6", [0.5, 0.4, 0.6]),
        ("epoch 1 new best acc 0.5; epoch 1 acc 0.5; epoch 2 acc 0.4", [0.5, 0.4]),
        ("epoch 1 acc 0.5; saved, val acc 0.5; epoch 2 acc 0.4; last val acc 0.4", [0.5, 0.4]),
        (
            "epoch 1 step 5 acc 0.4; end of epoch 1 acc 0.5; epoch 2 step 15 acc 0.7; "
            "end of epoch 2 acc 0.6",
            [0.4, 0.5, 0.7, 0.6],
        ),
        ("Validation results:; epoch 1 acc 0.5; epoch 2 acc 0.9", [0.5, 0.9]),
        (
            "epoch 1 improved acc 0.5; epoch 1 acc 0.4; epoch 2 improved acc 0.7; epoch 2 acc 0.6",
            [0.5, 0.4, 0.7, 0.6],
        ),
        ("acc 0.5; saved epoch 1 acc 0.5; acc 0.4; acc 0.6", [0.5, 0.4, 0.6]),
        ("epoch 1 [1/2] acc 0.5; epoch 1 [2/2] acc 0.7; epoch 2 [1/2] acc 0.6", [0.5, 0.7, 0.6]),
        ("epoch 1 acc 0.87; epoch 1 acc 0.874; epoch 1 saved, acc 0.87", [0.87, 0.874]),
        (
            "epoch 1 acc 0.5; epoch 2 acc 0.6; epoch 1 acc 0.7; epoch 2 acc 0.9",
            [0.5, 0.6, 0.7, 0.9],
        ),
    ],
)
def test_which_lines_make_the_curve(lines, curve):
    assert curve_of(lines) == curve


@pytest.mark.parametrize(
    "lines",
    [
        "acc: 0.99; epoch 1 acc 0.5",
        "epoch 1 acc 0.5; target acc 0.99; epoch 2 acc 0.6",
        "acc 0.5; acc 0.6; target acc 0.99",
        "goal acc 0.99; mean acc 0.5",
        "epoch 1 acc 0.5; epoch 2 acc 0.6; Test with the weights of epoch 2: acc 0.99",
        "epoch 0: target acc 0.99; epoch 1 acc 0.5; epoch 2 acc 0.6",
        "acc 0.99; mean acc 0.1; mean acc 0.2; mean acc 0.3",
    ],
)
def test_a_line_of_another_form_never_wins(lines):
    with pytest.raises(CommandFailed, match=r"0\.99.*[Gg]ive a pattern"):
        curve_of(lines)


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ("epoch 1 loss 2 acc 0.9; Validation: loss 3 acc 0.7", "validation"),
        (
            "epoch 1 acc 0.9; epoch 1 val acc 0.7; epoch 2 acc 0.99",
            "validation",
        ),
        ("acc 0.9; Test set: loss 1, acc 0.7; acc 0.99; Test set: loss 1, acc 0.8", "test"),
        ("Train results:; acc 0.9; ***** Eval results *****; acc 0.7", "validation"),
        ("epoch 1 acc 0.9; epoch 1 dev acc 0.7", "validation"),
        (
            "epoch 1 acc 0.8; epoch 2 acc 0.9; epoch 1 acc 0.6; epoch 2 acc 0.7; Mean acc 0.8",
            "mean",
        ),
        ("fold 1 acc 0.9; fold 2 acc 0.7; Mean CV acc 0.8", "mean"),
        ("epoch 1 batch 1 acc 0.9; epoch 1 batch 2 acc 0.7; epoch 1 average acc 0.8", "mean"),
    ],
)
def test_training_or_one_fold_never_gives_the_value_in_place_of_another_line(lines, kind):
    with pytest.raises(CommandFailed, match=f"is no {kind} value"):
        curve_of(lines)


@pytest.mark.parametrize(
    ("lines", "refusal"),
    [
        ("  acc: 0.99; acc: 0.5; acc: 0.6", "unlike"),
        ("Namespace(lr=0.1, acc=0.99); acc: 0.5; acc: 0.6", "unlike"),
        ("Epoch 0: acc 1.0; Epoch 0: acc 0.5; Epoch 1: acc 0.6", "unlike"),
        ("acc 0.5 epoch 1; acc 0.6 epoch 2; acc 0.9 epoch 2", "unlike"),
        ("acc 0.6 epoch 1; acc 0.5 epoch 2; acc 0.6 epoch 2; acc 0.9 epoch 2", "unlike"),
        ("Fold 1; epoch 1 acc 0.9; Fold 2; epoch 1 acc 0.7; Mean acc 0.8", "one fold"),
        ("Run: 01, acc 0.9; Run: 02, acc 0.7; OOF acc 0.8", "one fold"),
        ("Fold 1; Class 1: 9 rows; acc 0.7; Fold 2; Class 1: 9 rows; acc 0.9", "one fold"),
        ("Class 0: acc 0.7; Class 1: acc 0.9; Class 0: acc 0.8; Class 1: acc 0.95", "or class"),
        ("[0/9] acc 90.0 ( 90.0); [5/9] acc 100.0 ( 88.0); [9/9] acc 75.0 ( 85.0)", "running mean"),
        ("[0/9] acc 90.0 ( 90.0); [9/9] acc 75.0 ( 85.0)", "running mean"),
        ("acc 0.5; acc 0.6; Test results:; acc 0.9", "unlike"),
        ('{"acc": 0.9, "split": "train"}; {"acc": 0.7, "split": "val"}', "both train and val"),
        ("acc 0.9 on the training set; acc 0.7 on the dev set", "both dev and train"),
        ("Epoch 1; road acc 0.8; acc 0.5; Epoch 2; road acc 0.9; acc 0.6", "two forms"),
        (
            "epoch 1 top-1 acc 0.5; epoch 1 top-5 acc 0.8; epoch 2 top-1 acc 0.6; "
            "epoch 2 top-5 acc 0.9",
            "several values.*top-5",
        ),
        (
            "epoch 1 batch 1 acc 0.8; epoch 1 acc 0.5; epoch 2 batch 1 acc 0.9; epoch 2 acc 0.6",
            "several values.*batch",
        ),
        (
            "Epoch: 0; Step: 21ms | Acc: 30% (15/50); Step: 9ms | Acc: 40% (4/10); "
            "Epoch: 1; Step: 1s20ms | Acc: 90% (45/50); Step: 8ms | Acc: 70% (7/10)",
            "several values",
        ),
        ("Epoch: 0; acc 0.4; acc 0.3; Epoch: 1; acc 0.4; acc 0.9", "no word tells"),
        ("| acc | 0.9 | 0.7 |", "more follows"),
        ("acc 0.5: 0.83", "more follows"),
    ],
)
def test_a_setting_a_sanity_check_a_fold_or_a_batch_does_not_win(lines, refusal):
    with pytest.raises(CommandFailed, match=refusal):
        curve_of(lines)


@pytest.mark.parametrize(
    "lines",
    [
        "45s acc 0.9 *; 1m 30s acc 0.5",
        "=> loaded checkpoint (epoch 2, acc 0.7); epoch 4 acc 0.9 (resumed); epoch 5 acc 0.5",
        "fold=3; epoch 1 acc 0.9; run 120 steps; epoch 2 acc 0.5",
        "acc 0.9 (0.9); acc 0.5 (0.9)",
        "epoch 1 acc 0.9; seed 43; epoch 2 acc 0.5; no better acc | 1 bad epochs",
        "acc 0.9 (0.02); acc 0.5 (0.03)",
        "acc 0.9 (0.9); acc 0.5 (0.2)",
        "epoch 1 dev acc 0.9; epoch 2 dev acc 0.5; test acc 0.7",
        "acc 0.9%|  lr 0.1; acc 0.5%|  lr 0.1",
        "acc 0.9, 1.5 s; Loading validation data; acc 0.5, 2.5 s; Testing...",
        "|  acc  | 0.9 |; |  acc  | 0.5 |",
    ],
)
def test_a_first_report_may_be_the_best(lines):
    assert curve_of(lines) == [0.9, 0.5]


def test_a_test_after_the_validations_is_no_report():
    lines = "{'eval_loss': 0.5, 'epoch': 1}\nTest results: {'eval_loss': 0.3, 'epoch': 1}"
    reports = ReportFilter([])
    assert [new.value for each in read(lines, "eval_loss") for new in reports.add(each)] == [0.5]


def test_no_report_is_held_back_under_a_first_heading_or_after_a_resume():
    (first,) = read("Epoch 1/9\nINFO val_acc 0.5")
    assert ReportFilter([]).add(first) == [first]
    target, later = read("target val_acc 0.99\nINFO val_acc 0.6")
    resumed = ReportFilter([Report(0.5, label="info")])
    assert [resumed.add(target), resumed.add(later)] == [[], [later]]


def test_the_only_report_after_a_resume_may_be_the_best():
    lines = ReportFilter([Report(0.5, epoch=1), Report(0.4, epoch=2)])
    assert lines.add(last := Report(0.3, epoch=3, label="")) == [last]
    lines.check(EarlyStopping(direction="minimize"))
