"""A pruner, and the usual statistics at the end."""

import optuna
from optuna.trial import TrialState


def objective(trial):
    rate = trial.suggest_float("rate", 1e-2, 1.0, log=True)
    accuracy = 0.0
    for epoch in range(8):
        accuracy += rate * (1 - accuracy) / 2
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.exceptions.TrialPruned
    return accuracy


if __name__ == "__main__":
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    study.enqueue_trial({"rate": 1.0})
    study.optimize(objective, n_trials=14, timeout=600)

    pruned = study.get_trials(deepcopy=False, states=[TrialState.PRUNED])
    print(len(study.trials), "trials,", study.direction.name)
    print("Some were pruned:", bool(pruned))
    print("Best trial:", study.best_trial.number)
    for key, value in study.best_trial.params.items():
        print(f"    {key}: {value}")
