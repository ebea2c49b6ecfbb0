import random

import pytest

from trialyard.hpo.gpus import GpuHealth


def test_a_gpu_that_never_succeeds_beside_sound_ones_goes_after_three_failures():
    health = GpuHealth(["gpu0", "gpu1"], limit=10)
    for _ in range(10):
        health.succeeded("gpu1")
    assert [health.failed("gpu0", trial) for trial in (4, 5, 6)] == [[], [], [4, 5, 6]]
    assert not any(health.failed("gpu1", trial) for trial in range(30)), "the last one stays"


def test_one_that_breaks_later_goes_at_the_limit():
    health = GpuHealth(["gpu0", "gpu1"], limit=5)
    for device in ["gpu0", "gpu1"] * 20:
        health.succeeded(device)
    assert [bool(health.failed("gpu0", trial)) for trial in range(5)] == [False] * 4 + [True]


def test_a_space_in_which_a_third_of_the_trials_fail_seldom_costs_a_gpu():
    rng, devices, losses = random.Random(0), [f"gpu{i}" for i in range(4)], 0
    for _ in range(200):
        health = GpuHealth(devices, limit=10)
        for trial in range(300):
            device = rng.choice(devices)
            if rng.random() < 1 / 3:
                losses += bool(health.failed(device, trial))
            else:
                health.succeeded(device)
    assert losses <= 4


def test_a_study_that_would_stop_is_spared_only_for_three_failures_on_one_gpu():
    health = GpuHealth(["gpu0", "gpu1"], limit=1)
    found = [health.failed("gpu0", trial, would_stop=True) for trial in range(3)]
    assert found == [[], [], [0, 1, 2]]


@pytest.mark.parametrize(("own", "others", "needed"), [(0, 20, 3), (0, 1, 44), (1, 20, 1000)])
def test_expected_errors_need_more_evidence(own, others, needed):
    health = GpuHealth(["gpu0", "gpu1"], limit=10)
    for device in ["gpu0"] * own + ["gpu1"] * others:
        health.succeeded(device)
    found = next(filter(None, (health.failed("gpu0", t, expected=True) for t in range(2000))))
    assert found == [*range(needed)]
    assert not any(health.failed("gpu1", trial) for trial in range(30)), "the last one stays"


def test_a_space_in_which_most_trials_raise_an_expected_error_seldom_costs_a_gpu():
    rng, devices = random.Random(0), [f"gpu{i}" for i in range(4)]

    def loses_a_gpu():
        health = GpuHealth(devices, limit=10)
        for device in rng.sample(devices * 5, 20):  # Each goes on until it has a trial to train.
            while rng.random() < 0.9:
                if health.failed(device, 0, expected=True):
                    return True
            health.succeeded(device)
        return False

    assert sum(loses_a_gpu() for _ in range(200)) <= 4
