"""The objective spreads its folds over spawned processes, which import this file again."""

import multiprocessing


def fold(x):
    return x * x


def objective(trial):
    x = trial.suggest_float("x", -1, 1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return sum(pool.map(fold, [x, x / 2]))


if __name__ == "__main__":
    import optuna

    study = optuna.create_study()
    for step in range(3):
        study.enqueue_trial({"x": step / 4 - 0.4})
    study.optimize(objective, n_trials=3)
    print(len(study.trials), "trials,", study.direction.name)
    print(f"{study.best_value:.4f}")
