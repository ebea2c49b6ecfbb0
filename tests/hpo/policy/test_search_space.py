import numpy as np
import optuna

from trialyard.hpo.policy.search_space import SearchSpace


def suggest(trial):
    if trial.suggest_categorical("optimizer", ["adam", "sgd"]) == "sgd":
        trial.suggest_float("momentum", 0, 1)
    for layer in range(trial.suggest_int("layers", 1, 3)):
        trial.suggest_int(f"width_{layer}", 1, 512, log=True)
    trial.suggest_float("dropout", 0.1, 0.7, step=0.2)
    trial.suggest_int("batch", 16, 128, step=16)
    return 0.0


def random_space():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    study.optimize(suggest, n_trials=30)
    return study.trials, SearchSpace(study.trials)


def test_it_works_out_which_parameters_the_objective_will_ask_for():
    _, space = random_space()
    candidates = space.uniform(np.random.default_rng(0), 200)
    for candidate, point in zip(candidates, space.as_run(candidates), strict=True):
        trial = optuna.trial.FixedTrial(space.params(candidate))
        suggest(trial)
        np.testing.assert_allclose(space.place([trial.params])[0], point)


def test_every_value_is_valid_and_each_step_is_as_likely_as_the_next():
    _, space = random_space()
    draws = [space.params(point) for point in space.uniform(np.random.default_rng(0), 1600)]
    for name, axis in space.axes.items():
        kind = axis.distribution
        assert all(kind._contains(kind.to_internal_repr(params[name])) for params in draws)
    values, counts = np.unique([params["batch"] for params in draws], return_counts=True)
    assert values.tolist() == list(range(16, 129, 16))
    assert counts.min() > 160
