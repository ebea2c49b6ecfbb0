"""A validation value is that of the whole set, whatever the batches."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import whole_sets
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC
from training import accuracy, batches, data, network, quick_fit, rows
from whole_sets import macro_f1

from trialyard import evaluate, fit
from trialyard.trials.result import Refusal
from trialyard.trials.supervised import whole_set

SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 8)) for seed in range(24)]


@pytest.mark.parametrize("seed", SEEDS)
def test_fit_gives_the_values_of_the_whole_set_and_the_gradient_of_one_batch(seed):
    whole_sets.check(None, seed)


def expected(model, function, samples=40):
    x, y = data(samples).tensors
    return pytest.approx(float(function(model.eval()(x).detach(), y)), rel=1e-5)


def one_hot(target):
    return F.one_hot(target, 2).float()


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: F.mse_loss(o, one_hot(t)).sqrt(),
        lambda o, t: F.mse_loss(o, one_hot(t), reduction="sum").div_(len(t)),
        lambda o, t: F.l1_loss(o, one_hot(t), weight=1 + 3 * one_hot(t) * t[:, None]),
        lambda o, t: F.cross_entropy(o, one_hot(t), weight=torch.tensor([1.0, 5.0])),
        lambda o, t: F.kl_div(o.log_softmax(1), one_hot(t), reduction="batchmean"),
        lambda o, t: F.binary_cross_entropy_with_logits(o[:, 0], t.float(), weight=1 + 4.0 * t),
        lambda o, t: (o - one_hot(t)).square().sum(),
        lambda o, t: 1 - (o.softmax(1)[:, 1] * t).sum() / (o.softmax(1)[:, 1] + t).sum(),
    ],
)
def test_any_loss(loss):
    model = network()
    assert evaluate(model, batches(40, 7), loss=loss)["eval_loss"] == expected(model, loss)


def test_a_function_that_is_undefined_on_each_batch():
    def auroc(output, target):
        if len(set(target.tolist())) < 2:
            raise ValueError("Only one class.")
        return roc_auc_score(target, output.detach()[:, 1])

    model = network()
    options = {"metrics": {"auroc": auroc}, "monitor": "val_auroc", "direction": "maximize"}
    best = quick_fit(model=model, train=batches(9, 1), val=batches(40, 1), epochs=1, **options)
    assert best == expected(model, auroc)
    with pytest.raises(ValueError, match="one class"):
        evaluate(model, batches(1) * 2, metrics={"auroc": auroc})


def test_a_function_that_reads_more_than_its_arguments_is_averaged_by_batch():
    model, latest = network(), {}
    model.register_forward_pre_hook(lambda _, inputs: latest.update(x=inputs[0]))
    found = evaluate(model, batches(40, 7), loss=lambda o, t: latest["x"].square().mean() + 1)
    assert found["eval_loss"] == pytest.approx(data().tensors[0].square().mean() + 1)


def test_a_short_last_batch_that_is_not_the_first_dimension_is_not_padded():
    x, y = torch.randn(12, 1000, 10), torch.randint(10, (12, 1000))
    val = list(zip(x.split(48, 1), y.split(48, 1), strict=True))
    metrics = {"acc": lambda output, target: (output.argmax(-1) == target).float().mean()}
    found = evaluate(nn.Identity(), val, loss=lambda o, t: o.mean(), metrics=metrics)
    assert found["eval_acc"] == pytest.approx(metrics["acc"](x, y))


def test_a_contrastive_loss_is_that_of_its_batches_once_the_set_is_too_large(monkeypatch):
    def loss(output, target):
        scores, labels = output @ target.T, torch.arange(len(output))
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)

    val = [(torch.randn(8, 3), torch.randn(8, 3)) for _ in range(5)]
    whole = loss(*map(torch.cat, zip(*val, strict=True)))
    assert evaluate(nn.Identity(), val, loss=loss)["eval_loss"] == pytest.approx(whole)
    monkeypatch.setattr(whole_set, "MAX_PAIRED_SAMPLES", 39)
    expected = sum(loss(*batch) for batch in val) / 5
    assert evaluate(nn.Identity(), val, loss=loss)["eval_loss"] == pytest.approx(expected)


def test_outputs_of_several_parts_are_joined():
    def forward(model, batch):
        output = model(batch[0])
        return {"heads": [output, -output], "mean": output.mean()}, list(
            map(str, batch[1].tolist())
        )

    def metric(output, names):
        return macro_f1(output["heads"][1], torch.tensor(list(map(int, names)))) + output["mean"]

    model = network()
    found = evaluate(model, batches(40, 2), forward=forward, metrics={"m": metric})
    assert found["eval_m"] == expected(model, lambda o, t: macro_f1(-o, t) + o.mean())


@pytest.mark.parametrize("limit", [0, 300])
@pytest.mark.parametrize(
    ("function", "is_refused"),
    [
        (accuracy, False),
        (lambda o, t: o[t == 1].sum() / (t == 1).sum(), False),
        (lambda o, t: o.square().sum(), False),
        (lambda o, t: o.std(), True),
    ],
)
def test_past_the_limit_only_a_mean_or_sum_is_taken(function, is_refused, limit, monkeypatch):
    monkeypatch.setattr(whole_set, "MAX_KEPT_BYTES", limit)
    model = network()
    with pytest.raises(Refusal, match="metric object") if is_refused else nullcontext():
        found = evaluate(model, batches(40, 7), metrics={"m": function})
        assert found["eval_m"] == expected(model, function)
    with pytest.raises(Refusal, match="monitor=") if is_refused else nullcontext():
        evaluate(model, batches(40, 7), loss=function)
    assert "eval_loss" in evaluate(model, batches(), loss=function, metrics={"a": accuracy})


class Largest:
    """It has no reset, and takes a pair."""

    value = 0.0

    def update(self, pair):
        self.value = max(self.value, pair[0].abs().max().item())

    def compute(self):
        return self.value


def test_metric_objects_see_each_pass_alone_and_are_left_empty():
    model = network(dropout=0)
    metrics = MetricCollection({"auroc": MulticlassAUROC(2), "acc": MulticlassAccuracy(2)})
    metrics["auroc"].update(torch.rand(50, 2), torch.arange(50) % 2)
    frozen = torch.optim.SGD(model.parameters(), lr=0)
    quick_fit(None, model, frozen, metrics=metrics, epochs=2, dir="run")
    for row in rows(Path("run/epochs.csv")):
        assert float(row["auroc"]) == expected(model, MulticlassAUROC(2))
        assert float(row["val_auroc"]) == expected(model, MulticlassAUROC(2), 20)
    assert not metrics["auroc"].update_count
    own = Largest()
    found = evaluate(model, batches(), metrics={"m": own})["eval_m"]
    assert found == expected(model, lambda o, _: o.abs().max()) and not own.value


def test_the_last_batch_is_not_dropped_unless_the_model_refuses_it():
    model, loader = network(), DataLoader(data(), 16, drop_last=True)
    found = evaluate(model, loader, loss=F.cross_entropy)["eval_loss"]
    assert found == expected(model, F.cross_entropy) and len(loader) == 2
    fixed = evaluate(model, loader, loss=lambda o, t: F.cross_entropy(o.view(16, 2), t))
    assert fixed == evaluate(model, list(loader), loss=F.cross_entropy)


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 9)

    def forward(self, input_ids, labels):
        logits = self.table(input_ids)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return SimpleNamespace(logits=logits, loss=loss)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_models_own_loss_counts_its_shifted_labels(compiled):
    def perplexity(logits, labels):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]).exp()

    model = NextToken()
    tokens = torch.randint(9, (6, 8))
    labels = tokens.masked_fill(
        torch.arange(8) >= torch.tensor([[8], [7], [2], [3], [5], [2]]), -100
    )
    parts = [
        {"input_ids": tokens[i : i + 2, :longest], "labels": labels[i : i + 2, :longest]}
        for i, longest in ((0, 8), (2, 3), (4, 5))
    ]
    used = torch.compile(copy.deepcopy(model), backend="eager") if compiled else model
    loss = model(tokens, labels).loss.detach()
    found = evaluate(used, parts, metrics={"p": perplexity})
    assert found == pytest.approx({"eval_loss": loss.item(), "eval_p": loss.exp().item()})


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


@pytest.mark.parametrize("size", [1, 13])
@pytest.mark.parametrize(
    "metric",
    [
        lambda o, t: (o - t).abs().max(),
        lambda o, t: (o.mul_(3) - t).square().mean().sqrt(),
        lambda o, t: ((o > 0) * t).sum().item() / t.sum().item(),
        lambda o, t: torch.corrcoef(torch.stack([o, t]))[0, 1],
    ],
)
def test_a_batch_of_one_sample_does_not_spoil_a_metric(metric, size):
    model = Squeezing(data().tensors[0].shape[1], 1)
    found = evaluate(model, DataLoader(data(), size), metrics={"m": metric})
    assert list(found.values()) == [expected(model, metric)]


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: F.cross_entropy(o, t, reduction="sum") - 0.5 * torch.sum(1 - o.square()),
        lambda o, t: F.cross_entropy(o, t, reduction="none").sum(),
        nn.MultiMarginLoss(reduction="sum"),
        lambda o, t: torch.stack([F.cross_entropy(o, t), o.square().mean()]).sum(),
        lambda o, t: F.cross_entropy(o, t, reduction="sum") * (1 / len(t)),
        lambda o, t: (o - one_hot(t)).square().sum(),
        lambda o, t: (o - one_hot(t)).square().sum() / 5,
        lambda o, t: 0.5 * (o - one_hot(t)).abs().mean(1).sum() + o.square().sum(),
        lambda o, t: ((o - one_hot(t)).square() / len(t)).sum(),
        lambda o, t: (o - one_hot(t)).square().mean(0).sum(),
        lambda o, t: (o - one_hot(t)).square().sum() / len(t),
        lambda o, t: (o - one_hot(t)).norm() ** 2,
        lambda o, t: sum(F.cross_entropy(o, t, reduction="none")),
        lambda o, t: -o.log_softmax(1)[t > 0, 1].mean(),
        lambda o, t: 1 - 2 * ((o[:, 1] * (t > 0)).sum() / (t > 0).sum()),
    ],
)
def test_accumulated_sums_and_means_give_the_update_of_one_batch(loss):
    def weights(size):
        torch.manual_seed(0)
        model, train = network(), DataLoader(data(), size)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        options = {"loss": loss, "epochs": 1, "accumulate": 40 // size, "checkpoint": False}
        fit(None, model, optimizer, train=train, val=train, direction="minimize", **options)
        return nn.utils.parameters_to_vector(model.parameters())

    torch.testing.assert_close(weights(10), weights(40))


@pytest.mark.parametrize("limit", [0, 10**6])
@pytest.mark.parametrize("size", [7, 8, 32])
def test_a_sum_that_is_divided_by_the_batch_size_is_a_mean(size, limit, monkeypatch):
    def loss(output, target):
        return (F.cross_entropy(output, target, reduction="sum") + output.square().sum()) / size

    metrics = {
        "percent": lambda o, t: (100.0 * (o.argmax(1) == t).sum() / size).item(),
        "share": lambda o, t: (o.argmax(1) == t).sum().item() / size,
        "count": lambda o, t: (o.argmax(1) == t).sum().item(),
    }
    monkeypatch.setattr(whole_set, "MAX_KEPT_BYTES", limit)
    found = evaluate(model := network(), batches(40, size), loss=loss, metrics=metrics, tag="")
    assert found.pop("count") == expected(model, metrics.pop("count"))
    for name, function in ({"loss": loss} | metrics).items():
        assert found[name] * 40 / size == expected(model, function)


def test_outputs_in_a_dataclass_are_joined():
    @dataclass
    class Output:
        scores: torch.Tensor

    options = {"forward": lambda model, batch: (Output(model(batch[0])), batch[1])}
    metrics = {"m": lambda output, _: output.scores.std()}
    found = evaluate(model := network(), batches(40, 4), metrics=metrics, **options)
    assert found["eval_m"] == expected(model, lambda o, _: o.std())


@pytest.mark.parametrize("size", [40, 16, 4])
def test_a_sum_with_a_term_that_is_kept_on_the_model_is_the_total(size):
    model = network()
    model.register_forward_hook(lambda own, _, output: setattr(own, "kl", (output**2).sum()))

    def loss(output, target):
        return ((output - one_hot(target)) ** 2).sum() + model.kl

    found = evaluate(model, DataLoader(data(40), size), loss=loss)["eval_loss"]
    assert found == expected(model, loss)


def test_a_function_that_is_written_for_one_sample_is_averaged_over_them():
    model, loader = network(), DataLoader(data(40), 1)
    metrics = {"acc": lambda output, target: (output.argmax() == target).float().mean()}
    found = evaluate(
        model, loader, loss=lambda o, t: 1 * F.cross_entropy(o[0], t[0]), metrics=metrics
    )
    assert found["eval_acc"] == expected(model, accuracy)
    assert found["eval_loss"] == expected(model, F.cross_entropy)


def test_such_a_sum_that_is_divided_by_the_models_count_is_a_mean():
    model = network()
    model.register_forward_hook(lambda own, _, output: setattr(own, "mu", output))

    def loss(output, target):
        return (((output - one_hot(target)) ** 2).sum() + (model.mu**2).sum()) / len(model.mu)

    found = evaluate(model, DataLoader(data(40), 16), loss=loss)["eval_loss"]
    assert found == expected(model, loss)


def test_a_function_of_the_samples_order_gets_all_of_them_though_they_come_one_by_one():
    def peak(output, _):
        return output[:, 0].abs().cumsum(0).mean()

    found = evaluate(model := network(), DataLoader(data(40), 1), loss=peak)["eval_loss"]
    assert found == expected(model, peak)


def test_the_calls_that_tell_a_sum_leave_no_trace_in_the_loss():
    def loss(output, target):
        calls.append(len(target))
        return (output - one_hot(target)).square().sum()

    calls = []
    quick_fit(loss=loss, train=batches(16, 8), val=batches(5, 5), accumulate=2, epochs=1)
    assert calls == [8, 8, 5]


def f1(scores, labels):
    return macro_f1(scores.reshape(-1, 3), labels.reshape(-1))


TIME_FIRST = {
    "by token": (lambda y: y.T, f1),
    "flat labels": (lambda y: y.T.flatten(), f1),
    "labels by sample": (lambda y: y, lambda o, t: f1(o.transpose(0, 1), t)),
    "shifted": (lambda y: y.T, lambda o, t: f1(o[1:], t[1:])),
    "last step": (lambda y: y[:, 0], lambda o, t: f1(o[-1], t)),
    "whole sequences": (lambda y: y.T, lambda o, t: (o.argmax(2) == t).all(0).float().mean()),
}


@pytest.mark.parametrize("size", [8, 9])
@pytest.mark.parametrize("case", TIME_FIRST)
def test_outputs_that_have_time_first_are_joined_by_sample(case, size):
    def collate(samples):
        x, y = map(torch.stack, zip(*samples, strict=True))
        return x.transpose(0, 1), arrange(y)

    arrange, metric = TIME_FIRST[case]
    torch.manual_seed(0)
    labels = torch.randint(3, (40, 5))
    samples = list(zip(2 * F.one_hot(labels) + torch.randn(40, 5, 3), labels, strict=True))
    loader, whole = DataLoader(samples, size, collate_fn=collate), metric(*collate(samples))
    # If all batches are equal, only the loader's batch size tells which dimension is time.
    for val in [loader, list(loader)] if 40 % size else [loader]:
        assert evaluate(nn.Identity(), val, metrics={"m": metric})["eval_m"] == pytest.approx(whole)


def test_forecasts_that_are_as_long_as_a_batch_keep_their_order():
    def change(output, _):
        return output.diff(dim=0).abs().mean()

    x = torch.randn(32, 8, 2)
    loader = DataLoader(list(zip(x, x, strict=True)), 8)
    found = evaluate(nn.Identity(), loader, metrics={"m": change})["eval_m"]
    assert found == pytest.approx(change(x, x).item())


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: (o - t).square().sum(),
        lambda o, t: (o - t).square().sum() / o.shape[1],
        lambda o, t: (o - t).square().mean(1).sum(),
        lambda o, t: ((o - t).square() * (t > 0)).sum(),
    ],
)
def test_accumulated_batches_that_have_time_first_give_the_update_of_one(loss):
    def weights(size):
        torch.manual_seed(0)
        model, x, y = nn.Linear(3, 1), torch.randn(9, 12, 3), torch.randn(9, 12, 1)
        y[:, :4] = -1  # With the mask, the first batch's loss is 0.
        train = list(zip(x.split(size, 1), y.split(size, 1), strict=True))
        options = {"train": train, "val": train, "loss": loss, "accumulate": len(train)}
        quick_fit(None, model, torch.optim.SGD(model.parameters(), 0.01), epochs=2, **options)
        return model.weight

    torch.testing.assert_close(weights(4), weights(12))


class TwoHeads(nn.Linear):
    def forward(self, x):
        return {"logits": (logits := super().forward(x)), "extra": logits.square().mean()}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_a_function_may_take_the_logits_from_the_output_by_itself():
    def loss(output, target):
        return F.cross_entropy(output["logits"], target) + output["extra"]

    model, (x, y) = TwoHeads(data().tensors[0].shape[1], 2), data().tensors
    metrics = {"a": lambda o, t: macro_f1(o["logits"], t), "b": lambda o, t: macro_f1(o.logits, t)}
    best = quick_fit(model=model, loss=loss, metrics=metrics, val=batches(40, 7), epochs=1)
    assert best == pytest.approx(loss(model(x), y).item())
    found = evaluate(model, batches(40, 7), metrics=metrics | {"c": macro_f1})
    assert list(found.values()) == pytest.approx([macro_f1(model(x)["logits"], y).item()] * 3)
    with pytest.raises(ValueError, match="only the output's logits"):
        evaluate(model, batches(), metrics={"m": lambda output, _: output["extra"]})
    for mistaken in (lambda o, t: F.cross_entropy(o, t + 2), lambda o, t: o[99].sum()):
        for given in ({"loss": mistaken}, {"metrics": {"m": mistaken}}):
            with pytest.raises(IndexError, match="out of bounds"):
                evaluate(model, batches(), **given)


def test_a_metric_of_scikit_learn_gets_the_target_first():
    def missed(y_true, y_pred):
        return (y_true - y_pred.argmax(1)).float().mean()

    class Missed(nn.Module):
        def forward(self, y_true, y_pred):
            return missed(y_true, y_pred)

    class Counted(list):
        def update(self, y_true, y_pred):
            self.extend((y_true - y_pred.argmax(1)).tolist())

        def compute(self):
            return sum(self) / len(self)

    model, (x, y) = nn.Linear(4, 2), map(torch.cat, zip(*batches(), strict=True))
    metrics = {"function": missed, "module": Missed(), "object": Counted()}
    found = evaluate(model, batches(), loss=Missed(), metrics=metrics)
    assert list(found.values()) == pytest.approx([missed(y, model(x)).item()] * 4)


def test_a_loss_that_is_no_module_keeps_its_count_and_its_tensors():
    def centered(output, target):
        nonlocal calls
        calls += 1
        seen.add_(len(target))
        return output.square().mean().sqrt()

    calls, seen = 0, torch.zeros(())
    evaluate(nn.Linear(4, 2), batches(), loss=centered)
    assert (calls, seen) == (3, 40)


def test_a_loss_with_a_state_is_left_as_one_call_for_each_batch_leaves_it():
    class Centered(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.seen = 0, torch.zeros(())
            self.register_buffer("center", torch.zeros(2))

        def forward(self, output, target):
            self.calls += 1
            self.seen += len(target)
            self.center.lerp_(output.detach().mean(0), 0.5)
            return (output - self.center).square().mean().sqrt()

    model, ours, plain = network().eval(), Centered(), Centered()
    evaluate(model, batches(), loss=lambda *pair: ours(*pair))
    for x, y in batches():
        plain(model(x), y)
    assert (ours.calls, ours.seen) == (3, 40) and ours.center.equal(plain.center)
