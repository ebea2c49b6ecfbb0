"""Several objectives, and constraints."""

import math

import numpy as np
import optuna
import pytest
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import TrialState

import trialyard
from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.storage import Storage, attrs
from trialyard.trials.objectives import check_known_objectives, set_objective

EPOCHS = 16
needs_constraints = pytest.mark.skipif(
    not hasattr(optuna.Trial, "set_constraint"), reason="a trial sets them from Optuna 5 on"
)


def train(trial, accuracy, spent=None):
    for epoch in range(1, EPOCHS + 1):
        trial.report(accuracy - 1 / epoch, epoch)
        if spent is not None:
            spent.append(trial.number)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy - 1 / EPOCHS


def suggest(trial):
    """A size, and an accuracy that grows with it."""
    size = trial.suggest_float("size", 1, 100, log=True)
    return size, 1 - size**-0.5 / 2 - abs(trial.suggest_float("rate", 0, 1) - 0.8)


def tune(sampler, pruner, trials=50, **options):
    def objective(trial):
        size, accuracy = suggest(trial)
        trialyard.set_objective(trial, 0, size)
        return size, train(trial, accuracy, spent)

    spent, directions = [], ["minimize", "maximize"]
    study = optuna.create_study(directions=directions, sampler=sampler, pruner=pruner, **options)
    study.optimize(objective, n_trials=trials)
    return study, len(spent)


def hypervolume(study):
    sizes, accuracies = np.array(sorted(trial.values for trial in study.best_trials)).T
    return (accuracies - 0.4).clip(min=0) @ np.diff(sizes, append=100)


def test_pruning_alone_saves_work_and_keeps_the_front():
    pruned, spent = tune(RandomSampler(0), CurvePruner(count_trials=True))
    whole, everything = tune(RandomSampler(0), optuna.pruners.MedianPruner())
    assert everything == 50 * EPOCHS  # A stock pruner would prune the small models.
    assert spent < everything / 1.7
    assert hypervolume(pruned) > 0.98 * hypervolume(whole)
    assert min(t.values for t in pruned.best_trials) == min(t.values for t in whole.best_trials)
    reason = pruned.get_trials(states=[TrialState.PRUNED])[-1].user_attrs[attrs.REASON]
    assert "the Pareto front" in reason


def test_the_sampler_keeps_close_to_the_front_and_spreads_along_it():
    study, _ = tune(CurveSampler(0), CurvePruner(), trials=40)
    misses = [abs(trial.params["rate"] - 0.8) for trial in study.trials[10:]]
    assert np.median(misses) < 0.15  # Chance gives 0.3.
    sizes = [trial.values[0] for trial in study.best_trials]
    assert min(sizes) < 2 and max(sizes) > 20


def test_without_curves_it_gets_closer_to_the_front_than_tpe():
    def objective(trial):
        share, *others = (trial.suggest_float(name, 0, 1) for name in "wxyz")
        waste = math.dist(others, (0.7, 0.2, 0.9))  # 0 on the front.
        return share + waste, share**0.5 - waste

    distances = []
    for sampler in (CurveSampler(0), TPESampler(seed=0)):
        study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
        study.optimize(objective, n_trials=35)
        distances.append(np.median([t.values[0] - t.params["w"] for t in study.best_trials]))
    assert distances[0] < distances[1]


def test_stock_optuna_reads_the_study_and_goes_on_with_it(tmp_path):
    url = f"sqlite:///{tmp_path / 'studies.db'}"
    ours, _ = tune(RandomSampler(0), CurvePruner(), 12, storage=Storage(url), study_name="s")
    stock = optuna.load_study(study_name="s", storage=url, sampler=TPESampler(n_startup_trials=2))
    assert stock.get_trials(states=[TrialState.PRUNED])
    assert [t.values for t in stock.best_trials] == [t.values for t in ours.best_trials]
    stock.optimize(suggest, n_trials=1)
    assert stock.trials[-1].state == TrialState.COMPLETE


def test_a_loop_takes_its_direction_from_the_objective_that_is_not_known(tmp_path):
    def objective(trial):
        size, accuracy = [(5, 0.8), (9, 0.3), (2, 0.3)][trial.number]
        trialyard.set_objective(trial, 0, size)
        with trialyard.observe(trial, epochs=8, dir=tmp_path / str(trial.number)) as run:
            for epoch in run.epochs():
                run.report(accuracy - 1 / epoch)
        return size, run.best

    study = optuna.create_study(directions=["minimize", "maximize"], pruner=CurvePruner())
    study.optimize(objective, n_trials=3)
    assert [trial.values for trial in study.trials] == [[5, 0.8 - 1 / 8], None, [2, 0.3 - 1 / 8]]


@pytest.mark.parametrize(
    ("objectives", "index", "value", "message"),
    [
        (1, 0, 1.0, "several objectives"),
        (2, 2, 1.0, "are 0 to 1"),
        (2, 1, math.nan, "finite number"),
        (2, "latency", 1.0, "an objective's index and a number"),
    ],
)
def test_a_wrong_call_is_refused(objectives, index, value, message):
    trial = optuna.create_study(directions=["minimize"] * objectives).ask()
    with pytest.raises((TypeError, ValueError), match=message):
        trialyard.set_objective(trial, index, value)


def constrained(sampler, pruner, *, is_known_first=True):
    def objective(trial):
        size, accuracy = suggest(trial)
        if not is_known_first:
            value = train(trial, accuracy, spent)
        trial.set_constraint("size", size - 10)
        return train(trial, accuracy, spent) if is_known_first else value

    spent = []
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=40)
    return study, spent


@needs_constraints
@pytest.mark.parametrize("is_known_first", [True, False])
def test_pruning_keeps_the_best_feasible_trial(is_known_first):
    pruner = CurvePruner(count_trials=True)
    pruned, spent = constrained(RandomSampler(0), pruner, is_known_first=is_known_first)
    whole, _ = constrained(RandomSampler(0), optuna.pruners.NopPruner())
    assert pruned.best_trial.number == whole.best_trial.number
    assert len(spent) < 40 * EPOCHS / 1.7


@needs_constraints
def test_an_infeasible_trial_ends_at_its_first_report_and_teaches_the_sampler():
    study, spent = constrained(CurveSampler(0), CurvePruner(count_trials=True))
    infeasible = [trial for trial in study.trials if trial.params["size"] > 10]
    assert {spent.count(trial.number) for trial in infeasible} == {1}
    assert infeasible[0].user_attrs[attrs.REASON].startswith("infeasible")
    assert sum(trial.number >= 10 for trial in infeasible) <= 5  # Chance gives 15.
    assert study.best_params["size"] > 6


@needs_constraints
def test_infeasible_trials_change_no_verdict_on_a_feasible_one():
    def last_epochs(with_infeasible):
        study = optuna.create_study(direction="maximize", pruner=CurvePruner(count_trials=True))
        trials = []
        for accuracy in (0.5, 0.3, 0.52, 0.45, 0.6, 0.1):
            for excess, bonus in [(1, 5), (0, 0)] if with_infeasible else [(0, 0)]:
                trial = study.ask()
                trial.set_constraint("size", excess)
                try:
                    study.tell(trial, train(trial, accuracy + bonus))
                except optuna.TrialPruned:
                    study.tell(trial, state=TrialState.PRUNED)
            trials.append(study.trials[-1])
        return [trial.last_step for trial in trials]

    assert last_epochs(True) == last_epochs(False) != [EPOCHS] * 6


def test_a_known_objective_that_is_returned_in_another_place_is_refused():
    trial = optuna.create_study(directions=["maximize", "minimize"]).ask()
    set_objective(trial, 0, 300)
    check_known_objectives(trial, [301, 0.8])  # It was measured again.
    with pytest.raises(ValueError, match="returned it as objective 1"):
        check_known_objectives(trial, [0.8, 300])
