"""A schedule that is sized in one unit and stepped in another is pointed out."""

import math
from functools import partial
from itertools import count

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, StepLR
from training import batches, network, quick_fit

import trialyard


@pytest.mark.parametrize(
    ("length", "options", "warns"),
    [
        (200, {}, True),
        (12, {}, True),
        (4, {}, False),
        (10, {}, False),
        (200, {"scheduler_step": "step"}, False),
    ],
)
def test_a_scheduler_sized_for_steps_and_stepped_by_epochs_is_pointed_out(
    length, options, warns, caplog
):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = CosineAnnealingLR(optimizer, T_max=length)
    quick_fit(None, model, optimizer, scheduler=scheduler, epochs=4, **options)
    assert (f"T_max={length}" in caplog.text) == warns


@pytest.mark.parametrize("by_epoch", [True, False])
def test_so_it_is_in_a_loop_of_ones_own(by_epoch, caplog):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.1)
    scheduler = CosineAnnealingLR(optimizer, T_max=200)
    with trialyard.observe(
        None, epochs=4, direction="minimize", checkpoint={"s": scheduler}
    ) as run:
        for _ in run.epochs():
            for step in run.steps(range(5)):
                optimizer.step()
                if step == 4 or not by_epoch:
                    scheduler.step()
    assert ("T_max=200" in caplog.text) == by_epoch


def fit_with(make_scheduler, **options):
    """Four epochs of 60 batches. Returns the last learning rate."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"epochs": 4, "train": batches(60, 1), "checkpoint": False} | options
    quick_fit(None, model, optimizer, scheduler=make_scheduler(optimizer), **options)
    return optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("rule", "warns"),
    [
        (lambda step: min(1, (step + 1) / 50), True),
        (lambda step: (1 + math.cos(math.pi * step / 240)) / 2, True),
        (lambda epoch: min(1, (epoch + 1) / 5), False),
        (lambda epoch: 1 - epoch / 4, False),
        (lambda epoch: (1 - epoch / 4) ** 0.9, False),
        (lambda epoch: 0.99**epoch, False),
        (lambda epoch: 0.999**epoch, False),
        (lambda epoch: 1 / (1 + 0.001 * epoch), False),
        (lambda epoch: 0.1 ** (epoch // 30), False),
        (lambda epoch: [1, 1, 0.5, 0.1, 0.1][epoch], False),
        (lambda epoch: 1, False),
    ],
)
def test_a_function_of_ones_own_is_judged_by_its_values(rule, warns, caplog):
    assert fit_with(partial(LambdaLR, lr_lambda=rule)) == pytest.approx(0.1 * rule(4))
    assert ("looks like a number of updates" in caplog.text) == warns


def test_a_function_that_counts_its_calls_is_not_called_out_of_turn():
    calls = count(1)
    assert fit_with(partial(LambdaLR, lr_lambda=lambda _: 1 / next(calls))) == pytest.approx(0.02)


def decay(step, *, num_training_steps):
    return 1 - step / num_training_steps


@pytest.mark.parametrize(
    ("make", "accumulate", "warns"),
    [
        (partial(OneCycleLR, max_lr=0.1, epochs=4, steps_per_epoch=60), 4, True),
        (partial(LambdaLR, lr_lambda=partial(decay, num_training_steps=240)), 4, True),
        (partial(OneCycleLR, max_lr=0.1, epochs=4, steps_per_epoch=15), 4, False),
        (partial(OneCycleLR, max_lr=0.1, epochs=4, steps_per_epoch=60), 1, False),
    ],
)
def test_a_schedule_sized_for_batches_is_pointed_out(make, accumulate, warns, caplog):
    last = fit_with(make, accumulate=accumulate, scheduler_step="step")
    assert ("has only 60 updates" in caplog.text) == warns == (last > 0.01)


@pytest.mark.parametrize(
    ("make", "options", "warns"),
    [
        (partial(StepLR, step_size=2), {}, True),
        (partial(CosineAnnealingLR, T_max=4), {}, True),
        (partial(CosineAnnealingLR, T_max=4), {"scheduler_step": "epoch"}, False),
        (partial(StepLR, step_size=2), {"scheduler_step": "step"}, False),
        (partial(StepLR, step_size=30), {}, False),
        (partial(StepLR, step_size=1, gamma=0.999), {}, False),
    ],
)
def test_a_schedule_sized_for_epochs_is_pointed_out_under_max_steps(make, options, warns, caplog):
    fit_with(make, epochs=None, max_steps=120, eval_every_steps=30, **options)
    assert ("looks like a number of epochs" in caplog.text) == warns
