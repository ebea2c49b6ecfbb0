import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.observers.meters import AverageMeter, accuracy


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.integers(1, 20), st.integers(1, 6), st.integers(0, 2**32 - 1))
def test_accuracy_agrees_with_numpy_even_on_ties(samples, classes, seed):
    random = np.random.default_rng(seed)
    scores = random.integers(0, 4, (samples, classes)).astype("float32")
    target = random.integers(0, classes, samples)
    order = np.argsort(-scores, axis=1, kind="stable")
    expected = [100 * (order[:, :k] == target[:, None]).any(1).mean() for k in (1, 2, 5)]
    found = accuracy(torch.tensor(scores), torch.tensor(target), topk=(1, 2, 5))
    assert [float(each) for each in found] == pytest.approx(expected, rel=1e-5)


def test_nan_scores_and_unknown_classes_are_wrong():
    scores = torch.tensor([[torch.nan, torch.nan], [1.0, 0.0], [1.0, 0.0], [1.0, 0.0]])
    assert accuracy(scores, torch.tensor([0, -100, 2, 0]), topk=(1, 2)) == [25, 25]


def test_accuracy_explains_what_it_takes():
    with pytest.raises(ValueError, match=r"got \(3, 2\) and \(3, 2\)"):
        accuracy(torch.ones(3, 2), torch.ones(3, 2))
    with pytest.raises(ValueError, match="from 1 up"):
        accuracy(torch.ones(3, 2), torch.ones(3), topk=(0,))


def test_the_average_is_by_sample_and_survives_a_resume():
    meter, resumed = AverageMeter(), AverageMeter()
    meter.update(1.0, n=3)
    meter.update(torch.tensor(float("nan")), n=0)
    resumed.load_state_dict(meter.state_dict())
    resumed.update(torch.tensor([5.0]))
    assert (resumed.val, resumed.sum, resumed.count, resumed.avg) == (5, 8, 4, 2)
    resumed.reset()
    assert (resumed.val, resumed.sum, resumed.count, resumed.avg) == (0, 0, 0, 0)


def test_the_meter_keeps_no_graph_and_sums_half_precision_exactly():
    meter = AverageMeter()
    for _ in range(1000):
        meter.update(torch.ones((), dtype=torch.bfloat16, requires_grad=True) * 3)
    assert meter.sum == 3000
    assert not any(getattr(value, "requires_grad", False) for value in vars(meter).values())


def test_neither_reads_from_the_device():
    # A meta tensor has no data, so any read raises.
    meter = AverageMeter()
    (top1,) = accuracy(torch.ones(3, 2, device="meta"), torch.tensor([0, 1, 0]))
    meter.update(top1, n=3)
    assert (top1.device.type, meter.count) == ("meta", 3)
