"""The objective reads globals that only the main block sets, the study among them."""

import optuna
from meeting import meet


def objective(trial):
    trial.set_user_attr("dataset", study.user_attrs["dataset"])
    weight = trial.suggest_float("weight", 0, 1)
    meet()
    return sum(weight * row for row in DATA)


if __name__ == "__main__":
    DATA = [1.0, 2.0, 3.0]
    study = optuna.create_study(direction="maximize")
    study.set_user_attr("dataset", "toy")
    for step in range(8):
        study.enqueue_trial({"weight": step / 10})
    study.optimize(objective, n_trials=8)
    print(len(study.trials), "trials,", study.direction.name)
    print(study.best_trial.user_attrs, {trial.user_attrs["dataset"] for trial in study.trials})
