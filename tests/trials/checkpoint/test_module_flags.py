"""What a run changes in a model beside its weights, such as a frozen layer, survives a resume."""

from contextlib import suppress

import numpy
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from training import StopAt, attempt, batches, quick_fit

import trialyard
from trialyard.trials.context import Interrupted


def frozen_network():
    trialyard.set_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))
    model[0].requires_grad_(False)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def change(model):
    model[0].requires_grad_(True)
    model[3].bias.requires_grad_(False)
    model[1].eval()
    model[2].p = numpy.float32(0.5)


def by_own_loop(folder, observers):
    model, optimizer = frozen_network()
    model[0].requires_grad_(True)
    options = {"checkpoint": {"model": model, "optimizer": optimizer}, "observers": observers}
    with trialyard.observe(None, epochs=4, direction="minimize", dir=folder, **options) as run:
        model[0].requires_grad_(False)  # The block may still prepare the model.
        for epoch in run.epochs():
            if epoch == 2:
                change(model)
            for x, y in run.steps(batches()):
                optimizer.zero_grad()
                cross_entropy(model(x), y).backward()
                optimizer.step()
            run.report(-epoch)
    return model


def by_fit(folder, observers, checkpoint=True):
    model, optimizer = frozen_network()

    class Change(trialyard.Observer):
        def on_epoch_start(self, progress):
            if progress.epoch == 2:
                change(model)

    options = {"observers": [Change(), *observers], "checkpoint": checkpoint}
    quick_fit(None, model, optimizer, epochs=4, dir=folder, **options)
    return model


@pytest.mark.parametrize("job", [by_own_loop, by_fit, lambda *given: by_fit(*given, "trainable")])
def test_a_run_that_unfreezes_a_layer_resumes_exactly(job):
    expected = job("undisturbed", [])
    for epoch in (3, 4):  # The second checkpoint has to pass on what the first one held.
        with suppress(KeyboardInterrupt):
            job("interrupted", [StopAt(epoch)])
    found = job("interrupted", [])
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert not torch.equal(found[0].weight, frozen_network()[0][0].weight)


def test_a_layer_that_the_user_unfreezes_between_two_runs_is_trained():
    quick_fit(None, *frozen_network(), epochs=2, dir="run")
    model, optimizer = frozen_network()
    before = model[0].requires_grad_(True).weight.clone()
    quick_fit(None, model, optimizer, epochs=3, dir="run")
    assert not torch.equal(model[0].weight, before)


class Shifted(nn.Linear):
    """Like a layer that merges an adapter into its weights for evaluation."""

    def train(self, mode=True):
        if mode != self.training:
            self.bias.data += -1 if mode else 1
        return super().train(mode)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", [lambda: torch.jit.script(nn.Dropout()), lambda: Shifted(8, 8)])
def test_a_model_that_arrives_in_eval_mode_resumes_exactly(make):
    def job(folder, *observers):
        trialyard.set_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), make(), nn.Linear(8, 2)).eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        quick_fit(None, model, optimizer, epochs=4, dir=folder, observers=observers)
        return model.state_dict()

    with suppress(KeyboardInterrupt):
        job("interrupted", StopAt(3))
    torch.testing.assert_close(job("interrupted"), job("undisturbed"), rtol=0, atol=0)


def test_a_change_at_the_top_of_an_epoch_is_made_once_when_that_epoch_resumes(tmp_path):
    seen = []

    def job(**leaving):
        model, optimizer = frozen_network()
        options = {"checkpoint": {"model": model, "optimizer": optimizer}, "resume_steps": True}
        with (
            attempt(tmp_path, **leaving),
            trialyard.observe(None, epochs=2, direction="minimize", **options) as run,
        ):
            for _ in run.epochs():
                model[2].p *= 2
                model[1].momentum = None if model[1].momentum else 0.1
                model[0].requires_grad_(not model[0].weight.requires_grad)
                for _ in run.steps(range(4)):
                    optimizer.step()
                    seen.append((model[2].p, model[1].momentum, model[0].weight.requires_grad))
                run.report(1.0)

    for _ in range(2):
        with pytest.raises(Interrupted):
            job(stop_at_check=3)
        assert len(seen) % 4
    job()
    assert seen == [(0.2, None, True)] * 4 + [(0.4, 0.1, False)] * 4
