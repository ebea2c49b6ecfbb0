"""A class that owns its study, with threads, a changed folder and a finally block."""

import json
import os
from pathlib import Path

import optuna as op


class Tuner:
    def __init__(self):
        self.study = op.create_study(direction="maximize", pruner=op.pruners.HyperbandPruner())

    def _objective(self, trial):
        return trial.suggest_float("x", 0, 1)

    def tune(self):
        for step in range(10):
            self.study.enqueue_trial({"x": step / 10})
        try:
            self.study.optimize(self._objective, n_trials=10, n_jobs=2)
        except KeyboardInterrupt:
            print("Interrupted")
        finally:
            with Path("best.json").open("x") as file:
                json.dump(self.study.best_params, file)
        return self.study


if __name__ == "__main__":
    op.logging.set_verbosity(op.logging.WARNING)
    Path("results").mkdir(exist_ok=True)
    os.chdir("results")
    study = Tuner().tune()
    print(len(study.trials), "trials,", study.direction.name)
    print(Path("best.json").read_text())
