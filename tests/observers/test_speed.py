import statistics
import time
from collections import UserDict

import numpy as np
import pytest
import torch

from trialyard.observers import ElapsedRealTime, Progress, SampleCount, Speed
from trialyard.observers.base import batch_size


@pytest.fixture
def wait(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def run_epoch(speed, wait, step_times):
    speed.on_epoch_start(Progress())
    for seconds in step_times:
        wait(seconds)
        speed.on_step(Progress(batch_size=10))
    wait(50)
    speed.on_epoch(Progress())


def test_speed_leaves_out_each_attempts_cold_start(wait):
    speed = Speed()
    run_epoch(speed, wait, [9] * 5)
    assert speed.value() == {}
    run_epoch(speed, wait, [1, 2])
    assert speed.value() == {"step_time": 1.5, "epoch_time": 53, "batch_speed": 20 / 3}
    resumed = Speed()
    resumed.load_state_dict(speed.state_dict())
    resumed.on_start(Progress())
    for step_times in ([9] * 5, [3], [6]):
        run_epoch(resumed, wait, step_times)
    assert resumed.value() == pytest.approx(
        {
            "step_time": 3,
            "step_time_sd": statistics.stdev([1, 2, 3, 6]),
            "epoch_time": 54,
            "epoch_time_sd": statistics.stdev([53, 53, 56]),
            "batch_speed": 40 / 12,
        }
    )


def test_elapsed_time_leaves_out_the_time_between_attempts(wait):
    first, second = ElapsedRealTime(), ElapsedRealTime()
    first.on_start(Progress())
    wait(3)
    second.load_state_dict(first.state_dict())
    wait(1000)
    second.on_start(Progress())
    wait(4)
    second.on_end(Progress())
    wait(1000)
    assert second.value() == {"elapsed_time": 7}


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (torch.ones(3, 2), 3),
        (np.ones(3), 3),
        ((torch.ones(3, 2), torch.ones(3)), 3),
        ([torch.tensor(1.0), [torch.ones(3)]], 3),
        (UserDict(name="text", ids=torch.ones(3, 7)), 3),
        (([torch.ones(5, 8)] * 3, torch.ones(3)), 3),
        ({"text": ["a", "b", "c"]}, 3),
        (((torch.ones(3, 8, 8),) * 2, ({"boxes": torch.ones(5, 4)},) * 2), 2),
        ([{"x": torch.ones(3)}] * 2, 3),
        (torch.ones(0, 2), 0),
        (7, None),
        ([], None),
    ],
)
def test_batch_size(batch, size):
    assert batch_size(batch) == size


def test_sample_count_alone_counts_a_short_batch_as_short():
    count = SampleCount()
    for batch in torch.ones(10, 2).split(4):
        count.update({"x": batch})
    assert count.value() == {"sample_count": 10, "epoch": 0}
    with pytest.raises(ValueError, match="type int"):
        count.update(3)
