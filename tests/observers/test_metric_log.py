import json
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from trialyard.observers import Progress, speed
from trialyard.observers.metric_log import LoggingMetrics, MetricLogger
from trialyard.observers.speed import ExamplesPerSecond


@pytest.fixture
def log(tmp_path):
    return tmp_path / "logs" / "metrics.jsonl"


def records(path, *keys):
    lines = path.read_text().splitlines()
    parsed = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return [tuple(record[key] for key in keys) for record in parsed]


def test_the_file_stays_valid_json(log):
    logger = MetricLogger(log)
    logger.log_metric("loss\n", math.nan, np.int64(3), {"range": (np.float32("inf"), 1)})
    logger.log_metric("acc", np.float32(0.5))
    assert records(log, "name", "value", "global_step", "extras") == [
        ("loss\n", None, 3, {"range": [None, 1]}),
        ("acc", 0.5, None, {}),
    ]


@pytest.mark.parametrize("value", ["0.5", None, [1, 2]])
def test_what_is_no_number_is_refused(log, value):
    with pytest.raises(TypeError, match="'acc' must be one number"):
        MetricLogger(log).log_metric("acc", value)


@pytest.mark.parametrize("set_up", ["pass", "import logging; logging.basicConfig()"])
def test_a_metric_is_shown_once_whether_or_not_logging_is_set_up(set_up):
    code = f"{set_up}; from trialyard.observers import MetricLogger as M; M().log_metric('acc', 1)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.count("Benchmark metric: {'name': 'acc', 'value': 1.0") == 1


def test_only_the_chosen_metrics_are_sent(log):
    observer = LoggingMetrics(MetricLogger(log), per_batch=["loss", "absent"], per_epoch="acc")
    progress = Progress(epoch=2, global_step=7, metrics={"loss": 0.5, "acc": 0.75})
    observer.on_step(progress)
    observer.on_epoch(progress)
    assert records(log, "name", "value", "global_step", "extras") == [
        ("loss", 0.5, 7, {"per": "batch", "epoch": 2, "phase": "train"}),
        ("acc", 0.75, 7, {"per": "epoch", "epoch": 2, "phase": "train"}),
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"every_n_steps": 1, "every_n_secs": 1}, {"every_n_steps": 0}, {"every_n_secs": math.nan}],
)
def test_exactly_one_positive_interval(options):
    with pytest.raises(ValueError, match="exactly one"):
        ExamplesPerSecond(**options)


@pytest.fixture
def train(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, steps=0)
    monkeypatch.setattr(speed, "time", clock)

    def one_epoch(observer, *step_seconds):
        observer.on_epoch_start(Progress())
        for seconds in step_seconds:
            clock.now, clock.steps = clock.now + seconds, clock.steps + 1
            observer.on_step(Progress(batch_size=10, global_step=clock.steps))
        clock.now += 50
        observer.on_step(Progress(batch_size=999, phase="val"))
        clock.now += 50

    return one_epoch


def test_the_average_leaves_out_each_warm_up_and_both_leave_out_validation(log, train):
    first, second = (ExamplesPerSecond(2, None, 1, MetricLogger(log)) for _ in range(2))
    first.on_start(Progress())
    train(first, 9, 1, 1)
    second.load_state_dict(first.state_dict())
    second.on_start(Progress(global_step=3))
    train(second, 19, 4, 4)
    assert records(log, "name", "global_step", "value") == [
        ("average_examples_per_sec", 2, 10),
        ("current_examples_per_sec", 2, 2),
        ("average_examples_per_sec", 4, 10),
        ("current_examples_per_sec", 4, 1),
        ("average_examples_per_sec", 6, 4),
        ("current_examples_per_sec", 6, 2.5),
    ]


def test_an_interval_in_seconds_has_no_average_during_the_warm_up(log, train):
    train(ExamplesPerSecond(None, 3, 100, MetricLogger(log)), 1, 1, 1, 1, 5)
    assert records(log, "global_step", "value") == [(3, 10), (5, 20 / 6)]
