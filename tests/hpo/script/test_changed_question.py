"""An old study does not answer for a new question, and NaN never wins."""

import pytest
from tuning import script, the_warning, warnings_of

BY_ARGUMENT = """
study = optuna.create_study({})
study.optimize(lambda trial: int(sys.argv[1]) + draw(trial), {})
print(int(study.best_value))
"""


def test_a_fold_of_nan_never_wins_and_counts_toward_the_budget(yard):
    script(
        yard,
        """
        def objective(trial):
            trial.report(0.9 if trial.number else 0.5, 0)
            return float("nan") if trial.number else 0.5

        study = optuna.create_study(direction="maximize")
        study.optimize(objective, n_trials=2)
        print(study.best_trial.number, len(study.trials), study.trials[1].state.name)
        """,
    )
    assert yard("run", "tune.py").out == "0 2 PRUNED\n"


def test_other_arguments_are_refused_until_a_way_on_is_taken(yard):
    script(yard, BY_ARGUMENT.format("", "n_trials=2"))
    assert yard("run", "tune.py", "--", 0).out == "0\n"
    refused = yard("run", "tune.py", "--", 100, code=2)
    assert refused.out == ""
    assert "--study NEW" in refused.err and "--study tune" in refused.err
    named = yard("run", "tune.py", "--study", "tune", "--", 100)
    assert (named.out, "other ARGS" in the_warning(named)) == ("0\n", True)
    yard("run", "tune.py", "--", 100, code=2)  # No trial has run with them yet.
    assert "other ARGS" in the_warning(yard("run", "tune.py", "--trials", 3, "--", 100))
    assert not warnings_of(yard("run", "tune.py", "--", 100))


def test_an_exhausted_grid_is_refused_likewise(yard):
    script(yard, BY_ARGUMENT.format("sampler=optuna.samplers.GridSampler({'x': [0.5]})", ""))
    yard("run", "tune.py", "--", 0)
    for _ in range(2):
        assert "--study NEW" in yard("run", "tune.py", "--", 100, code=2).err


def test_another_function_gets_a_warning(yard):
    script(yard, "objective = other = draw")
    yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
    assert not warnings_of(yard("run", "tune.py:objective"))
    assert "another FUNCTION" in the_warning(yard("run", "tune.py:other", "--trials", 2))


@pytest.mark.parametrize(
    ("old", "new", "sampler"),
    [
        (
            "categorical('p', [16, 32])",
            "categorical('p', [8, 64])",
            "TPESampler(n_startup_trials=1)",
        ),
        ("float('p', 1, 2)", "float('p', 1, 2, log=True)", None),
    ],
)
def test_a_changed_space_stops_at_once_and_its_remedy_works(yard, old, new, sampler):
    body = """
        study = optuna.create_study(sampler={})
        study.optimize(lambda trial: trial.suggest_{}, n_trials={}, catch=(Exception,))
        """
    sampler = sampler and f"optuna.samplers.{sampler}"
    script(yard, body.format(sampler, old, 2))
    yard("run", "tune.py")
    script(yard, body.format(sampler, new, 4))
    refused = yard("run", "tune.py", code=2)
    assert "'p'" in refused.err and "--study NEW --from tune" in refused.err
    assert [t.state.name for t in yard.trials()] == ["COMPLETE", "COMPLETE", "WAITING"]
    assert yard.study()._storage.get_study_system_attrs(1)["yard:budget"]["trials"] == 2
    yard("run", "tune.py", "--study", "new", "--from", "tune")
    assert [t.state.name for t in yard.trials("new")] == ["COMPLETE"] * 4
