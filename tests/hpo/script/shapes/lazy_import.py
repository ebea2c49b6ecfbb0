"""The objective imports a module of its own, which counts the calls."""

from pathlib import Path

import optuna
from meeting import meet

Path("counter.py").write_text("calls = 0\ndef count():\n    global calls\n    calls += 1\n")
__import__("sys").path.insert(0, ".")


def objective(trial):
    import counter

    meet()
    counter.count()
    return counter.calls


study = optuna.create_study()
study.optimize(objective, n_trials=3)
print([trial.value for trial in study.trials])
