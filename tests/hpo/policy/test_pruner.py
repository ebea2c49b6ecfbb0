import math

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.trial import TrialState, create_trial

import trialyard
from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.storage import attrs
from trialyard.trials.early_stopping import EarlyStopping

EPOCHS = 40
both_directions = pytest.mark.parametrize("sign", [1, -1], ids=["minimize", "maximize"])


def new_study(sign=1, **options):
    return optuna.create_study(
        direction="minimize" if sign == 1 else "maximize",
        sampler=CurveSampler(seed=0),
        pruner=CurvePruner(**options),
    )


def falling(start, end, epochs=EPOCHS):
    return [end + (start - end) * (1 / e - 1 / epochs) for e in range(1, epochs + 1)]


def play(study, curve, sign=1, steps=None):
    """Run one trial. Return the step at which it was pruned, or None."""
    trial = study.ask()
    trial.suggest_float("x", 0, 1)
    for step, value in zip(steps or range(1, len(curve) + 1), curve, strict=False):
        trial.report(sign * value, step)
        verdict = trial.should_prune()
        assert trial.should_prune() == verdict
        if verdict:
            study.tell(trial, state=TrialState.PRUNED)
            return step
    study.tell(trial, sign * min(value for value in curve if math.isfinite(value)))
    return None


@both_directions
def test_a_poor_trial_is_pruned_early_and_says_why(sign):
    study = new_study(sign)
    assert play(study, falling(1, 0.2), sign) is None
    assert play(study, falling(3, 2), sign) == 1
    assert study.trials[1].user_attrs[attrs.REASON] == (
        f"best {sign * 2.975} by epoch 1 ranks 2 of 2, "
        f"unlikely to beat the study's best ({sign * 0.2}, trial 0)"
    )
    assert attrs.REASON not in study.trials[0].user_attrs


@both_directions
def test_a_trial_that_has_beaten_the_best_is_kept_however_long_it_stalls(sign):
    study = new_study(sign, max_epochs=EPOCHS)
    play(study, falling(1, 0.2), sign)
    assert play(study, [0.1] + [5.0] * (EPOCHS - 1), sign) is None
    assert study.best_trial.number == 1


@both_directions
@pytest.mark.parametrize("max_epochs", [None, EPOCHS])
def test_a_trial_stalled_behind_the_best_is_pruned_though_it_leads(sign, max_epochs):
    study = new_study(sign, max_epochs=max_epochs)
    play(study, [1 - e / 1000 for e in range(EPOCHS - 1)] + [0.1], sign)
    assert play(study, [0.5] * EPOCHS, sign) <= EPOCHS / 4


def test_min_delta_prunes_a_slowly_improving_curve_sooner(tmp_path):
    def last_epoch(min_delta):
        study = new_study()
        play(study, [1 - e / 1000 for e in range(EPOCHS - 1)] + [0.1])

        def objective(trial):
            with trialyard.observe(trial, epochs=EPOCHS, min_delta=min_delta, dir=folder) as run:
                for epoch in run.epochs():
                    run.report(0.5 - epoch / 1000)
            return run.best

        folder = tmp_path / str(min_delta)
        study.optimize(objective, n_trials=1)
        return study.trials[1].last_step

    assert last_epoch(0.0) == EPOCHS
    assert last_epoch(0.05) <= EPOCHS / 4


curves = st.lists(st.integers(0, 30).map(float) | st.just(math.nan), min_size=1, max_size=12)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(curves, min_size=2, max_size=9), st.sampled_from([1, -1]))
def test_no_winner_or_improving_leader_is_ever_pruned(curves, sign):
    study = new_study(sign)
    seen, best = [], math.inf
    for curve in curves:
        curve = [20.0, *curve] if math.isnan(curve[0]) else curve
        epoch = play(study, curve, sign)
        curve = [math.inf if math.isnan(value) else value for value in curve[:epoch]]
        if epoch is None:
            best = min(best, *curve)
        else:
            assert min(curve) >= best
            stopping = EarlyStopping()
            for step, value in enumerate(curve):
                stopping.update(value, step)
            improving = stopping.epochs_no_improve == 0
            assert not (improving and all(min(curve) < min(other[:epoch]) for other in seen))
        seen.append(curve)


@pytest.mark.parametrize("steps", [range(EPOCHS), range(5, 999, 5), range(0, 10**9, 10**6)])
def test_steps_may_start_at_zero_or_come_in_strides(steps):
    study = new_study()
    ends = [play(study, falling(x + 1, x), steps=steps) for x in (2, 3, 1, 4, 5, 6, 0.5, 7)]
    assert [end is None for end in ends] == [True, False, True, False, False, False, True, False]
    assert max(end for end in ends if end is not None) <= steps[4]


def best_distance(steps, value_at, seed, **options):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        for epoch, step in enumerate(steps):
            trial.report(value := value_at(x, epoch), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    study = optuna.create_study(sampler=CurveSampler(seed), pruner=CurvePruner(**options))
    study.optimize(objective, n_trials=60)
    return abs(study.best_params["x"] - 0.3)


@pytest.mark.parametrize("seed", range(3))
def test_curves_that_tie_at_first_are_told_apart_later(seed):
    def value_at(x, epoch):
        return 1 / (epoch + 1) + (epoch > 2) * 0.01 * abs(x - 0.3)

    assert best_distance(range(1, 21), value_at, seed) < 0.1


@pytest.mark.parametrize("max_epochs", [None, 2000])
def test_a_report_before_any_training_decides_nothing(max_epochs):
    def value_at(x, epoch):
        return 1 / epoch + abs(x - 0.3) if epoch else 5 - abs(x - 0.3)

    assert best_distance(range(0, 2001, 100), value_at, 0, max_epochs=max_epochs) < 0.03


def test_a_sparse_reporter_is_no_yardstick_for_epochs_before_its_first_report():
    study = new_study()
    play(study, [0.3, 0.2], steps=[10, 20])
    assert play(study, falling(2, 0.1, 20)) is None


def test_a_trial_is_not_pruned_at_its_last_epoch():
    study = new_study(max_epochs=1)
    play(study, [1.0])
    assert play(study, [2.0]) is None


def test_a_diverged_trial_is_pruned():
    study = new_study()
    play(study, falling(1, 0.2))
    assert play(study, [math.nan] * 5) == 1
    assert play(study, [0.9, 0.5, math.inf, math.inf]) == 3
    assert study.trials[2].user_attrs[attrs.REASON].startswith("diverged at epoch 3")


@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("order", [1, -1])
def test_five_trials_end_with_a_completed_best(workers, order):
    study = new_study()
    # The curves cross, so each is behind at some epoch.
    waiting = [falling(3 - i / 2, i / 10) for i in range(5)][::order]
    running = []
    while waiting or running:
        while waiting and len(running) < workers:
            running.append((study.ask({"x": unit}), waiting.pop(), 1))
        trial, curve, epoch = running.pop(0)
        trial.report(curve[epoch - 1], epoch)
        if trial.should_prune():
            study.tell(trial, state=TrialState.PRUNED)
        elif epoch == EPOCHS:
            study.tell(trial, min(curve))
        else:
            running.append((trial, curve, epoch + 1))
    assert study.best_trial.last_step == EPOCHS


unit = optuna.distributions.FloatDistribution(0, 1)


def test_a_running_trial_left_by_a_killed_process_does_not_get_all_others_pruned():
    study = new_study()
    dead = study.ask({"x": unit})
    for epoch in range(1, 20):
        dead.report(0.1 / epoch, epoch)
    ends = [play(study, falling(2 + i, 1 + i)) for i in range(5)]
    assert ends[0] == 1
    assert None in ends


def test_an_infeasible_trial_is_not_the_best_to_beat():
    study = new_study()
    curve = dict(enumerate(falling(1, 0.1), start=1))
    is_new = hasattr(optuna.Trial, "set_constraint")
    unmet = {"constraints": {"size": 1.0}} if is_new else {"system_attrs": {"constraints": [1.0]}}
    study.add_trial(create_trial(value=0.1, intermediate_values=curve, **unmet))
    assert play(study, falling(3, 2)) is None


def test_a_best_trial_without_a_curve_does_not_switch_pruning_off():
    study = new_study()
    study.add_trial(create_trial(value=0.01))
    assert play(study, falling(1, 0.2)) is None
    assert play(study, falling(3, 2)) == 1


def test_a_budget_of_trials_buys_each_trial_more_epochs():
    def epochs(budget=None, **options):
        study = new_study(**options)
        if budget:
            study._storage.set_study_system_attr(study._study_id, attrs.BUDGET, budget)
        for i in range(20):
            play(study, falling(1 + i * 0.37 % 1, i * 0.61 % 1 + 1 / (i + 1)))
        return sum(trial.last_step for trial in study.trials)

    counted = epochs({"trials": 20, "epochs": None})
    assert counted == epochs(count_trials=True)
    assert counted > epochs() == epochs({"trials": 20, "epochs": 500})


@pytest.mark.parametrize("max_epochs", [0, -3, 2.5, "30", True])
def test_a_nonsense_max_epochs_is_refused(max_epochs):
    with pytest.raises((TypeError, ValueError), match="max_epochs must be"):
        CurvePruner(max_epochs)


def tune(curve_of, result_of, trials=30):
    def objective(trial):
        curve = curve_of(trial.suggest_float("x", 0, 1))
        for epoch, value in enumerate(curve, start=1):
            trial.report(value, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return result_of(curve)

    study = new_study(count_trials=True)
    study.optimize(objective, n_trials=trials)
    return study


@pytest.mark.parametrize(
    ("result_of", "fewest"), [(lambda curve: curve[-1], 5), (lambda curve: 100 * min(curve), 10)]
)
def test_it_prunes_when_the_result_is_not_the_curves_best(result_of, fewest):
    """A trial that is below the best one's last value may yet win, so then it is kept."""
    study = tune(lambda x: [0.2 + x + 0.1 * ((e - 8) / 8) ** 2 for e in range(1, 31)], result_of)
    pruned = study.get_trials(states=[TrialState.PRUNED])
    assert len(pruned) >= fewest and all(trial.last_step < 30 for trial in pruned)
    assert study.best_params["x"] < 0.15


def test_a_flat_warm_up_that_all_trials_share_is_no_stall():
    study = tune(lambda x: [0.0] * 6 + [-x * e / 24 for e in range(1, 25)], min)
    assert study.best_value < -0.85


def test_a_curve_that_has_gone_exactly_flat_has_stalled():
    study = new_study(max_epochs=EPOCHS)
    play(study, [1.0 - e / 100 for e in range(16)] + [0.1] * 24)
    assert play(study, [0.8 - e / 50 for e in range(16)] + [0.5] * 24) <= 26


def test_a_first_report_of_nan_still_leaves_a_completed_trial():
    study = tune(lambda x: [math.nan, *falling(1 + x, x)], lambda curve: curve[-1], trials=5)
    assert study.get_trials(states=[TrialState.COMPLETE])


@pytest.mark.parametrize("pruner", [CurvePruner(), optuna.pruners.MedianPruner(1)])
def test_a_curve_is_read_in_the_sense_of_its_run_even_against_the_studys(pruner, tmp_path):
    def objective(trial):
        final, folder = [0.5, 0.9, 0.2][trial.number], tmp_path / str(trial.number)
        with trialyard.observe(trial, epochs=8, direction="minimize", dir=folder) as run:
            for epoch in run.epochs():
                run.report(final + 1 / epoch)
        return 1 - final  # The accuracy.

    study = optuna.create_study(direction="maximize", pruner=pruner)
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert study.trials[0].intermediate_values[1] == 1.5
