"""scikit-learn, pruned between passes, with a model trained at the end."""

import optuna
from sklearn.datasets import load_iris
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

x, y = load_iris(return_X_y=True)
train_x, val_x, train_y, val_y = train_test_split(scale(x), y, random_state=0)


def objective(trial):
    model = SGDClassifier(alpha=trial.suggest_float("alpha", 1e-5, 1e-1, log=True), random_state=0)
    for step in range(6):
        model.partial_fit(train_x, train_y, classes=[0, 1, 2])
        trial.report(model.score(val_x, val_y), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return model.score(val_x, val_y)


if __name__ == "__main__":
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.NopPruner())
    for step in range(4):
        study.enqueue_trial({"alpha": 10 ** (step - 5)})
    study.optimize(objective, n_trials=4)
    model = SGDClassifier(**study.best_params, random_state=0).fit(train_x, train_y)
    print(len(study.trials), "trials,", study.direction.name)
    print("It learned:", study.best_value > 0.7)
    print(f"Accuracy: {model.score(val_x, val_y):.3f}")
