import copy
import math
from datetime import datetime, timedelta

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from trialyard.hpo.analysis.advice import advise
from trialyard.hpo.analysis.importance import Importance
from trialyard.hpo.analysis.statistics import chance_of_overlap
from trialyard.hpo.analysis.study_results import StudyResults
from trialyard.hpo.display.summary import summarize
from trialyard.storage import attrs

pytestmark = pytest.mark.filterwarnings("error")

LR = FloatDistribution(1e-5, 1e-2, log=True)
UNIT = FloatDistribution(2, 3)
BOUND, EPOCHS, GAINING = "Widen the range", "still improving", "still finding gains"
STOPPED, REGION = "stopped gaining", "share a region"


def searched(objective, trials=40, sampler=optuna.samplers.RandomSampler, seed=0, **options):
    study = optuna.create_study(sampler=sampler(seed=seed), **options)
    study.optimize(objective, n_trials=trials, catch=[MemoryError])
    return study


def said(trials, phrase, maximize=False):
    study = StudyResults(trials=numbered(list(map(copy.copy, trials))), maximize=[maximize])
    return " ".join(text for text in advise(study) if phrase in text)


def along(name, space, loss, **options):
    def objective(trial):
        trial.suggest_float("idle", 2, 3)
        return loss(trial._suggest(name, space))

    return searched(objective, **options).trials


def numbered(trials):
    for number, trial in enumerate(trials):
        trial.number = number
    return trials


def with_values(values):
    return numbered([create_trial(value=value) for value in values])


def with_curve(curve, best=min, **noted):
    noted = {f"yard:{key}": value for key, value in noted.items()}
    reports = dict(enumerate(curve, 1))
    return numbered(
        [create_trial(value=best(curve), intermediate_values=reports, user_attrs=noted)]
    )


@pytest.mark.parametrize("sampler", [optuna.samplers.RandomSampler, optuna.samplers.TPESampler])
@pytest.mark.parametrize(
    ("name", "space", "sign", "expected"),
    [
        ("lr", LR, -1, "above 0.01"),
        ("lr", LR, 1, "below 1e-05"),
        ("layers", IntDistribution(1, 4), -1, "above 4"),
        ("scale", FloatDistribution(0, 1), -1, "above 1"),
    ],
)
def test_a_crowded_bound_is_named(name, space, sign, expected, sampler):
    text = said(along(name, space, lambda value: sign * value, sampler=sampler), BOUND)
    assert f"bound of {name}:" in text and f"Widen the range {expected}," in text
    assert "idle" not in text


@pytest.mark.parametrize(
    ("name", "space", "loss"),
    [
        ("lr", LR, lambda lr: (math.log10(lr) + 3.5) ** 2),  # Near the end only on a linear scale.
        ("dropout", FloatDistribution(0, 0.5), lambda value: value),
        ("layers", IntDistribution(1, 8), lambda value: value),
        ("subsample", FloatDistribution(0.5, 1), lambda value: -value),
        ("switch", IntDistribution(0, 1), lambda value: -value),
        ("batch", CategoricalDistribution([16, 32, 64, 128]), lambda value: -value),
    ],
)
def test_no_widening_for_an_inner_best_a_natural_bound_or_choices(name, space, loss):
    assert said(along(name, space, loss), BOUND) == ""


def test_from_20_trials_on_one_best_trial_at_the_edge_is_enough():
    places = [*np.linspace(2.05, 2.75, 19).tolist(), 2.99]
    space = {"distributions": {"x": UNIT}}
    trials = numbered([create_trial(params={"x": x}, value=-x, **space) for x in places])
    assert "lies at the upper bound of x: trial 19 had 2.99" in said(trials, BOUND)
    assert said(trials[1:], BOUND) == ""


def test_a_pruned_trial_is_ranked_by_how_far_behind_it_was_and_not_by_how_far_it_came():
    def trial(level, epochs):
        curve = {epoch: level + 1 / epoch for epoch in range(1, epochs + 1)}
        state = TrialState.COMPLETE if epochs == 10 else TrialState.PRUNED
        return create_trial(state=state, value=curve[epochs], intermediate_values=curve)

    trials = numbered([trial(3, 10), trial(0, 10), trial(2, 8), trial(1, 2), trial(math.nan, 9)])
    assert [trial.number for trial in Importance(trials, 0, False).best_first] == [1, 3, 2, 0, 4]


def test_no_widening_towards_where_the_trials_fail():
    trials = along("x", UNIT, lambda x: math.inf if x > 2.93 else -x, trials=80)
    assert said(trials, REGION) and not said(trials, BOUND)


def test_no_widening_once_the_search_has_found_the_turn_near_the_bound():
    options = {"sampler": optuna.samplers.TPESampler, "trials": 60}
    assert said(along("x", UNIT, lambda x: (x - 2.9) ** 2, **options), BOUND) == ""


def test_no_widening_of_a_range_that_was_narrowed_or_has_been_widened():
    wide = FloatDistribution(2, 5)
    narrow_trials, wide_trials = along("x", UNIT, lambda x: -x), along("x", wide, lambda x: 0.0)
    assert said(narrow_trials, BOUND)
    assert said(narrow_trials + wide_trials[:3], BOUND) == ""
    assert said(wide_trials + narrow_trials, BOUND) == ""


@pytest.mark.parametrize("maximize", [False, True])
def test_a_curve_that_still_improves_asks_for_more_epochs(maximize):
    curve = [(-1 if maximize else 1) / epoch for epoch in range(1, 21)]
    text = said(with_curve(curve, max if maximize else min), EPOCHS, maximize)
    assert "last 5 of its 20 epochs" in text and "schedule" not in text


def test_epochs_are_not_reports_and_a_warm_up_gets_no_advice():
    curve = [1 / epoch for epoch in range(1, 9)]
    (trial,) = with_curve(curve, epoch=40)
    trial.intermediate_values = dict(zip(range(5, 41, 5), curve, strict=True))
    assert "last 10 of its 40 epochs" in said([trial], EPOCHS)
    assert said(with_curve(curve, epoch=8, total_epoch=30), EPOCHS) == ""


@pytest.mark.parametrize(
    ("value", "score", "name"),
    [
        (0.04, 0.09, "mse"),
        (0.043, 0.09, "mse"),
        (0.2, 0.3, "value"),
        (4, 9, "value"),
        (7, None, "value"),
    ],
)
def test_a_pruned_trial_is_scored_on_the_scale_of_the_values(value, score, name):
    complete = create_trial(value=value, intermediate_values={1: 9.0, 2: 0.04, 3: 0.05})
    pruned = create_trial(state=TrialState.PRUNED, intermediate_values={1: 0.09})
    trials, noted = numbered([complete, pruned]), {attrs.MONITOR: ["mse"]}
    study = StudyResults(trials=trials, maximize=[False], system_attrs=noted)
    assert (study.score(pruned), study.metrics) == (pytest.approx(score), [name])


def test_a_schedule_is_to_be_stretched_unless_it_explains_the_gain():
    curve = [1 / epoch for epoch in range(1, 21)]
    assert "stretch" in said(with_curve(curve, lr_scheduled=True, lr_ratio=0.5), EPOCHS)
    assert said(with_curve(curve, lr_scheduled=True, lr_ratio=0.01), EPOCHS) == ""


@pytest.mark.parametrize(
    "trials",
    [
        with_curve([math.exp(-epoch / 2) for epoch in range(20)]),
        with_curve([(epoch - 14) ** 2 for epoch in range(20)]),
        with_curve([3, 2, 1, *[0.5, 0.6, 0.55, 0.62] * 4, 0.45]),
        with_curve([1 / epoch for epoch in range(1, 21)], outcome="plateau"),
        with_curve([3, 2, 1]),
        with_curve([5, 4, 3, 2, 1, math.nan]),
    ],
    ids=["level", "overfitted", "lucky end", "stopped early", "short", "nan"],
)
def test_no_more_epochs_for_other_curves(trials):
    assert said(trials, EPOCHS) == ""


def test_a_study_that_still_gains_is_told_to_go_on():
    trials = with_values(range(30))
    assert "6 of its last 6 trials" in said(trials, GAINING, maximize=True)
    assert said(trials, STOPPED, maximize=True) == ""


@pytest.mark.parametrize(
    "values",
    [range(10, 0, -1), [*[5, 6, 7] * 10, 1], [9, 8, 7, 6, 5, *[1 - n / 1e6 for n in range(20)]]],
    ids=["few trials", "one lucky trial", "tiny gains"],
)
def test_no_going_on_without_real_late_gains(values):
    assert said(with_values(values), GAINING) == ""


def test_a_study_that_stopped_gaining_is_told_so():
    text = said(with_values([5, 3, 1, *[2, 1.5, 4] * 12]), STOPPED)
    assert "trial 2 gave 1, and the 36 trials since have gained nothing" in text


@pytest.mark.parametrize("values", [[1, *[2] * 10], [*[2] * 30, 1, *[2] * 25]])
def test_a_short_or_recent_lull_is_not_called_an_end(values):
    assert said(with_values(values), STOPPED) == ""


def test_trials_that_were_paused_before_the_best_do_not_count_as_after_it():
    paused = {
        "state": TrialState.PRUNED,
        "user_attrs": {attrs.EPOCH: 1, attrs.SECONDS: 1.0},
        "system_attrs": {attrs.PAUSED_AT: 1},
    }
    trials = numbered([create_trial(value=1.0), *(create_trial(**paused) for _ in range(30))])
    start = datetime(2026, 1, 1)
    for trial in trials:
        trial.datetime_start = start + timedelta(seconds=trial.number)
        trial.datetime_complete = start + timedelta(seconds=100 + trial.number)
    assert said(trials, STOPPED) == ""


def failing(fails, trials=60, **options):
    def objective(trial):
        trial.suggest_int("width", 32, 512)
        trial.suggest_categorical("batch", [16, 32, 64, 128, 256])
        trial.suggest_categorical("act", ["relu", "tanh", "gelu"])
        if fails(number=trial.number, **trial.params):
            raise MemoryError
        return trial.params["width"]

    return searched(objective, trials, **options)


@pytest.mark.parametrize(
    ("fails", "phrases"),
    [
        (lambda width, **_: width > 400, ["with width of 4", "or more failed, against 0 of"]),
        (lambda act, **_: act == "tanh", ["with act=tanh failed"]),
        (lambda batch, **_: batch <= 32, ["with batch of 32 or less failed"]),
        (lambda batch, width, **_: batch >= 128 and width > 300, ["batch of 128 or", "width of 3"]),
    ],
)
def test_the_region_of_the_failures_is_named(fails, phrases):
    text = said(failing(fails).trials, REGION)
    assert [phrase for phrase in phrases if phrase not in text] == [], text


def test_diverged_trials_have_their_region_also_among_several_objectives():
    def trial(lr):
        ending = {"state": TrialState.PRUNED, "user_attrs": {attrs.OUTCOME: "diverged"}}
        fields = ending if lr > 2e-3 else {"values": [lr, -lr]}
        return create_trial(params={"lr": lr}, distributions={"lr": LR}, **fields)

    rates = np.random.default_rng(0).permutation(np.geomspace(1e-5, 1e-2, 30))
    trials = numbered([trial(float(lr)) for lr in rates])
    (text,) = advise(StudyResults(trials=trials, maximize=[False, False]))
    assert "7 of the 7 trials with lr of 0.0024 or more diverged" in text


@pytest.mark.parametrize(
    ("fails", "options"),
    [
        (lambda number, **_: number % 5 == 0, {}),
        (lambda **_: True, {}),
        (lambda number, width, **_: number < 10 and width > 450, {}),
        (lambda number, **_: 40 <= number < 50, {"sampler": optuna.samplers.TPESampler}),
    ],
    ids=["scattered", "all", "too few", "an outage"],
)
def test_no_region_for_other_failures(fails, options):
    trials = failing(fails, **options).trials
    assert any(trial.state is TrialState.FAIL for trial in trials)
    assert said(trials, REGION) == ""


@pytest.mark.parametrize(
    ("sampler", "studies"), [(optuna.samplers.RandomSampler, 30), (optuna.samplers.TPESampler, 20)]
)
def test_pure_noise_seldom_brings_advice(sampler, studies):
    random = np.random.default_rng(0)

    def objective(trial):
        for name in "abc":
            trial.suggest_float(name, 2, 3)
        if random.random() < 0.15:
            raise MemoryError
        return random.random()

    texts = []
    for seed in range(studies):
        trials = searched(objective, 30, sampler, seed).trials
        for trial in trials:  # Quicker than reporting.
            trial.intermediate_values = dict(enumerate([*random.random(11), trial.value or 0.0]))
        texts.append(said(trials, ""))
    for phrase in (BOUND, EPOCHS, GAINING, REGION):
        assert sum(phrase in text for text in texts) <= 0.1 * studies, phrase


def test_the_chance_of_an_overlap_is_exact():
    assert chance_of_overlap(3, 3, 3, 10) == pytest.approx(1 / 120)
    assert chance_of_overlap(0, 8, 5, 10) == pytest.approx(1)


def test_the_summary_ends_with_the_advice():
    study = searched(lambda trial: -trial._suggest("lr", LR))
    assert "\n\nAdvice\n  - The best trials crowd the upper bound of lr" in summarize(study)
    assert "Advice" not in summarize(searched(lambda trial: -trial._suggest("lr", LR), trials=5))


def in_step(slope):
    rng, space = np.random.default_rng(0), {"a": UNIT, "b": UNIT}
    places = np.linspace(2.02, 2.98, 14)
    return numbered(
        [
            create_trial(params={"a": x, "b": x}, distributions=space, value=slope * x + noise)
            for x, noise in zip(places.tolist(), rng.normal(0, 0.03, 14), strict=True)
        ]
    )


def test_parameters_that_were_varied_in_step_are_not_cleared():
    assert said(in_step(-1), BOUND).count("in step with other parameters") == 2
    assert "matter together" in Importance(in_step(-1), 0, False).why_no_effects()
    assert not said(in_step(0), BOUND)
    assert "stands out" in Importance(in_step(0), 0, False).why_no_effects()


def test_values_near_1_keep_their_digits_and_1_is_a_natural_bound_on_a_log_scale_too():
    text = said(along("beta2", FloatDistribution(0.999, 0.9999), lambda v: -v), BOUND)
    assert "had 0.999" in text and "above 0.9999" in text
    assert not said(along("momentum", FloatDistribution(0.1, 1, log=True), lambda v: -v), BOUND)


def test_infinite_values_share_a_region_as_diverged_trials_do():
    trials = along("x", UNIT, lambda value: math.inf if value > 2.7 else value)
    assert "diverged" in said(trials, REGION)


def test_what_the_best_trials_had_leaves_out_those_that_break_a_constraint():
    trials = along("width", IntDistribution(10, 100), lambda value: -value)
    for trial in trials:
        trial.system_attrs["constraints"] = [trial.params["width"] - 40]
    (effect,) = Importance(trials, 0, False).effects
    assert int(effect.among_best.split()[-1]) <= 40
