"""A schedule is stepped in the unit that it is sized in, or else refused before training."""

import math
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import optuna
import pytest
import torch
from torch.optim import lr_scheduler
from training import StopAt, batches, network, quick_fit

import trialyard
from trialyard.trials.result import Refusal
from trialyard.trials.schedules import RunLength, Schedule

EPOCHS, UPDATES, REFUSED = 4, 240, None


def cosine(steps):
    return partial(lr_scheduler.CosineAnnealingLR, T_max=steps)


def one_cycle(steps):
    return partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=steps)


def every(steps, gamma=0.1):
    return partial(lr_scheduler.StepLR, step_size=steps, gamma=gamma)


def drops(*steps):
    return partial(lr_scheduler.MultiStepLR, milestones=steps)


def rule(function):
    return partial(lr_scheduler.LambdaLR, lr_lambda=function)


def warm_cosine(warm, steps):
    def make(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, 0.01, 1, warm), cosine(steps - warm)(optimizer)]
        return lr_scheduler.SequentialLR(optimizer, parts, [warm])

    return make


def steps_made(make, unit=None, by_updates=False):
    optimizer = torch.optim.SGD([torch.ones(2)], lr=0.1)
    scheduler, length = make(optimizer), RunLength(EPOCHS, UPDATES, (), by_updates)
    try:
        schedule = Schedule(scheduler, unit, length, "val_loss", "minimize")
    except Refusal:
        return REFUSED
    optimizer.step()
    for epoch in range(EPOCHS):
        for _ in range(UPDATES // EPOCHS):
            schedule.after_update()
        schedule.after_epoch(epoch + 1, {})
    return scheduler.last_epoch


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (cosine(4), EPOCHS),
        (cosine(10), EPOCHS),
        (cosine(240), UPDATES),
        (cosine(236), UPDATES),
        (cosine(100), REFUSED),
        (cosine(600), REFUSED),
        (one_cycle(240), UPDATES),
        (one_cycle(4), EPOCHS),
        (one_cycle(236), REFUSED),
        (warm_cosine(1, 4), EPOCHS),
        (warm_cosine(3, 240), UPDATES),
        (warm_cosine(24, 300), UPDATES),
        (every(1), EPOCHS),
        (every(30), EPOCHS),
        (every(120), REFUSED),
        (drops(2, 3), EPOCHS),
        (drops(3, 60), EPOCHS),
        (drops(30, 60, 90), EPOCHS),
        (drops(120, 180), REFUSED),
        (drops(80, 160, 230), REFUSED),
        (drops(3, 240), REFUSED),
        (rule(lambda step: min(1, (240 - step) / 24)), UPDATES),
        (rule(lambda step: min(1, (step + 1) / 20) * 0.1 ** (step >= 230)), UPDATES),
        (partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2), UPDATES),
        (rule(lambda step: min(1, (step + 1) / 50)), UPDATES),
        (rule(lambda step: min(1, (step + 1) / 500)), REFUSED),
        (rule(lambda step: (1 + math.cos(math.pi * step / 240)) / 2), UPDATES),
        (rule(lambda epoch: min(1, (epoch + 1) / 5)), EPOCHS),
        (rule(lambda epoch: 1 - epoch / 4), EPOCHS),
        (rule(lambda epoch: (1 - epoch / 4) ** 0.9), EPOCHS),
        (rule(lambda epoch: 0.99**epoch), EPOCHS),
        (rule(lambda epoch: 0.999**epoch), EPOCHS),
        (rule(lambda epoch: 1 / (1 + 0.001 * epoch)), EPOCHS),
        (rule(lambda epoch: [1, 1, 0.5, 0.1, 0.1][epoch]), EPOCHS),
        (rule(lambda epoch: 1), EPOCHS),
    ],
)
def test_in_a_run_by_epochs(make, expected):
    assert steps_made(make) == expected


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (cosine(4), EPOCHS),
        (cosine(240), UPDATES),
        (every(2), REFUSED),
        (every(60), UPDATES),
        (drops(80, 160, 230), UPDATES),
        (every(1, 0.999), UPDATES),
        (rule(lambda step: min(1, step / 4)), UPDATES),
    ],
)
def test_in_a_run_by_updates(make, expected):
    assert steps_made(make, by_updates=True) == expected


def test_the_users_word_is_obeyed():
    assert steps_made(cosine(240), "epoch") == steps_made(cosine(100), "epoch") == EPOCHS
    assert steps_made(cosine(4), "step") == steps_made(every(2), "step", True) == UPDATES


def last_rate(make, **options):
    """After three epochs of 10 batches."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options |= {"train": batches(10, 1), "checkpoint": False, "tensorboard": False}
    quick_fit(None, model, optimizer, scheduler=make(optimizer), **options)
    return optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("make", [cosine(30), one_cycle(30)])
@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 4}, {"accumulate": 2, "scheduler_step": "step"}]
)
def test_a_schedule_sized_in_batches_reaches_its_end(make, options):
    assert last_rate(make, **options) < 1e-3


@pytest.mark.parametrize("accumulate", [1, 2])
def test_milestones_that_may_be_epochs_or_steps_need_the_users_word(accumulate):
    with pytest.raises(Refusal, match="scheduler_step="):
        last_rate(drops(10, 20, 29), accumulate=accumulate)
    assert last_rate(drops(10, 20, 29), accumulate=accumulate, scheduler_step="epoch") == 0.1
    assert last_rate(drops(10, 20, 29), accumulate=accumulate, scheduler_step="step") < 2e-4


def test_a_function_that_counts_its_calls_is_not_called_out_of_turn():
    calls = count(1)
    assert last_rate(rule(lambda _: 1 / next(calls))) == pytest.approx(0.025)


@pytest.mark.parametrize("by_epoch", [True, False])
def test_a_loop_of_ones_own_is_refused_after_its_first_epoch(by_epoch):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.1)
    scheduler = cosine(20)(optimizer)
    with (
        pytest.raises(Refusal, match="20 updates") if by_epoch else nullcontext(),
        trialyard.observe(None, epochs=4, direction="minimize", checkpoint={"s": scheduler}) as run,
    ):
        for _ in run.epochs():
            for step in run.steps(range(5)):
                optimizer.step()
                if step == 4 or not by_epoch:
                    scheduler.step()
    assert scheduler.last_epoch == (1 if by_epoch else 20)


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later = lr_scheduler.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]
        self.later.step()
        return self.later.get_last_lr()


def test_a_scheduler_that_holds_another_is_saved_and_resumed():
    for observers in [StopAt(4)], []:
        optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.1)
        options = {"scheduler": WarmUp(optimizer), "epochs": 5, "dir": "run"}
        with pytest.raises(KeyboardInterrupt) if observers else nullcontext():
            quick_fit(None, model, optimizer, observers=observers, **options)
    assert optimizer.param_groups[0]["lr"] == 0.1 / 2**4
    assert options["scheduler"].later.last_epoch == 4
    assert Path("run/attempt-2/best.pt").exists()


def test_a_slow_decay_that_would_vanish_by_updates_goes_by_epochs():
    scheduler = every(10, 0.95)(torch.optim.SGD([torch.ones(2)], lr=0.1))
    Schedule(scheduler, None, RunLength(20, 8000), "val_loss", "minimize").after_epoch(1, {})
    assert scheduler.last_epoch == 1


@pytest.mark.parametrize(
    ("make", "name", "low", "value", "steps"),
    [
        (cosine, "T_max", 2, 30, 3),
        (cosine, "T_max", 2, 100, 3),
        (cosine, "T_max", 28, 30, 30),
        (cosine, "width", 2, 30, 30),
    ],
)
def test_a_tuned_schedule_has_one_unit_over_its_whole_range(make, name, low, value, steps):
    (study := optuna.create_study()).enqueue_trial({name: value})
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.1)
    scheduler = make((trial := study.ask()).suggest_int(name, low, 100))(optimizer)
    quick_fit(trial, model, optimizer, scheduler=scheduler, train=batches(10, 1), checkpoint=False)
    assert scheduler.last_epoch == steps


def test_a_scheduler_of_timm_is_given_the_counts_of_epochs_and_updates():
    class Timm:
        def __init__(self):
            self.calls = []

        def step(self, epoch, metric=None):
            self.calls.append(("epoch", epoch, metric > 0))

        def step_update(self, num_updates, metric=None):
            self.calls.append(num_updates)

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    for epochs in 1, 2:
        quick_fit(scheduler=(scheduler := Timm()), epochs=epochs, accumulate=2, dir="run")
    assert scheduler.calls == [1, 2, ("epoch", 1, True), 3, 4, ("epoch", 2, True)]


def test_a_cosine_of_one_epochs_batches_is_not_taken_for_one_in_epochs():
    scheduler = cosine(100)(torch.optim.SGD(network().parameters(), lr=0.1))
    with pytest.raises(Refusal, match="scheduler_step"):
        Schedule(scheduler, None, RunLength(30, 3000), "val_loss", "minimize")
