"""A resumed loop is told if its optimizer or scheduler was not saved."""

from contextlib import suppress

import pytest
import torch
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LinearLR, SequentialLR
from training import StopAt

import trialyard


class Holder:
    def __init__(self, thing):
        self.thing = thing

    def state_dict(self):
        return self.thing.state_dict()

    def load_state_dict(self, state):
        self.thing.load_state_dict(state)


def train(folder, kind, is_scheduled, names, observers=()):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = kind(model.parameters(), lr=0.1)
    things = {"model": model, "optimizer": optimizer, "holder": Holder(optimizer)}
    if "optimizer" in names:
        first = Adam(model.parameters())  # It has done its work before the loop starts.
        model(torch.ones(1)).backward()
        first.step()
    if is_scheduled == "exponential":
        scheduler = ExponentialLR(optimizer, 0.5)
    elif is_scheduled:
        warm_up, decay = LinearLR(optimizer, total_iters=1), CosineAnnealingLR(optimizer, 4)
        scheduler = things["scheduler"] = SequentialLR(optimizer, [warm_up, decay], [1])
    saved = {name: things[name] for name in ["model", *names]}
    options = {"checkpoint": saved, "dir": folder, "observers": observers}
    with trialyard.observe(None, epochs=4, direction="minimize", **options) as run:
        for _ in run.epochs():
            optimizer.zero_grad()
            model(torch.ones(1)).square().backward()
            optimizer.step()
            if is_scheduled:
                scheduler.step()
            run.report(1.0)
    return model.weight.item()


@pytest.mark.parametrize(
    ("kind", "is_scheduled", "names", "lacking"),
    [
        (Adam, False, [], "Adam"),
        (Adam, True, ["optimizer"], "SequentialLR"),
        (SGD, True, ["scheduler"], "SGD"),
        (SGD, False, [], None),
        (Adam, "exponential", ["optimizer"], None),
        (Adam, True, ["optimizer", "scheduler"], None),
        (Adam, False, ["holder"], None),
    ],
)
def test_it_is_warned_exactly_when_its_result_changes(kind, is_scheduled, names, lacking, caplog):
    expected = train("undisturbed", kind, is_scheduled, names)
    with suppress(KeyboardInterrupt):
        train("interrupted", kind, is_scheduled, names, [StopAt(3)])
    assert "lacks" not in caplog.text
    assert (train("interrupted", kind, is_scheduled, names) == expected) == (lacking is None)
    assert f"lacks its {lacking}," in caplog.text if lacking else "lacks" not in caplog.text
