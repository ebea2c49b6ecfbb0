import math
import re

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial
from rich.cells import cell_len

from trialyard.hpo.analysis.importance import Importance
from trialyard.hpo.display.summary import summarize
from trialyard.storage import attrs

pytestmark = pytest.mark.filterwarnings("error")


def trial(value=None, *, state=TrialState.COMPLETE, params=None, **fields):
    distributions = {
        name: CategoricalDistribution([each])
        if isinstance(each, str)
        else FloatDistribution(-100, 100)
        for name, each in (params or {}).items()
    }
    return create_trial(
        value=value, state=state, params=params, distributions=distributions, **fields
    )


def study_of(trials, **options):
    study = optuna.create_study(**{"study_name": "demo"} | options)
    study.add_trials(trials)
    return study


def trained(outcome, epochs):
    return {
        attrs.OUTCOME: outcome,
        attrs.EPOCH: epochs,
        attrs.EPOCHS: 20,
        attrs.SECONDS: 2 * epochs,
    }


def test_a_small_studys_summary():
    error = {attrs.OUTCOME: "error", attrs.ERROR: "ValueError: \x1b[2J"}
    trials = [
        trial(0.5, params={"lr": 0.1}, user_attrs=trained("finished", 20)),
        trial(0.75, params={"lr": 0.012345, "act": "\x1b[1m"}, user_attrs=trained("plateau", 15)),
        trial(state=TrialState.PRUNED, user_attrs=trained("pruned", 1)),
        *[trial(state=TrialState.FAIL, user_attrs=error) for _ in range(2)],
    ]
    assert summarize(study_of(trials, direction="maximize")).splitlines() == [
        "Study demo: 5 trials in 1m12s of worker time",
        "Outcomes: 2 error, 1 finished, 1 plateau, 1 pruned",
        "Epochs: 36 of 60 trained; 40% saved (19 by pruning, 5 by early stopping)",
        r"Trial 4 and 1 other failed with ValueError: \x1b[2J",
        "",
        "Best trials",
        "  Trial  Value  Parameters",
        r"  1      0.75   lr=0.0123 act=\x1b[1m",
        "  0      0.5    lr=0.1",
    ]


@pytest.mark.parametrize("has_epochs", [False, True])
def test_folds_are_counted_apart_from_epochs(has_epochs):
    def folded(folds, **fields):
        noted = {attrs.FOLDS: 5, attrs.FOLD_VALUES: [1.0] * folds}
        if has_epochs:
            noted |= {attrs.EPOCH: 10, attrs.EPOCHS: 10}
            noted |= {attrs.TOTAL_EPOCH: 10 * folds, attrs.TOTAL_EPOCHS: 10 * folds}
        curve = dict.fromkeys(range(1, 1 + (10 if has_epochs else folds)), 1.0)
        return trial(1.0, user_attrs=noted, intermediate_values=curve, **fields)

    text = summarize(study_of([folded(5), folded(2, state=TrialState.PRUNED)]))
    assert "Folds: 7 of 10 trained; 30% saved (3 by pruning)" in text
    assert ("Epochs: 70 of 100 trained; 30% saved" in text) == ("Epochs" in text) == has_epochs


def test_studies_without_a_winner():
    assert "no trial has ended" in summarize(study_of([]))
    assert "No trial is complete" in summarize(study_of([trial(state=TrialState.PRUNED)]))
    study = study_of([trial(0.0, system_attrs={"constraints": [1.0]})])
    assert "No complete trial meets the constraints" in summarize(study)


def test_a_long_pareto_front_is_shown_from_end_to_end():
    trials = [trial(values=[x, 29 - x]) for x in range(30)] + [trial(values=[50, 50])]
    text = summarize(study_of(trials, directions=["minimize"] * 2))
    assert "Pareto front (10 spread over its 30 trials)" in text
    assert "0, 29" in text and "29, 0" in text and "50, 50" not in text


@pytest.mark.parametrize("sampler", [optuna.samplers.RandomSampler, optuna.samplers.TPESampler])
def test_the_parameters_that_matter_are_named_and_no_other(sampler):
    def objective(trial):
        trial.suggest_float("idle", 0, 1)
        trial.suggest_categorical("idle_choice", [None, 1, "b"])
        loss = (math.log10(trial.suggest_float("lr", 1e-5, 1e-1, log=True)) + 3) ** 2
        return loss + 0.7 * (trial.suggest_categorical("act", ["relu", "tanh"]) == "tanh")

    study = optuna.create_study(sampler=sampler(seed=0))
    study.optimize(objective, n_trials=60)
    rows = summarize(study).split("Parameters that mattered\n")[1].split("\n\n")[0].splitlines()
    assert [row.split()[0] for row in rows] == ["lr", "act"]
    assert rows[1].endswith("the best 6 had relu")


def test_pruned_trials_and_conditional_parameters_take_part():
    random, trials = np.random.default_rng(0), []
    for idle, momentum in random.random((80, 2)):
        params = {"optimizer": "sgd", "momentum": momentum} if idle < 0.6 else {"optimizer": "adam"}
        curve = {1: math.nan if idle > 0.95 else params.get("momentum", 0.5)}
        trials.append(trial(state=TrialState.PRUNED, params=params, intermediate_values=curve))
    assert Importance(trials, 0, True).effects[0].name == "momentum"


def test_noise_seldom_names_a_parameter():
    def noise(random):
        draws = random.random((30, 5))
        return [trial(row[0], params=dict(zip("abcd", row[1:], strict=True))) for row in draws]

    studies = (noise(np.random.default_rng(seed)) for seed in range(100))
    assert sum(bool(Importance(trials, 0, False).effects) for trials in studies) <= 10


@pytest.mark.parametrize(
    ("parameters", "value", "why"),
    [
        (0, lambda random: random.random(), "no parameter varies"),
        (2, lambda random: 1.0, "every trial gave the same value"),
        (2, lambda random: random.random(), "no parameter's effect stands out from chance"),
        (10, lambda random: random.random(), "20 trials are too few to tell 10 parameters apart"),
        (41, lambda random: random.random(), "41 parameters, and at most 40"),
    ],
)
def test_without_importance_the_summary_is_silent_and_the_report_has_a_reason(
    parameters, value, why
):
    random = np.random.default_rng(0)
    trials = [
        trial(value(random), params={f"p{i}": random.random() for i in range(parameters)})
        for _ in range(20)
    ]
    assert why in Importance(trials, 0, False).why_no_effects()
    assert "importance" not in (text := summarize(study_of(trials))) and "mattered" not in text


@pytest.mark.parametrize("length", [1, 13, 45, 66, 73, 78, 170])
def test_no_line_passes_80_columns_or_breaks_a_number(length):
    name, number = "p" * length, "-1.23e-05"
    params = {f"{name}{letter}": -1.23e-5 for letter in "abcdefgh"} | {"学" * length: -1.23e-5}
    reason = f"{name} " + f"Warning {number} " * 20 + f"({number})" * 20
    trials = [
        trial(-1.23e-5, params=params),
        trial(state=TrialState.FAIL, user_attrs={attrs.ERROR: reason}),
    ]
    lines = summarize(study_of(trials, study_name=name)).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert sum(len(re.findall(re.escape(number), line)) for line in lines) == 1 + 9 + 40
    assert not any(line.startswith("Warning") for line in lines)


def descending(x, *, is_pruned, **noted):
    """Its loss falls for ten epochs, and is lowest where ``x`` is."""
    curve = {epoch: x + 1 / epoch for epoch in range(1, 2 if is_pruned else 11)}
    ending = {"state": TrialState.PRUNED} if is_pruned else {"value": noted.pop("value", x)}
    return trial(params={"x": x}, intermediate_values=curve, user_attrs=noted, **ending)


def test_what_the_best_had_is_of_the_trials_in_the_table():
    trials = [descending(float(x), is_pruned=x not in (0, 5, 9, 12)) for x in range(30)]
    assert "the best 3 had 0 to 9" in summarize(study_of(trials))


def test_the_best_with_a_conditional_parameter_are_told_from_the_best():
    trials = [trial(x, params={"x": x}) for x in np.linspace(1, 9, 30).tolist()]
    assert "the best 3 with it had 1 to 1.55" in summarize(study_of([trial(0.0), *trials]))


def test_a_loss_that_is_reported_beside_an_accuracy_is_read_as_a_loss():
    noted = {attrs.DIRECTION: "minimize"}
    trials = [descending(float(x), is_pruned=x > 2, value=-x, **noted) for x in range(30)]
    study = study_of(trials, direction="maximize")
    ranked = Importance(study.trials, 0, True).best_first
    assert [each.number for each in ranked] == list(range(30))
    assert "still improving" in summarize(study)


def test_reports_that_run_against_the_study_are_read_as_a_loss_and_named():
    def summary(direction):
        trials = [descending(float(x), is_pruned=False, value=0.9 - x) for x in range(3)]
        return " ".join(summarize(study_of(trials, direction=direction)).split())

    assert "Report the value that the objective returns." in summary("maximize")
    assert "still improving" in summary("maximize")
    assert "Report the value" not in summary("minimize")


def test_the_running_mean_of_folds_is_no_learning_curve():
    curve = {fold: 1 / fold for fold in range(1, 11)}
    noted = {attrs.FOLDS: 10, attrs.FOLD_VALUES: [0.1] * 10}
    study = study_of([trial(0.1, intermediate_values=curve, user_attrs=noted)])
    assert "epochs" not in summarize(study)
