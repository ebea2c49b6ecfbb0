import copy
import gc
import multiprocessing
import weakref
from collections import UserDict, namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader
from training import (
    Ledger,
    Recorder,
    StopAt,
    accuracy,
    attempt,
    batches,
    data,
    network,
    quick_fit,
    rows,
)

from trialyard import Observer, evaluate, fit
from trialyard.hpo.analysis.study_results import StudyResults
from trialyard.hpo.worker.run_trial import run_trial
from trialyard.observers import CSVBatchLogger, GroupMeter
from trialyard.trials.batches import default_device, to_device
from trialyard.trials.context import Interrupted
from trialyard.trials.result import Refusal


def per_sample(output, target):
    return cross_entropy(output, target, reduction="none")


def twins():
    model = network(dropout=0)
    return model, copy.deepcopy(model)


def test_fit_trains_exactly_as_a_bare_loop():
    model = network()
    bare = copy.deepcopy(model)
    train = DataLoader(data(), batch_size=16, shuffle=True)
    torch.manual_seed(0)
    quick_fit(model=model, train=train, clip_grad_norm=0.1, device="cpu")
    torch.manual_seed(0)
    optimizer = SGD(bare.parameters(), lr=0.1)
    for _ in range(3):
        for x, y in train:
            optimizer.zero_grad()
            cross_entropy(bare(x), y).backward()
            nn.utils.clip_grad_norm_(bare.parameters(), 0.1)
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), bare.state_dict(), rtol=0, atol=0)


def test_accumulating_equals_larger_batches_also_at_a_ragged_end():
    small, large = twins()
    quick_fit(model=small, train=batches(43, 4), accumulate=4)
    quick_fit(model=large, train=batches(43, 16))
    torch.testing.assert_close(small.state_dict(), large.state_dict())


def test_the_best_weights_give_the_best_value_again():
    study = optuna.create_study(direction="maximize")
    options = {"metrics": {"acc": accuracy}, "monitor": "val_acc", "epochs": 5}
    study.optimize(lambda trial: quick_fit(trial, **options), n_trials=1)
    saved = torch.load(Path("runs", study.best_trial.user_attrs["yard:checkpoint"]))
    model = network()
    model.load_state_dict(saved["model"])
    assert set(saved) == {"model", "optimizer"}
    assert evaluate(model, batches(20), metrics={"acc": accuracy}) == {
        "eval_acc": pytest.approx(study.best_value)
    }
    assert study.best_value == max(study.best_trial.intermediate_values.values())
    assert StudyResults.of(study).metrics == ["val_acc"] and "value" in study.trials_dataframe()


def test_validation_comes_every_so_often_and_at_the_last():
    study = optuna.create_study()
    study.optimize(lambda trial: quick_fit(trial, epochs=7, eval_every=3), n_trials=1)
    assert list(study.best_trial.intermediate_values) == [3, 6, 7]


@pytest.mark.parametrize(
    ("make", "options", "steps"),
    [
        (lambda o: lr_scheduler.StepLR(o, 1), {}, 3),
        (lambda o: lr_scheduler.StepLR(o, 1), {"scheduler_step": "step"}, 9),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9), {}, 9),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=6), {"accumulate": 2}, 6),
        (lr_scheduler.ReduceLROnPlateau, {"eval_every": 2}, 2),
    ],
)
def test_each_scheduler_is_stepped_in_its_own_way(make, options, steps):
    model = network()
    optimizer = SGD(model.parameters(), lr=0.1)
    scheduler = make(optimizer)
    quick_fit(None, model, optimizer, scheduler=scheduler, **options)
    assert scheduler.last_epoch == steps


def test_a_plateau_scheduler_that_minimizes_is_never_given_an_accuracy():
    model, heard = network(), Recorder()
    optimizer = SGD(model.parameters(), lr=0.1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, threshold=0)
    options = {"metrics": {"acc": accuracy}, "monitor": "val_acc", "direction": "maximize"}
    quick_fit(None, model, optimizer, scheduler=scheduler, observers=[heard], **options)
    assert scheduler.best == min(p.metrics["val_loss"] for p in heard.of("epoch"))


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_mixed_precision(dtype):
    model, seen = network(), set()
    model[0].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    assert quick_fit(model=model, amp=True, amp_dtype=dtype, epochs=20, dir="r", device="cpu") < 0.6
    assert seen == {dtype or torch.bfloat16}
    assert ("scaler" in torch.load("r/attempt-1/best.pt")) == (dtype is not None)


def test_rounds_go_on_where_the_last_one_ended():
    model, seen = network(), []
    model.register_forward_pre_hook(
        lambda m, x: seen.append(int(x[0][0, 0])) if m.training else None
    )
    train = [(torch.full((1, 4), float(i)), torch.tensor([0])) for i in range(5)]
    quick_fit(model=model, train=train, steps_per_epoch=3)
    assert seen == [0, 1, 2, 3, 4, 0, 1, 2, 3]


def test_a_finished_fit_holds_on_to_no_model_and_no_loader_worker(tmp_path):
    quick_fit()  # torch's first optimizer keeps its caller's frame.
    children = set(multiprocessing.active_children())
    gc.disable()
    try:
        model = network()
        alive = weakref.ref(model)
        with attempt(tmp_path):
            quick_fit(model=model, train=DataLoader(data(), 2, num_workers=1), steps_per_epoch=2)
        del model
        assert alive() is None
        assert set(multiprocessing.active_children()) <= children
    finally:
        gc.enable()


def test_a_loader_that_knows_its_place_is_not_replayed():
    class Stream:
        place = loaded = 0

        def __iter__(self):
            while True:
                self.place += 1
                self.loaded += 1
                yield batches()[0]

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    quick_fit(train=Stream(), steps_per_epoch=4, epochs=2, dir="run")
    stream = Stream()
    quick_fit(train=stream, steps_per_epoch=4, epochs=3, dir="run")
    assert (stream.place, stream.loaded) == (12, 4)


class Classifier(nn.Module):
    """Called and answering as Hugging Face's models are."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        logits = self.inner(input_ids * attention_mask)
        loss = None if labels is None else cross_entropy(logits, labels)
        return SimpleNamespace(logits=logits, loss=loss)


class TakesDict(Classifier):
    def forward(self, batch):
        return self.inner(batch["x"])


class TwoInputs(Classifier):
    def forward(self, left, right):
        return self.inner(left + right)


def encoded(x, y):
    return UserDict(input_ids=x, attention_mask=torch.ones_like(x), labels=y, id=list(map(str, y)))


@pytest.mark.parametrize(
    ("wrap", "shape", "options"),
    [
        (Classifier, encoded, {}),
        (Classifier, encoded, {"loss": None}),
        (Classifier, lambda x, y: (encoded(x, y), y), {}),
        (nn.Sequential, lambda x, y: {"image": x, "label": y}, {}),
        (TakesDict, lambda x, y: {"x": x, "y": y}, {}),
        (TwoInputs, lambda x, y: (x / 2, x / 2, y), {}),
        (nn.Sequential, lambda x, y: (y, x), {"forward": lambda m, b: (m(b[1]), b[0])}),
        (nn.Sequential, lambda x, y: (x, y), {"loss": per_sample}),
    ],
)
def test_every_kind_of_batch_trains_alike(wrap, shape, options):
    plain, other = twins()
    train, val = ([shape(*batch) for batch in batches(samples)] for samples in (40, 20))
    best = quick_fit(model=wrap(other), train=train, val=val, metrics={"a": accuracy}, **options)
    assert best == pytest.approx(quick_fit(model=plain))


def test_tuning_for_the_worst_group():
    grouped = [(x, y, (x[:, 2] > 0).long() + 2 * y) for x, y in batches(60)]
    model = network()
    best = quick_fit(
        model=model,
        train=grouped,
        val=grouped,
        loss=per_sample,
        groups=5,
        monitor="val_worst_group_loss",
        epochs=1,
        dir="run",
        device="cpu",
    )
    x, y, group = map(torch.cat, zip(*grouped, strict=True))
    output = model.eval()(x).detach()
    assert best == pytest.approx(max(per_sample(output, y)[group == g].mean() for g in range(4)))
    worst = min(accuracy(output[group == g], y[group == g]) for g in range(4))
    assert float(rows(Path("run/epochs.csv"))[0]["val_worst_group_acc"]) == pytest.approx(worst)
    (row,) = rows(Path("run/batches.csv"))
    assert row["processed_data_count_group:1"] == str(int((group == 1).sum()))
    assert row["avg_loss_group:4"] == ""


def test_a_batch_logger_of_ones_own_replaces_the_default():
    grouped = [(x, y, y) for x, y in batches()]
    own = CSVBatchLogger(GroupMeter(2), every_n_steps=1)
    quick_fit(train=grouped, val=grouped, loss=per_sample, groups=2, observers=[own], dir="run")
    assert [row["batch"] for row in rows(Path("run/batches.csv"))] == list("123" * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val_acc"}, "is not measured"),
        ({"metrics": {"fit": accuracy}, "monitor": "val_fit"}, "which way"),
        ({"metrics": [accuracy]}, "dict of functions"),
        ({"train": iter(batches())}, "only once"),
        ({"val": iter(batches())}, "only once"),
        ({"train": data()}, "such as a DataLoader"),
        ({"train": [torch.ones(2, 4)]}, "forward="),
        ({"train": [{"x": torch.ones(2, 4)}]}, "its target must be under"),
        ({"loss": None}, "has no loss"),
        ({"loss": nn.CrossEntropyLoss}, "with the brackets"),
        ({"groups": 2}, r"\(input, target, group\)"),
        ({"groups": 2, "train": [(x, y, y) for x, y in batches()]}, "reduction='none'"),
        ({"accumulate": 0}, "accumulate"),
        ({"clip_grad_norm": -1}, "clip_grad_norm"),
        ({"scheduler_step": "batch"}, "scheduler_step"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        quick_fit(**options)


def test_evaluate_averages_by_sample_in_full_precision():
    model = network(dropout=0.9)
    x, y = data().tensors
    results = evaluate(model, batches(40, 16), loss=cross_entropy, metrics={"a": accuracy}, tag="t")
    output = model.eval()(x).detach()
    expected = {"t_loss": cross_entropy(output, y).item(), "t_a": accuracy(output, y).item()}
    assert results == pytest.approx(expected)
    third = torch.tensor(1 / 3, dtype=torch.bfloat16)
    many = evaluate(model, batches(1) * 2000, metrics={"third": lambda *_: third})
    assert many == {"eval_third": pytest.approx(third.item(), abs=1e-9)}


def test_evaluate_gives_each_module_its_mode_back_also_on_an_error():
    model, seen = network(), []
    model[2].eval()
    model[0].register_forward_hook(lambda m, _, out: seen.append((m.training, out.requires_grad)))
    evaluate(model, batches(1), grad=True)
    with pytest.raises(ZeroDivisionError):
        evaluate(model, batches(1), metrics={"bad": lambda *_: 1 / 0})
    assert seen == [(False, True), (False, False)]
    assert [module.training for module in model.modules()] == [True, True, True, False, True]


def test_evaluate_tells_its_observers_and_uses_a_placement_function():
    heard = Recorder()
    results = evaluate(
        network(),
        batches(),
        metrics={"sum": lambda _, target: target.sum()},
        device=lambda batch: (batch[0], batch[1] * 0),
        tag="test",
        observers=[heard],
    )
    assert [hook for hook, _ in heard.heard] == ["start", *["step_start", "step"] * 3, "end"]
    assert [(p.phase, p.batch_size) for p in heard.of("step")] == [("test", n) for n in (16, 16, 8)]
    assert heard.of("end")[0].metrics == results == {"test_sum": 0}


def test_evaluation_can_be_interrupted(tmp_path):
    with attempt(tmp_path, stop_at_check=2), pytest.raises(Interrupted):
        evaluate(network(), batches())


def test_nested_batches_reach_the_device_with_their_types():
    @dataclass
    class Sample:
        x: torch.Tensor

    pair, one = namedtuple("Pair", "a b"), torch.ones(1)
    batch = UserDict(deep=[pair(one, "text"), {"sample": Sample(one)}])
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is UserDict
    assert moved["deep"][0].a.is_meta and moved["deep"][1]["sample"].x.is_meta
    assert moved["deep"][0].b == "text"
    assert batch["deep"][0].a.is_cpu


def test_an_observer_that_leaves_the_model_in_eval_mode_does_not_switch_dropout_off():
    model, modes = network(), []

    class Sampler(Observer):
        def on_step(self, progress):
            modes.append(model.training)

        def on_epoch(self, progress):
            model.eval()

    quick_fit(model=model, observers=[Sampler()])
    assert set(modes) == {True}


@pytest.mark.parametrize(
    ("study", "name", "is_refused"),
    [
        ("maximize", "loss", True),
        ("maximize", "log_loss", True),
        ("minimize", "acc", True),
        ("minimize", "balanced_accuracy", True),
        ("minimize", "acc_top5", True),
        ("maximize", "neg_log_loss", False),
        ("minimize", "accuracy_drop", False),
    ],
)
def test_a_loss_is_not_maximized_unasked_nor_an_accuracy_minimized(study, name, is_refused):
    trial = optuna.create_study(direction=study).ask()
    options = {"metrics": {} if name == "loss" else {name: accuracy}, "monitor": f"val_{name}"}
    with pytest.raises(Refusal, match=f"worst val_{name}") if is_refused else nullcontext():
        quick_fit(trial, epochs=1, **options)
    assert bool(trial.user_attrs) != is_refused


def test_a_direction_on_the_call_is_obeyed_against_the_studys():
    study = optuna.create_study(direction="maximize")
    best = quick_fit(study.ask(), direction="minimize")
    curve = study.trials[0].intermediate_values.values()
    assert best == min(curve) < max(curve)
    assert study.trials[0].user_attrs["yard:direction"] == "minimize"


def test_likely_slips_are_named():
    with pytest.raises(Refusal, match="none of the model's parameters"):
        quick_fit(optimizer=SGD(network().parameters(), lr=0.1))
    with pytest.raises(Refusal, match="belongs to another optimizer"):
        quick_fit(scheduler=torch.optim.lr_scheduler.StepLR(SGD(network().parameters()), 1))
    with pytest.raises(TypeError, match="takes a list"):
        quick_fit(observers=Observer())
    with pytest.raises(TypeError, match="with observe"):
        quick_fit(optimizer=torch.optim.LBFGS(network().parameters()))


def test_amp_follows_bfloat16_weights_where_the_device_would_choose_float16():
    model, seen = network().bfloat16(), set()
    model[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    torch.set_autocast_dtype("cpu", torch.float16)  # As it is for CUDA.
    try:
        assert quick_fit(model=model, amp=True, epochs=20, dir="run") < 0.6
    finally:
        torch.set_autocast_dtype("cpu", torch.bfloat16)
    assert seen == {torch.bfloat16}
    assert "scaler" not in torch.load("run/attempt-1/best.pt")


def test_amp_says_what_to_do_with_weights_that_it_cannot_train():
    with pytest.raises(ValueError, match=r"model\.float\(\) or model\.bfloat16"):
        quick_fit(model=network().half(), amp=True, amp_dtype=torch.float16)
    with pytest.raises(ValueError, match="Drop amp_dtype"):
        quick_fit(model=network().bfloat16(), amp=True, amp_dtype=torch.float16)
    model = network()
    model[0].half().requires_grad_(False)
    assert quick_fit(model=model, amp=True, amp_dtype=torch.float16) < 1
    with pytest.raises(Refusal, match=r"model\.float"):
        quick_fit(model=network().half(), amp=True)


def test_the_loss_is_computed_outside_autocast_where_cuda_refuses_some():
    def loss(output, target):
        assert not torch.is_autocast_enabled("cpu") and output["a"].dtype == torch.float32
        return cross_entropy(output["a"], target)

    assert quick_fit(amp=True, loss=loss, forward=lambda m, b: ({"a": m(b[0])}, b[1])) < 1


def test_modules_in_metrics_and_checkpoint_follow_the_model():
    model, metric, average = network(), nn.Linear(1, 1), network()
    with pytest.raises(KeyboardInterrupt):
        options = {"metrics": {"m": metric}, "checkpoint": {"average": average}}
        quick_fit(model=model, device="meta", observers=[StopAt(1)], **options)
    assert all(next(each.parameters()).is_meta for each in (model, metric, average))
    placed, kept_on_cpu = network().to("meta"), network()
    with pytest.raises(KeyboardInterrupt):
        quick_fit(model=placed, observers=[StopAt(1)], checkpoint={"average": kept_on_cpu})
    assert kept_on_cpu[0].weight.is_cpu


def test_apples_gpu_is_chosen_unless_gpus_are_hidden(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert default_device().type == "mps"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert default_device().type == "cpu"


class Recurrent(nn.Module):
    """Every forward pass leaves a trace, in an attribute and in a buffer."""

    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(4, 2), None
        self.register_buffer("calls", torch.zeros(()))

    def train(self, mode=True):
        self.hidden = None
        return super().train(mode)

    def forward(self, x):
        self.calls += 1
        output = self.cell(x, self.hidden)
        self.hidden = output.detach()
        return output * self.calls.item()


def fit_from_seed(make, epochs, schedule=lambda optimizer, epochs: None, **options):
    torch.manual_seed(0)
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options |= {
        "train": DataLoader(data(), 8),
        "val": DataLoader(data(), 20),
        "scheduler": schedule(optimizer, epochs),
    }
    loss = nn.CrossEntropyLoss()
    return fit(None, model, optimizer, loss=loss, epochs=epochs, direction="minimize", **options)


def test_checkpoints_leave_no_trace_in_a_stateful_model():
    assert fit_from_seed(Recurrent, 3, dir="a") == fit_from_seed(Recurrent, 3, checkpoint=False)


def test_more_epochs_get_the_schedule_that_is_sized_for_them():
    schedule = torch.optim.lr_scheduler.PolynomialLR
    fit_from_seed(network, 3, schedule, dir="a")
    assert fit_from_seed(network, 6, schedule, dir="a") == fit_from_seed(
        network, 6, schedule, dir="b"
    )


class Counting(nn.Linear):
    """It counts its validation batches in every way, and its output shows the counts."""

    def __init__(self):
        super().__init__(4, 2)
        self.count, self.sizes = 0, []
        self.register_buffer("saved", torch.zeros(()))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)

    def forward(self, x):
        if not self.training:
            self.count += 1
            self.sizes.append(len(x))
            self.saved += 1
            self.unsaved += 1
        return super().forward(x) * (1 + self.count + len(self.sizes) + self.saved + self.unsaved)


class Adapting(nn.Linear):
    """Its weights change as it validates, which no save can undo."""

    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        if not self.training and len(x) == 10:
            self.weight.mul_(0.5)
        return super().forward(x)


@pytest.mark.parametrize(("make", "repeated"), [(Counting, 0), (Adapting, 3)])
@pytest.mark.parametrize("check", [6, 13])
def test_a_stop_in_the_middle_of_a_validation_changes_no_value(make, repeated, check, tmp_path):
    def run(root, stop_at_check=None):
        torch.manual_seed(0)
        optimizer = SGD((model := make()).parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda *_: updates.append(1))
        noise, val = torch.Generator().manual_seed(0), [*batches(4), *batches(20, 10)]

        def loss(output, target):
            return cross_entropy(output + torch.rand(2, generator=noise), target)

        with attempt(tmp_path / root, stop_at_check=stop_at_check) as host:
            quick_fit(None, model, optimizer, val=val, loss=loss, checkpoint={"noise": noise})
        return host.runs[0].curve

    updates = Ledger()
    expected = run("calm")
    updates.clear()
    with pytest.raises(Interrupted):
        run("stopped", check + 1)
    assert run("stopped") == expected and len(updates) == 9 + repeated


class Pretrained(nn.Sequential):
    from_pretrained = None


@pytest.mark.parametrize(
    ("kind", "layer", "is_trained", "mode"),
    [
        (Pretrained, nn.BatchNorm1d, True, True),
        (nn.Sequential, nn.LayerNorm, True, False),
        (nn.Sequential, nn.BatchNorm1d, True, False),
        (Pretrained, nn.LayerNorm, False, False),
    ],
)
def test_a_part_in_eval_mode_trains_with_its_dropout_unless_it_is_frozen(
    kind, layer, is_trained, mode
):
    part, modes = kind(layer(4), nn.Dropout()).requires_grad_(is_trained).eval(), set()
    part[1].register_forward_hook(lambda module, *_: modes.add(module.training))
    quick_fit(model=nn.Sequential(part, nn.Linear(4, 2)), checkpoint=False)
    assert any(modes) == mode


def test_a_schedule_free_optimizer_is_told_when_the_model_is_validated():
    class Moded(SGD):
        mode = None

        def train(self):
            self.mode = True

        def eval(self):
            self.mode = False

    optimizer, modes = Moded((model := network()).parameters()), set()
    model.register_forward_hook(lambda *_: modes.add((model.training, optimizer.mode)))
    quick_fit(None, model, optimizer, checkpoint=False)
    assert modes == {(True, True), (False, False)}


def test_a_sampler_is_told_the_epoch_through_a_wrapper():
    told = []

    class Order(torch.utils.data.SequentialSampler):
        def set_epoch(self, epoch):
            told.append(epoch)

    class Prefetching:
        sampler = Order(data())

        def __iter__(self):
            return iter(DataLoader(data(), 16, sampler=self.sampler))

    quick_fit(train=Prefetching(), checkpoint=False)
    assert told == [0, 1, 2]


def test_each_dataset_and_sampler_is_told_the_epoch():
    told = []

    class Data(torch.utils.data.TensorDataset):
        def set_epoch(self, epoch):
            told.append(("data", epoch))

    class Order(torch.utils.data.SequentialSampler):
        def set_epoch(self, epoch):
            told.append(("order", epoch))

    subset = torch.utils.data.Subset(data(kind=Data), range(30))
    sampler = torch.utils.data.BatchSampler(Order(subset), 8, drop_last=False)
    quick_fit(train=DataLoader(subset, batch_sampler=sampler), epochs=2)
    assert set(told) == {("data", 0), ("order", 0), ("data", 1), ("order", 1)}


def test_a_model_that_changes_its_input_in_place_is_resumed(caplog):
    def forward(model, batch):
        return model(batch[0].div_(2)), batch[1]

    def run(epochs):
        loaders = {"train": DataLoader(data(), 8), "val": DataLoader(data(), 8)}
        quick_fit(forward=forward, epochs=epochs, dir="run", **loaders)

    run(2)
    run(3)
    assert not caplog.text


def test_a_group_is_right_by_its_probability_where_the_loss_takes_one():
    x, y = data().tensors
    model = nn.Sequential(nn.Linear(4, 1, bias=False), nn.Flatten(0), nn.Sigmoid())
    model[0].weight.data = torch.tensor([[1.0, 1, 0, 0]])
    found = evaluate(model, [(x, y.float(), y)], loss=nn.BCELoss(reduction="none"), groups=2)
    assert found["eval_worst_group_acc"] == 1


def test_a_models_own_train_method_freezes_its_batch_norm_from_the_first_step():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    quick_fit(model=(model := Frozen(nn.BatchNorm1d(4), nn.Linear(4, 2))))
    assert not model[0].num_batches_tracked


class Reshuffling:
    """A loader that is its own iterator, and starts again at each ``iter``."""

    def __init__(self):
        self.tensors = data().tensors

    def __len__(self):
        return 5

    def __iter__(self):
        order, self.place = torch.randperm(40), 0
        self.tensors = [each[order] for each in self.tensors]
        return self

    def __next__(self):
        if self.place == 40:
            raise StopIteration
        self.place += 8
        return [each[self.place - 8 : self.place] for each in self.tensors]


class Prefetching(Reshuffling):
    def __init__(self):
        self.loader = DataLoader(data(), 8, shuffle=True)

    def __iter__(self):
        self.inner = iter(self.loader)
        return self

    def __next__(self):
        return next(self.inner)


class Noam:
    """A scheduler without a state_dict."""

    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / self.steps


@pytest.mark.parametrize("loader", [Reshuffling, Prefetching])
@pytest.mark.parametrize("check", [3, 11])
def test_handmade_loaders_schedulers_and_functions_resume_exactly(loader, check, tmp_path):
    def run(root, stop_at_check=None):
        torch.manual_seed(0)
        optimizer = SGD((model := network()).parameters(), lr=0.1)
        optimizer.register_step_post_hook(lambda *_: updates.append(1))
        noise = torch.Generator().manual_seed(0)
        options = {
            "device": lambda batch: (batch[0] + torch.rand((), generator=noise), batch[1]),
            "scheduler": Noam(optimizer),
        }
        with attempt(tmp_path / root, stop_at_check=stop_at_check) as host:
            quick_fit(None, model, optimizer, train=loader(), **options)
        return host.runs[0].curve

    updates = Ledger()
    expected = run("calm")
    with pytest.raises(Interrupted):
        run("stopped", check)
    assert run("stopped") == expected and len(updates) == 2 * 15


def scores_its_model(model, optimizer, options):
    print(fit(None, model, optimizer, **options))
    model(torch.ones(4))
    model[0].bias.data.fill_(7)
    return model(torch.ones(4)).sum().item()


def scales_it_after_a_test(model, optimizer, options):
    best = fit(None, model, optimizer, **options)
    model[0].bias.data.fill_(7)
    model(torch.ones(4))
    return best * 12.5


def adds_a_penalty(model, optimizer, options):
    best = fit(None, model, optimizer, **options)
    model[0].bias.data = torch.full((8,), 7.0)
    return best + 0.123


def scores_the_history(model, optimizer, options):
    fit(None, model, optimizer, observers=[history := Recorder()], **options)
    model[0].bias.data.fill_(7)
    return len(model) * min(each.metrics["val_loss"] for each in history.of("epoch"))


@pytest.mark.parametrize(
    "objective", [scores_its_model, scales_it_after_a_test, adds_a_penalty, scores_the_history]
)
def test_only_a_score_of_the_model_itself_keeps_its_present_weights(objective, tmp_path):
    def train(trial):
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        return objective(model, optimizer, options)

    options = {"train": batches(), "val": batches(20), "loss": cross_entropy, "epochs": 2}
    with attempt(tmp_path) as context:
        assert run_trial(train, optuna.create_study().ask(), context)[1] is None
    bias = torch.load(context.attempt_folder / "best.pt")["model"]["0.bias"]
    assert bias.eq(7).all() == (objective is scores_its_model)
