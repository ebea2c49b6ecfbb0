import runpy
from pathlib import Path

from optuna.trial import FixedTrial

from trialyard.trials.seeding import seed_trial

EXAMPLES = Path(__file__).parents[2] / "examples"


def value_of(example, **params):
    trial = FixedTrial(params)
    trial.set_user_attr("yard:direction", "maximize")
    seed_trial(0)
    return runpy.run_path(str(EXAMPLES / example))["objective"](trial)


def test_balancing_the_groups_rescues_the_worst_one():
    params = {"lr": 0.03, "weight_decay": 1e-3}
    as_drawn, balanced = (value_of("worst_group.py", balance=b, **params) for b in (0.0, 1.0))
    assert balanced > as_drawn + 0.2
