"""``cross_validate``, under stock Optuna and under the runner."""

import math
import random
from statistics import fmean

import numpy
import optuna
import pytest
from objectives import HOLD
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from yard import COMMAND, ROOT, is_gone, wait_until

import trialyard
from trialyard.trials.context import TrialContext, TrialInfo, running
from trialyard.trials.result import BadResult

HARDNESS = [0.0, 5.0, -3.0, 9.0, 1.0]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tune(rows, finish=lambda mean: mean, **options):
    """A trial for each row of values."""

    def objective(trial):
        row = rows[trial.number]
        return finish(trialyard.cross_validate(trial, row.__getitem__, folds=len(row)))

    study = optuna.create_study(**options)
    study.optimize(objective, n_trials=len(rows))
    return study


def folds_trained(study):
    return [len(trial.user_attrs["yard:fold_values"]) for trial in study.trials]


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_folds_of_unlike_hardness_save_half_the_work_and_keep_the_winner(direction, sign):
    draw = random.Random(0)
    qualities = [draw.uniform(0, 3) for _ in range(40)]
    rows = [[sign * (q + hard + draw.gauss(0, 0.1)) for hard in HARDNESS] for q in qualities]
    study = tune(rows, direction=direction)
    assert sum(folds_trained(study)) <= 100
    assert sign * study.best_value == min(sign * fmean(row) for row in rows)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])[-1]
    assert "folds, on which the best trial (#" in pruned.user_attrs["yard:reason"]
    assert pruned.value == pytest.approx(fmean(rows[pruned.number]), abs=0.4)


@pytest.mark.parametrize(
    ("first", "folds"), [(math.pi, 2), (118 / 120, 3), (float(numpy.float32(0.9)), 3)]
)
def test_a_trial_that_repeats_another_ends_once_that_cannot_be_chance(first, folds):
    study = tune([[first, 2, 3, 4], [first, 2, 3, 4], [first, 1.9, 3, 4]])
    assert (folds_trained(study), study.best_trial.number) == ([4, folds, 4], 2)


def test_folds_that_every_trial_gets_right_make_no_repeat():
    def objective(trial):
        trial.suggest_float("x", 0, 1)
        error = (4, 3, 2, 0)[trial.number] / 200
        return trialyard.cross_validate(trial, lambda fold: error * (fold > 2))

    (study := optuna.create_study()).optimize(objective, n_trials=4)
    assert study.best_trial.number == 3


def test_a_pruned_trials_partial_mean_never_wins():
    study = tune([[1, 9, 9], [1, 9.1, 9.1], [1, 9.2, 9.2], [5, 0, 0]])
    assert (folds_trained(study)[-1], study.best_trial.number) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"pruner": optuna.pruners.NopPruner()},
        {"finish": lambda mean: 1 - mean},
        {"finish": lambda mean: (mean, 0), "directions": ["minimize", "minimize"]},
    ],
)
def test_nothing_is_pruned_without_a_pruner_or_unless_the_mean_is_the_value(options):
    assert folds_trained(tune([[1, 1], [9, 9]], **options)) == [2, 2]


def test_a_fold_that_diverges_ends_the_trial_and_one_without_a_value_is_refused():
    assert math.isnan(trialyard.cross_validate(None, [1, math.nan].__getitem__, folds=3))
    with pytest.raises(BadResult, match="Fold 0 returned None"):
        trialyard.cross_validate(None, lambda fold: None)


def test_a_finished_trial_is_trained_again_in_full():
    best = tune([[1, 2]]).best_trial
    assert trialyard.cross_validate(best, [5, 7].__getitem__, folds=2) == 6


def test_the_live_view_has_the_fold_and_an_eta_for_all_of_them(tmp_path, monkeypatch):
    class Shown(TrialContext):
        def publish(self, progress):
            progress = self.amend_progress(progress)
            shown.append((progress.fold, progress.folds, progress.eta_seconds))

    def train_fold(fold):
        now[0] += 10
        return 1

    shown, now = [], [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    with running(
        Shown(TrialInfo(number=0, root=tmp_path, folder=tmp_path, attempt_folder=tmp_path))
    ):
        trialyard.cross_validate(None, train_fold, folds=3)
    assert shown == [(1, 3, None), (2, 3, 20), (3, 3, 10), (3, 3, 0)]
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("folds/mean")
    assert [(point.step, point.value) for point in points] == [(1, 1), (2, 1), (3, 1)]


FIT = """
import numpy, torch, trialyard

def objective(trial):
    lr = trial.suggest_float("lr", 0.01, 0.1)
    noise, out_of_fold = numpy.random.default_rng(0), numpy.zeros(3)

    def train_fold(fold):
        print(fold, file=open("ledger", "a"))
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        saved = {"model": model, "optimizer": optimizer}
        with trialyard.observe(trial, epochs=3, checkpoint=saved) as run:
            for epoch in run.epochs():
                hold(f"{fold}-{epoch}")
                optimizer.zero_grad()
                model(torch.randn(4, 1)).square().mean().backward()
                optimizer.step()
                run.report(model.bias.item() ** 2)
        out_of_fold[fold] = noise.random()
        return run.best

    mean = trialyard.cross_validate(trial, train_fold, folds=3)
    trial.set_user_attr("out_of_fold", out_of_fold.tolist())
    return mean
"""


def test_a_killed_trial_trains_no_finished_fold_again_and_ends_like_its_twin(yard):
    yard.write("tune.py", HOLD + FIT)
    words = ("run", "tune.py", "--direction=minimize", "--trials=1", "--seed=1")
    yard.hold("2-2")
    command = yard.start(*words, "--study=killed")
    worker = yard.held("2-2")
    command.kill()
    wait_until(lambda: is_gone(worker))
    yard.release("2-2")
    assert "Warning" not in yard(*words, "--study=killed").err
    assert yard.ledger() == [(0,), (1,), (2,), (2,)]
    yard(*words, "--study=twin")

    (killed,), (twin,) = yard.trials("killed"), yard.trials("twin")
    assert (killed.value, killed.intermediate_values) == (twin.value, twin.intermediate_values)
    for key in ("out_of_fold", "yard:fold_values", "yard:total_epoch", "yard:best"):
        assert killed.user_attrs[key] == twin.user_attrs[key]
    best = trialyard.load_best(study="killed", dir=yard.dir / "runs")
    assert fmean(fold.value for fold in best.folds) == best.value
    for fold in best.folds:
        assert fold.weights["model"]["bias"].item() ** 2 == fold.value


def test_folds_without_epochs_resume_too_and_import_no_torch(yard):
    source = """
        import os, sys, numpy, trialyard

        def objective(trial):
            def train_fold(fold):
                print(fold, file=open("ledger", "a"))
                if fold == 3 and not os.path.exists("died"):
                    open("died", "w"), os.kill(os.getpid(), 9)
                return numpy.random.rand()

            mean = trialyard.cross_validate(trial, train_fold)
            assert "torch" not in sys.modules
            return mean
    """
    yard.write("tune.py", source)
    yard("run", "tune.py", "--direction=minimize", "--trials=1", program=COMMAND)
    (trial,) = yard.trials()
    assert yard.ledger() == [(0,), (1,), (2,), (3,), (3,), (4,)]
    drawn = numpy.random.RandomState(trial.user_attrs["yard:seed"]).rand(5)
    assert trial.user_attrs["yard:fold_values"] == drawn.tolist()
    assert len(trial.intermediate_values) == 5 and "yard:best" not in trial.user_attrs


def test_the_example_prunes_and_confirm_trains_every_fold(yard):
    example = ROOT / "examples/cross_validation.py"
    yard("run", example, "--direction=maximize", "--trials=6", "--seed=0", "--sampler=random")
    assert 6 < sum(folds_trained(yard.study())) < 30
    best = yard.json("best")
    assert fmean(fold["value"] for fold in best["folds"]) == best["value"] > 0.9
    yard("confirm", example, "--top=2", "--seeds=2")
    names = optuna.get_all_study_names(yard.url)
    (runs,) = [yard.study(name) for name in names if name != "cross_validation"]
    assert folds_trained(runs) == [5] * 4


def test_an_infeasible_trial_is_no_leader():
    def objective(trial):
        trial.set_user_attr("excess", 1 if trial.number == 0 else 0)
        row = [trial.number + hard for hard in HARDNESS]
        return trialyard.cross_validate(trial, row.__getitem__, folds=len(row))

    sampler = optuna.samplers.TPESampler(constraints_func=lambda t: [t.user_attrs["excess"]])
    study = optuna.create_study(sampler=sampler)
    study.optimize(objective, n_trials=4)
    assert study.best_trial.number == 1


def test_accuracies_on_small_folds_are_equal_by_chance_and_lose_no_winner():
    first, same_start = [28, 29, 27, 28, 27], [28, 29, 27, 30, 30]
    rows = [first, first, first, same_start, [27, 30, 30, 30, 30]]

    def objective(trial):
        row = rows[trial.suggest_int("row", 0, 4)]
        return trialyard.cross_validate(trial, lambda fold: row[fold] / 30)

    study = optuna.create_study(direction="maximize")
    for row in range(5):
        study.enqueue_trial({"row": row})
    study.optimize(objective, n_trials=5)
    assert folds_trained(study)[3:] == [5, 5]


@pytest.mark.parametrize(
    "winner",
    [[(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0), (0, 0, 0)], [(0, 0, 1)] + [(0, 0, 0)] * 4],
)
def test_balanced_accuracies_that_tie_or_lack_one_sample_lose_no_winner(winner):
    """A row has each fold's mistakes, in classes of 12, 14 and 10 samples."""
    first = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 0)]
    rows = [first, [*first[:4], (0, 2, 0)], [*first[:3], (1, 2, 0), (0, 1, 0)], winner]

    def objective(trial):
        row = numpy.array(rows[trial.suggest_int("row", 0, 3)]) / [12, 14, 10]
        return trialyard.cross_validate(trial, lambda fold: 1 - row[fold].mean())

    study = optuna.create_study(direction="maximize")
    for row in range(4):
        study.enqueue_trial({"row": row})
    study.optimize(objective, n_trials=4)
    assert study.best_trial.number == 3
