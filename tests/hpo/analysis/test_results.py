"""``load_results``, ``load_best`` and ``trial_dir``."""

import csv
import io
import json
import math
import sys

import optuna
import pandas
import pytest
import torch
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

import trialyard
from trialyard.hpo.analysis.results import TrialResult
from trialyard.hpo.analysis.study_results import StudyResults
from trialyard.storage import attrs

LOSSES = [0.7, 0.1 + 0.2, 0.5]


def place(desk):
    return {"study": desk.study.study_name, "dir": desk.dir / "runs", "storage": desk.url}


def train(trial):
    trial.suggest_float("x", 0, 1)
    trial.set_user_attr("shape", [2, 3])
    with trialyard.observe(trial, epochs=3, progress=False, tensorboard=False) as run:
        for epoch in run.epochs():
            run.log(**{"val_acc": epoch / 10, "=odd, name": epoch, "number": 5})
            if epoch == 3:
                run.log(test_acc=0.9)
            run.report(LOSSES[epoch - 1] + trial.number)
    return run.best


def test_the_frames_have_the_exports_columns_and_every_logged_metric(desk, monkeypatch):
    monkeypatch.chdir(desk.dir)
    desk.new_study(None).optimize(train, n_trials=2)
    desk.add({}, values=None, state=TrialState.PRUNED, intermediate_values={1: 4.0, 2: 5.0})
    with (trialyard.trial_dir(desk.study.trials[0]) / "epochs.csv").open("a") as file:
        file.write("4,0.")  # As if it were being written.
    results = trialyard.load_results(**place(desk))

    exported = list(csv.DictReader(io.StringIO(desk("export").stdout)))
    assert list(results.trials) == list(exported[0])
    first = results.trials.iloc[0]
    assert first.filter(like="metrics_").to_dict() == {
        **{"metrics_val_acc": 0.2, "metrics_val_loss": LOSSES[1], "metrics_test_acc": 0.9},
        **{"metrics_=odd, name": 2, "metrics_number": 5},
    }
    assert (first["attrs_shape"], exported[0]["attrs_shape"]) == ([2, 3], "[2, 3]")
    assert results.trials["best_value"].tolist() == [LOSSES[1], LOSSES[1] + 1, 4.0]

    curves = results.curves
    assert list(curves)[:2] == ["number", "epoch"]
    assert curves["number"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2]
    assert curves["val_loss"].tolist() == [*LOSSES, *(loss + 1 for loss in LOSSES), 4.0, 5.0]
    assert curves["val_acc"].tolist()[:3] == [0.1, 0.2, 0.3]
    assert [best.number for best in results.best] == [0]


def test_an_empty_study_a_missing_one_and_missing_pandas(desk, monkeypatch):
    desk.new_study(None)
    results = trialyard.load_results(**place(desk))
    assert (len(results.trials), list(results.curves), results.best) == (0, ["number", "epoch"], [])
    with pytest.raises(LookupError, match="no study 'other'"):
        trialyard.load_results(**place(desk) | {"study": "other"})
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="`pandas` extra"):
        trialyard.load_results(**place(desk))


def test_the_front_and_feasibility_are_shown_everywhere(desk):
    desk.new_study(None, directions=["minimize"] * 2)
    for values, broken in (([1, 2], 0), ([2, 1], -1), ([3, 3], 0), ([0, 0], 1)):
        noted = {"system_attrs": {"constraints": [broken]}, "user_attrs": {attrs.SEED: 7}}
        desk.add({}, values=values, **noted)
    results = trialyard.load_results(**place(desk))
    assert [best.value for best in results.best] == [[1, 2], [2, 1]]
    assert results.trials["feasible"].tolist() == [True, True, True, False]
    with pytest.raises(LookupError, match=r"(?s)with trial=.*Trial 0: 1, 2\n  Trial 1: 2, 1$"):
        trialyard.load_best(**place(desk))
    assert [trialyard.load_best(**place(desk), trial=n).feasible for n in (1, 3)] == [True, False]

    shown = desk("best", "--top", "9")
    titles = [line for line in shown.stdout.splitlines() if line and not line.startswith("Seed")]
    assert titles == [
        *("The Pareto front has 2 trials.", "Trial 0: 1, 2", "Trial 1: 2, 1"),
        *("Behind the front:", "Trial 2: 3, 3"),
    ]
    assert "leaves out 1 complete trial" in shown.stderr
    assert [best["seed"] for best in json.loads(desk("best", "--json").stdout)] == [7, 7]


def test_each_fold_has_its_own_value_and_weights(desk):
    desk.new_study(None)
    (desk.dir / "runs").mkdir(exist_ok=True)
    torch.save({"model": {"weight": torch.full((1, 1), 2.0)}}, desk.dir / "runs/second.pt")
    noted = {attrs.FOLDS: 2, attrs.FOLD_VALUES: [1, 3], attrs.FOLD_CHECKPOINTS: ["", "second.pt"]}
    desk.add({}, values=[2.0], user_attrs=noted)
    first, second = trialyard.load_best(**place(desk)).folds
    assert (first.value, first.checkpoint, second.value) == (1, None, 3)
    assert second.load_into(torch.nn.Linear(1, 1, bias=False)).weight.item() == 2
    curves = trialyard.load_results(**place(desk)).curves
    assert curves[["fold", "value"]].values.tolist() == [[1, 1], [2, 3]]
    assert "Fold 2:  3" in desk("best", "--dir", str(desk.dir / "runs")).stdout


def test_damaged_weights_are_refused(tmp_path):
    torch.save({"model": {"weight": torch.ones(4096)}}, path := tmp_path / "best.pt")
    path.write_bytes(path.read_bytes().replace(b"\x80\x3f", b"\x80\x40", 1))
    with pytest.raises(OSError, match=r"trial 3 are damaged.*replay 3"):
        _ = TrialResult(number=3, value=0, params={}, dir=None, checkpoint=path).weights


def test_outside_the_runner_each_trial_has_one_folder_of_its_own(tmp_path, monkeypatch):
    def objective(trial):
        (trialyard.trial_dir(trial) / "model.txt").write_text(str(trial.number))
        train(trial)
        return int((trialyard.trial_dir(trial) / "model.txt").read_text())

    monkeypatch.chdir(tmp_path)
    studies = [optuna.create_study(study_name="same") for _ in range(2)]
    for study in studies:
        study.optimize(objective, n_trials=2)
    folders = [trialyard.trial_dir(trial) for study in studies for trial in study.trials]
    assert len(set(folders)) == 4
    assert [(folder / "model.txt").read_text() for folder in folders] == list("0101")


def test_an_easy_first_fold_does_not_put_a_pruned_trial_above_the_winner(desk):
    desk.new_study(None, direction="maximize")
    desk.add({}, values=[0.7], user_attrs={attrs.FOLDS: 2, attrs.FOLD_VALUES: [0.9, 0.5]})
    noted = {attrs.FOLDS: 2, attrs.BEST: 0.8}
    pruned = {"state": TrialState.PRUNED, "intermediate_values": {1: 0.8}, "user_attrs": noted}
    desk.add(
        {"depth": None}, {"depth": CategoricalDistribution([None, "all"])}, values=[0.8], **pruned
    )
    trials = trialyard.load_results(**place(desk)).trials
    assert trials["value"].tolist() == pytest.approx([0.7, 0.6])
    assert trials.groupby("params_depth")["number"].max().to_dict() == {"None": 1}
    settings = StudyResults.of(desk.study).best_settings(5)
    assert [score for _, score in settings] == pytest.approx([0.7, 0.6])


def test_trial_dir_lasts_through_attempts_and_replay_and_confirm_leave_it_alone(yard):
    script = """
        import os, signal, trialyard

        def objective(trial):
            marks = trialyard.trial_dir(trial) / "marks"
            marks.write_text((marks.read_text() if marks.exists() else "") + "x")
            if not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return trial.suggest_float("x", 0, 1)
    """
    yard.write("tune.py", script)
    where = ("--dir", yard.dir / "elsewhere")
    yard("run", "tune.py", "--direction=minimize", "--trials=1", *where)
    yard("replay", "tune.py", *where)
    yard("confirm", "tune.py", "--seeds=2", *where)
    assert (trialyard.load_best(dir=where[1]).dir / "marks").read_text() == "xx"
    yard("delete", "--yes", *where)
    assert not list(where[1].rglob("marks"))


def test_the_best_epoch_is_a_row_of_the_curves_whatever_steps_were_reported(desk):
    desk.new_study(None)
    reports = {0: 3.0, 10: 1.0, 20: 2.0}
    counted = {attrs.EPOCH: 3, attrs.BEST: 1.0, attrs.BEST_EPOCH: 2}
    for noted in (counted, {}):  # By the runner, and by stock Optuna.
        desk.add({}, values=[2.0], intermediate_values=reports, user_attrs=noted)
    results = trialyard.load_results(**place(desk))
    keys = {"left_on": ["number", "best_epoch"], "right_on": ["number", "epoch"]}
    joined = results.trials.merge(results.curves, suffixes=("", "_reported"), **keys)
    assert joined[["epochs", "best_value", "value_reported"]].values.tolist() == [[3, 1, 1]] * 2
    assert results.curves["step"].tolist()[:3] == [0, 10, 20]


def test_a_pruned_trials_loss_is_not_exported_as_an_accuracy(desk):
    desk.new_study(None, direction="maximize")
    curve = {"intermediate_values": {1: 2.5, 2: 2.0}, "user_attrs": {attrs.DIRECTION: "minimize"}}
    desk.add({}, values=[0.9], **curve)
    desk.add({}, values=[2.0], state=TrialState.PRUNED, **curve)
    trials = trialyard.load_results(**place(desk)).trials
    assert (trials["value"].max(), trials["best_value"].tolist()) == (0.9, [2.0, 2.0])


def test_an_infinite_value_is_a_number_and_diverged_everywhere(desk):
    desk.new_study(None, direction="maximize")
    for value in (-math.inf, 0.5):
        desk.add({}, values=[value])
    exported = pandas.read_csv(io.StringIO(desk("export").stdout))
    assert exported["value"].tolist() == [-math.inf, 0.5]
    assert exported["outcome"].tolist() == ["diverged", "finished"]
    assert "diverged" in desk("status").stdout


def test_status_as_json_has_the_whole_front(desk):
    desk.new_study(None, directions=["minimize"] * 2)
    for value in range(8):
        desk.add({}, values=[value, -value])
    assert len(json.loads(desk("status", "--json").stdout)["best"]) == 8
