import errno
import random
import resource
import signal
import subprocess
import sys
import time
from collections import defaultdict, deque
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, RandomSampler
from training import (
    NoisyData,
    Recorder,
    StopAt,
    attempt,
    data,
    epoch_of,
    network,
    play,
    quick_fit,
    rows,
    scalars,
)

from trialyard import Observer, observe
from trialyard.observers import SampleCount
from trialyard.storage.trial_folders import begin_attempt
from trialyard.trials.checkpoint.store import NewerCheckpoint
from trialyard.trials.context import Interrupted
from trialyard.trials.seeding import seed_trial


def seeded(seed=3):
    return torch.Generator().manual_seed(seed)


def loader(**options):
    options = options if "sampler" in options else {"shuffle": True} | options
    return DataLoader(data(24, NoisyData), batch_size=10, **options)


def forever(batches):
    while True:
        yield from batches


def fitted(trial, train, **options):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=np.float64(0.05))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    counter = SampleCount()
    options = {"val": loader(generator=seeded(9)), "observers": [counter]} | options
    best = quick_fit(trial, model, optimizer, train=train, scheduler=scheduler, **options)
    return best, counter.value(), [weights.tolist() for weights in model.parameters()]


def own_loop(trial, loader_of, leave_at=None):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    noise = np.random.default_rng(0)
    saved = {"model": model, "optimizer": optimizer, "noise": noise}
    with observe(trial, epochs=3, checkpoint=saved) as run:
        torch.rand(1)
        for epoch in run.epochs():
            for x, y in run.steps(loader_of(epoch)):
                optimizer.zero_grad()
                loss = cross_entropy(model(x + noise.normal()), y)
                loss.backward()
                optimizer.step()
            run.report(loss)
            if epoch == leave_at:
                break
    return run.best, [weights.tolist() for weights in model.parameters()]


def own_folds(trial, loaders):
    return [own_loop(trial, lambda _, each=each: each) for each in loaders]


JOBS = {
    "fit": lambda t: fitted(t, loader()),
    "loader's generator": lambda t: fitted(t, loader(generator=seeded())),
    "sampler's generator": lambda t: fitted(
        t, loader(sampler=RandomSampler(range(24), generator=seeded()))
    ),
    "float16, accumulated": lambda t: fitted(
        t, loader(), amp=True, amp_dtype=torch.float16, accumulate=2, clip_grad_norm=1.0
    ),
    "rare saves": lambda t: fitted(t, loader(), epochs=5, checkpoint_every=2, eval_every=3),
    "plateau": lambda t: fitted(t, loader(), epochs=9, patience=2, min_delta=9),
    "no checkpoint": lambda t: fitted(t, loader(), checkpoint=False),
    "rounds": lambda t: fitted(t, loader(generator=seeded()), steps_per_epoch=2, epochs=4),
    "endless": lambda t: fitted(t, forever(loader()), steps_per_epoch=4),
    "folds, one loader": lambda t: [fitted(t, each) for each in [loader(generator=seeded())] * 2],
    "own loop": lambda t: own_folds(t, [loader(generator=seeded())]),
    "own loop, seeded by epoch": lambda t: own_loop(t, lambda e: loader(generator=seeded(e))),
    "own loop, left": lambda t: [own_loop(t, lambda _: loader(), leave_at=2) for _ in range(2)],
    "own folds, one loader": lambda t: own_folds(t, [loader(generator=seeded())] * 2),
    "own folds, a loader each": lambda t: own_folds(t, [loader(generator=seeded()) for _ in "ab"]),
    "own folds, made late": lambda t: own_folds(t, (loader(generator=seeded()) for _ in "ab")),
}


def run_job(job, root, stop_at_check=None):
    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    with attempt(root, stop_at_check=stop_at_check) as context:
        seed_trial(1)
        result = job(study.ask())
    draws = random.random(), np.random.rand(), torch.rand(1).item()
    records = [
        [{k: v for k, v in row.items() if "throughput" not in k} for row in rows(path)]
        for path in sorted(context.folder.rglob("epochs.csv"))
    ]
    curves = {tag: v for tag, v in scalars(context.folder).items() if "throughput" not in tag}
    attrs = {k: v for k, v in study.trials[0].user_attrs.items() if k != "yard:checkpoint"}
    best = [
        [weights.tolist() for weights in torch.load(path)["model"].values()]
        for path in sorted(context.attempt_folder.rglob("best.pt"))
    ]
    return (
        result,
        draws,
        records,
        curves,
        attrs,
        best,
        study.trials[0].intermediate_values,
    ), context


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_an_interrupted_trial_ends_bit_for_bit_as_an_undisturbed_one(name, tmp_path):
    expected, undisturbed = run_job(JOBS[name], tmp_path / "undisturbed")
    for check in range(2, undisturbed.checks + 1, 7):
        with pytest.raises(Interrupted):
            run_job(JOBS[name], tmp_path / str(check), stop_at_check=check)
        assert run_job(JOBS[name], tmp_path / str(check))[0] == expected, f"at check {check}"
    again, context = run_job(JOBS[name], tmp_path / "undisturbed")
    assert again == expected
    assert context.checks == (undisturbed.checks if name == "no checkpoint" else 0)


CURVE = [5, 3, 4, 2, 6, 7]


def interrupted_before(epoch, curve=CURVE, **options):
    with pytest.raises(KeyboardInterrupt):
        play(None, curve, direction="minimize", dir="run", observers=[StopAt(epoch)], **options)
    return next(Path("run").glob("attempt-*"))


def resumed(curve=CURVE, **options):
    heard = Recorder()
    options = {"direction": "minimize", "dir": "run", "observers": [heard]} | options
    return play(None, curve, **options), [progress.epoch for progress in heard.of("epoch")]


def flip_a_bit_in_a_tensor(path):
    content = bytearray(path.read_bytes())
    content[content.rindex(np.float32(epoch_of(path)).tobytes())] ^= 1
    path.write_bytes(content)
    assert torch.load(path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("resume-4.pt", lambda path: path.write_bytes(path.read_bytes()[:-100])),
        ("resume-4.pt", lambda path: path.write_bytes(b"")),
        ("resume-4.weights", Path.unlink),
        ("resume-4.weights", flip_a_bit_in_a_tensor),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(name, damage, caplog):
    damage(interrupted_before(5) / name)
    run, trained = resumed([5, 3, 4, 9, 6, 7])
    assert (trained, run.best, epoch_of(run.checkpoint)) == ([4, 5, 6], 3, 2)
    assert [row["val_loss"] for row in rows(run.dir / "epochs.csv")][2:4] == ["4.0", "9.0"]
    assert "damaged checkpoint of epoch 4" in caplog.text


def test_best_weights_match_the_resumed_state_wherever_a_kill_falls(monkeypatch):
    # A kill can only matter just before a rename or a removal.
    def dying(method):
        def call(*args, **kwargs):
            if next(calls) >= moment:
                raise KeyboardInterrupt
            return method(*args, **kwargs)

        return call

    for moment in count():
        calls, heard = count(), Recorder()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "replace", dying(Path.replace))
            patch.setattr(Path, "unlink", dying(Path.unlink))
            play(None, [4, 3, 5, 1], direction="minimize", dir=f"{moment}", observers=[heard])
            break
        run, trained = resumed([9] * 5, dir=f"{moment}")
        kept = [4, 3, 5, 1][: trained[0] - 1] or [9]
        assert (run.best, epoch_of(run.checkpoint)) == (min(kept), kept.index(min(kept)) + 1)
        assert trained[0] >= len(heard.of("epoch"))
        assert [row["epoch"] for row in rows(run.dir / "epochs.csv")] == list("12345")
    assert moment > 15


def test_a_best_epoch_past_the_last_checkpoint_is_forgotten():
    assert epoch_of(interrupted_before(5, checkpoint_every=3) / "best.pt") == 4
    run, trained = resumed([5, 3, 4, 9, 6, 7], checkpoint_every=3)
    assert (trained, epoch_of(run.checkpoint)) == ([4, 5, 6], 2)


@pytest.mark.slow
def test_a_real_kill_and_a_new_process_with_no_import_of_torch():
    script = """
import os, sys, numpy, trialyard
def train():
    rng, total = numpy.random.default_rng(0), numpy.zeros(2)
    with trialyard.observe(None, epochs=4, direction="minimize", dir="run") as run:
        for epoch in run.epochs():
            for _ in run.steps([1]):
                total += rng.random(2)
            if str(epoch) in sys.argv:
                os.kill(os.getpid(), 9)
            run.report(epoch)
    print(total.tolist(), "torch" in sys.modules)
train()
"""
    assert subprocess.run([sys.executable, "-c", script, "3"]).returncode == -signal.SIGKILL
    assert torch.load("run/attempt-1/resume-2.pt")["state"]["tally"]["done"] == 2
    printed = subprocess.check_output([sys.executable, "-c", script, "1"], text=True)
    assert printed == f"{sum(np.random.default_rng(0).random((4, 2))).tolist()} False\n"


def test_a_finished_lone_run_goes_on_with_more_epochs():
    assert resumed(CURVE[:2])[1] == [1, 2]
    assert resumed(CURVE[:2])[1] == []
    assert resumed(CURVE[:4])[1] == [3, 4]


def test_a_checkpoint_that_no_longer_fits_restarts_and_leaves_the_new_model_alone(caplog):
    quick_fit(dir="run")
    model = network(width=9)
    before = [weights.clone() for weights in model.parameters()]
    with observe(
        None,
        epochs=3,
        direction="minimize",
        dir="run",
        checkpoint={"optimizer": torch.optim.SGD(model.parameters()), "model": model},
    ) as run:
        assert list(run.epochs()) == [1, 2, 3]
    assert all(map(torch.equal, before, model.parameters()))
    assert "no longer fits" in caplog.text
    assert len(list(Path("run").glob("set-aside-*/best.pt"))) == 1


def test_a_lazy_module_resumes():
    first, second = torch.nn.LazyLinear(2), torch.nn.LazyLinear(2)
    quick_fit(model=first, dir="run")
    quick_fit(model=second, dir="run")
    assert torch.equal(first.weight, second.weight)


def test_one_dir_for_all_trials_does_not_hand_one_the_result_of_another():
    study = optuna.create_study()
    study.optimize(lambda t: play(t, [t.suggest_float("x", 0, 1)], dir="run").best, n_trials=2)
    assert [trial.value for trial in study.trials] == [trial.params["x"] for trial in study.trials]


def test_a_newer_format_is_refused_and_kept():
    path = interrupted_before(3) / "resume-2.pt"
    torch.save(torch.load(path) | {"version": 99}, path)
    with pytest.raises(NewerCheckpoint, match="Upgrade trialyard"):
        resumed()
    assert len(list(Path("run").glob("*/resume-*.pt"))) == 2


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_ordinary_values_come_back_with_their_types():
    state = {
        "scalars": (np.float32(0.1), np.float64(2), np.int64(3), np.bool_(True), np.str_("a")),
        "arrays": [np.arange(6, dtype=np.uint32).reshape(2, 3)[::-1], np.array(["a", "bc"])],
        "no dimensions": np.array(1.5),
        "window": deque([np.float64(1)], maxlen=3),
        "lists": defaultdict(list, a=[1]),
        "other": [Path("a/b"), {1}, b"\xff", torch.Size([2]), torch.float16],
        "random": np.random.RandomState(0).get_state(),
    }
    interrupted_before(2, checkpoint={"box": Box(state)})
    assert torch.load("run/attempt-1/best.pt")["box"]["scalars"][1:] == (2.0, 3, True, "a")
    box = Box({})
    resumed(checkpoint={"box": box})
    assert repr(box.state) == repr(state)


def test_a_value_that_could_not_be_loaded_is_refused_at_the_first_save():
    with pytest.raises(TypeError, match=r"the Box at \['box'\]\['inner'\]\[0\]"):
        resumed(checkpoint={"box": Box({"inner": [Box()]})})


def test_a_full_disk_is_an_oserror_and_costs_no_checkpoint():
    interrupted_before(3, checkpoint={"big": torch.nn.Linear(500, 500)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    quiet = {"progress": False, "checkpoint": {"big": torch.nn.Linear(500, 500)}}
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Can't save a checkpoint: File too large") as caught:
            resumed(**quiet)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not list(Path("run").rglob("*.draft"))
    assert resumed(**quiet)[1] == [3, 4, 5, 6]


def test_a_superseded_attempt_changes_nothing(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    options = {"epochs": 3, "direction": "minimize", "checkpoint": {"model": network()}}
    options["checkpoint_every"] = 1
    with attempt(tmp_path), pytest.raises(Interrupted), observe(None, **options) as zombie:
        for epoch in zombie.epochs():
            zombie.report(-epoch)
            if epoch == 2:
                with attempt(tmp_path), observe(None, **options) as successor:
                    for _ in successor.epochs():
                        successor.report(7)
                before = files()
    assert files() == before
    assert scalars(successor.dir)["loss/val"] == [(1, -1), (2, 7), (3, 7)]


def test_a_superseded_attempt_makes_no_folder_for_its_next_call(tmp_path):
    with attempt(tmp_path) as context:
        play(None, [1], direction="minimize")
        begin_attempt(context.folder)
        with pytest.raises(Interrupted):
            play(None, [1], direction="minimize")
    assert not context.attempt_folder.exists()


def test_a_resumed_trial_asks_the_pruner_again(tmp_path):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=4))
    for _ in range(2):
        with attempt(tmp_path) as context, pytest.raises(optuna.TrialPruned):
            play(study.ask(), [3, 5, 1], checkpoint_every=1)
    assert study.trials[1].intermediate_values == {1: 3, 2: 5}
    assert (context.checks, context.counted) == (0, [2])
    assert context.runs[0].seconds_before > 0


@pytest.mark.slow
def test_long_records_are_written_once_and_come_back_whole():
    curve = [1 / epoch for epoch in range(1, 401)]
    folder = interrupted_before(400, curve, progress=False)
    texts = list(folder.glob("resume-texts/*"))
    assert sum(path.stat().st_size for path in texts) > (folder / "resume-399.pt").stat().st_size
    run, trained = resumed(curve, progress=False)
    assert (trained, len(rows(run.dir / "epochs.csv"))) == ([400], 400)
    assert [step for step, _ in scalars(run.dir)["loss/val"]] == list(range(1, 401))


def test_short_epochs_reach_the_disk_by_time_and_when_the_run_is_left(tmp_path, monkeypatch):
    late, on_disk = [], {}
    monkeypatch.setattr(time, "monotonic", lambda: sum(late))

    class Look(Observer):
        def on_epoch_start(self, progress):
            on_disk[progress.epoch] = sorted(p.name for p in tmp_path.rglob("resume-*.pt"))
            late.append(0.7)

    curve = [5, 3, 4, 2, 6, 7]
    with attempt(tmp_path) as context, pytest.raises(KeyboardInterrupt):
        play(None, curve, direction="minimize", observers=[Look(), StopAt(6)])
    assert (on_disk[3], on_disk[4], on_disk[6]) == ([], ["resume-3.pt"], ["resume-3.pt"])
    assert epoch_of(context.attempt_folder / "best.pt") == 4
    with attempt(tmp_path):
        run = play(None, curve, direction="minimize", observers=[Look(), heard := Recorder()])
    assert ([p.epoch for p in heard.of("epoch")], epoch_of(run.checkpoint)) == ([6], 4)


def test_the_weights_are_those_of_the_phase_that_earned_the_value(tmp_path):
    trial = optuna.create_study().ask()
    with attempt(tmp_path) as context:
        values = [play(trial, curve).best for curve in ([5], [3], [4])]
    assert trial.user_attrs["yard:checkpoint"].endswith("call-3/best.pt")
    context.note_value(trial, [min(values)])
    assert trial.user_attrs["yard:checkpoint"].endswith("call-2/best.pt")


def test_a_pruned_run_is_written_only_if_its_objective_returns_all_the_same(tmp_path):
    trial = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=4)).ask()
    with attempt(tmp_path) as context, pytest.raises(optuna.TrialPruned):
        play(trial, [3, 5, 1])
    assert not list(context.attempt_folder.iterdir())
    context.note_value(trial, [3])
    assert epoch_of(context.attempt_folder / "best.pt") == 1


SHIFTING = """
import os, trialyard
def train(steps, die_at=None):
    total = 0
    with trialyard.observe(None, epochs=4, direction="minimize", checkpoint_every=1) as run:
        for epoch in run.epochs():
            if epoch == die_at and not os.path.exists(f"died-{die_at}"):
                os.mkdir(f"died-{die_at}"), os._exit(9)
            total += steps(epoch)
            run.report(total)
    return total
def objective(trial):
    if trial.number:  # Each epoch makes a call of its own.
        return train(lambda epoch: train(lambda _: epoch), die_at=4)
    if not os.path.exists("pretrained"):
        train(lambda _: 100), os.mkdir("pretrained")
    return train(lambda _: 1, die_at=3)
"""


def test_no_call_resumes_from_anothers_checkpoint(yard):
    yard.write("tune.py", SHIFTING)
    yard("run", "tune.py", "--direction=minimize", "--trials=2")
    assert [trial.value for trial in yard.trials()] == [4, 40]
