"""Five-fold cross-validation of a support-vector machine, in which most trials need one fold.

    trialyard run examples/cross_validation.py --direction maximize --trials 40

It needs the ``examples`` extra, for scikit-learn and its digits.
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

import trialyard

x, y = load_digits(return_X_y=True)
splits = list(StratifiedKFold(5).split(x, y))  # The same for every trial.


def objective(trial):
    c = trial.suggest_float("C", 1e-2, 1e3, log=True)
    gamma = trial.suggest_float("gamma", 1e-6, 1e-1, log=True)

    def train_fold(fold):
        train, valid = splits[fold]
        return SVC(C=c, gamma=gamma).fit(x[train], y[train]).score(x[valid], y[valid])

    return trialyard.cross_validate(trial, train_fold, folds=len(splits))
