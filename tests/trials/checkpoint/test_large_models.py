"""Loading in place, tied and frozen weights, and ``load_into``."""

import logging
import os
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from training import StopAt, network, quick_fit

import trialyard
from trialyard.hpo.analysis.results import TrialResult
from trialyard.trials.checkpoint import files
from trialyard.trials.checkpoint.manager import CheckpointManager


def result():
    best = next(Path("run").glob("attempt-*/best.pt"))
    return TrialResult(number=0, value=0.0, params={}, dir=None, checkpoint=best)


def same(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def save_and_restore(saved, restored):
    for objects in (saved, restored):
        options = {"direction": "minimize", "dir": "run", "checkpoint": objects}
        with trialyard.observe(None, epochs=1, **options) as run:
            for _ in run.epochs():
                run.report(1)


class Mixed(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(300, 100), nn.Linear(100, 300, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last).bfloat16()
        self.register_buffer("empty", torch.ones(0))
        self.register_buffer("view", torch.rand(20)[5:15:2])
        self.register_buffer("flag", torch.rand(3) > 0.5)


def test_weights_go_straight_into_the_model_and_tied_ones_are_stored_once(monkeypatch):
    first, second, read = Mixed(), Mixed(), []
    monkeypatch.setattr(
        files, "read", lambda path, stock=files.read: read.append(path.name) or stock(path)
    )
    save_and_restore({"model": first}, {"model": second})
    assert same(first, second)
    assert read == ["resume-1.pt"]
    assert result().checkpoint.stat().st_size < 1.2 * first.embed.weight.nbytes


def test_weights_that_are_laid_out_otherwise_load_all_the_same():
    first, second = Mixed(), Mixed(tied=False).to(memory_format=torch.contiguous_format).double()
    save_and_restore({"model": first}, {"model": second})
    assert same(first.double(), second)


def test_sparse_tensors_load():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    first.register_buffer("graph", torch.eye(3).to_sparse())
    second.register_buffer("graph", torch.zeros(3, 3).to_sparse())
    save_and_restore({"model": first}, {"model": second})
    assert torch.equal(second.graph.to_dense(), torch.eye(3))
    assert torch.equal(first.weight, second.weight)


def test_a_model_is_put_back_when_a_later_object_does_not_fit(caplog):
    def objects(size):
        torch.manual_seed(size)
        return {"model": nn.Linear(1500, 1500), "other": nn.Linear(size, 1)}

    fresh = objects(3)
    save_and_restore(objects(2), fresh)
    assert "no longer fits" in caplog.text
    assert all(map(same, fresh.values(), objects(3).values()))


def frozen_model(seed=0):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 300))
    return nn.Sequential(body.requires_grad_(False), nn.Linear(300, 2))


def test_trainable_leaves_frozen_weights_out_and_resumes_exactly():
    expected = frozen_model()
    quick_fit(model=expected, checkpoint="trainable")
    with pytest.raises(KeyboardInterrupt):
        quick_fit(model=frozen_model(), checkpoint="trainable", dir="run", observers=[StopAt(3)])
    assert [name for name in result().weights["model"] if "weight" in name] == ["1.weight"]
    quick_fit(model=(model := frozen_model()), checkpoint="trainable", dir="run")
    assert same(model, expected)


def test_trainable_notices_other_frozen_weights(caplog):
    quick_fit(model=(trained := frozen_model()), checkpoint="trainable", dir="run", epochs=1)
    assert same(result().load_into(frozen_model()), trained)
    result().load_into(frozen_model().bfloat16())
    with pytest.raises(ValueError, match="load the same pretrained weights"):
        result().load_into(frozen_model(seed=1))
    quick_fit(model=frozen_model(seed=1), checkpoint="trainable", dir="run")
    assert "no longer fits" in caplog.text


def test_trainable_saves_a_frozen_weight_that_changes_without_a_gradient():
    model = frozen_model()
    model.register_forward_hook(lambda *_: model[0][0].bias.data.add_(1) is None or None)
    quick_fit(model=model, checkpoint="trainable", dir="run", epochs=1)
    assert same(result().load_into(frozen_model()), model)


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": nn.DataParallel,
    "part compiled": lambda model: nn.Sequential(
        torch.compile(model[0], backend="eager"), *model[1:]
    ),
}


@pytest.mark.parametrize("saved_as", WRAPPERS)
def test_load_into_sees_through_wrappers_on_either_side(saved_as):
    model = network()
    save_and_restore({"net": WRAPPERS[saved_as](model)}, {"net": WRAPPERS[saved_as](model)})
    for wrap in WRAPPERS.values():
        target = wrap(network())
        assert result().load_into(target) is target
        assert same(target, model)


def test_load_into_refuses_another_model():
    quick_fit(dir="run", epochs=1)
    with pytest.raises(ValueError, match="lack 'weight'"):
        result().load_into(nn.Linear(2, 2))


def test_slow_saving_is_pointed_out_once(monkeypatch, caplog):
    quick_fit()
    assert not caplog.text
    lost = [0.0]
    monkeypatch.setattr(CheckpointManager, "_has_said_it_is_slow", False)
    monkeypatch.setattr(time, "monotonic", lambda stock=time.monotonic: stock() + sum(lost))
    monkeypatch.setattr(os, "fsync", lambda _: lost.append(60))
    with caplog.at_level(logging.WARNING):
        quick_fit()
    assert caplog.text.count("checkpoint_every='10m'") == 1


@pytest.mark.parametrize("change", [lambda w: w[:, 1:].zero_(), lambda w: w.add_(5e-4)])
def test_trainable_notices_a_change_in_some_columns_and_a_slight_one(change):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 2))

    quick_fit(
        model=model(),
        train=(data := [(torch.ones(2, 64), torch.tensor([0, 1]))]),
        val=data,
        checkpoint="trainable",
        dir="run",
    )
    change((other := model())[0].weight)
    with pytest.raises(ValueError, match="load the same pretrained weights"):
        result().load_into(other)


def test_best_weights_without_a_manifest_are_set_aside_and_not_deleted(tmp_path):
    quick_fit(dir="run")
    for manifest in list(tmp_path.rglob("resume-*.pt")):
        manifest.unlink()
    quick_fit(dir="run")
    assert len(list(tmp_path.glob("run/set-aside-*/best.pt"))) == 1
