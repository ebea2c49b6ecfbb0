import math
import pickle
import subprocess
import sys

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.storage import Storage, attrs


def train(trial, final, sign=1):
    for epoch in range(1, 11):
        trial.report(sign * (final + 1 / epoch), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return sign * (final + 0.1)


def mixed(trial, sign=1):
    """Best with sgd, momentum 0.8, lr 1e-3 and 3 layers."""
    final = abs(math.log10(trial.suggest_float("lr", 1e-6, 1, log=True)) + 3) / 3
    if trial.suggest_categorical("optimizer", ["adam", "sgd", None]) == "sgd":
        final += abs(trial.suggest_float("momentum", 0, 1) - 0.8)
    else:
        final += 1
    layers = trial.suggest_int("layers", 1, 4)
    for layer in range(layers):
        trial.suggest_int(f"width_{layer}", 8, 512, log=True)
    trial.suggest_float("dropout", 0, 0.5, step=0.1)
    trial.suggest_int("heads", 1, layers)
    return train(trial, final + abs(layers - 3) / 5, sign)


def new_study(seed=0, **options):
    options.setdefault("pruner", CurvePruner())
    return optuna.create_study(sampler=CurveSampler(seed), **options)


def story(study):
    return [(t.params, t.state, t.intermediate_values) for t in study.trials]


def test_it_learns_a_mixed_conditional_space_alike_in_both_directions():
    down, up = new_study(), new_study(direction="maximize")
    down.optimize(mixed, n_trials=60)
    up.optimize(lambda trial: mixed(trial, -1), n_trials=60)
    late = [trial.params for trial in down.trials[30:]]
    assert sum(params["optimizer"] == "sgd" for params in late) >= 21  # Chance gives 10.
    assert np.median([abs(math.log10(params["lr"]) + 3) for params in late]) < 1  # Chance: 1.5.
    assert all(params["heads"] <= params["layers"] for params in late)
    assert all(type(params["layers"]) is int for params in late)
    assert [t.params for t in up.trials[:5]] == [t.params for t in down.trials[:5]]
    assert -up.best_value < 0.4 and down.best_value < 0.4


@pytest.mark.parametrize("fault", ["nan", "oom", "late timeout"])
def test_it_learns_to_avoid_settings_that_fail(fault):
    def objective(trial):
        size, other = trial.suggest_float("size", 0, 1), trial.suggest_float("other", 0, 1)
        if size > 0.5 and fault == "nan":
            trial.report(math.nan, 1)
            raise optuna.TrialPruned
        if size > 0.5:
            if fault == "late timeout":
                trial.report(-5.0, 1)  # It looks excellent until it fails.
            raise MemoryError
        return train(trial, (other - 0.3) ** 2)

    study = new_study()
    study.optimize(objective, n_trials=60, catch=[MemoryError])
    assert sum(trial.params["size"] > 0.5 for trial in study.trials[20:]) <= 8  # Chance gives 20.


def test_a_restart_after_every_trial_gives_the_same_study(tmp_path):
    whole = new_study(seed=3)
    whole.optimize(mixed, n_trials=20)
    url = f"sqlite:///{tmp_path / 'studies.db'}"
    for _ in range(20):
        pieces = new_study(seed=3, storage=Storage(url), study_name="s", load_if_exists=True)
        pieces.optimize(mixed, n_trials=1)
    assert story(pieces) == story(whole)


@pytest.mark.parametrize("before", [2, 14])
def test_a_trial_interrupted_between_parameters_gets_the_same_ones(before):
    whole, broken = new_study(), new_study()
    whole.optimize(mixed, n_trials=before + 2)
    broken.optimize(mixed, n_trials=before)
    trial = broken.ask()
    trial.suggest_float("lr", 1e-6, 1, log=True)
    broken._storage.set_trial_state_values(trial._trial_id, TrialState.WAITING)
    broken._storage._prev_waiting_trial_number[broken._study_id] = 0
    broken.sampler = CurveSampler(0)
    broken.optimize(mixed, n_trials=2)
    assert story(broken) == story(whole)


def test_a_long_study_does_not_depend_on_what_the_process_has_seen():
    def objective(trial):
        return train(trial, trial.suggest_float("x", 0, 1) + trial.number / 100)

    watched = new_study()
    watched.optimize(objective, n_trials=20)
    for _ in range(16):
        watched.add_trials(watched.trials[1:20])
    watched.optimize(objective, n_trials=2)
    joined = new_study()
    joined.add_trials(watched.trials)
    for study in (watched, joined):
        study.optimize(objective, n_trials=3)
    assert story(joined) == story(watched)


def test_a_study_that_reuses_a_deleted_ones_id_starts_afresh(tmp_path):
    storage = Storage(f"sqlite:///{tmp_path / 'studies.db'}")
    new_study(seed=1, storage=storage, study_name="old").optimize(mixed, n_trials=8)
    optuna.delete_study(study_name="old", storage=storage)
    second, alone = new_study(storage=storage), new_study()
    for study in (second, alone):
        study.optimize(mixed, n_trials=10)
    assert story(second) == story(alone)


@pytest.mark.parametrize("curves", [True, False])
def test_workers_with_one_seed_propose_different_parameters(curves):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        return train(trial, x) if curves else x

    study = new_study(seed=7)
    study.optimize(objective, n_trials=40, n_jobs=4)
    at_once = [study.ask().suggest_float("x", 0, 1) for _ in range(16)]
    assert len({trial.params["x"] for trial in study.trials}) == 40 + len(at_once)


@pytest.mark.parametrize("seed", range(3))
def test_without_curves_workers_that_ask_at_the_same_moment_spread_out(seed):
    study = new_study(seed)
    study.optimize(lambda t: math.sin(12 * t.suggest_float("x", 0, 1)), n_trials=5)
    for _ in range(3):
        study.ask()
    space = study.trials[0].distributions
    xs = [study.sampler.sample_relative(study, trial, space)["x"] for trial in study.trials[5:]]
    assert np.diff(sorted(xs)).min() > 0.005


def test_a_discrete_space_is_not_repeated_while_there_is_room():
    def objective(trial):
        return train(trial, trial.suggest_int("a", 0, 9) + trial.suggest_int("b", 0, 9))

    study = new_study()
    study.optimize(objective, n_trials=40)
    tried = [tuple(trial.params.values()) for trial in study.trials]
    assert all(tried[i] not in tried[:i] for i in range(5, 40))


@pytest.mark.parametrize("choices", [[0], [0, 1, 2]])
def test_a_space_with_no_room_left_repeats_itself(choices):
    study = new_study()
    study.optimize(lambda t: train(t, t.suggest_categorical("c", choices)), n_trials=12)
    assert {trial.params["c"] for trial in study.trials} == set(choices)
    assert study.best_params == {"c": 0}


def test_it_closes_in_on_a_smooth_optimum():
    def objective(trial):
        point = [trial.suggest_float(name, 0, 1) for name in "xyz"]
        return train(trial, math.dist(point, (0.2, 0.9, 0.6)))

    study = new_study(pruner=CurvePruner(count_trials=True))
    study.optimize(objective, n_trials=100)
    assert study.best_value - 0.1 < 0.05  # 100 random trials get this close one time in 20.


def test_queued_trials_keep_their_values_even_outside_the_range():
    study = new_study()
    study.optimize(mixed, n_trials=8)
    study.enqueue_trial({"lr": 5.0, "optimizer": None})
    with pytest.warns(UserWarning, match="out of range"):
        study.optimize(mixed, n_trials=4)
    assert study.trials[8].params["lr"] == 5.0
    assert study.trials[8].params["optimizer"] is None
    assert all(trial.params["lr"] <= 1 for trial in study.trials[9:])


def test_without_curves_it_homes_in_far_closer_than_tpe():
    def objective(trial):
        kind = trial.suggest_categorical("kind", ["a", "b"])
        rate = math.log10(trial.suggest_float(f"rate_{kind}", 1e-4, 1, log=True))
        loss = (trial.suggest_float("x", 0, 1) - 0.85) ** 2 + (rate + 3) ** 2 / 9 + (kind == "a")
        return -math.inf if rate > -0.3 else -loss

    ours = new_study(direction="maximize")
    tpe = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    for study in (ours, tpe):
        study.optimize(objective, n_trials=35)
    assert -ours.best_value < -tpe.best_value / 4


def test_without_curves_a_range_that_follows_another_parameter_is_no_trap():
    def objective(trial):
        high = trial.suggest_float("high", 0, 1)
        return (high - 0.3) ** 2 - trial.suggest_float("low", 0, high)

    study = new_study()
    study.optimize(objective, n_trials=40)
    assert study.best_value < -0.45  # The optimum is -0.55, and -0.3 while "high" stays at 0.3.


def test_failures_in_a_space_with_nothing_to_choose_do_no_harm():
    def objective(trial):
        return train(trial, trial.suggest_int("only", 1, 1) / (trial.number % 3))

    study = new_study()
    study.optimize(objective, n_trials=12, catch=[ZeroDivisionError])
    assert study.best_value == 0.6


def test_without_curves_a_restart_gives_the_same_study():
    def objective(trial):
        if trial.suggest_float("x", 0, 1) > 0.8:
            raise ValueError
        return trial.suggest_float("y", 0, 1) - trial.params["x"]

    whole, pieces = new_study(), new_study()
    whole.optimize(objective, n_trials=14, catch=[ValueError])
    pieces.add_trials(whole.trials[:10])
    pieces.optimize(objective, n_trials=4, catch=[ValueError])
    assert story(pieces) == story(whole)


@pytest.mark.parametrize("curves", [True, False])
def test_a_pair_of_choices_that_always_fails_is_soon_left_alone(curves):
    def objective(trial):
        norm = trial.suggest_categorical("norm", ["batch", "layer"])
        if (norm, trial.suggest_categorical("batch_size", [1, 32])) == ("batch", 1):
            raise ValueError("batch norm needs two samples")
        rate = trial.suggest_float(f"{norm}_rate", 0, 1)
        return train(trial, rate) if curves else rate

    study = new_study()
    study.optimize(objective, n_trials=40, catch=[ValueError])
    assert len(study.get_trials(states=[TrialState.FAIL])) <= 6  # Chance gives 10.


def test_it_gets_away_from_running_out_of_memory_before_any_trial_has_run():
    def objective(trial):
        if trial.suggest_float("size", 0, 1) > 0.1:
            trial.set_user_attr(attrs.OUTCOME, "oom")
            raise MemoryError
        return train(trial, trial.suggest_float("x", 0, 1))

    study = new_study()
    study.optimize(objective, n_trials=30, catch=[MemoryError])
    assert len(study.get_trials(states=[TrialState.FAIL])) <= 12  # Chance gives 27.


@pytest.mark.parametrize("every", [6, 100])
@pytest.mark.parametrize("curves", [True, False])
def test_a_passing_fault_does_not_turn_it_from_the_best_settings(curves, every):
    def objective(trial):
        is_good = trial.suggest_categorical("optimizer", ["good", "poor"]) == "good"
        loss = (trial.suggest_float("x", 0, 1) - 0.3) ** 2 + (not is_good)
        if trial.number % every == 0:
            raise ConnectionError
        return train(trial, loss) if curves else loss

    study = new_study()
    study.enqueue_trial({"optimizer": "good", "x": 0.3})
    study.optimize(objective, n_trials=36, catch=[ConnectionError])
    assert sum(trial.params["optimizer"] == "good" for trial in study.trials[12:]) >= 14
    assert study.best_params["x"] == pytest.approx(0.3, abs=0.05)


def test_under_a_limit_of_time_it_prefers_settings_that_are_quicker_and_as_good():
    def mean_size(timed, seed):
        def objective(trial):
            size = trial.suggest_float("size", 0, 1)
            if timed:
                trial.set_user_attr(attrs.EPOCH_SECONDS, 100**size)
            return train(trial, trial.suggest_float("x", 0, 1))

        study = new_study(seed)
        study.optimize(objective, n_trials=40)
        return np.mean([trial.params["size"] for trial in study.trials[10:]])

    timed, untimed = (np.mean([mean_size(t, seed) for seed in range(8)]) for t in (True, False))
    assert timed < untimed - 0.1


@pytest.mark.parametrize(
    ("sampler", "pruner"),
    [
        (CurveSampler(0), optuna.pruners.MedianPruner()),
        (CurveSampler(0), optuna.pruners.HyperbandPruner(1, 10)),
        (optuna.samplers.TPESampler(seed=0), CurvePruner()),
        (optuna.samplers.RandomSampler(seed=0), CurvePruner()),
    ],
)
def test_each_works_with_a_stock_partner(sampler, pruner):
    study = optuna.create_study(study_name="partner", sampler=sampler, pruner=pruner)
    study.optimize(mixed, n_trials=40)
    assert study.best_value < 0.7
    assert sum(trial.state == TrialState.PRUNED for trial in study.trials) >= 5


def test_a_pickled_study_goes_on_as_the_original_does():
    study = new_study(seed=None)
    study.optimize(mixed, n_trials=8)
    copy = pickle.loads(pickle.dumps(study))
    for one in (study, copy):
        one.optimize(mixed, n_trials=4)
    assert story(copy) == story(study)


def test_the_pair_needs_neither_torch_nor_scipy_and_loads_only_when_asked():
    code = (
        "import sys, trialyard.hpo as hpo\n"
        "assert not {'numpy', 'optuna'} & set(sys.modules)\n"
        "hpo.CurveSampler(), hpo.CurvePruner()\n"
        "assert not {'torch', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_few_bad_learning_rates_do_not_condemn_the_best_optimizer():
    best_rates = {"adam": -3, "sgd": -1.5, "rms": -3.7}

    def objective(trial):
        name = trial.suggest_categorical("optimizer", list(best_rates))
        gap = math.log10(trial.suggest_float("lr", 1e-5, 1e-1, log=True)) - best_rates[name]
        final = gap**2 / 2 + 0.2 * (name != "sgd") + (trial.suggest_float("d", 0, 1) - 0.8) ** 2
        for epoch in range(1, 9):
            trial.report(final + 1 / epoch, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return final

    winners = []
    for seed in range(10):
        pruner = CurvePruner(count_trials=True)
        study = optuna.create_study(sampler=CurveSampler(seed), pruner=pruner)
        study.optimize(objective, n_trials=40)
        winners.append(study.best_params["optimizer"])
    assert winners.count("sgd") >= 8


def test_with_one_parameter_it_does_not_stay_beside_a_local_best():
    def regret(seed):
        def objective(trial):
            gap = trial.suggest_float("x", 0, 1) - (0.1 + 0.618 * seed % 0.8)
            return train(trial, gap**2 + 0.05 * (1 - math.cos(20 * gap)))

        (study := new_study(seed)).optimize(objective, n_trials=30)
        return study.best_value - 0.1

    assert max(map(regret, range(12))) < 0.02
