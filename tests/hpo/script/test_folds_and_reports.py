"""What the commands show of a pruned trial's reports, and of a trial that trains several times."""

import csv
import json

import optuna
import pytest
import torch
from objectives import HOLD
from tuning import script
from yard import wait_until

import trialyard
from trialyard.observers import Profiler


def test_export_has_a_pruned_trials_best_value(yard):
    script(
        yard,
        """
        def objective(trial):
            for epoch, value in enumerate([5.5, 1.25, 4.5], 1): trial.report(value, epoch)
            raise optuna.TrialPruned
        """,
    )
    yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
    state, curve = optuna.trial.TrialState.PRUNED, {1: 3.0, 2: float("nan"), 3: 4.0}
    yard.study().add_trial(optuna.trial.create_trial(state=state, intermediate_values=curve))
    ours, stock = json.loads(yard("export", "--format", "json").out)
    assert (ours["value"], ours["best_value"], stock["best_value"]) == (4.5, 1.25, 3.0)
    rows = csv.DictReader(yard("export").out.splitlines())
    assert [row["best_value"] for row in rows] == ["1.25", "3.0"]


def test_every_folds_epochs_count_and_best_names_the_weights_that_earned_the_value(yard):
    script(
        yard,
        """
        import torch, trialyard
        def objective(trial):
            for fold in range(3):
                model = torch.nn.Linear(1, 1)
                with trialyard.observe(trial, epochs=2, checkpoint={"model": model}) as run:
                    for epoch in run.epochs():
                        run.report(1 / (epoch + 1))
            return run.best
        """,
    )
    done = yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
    assert "Epochs: 6 trained" in done.out
    assert "Warning" not in done.err
    assert yard.json("best")["checkpoint"].endswith("call-3/best.pt")


def test_a_password_stays_out_of_the_error_outside_the_runner(tmp_path):
    def objective(trial):
        with trialyard.observe(trial, epochs=1, dir=tmp_path, progress=False):
            raise OSError("cannot reach postgresql://me:hunter2@db/x")

    (study := optuna.create_study()).optimize(objective, n_trials=1, catch=OSError)
    assert study.trials[0].user_attrs["yard:error"].endswith("me:***@db/x")


@pytest.mark.parametrize("wrong", [True, "simple", Profiler])
def test_a_wrong_profiler_is_refused(wrong):
    with pytest.raises(TypeError, match="profiler= takes"):
        trialyard.evaluate(torch.nn.Identity(), [], profiler=wrong)


def test_a_fold_of_nan_never_wins_and_counts_toward_the_budget(yard):
    script(
        yard,
        """
        def objective(trial):
            trial.report(0.9 if trial.number else 0.5, 0)
            return float("nan") if trial.number else 0.5

        study = optuna.create_study(direction="maximize")
        study.optimize(objective, n_trials=2)
        print(study.best_trial.number, len(study.trials), study.trials[1].state.name)
        """,
    )
    assert yard("run", "tune.py").out == "0 2 PRUNED\n"


def test_attributes_that_folds_and_loops_add_to_are_as_under_python_after_a_resume(yard):
    source = """
import collections, optuna, trialyard
def add(trial, key, item):
    trial.set_user_attr(key, [*trial.user_attrs.get(key, []), item])
def objective(trial):
    trial.set_user_attr("folds", [])
    trial.set_user_attr("epochs", [])
    trial.set_user_attr("shared", shared := [])
    def train(fold):
        with trialyard.observe(trial, epochs=2) as run:
            for epoch in run.epochs():
                if (fold, epoch) in ((1, 1), (4, 1)): hold(f"fold-{fold}")
                add(trial, "epochs", (fold, {epoch: 0}))
                shared.append(epoch)
                counts = trial.user_attrs.get("counts", collections.Counter())
                counts[fold] += 1
                trial.set_user_attr("counts", counts)
                run.report(1)
        add(trial, "folds" if fold < 2 else "later", fold)
        return 1
    trialyard.cross_validate(trial, train, folds=2)
    for fold in (2, 3, 4):
        train(fold)
    return 1
(study := optuna.create_study()).optimize(objective, n_trials=1)
noted = study.trials[0].user_attrs
print(noted["folds"], noted["later"], len(noted["epochs"]), len(noted["shared"]))
assert noted["counts"] == dict.fromkeys(range(5), 2)
"""
    yard.write("tune.py", HOLD + source)
    for point in ("fold-1", "fold-4"):
        yard.hold(point)
        run = yard.start("run", "tune.py")
        yard.held(point)
        run.terminate()
        wait_until(lambda run=run: "Stopping" in run.err)
        yard.release(point)
        run.wait()
    assert yard("run", "tune.py").out == "[0, 1] [2, 3, 4] 10 10\n"


def test_a_later_study_takes_a_pruned_trial_that_was_better(yard):
    source = """
        import optuna, trialyard
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            with trialyard.observe(trial, epochs=1) as run:
                for _ in run.epochs():
                    run.report(trial.number + 1.0)
            if trial.number == 1: raise optuna.TrialPruned
            return run.best
    """
    yard.write("tune.py", source)
    yard("run", "tune.py", "--direction=minimize", "--trials=4", "--pruner=none")
    yard("run", "tune.py", "--direction=minimize", "--trials=3", "--study=long", "--from=tune")
    assert [trial.user_attrs["yard:from_trial"] for trial in yard.trials("long")] == [0, 1, 2]
