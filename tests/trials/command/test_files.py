"""Reports from CSV, JSON Lines and TensorBoard files that are still being written."""

import json

import numpy
import pytest
from tensorboard.util.tensor_util import make_tensor_proto

from trialyard.observers import tensorboard
from trialyard.trials.command.curve import ReportFilter
from trialyard.trials.command.failures import CommandFailed
from trialyard.trials.command.options import CommandOptions
from trialyard.trials.command.sources import open_source

ROWS = [{"epoch": 0, "val_acc": 0.5, "lr": [1, 2]}, {"epoch": 1, "val_acc": 0.75}]


def opened(monitor, folder, source="tensorboard", **options):
    return open_source(CommandOptions(command=(), monitor=monitor, **options), source, folder)


def values(source, is_last=False):
    return [report.value for report in source.read("", is_last=is_last)]


def append(path, data):
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("m.csv", b"epoch,val_acc\n0,0.5\n1,0.75"),
        ("m.csv", b'\xef\xbb\xbf"Epoch", "Val_Acc"\r\n0, 0.5\r\n\r\n1, 7.5e-1\r\n'),
        ("m.csv", b"A title\nepoch;val_acc\n0;0,5\n1;0,75\n"),
        (
            "m.csv",
            b"epoch,loss,val_acc\n0,3,\n0,,0.5\nepoch,loss,val_acc\n1,2,NA\n1,,tensor(0.75)\n",
        ),
        ("m.csv", b'note,epoch,val_acc\n"a\n7,8,9\nb",0,0.5\n\xe9,1,0.75\n'),
        ("m.csv", b"epoch,improved,val_acc\n0,,0.5\n1,val_acc,7.5f-1\n"),
        ("m.csv", b"epoch,val_acc\n0,0.5\n1,0.75\nmean,0.625\nstd,0.177\n"),
        ("m.csv", b",epoch,val_acc\n0,0,0.5\n1,1,0.75\nsum,1,1.25\n"),
        ("m.csv", b"epoch,pool,val_acc\n0,max2,0.5\n1,max,0.75\n"),
        ("m.tsv", b"epoch\tnote\tval_acc\n0\t\t0.5\n1\t\t0.75\n"),
        ("m.jsonl", b'{"epoch":0,"val_acc":0.5}\nnoise\n{"loss":1}\n{"epoch":1,"val_acc":"0.75"}'),
        ("m.json", json.dumps(ROWS).encode()),
        ("m.json", json.dumps(ROWS, indent=2).encode()),
        ("m.json", "\n".join(json.dumps(row, indent=4) for row in ROWS).encode()),
    ],
)
def test_a_table_that_arrives_byte_by_byte(tmp_path, name, data):
    source, reports = opened("val_acc", tmp_path, name), []
    for byte in data:
        append(tmp_path / name, bytes([byte]))
        reports += source.read("", is_last=False)
    reports += source.read("", is_last=True)
    assert [(report.epoch, report.value) for report in reports] == [(0, 0.5), (1, 0.75)]


@pytest.mark.parametrize("column", ["fold", ""])
def test_the_best_fold_is_not_taken_for_the_mean_below_it(column, tmp_path):
    append(tmp_path / "m.csv", f"{column},acc\n0,0.9\n1,0.7\nMean,0.8\n".encode())
    with pytest.raises(CommandFailed, match="several folds or seeds, or sum up"):
        values(opened("acc", tmp_path, "m.csv"))


@pytest.mark.parametrize(
    ("column", "first", "second", "refusal"),
    [
        ("class", "road", "car", "different things"),
        ("set", "train", "dev", "both"),
        ("seed", 1, 2, "seeds"),
    ],
)
def test_rows_that_measure_several_things_make_no_curve(column, first, second, refusal, tmp_path):
    lines = [f"{epoch},{each},0.{epoch}\n" for epoch in (1, 2) for each in (first, second)]
    append(tmp_path / "m.csv", "".join([f"epoch,{column},acc\n", *lines]).encode())
    with pytest.raises(CommandFailed, match=refusal):
        values(opened("acc", tmp_path, "m.csv"))


@pytest.mark.parametrize(
    ("unit", "places", "counted"),
    [
        *(("step", "1233", 3), ("step", "2589", 3)),
        *(("step", "1122", 4), ("step", "1212", 4), ("epoch", "1233", 4)),
        *(("step", "6789", 4), ("step", "14789", 5)),
    ],
)
def test_a_test_at_the_last_step_of_a_file_is_no_report(unit, places, counted, tmp_path):
    lines = [f"{place},0.{index},{index % 2 == 0}\n" for index, place in enumerate(places)]
    append(tmp_path / "m.csv", "".join([f"{unit},acc,is_best\n", *lines]).encode())
    found, reports = opened("acc", tmp_path, "m.csv").read("", is_last=True), ReportFilter([])
    assert [new for each in found for new in reports.add(each)] == found[:counted]


def test_a_comma_is_the_decimal_mark_between_semicolons(tmp_path):
    append(tmp_path / "m.csv", b'"epoch";"loss"\n1;1,204\n2;0,951\n3;1,300\n')
    assert values(opened("loss", tmp_path, "m.csv")) == [1.204, 0.951, 1.3]
    append(tmp_path / "m.tsv", b"epoch\tloss\n1\t1,204\n")
    with pytest.raises(CommandFailed, match="Set decimal"):
        values(opened("loss", tmp_path, "m.tsv"))


def test_a_file_that_is_written_again_gives_each_row_once(tmp_path):
    source, seen = opened("acc", tmp_path, "*.csv"), []
    for text in ("acc\n1\n1\n", "", "acc\n1\n", "acc,x\n1,\n1,\n1,5\n", "acc\n4\n"):
        (tmp_path / "m.csv").write_text(text)
        seen += values(source)
    assert seen == [1, 1, 1, 4]


def test_a_row_that_a_kill_cut_short_does_not_spoil_the_next(tmp_path):
    append(tmp_path / "m.csv", b"epoch,acc\n1,0.5\n2,0.")
    source = opened("acc", tmp_path, "m.csv")
    assert [report.value for report in source.read_earlier("")] == [0.5]
    append(tmp_path / "m.csv", b"2,0.75\n")
    assert values(source) == [0.75]
    assert len(opened("acc", tmp_path, "m.csv").read_earlier("")) == 1


@pytest.mark.parametrize("row", [b"1,high", b"1,0,91"])
def test_a_cell_that_is_not_one_number_is_an_error(tmp_path, row):
    append(tmp_path / "m.csv", b"epoch,acc\n" + row + b"\n")
    with pytest.raises(CommandFailed, match=r"m\.csv"):
        values(opened("acc", tmp_path, "m.csv"))


def test_a_line_with_the_name_that_is_not_json_is_an_error(tmp_path):
    append(tmp_path / "m.jsonl", b'{"acc": 0.5,}\n')
    with pytest.raises(CommandFailed, match="not JSON"):
        values(opened("acc", tmp_path, "m.jsonl"))


def test_a_missing_column_lists_the_others(tmp_path):
    append(tmp_path / "m.csv", b"epoch,accuracy\n1,0.5\n")
    source = opened("acc", tmp_path, "m.csv")
    assert values(source, is_last=True) == []
    assert "'accuracy', 'epoch'" in source.why_none()


def test_events_of_both_kinds_that_arrive_in_pieces(tmp_path):
    tensor = {"tag": "val/acc", "tensor": make_tensor_proto(numpy.float32(0.75))}
    first = tensorboard.scalars({"val/acc": 0.5, "acc": 9}, 100)
    last = tensorboard.event(step=200, summary={"value": [tensor]})
    data = tensorboard.encode([tensorboard.header(), first, first, last])
    source, seen, lines = opened("val/acc", tmp_path), [], ReportFilter([])
    for start in range(0, len(data), 7):
        append(tmp_path / "logs" / "events.out.tfevents.1", data[start : start + 7])
        seen += [new.value for each in source.read("", is_last=False) for new in lines.add(each)]
    assert seen == [0.5, 0.75]


def test_the_run_that_add_hparams_makes_is_no_second_curve(tmp_path):
    end = tensorboard.event(summary={"value": [{"tag": "_hparams_/session_end_info"}]})
    curve = [tensorboard.scalars({"acc": value}, value) for value in (1, 2)]
    append(tmp_path / "events.out.tfevents.1", tensorboard.encode(curve))
    summary = tensorboard.encode([end, tensorboard.scalars({"acc": 2}, 0)])
    append(tmp_path / "1767225600.5" / "events.out.tfevents.2", summary)
    assert values(opened("acc", tmp_path)) == [1, 2]


def test_waiting_does_not_search_the_folder_each_time_and_the_end_does(tmp_path):
    for number in range(300):
        (tmp_path / f"{number}.png").touch()
    source = opened("acc", tmp_path, record=("time",))
    assert values(source) == []
    data = tensorboard.encode([tensorboard.scalars({"acc": 1, "time": 7}, 1)])
    append(tmp_path / "events.out.tfevents.1", data)
    source._due_at += 60  # However slow this machine is.
    assert values(source) == []
    assert [(r.value, r.metrics) for r in source.read("", is_last=True)] == [
        (1, {}),
        (None, {"time": 7}),
    ]


def test_one_tag_in_two_runs_is_never_guessed(tmp_path):
    for run, value in (("train", 1), ("validation", 2)):
        data = tensorboard.encode([tensorboard.scalars({"epoch_loss": value}, 1)])
        append(tmp_path / run / "events.out.tfevents.1", data)
    with pytest.raises(CommandFailed, match="validation/epoch_loss"):
        values(opened("epoch_loss", tmp_path))
    assert values(opened("validation/epoch_loss", tmp_path)) == [2]
