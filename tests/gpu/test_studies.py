"""The real command, and other training that needs a process of its own."""

import json
import shutil
import textwrap

import pytest
import torch
from rank_objectives import RANK_DATA
from training import rows

RUN = ("run", "tune.py", "--direction=minimize", "--seed=1")
HEAD = (
    RANK_DATA
    + """
import optuna
DEVICE = os.environ["DEVICE"]

def train(trial, epochs, dropout=0.1):
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-4, 0.3, log=True))
    loaders = {"train": DataLoader(TRAIN, 32 // SIZE, shuffle=True), "val": DataLoader(VAL, 16)}
    best = trialyard.fit(trial, model, optimizer, loss=mse, epochs=epochs, **loaders)
    assert model[0].weight.device.type == DEVICE
    trial.set_user_attr("process", os.getpid())
    return best
"""
)


def test_two_workers_share_one_device(yard):
    meet = """
    open(f"worker-{os.getpid()}", "w").close()
    while len(list(pathlib.Path().glob("worker-*"))) < 2:
        time.sleep(0.02)
    return train(trial, 3)
    """
    yard.write("tune.py", f"{HEAD}\ndef objective(trial):{meet}")
    done = yard(*RUN, *yard.one_device, "--workers=2", "--trials=4", "--pruner=none")
    assert "Warning" not in done.err
    assert [trial.state.name for trial in yard.trials()] == ["COMPLETE"] * 4
    assert len({trial.user_attrs["process"] for trial in yard.trials()}) == 2


def test_a_paused_trial_goes_on_as_if_it_had_never_paused(yard):
    yard.write("tune.py", f"{HEAD}\ndef objective(trial):\n    return train(trial, 12)")
    for epochs in range(120, 1000, 120):  # The device's own numbers decide when one is resumed.
        yard(*RUN, *yard.one_device, f"--total-epochs={epochs}", "--pause")
        trials = yard.trials()
        if resumed := [t for t in trials if t.last_step > t.system_attrs.get("yard:paused_at", 99)]:
            break
    curve = list(resumed[0].intermediate_values.values())
    yard("replay", "tune.py", resumed[0].number)
    (again,) = yard.dir.glob("runs/replays/*/*/epochs.csv")
    assert curve == pytest.approx([float(row["val_loss"]) for row in rows(again)][: len(curve)])


def test_a_new_process_goes_on_with_the_devices_draws(yard):
    script = """
    import os, sys, torch, trialyard
    torch.manual_seed(0)
    drawn = []
    with trialyard.observe(None, epochs=2, dir="run", direction="minimize") as run:
        for epoch in run.epochs():
            if epoch == int(sys.argv[1]):
                sys.exit()
            drawn.append(torch.rand((), device=os.environ["DEVICE"]).item())
            run.report(epoch)
    print(len(set(drawn)))
    """
    yard.write("draws.py", script)
    yard.python("draws.py", 2)
    assert yard.python("draws.py", 0).out.split()[-1] == "2"


def test_out_of_memory_and_a_device_assert_each_cost_one_trial(yard, device):
    faults = """
    if trial.number == 0:
        torch.empty(2**46, device=DEVICE)
    if trial.number == 1:
        nn.Embedding(2, 2).to(DEVICE)(torch.tensor([7], device=DEVICE)).sum().item()
    if trial.number == 2 and DEVICE == "cuda":
        try:
            nn.Embedding(2, 2).cuda()(torch.tensor([7], device=DEVICE)).sum().item()
        except RuntimeError as error:
            raise optuna.TrialPruned() from error
    return train(trial, 2)
    """
    yard.write("tune.py", f"{HEAD}\ndef objective(trial):{faults}")
    yard(*RUN, *yard.one_device, "--trials=2")
    trials, third = yard.trials(), "pruned" if device == "cuda" else "finished"
    assert [t.user_attrs["yard:outcome"] for t in trials] == ["oom", "error", third, "finished"]
    assert ("assert" if device == "cuda" else "index") in trials[1].user_attrs["yard:error"]


def test_a_worker_gives_back_the_memory_of_its_last_trial(yard, device):
    objective = """
    trial.set_user_attr("reserved", torch.cuda.memory_reserved())
    return torch.empty(2**26, device=DEVICE).numel()
    """
    yard.write("tune.py", f"{HEAD}\ndef objective(trial):{objective}")
    yard(*RUN, *yard.one_device, "--trials=2")
    assert yard.trials()[1].user_attrs["reserved"] < 2**26


PEAK = """
import atexit, resource, sys, torch, trialyard

class Stop(trialyard.Observer):
    def on_epoch_start(self, progress):
        if progress.epoch == 2 and sys.argv[1] == "stop":
            sys.exit()

@atexit.register
def say_peaks():
    on_device = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    print([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, on_device])

model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(3)))
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
data = [(torch.ones(2, 2048), torch.ones(2, 2048))]
trialyard.fit(None, model, optimizer, train=data, val=data, loss=torch.nn.functional.mse_loss,
              epochs=2, dir="run", observers=[Stop()])
"""


def test_resuming_needs_no_more_memory_than_training(yard):
    yard.write("peak.py", PEAK)
    fresh, resumed = (json.loads(yard.python("peak.py", how).out) for how in ("stop", "go on"))
    assert len(rows(yard.dir / "run/epochs.csv")) == 2
    assert all(after <= 1.15 * before for before, after in zip(fresh, resumed, strict=True))
    shutil.rmtree(yard.dir / "run")


def test_the_process_group_of_the_device_averages_gradients(yard, device):
    """NCCL allows one rank for each GPU, so with a single GPU this group has a single rank."""
    script = """
    from types import SimpleNamespace
    from trialyard.hpo.ranks import rendezvous
    from trialyard.trials.supervised.data_parallel import ParallelUpdater
    from trialyard.trials.supervised.forward import ForwardPass

    os.environ.update(rendezvous.variables(0, 1))
    place = rendezvous.Rendezvous().serve()
    model = nn.Linear(6, 2).to(DEVICE)
    options = dict(loss=mse, forward=None, device=None, amp=False, amp_dtype=None, groups=None)
    model.weight.data = torch.randn(6, 2, device=DEVICE).T  # Strided, which NCCL refuses.
    Y = Y.repeat(1, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    shard, schedule = SimpleNamespace(is_filler=False), SimpleNamespace(after_update=int)
    updater = ParallelUpdater(shard, ForwardPass(model, **options), optimizer, schedule, 1, None)
    expected = torch.autograd.grad(mse(model(X.to(DEVICE)), Y.to(DEVICE)), model.weight)[0]
    for _ in ("by hand", "by the wrapper"):
        updater.learn((X, Y))
        torch.testing.assert_close(model.weight.grad, expected)
    assert updater._mean(3) == 3
    print(dist.get_backend())
    dist.destroy_process_group()
    """
    yard.write("group.py", HEAD + textwrap.dedent(script))
    assert yard.python("group.py").out.split()[-1] == ("nccl" if device == "cuda" else "gloo")


def test_two_ranks_follow_one(yard, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    unshuffled = HEAD.replace("shuffle=True", "drop_last=True")
    objective = """
    assert not BEGAN_WITH_CUDA
    assert DEVICE == "cpu" or torch.ones(1, device="cuda").device.index == RANK
    return train(trial, 3, 0.0)
    """
    began = "BEGAN_WITH_CUDA = torch.cuda.is_initialized()"
    yard.write("tune.py", f"{unshuffled}\n{began}\ndef objective(trial):{objective}")
    for ranks in (1, 2):
        yard(*RUN, "--trials=1", "--workers=1", f"--nproc-per-trial={ranks}", f"--study={ranks}")
    one, two = (yard.trials(name)[0].intermediate_values for name in "12")
    assert two == pytest.approx(one, rel=1e-3) and len(one) == 3


def test_doctor_finds_the_device_usable(yard, device):
    found = [each for each in yard.json("doctor") if each["check"] == "gpu"]
    assert {each["status"] for each in found} == {"ok"}
    assert ("GiB free" if device == "cuda" else "on the CPU") in found[0]["message"]
