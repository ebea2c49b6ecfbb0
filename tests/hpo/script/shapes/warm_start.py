"""Queued and added trials, conditional parameters, and tuples as choices."""

import optuna
from optuna.distributions import CategoricalDistribution

LAYERS = [(32,), (64, 32)]


def objective(trial):
    if trial.suggest_categorical("model", ["mlp", "tree"]) == "tree":
        return trial.suggest_int("depth", 1, 5)
    return sum(trial.suggest_categorical("layers", LAYERS))


study = optuna.create_study(direction="maximize")
study.add_trial(
    optuna.trial.create_trial(
        params={"model": "tree"},
        distributions={"model": CategoricalDistribution(["mlp", "tree"])},
        value=0.5,
    )
)
study.enqueue_trial({"model": "mlp", "layers": (64, 32)}, user_attrs={"memo": "the paper's"})
study.optimize(objective, n_trials=7)
print(len(study.trials), "trials,", study.direction.name)
print(study.best_params, study.best_trial.user_attrs["memo"])
