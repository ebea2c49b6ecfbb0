import io
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from overviews import busy, ended, study
from rich.cells import cell_len

from trialyard.hpo.display.live_table import StudyTable
from trialyard.hpo.display.terminal import Terminal
from trialyard.observers.formatting import sparkline
from trialyard.storage.snapshots import (
    Budget,
    Counts,
    LiveProgress,
    Overview,
    TrialStatus,
    WorkerStatus,
)


def drawn(overview, width=79, height=23, encoding="utf-8", **options):
    terminal = Terminal(io.TextIOWrapper(io.BytesIO(), encoding=encoding))
    lines = StudyTable().lines(overview, width=width, height=height, **options)
    return [terminal.paint(terminal.fit(line, width)) for line in lines]


def test_eighty_columns_hold_everything_about_a_worker():
    worker = busy(3, host="node-7.example.org", device="gpu1", gpu={"sm_utilization_pct": 87})
    title, counts, best, _, _, row, *rest = drawn(study([worker]))
    assert re.fullmatch(r"digits  ━+─+  40%  20/50 trials  ETA \d+m\d\ds-\d+m\d\ds", title)
    assert counts == "12 complete, 8 pruned, 1 failed, 1 running; 1 worker"
    assert best.startswith("Best val_acc 0.98 in trial 17  lr=0.00312 width=128")
    assert row.split() == [
        *("3", "node-7", "gpu1", "87%", "24", "6/30", "12/100", "1m30s", "12.3k/s"),
        *("█▆▄▂▁", "0.4679", "3/6"),
    ]
    assert rest[2].split()[:5] == ["18", "plateau", "0.9", "14/30", "28s"]
    assert rest[-1].endswith("ValueError: bad width"), "the latest failure stays in sight"


@pytest.mark.parametrize(
    ("limits", "figures"),
    [
        ({"budget": Budget(trials=50)}, 2),
        ({"budget": Budget(trials=50), "timeout_seconds": 9000, "seconds_left": 8000}, 2),
        ({"budget": Budget(epochs=500), "epochs_spent": 200}, 1),
        ({"budget": Budget(), "timeout_seconds": 900, "seconds_left": 600}, 1),
    ],
)
def test_the_eta_is_a_range_only_with_a_budget_of_trials(limits, figures):
    shown = drawn(study(**limits))[0].split("  ETA ")[1].split("-")
    assert len(shown) == figures
    assert all(re.fullmatch(r"\d+m\d\ds", figure) for figure in shown)


def test_the_bar_keeps_its_length_when_the_range_appears():
    titles = [drawn(study(workers))[0] for workers in (0, 2)]
    assert ["ETA" in title for title in titles] == [False, True]
    assert titles[0].index("40%") == titles[1].index("40%")


@pytest.mark.parametrize(("waiting", "shown"), [(3, "3 paused"), (5, "3 paused, 2 waiting")])
def test_paused_trials_are_counted_apart_from_the_waiting(waiting, shown):
    paused = tuple(
        TrialStatus(number=n, state="waiting", outcome="paused", epochs_trained=3) for n in range(3)
    )
    overview = study(1, counts=Counts(complete=4, running=1, waiting=waiting), paused=paused)
    assert drawn(overview)[1] == f"4 complete, 1 running, {shown}; 1 worker"


def test_the_fold_has_a_column_only_where_there_are_folds():
    header, row = drawn(study([busy(0, fold=2, folds=5)]))[4:6]
    assert dict(zip(header.split(), row.split(), strict=True))["Fold"] == "2/5"
    assert "Fold" not in "".join(drawn(study(1)))
    pruned = ended(
        3, "pruned", values=(0.99,), folds_trained=2, folds_planned=5, epochs_trained=None
    )
    header, row = drawn(study(0, recent=(pruned,)))[-2:]
    assert (header.split()[2:], row.split()[2:4]) == (["Folds", "Time"], ["2/5", "1m00s"])


def test_sixty_four_workers_fit_a_standard_terminal():
    text = "\n".join(drawn(study(64, budget=Budget(trials=1000))))
    shown = re.findall(r"(?:^|│) *(\d+) [ \d]*?\d+/30 +1m30s", text, re.MULTILINE)
    assert sorted(map(int, shown)) == list(range(64))
    assert "plateau" in text


def test_workers_that_do_not_fit_are_counted():
    text = "\n".join(drawn(study(300), height=12)[1:])
    assert text.count("1m30s") + int(re.search(r"and (\d+) more workers", text)[1]) == 300


def test_chosen_metrics_are_shown_at_any_usual_width():
    overview = study([busy(0, metrics={"val_acc": 0.75})])
    assert all("val_acc=0.75" in "\n".join(drawn(overview, width)) for width in (59, 79, 99, 159))


def test_the_table_stands_still_between_trials():
    frame = StudyTable()
    idle = study([WorkerStatus(id=0, host="node-1")])
    headers = [frame.lines(each, width=79, height=23)[4] for each in (study(1), idle)]
    assert headers[0] == headers[1]


def test_what_is_unknown_is_left_out():
    worker = WorkerStatus(id=0, host="10.0.0.7", activity=LiveProgress(trial=0))
    lines = drawn(Overview(study="new", directions=("minimize",), workers=(worker,)))
    assert [line.split() for line in (lines[0], *lines[3:])] == [
        ["new", "0", "trials"],
        ["W", "Host", "Device", "Trial"],
        ["0", "10.0.0.7", "cpu", "0"],
    ]


@pytest.mark.parametrize(
    ("curve", "line"),
    [((1, math.nan, 3, -math.inf), "▁!█!"), ((2, 2), "▄▄"), ((1e308, -1e308), "█▁"), ((), "")],
)
def test_sparklines_of_odd_curves(curve, line):
    assert sparkline(curve) == line


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(
    st.integers(1, 200),
    st.integers(1, 40),
    st.sampled_from([0, 1, 3, 20, 70]),
    st.text(max_size=60) | st.just("\x1b[2J学习率" * 9),
    st.sampled_from(["utf-8", "ascii", "latin-1"]),
    st.floats(),
)
def test_any_study_fits_any_terminal(width, height, workers, text, encoding, value):
    trial = ended(1, "failed", reason=text, params={text: text}, values=(value,))
    odd = {"host": text, "job": text, "metrics": {text: value}, "curve": (value, 1.0)}
    named = {"study": text, "metric_names": (text,), "best": (trial,), "recent": (trial,)}
    overview = study([busy(id, **odd) for id in range(workers)], **named)
    lines = drawn(overview, width, height, encoding, outage=text or None)
    assert 0 < len(lines) <= height
    for line in lines:
        assert cell_len(line) <= width
        assert not re.search("[\x00-\x1f\x7f-\x9f]", line.encode(encoding).decode(encoding))
