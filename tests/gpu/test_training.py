"""Training within this process."""

import copy
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from training import StopAt, accuracy, batches, data, network, quick_fit, rows, scalars

import trialyard
from trialyard.observers import AverageMeter, GroupMeter
from trialyard.observers.gpu import GpuMonitor
from trialyard.trials.batches import to_device


def on(device):
    """A GPU is for fit to find by itself."""
    return {"device": "cpu"} if device == "cpu" else {}


def curve(folder, column="val_loss"):
    return [float(row[column]) for row in rows(Path(folder, "epochs.csv"))]


def assert_resumes(train, column="val_loss", rel=1e-5):
    """``train(folder, observers)`` trains a fresh model for four epochs or more."""
    for folder, observers in (("calm", []), ("cut", [StopAt(3)]), ("cut", [])):
        torch.manual_seed(0)
        with suppress(KeyboardInterrupt):
            train(folder, observers)
        assert (len(curve(folder, column)) == 2) == bool(observers)
    assert curve("cut", column) == pytest.approx(curve("calm", column), rel=rel)


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"amp": True, "amp_dtype": torch.float16}),
        (torch.float32, {"amp": True, "amp_dtype": torch.bfloat16}),
        (torch.bfloat16, {"amp": True}),
    ],
    ids=["float32", "float16", "bfloat16", "bfloat16 weights"],
)
def test_fit_learns_and_resumes_in_each_precision(device, weights, options):
    def train(folder, observers):
        model = network().to(weights)
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        more = {"epochs": 12, "clip_grad_norm": 1.0, "dir": folder, "observers": observers}
        quick_fit(None, model, optimizer, **more, **options, **on(device))
        assert model[0].weight.device.type == device

    assert_resumes(train)
    assert min(curve("calm")) < 0.45
    assert torch.load("cut/attempt-2/best.pt")["model"]["0.weight"].is_cpu


def test_amp_trains_with_a_loss_that_cudas_autocast_bans(device):
    model, train = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0)), batches()
    train = [(x, y.float()) for x, y in train]
    options = {"train": train, "val": train, "loss": nn.BCELoss(), "amp": True, "epochs": 10}
    assert quick_fit(model=model, **options, **on(device)) < 0.65


def test_a_compiled_model_resumes(device):
    def train(folder, observers):
        backend = "inductor" if device == "cuda" else "aot_eager"  # The CPU's needs a compiler.
        model = torch.compile(network(dropout=0.0).to(device), backend=backend)
        data = {"train": batches(48), "val": batches(16)}
        quick_fit(model=model, epochs=4, dir=folder, observers=observers, **data, **on(device))

    assert_resumes(train, rel=1e-3)


def test_metrics_and_an_averaged_copy_follow_the_model_and_tied_weights_are_saved_once(device):
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weights", torch.ones(2))

        def forward(self, output, target):
            return cross_entropy(output, target, self.weights)

    first, second = nn.Linear(512, 512), nn.Linear(512, 512)
    second.weight = first.weight
    model, average = nn.Sequential(nn.Linear(4, 512), first, second, nn.Linear(512, 2)), network()
    options = {"metrics": {"weighted": Weighted()}, "checkpoint": {"average": average}}
    quick_fit(model=model, epochs=1, dir="run", **options, **on(device))
    assert average[0].weight.device.type == device
    assert Path("run/attempt-1/best.pt").stat().st_size < 1.2 * first.weight.nbytes


class Strict(TorchDispatchMode):
    """While ``on``, reading a tensor's value is an error, and so is any other wait for CUDA."""

    def __init__(self, device):
        super().__init__()
        self._device, self._is_on = device, False

    def switch(self, on):
        self._is_on = on
        if self._device == "cuda":
            torch.cuda.set_sync_debug_mode("error" if on else "default")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self._is_on and function is torch.ops.aten._local_scalar_dense.default:
            assert args[0].device.type != self._device, "a step read a value from the device"
        return function(*args, **kwargs or {})

    def __exit__(self, *error):
        self.switch(False)
        return super().__exit__(*error)


def test_no_step_waits_for_the_device(device):
    class DuringSteps(trialyard.Observer):
        def on_step_start(self, progress):
            strict.switch(1 < progress.step < progress.steps)

    options = {"train": to_device(batches(160), torch.device(device)), "progress": False}
    options |= {"observers": [DuringSteps()], **on(device)}
    with Strict(device) as strict:
        assert quick_fit(metrics={"acc": accuracy}, **options) < 1
    with Strict(device) as strict:
        assert quick_fit(accumulate=2, **options) < 1
    with Strict(device) as strict, pytest.raises(AssertionError, match="read a value"):
        quick_fit(metrics={"acc": lambda *pair: accuracy(*pair).item()}, **options)


def test_meters_do_not_wait_for_the_device(device):
    scores, groups = torch.eye(4, device=device), torch.tensor([0, 1, 1, 0], device=device)
    by_group, average = GroupMeter(2), AverageMeter()
    by_group.update(scores[0], scores[1], groups)  # The first batch moves the sums over.
    with Strict(device) as strict:
        strict.switch(device == "cuda")  # On the CPU the meter checks group ids at once.
        by_group.update(scores[0], scores[1], groups, weights=scores[0, :2])
        strict.switch(True)
        average.update(scores.sum())
    assert (average.avg, by_group.worst_group_loss()) == (4, 0.5)


def test_a_gpu_gives_every_reading_and_the_cpu_none(device):
    monitor, matrix = GpuMonitor(device, poll_seconds=0.05), torch.ones(1024, 1024, device=device)
    torch.empty(2**28, device=device)  # An earlier trial's, which must not count.
    monitor.start()
    deadline = time.monotonic() + (30 if device == "cuda" else 0)
    while not monitor.latest().get("sm_utilization_pct") and time.monotonic() < deadline:
        (matrix @ matrix).sum().item()
    latest, readings = monitor.latest(), monitor.epoch_readings()
    monitor.stop()
    quick_fit(dir="run", **on(device))
    tags = {tag for tag in scalars(Path("run")) if tag.startswith("gpu/")}
    if device == "cpu":
        assert not (readings or tags)
        return
    assert (
        1024
        > readings["max_reserved_mb"]
        >= readings["reserved_mb"]
        >= readings["allocated_mb"]
        >= 4
    )
    assert 0 < latest["sm_utilization_pct"] <= 100
    assert "gpu/max_reserved_mb" in tags


def test_lightning_resumes(device):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def training_step(self, batch, index):
            assert batch[0].device.type == device
            return cross_entropy(self.layers(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("val_loss", cross_entropy(self.layers(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    def train(folder, observers):
        precision = "16-mixed" if device == "cuda" else "bf16-mixed"
        trainer = lightning.Trainer(
            max_epochs=4, accelerator=device, devices=1, precision=precision
        )
        loaders = DataLoader(data(), 8, shuffle=True), DataLoader(data(20), 20)
        with suppress(SystemExit):  # That is what Lightning makes of Ctrl-C.
            trialyard.fit_lightning(
                None, trainer, Module(), *loaders, dir=folder, observers=observers
            )

    assert_resumes(train)


def test_transformers_resumes(device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)

    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x, labels):
            assert x.device.type == device
            return {"loss": cross_entropy(self.layers(x), labels)}

    fresh, samples = Module(), [{"x": x, "labels": y} for x, y in data()]

    def train(folder, observers):
        arguments = transformers.TrainingArguments(
            learning_rate=0.03,
            num_train_epochs=4,
            eval_strategy="epoch",
            use_cpu=device == "cpu",
            bf16=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # Or it would spread over all of them.
        sets = {"train_dataset": samples, "eval_dataset": samples[:16]}
        trainer = transformers.Trainer(copy.deepcopy(fresh), arguments, **sets)
        trialyard.fit_transformers(None, trainer, dir=folder, observers=observers)

    assert_resumes(train, column="eval_loss")
