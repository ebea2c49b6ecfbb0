"""TensorBoard, the epoch CSV and the profiler."""

import json
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import optuna
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from training import StopAt, accuracy, attempt, batches, network, play, quick_fit, rows, scalars

from trialyard import evaluate, observe
from trialyard.observers import EpochCSV, Profiler
from trialyard.observers.tensorboard import record_trial

EVERY_RUN = {
    "lr/group_0",
    "throughput/samples_per_sec",
    "throughput/epoch_seconds",
    "early_stopping/epochs_no_improve",
    "Result/best",
    "loss/train",
    "loss/val",
    "loss/train_val_gap",
}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_tags_of_a_loss():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    quick_fit(None, model, optimizer, scheduler=scheduler, dir="run", device="cpu")
    found = {tag: dict(v) for tag, v in scalars(Path("run")).items() if "gpu/" not in tag}
    assert set(found) == EVERY_RUN | {"loss/val_ema", "loss/best_val_ema"}
    assert found["lr/group_0"] == {1: 0.5, 2: 0.25, 3: 0.125}
    train, val = found["loss/train"], found["loss/val"]
    assert found["loss/train_val_gap"][2] == pytest.approx(train[2] - val[2], abs=1e-6)
    assert found["loss/val_ema"][2] == pytest.approx(0.3 * val[1] + 0.7 * val[2])


def test_a_monitored_accuracy_is_not_filed_under_loss():
    quick_fit(metrics={"acc": accuracy}, monitor="val_acc", direction="maximize", dir="fit")
    own = {"acc/train", "acc/val", "acc/val_ema", "acc/best_val_ema"}
    assert {tag for tag in scalars(Path("fit")) if "gpu/" not in tag} == EVERY_RUN | own
    tags = scalars(play(None, [0.5, 1e300], direction="maximize").dir)
    assert tags["score/val"] == [(1, 0.5), (2, float("inf"))]
    assert not [tag for tag in tags if tag.startswith(("loss/", "lr/", "throughput/samples"))]


def test_a_watching_tensorboard_ends_with_one_clean_curve():
    options = {"direction": "minimize", "dir": "run", "checkpoint_every": 2}
    with pytest.raises(KeyboardInterrupt):
        play(None, [1, 2, 3, 4], observers=[StopAt(4)], **options)
    watcher = EventAccumulator("run").Reload()
    play(None, [1, 2, 7, 8], **options)
    seen = watcher.Reload().Tensors("loss/val")
    curve = [(1, 1), (2, 2), (3, 7), (4, 8)]
    assert [(event.step, event.tensor_proto.float_val[0]) for event in seen] == curve
    assert scalars(Path("run"))["loss/val"] == curve


@contextmanager
def tensorboard(folder, fast):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--port", "0"]
    command += ["--host", "127.0.0.1", "--load_fast", fast, "--reload_interval", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            yield next(filter(None, found))[0]
        finally:
            server.terminate()


def hparams_rows(address):
    query = {
        "sliceSize": 99,
        "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE"],
    }
    url = f"{address}/data/plugin/hparams/session_groups"
    request = urllib.request.Request(
        url, json.dumps(query).encode(), {"Content-Type": "text/plain"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        groups = json.load(answer).get("sessionGroups", [])
    return [
        (
            group["hparams"],
            [session["status"] for session in group["sessions"]],
            {
                value["name"]["tag"]: value["value"]
                for value in group["metricValues"]
                if value["name"]["tag"].startswith("Result/") and not value["name"].get("group")
            },
        )
        for group in sorted(groups, key=lambda group: group["name"])
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fast", ["false", "auto"])
def test_the_real_server_shows_one_row_for_each_trial(fast, tmp_path):
    trial = optuna.create_study().ask()
    trial.suggest_categorical("kind", ["deep"])
    with attempt(tmp_path / "runs") as context:
        play(trial, [3, 1, 2])
        play(trial, [9])
    trial.suggest_int("late", 4, 4)
    record_trial(context.folder, params=trial.params, value=None, failed=True)
    plain = context.folder.with_name("trial-0001")
    for value in (9.0, 5.0):
        record_trial(
            plain, params={"kind": None, "flag": True}, value=value, failed=False, curve={1: 6}
        )
    record_trial(plain.with_name("trial-0002"), params={"kind": "x"}, value=(1, 2), failed=False)
    play(optuna.trial.FixedTrial({}), [4], direction="minimize", dir="runs/without-runner")
    expected = [
        ({"kind": "deep", "late": 4}, ["STATUS_FAILURE"], {"Result/best": 1}),
        ({"kind": "None", "flag": True}, ["STATUS_SUCCESS"], {"Result/objective": 5}),
        ({"kind": "x"}, ["STATUS_SUCCESS"], {"Result/objective_0": 1, "Result/objective_1": 2}),
        ({}, ["STATUS_SUCCESS"], {"Result/best": 4}),
    ]
    with tensorboard("runs", fast) as address:
        deadline = time.monotonic() + 30
        while (found := hparams_rows(address)) != expected and time.monotonic() < deadline:
            time.sleep(0.1)
    assert found == expected
    assert scalars(plain)["reported/value"] == [(1, 6)]


def test_the_csv_gains_columns_and_keeps_names_inert():
    with observe(None, epochs=3, direction="minimize", observers=[EpochCSV("own.csv")]) as run:
        for epoch in run.epochs():
            run.log(**{"=cmd(),\n": epoch})
            if epoch == 2:
                run.report(0.1)
    table = rows(run.dir / "own.csv")
    assert [(row["epoch"], row["'=cmd(),\n"], row["val_loss"]) for row in table] == [
        ("1", "1.0", ""),
        ("2", "2.0", "0.1"),
        ("3", "3.0", ""),
    ]
    assert not (run.dir / "epochs.csv").exists()


def linear_calls(trace):
    return sum(
        e.get("name") == "aten::linear" for e in json.loads(trace.read_text())["traceEvents"]
    )


def test_the_profiler_traces_a_few_steps_into_the_trials_folder():
    quick_fit(train=batches(160), observers=[Profiler(steps=3)], dir="run")
    assert linear_calls(Path("run/trace-train.json")) == 2 * 3
    with observe(None, epochs=1, direction="minimize") as run:
        evaluate(network(), batches(40), tag="test", profiler=Profiler(steps=9, skip=1))
    assert linear_calls(run.dir / "trace-test.json") == 2 * 2


def test_evaluate_steps_a_torch_profile():
    with torch.profiler.profile() as profile:
        evaluate(network(), batches(40), profiler=profile)
    assert profile.step_num == 3
