"""A callback counts the trials without a gain, and ends the search by raising."""

import optuna


class NoGainError(optuna.exceptions.OptunaError):
    pass


class Patience:
    def __init__(self, rounds):
        self.rounds, self.waited, self.score = rounds, 0, float("inf")

    def __call__(self, study, trial):
        if study.best_value < self.score:
            self.waited, self.score = 0, study.best_value
        else:
            self.waited += 1
        if self.waited >= self.rounds:
            raise NoGainError


study = optuna.create_study()
try:
    study.optimize(lambda t: t.suggest_int("n", 1, 1), n_trials=50, callbacks=[Patience(3)])
except NoGainError:
    print("Stopped early:", 4 <= len(study.trials) <= 5)  # The other worker ends its trial.
