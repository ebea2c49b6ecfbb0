"""Two objectives with names, a constraint, and NSGA-II."""

import optuna
from meeting import meet


def objective(trial):
    width = trial.suggest_int("width", 1, 64)
    meet()
    trial.set_constraint("size", width - 48)
    return width**2, 1 - 1 / width


if __name__ == "__main__":
    sampler = optuna.samplers.NSGAIISampler(population_size=4, seed=0)
    study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
    study.set_metric_names(["flops", "accuracy"])
    for step in range(4):
        study.enqueue_trial({"width": 20 * step + 1})
    study.optimize(objective, n_trials=16)
    print(len(study.trials), "trials,", *(direction.name for direction in study.directions))
    print(study.metric_names)
    print("Feasible:", all(trial.params["width"] <= 48 for trial in study.best_trials))
