"""How many folds ``cross_validate`` trains, and what it finds, beside Optuna's WilcoxonPruner.

    python benchmarks/folds.py [--seeds 10] [--trials 40] [--samplers random tpe curve]

Each task is a scikit-learn model in five folds, with its parameters on a grid. A fold's score is
computed once, kept in --scores, and replayed from there. "Folds" is the share of the unpruned
study's. "Same" counts the seeds whose best value is at least that of the unpruned study.
WilcoxonPruner is set up as in Optuna's tutorial, once with its default threshold and once with a
bolder one, since five folds seldom give it a p-value below 0.1.
"""

import argparse
import json
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import fmean

import optuna
from optuna.pruners import NopPruner, WilcoxonPruner
from sklearn import datasets
from sklearn.model_selection import KFold
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

import trialyard
from trialyard.hpo import CurvePruner, CurveSampler

FOLDS, STEPS = 5, 12
SAMPLERS = {
    "random": optuna.samplers.RandomSampler,
    "tpe": optuna.samplers.TPESampler,
    "curve": CurveSampler,
}
PRUNERS = {
    "none": NopPruner,
    "wilcoxon 0.1": WilcoxonPruner,
    "wilcoxon 0.3": partial(WilcoxonPruner, p_threshold=0.3),
    "cross_validate": CurvePruner,
}


def tasks():
    """Each one's data, and its model for two parameters from 0 to 1."""
    digits, labels = datasets.load_digits(return_X_y=True)
    diabetes = [scale(part) for part in datasets.load_diabetes(return_X_y=True)]
    return {
        "SVC, digits": (
            (digits[-600:] / 16, labels[-600:]),
            lambda a, b: SVC(C=10 ** (5 * a - 2), gamma=10 ** (5 * b - 4)),
        ),
        "SVR, diabetes": (diabetes, lambda a, b: SVR(C=10 ** (4 * a - 2), gamma=10 ** (4 * b - 4))),
        "tree, Friedman": (
            datasets.make_friedman1(1000, noise=1, random_state=1),
            lambda a, b: DecisionTreeRegressor(
                max_depth=round(2 + 11 * a), min_samples_leaf=round(1 + 33 * b), random_state=0
            ),
        ),
    }


def record(data, model):
    x, y = data
    splits = list(KFold(FOLDS, shuffle=True, random_state=1).split(x))
    grid = [step / (STEPS - 1) for step in range(STEPS)]
    return [
        [[model(a, b).fit(x[t], y[t]).score(x[v], y[v]) for t, v in splits] for b in grid]
        for a in grid
    ]


def tune(scores, sampler, pruner, trials):
    """Returns the folds trained, and the best value."""
    trained = []

    def objective(trial):
        a, b = (round(trial.suggest_float(name, 0, 1) * (STEPS - 1)) for name in "ab")

        def train_fold(fold):
            trained.append(scores[a][b][fold])
            return trained[-1]

        if not isinstance(pruner, WilcoxonPruner):
            return trialyard.cross_validate(trial, train_fold, folds=FOLDS)
        for fold in range(FOLDS):
            trial.report(train_fold(fold), fold)
            if fold < FOLDS - 1 and trial.should_prune():
                raise optuna.TrialPruned
        return fmean(trained[-FOLDS:])

    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=trials)
    return len(trained), study.best_value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--pruners", nargs="+", choices=PRUNERS, default=list(PRUNERS)[1:])
    parser.add_argument("--scores", type=Path, default=Path(tempfile.gettempdir(), "folds.json"))
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    if not args.scores.exists():
        args.scores.write_text(json.dumps({name: record(*task) for name, task in tasks().items()}))
    print(f"{'Task':16}{'Sampler':9}{'Pruner':16}Folds  Best     Same")
    for task, scores in json.loads(args.scores.read_text()).items():
        for sampler in args.samplers:
            unpruned = None
            for pruner in ["none", *args.pruners]:
                runs = [
                    tune(scores, SAMPLERS[sampler](seed=seed), PRUNERS[pruner](), args.trials)
                    for seed in range(args.seeds)
                ]
                folds, bests = zip(*runs, strict=True)
                unpruned = unpruned or bests
                same = sum(own >= other - 1e-12 for own, other in zip(bests, unpruned, strict=True))
                share = fmean(folds) / (FOLDS * args.trials)
                shown = f"{share:5.0%}  {fmean(bests):.5f}  {same}/{args.seeds}"
                print(f"{task:16}{sampler:9}{pruner:16}{shown}", flush=True)


if __name__ == "__main__":
    main()
