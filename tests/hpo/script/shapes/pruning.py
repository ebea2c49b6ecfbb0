"""A pruner, and the usual statistics at the end."""

import optuna
from meeting import meet
from optuna.trial import TrialState


def objective(trial):
    rate = trial.suggest_float("rate", 1e-2, 1.0, log=True)
    meet()
    accuracy = 0.0
    for epoch in range(8):
        accuracy += rate * (1 - accuracy) / 2
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.exceptions.TrialPruned
    return accuracy


if __name__ == "__main__":
    pruner = optuna.pruners.ThresholdPruner(lower=0.3, n_warmup_steps=3)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for step in range(14):
        study.enqueue_trial({"rate": 1 / (step + 1)})
    study.optimize(objective, n_trials=14, timeout=600)

    pruned = study.get_trials(deepcopy=False, states=[TrialState.PRUNED])
    print(len(study.trials), "trials,", study.direction.name)
    print("Pruned:", [trial.number for trial in pruned])
    print("Best trial:", study.best_trial.number)
    for key, value in study.best_trial.params.items():
        print(f"    {key}: {value}")
