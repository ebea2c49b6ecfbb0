"""What a release has stored opens, whole, in every later one."""

import json
import pickle
import shutil
from pathlib import Path

import optuna
import pytest
import torch
from training import scalars

from trialyard.hpo import CurvePruner, CurveSampler

STUDIES = {*(Path(__file__).parent / "studies").iterdir()}
PAUSED = {path for path in STUDIES if path.name.endswith("-paused")}
DRIVERS = {path for path in STUDIES if (path / "rest.json").exists()}


def unpack(recorded, yard):
    shutil.copytree(recorded / "stored", yard.dir / "runs", symlinks=True)
    shutil.copy(recorded / "tune.py.txt", yard.dir / "tune.py")


@pytest.mark.parametrize("recorded", sorted(STUDIES - PAUSED - DRIVERS), ids=lambda path: path.name)
def test_a_recorded_study_opens_and_is_finished_from_where_it_stood(yard, recorded):
    unpack(recorded, yard)
    counts = {"complete": 2, "pruned": 0, "failed": 0, "running": 0, "waiting": 2}
    assert yard.json("status")["counts"] == counts
    assert "model" in torch.load(yard.json("best")["checkpoint"])
    assert "Trial 2" in yard("logs", 2).out
    before = yard.trials()

    assert "Warning" not in yard("run", "tune.py").err
    assert yard.ledger() == [(2, e) for e in range(6, 11)] + [(3, e) for e in range(1, 11)]
    after = yard.trials()
    assert after[:2] == before[:2]
    for trial, curve in zip(after, json.loads((recorded / "curves.json").read_text()), strict=True):
        # Another processor rounds differently.
        assert list(trial.intermediate_values.values()) == pytest.approx(curve, rel=1e-2)
        assert len((yard.folder(trial) / "epochs.csv").read_text().splitlines()) == 11
        assert [step for step, _ in scalars(yard.folder(trial))["loss/val"]] == [*range(1, 11)]
        if recorded.name.endswith("-fit"):  # What its observers counted, over both attempts.
            assert trial.user_attrs["counted"] == [10, 480]


@pytest.mark.parametrize("recorded", sorted(PAUSED), ids=lambda path: path.name)
def test_recorded_paused_trials_resume_and_a_recorded_confirm_is_not_trained_again(yard, recorded):
    unpack(recorded, yard)
    found = yard.json("confirm", "tune.py", "--top=2", "--seeds=2")
    stored = json.loads((recorded / "confirmed.json").read_text())
    assert [(c["number"], c["values"]) for c in found] == [
        (c["number"], c["values"]) for c in stored
    ]
    assert not (yard.dir / "ledger").exists()

    before = yard.trials("tune")
    paused = {t.number for t in before if t.user_attrs.get("yard:outcome") == "paused"}
    assert yard.json("status")["paused"] == len(paused)
    assert "Warning" not in yard("run", "tune.py").err
    trained = set(yard.ledger())
    assert paused & {number for number, _ in trained}
    assert not trained & {(t.number, epoch) for t in before for epoch in t.intermediate_values}
    curves = json.loads((recorded / "curves.json").read_text())
    for trial, curve in zip(yard.trials("tune"), curves, strict=False):
        assert trial.state.is_finished()
        assert list(trial.intermediate_values.values()) == pytest.approx(curve[: trial.last_step])


@pytest.mark.parametrize("recorded", sorted(DRIVERS), ids=lambda path: path.name)
def test_each_way_of_training_goes_on_from_its_recorded_update(yard, recorded):
    unpack(recorded, yard)
    assert Path(yard.json("best")["checkpoint"]).is_file()
    before = yard.trials()
    assert [trial.state.name for trial in before] == ["COMPLETE", "WAITING"]

    rest = json.loads((recorded / "rest.json").read_text())
    assert "Warning" not in yard("run", "tune.py", *rest["flags"]).err
    assert [line[0] for line in yard.ledger("ledger-0")] == rest["updates"]
    after = yard.trials()
    assert after[0] == before[0]
    for trial, curve in zip(after, json.loads((recorded / "curves.json").read_text()), strict=True):
        assert list(trial.intermediate_values.values()) == pytest.approx(curve, rel=1e-2)
        assert trial.value == pytest.approx(min(curve), rel=1e-2)
        assert len((yard.folder(trial) / "epochs.csv").read_text().splitlines()) == len(curve) + 1


def test_a_pickled_sampler_and_pruner_act_like_new_ones_with_their_options():
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        for epoch in range(1, 9):
            trial.report(x + 1 / epoch, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x

    def story(sampler, pruner):
        study = optuna.create_study(sampler=sampler, pruner=pruner)
        study.optimize(objective, n_trials=20)
        return [(trial.params, trial.last_step) for trial in study.trials]

    stored = pickle.loads(Path(__file__).with_name("sampler-and-pruner-1.pickle").read_bytes())
    assert story(*stored) == story(CurveSampler(7), CurvePruner(40, count_trials=True))
    assert story(*stored) != story(CurveSampler(7), CurvePruner())
