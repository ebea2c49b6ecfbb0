"""A loop that keeps its state on a device is the same experiment after a resume."""

import copy
import textwrap
from contextlib import suppress
from pathlib import Path

import optuna
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from training import attempt, data, network, quick_fit

import trialyard
from trialyard.trials.context import Interrupted
from trialyard.trials.seeding import seed_trial

QUIET = {"progress": False, "tensorboard": False, "csv": False}
LOOP = """
def objective(trial, device):
    model = network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    train, more = DataLoader(data(24), 8, shuffle=True), dict()
{before}
    named = dict(model=model, optimizer=optimizer, **more) if IS_NAMED else True
    with trialyard.observe(trial, epochs=4, checkpoint=named, **QUIET) as run:
        for epoch in run.epochs():
{top}
            for x, y in run.steps(train):
                x, y = x.to(device, non_blocking=True), y.to(device)
{step}
            run.report(loss.item())
{after}
    return [each.tolist() for each in model.parameters()], {result}
"""
STEP = """
optimizer.zero_grad()
(loss := cross_entropy(model(x), y)).backward()
optimizer.step()
"""
CAPTURE = """
inputs, labels = (each[:8].to(device) for each in data().tensors)
(side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    cross_entropy(model(inputs), labels).backward()
    optimizer.step()
torch.cuda.current_stream().wait_stream(side)
optimizer.zero_grad()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    (loss := cross_entropy(model(inputs), labels)).backward()
    optimizer.step()
"""


class Recurrent(nn.Module):
    """cuDNN draws the dropout between its layers from a generator of its own."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 8, 2, batch_first=True, dropout=0.3), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1])


class Average:
    """Its tensors are made on first use, and ``load_state_dict`` only assigns."""

    def __init__(self):
        self.shadow = {}

    def update(self, model):
        for name, weights in model.state_dict().items():
            self.shadow.setdefault(name, weights.clone()).lerp_(weights, 0.1)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


class Exact(torch.optim.Optimizer):
    """Its state has other dtypes than the weights, and a part of it stays on the CPU."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weights in self.param_groups[0]["params"]:
            own = self.state[weights]
            own.setdefault("exact", weights.double().cpu()).sub_(0.1 * weights.grad.cpu())
            own.setdefault("mask", weights > 0).logical_not_()
            weights.copy_(torch.where(own["mask"], own["exact"].to(weights), weights))


class Sums(trialyard.Observer):
    def __init__(self, model):
        self.model, self.sums = model, {}

    def on_epoch(self, progress):
        bias = self.model[0].bias.detach()
        self.sums["bias"] = self.sums.get("bias", 0) + bias

    def state_dict(self):
        return self.sums

    def load_state_dict(self, state):
        self.sums = state


class Prefetcher:
    def __init__(self, loader):
        self.loader, self.stream = loader, torch.cuda.Stream()

    def __iter__(self):
        for batch in self.loader:
            with torch.cuda.stream(self.stream):
                moved = [each.cuda(non_blocking=True) for each in batch]
            self.stream.synchronize()
            yield moved


USED_BY_THE_LOOPS = (copy, cross_entropy, DataLoader, data, trialyard)
SCALED = """
optimizer.zero_grad()
with torch.autocast(device, torch.float16): loss = cross_entropy(model(x), y)
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
"""
HABITS = {
    "dropout": {},
    "recurrent dropout": {
        "before": "optimizer = torch.optim.Adam((model := Recurrent().to(device)).parameters())"
    },
    "own generator": {
        "before": "own = torch.Generator(device).manual_seed(1)",
        "step": "x = x + torch.randn(x.shape, device=device, generator=own)" + STEP,
    },
    "generator made in the loop": {
        "top": "if epoch == 1: own = torch.Generator(device).manual_seed(1)",
        "step": "x = x + torch.randn(x.shape, device=device, generator=own)" + STEP,
    },
    "scaler": {
        "before": "scaler = torch.amp.GradScaler(device, 2.0**20, growth_interval=2)",
        "step": SCALED,
        "result": "scaler.get_scale()",
    },
    "named scaler": {
        "before": "scaler = more['scaler'] = torch.amp.GradScaler(device, growth_interval=2)",
        "step": SCALED,
        "result": "scaler.get_scale()",
    },
    "fused optimizer": {"before": "optimizer = torch.optim.AdamW(model.parameters(), fused=True)"},
    "optimizer with lists": {
        "before": "optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)",
        "step": "def closure(x=x, y=y):\n    optimizer.zero_grad()\n"
        "    (own := cross_entropy(model(x), y)).backward()\n    return own\n"
        "loss = optimizer.step(closure)\ndel closure",
    },
    "optimizer with scalars": {"before": "optimizer = torch.optim.NAdam(model.parameters())"},
    "optimizer with scalars on the device": {
        "before": "optimizer = torch.optim.ASGD(model.parameters())"
    },
    "optimizer with other dtypes": {"before": "optimizer = Exact(model.parameters())"},
    "average made on first use": {
        "before": "average = more['average'] = Average()",
        "step": STEP + "average.update(model)",
        "result": "[(each.device.type, each.tolist()) for each in average.shadow.values()]",
    },
    "averaged model": {
        "before": "average = more['average'] = torch.optim.swa_utils.AveragedModel(model)",
        "after": "average.update_parameters(model)",
        "result": "[each.tolist() for each in average.parameters()]",
    },
    "best model on the CPU": {
        "after": "if epoch == 1: best, on_device = copy.deepcopy(model).cpu(), loss.detach()",
        "result": "best[0].bias.is_cpu, best[0].bias.tolist(), on_device.device.type",
    },
    "model moved in the loop": {"before": "model.cpu()", "top": "model.to(device)"},
    "model moved there and back": {"top": "model.to(device)", "after": "model.cpu()"},
    "buffer moved in the loop": {
        "before": "sums = more['sums'] = nn.BatchNorm1d(4, affine=False)",
        "top": "if epoch == 1: sums.to(device)",
        "step": "x = sums(x)" + STEP,
    },
    "items exchanged through data": {
        "before": "bank = torch.arange(200_001, device=device)",
        "after": "bank.data[[epoch, epoch + 1]] = bank[[epoch + 1, epoch]]",
        "result": "bank[:7].tolist()",
    },
    "small change to many items": {
        "before": "bank = torch.ones(200_001, device=device, dtype=torch.float16)",
        "after": "bank.data[epoch] += 1",
        "result": "bank[:7].tolist()",
    },
    "tensors that grow": {
        "before": "model.register_buffer('grown', first := torch.ones(1, device=device))\n"
        "second, large = (torch.ones(n, device=device, dtype=torch.int64) for n in (1, 2**18))",
        "after": "if epoch == 1: made = torch.ones(1, device=device)\n"
        "for each in (second, large, made): each.resize_(len(each) + 1).fill_(epoch)\n"
        "if epoch == 4: first.resize_(99)",
        "result": "second.tolist(), len(large), made.tolist()",
    },
    "data on the device": {
        "before": "inputs, labels = (each.to(device) for each in data(24).tensors)",
        "top": "order = torch.randperm(24, device=device).split(8)\n"
        "train = [(inputs[part], labels[part]) for part in order]",
    },
    "default device": {
        "before": "torch.set_default_device(device)\n"
        "train = DataLoader(train.dataset, 8, True, generator=torch.Generator(device))"
    },
    "channels last": {
        "before": "model = nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 2, (2, 1)))\n"
        "model.append(nn.Flatten()).to(device, memory_format=torch.channels_last)\n"
        "optimizer = torch.optim.Adam(model.parameters(), fused=True)"
    },
}
OF_CUDA = {
    "pinned loader": {"before": "train = DataLoader(data(24), 8, True, pin_memory=True)"},
    "pinned buffer": {
        "before": "pinned = torch.zeros(5).pin_memory()",
        "after": "pinned[epoch].copy_(loss.detach(), non_blocking=True)\n"
        "if epoch == 1: late = loss.detach().to('cpu', non_blocking=True)",
        "result": "torch.cuda.synchronize(), pinned.tolist(), late.item()",
    },
    "prefetcher": {"before": "train = Prefetcher(train)"},
    "events": {
        "before": "start, end = (torch.cuda.Event(enable_timing=True) for _ in 'ab')",
        "top": "start.record()",
        "after": "end.record(), end.synchronize(), start.elapsed_time(end)",
    },
    "graph": {
        "before": "optimizer = torch.optim.Adam(model.parameters(), capturable=True)" + CAPTURE,
        "step": "inputs.copy_(x), labels.copy_(y), graph.replay()",
    },
    "graph with momentum": {
        "before": "optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)" + CAPTURE,
        "step": "inputs.copy_(x), labels.copy_(y), graph.replay()",
    },
    "graphed model": {
        "before": "torch.cuda.make_graphed_callables(model, (torch.ones(8, 4, device=device),))"
    },
}


def objective_with(habit, is_named):
    parts = {"before": "", "top": "", "step": STEP, "after": "", "result": "None"} | habit
    depths = {"before": 4, "top": 12, "step": 16, "after": 12, "result": 0}
    path = Path("loop.py").absolute()
    path.write_text(LOOP.format(**{k: textwrap.indent(parts[k], " " * depths[k]) for k in parts}))
    namespace = globals() | {"__file__": str(path), "IS_NAMED": is_named}
    exec(compile(path.read_text(), path, "exec"), namespace)
    return namespace["objective"]


def assert_resumes(objective, device, caplog, checks=(6, 11)):
    """The attempt is stopped when it asks for the given time whether to stop."""

    def run(folder, stop_at_check=None):
        study = optuna.create_study(pruner=optuna.pruners.NopPruner())
        try:
            with attempt(Path(folder), stop_at_check=stop_at_check), suppress(Interrupted):
                seed_trial(1)
                return objective(study.ask(), device), study.trials[0].intermediate_values
        finally:
            torch.set_default_device(None)

    expected = run("whole")
    for check in checks:
        assert run(f"cut-{check}", check) is None
        assert run(f"cut-{check}") == expected
    assert not [record.message for record in caplog.records if record.name == "trialyard"]


@pytest.mark.parametrize("is_named", [False, True], ids=["found", "named"])
@pytest.mark.parametrize("name", HABITS)
def test_a_loop_resumes(name, is_named, device, caplog):
    assert_resumes(objective_with(HABITS[name], is_named), device, caplog)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("is_named", [False, True], ids=["found", "named"])
@pytest.mark.parametrize("name", OF_CUDA)
def test_a_loop_with_cudas_own_means_resumes(name, is_named, device, caplog):
    assert_resumes(objective_with(OF_CUDA[name], is_named), device, caplog)


def test_fit_resumes_within_an_epoch_and_so_does_an_observer(device, caplog):
    def objective(trial, device):
        train = DataLoader(data(), 8, shuffle=True, pin_memory=device == "cuda")
        observer = Sums(model := network())
        quick_fit(trial, model, train=train, device=device, observers=[observer], **QUIET)
        return observer.sums["bias"].tolist()

    assert_resumes(objective, device, caplog, checks=(3, 9, 12))
