"""A study that already holds many trials, for the benchmarks of storage and scale."""

import random
import sys
from pathlib import Path

import optuna

from trialyard.storage import Storage
from trialyard.storage.rows.trial_rows import insert_trial

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

NAMES = [f"x{i}" for i in range(5)]
REPORTS = 20


def made_up_trials(count, names=NAMES):
    """A third are complete with 20 reports; the rest were pruned early."""
    draw = random.Random(0)
    spaces = dict.fromkeys(names, optuna.distributions.FloatDistribution(0, 1))
    for number in range(count):
        params = {name: draw.random() for name in names}
        value, complete = sum(params.values()), number % 3 == 0
        yield optuna.trial.create_trial(
            state=optuna.trial.TrialState.COMPLETE if complete else optuna.trial.TrialState.PRUNED,
            params=params,
            distributions=spaces,
            value=value,
            intermediate_values={
                s: value + 1 / s for s in range(1, REPORTS + 1 if complete else 4)
            },
        )


def fill(url, trials, name="study"):
    storage = Storage(url)
    study_id = optuna.create_study(storage=storage, study_name=name)._study_id
    trials = list(trials)
    storage._write(lambda s: [insert_trial(s, study_id, t) for t in trials])
    storage.close()


def objective(trial):
    """It asks the pruner after each of its 20 reports, and goes on whatever the answer."""
    value = sum(trial.suggest_float(name, 0, 1) for name in NAMES)
    for step in range(1, REPORTS + 1):
        trial.report(value + 1 / step, step)
        trial.should_prune()
    return value
